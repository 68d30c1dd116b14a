//! When to try again, and when to give up. The measure is time without progress, never a count of failures: a long
//! download over a bad link may fail a thousand times and still end well.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use modelcache_manifest::{Error, Reason, Result};

/// Longer than the Hub's five-minute window of rate limits.
pub(crate) const RETRY_THROTTLED_FOR: Duration = Duration::from_secs(600);

/// Shared by all the requests for one thing.
pub struct RetryPolicy {
    limit: Duration,
    clocks: Mutex<FailureClocks>,
}

/// The two have a clock each, so that one failure after minutes of throttling is not taken for minutes of failures.
#[derive(Default)]
struct FailureClocks {
    failing_since: Option<Instant>,
    throttled_since: Option<Instant>,
}

/// Doubles from `first` up to `longest`, less a random part that keeps a fleet from retrying in step.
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

    pub fn progressed(&self) {
        *self.clocks.lock().unwrap() = FailureClocks::default();
    }

    fn is_spent_after(&self, reason: Reason) -> bool {
        let mut clocks = self.clocks.lock().unwrap();
        if reason == Reason::RateLimited {
            clocks.failing_since = None;
            return clocks
                .throttled_since
                .get_or_insert_with(Instant::now)
                .elapsed()
                >= RETRY_THROTTLED_FOR;
        }
        clocks
            .failing_since
            .get_or_insert_with(Instant::now)
            .elapsed()
            >= self.limit
    }

    /// Waits for the next attempt, or returns the problem if there should be none. `failures` counts earlier ones.
    pub async fn after(&self, error: Error, failures: u32) -> Result<()> {
        if !error.reason.is_transient() || self.is_spent_after(error.reason) {
            return Err(error);
        }
        tracing::debug!(%error, "trying again");
        let longest = (self.limit / 4).clamp(Duration::from_millis(100), Duration::from_secs(10));
        tokio::time::sleep(backoff(Duration::from_millis(50), longest, failures)).await;
        Ok(())
    }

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
