//! Limits bandwidth.

use std::{sync::Mutex, time::Duration};

use tokio::time::Instant;

/// A limit on bandwidth, shared by all that use it. Idle time earns no credit, so a burst is no
/// larger than what one caller takes at once.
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

    /// Waits until `bytes` more may move.
    pub async fn admit(&self, bytes: usize) {
        let Some(rate) = self.bytes_per_second else {
            return;
        };
        let start = {
            let mut free_at = self.free_at.lock().unwrap();
            let start = Instant::now().max(*free_at);
            *free_at = start + Duration::from_secs_f64(bytes as f64 / rate as f64);
            start
        };
        tokio::time::sleep_until(start).await;
    }
}
