//! The watched objects at one moment.

use std::sync::Arc;

use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    apps::v1::DaemonSet,
    batch::v1::Job,
    core::v1::{ConfigMap, Event, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use kube::{ResourceExt, core::PartialObjectMeta};

use super::{
    object::{each, is_deleted, label, named, path_of},
    slim_pod::SlimPod,
};
use crate::kubernetes::{
    crds::{
        group::CacheNodeGroup,
        model::{AnyModel, CachedModel, ClusterCachedModel},
        node::CacheNode,
        writer::CacheWriter,
    },
    names::{self, COMPONENT, GROUP, JOB_NAME},
};

/// Each list is sorted by name.
#[derive(Default)]
pub struct Snapshot {
    /// The ConfigMaps that hold pins and seals.
    pub manifests: Vec<Arc<PartialObjectMeta<ConfigMap>>>,
    pub models: Vec<Arc<CachedModel>>,
    pub cluster_models: Vec<Arc<ClusterCachedModel>>,
    pub groups: Vec<Arc<CacheNodeGroup>>,
    pub cache_nodes: Vec<Arc<CacheNode>>,
    pub writers: Vec<Arc<CacheWriter>>,
    pub nodes: Vec<Arc<Node>>,
    pub namespaces: Vec<Arc<PartialObjectMeta<Namespace>>>,
    pub volumes: Vec<Arc<PersistentVolume>>,
    /// The claims of the control plane's own namespace.
    pub claims: Vec<Arc<PersistentVolumeClaim>>,
    pub daemon_sets: Vec<Arc<DaemonSet>>,
    /// All pods of the control plane's own namespace, since any of them may hold a claim.
    pub pods: Vec<Arc<Pod>>,
    pub jobs: Vec<Arc<Job>>,
    pub job_pods: Vec<Arc<Pod>>,
    pub job_claims: Vec<Arc<PersistentVolumeClaim>>,
    /// The events that say why a Job may not create its pod. Nothing else says that.
    pub job_refusals: Vec<Arc<Event>>,
    /// The ConfigMaps with our CA, in every namespace.
    pub ca_config_maps: Vec<Arc<ConfigMap>>,
    /// The models' claims, in every namespace.
    pub model_claims: Vec<Arc<PersistentVolumeClaim>>,
    /// The pods that may mount one of those.
    pub model_pods: Vec<Arc<SlimPod>>,
    /// This and the next two have at most one object each, since we may watch only our own.
    pub webhooks: Vec<Arc<MutatingWebhookConfiguration>>,
    pub read_only_webhooks: Vec<Arc<MutatingWebhookConfiguration>>,
    pub storage_classes: Vec<Arc<StorageClass>>,
}

impl Snapshot {
    pub fn all_models(&self) -> impl Iterator<Item = AnyModel<'_>> {
        each(&self.models)
            .map(CachedModel::any)
            .chain(each(&self.cluster_models).map(ClusterCachedModel::any))
    }

    /// Whether the namespace exists, and is not being deleted.
    pub fn has_namespace(&self, name: &str) -> bool {
        named(&self.namespaces, name).is_some_and(|namespace| !is_deleted(namespace))
    }

    /// The folder in which the group's daemons really write. That may differ from the spec's path
    /// while the group is unmanaged.
    pub fn cache_path<'a>(&'a self, group: &'a CacheNodeGroup) -> &'a str {
        let volume = named(&self.volumes, &names::group_object(&group.name_any()));
        volume
            .and_then(path_of)
            .unwrap_or(group.spec.storage.local.path.trim_end_matches('/'))
    }

    pub fn jobs_of(&self, group: &CacheNodeGroup, component: &str) -> impl Iterator<Item = &Job> {
        each(&self.jobs).filter(move |job| {
            label(*job, GROUP) == group.metadata.name.as_deref()
                && label(*job, COMPONENT) == Some(component)
        })
    }

    pub fn pods_of(&self, job: &Job) -> impl Iterator<Item = &Pod> {
        each(&self.job_pods).filter(|pod| label(*pod, JOB_NAME) == job.metadata.name.as_deref())
    }
}
