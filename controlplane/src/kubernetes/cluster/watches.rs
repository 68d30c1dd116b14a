//! Keeps the cluster's state current, with one watch and one task for each kind. The tasks only
//! parse. Their events are applied one at a time, by whoever owns the [`Watches`].
//!
//! Every instance watches, so that a new leader need not list a large cluster first.

use std::{convert::Infallible, fmt::Debug, sync::Arc};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    batch::v1::Job,
    core::v1::{
        ConfigMap, LimitRange, Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod,
    },
};
use kube::{
    Api, Client, Resource,
    core::{NamespaceResourceScope, PartialObjectMeta},
    runtime::{
        WatchStreamExt,
        watcher::{self, Config, Event},
    },
};
use serde::de::DeserializeOwned;
use tokio::{sync::mpsc, task::JoinSet};

use super::{
    lean::Lean,
    membership::{GroupMembers, MemberChange},
    object::node_of,
    slim::{self, SlimCacheNode},
    slim_pod::SlimPod,
    state::ClusterState,
    store::Store,
    terms::Indexed,
};
use crate::kubernetes::{
    compile_cache::pod::CompilePod,
    crds::{
        catalog::ModelCatalog,
        compile_cache::CompileCache,
        former::FormerCache,
        group::CacheNodeGroup,
        model::{CachedModel, ClusterCachedModel},
        policy::ModelPolicy,
    },
    names::{
        CA, COMPILE_CACHE_WEBHOOK, COMPONENT, HUB_WEBHOOK, MANAGED_BY_SELECTOR, MODEL_UID, PRODUCT,
        READ_ONLY, STORAGE_CLASS, compile_cache, component,
    },
    settings::Settings,
};

/// The watches wait while this many events are not applied yet.
const MAX_WAITING_EVENTS: usize = 256;

/// An object that has come, changed or gone. A changed one is reported as it was and as it is.
pub enum Changed {
    Manifest(Arc<PartialObjectMeta<ConfigMap>>),
    Model(Arc<CachedModel>),
    ClusterModel(Arc<ClusterCachedModel>),
    Group(Arc<CacheNodeGroup>),
    CacheNode(Arc<SlimCacheNode>),
    Writer,
    Policy(Arc<ModelPolicy>),
    FormerCache(Arc<FormerCache>),
    Catalog(Arc<ModelCatalog>),
    CompileCache(Arc<CompileCache>),
    CompilePod(Arc<CompilePod>),
    LimitRange(Arc<LimitRange>),
    Node(Arc<Node>),
    Namespace(Arc<PartialObjectMeta<Namespace>>),
    Volume(Arc<PersistentVolume>),
    Claim(Arc<PersistentVolumeClaim>),
    DaemonSet(Arc<DaemonSet>),
    Pod(Arc<Pod>),
    Job(Arc<Job>),
    JobPod(Arc<Pod>),
    JobClaim(Arc<PersistentVolumeClaim>),
    JobRefusal,
    CaConfigMap(Arc<ConfigMap>),
    ModelClaim(Arc<PersistentVolumeClaim>),
    ModelPod(Arc<SlimPod>),
    Webhook,
    StorageClass,
    /// It follows from the change of a node, a group or a daemon's pod.
    Member(MemberChange),
}

/// Applies one event of a watch.
type Update = Box<dyn FnOnce(&mut ClusterState) -> Vec<Changed> + Send>;

pub struct Watches {
    pub state: ClusterState,
    /// It is empty until every kind has been listed.
    pub members: GroupMembers,
    is_synced: bool,
    updates: mpsc::Receiver<Update>,
    watcher: Watcher,
    /// The watches that [`Self::list_models_again`] replaces.
    of_models: Watcher,
}

/// Watches the objects of `$selection` into the state's `$field`.
macro_rules! watch {
    ($watcher:expr, $field:ident, $changed:expr, $selection:expr) => {
        $watcher.spawn($selection, |state| &mut state.$field, $changed)
    };
}

impl Watches {
    pub fn start(client: &Client, settings: &Settings) -> Self {
        let (sender, updates) = mpsc::channel(MAX_WAITING_EVENTS);
        let new_watcher = || Watcher {
            client: client.clone(),
            updates: sender.clone(),
            tasks: JoinSet::new(),
        };
        let mut watches = Self {
            state: ClusterState::default(),
            members: GroupMembers::default(),
            is_synced: false,
            updates,
            watcher: new_watcher(),
            of_models: new_watcher(),
        };
        watches.watch_models();
        watches.watch_the_rest(settings);
        watches
    }

    fn watch_models(&mut self) {
        let watcher = &mut self.of_models;
        let client = &watcher.client.clone();
        watch!(watcher, models, Changed::Model, everywhere(client));
        watch!(
            watcher,
            cluster_models,
            Changed::ClusterModel,
            everywhere(client)
        );
        watch!(watcher, groups, Changed::Group, everywhere(client));
        watch!(
            watcher,
            compile_caches,
            Changed::CompileCache,
            everywhere(client)
        );
    }

    fn watch_the_rest(&mut self, settings: &Settings) {
        let watcher = &mut self.watcher;
        let client = &watcher.client.clone();
        let own = settings.namespace.as_str();
        let init = settings.init_namespace.as_str();

        let manifests = within(client, own).ours_with(MODEL_UID);
        watch!(watcher, manifests, Changed::Manifest, manifests);
        watch!(watcher, cache_nodes, Changed::CacheNode, everywhere(client));
        watch!(watcher, writers, |_| Changed::Writer, everywhere(client));
        watch!(
            watcher,
            former_caches,
            Changed::FormerCache,
            everywhere(client)
        );
        watch!(watcher, policies, Changed::Policy, everywhere(client));
        watch!(watcher, catalogs, Changed::Catalog, everywhere(client));
        watch!(
            watcher,
            limit_ranges,
            Changed::LimitRange,
            everywhere(client)
        );
        watch!(
            watcher,
            nodes,
            Changed::Node,
            everywhere(client).shrunk(slim::shrink_node)
        );
        watch!(watcher, namespaces, Changed::Namespace, everywhere(client));
        watch!(watcher, volumes, Changed::Volume, everywhere(client).ours());
        watch!(watcher, claims, Changed::Claim, within(client, own).ours());
        watch!(
            watcher,
            daemon_sets,
            Changed::DaemonSet,
            within(client, own).ours()
        );
        watch!(
            watcher,
            pods,
            Changed::Pod,
            within(client, own).shrunk(slim::shrink_own_pod)
        );

        watch!(watcher, jobs, Changed::Job, within(client, init).ours());
        let job_pods = within(client, init).ours().shrunk(slim::shrink_own_pod);
        watch!(watcher, job_pods, Changed::JobPod, job_pods);
        watch!(
            watcher,
            job_claims,
            Changed::JobClaim,
            within(client, init).ours()
        );
        let refusals = within(client, init).with_field("reason=FailedCreate");
        watch!(watcher, job_refusals, |_| Changed::JobRefusal, refusals);

        watch!(
            watcher,
            ca_config_maps,
            Changed::CaConfigMap,
            everywhere(client).named(CA)
        );
        let claims = everywhere(client).ours_with(&format!("{COMPONENT}={}", component::MODEL));
        watch!(watcher, model_claims, Changed::ModelClaim, claims);
        let model_pods = Selection {
            keep: |pod: &SlimPod| pod.claims().next().is_some(),
            ..everywhere(client).shrunk(slim::shrink_model_pod)
        };
        watch!(watcher, model_pods, Changed::ModelPod, model_pods);

        let compile_pods = everywhere(client).labelled(compile_cache::ANNOTATION);
        watch!(watcher, compile_pods, Changed::CompilePod, compile_pods);

        watch!(
            watcher,
            webhooks,
            |_| Changed::Webhook,
            everywhere(client).named(PRODUCT)
        );
        let compile = everywhere(client).named(COMPILE_CACHE_WEBHOOK);
        watch!(
            watcher,
            compile_cache_webhooks,
            |_| Changed::Webhook,
            compile
        );
        let hub = everywhere(client).named(HUB_WEBHOOK);
        watch!(watcher, hub_webhooks, |_| Changed::Webhook, hub);
        let read_only = everywhere(client).named(READ_ONLY);
        watch!(watcher, read_only_webhooks, |_| Changed::Webhook, read_only);
        let class = everywhere(client).named(STORAGE_CLASS);
        watch!(watcher, storage_classes, |_| Changed::StorageClass, class);
    }

    /// Waits for one event, applies it, and returns what has changed. Nothing is lost if the wait
    /// is cancelled.
    pub async fn next(&mut self) -> Vec<Changed> {
        let update = self
            .updates
            .recv()
            .await
            .expect("the watchers hold senders");
        self.apply(update)
    }

    fn apply(&mut self, update: Update) -> Vec<Changed> {
        let mut changed = update(&mut self.state);
        if !self.is_synced {
            self.is_synced = self.state.is_synced();
            if self.is_synced {
                self.members.update_groups(&self.state);
            }
            return changed;
        }

        let mut member_changes = Vec::new();
        for object in &changed {
            let node = match object {
                Changed::Node(node) => node.metadata.name.as_deref(),
                Changed::Pod(pod) => node_of(pod),
                Changed::Group(_) => {
                    member_changes.extend(self.members.update_groups(&self.state));
                    None
                }
                _ => None,
            };
            member_changes
                .extend(node.and_then(|node| self.members.update_node(node, &self.state)));
        }
        changed.extend(member_changes.into_iter().map(Changed::Member));
        changed
    }

    /// Applies events, and never returns.
    pub async fn follow(&mut self) -> Infallible {
        loop {
            self.next().await;
        }
    }

    /// Applies events until each watch has listed its objects.
    pub async fn until_synced(&mut self) {
        while !self.state.is_synced() {
            self.next().await;
        }
    }

    /// Lists the models, the compile caches and the groups afresh. A watch can lag unnoticed, and a
    /// new leader must not start from a rollout that its predecessor has replaced.
    pub async fn list_models_again(&mut self) {
        self.of_models.tasks.shutdown().await;
        for _ in 0..self.updates.len() {
            self.next().await;
        }
        self.state.models.is_synced = false;
        self.state.cluster_models.is_synced = false;
        self.state.groups.is_synced = false;
        self.state.compile_caches.is_synced = false;
        self.watch_models();
        self.until_synced().await;
    }
}

/// Which objects of a kind are watched, and how much of each is kept.
struct Selection<K> {
    api: Api<Lean<K>>,
    config: Config,
    shrink: fn(&mut K),
    /// Its answer must not change during an object's life, or the deletion could be missed.
    keep: fn(&K) -> bool,
}

fn everywhere<K: Resource<DynamicType = ()>>(client: &Client) -> Selection<K> {
    Selection {
        api: Api::all(client.clone()),
        config: Config::default(),
        shrink: |_| (),
        keep: |_| true,
    }
}

fn within<K>(client: &Client, namespace: &str) -> Selection<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
{
    Selection {
        api: Api::namespaced(client.clone(), namespace),
        ..everywhere(client)
    }
}

impl<K> Selection<K> {
    fn labelled(mut self, selector: &str) -> Self {
        self.config = self.config.labels(selector);
        self
    }

    fn ours(self) -> Self {
        self.labelled(MANAGED_BY_SELECTOR)
    }

    fn ours_with(self, labels: &str) -> Self {
        self.labelled(&format!("{MANAGED_BY_SELECTOR},{labels}"))
    }

    fn with_field(mut self, selector: &str) -> Self {
        self.config = self.config.fields(selector);
        self
    }

    fn named(self, name: &str) -> Self {
        self.with_field(&format!("metadata.name={name}"))
    }

    fn shrunk(self, shrink: fn(&mut K)) -> Self {
        Self { shrink, ..self }
    }
}

/// Owns the tasks of some watches, which end when it is dropped.
struct Watcher {
    client: Client,
    updates: mpsc::Sender<Update>,
    tasks: JoinSet<()>,
}

impl Watcher {
    fn spawn<K>(
        &mut self,
        selection: Selection<K>,
        store: fn(&mut ClusterState) -> &mut Store<K>,
        changed: fn(Arc<K>) -> Changed,
    ) where
        K: Resource<DynamicType = ()> + Indexed + Clone + DeserializeOwned + Debug,
        K: Send + Sync + 'static,
    {
        let Selection {
            api,
            config,
            shrink,
            keep,
        } = selection;
        let mut events = watcher::watcher(api, config)
            .default_backoff()
            .map_ok(unwrap_lean)
            .modify(shrink)
            .boxed();
        let updates = self.updates.clone();
        self.tasks.spawn(async move {
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Apply(object) | Event::InitApply(object) | Event::Delete(object))
                        if !keep(&object) => {}
                    Ok(event) => {
                        let update = move |state: &mut ClusterState| {
                            store(state).apply(event).into_iter().map(changed).collect()
                        };
                        let _ = updates.send(Box::new(update)).await;
                    }
                    Err(error) => {
                        tracing::warn!("the watch of {} is starting again: {error}", K::plural(&()))
                    }
                }
            }
        });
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
