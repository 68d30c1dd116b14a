//! Counts how far a batch has come.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use modelcache_manifest::{MAX_SHARES, Traffic};

use crate::Counters;

/// The progress of a batch, and of earlier attempts at the same blobs. Clones share the counts.
#[derive(Clone, Default)]
pub struct Progress(Arc<Counts>);

#[derive(Default)]
struct Counts {
    total: AtomicU64,
    done: [AtomicU64; MAX_SHARES],
    /// How many entries of `done` are in use. It is zero unless a batch is running.
    shares: AtomicUsize,
    from_origin: AtomicU64,
    from_peers: AtomicU64,
}

/// One file's part of the progress, which it takes back when it restarts.
pub(crate) struct FileProgress {
    batch: Arc<Counts>,
    counters: Counters,
    share: usize,
    done: AtomicU64,
}

impl Progress {
    /// Starts an attempt. `stored` has, for each share, the bytes that need no download.
    pub fn start(&self, total: u64, stored: &[u64]) {
        for (share, done) in self.0.done.iter().enumerate() {
            done.store(stored.get(share).copied().unwrap_or(0), Relaxed);
        }
        self.0.total.store(total, Relaxed);
        self.0.shares.store(stored.len(), Relaxed);
    }

    pub fn end(&self) {
        self.0.shares.store(0, Relaxed);
    }

    /// Shows bytes that arrive by other means than a batch, and whose total is unknown.
    pub fn set_done(&self, bytes: u64) {
        self.start(0, &[bytes]);
        self.end();
    }

    /// The size of the batch. It is zero before the start, and for a file of unknown size.
    pub fn total(&self) -> u64 {
        self.0.total.load(Relaxed)
    }

    pub fn done(&self) -> u64 {
        let done = self
            .0
            .done
            .iter()
            .map(|share| share.load(Relaxed))
            .fold(0, u64::wrapping_add);
        if self.total() == 0 {
            done
        } else {
            done.min(self.total())
        }
    }

    /// The bytes done in each share. It is empty unless a batch is running.
    pub fn shares_done(&self) -> Vec<u64> {
        let shares = &self.0.done[..self.0.shares.load(Relaxed)];
        shares.iter().map(|share| share.load(Relaxed)).collect()
    }

    /// What has come over the network, in all attempts.
    pub fn traffic(&self) -> Traffic {
        Traffic {
            origin_bytes: self.0.from_origin.load(Relaxed),
            peer_bytes: self.0.from_peers.load(Relaxed),
        }
    }

    pub(crate) fn file(&self, share: usize, counters: Counters) -> FileProgress {
        FileProgress {
            batch: self.0.clone(),
            counters,
            share,
            done: AtomicU64::new(0),
        }
    }
}

impl FileProgress {
    pub fn add_from_origin(&self, bytes: usize) {
        self.counters.origin_bytes.inc_by(bytes as u64);
        self.batch.from_origin.fetch_add(bytes as u64, Relaxed);
        self.add(bytes);
    }

    pub fn add_from_peer(&self, bytes: usize) {
        self.counters.peer_bytes.inc_by(bytes as u64);
        self.batch.from_peers.fetch_add(bytes as u64, Relaxed);
        self.add(bytes);
    }

    /// Counts bytes as done, and not as traffic.
    pub fn add(&self, bytes: usize) {
        self.done.fetch_add(bytes as u64, Relaxed);
        self.batch.done[self.share].fetch_add(bytes as u64, Relaxed);
    }

    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    pub fn set(&self, done: u64) {
        let before = self.done.swap(done, Relaxed);
        // The sum wraps, so this subtracts when the file goes back.
        self.batch.done[self.share].fetch_add(done.wrapping_sub(before), Relaxed);
    }
}
