//! Routes, which tell a node where to fetch a revision from.
//!
//! A revision's files are grouped into *shares*, and a route has one entry per share, so that it
//! stays small however many files there are.

use std::{cmp::Reverse, collections::BTreeSet};

use crate::{Digest, NodeName, Pin};

pub const MAX_SHARES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The source of each share. It is empty for a node that only serves the revision.
    pub supplies: Vec<Supply>,
    /// The nodes that may read this revision from this node.
    pub readers: BTreeSet<NodeName>,
}

/// Where a node fetches one share from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Supply {
    /// The node reads the origin, as the one node that is chosen to do so for this share.
    Origin,
    /// The node reads the origin although another node has the share, because it can use no peer.
    Fallback,
    /// The node reads from the first peer, its parent. The others are spares, in case the parent
    /// fails while the control plane is unreachable.
    Peers(Vec<Peer>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub node: NodeName,
    /// The peer's URL, which has no path.
    pub address: String,
}

impl NodeName {
    /// Returns the DNS name in this node's certificate. It is built from a hash, because the node's
    /// own name may be too long to fit under a domain.
    pub fn certificate_name(&self) -> String {
        format!("n{}.node.modelcache", Digest::of(self.as_str()).prefix(32))
    }
}

impl Pin {
    /// Returns the share of each file, in the order of [`Self::files`].
    ///
    /// Files are assigned round-robin, largest first. This must not change, because nodes of
    /// neighbouring releases have to agree on it.
    pub fn shares(&self) -> Vec<usize> {
        let mut largest_first: Vec<_> = (0..self.files().len()).collect();
        largest_first.sort_by_key(|index| Reverse(self.files()[*index].size));

        let mut shares = vec![0; largest_first.len()];
        for (rank, index) in largest_first.into_iter().enumerate() {
            shares[index] = rank % MAX_SHARES;
        }
        shares
    }
}
