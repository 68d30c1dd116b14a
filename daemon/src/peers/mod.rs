//! Sharing files between nodes while they are still downloading.
//!
//! A peer is read over HTTP/1.1, a piece at a time, below `/peer/v1/<namespace>/<name>/<pin>/<file's index>`:
//!
//! - `GET ?have=<bytes>` waits briefly until the peer has more than that, and answers with a [`Stock`].
//! - `GET /<piece>` gives the piece, with SHA-256's state before and after it, so that it can be checked alone.
//! - `PUT /doubt` tells the peer that a piece was wrong, and it checks its own copy.

mod client;
mod isolation;
mod offers;
mod supplier;

use std::time::Duration;

use modelcache_manifest::Digest;
use serde::{Deserialize, Serialize};

pub use self::{
    client::{PeerFile, PeerTrust, Setback},
    offers::{Holding, Offers},
    supplier::{Choice, Directions, Supplier},
};

pub const BEFORE: &str = "modelcache-before";
/// For a file's last, short piece, this is the file's digest.
pub const AFTER: &str = "modelcache-after";
/// The caller's node, which in a cluster its certificate must confirm.
pub const NODE: &str = "modelcache-node";
/// A peer with nothing new says so after this long, which shows that it lives.
pub const STOCK_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Stock {
    pub bytes: u64,
    /// Present once the file is whole and verified.
    pub sha256: Option<Digest>,
}
