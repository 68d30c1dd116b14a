//! The controllers, one module for each subject.
//!
//! | Module | Keeps |
//! | --- | --- |
//! | [`group`] | A group's volume, claim, DaemonSet and status. It also takes a group down |
//! | [`model`] | The engine informed of each model, and of the groups that it may use |
//! | [`claims`] | The read-only claims through which pods mount models |
//! | [`writer`] | The Job, claim and Secret of a writer's run |
//! | [`node`] | Each node's CacheNode, and its labels |
//! | [`former`] | A record of each cache folder that a node has left, and the Jobs that clear it |
//! | `compile_cache` | The keys of pods that have a compile cache, and the engine informed of each archive |
//! | `catalog` | Each namespace's list of the groups and shared models that it may use |
//! | `policy` | Each ModelPolicy's status, and new pods off the revisions that it forbids |
//! | [`scheduling`] | The annotations on claims that make the scheduler retry their pods |
//! | [`ca_bundle`] | Our CA in ConfigMaps and in the webhooks' configurations |
//! | [`gc`] | The cluster free of our objects that nothing owns any more |
//!
//! Each controller plans one key at a time, such as one model or one node. [`keys`] says which keys
//! a change concerns. A *plan* is a pure function from a view of the cluster to a list of actions.
//! A controller gathers its plans into one round of [`Work`], which the reconciler runs.
//!
//! Files on nodes are not evicted here. That is the daemon's `gc`, to which the control plane only
//! supplies what pods mount (`cluster/usage.rs`).

pub mod ca_bundle;
mod catalog;
pub mod claims;
mod compile_cache;
pub mod former;
pub mod gc;
pub mod group;
pub mod keys;
pub mod model;
pub mod node;
mod policy;
pub mod scheduling;
mod work;
pub mod writer;

use std::{sync::Arc, time::Instant};

use kube::Client;

pub use self::work::Work;
use self::{
    claims::{pod_warnings::PodWarnings, read_only},
    compile_cache::CompileCacheController,
    gc::GarbageCollector,
    group::GroupController,
    keys::Key,
    model::ModelController,
    node::NodeController,
};
use super::{
    apply::Applier,
    cluster::{state::ClusterState, view::ClusterView},
    compile_cache::table::Table,
    settings::Settings,
};
use crate::{engine::Engine, metrics::Metrics};

pub struct Controllers {
    /// It is `None` until the CA has been read.
    pub ca_bundle: Option<String>,
    groups: GroupController,
    models: ModelController,
    nodes: NodeController,
    compile_caches: CompileCacheController,
    pod_warnings: PodWarnings,
    collector: GarbageCollector,
    catalogs: catalog::Catalogs,
    restrictions: policy::restrictions::Restrictions,
    engine: Arc<Engine>,
}

impl Controllers {
    pub fn new(
        client: &Client,
        settings: &Settings,
        engine: &Arc<Engine>,
        applier: &Arc<Applier>,
        metrics: &Arc<Metrics>,
        compile_caches: Arc<Table>,
    ) -> Self {
        Self {
            ca_bundle: None,
            catalogs: Default::default(),
            restrictions: Default::default(),
            engine: engine.clone(),
            groups: GroupController::new(applier.clone()),
            models: ModelController::new(client, settings, engine.clone(), applier.clone()),
            nodes: NodeController::new(client.clone(), engine.clone()),
            compile_caches: CompileCacheController::new(
                client.clone(),
                engine.clone(),
                compile_caches,
                metrics.clone(),
            ),
            pod_warnings: PodWarnings::new(
                client.clone(),
                metrics.writable_mounts.clone(),
                engine.skipped_items.clone(),
            ),
            collector: GarbageCollector::new(metrics.clone()),
        }
    }

    pub fn plan(&mut self, key: &Key, view: &ClusterView) -> Work {
        match key {
            Key::Admission => {
                let mut actions = Vec::from_iter(read_only::plan_group_list(view.cluster));
                if let Some(bundle) = &self.ca_bundle {
                    actions.extend(ca_bundle::plan_webhooks(view.cluster, bundle));
                }
                Work::of(actions)
            }
            Key::Catalogs if self.catalogs.update(view.cluster) => Work {
                next_keys: keys::of_all_namespaces(view.cluster),
                ..Work::default()
            },
            Key::Catalogs => Work::default(),
            Key::FormerCache(name) => former::plan(name, view),
            Key::Group(name) => self.groups.plan(name, view),
            Key::Model(key) if key.is_compile_cache() => self.compile_caches.plan_cache(key, view),
            Key::Model(model) => self.models.plan(model, view),
            Key::Namespace(name) => {
                let bundle = self.ca_bundle.as_ref();
                let ca = bundle.and_then(|bundle| ca_bundle::plan_config_map(name, view, bundle));
                Work::of(ca.into_iter().chain(self.catalogs.plan(name, view)))
            }
            Key::Node(name) => {
                let mut work = self.nodes.plan(name, view);
                work.next_keys
                    .extend(self.compile_caches.note_node(name, view));
                work
            }
            Key::Policy(name) => Work::of(
                view.cluster
                    .policies
                    .named(name)
                    .and_then(policy::plan_status),
            ),
            Key::Restrictions => {
                *self.engine.policies.lock().unwrap() = Some(policy::all(view.cluster));
                self.restrictions
                    .plan(&self.engine.models, view, Instant::now())
            }
            Key::CompilePod { namespace, name } => {
                self.compile_caches.plan_pod(namespace, name, view)
            }
            Key::Pod { namespace, name } => self.pod_warnings.plan(namespace, name, view.cluster),
            Key::Claim(claim) => scheduling::plan(claim, view),
            Key::Jobs => self.collector.plan(&self.models.active_runs(), view),
        }
    }

    /// Returns the keys that a daemon's report, or a change of its connection, concerns.
    pub fn note_daemon(&mut self, node: &str, view: &ClusterView) -> Vec<Key> {
        self.nodes.note_daemon(node, view)
    }

    /// Call this when the admission policy's list of groups may have changed, before any plan.
    pub fn forget_unlisted_groups(&mut self, cluster: &ClusterState) {
        self.models.pod_checks.forget_unlisted(cluster);
    }
}
