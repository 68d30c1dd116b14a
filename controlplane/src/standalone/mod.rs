//! The backend without Kubernetes. It keeps its state in a folder, and learns of a node when the
//! node's daemon connects.
//!
//! Changes to models happen one at a time, and each is stored before the engine sees it, so a crash
//! loses no change that was acknowledged. Background tasks forget the nodes that have been silent
//! for too long, and look after lost state (`lost_state`). If the list of nodes cannot be stored, a
//! restart forgets the latest nodes until they connect again.

mod authority;
mod folder;
mod lost_state;
mod retired;
mod storage;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use modelcache_manifest::{
    Error, ModelKey, Name, NodeName, NodeReport, PinId, Reason, Result, Source,
};
use modelcache_origin::Origins;
use modelcache_transport::Services;
use tokio::{sync::Mutex, task::JoinError};
use tokio_util::sync::CancellationToken;

use self::{
    folder::{Folder, StoredModel},
    retired::Retired,
};
use crate::{
    engine::{Engine, nodes::Membership},
    metrics::Metrics,
    model::{Model, Spec, Status},
    policy::{
        placement::Placement,
        scope::{self, ScopedPolicy},
    },
    service,
};

/// How long a daemon's request waits for its source to be resolved. It is shorter than the daemon's
/// own timeout for the call.
const REQUEST_WAIT: Duration = Duration::from_secs(100);
const DEFAULT_NAMESPACE: &str = "default";
const MIN_NODE_CHECK_INTERVAL: Duration = Duration::from_millis(50);

pub struct Settings {
    pub state_dir: PathBuf,
    /// Whether daemons get this process's credentials, which are used for every model. If not, each
    /// daemon uses its own.
    pub share_credentials: bool,
    /// How long a node still counts after its daemon has gone, so that a restart of the daemon does
    /// not change a model's status.
    pub node_timeout: Duration,
    /// Whether to serve metrics. It is false if a daemon on the same port has that route.
    pub serves_metrics: bool,
    /// The value of `HF_ENDPOINT`.
    pub hub_endpoint: Option<String>,
    /// They are sorted by name.
    pub policies: Vec<ScopedPolicy>,
}

/// Identifies what a daemon has requested. Requests with the same key share one attempt.
#[derive(Clone, PartialEq, Eq, Hash)]
struct RequestKey {
    model: ModelKey,
    groups: Vec<String>,
}

type PendingRequest = Shared<BoxFuture<'static, Result<()>>>;

struct Standalone {
    settings: Settings,
    folder: Arc<Folder>,
    /// The lock is held throughout each change, so that the folder and the engine see changes in
    /// the same order.
    models: Mutex<BTreeMap<ModelKey, Model>>,
    /// The group of each node, as it was last stored.
    saved_nodes: Mutex<BTreeMap<NodeName, Name>>,
    requests: Mutex<HashMap<RequestKey, PendingRequest>>,
    retired: std::sync::Mutex<Retired>,
    /// The models as admins have assigned them to this process.
    assigned_since_start: std::sync::Mutex<HashMap<ModelKey, Model>>,
}

/// The result of creating or updating a model.
struct SavedModel {
    model: Model,
    is_new: bool,
}

/// Loads the state, and returns the services that act on it.
pub fn start(
    settings: Settings,
    origins: Origins,
    shutdown: CancellationToken,
) -> Result<Services> {
    let folder = Arc::new(Folder::open(&settings.state_dir)?);
    let stored_models = folder.models()?;
    let nodes = folder.nodes()?;
    let retired = Retired::parse(&folder.read_retired()?);
    if let Err(error) = folder.save_retired(&retired.to_log()) {
        tracing::warn!("{error}");
    }
    let models_by_key = stored_models
        .iter()
        .map(|stored| (stored.model.key.clone(), stored.model.clone()))
        .collect();
    let backend = Arc::new(Standalone {
        settings,
        folder: folder.clone(),
        models: Mutex::new(models_by_key),
        saved_nodes: Mutex::new(nodes.clone()),
        requests: Mutex::default(),
        retired: retired.into(),
        assigned_since_start: Default::default(),
    });

    let engine = Engine::new(folder.epoch, backend.clone(), origins, shutdown.clone());
    *engine.policies.lock().unwrap() = Some(backend.settings.policies.clone());
    for (node, group) in nodes {
        put_node(&engine, node, group);
    }
    for StoredModel { model, status } in stored_models {
        let placement = placement(&model, &backend.settings.policies);
        match status {
            Ok(status) => engine.put_model(model, placement, || status),
            Err(unreadable) => engine.freeze_model(model, placement, &unreadable),
        }
    }
    let tasks = [
        backend.clone().forget_silent_nodes(engine.clone()).boxed(),
        backend
            .clone()
            .review_unknown_copies(engine.clone())
            .boxed(),
        backend.clone().mend_periodically(engine.clone()).boxed(),
    ];
    for task in tasks {
        tokio::spawn(shutdown.clone().run_until_cancelled_owned(task));
    }

    // A malformed endpoint is reported by the models and the daemons that need it.
    let hub = engine
        .origins
        .mirror_of(backend.settings.hub_endpoint.clone())
        .ok();
    let metrics = Arc::new(Metrics::default());
    metrics.lead(engine.clone());
    let routes = if backend.settings.serves_metrics {
        metrics.routes()
    } else {
        Default::default()
    };
    Ok(service::services(engine, backend, hub).http(routes))
}

fn put_node(engine: &Engine, node: NodeName, group: Name) {
    let membership = Membership {
        group,
        uid: String::new(),
        is_live: true,
        is_cordoned: false,
        zone: String::new(),
    };
    engine.nodes.put(node, membership, NodeReport::default);
}

/// Without Kubernetes, every group that the spec names is usable.
fn placement(model: &Model, policies: &[ScopedPolicy]) -> Placement {
    let labels = scope::labels_by_name(model.key.namespace.as_str());
    let policies = scope::applied_in(policies, Some(&labels));
    match model.spec.groups() {
        Ok(groups) => Placement {
            groups: groups
                .into_iter()
                .map(|group| (group, BTreeSet::new()))
                .collect(),
            is_for_everyone: model.key.namespace.as_str() == DEFAULT_NAMESPACE
                || model.key.is_cluster_wide(),
            // The control plane and each daemon may have a token in their environment.
            has_credentials: true,
            policies,
            ..Placement::default()
        },
        Err(error) => Placement {
            obstacle: Some(error),
            policies,
            ..Placement::default()
        },
    }
}

/// The model's revisions, and any others that nodes have under its name.
fn revisions_of(engine: &Engine, key: &ModelKey) -> Vec<(ModelKey, PinId)> {
    let mut pins = BTreeSet::new();
    if let Some(snapshot) = engine.models.snapshot(key) {
        pins.extend(
            snapshot
                .status
                .rollout
                .all_revisions()
                .map(|revision| revision.pin),
        );
    }
    for (_, node) in engine.nodes.all() {
        pins.extend(node.replicas.of(key).iter().map(|replica| replica.pin));
    }
    pins.into_iter().map(|pin| (key.clone(), pin)).collect()
}

fn random_id() -> String {
    format!("{:032x}", fastrand::u128(..))
}

fn task_failed(error: JoinError) -> Error {
    Error::new(Reason::Internal, error.to_string())
}

/// Rejects a spec that uses a feature for which Kubernetes is needed.
fn check_supported(spec: &Spec) -> Result<()> {
    if spec.secret.is_some() || spec.service_account.is_some() {
        return Err(Error::invalid(
            "secretRef and serviceAccountName need Kubernetes; here, give the control plane \
             variables such as HF_TOKEN instead",
        ));
    }
    if matches!(spec.request()?.source, Source::Volume(_)) {
        return Err(needs_kubernetes());
    }

    if spec.writer.is_some() {
        return Err(Error::invalid(
            "a writer needs Kubernetes; here, put its output where a source can name it",
        ));
    }
    Ok(())
}

fn needs_kubernetes() -> Error {
    Error::invalid("pvc:// needs Kubernetes; here, send the folder with `modelcache push`")
}

fn new_model(key: &ModelKey, spec: Spec) -> Model {
    Model {
        key: key.clone(),
        uid: random_id(),
        generation: 1,
        spec,
        refresh: String::new(),
    }
}

fn updated_model(existing: &Model, spec: Spec, refresh: bool) -> Model {
    let mut model = existing.clone();
    if model.spec != spec {
        model.spec = spec;
        model.generation += 1;
    }
    if refresh {
        model.refresh = random_id();
    }
    model
}

/// Returns the requested spec with the groups of the existing one added. It is an error if the two
/// specs ask for different files.
fn merge_groups(key: &ModelKey, existing: Option<&Spec>, mut requested: Spec) -> Result<Spec> {
    let Some(existing) = existing else {
        return Ok(requested);
    };
    if existing.request()?.identity() != requested.request()?.identity() {
        return Err(Error::invalid(format!(
            "the name {key} is taken by another source; unassign that model"
        )));
    }
    let mut groups = existing.node_groups.clone();
    groups.extend(requested.node_groups);
    requested.node_groups = groups;
    requested.canonical()
}

impl Standalone {
    /// Runs blocking work on the folder, outside the async runtime's threads.
    async fn with_folder<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Folder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.folder.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&folder)).await;
        outcome.map_err(task_failed)?
    }

    async fn forget_silent_nodes(self: Arc<Self>, engine: Arc<Engine>) {
        let timeout = self.settings.node_timeout;
        let interval = (timeout / 10).max(MIN_NODE_CHECK_INTERVAL);
        loop {
            tokio::time::sleep(interval).await;
            if engine.nodes.remove_silent(timeout) {
                self.save_nodes(&engine).await;
            }
        }
    }

    /// Stores the engine's nodes if they have changed. A failure is only logged.
    async fn save_nodes(&self, engine: &Engine) {
        let mut saved = self.saved_nodes.lock().await;
        let nodes: BTreeMap<_, _> = engine
            .nodes
            .all()
            .into_iter()
            .map(|(name, node)| (name, node.membership.group))
            .collect();
        if nodes == *saved {
            return;
        }

        let outcome = self
            .with_folder(move |folder| folder.save_nodes(&nodes).map(|()| nodes))
            .await;
        match outcome {
            Ok(nodes) => *saved = nodes,
            Err(error) => tracing::warn!(
                "a restart would forget the latest nodes until they connect: {error}"
            ),
        }
    }

    /// Creates or updates a model, first in the folder and then in the engine. `new_spec` gets the
    /// existing model's spec, if there is one.
    async fn save_model(
        &self,
        engine: &Arc<Engine>,
        key: &ModelKey,
        refresh: bool,
        new_spec: impl FnOnce(Option<&Spec>) -> Result<Spec>,
    ) -> Result<SavedModel> {
        let mut models = self.models.lock().await;
        if let Ok(entry) = engine.models.get(key) {
            entry.snapshot().check_readable()?;
        }
        let existing = models.get(key);
        let spec = new_spec(existing.map(|model| &model.spec))?;
        check_supported(&spec)?;

        let model = match existing {
            Some(existing) if existing.spec == spec && !refresh => {
                return Ok(SavedModel {
                    model: existing.clone(),
                    is_new: false,
                });
            }
            Some(existing) => updated_model(existing, spec, refresh),
            None => new_model(key, spec),
        };
        let model = self
            .with_folder(move |folder| folder.save_model(&model).map(|()| model))
            .await?;
        let is_new = models.insert(key.clone(), model.clone()).is_none();
        engine.put_model(
            model.clone(),
            placement(&model, &self.settings.policies),
            Status::default,
        );
        Ok(SavedModel { model, is_new })
    }

    /// Assigns a model to the requested groups as well, and waits for its source to be resolved. A
    /// new model whose source does not resolve is removed again, so that a typo leaves nothing
    /// behind once it has been reported.
    async fn add_groups(
        &self,
        engine: &Arc<Engine>,
        key: &ModelKey,
        requested: Spec,
    ) -> Result<()> {
        let new_spec = move |existing: Option<&Spec>| merge_groups(key, existing, requested);
        let saved = self.save_model(engine, key, false, new_spec).await?;

        let snapshot = engine
            .models
            .wait_for_resolution(&saved.model, REQUEST_WAIT)
            .await;
        let Some(error) = snapshot.and_then(|snapshot| snapshot.assignment.error.clone()) else {
            return Ok(());
        };
        // Nothing is retired, since nodes may have copies of this name that the state has lost.
        if saved.is_new {
            self.remove_model(engine, key, &mut *self.models.lock().await)
                .await?;
        }
        Err(error)
    }

    /// Returns whether there was such a model.
    async fn remove_model(
        &self,
        engine: &Engine,
        key: &ModelKey,
        models: &mut BTreeMap<ModelKey, Model>,
    ) -> Result<bool> {
        let Some(model) = models.get(key).cloned() else {
            return Ok(false);
        };
        self.with_folder(move |folder| folder.remove_model(&model))
            .await?;
        models.remove(key);
        engine.models.remove(key);
        Ok(true)
    }

    /// Handles a request on a task of its own, which removes the request from `requests` when it
    /// has finished.
    fn spawn_request(
        self: Arc<Self>,
        engine: Arc<Engine>,
        key: RequestKey,
        spec: Spec,
    ) -> PendingRequest {
        let task = tokio::spawn(async move {
            let outcome = self.add_groups(&engine, &key.model, spec).await;
            self.requests.lock().await.remove(&key);
            outcome
        });
        task.map(|joined| joined.map_err(task_failed)?)
            .boxed()
            .shared()
    }
}
