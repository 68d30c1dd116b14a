//! What every kind of source resolves to.

use modelcache_manifest::{Pin, Request, Warning};

/// The result of resolving a request.
pub struct Resolved {
    /// The request as it was interpreted. Some `hf://` URIs are ambiguous until the origin answers.
    pub request: Request,
    pub pin: Pin,
    /// Warnings about the listing. The files' content is checked once they are fetched.
    pub warnings: Vec<Warning>,
}
