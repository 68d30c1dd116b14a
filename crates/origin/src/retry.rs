//! Decides when to retry and when to give up. The limit is on time without progress, not on the
//! number of failures: a long download over a bad network may fail a thousand times and succeed.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use modelcache_manifest::{Error, Reason, Result};

/// How long a request of a resolve is retried. It is short, since someone waits for the result.
pub const RETRY_RESOLVE_FOR: Duration = Duration::from_secs(3);
/// How long a throttled request is retried. It exceeds the Hub's five-minute rate limit window.
pub(crate) const RETRY_THROTTLED_FOR: Duration = Duration::from_secs(600);

/// Retries transient errors until `limit` has passed without progress. All the requests for one
/// thing, such as the ranges of a file, share one policy.
pub struct RetryPolicy {
    limit: Duration,
    clocks: Mutex<FailureClocks>,
}

/// Failures and throttling are timed separately, so that one failure after minutes of throttling
/// does not count as minutes of failures.
#[derive(Default)]
struct FailureClocks {
    failing_since: Option<Instant>,
    throttled_since: Option<Instant>,
}

/// The pause before a retry, which doubles from `first` up to `longest`. Up to half of it is taken
/// off at random, so that nodes do not retry in step.
pub fn backoff(first: Duration, longest: Duration, failures: u32) -> Duration {
    first
        .saturating_mul(1 << failures.min(20))
        .min(longest)
        .mul_f64(1.0 - fastrand::f64() / 2.0)
}

impl RetryPolicy {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            clocks: Mutex::default(),
        }
    }

    /// Records progress, which restarts the time limits.
    pub fn progressed(&self) {
        *self.clocks.lock().unwrap() = FailureClocks::default();
    }

    /// Records a failure, and returns whether its time limit has passed.
    fn is_exhausted_after(&self, reason: Reason) -> bool {
        let mut clocks = self.clocks.lock().unwrap();
        if reason == Reason::RateLimited {
            clocks.failing_since = None;
            let since = clocks.throttled_since.get_or_insert_with(Instant::now);
            since.elapsed() >= RETRY_THROTTLED_FOR
        } else {
            let since = clocks.failing_since.get_or_insert_with(Instant::now);
            since.elapsed() >= self.limit
        }
    }

    /// Waits until the next attempt is due, or returns `error` if there should be none. `failures`
    /// is the number of earlier failures.
    pub async fn after(&self, error: Error, failures: u32) -> Result<()> {
        if !error.reason.is_transient() || self.is_exhausted_after(error.reason) {
            return Err(error);
        }

        tracing::debug!(%error, "trying again");
        let longest = (self.limit / 4).clamp(Duration::from_millis(100), Duration::from_secs(10));
        tokio::time::sleep(backoff(Duration::from_millis(50), longest, failures)).await;
        Ok(())
    }

    /// Calls `attempt` until it succeeds or the policy gives up.
    pub async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        let mut failures = 0;
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => self.after(error, failures).await?,
            }
            failures += 1;
        }
    }
}
