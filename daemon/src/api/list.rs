//! Lists the models of this node.

use std::sync::Arc;

use modelcache_manifest::{Assignment, Name, Result};
use modelcache_proto::v1::{ListStorageResponse, NodeModel};
use modelcache_store::Store;

use super::{answer, lookup::Lookups};
use crate::{
    cache::Cache,
    gc::{report, run::Evictor},
    replicas::set::Replicas,
};

pub struct Lister {
    pub cache: Cache,
    pub replicas: Arc<Replicas>,
    pub lookups: Arc<Lookups>,
    pub evictor: Arc<Evictor>,
}

impl Lister {
    /// Lists what is assigned. An empty namespace stands for all.
    pub async fn list_assigned(&self, namespace: &str) -> Result<Vec<NodeModel>> {
        let namespace = if namespace.is_empty() {
            None
        } else {
            Some(Name::namespace(namespace)?)
        };
        let view = self.replicas.view();
        let mut listed = Vec::new();
        for model in &view.desired.models {
            if namespace
                .as_ref()
                .is_some_and(|namespace| !model.is_open_to(namespace))
            {
                continue;
            }
            for revision in model.all_revisions() {
                let replica = view.replica(model, revision);
                // The lookup comes first, since it may find the replica damaged.
                let path = self.lookups.answer_for(replica, revision).await.path;
                let mut entry = NodeModel {
                    path,
                    ..NodeModel::new(revision, &replica.report(revision))
                };
                if replica.is_on_standby() {
                    entry.state = "Standby".into();
                }
                listed.push(entry);
            }
            if model.error.is_some() || model.revisions.is_empty() {
                listed.push(describe_unresolved(model));
            }
        }
        Ok(listed)
    }

    /// Lists what is assigned, and all else that the disk holds, each with its usage.
    pub async fn list_storage(&self, namespace: &str) -> Result<ListStorageResponse> {
        let mut models = self.list_assigned(namespace).await?;
        let namespace = namespace.to_owned();
        let evictor = self.evictor.clone();
        let add_stored = move |store: &Store| {
            let inventory = store.models().inventory()?;
            report::add_usage(
                &mut models,
                &evictor.last_known_roots(),
                &inventory,
                &namespace,
            );
            let capacity = store.space().capacity()?;
            Ok(ListStorageResponse {
                models,
                cached_bytes: capacity.cached_bytes,
                free_bytes: capacity.free_bytes,
                ..Default::default()
            })
        };
        self.cache.with_store(add_stored).await
    }
}

fn describe_unresolved(model: &Assignment) -> NodeModel {
    let mut entry = NodeModel::unresolved(&model.key, &model.identity);
    if model.error.is_some() {
        let answer = answer::unresolved(model);
        entry.state = "Failed".into();
        entry.reason = answer.reason;
        entry.message = answer.message;
    }
    entry
}
