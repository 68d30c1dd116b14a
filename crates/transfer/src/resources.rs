//! What all transfers of a process share.

use std::sync::Arc;

use modelcache_manifest::Result;
use modelcache_store::Store;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::Semaphore;

use crate::{
    Limits,
    buffers::{Budget, BufferPool},
    priority::Contenders,
    resume::Checkpoints,
    throttle::Throttle,
    verifier::Verifier,
    workers::WorkerPool,
};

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
    pub origin_pieces: Budget,
    pub read_back_pieces: Budget,
    pub peer_pieces: Budget,
    pub hashing: WorkerPool,
    pub disk: WorkerPool,
    pub verifier: Verifier,
    pub checkpoints: Checkpoints,
    pub contenders: Arc<Contenders>,
    pub from_origins: Throttle,
    pub from_peers: Throttle,
    pub to_peers: Throttle,
    /// It has a permit for each piece that may be on its way to a peer.
    pub served_pieces: Arc<Semaphore>,
}

impl Resources {
    pub fn new(store: Store, limits: Limits, counters: Counters) -> Result<Self> {
        let buffers = Arc::<BufferPool>::default();
        let hashing = WorkerPool::start("hashing", limits.hashing_threads)?;
        Ok(Self {
            store,
            limits,
            counters,
            origin_pieces: buffers.budget(limits.origin_piece_bytes()),
            read_back_pieces: buffers.budget(limits.read_back_bytes()),
            peer_pieces: buffers.budget(limits.peer_piece_bytes()),
            buffers,
            verifier: Verifier::new(hashing.clone()),
            hashing,
            disk: WorkerPool::start("disk", limits.disk_threads)?,
            checkpoints: Checkpoints::default(),
            contenders: Arc::default(),
            from_origins: Throttle::new(limits.origin_bandwidth),
            from_peers: Throttle::new(limits.peer_bandwidth),
            to_peers: Throttle::new(limits.peer_bandwidth),
            served_pieces: Arc::new(Semaphore::new(limits.served_pieces())),
        })
    }
}
