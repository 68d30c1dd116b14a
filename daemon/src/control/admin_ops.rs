//! Runs what admins ask of a node through the control plane. The protocol calls these errands.

use std::sync::Arc;

use modelcache_manifest::{Error, Result};
use modelcache_proto::{
    fleet::{Errand, errand::Task, finish_errand_request::Outcome},
    v1::{DiagnoseResponse, VerifyResponse},
};

use super::{client::ControlClient, diagnose::Doctor};
use crate::{api::list::Lister, gc::run::Evictor, scrub::Scrubber};

pub struct AdminOps {
    pub control: ControlClient,
    pub lister: Arc<Lister>,
    pub scrubber: Arc<Scrubber>,
    pub evictor: Arc<Evictor>,
    pub doctor: Doctor,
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
                Outcome::Collected(self.evictor.collect_garbage(request.dry_run).await?)
            }
            Task::Verify(request) => Outcome::Verified(VerifyResponse {
                models: self.scrubber.verify(request).await,
                ..Default::default()
            }),
            Task::Diagnose(request) => Outcome::Diagnosed(DiagnoseResponse {
                checks: self.doctor.diagnose(&request.peers).await,
                ..Default::default()
            }),
        })
    }
}
