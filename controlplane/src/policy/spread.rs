//! Chooses the nodes that hold a model that has `copies`.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use modelcache_manifest::{Digest, ModelKey, NodeName, Reason, Revision};

use super::member::Member;

/// Whether the revision has failed on this node because of the node's own disk.
pub fn has_disk_failure(member: &Member, target: &Revision) -> bool {
    member
        .failure(target.pin)
        .is_some_and(|error| matches!(error.reason, Reason::NoSpace | Reason::CacheUnusable))
}

/// Whether the revision fits on the node. The answer does not apply to a current holder, which may
/// already have most of the files from the previous revision.
fn has_room(member: &Member, target: &Revision) -> bool {
    member.replica(target.pin).is_some() || member.free_bytes.is_none_or(|free| free > target.bytes)
}

pub fn can_hold(member: &Member, target: &Revision, is_holder: bool) -> bool {
    !member.is_lost
        && !member.is_cordoned
        && !has_disk_failure(member, target)
        && (is_holder || has_room(member, target))
}

/// Scores a node by rendezvous hashing, weighted by its free space. Models that are placed at the
/// same time therefore favour the emptier nodes, but do not all choose the same one.
fn rendezvous_score(key: &ModelKey, member: &Member) -> u64 {
    let hash = Digest::of_fields([&key.to_string(), member.name.as_str()]).0;
    let random = u32::from_le_bytes(hash.as_chunks().0[0]);
    let uniform = (f64::from(random) + 0.5) / 2_f64.powi(32);
    let weight = member.free_bytes.unwrap_or(0).max(1) as f64;
    // The bits of a positive float sort in the same order as its value.
    (weight / -uniform.ln()).to_bits()
}

/// How well a node suits the model. The fields are compared in order, and greater is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Suitability {
    can_hold: bool,
    is_holder: bool,
    has_revision: bool,
    is_connected: bool,
}

struct Candidate<'a> {
    member: &'a Member,
    suitability: Suitability,
    score: u64,
}

/// Chooses `copies` nodes in each group. A holder stays for as long as it can hold the model. A new
/// holder is preferably a node that has the files already, or else one that evens out the zones.
pub fn holders(
    key: &ModelKey,
    copies: u32,
    target: &Revision,
    members: &[Member],
    previous: &BTreeSet<NodeName>,
) -> BTreeSet<NodeName> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for member in members {
        let is_holder = previous.contains(&member.name);
        let can_hold = can_hold(member, target, is_holder);
        let candidate = Candidate {
            member,
            suitability: Suitability {
                can_hold,
                is_holder,
                has_revision: member.has(target.pin),
                is_connected: member.is_connected,
            },
            score: rendezvous_score(key, member),
        };
        groups.entry(&member.group).or_default().push(candidate);
    }
    groups
        .into_values()
        .flat_map(|candidates| choose_in_group(candidates, copies))
        .collect()
}

/// Chooses one node at a time, since each choice changes which zone has the fewest holders.
fn choose_in_group(mut candidates: Vec<Candidate<'_>>, copies: u32) -> Vec<NodeName> {
    let mut chosen = Vec::new();
    let mut holders_by_zone = HashMap::<&str, u32>::new();
    for _ in 0..copies {
        let best_index = (0..candidates.len()).max_by_key(|index| {
            let candidate = &candidates[*index];
            let zone = candidate.member.zone.as_str();
            let holders_in_zone = holders_by_zone.get(zone).copied().unwrap_or(0);
            (
                candidate.suitability,
                Reverse(holders_in_zone),
                candidate.score,
            )
        });
        let Some(best_index) = best_index else {
            break;
        };
        let best = candidates.swap_remove(best_index).member;
        *holders_by_zone.entry(&best.zone).or_default() += 1;
        chosen.push(best.name.clone());
    }
    chosen
}
