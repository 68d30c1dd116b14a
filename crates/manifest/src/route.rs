//! Routes, which tell a node where to fetch a revision from.
//!
//! A revision's files are grouped into *shares*, and a route has one entry per share, so that it
//! stays small however many files there are.

use std::{cmp::Reverse, collections::BTreeSet};

use crate::{Digest, ModelKey, NodeName, Pin, PinId};

pub const MAX_SHARES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The source of each share. It is empty for a node that only serves the revision.
    pub supplies: Vec<Supply>,
    /// The nodes that may read this revision from this node.
    pub readers: BTreeSet<NodeName>,
    /// The files that the node reads from another revision, where it would read the origin.
    pub loans: Vec<Loan>,
    /// The nodes that may read one file of this revision from this node, each with that file's
    /// index. They need it for another revision.
    pub borrowers: BTreeSet<(NodeName, usize)>,
    /// Whether a pod or a caller waits for the revision on some node.
    pub is_awaited: bool,
}

/// Where a node fetches one share from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Supply {
    /// The node reads the origin, as the one node that is chosen to do so for this share.
    Origin,
    /// The node reads the origin although another node has the share, because it can use no peer.
    Fallback,
    Peers(PeerSet),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerSet {
    /// The node reads from all of these at once. The first is its parent in the share's tree.
    pub parents: Vec<Peer>,
    /// They are used if the parents fail and no new route comes.
    pub spares: Vec<Peer>,
}

/// A file that a peer has, or is fetching, as part of another revision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loan {
    /// The file's index in the borrower's pin.
    pub file: usize,
    pub lender: Peer,
    pub model: ModelKey,
    pub pin: PinId,
    /// The file's index in the lender's pin.
    pub lent_file: usize,
}

impl Loan {
    /// The URL path at which the lender serves the file.
    pub fn path(&self) -> String {
        format!("{}/{}", peer_path(&self.model, self.pin), self.lent_file)
    }
}

/// The URL path below which peers serve a revision's files, each under its index.
pub fn peer_path(model: &ModelKey, pin: PinId) -> String {
    format!("/peer/v1/{}/{}/{pin}", model.namespace, model.name)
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
