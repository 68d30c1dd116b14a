//! `/healthz`, which fails when the daemon cannot answer a lookup.

use std::{sync::Arc, time::Duration};

use axum::{
    http::StatusCode,
    routing::{MethodRouter, get},
};
use tokio::sync::Mutex;

use super::Node;

/// Below the liveness probe's own timeout, so that a pod's events have the cause.
const ANSWER_WITHIN: Duration = Duration::from_secs(4);

pub fn handler(node: &Arc<Node>) -> MethodRouter {
    let node = node.clone();
    let turn = Arc::new(Mutex::new(()));
    get(async move || match tokio::time::timeout(ANSWER_WITHIN, rehearse_lookup(&node, turn)).await {
        Ok(()) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "lookups hang; check the cache's disk, and restart the daemon\n"),
    })
}

/// Uses all that a lookup does: the assignments, a copy's state, a blocking thread and the disk. What it finds does not
/// matter, since a miss is an answer too.
async fn rehearse_lookup(node: &Node, turn: Arc<Mutex<()>>) {
    // The thread holds the turn, so that a hung disk takes one thread, and not one for each probe.
    let turn = turn.lock_owned().await;
    let sample = fastrand::choice(node.ready_copies());
    node.with_store(move |store| {
        let file = sample
            .and_then(|(copy, record)| Some(store.folder(&copy.shelf(), &record).join(&record.files().first()?.path)));
        let _ = file.as_deref().unwrap_or(store.root()).symlink_metadata();
        drop(turn);
    })
    .await;
}
