//! What the backend tells the policy about a model's surroundings.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use modelcache_manifest::{Error, Name, NodeName, Policy};

use super::writer::WriterFacts;

/// Where a model may go, and who uses it there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// The usable groups. For a cluster-wide model, each has the namespaces that may use it there.
    pub groups: BTreeMap<Name, BTreeSet<Name>>,
    /// Those of `groups` that the spec no longer names. Their nodes only serve uploads to the rest.
    pub former_groups: BTreeSet<Name>,
    /// Why the model cannot go to some group that its spec names.
    pub obstacle: Option<Error>,
    /// Why one of its groups has no live node, unless that group is simply scaled to zero.
    pub vacancy: Option<String>,
    /// Whether every namespace may use it, in each of its groups. Only an admin can declare that.
    pub is_for_everyone: bool,
    /// Whether its source may be read with credentials, and so may be private.
    pub has_credentials: bool,
    /// The uid of its namespace.
    pub tenant: String,
    pub pods: MountedNames,
    /// The nodes that should hold it, apart from those that are chosen for its `copies`.
    pub fetched_ahead: BTreeSet<NodeName>,
    /// The claims that are ready for pods.
    pub claims: Vec<String>,
    /// Why some claim is not ready.
    pub claim_error: Option<Error>,
    pub writer: Option<WriterFacts>,
    /// They are sorted by name.
    pub policies: Vec<AppliedPolicy>,
    /// It is filled only if there are policies.
    pub pod_mounts: BTreeSet<PodMount>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AppliedPolicy {
    pub policy: Arc<Policy>,
    /// Those of a cluster-wide model's namespaces that the policy selects. It is empty for all.
    pub namespaces: BTreeSet<Name>,
}

impl AppliedPolicy {
    pub fn applies_in(&self, namespace: &Name) -> bool {
        self.namespaces.is_empty() || self.namespaces.contains(namespace)
    }
}

/// One of the names by which a pod mounts a model.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodMount {
    pub namespace: Name,
    pub pod: String,
    pub group: Name,
    pub name: String,
    /// In seconds since 1970.
    pub created_at: u64,
}

/// The names of the revisions and links by which pods mount a model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MountedNames {
    /// These include the names of pods that have no node yet.
    pub anywhere: BTreeSet<String>,
    pub by_node: BTreeMap<NodeName, BTreeSet<String>>,
}
