//! The bytes of an answer, watched for stalls and for a wrong length.

use std::time::Duration;

use bytes::Bytes;
use modelcache_manifest::Result;
use reqwest::Response;
use tokio::time::Instant;
use url::Url;

use crate::{
    headers,
    host_limiter::Slot,
    http::{Reply, broken, misbehaved, unavailable},
};

/// Less than this within the stall timeout is a trickle, which would never end.
const LEAST_PROGRESS: usize = 32 << 10;

pub struct Body {
    response: Response,
    url: Url,
    watch: StallWatch,
    remaining: Option<u64>,
    is_range: bool,
    _slot: Option<Slot>,
}

impl Body {
    pub(crate) fn range(reply: Reply, length: u64, stall_timeout: Duration) -> Self {
        let Reply {
            response,
            url,
            slot,
            ..
        } = reply;
        let watch = StallWatch::new(stall_timeout);
        Self {
            response,
            url,
            watch,
            remaining: Some(length),
            is_range: true,
            _slot: slot,
        }
    }

    /// Holds no slot: its reader waits for memory, which a reader that waits for a slot may hold.
    pub(crate) fn whole(reply: Reply, size: Option<u64>, stall_timeout: Duration) -> Self {
        let watch = StallWatch::new(stall_timeout);
        Self {
            response: reply.response,
            url: reply.url,
            watch,
            remaining: size,
            is_range: false,
            _slot: None,
        }
    }

    /// Whether this is the range that was asked for, rather than the whole file.
    pub fn is_range(&self) -> bool {
        self.is_range
    }

    /// Whether a cut connection can be told from the end of the file.
    pub fn has_certain_end(&self) -> bool {
        let headers = self.response.headers();
        self.remaining.is_some()
            || headers::content_length(headers).is_some()
            || headers::text(headers, "transfer-encoding")
                .is_some_and(|coding| coding.eq_ignore_ascii_case("chunked"))
    }

    /// Never yields more bytes than were asked for, and never ends on fewer.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let chunk = self.watch.next(&mut self.response, &self.url).await?;
        match (&chunk, &mut self.remaining) {
            (Some(chunk), Some(remaining)) if chunk.len() as u64 > *remaining => {
                return Err(misbehaved(
                    &self.url,
                    "sent more bytes than the file's listed size",
                ));
            }
            (Some(chunk), Some(remaining)) => *remaining -= chunk.len() as u64,
            (None, Some(remaining @ 1..)) => {
                return Err(unavailable(
                    &self.url,
                    format!("ended its answer {remaining} bytes early"),
                ));
            }
            _ => {}
        }
        Ok(chunk)
    }
}

/// Counts only the time spent waiting for the origin, so a slow disk is never taken for a stall.
pub(crate) struct StallWatch {
    timeout: Duration,
    waited: Duration,
    received: usize,
}

impl StallWatch {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            waited: Duration::ZERO,
            received: 0,
        }
    }

    pub async fn next(&mut self, response: &mut Response, url: &Url) -> Result<Option<Bytes>> {
        let started = Instant::now();
        let Ok(chunk) =
            tokio::time::timeout(self.timeout.saturating_sub(self.waited), response.chunk()).await
        else {
            return Err(unavailable(
                url,
                format!(
                    "stalled: {} bytes came in {:?}",
                    self.received, self.timeout
                ),
            ));
        };
        let chunk = chunk.map_err(|error| broken(url, error))?;
        self.waited += started.elapsed();
        self.received += chunk.as_ref().map_or(0, Bytes::len);
        if self.received >= LEAST_PROGRESS {
            *self = Self::new(self.timeout);
        }
        Ok(chunk)
    }
}
