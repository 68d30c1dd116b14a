//! The sources of a blob's bytes. Each requests many pieces at once, lowest offset first, and gives
//! them to the pipeline. Which source is read is decided in `download.rs`.

pub mod origin;
pub mod peers;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use modelcache_manifest::Checksum;
use modelcache_origin::RetryPolicy;
use modelcache_store::{
    blob::{Piece, SalvageSource},
    hash::FileHasher,
};

use crate::{
    BlobRequest, flight::Flight, progress::FileProgress, resources::Resources, throttle::Throttle,
    verdict::checksum_to_compute,
};

/// A waiting request looks this often whether its batch must yield.
const YIELD_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What the tasks of one download share.
pub struct Context {
    pub resources: Arc<Resources>,
    pub request: BlobRequest,
    pub flight: Arc<Flight>,
    pub retry_policy: RetryPolicy,
    pub progress: FileProgress,
    has_restarted: AtomicBool,
}

impl Context {
    pub fn new(resources: Arc<Resources>, flight: Arc<Flight>, request: BlobRequest) -> Self {
        Self {
            retry_policy: RetryPolicy::new(resources.limits.retry_for),
            progress: request
                .batch
                .progress
                .file(request.share, resources.counters.clone()),
            has_restarted: AtomicBool::new(false),
            resources,
            request,
            flight,
        }
    }

    /// Whether bytes from separate requests to the origin may be combined.
    pub fn is_resumable(&self) -> bool {
        self.request.file.check.is_resumable()
    }

    pub fn checksum_to_compute(&self) -> Option<&Checksum> {
        checksum_to_compute(&self.request.file, self.request.sealed)
    }

    pub fn new_hasher(&self) -> FileHasher {
        FileHasher::new(&self.request.file, self.checksum_to_compute())
    }

    /// A file that has restarted takes no salvaged pieces, since those may have been the wrong ones.
    /// It also reads from one parent at a time, so that wrong bytes have one sender.
    pub fn note_restart(&self) {
        self.has_restarted.store(true, Relaxed);
    }

    fn salvage_source(&self) -> Option<&SalvageSource> {
        if self.has_restarted.load(Relaxed) {
            None
        } else {
            self.request.salvage.as_ref()
        }
    }

    /// Reads a piece from the damaged file that this download replaces, if it is right there.
    async fn salvage(&self, offset: u64, length: usize) -> Option<Piece> {
        let source = self.salvage_source()?.clone();
        let read = move || source.piece(offset, length);
        let piece = self.resources.hashing.run(read).await?;
        self.progress.add(length);
        Some(piece)
    }

    /// A file that another request waits for never yields, since that may be the urgent one.
    fn must_yield(&self) -> bool {
        self.request.batch.contender.must_yield() && !self.flight.has_waiters()
    }

    async fn until_yielding_is(&self, wanted: bool) {
        while self.must_yield() != wanted {
            tokio::time::sleep(YIELD_POLL_INTERVAL).await;
        }
    }

    /// Waits until the batch's priority and the limit on bandwidth allow a request.
    async fn admit(&self, throttle: &Throttle, bytes: usize) {
        loop {
            self.until_yielding_is(false).await;
            tokio::select! {
                biased;
                () = throttle.admit(bytes) => return,
                () = self.until_yielding_is(true) => {}
            }
        }
    }
}
