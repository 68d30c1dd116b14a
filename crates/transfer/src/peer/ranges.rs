//! Reads a part of a blob that a peer has stored, without storing anything here.

use std::ops::Range;

use modelcache_store::hash::PIECE_BYTES;

use super::{PeerClient, PeerError};
use crate::{Fetcher, task::blocking};

const PIECE: u64 = PIECE_BYTES as u64;

impl Fetcher {
    /// Each piece is checked against the peer's own table, which finds damage on its disk. The
    /// range is not proven to be the blob's until the whole has been hashed.
    pub async fn read_from_peer(
        &self,
        peer: &PeerClient,
        path: &str,
        range: Range<u64>,
    ) -> Result<Vec<u8>, PeerError> {
        let resources = &self.resources;
        let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
        for index in range.start / PIECE..range.end.div_ceil(PIECE) {
            let offset = index * PIECE;
            let buffer = resources.peer_pieces.buffer(PIECE_BYTES).await;
            let buffer = buffer.map_err(|error| PeerError::Unreachable(error.message))?;
            resources.from_peers.admit(PIECE_BYTES).await;

            let count = |received: usize| {
                resources.counters.peer_bytes.inc_by(received as u64);
            };
            let piece = peer.piece(path, index).await?;
            let piece = piece.read_into(buffer, count).await?;
            let piece = blocking(move || piece.is_valid_at(offset).then_some(piece)).await;

            let start = range.start.saturating_sub(offset) as usize;
            let end = (range.end - offset).min(PIECE) as usize;
            let Some(part) = piece.as_ref().and_then(|piece| piece.bytes.get(start..end)) else {
                resources.counters.wrong_pieces.inc();
                peer.report_corruption(path).await;
                return Err(PeerError::WrongPiece(offset));
            };
            bytes.extend_from_slice(part);
        }
        Ok(bytes)
    }

    /// Waits until the limit on bandwidth allows this many bytes from an origin, and counts them.
    pub async fn admit_from_origin(&self, bytes: usize) {
        self.resources.from_origins.admit(bytes).await;
        self.resources.counters.origin_bytes.inc_by(bytes as u64);
    }
}
