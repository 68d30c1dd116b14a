//! Which revisions a model has, and which of them serves.

use std::collections::HashMap;

use modelcache_manifest::{CURRENT, Digest, PinId, Reason, Revision, Warning, WarningReason};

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
    pub id: modelcache_manifest::SealId,
    pub bytes: u64,
    pub files: u32,
}

/// The new revision goes beside the serving one, and replaces any other that was on its way.
pub fn take_up(rollout: &Rollout, resolution: Resolution) -> Rollout {
    let is_same = rollout
        .target()
        .is_some_and(|target| target.pin == resolution.revision.pin);
    let seal = rollout
        .revision(resolution.revision.pin)
        .and_then(|known| known.seal);
    let revision = Revision {
        seal,
        ..resolution.revision
    };
    let (serving, next) = match &rollout.serving {
        Some(serving) if serving.pin != revision.pin => (serving.clone(), Some(revision)),
        _ => (revision, None),
    };
    let mut earlier: Vec<_> = rollout
        .next
        .iter()
        .chain(&rollout.earlier)
        .cloned()
        .collect();
    earlier.retain(|it| it.pin != next.as_ref().unwrap_or(&serving).pin);
    let Resolution { key, warnings, .. } = resolution;
    let (advice, listing_warnings): (Vec<_>, _) = warnings
        .into_iter()
        .partition(|it| it.reason == WarningReason::Advice);
    Rollout {
        serving: Some(serving),
        next,
        earlier,
        first: rollout.first,
        resolved_for: Some(key),
        warnings: advice.into_iter().map(|it| it.message).collect(),
        listing_warnings,
        file_warnings: if is_same {
            rollout.file_warnings.clone()
        } else {
            Vec::new()
        },
        run: None,
    }
}

/// Notes new seals and warnings, lets the next revision serve once every node has it, and forgets what nobody will ask for.
pub fn advance(
    mut rollout: Rollout,
    seals: &HashMap<PinId, Sealed>,
    members: &[Member],
    placement: &Placement,
) -> Rollout {
    for revision in rollout
        .serving
        .iter_mut()
        .chain(&mut rollout.next)
        .chain(&mut rollout.earlier)
    {
        if let Some(sealed) = seals.get(&revision.pin).filter(|_| revision.seal.is_none()) {
            // A writer's pin does not know its files, nor every URL's their size.
            revision.seal = Some(sealed.id);
            revision.bytes = sealed.bytes;
            revision.files = sealed.files;
        }
    }
    // All nodes have the same files. One that says more than another has had trouble reading them.
    let reported = members
        .iter()
        .filter_map(|member| member.replica(rollout.target()?.pin)?.warnings.as_ref());
    if let Some(warnings) = reported.min_by_key(|warnings| warnings.len()) {
        rollout.file_warnings = warnings.clone();
    }
    // A revision that no node ever finished has no readers to protect.
    let has_arrived =
        |it: &Revision| it.seal.is_some() || members.iter().any(|member| member.has(it.pin));
    let wanted = || members.iter().filter(|member| member.is_wanted);
    // Nodes that are only out of sight still hold the old revision, and not the new.
    let are_all_in_sight =
        !members.is_empty() || (placement.obstacle.is_none() && placement.vacancy.is_none());
    let is_everywhere =
        |it: &Revision| are_all_in_sight && wanted().all(|member| member.has(it.pin));
    rollout.first = rollout.first.or(rollout
        .serving
        .as_ref()
        .filter(|it| has_arrived(it))
        .map(|it| it.pin));
    let may_go = !rollout.serving.as_ref().is_some_and(has_arrived);
    if let Some(next) = rollout.next.take_if(|next| may_go || is_everywhere(next)) {
        rollout.earlier.splice(..0, rollout.serving.replace(next));
    }

    let names = placement
        .pods
        .anywhere
        .iter()
        .filter(|name| *name != CURRENT);
    let named: Vec<_> = names
        .filter_map(|name| Some(rollout.mounted_as(name)?.pin))
        .collect();
    let mut room = 0..REMEMBERED_REVISIONS;
    rollout
        .earlier
        .retain(|it| (it.seal.is_some() && room.next().is_some()) || named.contains(&it.pin));
    rollout
}

/// A source that changed before anyone had read it whole is resolved again. After that, only a refresh moves it.
pub fn is_outdated(rollout: &Rollout, members: &[Member]) -> bool {
    rollout
        .target()
        .filter(|target| target.seal.is_none())
        .is_some_and(|target| {
            members
                .iter()
                .filter_map(|member| member.failure(target.pin))
                .any(|it| it.reason == Reason::SourceChanged)
        })
}
