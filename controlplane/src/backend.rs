//! What the engine and the services need from the shell around them.

use std::sync::Arc;

use modelcache_manifest::{InUse, ModelKey, Name, NodeName, PinId, Result};
use modelcache_origin::Credentials;
use modelcache_proto::fleet::GetPassportResponse;
use tonic::metadata::MetadataMap;

use crate::{
    engine::Engine,
    model::{Model, Spec, Status},
};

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

/// Where decisions are kept. Each write is durable when it returns.
#[async_trait::async_trait]
pub trait Storage: Send + Sync {
    async fn save_status(&self, model: &Model, previous: &Status, status: &Status) -> Result<()>;

    /// Writes once: returns what was there first, which may be `content`.
    async fn create_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: Vec<u8>,
    ) -> Result<Vec<u8>>;

    async fn read_manifest(&self, model: &Model, manifest: Manifest) -> Result<Vec<u8>>;

    async fn remove_manifests(&self, model: &Model, pin: PinId) -> Result<()>;

    async fn credentials(&self, model: &Model) -> Result<Credentials>;

    /// Where a model's token is, or belongs, for a message about access.
    fn credentials_hint(&self, _: &Model) -> Option<String> {
        None
    }
}

/// What an admin asks to do.
#[derive(Clone, Copy)]
pub enum Action<'a> {
    Assign(&'a ModelKey),
    Unassign(&'a ModelKey),
    Get(&'a ModelKey),
    List(Option<&'a Name>),
    Watch(Option<&'a Name>),
    ListNodes,
    /// Has daemons work on their disks, or call others.
    Maintain,
}

/// Who may call, and where a change of a model goes.
#[async_trait::async_trait]
pub trait Authority: Send + Sync {
    async fn authorize(
        &self,
        caller: &MetadataMap,
        action: Action<'_>,
    ) -> Result<(), tonic::Status>;

    /// The node that a daemon may speak for, or `None` if it may speak for any.
    async fn identify(&self, caller: &MetadataMap) -> Result<Option<NodeName>, tonic::Status>;

    /// Lets a daemon connect, once the engine knows its node.
    async fn admit(&self, engine: &Engine, node: &NodeName, group: &Name) -> Result<()>;

    /// Whether daemons are given the credentials of a model.
    fn shares_credentials(&self) -> bool;

    /// What a node's pods mount, as it is when the call begins or later. `None` where there are no pods.
    async fn read_in_use(&self, _: &NodeName) -> Option<Result<InUse>> {
        None
    }

    /// A new certificate for a daemon, where the control plane makes them.
    fn passport(&self, _: &NodeName) -> Option<Result<GetPassportResponse>> {
        None
    }

    /// Returns the model as stored.
    async fn assign(
        &self,
        engine: &Arc<Engine>,
        key: &ModelKey,
        spec: Spec,
        refresh: bool,
    ) -> Result<Model>;

    /// Returns whether it existed.
    async fn unassign(&self, engine: &Engine, key: &ModelKey) -> Result<bool>;

    /// Adds the spec's groups to the model that has its source, on a daemon's word.
    async fn request(self: Arc<Self>, engine: Arc<Engine>, key: ModelKey, spec: Spec)
    -> Result<()>;
}
