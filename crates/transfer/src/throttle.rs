//! Limits bandwidth.

use std::time::Duration;

use tokio::{sync::Mutex, time::Instant};

/// Idle time earns this much credit and no more. It makes up for timers that fire late.
const MAX_CREDIT: Duration = Duration::from_millis(10);

/// A limit on bandwidth, shared by all that use it. Callers are served in order.
pub struct Throttle {
    bytes_per_second: Option<u64>,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self {
            bytes_per_second,
            free_at: Mutex::new(Instant::now()),
        }
    }

    pub fn bytes_per_second(&self) -> Option<u64> {
        self.bytes_per_second
    }

    /// Waits until `bytes` more may move. A caller that stops waiting has used nothing.
    pub async fn admit(&self, bytes: usize) {
        let Some(rate) = self.bytes_per_second else {
            return;
        };
        let mut free_at = self.free_at.lock().await;
        if Instant::now() < *free_at {
            tokio::time::sleep_until(*free_at).await;
        }
        let start = (*free_at).max(Instant::now() - MAX_CREDIT);
        *free_at = start + Duration::from_secs_f64(bytes as f64 / rate as f64);
    }
}
