//! Gets every file of a pin into the store, verified.
//!
//! Pieces are fetched lowest offset first over many connections, then hashed from memory and written in order. Memory
//! is one budget for the whole process.

mod buffers;
mod claims;
mod file;
mod follow;
mod pipeline;
mod progress;
mod reader;
mod throttle;
mod verdict;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use modelcache_manifest::{Digest, MAX_SHARES, Pin, PinnedFile, Result, Revision, Seal, SealedFile, Warning};
use modelcache_origin::{FileSource, Files, Origins, RetryPolicy};
use tokio_util::sync::CancellationToken;

use self::{
    buffers::{Allowance, Pool},
    claims::Claims,
    file::FileFetch,
    reader::{Lead, Pace, Reader},
    throttle::Throttle,
};
pub use self::{file::stopped, progress::Progress};
use crate::{
    blocking,
    hashing::PIECE_BYTES,
    metrics::Metrics,
    peers::{Holding, Supplier},
    store::{Activity, Provenance, Record, Remains, Shelf, Store},
};

/// Each hashes on a core of its own.
const LARGE_FILES_AT_ONCE: usize = 8;
/// These wait for round trips and syncs, not for a core.
const SMALL_FILES_AT_ONCE: usize = 48;
const SMALL_FILE_BYTES: u64 = 4 * PIECE_BYTES as u64;

#[derive(Clone)]
pub struct Transfers {
    pub(crate) store: Store,
    pub(crate) origins: Origins,
    pub(crate) lanes: Arc<Lanes>,
    pool: Arc<Pool>,
    claims: Arc<Claims>,
    patience: Duration,
}

/// Limits in bytes a second. The one for peers applies to receiving and to sending, each for itself.
#[derive(Clone, Copy, Default)]
pub struct Bandwidth {
    pub origin: Option<u64>,
    pub peers: Option<u64>,
}

/// What all of a process's traffic passes through.
pub(crate) struct Lanes {
    origin: Throttle,
    peers_in: Throttle,
    pub peers_out: Throttle,
    pub metrics: Metrics,
}

#[derive(Clone)]
pub struct Order<'a> {
    pub pin: &'a Pin,
    /// The content that the revision is known to have.
    pub seal: Option<&'a Seal>,
    pub origin_files: &'a dyn OriginFiles,
    /// Without one, every file comes from the origin.
    pub supplier: Option<&'a Arc<Supplier>>,
    /// By the files' places in the pin. Their right pieces are not fetched again.
    pub remains: &'a [Remains],
    pub progress: &'a Progress,
    /// Ends the fetch early, with all that has arrived kept.
    pub stop: &'a CancellationToken,
}

/// A pin's files at the origin. It is asked only for a file that is about to be read there.
pub trait OriginFiles: Sync {
    fn source<'a>(&'a self, file: &'a PinnedFile) -> BoxFuture<'a, Result<Arc<dyn FileSource>>>;
}

impl OriginFiles for Result<Files> {
    fn source<'a>(&'a self, file: &'a PinnedFile) -> BoxFuture<'a, Result<Arc<dyn FileSource>>> {
        async move { self.as_ref().map_err(Clone::clone)?(file) }.boxed()
    }
}

/// Every file is stored, and ready to be published.
pub struct Fetched {
    pub seal: Seal,
    pub activity: Activity,
    /// To be kept in the record.
    pub warnings: Vec<Warning>,
}

/// One fetch, which serves every path that has the same content.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    file: &'a PinnedFile,
    sealed: Option<Digest>,
    /// The place of its first path in the pin, and that path's share.
    index: usize,
    share: usize,
    other_paths: u64,
}

impl Order<'_> {
    fn offer(&self, file: &Wanted, &Provenance { sha256, size, .. }: &Provenance) {
        self.supplier.inspect(|supplier| supplier.offers.set(file.index, Holding::Whole { sha256, size }));
    }
}

impl Transfers {
    /// A file that makes no headway for `patience` fails.
    pub fn new(store: Store, origins: Origins, patience: Duration, bandwidth: Bandwidth) -> Self {
        let [origin, peers_in, peers_out] = [bandwidth.origin, bandwidth.peers, bandwidth.peers].map(Throttle::new);
        let lanes = Arc::new(Lanes { origin, peers_in, peers_out, metrics: Metrics::default() });
        Self { store, origins, lanes, pool: Pool::new(), claims: Arc::default(), patience }
    }

    pub(crate) async fn fetch(&self, order: Order<'_>) -> Result<Fetched> {
        let Order { pin, progress, .. } = order;
        let keys: Vec<_> = pin.files().iter().map(|file| pin.fetch_key(file).0).collect();
        let (mut wanted, shares) = (HashMap::<Digest, Wanted>::new(), pin.shares());
        for (index, (key, file)) in keys.iter().zip(pin.files()).enumerate() {
            let sealed = order.seal.and_then(|seal| seal.files.get(index)).map(|sealed| sealed.sha256);
            wanted.entry(*key).and_modify(|it| it.other_paths += 1).or_insert(Wanted {
                file,
                sealed,
                index,
                share: shares[index],
                other_paths: 0,
            });
        }

        let store = self.store.clone();
        let needs = wanted.iter().map(|(key, it)| (*key, it.sealed, it.file.clone())).collect();
        let (activity, mut stored) = blocking(move || prepare(&store, needs)).await?;
        let mut at_hand = vec![0; shares.len().min(MAX_SHARES)];
        for (key, it) in &wanted {
            at_hand[it.share] += it.file.size.unwrap_or(0) * (it.other_paths + u64::from(stored.contains_key(key)));
            stored.get(key).inspect(|held| order.offer(it, held));
        }
        progress.start(pin.bytes(), &at_hand);
        order.supplier.inspect(|supplier| supplier.report.send_replace(()));
        wanted.retain(|key, _| !stored.contains_key(key));

        let batch = Batch {
            transfers: self,
            order: &order,
            wanted: &wanted,
            memory: Arc::new(self.pool.allowance()),
            pace: Arc::default(),
            lead: Arc::new(Lead::new(pin.bytes(), order.supplier.cloned())),
            stop: order.stop.child_token(),
            outcome: Mutex::new(Ok(HashMap::new())),
        };
        let outcome = batch.run().await;
        // After a success too: another process may have stored a file between our look and our reservation.
        let (store, unneeded): (_, Vec<_>) = (self.store.clone(), wanted.into_keys().collect());
        let released = blocking(move || store.release(unneeded)).await;
        stored.extend(outcome?);
        released?;

        let files = keys.iter().zip(pin.files()).map(|(key, file)| {
            let Provenance { size, sha256, .. } = stored[key];
            SealedFile { path: file.path.clone(), size, sha256 }
        });
        Ok(Fetched { seal: Seal { files: files.collect() }, activity, warnings: Vec::new() })
    }
}

impl Transfers {
    /// Unpacks what has been fetched, if need be, and makes it visible.
    pub(crate) async fn publish(
        &self,
        fetched: Fetched,
        (shelf, revision): (Shelf, Revision),
        order: Order<'_>,
    ) -> Result<Record> {
        let (store, pin, stop) = (self.store.clone(), order.pin.clone(), order.stop.clone());
        let mut record = Record::new(revision, &pin, fetched.seal, order.progress.traffic());
        record.warnings = fetched.warnings;
        blocking(move || {
            if let Some(archives) = pin.archives() {
                let unpacked = crate::unpack::unpack(&store, &pin, archives, &record.seal, &stop)?;
                record.unpacked = Some(unpacked.files);
                record.warnings = Warning::condense(record.warnings.into_iter().chain(unpacked.warnings));
            }
            store.publish(&fetched.activity, &shelf, &record).map(|_| record)
        })
        .await
    }
}

/// The files of one order that are not stored yet.
struct Batch<'a> {
    transfers: &'a Transfers,
    order: &'a Order<'a>,
    wanted: &'a HashMap<Digest, Wanted<'a>>,
    memory: Arc<Allowance>,
    pace: Arc<Pace>,
    lead: Arc<Lead>,
    stop: CancellationToken,
    outcome: Mutex<Result<HashMap<Digest, Provenance>>>,
}

impl Batch<'_> {
    /// The first failure stops the rest, which are awaited so that what they hold is on disk.
    async fn run(self) -> Result<HashMap<Digest, Provenance>> {
        let file = |key: &Digest| self.wanted[key].file;
        let mut keys: Vec<_> = self.wanted.keys().copied().collect();
        // Largest first, since a file hashes serially and the last one to end sets the time. Every node takes the same
        // order, so none waits for a file that its parent has queued behind one of ours.
        keys.sort_by_key(|key| (std::cmp::Reverse(file(key).size), &file(key).path));
        let (large, small): (Vec<_>, Vec<_>) = keys.iter().partition(|key| file(key).size > Some(SMALL_FILE_BYTES));
        let lane =
            |keys: Vec<Digest>, width| stream::iter(keys).for_each_concurrent(width, |key| self.settle(key)).boxed();
        tokio::join!(lane(large, LARGE_FILES_AT_ONCE), lane(small, SMALL_FILES_AT_ONCE));
        self.outcome.into_inner().unwrap()
    }

    async fn settle(&self, fetch_key: Digest) {
        let result = self.fetch(fetch_key).await;
        match (&mut *self.outcome.lock().unwrap(), result) {
            (Ok(stored), Ok(provenance)) => drop(stored.insert(fetch_key, provenance)),
            (outcome @ Ok(_), Err(error)) => {
                *outcome = Err(error);
                self.stop.cancel();
            }
            (Err(_), _) => {}
        }
    }

    async fn fetch(&self, fetch_key: Digest) -> Result<Provenance> {
        let (Self { transfers, order, stop, .. }, wanted) = (self, self.wanted[&fetch_key]);
        let Wanted { file, sealed, index, share, .. } = wanted;
        let reader = Arc::new(Reader {
            lanes: transfers.lanes.clone(),
            lead: self.lead.clone(),
            size: file.size,
            remains: Mutex::new(order.remains.get(index).cloned()),
            joinable: file.check.allows_joining(),
            memory: self.memory.clone(),
            pace: self.pace.clone(),
            patience: RetryPolicy::new(transfers.patience),
            progress: order.progress.file(share, &transfers.lanes),
        });
        let origin_files = order.origin_files;
        let (store, origin, supplier) = (&transfers.store, order.pin.origin(), order.supplier);
        let claims = &transfers.claims;
        let fetch = FileFetch {
            store,
            claims,
            file,
            index,
            share,
            fetch_key,
            sealed,
            origin,
            origin_files,
            supplier,
            reader,
            stop,
        };
        fetch.run().await.inspect(|stored| order.offer(&wanted, stored)).map_err(|error| error.about(&file.path))
    }
}

/// Finds what is stored already, and reserves space for the rest.
fn prepare(
    store: &Store,
    needs: Vec<(Digest, Option<Digest>, PinnedFile)>,
) -> Result<(Activity, HashMap<Digest, Provenance>)> {
    let activity = store.begin()?;
    let (mut stored, mut missing) = (HashMap::new(), Vec::new());
    for (key, sealed, file) in needs {
        match file::held(store, key, sealed, file.checksum.as_ref()) {
            Some(held) => drop(stored.insert(key, held)),
            None => missing.push((key, file.size.unwrap_or(0))),
        }
    }
    if let Err(error) = store.reserve(&missing) {
        let _ = store.release(missing.iter().map(|(key, _)| *key));
        return Err(error);
    }
    Ok((activity, stored))
}
