//! Names a replica within its node.

use modelcache_manifest::{ModelKey, PinId, peer_path};
use modelcache_store::ModelId;
use tracing::Span;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ReplicaId {
    pub model: ModelKey,
    pub pin: PinId,
}

impl ReplicaId {
    pub fn new(model: &ModelKey, pin: PinId) -> Self {
        Self {
            model: model.clone(),
            pin,
        }
    }

    /// The model's id in the store.
    pub fn model_id(&self) -> ModelId {
        ModelId::Assigned(self.model.clone())
    }

    /// The revision's name, which is that of its folder.
    pub fn revision(&self) -> String {
        self.pin.revision()
    }

    /// The URL path below which peers serve the revision's files.
    pub fn peer_path(&self) -> String {
        peer_path(&self.model, self.pin)
    }

    /// A span that adds the model and the revision to log lines. Its level is the highest, so that
    /// no log level filters it out.
    pub fn span(&self) -> Span {
        tracing::error_span!(
            parent: None,
            "replica",
            model = %self.model,
            revision = %self.revision()
        )
    }
}
