//! Shares blobs between nodes, also while they are still downloading.
//!
//! A peer serves each blob below a URL path, over HTTP/1.1:
//!
//! - `GET <path>?have=<bytes>` waits briefly until the peer has more than that, and answers with a
//!   `BlobStatus`.
//! - `GET <path>/<piece>` gives the piece. SHA-256's states before and after it come as headers,
//!   so that it can be verified alone.
//! - `PUT <path>/doubt` says that a piece was wrong. The peer then checks its own copy.
//!
//! The path means nothing to this crate. Knowing a digest or a fetch key must grant nothing, so the
//! path names the caller's right to the blob, and the server's [`Catalog`] checks that right.
//! Earlier releases speak the same protocol, so it may only be added to.

mod client;
mod isolation;
mod link;
mod ranges;
mod selector;
mod server;

use std::time::Duration;

use modelcache_manifest::Digest;
use serde::{Deserialize, Serialize};

pub use self::{
    client::{PeerClient, PeerError, PeerTrust},
    selector::{PeerHealth, Routing, UpstreamSelector},
    server::{Catalog, Offer, routes},
};
pub(crate) use self::{
    link::PeerLink,
    selector::{Peers, Upstream, Wanted},
};

const BEFORE_HEADER: &str = "modelcache-before";
/// For a file's last, short piece, this header has the file's digest.
const AFTER_HEADER: &str = "modelcache-after";
/// Names the caller's node. In a cluster, the caller's certificate must confirm it.
pub const NODE_HEADER: &str = "modelcache-node";
/// A peer with nothing new says so after this long, which shows that it is alive.
pub const STATUS_WAIT: Duration = Duration::from_secs(1);

/// How much of a blob a peer has.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct BlobStatus {
    pub bytes: u64,
    /// It is present once the blob is complete and verified.
    pub sha256: Option<Digest>,
}
