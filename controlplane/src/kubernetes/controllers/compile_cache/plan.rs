//! Decides where an archive goes, and when it is dropped. No I/O.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use modelcache_manifest::{ModelKey, Name, NodeName};
use serde_json::json;

use crate::{
    kubernetes::{
        action::{Action, Change},
        cluster::{membership::is_active, view::ClusterView},
        compile_cache::{
            key::Hardware,
            pod::MAX_FAILURES,
            table::{KeyedPod, Stored},
        },
        controllers::model::placement::allows,
        crds::{compile_cache::CompileCache, group::CacheNodeGroup},
        names::{LAST_USED, warm_label},
    },
    model::{MAX_GROUPS, Model, Spec},
    policy::{drop_reason::DropReason, placement::Placement},
};

/// A CompileCache with no archive is deleted after this long. The next upload creates it again.
pub const UPLOAD_TIME: Duration = Duration::from_secs(600);
/// The time of the last use is written at most this often.
const USE_INTERVAL: Duration = Duration::from_secs(3600);
/// An archive is fetched ahead only while no model needs the node's bandwidth.
const PRIORITY: i32 = -1000;

pub struct CachePlanner<'a> {
    pub stored: &'a Stored,
    /// All pods of the namespace that have a compile cache.
    pub pods: &'a [Arc<KeyedPod>],
    /// How many pods have failed and ended since one last did well with the archive.
    pub failed_pods: usize,
    pub view: &'a ClusterView<'a>,
}

impl CachePlanner<'_> {
    fn cache(&self) -> &CompileCache {
        &self.stored.cache
    }

    /// The pods that run, or are about to, and have this cache's key.
    fn users_of(&self, cache: &CompileCache) -> impl Iterator<Item = &Arc<KeyedPod>> {
        let name = cache.name_any();
        let pods = self.pods.iter();
        pods.filter(move |it| it.cache_name() == Some(&name) && !it.pod.is_going())
    }

    fn unused_for(&self) -> Duration {
        self.view.time_since(&Time(self.cache().last_used()))
    }

    pub fn drop_reason(&self) -> Option<DropReason> {
        let is_used = self.users_of(self.cache()).next().is_some();
        let Some(archive) = self.stored.archive else {
            let is_abandoned = self.view.age(self.cache()) >= UPLOAD_TIME;
            return is_abandoned.then_some(DropReason::NotUploaded);
        };

        let pods = self.pods.iter().map(|keyed| &keyed.pod);
        let receivers: Vec<_> = pods.filter(|pod| self.stored.was_sent_to(pod)).collect();
        let mut reports = receivers.iter().filter_map(|pod| pod.report());
        let mut on_probation = receivers
            .iter()
            .filter(|pod| pod.is_on_probation(self.view.now));

        if reports.any(|report| report.is_unusable) {
            Some(DropReason::Unusable)
        } else if self.failed_pods >= MAX_FAILURES || on_probation.any(|it| it.is_crash_looping()) {
            Some(DropReason::PodsFail)
        } else if archive.is_lost && self.could_be_replaced() {
            Some(DropReason::Lost)
        } else if !is_used && self.unused_for() > self.view.settings.compile_caches.keep_unused {
            Some(DropReason::Unused)
        } else {
            self.is_one_too_many().then_some(DropReason::TooMany)
        }
    }

    /// A lost archive stays until a pod could upload another, since its nodes may return.
    fn could_be_replaced(&self) -> bool {
        self.users_of(self.cache()).any(|keyed| {
            let node = keyed.pod.mounts.node().unwrap_or_default();
            let daemon = self.view.daemons.on(node);
            !keyed.pod.has_hit() && daemon.is_some_and(|daemon| daemon.silent_for.is_none())
        })
    }

    /// The archives that running pods have hit stay first, and then the most recently used.
    fn is_one_too_many(&self) -> bool {
        let limit = self.view.settings.compile_caches.max_per_namespace;
        let namespace = self.cache().namespace().unwrap_or_default();
        let mut caches: Vec<_> = self.view.cluster.compile_caches_in(&namespace).collect();
        caches.retain(|cache| cache.size_bytes().is_some());
        if caches.len() <= limit {
            return false;
        }
        caches.sort_by_cached_key(|cache| {
            let has_hits = self.users_of(cache).any(|keyed| keyed.pod.has_hit());
            Reverse((has_hits, cache.last_used()))
        });
        let mut surplus = caches[limit..].iter();
        surplus.any(|cache| cache.uid() == self.cache().uid())
    }

    /// Writes the time of the last use, if that is due.
    pub fn note_use(&self) -> Option<Action> {
        self.users_of(self.cache()).next()?;
        let keep_unused = self.view.settings.compile_caches.keep_unused;
        if self.unused_for() < USE_INTERVAL.min(keep_unused / 4) {
            return None;
        }
        let now = format!("{:.0}", self.view.now);
        let patch = json!({ "metadata": { "annotations": { LAST_USED: now } } });
        Some(Action::on(self.cache(), Change::Merge(patch)))
    }

    /// The archive as a model. It has no `copies` of its own, so two nodes hold it as an upload.
    pub fn model(&self, key: &ModelKey) -> Model {
        let cache = self.cache();
        Model {
            key: key.clone(),
            uid: cache.uid().unwrap_or_default(),
            generation: cache.metadata.generation.unwrap_or(0),
            spec: Spec {
                source: format!("push://{}", cache.name_any()),
                node_groups: self.group_names().take(MAX_GROUPS).collect(),
                copies: Some(0),
                priority: Some(PRIORITY),
                ..Spec::default()
            },
            refresh: String::new(),
        }
    }

    /// The groups of the first pod, of the pods that have the key now, and of the models.
    fn group_names(&self) -> impl Iterator<Item = String> {
        let cache = self.cache();
        let mut names = BTreeSet::from([cache.spec.node_group.clone()]);
        let located = self.users_of(cache).flat_map(|keyed| &keyed.located);
        names.extend(located.map(|located| located.group.to_string()));

        let namespace = cache.namespace().unwrap_or_default();
        let cluster = self.view.cluster;
        for (name, _) in cache.spec.key.revisions() {
            let own = cluster.models.get(&namespace, name).map(|it| &it.spec);
            let shared = || cluster.cluster_models.named(name).map(|it| &it.spec.model);
            let groups = own.or_else(shared).map(|spec| &spec.node_groups);
            names.extend(groups.into_iter().flatten().cloned());
        }
        names.into_iter()
    }

    pub fn placement(&self, model: &Model) -> Placement {
        let cluster = self.view.cluster;
        let Some(namespace) = cluster.namespaces.named(model.key.namespace.as_str()) else {
            return Placement::default();
        };
        let mut placement = Placement {
            tenant: namespace.uid().unwrap_or_default(),
            ..Placement::default()
        };
        for name in model.spec.groups().unwrap_or_default() {
            if let Some(group) = cluster.groups.named(name.as_str())
                && is_active(group)
                && allows(group, namespace.labels())
            {
                placement.fetched_ahead.extend(self.suitable_nodes(group));
                placement.groups.insert(name, BTreeSet::<Name>::new());
            }
        }
        placement
    }

    /// The nodes that have all of the key's models, and its hardware. There are none for a key with
    /// no model, since nothing says where its pods will run.
    fn suitable_nodes(&self, group: &CacheNodeGroup) -> Vec<NodeName> {
        let key = &self.cache().spec.key;
        let labels: Vec<_> = key
            .revisions()
            .map(|(_, revision)| warm_label(revision))
            .collect();
        if labels.is_empty() {
            return Vec::new();
        }
        let members = self.view.members.in_group(group);
        members
            .filter(|it| {
                labels
                    .iter()
                    .all(|name| it.node.labels().contains_key(name))
            })
            .filter(|it| Hardware::of(it, self.view).is_some_and(|hardware| hardware.suits(key)))
            .filter_map(|member| member.node.name_any().parse().ok())
            .collect()
    }
}
