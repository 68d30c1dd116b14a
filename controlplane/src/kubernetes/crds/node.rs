use std::time::{Duration, UNIX_EPOCH};

use kube::CustomResource;
use modelcache_manifest::{
    Capacity, Error, ModelKey, NodeReport, Reason, ReplicaReport, ReplicaState,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::{ResourceCondition, traffic};

/// The last that RFC 3339 can write.
const LAST_SECOND: u64 = 253_402_300_799;

/// Which machine this is. The control plane writes it.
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
    /// The CacheNodeGroup whose daemon runs here.
    pub group: String,
    /// Tells this machine from an earlier one of the same name.
    pub node_uid: String,
}

/// What the node's daemon last reported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CacheNodeStatus {
    /// The generation that this status describes.
    pub observed_generation: Option<i64>,
    /// The cache's limit, or the size of its disk.
    pub total_bytes: Option<i64>,
    /// What the cache may still take. It is updated with a model's state, or when it has moved by 5% of the total.
    pub free_bytes: Option<i64>,
    /// What the cache holds, evictable files included. It is updated with freeBytes.
    pub cached_bytes: Option<i64>,
    /// Each revision that the node should hold.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub models: Vec<NodeModel>,
    /// Ready says whether the daemon is connected, Degraded whether a model has failed here, OriginFallback whether it has lately done without peers, and OnRootDisk whether the cache shares the system's disk.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<ResourceCondition>,
    /// The columns of `kubectl get`. Their wording may change.
    pub display: Option<Display>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Display {
    /// Ready and assigned revisions.
    pub models: Option<String>,
    /// The free space, for people.
    pub free: Option<String>,
    /// The reason that matters most now.
    pub summary: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeModel {
    /// The CachedModel's namespace.
    pub namespace: String,
    /// The CachedModel's name.
    pub name: String,
    /// The revision.
    pub revision: String,
    /// The hash that the revision is the start of.
    pub pin: String,
    /// Queued, Fetching, Ready or Failed.
    pub state: String,
    /// The size of the revision.
    pub size_bytes: i64,
    /// What came from the origin. It is set once the revision is ready.
    pub origin_bytes: Option<i64>,
    /// What came from other nodes. It is set once the revision is ready.
    pub peer_bytes: Option<i64>,
    /// When it was published on this node.
    pub ready_since: Option<String>,
    /// Why it failed.
    pub reason: Option<String>,
    /// The cause and the remedy.
    pub message: Option<String>,
}

impl From<&ReplicaReport> for NodeModel {
    fn from(copy: &ReplicaReport) -> Self {
        Self {
            namespace: copy.key.namespace.to_string(),
            name: copy.key.name.to_string(),
            revision: copy.pin.revision(),
            pin: copy.pin.to_string(),
            state: copy.state.as_str().into(),
            size_bytes: copy.bytes_total as i64,
            origin_bytes: (copy.state == ReplicaState::Ready)
                .then_some(copy.traffic.origin_bytes as i64),
            peer_bytes: (copy.state == ReplicaState::Ready)
                .then_some(copy.traffic.peer_bytes as i64),
            ready_since: copy.ready_since.map(|it| {
                humantime::format_rfc3339_seconds(
                    UNIX_EPOCH + Duration::from_secs(it.min(LAST_SECOND)),
                )
                .to_string()
            }),
            reason: copy.state.error().map(|error| error.reason.to_string()),
            message: copy.state.error().map(|error| error.message.clone()),
        }
    }
}

impl CacheNodeStatus {
    /// Lets a new leader start from what the last one knew, so that a change of leader changes no status.
    pub fn remembered(&self) -> NodeReport {
        let copy = |it: &NodeModel| {
            let state = match (it.state.as_str(), &it.reason) {
                (_, Some(reason)) => {
                    ReplicaState::Failed(Error::new(Reason::named(reason), it.message.clone()?))
                }
                ("Ready", _) => ReplicaState::Ready,
                ("Fetching", _) => ReplicaState::Fetching,
                _ => ReplicaState::Queued,
            };
            let key = ModelKey::parse(&it.namespace, &it.name).ok()?;
            let bytes_total = it.size_bytes as u64;
            let bytes_done = if state == ReplicaState::Ready {
                bytes_total
            } else {
                0
            };
            let copy =
                ReplicaReport::new(key, it.pin.parse().ok()?, state, bytes_done, bytes_total);
            let since = it.ready_since.as_ref().and_then(|it| {
                humantime::parse_rfc3339(it)
                    .ok()?
                    .duration_since(UNIX_EPOCH)
                    .ok()
            });
            Some(ReplicaReport {
                traffic: traffic(it.origin_bytes, it.peer_bytes),
                ready_since: since.map(|it| it.as_secs()),
                ..copy
            })
        };
        let is_on_root_disk = self
            .conditions
            .iter()
            .any(|it| it.r#type == "OnRootDisk" && it.status == "True");
        let [total_bytes, free_bytes, cached_bytes] =
            [self.total_bytes, self.free_bytes, self.cached_bytes]
                .map(|bytes| bytes.unwrap_or(0) as u64);
        NodeReport {
            capacity: Capacity {
                total_bytes,
                free_bytes,
                cached_bytes,
                is_on_root_disk,
            },
            replicas: self.models.iter().filter_map(copy).collect(),
        }
    }
}
