//! Keeps a copy of the cluster's objects current, with one watch and one task for each kind.

use std::{fmt::Debug, sync::Arc};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    apps::v1::DaemonSet,
    batch::v1::Job,
    core::v1::{self, ConfigMap, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::v1::StorageClass,
};
use kube::{
    Api, Client, Resource,
    core::{NamespaceResourceScope, PartialObjectMeta},
    runtime::{
        WatchStreamExt,
        reflector::{self, Store},
        watcher::{self, Config, Event},
    },
};
use serde::de::DeserializeOwned;
use tokio::{sync::Notify, task::JoinSet};

use super::{lean::Lean, slim_pod::SlimPod, snapshot::Snapshot};
use crate::kubernetes::{
    crds::{
        group::CacheNodeGroup,
        model::{CachedModel, ClusterCachedModel},
        node::CacheNode,
        writer::CacheWriter,
    },
    names::{
        CA, COMPONENT, MANAGED_BY_SELECTOR, MODEL_UID, PRODUCT, READ_ONLY, STORAGE_CLASS, component,
    },
    settings::Settings,
};

/// Declares a store for each field of [`Snapshot`]. They are read in the order given.
macro_rules! watched {
    ($($field:ident: $kind:ty,)*) => {
        pub struct Watches {
            $($field: Store<$kind>,)*
            /// It is not awaited at the start. The right to read these events goes with the init
            /// namespace, and everything else must work without that.
            job_refusals: Store<v1::Event>,
            watcher: Watcher,
        }

        impl Watches {
            /// Waits until each watch has listed its objects.
            pub async fn synced(&self) {
                $(let _ = self.$field.wait_until_ready().await;)*
            }

            pub fn snapshot(&self) -> Snapshot {
                Snapshot {
                    $($field: sorted(&self.$field),)*
                    job_refusals: sorted(&self.job_refusals),
                }
            }
        }
    };
}

// The manifests are read before the models. So a manifest's model is in the snapshot, unless that
// model is gone.
watched! {
    manifests: PartialObjectMeta<ConfigMap>,
    models: CachedModel,
    cluster_models: ClusterCachedModel,
    groups: CacheNodeGroup,
    cache_nodes: CacheNode,
    nodes: Node,
    namespaces: PartialObjectMeta<Namespace>,
    volumes: PersistentVolume,
    claims: PersistentVolumeClaim,
    daemon_sets: DaemonSet,
    pods: Pod,
    jobs: Job,
    job_pods: Pod,
    job_claims: PersistentVolumeClaim,
    writers: CacheWriter,
    ca_config_maps: ConfigMap,
    model_claims: PersistentVolumeClaim,
    model_pods: SlimPod,
    webhooks: MutatingWebhookConfiguration,
    read_only_webhooks: MutatingWebhookConfiguration,
    storage_classes: StorageClass,
}

fn sorted<K: Watchable>(store: &Store<K>) -> Vec<Arc<K>> {
    let mut objects = store.state();
    objects.sort_by(|a, b| a.meta().name.cmp(&b.meta().name));
    objects
}

impl Watches {
    pub fn start(client: &Client, settings: &Settings) -> Self {
        let mut watcher = Watcher {
            client: client.clone(),
            changed: Arc::default(),
            tasks: JoinSet::new(),
        };
        let own = settings.namespace.as_str();
        let init = settings.init_namespace.as_str();
        let all = Config::default;
        let ours = || all().labels(MANAGED_BY_SELECTOR);
        let ours_with = |selector: &str| all().labels(&format!("{MANAGED_BY_SELECTOR},{selector}"));
        let only = |name: &str| all().fields(&format!("metadata.name={name}"));
        let has_model_claim = |pod: &SlimPod| pod.claims().next().is_some();
        Self {
            manifests: watcher.in_namespace(own, ours_with(MODEL_UID)),
            models: watcher.everywhere(all()),
            cluster_models: watcher.everywhere(all()),
            groups: watcher.everywhere(all()),
            cache_nodes: watcher.everywhere(all()),
            nodes: watcher.watch(Api::all(client.clone()), all(), drop_images, |_| true),
            namespaces: watcher.everywhere(all()),
            volumes: watcher.everywhere(ours()),
            claims: watcher.in_namespace(own, ours()),
            daemon_sets: watcher.in_namespace(own, ours()),
            pods: watcher.in_namespace(own, all()),
            jobs: watcher.in_namespace(init, ours()),
            job_pods: watcher.in_namespace(init, ours()),
            job_claims: watcher.in_namespace(init, ours()),
            job_refusals: watcher.in_namespace(init, all().fields("reason=FailedCreate")),
            writers: watcher.everywhere(all()),
            ca_config_maps: watcher.everywhere(only(CA)),
            model_claims: watcher
                .everywhere(ours_with(&format!("{COMPONENT}={}", component::MODEL))),
            model_pods: watcher.watch(
                Api::all(client.clone()),
                all(),
                drop_pod_metadata,
                has_model_claim,
            ),
            webhooks: watcher.everywhere(only(PRODUCT)),
            read_only_webhooks: watcher.everywhere(only(READ_ONLY)),
            storage_classes: watcher.everywhere(only(STORAGE_CLASS)),
            watcher,
        }
    }

    pub async fn changed(&self) {
        self.watcher.changed.notified().await;
    }
}

fn drop_images(node: &mut Node) {
    if let Some(status) = &mut node.status {
        status.images = None;
    }
}

fn drop_pod_metadata(pod: &mut SlimPod) {
    pod.metadata.labels = None;
    pod.metadata.annotations = None;
    pod.metadata.owner_references = None;
}

trait Watchable:
    Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static
{
}

impl<K> Watchable for K where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static
{
}

/// Owns the watches' tasks, which end when it is dropped.
struct Watcher {
    client: Client,
    changed: Arc<Notify>,
    tasks: JoinSet<()>,
}

impl Watcher {
    fn everywhere<K: Watchable>(&mut self, config: Config) -> Store<K> {
        self.watch(Api::all(self.client.clone()), config, |_| (), |_| true)
    }

    fn in_namespace<K: Watchable<Scope = NamespaceResourceScope>>(
        &mut self,
        namespace: &str,
        config: Config,
    ) -> Store<K> {
        self.watch(
            Api::namespaced(self.client.clone(), namespace),
            config,
            |_| (),
            |_| true,
        )
    }

    /// `shrink` drops fields to save memory. The answer of `keep` must not change during an
    /// object's life, or the object's deletion could be missed.
    fn watch<K: Watchable>(
        &mut self,
        api: Api<Lean<K>>,
        config: Config,
        shrink: fn(&mut K),
        keep: fn(&K) -> bool,
    ) -> Store<K> {
        let is_kept = move |event: &Event<K>| {
            std::future::ready(match event {
                Event::Apply(object) | Event::InitApply(object) | Event::Delete(object) => {
                    keep(object)
                }
                Event::Init | Event::InitDone => true,
            })
        };
        let (store, store_writer) = reflector::store();
        let events = watcher::watcher(api, config)
            .default_backoff()
            .map_ok(unwrap_lean)
            .modify(shrink)
            .try_filter(is_kept)
            .reflect(store_writer);

        let changed = self.changed.clone();
        self.tasks.spawn(events.for_each(move |event| {
            match event {
                Ok(_) => changed.notify_one(),
                Err(error) => {
                    tracing::warn!("the watch of {} is starting again: {error}", K::plural(&()))
                }
            }
            std::future::ready(())
        }));
        store
    }
}

fn unwrap_lean<K>(event: Event<Lean<K>>) -> Event<K> {
    match event {
        Event::Init => Event::Init,
        Event::InitApply(Lean(object)) => Event::InitApply(object),
        Event::InitDone => Event::InitDone,
        Event::Apply(Lean(object)) => Event::Apply(object),
        Event::Delete(Lean(object)) => Event::Delete(object),
    }
}
