//! Gets one piece from one peer, and verifies it.

use std::sync::Arc;

use modelcache_manifest::Error;
use modelcache_store::{blob::Piece, hash::PIECE_BYTES};

use crate::{
    buffers::Buffer,
    peer::{PeerError, PeerLink},
    slots::Slot,
    upstream::Context,
    verifier::Verifier,
};

/// The right to request a piece, and the memory for it.
pub struct Ticket {
    slot: Option<Slot>,
    buffer: Buffer,
}

fn piece_capacity(context: &Context) -> usize {
    let size = context.request.file.size.unwrap_or(u64::MAX);
    size.min(PIECE_BYTES as u64) as usize
}

fn no_memory(error: Error) -> PeerError {
    PeerError::Unreachable(error.message)
}

impl Ticket {
    /// A file that is shorter than a piece takes no slot, since it waits mostly for round trips.
    pub async fn wait(context: &Context, link: &PeerLink) -> Result<Self, PeerError> {
        let capacity = piece_capacity(context);
        context.until_yielding_is(false).await;
        let slot = match capacity {
            PIECE_BYTES => Some(link.slot().await),
            _ => None,
        };
        let buffer = tokio::select! {
            biased;
            own = context.request.batch.peer_pieces.buffer(capacity) => own,
            shared = context.resources.peer_pieces.buffer(capacity) => shared,
        };
        let buffer = buffer.map_err(no_memory)?;
        Ok(Self { slot, buffer })
    }

    /// A hedge waits for nothing, since the pieces behind it may hold all the memory.
    pub fn at_once(context: &Context) -> Result<Self, PeerError> {
        let buffer = context.resources.buffers.buffer(piece_capacity(context));
        Ok(Self {
            slot: None,
            buffer: buffer.map_err(no_memory)?,
        })
    }
}

pub struct PieceRequest {
    pub context: Arc<Context>,
    pub link: Arc<PeerLink>,
    pub path: String,
    pub offset: u64,
    pub length: usize,
    /// Whether the peer has enough further pieces to fill the verifier's lanes.
    pub has_more: bool,
}

impl PieceRequest {
    pub async fn send(self, ticket: Ticket) -> Result<Piece<Buffer>, PeerError> {
        let Ticket { slot, mut buffer } = ticket;
        if let Some(piece) = self.context.salvage(self.offset, self.length).await {
            buffer.fill(&piece.bytes);
            return Ok(Piece {
                bytes: buffer,
                before: piece.before,
                after: piece.after,
            });
        }

        let piece = self.receive(buffer).await?;
        drop(slot);
        let wrong = PeerError::WrongPiece(self.offset);
        if piece.bytes.len() != self.length {
            return Err(wrong);
        }
        let expects_more = self.has_more
            && self.context.resources.peer_pieces.has_room_for_a_piece()
            && self.link.rate().is_some_and(Verifier::is_worth_gathering);
        let verifier = &self.context.resources.verifier;
        verifier
            .verify(piece, self.offset, expects_more)
            .await
            .ok_or(wrong)
    }

    /// The link's rate includes the wait for this node's own limit, which slows it just as much.
    async fn receive(&self, buffer: Buffer) -> Result<Piece<Buffer>, PeerError> {
        let context = &self.context;
        let mut measured = (self.length == PIECE_BYTES).then(|| self.link.measure());
        context.resources.from_peers.admit(self.length).await;

        let index = self.offset / PIECE_BYTES as u64;
        let response = self.link.client.piece(&self.path, index).await?;
        self.link.note_round_trip(response.round_trip);
        let on_received = |bytes| {
            context.progress.add_from_peer(bytes);
            if let Some(measured) = &mut measured {
                measured.add(bytes);
            }
        };
        response.read_into(buffer, on_received).await
    }
}
