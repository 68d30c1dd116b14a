//! The routes of one revision: a tree for each share of its files.

use std::collections::{BTreeSet, HashMap};

use modelcache_manifest::{
    Digest, FetchReport, NodeName, Peer, ReplicaReport, ReplicaState, Revision, Route, Supply,
};

use super::{
    member::Member,
    tree::{self, Edge, Vertex},
};

const MAX_SPARES: usize = 3;
const LEAST_LAG: u64 = 32 << 20;

pub type Routes = HashMap<NodeName, Route>;

/// A node takes part while it fetches the revision or has it. One that only waits in a queue could hold others up for
/// ever.
fn part<'a>(member: &'a Member, revision: &Revision) -> Option<&'a ReplicaReport> {
    member.replica(revision.pin).filter(|replica| {
        member.is_connected && (replica.fetch.is_some() || replica.state == ReplicaState::Ready)
    })
}

/// Whether the origin's readers had better not be chosen yet: some node is about to take part, and none has the
/// revision. `is_early` says that the first has only just begun.
pub fn is_gathering(revision: &Revision, members: &[Member], is_early: bool) -> bool {
    let is_about_to = |it: &Member| {
        it.is_wanted
            && it.is_connected
            && part(it, revision).is_none()
            && it.failure(revision.pin).is_none()
    };
    !members
        .iter()
        .any(|member| member.is_connected && member.has(revision.pin))
        && members
            .iter()
            .any(|member| member.is_expected || (is_early && is_about_to(member)))
}

pub fn routes<'a>(revision: &Revision, members: &'a [Member], previous: &Routes) -> Routes {
    let parts: Vec<_> = members
        .iter()
        .filter_map(|member| Some((member, part(member, revision)?.fetch.as_ref())))
        .collect();
    let shares = parts
        .iter()
        .filter_map(|(_, fetch)| Some(fetch.as_ref()?.shares_done.len()))
        .max()
        .unwrap_or(0);
    let places: HashMap<_, _> = parts
        .iter()
        .enumerate()
        .map(|(index, (member, _))| (&member.name, index))
        .collect();
    let indexes = |names: &BTreeSet<NodeName>| {
        names
            .iter()
            .filter_map(|name| places.get(name).copied())
            .collect()
    };
    let holders: Vec<_> = (0..parts.len())
        .filter(|index| parts[*index].1.is_none())
        .take(MAX_SPARES)
        .collect();
    let seeds: Vec<_> = parts
        .iter()
        .map(|(it, _)| Digest::of_fields([it.name.as_str().as_bytes(), &revision.pin.0.0]))
        .collect();

    let mut routes = vec![Route::default(); parts.len()];
    let mut loads = vec![0; parts.len()];
    for share in 0..shares {
        let vertex =
            |(index, (member, fetch)): (usize, &(&'a Member, Option<&FetchReport>))| Vertex {
                zone: &member.zone,
                is_whole: fetch.is_none(),
                bytes_done: fetch.map_or(u64::MAX, |it| {
                    it.shares_done.get(share).copied().unwrap_or(0)
                }),
                unusable: fetch.map(|it| indexes(&it.unusable)).unwrap_or_default(),
                slow: fetch.map(|it| indexes(&it.slow)).unwrap_or_default(),
                luck: u16::from_le_bytes([
                    seeds[index].0[2 * share % 32],
                    seeds[index].0[(2 * share + 1) % 32],
                ])
                .into(),
                origin_load: loads[index],
                previous: previous.get(&member.name).and_then(|route| {
                    match route.supplies.get(share)? {
                        Supply::Origin => Some(Edge::Origin),
                        Supply::Fallback => Some(Edge::Fallback),
                        Supply::Peers(peers) => {
                            places.get(&peers.first()?.node).copied().map(Edge::Parent)
                        }
                    }
                }),
            };
        let vertices: Vec<_> = parts.iter().enumerate().map(vertex).collect();
        let edges = tree::plan(&vertices, LEAST_LAG.max(revision.bytes / shares as u64 / 4));

        let up = |index: &usize| {
            if let Edge::Parent(parent) = edges[*index] {
                Some(parent)
            } else {
                None
            }
        };
        for (index, edge) in edges.iter().enumerate() {
            let supply = match edge {
                Edge::None => continue,
                Edge::Origin => Supply::Origin,
                Edge::Fallback => Supply::Fallback,
                Edge::Parent(parent) => {
                    // Spares lie upstream, so turning to one makes no cycle.
                    let mut upstream: Vec<_> = std::iter::successors(Some(*parent), up)
                        .take(1 + MAX_SPARES)
                        .collect();
                    upstream.extend(
                        holders
                            .iter()
                            .filter(|holder| !upstream.contains(holder))
                            .collect::<Vec<_>>(),
                    );
                    upstream.iter().for_each(|peer| {
                        routes[*peer].readers.extend([parts[index].0.name.clone()])
                    });
                    let peer = |it: usize| Peer {
                        node: parts[it].0.name.clone(),
                        address: parts[it].0.address.clone(),
                    };
                    Supply::Peers(upstream.into_iter().map(peer).collect())
                }
            };
            loads[index] += usize::from(supply == Supply::Origin);
            routes[index].supplies.push(supply);
        }
    }
    let named = parts
        .iter()
        .zip(routes)
        .map(|((member, _), route)| (member.name.clone(), route));
    named
        .filter(|(_, route)| *route != Route::default())
        .collect()
}
