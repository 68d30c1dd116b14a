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

    /// How many bytes from the start can be read now.
    pub fn readable_bytes(&self) -> u64 {
        match self.availability() {
            Availability::Partial(prefix) => prefix.bytes,
            Availability::Complete(blob) => blob.size,
            Availability::Nothing | Availability::Failed(_) => 0,
        }
    }

    /// Waits until the start of a range has arrived, and returns as much of the range as has.
    pub async fn read(&self, range: Range<u64>) -> Result<Reading> {
        let has_start = |availability: &Availability| match availability {
            Availability::Nothing => false,
            Availability::Partial(prefix) => prefix.bytes > range.start,
            Availability::Complete(_) | Availability::Failed(_) => true,
        };
        loop {
            let availability = self.wait_for(has_start).await;
            let prefix = match &availability {
                Availability::Nothing => continue,
                Availability::Partial(prefix) => prefix.clone(),
                Availability::Complete(blob) => return Ok(Reading::Complete(*blob)),
                Availability::Failed(error) => return Err(error.clone()),
            };
            let wanted = range.clone();
            let read = blocking(move || read_prefix(&prefix, wanted)).await;

            let has_moved = |later: &Availability| !availability.is_same_content(later);
            if read.is_err() {
                let _ = tokio::time::timeout(COMMIT_WAIT, self.wait_for(has_moved)).await;
            }
            if !has_moved(&self.availability()) {
                return read.map_err(unreadable);
            }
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
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Checkpoint {
    /// It changes whenever the file is started again.
    pub attempt: u64,
    pub pieces: u64,
    pub state: Midstate,
}

/// What [`BlobReader::read`] finds.
#[derive(Debug)]
pub enum Reading {
    /// The bytes are right only if the verified blob turns out to have the same checkpoint.
    Unverified(Vec<u8>, Checkpoint),
    /// The blob is verified and stored, and is to be read from there.
    Complete(Blob),
}

/// One request's hold on a blob. The blob is leased for as long as the handle lives.
pub struct BlobHandle {
    reader: BlobReader,
    task: JoinHandle<Result<(Blob, Lease)>>,
    _stop_on_drop: DropGuard,
}

impl BlobHandle {
    pub(crate) fn new(
        reader: BlobReader,
        task: JoinHandle<Result<(Blob, Lease)>>,
        stop_on_drop: DropGuard,
    ) -> Self {
        Self {
            reader,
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
}

fn read_prefix(prefix: &Prefix, range: Range<u64>) -> io::Result<Reading> {
    let end = range.end.min(prefix.bytes);
    let bytes = prefix
        .files
        .read_at(range.start, (end - range.start) as usize)?;
    let pieces = end.div_ceil(PIECE_BYTES as u64);
    let checkpoint = Checkpoint {
        attempt: prefix.attempt,
        pieces,
        state: prefix.files.state_after(pieces)?,
    };
    Ok(Reading::Unverified(bytes, checkpoint))
}

fn unreadable(error: io::Error) -> Error {
    let message = format!("cannot read the file: {error}; check the cache's disk");
    Error::new(Reason::CacheUnusable, message)
}
