//! What the engine needs a backend to store, and to look up.

use modelcache_manifest::{Error, PinId, Result, VolumeSource};
use modelcache_origin::Credentials;

use crate::model::{Model, Status};

/// Names a revision's pin or its seal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Manifest {
    Pin(PinId),
    Seal(PinId),
}

impl Manifest {
    pub fn pin(self) -> PinId {
        let (Self::Pin(pin) | Self::Seal(pin)) = self;
        pin
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Pin(_) => "pin",
            Self::Seal(_) => "seal",
        }
    }
}

/// Each write is durable when it returns.
#[async_trait::async_trait]
pub trait Storage: Send + Sync {
    async fn save_status(&self, model: &Model, previous: &Status, status: &Status) -> Result<()>;

    /// Whether a status would have to wait for the writes of others.
    fn has_status_backlog(&self) -> bool {
        false
    }

    /// Stores `content` unless the manifest exists, and returns what is stored.
    async fn create_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: Vec<u8>,
    ) -> Result<Vec<u8>>;

    /// Stores `content` in place of a manifest that is missing, damaged or outdated.
    async fn replace_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: Vec<u8>,
    ) -> Result<()>;

    async fn read_manifest(&self, model: &Model, manifest: Manifest) -> Result<Vec<u8>>;

    async fn remove_manifests(&self, model: &Model, pin: PinId) -> Result<()>;

    async fn credentials(&self, model: &Model) -> Result<Credentials>;

    /// The endpoints that a model has unless its owner chooses others. It is `None` if no owner
    /// can.
    fn default_credentials(&self) -> Option<Credentials> {
        None
    }

    /// Has a volume's files uploaded for the model, unless that is under way. It returns how far
    /// that is, since the upload itself resolves the model.
    async fn read_volume(&self, model: &Model, volume: &VolumeSource) -> Error;

    /// Whether any model may be given what `pull` has left on a node.
    fn trusts_cache_folders(&self) -> bool {
        false
    }

    /// Says where the model's credentials are, or belong. It is added to errors about access.
    fn credentials_hint(&self, _: &Model) -> Option<String> {
        None
    }
}
