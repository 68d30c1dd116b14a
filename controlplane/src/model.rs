//! The types that describe a model: the spec that its owner wrote, and the status that the control
//! plane computes. Both are stored, so fields may only be added.

use std::{collections::BTreeSet, fmt::Display};

use modelcache_manifest::{
    CURRENT, Digest, Error, ModelKey, Name, NodeName, PinId, Reason, Request, Result, Revision,
    Source, Traffic, Warning, WarningReason, link,
};
use serde::{Deserialize, Serialize};

const MAX_GROUPS: usize = 64;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Model {
    pub key: ModelKey,
    /// An id that distinguishes this model from an earlier one of the same name.
    pub uid: String,
    pub generation: i64,
    pub spec: Spec,
    /// When this value changes, the source is resolved again.
    pub refresh: String,
}

/// A spec as its owner wrote it, which may be malformed. It does not implement `Debug`, since the
/// source may be a signed URL.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub source: String,
    pub node_groups: Vec<String>,
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    pub sha256: String,
    pub secret: Option<String>,
    pub service_account: Option<String>,
    /// How many nodes of each group hold the model. `None` means every node.
    pub copies: Option<u32>,
    pub writer: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unpack: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: i64,
    pub rollout: Rollout,
    pub ready_nodes: u32,
    pub desired_nodes: u32,
    pub slowest_bytes_done: u64,
    #[serde(default)]
    pub traffic: Traffic,
    /// The nodes that were chosen for the spec's `copies`.
    #[serde(default)]
    pub holders: BTreeSet<NodeName>,
    #[serde(default)]
    pub claims: Vec<String>,
    pub conditions: Vec<Condition>,
}

/// The revisions of a model.
///
/// Release 0.1.0 resolves the source again if it cannot parse the stored rollout. That release
/// ignores unknown fields, but rejects unknown enum variants, so a new variant must go into a new,
/// optional field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// The revision that new readers get.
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "kind")]
    pub type_: String,
    #[serde(rename = "holds")]
    pub is_true: bool,
    pub reason: String,
    pub message: String,
    /// When `is_true` last changed, in RFC 3339.
    #[serde(rename = "since")]
    pub last_transition_time: String,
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

impl Spec {
    /// Parses the fields that say which files to download.
    pub fn request(&self) -> Result<Request> {
        let source = if self.writer.is_some() {
            Source::of_any_scheme(&self.source)
        } else {
            self.source.parse()
        };
        if self.unpack && self.writer.is_some() {
            return Err(Error::invalid(
                "unpack does not apply to a writer's output; drop it, and let the writer unpack",
            ));
        }
        let request = Request::of(source?, &self.include, &self.exclude, &self.sha256)?;
        Ok(request.with_unpack(self.unpack))
    }

    pub fn groups(&self) -> Result<BTreeSet<Name>> {
        if !(1..=MAX_GROUPS).contains(&self.node_groups.len()) {
            return Err(Error::invalid(format!(
                "nodeGroups must name 1 to {MAX_GROUPS} groups, such as [\"default\"]"
            )));
        }
        self.node_groups
            .iter()
            .map(|group| {
                group
                    .parse()
                    .map_err(|error: Error| error.about("nodeGroups"))
            })
            .collect()
    }

    /// Validates the spec, and returns the one form that all equivalent spellings of it share.
    pub fn canonical(&self) -> Result<Self> {
        let request = self.request()?;
        request.source.check_not_redacted()?;

        // A writer gets the source as it was written, since it may not accept the canonical form.
        let source = if self.writer.is_some() {
            self.source.trim().into()
        } else {
            request.source.expose()
        };
        Ok(Self {
            source,
            node_groups: self.groups()?.iter().map(Name::to_string).collect(),
            include: request.include(),
            exclude: request.selection.exclude(),
            sha256: request.sha256.map(String::from).unwrap_or_default(),
            ..self.clone()
        })
    }
}

impl Model {
    /// The name of the link to the model's first revision. It depends on the uid, since a link
    /// never moves and a later model of the same name needs a link of its own.
    pub fn first_link(&self) -> String {
        format!("{}{}", link::FIRST_PREFIX, Digest::of(&self.uid).prefix(8))
    }

    /// A hash that changes exactly when the source has to be resolved again, or `None` if the spec
    /// is malformed. The hash is stored, so every release must compute it in the same way.
    pub fn resolution_key(&self) -> Option<Digest> {
        let request = self.spec.request().ok()?;
        let hash_of = |patterns: Vec<String>| Digest::of_fields(patterns).to_string();
        let mut fields: Vec<String> = vec![
            request.source.expose(),
            hash_of(request.selection.include()),
            hash_of(request.selection.exclude()),
            request.sha256.map(String::from).unwrap_or_default(),
            self.refresh.clone(),
        ];
        if let Some(writer) = &self.spec.writer {
            fields.push(writer.clone());
            fields.push(self.spec.source.trim().into());
        }
        if request.unpack {
            fields.push("unpack".into());
        }
        Some(Digest::of_fields(fields))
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

    pub fn revision(&self, pin: PinId) -> Option<&Revision> {
        self.all_revisions().find(|revision| revision.pin == pin)
    }

    /// The revision that a pod gets for this `subPath`.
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
        self.resolved_for.is_some() && self.resolved_for == model.resolution_key()
    }
}

impl Status {
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions
            .iter()
            .find(|condition| condition.type_ == kind)
    }

    /// Whether this status differs from `other` in more than counts, progress and wording.
    pub fn differs_materially(&self, other: &Self) -> bool {
        self.rollout != other.rollout
            || self.holders != other.holders
            || self.claims != other.claims
            || self.observed_generation != other.observed_generation
            || !self.has_same_condition_states(other)
    }

    /// Whether the conditions agree with those of `other` in their truth values and reasons.
    fn has_same_condition_states(&self, other: &Self) -> bool {
        let mut pairs = self.conditions.iter().zip(&other.conditions);
        self.conditions.len() == other.conditions.len()
            && pairs.all(|(ours, theirs)| {
                ours.is_true == theirs.is_true && ours.reason == theirs.reason
            })
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::Verification;

    use super::*;

    /// Reads the names of an enum's variants from serde's error for an unknown variant.
    fn variants<T: serde::de::DeserializeOwned>() -> Vec<String> {
        let error = serde_json::from_str::<T>(r#""?""#)
            .err()
            .unwrap()
            .to_string();
        error
            .split('`')
            .skip(3)
            .step_by(2)
            .map(String::from)
            .collect()
    }

    /// These lists are those of release 0.1.0, and must never grow. See [`Rollout`].
    #[test]
    fn a_rollout_has_no_variant_that_the_first_release_cannot_read() {
        assert_eq!(
            variants::<Stage>(),
            ["Opening", "Opened", "Started", "Written", "Failed"]
        );
        assert_eq!(variants::<Verification>(), ["Verified", "Recorded"]);
    }
}
