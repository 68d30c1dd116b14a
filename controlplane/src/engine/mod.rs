//! Holds the models and nodes that a shell reports, and runs one task for each model that applies the decisions.

mod access;
mod errands;
mod journal;
mod manifests;
mod nodes;
mod resolver;
mod router;
mod steward;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use modelcache_manifest::{
    Assignment, Desired, Error, InUse, ModelKey, Name, NodeName, PinId, Reason, Result,
};
use modelcache_origin::Origins;
use modelcache_proto::Skipped;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

pub use self::{
    journal::{Bookmark, Journal},
    nodes::{Greeting, Membership, Node, Session, name_taken},
};
use crate::{
    backend::{Manifest, Storage},
    decide::{
        Placement,
        assignment::{self, Demand},
        rollout::Sealed,
        routes::Routes,
        status,
    },
    model::{Model, Status, Unreadable},
};

pub struct Engine {
    epoch: u64,
    storage: Arc<dyn Storage>,
    pub origins: Origins,
    errands: errands::Errands,
    passport_version: Mutex<String>,
    models: Mutex<BTreeMap<ModelKey, Arc<Entry>>>,
    nodes: Mutex<BTreeMap<NodeName, Node>>,
    /// `None` where no pod is known.
    in_use: Mutex<Option<HashMap<NodeName, InUse>>>,
    /// Also fires when pods or passports change.
    pub assignments_changed: watch::Sender<Journal>,
    pub statuses_changed: watch::Sender<()>,
    pub nodes_changed: watch::Sender<()>,
    /// Also fires when an origin is paused.
    pub routes_changed: watch::Sender<()>,
    pub shutdown: CancellationToken,
    pub skipped_items: Counter,
}

/// A model as callers and daemons see it. Its revisions are stored before they are shown.
#[derive(Clone, PartialEq)]
pub struct Shown {
    pub model: Model,
    pub placement: Placement,
    pub status: Status,
    pub assignment: Assignment,
}

impl Shown {
    /// Fails for a frozen model.
    pub fn check_readable(&self) -> Result<()> {
        self.assignment
            .error
            .clone()
            .filter(|_| self.assignment.is_frozen)
            .map_or(Ok(()), Err)
    }

    fn demand(&self) -> Demand<'_> {
        let Self {
            model,
            placement,
            status,
            ..
        } = self;
        Demand {
            model,
            placement,
            rollout: &status.rollout,
            holders: &status.holders,
        }
    }
}

pub struct Entry {
    inputs: Mutex<Inputs>,
    shown: Mutex<Arc<Shown>>,
    manifests: tokio::sync::Mutex<HashMap<Manifest, Arc<[u8]>>>,
    /// The retry count that the last attempt to resolve was made for, once its outcome is shown.
    attempted: watch::Sender<u64>,
    routes: Mutex<Arc<HashMap<PinId, Routes>>>,
    wake: Notify,
    stop: CancellationToken,
}

/// What others tell a model's steward.
#[derive(Clone)]
struct Inputs {
    model: Model,
    placement: Placement,
    seals: HashMap<PinId, Sealed>,
    /// Grows when trying again at once makes sense.
    retries: u64,
}

impl Entry {
    fn new(shown: Shown, stop: CancellationToken) -> Arc<Self> {
        let model = shown.model.clone();
        let placement = shown.placement.clone();
        Arc::new(Self {
            shown: Mutex::new(Arc::new(shown)),
            inputs: Mutex::new(Inputs {
                model,
                placement,
                seals: HashMap::new(),
                retries: 0,
            }),
            manifests: tokio::sync::Mutex::default(),
            attempted: watch::Sender::new(0),
            routes: Mutex::default(),
            wake: Notify::new(),
            stop,
        })
    }

    pub fn shown(&self) -> Arc<Shown> {
        self.shown.lock().unwrap().clone()
    }

    fn tell(&self, change: impl FnOnce(&mut Inputs)) {
        change(&mut self.inputs.lock().unwrap());
        self.wake.notify_one();
    }

    pub fn retry_now(&self) {
        self.tell(|inputs| inputs.retries += 1);
    }

    /// Callers who come while the attempt is under way share it.
    pub async fn resolve_again(&self) -> Result<()> {
        self.shown().check_readable()?;
        let mut attempted = self.attempted.subscribe();
        let wanted = *attempted.borrow() + 1;
        self.tell(|inputs| inputs.retries = inputs.retries.max(wanted));
        self.stop
            .run_until_cancelled(attempted.wait_for(|retries| *retries >= wanted))
            .await;
        self.shown().assignment.error.clone().map_or(Ok(()), Err)
    }
}

impl Engine {
    pub fn new(
        epoch: u64,
        storage: Arc<dyn Storage>,
        origins: Origins,
        shutdown: CancellationToken,
    ) -> Arc<Self> {
        let routes_changed = watch::Sender::new(());
        let mut refusals = origins.refusals();
        let paused = routes_changed.clone();
        tokio::spawn(shutdown.clone().run_until_cancelled_owned(async move {
            while refusals.recv().await != Err(tokio::sync::broadcast::error::RecvError::Closed) {
                paused.send_replace(());
            }
        }));
        Arc::new(Self {
            routes_changed,
            epoch,
            storage,
            origins,
            errands: Default::default(),
            passport_version: Mutex::default(),
            models: Mutex::default(),
            nodes: Mutex::default(),
            in_use: Mutex::default(),
            assignments_changed: watch::Sender::default(),
            statuses_changed: watch::Sender::new(()),
            nodes_changed: watch::Sender::new(()),
            shutdown,
            skipped_items: Counter::default(),
        })
    }

    /// `stored` counts only for a model that is new to the engine: after that, the engine's own status is the newer.
    pub fn put_model(
        self: &Arc<Self>,
        model: Model,
        placement: Placement,
        stored: impl FnOnce() -> Status,
    ) {
        let mut models = self.models.lock().unwrap();
        let is_running =
            |shown: Arc<Shown>| shown.model.uid == model.uid && !shown.assignment.is_frozen;
        if let Some(entry) = models
            .get(&model.key)
            .filter(|entry| is_running(entry.shown()))
        {
            let mut inputs = entry.inputs.lock().unwrap();
            if (&inputs.model, &inputs.placement) != (&model, &placement) {
                inputs.model = model;
                inputs.placement = placement;
                entry.wake.notify_one();
            }
            return;
        }
        let stored = stored();
        let assignment = assignment::common(&model, &stored.rollout, &placement, None, 0);
        let is_new = stored.conditions.is_empty();
        let status = if is_new {
            status::unresolved(&model, &stored, None, SystemTime::now())
        } else {
            stored.clone()
        };
        let entry = self.insert(
            &mut models,
            Shown {
                model,
                placement,
                status,
                assignment,
            },
        );
        tokio::spawn(entry.stop.clone().run_until_cancelled_owned(steward::run(
            self.clone(),
            entry,
            stored,
        )));
    }

    /// The model gets no task, so nothing of it is resolved, stored or removed. [`Self::put_model`] ends that.
    pub fn freeze_model(&self, model: Model, placement: Placement, unreadable: &Unreadable) {
        let mut models = self.models.lock().unwrap();
        let known = models.get(&model.key).map(|entry| entry.shown());
        let known =
            known.filter(|shown| shown.model.uid == model.uid && shown.assignment.is_frozen);
        if known.is_none() {
            tracing::error!(model = %model.key, reason = %unreadable.error.reason, "{}", unreadable.error);
        }
        let previous = known
            .as_ref()
            .map(|shown| shown.status.clone())
            .unwrap_or_default();
        let status = status::unresolved(
            &model,
            &previous,
            Some(&unreadable.error),
            SystemTime::now(),
        );
        let placement = Placement {
            groups: placement.groups,
            tenant: placement.tenant,
            ..Placement::default()
        };
        let assignment = assignment::frozen(&model, &placement, unreadable);
        let shown = Shown {
            model,
            placement,
            status,
            assignment,
        };
        if known.as_deref() != Some(&shown) {
            self.insert(&mut models, shown);
        }
    }

    fn insert(&self, models: &mut BTreeMap<ModelKey, Arc<Entry>>, shown: Shown) -> Arc<Entry> {
        let key = shown.model.key.clone();
        let entry = Entry::new(shown, self.shutdown.child_token());
        if let Some(replaced) = models.insert(key.clone(), entry.clone()) {
            replaced.stop.cancel();
            self.assignments_changed
                .send_modify(|journal| journal.note_withdrawal(&key));
        }
        self.assignments_changed
            .send_modify(|journal| journal.note_change(&key));
        self.statuses_changed.send_replace(());
        entry
    }

    /// Reports the bad items of a daemon's message.
    pub fn note_skipped(&self, node: &NodeName, skipped: Skipped) {
        self.skipped_items.inc_by(skipped.0.len() as u64);
        skipped
            .0
            .iter()
            .for_each(|error| tracing::warn!(%node, "skipping {error}"));
    }

    pub fn remove_model(&self, key: &ModelKey) {
        if let Some(entry) = self.models.lock().unwrap().remove(key) {
            entry.stop.cancel();
            self.assignments_changed
                .send_modify(|journal| journal.note_withdrawal(key));
            self.statuses_changed.send_replace(());
        }
    }

    pub fn entry(&self, key: &ModelKey) -> Result<Arc<Entry>> {
        let missing = || {
            Error::new(
                Reason::ModelNotFound,
                format!("there is no model {key}; list the models, or assign it"),
            )
        };
        self.models
            .lock()
            .unwrap()
            .get(key)
            .cloned()
            .ok_or_else(missing)
    }

    /// Sorted by namespace and name.
    pub fn models(&self) -> Vec<Arc<Shown>> {
        self.models
            .lock()
            .unwrap()
            .values()
            .map(|entry| entry.shown())
            .collect()
    }

    /// Of all models, unless `only` names some.
    pub fn desired(&self, node: &NodeName, group: &Name, only: Option<&[ModelKey]>) -> Desired {
        let some = |keys: &[ModelKey]| {
            keys.iter()
                .filter_map(|key| Some(self.entry(key).ok()?.shown()))
                .collect()
        };
        let models = only.map_or_else(|| self.models(), some);
        let models = models
            .into_iter()
            .filter_map(|it| it.demand().for_node(&it.assignment, node, group));
        Desired {
            epoch: self.epoch,
            models: models.collect(),
        }
    }

    pub fn in_use(&self, node: &NodeName) -> Option<InUse> {
        Some(
            self.in_use
                .lock()
                .unwrap()
                .as_ref()?
                .get(node)
                .cloned()
                .unwrap_or_default(),
        )
    }

    /// Daemons take this for the whole truth, and remove what it leaves out.
    pub fn set_in_use(&self, now: HashMap<NodeName, InUse>) {
        let mut in_use = self.in_use.lock().unwrap();
        if in_use.as_ref() != Some(&now) {
            *in_use = Some(now);
            self.assignments_changed.send_modify(|_| ());
        }
    }

    pub fn passport_version(&self) -> String {
        self.passport_version.lock().unwrap().clone()
    }

    pub fn set_passport_version(&self, version: &str) {
        if std::mem::replace(&mut *self.passport_version.lock().unwrap(), version.into()) != version
        {
            self.assignments_changed.send_modify(|_| ());
        }
    }

    /// Waits until this version of the model has resolved or failed to, and returns how it stands then or at the limit.
    pub async fn settled(&self, model: &Model, limit: Duration) -> Option<Arc<Shown>> {
        let mut changes = self.statuses_changed.subscribe();
        let find = || {
            self.entry(&model.key)
                .ok()
                .map(|entry| entry.shown())
                .filter(|it| it.model.uid == model.uid)
        };
        let is_settled = |shown: Arc<Shown>| {
            shown.status.observed_generation >= model.generation
                && shown.model.refresh == model.refresh
                && (shown.status.rollout.answers(&shown.model) || shown.assignment.error.is_some())
        };
        let waiting =
            async { while !find().is_some_and(is_settled) && changes.changed().await.is_ok() {} };
        self.shutdown
            .run_until_cancelled(tokio::time::timeout(limit, waiting))
            .await;
        find()
    }
}
