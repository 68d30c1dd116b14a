//! Fetches one revision's files, with a `Fetcher::get` for each distinct one. `publish.rs` makes
//! them visible.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::{Arc, Mutex},
};

use futures::{FutureExt, StreamExt, future::join_all, stream};
use modelcache_manifest::{
    Digest, Error, FetchKey, MAX_SHARES, Pin, PinnedFile, Result, Seal, SealedFile,
};
use modelcache_store::{
    Activity, ModelId, Store,
    blob::{Blob, Expected, Lease, SalvageSource},
    space::{Footprint, Needs, Reservation},
};
use modelcache_transfer::{Batch, BlobRequest, OriginSource, Priority, Progress, ShareProgress};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{Cache, sharing::PeerSharing};

/// A file up to this size waits for round trips and syncs, and not for a core or the link.
const SMALL_FILE_BYTES: u64 = 8 << 20;
/// Each share has one large file in flight, and this many small ones.
const SMALL_FILES_IN_A_SHARE: usize = 3;

pub struct RevisionFetch<'a> {
    pub cache: &'a Cache,
    pub model: ModelId,
    pub pin: Arc<Pin>,
    pub origin: Arc<dyn OriginSource>,
    /// Without it, every file comes from the origin.
    pub peers: Option<Arc<PeerSharing>>,
    pub progress: &'a Progress,
    pub priority: watch::Receiver<Priority>,
    /// Gets every file that is found or fetched. It outlasts a failed attempt, so that an eviction
    /// that makes room for the next one spares those files.
    pub lease: Arc<Lease>,
    /// Ends the fetch early. What has arrived is kept.
    pub stop: &'a CancellationToken,
}

/// A revision whose files are all stored.
pub struct Fetched {
    pub seal: Seal,
    pub(super) activity: Activity,
}

/// One blob, which serves all paths of the pin that have the same fetch key.
#[derive(Clone, Copy)]
struct DistinctFile {
    key: FetchKey,
    /// The index of its first path in the pin.
    index: usize,
    share: usize,
    paths: u64,
    sealed: Option<Digest>,
}

/// What the store had at the start of an attempt.
struct Prepared {
    activity: Activity,
    stored: HashMap<FetchKey, Blob>,
    /// What is left of a damaged copy, by the files' indexes.
    salvage: Vec<SalvageSource>,
}

impl RevisionFetch<'_> {
    /// Gets every file into the store, verified. `seal` is the content that it must have, if known.
    pub async fn fetch_files(&self, seal: Option<&Seal>) -> Result<Fetched> {
        loop {
            let fetched = self.find_or_download(seal).await?;
            if self
                .recheck(fetched.seal.files.iter().map(Blob::from).collect())
                .await?
            {
                return Ok(fetched);
            }
        }
    }

    /// Reads those of the blobs that were stored before this revision's download. Returns false if
    /// any was wrong, and so is gone.
    async fn recheck(&self, blobs: Vec<Blob>) -> Result<bool> {
        let lease = self.lease.clone();
        let stop = self.stop.clone();
        let cache = self.cache.clone();
        let recheck = move |store: &Store| {
            let mut are_right = true;
            for blob in blobs {
                if stop.is_cancelled() {
                    return Err(Error::stopped());
                }
                let is_stored = store.blobs().exists(blob.sha256);
                if !store.blobs().recheck(blob, &lease)? {
                    are_right = false;
                    if is_stored {
                        tracing::error!(
                            "the file {} is wrong on this disk; fetching it again",
                            blob.sha256
                        );
                        cache.metrics.count_failed_check("reuse");
                        cache.damage_found.notify_one();
                    }
                }
            }
            Ok(are_right)
        };
        self.cache.with_store(recheck).await
    }

    async fn find_or_download(&self, seal: Option<&Seal>) -> Result<Fetched> {
        let files = distinct_files(&self.pin, seal);
        let Prepared {
            activity,
            mut stored,
            salvage,
        } = self.prepare(files.clone()).await?;
        self.announce_start(&files, &stored);

        let missing: Vec<_> = files
            .into_iter()
            .filter(|file| !stored.contains_key(&file.key))
            .collect();
        let keys: Vec<_> = missing.iter().map(|file| file.key).collect();
        // The stored files are read while the others arrive. The caller acts on what that finds.
        let rechecking = self.recheck(stored.values().copied().collect());
        let (outcome, _) = tokio::join!(self.download_all(missing, &salvage), rechecking);
        // Space is released after a success too, since another process may have stored a file
        // between the check and the reservation.
        let released = self
            .cache
            .with_store(move |store| store.space().release(keys))
            .await;
        stored.extend(outcome?);
        released?;

        let seal_file = |file: &PinnedFile| {
            let blob = stored[&self.pin.fetch_key(file)];
            // One blob may serve several paths, and its download has met only the first one's
            // digest.
            if let Some(signed) = file.signed.filter(|signed| *signed != blob.sha256) {
                return Err(Error::changed_since_signing(signed, blob.sha256).about(&file.path));
            }
            Ok(SealedFile {
                path: file.path.clone(),
                size: blob.size,
                sha256: blob.sha256,
            })
        };
        let files = self
            .pin
            .files()
            .iter()
            .map(seal_file)
            .collect::<Result<_>>()?;
        Ok(Fetched {
            seal: Seal { files },
            activity,
        })
    }

    /// Leases the files that are stored already, and reserves space for the others.
    async fn prepare(&self, files: Vec<DistinctFile>) -> Result<Prepared> {
        let model = self.model.clone();
        let pin = self.pin.clone();
        let lease = self.lease.clone();
        let prepare = move |store: &Store| {
            let activity = store.begin()?;
            // All keys are leased first, since finding a file may mean reading all of it.
            for file in &files {
                lease.hold_key(file.key);
            }

            let mut stored = HashMap::new();
            let mut missing = Vec::new();
            for file in files {
                let pinned = &pin.files()[file.index];
                let expected = Expected {
                    sha256: file.sealed,
                    checksum: pinned.checksum.clone(),
                };
                if let Some(blob) = store.blobs().find(file.key, &expected, &lease) {
                    stored.insert(file.key, blob);
                } else {
                    missing.push(Reservation {
                        key: file.key,
                        size: pinned.size.unwrap_or(0),
                    });
                }
            }
            let record = store.model(&model).record(&pin.id().revision())?;
            store.space().reserve(&Needs {
                files: missing,
                revision: if record.is_some() {
                    Footprint::default()
                } else {
                    footprint_of(&pin)
                },
            })?;

            let salvage = match record {
                Some(record) => store.revision(&model, &record).salvage_sources(),
                None => Vec::new(),
            };
            Ok(Prepared {
                activity,
                stored,
                salvage,
            })
        };
        self.cache.with_store(prepare).await
    }

    /// Counts the bytes that need no download as done, and offers the stored files to peers.
    fn announce_start(&self, files: &[DistinctFile], stored: &HashMap<FetchKey, Blob>) {
        let mut shares = vec![ShareProgress::default(); self.pin.files().len().min(MAX_SHARES)];
        for file in files {
            let mut paths_done = file.paths - 1;
            if let Some(blob) = stored.get(&file.key) {
                paths_done += 1;
                self.offer_stored(file, *blob);
            }
            let size = self.pinned(file).size.unwrap_or(0);
            shares[file.share].size += file.paths * size;
            shares[file.share].servable += paths_done * size;
            shares[file.share].restarts_from_zero |= !self.pinned(file).check.is_resumable();
        }
        self.progress.start(&shares);
        if let Some(peers) = &self.peers {
            peers.request_route();
        }
    }

    /// The first failure stops the other downloads. Those are awaited, so that all their bytes are
    /// on disk when this returns.
    async fn download_all(
        &self,
        mut files: Vec<DistinctFile>,
        salvage: &[SalvageSource],
    ) -> Result<HashMap<FetchKey, Blob>> {
        // The largest go first, since a file is hashed serially and the last to end sets the time.
        // All nodes use this order, so none waits for a file that its parent has queued for later.
        files.sort_by_key(|file| (Reverse(self.pinned(file).size), &self.pinned(file).path));
        // Each share has its own queues, so that one whose reader is slow holds up no other.
        let mut queues = HashMap::<_, Vec<_>>::new();
        for file in files {
            let is_large = self.pinned(&file).size > Some(SMALL_FILE_BYTES);
            queues.entry((file.share, is_large)).or_default().push(file);
        }

        let attempt = Attempt {
            fetch: self,
            batch: self
                .cache
                .fetcher
                .batch(self.progress.clone(), self.priority.clone()),
            salvage,
            stop: self.stop.child_token(),
            outcome: Mutex::new(Ok(HashMap::new())),
        };
        let run = |((_, is_large), files): ((usize, bool), Vec<DistinctFile>)| {
            let at_once = if is_large { 1 } else { SMALL_FILES_IN_A_SHARE };
            stream::iter(files)
                .for_each_concurrent(at_once, |file| attempt.run(file))
                .boxed()
        };
        join_all(queues.into_iter().map(run)).await;
        attempt.outcome.into_inner().unwrap()
    }

    fn pinned(&self, file: &DistinctFile) -> &PinnedFile {
        &self.pin.files()[file.index]
    }

    fn offer_stored(&self, file: &DistinctFile, blob: Blob) {
        if let Some(peers) = &self.peers {
            peers.offer(file.index, self.cache.fetcher.reader(blob));
        }
    }
}

/// One attempt at the files that are not stored.
struct Attempt<'a> {
    fetch: &'a RevisionFetch<'a>,
    batch: Arc<Batch>,
    salvage: &'a [SalvageSource],
    stop: CancellationToken,
    /// The blobs so far, or the first error.
    outcome: Mutex<Result<HashMap<FetchKey, Blob>>>,
}

impl Attempt<'_> {
    async fn run(&self, file: DistinctFile) {
        let result = self.download(&file).await;
        let mut outcome = self.outcome.lock().unwrap();
        let Ok(blobs) = &mut *outcome else { return };
        match result {
            Ok(blob) => {
                blobs.insert(file.key, blob);
            }
            Err(error) => {
                *outcome = Err(error.about(&self.fetch.pinned(&file).path));
                self.stop.cancel();
            }
        }
    }

    async fn download(&self, file: &DistinctFile) -> Result<Blob> {
        if self.stop.is_cancelled() {
            return Err(Error::stopped());
        }
        let fetch = self.fetch;
        let handle = fetch.cache.fetcher.get(BlobRequest {
            key: file.key,
            file: fetch.pinned(file).clone(),
            sealed: file.sealed,
            origin: fetch.origin.clone(),
            peers: fetch.peers.as_ref().map(|peers| peers.source(file.index)),
            salvage: self.salvage.get(file.index).cloned(),
            batch: self.batch.clone(),
            share: file.share,
            stop: self.stop.clone(),
        });
        if let Some(peers) = &fetch.peers {
            peers.offer(file.index, handle.reader());
        }

        let (blob, lease) = handle.done().await?;
        fetch.lease.merge(lease);
        fetch.offer_stored(file, blob);
        Ok(blob)
    }
}

fn distinct_files(pin: &Pin, seal: Option<&Seal>) -> Vec<DistinctFile> {
    let shares = pin.shares();
    let mut files = HashMap::new();
    for (index, pinned) in pin.files().iter().enumerate() {
        let key = pin.fetch_key(pinned);
        let sealed = seal
            .and_then(|seal| seal.files.get(index))
            .map(|file| file.sha256)
            .or(pinned.signed);
        let first = DistinctFile {
            key,
            index,
            share: shares[index],
            paths: 0,
            sealed,
        };
        files.entry(key).or_insert(first).paths += 1;
    }
    files.into_values().collect()
}

/// The space that each distinct file takes. The seal has the sizes that the origin did not state.
pub fn space_needed(pin: &Pin, seal: Option<&Seal>) -> Vec<Reservation> {
    let reservation = |file: DistinctFile| {
        let sealed_size = seal
            .and_then(|seal| seal.files.get(file.index))
            .map(|sealed| sealed.size);
        Reservation {
            key: file.key,
            size: pin.files()[file.index].size.or(sealed_size).unwrap_or(0),
        }
    };
    distinct_files(pin, seal)
        .into_iter()
        .map(reservation)
        .collect()
}

/// What the revision takes apart from its blobs, as far as the pin shows that.
pub fn footprint_of(pin: &Pin) -> Footprint {
    Footprint::of_revision(pin.files().iter().map(|file| &file.path))
}
