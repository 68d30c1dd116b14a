//! Reads a blob while it arrives, and waits for its end.

use std::{io, ops::Range, sync::Arc, time::Duration};

use modelcache_manifest::{Error, Reason, Result};
use modelcache_store::{
    Store,
    blob::{Blob, Lease, PieceFiles},
    hash::{Midstate, PIECE_BYTES},
};
use tokio::{sync::watch, task::JoinHandle};
use tokio_util::sync::DropGuard;

use crate::{
    flight::{Flight, Prefix},
    task::{blocking, join},
};

/// A partial file cannot be opened from its commit until its download reports the blob. A read that
/// fails waits this long for that report.
const COMMIT_WAIT: Duration = Duration::from_secs(5);

/// How much of a blob can be read now.
#[derive(Clone, Debug)]
pub(crate) enum Availability {
    Nothing,
    /// These bytes are not yet verified against the blob's digest.
    Partial(Prefix),
    Complete(Blob),
    Failed(Error),
}

impl Availability {
    /// Whether bytes that were read under `self` are still the file's under `later`.
    pub fn is_same_content(&self, later: &Self) -> bool {
        match (self, later) {
            (Self::Partial(before), Self::Partial(after)) => before.attempt == after.attempt,
            (Self::Complete(before), Self::Complete(after)) => before == after,
            _ => false,
        }
    }
}

/// Watches one blob, which is stored or on its way. It does not keep a download going.
#[derive(Clone)]
pub struct BlobReader {
    store: Store,
    state: State,
}

#[derive(Clone)]
enum State {
    Stored(Blob),
    Arriving {
        flight: Arc<Flight>,
        outcome: watch::Receiver<Option<Result<Blob>>>,
    },
}

impl BlobReader {
    pub(crate) fn stored(store: Store, blob: Blob) -> Self {
        Self {
            store,
            state: State::Stored(blob),
        }
    }

    pub(crate) fn arriving(
        store: Store,
        flight: Arc<Flight>,
        outcome: watch::Receiver<Option<Result<Blob>>>,
    ) -> Self {
        Self {
            store,
            state: State::Arriving { flight, outcome },
        }
    }

    /// The blob, once it is complete and verified.
    pub fn blob(&self) -> Option<Blob> {
        match self.availability() {
            Availability::Complete(blob) => Some(blob),
            _ => None,
        }
    }

    pub(crate) fn availability(&self) -> Availability {
        let (flight, outcome) = match &self.state {
            State::Stored(blob) => return Availability::Complete(*blob),
            State::Arriving { flight, outcome } => (flight, outcome.borrow().clone()),
        };
        match outcome {
            Some(Ok(blob)) => Availability::Complete(blob),
            Some(Err(error)) => Availability::Failed(error),
            None => flight
                .watch_prefix()
                .borrow()
                .clone()
                .map_or(Availability::Nothing, Availability::Partial),
        }
    }

    /// Waits until the availability is accepted. That may never happen once the download has ended.
    pub(crate) async fn wait_for(&self, accepts: impl Fn(&Availability) -> bool) -> Availability {
        let mut changes = match &self.state {
            State::Stored(_) => None,
            State::Arriving { flight, outcome } => Some((flight.watch_prefix(), outcome.clone())),
        };
        loop {
            let availability = self.availability();
            if accepts(&availability) {
                return availability;
            }
            let Some((prefix, outcome)) = &mut changes else {
                return std::future::pending().await;
            };
            tokio::select! {
                _ = prefix.changed() => {}
                Ok(()) = outcome.changed() => {}
            }
        }
    }

    pub(crate) fn files(&self, availability: &Availability) -> Option<PieceFiles> {
        match availability {
            Availability::Partial(prefix) => Some(prefix.files.clone()),
            Availability::Complete(blob) => Some(self.store.blobs().pieces(blob.sha256)),
            Availability::Nothing | Availability::Failed(_) => None,
        }
    }
}

/// SHA-256's state after some full pieces. It stands for every byte before it.
#[derive(Clone, Copy)]
struct Checkpoint {
    pieces: u64,
    state: Midstate,
}

/// One request's hold on a blob. The blob is leased for as long as the handle lives.
pub struct BlobHandle {
    reader: BlobReader,
    size: Option<u64>,
    /// Covers all unverified bytes that [`Self::read`] has returned.
    checkpoint: Checkpoint,
    task: JoinHandle<Result<(Blob, Lease)>>,
    _stop_on_drop: DropGuard,
}

impl BlobHandle {
    pub(crate) fn new(
        reader: BlobReader,
        size: Option<u64>,
        task: JoinHandle<Result<(Blob, Lease)>>,
        stop_on_drop: DropGuard,
    ) -> Self {
        let checkpoint = Checkpoint {
            pieces: 0,
            state: Midstate::START,
        };
        Self {
            reader,
            size,
            checkpoint,
            task,
            _stop_on_drop: stop_on_drop,
        }
    }

    pub fn reader(&self) -> BlobReader {
        self.reader.clone()
    }

    /// Waits until the blob is verified and stored. After a failure, what has arrived is on disk.
    pub async fn done(self) -> Result<(Blob, Lease)> {
        join(self.task).await
    }

    /// Returns a range as soon as it has arrived, cut off at the blob's end.
    ///
    /// Early bytes are not yet verified. But the blob's last byte is returned only after the
    /// verification, and a read fails if bytes that this handle returned before were wrong. So
    /// whoever has read to the end has the right bytes.
    pub async fn read(&mut self, range: Range<u64>) -> Result<Vec<u8>> {
        let earlier = self.checkpoint;
        let pieces = range.end.div_ceil(PIECE_BYTES as u64).max(earlier.pieces);
        let size = self.size;
        let is_enough = |availability: &Availability| match availability {
            Availability::Nothing => false,
            Availability::Partial(prefix) => {
                let is_before_end = range.end < size.unwrap_or(prefix.bytes);
                is_before_end && pieces <= prefix.bytes / PIECE_BYTES as u64
            }
            Availability::Complete(_) | Availability::Failed(_) => true,
        };

        loop {
            let availability = self.reader.wait_for(is_enough).await;
            let (end, pieces) = match &availability {
                Availability::Failed(error) => return Err(error.clone()),
                Availability::Complete(blob) => (range.end.min(blob.size), earlier.pieces),
                _ => (range.end, pieces),
            };
            let files = self.reader.files(&availability).expect("it has bytes");
            let start = range.start.min(end);
            let read = blocking(move || read_range(&files, start..end, earlier, pieces)).await;

            let has_moved = |later: &Availability| !availability.is_same_content(later);
            if read.is_err() && matches!(availability, Availability::Partial(_)) {
                let _ = tokio::time::timeout(COMMIT_WAIT, self.reader.wait_for(has_moved)).await;
            }
            if has_moved(&self.reader.availability()) {
                continue;
            }

            let (bytes, checkpoint) = read?;
            self.checkpoint = checkpoint;
            return Ok(bytes);
        }
    }
}

/// Reads a range if the file still agrees with `earlier`, and takes a checkpoint after `pieces`.
fn read_range(
    files: &PieceFiles,
    range: Range<u64>,
    earlier: Checkpoint,
    pieces: u64,
) -> Result<(Vec<u8>, Checkpoint)> {
    let unreadable = |error: io::Error| {
        Error::new(
            Reason::CacheUnusable,
            format!("cannot read the file: {error}; check the cache's disk"),
        )
    };
    if files.state_after(earlier.pieces).map_err(unreadable)? != earlier.state {
        let message = "the bytes that were read before were wrong; read the file from its start";
        return Err(Error::new(Reason::DigestMismatch, message));
    }
    let bytes = files
        .read_at(range.start, (range.end - range.start) as usize)
        .map_err(unreadable)?;
    let state = files.state_after(pieces).map_err(unreadable)?;
    Ok((bytes, Checkpoint { pieces, state }))
}
