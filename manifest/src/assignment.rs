//! What the control plane wants on a node. Nothing here is secret, so daemons keep it on disk.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Digest, Identity, ModelKey, Name, Pin, PinId, Problem, Request, Verification};

/// The link in a model's folder to the revision that new readers get.
pub const CURRENT: &str = "current";
/// Where a writer's container has its staging folder.
pub const WRITER_FOLDER: &str = "/mnt/models";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Desired {
    /// Grows with each new leader, so that a daemon can tell a deposed one.
    pub epoch: u64,
    pub models: Vec<Assignment>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub key: ModelKey,
    /// What the spec asks for now, which may not be resolved yet.
    pub identity: Identity,
    /// The first is current; any other is being rolled out.
    pub revisions: Vec<Revision>,
    /// Replaced revisions that some pod still names.
    pub earlier: Vec<Revision>,
    /// The names of all replaced revisions that a pod may yet ask for.
    pub history: Vec<String>,
    /// The other names by which pods mount a revision.
    pub links: BTreeMap<String, PinId>,
    /// A revision with no entry is served if it is on the node, and not fetched.
    pub needs: BTreeMap<PinId, Need>,
    /// Who may use a model of the whole cluster.
    pub namespaces: BTreeSet<Name>,
    /// Tells the namespace from an earlier one of the same name. Empty where nothing does.
    pub tenant: String,
    /// Why the spec is not resolved.
    pub problem: Option<Problem>,
    /// Changes with the spec or its credentials, which makes a failed fetch worth trying again at once.
    pub retry_token: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writing: Option<Writing>,
}

/// A revision that no node has, and that a writer is to make. Nodes wait for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Writing {
    pub pin: PinId,
    /// Present on the one node where the writer runs.
    pub staging: Option<Staging>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staging {
    /// Names one attempt, and its folder.
    pub run: Name,
    pub most_bytes: Option<u64>,
    /// The writer has ended well.
    pub is_written: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Need {
    Prefetch,
    /// A pod or a caller on the node waits for it.
    Awaited,
}

/// What some pods mount of one model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mounts {
    /// Revisions and links, `current` among them.
    pub names: BTreeSet<String>,
    /// When the oldest pod on `current` was made, in seconds since 1970.
    pub current_since: Option<u64>,
}

/// What the pods of one node mount, of deleted models too.
pub type InUse = BTreeMap<ModelKey, Mounts>;

impl Desired {
    /// Adds or replaces the models of `changes`, and keeps all in the order of their keys.
    pub fn update(&mut self, changes: Self) {
        self.epoch = changes.epoch;
        for model in changes.models {
            match self.models.binary_search_by(|it| it.key.cmp(&model.key)) {
                Ok(place) => self.models[place] = model,
                Err(place) => self.models.insert(place, model),
            }
        }
    }
}

impl Assignment {
    pub fn all_revisions(&self) -> impl Iterator<Item = &Revision> {
        self.revisions.iter().chain(&self.earlier)
    }

    pub fn is_open_to(&self, namespace: &Name) -> bool {
        self.key.namespace == *namespace || self.namespaces.contains(namespace)
    }
}

/// A small reference to a pin and its seal, which can be too large to send along.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    pub pin: PinId,
    pub seal: Option<Digest>,
    pub identity: Identity,
    pub commit: Option<String>,
    pub bytes: u64,
    pub files: u32,
    pub verification: Verification,
}

impl Revision {
    /// What resolves to this very revision, as far as that can be said without a URL's secrets.
    pub fn request(&self) -> crate::Result<Request> {
        let source: crate::Source = self.identity.source.parse()?;
        let source = self.commit.as_ref().and_then(|commit| source.at_commit(commit)).unwrap_or(source);
        Ok(Request { source, selection: self.identity.selection.clone(), sha256: self.identity.sha256 })
    }

    pub fn new(request: &Request, pin: &Pin) -> Self {
        Self {
            pin: pin.id(),
            seal: None,
            identity: request.identity(),
            commit: pin.commit().map(Into::into),
            bytes: pin.bytes(),
            files: pin.files().len() as u32,
            verification: pin.verification(),
        }
    }
}
