//! One blob's download, from taking its turn to committing it, through any changes of upstream.
//!
//! This is where a file is read again, or from another upstream. A request to an origin is retried
//! in `upstream/origin` if the file is resumable. Any other file starts over here.

use std::{convert::Infallible, sync::Arc, time::Duration};

use modelcache_manifest::{Digest, Error, Peer, Reason, Result};
use modelcache_store::{
    blob::{Blob, FetchLock, Lease, Partial, Provenance},
    hash::{FileHasher, Hashed, Midstate, PIECE_BYTES},
};

use crate::{
    BlobRequest, PeerSource,
    flight::{Flight, Prefix},
    peer::{PeerError, Upstream, Wanted},
    pipeline::{Input, Pipeline},
    resources::Resources,
    resume::{resume, suspend},
    task::blocking,
    upstream::{self, Context},
    verdict::{End, Verdict, judge},
};

/// A file lock cannot be awaited, so one that another process holds is tried this often.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A wait for another process is logged after this many tries.
const LOCK_POLLS_BEFORE_WARNING: u32 = 100;
/// The delay before a peer is asked again for a file that it has just moved or restarted.
const PEER_RETRY_DELAY: Duration = Duration::from_millis(50);
/// A peer that restarts a file more often than this is avoided for a while.
const MAX_PEER_RESTARTS: u32 = 8;

pub struct Download {
    context: Arc<Context>,
    /// The digests of the readings from the origin that were rejected.
    rejected: Vec<Digest>,
    origin_restarts: u32,
    peer_restarts: u32,
    /// How often it has given up its turn.
    turns_given_up: u32,
    takes_loans: bool,
}

/// How reading from one upstream ended.
enum Ending {
    Origin(Result<End>),
    /// On success, this has the digest that the peer states for the whole file.
    Peer {
        peer: Peer,
        path: String,
        outcome: Result<Digest, PeerError>,
    },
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
    /// Keep what has arrived, and wait for another turn.
    GiveUpTurn,
}

impl Download {
    pub fn new(resources: Arc<Resources>, flight: Arc<Flight>, request: BlobRequest) -> Self {
        Self {
            context: Arc::new(Context::new(resources, flight, request)),
            rejected: Vec::new(),
            origin_restarts: 0,
            peer_restarts: 0,
            turns_given_up: 0,
            takes_loans: true,
        }
    }

    pub async fn run(mut self) -> Result<(Blob, Lease)> {
        let flight = self.context.flight.clone();
        loop {
            let _turn = tokio::select! {
                biased;
                turn = self.unless_stopped(flight.take_turn()) => turn?,
                never = self.show_progress_of_others() => match never {},
            };
            if let Some((blob, lease)) = self.run_turn().await? {
                self.context.progress.set(blob.size);
                return Ok((blob, lease));
            }
            self.turns_given_up += 1;
        }
    }

    /// Counts the bytes of the request whose turn it is as this request's progress too.
    async fn show_progress_of_others(&self) -> Infallible {
        let mut prefix = self.context.flight.watch_prefix();
        loop {
            if let Some(prefix) = &*prefix.borrow_and_update() {
                self.context.progress.set(prefix.bytes);
            }
            prefix
                .changed()
                .await
                .expect("the flight outlives this call");
        }
    }

    fn wanted<'a>(&self, peers: &'a PeerSource) -> Wanted<'a> {
        Wanted {
            share: self.request().share,
            path: &peers.path,
            file: self.takes_loans.then_some(peers.file),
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
        let mut polls = 0;
        loop {
            let store = self.context.resources.store.clone();
            if let Some(lock) = blocking(move || store.blobs().try_lock(key)).await? {
                return Ok(lock);
            }
            polls += 1;
            if polls == LOCK_POLLS_BEFORE_WARNING {
                tracing::warn!(
                    "waiting for another process that is downloading {} into this cache folder; \
                     if that one is stopped, let it go on or end it",
                    self.request().file.path
                );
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
        let (mut hasher, mut partial) = resume(&self.context, partial).await?;
        let outcome = loop {
            let upstream = match self.choose_upstream().await {
                Ok(upstream) => upstream,
                Err(error) => break Err(error),
            };
            if !self.can_continue(&partial, &upstream) {
                (hasher, partial) = self.restart(partial).await?;
            }

            self.context.progress.set(partial.length());
            let state = hasher.state();
            let pipeline = self.start_pipeline(hasher, partial);
            let reading = self.read_until_interrupted(&upstream, state, pipeline.input());
            let ending = self.unless_stopped(reading).await;
            // The pipeline is drained first, so that what has arrived is on disk after a failure.
            (hasher, partial) = pipeline.finish().await?;
            self.context.progress.set(partial.length());

            let hashed = hasher.clone().finish();
            match self.after(ending, &hashed).await {
                Ok(Next::Commit) => return Ok(Some((hashed, partial))),
                Ok(Next::Continue) => {}
                Ok(Next::Restart) => (hasher, partial) = self.restart(partial).await?,
                Ok(Next::Discard(error)) => {
                    self.restart(partial).await?;
                    return Err(error);
                }
                Ok(Next::GiveUpTurn) => break Ok(None),
                Err(error) => break Err(error),
            }
        };
        suspend(&self.context, hasher, partial).await;
        outcome
    }

    async fn choose_upstream(&self) -> Result<Upstream> {
        match self.peers() {
            Some(peers) => {
                self.unless_stopped(peers.selector.choose(self.wanted(peers)))
                    .await
            }
            None => Ok(Upstream::Origin),
        }
    }

    /// An error leaves what has arrived to be resumed.
    async fn after(&mut self, ending: Result<Ending>, hashed: &Hashed) -> Result<Next> {
        Ok(match ending? {
            Ending::Rerouted => Next::Continue,
            Ending::Stalled => Next::GiveUpTurn,
            Ending::Origin(Ok(end)) => self.after_origin(end, hashed),
            Ending::Origin(Err(error)) => self.after_origin_failure(error).await?,
            Ending::Peer {
                peer,
                path,
                outcome,
            } => self.after_peer(&peer, &path, outcome, hashed).await,
        })
    }

    /// Whether `upstream` can add to the bytes that have arrived.
    fn can_continue(&self, partial: &Partial, upstream: &Upstream) -> bool {
        let length = partial.length();
        let is_complete = Some(length) == self.request().file.size;
        let ends_inside_a_piece = !length.is_multiple_of(PIECE_BYTES as u64) && !is_complete;
        let must_read_all = upstream.is_origin() && !self.context.is_resumable();
        length == 0 || !(ends_inside_a_piece || must_read_all)
    }

    /// Starts a pipeline that offers each full piece to readers once it is recorded.
    fn start_pipeline(&self, hasher: FileHasher, partial: Partial) -> Pipeline {
        let context = self.context.clone();
        let offer = move |partial: &Partial| {
            context.progress.set_servable(partial.length());
            context.flight.offer(Prefix {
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
        input: &Input,
    ) -> Ending {
        let reading = self.read(upstream, state, input);
        let Some(peers) = self.peers() else {
            return reading.await;
        };
        tokio::select! {
            biased;
            ending = reading => ending,
            () = peers.selector.until_rerouted(self.wanted(peers), upstream) => Ending::Rerouted,
            () = self.until_stalled(), if !upstream.is_origin() => Ending::Stalled,
        }
    }

    async fn read(&self, upstream: &Upstream, state: Midstate, input: &Input) -> Ending {
        if self.is_empty() {
            return Ending::Origin(Ok(End::Certain));
        }
        match (upstream, self.peers()) {
            (Upstream::Peers(peers), Some(PeerSource { selector, .. })) => {
                let reading = upstream::peers::read(&self.context, selector, peers, state, input);
                let (peer, outcome) = reading.await;
                let path = peers.path.clone();
                Ending::Peer {
                    peer,
                    path,
                    outcome,
                }
            }
            _ => Ending::Origin(upstream::origin::read(&self.context, input).await),
        }
    }

    /// Ends when nothing has arrived for a while, and another request waits for its turn.
    ///
    /// Each request has its own route. So two nodes can each be reading from the other, while the
    /// request that would read the origin waits behind them. The time is random, so that only one
    /// of the two gives way. It doubles with each turn that is given up, in case the peer is
    /// only slow. A file that cannot be resumed waits longer, since it loses what has arrived.
    async fn until_stalled(&self) {
        loop {
            let before = self.context.progress.done();
            let shortest = if self.context.is_resumable() {
                100
            } else {
                1000
            };
            let milliseconds = fastrand::u64(shortest..3 * shortest) << self.turns_given_up.min(7);
            tokio::time::sleep(Duration::from_millis(milliseconds)).await;
            if self.context.flight.has_waiters() && self.context.progress.done() == before {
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
        url_path: &str,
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
                let cause = format!("its {path} is not this revision's");
                self.reject_peer(peers, peer, url_path, &cause).await;
                Next::Restart
            }
            Err(PeerError::WrongPiece(offset)) => {
                let cause = format!("its piece of {path} at byte {offset} is wrong");
                self.reject_peer(peers, peer, url_path, &cause).await;
                Next::Continue
            }
            Err(PeerError::Unreachable(cause)) if url_path != peers.path => {
                tracing::info!("cannot borrow {path} from {}: {cause}", peer.node);
                self.takes_loans = false;
                Next::Continue
            }
            Err(PeerError::Unreachable(cause)) => {
                peers.selector.avoid_for_now(peer, &cause);
                Next::Continue
            }
            Err(PeerError::Idle) => {
                tracing::info!("{} is slow to lend {path}; reading the origin", peer.node);
                self.takes_loans = false;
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
    async fn reject_peer(&self, peers: &PeerSource, peer: &Peer, url_path: &str, cause: &str) {
        self.context.resources.counters.wrong_pieces.inc();
        peers.selector.avoid(peer, cause);
        if let Ok(link) = peers.selector.link(peer).await {
            link.client.report_corruption(url_path).await;
        }
    }

    async fn restart(&self, mut partial: Partial) -> Result<(FileHasher, Partial)> {
        self.context.flight.withdraw_offer();
        self.context.note_restart();
        let hasher = self.context.new_hasher();
        blocking(move || {
            partial.clear()?;
            Ok((hasher, partial))
        })
        .await
    }
}
