//! How much of the machine and the network transfers may use.

use std::time::Duration;

use modelcache_store::hash::PIECE_BYTES;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub hashing_threads: usize,
    /// These mostly wait for the disk, so there may be more of them than cores.
    pub writing_threads: usize,
    /// The memory for pieces that all batches share.
    pub shared_memory_bytes: usize,
    /// How many large files a caller should request at once for one batch. Each can use one core.
    pub large_files_at_once: usize,
    /// The same for small files, which wait for round trips and syncs and not for a core.
    pub small_files_at_once: usize,
    /// The size of the largest file that counts as small.
    pub small_file_bytes: u64,
    /// How many pieces of one file are requested from a peer at once. It is enough to fill a link
    /// inside a cluster, and little to lose when the peer changes.
    pub peer_pieces_at_once: usize,
    /// How many pieces are sent to peers at once. More would wait for the same disk, in memory.
    pub served_pieces_at_once: usize,
    /// A file fails once its origin has made no progress for this long.
    pub retry_for: Duration,
    /// In bytes a second.
    pub origin_bandwidth: Option<u64>,
    /// In bytes a second. It applies to receiving and to sending separately.
    pub peer_bandwidth: Option<u64>,
}

impl Default for Limits {
    /// Sizes the thread pools from the cores that this process may use.
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            hashing_threads: cores.clamp(2, 32),
            writing_threads: cores.clamp(8, 32),
            shared_memory_bytes: 96 << 20,
            large_files_at_once: 8,
            small_files_at_once: 48,
            small_file_bytes: 4 * PIECE_BYTES as u64,
            peer_pieces_at_once: 4,
            served_pieces_at_once: 16,
            retry_for: Duration::from_secs(60),
            origin_bandwidth: None,
            peer_bandwidth: None,
        }
    }
}
