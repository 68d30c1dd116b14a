//! What a node holds, as it tells the control plane.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::{Error, ModelKey, Name, NodeName, PinId, Warning};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeReport {
    pub capacity: Capacity,
    pub copies: Vec<ReplicaReport>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub cached_bytes: u64,
    /// The cache shares a filesystem with the system, which usually means that a mount is missing.
    pub is_on_root_disk: bool,
}

/// One revision of one model on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaReport {
    pub key: ModelKey,
    pub pin: PinId,
    pub state: ReplicaState,
    pub bytes_done: u64,
    pub bytes_total: u64,
    pub traffic: Traffic,
    /// It reads the origin, or lately did, for want of a usable peer.
    pub is_fallback: bool,
    /// Present while files are being fetched, even if the state still shows an earlier failure.
    pub fetch: Option<FetchReport>,
    /// The writer's run whose folder is open, or that the failure is about.
    pub run: Option<Name>,
    /// When it was published here, in seconds since 1970.
    pub ready_since: Option<u64>,
    /// What the files of a ready copy show. `None` until they are checked, which release 0.1.0 never does.
    pub warnings: Option<Vec<Warning>>,
}

/// Where a copy's bytes came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub origin_bytes: u64,
    pub peer_bytes: u64,
}

/// What the control plane routes by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FetchReport {
    pub shares_done: Vec<u64>,
    /// Peers that it cannot reach, or that gave it wrong bytes.
    pub unusable: BTreeSet<NodeName>,
    pub slow: BTreeSet<NodeName>,
}

impl ReplicaReport {
    pub fn new(
        key: ModelKey,
        pin: PinId,
        state: ReplicaState,
        bytes_done: u64,
        bytes_total: u64,
    ) -> Self {
        Self {
            key,
            pin,
            state,
            bytes_done,
            bytes_total,
            traffic: Traffic::default(),
            is_fallback: false,
            fetch: None,
            run: None,
            ready_since: None,
            warnings: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicaState {
    Queued,
    Fetching,
    Ready,
    /// The node keeps trying, with growing pauses.
    Failed(Error),
}

impl ReplicaState {
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Queued => "Queued",
            Self::Fetching => "Fetching",
            Self::Ready => "Ready",
            Self::Failed(_) => "Failed",
        }
    }

    pub fn error(&self) -> Option<&Error> {
        if let Self::Failed(error) = self {
            Some(error)
        } else {
            None
        }
    }
}

impl NodeReport {
    pub fn copy(&self, key: &ModelKey, pin: PinId) -> Option<&ReplicaReport> {
        self.copies
            .iter()
            .find(|copy| copy.pin == pin && copy.key == *key)
    }

    /// Only the copies that are new or have changed. `None` if one has gone, which that could not tell.
    pub fn changes_since(&self, earlier: &Self) -> Option<Self> {
        let mut earlier: HashMap<_, _> = earlier
            .copies
            .iter()
            .map(|copy| ((&copy.key, copy.pin), copy))
            .collect();
        let changed = self
            .copies
            .iter()
            .filter(|copy| earlier.remove(&(&copy.key, copy.pin)) != Some(copy));
        let copies = changed.cloned().collect();
        earlier.is_empty().then_some(Self {
            capacity: self.capacity,
            copies,
        })
    }
}
