//! Serves the models that an admin has shared with all namespaces, without asking the Hub.
//!
//! A `hubName` comes before the Hub, so that nobody can take over the name there. The name in an
//! `hf://` source counts only while the Hub gives no answer.
//!
//! Clients keep a commit's listing, and which files it lacks, for good. So a model that has only
//! some of a commit's files is listed under a made-up commit.

use std::{fs::File, sync::Arc};

use axum::http::StatusCode;
use modelcache_manifest::{
    Assignment, Desired, Error, Filter, HubSource, Identity, Reason, RelPath, Revision, SealedFile,
    Source,
};
use modelcache_origin::mirror::{Entry, Repo, RepoKind, Tree};
use modelcache_store::{Store, model::Record};
use serde_json::json;

use super::{
    Caller,
    api::{Failure, MAIN, REVISION_NOT_FOUND},
};
use crate::{
    api::{
        ensure::Ensurer,
        query::{Query, Subject},
    },
    cache::Cache,
    replicas::{id::ReplicaId, replica::Replica},
};

const COMMIT_DIGITS: usize = 40;

pub struct SharedModels {
    pub cache: Cache,
    pub ensurer: Ensurer,
}

/// A revision that a request could be answered from.
#[derive(Debug)]
pub struct Found {
    pub is_fallback: bool,
    replica: ReplicaId,
    repo: Repo,
    commit: String,
    /// Whether the revision has all files of that commit.
    is_listable: bool,
}

pub struct SharedRevision {
    pub commit: String,
    repo: Repo,
    is_listable: bool,
    replica: Arc<Replica>,
    record: Arc<Record>,
}

impl SharedModels {
    pub fn find(&self, repo: &Repo, revision: &str) -> Result<Option<Found>, Failure> {
        find(&self.ensurer.replicas.view().desired, repo, revision)
    }

    /// Waits for a revision that this node is still downloading, or is on standby for.
    pub(super) async fn open(
        &self,
        caller: &Caller,
        found: Found,
    ) -> Result<SharedRevision, Failure> {
        self.check_is_allowed(caller, &found.replica)?;
        let ready = || {
            let replica = self.ensurer.replicas.view().find(&found.replica)?.clone();
            Some((replica.record()?, replica))
        };
        if ready().is_none() {
            let query = Query {
                namespace: found.replica.model.namespace.clone(),
                subject: Subject::Name(found.replica.model.name.clone()),
            };
            // The cause is left out, since it may name the model's source.
            let _ = self.ensurer.ensure(&query, |_| ()).await;
        }
        let (record, replica) = ready().ok_or_else(not_ready)?;
        Ok(SharedRevision {
            commit: found.commit,
            repo: found.repo,
            is_listable: found.is_listable,
            replica,
            record,
        })
    }

    /// The message is left out, since it may name the model's source.
    fn check_is_allowed(&self, caller: &Caller, replica: &ReplicaId) -> Result<(), Failure> {
        let view = self.ensurer.replicas.view();
        let binds_caller = |name: &String| caller.policies.iter().any(|it| it.name == *name);
        let mut all = view
            .model(&replica.model)
            .into_iter()
            .flat_map(|model| &model.forbidden);
        let Some(forbidden) = all.find(|it| it.pin == replica.pin && binds_caller(&it.policy))
        else {
            return Ok(());
        };
        let message = format!(
            "the shared model is against the policy {}; an admin can see its conditions",
            forbidden.policy
        );
        Err(Failure::forbidden(Error::new(
            forbidden.error.reason,
            message,
        )))
    }

    pub async fn open_file(
        &self,
        shared: &SharedRevision,
        file: &SealedFile,
    ) -> Result<File, Failure> {
        let model = shared.replica.id.model_id();
        let record = shared.record.clone();
        let file = file.clone();
        let open = move |store: &Store| store.revision(&model, &record).open_if_intact(&file);
        self.cache.with_store(open).await?.ok_or_else(|| {
            self.ensurer
                .replicas
                .report_changed_file(&shared.replica, "lookup");
            not_ready()
        })
    }
}

impl SharedRevision {
    pub fn description(&self) -> Result<String, Failure> {
        let sibling = |file: &SealedFile| json!({ "rfilename": file.path, "size": file.size });
        let description = json!({
            "id": self.repo.name,
            "modelId": self.repo.name,
            "sha": self.commit,
            "private": false,
            "gated": false,
            "tags": [],
            "siblings": Vec::from_iter(self.listable_files()?.iter().map(sibling)),
        });
        Ok(description.to_string())
    }

    pub fn tree(&self) -> Result<Arc<Tree>, Failure> {
        let entries = self.listable_files()?.iter().map(Entry::from).collect();
        Ok(Arc::new(
            Tree::new(entries, usize::MAX).expect("there is no limit"),
        ))
    }

    fn listable_files(&self) -> Result<&[SealedFile], Failure> {
        if self.is_listable {
            return Ok(self.record.files());
        }
        let message = "the Hub does not answer, and this node has only some files of that commit; \
                       ask for the branch main, or for single files";
        Err(Failure::new(StatusCode::CONFLICT, message))
    }

    pub fn file(&self, path: &RelPath) -> Result<&SealedFile, Failure> {
        let found = self.record.files().iter().find(|file| file.path == *path);
        found.ok_or_else(|| {
            if is_selected(&self.record.revision, path) && self.is_listable {
                return Failure::no_entry(Some(&self.commit), "Entry not found");
            }
            Failure::no_entry(
                None,
                "the shared model lacks this file, which its filters may leave out",
            )
        })
    }
}

fn not_ready() -> Failure {
    let message = "the shared model is not ready on this node; an admin can see its conditions";
    Error::new(Reason::OriginUnavailable, message).into()
}

fn hub_source(identity: &Identity) -> Option<HubSource> {
    match identity.source.parse() {
        Ok(Source::Hub(source)) => Some(source),
        _ => None,
    }
}

fn is_selected(revision: &Revision, path: &RelPath) -> bool {
    let is_covered =
        hub_source(&revision.identity).is_none_or(|source| source.covers(path.as_str()));
    is_covered && Filter::new(&revision.identity.selection).selects(path.as_str()) == Ok(true)
}

/// Fails if a `hubName` has taken the name, and its model has no such revision.
fn find(desired: &Desired, repo: &Repo, wanted: &str) -> Result<Option<Found>, Failure> {
    let is_model = repo.kind == RepoKind::Model;
    let shared = desired
        .models
        .iter()
        .filter(|model| is_model && model.is_shared);
    let (named, others): (Vec<_>, Vec<_>) =
        shared.partition(|model| model.hub_name.as_ref() == Some(&repo.name));

    let found = named
        .iter()
        .chain(&others)
        .find_map(|model| find_in(model, repo, wanted));
    let is_taken = |model: &&&Assignment| {
        hub_source(&model.identity).is_none_or(|source| source.repo != repo.name.to_string())
    };
    match named.iter().find(is_taken) {
        Some(_) if found.as_ref().is_some_and(|found| !found.is_fallback) => Ok(found),
        Some(model) if model.revisions.is_empty() => Err(not_ready()),
        Some(_) => {
            let message = "this is a shared model, which has only the branch main";
            Err(Failure::not_found(REVISION_NOT_FOUND, message))
        }
        None => Ok(found),
    }
}

fn find_in(model: &Assignment, repo: &Repo, wanted: &str) -> Option<Found> {
    let name = repo.name.to_string();
    let has_hub_name = model.hub_name.as_ref() == Some(&repo.name);
    model
        .all_revisions()
        .enumerate()
        .find_map(|(index, revision)| {
            if !has_hub_name && !revision.identity.source.contains(&name) {
                return None;
            }
            let source = hub_source(&revision.identity);
            if !has_hub_name && source.as_ref()?.repo != name {
                return None;
            }

            let is_whole = revision.identity.selection.is_everything()
                && !revision.identity.unpack
                && source
                    .as_ref()
                    .is_none_or(|source| source.subpath.is_none());
            let made_up = revision.pin.0.prefix(COMMIT_DIGITS);
            let listed_as = if is_whole {
                revision.hub_commit()
            } else {
                made_up.clone()
            };
            let is_branch =
                wanted == MAIN || source.is_some_and(|source| source.revision == wanted);
            let commit = if wanted == listed_as || wanted == revision.hub_commit() {
                wanted.to_owned()
            } else if is_branch && index == 0 {
                listed_as.clone()
            } else {
                return None;
            };
            Some(Found {
                is_fallback: !has_hub_name && wanted != made_up,
                replica: ReplicaId::new(&model.key, revision.pin),
                repo: repo.clone(),
                is_listable: commit == listed_as,
                commit,
            })
        })
}
