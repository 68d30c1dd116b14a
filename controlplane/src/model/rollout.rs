//! A model's revisions, as they are stored in its status.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
};

use modelcache_manifest::{
    CURRENT, Digest, Error, Name, NodeName, PinId, Reason, Revision, Warning, WarningReason, link,
};
use serde::{Deserialize, Serialize};

use super::{Model, Spec, Verdict};

/// The revisions of a model.
///
/// Release 0.1.0 resolves the source again if it cannot parse the stored rollout. That release
/// ignores unknown fields, but rejects unknown enum variants, so a new variant must go into a new,
/// optional field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// The revision that new readers get, except in the groups of `by_group`.
    pub serving: Option<Revision>,
    /// The successor of `serving`, for as long as nodes are fetching it.
    pub next: Option<Revision>,
    /// The replaced revisions that pods may still ask for, with the latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Revision>,
    /// The first revision of which any node had a complete replica.
    pub first: Option<PinId>,
    /// The [`Model::resolution_key`] that the newest revision was resolved for.
    pub resolved_for: Option<Digest>,
    /// The spec's `revision` at that time. It is not part of the key, since release 0.1.0 would
    /// then resolve the source again after a rollback.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolved_version: Option<String>,
    /// Advice about the newest revision. It raises no condition.
    pub warnings: Vec<String>,
    /// The warnings that come from the newest revision's list of files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listing_warnings: Vec<Warning>,
    /// The warnings that come from the newest revision's files, as nodes last reported them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub file_warnings: Vec<Warning>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
    /// The groups in which another revision serves than `serving`, since a rollout is unfinished.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub by_group: BTreeMap<Name, PinId>,
    /// When each revision began to serve, with the latest first. It is empty until the first
    /// revision has been replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub promotions: Vec<Promotion>,
    /// Those of `earlier` that were replaced before they served.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub never_served: BTreeSet<PinId>,
    /// The spec's groups, in the order in which they were added to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups_by_age: Vec<Name>,
    /// The revision that was uploaded last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_upload: Option<PinId>,
    /// The groups whose nodes keep the uploaded revisions. One that the spec no longer names stays
    /// here until the others have enough copies.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub keeping_groups: BTreeSet<Name>,
    /// Whether a cluster-wide model has ever had credentials. What they fetched outlasts them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub had_credentials: bool,
    /// What the model's policies have found in each revision.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub verdicts: BTreeMap<PinId, Verdict>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Promotion {
    pub pin: PinId,
    /// In seconds since 1970.
    pub at: u64,
    /// An empty set stands for every group.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub groups: BTreeSet<Name>,
}

/// A stored rollout that cannot be parsed. Its model is frozen, since resolving the source again
/// could change the weights.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreadable {
    pub error: Error,
    /// The names of the model's revisions, as far as they are recorded elsewhere. The serving
    /// revision comes first.
    pub revisions: Vec<String>,
}

/// One attempt of a writer to make a revision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub pin: PinId,
    /// The name of the run's folder, Job, claim and Secret.
    pub id: Name,
    pub node: NodeName,
    pub stage: Stage,
    /// A hash of the model, its groups, the writer and the Secret when the run started. If that
    /// hash has changed after a failure, a new run starts and earlier failures no longer count.
    #[serde(rename = "terms")]
    pub inputs_hash: Digest,
    /// The last failure. It is cleared when the writer runs again.
    pub failure: Option<Error>,
    /// The number of failed attempts that count against the writer's limit.
    pub failures: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// The daemon is creating the folder.
    Opening,
    /// The Job is being created.
    Opened,
    /// The Job has been seen, so it must never be created again on that folder.
    Started,
    /// The Job has succeeded.
    Written,
    Failed {
        /// The time of the failure, in seconds since 1970.
        at: u64,
    },
}

impl Unreadable {
    pub fn new(place: impl Display, cause: &str, revisions: Vec<String>) -> Self {
        let message = format!(
            "{place} cannot be read ({}), so the model is left as it is; run the release that \
             wrote it, restore it, or delete the model and create it again to resolve its source \
             anew",
            modelcache_manifest::quoted(cause)
        );
        Self {
            error: Error::new(Reason::RolloutUnreadable, message),
            revisions,
        }
    }
}

impl Rollout {
    /// The newest revision.
    pub fn target(&self) -> Option<&Revision> {
        self.next.as_ref().or(self.serving.as_ref())
    }

    /// The serving revision, followed by the next one.
    pub fn revisions(&self) -> impl Iterator<Item = &Revision> {
        self.serving.iter().chain(&self.next)
    }

    /// The serving revision, the next one, and then the replaced ones.
    pub fn all_revisions(&self) -> impl Iterator<Item = &Revision> {
        self.serving.iter().chain(&self.next).chain(&self.earlier)
    }

    pub fn all_revisions_mut(&mut self) -> impl Iterator<Item = &mut Revision> {
        let current = self.serving.iter_mut().chain(&mut self.next);
        current.chain(&mut self.earlier)
    }

    /// Whether the revision serves in some group, or is to.
    pub fn is_live(&self, pin: PinId) -> bool {
        self.revisions().any(|revision| revision.pin == pin)
            || self.by_group.values().any(|serving| *serving == pin)
    }

    /// Who has signed the target revision.
    pub fn signers(&self) -> Vec<String> {
        let verdict = self.target().and_then(|it| self.verdicts.get(&it.pin));
        verdict.map(Verdict::signers).unwrap_or_default()
    }

    pub fn revision(&self, pin: PinId) -> Option<&Revision> {
        self.all_revisions().find(|revision| revision.pin == pin)
    }

    /// The revision that new readers in this group get.
    pub fn serving_in(&self, group: &Name) -> Option<&Revision> {
        let own = self.by_group.get(group).and_then(|pin| self.revision(*pin));
        own.or(self.serving.as_ref())
    }

    /// The revision that serves in this group, followed by the target if that is another.
    pub fn revisions_in(&self, group: &Name) -> impl Iterator<Item = &Revision> + use<'_> {
        let serving = self.serving_in(group);
        let next = self
            .target()
            .filter(|target| serving.is_some_and(|serving| serving.pin != target.pin));
        serving.into_iter().chain(next)
    }

    /// The revision that served in this group at a time, in seconds since 1970. It is `None` if the
    /// promotions do not reach back that far.
    pub fn served_at(&self, group: &Name, time: u64) -> Option<PinId> {
        Some(
            self.promotions_in(group)
                .find(|promotion| promotion.at <= time)?
                .pin,
        )
    }

    /// The revisions that have served in this group from a time on, as far as the promotions show.
    pub fn served_since(&self, group: &Name, time: u64) -> Vec<PinId> {
        let later = self.promotions_in(group).filter(|it| it.at >= time);
        let later = later.map(|promotion| promotion.pin);
        later
            .chain(self.served_at(group, time.saturating_sub(1)))
            .collect()
    }

    fn promotions_in<'a>(&'a self, group: &'a Name) -> impl Iterator<Item = &'a Promotion> {
        self.promotions
            .iter()
            .filter(|promotion| promotion.groups.is_empty() || promotion.groups.contains(group))
    }

    /// The `count` revisions that served in this group before its present one, latest first.
    pub fn previous_in(&self, group: &Name, count: usize) -> Vec<PinId> {
        let mut served = Vec::new();
        for promotion in self.promotions_in(group) {
            if !served.contains(&promotion.pin) {
                served.push(promotion.pin);
            }
        }
        served.into_iter().skip(1).take(count).collect()
    }

    /// The replaced revisions that stay on the nodes until their disks are full.
    pub fn kept(&self, spec: &Spec) -> impl Iterator<Item = &Revision> + use<'_> {
        let has_served = |revision: &&Revision| {
            revision.seal.is_some() && !self.never_served.contains(&revision.pin)
        };
        self.earlier
            .iter()
            .filter(has_served)
            .take(spec.keep_revisions())
    }

    /// The first remembered revision whose name or commit starts with `version`.
    pub fn with_version(&self, version: &str) -> Option<&Revision> {
        self.all_revisions()
            .find(|revision| revision.has_version(version))
    }

    /// The revision that a pod in this group gets for this `subPath`.
    pub fn mounted_in(&self, group: &Name, name: &str) -> Option<&Revision> {
        if name == CURRENT {
            self.serving_in(group)
        } else {
            self.mounted_as(name)
        }
    }

    /// Like [`Self::mounted_in`], for a group that has no revision of its own.
    pub fn mounted_as(&self, name: &str) -> Option<&Revision> {
        if !link::is_mountable(name) {
            return None;
        }
        if name == CURRENT {
            return self.serving.as_ref();
        }
        // This includes the first link of an earlier model of the same name, since a pod may still
        // be waiting for that link.
        if link::is_first(name) {
            return match self.first {
                Some(first) => self.revision(first),
                None => self.serving.as_ref(),
            };
        }
        self.all_revisions()
            .find(|revision| revision.pin.revision() == name)
            .or_else(|| self.oldest_with_commit(name))
    }

    /// The oldest remembered revision whose commit starts with `prefix`. One commit can have
    /// several revisions, since other filters select other files.
    fn oldest_with_commit(&self, prefix: &str) -> Option<&Revision> {
        let mut oldest_first = self.earlier.iter().rev().chain(self.revisions());
        oldest_first.find(|revision| {
            revision
                .commit
                .as_ref()
                .is_some_and(|commit| commit.starts_with(prefix))
        })
    }

    /// The revision that the model's writer is to produce.
    pub fn writer_target(&self, model: &Model) -> Option<&Revision> {
        if model.spec.writer.is_some() && self.is_resolved_for(model) {
            self.target()
        } else {
            None
        }
    }

    /// All warnings about the spec and the newest revision, with the most serious first.
    pub fn all_warnings(&self, spec: &Spec) -> Vec<Warning> {
        let mut warnings = self.file_warnings.clone();
        warnings.extend_from_slice(&self.listing_warnings);
        if let Ok(request) = spec.request() {
            warnings.extend(request.warning());
        }
        if self.target().is_some_and(|target| target.may_be_misread()) {
            let message =
                "an earlier release resolved it, which could leave out layers; refresh the model";
            warnings.push(Warning::new(WarningReason::NotChecked, message));
        }
        for advice in &self.warnings {
            warnings.push(Warning::new(WarningReason::Advice, advice));
        }
        Warning::condense(warnings)
    }

    pub fn is_resolved_for(&self, model: &Model) -> bool {
        self.resolved_for
            .is_some_and(|key| model.asks_for(key, &self.resolved_version))
    }
}
