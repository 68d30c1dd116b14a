//! Counts how far a batch has come.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use modelcache_manifest::{MAX_SHARES, Traffic};

use crate::Counters;

/// The progress of a batch, and of earlier attempts at the same blobs. Clones share the counts.
#[derive(Clone, Default)]
pub struct Progress(Arc<Counts>);

#[derive(Default)]
struct Counts {
    total: AtomicU64,
    /// The bytes that have arrived, in any order.
    done: AtomicU64,
    share_sizes: [AtomicU64; MAX_SHARES],
    /// The bytes of each share that can be served.
    servable: [AtomicU64; MAX_SHARES],
    restarts_from_zero: [AtomicBool; MAX_SHARES],
    /// How many shares there are. It is zero unless a batch is running.
    shares: AtomicUsize,
    is_yielding: AtomicBool,
    from_origin: AtomicU64,
    from_peers: AtomicU64,
}

/// How far one share has come.
#[derive(Clone, Copy, Debug, Default)]
pub struct ShareProgress {
    pub size: u64,
    /// The bytes that can be served.
    pub servable: u64,
    /// Whether it has a file that the origin cannot resume.
    pub restarts_from_zero: bool,
}

/// One file's part of the progress, which it takes back when it restarts.
pub(crate) struct FileProgress {
    batch: Arc<Counts>,
    counters: Counters,
    share: usize,
    done: AtomicU64,
    servable: AtomicU64,
}

impl Progress {
    /// Starts an attempt. What is servable at its start needs no download.
    pub fn start(&self, shares: &[ShareProgress]) {
        for (index, share) in shares.iter().enumerate() {
            self.0.share_sizes[index].store(share.size, Relaxed);
            self.0.servable[index].store(share.servable, Relaxed);
            self.0.restarts_from_zero[index].store(share.restarts_from_zero, Relaxed);
        }
        self.0
            .total
            .store(shares.iter().map(|share| share.size).sum(), Relaxed);
        self.0
            .done
            .store(shares.iter().map(|share| share.servable).sum(), Relaxed);
        self.0.shares.store(shares.len(), Relaxed);
    }

    pub fn end(&self) {
        self.0.shares.store(0, Relaxed);
    }

    /// Shows bytes that arrive by other means than a batch, and whose total is unknown.
    pub fn set_done(&self, bytes: u64) {
        self.start(&[]);
        self.0.done.store(bytes, Relaxed);
    }

    /// The size of the batch. It is zero before the start, and for a file of unknown size.
    pub fn total(&self) -> u64 {
        self.0.total.load(Relaxed)
    }

    pub fn done(&self) -> u64 {
        let done = self.0.done.load(Relaxed);
        if self.total() == 0 {
            done
        } else {
            done.min(self.total())
        }
    }

    /// It is empty unless a batch is running.
    pub fn shares(&self) -> Vec<ShareProgress> {
        let share = |index: usize| ShareProgress {
            size: self.0.share_sizes[index].load(Relaxed),
            servable: self.0.servable[index].load(Relaxed),
            restarts_from_zero: self.0.restarts_from_zero[index].load(Relaxed),
        };
        (0..self.0.shares.load(Relaxed)).map(share).collect()
    }

    /// Whether the batch is paused for one of higher priority.
    pub fn is_yielding(&self) -> bool {
        self.0.is_yielding.load(Relaxed)
    }

    pub(crate) fn set_yielding(&self, is_yielding: bool) {
        self.0.is_yielding.store(is_yielding, Relaxed);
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
            servable: AtomicU64::new(0),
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
        self.batch.done.fetch_add(bytes as u64, Relaxed);
    }

    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    /// Says that the file has these first bytes, and no others.
    pub fn set(&self, bytes: u64) {
        replace_part(&self.done, &self.batch.done, bytes);
        self.set_servable(bytes);
    }

    pub fn set_servable(&self, bytes: u64) {
        replace_part(&self.servable, &self.batch.servable[self.share], bytes);
    }
}

fn replace_part(part: &AtomicU64, sum: &AtomicU64, value: u64) {
    let before = part.swap(value, Relaxed);
    // The sum wraps, so this subtracts when the part goes back.
    sum.fetch_add(value.wrapping_sub(before), Relaxed);
}
