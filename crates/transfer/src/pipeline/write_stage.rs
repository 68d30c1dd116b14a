//! The pipeline's first stage. It writes parts as they come, and whole pieces in order.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use modelcache_manifest::Result;
use modelcache_store::{blob::PartialData, hash::PIECE_BYTES};
use tokio::sync::{mpsc::UnboundedSender, oneshot, watch};

use super::{Arrived, Position, send};

pub enum Write {
    /// Some bytes inside one piece.
    Part {
        offset: u64,
        bytes: Bytes,
        done: oneshot::Sender<()>,
    },
    /// A piece that has its bytes with it, or whose parts have all come before.
    Piece(Arrived),
}

/// One file's writes run one at a time, since filesystems lock a file for each buffered write.
pub struct WriteStage {
    data: Arc<PartialData>,
    /// Whether the hash needs the bytes of a verified piece too.
    needs_every_byte: bool,
    /// The offset of the first piece that has not arrived.
    next: u64,
    /// The pieces beyond that one, by their offsets.
    waiting: BTreeMap<u64, Arrived>,
    position: watch::Sender<Position>,
    in_order: UnboundedSender<Arrived>,
}

impl WriteStage {
    pub(super) fn new(
        data: Arc<PartialData>,
        needs_every_byte: bool,
        position: watch::Sender<Position>,
        in_order: UnboundedSender<Arrived>,
    ) -> Self {
        let next = position.borrow().written;
        Self {
            data,
            needs_every_byte,
            next,
            waiting: BTreeMap::new(),
            position,
            in_order,
        }
    }

    /// Bytes of a piece that has arrived already are dropped. Otherwise the disk could end up with
    /// other bytes than were hashed.
    pub fn take(&mut self, write: Write) -> Result<()> {
        match write {
            Write::Part {
                offset,
                bytes,
                done,
            } => {
                if !self.has_piece_with(offset) {
                    self.data.write_at(&bytes, offset)?;
                }
                let _ = done.send(());
                Ok(())
            }
            Write::Piece(piece) => {
                self.position
                    .send_modify(|position| position.queued -= piece.length as u64);
                if self.has_piece_with(piece.offset) {
                    return Ok(());
                }
                self.add(piece)
            }
        }
    }

    fn has_piece_with(&self, offset: u64) -> bool {
        let start = offset - offset % PIECE_BYTES as u64;
        start < self.next || self.waiting.contains_key(&start)
    }

    /// A piece in memory is written only in its turn. Written sooner, it would delay the pieces
    /// that the hash needs first.
    fn add(&mut self, piece: Arrived) -> Result<()> {
        self.waiting.insert(piece.offset, piece);
        while let Some(mut piece) = self.waiting.remove(&self.next) {
            if let Some(bytes) = &piece.bytes {
                self.data.write_at(bytes, piece.offset)?;
            }
            if piece.after.is_some() && piece.length == PIECE_BYTES && !self.needs_every_byte {
                piece.bytes = None;
            }
            self.next += piece.length as u64;
            self.position
                .send_modify(|position| position.written = self.next);
            send(&self.in_order, piece)?;
        }
        Ok(())
    }
}
