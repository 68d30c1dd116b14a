//! Limits how often each address may do something.

use std::{
    net::IpAddr,
    num::NonZeroUsize,
    sync::Mutex,
    time::{Duration, Instant},
};

use lru::LruCache;
use modelcache_manifest::{Error, Reason, Result};

const MAX_CALLERS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct RateLimit {
    what: &'static str,
    per_second: u32,
    burst: u32,
    /// When each caller will have its whole burst again.
    rested_at: Mutex<LruCache<IpAddr, Instant>>,
}

impl RateLimit {
    pub fn of_requests() -> Self {
        Self::new("requests", 2000, 20_000)
    }

    /// These are the questions to which the node has no answer yet, and so may cost the Hub a call.
    pub fn of_new_questions() -> Self {
        Self::new("new questions for the Hub", 20, 1000)
    }

    fn new(what: &'static str, per_second: u32, burst: u32) -> Self {
        Self {
            what,
            per_second,
            burst,
            rested_at: Mutex::new(LruCache::new(MAX_CALLERS)),
        }
    }

    pub fn admit(&self, caller: IpAddr, now: Instant) -> Result<()> {
        let cost = Duration::from_secs(1) / self.per_second;
        let mut callers = self.rested_at.lock().unwrap();
        let rested_at = callers.get_or_insert_mut(caller, || now);
        let later = (*rested_at).max(now) + cost;
        if later - now > cost * self.burst {
            let message = format!(
                "your address may send {} {} a second, after a burst of {}; slow down",
                self.per_second, self.what, self.burst
            );
            return Err(Error::new(Reason::RateLimited, message));
        }
        *rested_at = later;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_caller_has_its_burst_and_then_its_rate_whatever_others_do() {
        let limit = RateLimit::new("requests", 10, 100);
        let start = Instant::now();
        let admitted = |host: u8, seconds| {
            let now = start + Duration::from_secs(seconds);
            let attempts = (0..1000).map(|_| limit.admit([10, 0, 0, host].into(), now));
            attempts.flatten().count()
        };
        assert_eq!(admitted(1, 0), 100);
        assert_eq!(admitted(2, 0), 100);
        assert_eq!(admitted(1, 2), 20);
        assert_eq!(admitted(1, 3600), 100);
    }
}
