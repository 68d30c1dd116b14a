//! The task that makes one replica ready. This is where a failed download is tried again.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Desired, Error, Result, Revision};
use modelcache_store::{Store, model::Record};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    download::Downloader,
    earlier_attempts::EarlierAttempts,
    model_dir,
    replica::{Event, Replica},
    set::Replicas,
    state::retry_delay,
    writer_run::WriterHost,
};
use crate::{cache::Cache, control::client::ControlClient, tasks::Tasks, workloads::Workloads};

/// The least time between two attempts, however often the task is woken.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(500);
const SEAL_RETRY_DELAY: Duration = Duration::from_secs(10);
/// The task sleeps until it is woken.
const IDLE: Duration = Duration::MAX;

/// Limits how many replicas check the disk at once. At a start all do, and each takes a thread.
pub struct DiskSlots(Semaphore);

impl Default for DiskSlots {
    fn default() -> Self {
        Self(Semaphore::new(8))
    }
}

pub struct Reconciler {
    pub cache: Cache,
    pub control: ControlClient,
    pub replicas: Arc<Replicas>,
    pub workloads: Arc<dyn Workloads>,
    pub writers: WriterHost,
    pub downloader: Downloader,
    pub tasks: Tasks,
    pub disk_slots: DiskSlots,
}

impl Reconciler {
    /// Takes new assignments, and starts a task for each new replica.
    pub async fn apply(self: &Arc<Self>, desired: Arc<Desired>) {
        for replica in self.replicas.assign(desired).await {
            let span = replica.id.span();
            self.tasks.spawn(self.clone().run(replica).instrument(span));
        }
    }

    /// Runs until the replica is no longer assigned, or the daemon shuts down.
    async fn run(self: Arc<Self>, replica: Arc<Replica>) {
        // When the first of the attempts that have failed in a row began.
        let mut missing_since = None;
        let mut earlier = EarlierAttempts::default();
        loop {
            let view = self.replicas.view();
            let Some((model, revision)) = view
                .model(&replica.id.model)
                .zip(view.revision(&replica.id))
            else {
                return;
            };
            if earlier.retry_token != model.retry_token {
                earlier = EarlierAttempts::for_token(&model.retry_token);
            }
            let revision = revision.clone();
            drop(view);
            let outcome = self
                .make_ready(&replica, &revision, &mut missing_since, &mut earlier)
                .await;
            if replica.stop.is_cancelled() {
                return;
            }
            if outcome.is_ok() {
                missing_since = None;
                earlier = EarlierAttempts::default();
            }

            let delay = match outcome {
                Ok(None) => {
                    replica.apply(Event::Unwanted);
                    IDLE
                }
                Ok(Some(_)) if replica.has_flagged_files() => Duration::ZERO,
                Ok(Some(record)) => {
                    replica.apply(Event::Published(record.clone()));
                    // It is boxed, or the task of every idle replica would have room for it.
                    Box::pin(self.commit_late_seal(&replica, &record)).await
                }
                Err(error) => self.record_failure(&replica, error).await,
            };
            let waiting = tokio::time::timeout(delay, replica.until_woken());
            if replica.stop.run_until_cancelled(waiting).await.is_none() {
                return;
            }
        }
    }

    /// Makes one attempt. Returns `None` if the replica is not here, and not wanted here.
    async fn make_ready(
        &self,
        replica: &Arc<Replica>,
        revision: &Revision,
        missing_since: &mut Option<Instant>,
        earlier: &mut EarlierAttempts,
    ) -> Result<Option<Arc<Record>>> {
        if replica.has_flagged_files() {
            let replica = replica.clone();
            self.cache
                .with_store(move |store| replica.quarantine_flagged_files(store))
                .await?;
        }

        let record = match self.restore_from_disk(replica, revision).await? {
            Some(record) => record,
            None => {
                let since = *missing_since.get_or_insert_with(Instant::now);
                replica.apply(Event::Invalidated);
                self.hide_damaged(replica).await?;
                let Some(record) = self.obtain_while_wanted(replica, revision, earlier).await?
                else {
                    return Ok(None);
                };
                self.cache
                    .metrics
                    .observe_time_to_ready(replica.is_awaited(), since.elapsed());
                record
            }
        };

        let record = Arc::new(record);
        self.check_files(replica, &record).await;
        self.replicas
            .present(&replica.id, self.workloads.clone())
            .await?;
        Ok(Some(record))
    }

    /// Succeeds if the replica is intact, or if the files that it lacks are still stored as blobs.
    async fn restore_from_disk(
        &self,
        replica: &Arc<Replica>,
        revision: &Revision,
    ) -> Result<Option<Record>> {
        let replica = replica.clone();
        let revision = revision.clone();
        let restore = move |store: &Store| {
            let model = replica.id.model_id();
            let Some(record) = model_dir::find_record(store, &model, &revision)? else {
                return Ok(None);
            };
            let folder = store.revision(&model, &record);
            if folder.is_intact()? {
                return Ok(Some(record));
            }
            replica.note_damage(&folder.known_corrupt_files());
            match folder.restore_from_blobs() {
                Ok(is_restored) => Ok(is_restored.then_some(record)),
                // A download hides the folder, makes room, and reports what still fails.
                Err(_) => Ok(None),
            }
        };
        let _slot = self.disk_slots.0.acquire().await;
        self.cache.with_store(restore).await
    }

    async fn hide_damaged(&self, replica: &Replica) -> Result<()> {
        let id = replica.id.clone();
        let workloads = self.workloads.clone();
        self.cache
            .with_store(move |store| {
                workloads.hide_damaged(store.model(&id.model_id()), &id.revision())
            })
            .await
    }

    /// Returns `None` if the replica is not wanted, or stops being wanted. What has arrived is
    /// kept.
    async fn obtain_while_wanted(
        &self,
        replica: &Arc<Replica>,
        revision: &Revision,
        earlier: &mut EarlierAttempts,
    ) -> Result<Option<Record>> {
        if !replica.is_wanted() {
            return Ok(None);
        }
        let stop = replica.stop.child_token();
        // It is boxed, or the task of every idle replica would have room for it.
        let mut obtaining = Box::pin(self.obtain(replica, revision, earlier, &stop));
        tokio::select! {
            outcome = &mut obtaining => outcome.map(Some),
            () = replica.until_unwanted() => {
                stop.cancel();
                Ok(obtaining.await.ok())
            }
        }
    }

    /// Gets the files from a writer on this node, or else by a download, and publishes them.
    async fn obtain(
        &self,
        replica: &Arc<Replica>,
        revision: &Revision,
        earlier: &mut EarlierAttempts,
        stop: &CancellationToken,
    ) -> Result<Record> {
        let waiting = stop.run_until_cancelled(self.writers.await_writer(replica, revision));
        let written = waiting.await.ok_or_else(Error::stopped)??;
        match written {
            Some(record) => Ok(record),
            None => {
                self.downloader
                    .download(replica, revision, earlier, stop)
                    .await
            }
        }
    }

    /// Looks for signs that the files will not load, once for each replica.
    async fn check_files(&self, replica: &Replica, record: &Arc<Record>) {
        if replica.warnings.get().is_some() || replica.id.model.is_compile_cache() {
            return;
        }
        let model = replica.id.model_id();
        let record = record.clone();
        let _slot = self.disk_slots.0.acquire().await;
        let warnings = self
            .cache
            .with_store(move |store| store.revision(&model, &record).warnings())
            .await;
        for warning in replica.warnings.get_or_init(|| warnings) {
            tracing::warn!(reason = %warning.reason, "{warning}");
        }
    }

    /// Commits the seal of a revision that was published while the control plane was unreachable.
    /// Returns how long the task may sleep.
    async fn commit_late_seal(&self, replica: &Replica, record: &Record) -> Duration {
        let is_unsealed = self
            .replicas
            .view()
            .revision(&replica.id)
            .is_some_and(|revision| revision.seal.is_none());
        if !is_unsealed {
            return IDLE;
        }
        let committing = self.control.commit_seal(&replica.id, &record.seal);
        match replica.stop.run_until_cancelled(committing).await {
            Some(Ok(_)) => IDLE,
            _ => SEAL_RETRY_DELAY,
        }
    }

    /// Returns how long the task should sleep before its next attempt.
    async fn record_failure(&self, replica: &Replica, error: Error) -> Duration {
        if replica.last_error().as_ref() != Some(&error) {
            tracing::error!(reason = %error.reason, "{error}");
        }
        self.cache.metrics.count_failure(error.reason);
        let delay = retry_delay(error.reason, replica.failure_count());
        replica.apply(Event::Failed {
            error,
            bytes_done: replica.progress.done(),
        });
        replica
            .stop
            .run_until_cancelled(tokio::time::sleep(MIN_RETRY_DELAY))
            .await;
        delay
    }
}
