//! The daemon: it keeps the store in line with the control plane's wishes, and answers for what is there.

mod access;
mod bookings;
mod burst;
mod copy;
mod ensure;
mod errands;
mod evict;
mod fleet;
mod health;
mod keeper;
mod link;
mod lookup;
mod passport;
mod progress;
mod retire;
mod saving;
mod scrub;
mod seeding;
mod service;
mod tokens;
mod view;
mod withdraw;
mod writing;

use std::{
    collections::HashSet,
    sync::{Arc, RwLock},
};

use modelcache_manifest::{Digest, InUse, Name, NodeName};
use modelcache_transport::{Remote, Services, Trust};
use tokio::sync::{Mutex, Notify, Semaphore, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::scrub::Scrubbing;
use self::{bookings::Bookings, fleet::Fleet, passport::Passport, saving::Unsaved, view::View};
use crate::{
    Transfers, blocking,
    metrics::Metrics,
    peers::Directions,
    store::{DaemonLock, Store},
};

const MODELS_AT_ONCE: usize = 4;

pub struct NodeSettings {
    pub name: NodeName,
    pub group: Name,
    pub control_plane: Remote,
    /// Used when the control plane has none to give.
    /// Callers are pods, which get TLS and must show a token.
    pub is_in_cluster: bool,
    /// The URL at which peers reach this node.
    pub address: String,
    pub zone: String,
    /// For peers, outside a cluster.
    pub trust: Trust,
    /// Whether it may evict outside a cluster, where nothing says what is in use.
    pub evicts: bool,
    pub scrubbing: Scrubbing,
}

pub struct Node {
    name: NodeName,
    group: Name,
    is_in_cluster: bool,
    address: String,
    zone: String,
    trust: Trust,
    evicts: bool,
    bookings: Bookings,
    verifying: Mutex<()>,
    measure_again: Notify,
    directions: watch::Sender<Directions>,
    /// What pods mount, while the control plane vouches for it.
    in_use: watch::Sender<Option<InUse>>,
    seeding_slots: Arc<Semaphore>,
    /// The stored files that are being hashed because a peer doubts them.
    scrubbing: std::sync::Mutex<HashSet<Digest>>,
    passport: RwLock<Option<Arc<Passport>>>,
    /// Held while one of its files is written, so that a retry never replaces a newer version.
    unsaved: Mutex<Unsaved>,
    fleet: Fleet,
    transfers: Transfers,
    view: RwLock<Arc<View>>,
    /// Held while the view or a `current` link changes, so that no link is set from an outdated view.
    rearranging: Mutex<()>,
    /// Fires when the view or the state of a copy changes.
    changed: watch::Sender<()>,
    fetch_slots: Semaphore,
    awaited_slots: Semaphore,
    /// At a start, every keeper looks at the disk, and each would take a thread.
    restoring_slots: Semaphore,
    tasks: TaskTracker,
    shutdown: CancellationToken,
    _lock: DaemonLock,
}

impl Node {
    /// Returns once it can answer for what it held before, which needs nobody else.
    pub async fn start(
        settings: NodeSettings,
        transfers: Transfers,
        lock: DaemonLock,
        shutdown: CancellationToken,
    ) -> Arc<Self> {
        let node = Arc::new(Self {
            fleet: Fleet::new(settings.control_plane, settings.name.clone()),
            name: settings.name,
            group: settings.group,
            is_in_cluster: settings.is_in_cluster,
            address: settings.address,
            zone: settings.zone,
            trust: settings.trust,
            evicts: settings.evicts,
            bookings: Bookings::default(),
            verifying: Mutex::default(),
            measure_again: Notify::new(),
            directions: watch::Sender::default(),
            in_use: watch::Sender::default(),
            seeding_slots: Arc::new(Semaphore::new(seeding::PIECES_AT_ONCE)),
            scrubbing: std::sync::Mutex::default(),
            passport: RwLock::default(),
            unsaved: Mutex::default(),
            transfers,
            view: RwLock::default(),
            rearranging: Mutex::default(),
            changed: watch::Sender::new(()),
            fetch_slots: Semaphore::new(MODELS_AT_ONCE),
            awaited_slots: Semaphore::new(MODELS_AT_ONCE),
            restoring_slots: Semaphore::new(2 * MODELS_AT_ONCE),
            tasks: TaskTracker::new(),
            shutdown,
            _lock: lock,
        });
        if let Err(error) = node.with_store(Store::restore_withdrawn).await {
            tracing::error!("a folder stays withdrawn after an eviction that was cut short: {error}");
        }
        node.load_passport().await;
        if let Some(desired) = node.with_store(Store::desired).await {
            node.adopt(desired).await;
        }
        node.tasks.spawn(node.clone().stay_connected());
        node.in_background(node.clone().keep_saving());
        node.in_background(node.clone().keep_inspecting());
        node.in_background(node.clone().keep_scrubbing(settings.scrubbing));
        if node.is_in_cluster || node.evicts {
            node.in_background(node.clone().keep_within_budget());
        }
        if node.is_in_cluster {
            node.in_background(node.clone().keep_posting_progress());
            node.in_background(node.clone().keep_retiring());
        }
        node
    }

    fn in_background(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.shutdown.clone().run_until_cancelled_owned(work));
    }

    fn metrics(&self) -> &Metrics {
        &self.transfers.lanes.metrics
    }

    /// What pods mount, as last told. `None` if that is not known.
    fn mounted(&self) -> Option<InUse> {
        if self.is_in_cluster { self.in_use.borrow().clone() } else { Some(InUse::new()) }
    }

    pub fn services(self: &Arc<Self>) -> Services {
        service::services(self).http(seeding::routes(self)).healthz(health::handler(self))
    }

    /// Waits for shutdown, and then until what has arrived is on disk.
    pub async fn until_stopped(&self) {
        self.shutdown.cancelled().await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn view(&self) -> Arc<View> {
        self.view.read().unwrap().clone()
    }

    async fn with_store<T: Send + 'static>(&self, work: impl FnOnce(&Store) -> T + Send + 'static) -> T {
        let store = self.transfers.store.clone();
        blocking(move || work(&store)).await
    }
}
