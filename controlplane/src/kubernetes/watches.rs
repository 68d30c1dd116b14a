//! The control plane's copy of the cluster, kept current by watches.

use std::{fmt::Debug, sync::Arc};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration,
    apps::v1::DaemonSet,
    batch::v1::Job,
    core::v1::{
        ConfigMap, Event as Happening, Namespace, Node, PersistentVolume, PersistentVolumeClaim,
        Pod,
    },
    storage::v1::StorageClass,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    core::PartialObjectMeta,
    runtime::{
        WatchStreamExt,
        reflector::{self, Store},
        watcher::{self, Config, Event},
    },
};
use serde::de::DeserializeOwned;
use tokio::{sync::Notify, task::JoinSet};

use super::{
    Settings,
    names::{CA, COMPONENT, MODEL_UID, OURS, PRODUCT, READ_ONLY, STORAGE_CLASS},
    resources::{
        group::CacheNodeGroup,
        lean::Lean,
        model::{AnyModel, CachedModel, ClusterCachedModel},
        node::CacheNode,
        reader::Reader,
        writer::CacheWriter,
    },
};

struct Watcher {
    changed: Arc<Notify>,
    tasks: JoinSet<()>,
}

fn unwrapped<K>(event: Event<Lean<K>>) -> Event<K> {
    match event {
        Event::Init => Event::Init,
        Event::InitApply(Lean(object)) => Event::InitApply(object),
        Event::InitDone => Event::InitDone,
        Event::Apply(Lean(object)) => Event::Apply(object),
        Event::Delete(Lean(object)) => Event::Delete(object),
    }
}

impl Watcher {
    fn watch<K>(&mut self, api: Api<Lean<K>>, config: Config, slim: fn(&mut K)) -> Store<K>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    {
        self.watch_some(api, config, slim, |_| true)
    }

    /// `matters` must not change during an object's life.
    fn watch_some<K>(
        &mut self,
        api: Api<Lean<K>>,
        config: Config,
        slim: fn(&mut K),
        matters: fn(&K) -> bool,
    ) -> Store<K>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    {
        let (store, writer) = reflector::store();
        let changed = self.changed.clone();
        let events = watcher::watcher(api, config)
            .default_backoff()
            .map_ok(unwrapped)
            .modify(slim);
        let events = events.try_filter(move |event| {
            std::future::ready(match event {
                Event::Apply(object) | Event::InitApply(object) | Event::Delete(object) => {
                    matters(object)
                }
                Event::Init | Event::InitDone => true,
            })
        });
        self.tasks
            .spawn(events.reflect(writer).for_each(move |event| {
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

/// The right to read these goes with the init namespace, and all else must work without that.
const UNAWAITED: &str = "job_refusals";

macro_rules! watched {
    ($($(#[$doc:meta])* $field:ident: $kind:ty,)*) => {
        /// Each list is sorted by name.
        #[derive(Default)]
        pub struct Snapshot {
            $($(#[$doc])* pub $field: Vec<Arc<$kind>>,)*
        }

        pub struct Watches {
            $($field: Store<$kind>,)*
            watcher: Watcher,
        }

        impl Watches {
            pub async fn synced(&self) {
                $(if stringify!($field) != UNAWAITED {
                    let _ = self.$field.wait_until_ready().await;
                })*
            }

            pub fn snapshot(&self) -> Snapshot {
                Snapshot { $($field: sorted(self.$field.state()),)* }
            }
        }
    };
}

watched! {
    /// Read before the models, so that every manifest's model is in the snapshot unless it is gone.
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
    /// All of our own namespace, since any of them may hold a claim.
    pods: Pod,
    jobs: Job,
    job_pods: Pod,
    job_claims: PersistentVolumeClaim,
    /// Only an event says why a Job may not make its pod.
    job_refusals: Happening,
    writers: CacheWriter,
    /// The ConfigMaps with our CA, in every namespace.
    bundles: ConfigMap,
    /// The models' claims, in every namespace.
    reader_claims: PersistentVolumeClaim,
    /// The pods that may mount one.
    readers: Reader,
    /// This and the next two have one object at most, since we may watch no others.
    webhooks: MutatingWebhookConfiguration,
    read_only_webhooks: MutatingWebhookConfiguration,
    storage_classes: StorageClass,
}

impl Snapshot {
    pub fn all_models(&self) -> impl Iterator<Item = AnyModel<'_>> {
        self.models
            .iter()
            .map(|it| it.any())
            .chain(self.cluster_models.iter().map(|it| it.any()))
    }
}

fn sorted<K: Resource>(mut objects: Vec<Arc<K>>) -> Vec<Arc<K>> {
    objects.sort_by(|a, b| a.meta().name.cmp(&b.meta().name));
    objects
}

/// `objects` is one of a snapshot's lists, with distinct names.
pub fn named<'a, K: Resource>(objects: &'a [Arc<K>], name: &str) -> Option<&'a K> {
    objects
        .binary_search_by(|object| object.meta().name.as_deref().cmp(&Some(name)))
        .ok()
        .map(|index| &*objects[index])
}

pub fn label<'a>(object: &'a impl ResourceExt, name: &str) -> Option<&'a str> {
    object.labels().get(name).map(String::as_str)
}

impl Watches {
    pub fn start(client: &Client, settings: &Settings) -> Self {
        let mut it = Watcher {
            changed: Arc::default(),
            tasks: JoinSet::new(),
        };
        let own = settings.namespace.as_str();
        let init = settings.init_namespace.as_str();
        let client = || client.clone();
        let all = Config::default;
        let ours = || Config::default().labels(OURS);
        let only = |name: &str| all().fields(&format!("metadata.name={name}"));
        let slim_node = |node: &mut Node| {
            node.status
                .iter_mut()
                .for_each(|status| status.images = None)
        };
        Self {
            manifests: it.watch(
                Api::namespaced(client(), own),
                all().labels(&format!("{OURS},{MODEL_UID}")),
                |_| (),
            ),
            models: it.watch(Api::all(client()), all(), |_| ()),
            cluster_models: it.watch(Api::all(client()), all(), |_| ()),
            groups: it.watch(Api::all(client()), all(), |_| ()),
            cache_nodes: it.watch(Api::all(client()), all(), |_| ()),
            nodes: it.watch(Api::all(client()), all(), slim_node),
            namespaces: it.watch(Api::all(client()), all(), |_| ()),
            volumes: it.watch(Api::all(client()), ours(), |_| ()),
            claims: it.watch(Api::namespaced(client(), own), ours(), |_| ()),
            daemon_sets: it.watch(Api::namespaced(client(), own), ours(), |_| ()),
            pods: it.watch(Api::namespaced(client(), own), all(), |_| ()),
            jobs: it.watch(Api::namespaced(client(), init), ours(), |_| ()),
            job_pods: it.watch(Api::namespaced(client(), init), ours(), |_| ()),
            job_claims: it.watch(Api::namespaced(client(), init), ours(), |_| ()),
            job_refusals: it.watch(
                Api::namespaced(client(), init),
                all().fields("reason=FailedCreate"),
                |_| (),
            ),
            writers: it.watch(Api::all(client()), all(), |_| ()),
            bundles: it.watch(Api::all(client()), only(CA), |_| ()),
            reader_claims: it.watch(
                Api::all(client()),
                all().labels(&format!("{OURS},{COMPONENT}=model")),
                |_| (),
            ),
            readers: it.watch_some(
                Api::all(client()),
                all(),
                |pod: &mut Reader| {
                    (
                        pod.metadata.labels,
                        pod.metadata.annotations,
                        pod.metadata.owner_references,
                    ) = (None, None, None)
                },
                |pod| pod.claims().next().is_some(),
            ),
            webhooks: it.watch(Api::all(client()), only(PRODUCT), |_| ()),
            read_only_webhooks: it.watch(Api::all(client()), only(READ_ONLY), |_| ()),
            storage_classes: it.watch(Api::all(client()), only(STORAGE_CLASS), |_| ()),
            watcher: it,
        }
    }

    pub async fn changed(&self) {
        self.watcher.changed.notified().await;
    }
}
