//! Computes the routes of one revision, which tell each node where to download each share from.
//!
//! The nodes form a separate tree for each share. `tree` plans one such tree, and this module
//! converts between the nodes' reports, the trees and the routes.

use std::collections::HashMap;

use modelcache_manifest::{
    Digest, FetchReport, NodeName, Peer, PeerSet, ReplicaReport, ReplicaState, Revision, Route,
    Supply,
};

use super::{
    bottleneck::Findings,
    member::Member,
    tree::{self, Edge, Shape, Vertex},
};

/// A route has up to this many spares from above the parent, and up to this many more that have the
/// complete revision.
const MAX_SPARES: usize = 3;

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

/// Whether a connected node has the complete revision.
pub fn has_warm_node(revision: &Revision, members: &[Member]) -> bool {
    members
        .iter()
        .any(|member| member.is_connected && member.has(revision.pin))
}

/// Whether to wait before choosing the nodes that read the origin, because no node has the revision
/// and some node is about to take part. `is_early` means that the first node has only just begun.
pub fn should_wait_for_nodes(revision: &Revision, members: &[Member], is_early: bool) -> bool {
    if has_warm_node(revision, members) {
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
pub fn routes(
    revision: &Revision,
    members: &[Member],
    previous: &Routes,
    findings: &Findings,
) -> Routes {
    let mut builder = RouteBuilder::new(revision, members, previous, findings);
    let shares = builder.share_count();
    for share in 0..shares {
        let vertices = builder.vertices(share);
        let edges = tree::plan(&vertices, Shape::for_share(revision.bytes / shares as u64));
        builder.add_share(&edges, &tree::extra_parents(&vertices, &edges));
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
    findings: &'a Findings,
}

impl<'a> RouteBuilder<'a> {
    fn new(
        revision: &Revision,
        members: &'a [Member],
        previous: &'a Routes,
        findings: &'a Findings,
    ) -> Self {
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
                fetch: replica.fetch.as_deref(),
                seed: Digest::of_fields([member.name.as_str().as_bytes(), &revision.pin.0.0]),
                previous_route: previous.get(&member.name),
                route: Route::default(),
            });
        }
        Self {
            participants,
            index_by_name,
            warm_spares,
            findings,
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
        let name = &participant.member.name;
        let complete = Vertex {
            zone: &participant.member.zone,
            is_complete: true,
            bytes_done: u64::MAX,
            unusable: Vec::new(),
            slow: Vec::new(),
            is_poor_reader: self.findings.poor_readers.contains(name),
            is_poor_parent: self.findings.poor_parents.contains(name),
            keeps_pace: self.findings.keeping_pace.contains(name),
            reader_rank: self.findings.reader_ranks.get(name).copied().unwrap_or(0),
            tie_breaker: participant.tie_breaker(share),
            origin_load: participant.origin_load(),
            previous: self.previous_edge(participant, share),
        };
        let Some(fetch) = participant.fetch else {
            return complete;
        };
        let doubtful = self
            .findings
            .doubtful_parents
            .get(name)
            .into_iter()
            .flatten();
        Vertex {
            is_complete: false,
            bytes_done: fetch.shares_done.get(share).copied().unwrap_or(0),
            unusable: self.indexes_of(&fetch.unusable),
            slow: self.indexes_of(fetch.slow.iter().chain(doubtful)),
            ..complete
        }
    }

    /// Returns `None` if the node had no route, or if its parent no longer takes part.
    fn previous_edge(&self, participant: &Participant<'a>, share: usize) -> Option<Edge> {
        match participant.previous_route?.supplies.get(share)? {
            Supply::Origin => Some(Edge::Origin),
            Supply::Fallback => Some(Edge::Fallback),
            Supply::Peers(peers) => {
                let parent = self.index_by_name.get(&peers.parents.first()?.node)?;
                Some(Edge::Parent(*parent))
            }
        }
    }

    fn indexes_of<'n>(&self, names: impl IntoIterator<Item = &'n NodeName>) -> Vec<usize> {
        names
            .into_iter()
            .filter_map(|name| self.index_by_name.get(name).copied())
            .collect()
    }

    /// Appends the next share, whose tree is `edges`, to the route of each node that is fetching.
    fn add_share(&mut self, edges: &[Edge], extra_parents: &[Vec<usize>]) {
        for (index, edge) in edges.iter().enumerate() {
            let supply = match *edge {
                Edge::Complete => continue,
                Edge::Origin => Supply::Origin,
                Edge::Fallback => Supply::Fallback,
                Edge::Parent(parent) => {
                    let parents = [&[parent], &extra_parents[index][..]].concat();
                    let spares = self.spares(&parents, edges);
                    Supply::Peers(PeerSet {
                        parents: self.let_read(index, &parents),
                        spares: self.let_read(index, &spares),
                    })
                }
            };
            self.participants[index].route.supplies.push(supply);
        }
    }

    /// Allows the node at `index` to read from the others, and returns those as peers.
    fn let_read(&mut self, index: usize, others: &[usize]) -> Vec<Peer> {
        let reader = self.participants[index].member;
        let mut peers = Vec::new();
        for other in others {
            let other = &mut self.participants[*other];
            other.route.readers.insert(reader.name.clone());
            peers.push(other.as_peer());
        }
        peers
    }

    /// Lists the first parent's nearest ancestors, and then the warm spares. Switching to a spare
    /// cannot create a cycle, since no spare reads through the node.
    fn spares(&self, parents: &[usize], edges: &[Edge]) -> Vec<usize> {
        let parent_of = |index: &usize| edges[*index].parent();
        let ancestors = std::iter::successors(parent_of(&parents[0]), parent_of);
        let mut spares: Vec<usize> = ancestors.take(MAX_SPARES).collect();
        for spare in &self.warm_spares {
            if !spares.contains(spare) && !parents.contains(spare) {
                spares.push(*spare);
            }
        }
        spares
    }

    /// Returns the routes that are not empty.
    fn finish(self) -> Routes {
        let mut fetches = self
            .participants
            .iter()
            .filter_map(|participant| participant.fetch);
        let is_awaited = fetches.any(|fetch| fetch.is_awaited);
        self.participants
            .into_iter()
            .filter(|participant| participant.route != Route::default())
            .map(|participant| {
                (
                    participant.member.name.clone(),
                    Route {
                        is_awaited,
                        ..participant.route
                    },
                )
            })
            .collect()
    }
}
