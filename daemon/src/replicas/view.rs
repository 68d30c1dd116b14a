//! One version of the node's assignments, with a replica for each revision in them.

use std::{collections::HashMap, sync::Arc};

use modelcache_manifest::{
    Assignment, Desired, ModelKey, ReplicaReport, ReplicaState, Revision, Writing,
};
use modelcache_store::model::Record;

use super::{id::ReplicaId, replica::Replica};

/// A view never changes. A new one shares the replicas that both have.
#[derive(Default)]
pub struct View {
    pub desired: Arc<Desired>,
    pub(super) replicas: HashMap<ReplicaId, Arc<Replica>>,
}

impl View {
    pub fn model(&self, key: &ModelKey) -> Option<&Assignment> {
        self.desired.model(key)
    }

    pub fn revision(&self, id: &ReplicaId) -> Option<&Revision> {
        self.model(&id.model)?
            .all_revisions()
            .find(|revision| revision.pin == id.pin)
    }

    /// It is present while a writer is to produce the revision.
    pub fn writing(&self, id: &ReplicaId) -> Option<&Writing> {
        self.model(&id.model)?
            .writing
            .as_ref()
            .filter(|writing| writing.pin == id.pin)
    }

    pub fn find(&self, id: &ReplicaId) -> Option<&Arc<Replica>> {
        self.replicas.get(id)
    }

    /// The model and the revision must be of this view.
    pub fn replica(&self, model: &Assignment, revision: &Revision) -> &Arc<Replica> {
        &self.replicas[&ReplicaId::new(&model.key, revision.pin)]
    }

    /// All replicas, in the order of the assignments.
    pub fn replicas(&self) -> impl Iterator<Item = (&Revision, &Arc<Replica>)> {
        self.desired.models.iter().flat_map(move |model| {
            model
                .all_revisions()
                .map(move |revision| (revision, self.replica(model, revision)))
        })
    }

    pub fn ready(&self) -> Vec<(Arc<Replica>, Arc<Record>)> {
        self.replicas()
            .filter_map(|(_, replica)| Some((replica.clone(), replica.record()?)))
            .collect()
    }

    pub fn reports(&self) -> Vec<ReplicaReport> {
        let mut reports = Vec::new();
        for (revision, replica) in self.replicas() {
            if !replica.is_on_standby() {
                reports.push(replica.report(revision));
            }
        }

        // An assignment that could not be parsed may need revisions that it does not describe.
        for model in &self.desired.models {
            let Some(error) = &model.error else { continue };
            for &pin in model.needs.keys() {
                if model.all_revisions().all(|revision| revision.pin != pin) {
                    let state = ReplicaState::Failed(error.clone());
                    reports.push(ReplicaReport::new(model.key.clone(), pin, state, 0, 0));
                }
            }
        }
        reports
    }
}
