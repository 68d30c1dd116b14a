//! Tells the engine of each CachedModel and ClusterCachedModel, and gathers the plans for their
//! claims and writers. The engine itself writes a model's status.
//!
//! A write that the API server refuses is shown in the status after the next round.

pub mod collection;
mod frozen;
pub mod placement;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use kube::Client;
use modelcache_manifest::{Collection, ModelKey};

use self::{collection::SharedClaims, placement::Placer};
use super::{
    Work,
    claims::{
        plan::ClaimPlanner,
        pod_checks::{self, PodChecks},
    },
    gc,
    keys::Key,
    writer::{plan::WriterModel, secrets::WriterSecrets},
};
use crate::{
    engine::Engine,
    kubernetes::{
        apply::Applier, cluster::view::ClusterView, crds::model::AnyModel, settings::Settings,
        storage,
    },
    model::{Model, Run},
    policy::{placement::Placement, writer::WriterFacts},
};

/// A writer's run depends on how long things have lasted, and on a Secret, which is not watched.
const WRITER_INTERVAL: Duration = Duration::from_secs(1);

const LOST_STATUS_INTERVAL: Duration = Duration::from_secs(4);
const LOST_MANIFEST_INTERVAL: Duration = Duration::from_secs(10);

pub struct ModelController {
    pub pod_checks: PodChecks,
    engine: Arc<Engine>,
    applier: Arc<Applier>,
    secrets: WriterSecrets,
    /// For each model that has any, the ids of the writers' runs whose objects must stay.
    active_runs: HashMap<ModelKey, Vec<String>>,
    /// The claims of each collection that has members.
    collections: HashMap<ModelKey, SharedClaims>,
}

/// One round of one model.
#[derive(Default)]
struct Round {
    work: Work,
    active_runs: Vec<String>,
}

impl ModelController {
    pub fn new(
        client: &Client,
        settings: &Settings,
        engine: Arc<Engine>,
        applier: Arc<Applier>,
    ) -> Self {
        Self {
            pod_checks: PodChecks::new(client.clone()),
            engine,
            applier,
            secrets: WriterSecrets::new(client.clone(), settings.clone()),
            active_runs: HashMap::new(),
            collections: HashMap::new(),
        }
    }

    pub fn active_runs(&self) -> HashSet<String> {
        self.active_runs.values().flatten().cloned().collect()
    }

    /// Adds, updates or removes the engine's model, and returns what it needs of the cluster.
    pub fn plan(&mut self, key: &ModelKey, view: &ClusterView) -> Work {
        let mut round = Round::default();
        round.work.garbage = gc::plan::unused_manifests(key, view);

        let object = view.cluster.model(key);
        let object = object.filter(|object| object.metadata.deletion_timestamp.is_none());
        match object.and_then(|object| Some((object, object.model().ok()?))) {
            Some((object, model)) => self.plan_model(object, model, view, &mut round),
            None => {
                self.engine.models.remove(key);
                if collection::of_key(key, view.cluster).is_none() {
                    self.plan_no_claims(key, view, &mut round.work);
                }
            }
        }
        self.plan_collection(key, view, &mut round.work);

        let snapshot = self.engine.models.snapshot(key);
        match snapshot.filter(|snapshot| snapshot.needs_writer()) {
            Some(snapshot) => {
                round
                    .work
                    .calls
                    .extend(self.secrets.refresh(&snapshot.model));
                round.work.requeue_within(WRITER_INTERVAL);
            }
            None => self.secrets.forget(key),
        }

        if self.active_runs.remove(key).unwrap_or_default() != round.active_runs {
            round.work.next_keys.push(Key::Jobs);
        }
        if !round.active_runs.is_empty() {
            self.active_runs.insert(key.clone(), round.active_runs);
        }
        round.work
    }

    fn plan_model(
        &mut self,
        object: AnyModel,
        model: Model,
        view: &ClusterView,
        round: &mut Round,
    ) {
        let mut placement = Placer::new(view).place(object, &model);
        match model.collection() {
            Ok(Some(collection)) => {
                self.plan_no_claims(&model.key, view, &mut round.work);
                self.join_collection(
                    collection.key_in(&model.key.namespace),
                    view,
                    &mut placement,
                    &mut round.work,
                );
            }
            _ => self.plan_claims(&model.key, view, &mut placement, &mut round.work),
        }

        if let Some(unreadable) = object.unreadable() {
            round
                .work
                .actions
                .extend(frozen::plan_status(object, &model, &unreadable, view));
            round.active_runs = frozen::runs(object, view.cluster);
            self.engine.freeze_model(model, placement, &unreadable);
            return;
        }
        if model.spec.writer.is_some() {
            placement.writer = Some(self.plan_writer(object, &model, view, round));
        }
        let key = model.key.clone();
        self.engine
            .put_model(model, placement, || object.stored_status());
        self.mend(&key, object, view, &mut round.work);
    }

    /// Has the engine store again what somebody has deleted. The watch may only be lagging, so the
    /// engine checks that first.
    fn mend(&self, key: &ModelKey, object: AnyModel, view: &ClusterView, work: &mut Work) {
        let Ok(entry) = self.engine.models.get(key) else {
            return;
        };
        let snapshot = entry.snapshot();
        let has_stored_rollout = object.status.is_some_and(|status| status.rollout.is_some());
        if snapshot.status.rollout.serving.is_some() && !has_stored_rollout {
            entry.note_lost_status();
            work.requeue_within(LOST_STATUS_INTERVAL);
        }

        let manifests = &view.cluster.manifests;
        let is_lost = |manifest| {
            manifests
                .named(&storage::head_name(&snapshot.model, manifest))
                .is_none()
        };
        if snapshot.manifests().into_iter().any(is_lost) {
            self.engine.manifests.mend(entry);
            work.requeue_within(LOST_MANIFEST_INTERVAL);
        }
    }

    fn plan_no_claims(&self, key: &ModelKey, view: &ClusterView, work: &mut Work) {
        work.garbage
            .extend(ClaimPlanner::new(key, view, self.pod_checks.checked()).plan_unused());
    }

    /// Plans the claims of the collection that the key stands for, if it does. Its members are
    /// planned again when what they show of those claims has changed.
    fn plan_collection(&mut self, key: &ModelKey, view: &ClusterView, work: &mut Work) {
        if Collection::of_claim_owner(&key.name).is_none() {
            return;
        }

        let mut claims = SharedClaims {
            bound: Vec::new(),
            error: Some(collection::name_taken(&key.name)),
        };
        if collection::of_key(key, view.cluster).is_some() {
            let mut placement = collection::placement(key, view.cluster);
            self.plan_claims(key, view, &mut placement, work);
            claims = SharedClaims {
                bound: placement.claims,
                error: placement.claim_error,
            };
        }

        let members = collection::members(key, view.cluster);
        if members.is_empty() {
            self.collections.remove(key);
        } else if self.collections.insert(key.clone(), claims.clone()) != Some(claims) {
            work.next_keys.extend(members.into_iter().map(Key::Model));
        }
    }

    fn join_collection(
        &mut self,
        key: ModelKey,
        view: &ClusterView,
        member: &mut Placement,
        work: &mut Work,
    ) {
        // A new leader would otherwise take the claims out of every member's status for a moment.
        if !self.collections.contains_key(&key) {
            self.plan_collection(&key, view, &mut Work::default());
        }
        if let Some(claims) = self.collections.get(&key) {
            claims.show_in(member);
        }
        // If a model has taken the name, it could be this member, and would be planned for ever.
        if collection::of_key(&key, view.cluster).is_some() {
            work.next_keys.push(Key::Model(key));
        }
    }

    fn plan_claims(
        &mut self,
        key: &ModelKey,
        view: &ClusterView,
        placement: &mut Placement,
        work: &mut Work,
    ) {
        self.pod_checks.take_listings(view.cluster);
        let mut planner = ClaimPlanner::new(key, view, self.pod_checks.checked());
        let claims = planner.plan_model(placement);
        work.garbage.extend(planner.plan_unused());

        placement.claims = claims.bound;
        placement.claim_error = claims
            .error
            .or_else(|| self.applier.refusal_of(&claims.actions));
        work.actions.extend(claims.actions);
        if !claims.unchecked.is_empty() {
            work.wait = self.pod_checks.list(&claims.unchecked, view.cluster);
            work.requeue_within(pod_checks::RETRY_INTERVAL);
        }
    }

    fn plan_writer(
        &self,
        object: AnyModel,
        model: &Model,
        view: &ClusterView,
        round: &mut Round,
    ) -> WriterFacts {
        let run = self.current_run(object, model);
        let secret = self.secrets.get(model);
        let writer = WriterModel {
            model,
            run: run.as_ref(),
            secret: secret.as_deref(),
            view,
        };
        round
            .active_runs
            .extend(writer.active_run().map(|run| run.id.to_string()));
        round.work.ordered_actions = writer.plan().unwrap_or_default();
        writer.facts(
            self.applier
                .refusal_of(&round.work.ordered_actions)
                .as_ref(),
        )
    }

    /// The engine's run is preferred, since the watch may not have shown the latest status yet.
    fn current_run(&self, object: AnyModel, model: &Model) -> Option<Run> {
        match self.engine.models.snapshot(&model.key) {
            Some(snapshot) if snapshot.is_running(model) => snapshot.status.rollout.run.clone(),
            _ => object.stored_status().rollout.run,
        }
    }
}
