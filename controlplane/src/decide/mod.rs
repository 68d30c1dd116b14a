//! Every decision about a model, as a function of a snapshot and a time. No I/O.

pub mod assignment;
pub mod rollout;
pub mod routes;
pub mod spread;
pub mod status;
#[cfg(test)]
mod tests;
mod tree;
pub mod writing;

use std::collections::{BTreeMap, BTreeSet};

use modelcache_manifest::{Error, Name, NodeName, PinId, ReplicaReport, ReplicaState};

/// Where a model may go, and who uses it there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Each with the namespaces that may use a model of the whole cluster there.
    pub groups: BTreeMap<Name, BTreeSet<Name>>,
    /// Why it cannot go to some group that its spec names.
    pub obstacle: Option<Error>,
    /// Why a group has no live node, if it is not simply scaled to zero.
    pub vacancy: Option<String>,
    /// The uid of its namespace.
    pub tenant: String,
    pub pods: Pods,
    /// The claims that are ready for pods.
    pub claims: Vec<String>,
    /// Why some claim is not.
    pub claim_error: Option<Error>,
    pub writer: Option<writing::Writer>,
}

/// The names by which pods mount a model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pods {
    /// Of pods that have no node yet, too.
    pub anywhere: BTreeSet<String>,
    pub by_node: BTreeMap<NodeName, BTreeSet<String>>,
}

/// A live node of one of the model's groups.
#[derive(Clone, Debug)]
pub struct Member {
    pub name: NodeName,
    pub group: Name,
    /// It should hold the model. One that need not may still have it, and serve it to peers.
    pub is_wanted: bool,
    pub is_connected: bool,
    /// Its daemon has been silent for longer than a restart takes, or its disk has lately failed this model.
    pub is_lost: bool,
    /// `None` until its daemon has said.
    pub free_bytes: Option<u64>,
    /// Its daemon has not had the time to connect to this leader yet.
    pub is_expected: bool,
    pub address: String,
    pub zone: String,
    /// What it last reported of this model.
    pub copies: Vec<ReplicaReport>,
}

impl Member {
    pub fn copy(&self, pin: PinId) -> Option<&ReplicaReport> {
        self.copies.iter().find(|copy| copy.pin == pin)
    }

    pub fn has(&self, pin: PinId) -> bool {
        self.copy(pin)
            .is_some_and(|copy| copy.state == ReplicaState::Ready)
    }

    pub fn failure(&self, pin: PinId) -> Option<&Error> {
        self.copy(pin)?.state.error()
    }
}
