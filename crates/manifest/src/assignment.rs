//! The desired state of a node: the models that the control plane assigns to it.
//!
//! Nothing here is secret, so daemons may keep it on disk.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    Approval, Collection, Error, HubName, Identity, ModelKey, Name, Pin, PinId, Request, SealId,
    Verification,
};

/// The name of the link, in a model's folder, to the revision that new pods get.
pub const CURRENT: &str = "current";
/// The path of the staging folder inside a writer's container.
pub const WRITER_FOLDER: &str = "/mnt/models";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Desired {
    /// A number that grows with each new leader, so that a daemon can recognise a former one.
    pub epoch: u64,
    pub models: Vec<Assignment>,
}

/// One model, as it is assigned to one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub key: ModelKey,
    /// What the spec asks for now, which may not be resolved yet.
    pub identity: Identity,
    /// The first revision is the current one. Any other is being rolled out.
    pub revisions: Vec<Revision>,
    /// The replaced revisions that some pod still names.
    pub earlier: Vec<Revision>,
    /// The names of all replaced revisions that a pod may yet ask for.
    pub history: Vec<String>,
    /// Those of `history` that are evicted only when the disk is full.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kept: Vec<String>,
    /// The names of the revisions that no eviction may take from this node, since they have no
    /// origin and too few other nodes are sure to keep them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub protected: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collection: Option<Collection>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hub_name: Option<HubName>,
    /// Whether the Hub endpoint may give the model to any caller.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_shared: bool,
    /// Whether the control plane must approve what archives or a writer give, before that is
    /// published.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_approval: bool,
    /// The revisions that a policy keeps from new readers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub forbidden: Vec<Forbidden>,
    /// Whether a pod on the node mounts `current`. That link then stays on a replaced revision
    /// until the node has the new one, so that the pod's containers can restart.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub holds_current: bool,
    /// The other names by which pods mount a revision.
    pub links: BTreeMap<String, PinId>,
    /// The revisions to fetch. A revision with no entry is served if the node has it, but is not
    /// fetched.
    pub needs: BTreeMap<PinId, Need>,
    /// The namespaces that may use the model, if it is cluster-wide.
    pub namespaces: BTreeSet<Name>,
    /// An id that tells the model's namespace from an earlier one of the same name. It is empty
    /// where there is no such id.
    pub tenant: String,
    /// Why the spec is not resolved.
    #[serde(rename = "problem")]
    pub error: Option<Error>,
    /// A value that changes with the spec or its credentials. After a change, a failed fetch is
    /// worth retrying at once.
    pub retry_token: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writing: Option<Writing>,
    /// The spec's priority. A higher one is fetched first.
    #[serde(default)]
    pub priority: i32,
    /// Whether the model's revisions are unknown. If so, `error` says why, and `history` has those
    /// of their names that are known.
    #[serde(skip)]
    pub is_frozen: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forbidden {
    pub pin: PinId,
    pub policy: String,
    /// Those of a cluster-wide model's namespaces that the policy selects. It is empty for all.
    pub namespaces: BTreeSet<Name>,
    pub error: Error,
}

impl Forbidden {
    pub fn applies_in(&self, namespace: &Name) -> bool {
        self.namespaces.is_empty() || self.namespaces.contains(namespace)
    }
}

/// A revision that no node has yet, and that a writer is to produce. Nodes wait for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Writing {
    pub pin: PinId,
    /// The writer's staging folder. It is present only for the one node where the writer runs.
    pub staging: Option<Staging>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Staging {
    /// The name of one attempt of the writer, and of its folder.
    pub run: Name,
    /// The limit on the size of the writer's output.
    pub most_bytes: Option<u64>,
    /// Whether the writer has finished successfully.
    pub is_written: bool,
}

/// Why a node should fetch a revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Need {
    /// Nothing waits for the revision yet.
    Prefetch,
    /// A pod or a caller on the node waits for the revision.
    Awaited,
}

/// What some pods mount of one model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mounts {
    /// The names of the mounted revisions and links, which may include `current`.
    pub names: BTreeSet<String>,
    /// When the oldest pod that mounts `current` was created, in seconds since 1970.
    pub current_since: Option<u64>,
    /// For a collection, the UID of its namespace. It may have no member that would state that.
    pub tenant: String,
}

/// What the pods of one node mount, including models that have been deleted.
pub type InUse = BTreeMap<ModelKey, Mounts>;

impl Desired {
    /// Adds or replaces the models of `changes`, and keeps the list sorted by key. A frozen model
    /// keeps the revisions that it has in `previous`.
    pub fn update(&mut self, changes: Self, previous: &Self) {
        self.epoch = changes.epoch;
        for model in changes.models {
            let before = previous.model(&model.key);
            let model = model.inherit_if_frozen(before);
            match self.index_of(&model.key) {
                Ok(index) => self.models[index] = model,
                Err(index) => self.models.insert(index, model),
            }
        }
    }

    pub fn remove(&mut self, key: &ModelKey) {
        if let Ok(index) = self.index_of(key) {
            self.models.remove(index);
        }
    }

    pub fn model(&self, key: &ModelKey) -> Option<&Assignment> {
        Some(&self.models[self.index_of(key).ok()?])
    }

    /// Returns the index of a model, or as an error the index at which to insert it.
    fn index_of(&self, key: &ModelKey) -> Result<usize, usize> {
        self.models.binary_search_by(|model| model.key.cmp(key))
    }
}

impl Assignment {
    /// Makes an assignment that has no revisions.
    pub fn new(key: ModelKey, identity: Identity) -> Self {
        Self {
            key,
            identity,
            revisions: Vec::new(),
            earlier: Vec::new(),
            history: Vec::new(),
            kept: Vec::new(),
            holds_current: false,
            links: BTreeMap::new(),
            needs: BTreeMap::new(),
            namespaces: BTreeSet::new(),
            tenant: String::new(),
            error: None,
            retry_token: String::new(),
            protected: Vec::new(),
            collection: None,
            hub_name: None,
            is_shared: false,
            needs_approval: false,
            forbidden: Vec::new(),
            writing: None,
            priority: 0,
            is_frozen: false,
        }
    }

    /// Gives a frozen assignment the revisions of the previous one, so that they are still served.
    /// The result is never frozen.
    fn inherit_if_frozen(mut self, previous: Option<&Self>) -> Self {
        if !self.is_frozen {
            return self;
        }
        self.is_frozen = false;
        let Some(previous) = previous.filter(|previous| self.is_same_model_as(previous)) else {
            return self;
        };

        for revision in previous.all_revisions() {
            if let Some(need) = previous.needs.get(&revision.pin) {
                self.needs.insert(revision.pin, *need);
            }
        }
        let history: BTreeSet<_> = self
            .history
            .iter()
            .chain(&previous.history)
            .cloned()
            .collect();
        Self {
            revisions: previous.revisions.clone(),
            earlier: previous.earlier.clone(),
            links: previous.links.clone(),
            kept: previous.kept.clone(),
            protected: previous.protected.clone(),
            collection: previous.collection.clone(),
            hub_name: previous.hub_name.clone(),
            is_shared: self.is_shared && previous.is_shared,
            forbidden: previous.forbidden.clone(),
            writing: previous.writing.clone(),
            history: history.into_iter().collect(),
            ..self
        }
    }

    /// Whether both assignments are of the same model. An equal key does not show that, because the
    /// name may have passed to another model or tenant while the node was disconnected.
    fn is_same_model_as(&self, previous: &Self) -> bool {
        let has_common_revision = previous
            .revisions
            .iter()
            .any(|revision| self.history.contains(&revision.pin.revision()));
        self.tenant == previous.tenant
            && (has_common_revision || self.identity == previous.identity)
    }

    pub fn all_revisions(&self) -> impl Iterator<Item = &Revision> {
        self.revisions.iter().chain(&self.earlier)
    }

    /// Why new readers in the namespace may not have the revision.
    pub fn prohibition(&self, pin: PinId, namespace: &Name) -> Option<&Error> {
        let mut forbidden = self.forbidden.iter();
        let found = forbidden.find(|it| it.pin == pin && it.applies_in(namespace));
        found.map(|forbidden| &forbidden.error)
    }

    pub fn is_open_to(&self, namespace: &Name) -> bool {
        self.key.namespace == *namespace || self.namespaces.contains(namespace)
    }
}

/// A summary of a revision. It refers to the pin and the seal by id, because they can be too large
/// to send along.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    pub pin: PinId,
    pub seal: Option<SealId>,
    pub identity: Identity,
    pub commit: Option<String>,
    pub bytes: u64,
    pub files: u32,
    pub verification: Verification,
    /// See [`Pin::checksums`]. Release 0.1.0 did not record it, and daemons are not told.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub checksums: BTreeMap<String, u32>,
    /// Whether a caller has sent its files, so that it has no origin. Daemons are not told.
    #[serde(
        default,
        rename = "isUploaded",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub is_uploaded: bool,
}

impl Revision {
    /// Returns a request that resolves to this same revision, as far as that is possible without a
    /// URL's secrets.
    pub fn request(&self) -> crate::Result<Request> {
        let request = self.identity.request()?;
        let at_commit = self
            .commit
            .as_ref()
            .and_then(|commit| request.source.at_commit(commit));
        Ok(Request {
            source: at_commit.unwrap_or(request.source),
            ..request
        })
    }

    /// Whether its name or its commit starts with `version`.
    pub fn has_version(&self, version: &str) -> bool {
        let commit = self.commit.as_ref();
        self.pin.revision().starts_with(version)
            || commit.is_some_and(|commit| commit.starts_with(version))
    }

    /// Whether this is an OCI revision that release 0.1.0 pinned. That release left out or misread
    /// the layers of some packing tools, and only resolving the source again can tell.
    pub fn may_be_misread(&self) -> bool {
        self.identity.source.starts_with("oci://")
            && self.commit.is_some()
            && self.checksums.is_empty()
    }

    /// The commit under which Hub clients find it. Unless its source is a Hub, that is the start of
    /// its pin's id.
    pub fn hub_commit(&self) -> String {
        match &self.commit {
            Some(commit) if self.identity.source.starts_with("hf://") => commit.clone(),
            _ => self.pin.0.prefix(40),
        }
    }

    /// A signature verifies every file that its signer has not chosen to ignore.
    pub fn approved(mut self, approval: &Approval) -> Self {
        if !approval.signers.is_empty() {
            self.verification = Verification::Verified;
        }
        self
    }

    pub fn new(request: &Request, pin: &Pin) -> Self {
        Self::of(request.identity(), pin)
    }

    pub fn of(identity: Identity, pin: &Pin) -> Self {
        Self {
            pin: pin.id(),
            seal: None,
            identity,
            commit: pin.commit().map(Into::into),
            bytes: pin.bytes(),
            files: pin.files().len() as u32,
            verification: pin.verification(),
            checksums: pin.checksums(),
            is_uploaded: pin.is_uploaded(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assignment(source: &str) -> Assignment {
        let identity = Request::parse(source, &[], &[], "").unwrap().identity();
        Assignment {
            tenant: "tenant".into(),
            is_frozen: true,
            ..Assignment::new(ModelKey::parse("", "m").unwrap(), identity)
        }
    }

    #[test]
    fn a_frozen_assignment_keeps_the_revisions_of_the_same_model_and_takes_the_new_access() {
        let pin = PinId(crate::Digest::of("v1"));
        let mut previous = assignment("o/m");
        let identity = previous.identity.clone();
        let verification = Verification::Verified;
        previous.revisions = vec![Revision {
            pin,
            seal: None,
            identity,
            commit: None,
            bytes: 1,
            files: 1,
            verification,
            checksums: BTreeMap::new(),
            is_uploaded: false,
        }];
        previous.needs.insert(pin, Need::Prefetch);
        previous.namespaces.insert("revoked".parse().unwrap());

        let kept = assignment("o/m").inherit_if_frozen(Some(&previous));
        assert_eq!(kept.revisions, previous.revisions);
        assert_eq!(kept.needs, previous.needs);
        assert!(kept.namespaces.is_empty());

        let keeps =
            |next: Assignment| !next.inherit_if_frozen(Some(&previous)).revisions.is_empty();
        assert!(keeps(Assignment {
            history: vec![pin.revision()],
            ..assignment("o/edited")
        }));
        assert!(!keeps(assignment("o/other")));
        assert!(!keeps(Assignment {
            tenant: "next".into(),
            ..assignment("o/m")
        }));
        assert!(!keeps(Assignment {
            priority: 0,
            is_frozen: false,
            ..assignment("o/m")
        }));
    }
}
