//! Reads a file from several peers at once, each piece as soon as one of them has it.
//!
//! A parent takes the next piece whenever its link has room, so each sends in proportion to its
//! rate. The pieces are verified alone, and then joined in order: each must start from the state in
//! which the one before ended. `choice` decides which peers are asked.

mod choice;
mod request;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use modelcache_manifest::{Digest, Peer};
use modelcache_store::{
    blob::Piece,
    hash::{Midstate, PIECE_BYTES, best_lane_count},
};
use tokio::{
    task::{AbortHandle, JoinSet},
    time::Instant,
};
use tracing::Instrument;

use self::{
    choice::{Candidate, Role},
    request::{PieceRequest, Ticket},
};
use super::Context;
use crate::{
    buffers::Buffer,
    peer::{BlobStatus, PeerError, PeerLink, Peers, UpstreamSelector},
    pipeline::Input,
};

const PIECE: u64 = PIECE_BYTES as u64;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// The spares are asked for a piece that has not come after this long.
const SPARES_AFTER: Duration = Duration::from_secs(4);
/// A lender is given up if it has nothing new for this long, or the whole batch gains less than this
/// many bytes in that time.
const LENDER_PATIENCE: Duration = Duration::from_secs(20);
const MIN_BYTES_ON_LOAN: u64 = 100_000_000;

/// The peer that ended the reading, with the digest that it states for the file or its failure.
pub type Outcome = (Peer, Result<Digest, PeerError>);

/// Reads from the pipeline's position to the file's end. `state` is SHA-256's state there.
pub async fn read(
    context: &Arc<Context>,
    selector: &Arc<UpstreamSelector>,
    peers: &Peers,
    state: Midstate,
    input: &Input,
) -> Outcome {
    // A file of one piece gains nothing from a second parent.
    let is_one_piece = matches!(context.request.file.size, Some(..=PIECE));
    let parents = if is_one_piece || context.has_restarted.load(Relaxed) {
        1
    } else {
        peers.set.parents.len()
    };
    let all_peers = peers.set.parents.iter().chain(&peers.set.spares);
    let source = |(index, peer): (usize, &Peer)| Source::new(peer.clone(), index < parents);
    let start = input.position().written;
    let mut reader = PeerReader {
        context,
        selector,
        peers,
        input,
        sources: all_peers.enumerate().map(source).collect(),
        state,
        joined: start,
        joined_at: Instant::now(),
        loan_judged: (Instant::now(), context.request.batch.progress.done()),
        next: start,
        pending: BTreeMap::new(),
        statuses: FuturesUnordered::new(),
        tickets: FuturesUnordered::new(),
        requests: JoinSet::new(),
    };
    let (index, outcome) = match reader.run().await {
        Ok((index, sha256)) => (index, Ok(sha256)),
        Err((index, error)) => (index, Err(error)),
    };
    (reader.sources[index].peer.clone(), outcome)
}

/// A failure, with the index of the source that it is about.
type Failure = (usize, PeerError);
type LinkStatus = (Arc<PeerLink>, BlobStatus);
type Answer<T> = (usize, Result<T, PeerError>);

struct Source {
    peer: Peer,
    /// It is `None` until the peer has answered.
    link: Option<Arc<PeerLink>>,
    status: BlobStatus,
    role: Role,
    awaits_status: bool,
    awaits_ticket: bool,
}

impl Source {
    fn new(peer: Peer, is_parent: bool) -> Self {
        Self {
            peer,
            link: None,
            status: BlobStatus::default(),
            role: if is_parent { Role::Parent } else { Role::Spare },
            awaits_status: false,
            awaits_ticket: false,
        }
    }

    fn candidate_for(&self, offset: u64) -> Candidate {
        Candidate {
            role: self.role,
            has_piece: offset < self.status.bytes,
            rate: self.link.as_ref().and_then(|link| link.rate()),
        }
    }
}

/// A piece that is requested and not yet joined.
struct Pending {
    asked_at: Instant,
    /// One for each source that was asked.
    requests: Vec<(usize, AbortHandle)>,
    /// The first answer.
    answer: Option<Answer<Piece<Buffer>>>,
}

struct PeerReader<'a> {
    context: &'a Arc<Context>,
    selector: &'a Arc<UpstreamSelector>,
    peers: &'a Peers,
    input: &'a Input,
    sources: Vec<Source>,
    /// SHA-256's state at `joined`.
    state: Midstate,
    /// The offset of the first piece that is not in the pipeline.
    joined: u64,
    joined_at: Instant,
    /// When a loan's speed was last judged, and the batch's progress then.
    loan_judged: (Instant, u64),
    /// The offset of the first piece that is not requested.
    next: u64,
    pending: BTreeMap<u64, Pending>,
    statuses: FuturesUnordered<BoxFuture<'a, Answer<LinkStatus>>>,
    tickets: FuturesUnordered<BoxFuture<'a, Answer<Ticket>>>,
    requests: JoinSet<(u64, Answer<Piece<Buffer>>)>,
}

impl PeerReader<'_> {
    async fn run(&mut self) -> Result<(usize, Digest), Failure> {
        let mut checks = tokio::time::interval_at(Instant::now() + CHECK_INTERVAL, CHECK_INTERVAL);
        checks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            if let Some(end) = self.stated_end() {
                return Ok(end);
            }
            self.ask_parents();
            tokio::select! {
                Some((index, status)) = self.statuses.next() => self.note_status(index, status)?,
                Some((index, ticket)) = self.tickets.next() => {
                    self.request_next(index, ticket.map_err(|error| (index, error))?);
                }
                Some(ended) = self.requests.join_next() => {
                    // A request that was aborted has no answer.
                    if let Ok((offset, answer)) = ended {
                        self.note_answer(offset, answer);
                        self.join_pieces()?;
                    }
                }
                _ = checks.tick() => self.check_progress()?,
            }
        }
    }

    /// A source that says that the file ends where it is joined to, and the digest that it states.
    fn stated_end(&self) -> Option<(usize, Digest)> {
        self.sources.iter().enumerate().find_map(|(index, source)| {
            let sha256 = source
                .status
                .sha256
                .filter(|_| source.status.bytes <= self.joined)?;
            Some((index, sha256))
        })
    }

    fn candidates_for(&self, offset: u64) -> Vec<Candidate> {
        self.sources
            .iter()
            .map(|source| source.candidate_for(offset))
            .collect()
    }

    /// Has each parent wait for its turn to send the next piece, or else for news of that piece.
    ///
    /// Memory is taken only for pieces that a peer has. Otherwise two nodes could each wait for the
    /// other with all their memory.
    fn ask_parents(&mut self) {
        let candidates = self.candidates_for(self.next);
        for (index, candidate) in candidates.iter().enumerate() {
            let source = &mut self.sources[index];
            if candidate.role.is_parent() && !candidate.has_piece {
                self.ask_status(index, self.next);
            } else if choice::takes_piece(candidate, &candidates)
                && !source.awaits_ticket
                && let Some(link) = source.link.clone()
            {
                source.awaits_ticket = true;
                let context = self.context;
                self.tickets
                    .push(async move { (index, Ticket::wait(context, &link).await) }.boxed());
            }
        }
    }

    fn ask_status(&mut self, index: usize, have: u64) {
        let source = &mut self.sources[index];
        if source.awaits_status || source.status.sha256.is_some() {
            return;
        }
        source.awaits_status = true;
        let peer = source.peer.clone();
        let selector = self.selector;
        let path = &self.peers.path;
        let asking = async move {
            let link = selector.link(&peer).await?;
            let status = link.client.status(path, have).await?;
            Ok((link, status))
        };
        self.statuses
            .push(asking.map(move |answer| (index, answer)).boxed());
    }

    fn note_status(
        &mut self,
        index: usize,
        answer: Result<LinkStatus, PeerError>,
    ) -> Result<(), Failure> {
        let source = &mut self.sources[index];
        source.awaits_status = false;
        let (link, status) = match answer {
            Ok(answer) => answer,
            Err(error) if source.role.is_parent() => return Err((index, error)),
            Err(_) => {
                source.role = Role::Failed;
                return Ok(());
            }
        };
        let size = self.context.request.file.size;
        if size.is_some_and(|size| status.bytes > size) {
            return Err((index, PeerError::WrongPiece(self.next)));
        }
        let ends_inside_a_piece = !status.bytes.is_multiple_of(PIECE) && status.sha256.is_none();
        let goes_past_the_end = !self.next.is_multiple_of(PIECE) && status.bytes > self.next;
        if ends_inside_a_piece || goes_past_the_end {
            return Err((index, PeerError::Diverged));
        }
        source.link = Some(link);
        source.status = status;
        Ok(())
    }

    /// The source may not have the next piece any more, since another may have taken the one that
    /// it had.
    fn request_next(&mut self, index: usize, ticket: Ticket) {
        self.sources[index].awaits_ticket = false;
        let offset = self.next;
        if offset < self.sources[index].status.bytes && offset.is_multiple_of(PIECE) {
            self.next += self.request(index, offset, ticket);
        }
    }

    /// Returns the piece's length.
    fn request(&mut self, index: usize, offset: u64, ticket: Ticket) -> u64 {
        let source = &self.sources[index];
        let available = source.status.bytes - offset;
        let length = available.min(PIECE);
        let request = PieceRequest {
            context: self.context.clone(),
            link: source.link.clone().expect("the peer has given its status"),
            path: self.peers.path.clone(),
            offset,
            length: length as usize,
            has_more: available > best_lane_count() as u64 * PIECE,
        };
        let task = async move { (offset, (index, request.send(ticket).await)) };
        let handle = self.requests.spawn(task.in_current_span());
        let pending = self.pending.entry(offset).or_insert_with(|| Pending {
            asked_at: Instant::now(),
            requests: Vec::new(),
            answer: None,
        });
        pending.requests.push((index, handle));
        length
    }

    fn note_answer(&mut self, offset: u64, answer: Answer<Piece<Buffer>>) {
        let Some(pending) = self.pending.get_mut(&offset) else {
            return;
        };
        if pending.answer.is_some() {
            return;
        }
        for (_, request) in &pending.requests {
            request.abort();
        }
        let (first_asked, _) = pending.requests[0];
        if answer.0 != first_asked && answer.1.is_ok() {
            self.sources[first_asked].role = Role::Outrun(Instant::now());
        }
        pending.answer = Some(answer);
    }

    /// A piece's failure counts only in its turn, so that the pieces before it are kept.
    fn join_pieces(&mut self) -> Result<(), Failure> {
        while let Some(mut first) = self.pending.first_entry()
            && let Some((index, answer)) = first.get_mut().answer.take()
        {
            first.remove();
            let piece = answer.map_err(|error| (index, error))?;
            if piece.before != self.state {
                return Err((index, PeerError::Diverged));
            }
            let offset = self.joined;
            self.state = piece.after;
            self.joined += piece.bytes.len() as u64;
            self.joined_at = Instant::now();
            // A push fails only after a write has, and the pipeline reports that when it finishes.
            let pushed = self.input.push_verified(offset, piece.bytes, piece.after);
            pushed.map_err(|_| (index, PeerError::Moved))?;
        }
        Ok(())
    }

    /// Looks for another way to get the first missing piece, if that is late.
    fn check_progress(&mut self) -> Result<(), Failure> {
        for source in &self.sources {
            if choice::is_slow(&source.candidate_for(self.joined)) {
                self.selector.report_slow(&source.peer);
            }
        }
        let is_yielding = self.context.must_yield();
        if is_yielding {
            self.joined_at = Instant::now();
        }
        let waited = self.joined_at.elapsed();
        let is_idle = self.pending.is_empty() && waited >= LENDER_PATIENCE;
        if self.peers.is_loan && (is_idle || self.is_loan_slow(is_yielding)) {
            return Err((0, PeerError::Idle));
        }
        self.consult_spares(waited >= SPARES_AFTER);
        self.hedge_if_late()
    }

    fn is_loan_slow(&mut self, is_yielding: bool) -> bool {
        let (judged_at, done_then) = self.loan_judged;
        let done = self.context.request.batch.progress.done();
        if is_yielding || done >= done_then + MIN_BYTES_ON_LOAN {
            self.loan_judged = (Instant::now(), done);
            return false;
        }
        judged_at.elapsed() >= LENDER_PATIENCE
    }

    fn consult_spares(&mut self, is_overdue: bool) {
        let now = Instant::now();
        let candidates = self.candidates_for(self.joined);
        let roles = choice::roles_after(&candidates, is_overdue, now);
        for (index, role) in roles.into_iter().enumerate() {
            self.sources[index].role = role;
            if is_overdue && role == Role::Spare {
                self.ask_status(index, self.joined);
            }
        }
    }

    fn hedge_if_late(&mut self) -> Result<(), Failure> {
        let Some(pending) = self.pending.get(&self.joined) else {
            return Ok(());
        };
        let mut candidates = self.candidates_for(self.joined);
        for (asked, _) in &pending.requests {
            candidates[*asked].has_piece = false;
        }
        if let Some(index) = choice::hedge_at(&candidates, pending.asked_at.elapsed()) {
            let ticket = Ticket::at_once(self.context).map_err(|error| (index, error))?;
            self.request(index, self.joined, ticket);
        }
        Ok(())
    }
}
