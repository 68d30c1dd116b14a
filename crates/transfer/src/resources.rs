//! What all transfers of a process share.

use std::sync::Arc;

use modelcache_manifest::Result;
use modelcache_store::Store;
use prometheus_client::metrics::counter::Counter;

use crate::{Limits, buffers::BufferPool, throttle::Throttle, workers::WorkerPool};

/// What transfers count. The owner of the process's metrics gives these their public names.
#[derive(Clone, Default)]
pub struct Counters {
    pub origin_bytes: Counter,
    pub peer_bytes: Counter,
    pub sent_bytes: Counter,
    /// Times that a peer's bytes failed their check.
    pub wrong_pieces: Counter,
    /// Times that a file from the origin failed its check.
    pub wrong_files: Counter,
    /// Batches that read the origin because no peer was usable.
    pub origin_fallbacks: Counter,
}

pub struct Resources {
    pub store: Store,
    pub limits: Limits,
    pub counters: Counters,
    pub buffers: Arc<BufferPool>,
    pub hashing: WorkerPool,
    pub writing: WorkerPool,
    pub from_origins: Throttle,
    pub from_peers: Throttle,
    pub to_peers: Throttle,
}

impl Resources {
    pub fn new(store: Store, limits: Limits, counters: Counters) -> Result<Self> {
        Ok(Self {
            store,
            limits,
            counters,
            buffers: BufferPool::new(limits.shared_memory_bytes),
            hashing: WorkerPool::start("hashing", limits.hashing_threads)?,
            writing: WorkerPool::start("writing", limits.writing_threads)?,
            from_origins: Throttle::new(limits.origin_bandwidth),
            from_peers: Throttle::new(limits.peer_bandwidth),
            to_peers: Throttle::new(limits.peer_bandwidth),
        })
    }
}
