use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{NodeSelector, PodSecurityContext, Toleration},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::{NodeCounts, ResourceCondition, Scalar, name_rule};

/// The nodes, their storage and their daemon.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "modelcache.dev",
    version = "v1alpha1",
    kind = "CacheNodeGroup",
    status = "CacheNodeGroupStatus"
)]
#[kube(
    shortname = "cng",
    category = "modelcache",
    doc = "A set of nodes that each run a cache daemon on a local disk."
)]
#[kube(validation = name_rule())]
#[kube(printcolumn = r#"{"name": "State", "type": "string", "jsonPath": ".spec.managementState"}"#)]
#[kube(
    printcolumn = r#"{"name": "Daemons", "type": "integer", "jsonPath": ".status.nodes.ready"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Nodes", "type": "integer", "jsonPath": ".status.nodes.desired"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#
)]
#[kube(printcolumn = r#"{"name": "Status", "type": "string", "jsonPath": ".status.summary"}"#)]
#[kube(
    printcolumn = r#"{"name": "Path", "type": "string", "jsonPath": ".spec.storage.local.path", "priority": 1}"#
)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[schemars(extend("x-kubernetes-validations" = [
    { "rule": "!(has(self.nodeSelector) && has(self.nodeAffinity))", "message": "give nodeSelector or nodeAffinity, not both" },
    {
        "rule": "has(self.nodeSelector) ? has(oldSelf.nodeSelector) && self.nodeSelector == oldSelf.nodeSelector : !has(oldSelf.nodeSelector)",
        "message": "nodeSelector is immutable, as a volume's affinity is; relabel nodes, or make a new group",
    },
    {
        "rule": "has(self.nodeAffinity) ? has(oldSelf.nodeAffinity) && self.nodeAffinity == oldSelf.nodeAffinity : !has(oldSelf.nodeAffinity)",
        "message": "nodeAffinity is immutable, as a volume's affinity is; relabel nodes, or make a new group",
    },
]))]
#[serde(rename_all = "camelCase")]
pub struct CacheNodeGroupSpec {
    /// Managed keeps the volume, claim and DaemonSet as specified. Unmanaged leaves them as they are. Removed takes them down, and leaves the files on the nodes.
    #[serde(default)]
    pub management_state: ManagementState,
    /// The labels of the group's nodes. Immutable. If neither this nor nodeAffinity is given, it is modelcache.dev/group=<name>. Empty means every Linux node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<BTreeMap<String, String>>,
    /// The group's nodes, written as in a pod. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_affinity: Option<RequiredAffinity>,
    /// The taints that the daemon and every Job tolerate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// Where the cache is on each node, and how large it may grow.
    #[serde(default)]
    pub storage: Storage,
    /// Limits for each node, so that prefetching does not hurt serving. None by default.
    #[serde(default)]
    pub bandwidth: Bandwidth,
    /// Overrides of the chart's settings for the daemon. What is omitted takes the chart's value.
    #[serde(default)]
    pub daemon: Daemon,
    /// The namespaces whose models may use the group. All, by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowed_namespaces: Option<LabelSelector>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ManagementState {
    #[default]
    Managed,
    Unmanaged,
    Removed,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RequiredAffinity {
    /// A node belongs to the group if it matches any term.
    pub required_during_scheduling_ignored_during_execution: NodeSelector,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Storage {
    /// A folder on each node's own disk.
    pub local: Local,
    /// The most that the cache may hold on a node: a size such as 3Ti, or a percentage of the disk. No limit by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Scalar>,
    /// No download starts that would leave less than this free, and with less the daemon evicts what it can: a size or a percentage. 15% by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub keep_free: Option<Scalar>,
    /// The most that one namespace may have assigned or in use on a node: a size, or a percentage of the limit. No limit by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per_namespace_limit: Option<Scalar>,
    /// How the daemon reads its files again, to find bits that have flipped.
    pub scrub: Scrub,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Scrub {
    /// How often each file is read, such as 24h. 7d by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub every: Option<String>,
    /// Bytes a second. 50M by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<Scalar>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Bandwidth {
    /// Bytes a second from origins, such as 200M.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<Scalar>,
    /// Bytes a second from other nodes, and as many again to them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers: Option<Scalar>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Local {
    /// A folder for the cache alone, since everything in it is given to the daemon's group. Changing it restarts the daemons on an empty cache.
    #[schemars(length(max = 1024), extend("x-kubernetes-validations" = [
        {
            "rule": "self.matches('^(/[^/]+)+/?$') && !self.matches('/[.][.]?(/|$)')",
            "message": "the path must be absolute and below /, with no empty, . or .. part",
        },
        {
            "rule": "!self.matches('^/((bin|boot|dev|etc|lib|lib64|proc|sbin|sys|usr|var/lib/(kubelet|containerd|docker|etcd))(/.*)?|(home|mnt|opt|root|run|srv|tmp|var|var/lib|var/log)/?)$')",
            "message": "the path is a folder of the system; give one for the cache alone, such as /var/lib/modelcache",
        },
    ]))]
    pub path: String,
    /// Whether a Job in the init namespace creates the folder and sets its owner. If false, the folder must exist, and nothing privileged runs.
    pub prepare: bool,
}

impl Default for Local {
    fn default() -> Self {
        Self {
            path: "/var/lib/modelcache".into(),
            prepare: true,
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Daemon {
    /// The image of the daemon and of the prepare Job, with its tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Always, IfNotPresent or Never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<String>,
    /// Each of the four values can be given alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<Resources>,
    /// Used as written, and not merged with the default. Give an fsGroup, or a runAsUser with prepare, so that the daemon can write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_security_context: Option<PodSecurityContext>,
    /// By default, the chart's class, which preempts ordinary pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Resources {
    /// What the daemon is sure to get.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requests: Option<CpuAndMemory>,
    /// The most that the daemon may use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits: Option<CpuAndMemory>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CpuAndMemory {
    /// Such as 500m or 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Scalar>,
    /// Such as 512Mi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Scalar>,
}

/// What the control plane has seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CacheNodeGroupStatus {
    /// The generation that this status describes.
    pub observed_generation: Option<i64>,
    /// The group's live nodes, and those whose daemon is connected.
    pub nodes: Option<NodeCounts>,
    /// The reason that matters most now.
    pub summary: Option<String>,
    /// Ready, Reconciling, Stalled, Degraded, Overlapping and OnRootDisk.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<ResourceCondition>,
}
