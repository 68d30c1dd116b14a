//! One file, from the claim on it to its place in the store, through any changes of its source.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Checksum, Digest, Error, Origin, Peer, PinnedFile, Reason, Result};
use tokio_util::sync::CancellationToken;

use super::{
    OriginFiles,
    claims::Claims,
    pipeline::Pipeline,
    reader::{End, Reader},
    verdict::{Verdict, checksum_to_compute, judge},
};
use crate::{
    blocking,
    hashing::{FileHasher, Hashed, Link, PIECE_BYTES},
    peers::{Choice, Holding, Setback, Supplier},
    store::{Partial, Provenance, Store},
};

const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A peer that starts a file anew more often than this is of no use.
const MAX_PEER_RESTARTS: u32 = 8;

pub struct FileFetch<'a> {
    pub store: &'a Store,
    pub claims: &'a Claims,
    pub file: &'a PinnedFile,
    /// The file's place in the pin, and its share.
    pub index: usize,
    pub share: usize,
    pub fetch_key: Digest,
    pub sealed: Option<Digest>,
    pub origin: &'a Origin,
    pub origin_files: &'a dyn OriginFiles,
    pub supplier: Option<&'a Arc<Supplier>>,
    pub reader: Arc<Reader>,
    pub stop: &'a CancellationToken,
}

/// How the reading from one source ended.
enum Ending {
    Origin(Result<End>),
    Peer(Peer, Result<Digest, Setback>),
    Rerouted,
    InTheWay,
}

enum Next {
    Accept,
    GoOn,
    StartOver,
    /// Fails, and drops what has arrived.
    Discard(Error),
}

#[derive(Default)]
struct History {
    rejected: Vec<Digest>,
    origin_restarts: u32,
    peer_restarts: u32,
    /// How often it has given its claim to another model.
    yields: u32,
}

pub fn stopped() -> Error {
    Error::new(Reason::Internal, "the download was stopped; it goes on from here when it is asked for again")
}

/// The stored file, unless the seal or the origin's checksum says that this revision has other bytes.
pub fn held(store: &Store, fetch_key: Digest, sealed: Option<Digest>, stated: Option<&Checksum>) -> Option<Provenance> {
    let held = store.held(fetch_key)?;
    let is_right = match sealed {
        Some(sealed) => sealed == held.sha256,
        None => stated.is_none_or(|stated| store.has_checksum(&held, stated)),
    };
    is_right.then_some(held)
}

impl FileFetch<'_> {
    pub async fn run(&self) -> Result<Provenance> {
        let mut history = History::default();
        loop {
            if let Some(provenance) = self.run_with_claim(&mut history).await? {
                self.reader.progress.set(provenance.size);
                return Ok(provenance);
            }
            history.yields += 1;
            self.supplier.inspect(|supplier| supplier.offers.withdraw(self.index));
            self.claims.let_others_in().await;
        }
    }

    /// `None` if it has given up the claim for now.
    async fn run_with_claim(&self, history: &mut History) -> Result<Option<Provenance>> {
        let claim = self.unless_stopped(self.claims.take(self.store, self.fetch_key)).await??;
        let (store, fetch_key, sealed) = (self.store.clone(), self.fetch_key, self.sealed);
        let stated = self.file.checksum.clone();
        if let Some(held) = blocking(move || held(&store, fetch_key, sealed, stated.as_ref())).await {
            return Ok(Some(held));
        }
        let (size, resumable) = (self.file.size, self.reader.joinable);
        let partial = blocking(move || claim.open(size, resumable)).await?;
        let Some((Hashed { size, sha256, checksum, .. }, partial)) = self.read(partial, history).await? else {
            return Ok(None);
        };
        let provenance = Provenance::now(sha256, size, self.origin.to_string(), self.file.path.clone());
        let provenance = Provenance { checksum, ..provenance };
        blocking(move || partial.commit(&provenance).map(|()| Some(provenance))).await
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.stop.run_until_cancelled(work).await.ok_or_else(stopped)
    }

    async fn read(&self, partial: Partial, history: &mut History) -> Result<Option<(Hashed, Partial)>> {
        let (mut hasher, mut partial) = self.resume(partial).await?;
        loop {
            let choice = match self.supplier.filter(|_| self.file.size != Some(0)) {
                Some(supplier) => self.unless_stopped(supplier.choose(self.share)).await?,
                None => Choice::Origin,
            };
            let is_cut_short =
                !partial.length().is_multiple_of(PIECE_BYTES as u64) && Some(partial.length()) != self.file.size;
            if is_cut_short || (choice == Choice::Origin && !self.reader.joinable && partial.length() > 0) {
                (hasher, partial) = self.start_over(partial).await?;
            }
            self.reader.progress.set(partial.length());
            let (state, offer) = (hasher.state(), self.offer(&partial));
            let mut pipeline = Pipeline::start(hasher, partial, offer);
            let ending = self.unless_stopped(self.read_from(choice, state, &mut pipeline, history.yields)).await;
            (hasher, partial) = pipeline.finish().await?;

            let hashed = hasher.clone().finish();
            let next = match ending? {
                Ending::Rerouted => Next::GoOn,
                Ending::InTheWay => return Ok(None),
                Ending::Origin(outcome) => self.after_origin(outcome, &hashed, history).await?,
                Ending::Peer(peer, outcome) => self.after_peer(&peer, outcome, &hashed, history).await,
            };
            match next {
                Next::Accept => return Ok(Some((hashed, partial))),
                Next::GoOn => {}
                Next::StartOver => (hasher, partial) = self.start_over(partial).await?,
                Next::Discard(error) => return self.start_over(partial).await.and(Err(error)),
            }
        }
    }

    async fn read_from(&self, choice: Choice, state: Link, pipeline: &mut Pipeline, yields: u32) -> Ending {
        let reading = async {
            match (&choice, self.supplier) {
                (Choice::Peer(peer), Some(supplier)) => {
                    let (judge, slow) = (supplier.clone(), peer.clone());
                    let following = async {
                        let file = supplier.open(peer, self.index).await?;
                        self.reader.follow(&file, state, pipeline, Arc::new(move || judge.find_slow(&slow))).await
                    };
                    Ending::Peer(peer.clone(), following.await)
                }
                // Nobody has to be asked what an empty file holds.
                _ if self.file.size == Some(0) => Ending::Origin(Ok(End::Certain)),
                _ => Ending::Origin(self.read_origin(pipeline).await),
            }
        };
        let Some(supplier) = self.supplier.filter(|_| self.file.size != Some(0)) else { return reading.await };
        tokio::select! {
            biased;
            ending = reading => ending,
            () = supplier.replaced(self.share, &choice) => Ending::Rerouted,
            () = self.claims.until_in_the_way(self.fetch_key, &self.reader.progress, yields), if choice != Choice::Origin => Ending::InTheWay,
        }
    }

    async fn read_origin(&self, pipeline: &mut Pipeline) -> Result<End> {
        let source = self.origin_files.source(self.file).await?;
        self.reader.read(&source, pipeline).await
    }

    async fn after_origin(&self, outcome: Result<End>, hashed: &Hashed, history: &mut History) -> Result<Next> {
        Ok(match outcome {
            Ok(end) => match judge(self.file, self.sealed, hashed, end, &history.rejected) {
                Verdict::Accept => Next::Accept,
                Verdict::Refuse(error) => Next::Discard(error),
                Verdict::ReadAgain(why) => {
                    if end == End::Certain {
                        self.reader.lanes.metrics.count_failed_check("download");
                    }
                    tracing::warn!("reading {} again: {why}", self.file.path);
                    history.rejected.push(hashed.sha256);
                    Next::StartOver
                }
            },
            Err(error) if error.reason == Reason::SourceChanged => Next::Discard(error),
            // What has arrived is kept for the next run.
            Err(error) if self.reader.joinable => return Err(error),
            Err(error) => {
                history.origin_restarts += 1;
                let patience = self.unless_stopped(self.reader.patience.after(error, history.origin_restarts)).await?;
                patience.map_or_else(Next::Discard, |()| Next::StartOver)
            }
        })
    }

    /// No failure of a peer fails the file: there is always another source.
    async fn after_peer(
        &self,
        peer: &Peer,
        outcome: Result<Digest, Setback>,
        hashed: &Hashed,
        history: &mut History,
    ) -> Next {
        let (Some(supplier), path) = (self.supplier, &self.file.path) else { return Next::GoOn };
        let has_pinned_size = self.file.size.is_none_or(|size| size == hashed.size);
        let (wrong, next) = match outcome {
            Ok(sha256) if sha256 == hashed.sha256 => match judge(self.file, self.sealed, hashed, End::Certain, &[]) {
                Verdict::Accept if has_pinned_size => return Next::Accept,
                _ => (format!("its {path} is not this revision's"), Next::StartOver),
            },
            Err(Setback::WrongPiece(offset)) => (format!("its piece of {path} at byte {offset} is wrong"), Next::GoOn),
            Err(Setback::Unreachable(why)) => {
                supplier.avoid_for_now(peer, &why);
                return Next::GoOn;
            }
            moved_or_diverged => {
                history.peer_restarts += 1;
                if history.peer_restarts > MAX_PEER_RESTARTS {
                    supplier.avoid_for_now(peer, &format!("it keeps starting {path} anew"));
                }
                if !matches!(moved_or_diverged, Err(Setback::Moved)) {
                    return Next::StartOver;
                }
                tokio::time::sleep(RETRY_PAUSE * history.peer_restarts).await;
                return Next::GoOn;
            }
        };
        self.reader.lanes.metrics.wrong_pieces.inc();
        supplier.avoid(peer, &wrong);
        if let Ok(file) = supplier.open(peer, self.index).await {
            file.doubt().await;
        }
        next
    }

    /// Offers what is on disk, and returns what offers more as it is written.
    fn offer(&self, partial: &Partial) -> impl FnMut(u64) + Send + 'static {
        let (supplier, index, files, reading) =
            (self.supplier.cloned(), self.index, partial.files(), partial.reading());
        let offer = move |bytes| {
            supplier
                .iter()
                .for_each(|it| it.offers.set(index, Holding::Partial { files: files.clone(), bytes, reading }));
        };
        offer(partial.length() - partial.length() % PIECE_BYTES as u64);
        offer
    }

    fn hasher(&self) -> FileHasher {
        FileHasher::new(self.file, checksum_to_compute(self.file, self.sealed))
    }

    async fn start_over(&self, mut partial: Partial) -> Result<(FileHasher, Partial)> {
        self.supplier.inspect(|supplier| supplier.offers.withdraw(self.index));
        self.reader.remains.lock().unwrap().take();
        Ok((self.hasher(), blocking(move || partial.clear().map(|()| partial)).await?))
    }

    async fn resume(&self, mut partial: Partial) -> Result<(FileHasher, Partial)> {
        let (hasher, reader, stop) = (self.hasher(), self.reader.clone(), self.stop.clone());
        blocking(move || {
            let found = |length| {
                reader.progress.set(length);
                !stop.is_cancelled()
            };
            partial.resume(hasher, found).map(|hasher| (hasher, partial))
        })
        .await
    }
}
