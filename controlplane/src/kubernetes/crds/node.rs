//! The CacheNode resource, which shows the state of one node's cache.

use std::time::{Duration, UNIX_EPOCH};

use kube::CustomResource;
use modelcache_manifest::{
    Capacity, Error, ModelKey, NodeReport, Reason, ReplicaReport, ReplicaState,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::{ResourceCondition, traffic};

/// The last second that RFC 3339 can express, as a Unix time.
const LAST_SECOND: u64 = 253_402_300_799;

/// Identifies the node. It is written by modelcache's control plane.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "modelcache.dev",
    version = "v1alpha1",
    kind = "CacheNode",
    status = "CacheNodeStatus"
)]
#[kube(
    shortname = "cnode",
    category = "modelcache",
    doc = "The cache of one node. The control plane makes and removes it."
)]
#[kube(printcolumn = r#"{"name": "Group", "type": "string", "jsonPath": ".spec.group"}"#)]
#[kube(
    printcolumn = r#"{"name": "Models", "type": "string", "jsonPath": ".status.display.models"}"#
)]
#[kube(printcolumn = r#"{"name": "Free", "type": "string", "jsonPath": ".status.display.free"}"#)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Status", "type": "string", "jsonPath": ".status.display.summary"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct CacheNodeSpec {
    /// The CacheNodeGroup whose daemon runs on this node.
    pub group: String,
    /// The UID of the Node. It distinguishes this machine from an earlier one of
    /// the same name.
    pub node_uid: String,
    /// The cache folder on the node.
    #[serde(default)]
    pub path: String,
}

/// What the node's daemon last reported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CacheNodeStatus {
    /// The metadata.generation that this status describes.
    pub observed_generation: Option<i64>,
    /// The size limit of the cache, or the size of its disk if it has no limit.
    pub total_bytes: Option<i64>,
    /// How many more bytes the cache may store. It is updated when a model's state
    /// changes, or when the value has changed by 5% of totalBytes.
    pub free_bytes: Option<i64>,
    /// How many bytes the cache holds, including files that can be evicted. It is
    /// updated together with freeBytes.
    pub cached_bytes: Option<i64>,
    /// One entry for each model revision that the node should hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<NodeModel>,
    /// The node's conditions. Ready: the daemon is connected. Degraded: a model has
    /// failed on this node. OriginFallback: the node has recently downloaded from a
    /// model's origin because no other node was usable. OnRootDisk: the cache is on
    /// the same disk as the system.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<ResourceCondition>,
    /// The values of the columns of `kubectl get`. Their wording may change.
    pub display: Option<Display>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Display {
    /// The numbers of ready and of assigned revisions, such as 2/3.
    pub models: Option<String>,
    /// The free space, in human-readable form.
    pub free: Option<String>,
    /// The reason of the condition that currently matters most.
    pub summary: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeModel {
    /// The CachedModel's namespace.
    pub namespace: String,
    /// The CachedModel's name.
    pub name: String,
    /// The name of the revision, which is one exact version of the model's files.
    pub revision: String,
    /// The full hash that identifies the revision. The revision's name is a prefix
    /// of it.
    pub pin: String,
    /// The state of the revision on this node: Queued, Fetching, Ready or Failed.
    pub state: String,
    /// The size of the revision.
    pub size_bytes: i64,
    /// How many bytes the node downloaded from the model's origin. It is set once
    /// the revision is ready.
    pub origin_bytes: Option<i64>,
    /// How many bytes the node downloaded from other nodes. It is set once the
    /// revision is ready.
    pub peer_bytes: Option<i64>,
    /// When the revision became available to readers on this node.
    pub ready_since: Option<String>,
    /// Why the revision failed on this node, as one word that programs can match.
    pub reason: Option<String>,
    /// A human-readable description of the failure, and of how to fix it.
    pub message: Option<String>,
}

impl From<&ReplicaReport> for NodeModel {
    fn from(replica: &ReplicaReport) -> Self {
        let mut origin_bytes = None;
        let mut peer_bytes = None;
        if replica.state == ReplicaState::Ready {
            origin_bytes = Some(replica.traffic.origin_bytes as i64);
            peer_bytes = Some(replica.traffic.peer_bytes as i64);
        }

        Self {
            namespace: replica.key.namespace.to_string(),
            name: replica.key.name.to_string(),
            revision: replica.pin.revision(),
            pin: replica.pin.to_string(),
            state: replica.state.as_str().into(),
            size_bytes: replica.bytes_total as i64,
            origin_bytes,
            peer_bytes,
            ready_since: replica.ready_since.map(format_unix_time),
            reason: replica.state.error().map(|error| error.reason.to_string()),
            message: replica.state.error().map(|error| error.message.clone()),
        }
    }
}

impl NodeModel {
    /// Rebuilds the report that this entry was written from. Returns `None` if it is malformed.
    fn to_report(&self) -> Option<ReplicaReport> {
        let state = match (self.state.as_str(), &self.reason) {
            (_, Some(reason)) => {
                ReplicaState::Failed(Error::new(Reason::named(reason), self.message.clone()?))
            }
            ("Ready", _) => ReplicaState::Ready,
            ("Fetching", _) => ReplicaState::Fetching,
            _ => ReplicaState::Queued,
        };
        let key = ModelKey::parse_stored(&self.namespace, &self.name).ok()?;
        let pin = self.pin.parse().ok()?;
        let bytes_total = self.size_bytes as u64;
        let bytes_done = if state == ReplicaState::Ready {
            bytes_total
        } else {
            0
        };

        let report = ReplicaReport::new(key, pin, state, bytes_done, bytes_total);
        Some(ReplicaReport {
            traffic: traffic(self.origin_bytes, self.peer_bytes),
            ready_since: self.ready_since.as_deref().and_then(parse_unix_time),
            ..report
        })
    }
}

impl CacheNodeStatus {
    /// Rebuilds the daemon's last report. A new leader starts from it, so that a change of leader
    /// changes no status.
    pub fn to_report(&self) -> NodeReport {
        let is_on_root_disk = self
            .conditions
            .iter()
            .any(|condition| condition.r#type == "OnRootDisk" && condition.status == "True");
        NodeReport {
            capacity: Capacity {
                total_bytes: self.total_bytes.unwrap_or(0) as u64,
                free_bytes: self.free_bytes.unwrap_or(0) as u64,
                cached_bytes: self.cached_bytes.unwrap_or(0) as u64,
                is_on_root_disk,
            },
            replicas: self
                .models
                .iter()
                .filter_map(NodeModel::to_report)
                .collect(),
        }
    }
}

/// Converts seconds since 1970 to RFC 3339.
fn format_unix_time(seconds: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(seconds.min(LAST_SECOND));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Converts RFC 3339 to seconds since 1970.
fn parse_unix_time(text: &str) -> Option<u64> {
    let time = humantime::parse_rfc3339(text).ok()?;
    let since_epoch = time.duration_since(UNIX_EPOCH).ok()?;
    Some(since_epoch.as_secs())
}
