//! The types that describe a model: the spec that its owner wrote, and the status that the control
//! plane computes. Both are stored, so fields may only be added.

mod rollout;
mod verdict;
mod version;

use std::collections::BTreeSet;

use modelcache_manifest::{
    Collection, Digest, Error, HubName, Identity, ModelKey, Name, NodeName, Request, Result,
    Source, Traffic, link,
};
use serde::{Deserialize, Serialize};

pub use self::{
    rollout::{Promotion, Rollout, Run, Stage, Unreadable},
    verdict::{Finding, Verdict},
    version::parse_version,
};

pub const MAX_GROUPS: usize = 64;
/// How many replaced revisions a model remembers, apart from those that pods mount.
pub const REMEMBERED_REVISIONS: usize = 10;
const DEFAULT_KEEP_REVISIONS: u32 = 1;
const DEFAULT_PROMOTION_THRESHOLD: u32 = 90;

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
    /// The revision or commit to serve, in place of what the source resolves to now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep_revisions: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub promotion_threshold: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hub_name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collection: Option<String>,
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupStatus>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slowest: Option<Slowest>,
    pub conditions: Vec<Condition>,
}

/// How far one group is with the target revision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupStatus {
    pub name: Name,
    /// The revision that new readers in this group get.
    pub revision: String,
    pub ready_nodes: u32,
    pub desired_nodes: u32,
    /// Some of the nodes that lack the target revision.
    pub behind: Vec<NodeName>,
}

/// The node that has the least of the target revision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Slowest {
    pub node: NodeName,
    pub bytes_per_second: u64,
    /// It is `None` while the node receives nothing.
    pub seconds_left: Option<u64>,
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
        let request = request.with_unpack(self.unpack);
        let is_filtered =
            !request.selection.is_everything() || request.sha256.is_some() || request.unpack;
        if is_filtered && matches!(request.source, Source::Push(_)) {
            return Err(Error::invalid(
                "a pushed model has all that was pushed; drop include, exclude, sha256 and unpack, \
                 and give filters to `modelcache push`",
            ));
        }

        Ok(request)
    }

    /// What the spec asks for, without any secret.
    pub fn identity(&self) -> Identity {
        match self.request() {
            Ok(request) => request.identity(),
            Err(_) => Identity::malformed(),
        }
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

    /// Parses the field `revision`.
    pub fn wanted_version(&self) -> Result<Option<String>> {
        let version = self.revision.as_deref().map(parse_version).transpose();
        version.map_err(|error| error.about("revision"))
    }

    pub fn hub_name(&self) -> Result<Option<HubName>> {
        let name = self.hub_name.as_deref().map(str::parse).transpose();
        name.map_err(|error: Error| error.about("hubName"))
    }

    pub fn collection(&self) -> Result<Option<Collection>> {
        let Some(name) = &self.collection else {
            return Ok(None);
        };
        if self.copies.is_some() {
            return Err(Error::invalid(
                "a collection's members are on every node of their groups; drop copies",
            ));
        }

        name.parse()
            .map(Some)
            .map_err(|error: Error| error.about("collection"))
    }

    /// How many replaced revisions stay on the nodes until their disks are full.
    pub fn keep_revisions(&self) -> usize {
        self.keep_revisions.unwrap_or(DEFAULT_KEEP_REVISIONS) as usize
    }

    /// The percentage of a group's nodes that must have a revision before it serves there.
    pub fn promotion_threshold(&self) -> u32 {
        self.promotion_threshold
            .unwrap_or(DEFAULT_PROMOTION_THRESHOLD)
    }

    fn check_rollout_settings(&self) -> Result<()> {
        if self.keep_revisions() > REMEMBERED_REVISIONS {
            return Err(Error::invalid(format!(
                "keepRevisions is too large; give 0 to {REMEMBERED_REVISIONS}"
            )));
        }
        if !(1..=100).contains(&self.promotion_threshold()) {
            return Err(Error::invalid(
                "promotionThreshold is a percentage; give 1 to 100",
            ));
        }
        Ok(())
    }

    /// Validates the spec, and returns the one form that all equivalent spellings of it share.
    pub fn canonical(&self) -> Result<Self> {
        let request = self.request()?;
        request.source.check_not_redacted()?;
        self.check_rollout_settings()?;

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
            revision: self.wanted_version()?,
            hub_name: self.hub_name()?.map(String::from),
            collection: self.collection()?.map(String::from),
            ..self.clone()
        })
    }
}

impl Model {
    pub fn collection(&self) -> Result<Option<Collection>> {
        if self.key.is_cluster_wide() && self.spec.collection.is_some() {
            return Err(Error::invalid(
                "a collection belongs to one namespace; make this a CachedModel, or drop \
                 collection",
            ));
        }

        self.spec.collection()
    }

    /// Whether a resolution for this key and this `revision` field is one for the present spec.
    pub fn asks_for(&self, key: Digest, version: &Option<String>) -> bool {
        self.resolution_key() == Some(key) && self.spec.wanted_version().as_ref() == Ok(version)
    }

    /// The name of the link to the model's first revision. It depends on the uid, since a link
    /// never moves and a later model of the same name needs a link of its own.
    pub fn first_link(&self) -> String {
        format!("{}{}", link::FIRST_PREFIX, Digest::of(&self.uid).prefix(8))
    }

    /// A hash that changes exactly when the source or its filters do, or `None` if the spec is
    /// malformed. The hash is stored, so every release must compute it in the same way.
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

impl Status {
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions
            .iter()
            .find(|condition| condition.type_ == kind)
    }

    /// The condition of this type, if it is true.
    pub fn true_condition(&self, kind: &str) -> Option<&Condition> {
        self.condition(kind).filter(|condition| condition.is_true)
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
