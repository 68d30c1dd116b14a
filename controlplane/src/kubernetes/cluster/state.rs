//! The watched objects, as the watches last showed them.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    apps::v1::DaemonSet,
    batch::v1::Job,
    core::v1::{
        ConfigMap, Event, LimitRange, Namespace, Node, ObjectReference, PersistentVolume,
        PersistentVolumeClaim, Pod,
    },
    storage::v1::StorageClass,
};
use kube::{Resource, ResourceExt, core::PartialObjectMeta};
use modelcache_manifest::ModelKey;

use super::{
    object::{is_deleted, label, model_key, path_of},
    slim::SlimCacheNode,
    slim_pod::SlimPod,
    store::Store,
    terms::Term,
};
use crate::kubernetes::{
    compile_cache::pod::CompilePod,
    crds::{
        catalog::ModelCatalog,
        compile_cache::CompileCache,
        former::FormerCache,
        group::CacheNodeGroup,
        model::{AnyModel, CachedModel, ClusterCachedModel},
        policy::ModelPolicy,
        writer::CacheWriter,
    },
    names::{self, COMPONENT},
};

#[derive(Default)]
pub struct ClusterState {
    /// The ConfigMaps that hold pins and seals.
    pub manifests: Store<PartialObjectMeta<ConfigMap>>,
    pub models: Store<CachedModel>,
    pub cluster_models: Store<ClusterCachedModel>,
    pub groups: Store<CacheNodeGroup>,
    pub cache_nodes: Store<SlimCacheNode>,
    pub writers: Store<CacheWriter>,
    pub policies: Store<ModelPolicy>,
    pub former_caches: Store<FormerCache>,
    pub catalogs: Store<ModelCatalog>,
    pub compile_caches: Store<CompileCache>,
    pub compile_pods: Store<CompilePod>,
    pub limit_ranges: Store<LimitRange>,
    pub nodes: Store<Node>,
    pub namespaces: Store<PartialObjectMeta<Namespace>>,
    pub volumes: Store<PersistentVolume>,
    /// The claims of the control plane's own namespace.
    pub claims: Store<PersistentVolumeClaim>,
    pub daemon_sets: Store<DaemonSet>,
    /// All pods of the control plane's own namespace, since any of them may hold a claim.
    pub pods: Store<Pod>,
    pub jobs: Store<Job>,
    pub job_pods: Store<Pod>,
    pub job_claims: Store<PersistentVolumeClaim>,
    /// The events that say why a Job may not create its pod. Nothing else says that.
    pub job_refusals: Store<Event>,
    /// The ConfigMaps with our CA, in every namespace.
    pub ca_config_maps: Store<ConfigMap>,
    /// The models' claims, in every namespace.
    pub model_claims: Store<PersistentVolumeClaim>,
    /// The pods that may mount one of those.
    pub model_pods: Store<SlimPod>,
    /// This and the next three have at most one object each, since we may watch only our own.
    pub webhooks: Store<MutatingWebhookConfiguration>,
    pub compile_cache_webhooks: Store<MutatingWebhookConfiguration>,
    pub hub_webhooks: Store<MutatingWebhookConfiguration>,
    pub read_only_webhooks: Store<MutatingWebhookConfiguration>,
    pub storage_classes: Store<StorageClass>,
}

impl ClusterState {
    /// Whether each watch has listed its objects. The Jobs' refusals do not count. The right to
    /// read them goes with the init namespace, and everything else must work without that.
    pub fn is_synced(&self) -> bool {
        self.manifests.is_synced
            && self.models.is_synced
            && self.cluster_models.is_synced
            && self.groups.is_synced
            && self.cache_nodes.is_synced
            && self.writers.is_synced
            && self.policies.is_synced
            && self.former_caches.is_synced
            && self.catalogs.is_synced
            && self.compile_caches.is_synced
            && self.compile_pods.is_synced
            && self.limit_ranges.is_synced
            && self.nodes.is_synced
            && self.namespaces.is_synced
            && self.volumes.is_synced
            && self.claims.is_synced
            && self.daemon_sets.is_synced
            && self.pods.is_synced
            && self.jobs.is_synced
            && self.job_pods.is_synced
            && self.job_claims.is_synced
            && self.ca_config_maps.is_synced
            && self.model_claims.is_synced
            && self.model_pods.is_synced
            && self.webhooks.is_synced
            && self.compile_cache_webhooks.is_synced
            && self.hub_webhooks.is_synced
            && self.read_only_webhooks.is_synced
            && self.storage_classes.is_synced
    }

    /// The model may be one that is being deleted.
    pub fn model(&self, key: &ModelKey) -> Option<AnyModel<'_>> {
        if key.is_cluster_wide() {
            Some(self.cluster_models.named(key.name.as_str())?.any())
        } else {
            Some(
                self.models
                    .get(key.namespace.as_str(), key.name.as_str())?
                    .any(),
            )
        }
    }

    pub fn model_reference(&self, key: &ModelKey) -> Option<ObjectReference> {
        if key.is_cluster_wide() {
            Some(
                self.cluster_models
                    .named(key.name.as_str())?
                    .object_ref(&()),
            )
        } else {
            Some(
                self.models
                    .get(key.namespace.as_str(), key.name.as_str())?
                    .object_ref(&()),
            )
        }
    }

    pub fn model_keys(&self) -> impl Iterator<Item = ModelKey> {
        let of_namespaces = self.models.iter().filter_map(model_key);
        of_namespaces.chain(self.cluster_models.iter().filter_map(model_key))
    }

    pub fn compile_caches_in(&self, namespace: &str) -> impl Iterator<Item = &CompileCache> {
        self.compile_caches.with(Term::Namespace(namespace.into()))
    }

    /// The groups that exist, and the deleted ones of which some object is left.
    pub fn group_names(&self) -> BTreeSet<String> {
        let mut names: BTreeSet<_> = self.groups.iter().map(ResourceExt::name_any).collect();
        let labelled = (self.volumes.groups())
            .chain(self.claims.groups())
            .chain(self.daemon_sets.groups())
            .chain(self.pods.groups())
            .chain(self.jobs.groups())
            .chain(self.job_claims.groups());
        names.extend(labelled.map(String::from));
        names
    }

    /// Whether the namespace exists, and is not being deleted.
    pub fn has_namespace(&self, name: &str) -> bool {
        self.namespaces
            .named(name)
            .is_some_and(|namespace| !is_deleted(namespace))
    }

    /// The folder in which the group's daemons really write. That may differ from the spec's path
    /// while the group is unmanaged.
    pub fn cache_path<'a>(&'a self, group: &'a CacheNodeGroup) -> &'a str {
        let volume = self.volumes.named(&names::group_object(&group.name_any()));
        volume
            .and_then(path_of)
            .unwrap_or(group.spec.storage.local.path.trim_end_matches('/'))
    }

    pub fn jobs_of(&self, group: &CacheNodeGroup, component: &str) -> impl Iterator<Item = &Job> {
        let jobs = self.jobs.with(Term::Group(group.name_any()));
        jobs.filter(move |job| label(*job, COMPONENT) == Some(component))
    }

    pub fn pods_of(&self, job: &Job) -> impl Iterator<Item = &Pod> {
        self.job_pods.with(Term::Job(job.name_any()))
    }
}
