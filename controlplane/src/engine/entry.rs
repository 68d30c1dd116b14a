//! One model in the engine: what its task is told, and what that task shows to others.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use modelcache_manifest::{Assignment, Name, NodeName, PinId, Result, SealId};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::{router::Routed, uploads::Grants};
use crate::{
    model::{Model, Status},
    policy::{
        assignment::Demand,
        loans::LargeFiles,
        placement::Placement,
        rollout::{Resolution, Sealed},
        verdicts,
    },
    storage::Manifest,
};

/// A model as callers and daemons see it. Its revisions were stored before they got here.
#[derive(Clone, PartialEq)]
pub struct ModelSnapshot {
    pub model: Model,
    pub placement: Placement,
    pub status: Status,
    /// The part of the assignment that is the same for every node.
    pub assignment: Assignment,
}

impl ModelSnapshot {
    /// Whether this is that very model, and not frozen.
    pub fn is_running(&self, model: &Model) -> bool {
        self.model.uid == model.uid && !self.assignment.is_frozen
    }

    /// Fails for a frozen model.
    pub fn check_readable(&self) -> Result<()> {
        match &self.assignment.error {
            Some(error) if self.assignment.is_frozen => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Whether the model's writer runs, or may have to.
    pub fn needs_writer(&self) -> bool {
        let is_everywhere = self.status.ready_nodes == self.status.desired_nodes;
        self.model.spec.writer.is_some() && (self.assignment.writing.is_some() || !is_everywhere)
    }

    /// The manifests that nodes may ask for: those of the current revisions, and of the replaced
    /// ones that pods mount.
    pub fn manifests(&self) -> Vec<Manifest> {
        let mut manifests = Vec::new();
        for revision in self.assignment.all_revisions() {
            manifests.push(Manifest::Pin(revision.pin));
            manifests.extend(revision.seal.map(|_| Manifest::Seal(revision.pin)));
        }
        manifests
    }

    pub fn demand(&self) -> Demand<'_> {
        Demand {
            model: &self.model,
            placement: &self.placement,
            rollout: &self.status.rollout,
            holders: &self.status.holders,
        }
    }

    /// It is `None` for a node outside the model's groups.
    pub fn assignment_for(&self, node: &NodeName, group: &Name) -> Option<Assignment> {
        self.demand().for_node(&self.assignment, node, group)
    }
}

/// What others tell the model's task.
#[derive(Clone)]
pub(super) struct Inputs {
    pub model: Model,
    pub placement: Placement,
    /// The seals that are stored, but may not be in the rollout yet.
    pub seals: HashMap<PinId, Sealed>,
    /// It grows whenever a failure is worth retrying at once.
    pub retries: u64,
}

/// A revision that a node has received, and whose pin and seal are stored.
pub(super) struct Uploaded {
    pub resolution: Resolution,
    pub receiver: NodeName,
}

pub struct ModelEntry {
    inputs: Mutex<Inputs>,
    snapshot: Mutex<Arc<ModelSnapshot>>,
    routes: Mutex<Arc<HashMap<PinId, Routed>>>,
    /// The pins and seals that have lately been read from the storage.
    pub(super) manifests: Arc<tokio::sync::Mutex<HashMap<Manifest, Arc<[u8]>>>>,
    /// It is held while the stored manifests are checked.
    pub(super) mending: Arc<tokio::sync::Mutex<()>>,
    pub(super) failed_searches: std::sync::Mutex<HashMap<Manifest, super::recovery::FailedSearch>>,
    pub(super) grants: Mutex<Grants>,
    /// It is held from storing an upload's manifests until it is in the status.
    pub(super) committing: tokio::sync::Mutex<()>,
    uploaded: Mutex<Option<Uploaded>>,
    /// The revisions for which there is new evidence.
    to_judge: Mutex<Vec<PinId>>,
    /// Whether the storage seems to have lost the status.
    pub(super) is_status_lost: AtomicBool,
    /// What other revisions may borrow of each pin, as far as that has been asked.
    pub(super) large_files: Mutex<HashMap<PinId, Arc<LargeFiles>>>,
    /// The value of `retries` for the last attempt to resolve whose outcome is in the snapshot.
    pub(super) attempted: watch::Sender<u64>,
    pub(super) wake: Notify,
    /// It wakes the task too, but less urgently.
    pub(super) members_changed: Notify,
    pub(super) stop: CancellationToken,
}

impl ModelEntry {
    pub(super) fn new(snapshot: ModelSnapshot, stop: CancellationToken) -> Self {
        let inputs = Inputs {
            model: snapshot.model.clone(),
            placement: snapshot.placement.clone(),
            seals: HashMap::new(),
            retries: 0,
        };
        Self {
            inputs: Mutex::new(inputs),
            snapshot: Mutex::new(Arc::new(snapshot)),
            routes: Mutex::default(),
            manifests: Arc::default(),
            mending: Arc::default(),
            failed_searches: Default::default(),
            grants: Mutex::default(),
            committing: Default::default(),
            uploaded: Mutex::default(),
            to_judge: Mutex::default(),
            is_status_lost: AtomicBool::new(false),
            large_files: Mutex::default(),
            attempted: watch::Sender::new(0),
            wake: Notify::new(),
            members_changed: Notify::new(),
            stop,
        }
    }

    pub fn snapshot(&self) -> Arc<ModelSnapshot> {
        self.snapshot.lock().unwrap().clone()
    }

    pub(super) fn set_snapshot(&self, snapshot: Arc<ModelSnapshot>) {
        *self.snapshot.lock().unwrap() = snapshot;
    }

    pub(super) fn routes(&self) -> Arc<HashMap<PinId, Routed>> {
        self.routes.lock().unwrap().clone()
    }

    /// It is present while the revision has routes.
    pub(super) fn turn(&self, pin: PinId) -> Option<u64> {
        Some(self.routes().get(&pin)?.turn)
    }

    /// Returns the previous routes.
    pub(super) fn replace_routes(
        &self,
        routes: Arc<HashMap<PinId, Routed>>,
    ) -> Arc<HashMap<PinId, Routed>> {
        std::mem::replace(&mut self.routes.lock().unwrap(), routes)
    }

    pub(super) fn inputs(&self) -> Inputs {
        self.inputs.lock().unwrap().clone()
    }

    pub(super) fn set_spec(&self, model: Model, placement: Placement) {
        let mut inputs = self.inputs.lock().unwrap();
        if inputs.model != model || inputs.placement != placement {
            // What a policy has refused may pass now.
            if !verdicts::enforced(&inputs.placement).eq(verdicts::enforced(&placement)) {
                inputs.retries += 1;
            }
            inputs.model = model;
            inputs.placement = placement;
            self.wake.notify_one();
        }
    }

    /// The id of the revision's seal, if one has been stored.
    pub(super) fn committed_seal(&self, pin: PinId) -> Option<SealId> {
        let in_rollout = self
            .snapshot()
            .status
            .rollout
            .revision(pin)
            .and_then(|revision| revision.seal);
        in_rollout.or_else(|| Some(self.inputs.lock().unwrap().seals.get(&pin)?.id))
    }

    /// Has the status stored again, unless it has only just been.
    pub fn note_lost_status(&self) {
        self.is_status_lost.store(true, Relaxed);
        self.wake.notify_one();
    }

    pub(super) fn add_seal(&self, pin: PinId, sealed: Sealed) {
        self.inputs.lock().unwrap().seals.insert(pin, sealed);
        self.wake.notify_one();
    }

    pub(super) fn remove_seal(&self, pin: PinId) {
        self.inputs.lock().unwrap().seals.remove(&pin);
    }

    /// The nodes that have failed to get this revision before try again at once.
    pub(super) fn deliver_upload(&self, uploaded: Uploaded) {
        *self.uploaded.lock().unwrap() = Some(uploaded);
        self.retry_now();
    }

    pub(super) fn take_upload(&self) -> Option<Uploaded> {
        self.uploaded.lock().unwrap().take()
    }

    pub(super) fn judge_again(&self, pin: PinId) {
        self.to_judge.lock().unwrap().push(pin);
        self.wake.notify_one();
    }

    pub(super) fn take_revisions_to_judge(&self) -> Vec<PinId> {
        std::mem::take(&mut self.to_judge.lock().unwrap())
    }

    pub fn retry_now(&self) {
        self.inputs.lock().unwrap().retries += 1;
        self.wake.notify_one();
    }

    /// Tries to resolve the source now, and returns the outcome. Callers that come while the
    /// attempt is under way share it.
    pub async fn resolve_again(&self) -> Result<()> {
        self.snapshot().check_readable()?;
        let mut attempted = self.attempted.subscribe();
        let wanted = *attempted.borrow() + 1;
        {
            let mut inputs = self.inputs.lock().unwrap();
            inputs.retries = inputs.retries.max(wanted);
        }
        self.wake.notify_one();

        self.stop
            .run_until_cancelled(attempted.wait_for(|retries| *retries >= wanted))
            .await;
        self.snapshot().assignment.error.clone().map_or(Ok(()), Err)
    }
}
