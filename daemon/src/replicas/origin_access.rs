//! Gets a download its credentials when it first reads the origin. A node that reads only from
//! peers never has them.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use modelcache_manifest::{Error, Origin, Pin, PinnedFile, Reason, Result};
use modelcache_origin::{FileSource, Files, Origins};
use modelcache_transfer::OriginSource;
use tokio::sync::OnceCell;

use super::id::ReplicaId;
use crate::{auth::Auth, cache::Cache, control::client::ControlClient};

pub struct OriginAccess {
    origins: Origins,
    control: ControlClient,
    auth: Arc<dyn Auth>,
    replica: ReplicaId,
    pin: Arc<Pin>,
    /// Whether every file's digest is known. Only then is it safe to try without credentials, since
    /// an answer such as a login page cannot pass for a file.
    has_digests: bool,
    /// Why the control plane gave no credentials, if the origin is read without them.
    denial: OnceLock<Error>,
    files: OnceCell<Result<Files>>,
}

impl OriginAccess {
    pub fn new(
        cache: &Cache,
        control: &ControlClient,
        auth: &Arc<dyn Auth>,
        replica: &ReplicaId,
        pin: Arc<Pin>,
        has_digests: bool,
    ) -> Self {
        Self {
            origins: cache.origins.clone(),
            control: control.clone(),
            auth: auth.clone(),
            replica: replica.clone(),
            pin,
            has_digests,
            denial: OnceLock::new(),
            files: OnceCell::new(),
        }
    }

    /// While the control plane is unreachable, it tries the node's own credentials. There may be
    /// none, but many origins need none.
    async fn connect(&self) -> Result<Files> {
        let origin = self.pin.origin();
        let access = match self.control.access(&self.replica).await {
            Ok(access) => access,
            Err(error) if error.reason == Reason::ControlPlaneUnavailable && self.has_digests => {
                self.denial.get_or_init(|| error);
                let credentials = self.auth.own_origin_credentials(origin).await?;
                return self.origins.files(&self.pin, &credentials);
            }
            Err(error) => return Err(error),
        };

        let credentials = if access.credentials.expose().is_empty() {
            self.auth.own_origin_credentials(origin).await?
        } else {
            access.credentials
        };
        if !matches!(origin, Origin::RedactedHttp { .. }) {
            return self.origins.files(&self.pin, &credentials);
        }
        let Some(pin) = self.pin.with_secret_url(&access.secret_url) else {
            return Err(Error::new(
                Reason::Internal,
                "the control plane sent another URL; refresh the model",
            ));
        };
        self.origins.files(&pin, &credentials)
    }

    /// Replaces the failure of a download that had no credentials with the reason why it had none.
    /// That is the cause that an admin needs.
    pub fn explain(&self, failure: Error) -> Error {
        let is_local = matches!(failure.reason, Reason::NoSpace | Reason::CacheUnusable);
        match self.denial.get() {
            Some(denial) if !is_local => {
                denial.clone().about("the origin's credentials are needed")
            }
            _ => failure,
        }
    }
}

#[async_trait]
impl OriginSource for OriginAccess {
    fn address(&self) -> String {
        self.pin.origin().to_string()
    }

    async fn open(&self, file: &PinnedFile) -> Result<Arc<dyn FileSource>> {
        let files = self.files.get_or_init(|| self.connect()).await;
        let open = files.as_ref().map_err(Clone::clone)?;
        open(file)
    }
}
