//! Every decision about a model, as a function of a snapshot and a time. No I/O.

pub mod rollout;
pub mod routes;
pub mod status;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeSet;

use modelcache_manifest::{CopyReport, CopyState, Name, NodeName, PinId, Problem};

/// Where a model may go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    pub groups: BTreeSet<Name>,
    /// Why it cannot go to some group that its spec names.
    pub obstacle: Option<Problem>,
    /// Why a group has no live node, if it is not simply scaled to zero.
    pub vacancy: Option<String>,
}

/// A live node that should hold the model.
#[derive(Clone, Debug)]
pub struct Member {
    pub name: NodeName,
    pub is_connected: bool,
    /// Its daemon has not had the time to connect to this leader yet.
    pub is_expected: bool,
    pub address: String,
    pub zone: String,
    /// What it last reported of this model.
    pub copies: Vec<CopyReport>,
}

impl Member {
    pub fn copy(&self, pin: PinId) -> Option<&CopyReport> {
        self.copies.iter().find(|copy| copy.pin == pin)
    }

    pub fn has(&self, pin: PinId) -> bool {
        self.copy(pin).is_some_and(|copy| copy.state == CopyState::Ready)
    }

    pub fn failure(&self, pin: PinId) -> Option<&Problem> {
        self.copy(pin)?.state.problem()
    }
}
