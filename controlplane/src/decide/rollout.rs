//! Which revisions a model has, and which of them serves.

use std::collections::HashMap;

use modelcache_manifest::{Assignment, Digest, Identity, PinId, Problem, Reason, Revision, Selection};

use super::{Member, Placement};
use crate::model::{Model, Rollout};

/// A source that has just been resolved, and whose pin is stored.
#[derive(Clone)]
pub struct Resolution {
    pub key: Digest,
    pub revision: Revision,
    pub warnings: Vec<String>,
}

/// The new revision goes beside the serving one, and replaces any other that was on its way.
pub fn take_up(rollout: &Rollout, resolution: Resolution) -> Rollout {
    let seal = rollout.revision(resolution.revision.pin).and_then(|known| known.seal);
    let revision = Revision { seal, ..resolution.revision };
    let (serving, next) = match &rollout.serving {
        Some(serving) if serving.pin != revision.pin => (serving.clone(), Some(revision)),
        _ => (revision, None),
    };
    Rollout { serving: Some(serving), next, resolved_for: Some(resolution.key), warnings: resolution.warnings }
}

/// Notes new seals, and lets the next revision serve once every node has it.
pub fn advance(
    mut rollout: Rollout,
    seals: &HashMap<PinId, Digest>,
    members: &[Member],
    placement: &Placement,
) -> Rollout {
    for revision in rollout.serving.iter_mut().chain(&mut rollout.next) {
        revision.seal = revision.seal.or(seals.get(&revision.pin).copied());
    }
    // A revision that no node ever finished has no readers to protect.
    let never_served = |it: &Revision| it.seal.is_none() && !members.iter().any(|member| member.has(it.pin));
    // Nodes that are only out of sight still hold the old revision, and not the new.
    let are_all_in_sight = !members.is_empty() || (placement.obstacle.is_none() && placement.vacancy.is_none());
    let is_everywhere = |it: &Revision| are_all_in_sight && members.iter().all(|member| member.has(it.pin));
    if rollout.next.as_ref().is_some_and(is_everywhere) || rollout.serving.as_ref().is_some_and(never_served) {
        rollout.serving = rollout.next.take().or(rollout.serving);
    }
    rollout
}

/// A source that changed before anyone had read it whole is resolved again. After that, only a refresh moves it.
pub fn is_outdated(rollout: &Rollout, members: &[Member]) -> bool {
    rollout.target().filter(|target| target.seal.is_none()).is_some_and(|target| {
        members.iter().filter_map(|member| member.failure(target.pin)).any(|it| it.reason == Reason::SourceChanged)
    })
}

pub fn assignment(model: &Model, rollout: &Rollout, problem: Option<&Problem>, retries: u64) -> Assignment {
    let malformed = |_| Identity { source: "a malformed source".into(), selection: Selection::default(), sha256: None };
    Assignment {
        key: model.key.clone(),
        identity: model.spec.request().map_or_else(malformed, |request| request.identity()),
        revisions: rollout.revisions().cloned().collect(),
        problem: problem.cloned(),
        retry_token: Digest::of_fields([&model.generation.to_string(), &model.refresh, &retries.to_string()])
            .prefix(12),
    }
}
