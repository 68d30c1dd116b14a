//! Reads ranges of a file into memory: from a peer that has it, or else from the Hub.

use std::{
    ops::Range,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures::{StreamExt, stream, stream::BoxStream};
use modelcache_manifest::{Error, Peer, Reason, Result, Supply};
use modelcache_origin::{FileSource, RetryPolicy};
use modelcache_transfer::{
    Fetcher,
    peer::{PeerClient, PeerTrust},
    task::join,
};
use tokio::sync::OnceCell;
use tokio_util::task::AbortOnDropHandle;

use super::{Files, HubFile};

/// Chunks start at multiples of this, which is a whole number of pieces.
const CHUNK_BYTES: u64 = 4 << 20;
const CHUNKS_IN_FLIGHT: usize = 4;

pub struct RemoteFile {
    file: Arc<HubFile>,
    fetcher: Fetcher,
    origin: Arc<dyn FileSource>,
    retry_policy: RetryPolicy,
    trust: PeerTrust,
    peer_path: String,
    /// A peer is dropped when it fails.
    peers: Mutex<Vec<Arc<RemotePeer>>>,
}

struct RemotePeer {
    peer: Peer,
    client: OnceCell<PeerClient>,
}

impl RemoteFile {
    pub async fn locate(files: &Files, file: Arc<HubFile>) -> Result<Self> {
        let location = files
            .peers
            .locate(&file, false, Vec::new())
            .await
            .unwrap_or_default();
        let peers = match location.supply {
            Supply::Peers(set) => [set.parents, set.spares].concat(),
            _ => Vec::new(),
        };
        let unconnected = |peer| {
            Arc::new(RemotePeer {
                peer,
                client: OnceCell::new(),
            })
        };
        let fetcher = files.cache.fetcher.clone();
        Ok(Self {
            origin: files.upstream.file(
                &file.repo,
                &file.commit,
                &file.pinned,
                file.token.as_ref(),
            )?,
            retry_policy: RetryPolicy::new(fetcher.limits().retry_for),
            trust: files.peers.auth.peer_trust()?,
            peer_path: location.path,
            peers: Mutex::new(peers.into_iter().map(unconnected).collect()),
            fetcher,
            file,
        })
    }

    /// Each chunk comes with its range.
    pub fn chunks(
        self: &Arc<Self>,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<(Range<u64>, Bytes)>> {
        let remote = self.clone();
        let indexes = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
        let read = move |index: u64| {
            let chunk =
                range.start.max(index * CHUNK_BYTES)..range.end.min((index + 1) * CHUNK_BYTES);
            let remote = remote.clone();
            // A task goes on while the caller's connection is being written to.
            let reading = async move { Ok((chunk.clone(), remote.read(chunk).await?.into())) };
            join(AbortOnDropHandle::new(tokio::spawn(reading)))
        };
        stream::iter(indexes)
            .map(read)
            .buffered(CHUNKS_IN_FLIGHT)
            .boxed()
    }

    async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        while let Some(remote) = self.first_peer() {
            let reading = async {
                let connect = || PeerClient::connect(&remote.peer, &self.trust);
                let client = remote.client.get_or_try_init(connect).await?;
                self.fetcher
                    .read_from_peer(client, &self.peer_path, range.clone())
                    .await
            };
            match reading.await {
                Ok(bytes) => return Ok(bytes),
                Err(error) => {
                    tracing::info!("cannot read from the peer {}: {error:?}", remote.peer.node)
                }
            }
            self.peers
                .lock()
                .unwrap()
                .retain(|other| other.peer != remote.peer);
        }

        let length = (range.end - range.start) as usize;
        self.fetcher.admit_from_origin(length).await;
        let mut bytes = Vec::with_capacity(length);
        let mut failures = 0;
        while bytes.len() < length {
            let rest = range.start + bytes.len() as u64..range.end;
            if let Err(error) = self.read_origin(rest, &mut bytes).await {
                self.retry_policy.after(error, failures).await?;
                failures += 1;
            }
        }
        Ok(bytes)
    }

    fn first_peer(&self) -> Option<Arc<RemotePeer>> {
        self.peers.lock().unwrap().first().cloned()
    }

    /// Appends what one request brings, which may be less than the range.
    async fn read_origin(&self, range: Range<u64>, bytes: &mut Vec<u8>) -> Result<()> {
        let mut body = self.origin.open(Some(range.clone())).await?;
        if !body.is_range() && range.start > 0 {
            let message = format!(
                "the Hub serves no ranges of {}, so it must fit the endpoint's limit and be asked \
                 for whole",
                self.file.pinned.path
            );
            return Err(Error::new(Reason::OriginMisbehaved, message));
        }
        let mut left = (range.end - range.start) as usize;
        while let Some(chunk) = body.next().await? {
            let taken = chunk.len().min(left);
            bytes.extend_from_slice(&chunk[..taken]);
            left -= taken;
            self.retry_policy.progressed();
            if left == 0 && !body.is_range() {
                break;
            }
        }
        Ok(())
    }
}
