//! Hashes a file's pieces on one thread and writes them on another. SHA-256 is serial and the slowest step, so its
//! thread does nothing else.

use std::sync::mpsc;

use modelcache_manifest::{Problem, Reason, Result};
use tokio::task::{JoinHandle, spawn_blocking};

use super::buffers::Buffer;
use crate::{
    hashing::{FileHasher, Link},
    joined,
    store::Partial,
};

/// Its queues need no bound of their own, since every piece in them holds a part of the memory budget.
pub struct Pipeline {
    pieces: mpsc::Sender<(Buffer, Option<Link>)>,
    hashing: JoinHandle<FileHasher>,
    writing: JoinHandle<Result<Partial>>,
    length: u64,
}

impl Pipeline {
    /// `written` hears the length after each full piece.
    pub fn start(mut hasher: FileHasher, mut partial: Partial, mut written: impl FnMut(u64) + Send + 'static) -> Self {
        let length = partial.length();
        let (pieces, to_hash) = mpsc::channel::<(Buffer, _)>();
        let (hashed, to_write) = mpsc::channel();
        let hashing = spawn_blocking(move || {
            for (piece, after) in to_hash {
                if hashed.send((hasher.add_checked(&piece, after), piece)).is_err() {
                    break;
                }
            }
            hasher
        });
        let writing = spawn_blocking(move || {
            for (link, piece) in to_write {
                partial.append(&piece, link)?;
                link.inspect(|_| written(partial.length()));
            }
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
        self.send(piece, None)
    }

    /// For a piece that has been shown to lead to `after`.
    pub fn push_checked(&mut self, piece: Buffer, after: Link) -> Result<()> {
        self.send(piece, Some(after))
    }

    fn send(&mut self, piece: Buffer, after: Option<Link>) -> Result<()> {
        self.length += piece.len() as u64;
        self.pieces.send((piece, after)).map_err(|_| Problem::new(Reason::CacheUnusable, "a write failed"))
    }

    /// Waits until all that was pushed is written.
    pub async fn finish(self) -> Result<(FileHasher, Partial)> {
        drop(self.pieces);
        let hasher = joined(self.hashing).await;
        Ok((hasher, joined(self.writing).await?))
    }
}
