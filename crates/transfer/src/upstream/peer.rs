//! Reads a file from a peer, each piece as soon as the peer has it.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Digest, Peer};
use modelcache_store::{
    blob::Piece,
    hash::{Midstate, PIECE_BYTES},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::Context;
use crate::{
    PeerSource,
    buffers::Buffer,
    peer::{PeerClient, PeerError},
    pipeline::Pipeline,
    task::{join, spawn_owned},
};

/// A peer that takes longer than this for a piece is reported as slow.
const SLOW_PIECE_TIME: Duration = Duration::from_secs(4);

/// Reads from the pipeline's position to the file's end, and returns the digest that the peer
/// states for the file. `state` is SHA-256's state at that position.
pub async fn read(
    context: &Arc<Context>,
    peers: &PeerSource,
    peer: &Peer,
    mut state: Midstate,
    pipeline: &mut Pipeline,
) -> Result<Digest, PeerError> {
    let reader = Arc::new(PeerReader {
        context: context.clone(),
        client: peers.selector.connect(peer).await?,
        peers: peers.clone(),
        peer: peer.clone(),
    });
    let (started, mut in_order) = mpsc::unbounded_channel::<InFlight>();
    let request_all = reader.request_pieces(pipeline.length(), started);
    let push_all = async {
        while let Some(in_flight) = in_order.recv().await {
            let piece = join(in_flight.task).await?;
            if piece.before != state {
                return Err(PeerError::Diverged);
            }
            state = piece.after;
            // A push fails only after a write has, and the pipeline reports that when it finishes.
            pipeline
                .push_verified(piece.bytes, piece.after)
                .map_err(|_| PeerError::Moved)?;
        }
        Ok(())
    };
    let (sha256, ()) = tokio::try_join!(request_all, push_all)?;
    Ok(sha256)
}

struct PeerReader {
    context: Arc<Context>,
    client: PeerClient,
    peers: PeerSource,
    peer: Peer,
}

struct InFlight {
    task: AbortOnDropHandle<Result<Piece<Buffer>, PeerError>>,
    _slot: OwnedSemaphorePermit,
}

impl PeerReader {
    /// Starts a task for each piece from the offset `next` on, and returns the peer's digest.
    ///
    /// Memory is taken only for pieces that the peer has. Otherwise two nodes could each wait for
    /// the other with all their memory.
    async fn request_pieces(
        self: &Arc<Self>,
        mut next: u64,
        started: mpsc::UnboundedSender<InFlight>,
    ) -> Result<Digest, PeerError> {
        let slots = Arc::new(Semaphore::new(
            self.context.resources.limits.peer_pieces_at_once,
        ));
        loop {
            let status = self.client.status(&self.peers.path, next).await?;
            if self
                .context
                .request
                .file
                .size
                .is_some_and(|size| status.bytes > size)
            {
                return Err(PeerError::WrongPiece(next));
            }
            while next < status.bytes {
                let length = (status.bytes - next).min(PIECE_BYTES as u64) as usize;
                let is_short_before_end = length < PIECE_BYTES && status.sha256.is_none();
                if is_short_before_end || !next.is_multiple_of(PIECE_BYTES as u64) {
                    return Err(PeerError::Diverged);
                }
                let slot = slots
                    .clone()
                    .acquire_owned()
                    .await
                    .expect("the semaphore is never closed");
                let task = self.start_piece(next, length).await?;
                let _ = started.send(InFlight { task, _slot: slot });
                next += length as u64;
            }
            if let Some(sha256) = status.sha256 {
                return Ok(sha256);
            }
        }
    }

    async fn start_piece(
        self: &Arc<Self>,
        offset: u64,
        length: usize,
    ) -> Result<AbortOnDropHandle<Result<Piece<Buffer>, PeerError>>, PeerError> {
        if let Some(piece) = self.context.salvage(offset, length).await {
            return Ok(spawn_owned(async { Ok(piece) }));
        }
        self.context.resources.from_peers.admit(length).await;
        let buffer = self.context.request.batch.memory.buffer(length).await;
        let buffer = buffer.map_err(|error| PeerError::Unreachable(error.message))?;
        Ok(spawn_owned(self.clone().read_piece(offset, buffer)))
    }

    /// Each piece is verified on arrival, on any core, and is not hashed again.
    async fn read_piece(
        self: Arc<Self>,
        offset: u64,
        buffer: Buffer,
    ) -> Result<Piece<Buffer>, PeerError> {
        let index = offset / PIECE_BYTES as u64;
        let on_received = |bytes| self.context.progress.add_from_peer(bytes);
        let mut arriving =
            std::pin::pin!(
                self.client
                    .piece(&self.peers.path, index, buffer, on_received)
            );
        let piece = match tokio::time::timeout(SLOW_PIECE_TIME, &mut arriving).await {
            Ok(piece) => piece?,
            Err(_) => {
                self.peers.selector.report_slow(&self.peer);
                arriving.await?
            }
        };

        let verify = move || {
            if piece.bytes.is_full() && piece.is_valid_at(offset) {
                Ok(piece)
            } else {
                Err(PeerError::WrongPiece(offset))
            }
        };
        self.context.resources.hashing.run(verify).await
    }
}
