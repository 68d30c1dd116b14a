//! Runs what admins ask of a node through the control plane. The protocol calls these errands.

use std::sync::Arc;

use modelcache_manifest::{Error, Reason, Result};
use modelcache_proto::{
    fleet::{Errand, RevisionRef, errand::Task, finish_errand_request::Outcome},
    v1::{DiagnoseResponse, VerifyResponse},
};
use modelcache_store::{ModelId, Store, model::Record};
use serde::Serialize;

use super::{client::ControlClient, diagnose::Doctor};
use crate::{
    api::list::Lister,
    approval,
    cache::Cache,
    gc::run::Evictor,
    replicas::{id::ReplicaId, set::Replicas},
    scrub::Scrubber,
    upload::receiver::Receiver,
};

pub struct AdminOps {
    pub cache: Cache,
    pub replicas: Arc<Replicas>,
    pub control: ControlClient,
    pub lister: Arc<Lister>,
    pub scrubber: Arc<Scrubber>,
    pub evictor: Arc<Evictor>,
    pub doctor: Doctor,
    pub receiver: Arc<Receiver>,
}

impl AdminOps {
    pub async fn run(self: Arc<Self>, admin_op: Errand) {
        let outcome = match self.perform(admin_op.task).await {
            Ok(outcome) => outcome,
            Err(error) => Outcome::Problem((&error).into()),
        };
        if let Err(error) = self.control.finish_admin_op(admin_op.id, outcome).await {
            tracing::warn!("an admin's request goes unanswered: {error}");
        }
    }

    async fn perform(&self, task: Option<Task>) -> Result<Outcome> {
        let Some(task) = task else {
            return Err(Error::invalid("its daemon is too old for this; upgrade it"));
        };
        Ok(match task {
            Task::List(request) => {
                Outcome::Listed(self.lister.list_storage(&request.namespace).await?)
            }
            Task::Collect(request) => {
                Outcome::Collected(self.evictor.collect_garbage(&request).await?)
            }
            Task::Verify(request) => Outcome::Verified(VerifyResponse {
                models: self.scrubber.verify(request).await,
                ..Default::default()
            }),
            Task::Diagnose(request) => Outcome::Diagnosed(DiagnoseResponse {
                checks: self.doctor.diagnose(&request.peers).await,
                ..Default::default()
            }),
            Task::SendPin(revision) => {
                let (model, record) = self.find_ready(revision)?;
                let read = move |store: &Store| store.revision(&model, &record).pin();
                as_manifest(&self.cache.with_store(read).await?.ok_or_else(not_here)?)
            }
            Task::SendContents(revision) => {
                let (_, record) = self.find_ready(revision)?;
                let read = move |store: &Store| approval::contents(store, record.files());
                as_manifest(&self.cache.with_store(read).await?)
            }
            Task::TakeUp(task) => as_manifest(&self.receiver.take_up(task).await?),
            Task::SendSeal(revision) => as_manifest(&self.find_ready(revision)?.1.seal),
        })
    }

    fn find_ready(&self, revision: RevisionRef) -> Result<(ModelId, Arc<Record>)> {
        let (model, pin) = RevisionRef::parse(Some(revision))?;
        let id = ReplicaId { model, pin };
        let record = self
            .replicas
            .view()
            .find(&id)
            .and_then(|replica| replica.record());
        Ok((id.model_id(), record.ok_or_else(not_here)?))
    }
}

fn not_here() -> Error {
    Error::new(Reason::ManifestLost, "this node does not have it")
}

fn as_manifest(manifest: &impl Serialize) -> Outcome {
    Outcome::Manifest(serde_json::to_vec(manifest).expect("a manifest is plain data"))
}
