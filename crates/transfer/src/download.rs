//! One blob's download, from taking its turn to committing it, through any changes of upstream.
//!
//! This is where a file is read again, or from another upstream. A request to an origin is retried
//! in `upstream/origin.rs` if the file is resumable. Any other file starts over here.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Digest, Error, Peer, Reason, Result};
use modelcache_store::{
    blob::{Blob, FetchLock, Lease, Partial, Provenance},
    hash::{FileHasher, Hashed, Midstate, PIECE_BYTES},
};

use crate::{
    BlobRequest, PeerSource,
    flight::{Flight, Prefix},
    peer::{PeerError, Upstream},
    pipeline::Pipeline,
    resources::Resources,
    task::blocking,
    upstream::{self, Context},
    verdict::{End, Verdict, checksum_to_compute, judge},
};

/// A file lock cannot be awaited, so one that another process holds is tried this often.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The delay before a peer is asked again for a file that it has just moved or restarted.
const PEER_RETRY_DELAY: Duration = Duration::from_millis(50);
/// A peer that restarts a file more often than this is avoided for a while.
const MAX_PEER_RESTARTS: u32 = 8;

pub struct Download {
    context: Arc<Context>,
    flight: Arc<Flight>,
    /// The digests of the readings from the origin that were rejected.
    rejected: Vec<Digest>,
    origin_restarts: u32,
    peer_restarts: u32,
    /// How often it has given up its turn.
    yields: u32,
}

/// How reading from one upstream ended.
enum Ending {
    Origin(Result<End>),
    /// On success, this has the digest that the peer states for the whole file.
    Peer(Peer, Result<Digest, PeerError>),
    /// The route names another upstream now.
    Rerouted,
    /// Nothing arrives from the peer, and another request waits for its turn.
    Stalled,
}

enum Next {
    Commit,
    /// Keep what has arrived, and choose an upstream again.
    Continue,
    /// Drop what has arrived, and choose an upstream again.
    Restart,
    /// Drop what has arrived, and fail.
    Discard(Error),
}

impl Download {
    pub fn new(resources: Arc<Resources>, flight: Arc<Flight>, request: BlobRequest) -> Self {
        Self {
            context: Arc::new(Context::new(resources, request)),
            flight,
            rejected: Vec::new(),
            origin_restarts: 0,
            peer_restarts: 0,
            yields: 0,
        }
    }

    pub async fn run(mut self) -> Result<(Blob, Lease)> {
        let flight = self.flight.clone();
        loop {
            let _turn = self.unless_stopped(flight.take_turn()).await?;
            if let Some((blob, lease)) = self.run_turn().await? {
                self.context.progress.set(blob.size);
                return Ok((blob, lease));
            }
            self.yields += 1;
        }
    }

    fn request(&self) -> &BlobRequest {
        &self.context.request
    }

    /// An empty file has no peers, since nobody has to be asked what it holds.
    fn peers(&self) -> Option<&PeerSource> {
        if self.is_empty() {
            None
        } else {
            self.request().peers.as_ref()
        }
    }

    fn is_empty(&self) -> bool {
        self.request().file.size == Some(0)
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.request()
            .stop
            .run_until_cancelled(work)
            .await
            .ok_or_else(Error::stopped)
    }

    /// Returns `None` if it gives up its turn for now.
    async fn run_turn(&mut self) -> Result<Option<(Blob, Lease)>> {
        let lock = self.unless_stopped(self.lock_key()).await??;
        if let Some(stored) = self.find_stored().await {
            return Ok(Some(stored));
        }

        let size = self.request().file.size;
        let is_resumable = self.context.is_resumable();
        let partial = blocking(move || Partial::open(lock, size, is_resumable)).await?;
        let Some((hashed, partial)) = self.fill(partial).await? else {
            return Ok(None);
        };

        let blob = Blob {
            sha256: hashed.sha256,
            size: hashed.size,
        };
        let request = self.request();
        let provenance = Provenance {
            checksum: hashed.checksum,
            ..Provenance::now(blob, request.origin.address(), request.file.path.clone())
        };
        let lease = self.context.resources.store.blobs().lease();
        blocking(move || {
            partial.commit(&provenance, &lease)?;
            Ok(Some((blob, lease)))
        })
        .await
    }

    async fn lock_key(&self) -> Result<FetchLock> {
        let key = self.request().key;
        loop {
            let store = self.context.resources.store.clone();
            if let Some(lock) = blocking(move || store.blobs().try_lock(key)).await? {
                return Ok(lock);
            }
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        }
    }

    async fn find_stored(&self) -> Option<(Blob, Lease)> {
        let context = self.context.clone();
        blocking(move || {
            let blobs = context.resources.store.blobs();
            let lease = blobs.lease();
            let blob = blobs.find(context.request.key, &context.request.expected(), &lease)?;
            Some((blob, lease))
        })
        .await
    }

    /// Reads from one upstream after another, until the file is complete and right. Returns `None`
    /// if it gives up its turn.
    async fn fill(&mut self, partial: Partial) -> Result<Option<(Hashed, Partial)>> {
        let (mut hasher, mut partial) = self.resume(partial).await?;
        loop {
            let upstream = match self.peers() {
                Some(peers) => {
                    self.unless_stopped(peers.selector.choose(self.request().share))
                        .await?
                }
                None => Upstream::Origin,
            };
            if !self.can_continue(&partial, &upstream) {
                (hasher, partial) = self.restart(partial).await?;
            }

            self.context.progress.set(partial.length());
            let state = hasher.state();
            let mut pipeline = self.start_pipeline(hasher, partial);
            let ending = self
                .unless_stopped(self.read_until_interrupted(&upstream, state, &mut pipeline))
                .await;
            // The pipeline is drained first, so that what has arrived is on disk after a failure.
            (hasher, partial) = pipeline.finish().await?;

            let hashed = hasher.clone().finish();
            let next = match ending? {
                Ending::Rerouted => Next::Continue,
                Ending::Stalled => return Ok(None),
                Ending::Origin(Ok(end)) => self.after_origin(end, &hashed),
                Ending::Origin(Err(error)) => self.after_origin_failure(error).await?,
                Ending::Peer(peer, outcome) => self.after_peer(&peer, outcome, &hashed).await,
            };
            match next {
                Next::Commit => return Ok(Some((hashed, partial))),
                Next::Continue => {}
                Next::Restart => (hasher, partial) = self.restart(partial).await?,
                Next::Discard(error) => {
                    self.restart(partial).await?;
                    return Err(error);
                }
            }
        }
    }

    /// Whether `upstream` can add to the bytes that have arrived.
    fn can_continue(&self, partial: &Partial, upstream: &Upstream) -> bool {
        let length = partial.length();
        let is_complete = Some(length) == self.request().file.size;
        let ends_inside_a_piece = !length.is_multiple_of(PIECE_BYTES as u64) && !is_complete;
        let must_read_all = *upstream == Upstream::Origin && !self.context.is_resumable();
        length == 0 || !(ends_inside_a_piece || must_read_all)
    }

    /// Starts a pipeline that offers each full piece to readers once it is written.
    fn start_pipeline(&self, hasher: FileHasher, partial: Partial) -> Pipeline {
        let flight = self.flight.clone();
        let offer = move |partial: &Partial| {
            flight.offer(Prefix {
                files: partial.files(),
                bytes: partial.length() - partial.length() % PIECE_BYTES as u64,
                attempt: partial.attempt(),
            });
        };
        offer(&partial);
        Pipeline::start(&self.context.resources, hasher, partial, offer)
    }

    async fn read_until_interrupted(
        &self,
        upstream: &Upstream,
        state: Midstate,
        pipeline: &mut Pipeline,
    ) -> Ending {
        let reading = self.read(upstream, state, pipeline);
        let Some(peers) = self.peers() else {
            return reading.await;
        };
        tokio::select! {
            biased;
            ending = reading => ending,
            () = peers.selector.until_rerouted(self.request().share, upstream) => Ending::Rerouted,
            () = self.until_stalled(), if *upstream != Upstream::Origin => Ending::Stalled,
        }
    }

    async fn read(&self, upstream: &Upstream, state: Midstate, pipeline: &mut Pipeline) -> Ending {
        if self.is_empty() {
            return Ending::Origin(Ok(End::Certain));
        }
        match (upstream, self.peers()) {
            (Upstream::Peer(peer), Some(peers)) => {
                let outcome =
                    upstream::peer::read(&self.context, peers, peer, state, pipeline).await;
                Ending::Peer(peer.clone(), outcome)
            }
            _ => Ending::Origin(upstream::origin::read(&self.context, pipeline).await),
        }
    }

    /// Ends when nothing has arrived for a while, and another request waits for its turn.
    ///
    /// Each request has its own route. So two nodes can each be reading from the other, while the
    /// request that would read the origin waits behind them. The time is random, so that only one
    /// of the two gives way. It doubles with each yield, since resuming means reading the file.
    async fn until_stalled(&self) {
        loop {
            let before = self.context.progress.done();
            let milliseconds = fastrand::u64(1000..3000) << self.yields.min(4);
            tokio::time::sleep(Duration::from_millis(milliseconds)).await;
            if self.flight.has_waiters() && self.context.progress.done() == before {
                return;
            }
        }
    }

    fn after_origin(&mut self, end: End, hashed: &Hashed) -> Next {
        let request = self.request();
        match judge(&request.file, request.sealed, hashed, end, &self.rejected) {
            Verdict::Accept => Next::Commit,
            Verdict::Refuse(error) => Next::Discard(error),
            Verdict::ReadAgain(cause) => {
                if end == End::Certain {
                    self.context.resources.counters.wrong_files.inc();
                }
                tracing::warn!("reading {} again: {cause}", request.file.path);
                self.rejected.push(hashed.sha256);
                Next::Restart
            }
        }
    }

    async fn after_origin_failure(&mut self, error: Error) -> Result<Next> {
        if error.reason == Reason::SourceChanged {
            return Ok(Next::Discard(error));
        }
        // A resumable file has had its retries already. Its bytes stay, to be resumed.
        if self.context.is_resumable() {
            return Err(error);
        }
        self.origin_restarts += 1;
        let delay = self.context.retry_policy.after(error, self.origin_restarts);
        Ok(match self.unless_stopped(delay).await? {
            Ok(()) => Next::Restart,
            Err(error) => Next::Discard(error),
        })
    }

    /// No failure of a peer fails the download, since there is always another upstream.
    async fn after_peer(
        &mut self,
        peer: &Peer,
        outcome: Result<Digest, PeerError>,
        hashed: &Hashed,
    ) -> Next {
        let context = self.context.clone();
        let BlobRequest {
            file,
            sealed,
            peers,
            ..
        } = &context.request;
        let Some(peers) = peers else {
            return Next::Continue;
        };
        let path = &file.path;
        match outcome {
            Ok(stated) if stated == hashed.sha256 => {
                let has_pinned_size = file.size.is_none_or(|size| size == hashed.size);
                if has_pinned_size
                    && judge(file, *sealed, hashed, End::Certain, &[]) == Verdict::Accept
                {
                    return Next::Commit;
                }
                self.reject_peer(peers, peer, &format!("its {path} is not this revision's"))
                    .await;
                Next::Restart
            }
            Err(PeerError::WrongPiece(offset)) => {
                let cause = format!("its piece of {path} at byte {offset} is wrong");
                self.reject_peer(peers, peer, &cause).await;
                Next::Continue
            }
            Err(PeerError::Unreachable(cause)) => {
                peers.selector.avoid_for_now(peer, &cause);
                Next::Continue
            }
            Err(PeerError::Moved) => {
                self.count_peer_restart(peers, peer);
                tokio::time::sleep(PEER_RETRY_DELAY * self.peer_restarts).await;
                Next::Continue
            }
            Ok(_) | Err(PeerError::Diverged | PeerError::Busy) => {
                self.count_peer_restart(peers, peer);
                Next::Restart
            }
        }
    }

    fn count_peer_restart(&mut self, peers: &PeerSource, peer: &Peer) {
        self.peer_restarts += 1;
        if self.peer_restarts > MAX_PEER_RESTARTS {
            let cause = format!("it keeps starting {} anew", self.request().file.path);
            peers.selector.avoid_for_now(peer, &cause);
        }
    }

    /// Avoids a peer that has sent wrong bytes, and asks it to check its own copy.
    async fn reject_peer(&self, peers: &PeerSource, peer: &Peer, cause: &str) {
        self.context.resources.counters.wrong_pieces.inc();
        peers.selector.avoid(peer, cause);
        if let Ok(client) = peers.selector.connect(peer).await {
            client.report_corruption(&peers.path).await;
        }
    }

    fn new_hasher(&self) -> FileHasher {
        let BlobRequest { file, sealed, .. } = self.request();
        FileHasher::new(file, checksum_to_compute(file, *sealed))
    }

    async fn restart(&self, mut partial: Partial) -> Result<(FileHasher, Partial)> {
        self.flight.withdraw_offer();
        self.context.stop_salvaging();
        let hasher = self.new_hasher();
        blocking(move || {
            partial.clear()?;
            Ok((hasher, partial))
        })
        .await
    }

    /// Takes over the pieces that an earlier download left, as far as they are right.
    async fn resume(&self, mut partial: Partial) -> Result<(FileHasher, Partial)> {
        let mut hasher = self.new_hasher();
        if !partial.may_resume() {
            return Ok((hasher, partial));
        }
        let mut buffer = vec![0; PIECE_BYTES];
        loop {
            if self.request().stop.is_cancelled() {
                return Err(Error::stopped());
            }
            let job = self.context.resources.hashing.run(move || {
                let outcome = partial.resume_piece(&mut hasher, &mut buffer);
                (outcome, hasher, partial, buffer)
            });
            let was_resumed;
            (was_resumed, hasher, partial, buffer) = job.await;
            if !was_resumed? {
                return Ok((hasher, partial));
            }
            self.context.progress.set(partial.length());
        }
    }
}
