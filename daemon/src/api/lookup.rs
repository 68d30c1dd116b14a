//! Answers whether this node has a model. It needs only the daemon's memory and its disk.

use std::sync::Arc;

use modelcache_manifest::{
    Error, ModelKey, Name, NodeName, ReplicaReport, ReplicaState, Revision, human,
};
use modelcache_proto::v1::LookupResponse;
use modelcache_store::{
    Store,
    model::{Integrity, Record},
};

use super::{
    answer::{self, miss},
    query::{Candidate, Query},
};
use crate::{
    cache::Cache,
    replicas::{replica::Replica, set::Replicas, view::View},
    workloads::Workloads,
};

/// A revision with up to this many files is inspected on the caller's thread. That many `stat`
/// calls take less time than waking another thread.
const MAX_FILES_INSPECTED_INLINE: usize = 32;

pub struct Lookups {
    pub node: NodeName,
    pub group: Name,
    pub cache: Cache,
    pub replicas: Arc<Replicas>,
    pub workloads: Arc<dyn Workloads>,
}

pub struct Found {
    pub answer: LookupResponse,
    /// What the answer is about, for a caller that goes on to wait.
    pub target: Target,
}

pub enum Target {
    NotAssigned,
    /// The model has no revision that the caller may have. The error says why, if that is known.
    Unresolved(Option<Error>),
    Replica(Arc<Replica>),
}

impl Lookups {
    /// Answers a caller, and counts the answer in the metrics.
    pub async fn lookup(&self, query: &Query) -> Found {
        let found = self.lookup_uncounted(query).await;
        if !query.is_for_a_compile_cache() {
            self.cache.metrics.count_lookup(&found.answer);
        }
        found
    }

    pub async fn lookup_uncounted(&self, query: &Query) -> Found {
        let mut found = self.find(query).await;
        found.answer.node = self.node.to_string();
        if let Target::Replica(replica) = &found.target {
            self.say_how_to_mount(&replica.id.model, &mut found.answer);
            if found.answer.hit && replica.should_record_use() {
                let store = self.cache.store().clone();
                let id = replica.id.clone();
                tokio::task::spawn_blocking(move || {
                    store.model(&id.model_id()).note_use(&id.revision())
                });
            }
        }
        found
    }

    /// A member has only its collection's claim. A `subPath` of that would not outlast a change.
    fn say_how_to_mount(&self, model: &ModelKey, answer: &mut LookupResponse) {
        let view = self.replicas.view();
        let Some(collection) = view
            .model(model)
            .and_then(|model| model.collection.as_ref())
        else {
            answer.claim_name = self.workloads.claim_name(model);
            return;
        };

        answer.claim_name = self
            .workloads
            .claim_name(&collection.key_in(&model.namespace));
        if !answer.claim_name.is_empty() {
            answer.sub_path.clear();
        }
    }

    /// Returns the first hit, or else the miss of the best candidate.
    async fn find(&self, query: &Query) -> Found {
        let view = self.replicas.view();
        let mut best_miss = None;
        for Candidate { model, revision } in query.candidates(&view.desired) {
            let prohibition =
                revision.and_then(|revision| model.prohibition(revision.pin, &query.namespace));
            let found = match (revision, prohibition) {
                (_, Some(error)) => Found {
                    answer: answer::failed(model, error),
                    target: Target::Unresolved(Some(error.clone())),
                },
                (Some(revision), None) => {
                    let replica = view.replica(model, revision);
                    Found {
                        answer: self.answer_for(replica, revision).await,
                        target: Target::Replica(replica.clone()),
                    }
                }
                (None, None) => Found {
                    answer: answer::unresolved(model),
                    target: Target::Unresolved(model.error.clone()),
                },
            };
            if found.answer.hit {
                return found;
            }
            best_miss.get_or_insert(found);
        }
        best_miss.unwrap_or_else(|| Found {
            answer: self.not_assigned(query, &view),
            target: Target::NotAssigned,
        })
    }

    /// A hit is checked against the disk each time.
    pub async fn answer_for(&self, replica: &Replica, revision: &Revision) -> LookupResponse {
        let report = replica.report(revision);
        let answer = match replica.record() {
            Some(record) => match self.hit_if_intact(replica, record).await {
                Ok(Some(hit)) => return hit,
                Ok(None) => {
                    self.replicas.report_changed_file(replica, "lookup");
                    miss(
                        "Damaged",
                        "a file is missing or was changed, and is being restored; ask again, or wait",
                    )
                }
                Err(error) => miss(error.reason.as_str(), error.message),
            },
            None => self.not_ready(replica, &report),
        };
        LookupResponse {
            namespace: replica.id.model.namespace.to_string(),
            name: replica.id.model.name.to_string(),
            revision: replica.id.revision(),
            commit: revision.commit.clone().unwrap_or_default(),
            bytes_done: report.bytes_done,
            bytes_total: report.bytes_total,
            ..answer
        }
    }

    async fn hit_if_intact(
        &self,
        replica: &Replica,
        record: Arc<Record>,
    ) -> Result<Option<LookupResponse>, Error> {
        let is_small = record.files().len() <= MAX_FILES_INSPECTED_INLINE;
        let model = replica.id.model_id();
        let inspect = move |store: &Store| {
            let is_intact = store.revision(&model, &record).inspect()? == Integrity::Intact;
            Ok(is_intact.then(|| answer::hit(store, &model, &record)))
        };
        if is_small {
            inspect(self.cache.store())
        } else {
            self.cache.with_store(inspect).await
        }
    }

    fn not_ready(&self, replica: &Replica, report: &ReplicaReport) -> LookupResponse {
        if !replica.is_wanted() {
            let message = "this node is not among its copies, and fetches it when a pod mounts it \
                           or a caller asks with Ensure";
            return miss("Standby", message);
        }
        match &report.state {
            ReplicaState::Failed(error) => miss(error.reason.as_str(), &error.message),
            ReplicaState::Fetching => {
                let done = human(report.bytes_done);
                let total = human(report.bytes_total);
                miss(
                    "Fetching",
                    format!("{done} of {total} is here; wait for it"),
                )
            }
            _ if self.replicas.view().writing(&replica.id).is_some() => miss(
                "Queued",
                "a writer is to make it; wait for it, or see the model's status",
            ),
            _ => miss("Queued", "it is about to be fetched; wait for it"),
        }
    }

    fn not_assigned(&self, query: &Query, view: &View) -> LookupResponse {
        let visible = view
            .desired
            .models
            .iter()
            .filter(|model| model.is_open_to(&query.namespace));
        if let Some(answer) =
            query.miss_for_other_selection(visible.flat_map(|model| &model.revisions))
        {
            return answer;
        }
        let message = format!(
            "{query} is not on this node; assign it to group {} in namespace {}",
            self.group, query.namespace
        );
        miss("NotAssigned", message)
    }
}
