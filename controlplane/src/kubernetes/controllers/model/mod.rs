//! Tells the engine of each CachedModel and ClusterCachedModel, and applies the plans for their
//! claims and writers. The engine itself writes a model's status.
//!
//! A write that the API server refuses is remembered for one pass, and shown in the next status.

mod frozen;
pub mod placement;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use kube::Client;
use modelcache_manifest::{Error, ModelKey};

use self::placement::Placer;
use super::{
    claims::{plan::ClaimPlanner, read_only::Scope},
    writer::{plan::WriterModel, secrets::WriterSecrets},
};
use crate::{
    engine::Engine,
    kubernetes::{
        action::Action, apply::Applier, cluster::view::ClusterView, crds::model::AnyModel,
        settings::Settings,
    },
    model::{Model, Run},
    policy::writer::WriterFacts,
};

pub struct ModelController {
    engine: Arc<Engine>,
    secrets: WriterSecrets,
    claim_refusals: HashMap<ModelKey, Error>,
    writer_refusals: HashMap<ModelKey, Error>,
}

/// What all models need of the cluster in one pass.
#[derive(Default)]
pub struct ModelsPlan {
    claims: Vec<(ModelKey, Vec<Action>)>,
    writers: Vec<(ModelKey, Vec<Action>)>,
    frozen_statuses: Vec<Action>,
    /// The ids of the writers' runs whose objects must stay.
    pub active_runs: HashSet<String>,
    /// Deletes the claims and volumes that no model needs.
    pub unused_claims: Vec<Action>,
    /// The scopes whose pods must be checked before they get claims.
    pub unchecked: BTreeSet<Scope>,
}

impl ModelController {
    pub fn new(client: Client, settings: Settings, engine: Arc<Engine>) -> Self {
        Self {
            engine,
            secrets: WriterSecrets::new(client, settings),
            claim_refusals: HashMap::new(),
            writer_refusals: HashMap::new(),
        }
    }

    pub async fn read_writer_secrets(&mut self) {
        self.secrets.refresh(&self.engine.models.snapshots()).await;
    }

    /// Adds, updates and removes the engine's models, and returns what they need of the cluster.
    pub fn update_engine(&self, view: &ClusterView, checked: &HashSet<Scope>) -> ModelsPlan {
        // The mounts go first. No daemon may hear that a model is gone before it hears who still
        // has that model mounted.
        self.engine.set_in_use(view.usage.by_node.clone());

        let placer = Placer::new(view);
        let mut claim_planner = ClaimPlanner::new(view, checked);
        let mut plan = ModelsPlan::default();
        let mut present = HashSet::new();
        for object in view.cluster.all_models() {
            // The CRDs admit only names that parse.
            let Ok(model) = object.model() else { continue };
            if object.metadata.deletion_timestamp.is_some() {
                continue;
            }
            let key = model.key.clone();
            present.insert(key.clone());

            let mut placement = placer.place(object, &model);
            let claims = claim_planner.plan_model(&key, &placement);
            placement.claims = claims.bound;
            placement.claim_error = claims
                .error
                .or_else(|| self.claim_refusals.get(&key).cloned());
            plan.unchecked.extend(claims.unchecked);
            if !claims.actions.is_empty() {
                plan.claims.push((key, claims.actions));
            }

            if let Some(unreadable) = object.unreadable() {
                plan.frozen_statuses
                    .extend(frozen::plan_status(object, &model, &unreadable, view));
                plan.active_runs.extend(frozen::runs(object, view.cluster));
                self.engine.freeze_model(model, placement, &unreadable);
                continue;
            }
            if model.spec.writer.is_some() {
                placement.writer = Some(self.plan_writer(object, &model, view, &mut plan));
            }
            self.engine
                .put_model(model, placement, || object.stored_status());
        }

        for snapshot in self.engine.models.snapshots() {
            if !present.contains(&snapshot.model.key) {
                self.engine.models.remove(&snapshot.model.key);
            }
        }
        plan.unused_claims = claim_planner.plan_unused();
        plan
    }

    fn plan_writer(
        &self,
        object: AnyModel,
        model: &Model,
        view: &ClusterView,
        plan: &mut ModelsPlan,
    ) -> WriterFacts {
        let run = self.current_run(object, model);
        let writer = WriterModel {
            model,
            run: run.as_ref(),
            secret: self.secrets.get(model),
            view,
        };
        plan.active_runs
            .extend(writer.active_run().map(|run| run.id.to_string()));
        if let Some(actions) = writer.plan() {
            plan.writers.push((model.key.clone(), actions));
        }
        writer.facts(self.writer_refusals.get(&model.key))
    }

    /// The engine's run is preferred, since the watch may not have shown the latest status yet.
    fn current_run(&self, object: AnyModel, model: &Model) -> Option<Run> {
        match self
            .engine
            .models
            .get(&model.key)
            .map(|entry| entry.snapshot())
        {
            Ok(snapshot) if snapshot.is_running(model) => snapshot.status.rollout.run.clone(),
            _ => object.stored_status().rollout.run,
        }
    }

    pub async fn apply(&mut self, plan: &ModelsPlan, applier: &mut Applier) {
        self.claim_refusals.clear();
        for (model, actions) in &plan.claims {
            if let Some(refusal) = applier.apply(actions).await {
                self.claim_refusals.insert(model.clone(), refusal);
            }
        }
        self.writer_refusals.clear();
        for (model, actions) in &plan.writers {
            if let Some(refusal) = applier.apply_in_order(actions).await {
                self.writer_refusals.insert(model.clone(), refusal);
            }
        }
        applier.apply(&plan.frozen_statuses).await;
    }
}
