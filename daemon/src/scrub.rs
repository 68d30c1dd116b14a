//! Finds damage that no lookup would see: in the background at a limited rate, at once for an
//! admin, or when a peer reports a wrong piece.
//!
//! The scrubber only flags what it finds. The replica's own task quarantines and repairs it. A
//! crash in between loses the flag, and the next scrub finds the file again.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use modelcache_manifest::Digest;
use modelcache_proto::v1::{VerifiedModel, VerifyRequest};
use modelcache_store::{
    ModelId, Store,
    blob::Effort,
    model::{CorruptFile, Integrity, Record},
};
use tracing::Instrument;

use crate::{
    cache::Cache,
    replicas::{id::ReplicaId, replica::Replica, set::Replicas},
};

/// How often every file's size and date are checked. Pods that mount a claim make no lookup, so
/// nothing else would notice a missing file.
const INSPECTION_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub struct ScrubSettings {
    pub interval: Duration,
    pub bytes_per_second: u64,
}

pub struct Scrubber {
    cache: Cache,
    replicas: Arc<Replicas>,
    /// Lets one admin's request read at a time, since each uses all cores.
    verifying: tokio::sync::Mutex<()>,
    /// The blobs that are being hashed because of a peer's report.
    suspects: Mutex<HashSet<Digest>>,
}

#[derive(Clone, Copy)]
enum Speed {
    /// One thread, at this many bytes a second.
    Limited(u64),
    Full,
}

struct Scrubbed {
    record: Arc<Record>,
    corrupt: Vec<CorruptFile>,
}

impl Scrubber {
    pub fn new(cache: Cache, replicas: Arc<Replicas>) -> Self {
        Self {
            cache,
            replicas,
            verifying: tokio::sync::Mutex::default(),
            suspects: Mutex::default(),
        }
    }

    pub async fn inspect_periodically(self: Arc<Self>) {
        loop {
            tokio::time::sleep(INSPECTION_INTERVAL).await;
            for (replica, record) in self.replicas.view().ready() {
                let model = replica.id.model_id();
                let integrity = self
                    .cache
                    .with_store(move |store| store.revision(&model, &record).inspect())
                    .await;
                if integrity != Integrity::Intact {
                    self.replicas.report_changed_file(&replica, "inspection");
                }
            }
        }
    }

    pub async fn scrub_periodically(self: Arc<Self>, settings: ScrubSettings) {
        // Scrubs are remembered here as well as on disk, since a full disk cannot record them.
        let mut recent = HashMap::<ReplicaId, Instant>::new();
        loop {
            tokio::time::sleep(INSPECTION_INTERVAL.min(settings.interval)).await;
            recent.retain(|_, scrubbed_at| scrubbed_at.elapsed() < settings.interval);
            for replica in self.due_for_scrub(settings.interval).await {
                if !recent.contains_key(&replica.id) {
                    self.scrub(&replica, Speed::Limited(settings.bytes_per_second))
                        .await;
                    recent.insert(replica.id.clone(), Instant::now());
                }
            }
        }
    }

    /// The ready replicas that were last read at least `interval` ago, the oldest first.
    async fn due_for_scrub(&self, interval: Duration) -> Vec<Arc<Replica>> {
        let ready = self.replicas.view().ready();
        let find_due = move |store: &Store| {
            let mut due = Vec::new();
            for (replica, record) in ready {
                let scrubbed_at = store
                    .revision(&replica.id.model_id(), &record)
                    .scrubbed_at();
                if scrubbed_at + interval <= SystemTime::now() {
                    due.push((scrubbed_at, replica));
                }
            }
            due.sort_by_key(|(scrubbed_at, _)| *scrubbed_at);
            due.into_iter().map(|(_, replica)| replica).collect()
        };
        self.cache.with_store(find_due).await
    }

    /// Reads all of a replica, and flags its corrupt files. Returns `None` if it is not ready.
    async fn scrub(&self, replica: &Replica, speed: Speed) -> Option<Scrubbed> {
        let record = replica.record()?;
        let model = replica.id.model_id();
        let counter = self.cache.metrics.scrubbed_bytes.clone();
        let read = move |store: &Store| {
            let on_read = |bytes: usize| {
                counter.inc_by(bytes as u64);
                if let Speed::Limited(rate) = speed {
                    std::thread::sleep(Duration::from_secs_f64(bytes as f64 / rate as f64));
                }
            };
            let threads = match speed {
                Speed::Limited(_) => 1,
                Speed::Full => verification_threads(),
            };
            let revision = store.revision(&model, &record);
            let corrupt = revision.find_corrupt_files(Effort {
                threads,
                on_read: &on_read,
            });
            if corrupt.is_empty() {
                revision.note_scrub();
            }
            Scrubbed { record, corrupt }
        };
        let scrubbed = self
            .cache
            .with_store(read)
            .instrument(replica.id.span())
            .await;

        // The replica may have been evicted, or be under repair, by now.
        if replica.record().is_none() || replica.stop.is_cancelled() {
            return None;
        }
        replica
            .id
            .span()
            .in_scope(|| self.flag_corrupt(&scrubbed.corrupt));
        Some(scrubbed)
    }

    /// Flags the files in every replica that has them, since those share the blobs.
    fn flag_corrupt(&self, corrupt: &[CorruptFile]) {
        let view = self.replicas.view();
        for file in corrupt {
            tracing::error!(file = %file.path, "{} is wrong on this disk; repairing it", file.path);
            self.cache.metrics.count_failed_check("scrub");
            for (replica, record) in view.ready() {
                if record
                    .files()
                    .iter()
                    .any(|other| other.sha256 == file.sha256)
                {
                    replica.flag_corrupt(record, file.clone());
                }
            }
        }
        for (_, replica) in view.replicas() {
            if replica.has_flagged_files() {
                replica.invalidate();
            }
        }
    }

    /// Hashes a blob in the background, unless that is under way. If the blob is wrong, the replica
    /// is repaired.
    pub fn check_suspect_blob(self: &Arc<Self>, replica: Arc<Replica>, sha256: Digest) {
        if !self.suspects.lock().unwrap().insert(sha256) {
            return;
        }
        let span = replica.id.span();
        let scrubber = self.clone();
        let check = async move {
            let outcome = scrubber
                .cache
                .with_store(move |store| store.blobs().scrub(sha256))
                .await;
            if outcome == Ok(true) {
                tracing::info!("a peer doubted the file {sha256}, which is right here");
            } else {
                let detail = outcome
                    .err()
                    .map(|error| format!("; {error}"))
                    .unwrap_or_default();
                tracing::error!(
                    "the file {sha256} is wrong on this disk; fetching it again{detail}"
                );
                scrubber.cache.metrics.count_failed_check("peer");
                replica.invalidate();
            }
            scrubber.suspects.lock().unwrap().remove(&sha256);
        };
        tokio::spawn(check.instrument(span));
    }

    /// Scrubs the selected replicas at full speed, for an admin.
    pub async fn verify(&self, request: VerifyRequest) -> Vec<VerifiedModel> {
        let view = self.replicas.view();
        let mut results = Vec::new();
        let verifying = self.verifying.lock().await;
        for (_, replica) in view.replicas() {
            if is_selected(&request, &replica.id.model_id())
                && let Some(result) = self.verify_replica(replica).await
            {
                results.push((replica, result));
            }
        }
        drop(verifying);

        for (replica, result) in &mut results {
            if result.damaged_files.is_empty() {
                continue;
            }
            if request.repair {
                match self.await_repair(replica).await {
                    Ok(()) => result.repaired = true,
                    Err(message) => result.message = message,
                }
            } else if let Some(error) = replica.last_error() {
                result.message = error.message;
            }
        }
        results.into_iter().map(|(_, result)| result).collect()
    }

    /// A replica that is not ready has a result only if it has damage that is still unrepaired.
    async fn verify_replica(&self, replica: &Replica) -> Option<VerifiedModel> {
        let model = replica.id.model_id();
        if let Some(scrubbed) = self.scrub(replica, Speed::Full).await {
            return Some(verified_model(&model, &scrubbed.record, &scrubbed.corrupt));
        }
        let revision = replica.id.revision();
        let known_damage = move |store: &Store| {
            let record = store.model(&model).record(&revision)?;
            let corrupt = store.revision(&model, &record).known_corrupt_files();
            if corrupt.is_empty() {
                None
            } else {
                Some(verified_model(&model, &record, &corrupt))
            }
        };
        self.cache.with_store(known_damage).await
    }

    /// Starts a repair now, and waits until it succeeds or fails once more.
    async fn await_repair(&self, replica: &Replica) -> Result<(), String> {
        let mut changes = self.replicas.subscribe();
        let earlier_failures = replica.failure_count();
        if replica.record().is_none() {
            replica.request();
            replica.wake();
        }
        while replica.record().is_none() {
            if replica.failure_count() != earlier_failures
                && let Some(error) = replica.last_error()
            {
                return Err(error.message);
            }
            if self.replicas.view().writing(&replica.id).is_some() {
                return Err(
                    "no node has it whole, so its writer runs again; see the model's status".into(),
                );
            }
            if replica
                .stop
                .run_until_cancelled(changes.changed())
                .await
                .is_none()
            {
                return Err("it is no longer assigned to this node".into());
            }
        }
        Ok(())
    }
}

pub fn verification_threads() -> usize {
    std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(16)
}

/// An empty namespace or name in the request selects all.
pub fn is_selected(request: &VerifyRequest, model: &ModelId) -> bool {
    let selects = |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual;
    selects(&request.namespace, model.namespace()) && selects(&request.name, model.name().as_str())
}

pub fn verified_model(model: &ModelId, record: &Record, corrupt: &[CorruptFile]) -> VerifiedModel {
    VerifiedModel {
        namespace: model.namespace().into(),
        name: model.name().to_string(),
        revision: record.name(),
        bytes: record.files().iter().map(|file| file.size).sum(),
        damaged_files: corrupt.iter().map(|file| file.path.to_string()).collect(),
        ..VerifiedModel::default()
    }
}
