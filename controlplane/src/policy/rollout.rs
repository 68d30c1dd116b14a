//! Decides which revisions a model has, and which of them serves.

use std::collections::HashMap;

use modelcache_manifest::{
    CURRENT, Digest, PinId, Reason, Revision, SealId, Warning, WarningReason,
};

use super::{member::Member, placement::Placement};
use crate::model::Rollout;

/// Beyond this many, a replaced revision is kept only while a pod names it.
const REMEMBERED_REVISIONS: usize = 10;

/// A source that has just been resolved, and whose pin is stored.
#[derive(Clone)]
pub struct Resolution {
    pub key: Digest,
    pub revision: Revision,
    pub warnings: Vec<Warning>,
}

/// A seal that has just been committed.
#[derive(Clone, Copy)]
pub struct Sealed {
    pub id: SealId,
    pub bytes: u64,
    pub files: u32,
}

/// Adds a newly resolved revision to the rollout. The serving revision keeps serving, and the new
/// revision replaces any other that was being rolled out.
pub fn apply_resolution(rollout: &Rollout, resolution: Resolution) -> Rollout {
    let pin = resolution.revision.pin;
    let revision = Revision {
        seal: rollout.revision(pin).and_then(|known| known.seal),
        ..resolution.revision
    };
    let (serving, next) = match &rollout.serving {
        Some(serving) if serving.pin != pin => (serving.clone(), Some(revision)),
        _ => (revision, None),
    };
    let earlier = rollout
        .next
        .iter()
        .chain(&rollout.earlier)
        .filter(|replaced| replaced.pin != pin)
        .cloned()
        .collect();

    let mut advice = Vec::new();
    let mut listing_warnings = Vec::new();
    for warning in resolution.warnings {
        if warning.reason == WarningReason::Advice {
            advice.push(warning.message);
        } else {
            listing_warnings.push(warning);
        }
    }
    let is_same_target = rollout.target().is_some_and(|target| target.pin == pin);
    let file_warnings = if is_same_target {
        rollout.file_warnings.clone()
    } else {
        Vec::new()
    };

    Rollout {
        serving: Some(serving),
        next,
        earlier,
        first: rollout.first,
        resolved_for: Some(resolution.key),
        warnings: advice,
        listing_warnings,
        file_warnings,
        run: None,
    }
}

/// Records new seals and warnings, lets the next revision serve once every node has it, and forgets
/// the replaced revisions that no pod will ask for.
pub fn advance(
    mut rollout: Rollout,
    seals: &HashMap<PinId, Sealed>,
    members: &[Member],
    placement: &Placement,
) -> Rollout {
    record_seals(&mut rollout, seals);
    record_file_warnings(&mut rollout, members);
    record_first_revision(&mut rollout, members);
    promote_next_revision(&mut rollout, members, placement);
    forget_old_revisions(&mut rollout, placement);
    rollout
}

fn record_seals(rollout: &mut Rollout, seals: &HashMap<PinId, Sealed>) {
    let revisions = rollout
        .serving
        .iter_mut()
        .chain(&mut rollout.next)
        .chain(&mut rollout.earlier);
    for revision in revisions {
        if revision.seal.is_none()
            && let Some(sealed) = seals.get(&revision.pin)
        {
            revision.seal = Some(sealed.id);
            // The counts come from the seal, since a writer's pin lists no files, and the pin of a
            // URL may lack the size.
            revision.bytes = sealed.bytes;
            revision.files = sealed.files;
        }
    }
}

/// Takes the shortest list of warnings that any node reports. All nodes have the same files, so a
/// node that reports more warnings than another has had trouble reading them.
fn record_file_warnings(rollout: &mut Rollout, members: &[Member]) {
    let Some(pin) = rollout.target().map(|target| target.pin) else {
        return;
    };
    let shortest = members
        .iter()
        .filter_map(|member| member.replica(pin)?.warnings.as_ref())
        .min_by_key(|warnings| warnings.len());
    if let Some(warnings) = shortest {
        rollout.file_warnings = warnings.clone();
    }
}

fn record_first_revision(rollout: &mut Rollout, members: &[Member]) {
    if rollout.first.is_none()
        && let Some(serving) = &rollout.serving
        && was_ever_complete(serving, members)
    {
        rollout.first = Some(serving.pin);
    }
}

/// Lets the next revision serve once every node has it. A serving revision that no node ever
/// completed is replaced at once, since it has no readers to protect.
fn promote_next_revision(rollout: &mut Rollout, members: &[Member], placement: &Placement) {
    let Some(next) = &rollout.next else {
        return;
    };
    let may_have_readers = rollout
        .serving
        .as_ref()
        .is_some_and(|serving| was_ever_complete(serving, members));
    if may_have_readers && !is_on_every_node(next, members, placement) {
        return;
    }

    if let Some(replaced) = rollout.serving.take() {
        rollout.earlier.insert(0, replaced);
    }
    rollout.serving = rollout.next.take();
}

fn was_ever_complete(revision: &Revision, members: &[Member]) -> bool {
    revision.seal.is_some() || members.iter().any(|member| member.has(revision.pin))
}

/// Whether every node that should hold the model has the revision.
fn is_on_every_node(revision: &Revision, members: &[Member], placement: &Placement) -> bool {
    if members.is_empty() {
        // If a group is unusable or its nodes are down, those nodes still hold the old revision and
        // not the new one.
        return placement.obstacle.is_none() && placement.vacancy.is_none();
    }
    members
        .iter()
        .filter(|member| member.is_wanted)
        .all(|member| member.has(revision.pin))
}

/// Of the replaced revisions, keeps the latest sealed ones and any that a pod mounts.
fn forget_old_revisions(rollout: &mut Rollout, placement: &Placement) {
    let mounted: Vec<PinId> = placement
        .pods
        .anywhere
        .iter()
        .filter(|name| *name != CURRENT)
        .filter_map(|name| Some(rollout.mounted_as(name)?.pin))
        .collect();
    let remembered: Vec<PinId> = rollout
        .earlier
        .iter()
        .filter(|revision| revision.seal.is_some())
        .take(REMEMBERED_REVISIONS)
        .map(|revision| revision.pin)
        .collect();
    rollout
        .earlier
        .retain(|revision| remembered.contains(&revision.pin) || mounted.contains(&revision.pin));
}

/// Whether the source must be resolved again, because it changed before any node had downloaded it
/// completely. Once the revision is sealed, only a refresh resolves the source again.
pub fn is_outdated(rollout: &Rollout, members: &[Member]) -> bool {
    let Some(target) = rollout.target() else {
        return false;
    };
    if target.seal.is_some() {
        return false;
    }
    members
        .iter()
        .filter_map(|member| member.failure(target.pin))
        .any(|error| error.reason == Reason::SourceChanged)
}
