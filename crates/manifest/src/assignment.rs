//! What the control plane wants on a node. Nothing here is secret, so daemons keep it on disk.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Error, Identity, ModelKey, Name, Pin, PinId, Request, SealId, Verification};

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
    #[serde(rename = "problem")]
    pub error: Option<Error>,
    /// Changes with the spec or its credentials, which makes a failed fetch worth trying again at once.
    pub retry_token: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub writing: Option<Writing>,
    /// The model's revisions are not known, and `error` says why. `history` has their names, as far as those are.
    #[serde(skip)]
    pub is_frozen: bool,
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
    /// Adds or replaces the models of `changes`, and keeps all in the order of their keys. A frozen model keeps the
    /// revisions that it has in `previous`.
    pub fn update(&mut self, changes: Self, previous: &Self) {
        self.epoch = changes.epoch;
        for model in changes.models {
            let before = previous
                .place_of(&model.key)
                .ok()
                .map(|place| &previous.models[place]);
            let model = model.after(before);
            match self.place_of(&model.key) {
                Ok(place) => self.models[place] = model,
                Err(place) => self.models.insert(place, model),
            }
        }
    }

    fn place_of(&self, key: &ModelKey) -> Result<usize, usize> {
        self.models.binary_search_by(|it| it.key.cmp(key))
    }
}

impl Assignment {
    /// A frozen assignment takes the revisions of the one before it, so that they go on serving.
    fn after(mut self, previous: Option<&Self>) -> Self {
        if !std::mem::take(&mut self.is_frozen) {
            return self;
        }
        let Some(previous) = previous.filter(|previous| self.is_same_model_as(previous)) else {
            return self;
        };
        let still_needed = previous
            .all_revisions()
            .filter_map(|it| Some((it.pin, *previous.needs.get(&it.pin)?)));
        self.needs.extend(still_needed);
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
            writing: previous.writing.clone(),
            history: history.into_iter().collect(),
            ..self
        }
    }

    /// A name may have gone to another model, or another tenant, while the node was disconnected.
    fn is_same_model_as(&self, previous: &Self) -> bool {
        let shares_a_revision = previous
            .revisions
            .iter()
            .any(|it| self.history.contains(&it.pin.revision()));
        self.tenant == previous.tenant && (shares_a_revision || self.identity == previous.identity)
    }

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
    pub seal: Option<SealId>,
    pub identity: Identity,
    pub commit: Option<String>,
    pub bytes: u64,
    pub files: u32,
    pub verification: Verification,
    /// See [`Pin::checksums`]. Release 0.1.0 did not record it, and daemons are not told.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub checksums: BTreeMap<String, u32>,
}

impl Revision {
    /// What resolves to this very revision, as far as that can be said without a URL's secrets.
    pub fn request(&self) -> crate::Result<Request> {
        let source: crate::Source = self.identity.source.parse()?;
        let source = self
            .commit
            .as_ref()
            .and_then(|commit| source.at_commit(commit))
            .unwrap_or(source);
        let Identity {
            selection,
            sha256,
            unpack,
            ..
        } = self.identity.clone();
        Ok(Request {
            source,
            selection,
            sha256,
            unpack,
            has_empty_pattern: false,
            written_as: None,
        })
    }

    /// Release 0.1.0 left out or misread the layers of some packers. Only resolving the source again can tell.
    pub fn may_be_misread(&self) -> bool {
        self.identity.source.starts_with("oci://")
            && self.commit.is_some()
            && self.checksums.is_empty()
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
            checksums: pin.checksums(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assignment(source: &str) -> Assignment {
        Assignment {
            key: ModelKey::parse("", "m").unwrap(),
            identity: Request::parse(source, &[], &[], "").unwrap().identity(),
            revisions: Vec::new(),
            earlier: Vec::new(),
            history: Vec::new(),
            links: BTreeMap::new(),
            needs: BTreeMap::new(),
            namespaces: BTreeSet::new(),
            tenant: "tenant".into(),
            error: None,
            retry_token: String::new(),
            writing: None,
            is_frozen: true,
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
        }];
        previous.needs.insert(pin, Need::Prefetch);
        previous.namespaces.insert("revoked".parse().unwrap());

        let kept = assignment("o/m").after(Some(&previous));
        assert_eq!(
            (&kept.revisions, &kept.needs),
            (&previous.revisions, &previous.needs)
        );
        assert!(kept.namespaces.is_empty());

        let keeps = |next: Assignment| !next.after(Some(&previous)).revisions.is_empty();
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
            is_frozen: false,
            ..assignment("o/m")
        }));
    }
}
