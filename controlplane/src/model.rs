//! A model as its owner wrote it, and what we have decided about it. Both are stored, so fields may only be added.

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
    /// Tells a model from an earlier one of the same name.
    pub uid: String,
    pub generation: i64,
    pub spec: Spec,
    /// A new value makes the source resolve again.
    pub refresh: String,
}

/// As written, so possibly malformed. It has no `Debug`, since the source may be a signed URL.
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
    /// For each group. `None` is every node.
    pub copies: Option<u32>,
    pub writer: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unpack: bool,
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

/// Release 0.1.0 resolves the source again if this does not parse. It ignores unknown fields, but no unknown variant of
/// an enum. So a new variant needs a new, optional field.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    /// What new readers get.
    pub serving: Option<Revision>,
    /// Present while nodes fetch the successor of `serving`.
    pub next: Option<Revision>,
    /// Replaced revisions that pods may still ask for, the latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Revision>,
    /// The first revision that any node had whole.
    pub first: Option<PinId>,
    /// The [`Model::resolution_key`] that the newest revision was resolved for.
    pub resolved_for: Option<Digest>,
    /// Advice about the newest revision. It raises no condition.
    pub warnings: Vec<String>,
    /// What the listing of the newest revision showed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listing_warnings: Vec<Warning>,
    /// What its files showed, on the nodes that last had it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub file_warnings: Vec<Warning>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
}

/// A stored rollout that does not parse. Resolving the source again could change the weights, so the model is frozen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unreadable {
    pub error: Error,
    /// The names of its revisions, as far as something else records them. The serving one comes first.
    pub revisions: Vec<String>,
}

/// One attempt of a writer to make a revision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Run {
    pub pin: PinId,
    /// Names its folder, Job, claim and Secret.
    pub id: Name,
    pub node: NodeName,
    pub stage: Stage,
    /// Those that it started on. After a failure, others are a reason to start afresh.
    pub terms: Digest,
    /// The last failure, until the writer runs again.
    pub failure: Option<Error>,
    /// Of the attempts that count against the writer's limit.
    pub failures: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// The daemon is making the folder.
    Opening,
    /// The Job is being made.
    Opened,
    /// The Job has been seen, so it must never be made again on that folder.
    Started,
    Written,
    /// In seconds since 1970.
    Failed {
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
            "{place} cannot be read ({}), so the model is left as it is; run the release that wrote it, restore it, \
             or delete the model and create it again to resolve its source anew",
            modelcache_manifest::quoted(cause)
        );
        Self {
            error: Error::new(Reason::RolloutUnreadable, message),
            revisions,
        }
    }
}

impl Spec {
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
        Ok(
            Request::of(source?, &self.include, &self.exclude, &self.sha256)?
                .with_unpack(self.unpack),
        )
    }

    pub fn groups(&self) -> Result<BTreeSet<Name>> {
        if !(1..=MAX_GROUPS).contains(&self.node_groups.len()) {
            return Err(Error::invalid(format!(
                "nodeGroups must name 1 to {MAX_GROUPS} groups, such as [\"default\"]"
            )));
        }
        self.node_groups
            .iter()
            .map(|group| group.parse().map_err(|it: Error| it.about("nodeGroups")))
            .collect()
    }

    /// Checked, and in the one form that every spelling of it shares.
    pub fn canonical(&self) -> Result<Self> {
        let request = self.request()?;
        request.source.check_not_redacted()?;
        Ok(Self {
            // A writer may read another spelling than ours.
            source: if self.writer.is_some() {
                self.source.trim().into()
            } else {
                request.source.expose()
            },
            node_groups: self.groups()?.iter().map(Name::to_string).collect(),
            include: request.include(),
            exclude: request.selection.exclude(),
            sha256: request.sha256.map(String::from).unwrap_or_default(),
            ..self.clone()
        })
    }
}

impl Model {
    /// A link never moves, so each model of a name needs one of its own.
    pub fn first_link(&self) -> String {
        format!("{}{}", link::FIRST_PREFIX, Digest::of(&self.uid).prefix(8))
    }

    /// Changes exactly when the source has to be resolved again. It is stored, so it must hash alike in every release.
    pub fn resolution_key(&self) -> Option<Digest> {
        let request = self.spec.request().ok()?;
        let list = |patterns: Vec<String>| Digest::of_fields(patterns).to_string();
        let writer = self
            .spec
            .writer
            .iter()
            .flat_map(|name| [name.clone(), self.spec.source.trim().into()]);
        let fields = [
            request.source.expose(),
            list(request.selection.include()),
            list(request.selection.exclude()),
            request.sha256.map(String::from).unwrap_or_default(),
            self.refresh.clone(),
        ];
        Some(Digest::of_fields(
            fields
                .into_iter()
                .chain(writer)
                .chain(request.unpack.then(|| "unpack".into())),
        ))
    }
}

impl Rollout {
    pub fn target(&self) -> Option<&Revision> {
        self.next.as_ref().or(self.serving.as_ref())
    }

    /// The serving one first.
    pub fn revisions(&self) -> impl Iterator<Item = &Revision> {
        self.serving.iter().chain(&self.next)
    }

    pub fn all_revisions(&self) -> impl Iterator<Item = &Revision> {
        self.serving.iter().chain(&self.next).chain(&self.earlier)
    }

    pub fn revision(&self, pin: PinId) -> Option<&Revision> {
        self.all_revisions().find(|revision| revision.pin == pin)
    }

    /// The revision that a pod gets for this `subPath`.
    pub fn mounted_as(&self, name: &str) -> Option<&Revision> {
        let has_commit = |it: &&Revision| {
            it.commit
                .as_ref()
                .is_some_and(|commit| commit.starts_with(name))
        };
        match name {
            _ if !link::is_mountable(name) => None,
            CURRENT => self.serving.as_ref(),
            // Also that of an earlier model of this name, which a pod may still be waiting for.
            _ if link::is_first(name) => self
                .first
                .map_or(self.serving.as_ref(), |first| self.revision(first)),
            // Other filters make another revision of one commit. The oldest that is remembered has the name.
            _ => self
                .all_revisions()
                .find(|it| it.pin.revision() == name)
                .or_else(|| {
                    self.earlier
                        .iter()
                        .rfind(has_commit)
                        .or_else(|| self.revisions().find(has_commit))
                }),
        }
    }

    /// The revision that the model's writer is for.
    pub fn writer_target(&self, model: &Model) -> Option<&Revision> {
        self.target()
            .filter(|_| model.spec.writer.is_some() && self.is_resolved_for(model))
    }

    /// All that is to be said about the spec and the newest revision, the gravest first.
    pub fn all_warnings(&self, spec: &Spec) -> Vec<Warning> {
        let of_spec = spec.request().ok().and_then(|request| request.warning());
        let of_release = self.target().filter(|target| target.may_be_misread()).map(|_| {
            let message = "an earlier release resolved it, which could leave out layers; refresh the model";
            Warning::new(WarningReason::NotChecked, message)
        });
        let advice = self
            .warnings
            .iter()
            .map(|message| Warning::new(WarningReason::Advice, message));
        let found = self
            .file_warnings
            .iter()
            .chain(&self.listing_warnings)
            .cloned();
        Warning::condense(found.chain(of_spec).chain(of_release).chain(advice))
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

    /// Whether it differs from `other` in more than counts, progress and wording.
    pub fn differs_materially(&self, other: &Self) -> bool {
        let gist = |status: &Self| {
            status
                .conditions
                .iter()
                .map(|it| (it.is_true, it.reason.clone()))
                .collect::<Vec<_>>()
        };
        (&self.rollout, &self.holders, &self.claims)
            != (&other.rollout, &other.holders, &other.claims)
            || self.observed_generation != other.observed_generation
            || gist(self) != gist(other)
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::Verification;

    use super::*;

    /// The error for an unknown variant lists the known ones.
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

    /// These lists are those of release 0.1.0, and never grow. See [`Rollout`].
    #[test]
    fn a_rollout_has_no_variant_that_the_first_release_cannot_read() {
        assert_eq!(
            variants::<Stage>(),
            ["Opening", "Opened", "Started", "Written", "Failed"]
        );
        assert_eq!(variants::<Verification>(), ["Verified", "Recorded"]);
    }
}
