//! All that a controller's plan may look at. It is plain data, so a test can build one.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::ResourceExt;
use modelcache_manifest::{Capacity, Error, ModelKey, Reason, ReplicaReport};

use super::{
    membership::GroupMembers,
    object::{is_live, named},
    snapshot::Snapshot,
    usage::PodUsage,
};
use crate::kubernetes::settings::Settings;

pub struct ClusterView<'a> {
    pub settings: &'a Settings,
    pub cluster: &'a Snapshot,
    pub members: GroupMembers<'a>,
    pub usage: PodUsage,
    /// They are keyed by the node's name.
    pub daemons: BTreeMap<String, DaemonState>,
    pub now: Timestamp,
}

/// What the engine knows of a node's daemon.
#[derive(Default)]
pub struct DaemonState {
    /// It is `None` while the daemon is connected.
    pub silent_for: Option<Duration>,
    pub capacity: Capacity,
    pub replicas: Arc<HashMap<ModelKey, Vec<ReplicaReport>>>,
}

impl DaemonState {
    pub fn all_replicas(&self) -> impl Iterator<Item = &ReplicaReport> {
        self.replicas.values().flatten()
    }
}

impl<'a> ClusterView<'a> {
    /// Makes a view that knows of no daemon.
    pub fn new(settings: &'a Settings, cluster: &'a Snapshot, now: Timestamp) -> Self {
        Self {
            settings,
            cluster,
            members: GroupMembers::of(cluster),
            usage: PodUsage::of(cluster),
            daemons: BTreeMap::new(),
            now,
        }
    }

    pub fn is_live(&self, node: &str) -> bool {
        named(&self.cluster.nodes, node).is_some_and(is_live)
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
