//! What a caller asks of the fetcher.

use std::sync::Arc;

use modelcache_manifest::{Digest, FetchKey, PinnedFile, Result};
use modelcache_origin::FileSource;
use modelcache_store::blob::{Expected, SalvageSource};
use tokio_util::sync::CancellationToken;

use crate::{
    Progress,
    buffers::{Budget, BufferPool},
    peer::UpstreamSelector,
    priority::Contender,
    upstream::origin::OriginLink,
};

/// Asks for one blob.
pub struct BlobRequest {
    pub key: FetchKey,
    /// What the origin says of the file: its size, and how to check it.
    pub file: PinnedFile,
    /// The digest that the blob must have, if another node has sealed it.
    pub sealed: Option<Digest>,
    pub origin: Arc<dyn OriginSource>,
    /// Without peers, the blob comes from the origin.
    pub peers: Option<PeerSource>,
    /// A damaged copy on this node. Its pieces that are still right are not downloaded.
    pub salvage: Option<SalvageSource>,
    pub batch: Arc<Batch>,
    /// The blob's share of the batch, by which routes and progress are kept.
    pub share: usize,
    /// Ends the download early. What has arrived is kept.
    pub stop: CancellationToken,
}

impl BlobRequest {
    pub(crate) fn expected(&self) -> Expected {
        Expected {
            sha256: self.sealed,
            checksum: self.file.checksum.clone(),
        }
    }
}

/// Opens files at their origin. It is called only for a file that is about to be read there, so an
/// implementation can put off getting credentials until then.
#[async_trait::async_trait]
pub trait OriginSource: Send + Sync {
    /// The origin's address, without any secret. It is recorded with the blob.
    fn address(&self) -> String;

    async fn open(&self, file: &PinnedFile) -> Result<Arc<dyn FileSource>>;
}

/// How to get a blob from peers.
#[derive(Clone)]
pub struct PeerSource {
    pub selector: Arc<UpstreamSelector>,
    /// The URL path at which peers serve the blob. It also says by what right the caller reads it.
    pub path: String,
    /// The number by which a route's loans name the blob.
    pub file: usize,
}

/// What the blobs that one caller fetches together share. See [`crate::Fetcher::batch`].
pub struct Batch {
    pub(crate) origin_link: Arc<OriginLink>,
    pub(crate) contender: Arc<Contender>,
    /// A little memory of its own, so that batches whose peers hang cannot stop it.
    pub(crate) peer_pieces: Budget,
    pub(crate) buffers: Arc<BufferPool>,
    pub(crate) progress: Progress,
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.buffers.release_spare();
        self.progress.set_yielding(false);
    }
}
