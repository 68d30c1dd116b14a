//! Waiting for the claim on a file that two models share.
//!
//! Each model has its own routes. So two nodes can each hold the claim for one model, and follow the other node, whose
//! reader for that model waits for the claim. A follower that gets nothing therefore makes way.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use modelcache_manifest::{Digest, Result};

use super::progress::FileProgress;
use crate::{
    blocking,
    store::{Claim, Store},
};

/// A file lock cannot be awaited, so it is polled.
const POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Claims {
    /// Alive for as long as some task of this process waits.
    waiting: Mutex<HashMap<Digest, Weak<()>>>,
}

impl Claims {
    pub async fn take(&self, store: &Store, fetch_key: Digest) -> Result<Claim> {
        let mut ticket = None;
        loop {
            let store = store.clone();
            if let Some(claim) = blocking(move || store.try_claim(fetch_key)).await? {
                return Ok(claim);
            }
            ticket.get_or_insert_with(|| self.queue_for(fetch_key));
            tokio::time::sleep(POLL).await;
        }
    }

    fn queue_for(&self, fetch_key: Digest) -> Arc<()> {
        let mut waiting = self.waiting.lock().unwrap();
        waiting.retain(|_, ticket| ticket.strong_count() > 0);
        let ticket = waiting.get(&fetch_key).and_then(Weak::upgrade).unwrap_or_default();
        waiting.insert(fetch_key, Arc::downgrade(&ticket));
        ticket
    }

    /// Ends when nothing has arrived for a while, and another task waits. The while is random, so that only one of two
    /// nodes makes way, and grows with `yields`, since taking a file up again means reading it.
    pub(super) async fn until_in_the_way(&self, fetch_key: Digest, progress: &FileProgress, yields: u32) {
        loop {
            let before = progress.done();
            tokio::time::sleep(Duration::from_millis(fastrand::u64(1000..3000) << yields.min(4))).await;
            let is_wanted = self.waiting.lock().unwrap().get(&fetch_key).is_some_and(|it| it.strong_count() > 0);
            if is_wanted && progress.done() == before {
                return;
            }
        }
    }

    pub async fn let_others_in(&self) {
        tokio::time::sleep(4 * POLL).await;
    }
}
