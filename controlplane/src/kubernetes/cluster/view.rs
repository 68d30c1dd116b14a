//! All that a controller's plan may look at. A test can build one without a cluster.

use std::time::Duration;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::ResourceExt;
use modelcache_manifest::{Capacity, Error, Reason};

use super::{membership::GroupMembers, object::is_live, state::ClusterState};
use crate::{
    engine::{nodes::Nodes, replicas::Replicas},
    kubernetes::settings::Settings,
};

pub struct ClusterView<'a> {
    pub settings: &'a Settings,
    pub cluster: &'a ClusterState,
    pub members: &'a GroupMembers,
    pub daemons: &'a dyn Daemons,
    pub now: Timestamp,
}

pub trait Daemons {
    fn on(&self, node: &str) -> Option<DaemonState>;
}

/// What the engine knows of a node's daemon.
#[derive(Clone, Default)]
pub struct DaemonState {
    /// It is `None` while the daemon is connected.
    pub silent_for: Option<Duration>,
    pub capacity: Capacity,
    pub replicas: Replicas,
    /// It is empty until a daemon has stated it.
    pub processor: String,
}

impl Daemons for Nodes {
    fn on(&self, node: &str) -> Option<DaemonState> {
        let node = self.get(&node.parse().ok()?)?;
        Some(DaemonState {
            silent_for: node.silent_since.map(|since| since.elapsed()),
            capacity: node.capacity,
            replicas: node.replicas,
            processor: node.greeting.processor,
        })
    }
}

/// Every node has this daemon, or none has any.
impl Daemons for Option<DaemonState> {
    fn on(&self, _: &str) -> Option<DaemonState> {
        self.clone()
    }
}

impl ClusterView<'_> {
    pub fn is_live(&self, node: &str) -> bool {
        self.cluster.nodes.named(node).is_some_and(is_live)
    }

    /// Fails if no Job can be created, because the init namespace is gone or going.
    pub fn check_init_namespace(&self) -> Result<(), Error> {
        let name = &self.settings.init_namespace;
        if self.cluster.has_namespace(name) {
            return Ok(());
        }
        let remedy = "run `helm upgrade --reuse-values` to put it back, once it is gone";
        let message = format!("the namespace {name}, where Jobs run, has been deleted; {remedy}");
        Err(Error::new(Reason::InitNamespaceMissing, message))
    }

    pub fn time_since(&self, time: &Time) -> Duration {
        self.now
            .duration_since(time.0)
            .try_into()
            .unwrap_or_default()
    }

    pub fn age(&self, object: &impl ResourceExt) -> Duration {
        object
            .creation_timestamp()
            .map(|time| self.time_since(&time))
            .unwrap_or_default()
    }
}
