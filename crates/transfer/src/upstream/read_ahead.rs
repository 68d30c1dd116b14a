//! Bounds the bytes in flight from the origin while peers read from this node. Those bytes reach
//! the peers late, and must be read again if this node dies.

use std::sync::Arc;

use modelcache_store::hash::PIECE_BYTES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// There is one for a batch, and one for each of its files.
pub struct ReadAheadLimit(Arc<Semaphore>);

impl ReadAheadLimit {
    /// Allows a tenth of `total_bytes`, but at least 4 MiB and at most 1 GiB.
    pub fn new(total_bytes: u64) -> Self {
        let bytes = (total_bytes / 10).clamp(2 * PIECE_BYTES as u64, 1 << 30);
        Self(Arc::new(Semaphore::new(bytes as usize)))
    }

    pub async fn acquire(&self, bytes: usize) -> OwnedSemaphorePermit {
        let permit = self.0.clone().acquire_many_owned(bytes as u32).await;
        permit.expect("the semaphore is never closed")
    }
}
