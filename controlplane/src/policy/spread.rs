//! Which nodes hold a model that has `copies`.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use modelcache_manifest::{Digest, ModelKey, NodeName, Reason, Revision};

use super::member::Member;

/// Whether the node's own disk has let it down.
pub fn has_failed(member: &Member, target: &Revision) -> bool {
    member
        .failure(target.pin)
        .is_some_and(|error| matches!(error.reason, Reason::NoSpace | Reason::CacheUnusable))
}

/// Says nothing of a holder, which may have most of the files from the last revision.
fn has_room(member: &Member, target: &Revision) -> bool {
    member.replica(target.pin).is_some() || member.free_bytes.is_none_or(|free| free > target.bytes)
}

/// Weighted rendezvous hashing: models that are placed at once favour the emptier nodes, and not all the same one.
fn draw(key: &ModelKey, member: &Member) -> u64 {
    let hash = Digest::of_fields([&key.to_string(), member.name.as_str()]).0;
    let uniform = (f64::from(u32::from_le_bytes(hash.as_chunks().0[0])) + 0.5) / 2_f64.powi(32);
    // The bits of a positive float sort as it does.
    (member.free_bytes.unwrap_or(0).max(1) as f64 / -uniform.ln()).to_bits()
}

/// A holder stays for as long as it can do the job. A new one has the files already, or else evens out the zones.
pub fn holders(
    key: &ModelKey,
    copies: u32,
    target: &Revision,
    members: &[Member],
    previous: &BTreeSet<NodeName>,
) -> BTreeSet<NodeName> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for member in members {
        let is_fit = !member.is_lost
            && !has_failed(member, target)
            && (previous.contains(&member.name) || has_room(member, target));
        let standing = (
            is_fit,
            previous.contains(&member.name),
            member.has(target.pin),
            member.is_connected,
        );
        groups
            .entry(&member.group)
            .or_default()
            .push((member, standing, draw(key, member)));
    }
    let mut chosen = BTreeSet::new();
    for mut candidates in groups.into_values() {
        let mut in_zone = HashMap::<&str, u32>::new();
        for _ in 0..(copies as usize).min(candidates.len()) {
            let merit = |index: &usize| {
                let (member, standing, draw) = candidates[*index];
                (standing, Reverse(in_zone.get(member.zone.as_str())), draw)
            };
            let (best, ..) =
                candidates.swap_remove((0..candidates.len()).max_by_key(merit).unwrap_or(0));
            *in_zone.entry(&best.zone).or_default() += 1;
            chosen.insert(best.name.clone());
        }
    }
    chosen
}
