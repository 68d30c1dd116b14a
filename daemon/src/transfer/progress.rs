use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use modelcache_manifest::{MAX_SHARES, Traffic};

use super::Lanes;

/// How far one model has come. Clones share the counts.
#[derive(Clone, Default)]
pub struct Progress(Arc<Counts>);

#[derive(Default)]
struct Counts {
    total: AtomicU64,
    done: [AtomicU64; MAX_SHARES],
    /// Zero unless files are being fetched.
    shares: AtomicUsize,
    from_origin: AtomicU64,
    from_peers: AtomicU64,
}

/// One file's part of the model's progress, which it can take back when it starts again.
pub(super) struct FileProgress {
    model: Progress,
    lanes: Arc<Lanes>,
    share: usize,
    done: AtomicU64,
}

impl Progress {
    /// Zero until the fetch starts, and for a file of unknown size.
    pub fn total(&self) -> u64 {
        self.0.total.load(Relaxed)
    }

    pub fn done(&self) -> u64 {
        let done = self.0.done.iter().fold(0, |sum: u64, share| sum.wrapping_add(share.load(Relaxed)));
        if self.total() == 0 { done } else { done.min(self.total()) }
    }

    /// What has come over the network in all attempts, as against what was found on disk.
    pub fn traffic(&self) -> Traffic {
        Traffic { origin_bytes: self.0.from_origin.load(Relaxed), peer_bytes: self.0.from_peers.load(Relaxed) }
    }

    /// Empty until the store has been searched for what is there already.
    pub(crate) fn shares_done(&self) -> Vec<u64> {
        self.0.done[..self.0.shares.load(Relaxed)].iter().map(|share| share.load(Relaxed)).collect()
    }

    /// For a writer's folder, whose final size nobody knows.
    pub(crate) fn set_written(&self, bytes: u64) {
        self.start(0, &[bytes]);
        self.end();
    }

    pub(crate) fn end(&self) {
        self.0.shares.store(0, Relaxed);
    }

    pub(super) fn start(&self, total: u64, at_hand: &[u64]) {
        self.0
            .done
            .iter()
            .enumerate()
            .for_each(|(share, done)| done.store(at_hand.get(share).copied().unwrap_or(0), Relaxed));
        self.0.total.store(total, Relaxed);
        self.0.shares.store(at_hand.len(), Relaxed);
    }

    pub(super) fn file(&self, share: usize, lanes: &Arc<Lanes>) -> FileProgress {
        FileProgress { model: self.clone(), lanes: lanes.clone(), share, done: AtomicU64::new(0) }
    }
}

impl FileProgress {
    pub fn receive(&self, bytes: usize) {
        self.lanes.metrics.origin_bytes.inc_by(bytes as u64);
        self.count(&self.model.0.from_origin, bytes);
    }

    pub fn receive_from_peer(&self, bytes: usize) {
        self.lanes.metrics.peer_bytes.inc_by(bytes as u64);
        self.count(&self.model.0.from_peers, bytes);
    }

    fn count(&self, source: &AtomicU64, bytes: usize) {
        source.fetch_add(bytes as u64, Relaxed);
        self.salvage(bytes);
    }

    /// For bytes that came over no network.
    pub fn salvage(&self, bytes: usize) {
        for count in [&self.done, &self.model.0.done[self.share]] {
            count.fetch_add(bytes as u64, Relaxed);
        }
    }

    pub fn done(&self) -> u64 {
        self.done.load(Relaxed)
    }

    pub fn set(&self, done: u64) {
        // The sum wraps, so this subtracts when the file goes back.
        self.model.0.done[self.share].fetch_add(done.wrapping_sub(self.done.swap(done, Relaxed)), Relaxed);
    }
}
