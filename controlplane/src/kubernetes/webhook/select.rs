//! Which group and which revisions a pod gets. No I/O.

use modelcache_manifest::{Error, Name, Result, Source, is_commit};
use serde_json::Value;

use super::{
    annotations::{Annotations, ModelAnnotation},
    pod,
};
use crate::{
    kubernetes::{crds::model::AnyModel, names::GROUP},
    model::{Model, Status},
};

pub struct ResolvedModel {
    pub model: Model,
    pub status: Status,
    /// The revision that served when the stored rollout became unreadable.
    pub frozen_at: Option<String>,
}

pub struct Mount {
    pub name: Name,
    pub claim: String,
    pub sub_path: String,
    pub path: String,
    /// `None` while nobody knows which it will be.
    pub revision: Option<String>,
    pub is_of_hub: bool,
}

impl ResolvedModel {
    pub fn new(object: AnyModel) -> Result<Self> {
        let frozen_at = object
            .unreadable()
            .and_then(|it| it.revisions.into_iter().next());
        Ok(Self {
            model: object.model()?,
            status: object.stored_status(),
            frozen_at,
        })
    }

    /// The name in the model's folder that will always lead to the revision that is asked for.
    fn sub_path(&self, wish: &ModelAnnotation, warnings: &mut Vec<String>) -> Result<String> {
        let rollout = &self.status.rollout;
        let name = &wish.name;
        let Some(version) = &wish.version else {
            // A revision that has never arrived anywhere may yet be replaced, as when its source is fixed.
            let serving = rollout.first.and(rollout.serving.as_ref());
            let serving = self
                .frozen_at
                .clone()
                .or(serving.map(|it| it.pin.revision()));
            return Ok(serving.unwrap_or_else(|| self.model.first_link()));
        };
        let is_meant = |it: &&modelcache_manifest::Revision| {
            it.pin.revision().starts_with(version)
                || it
                    .commit
                    .as_ref()
                    .is_some_and(|commit| commit.starts_with(version))
        };
        if let Some(known) = rollout.all_revisions().find(is_meant) {
            return Ok(known.pin.revision());
        }
        if !is_commit(version) && version.len() != 12 {
            let remedy = "to wait for one that is still to come, give the whole commit or revision";
            return Err(Error::invalid(format!(
                "{name} has no commit or revision {version}; {remedy}"
            )));
        }
        warnings.push(format!(
            "the pod will wait until the source of {name} resolves to {version}"
        ));
        Ok(version.clone())
    }
}

pub fn group(annotations: &Annotations, offered: &[ResolvedModel]) -> Result<Name> {
    let each: Vec<_> = offered
        .iter()
        .map(|it| it.model.spec.groups())
        .collect::<Result<_>>()?;
    let is_possible = |group: &&Name| {
        each.iter().all(|groups| groups.contains(group))
            && annotations.group.as_ref().is_none_or(|it| it == *group)
    };
    let possible: Vec<_> = each.iter().take(1).flatten().filter(is_possible).collect();
    let describe = |it: &ResolvedModel| {
        format!(
            "{} is on {}",
            it.model.key.name,
            it.model.spec.node_groups.join(" and ")
        )
    };
    let facts = offered.iter().map(describe).collect::<Vec<_>>().join(", ");
    Err(Error::invalid(match (&possible[..], &annotations.group) {
        ([only], _) => return Ok((*only).clone()),
        ([], Some(group)) => {
            format!(
                "the pod asks for the group {group}, but {facts}; fix {GROUP} or the models' nodeGroups"
            )
        }
        ([], None) => format!(
            "a pod's models need a group in common, but {facts}; add one to their nodeGroups"
        ),
        _ => format!("{facts}; pick one group with the pod's annotation {GROUP}"),
    }))
}

/// Also gives warnings.
pub fn mounts(
    annotations: &Annotations,
    offered: &[ResolvedModel],
    group: &Name,
    pod: &Value,
) -> Result<(Vec<Mount>, Vec<String>)> {
    let mut mounts = Vec::new();
    let mut warnings = Vec::new();
    for (wish, it) in annotations.models.iter().zip(offered) {
        let sub_path = match pod::pinned(&pod["spec"], wish) {
            Some(pinned) if wish.version.is_none() => pinned.into(),
            _ => it.sub_path(wish, &mut warnings)?,
        };
        let stalled = it
            .status
            .condition("Stalled")
            .filter(|stalled| stalled.is_true && sub_path == it.model.first_link());
        warnings.extend(stalled.map(|why| {
            format!(
                "the pod will wait for {}, which is stalled with {}; see its conditions",
                wish.name, why.reason
            )
        }));
        mounts.push(Mount {
            name: wish.name.clone(),
            claim: it.model.key.claim_name(group),
            path: wish.path.clone(),
            revision: it
                .status
                .rollout
                .mounted_as(&sub_path)
                .map(|revision| revision.pin.revision()),
            sub_path,
            is_of_hub: it
                .model
                .spec
                .request()
                .is_ok_and(|request| matches!(request.source, Source::Hub(_))),
        });
    }
    Ok((mounts, warnings))
}
