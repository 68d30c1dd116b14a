//! `/healthz`, which fails when the daemon cannot answer a lookup.

use std::{sync::Arc, time::Duration};

use axum::{
    http::StatusCode,
    routing::{MethodRouter, get},
};
use modelcache_store::Store;
use tokio::sync::Mutex;

use crate::{cache::Cache, replicas::set::Replicas};

/// This is less than the liveness probe's own timeout, so that the pod's events show the cause.
const TIMEOUT: Duration = Duration::from_secs(4);

pub fn handler(cache: Cache, replicas: Arc<Replicas>) -> MethodRouter {
    let probe_lock = Arc::new(Mutex::new(()));
    get(async move || {
        match tokio::time::timeout(TIMEOUT, probe(&cache, &replicas, probe_lock)).await {
            Ok(()) => (StatusCode::OK, "ok\n"),
            Err(_) => (
                StatusCode::SERVICE_UNAVAILABLE,
                "lookups hang; check the cache's disk, and restart the daemon\n",
            ),
        }
    })
}

/// Uses all that a lookup uses: the assignments, a replica's state, a blocking thread and the disk.
/// What it finds does not matter, since a miss is an answer too.
async fn probe(cache: &Cache, replicas: &Replicas, probe_lock: Arc<Mutex<()>>) {
    // The thread holds the lock, so that a hung disk takes one thread and not one for each probe.
    let guard = probe_lock.lock_owned().await;
    let sample = fastrand::choice(replicas.view().ready());
    let stat_a_file = move |store: &Store| {
        let mut path = store.root().to_owned();
        if let Some((replica, record)) = sample
            && let Some(file) = record.files().first()
        {
            path = store
                .revision(&replica.id.model_id(), &record)
                .path()
                .join(&file.path);
        }
        let _ = path.symlink_metadata();
        drop(guard);
    };
    cache.with_store(stat_a_file).await;
}
