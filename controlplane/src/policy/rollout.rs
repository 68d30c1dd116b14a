//! Decides which revisions a model has.

use std::collections::HashMap;

use modelcache_manifest::{
    CURRENT, Digest, Error, Name, PinId, Reason, Result, Revision, SealId, Warning, WarningReason,
};

use super::{
    condition::name_some, member::Member, placement::Placement, promotion::Promoter, uploads,
    verdicts,
};
use crate::model::{Model, REMEMBERED_REVISIONS, Rollout, Spec};

/// A source that has just been resolved, and whose pin is stored.
#[derive(Clone)]
pub struct Resolution {
    pub key: Digest,
    /// The spec's `revision`.
    pub version: Option<String>,
    pub revision: Revision,
    pub warnings: Vec<Warning>,
}

impl Resolution {
    /// The model's request and its `revision` must have parsed.
    pub fn new(model: &Model, revision: Revision, warnings: Vec<Warning>) -> Self {
        Self {
            key: model.resolution_key().expect("the request has parsed"),
            version: model.spec.wanted_version().unwrap_or_default(),
            revision,
            warnings,
        }
    }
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
    // A return to an earlier upload by `spec.revision` does not make that the last one.
    let last_upload = match (revision.is_uploaded, &resolution.version) {
        (true, None) => Some(pin),
        (true, Some(_)) if rollout.revision(pin).is_none() => Some(pin),
        (true, Some(_)) => rollout.last_upload.or(Some(pin)),
        (false, None) => None,
        (false, Some(_)) => rollout.last_upload,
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

    let mut never_served = rollout.never_served.clone();
    if let Some(replaced) = &rollout.next
        && !rollout
            .promotions
            .iter()
            .any(|promotion| promotion.pin == replaced.pin)
    {
        never_served.insert(replaced.pin);
    }

    Rollout {
        serving: Some(serving),
        next,
        earlier,
        first: rollout.first,
        resolved_for: Some(resolution.key),
        resolved_version: resolution.version,
        groups_by_age: rollout.groups_by_age.clone(),
        last_upload,
        keeping_groups: rollout.keeping_groups.clone(),
        had_credentials: rollout.had_credentials,
        verdicts: rollout.verdicts.clone(),
        warnings: advice,
        listing_warnings,
        file_warnings,
        run: None,
        by_group: rollout.by_group.clone(),
        promotions: rollout.promotions.clone(),
        never_served,
    }
}

/// Finds the remembered revision that the model's spec names, if it names one.
pub fn resolve_from_history(model: &Model, rollout: &Rollout) -> Option<Resolution> {
    let version = model.spec.wanted_version().ok()??;
    Some(Resolution {
        key: model.resolution_key()?,
        revision: rollout.with_version(&version)?.clone(),
        warnings: Vec::new(),
        version: Some(version),
    })
}

/// Fails if the model's spec names another revision than the one that its source has resolved to.
pub fn check_version(model: &Model, rollout: &Rollout, resolved: &Revision) -> Result<()> {
    let Some(version) = model.spec.wanted_version()? else {
        return Ok(());
    };
    if resolved.has_version(&version) {
        return Ok(());
    }
    let remembered = rollout
        .all_revisions()
        .filter(|known| known.pin != resolved.pin);
    let names = [resolved]
        .into_iter()
        .chain(remembered)
        .map(|revision| revision.pin.revision());
    let message = format!(
        "the model has no revision {version}; remove spec.revision, or give one of {}",
        name_some(names)
    );
    Err(Error::new(Reason::RevisionNotFound, message))
}

/// Records new seals and warnings, promotes the target where it is due, and forgets the replaced
/// revisions that no pod will ask for.
pub fn advance(
    mut rollout: Rollout,
    seals: &HashMap<PinId, Sealed>,
    promoter: &Promoter,
) -> Rollout {
    let Promoter {
        members, placement, ..
    } = promoter;
    record_seals(&mut rollout, seals);
    record_file_warnings(&mut rollout, members);
    record_first_revision(&mut rollout, members);
    promoter.promote(&mut rollout);
    forget_old_revisions(&mut rollout, placement);
    rollout
}

/// A single group is recorded too, since the next may be put before it.
pub fn record_groups(rollout: &mut Rollout, spec: &Spec) {
    let named: Vec<Name> = spec
        .node_groups
        .iter()
        .filter_map(|name| name.parse().ok())
        .collect();
    rollout.groups_by_age.retain(|group| named.contains(group));
    for group in named {
        if !rollout.groups_by_age.contains(&group) {
            rollout.groups_by_age.push(group);
        }
    }
}

fn record_seals(rollout: &mut Rollout, seals: &HashMap<PinId, Sealed>) {
    for revision in rollout.all_revisions_mut() {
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

pub(super) fn was_ever_complete(revision: &Revision, members: &[Member]) -> bool {
    revision.seal.is_some() || members.iter().any(|member| member.has(revision.pin))
}

/// Of the replaced revisions, keeps the latest sealed ones, and any that a pod mounts or that
/// serves in a group, and an upload that `spec.revision` has put aside.
fn forget_old_revisions(rollout: &mut Rollout, placement: &Placement) {
    let mounted: Vec<PinId> = placement
        .pods
        .anywhere
        .iter()
        .filter(|name| *name != CURRENT)
        .filter_map(|name| Some(rollout.mounted_as(name)?.pin))
        .chain(rollout.by_group.values().copied())
        .chain(uploads::awaiting_return(rollout))
        .chain(verdicts::still_used(rollout, placement))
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
    let earlier = &rollout.earlier;
    rollout
        .never_served
        .retain(|pin| earlier.iter().any(|revision| revision.pin == *pin));
}

/// Whether the source must be resolved again, because it changed before any node had downloaded it
/// completely, or may have been signed anew. Once the revision is sealed, only a refresh resolves
/// the source again.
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
        .any(|error| {
            matches!(
                error.reason,
                Reason::SourceChanged | Reason::SignedFileChanged
            )
        })
}
