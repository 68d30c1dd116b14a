//! Brings a file's bytes to the pipeline from a peer, as soon as the peer has them.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::Digest;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::{buffers::Buffer, pipeline::Pipeline, reader::Reader};
use crate::{
    blocking,
    hashing::{Link, PIECE_BYTES},
    joined,
    peers::{PeerFile, Setback},
};

/// Enough to fill a link inside a cluster, and little to lose when the parent changes.
const PIECES_AT_ONCE: usize = 4;
const SLOW_PIECE: Duration = Duration::from_secs(4);

pub type OnSlow = Arc<dyn Fn() + Send + Sync>;

impl Reader {
    /// Returns the digest that the peer has for the whole. `state` is SHA-256's where the pipeline stands.
    pub async fn follow(
        self: &Arc<Self>,
        peer: &PeerFile,
        mut state: Link,
        pipeline: &mut Pipeline,
        on_slow: OnSlow,
    ) -> Result<Digest, Setback> {
        let (started, mut in_order) = mpsc::unbounded_channel();
        let (mut next, window) = (pipeline.length(), Arc::new(Semaphore::new(PIECES_AT_ONCE)));
        // Memory is taken only for pieces that the peer has. Else two nodes could each wait for the other with all theirs.
        let start_pieces = async move {
            loop {
                let stock = peer.stock(next).await?;
                if self.size.is_some_and(|size| stock.bytes > size) {
                    return Err(Setback::WrongPiece(next));
                }
                while next < stock.bytes {
                    let length = (stock.bytes - next).min(PIECE_BYTES as u64) as usize;
                    if !next.is_multiple_of(PIECE_BYTES as u64) || (length < PIECE_BYTES && stock.sha256.is_none()) {
                        return Err(Setback::Diverged);
                    }
                    let place = window.clone().acquire_owned().await.expect("the semaphore is never closed");
                    let piece = match self.salvage(next, length).await {
                        Some(salvaged) => tokio::spawn(async { Ok(salvaged) }),
                        None => {
                            self.lanes.peers_in.admit(length).await;
                            let buffer =
                                self.memory.buffer(length).await.map_err(|it| Setback::Unreachable(it.message))?;
                            tokio::spawn(self.clone().peer_piece(peer.clone(), next, buffer, on_slow.clone()))
                        }
                    };
                    let _ = started.send((AbortOnDropHandle::new(piece), place));
                    next += length as u64;
                }
                if let Some(sha256) = stock.sha256 {
                    return Ok(sha256);
                }
            }
        };
        let pass_on_pieces = async {
            while let Some((piece, _place)) = in_order.recv().await {
                let (buffer, [before, after]) = joined(piece).await?;
                if std::mem::replace(&mut state, after) != before {
                    return Err(Setback::Diverged);
                }
                // The pipeline's own end gives the cause.
                pipeline.push_checked(buffer, after).map_err(|_| Setback::Moved)?;
            }
            Ok(())
        };
        tokio::try_join!(start_pieces, pass_on_pieces).map(|(sha256, ())| sha256)
    }

    /// Each piece is checked on arrival, on any core, and is not hashed again.
    async fn peer_piece(
        self: Arc<Self>,
        peer: PeerFile,
        offset: u64,
        mut buffer: Buffer,
        on_slow: OnSlow,
    ) -> Result<(Buffer, [Link; 2]), Setback> {
        let links = {
            let take = |chunk: &[u8]| self.progress.receive_from_peer(buffer.fill(chunk));
            let mut arriving = std::pin::pin!(peer.piece(offset / PIECE_BYTES as u64, take));
            match tokio::time::timeout(SLOW_PIECE, &mut arriving).await {
                Ok(links) => links?,
                Err(_) => {
                    on_slow();
                    arriving.await?
                }
            }
        };
        blocking(move || match buffer.room() == 0 && links[0].through(&buffer, offset) == links[1] {
            true => Ok((buffer, links)),
            false => Err(Setback::WrongPiece(offset)),
        })
        .await
    }
}
