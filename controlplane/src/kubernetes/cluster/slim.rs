//! Reduces the kinds of which a cluster has one object for each node to the fields that plans read.

use k8s_openapi::api::core::v1::{
    ContainerStatus, Node, NodeCondition, NodeSpec, NodeStatus, Pod, PodSpec, PodStatus,
};
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::slim_pod::SlimPod;
use crate::kubernetes::{
    crds::node::{CacheNode, CacheNodeSpec, CacheNodeStatus},
    names::SPEC_HASH,
};

/// A CacheNode whose status stays text until it is read. The status lists every model of the node,
/// and would take twice the memory if it were parsed.
#[derive(Clone, Debug, Serialize, Deserialize, Resource)]
#[resource(inherit = CacheNode)]
pub struct SlimCacheNode {
    pub metadata: ObjectMeta,
    pub spec: CacheNodeSpec,
    #[serde(default, skip_serializing)]
    pub status: Option<Box<RawValue>>,
}

impl SlimCacheNode {
    /// A status that cannot be parsed counts as empty, and so is written again.
    pub fn status(&self) -> CacheNodeStatus {
        let text = self.status.as_deref().map_or("{}", RawValue::get);
        serde_json::from_str(text).unwrap_or_default()
    }
}

pub fn shrink_node(node: &mut Node) {
    node.metadata.annotations = None;
    node.metadata.owner_references = None;
    node.spec = node.spec.take().map(|spec| NodeSpec {
        taints: spec.taints,
        unschedulable: spec.unschedulable,
        ..NodeSpec::default()
    });
    let conditions = node.status.take().and_then(|status| status.conditions);
    let mut conditions = conditions.into_iter().flatten();
    let ready = conditions.find(|condition| condition.type_ == "Ready");
    node.status = ready.map(|ready| NodeStatus {
        conditions: Some(vec![NodeCondition {
            type_: ready.type_,
            status: ready.status,
            ..NodeCondition::default()
        }]),
        ..NodeStatus::default()
    });
}

/// For the pods of our own namespace and of the init namespace.
pub fn shrink_own_pod(pod: &mut Pod) {
    pod.metadata.owner_references = None;
    if let Some(annotations) = &mut pod.metadata.annotations {
        annotations.retain(|name, _| name == SPEC_HASH);
    }
    pod.spec = pod.spec.take().map(|spec| {
        let mut volumes = spec.volumes.unwrap_or_default();
        volumes.retain(|volume| volume.persistent_volume_claim.is_some());
        volumes.shrink_to_fit();
        PodSpec {
            node_name: spec.node_name,
            volumes: Some(volumes),
            ..PodSpec::default()
        }
    });
    pod.status = pod.status.take().map(|status| {
        let mut conditions = status.conditions.unwrap_or_default();
        conditions.retain(|condition| condition.status != "True");
        conditions.shrink_to_fit();
        let containers = status.container_statuses.into_iter().flatten();
        let mut containers: Vec<_> = containers.map(shrink_container_status).collect();
        containers.shrink_to_fit();
        PodStatus {
            phase: status.phase,
            reason: status.reason,
            message: status.message,
            conditions: Some(conditions),
            container_statuses: Some(containers),
            ..PodStatus::default()
        }
    });
}

fn shrink_container_status(container: ContainerStatus) -> ContainerStatus {
    ContainerStatus {
        name: container.name,
        image: container.image,
        state: container.state,
        last_state: container.last_state,
        ..ContainerStatus::default()
    }
}

pub fn shrink_model_pod(pod: &mut SlimPod) {
    pod.metadata.labels = None;
    pod.metadata.annotations = None;
    pod.metadata.owner_references = None;
}
