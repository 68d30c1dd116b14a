//! Bounds concurrent requests by a limit that changes while they run.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::sync::{Mutex, Notify};

/// A waiter asks for the limit this often, since it may have risen.
const RECHECK_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Slots {
    taken: AtomicUsize,
    /// Only the first waiter holds it, so slots are given in the order of asking.
    turn: Mutex<()>,
    freed: Notify,
}

pub struct Slot(Arc<Slots>);

impl Slots {
    /// Waits until `has_room` accepts the number of slots that are taken.
    pub async fn acquire(self: &Arc<Self>, has_room: impl Fn(usize) -> bool) -> Slot {
        let _turn = self.turn.lock().await;
        while !has_room(self.taken.load(Relaxed)) {
            let _ = tokio::time::timeout(RECHECK_INTERVAL, self.freed.notified()).await;
        }
        self.taken.fetch_add(1, Relaxed);
        Slot(self.clone())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Relaxed);
        self.0.freed.notify_one();
    }
}
