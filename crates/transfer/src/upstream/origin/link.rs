//! One batch's way to its origin. It lets requests start as the window and the read-ahead allow.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use modelcache_store::hash::PIECE_BYTES;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use super::{
    hedging::{Hedging, Request},
    window::{Bounds, Window},
};
use crate::{
    Limits,
    pipeline::Input,
    slots::{Slot, Slots},
    upstream::Context,
};

const PIECE: u64 = PIECE_BYTES as u64;

pub struct OriginLink {
    window: Mutex<Window>,
    hedging: Mutex<Hedging>,
    connections: Arc<Slots>,
    /// It bounds the requests of both kinds of [`RequestSlot`] together.
    connection_limit: Arc<Semaphore>,
    /// It has a permit for each piece that may be requested and not yet hashed.
    read_ahead: Arc<Semaphore>,
}

/// The right to request one range.
pub struct Grant {
    pub bytes: u64,
    pub connection: Connection,
    pub read_ahead: Option<OwnedSemaphorePermit>,
}

/// What a request holds until its range has arrived.
pub struct Connection {
    _slot: RequestSlot,
    _within_limit: Option<OwnedSemaphorePermit>,
    _memory: Option<OwnedSemaphorePermit>,
}

/// Each file may have one request outside the window, since small files mostly wait for round trips.
enum RequestSlot {
    OfFile { _permit: OwnedSemaphorePermit },
    OfWindow { _slot: Slot },
}

/// Counts a hedge as in flight.
pub struct Hedge(Arc<OriginLink>);

/// What is read ahead must be read again if the process dies. So it stays below three tenths of a
/// batch or 512 MiB, whichever is larger, with room for the pieces that peers have not taken yet.
fn read_ahead_bytes(limits: &Limits, batch_bytes: u64) -> u64 {
    let wanted = (batch_bytes / 10 * 3).max(512 << 20) - (64 << 20);
    wanted.min(limits.read_ahead_bytes).max(PIECE)
}

impl OriginLink {
    pub fn new(limits: &Limits, batch_bytes: u64) -> Self {
        let read_ahead_bytes = read_ahead_bytes(limits, batch_bytes);
        let bounds = Bounds {
            // A file's own request is outside the window.
            connections: (limits.origin_connections - 1).max(1),
            range_bytes: limits.max_range_bytes,
            read_ahead_bytes,
        };
        Self {
            window: Mutex::new(Window::new(bounds)),
            hedging: Mutex::default(),
            connections: Arc::default(),
            connection_limit: Arc::new(Semaphore::new(limits.origin_connections)),
            read_ahead: Arc::new(Semaphore::new((read_ahead_bytes / PIECE) as usize)),
        }
    }

    /// Call it before a file's first request, with the bytes that it lacks.
    pub fn announce(&self, bytes: u64) {
        self.window.lock().unwrap().announce(bytes);
    }

    /// Waits until the file may request its next range, of at most this many bytes.
    pub async fn grant(&self, context: &Context, own_slot: &Arc<Semaphore>, at_most: u64) -> Grant {
        let batch = &context.request.batch;
        let has_room = |taken| {
            let share = context.resources.limits.origin_connections
                / batch.contender.moving_batches().max(1);
            self.window.lock().unwrap().has_room(taken, Instant::now()) && taken + 1 < share
        };
        let slot = tokio::select! {
            biased;
            Ok(_permit) = own_slot.clone().acquire_owned() => RequestSlot::OfFile { _permit },
            _slot = self.connections.acquire(has_room) => RequestSlot::OfWindow { _slot },
        };
        let within_limit = self.connection_limit.clone().acquire_owned().await.ok();

        let throttle = &context.resources.from_origins;
        let bytes_left = batch.progress.total().saturating_sub(batch.progress.done());
        let mut bytes = self.window.lock().unwrap().range_bytes(bytes_left);
        // A limit on bandwidth is spent in short steps, so that an urgent request soon has a turn.
        if let Some(rate) = throttle.bytes_per_second() {
            bytes = bytes.min((rate / 16 / PIECE).max(1) * PIECE);
        }
        let bytes = bytes.min(at_most);

        // A file's only piece is hashed as soon as it arrives, so it is never ahead.
        let is_one_piece = context.request.file.size <= Some(PIECE);
        let pieces = if is_one_piece {
            0
        } else {
            bytes.div_ceil(PIECE)
        };
        let read_ahead = self
            .read_ahead
            .clone()
            .acquire_many_owned(pieces as u32)
            .await
            .ok();
        context.admit(throttle, bytes as usize).await;
        let pieces = &context.resources.origin_pieces;
        let connection = Connection {
            _slot: slot,
            _within_limit: within_limit,
            _memory: pieces.try_reserve(Limits::PIECE_BYTES_CEDED_TO_A_REQUEST),
        };
        Grant {
            bytes,
            connection,
            read_ahead,
        }
    }

    /// Waits while the file's hash is the bottleneck.
    pub async fn until_hash_keeps_up(&self, context: &Context, input: &Input) {
        // Free memory allows a longer backlog, which keeps the hash busy while a request is late.
        let spare = context.resources.origin_pieces.free_bytes() as u64 / 2;
        let allowed = self.window.lock().unwrap().max_backlog_bytes() + spare;
        if input.position().backlog() > allowed {
            input.until_backlog_is_at_most(allowed).await;
            self.window.lock().unwrap().note_backlog();
        }
    }

    pub fn note_answer(&self, latency: Duration) {
        self.window.lock().unwrap().note_answer(latency);
    }

    /// `for_disk` is the part of `waited` in which the bytes were being written.
    pub fn note_bytes(&self, bytes: u64, waited: Duration, for_disk: Duration) {
        let mut window = self.window.lock().unwrap();
        window.note_disk_wait(for_disk);
        window.note_bytes(bytes, waited, Instant::now());
    }

    pub fn note_end(&self, bytes: u64, time: Duration) {
        self.hedging.lock().unwrap().note_end(bytes, time);
    }

    pub fn note_throttled(&self) {
        self.hedging.lock().unwrap().note_throttled(Instant::now());
    }

    pub fn hedge_if_late(self: &Arc<Self>, request: Request) -> Option<Hedge> {
        let conditions = self.window.lock().unwrap().conditions()?;
        let mut hedging = self.hedging.lock().unwrap();
        let is_hedged = hedging.start(request, conditions, Instant::now());
        is_hedged.then(|| Hedge(self.clone()))
    }
}

impl Drop for Hedge {
    fn drop(&mut self) {
        self.0.hedging.lock().unwrap().end();
    }
}
