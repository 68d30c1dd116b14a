//! Chooses the group and the revisions that a pod gets.

use modelcache_manifest::{Error, Name, Result, Revision, Source, is_commit};
use serde_json::Value;

use super::{
    annotations::{Annotations, RequestedModel},
    pod::{self, Mount},
};
use crate::{
    kubernetes::{crds::model::AnyModel, names::GROUP},
    model::{Model, Status},
};

/// The number of hex digits in a revision's name.
const REVISION_LENGTH: usize = 12;

/// The model that a name in a pod's annotation refers to.
pub struct ResolvedModel {
    pub model: Model,
    pub status: Status,
    /// If the stored rollout is unreadable, this is the revision that was last served.
    pub frozen_at: Option<String>,
}

/// What a pod will mount, with warnings for whoever creates the pod.
pub struct Selection {
    pub mounts: Vec<Mount>,
    pub warnings: Vec<String>,
}

impl ResolvedModel {
    pub fn new(object: AnyModel) -> Result<Self> {
        let frozen_at = object
            .unreadable()
            .and_then(|unreadable| unreadable.revisions.into_iter().next());
        Ok(Self {
            model: object.model()?,
            status: object.stored_status(),
            frozen_at,
        })
    }

    /// Returns the name to mount from the model's folder when a pod asks for no version.
    fn default_sub_path(&self) -> String {
        if let Some(revision) = &self.frozen_at {
            return revision.clone();
        }

        // Until some node has had a complete replica, the serving revision may still be replaced,
        // for example when the source is corrected. The pod then mounts the link to the first
        // revision that is completed.
        let rollout = &self.status.rollout;
        match &rollout.serving {
            Some(serving) if rollout.first.is_some() => serving.pin.revision(),
            _ => self.model.first_link(),
        }
    }

    /// Returns the name in the model's folder that will always lead to `version`.
    fn sub_path_for(
        &self,
        name: &Name,
        version: &str,
        warnings: &mut Vec<String>,
    ) -> Result<String> {
        let rollout = &self.status.rollout;
        let known = rollout
            .all_revisions()
            .find(|revision| has_version(revision, version));
        if let Some(known) = known {
            return Ok(known.pin.revision());
        }

        let is_unabbreviated = is_commit(version) || version.len() == REVISION_LENGTH;
        if !is_unabbreviated {
            return Err(Error::invalid(format!(
                "{name} has no commit or revision {version}; to wait for one that is still to \
                 come, give the whole commit or revision"
            )));
        }
        warnings.push(format!(
            "the pod will wait until the source of {name} resolves to {version}"
        ));
        Ok(version.to_owned())
    }

    fn is_from_hub(&self) -> bool {
        let request = self.model.spec.request();
        request.is_ok_and(|request| matches!(request.source, Source::Hub(_)))
    }

    fn describe_groups(&self) -> String {
        let groups = self.model.spec.node_groups.join(" and ");
        format!("{} is on {groups}", self.model.key.name)
    }
}

/// Whether the revision's name or its commit starts with `version`.
fn has_version(revision: &Revision, version: &str) -> bool {
    let commit = revision.commit.as_ref();
    revision.pin.revision().starts_with(version)
        || commit.is_some_and(|commit| commit.starts_with(version))
}

/// Chooses the group that all the models are on. If they have several in common, the pod's
/// annotation must name one.
pub fn group(annotations: &Annotations, models: &[ResolvedModel]) -> Result<Name> {
    let mut candidates = common_groups(models)?;
    if let Some(requested) = &annotations.group {
        candidates.retain(|group| group == requested);
    }
    if let [only] = candidates.as_slice() {
        return Ok(only.clone());
    }

    let facts: Vec<_> = models.iter().map(ResolvedModel::describe_groups).collect();
    let facts = facts.join(", ");
    let message = if !candidates.is_empty() {
        format!("{facts}; pick one group with the pod's annotation {GROUP}")
    } else if let Some(requested) = &annotations.group {
        format!(
            "the pod asks for the group {requested}, but {facts}; fix {GROUP} or the models' \
             nodeGroups"
        )
    } else {
        format!("a pod's models need a group in common, but {facts}; add one to their nodeGroups")
    };
    Err(Error::invalid(message))
}

fn common_groups(models: &[ResolvedModel]) -> Result<Vec<Name>> {
    let Some((first, others)) = models.split_first() else {
        return Ok(Vec::new());
    };

    let mut common = first.model.spec.groups()?;
    for other in others {
        let groups = other.model.spec.groups()?;
        common.retain(|group| groups.contains(group));
    }
    Ok(common.into_iter().collect())
}

/// Chooses what the pod mounts of each model. `models` is in the order of `annotations.models`.
pub fn mounts(
    annotations: &Annotations,
    models: &[ResolvedModel],
    group: &Name,
    spec: &Value,
) -> Result<Selection> {
    let mut mounts = Vec::new();
    let mut warnings = Vec::new();
    for (requested, resolved) in annotations.models.iter().zip(models) {
        let sub_path = choose_sub_path(requested, resolved, spec, &mut warnings)?;

        if let Some(stalled) = resolved.status.condition("Stalled")
            && stalled.is_true
            && sub_path == resolved.model.first_link()
        {
            warnings.push(format!(
                "the pod will wait for {}, which is stalled with {}; see its conditions",
                requested.name, stalled.reason
            ));
        }

        let revision = resolved.status.rollout.mounted_as(&sub_path);
        let revision = revision.map(|revision| revision.pin.revision());
        mounts.push(Mount {
            model: requested.name.clone(),
            claim: resolved.model.key.claim_name(group),
            sub_path,
            path: requested.path.clone(),
            revision,
            is_from_hub: resolved.is_from_hub(),
        });
    }
    Ok(Selection { mounts, warnings })
}

/// A version in the annotation comes first, then the choice of an earlier admission, and then the
/// revision that the model serves.
fn choose_sub_path(
    requested: &RequestedModel,
    resolved: &ResolvedModel,
    spec: &Value,
    warnings: &mut Vec<String>,
) -> Result<String> {
    if let Some(version) = &requested.version {
        return resolved.sub_path_for(&requested.name, version, warnings);
    }
    match pod::earlier_sub_path(spec, requested) {
        Some(sub_path) => Ok(sub_path.to_owned()),
        None => Ok(resolved.default_sub_path()),
    }
}
