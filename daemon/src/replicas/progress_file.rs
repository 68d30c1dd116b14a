//! Tells waiting pods how far their model is, through a file in the model's folder.

use std::{collections::HashMap, sync::Arc, time::Duration};

use modelcache_manifest::{Assignment, ModelKey, ReplicaState, human};
use modelcache_store::{ModelId, Store};

use super::{set::Replicas, view::View};
use crate::cache::Cache;

const INTERVAL: Duration = Duration::from_secs(1);

/// The text is empty if nothing is left to wait for.
fn progress_text(view: &View, model: &Assignment) -> String {
    let mut lines = Vec::new();
    if let Some(error) = &model.error {
        lines.push(format!("{}: {error}\n", error.reason));
    }
    for revision in model.all_revisions() {
        let replica = view.replica(model, revision);
        if !replica.is_wanted() {
            continue;
        }
        let report = replica.report(revision);
        let state = match report.state {
            ReplicaState::Ready => continue,
            ReplicaState::Queued => "queued".into(),
            ReplicaState::Fetching => format!(
                "{} of {} is here",
                human(report.bytes_done),
                human(report.bytes_total)
            ),
            ReplicaState::Failed(error) => format!("{}: {error}", error.reason),
        };
        lines.push(format!("revision {}: {state}\n", replica.id.revision()));
    }
    lines.concat()
}

pub async fn post_continuously(cache: Cache, replicas: Arc<Replicas>) {
    let mut changes = replicas.subscribe();
    let mut posted = HashMap::<ModelKey, String>::new();
    loop {
        let view = replicas.view();
        let mut texts = HashMap::new();
        let mut updates = Vec::new();
        for model in &view.desired.models {
            let text = progress_text(&view, model);
            if posted.remove(&model.key).as_ref() != Some(&text) {
                updates.push((model.key.clone(), text.clone()));
            }
            texts.insert(model.key.clone(), text);
        }
        // The models that are left are no longer assigned.
        updates.extend(posted.into_keys().map(|key| (key, String::new())));
        posted = texts;

        let post = move |store: &Store| {
            for (key, text) in updates {
                // A failure is ignored. On a full disk, the model's status and lookups still work.
                let _ = store.model(&ModelId::Assigned(key)).post_progress(&text);
            }
        };
        cache.with_store(post).await;

        tokio::time::sleep(INTERVAL).await;
        if posted.values().all(String::is_empty) {
            let _ = changes.changed().await;
        }
    }
}
