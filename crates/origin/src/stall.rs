//! Notices a response that has stopped making progress.

use std::time::Duration;

use bytes::Bytes;
use modelcache_manifest::Result;
use reqwest::Response;
use tokio::time::{Instant, timeout};
use url::Url;

use crate::failure::{transport_error, unavailable};

/// A connection has stalled if it delivers less than this within the stall timeout. At such a rate
/// a download would never end.
const MIN_PROGRESS_BYTES: usize = 32 << 10;

/// Fails a response that makes too little progress. Only the time spent waiting for the origin
/// counts, so a slow disk is never mistaken for a stall.
pub struct StallDetector {
    timeout: Duration,
    waited: Duration,
    received: usize,
}

impl StallDetector {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            waited: Duration::ZERO,
            received: 0,
        }
    }

    pub async fn next_chunk(
        &mut self,
        response: &mut Response,
        url: &Url,
    ) -> Result<Option<Bytes>> {
        let started = Instant::now();
        let time_left = self.timeout.saturating_sub(self.waited);
        let Ok(chunk) = timeout(time_left, response.chunk()).await else {
            let what = format!(
                "stalled: {} bytes came in {:?}",
                self.received, self.timeout
            );
            return Err(unavailable(url, what));
        };
        let chunk = chunk.map_err(|error| transport_error(url, error))?;

        self.waited += started.elapsed();
        self.received += chunk.as_ref().map_or(0, Bytes::len);
        if self.received >= MIN_PROGRESS_BYTES {
            *self = Self::new(self.timeout);
        }
        Ok(chunk)
    }
}
