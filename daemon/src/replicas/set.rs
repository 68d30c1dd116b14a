//! All replicas of the node, with the assignments and the routes that they follow.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, RwLock},
};

use modelcache_manifest::{Desired, Result, Route};
use modelcache_store::Store;
use modelcache_transfer::peer::Routing;
use tokio::{
    sync::{Mutex, MutexGuard, watch},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{id::ReplicaId, model_dir, replica::Replica, view::View};
use crate::{cache::Cache, workloads::Workloads};

pub struct Replicas {
    cache: Cache,
    shutdown: CancellationToken,
    view: RwLock<Arc<View>>,
    folders_lock: Mutex<()>,
    changed: watch::Sender<()>,
    routes: watch::Sender<Routes>,
}

/// The control plane's latest routes. One may arrive before its replica is assigned.
#[derive(Default)]
pub struct Routes {
    by_replica: HashMap<ReplicaId, Route>,
    is_connected: bool,
    received_at: Option<Instant>,
}

/// A new view, and the replicas whose assignment differs from the previous view's.
struct Update {
    view: View,
    added: Vec<Arc<Replica>>,
    altered: Vec<Arc<Replica>>,
}

impl Replicas {
    pub fn new(cache: Cache, shutdown: CancellationToken) -> Self {
        Self {
            cache,
            shutdown,
            view: RwLock::default(),
            folders_lock: Mutex::default(),
            changed: watch::Sender::new(()),
            routes: watch::Sender::default(),
        }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.read().unwrap().clone()
    }

    /// Fires when the view or the report of any replica changes.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    /// The sending side of [`Self::subscribe`].
    pub fn notifier(&self) -> watch::Sender<()> {
        self.changed.clone()
    }

    /// Keeps the view from changing. Hold it to set a link or to remove a folder, so that neither
    /// is done for assignments that are out of date.
    pub async fn lock_folders(&self) -> MutexGuard<'_, ()> {
        self.folders_lock.lock().await
    }

    /// Replaces the assignments, and returns the new replicas. Each of those needs a task.
    ///
    /// No file is removed. A model that is no longer assigned only stops being fetched and found.
    pub async fn assign(&self, desired: Arc<Desired>) -> Vec<Arc<Replica>> {
        let _folders = self.lock_folders().await;
        let previous = self.view();
        let build = {
            let previous = previous.clone();
            let changed = self.notifier();
            let shutdown = self.shutdown.clone();
            move |store: &Store| build_view(store, desired, &previous, &changed, &shutdown)
        };
        let Update {
            view,
            added,
            altered,
        } = self.cache.with_store(build).await;

        for model in &view.desired.models {
            for revision in model.all_revisions() {
                view.replica(model, revision)
                    .set_need(model.needs.get(&revision.pin).copied(), model.priority);
            }
        }
        let view = Arc::new(view);
        *self.view.write().unwrap() = view.clone();
        self.update_routes(|_| ());

        for (id, replica) in &previous.replicas {
            if view.find(id).is_none() {
                replica.stop.cancel();
            }
        }
        for replica in altered {
            replica.wake();
        }
        self.changed.send_replace(());
        added
    }

    /// Links and announces a published replica as the assignments say now.
    pub async fn present(&self, id: &ReplicaId, workloads: Arc<dyn Workloads>) -> Result<()> {
        let _folders = self.lock_folders().await;
        let view = self.view();
        let id = id.clone();
        let present = move |store: &Store| match view.model(&id.model) {
            Some(model) => model_dir::present(store, model, id.pin, workloads.as_ref()).map(drop),
            None => Ok(()),
        };
        self.cache.with_store(present).await
    }

    pub fn set_routes(&self, by_replica: HashMap<ReplicaId, Route>) {
        self.update_routes(|routes| {
            *routes = Routes {
                by_replica,
                is_connected: true,
                received_at: Some(Instant::now()),
            };
        });
    }

    /// Marks the routes as possibly out of date. Downloads go on following them.
    pub fn note_disconnect(&self) {
        if self.routes.borrow().is_connected {
            self.update_routes(|routes| routes.is_connected = false);
        }
    }

    /// Fires after the replicas have been given new routes.
    pub fn watch_routes(&self) -> watch::Receiver<Routes> {
        self.routes.subscribe()
    }

    fn update_routes(&self, change: impl FnOnce(&mut Routes)) {
        let view = self.view();
        self.routes.send_modify(|routes| {
            change(routes);
            for (id, replica) in &view.replicas {
                replica.set_routing(Routing {
                    route: routes.by_replica.get(id).cloned(),
                    is_connected: routes.is_connected,
                    received_at: routes.received_at,
                });
            }
        });
    }

    /// Starts the repair of a replica one of whose files is missing, or has another size or date.
    pub fn report_changed_file(&self, replica: &Replica, found_by: &'static str) {
        tracing::warn!(
            parent: &replica.id.span(),
            "a file is missing or was changed; restoring it"
        );
        self.cache.metrics.count_failed_check(found_by);
        replica.invalidate();
    }
}

/// Prepares the folders of new and altered models, and creates the new replicas. It blocks.
fn build_view(
    store: &Store,
    desired: Arc<Desired>,
    previous: &View,
    changed: &watch::Sender<()>,
    shutdown: &CancellationToken,
) -> Update {
    let mut replicas = HashMap::new();
    let mut added = Vec::new();
    let mut altered = Vec::new();
    for model in &desired.models {
        let is_altered = previous.model(&model.key) != Some(model);
        if is_altered && let Err(error) = model_dir::prepare(store, model) {
            tracing::warn!(model = %model.key, "{error}");
        }

        for revision in model.all_revisions() {
            let id = ReplicaId::new(&model.key, revision.pin);
            if let Some(replica) = previous.find(&id) {
                if is_altered {
                    altered.push(replica.clone());
                }
                replicas.insert(id, replica.clone());
            } else if let Entry::Vacant(entry) = replicas.entry(id.clone()) {
                let record = model_dir::find_ready_record(store, model, revision);
                let replica = Arc::new(Replica::new(
                    id,
                    record,
                    changed.clone(),
                    shutdown.child_token(),
                ));
                added.push(replica.clone());
                entry.insert(replica);
            }
        }
    }
    Update {
        view: View { desired, replicas },
        added,
        altered,
    }
}
