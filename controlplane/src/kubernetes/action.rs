//! One write to the API server, as a plan describes it. No I/O.

use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, ResourceExt, api::ApiResource, runtime::events::Event};
use serde_json::Value;

use super::{
    cluster::{
        object::{is_deleted, node_of},
        view::ClusterView,
    },
    names::SPEC_HASH,
};

pub struct Action {
    pub target: Target,
    /// The object's version that the plan saw. It is `None` if the plan saw no such object.
    pub seen_version: Option<String>,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub resource: ApiResource,
    pub namespace: Option<String>,
    pub name: String,
}

pub enum Change {
    /// A server-side apply.
    Apply {
        object: Value,
        /// The live object. It is deleted if it cannot be changed into `object`, so that a later
        /// round creates it again.
        replaces_uid: Option<String>,
    },
    /// A JSON merge patch.
    Merge(Value),
    Delete {
        uid: Option<String>,
        /// The object goes at once, without waiting for a kubelet.
        is_forced: bool,
    },
    /// A server-side apply of the status.
    Status { patch: Value, events: Vec<Event> },
    /// A merge patch of the status, which keeps the fields that it leaves out.
    MergeStatus { patch: Value, events: Vec<Event> },
}

/// Whether the control plane created the object. Labels prove nothing, since tools copy them.
pub fn is_ours(object: &impl Resource) -> bool {
    object.annotations().contains_key(SPEC_HASH)
}

impl Action {
    pub fn on<K: Resource<DynamicType = ()>>(object: &K, change: Change) -> Self {
        let target = Target {
            resource: ApiResource::erase::<K>(&()),
            namespace: object.namespace(),
            name: object.name_any(),
        };
        Self {
            target,
            seen_version: object.resource_version(),
            change,
        }
    }

    /// Returns `None` if the object is being deleted already.
    pub fn delete<K: Resource<DynamicType = ()>>(object: &K) -> Option<Self> {
        if is_deleted(object) {
            return None;
        }
        Some(Self::on(
            object,
            Change::Delete {
                uid: object.uid(),
                is_forced: false,
            },
        ))
    }

    /// Use this for an object that was found by its labels, and not by its name.
    pub fn delete_if_ours<K: Resource<DynamicType = ()>>(object: &K) -> Option<Self> {
        if is_ours(object) {
            Self::delete(object)
        } else {
            None
        }
    }

    /// Deletes a pod of ours, by force if its node is down. Otherwise it would hold its claim for
    /// ever. The kubelet ends the pod if the node returns.
    pub fn end_pod(pod: &Pod, view: &ClusterView) -> Option<Self> {
        if !is_ours(pod) {
            return None;
        }
        if node_of(pod).is_none_or(|node| view.is_live(node)) {
            return Self::delete(pod);
        }
        Some(Self::on(
            pod,
            Change::Delete {
                uid: pod.uid(),
                is_forced: true,
            },
        ))
    }
}
