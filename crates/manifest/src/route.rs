//! Where a node gets a revision from. Files are routed in *shares*, so that a route stays small whatever their number.

use std::{cmp::Reverse, collections::BTreeSet};

use crate::{Digest, NodeName, Pin};

pub const MAX_SHARES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// One for each share, or none for a node that only serves.
    pub supplies: Vec<Supply>,
    /// The nodes that may read this revision from this one.
    pub readers: BTreeSet<NodeName>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Supply {
    /// This node is the share's one origin reader.
    Origin,
    /// The origin, though another node has the share, since this one can use no peer.
    Fallback,
    /// The parent, then spares for when it fails while the control plane is away.
    Peers(Vec<Peer>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub node: NodeName,
    /// A URL with no path.
    pub address: String,
}

impl NodeName {
    /// The name in this node's certificate. A node's own may be too long to go under a domain.
    pub fn certified(&self) -> String {
        format!("n{}.node.modelcache", Digest::of(self.as_str()).prefix(32))
    }
}

impl Pin {
    /// The share of each file. Nodes of neighbouring releases must deal them alike.
    pub fn shares(&self) -> Vec<usize> {
        let mut largest_first: Vec<_> = (0..self.files().len()).collect();
        largest_first.sort_by_key(|index| Reverse(self.files()[*index].size));
        let mut shares = vec![0; largest_first.len()];
        largest_first
            .into_iter()
            .enumerate()
            .for_each(|(rank, index)| shares[index] = rank % MAX_SHARES);
        shares
    }
}
