//! What should exist in the cluster, and what each status should say, as functions of a snapshot. No I/O.

pub mod binding;
pub mod claims;
pub mod daemon;
pub mod drift;
pub mod frozen;
pub mod garbage;
pub mod health;
pub mod identity;
pub mod job_state;
pub mod jobs;
pub mod membership;
pub mod objects;
pub mod placement;
pub mod prepare;
pub mod read_only;
pub mod teardown;
pub mod tidy;
pub mod usage;
pub mod workloads;
pub mod writers;

use std::time::Duration;

use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{Resource, ResourceExt, api::ApiResource, runtime::events::Event};
use modelcache_manifest::{Error, Reason};
use serde_json::Value;

use self::{membership::Fleet, usage::Usage};
use super::{
    Settings,
    names::SPEC_HASH,
    watches::{Snapshot, named},
};

/// All that the decisions look at.
#[derive(Clone, Copy)]
pub struct World<'a> {
    pub settings: &'a Settings,
    pub cluster: &'a Snapshot,
    pub fleet: &'a Fleet<'a>,
    pub daemons: &'a std::collections::BTreeMap<String, crate::engine::Node>,
    pub usage: &'a Usage,
    pub now: Timestamp,
}

impl World<'_> {
    pub fn is_live(&self, node: &str) -> bool {
        named(&self.cluster.nodes, node).is_some_and(membership::is_live)
    }

    /// Says so if it is gone or going, with the remedy.
    pub fn lack_of_init_namespace(&self) -> Option<Error> {
        let name = &self.settings.init_namespace;
        let remedy = "run `helm upgrade --reuse-values` to put it back, once it is gone";
        let message = format!("the namespace {name}, where Jobs run, has been deleted; {remedy}");
        named(&self.cluster.namespaces, name)
            .is_none_or(is_deleted)
            .then(|| Error::new(Reason::InitNamespaceMissing, message))
    }

    pub fn age(&self, object: &impl ResourceExt) -> Duration {
        let age = |at: Time| self.now.duration_since(at.0).try_into().unwrap_or_default();
        object.creation_timestamp().map(age).unwrap_or_default()
    }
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
        /// Without waiting for a kubelet.
        is_forced: bool,
    },
    Status {
        patch: Value,
        events: Vec<Event>,
    },
    /// Keeps the fields that the patch leaves out.
    MergeStatus {
        patch: Value,
        events: Vec<Event>,
    },
}

impl Step {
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

    /// `None` if it is on its way out already.
    pub fn delete<K: Resource<DynamicType = ()>>(object: &K) -> Option<Self> {
        (!is_deleted(object)).then(|| {
            Self::on(
                object,
                Change::Delete {
                    uid: object.uid(),
                    is_forced: false,
                },
            )
        })
    }

    /// The same for an object that nobody asked for by name. Labels alone prove nothing, since tools copy them.
    pub fn collect<K: Resource<DynamicType = ()>>(object: &K) -> Option<Self> {
        Self::delete(object).filter(|_| object.annotations().contains_key(SPEC_HASH))
    }

    /// For a pod of ours. One on a dead node would hold its claim for ever; the kubelet ends it if the node returns.
    pub fn end_pod(pod: &Pod, world: &World) -> Option<Self> {
        match node_of(pod).is_none_or(|node| world.is_live(node)) {
            true => Self::collect(pod),
            false => pod.annotations().contains_key(SPEC_HASH).then(|| {
                Self::on(
                    pod,
                    Change::Delete {
                        uid: pod.uid(),
                        is_forced: true,
                    },
                )
            }),
        }
    }
}

pub fn is_deleted(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn is_running(pod: &Pod) -> bool {
    let containers = pod
        .status
        .iter()
        .flat_map(|status| status.container_statuses.iter().flatten());
    containers
        .filter_map(|container| container.state.as_ref())
        .any(|state| state.running.is_some())
}
