//! Hashes a file's pieces on one thread and writes them on another. SHA-256 is serial and the slowest step, so its
//! thread does nothing else.

use std::sync::mpsc;

use modelcache_manifest::{Problem, Reason, Result};
use tokio::task::{JoinHandle, spawn_blocking};

use super::buffers::Buffer;
use crate::{
    hashing::{FileHasher, Hashed},
    joined,
    store::Partial,
};

/// Its queues need no bound of their own, since every piece in them holds a part of the memory budget.
pub struct Pipeline {
    pieces: mpsc::Sender<Buffer>,
    hashing: JoinHandle<FileHasher>,
    writing: JoinHandle<Result<Partial>>,
    length: u64,
}

impl Pipeline {
    pub fn start(mut hasher: FileHasher, mut partial: Partial) -> Self {
        let length = partial.length();
        let (pieces, to_hash) = mpsc::channel::<Buffer>();
        let (hashed, to_write) = mpsc::channel();
        let hashing = spawn_blocking(move || {
            for piece in to_hash {
                if hashed.send((hasher.add(&piece), piece)).is_err() {
                    break;
                }
            }
            hasher
        });
        let writing = spawn_blocking(move || {
            to_write.into_iter().try_for_each(|(link, piece): (_, Buffer)| partial.append(&piece, link))?;
            Ok(partial)
        });
        Self { pieces, hashing, writing, length }
    }

    /// The offset of the next piece.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Fails once a write has. `finish` then gives the cause.
    pub fn push(&mut self, piece: Buffer) -> Result<()> {
        self.length += piece.len() as u64;
        self.pieces.send(piece).map_err(|_| Problem::new(Reason::CacheUnusable, "a write failed"))
    }

    /// Waits until all that was pushed is written.
    pub async fn finish(self) -> Result<(Hashed, Partial)> {
        drop(self.pieces);
        let hasher = joined(self.hashing).await;
        Ok((hasher.finish(), joined(self.writing).await?))
    }
}
