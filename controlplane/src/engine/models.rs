//! The table of models, and the signals by which streams and watchers learn of changes to it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use modelcache_manifest::{Error, ModelKey, NodeName, PinId, Reason, Result, Route};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    change_log::ChangeLog,
    entry::{ModelEntry, ModelSnapshot},
};
use crate::model::Model;

pub struct Models {
    entries: Mutex<BTreeMap<ModelKey, Arc<ModelEntry>>>,
    /// It also fires when the pods' mounts or the nodes' credentials change.
    pub assignments_changed: watch::Sender<ChangeLog>,
    pub statuses_changed: watch::Sender<()>,
    /// It also fires when an origin is paused.
    pub routes_changed: watch::Sender<()>,
    shutdown: CancellationToken,
}

impl Models {
    pub(super) fn new(shutdown: CancellationToken) -> Self {
        Self {
            entries: Mutex::default(),
            assignments_changed: watch::Sender::default(),
            statuses_changed: watch::Sender::new(()),
            routes_changed: watch::Sender::new(()),
            shutdown,
        }
    }

    pub fn get(&self, key: &ModelKey) -> Result<Arc<ModelEntry>> {
        self.entries
            .lock()
            .unwrap()
            .get(key)
            .cloned()
            .ok_or_else(|| {
                Error::new(
                    Reason::ModelNotFound,
                    format!("there is no model {key}; list the models, or assign it"),
                )
            })
    }

    /// They are sorted by namespace and name.
    pub fn snapshots(&self) -> Vec<Arc<ModelSnapshot>> {
        self.entries
            .lock()
            .unwrap()
            .values()
            .map(|entry| entry.snapshot())
            .collect()
    }

    pub(super) fn entries(&self) -> Vec<Arc<ModelEntry>> {
        self.entries.lock().unwrap().values().cloned().collect()
    }

    /// Adds an entry. The task of an earlier one with the same key is stopped.
    pub(super) fn insert(&self, snapshot: ModelSnapshot) -> Arc<ModelEntry> {
        let key = snapshot.model.key.clone();
        let entry = Arc::new(ModelEntry::new(snapshot, self.shutdown.child_token()));
        let mut entries = self.entries.lock().unwrap();
        if let Some(replaced) = entries.insert(key.clone(), entry.clone()) {
            replaced.stop.cancel();
            self.assignments_changed
                .send_modify(|log| log.note_withdrawal(&key));
        }
        self.assignments_changed
            .send_modify(|log| log.note_change(&key));
        self.statuses_changed.send_replace(());
        entry
    }

    pub fn remove(&self, key: &ModelKey) {
        if let Some(entry) = self.entries.lock().unwrap().remove(key) {
            entry.stop.cancel();
            self.assignments_changed
                .send_modify(|log| log.note_withdrawal(key));
            self.statuses_changed.send_replace(());
        }
    }

    /// Replaces an entry's snapshot, and signals what has changed.
    pub(super) fn update(&self, entry: &ModelEntry, snapshot: ModelSnapshot) {
        let new = Arc::new(snapshot);
        let old = entry.replace_snapshot(new.clone());
        let key = &new.model.key;
        let has_lost_a_group = old
            .placement
            .groups
            .keys()
            .any(|group| !new.placement.groups.contains_key(group));
        if has_lost_a_group {
            self.assignments_changed
                .send_modify(|log| log.note_withdrawal(key));
        } else if old.assignment != new.assignment || old.demand() != new.demand() {
            self.assignments_changed
                .send_modify(|log| log.note_change(key));
        }
        if old != new {
            self.statuses_changed.send_replace(());
        }
    }

    pub(super) fn wake_all(&self) {
        for entry in self.entries.lock().unwrap().values() {
            entry.wake.notify_one();
        }
    }

    /// Makes every daemon's stream look for news, though no assignment has changed.
    pub(super) fn wake_streams(&self) {
        self.assignments_changed.send_modify(|_| ());
    }

    /// A node also has a route for each revision of which it lends a file.
    pub fn routes_of(&self, node: &NodeName) -> BTreeMap<(ModelKey, PinId), Route> {
        let mut found = BTreeMap::new();
        let mut lent = Vec::new();
        for (key, entry) in self.entries.lock().unwrap().iter() {
            for (pin, routed) in entry.routes().iter() {
                if let Some(route) = routed.routes.get(node) {
                    found.insert((key.clone(), *pin), route.clone());
                }
                let loans = routed.loans.iter();
                lent.extend(loans.filter(|(_, loan)| loan.lender.node == *node).cloned());
            }
        }
        for (borrower, loan) in lent {
            let route: &mut Route = found.entry((loan.model, loan.pin)).or_default();
            route.borrowers.insert((borrower, loan.lent_file));
        }
        found
    }

    /// Waits until this version of the model has resolved or has failed to, for at most `limit`.
    /// Returns the model's snapshot at that time.
    pub async fn wait_for_resolution(
        &self,
        model: &Model,
        limit: Duration,
    ) -> Option<Arc<ModelSnapshot>> {
        let mut changes = self.statuses_changed.subscribe();
        let find = || {
            let snapshot = self.get(&model.key).ok()?.snapshot();
            Some(snapshot).filter(|snapshot| snapshot.model.uid == model.uid)
        };
        let has_outcome = |snapshot: Arc<ModelSnapshot>| {
            snapshot.status.observed_generation >= model.generation
                && snapshot.model.refresh == model.refresh
                && (snapshot.status.rollout.is_resolved_for(&snapshot.model)
                    || snapshot.assignment.error.is_some())
        };
        let waiting = async {
            while !find().is_some_and(has_outcome) {
                let _ = changes.changed().await;
            }
        };
        self.shutdown
            .run_until_cancelled(tokio::time::timeout(limit, waiting))
            .await;
        find()
    }
}
