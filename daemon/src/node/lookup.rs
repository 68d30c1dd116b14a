//! Answers about what this node holds. They need only its memory and its disk.

use std::sync::Arc;

use modelcache_manifest::{Assignment, Name, ReplicaState, Revision, human};
use modelcache_proto::v1::{LookupResponse, NodeModel};

use super::{Node, copy::Copy, view::View};
use crate::{
    offline,
    question::{Question, miss},
    store::{Condition, Store},
};

/// This many `stat` calls take less time than waking another thread for them.
const FILES_INSPECTED_IN_PLACE: usize = 32;

pub enum Basis {
    Nothing,
    Unresolved(Option<modelcache_manifest::Error>),
    Copy(Arc<Copy>),
}

impl Node {
    /// Also says what the answer is about, for a caller who goes on to wait.
    pub(super) async fn lookup(&self, question: &Question) -> (LookupResponse, Basis) {
        let (answer, basis) = self.find(question).await;
        if let Basis::Copy(copy) = &basis
            && answer.hit
            && copy.should_note_use()
        {
            let (store, shelf, revision) = (self.transfers.store.clone(), copy.shelf(), answer.revision.clone());
            tokio::task::spawn_blocking(move || store.note_use(&shelf, &revision));
        }
        let claim_name = match &basis {
            Basis::Copy(copy) if self.is_in_cluster => copy.key.claim_name(&self.group),
            _ => String::new(),
        };
        (LookupResponse { claim_name, node: self.name.to_string(), ..answer }, basis)
    }

    /// For a caller's question, as against our own looking again.
    pub(super) async fn counted_lookup(&self, question: &Question) -> (LookupResponse, Basis) {
        let found = self.lookup(question).await;
        self.metrics().count_lookup(&found.0);
        found
    }

    async fn find(&self, question: &Question) -> (LookupResponse, Basis) {
        let view = self.view();
        let mut best = None;
        for (model, revision) in question.candidates(&view.desired) {
            let answer = match revision {
                Some(revision) => {
                    let copy = view.copy(model, revision);
                    (self.examine(copy, revision).await, Basis::Copy(copy.clone()))
                }
                None => (unresolved(model), Basis::Unresolved(model.error.clone())),
            };
            if answer.0.hit {
                return answer;
            }
            best.get_or_insert(answer);
        }
        best.unwrap_or_else(|| (self.not_assigned(question, &view), Basis::Nothing))
    }

    pub(super) async fn list(&self, namespace: Option<&Name>) -> Vec<NodeModel> {
        let view = self.view();
        let mut listed = Vec::new();
        for model in view.desired.models.iter().filter(|model| namespace.is_none_or(|it| model.is_open_to(it))) {
            for revision in model.all_revisions() {
                let copy = view.copy(model, revision);
                let path = self.examine(copy, revision).await.path;
                let entry = NodeModel { path, ..NodeModel::new(revision, &copy.report(revision)) };
                listed.push(if copy.is_on_standby() { NodeModel { state: "Standby".into(), ..entry } } else { entry });
            }
            if model.error.is_some() || model.revisions.is_empty() {
                let LookupResponse { reason, message, .. } = unresolved(model);
                let entry = NodeModel::unresolved(&model.key, &model.identity);
                let failed = NodeModel { state: "Failed".into(), reason, message, ..entry.clone() };
                listed.push(if model.error.is_some() { failed } else { entry });
            }
        }
        listed
    }

    /// A hit is checked against the disk each time.
    async fn examine(&self, copy: &Arc<Copy>, revision: &Revision) -> LookupResponse {
        let report = copy.report(revision);
        let (reason, message) = match (copy.record(), &report.state) {
            (Some(record), _) => {
                let (shelf, is_small) = (copy.shelf(), record.files().len() <= FILES_INSPECTED_IN_PLACE);
                let inspect = move |store: &Store| {
                    (store.inspect(&shelf, &record) == Condition::Whole).then(|| offline::hit(store, &shelf, &record))
                };
                if let Some(hit) =
                    if is_small { inspect(&self.transfers.store) } else { self.with_store(inspect).await }
                {
                    return hit;
                }
                self.found_changed(copy, "lookup");
                ("Damaged", "a file is missing or was changed, and is being restored; ask again, or wait".into())
            }
            (None, _) if !copy.is_wanted() => (
                "Standby",
                "this node is not among its copies, and fetches it when a pod mounts it or a caller asks with Ensure"
                    .into(),
            ),
            (None, ReplicaState::Failed(error)) => (error.reason.as_str(), error.message.clone()),
            (None, ReplicaState::Fetching) => (
                "Fetching",
                format!("{} of {} is here; wait for it", human(report.bytes_done), human(report.bytes_total)),
            ),
            (None, _) if self.view().writing(copy).is_some() => {
                ("Queued", "a writer is to make it; wait for it, or see the model's status".into())
            }
            (None, _) => ("Queued", "it is about to be fetched; wait for it".into()),
        };
        LookupResponse {
            namespace: copy.key.namespace.to_string(),
            name: copy.key.name.to_string(),
            revision: revision.pin.revision(),
            commit: revision.commit.clone().unwrap_or_default(),
            bytes_done: report.bytes_done,
            bytes_total: report.bytes_total,
            ..miss(reason, message)
        }
    }

    pub(super) fn found_changed(&self, copy: &Copy, found_by: &'static str) {
        tracing::warn!(model = %copy.key, "a file is missing or was changed; restoring it");
        self.metrics().count_failed_check(found_by);
        self.doubt(copy);
    }

    /// Makes it a miss until its keeper has found it whole, or made it so.
    pub(super) fn doubt(&self, copy: &Copy) {
        copy.set_not_ready();
        copy.wake.notify_one();
        self.changed.send_replace(());
    }

    fn not_assigned(&self, question: &Question, view: &View) -> LookupResponse {
        let models = view.desired.models.iter().filter(|model| model.is_open_to(&question.namespace));
        let held = models.flat_map(|model| &model.revisions).map(|it| (&it.identity, it.commit.as_deref()));
        question.other_selection(held).unwrap_or_else(|| {
            let (namespace, group) = (&question.namespace, &self.group);
            miss(
                "NotAssigned",
                format!("{question} is not on this node; assign it to group {group} in namespace {namespace}"),
            )
        })
    }
}

fn unresolved(model: &Assignment) -> LookupResponse {
    let answer = match &model.error {
        Some(error) => miss(error.reason.as_str(), error.message.clone()),
        None => miss("Resolving", format!("{} is being resolved; wait for it", model.identity)),
    };
    LookupResponse { namespace: model.key.namespace.to_string(), name: model.key.name.to_string(), ..answer }
}
