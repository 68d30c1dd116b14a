//! How long a piece usually takes from the origin. One slow connection holds up all pieces behind
//! it, so a request that takes much longer is replaced.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

/// No request counts as a straggler before this.
const MIN_STRAGGLER_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct LatencyEstimator {
    /// A moving average of the time for one piece.
    average: Mutex<Option<Duration>>,
    is_near: AtomicBool,
}

impl LatencyEstimator {
    pub fn observe(&self, took: Duration) {
        let mut average = self.average.lock().unwrap();
        *average = Some(average.map_or(took, |average| (average * 7 + took) / 8));
    }

    /// The time allowed doubles with each replacement, in case the whole link has slowed.
    pub fn is_straggler(&self, took: Duration, replacements: u32) -> bool {
        let Some(average) = *self.average.lock().unwrap() else {
            return false;
        };
        took > (average * 10).max(MIN_STRAGGLER_TIME) * (1 << replacements.min(10))
    }

    /// Notes that the origin answers so quickly that fewer, longer requests will do.
    pub fn set_near(&self) {
        self.is_near.store(true, Relaxed);
    }

    pub fn is_near(&self) -> bool {
        self.is_near.load(Relaxed)
    }
}
