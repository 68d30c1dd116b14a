//! The sources of a blob's bytes. Each requests many pieces at once, lowest offset first, and
//! pushes them into the pipeline in order. Which source is read is decided in `download.rs`.

mod latency;
pub mod origin;
pub mod peer;
mod read_ahead;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use modelcache_origin::RetryPolicy;
use modelcache_store::blob::{Piece, SalvageSource};

pub use self::{latency::LatencyEstimator, read_ahead::ReadAheadLimit};
use crate::{BlobRequest, buffers::Buffer, progress::FileProgress, resources::Resources};

/// What the tasks of one download share.
pub struct Context {
    pub resources: Arc<Resources>,
    pub request: BlobRequest,
    pub retry_policy: RetryPolicy,
    pub progress: FileProgress,
    has_restarted: AtomicBool,
}

impl Context {
    pub fn new(resources: Arc<Resources>, request: BlobRequest) -> Self {
        Self {
            retry_policy: RetryPolicy::new(resources.limits.retry_for),
            progress: request
                .batch
                .progress
                .file(request.share, resources.counters.clone()),
            has_restarted: AtomicBool::new(false),
            resources,
            request,
        }
    }

    /// Whether bytes from separate requests to the origin may be combined.
    pub fn is_resumable(&self) -> bool {
        self.request.file.check.is_resumable()
    }

    /// Call this when the file restarts, since the salvaged pieces may have been the wrong ones.
    pub fn stop_salvaging(&self) {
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
    async fn salvage(&self, offset: u64, length: usize) -> Option<Piece<Buffer>> {
        let source = self.salvage_source()?.clone();
        let mut buffer = self.request.batch.memory.buffer(length).await.ok()?;
        let piece = self
            .resources
            .hashing
            .run(move || source.piece(offset, length))
            .await?;
        self.progress.add(buffer.fill(&piece.bytes));
        Some(Piece {
            bytes: buffer,
            before: piece.before,
            after: piece.after,
        })
    }
}
