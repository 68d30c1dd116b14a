//! What a bucket says about its objects, in the form that all three clouds share.

use modelcache_manifest::{Check, Checksum};

/// One page of a listing.
pub struct Page {
    /// Each object's key and size.
    pub objects: Vec<(String, u64)>,
    pub next_token: Option<String>,
}

/// What a bucket says about one object.
pub struct Description {
    pub size: Option<u64>,
    pub check: Check,
    pub checksum: Option<Checksum>,
    pub version: Option<String>,
    /// The content coding that the object is stored in, and sent in.
    pub compression: Option<String>,
}
