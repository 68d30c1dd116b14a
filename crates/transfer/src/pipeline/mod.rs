//! Writes a file's pieces in any order, and then hashes and records them in order.
//!
//! ```text
//! upstream → write → read back, if need be → hash and record → a slow checksum, if any
//! ```
//!
//! The stages overlap, each on its pool. A piece that is hashed soon stays in memory until then.
//! Any other is written in small parts as it arrives, and is read back from the page cache in its
//! turn. So the bytes in flight from a far origin are not bounded by memory.
//!
//! SHA-256 is serial and the slowest step, so its stage does little else. It also computes a CRC
//! that the origin stated, since another thread would have to read the piece from memory again.

mod piece_writer;
mod write_stage;

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use modelcache_manifest::{Error, Reason, Result};
use modelcache_store::{
    blob::{Partial, PartialData},
    hash::{Checksummer, FileHasher, Midstate, PIECE_BYTES},
};
use tokio::sync::{
    OwnedSemaphorePermit,
    mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    oneshot, watch,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

pub use self::piece_writer::PieceWriter;
use self::write_stage::{Write, WriteStage};
use crate::{
    buffers::Buffer,
    resources::Resources,
    task::{join, spawn_owned},
};

/// A piece that has arrived completely.
struct Arrived {
    offset: u64,
    length: usize,
    /// It is `None` if the bytes are only on disk.
    bytes: Option<Buffer>,
    /// SHA-256's state after the piece, if the piece is verified.
    after: Option<Midstate>,
    /// The piece counts as read ahead until it is hashed.
    _read_ahead: Option<OwnedSemaphorePermit>,
}

/// How far the stages have come.
#[derive(Clone, Copy)]
pub struct Position {
    /// The offset of the first byte that is not written.
    pub written: u64,
    /// The offset of the first byte that is not hashed.
    pub hashed: u64,
    /// The bytes of the pieces that wait for the first stage.
    queued: u64,
}

impl Position {
    /// How many bytes wait only for this node: for the disk, or for the hash.
    pub fn backlog(&self) -> u64 {
        self.queued + self.written.saturating_sub(self.hashed)
    }
}

/// Its queues need no bound. Each piece in them counts against a budget, or is only on disk.
pub struct Pipeline {
    input: Input,
    writing: AbortOnDropHandle<Result<WriteStage>>,
    reading_back: AbortOnDropHandle<Result<()>>,
    hashing: AbortOnDropHandle<Result<(FileHasher, Partial)>>,
    checksumming: Option<AbortOnDropHandle<Result<Checksummer>>>,
}

/// Where pieces enter. Every call fails once a stage has failed.
#[derive(Clone)]
pub struct Input {
    resources: Arc<Resources>,
    writes: UnboundedSender<Write>,
    position: watch::Sender<Position>,
    hashing_ended: CancellationToken,
}

/// A stage's queue closes only when that stage has failed. [`Pipeline::finish`] has the cause.
fn stage_failed() -> Error {
    Error::new(Reason::CacheUnusable, "a write failed")
}

fn send<Item>(queue: &UnboundedSender<Item>, item: Item) -> Result<()> {
    queue.send(item).map_err(|_| stage_failed())
}

impl Pipeline {
    /// `on_recorded` is called after each full piece is hashed and recorded.
    pub fn start(
        resources: &Arc<Resources>,
        mut hasher: FileHasher,
        partial: Partial,
        on_recorded: impl Fn(&Partial) + Send + 'static,
    ) -> Self {
        let data = partial.data().clone();
        let needs_every_byte = hasher.needs_every_byte();
        let position = watch::Sender::new(Position {
            written: partial.length(),
            hashed: partial.length(),
            queued: 0,
        });

        let slow_checksummer = hasher
            .checksummer
            .take_if(|checksummer| checksummer.is_slow());
        let (to_checksumming, checksumming) = slow_checksummer
            .map(|checksummer| start_checksumming(resources, checksummer))
            .unzip();

        let (to_hashing, queue) = unbounded_channel();
        let hashed_position = position.clone();
        let hash = move |(hasher, partial): &mut (FileHasher, Partial), piece: Arrived| {
            let after = hash_piece(hasher, &piece);
            partial.record(piece.length, after)?;
            hashed_position.send_modify(|position| position.hashed = partial.length());
            if after.is_some() {
                on_recorded(partial);
            }
            match &to_checksumming {
                Some(queue) => send(queue, piece),
                None => Ok(()),
            }
        };
        let hashing_ended = CancellationToken::new();
        let hashing = {
            let stage = resources
                .hashing
                .clone()
                .run_in_order(queue, (hasher, partial), hash);
            let ended = hashing_ended.clone().drop_guard();
            stage.inspect(|_| drop(ended))
        };

        let (to_reading_back, queue) = unbounded_channel();
        let reading_back = read_back(resources.clone(), data.clone(), queue, to_hashing);

        let (writes, queue) = unbounded_channel();
        let stage = WriteStage::new(data, needs_every_byte, position.clone(), to_reading_back);
        let writing = resources
            .disk
            .clone()
            .run_in_order(queue, stage, WriteStage::take);

        Self {
            input: Input {
                resources: resources.clone(),
                writes,
                position,
                hashing_ended,
            },
            writing: spawn_owned(writing),
            reading_back: spawn_owned(reading_back),
            hashing: spawn_owned(hashing),
            checksumming,
        }
    }

    pub fn input(&self) -> &Input {
        &self.input
    }

    /// Waits until every [`Input`] is gone, and all pieces before the first gap are recorded.
    pub async fn finish(self) -> Result<(FileHasher, Partial)> {
        drop(self.input);
        let written = join(self.writing).await.map(drop);
        let read_back = join(self.reading_back).await;
        // A later stage's failure also ends the earlier stages, so it is the cause.
        let (mut hasher, partial) = join(self.hashing).await?;
        read_back?;
        written?;
        if let Some(checksumming) = self.checksumming {
            hasher.checksummer = Some(join(checksumming).await?);
        }
        Ok((hasher, partial))
    }
}

impl Input {
    pub fn position(&self) -> Position {
        *self.position.borrow()
    }

    pub async fn until_backlog_is_at_most(&self, bytes: u64) {
        let mut position = self.position.subscribe();
        let caught_up = async { position.wait_for(|at| at.backlog() <= bytes).await.is_ok() };
        // If a stage has failed, a later write reports that.
        self.hashing_ended.run_until_cancelled(caught_up).await;
    }

    /// Adds a piece that the caller has verified to lead to `after`. It is not hashed again.
    pub fn push_verified(&self, offset: u64, bytes: Buffer, after: Midstate) -> Result<()> {
        self.push(Arrived {
            offset,
            length: bytes.len(),
            bytes: Some(bytes),
            after: Some(after),
            _read_ahead: None,
        })
    }

    fn push(&self, piece: Arrived) -> Result<()> {
        self.position
            .send_modify(|position| position.queued += piece.length as u64);
        send(&self.writes, Write::Piece(piece))
    }

    /// Waits until a part of a piece is written. So each connection has one part in the queue.
    async fn write_part(&self, offset: u64, bytes: Bytes) -> Result<()> {
        let (done, written) = oneshot::channel();
        send(
            &self.writes,
            Write::Part {
                offset,
                bytes,
                done,
            },
        )?;
        written.await.map_err(|_| stage_failed())
    }
}

/// Reads each piece that must be hashed and is not in memory.
async fn read_back(
    resources: Arc<Resources>,
    data: Arc<PartialData>,
    mut queue: UnboundedReceiver<Arrived>,
    to_hashing: UnboundedSender<Arrived>,
) -> Result<()> {
    while let Some(mut piece) = queue.recv().await {
        if piece.bytes.is_none() && piece.after.is_none() {
            let mut buffer = resources.read_back_pieces.buffer(piece.length).await?;
            let data = data.clone();
            let offset = piece.offset;
            let read = move || {
                buffer.fill_with(|bytes| data.read_at(bytes, offset))?;
                Ok::<_, Error>(buffer)
            };
            piece.bytes = Some(resources.disk.run(read).await?);
        }
        send(&to_hashing, piece)?;
    }
    Ok(())
}

/// Returns the piece's entry of the table.
fn hash_piece(hasher: &mut FileHasher, piece: &Arrived) -> Option<Midstate> {
    match (&piece.bytes, piece.after) {
        (Some(bytes), after) => hasher.add_verified(bytes, after),
        (None, after) => {
            assert_eq!(piece.length, PIECE_BYTES, "a short piece keeps its bytes");
            hasher.skip(after.expect("a piece that is not verified was read back"));
            after
        }
    }
}

fn start_checksumming(
    resources: &Resources,
    checksummer: Checksummer,
) -> (
    UnboundedSender<Arrived>,
    AbortOnDropHandle<Result<Checksummer>>,
) {
    let (sender, queue) = unbounded_channel();
    let checksum = |checksummer: &mut Checksummer, piece: Arrived| {
        checksummer.update(&piece.bytes.expect("a checksum keeps every piece's bytes"));
        Ok(())
    };
    let stage = resources
        .hashing
        .clone()
        .run_in_order(queue, checksummer, checksum);
    (sender, spawn_owned(stage))
}
