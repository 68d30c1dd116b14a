//! Holds the models and nodes that a backend reports, and applies the policy to each model.
//!
//! | Part | Owns |
//! | --- | --- |
//! | [`models`] | An [`entry`] for each model, and the indexes by group and by routed node |
//! | [`nodes`] | The nodes, their daemons' connections, and their last reports |
//! | [`outbox`] | What each connected daemon has yet to be told |
//! | [`manifests`] | Storing pins and seals. `recovery` finds lost ones again |
//! | `sources` | Resolving a source, at its origin or to an upload |
//! | `review`, `judge` | Holding revisions to their ModelPolicies: new ones, and the stored ones |
//! | [`uploads`] | The grants for uploads, and committing those |
//! | [`unknown`] | The nodes' copies that a lost state has forgotten |
//! | `lending` | The order in which revisions got their routes, by which they borrow files |
//! | [`hub`] | The answers and the files that the daemons' Hub endpoints share |
//! | [`admin_ops`] | Admins' requests that daemons have not answered yet |
//!
//! Each model has one task, `model_reconciler`. Only that task changes the model's snapshot and its
//! routes. Others change the entry's inputs, and wake the task.
//!
//! # Lock order
//!
//! An entry's turn to commit an upload, and then its manifests. Both are held across calls to the
//! storage. Then the turns of `lending`.
//! Then the table of models, and then one of an entry's other locks, the outboxes or a [`feed`]. No
//! lock is taken while the table of nodes is held. That table may be read under the directory of
//! [`hub`].
//!
//! # What a crash can lose
//!
//! Routes, reports, and up to three seconds of progress in a status. A revision is stored before it
//! is in a snapshot, so no daemon hears of one that a new leader would not know.

pub mod admin_ops;
pub mod entry;
pub mod feed;
pub mod hub;
mod judge;
mod lending;
pub mod manifests;
mod model_reconciler;
pub mod models;
pub mod nodes;
pub mod outbox;
mod recovery;
pub mod replicas;
mod resolver;
mod review;
mod router;
mod sources;
pub mod unknown;
pub mod uploads;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use modelcache_manifest::{
    Assignment, Contents, InUse, ModelKey, Name, NodeName, PinId, Result, Supply,
};
use modelcache_origin::Origins;
use modelcache_proto::Skipped;
use prometheus_client::metrics::counter::Counter;
use tokio::sync::broadcast::error::RecvError;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::{
    admin_ops::AdminOps,
    entry::{ModelEntry, ModelSnapshot},
    lending::Lending,
    manifests::Manifests,
    model_reconciler::ModelReconciler,
    models::Models,
    nodes::Nodes,
    outbox::Outboxes,
    recovery::Recovery,
    router::Router,
    sources::Sources,
    unknown::UnknownCopies,
};
use crate::{
    model::{Model, Status, Unreadable},
    policy,
    policy::{assignment, placement::Placement, scope::ScopedPolicy, status},
    storage::Storage,
};

/// A node that falls back to the origin reports that, and asks for credentials, at the same moment.
/// So its request waits this long for the report.
const FALLBACK_REPORT_WAIT: Duration = Duration::from_secs(5);
const FALLBACK_POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Engine {
    pub models: Arc<Models>,
    pub nodes: Arc<Nodes>,
    pub outboxes: Arc<Outboxes>,
    pub manifests: Arc<Manifests>,
    pub admin_ops: Arc<AdminOps>,
    pub unknown_copies: UnknownCopies,
    pub origins: Origins,
    pub shutdown: CancellationToken,
    pub skipped_items: Counter,
    lending: Arc<Lending>,
    sources: Arc<Sources>,
    pub epoch: u64,
    /// It changes when daemons need new certificates.
    credentials_version: Mutex<String>,
    /// What each node's pods mount. It is `None` for a backend without pods.
    in_use: Mutex<Option<HashMap<NodeName, InUse>>>,
    /// All ModelPolicies. It is `None` until the backend has read them.
    pub policies: Mutex<Option<Vec<ScopedPolicy>>>,
}

impl Engine {
    /// Fails if an enforced policy refuses what a node has unpacked, or what a writer has written.
    pub async fn approve_contents(
        &self,
        entry: &ModelEntry,
        pin: PinId,
        contents: Contents,
    ) -> Result<()> {
        self.sources.approve_contents(entry, pin, contents).await
    }

    pub fn new(
        epoch: u64,
        storage: Arc<dyn Storage>,
        origins: Origins,
        shutdown: CancellationToken,
    ) -> Arc<Self> {
        let outboxes = Arc::<Outboxes>::default();
        let models = Arc::new(Models::new(outboxes.clone(), shutdown.clone()));
        let nodes = Arc::new(Nodes::new(models.clone(), shutdown.clone()));

        // An origin's pause goes to the daemons together with their routes.
        let mut throttling_events = origins.throttling_events();
        let all_nodes = outboxes.clone();
        tokio::spawn(shutdown.clone().run_until_cancelled_owned(async move {
            while throttling_events.recv().await != Err(RecvError::Closed) {
                all_nodes.post_to_all(|pending| pending.has_directions = true);
            }
        }));

        let admin_ops = Arc::new(AdminOps::new(nodes.clone()));
        let recovery = Recovery {
            storage: storage.clone(),
            origins: origins.clone(),
            nodes: nodes.clone(),
            admin_ops: admin_ops.clone(),
        };
        let manifests = Arc::new(Manifests::new(storage.clone(), recovery));
        Arc::new(Self {
            sources: Arc::new(Sources {
                storage,
                origins: origins.clone(),
                manifests: manifests.clone(),
                models: models.clone(),
                nodes: nodes.clone(),
                admin_ops: admin_ops.clone(),
            }),
            lending: Arc::new(Lending::new(
                models.clone(),
                nodes.clone(),
                manifests.clone(),
            )),
            manifests,
            admin_ops,
            unknown_copies: UnknownCopies::new(outboxes.clone()),
            models,
            nodes,
            outboxes,
            origins,
            shutdown,
            skipped_items: Counter::default(),
            epoch,
            credentials_version: Mutex::default(),
            in_use: Mutex::default(),
            policies: Mutex::default(),
        })
    }

    /// Adds or updates a model. `stored_status` is called only for a model that is new to the
    /// engine, since after that the engine's own status is the newer one.
    ///
    /// A backend must not make two calls for one model at once, here or to [`Self::freeze_model`].
    pub fn put_model(
        &self,
        model: Model,
        placement: Placement,
        stored_status: impl FnOnce() -> Status,
    ) {
        if let Ok(entry) = self.models.get(&model.key)
            && entry.snapshot().is_running(&model)
        {
            entry.set_spec(model, placement);
            return;
        }

        let stored = stored_status();
        let assignment = Assignment {
            protected: policy::uploads::protected(&model.spec, &stored.rollout, &[]),
            ..assignment::common(&model, &stored.rollout, &placement, None, 0)
        };
        let with_former =
            policy::uploads::with_former_groups(placement.clone(), &model, &stored.rollout);
        let is_new = stored.conditions.is_empty();
        let status = if is_new {
            status::unresolved(&model, &stored, None, SystemTime::now())
        } else {
            stored.clone()
        };
        let span = tracing::error_span!(parent: None, "model", model = %model.key);
        let entry = self.models.insert(ModelSnapshot {
            model: model.clone(),
            placement: with_former,
            status,
            assignment,
        });
        entry.set_spec(model, placement);

        let stop = entry.stop.clone();
        let reconciler = ModelReconciler::new(
            entry,
            stored,
            self.sources.clone(),
            Router::new(self.models.clone(), self.lending.clone()),
        );
        tokio::spawn(stop.run_until_cancelled_owned(reconciler.run().instrument(span)));
    }

    /// Adds a model whose stored rollout cannot be read. It gets no task, so nothing of it is
    /// resolved, stored or removed, until [`Self::put_model`] is called for it.
    pub fn freeze_model(&self, model: Model, placement: Placement, unreadable: &Unreadable) {
        let known = self
            .models
            .get(&model.key)
            .ok()
            .map(|entry| entry.snapshot());
        let known =
            known.filter(|known| known.model.uid == model.uid && known.assignment.is_frozen);
        if known.is_none() {
            let error = &unreadable.error;
            tracing::error!(model = %model.key, reason = %error.reason, "{error}");
        }

        let previous = known
            .as_ref()
            .map(|known| known.status.clone())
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
            is_for_everyone: placement.is_for_everyone,
            // Only the rollout would tell that it has never had any.
            has_credentials: true,
            ..Placement::default()
        };
        let assignment = assignment::frozen(&model, &placement, unreadable);
        let snapshot = ModelSnapshot {
            model,
            placement,
            status,
            assignment,
        };
        if known.as_deref() != Some(&snapshot) {
            self.models.insert(snapshot);
        }
    }

    /// It is `None` if the model is not assigned to the node.
    pub fn assignment(
        &self,
        model: &ModelKey,
        node: &NodeName,
        group: &Name,
    ) -> Option<Assignment> {
        let kept = self.unknown_copies.assignment(node, model);
        kept.or_else(|| self.models.snapshot(model)?.assignment_for(node, group))
    }

    pub fn in_use(&self, node: &NodeName) -> Option<InUse> {
        let by_node = self.in_use.lock().unwrap();
        Some(by_node.as_ref()?.get(node).cloned().unwrap_or_default())
    }

    /// Says that pods mount the nodes' folders. From then on, a node for which
    /// [`Self::set_in_use`] has not been called has no mounts.
    pub fn track_mounts(&self) {
        self.in_use.lock().unwrap().get_or_insert_default();
    }

    /// It must be complete, since the daemon may remove any folder that it leaves out.
    pub fn set_in_use(&self, node: &NodeName, in_use: InUse) {
        let mut guard = self.in_use.lock().unwrap();
        let by_node = guard.get_or_insert_default();
        if *by_node.get(node).unwrap_or(&InUse::new()) == in_use {
            return;
        }
        if in_use.is_empty() {
            by_node.remove(node);
        } else {
            by_node.insert(node.clone(), in_use);
        }
        drop(guard);
        self.outboxes
            .post(node, |pending| pending.has_node_state = true);
    }

    pub fn credentials_version(&self) -> String {
        self.credentials_version.lock().unwrap().clone()
    }

    pub fn set_credentials_version(&self, version: &str) {
        let previous = std::mem::replace(
            &mut *self.credentials_version.lock().unwrap(),
            version.into(),
        );
        if previous != version {
            self.outboxes
                .post_to_all(|pending| pending.has_node_state = true);
        }
    }

    /// Counts and logs the malformed items of a daemon's message.
    pub fn note_skipped(&self, node: &NodeName, skipped: Skipped) {
        for error in skipped.0 {
            self.skipped_items.inc();
            tracing::warn!(%node, "skipping {error}");
        }
    }

    /// Whether a node may have a model's credentials. It may while it reads that revision's origin,
    /// or while it checks its origins for an admin.
    pub async fn may_read_origin(&self, node: &NodeName, entry: &ModelEntry, pin: PinId) -> bool {
        let until_allowed = async {
            while !self.admin_ops.is_diagnosing(node) && !self.reads_origin(node, entry, pin) {
                tokio::time::sleep(FALLBACK_POLL_INTERVAL).await;
            }
        };
        tokio::time::timeout(FALLBACK_REPORT_WAIT, until_allowed)
            .await
            .is_ok()
    }

    fn reads_origin(&self, name: &NodeName, entry: &ModelEntry, pin: PinId) -> bool {
        let routes = entry.routes();
        if let Some(route) = routes.get(&pin).and_then(|routed| routed.routes.get(name))
            && route
                .supplies
                .iter()
                .any(|supply| !matches!(supply, Supply::Peers(_)))
        {
            return true;
        }
        let Some(node) = self.nodes.get(name) else {
            return false;
        };
        let mut replicas = node.replicas.of(&entry.snapshot().model.key).iter();
        replicas.any(|replica| replica.pin == pin && replica.fetch.is_some() && replica.is_fallback)
    }
}
