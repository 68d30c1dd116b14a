//! Computes the routes of one revision, which tell each node where to download each share from.
//!
//! The nodes form a separate tree for each share. `tree` plans one such tree, and this module
//! converts between the nodes' reports, the trees and the routes.

use std::collections::{BTreeSet, HashMap};

use modelcache_manifest::{
    Digest, FetchReport, NodeName, Peer, ReplicaReport, ReplicaState, Revision, Route, Supply,
};

use super::{
    member::Member,
    tree::{self, Edge, Vertex},
};

/// A route has up to this many spares from above the parent, and up to this many more that have the
/// complete revision.
const MAX_SPARES: usize = 3;
/// A node is never considered to be far behind another by fewer bytes than this.
const MIN_LAG_BYTES: u64 = 32 << 20;

pub type Routes = HashMap<NodeName, Route>;

/// Returns the node's replica if the node takes part in the trees, which it does while it fetches
/// the revision or has it. A node that only waits in a queue is left out, since it could block its
/// children forever.
fn active_replica<'a>(member: &'a Member, revision: &Revision) -> Option<&'a ReplicaReport> {
    if !member.is_connected {
        return None;
    }
    member
        .replica(revision.pin)
        .filter(|replica| replica.fetch.is_some() || replica.state == ReplicaState::Ready)
}

/// Whether to wait before choosing the nodes that read the origin, because no node has the revision
/// and some node is about to take part. `is_early` means that the first node has only just begun.
pub fn should_wait_for_nodes(revision: &Revision, members: &[Member], is_early: bool) -> bool {
    let has_warm_node = members
        .iter()
        .any(|member| member.is_connected && member.has(revision.pin));
    if has_warm_node {
        return false;
    }

    let is_about_to_fetch = |member: &Member| {
        member.is_wanted
            && member.is_connected
            && active_replica(member, revision).is_none()
            && member.failure(revision.pin).is_none()
    };
    members
        .iter()
        .any(|member| member.is_expected || (is_early && is_about_to_fetch(member)))
}

/// Computes the routes of a revision, changing the `previous` ones as little as possible.
pub fn routes(revision: &Revision, members: &[Member], previous: &Routes) -> Routes {
    let mut builder = RouteBuilder::new(revision, members, previous);
    let shares = builder.share_count();
    for share in 0..shares {
        // A node counts as far behind once it trails by a quarter of an average share.
        let max_lag = MIN_LAG_BYTES.max(revision.bytes / shares as u64 / 4);
        let edges = tree::plan(&builder.vertices(share), max_lag);
        builder.add_share(&edges);
    }
    builder.finish()
}

/// A node that takes part in the trees.
struct Participant<'a> {
    member: &'a Member,
    /// The node's progress. It is `None` if the node has the complete revision.
    fetch: Option<&'a FetchReport>,
    /// A hash of the node's name and the revision, which gives a tie-breaker for each share.
    seed: Digest,
    previous_route: Option<&'a Route>,
    /// The node's new route, which grows by one share at a time.
    route: Route,
}

impl Participant<'_> {
    fn tie_breaker(&self, share: usize) -> u64 {
        let low = self.seed.0[2 * share % 32];
        let high = self.seed.0[(2 * share + 1) % 32];
        u16::from_le_bytes([low, high]).into()
    }

    /// How many shares the new route reads from the origin so far.
    fn origin_load(&self) -> usize {
        let supplies = self.route.supplies.iter();
        supplies.filter(|supply| **supply == Supply::Origin).count()
    }

    fn as_peer(&self) -> Peer {
        Peer {
            node: self.member.name.clone(),
            address: self.member.address.clone(),
        }
    }
}

/// Collects the routes share by share. The trees identify a node by its index in `participants`.
struct RouteBuilder<'a> {
    participants: Vec<Participant<'a>>,
    index_by_name: HashMap<&'a NodeName, usize>,
    /// Some nodes that have the complete revision. They are spares for every other node.
    warm_spares: Vec<usize>,
}

impl<'a> RouteBuilder<'a> {
    fn new(revision: &Revision, members: &'a [Member], previous: &'a Routes) -> Self {
        let mut participants = Vec::new();
        let mut index_by_name = HashMap::new();
        let mut warm_spares = Vec::new();
        for member in members {
            let Some(replica) = active_replica(member, revision) else {
                continue;
            };
            let index = participants.len();
            index_by_name.insert(&member.name, index);
            if replica.fetch.is_none() && warm_spares.len() < MAX_SPARES {
                warm_spares.push(index);
            }
            participants.push(Participant {
                member,
                fetch: replica.fetch.as_ref(),
                seed: Digest::of_fields([member.name.as_str().as_bytes(), &revision.pin.0.0]),
                previous_route: previous.get(&member.name),
                route: Route::default(),
            });
        }
        Self {
            participants,
            index_by_name,
            warm_spares,
        }
    }

    /// The number of shares, according to the nodes that are fetching.
    fn share_count(&self) -> usize {
        self.participants
            .iter()
            .filter_map(|participant| participant.fetch)
            .map(|fetch| fetch.shares_done.len())
            .max()
            .unwrap_or(0)
    }

    fn vertices(&self, share: usize) -> Vec<Vertex<'a>> {
        self.participants
            .iter()
            .map(|participant| self.vertex(participant, share))
            .collect()
    }

    fn vertex(&self, participant: &Participant<'a>, share: usize) -> Vertex<'a> {
        let complete = Vertex {
            zone: &participant.member.zone,
            is_complete: true,
            bytes_done: u64::MAX,
            unusable: Vec::new(),
            slow: Vec::new(),
            tie_breaker: participant.tie_breaker(share),
            origin_load: participant.origin_load(),
            previous: self.previous_edge(participant, share),
        };
        let Some(fetch) = participant.fetch else {
            return complete;
        };
        Vertex {
            is_complete: false,
            bytes_done: fetch.shares_done.get(share).copied().unwrap_or(0),
            unusable: self.indexes_of(&fetch.unusable),
            slow: self.indexes_of(&fetch.slow),
            ..complete
        }
    }

    /// Returns `None` if the node had no route, or if its parent no longer takes part.
    fn previous_edge(&self, participant: &Participant<'a>, share: usize) -> Option<Edge> {
        match participant.previous_route?.supplies.get(share)? {
            Supply::Origin => Some(Edge::Origin),
            Supply::Fallback => Some(Edge::Fallback),
            Supply::Peers(peers) => {
                let parent = self.index_by_name.get(&peers.first()?.node)?;
                Some(Edge::Parent(*parent))
            }
        }
    }

    fn indexes_of(&self, names: &BTreeSet<NodeName>) -> Vec<usize> {
        names
            .iter()
            .filter_map(|name| self.index_by_name.get(name).copied())
            .collect()
    }

    /// Appends the next share, whose tree is `edges`, to the route of each node that is fetching.
    fn add_share(&mut self, edges: &[Edge]) {
        for (index, edge) in edges.iter().enumerate() {
            let supply = match *edge {
                Edge::Complete => continue,
                Edge::Origin => Supply::Origin,
                Edge::Fallback => Supply::Fallback,
                Edge::Parent(parent) => {
                    let reader = self.participants[index].member;
                    let mut peers = Vec::new();
                    for peer_index in self.parent_and_spares(parent, edges) {
                        let peer = &mut self.participants[peer_index];
                        peer.route.readers.insert(reader.name.clone());
                        peers.push(peer.as_peer());
                    }
                    Supply::Peers(peers)
                }
            };
            self.participants[index].route.supplies.push(supply);
        }
    }

    /// Lists the parent, its nearest ancestors, and then the warm spares. Switching to a spare
    /// cannot create a cycle, since no spare reads through the node.
    fn parent_and_spares(&self, parent: usize, edges: &[Edge]) -> Vec<usize> {
        let ancestors = std::iter::successors(Some(parent), |index| edges[*index].parent());
        let mut peers: Vec<usize> = ancestors.take(1 + MAX_SPARES).collect();
        for spare in &self.warm_spares {
            if !peers.contains(spare) {
                peers.push(*spare);
            }
        }
        peers
    }

    /// Returns the routes that are not empty.
    fn finish(self) -> Routes {
        self.participants
            .into_iter()
            .filter(|participant| participant.route != Route::default())
            .map(|participant| (participant.member.name.clone(), participant.route))
            .collect()
    }
}
