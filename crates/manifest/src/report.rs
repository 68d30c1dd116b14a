//! The report that a node sends to the control plane: its disk space, and its replicas.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::{Error, ModelKey, Name, NodeName, PinId, RelPath, Warning};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeReport {
    pub capacity: Capacity,
    pub replicas: Vec<ReplicaReport>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub cached_bytes: u64,
    /// Whether the cache shares a filesystem with the operating system, which usually means that a
    /// mount is missing.
    pub is_on_root_disk: bool,
}

/// The state of a replica, which is one revision of one model on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicaReport {
    pub key: ModelKey,
    pub pin: PinId,
    pub state: ReplicaState,
    pub bytes_done: u64,
    pub bytes_total: u64,
    pub traffic: Traffic,
    /// Whether the node reads the origin, or did so recently, because it has no usable peer.
    pub is_fallback: bool,
    /// The progress of the fetch. It is present while files are being fetched, even if `state`
    /// still shows an earlier failure. It is boxed, since the control plane keeps every replica's
    /// report, and few have one.
    pub fetch: Option<Box<FetchReport>>,
    /// The writer's run whose staging folder is open, or that the failure is about.
    pub run: Option<Name>,
    /// When the replica was published on this node, in seconds since 1970.
    pub ready_since: Option<u64>,
    /// The warnings about a ready replica's files. It is `None` until they are checked, which
    /// release 0.1.0 never does.
    pub warnings: Option<Vec<Warning>>,
    /// The last damage that was found in the published copy, if that was lately.
    pub damage: Option<Box<Damage>>,
}

/// Files of a published copy that were found missing or wrong. The node repairs them by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    /// In seconds since 1970. No pod has started on the copy between then and its repair.
    pub found_at: u64,
    pub first_file: RelPath,
    pub files: u32,
}

/// Where a replica's bytes came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub origin_bytes: u64,
    pub peer_bytes: u64,
}

/// The progress of a fetch, from which the control plane computes routes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FetchReport {
    /// How many bytes of each share the node can serve.
    pub shares_done: Vec<u64>,
    /// How many bytes of each share it still lacks, as far as their sizes are known. It is zero for
    /// a share that cannot be resumed, whose reader must not be replaced. Release 0.1.0 leaves it
    /// empty.
    pub shares_left: Vec<u64>,
    /// How many bytes a second each peer has sent, while it was asked for any.
    pub peer_rates: BTreeMap<NodeName, u64>,
    /// Whether a pod or a caller on the node waits for the revision.
    pub is_awaited: bool,
    /// Whether the download is paused for one of higher priority.
    pub is_yielding: bool,
    /// The peers that the node cannot reach, or that sent it wrong bytes.
    pub unusable: BTreeSet<NodeName>,
    /// The peers that send too slowly.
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
            damage: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicaState {
    Queued,
    Fetching,
    Ready,
    /// The last attempt failed. The node keeps retrying, with backoff.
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
    pub fn replica(&self, key: &ModelKey, pin: PinId) -> Option<&ReplicaReport> {
        self.replicas
            .iter()
            .find(|replica| replica.pin == pin && replica.key == *key)
    }

    /// Returns a report with only the replicas that are new or have changed since `earlier`.
    ///
    /// Returns `None` if a replica has been removed, because a partial report cannot express that.
    pub fn changes_since(&self, earlier: &Self) -> Option<Self> {
        let mut unmatched: HashMap<_, _> = earlier
            .replicas
            .iter()
            .map(|replica| ((&replica.key, replica.pin), replica))
            .collect();

        let mut changed = Vec::new();
        for replica in &self.replicas {
            let before = unmatched.remove(&(&replica.key, replica.pin));
            if before != Some(replica) {
                changed.push(replica.clone());
            }
        }

        if !unmatched.is_empty() {
            return None;
        }
        Some(Self {
            capacity: self.capacity,
            replicas: changed,
        })
    }
}
