//! Hashes a file's pieces on one thread and writes them on another. SHA-256 is serial and the slowest step, so its
//! thread does little else. It computes a CRC that the origin stated, since another thread would have to read the piece
//! from memory again. A slower checksum is computed on a third thread.
//!
//! A stage has a thread only while it has a piece. Threads that waited for the network would use up the runtime's pool,
//! which the pieces that they wait for need too.

use modelcache_manifest::{Error, Reason, Result};
use tokio::{
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
    task::JoinHandle,
};

use super::buffers::Buffer;
use crate::{
    blocking,
    checksum::Checksummer,
    hashing::{FileHasher, Link},
    joined,
    store::Partial,
};

/// A piece, with SHA-256's state after it where that is known.
type Piece = (Buffer, Option<Link>);

/// Its queues need no bound of their own, since every piece in them holds a part of the memory budget.
pub struct Pipeline {
    pieces: UnboundedSender<Piece>,
    hashing: JoinHandle<Result<FileHasher>>,
    checksumming: Option<JoinHandle<Result<Checksummer>>>,
    writing: JoinHandle<Result<Partial>>,
    length: u64,
}

fn write_failed() -> Error {
    Error::new(Reason::CacheUnusable, "a write failed")
}

/// Calls `step`, which may block, for each piece in order. Ends when the queue does, or at the first failure.
async fn stage<State, Step>(mut queue: UnboundedReceiver<Piece>, mut state: State, mut step: Step) -> Result<State>
where
    State: Send + 'static,
    Step: FnMut(&mut State, Piece) -> Result<()> + Send + 'static,
{
    while let Some(first) = queue.recv().await {
        let draining = blocking(move || {
            step(&mut state, first)?;
            while let Ok(next) = queue.try_recv() {
                step(&mut state, next)?;
            }
            Ok::<_, Error>((queue, state, step))
        });
        (queue, state, step) = draining.await?;
    }
    Ok(state)
}

impl Pipeline {
    /// `written` hears the length after each full piece.
    pub fn start(mut hasher: FileHasher, partial: Partial, mut written: impl FnMut(u64) + Send + 'static) -> Self {
        let length = partial.length();
        let (pieces, to_hash) = mpsc::unbounded_channel();
        let (mut hashed, to_write) = mpsc::unbounded_channel();
        let checksumming = hasher.checksummer.take_if(|checksummer| checksummer.is_slow()).map(|checksummer| {
            let (to_checksum, queue) = mpsc::unbounded_channel();
            let checksummed = std::mem::replace(&mut hashed, to_checksum);
            tokio::spawn(stage(queue, checksummer, move |checksummer, (piece, link)| {
                checksummer.update(&piece);
                checksummed.send((piece, link)).map_err(|_| write_failed())
            }))
        });
        let hashing = tokio::spawn(stage(to_hash, hasher, move |hasher, (piece, after)| {
            let link = hasher.add_checked(&piece, after);
            hashed.send((piece, link)).map_err(|_| write_failed())
        }));
        let writing = tokio::spawn(stage(to_write, partial, move |partial, (piece, link)| {
            partial.append(&piece, link)?;
            if link.is_some() {
                written(partial.length());
            }
            Ok(())
        }));
        Self { pieces, hashing, checksumming, writing, length }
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
        self.pieces.send((piece, after)).map_err(|_| write_failed())
    }

    /// Waits until all that was pushed is written.
    pub async fn finish(self) -> Result<(FileHasher, Partial)> {
        drop(self.pieces);
        let partial = joined(self.writing).await?;
        let mut hasher = joined(self.hashing).await?;
        if let Some(checksumming) = self.checksumming {
            hasher.checksummer = Some(joined(checksumming).await?);
        }
        Ok((hasher, partial))
    }
}
