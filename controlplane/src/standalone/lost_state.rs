//! Notices that the state folder has lost something, and mends it or protects the nodes from it.
//!
//! While the control plane runs, a lost file is written again from memory. What was lost before it
//! started shows only when a daemon connects with a copy that the state does not know.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use modelcache_manifest::{ModelKey, NodeName, PinId, ReplicaState, Result};

use super::Standalone;
use crate::engine::{
    Engine,
    unknown::{Copies, state_lost},
};

const REVIEW_INTERVAL: Duration = Duration::from_millis(250);
const MIN_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A check reads two files of each model.
const CHECK_INTERVAL_PER_MODEL: Duration = Duration::from_millis(10);

impl Standalone {
    /// Keeps the node's copies that the state knows neither as current nor as removed.
    pub(super) fn keep_unknown_copies(&self, engine: &Engine, node: &NodeName) {
        let replicas = engine
            .nodes
            .get(node)
            .map(|node| node.replicas)
            .unwrap_or_default();
        let mut copies = Copies::new();
        for replica in replicas.all() {
            if replica.state == ReplicaState::Ready || replica.damage.is_some() {
                copies
                    .entry(replica.key.clone())
                    .or_default()
                    .push(replica.pin);
            }
        }
        copies.retain(|model, pins| self.has_unknown_revision(engine, model, pins));
        if !copies.is_empty() {
            let error = state_lost(copies.keys());
            tracing::error!(%node, reason = %error.reason, "{error}");
        }
        engine.unknown_copies.set(node, copies);
    }

    fn has_unknown_revision(&self, engine: &Engine, model: &ModelKey, pins: &[PinId]) -> bool {
        let snapshot = engine.models.snapshot(model);
        if let Some(snapshot) = &snapshot {
            // An admin who has assigned the model since the start has said what it should be.
            let is_decided = self.assigned_since_start.lock().unwrap().get(model)
                == Some(&snapshot.model)
                && snapshot.status.rollout.is_resolved_for(&snapshot.model);
            if is_decided || snapshot.assignment.is_frozen {
                return false;
            }
        }
        let is_current = |pin| {
            snapshot
                .as_ref()
                .is_some_and(|it| it.status.rollout.revision(pin).is_some())
        };
        let retired = self.retired.lock().unwrap();
        pins.iter()
            .any(|pin| !is_current(*pin) && !retired.contains(model, *pin))
    }

    /// Releases the copies that have become known, or that an admin has decided on.
    pub(super) async fn review_unknown_copies(self: Arc<Self>, engine: Arc<Engine>) {
        loop {
            tokio::time::sleep(REVIEW_INTERVAL).await;
            for (node, copies) in engine.unknown_copies.all() {
                let is_gone = engine.nodes.get(&node).is_none();
                for (model, pins) in copies {
                    if is_gone || !self.has_unknown_revision(&engine, &model, &pins) {
                        engine.unknown_copies.release(&node, &model);
                    }
                }
            }
        }
    }

    /// Drops every unknown copy, and returns their models.
    pub(super) async fn retire_unknown_copies(&self, engine: &Engine) -> Vec<ModelKey> {
        let unknown = engine.unknown_copies.all();
        let copies = unknown.values().flatten();
        let revisions = copies
            .clone()
            .flat_map(|(model, pins)| pins.iter().map(|pin| (model.clone(), *pin)));
        self.set_retired(revisions.collect(), true).await;
        for (node, copies) in &unknown {
            for model in copies.keys() {
                engine.unknown_copies.release(node, model);
            }
        }
        let models: BTreeSet<_> = copies.map(|(model, _)| model.clone()).collect();
        models.into_iter().collect()
    }

    /// A failure to store this is only logged, since a model must be removable on a full disk.
    pub(super) async fn set_retired(&self, revisions: Vec<(ModelKey, PinId)>, is_retired: bool) {
        let lines: String = {
            let mut retired = self.retired.lock().unwrap();
            let changes = revisions.into_iter();
            changes
                .filter_map(|revision| retired.set(revision, is_retired))
                .collect()
        };
        if !lines.is_empty()
            && let Err(error) = self
                .with_folder(move |folder| folder.append_retired(&lines))
                .await
        {
            tracing::warn!("a restart would forget that a revision was removed: {error}");
        }
    }

    pub(super) async fn mend_periodically(self: Arc<Self>, engine: Arc<Engine>) {
        let mut last_error = None;
        loop {
            let models = self.models.lock().await.len() as u32;
            tokio::time::sleep(MIN_CHECK_INTERVAL.max(CHECK_INTERVAL_PER_MODEL * models)).await;
            let error = self.mend(&engine).await.err();
            if let Some(error) = error
                .as_ref()
                .filter(|error| last_error.as_ref() != Some(*error))
            {
                tracing::warn!("the state folder could not be checked, or not be mended: {error}");
            }
            last_error = error;
        }
    }

    async fn mend(&self, engine: &Engine) -> Result<()> {
        if self.with_folder(|folder| folder.mend_header()).await? {
            let log = self.retired.lock().unwrap().to_log();
            self.with_folder(move |folder| folder.save_retired(&log))
                .await?;
        }
        let mut saved_nodes = self.saved_nodes.lock().await;
        *saved_nodes = self.with_folder(|folder| folder.nodes()).await?;
        drop(saved_nodes);
        self.save_nodes(engine).await;

        let mut outcome = Ok(());
        for entry in engine.models.entries() {
            let snapshot = entry.snapshot();
            // The lock keeps the model from being changed or removed meanwhile.
            let models = self.models.lock().await;
            let model = models.get(&snapshot.model.key).cloned();
            let Some(model) = model.filter(|_| !snapshot.assignment.is_frozen) else {
                continue;
            };
            let manifests = snapshot.manifests();
            let losses = self
                .with_folder(move |folder| folder.mend_model(&model, &manifests))
                .await;
            let Ok(losses) = losses.map_err(|error| outcome = Err(error)) else {
                continue;
            };
            if losses.has_lost_status {
                entry.note_lost_status();
            }
            if losses.has_lost_manifest {
                engine.manifests.mend(entry);
            }
        }
        outcome
    }
}
