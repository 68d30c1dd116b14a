//! Tells pods that wait how their model is coming along, through a file in its folder.

use std::{collections::HashMap, sync::Arc, time::Duration};

use modelcache_manifest::{Assignment, ModelKey, ReplicaState, human};

use super::{Node, view::View};
use crate::store::Shelf;

const EVERY: Duration = Duration::from_secs(1);

fn progress(view: &View, model: &Assignment) -> String {
    let copies = model.all_revisions().map(|it| (it, view.copy(model, it))).filter(|(_, copy)| copy.is_wanted());
    let lines = copies.filter_map(|(revision, copy)| {
        let report = copy.report(revision);
        let state = match report.state {
            ReplicaState::Ready => return None,
            ReplicaState::Queued => "queued".into(),
            ReplicaState::Fetching => format!("{} of {} is here", human(report.bytes_done), human(report.bytes_total)),
            ReplicaState::Failed(error) => format!("{}: {error}", error.reason),
        };
        Some(format!("revision {}: {state}\n", revision.pin.revision()))
    });
    model.error.iter().map(|error| format!("{}: {error}\n", error.reason)).chain(lines).collect()
}

impl Node {
    pub(super) async fn keep_posting_progress(self: Arc<Self>) {
        let (mut changes, mut posted) = (self.changed.subscribe(), HashMap::<ModelKey, String>::new());
        loop {
            let view = self.view();
            let now: HashMap<_, _> =
                view.desired.models.iter().map(|it| (it.key.clone(), progress(&view, it))).collect();
            let gone = posted.keys().filter(|key| !now.contains_key(key)).map(|key| (key.clone(), String::new()));
            let altered = now.iter().filter(|(key, text)| posted.get(key) != Some(text));
            let news: Vec<_> = altered.map(|(key, text)| (key.clone(), text.clone())).chain(gone).collect();
            // On a full disk, status and lookups still tell.
            let post = move |store: &crate::store::Store| {
                news.into_iter().for_each(|(key, text)| drop(store.post_progress(&Shelf::Assigned(key), &text)));
            };
            self.with_store(post).await;
            posted = now;
            tokio::time::sleep(EVERY).await;
            if posted.values().all(String::is_empty) {
                let _ = changes.changed().await;
            }
        }
    }
}
