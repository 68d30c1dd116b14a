//! What should exist in the cluster, and what each status should say, as functions of a snapshot. No I/O.

pub mod claims;
pub mod daemon;
pub mod drift;
pub mod health;
pub mod identity;
pub mod membership;
pub mod objects;
pub mod placement;
pub mod prepare;
pub mod tidy;
pub mod usage;
pub mod workloads;

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{Resource, ResourceExt, api::ApiResource, runtime::events::Event};
use serde_json::Value;

use self::membership::Fleet;
use super::{Settings, watches::Snapshot};

/// All that the decisions look at.
pub struct World<'a> {
    pub settings: &'a Settings,
    pub cluster: &'a Snapshot,
    pub fleet: &'a Fleet<'a>,
    pub daemons: &'a std::collections::BTreeMap<String, crate::engine::Node>,
    pub now: Timestamp,
}

/// One write to the API server.
pub struct Step {
    pub target: Target,
    /// The version that the decision saw, or `None` if it saw no object.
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
    /// If an immutable field of an object that we know as ours is in the way, it is deleted, and made anew later.
    Apply {
        object: Value,
        replaces_uid: Option<String>,
    },
    Merge(Value),
    Delete {
        uid: Option<String>,
    },
    Status {
        patch: Value,
        events: Vec<Event>,
    },
}

impl Step {
    pub fn on<K: Resource<DynamicType = ()>>(object: &K, change: Change) -> Self {
        let target =
            Target { resource: ApiResource::erase::<K>(&()), namespace: object.namespace(), name: object.name_any() };
        Self { target, seen_version: object.resource_version(), change }
    }

    /// `None` if it is on its way out already.
    pub fn delete<K: Resource<DynamicType = ()>>(object: &K) -> Option<Self> {
        (!is_deleted(object)).then(|| Self::on(object, Change::Delete { uid: object.uid() }))
    }
}

pub fn is_deleted(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn is_running(pod: &Pod) -> bool {
    let containers = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    containers.filter_map(|container| container.state.as_ref()).any(|state| state.running.is_some())
}
