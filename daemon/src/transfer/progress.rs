use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// How far one model has come. Clones share the counts.
#[derive(Clone, Default)]
pub struct Progress(Arc<Counts>);

#[derive(Default)]
struct Counts {
    total: AtomicU64,
    done: AtomicU64,
    received: AtomicU64,
}

/// One file's part of the model's progress, which it can take back when it starts again.
pub(super) struct FileProgress {
    model: Progress,
    done: AtomicU64,
}

impl Progress {
    /// Zero until the fetch starts, and for a file of unknown size.
    pub fn total(&self) -> u64 {
        self.0.total.load(Relaxed)
    }

    pub fn done(&self) -> u64 {
        let done = self.0.done.load(Relaxed);
        if self.total() == 0 { done } else { done.min(self.total()) }
    }

    /// What has come over the network, as against what was found on disk.
    pub fn received(&self) -> u64 {
        self.0.received.load(Relaxed)
    }

    pub(super) fn start(&self, total: u64) {
        self.0.done.store(0, Relaxed);
        self.0.total.store(total, Relaxed);
    }

    pub(super) fn file(&self) -> FileProgress {
        FileProgress { model: self.clone(), done: AtomicU64::new(0) }
    }
}

impl FileProgress {
    pub fn receive(&self, bytes: usize) {
        for count in [&self.done, &self.model.0.done, &self.model.0.received] {
            count.fetch_add(bytes as u64, Relaxed);
        }
    }

    pub fn set(&self, done: u64) {
        // The sum wraps, so this subtracts when the file goes back.
        self.model.0.done.fetch_add(done.wrapping_sub(self.done.swap(done, Relaxed)), Relaxed);
    }
}
