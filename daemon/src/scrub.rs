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

use modelcache_manifest::{Digest, Error};
use modelcache_proto::v1::{VerifiedModel, VerifyRequest};
use modelcache_store::{
    ModelId, Store,
    blob::Effort,
    model::{CorruptFile, Findings, Record, UnreadableFile},
};
use tracing::Instrument;

use crate::{
    cache::Cache,
    mend::Mender,
    replicas::{id::ReplicaId, replica::Replica, set::Replicas},
};

const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// A file counts as damaged once the disk has failed to give its bytes in this many scrubs in a
/// row.
const MAX_MEDIA_ERRORS: u32 = 3;

#[derive(Clone, Copy)]
pub struct ScrubSettings {
    pub interval: Duration,
    pub bytes_per_second: u64,
}

impl ScrubSettings {
    /// How often the replicas are inspected, and those that are due are scrubbed.
    pub fn check_interval(self) -> Duration {
        self.interval.min(MAX_CHECK_INTERVAL)
    }
}

pub struct Scrubber {
    cache: Cache,
    replicas: Arc<Replicas>,
    mender: Arc<Mender>,
    /// For each replica, in how many scrubs in a row the disk has failed to read one of its files.
    media_errors: Mutex<HashMap<ReplicaId, u32>>,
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
    findings: Findings,
}

impl Scrubber {
    pub fn new(cache: Cache, replicas: Arc<Replicas>, mender: Arc<Mender>) -> Self {
        Self {
            cache,
            replicas,
            mender,
            media_errors: Mutex::default(),
            verifying: tokio::sync::Mutex::default(),
            suspects: Mutex::default(),
        }
    }

    pub async fn scrub_periodically(self: Arc<Self>, settings: ScrubSettings) {
        // Scrubs are remembered here as well as on disk, since a full disk cannot record them.
        let mut recent = HashMap::<ReplicaId, Instant>::new();
        loop {
            tokio::time::sleep(settings.check_interval()).await;
            recent.retain(|_, scrubbed_at| scrubbed_at.elapsed() < settings.interval);
            for replica in self.due_for_scrub(settings.interval).await {
                if recent.contains_key(&replica.id) {
                    continue;
                }
                let scrubbed = self
                    .scrub(&replica, Speed::Limited(settings.bytes_per_second))
                    .await;
                // A file that could not be read is tried again at the next check.
                if scrubbed.is_none_or(|scrubbed| scrubbed.findings.unreadable.is_empty()) {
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
                Speed::Full => Effort::all_cores().threads,
            };
            let revision = store.revision(&model, &record);
            let findings = revision.find_corrupt_files(Effort {
                threads,
                on_read: &on_read,
            });
            if findings.corrupt.is_empty() && findings.unreadable.is_empty() {
                revision.note_scrub();
            }
            Scrubbed { record, findings }
        };
        let mut scrubbed = self
            .cache
            .with_store(read)
            .instrument(replica.id.span())
            .await;

        // The replica may have been evicted, or be under repair, by now.
        if replica.record().is_none() || replica.stop.is_cancelled() {
            return None;
        }
        let _span = replica.id.span().entered();
        self.judge_read_errors(&replica.id, &mut scrubbed.findings);
        self.flag_corrupt(&scrubbed.findings.corrupt);
        Some(scrubbed)
    }

    /// A failure to read is no damage, unless the disk keeps failing on that replica.
    fn judge_read_errors(&self, replica: &ReplicaId, findings: &mut Findings) {
        if let Some(first) = findings.unreadable.first() {
            tracing::error!(
                "{} files could not be checked: {}",
                findings.unreadable.len(),
                first.error
            );
            self.cache
                .metrics
                .read_errors
                .inc_by(findings.unreadable.len() as u64);
        }
        let is_media_error = |unreadable: &UnreadableFile| unreadable.is_media_error;
        let mut media_errors = self.media_errors.lock().unwrap();
        let in_a_row = media_errors.remove(replica).unwrap_or(0) + 1;
        if !findings.unreadable.iter().any(is_media_error) {
            return;
        }
        if in_a_row < MAX_MEDIA_ERRORS {
            media_errors.insert(replica.clone(), in_a_row);
        } else {
            let lost = findings
                .unreadable
                .extract_if(.., |unreadable| is_media_error(unreadable));
            findings
                .corrupt
                .extend(lost.map(|unreadable| unreadable.file));
        }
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
            // A blob or a table that is only lost is put back first.
            scrubber.mender.inspect(&replica).await;
            let scrub = move |store: &Store| {
                let blobs = store.blobs();
                Ok::<_, Error>(blobs.exists(sha256) && !blobs.scrub(sha256)?)
            };
            match scrubber.cache.with_store(scrub).await {
                Ok(false) => {
                    tracing::info!("a peer doubted the file {sha256}, which is not wrong here")
                }
                Ok(true) => {
                    tracing::error!("the file {sha256} is wrong on this disk; fetching it again");
                    scrubber.cache.metrics.count_failed_check("peer");
                    replica.invalidate();
                    scrubber.cache.damage_found.notify_one();
                }
                Err(error) => {
                    tracing::error!("a peer doubted a file, which could not be checked: {error}");
                    scrubber.cache.metrics.read_errors.inc();
                }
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
            self.mender.inspect(replica).await;
            return Some(verified_model(&model, &scrubbed.record, &scrubbed.findings));
        }
        let revision = replica.id.revision();
        let known_damage = move |store: &Store| {
            let record = store.model(&model).record(&revision).ok()??;
            let corrupt = store.revision(&model, &record).known_corrupt_files();
            if corrupt.is_empty() {
                None
            } else {
                let unreadable = Vec::new();
                Some(verified_model(
                    &model,
                    &record,
                    &Findings {
                        corrupt,
                        unreadable,
                    },
                ))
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

/// An empty namespace or name in the request selects all.
pub fn is_selected(request: &VerifyRequest, model: &ModelId) -> bool {
    let selects = |wanted: &str, actual: &str| wanted.is_empty() || wanted == actual;
    selects(&request.namespace, model.namespace()) && selects(&request.name, model.name().as_str())
}

pub fn verified_model(model: &ModelId, record: &Record, findings: &Findings) -> VerifiedModel {
    VerifiedModel {
        namespace: model.namespace().into(),
        name: model.name().to_string(),
        revision: record.name(),
        bytes: record.files().iter().map(|file| file.size).sum(),
        read_error: findings
            .unreadable
            .first()
            .map(|first| first.error.to_string())
            .unwrap_or_default(),
        damaged_files: findings
            .corrupt
            .iter()
            .map(|file| file.path.to_string())
            .collect(),
        ..VerifiedModel::default()
    }
}
