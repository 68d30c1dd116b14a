//! Gets a download its credentials when it first reads the origin. A node that only reads from peers never has them.

use std::sync::{Arc, OnceLock};

use futures::{FutureExt, future::BoxFuture};
use modelcache_manifest::{Error, Origin, Pin, PinnedFile, Reason, Result};
use modelcache_origin::{Credentials, FileSource, Files};
use tokio::sync::OnceCell;

use super::{Node, copy::Copy};
use crate::transfer::OriginFiles;

/// One download's way to its origin.
pub struct OriginAccess<'a> {
    node: &'a Node,
    copy: &'a Copy,
    pin: &'a Pin,
    /// Every file's digest is known, so no answer to a stranger, such as a login page, can pass for it.
    has_digests: bool,
    /// Why it reads without the control plane's credentials, if it does.
    denial: OnceLock<Error>,
    files: OnceCell<Result<Files>>,
}

impl<'a> OriginAccess<'a> {
    pub fn new(node: &'a Node, copy: &'a Copy, pin: &'a Pin, has_digests: bool) -> Self {
        Self { node, copy, pin, has_digests, denial: OnceLock::new(), files: OnceCell::new() }
    }

    /// With the control plane away it tries the node's own credentials, if any, since many origins need none.
    async fn open(&self) -> Result<Files> {
        let origins = &self.node.transfers.origins;
        let access = match self.node.fleet.access(self.copy).await {
            Ok(access) => access,
            Err(error) if error.reason == Reason::ControlPlaneUnavailable && self.has_digests => {
                self.denial.get_or_init(|| error);
                return origins.files(self.pin, &self.own_credentials().await?);
            }
            Err(error) => return Err(error),
        };
        let credentials =
            &if access.credentials.expose().is_empty() { self.own_credentials().await? } else { access.credentials };
        if !matches!(self.pin.origin(), Origin::RedactedHttp { .. }) {
            return origins.files(self.pin, credentials);
        }
        let wrong_url = || Error::new(Reason::Internal, "the control plane sent another URL; refresh the model");
        origins.files(&self.pin.with_secret_url(&access.secret_url).ok_or_else(wrong_url)?, credentials)
    }

    /// Whatever a platform gives the daemon's pod is not for tenants.
    async fn own_credentials(&self) -> Result<Credentials> {
        if self.node.is_in_cluster {
            Ok(Credentials::default())
        } else {
            Credentials::from_env(self.pin.origin()).await
        }
    }

    /// What an origin says to a node without credentials is not the cause that an admin needs.
    pub fn explain(&self, failure: Error) -> Error {
        match self.denial.get() {
            Some(denial) if ![Reason::NoSpace, Reason::CacheUnusable].contains(&failure.reason) => {
                denial.clone().about("the origin's credentials are needed")
            }
            _ => failure,
        }
    }
}

impl OriginFiles for OriginAccess<'_> {
    fn source<'a>(&'a self, file: &'a PinnedFile) -> BoxFuture<'a, Result<Arc<dyn FileSource>>> {
        async move { self.files.get_or_init(|| self.open()).await.source(file).await }.boxed()
    }
}
