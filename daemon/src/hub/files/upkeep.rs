//! The periodic work on the endpoint's stored files.

use std::{
    cmp::Reverse,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use modelcache_manifest::Digest;
use modelcache_store::{Store, endpoint::EndpointFile};

use super::{HubSpace, Peers};
use crate::{ScrubSettings, cache::Cache};

/// A new leader is told of this many files, the largest ones.
const MAX_REPORTED_FILES: usize = 1024;
const EXCESS_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// The list of files is read at least this often, since models come to share some.
const COUNT_INTERVAL: Duration = Duration::from_secs(600);
const MAX_SCRUB_CHECK_INTERVAL: Duration = Duration::from_secs(3600);

pub struct Upkeep {
    pub cache: Cache,
    pub space: Arc<HubSpace>,
    pub peers: Arc<Peers>,
}

impl Upkeep {
    async fn stored_files(&self) -> Vec<EndpointFile> {
        let listed = self
            .cache
            .with_store(|store| store.endpoint().files())
            .await;
        let mut files = listed.unwrap_or_default();
        files.retain(|file| file.blob.is_some());
        files
    }

    pub async fn report_at_each_connection(self: Arc<Self>) {
        let mut connection = self.peers.status.watch_connection();
        connection.mark_changed();
        while connection.changed().await.is_ok() {
            if *connection.borrow_and_update() {
                let mut files = self.stored_files().await;
                files.sort_by_key(|file| Reverse(file.bytes));
                let largest = files.iter().take(MAX_REPORTED_FILES);
                let keys: Vec<_> = largest.map(|file| file.key).collect();
                self.peers.report(&keys, &[]).await;
            }
        }
    }

    pub async fn trim_periodically(self: Arc<Self>) {
        let mut counted_at = Instant::now();
        loop {
            let outdated = self.space.outdated.notified();
            let is_outdated = tokio::time::timeout(EXCESS_CHECK_INTERVAL, outdated)
                .await
                .is_ok();
            let excess = self.cache.with_store(|store| store.space().excess()).await;
            let has_excess = excess.is_ok_and(|excess| !excess.is_zero());
            if is_outdated || has_excess || counted_at.elapsed() >= COUNT_INTERVAL {
                self.space.trim().await;
                counted_at = Instant::now();
            }
        }
    }

    /// A damaged file is dropped, and fetched again when it is next asked for.
    pub async fn scrub_periodically(self: Arc<Self>, settings: ScrubSettings) {
        loop {
            tokio::time::sleep(settings.interval.min(MAX_SCRUB_CHECK_INTERVAL)).await;
            let mut due = self.stored_files().await;
            due.retain(|file| file.entry.checked_at + settings.interval <= SystemTime::now());
            for file in due {
                let Some(sha256) = file.blob else { continue };
                if scrub(&self.cache, sha256, "scrub").await {
                    let note = move |store: &Store| store.endpoint().note_check(file.key);
                    let _ = self.cache.with_store(note).await;
                } else {
                    self.space.outdated.notify_one();
                }
                self.cache.metrics.scrubbed_bytes.inc_by(file.bytes);
                let pause = file.bytes as f64 / settings.bytes_per_second as f64;
                tokio::time::sleep(Duration::from_secs_f64(pause)).await;
            }
        }
    }
}

/// Reads a blob, and drops it if it is damaged. Returns whether it is right.
pub async fn scrub(cache: &Cache, sha256: Digest, found_by: &'static str) -> bool {
    let read = move |store: &Store| {
        let blobs = store.blobs();
        blobs.exists(sha256).then(|| blobs.scrub(sha256))
    };
    match cache.with_store(read).await {
        Some(Ok(true)) => return true,
        Some(Ok(false)) => {
            tracing::error!("the file {sha256} is wrong on this disk, and is dropped");
            cache.metrics.count_failed_check(found_by);
            cache.damage_found.notify_one();
        }
        Some(Err(error)) => {
            tracing::warn!("{error}");
            cache.metrics.read_errors.inc();
        }
        None => {}
    }
    false
}
