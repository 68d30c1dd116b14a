//! Bounds what callers can make a listener hold. docs/reference.md states the limits.
//!
//! - [`connections`]: how many are open, and how many of them may have no call.
//! - [`calls`]: how many are in progress, and the bytes of their requests and responses.

pub mod calls;
pub mod connections;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::{body::Body, response::Response};
use http_body_util::BodyExt;

/// A count of something that is in use, such as bytes or calls.
#[derive(Default)]
struct Usage(AtomicUsize);

impl Usage {
    /// Adds `amount`, unless the sum would pass `limit`.
    fn try_add(&self, amount: usize, limit: usize) -> bool {
        let within_limit = |used: usize| Some(used + amount).filter(|sum| *sum <= limit);
        self.0.fetch_update(Relaxed, Relaxed, within_limit).is_ok()
    }

    fn subtract(&self, amount: usize) {
        self.0.fetch_sub(amount, Relaxed);
    }
}

/// Drops `guard` when the response has been sent, or its caller has gone.
pub fn hold_until_sent(response: Response, guard: impl Send + Sync + 'static) -> Response {
    // Of the body's adapters, this one keeps both its length and its trailers.
    response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held = &guard;
            error
        }))
    })
}
