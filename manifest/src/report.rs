//! What a node holds, as it tells the control plane.

use crate::{ModelKey, PinId, Problem};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeReport {
    pub capacity: Capacity,
    pub copies: Vec<CopyReport>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

/// One revision of one model on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopyReport {
    pub key: ModelKey,
    pub pin: PinId,
    pub state: CopyState,
    pub bytes_done: u64,
    pub bytes_total: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CopyState {
    Queued,
    Fetching,
    Ready,
    /// The node keeps trying, with growing pauses.
    Failed(Problem),
}

impl CopyState {
    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Queued => "Queued",
            Self::Fetching => "Fetching",
            Self::Ready => "Ready",
            Self::Failed(_) => "Failed",
        }
    }

    pub fn problem(&self) -> Option<&Problem> {
        if let Self::Failed(problem) = self { Some(problem) } else { None }
    }
}

impl NodeReport {
    pub fn copy(&self, key: &ModelKey, pin: PinId) -> Option<&CopyReport> {
        self.copies.iter().find(|copy| copy.pin == pin && copy.key == *key)
    }
}
