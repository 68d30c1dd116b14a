//! What a replica's failed attempts have found out, so that the next one reads nothing twice.

use std::sync::Arc;

use modelcache_manifest::Error;
use modelcache_store::{blob::Acquired, space::Needs};

/// It is forgotten when the replica is ready, and when its assignment asks for a retry.
#[derive(Default)]
pub struct EarlierAttempts {
    /// The assignment's value during those attempts.
    pub retry_token: String,
    pub acquired: Arc<Acquired>,
    /// The room that the last attempt lacked. Nothing is read until there is that much.
    pub needs: Option<Needs>,
    /// Why the revision's archives can never be unpacked.
    pub refusal: Option<Error>,
}

impl EarlierAttempts {
    pub fn for_token(retry_token: &str) -> Self {
        Self {
            retry_token: retry_token.into(),
            ..Self::default()
        }
    }
}
