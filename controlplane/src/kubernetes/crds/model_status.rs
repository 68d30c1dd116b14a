//! The status of both kinds of model, and its conversions to and from the engine's.

use std::collections::BTreeMap;

use modelcache_manifest::human;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    common::{NodeCounts, ResourceCondition, read_conditions, traffic, write_conditions},
    rollout::StoredRollout,
};
use crate::{
    model::{self, Condition, Model, Status},
    policy::verdicts,
};

/// The state of the model, as decided and observed by modelcache's control
/// plane.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CachedModelStatus {
    /// The metadata.generation that this status describes.
    pub observed_generation: Option<i64>,
    /// The revision that new pods and other new readers get. A revision is one
    /// exact version of the model's files. During a rollout, some groups may have
    /// moved on to another.
    pub revision: Option<String>,
    /// The revision that the spec resolved to. It replaces an earlier revision once
    /// it serves in every group.
    pub target_revision: Option<String>,
    /// The Hugging Face Hub commit of the target revision.
    pub commit: Option<String>,
    /// The size of the target revision.
    pub size_bytes: Option<i64>,
    /// The number of files in the target revision.
    pub files: Option<i64>,
    /// Where the files' digests come from. Verified: the model's origin, the spec or
    /// a signature gave them. Recorded: they were recorded from the first download.
    pub verification: Option<String>,
    /// Who has signed the target revision, as the enforced ModelPolicies name them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub signers: Vec<String>,
    /// How many files of the target revision are checked against each kind of
    /// checksum, such as SHA-256, CRC32C or none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub checksums: BTreeMap<String, i64>,
    /// How many nodes of the model's groups should have the target revision
    /// (desired), and how many have it (ready). Only Nodes that are Ready in
    /// Kubernetes and are not being deleted count.
    pub nodes: Option<NodeCounts>,
    /// How many bytes of the target revision the slowest node has.
    pub slowest_bytes_done: Option<i64>,
    /// The node that has the least of the target revision, while any lacks it.
    pub slowest: Option<Slowest>,
    /// How far each group is that has nodes which should hold the model.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<GroupStatus>,
    /// How many bytes of the target revision the nodes have downloaded from the
    /// model's origin.
    pub origin_bytes: Option<i64>,
    /// How many bytes of the target revision the nodes have downloaded from each
    /// other.
    pub peer_bytes: Option<i64>,
    /// The PersistentVolumeClaims through which pods can mount the model, one for
    /// each group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<String>,
    /// The nodes that were chosen to hold the model, if spec.copies is set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<String>,
    /// The replaced revisions that pods can still ask for, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_revisions: Vec<String>,
    /// The full text of what the condition Warning reports. It is followed by
    /// advice, for example that the weights come in two formats.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The model's conditions. The types are Ready, Resolved, Reconciling, Stalled,
    /// Degraded, ClaimFailed, OriginFallback, SlowNode and Warning. A model that
    /// has a ModelPolicy also has PolicyViolated.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<ResourceCondition>,
    /// The values of the columns of `kubectl get`. Their wording may change.
    pub display: Option<Display>,
    /// The control plane's internal record of the revisions that the source was
    /// resolved to, as JSON.
    #[schemars(with = "Option<String>")]
    pub rollout: Option<StoredRollout>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Display {
    /// The source, with any secret in it removed.
    pub source: Option<String>,
    /// The size, in human-readable form.
    pub size: Option<String>,
    /// The numbers of ready and of desired nodes, such as 2/3.
    pub nodes: Option<String>,
    /// The slowest node's progress, or the reason of the condition that currently
    /// matters most.
    pub summary: Option<String>,
    /// The message of that condition.
    pub message: Option<String>,
    /// The number of groups whose claims pods can mount, out of all, such as 1/2.
    pub claims: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GroupStatus {
    /// The CacheNodeGroup's name.
    pub name: String,
    /// The revision that new pods in this group get.
    pub revision: String,
    /// How many of the group's nodes have the target revision.
    pub nodes: NodeCounts,
    /// Up to ten of those that lack it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub behind: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Slowest {
    /// The node's name.
    pub node: String,
    /// How fast the node has received the revision in the last few seconds.
    pub bytes_per_second: i64,
    /// How long the rest takes at that rate. It is absent while the rate is zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds_left: Option<i64>,
}

impl From<&model::GroupStatus> for GroupStatus {
    fn from(group: &model::GroupStatus) -> Self {
        Self {
            name: group.name.to_string(),
            revision: group.revision.clone(),
            nodes: NodeCounts {
                ready: group.ready_nodes.into(),
                desired: group.desired_nodes.into(),
            },
            behind: group.behind.iter().map(ToString::to_string).collect(),
        }
    }
}

impl GroupStatus {
    fn parse(self) -> Option<model::GroupStatus> {
        Some(model::GroupStatus {
            name: self.name.parse().ok()?,
            revision: self.revision,
            ready_nodes: self.nodes.ready as u32,
            desired_nodes: self.nodes.desired as u32,
            behind: self
                .behind
                .iter()
                .filter_map(|name| name.parse().ok())
                .collect(),
        })
    }
}

impl From<&model::Slowest> for Slowest {
    fn from(slowest: &model::Slowest) -> Self {
        Self {
            node: slowest.node.to_string(),
            bytes_per_second: slowest.bytes_per_second as i64,
            seconds_left: slowest.seconds_left.map(|seconds| seconds as i64),
        }
    }
}

impl Slowest {
    fn parse(self) -> Option<model::Slowest> {
        Some(model::Slowest {
            node: self.node.parse().ok()?,
            bytes_per_second: self.bytes_per_second as u64,
            seconds_left: self.seconds_left.map(|seconds| seconds as u64),
        })
    }
}

impl From<CachedModelStatus> for Status {
    fn from(status: CachedModelStatus) -> Self {
        let nodes = status.nodes.unwrap_or_default();
        let rollout = status.rollout.and_then(|stored| stored.parse());
        let holders = status.holders.iter().filter_map(|name| name.parse().ok());
        Self {
            observed_generation: status.observed_generation.unwrap_or(0),
            rollout: rollout.unwrap_or_default(),
            ready_nodes: nodes.ready as u32,
            desired_nodes: nodes.desired as u32,
            slowest_bytes_done: status.slowest_bytes_done.unwrap_or(0) as u64,
            slowest: status.slowest.and_then(Slowest::parse),
            groups: status
                .groups
                .into_iter()
                .filter_map(GroupStatus::parse)
                .collect(),
            traffic: traffic(status.origin_bytes, status.peer_bytes),
            holders: holders.collect(),
            claims: status.claims,
            conditions: read_conditions(&status.conditions),
        }
    }
}

impl CachedModelStatus {
    /// Converts the engine's status to the form in which the resource holds it.
    pub fn new(model: &Model, status: &Status) -> Self {
        let rollout = &status.rollout;
        let target = rollout.target();
        let request = model.spec.request().ok();
        let display = Display {
            source: request.map(|request| request.source.to_string()),
            size: target.map(|target| human(target.bytes)),
            nodes: Some(format!("{}/{}", status.ready_nodes, status.desired_nodes)),
            summary: summary(status),
            message: most_important_condition(status).map(|condition| condition.message.clone()),
            claims: Some(format!(
                "{}/{}",
                status.claims.len(),
                model.spec.groups().unwrap_or_default().len()
            )),
        };
        let checksums = target
            .iter()
            .flat_map(|target| &target.checksums)
            .map(|(kind, files)| (kind.clone(), (*files).into()))
            .collect();
        let earlier_revisions = rollout
            .earlier
            .iter()
            .map(|earlier| earlier.pin.revision())
            .collect();
        let warnings = rollout
            .all_warnings(&model.spec)
            .into_iter()
            .map(|warning| warning.message)
            .collect();

        Self {
            observed_generation: Some(status.observed_generation),
            revision: rollout
                .serving
                .as_ref()
                .map(|serving| serving.pin.revision()),
            target_revision: target.map(|target| target.pin.revision()),
            commit: target.and_then(|target| target.commit.clone()),
            size_bytes: target.map(|target| target.bytes as i64),
            files: target.map(|target| target.files.into()),
            verification: target.map(|target| target.verification.to_string()),
            signers: rollout.signers(),
            checksums,
            nodes: Some(NodeCounts {
                ready: status.ready_nodes.into(),
                desired: status.desired_nodes.into(),
            }),
            slowest_bytes_done: Some(status.slowest_bytes_done as i64),
            slowest: status.slowest.as_ref().map(Into::into),
            groups: status.groups.iter().map(Into::into).collect(),
            origin_bytes: Some(status.traffic.origin_bytes as i64),
            peer_bytes: Some(status.traffic.peer_bytes as i64),
            claims: status.claims.clone(),
            holders: status.holders.iter().map(ToString::to_string).collect(),
            earlier_revisions,
            warnings,
            conditions: write_conditions(&status.conditions, status.observed_generation),
            display: Some(display),
            rollout: Some(StoredRollout::new(rollout)),
        }
    }
}

/// Returns the text of the Status column of `kubectl get`.
fn summary(status: &Status) -> Option<String> {
    let reason = &most_important_condition(status)?.reason;
    let is_downloading = reason == "Fetching" || reason == "Filling";
    let mut summary = reason.clone();
    if is_downloading && let Some(percent) = slowest_percent(status) {
        summary += &format!(", slowest {percent}%");
    }
    if status.rollout.first.is_some()
        && status.true_condition("Ready").is_none()
        && status.rollout.next.is_some()
    {
        summary += ", old revision serves";
    }
    Some(summary)
}

/// A failure comes first, then a ready model's violation or warning, and then `Ready`.
fn most_important_condition(status: &Status) -> Option<&Condition> {
    let if_true = |kind: &str| status.true_condition(kind);
    if let Some(failure) = if_true("Stalled").or(if_true("Degraded")) {
        return Some(failure);
    }
    if if_true("Ready").is_some()
        && let Some(warning) = if_true(verdicts::CONDITION).or(if_true("Warning"))
    {
        return Some(warning);
    }
    status.condition("Ready")
}

/// Returns how much of the target revision the slowest node has. It is `None` if there is no target
/// revision, or if that node has nothing yet.
fn slowest_percent(status: &Status) -> Option<u128> {
    let total = u128::from(status.rollout.target()?.bytes);
    let done = u128::from(status.slowest_bytes_done);
    (done * 100).checked_div(total).filter(|_| done > 0)
}
