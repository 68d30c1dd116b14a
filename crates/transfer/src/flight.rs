//! One download at a time for each fetch key.
//!
//! The requests for a key take turns, and each uses its own sources and credentials in its turn.
//! So one caller's failure is never another's. All of them can read the bytes that have arrived.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
};

use modelcache_manifest::FetchKey;
use modelcache_store::blob::PieceFiles;
use tokio::sync::watch;

/// The flights of one process.
#[derive(Default)]
pub struct Flights(Mutex<HashMap<FetchKey, Weak<Flight>>>);

/// Exists for as long as anyone requests or reads the key.
pub struct Flight {
    key: FetchKey,
    flights: Arc<Flights>,
    turn: tokio::sync::Mutex<()>,
    /// Each request that waits for its turn holds a clone.
    waiters: Arc<()>,
    prefix: watch::Sender<Option<Prefix>>,
}

/// The full pieces of a partial file that are on disk.
#[derive(Clone, Debug)]
pub struct Prefix {
    pub files: PieceFiles,
    pub bytes: u64,
    /// It changes whenever the file is started again.
    pub attempt: u64,
}

/// The right to download. When it ends, the partial file is no longer offered to readers.
pub struct Turn<'a> {
    flight: &'a Flight,
    _guard: tokio::sync::MutexGuard<'a, ()>,
}

impl Flights {
    pub fn join(self: &Arc<Self>, key: FetchKey) -> Arc<Flight> {
        let mut flights = self.0.lock().unwrap();
        if let Some(flight) = flights.get(&key).and_then(Weak::upgrade) {
            return flight;
        }
        let flight = Arc::new(Flight {
            key,
            flights: self.clone(),
            turn: tokio::sync::Mutex::default(),
            waiters: Arc::default(),
            prefix: watch::Sender::new(None),
        });
        flights.insert(key, Arc::downgrade(&flight));
        flight
    }
}

impl Flight {
    /// Turns are given in the order in which they were asked for.
    pub async fn take_turn(&self) -> Turn<'_> {
        let _waiting = self.waiters.clone();
        Turn {
            flight: self,
            _guard: self.turn.lock().await,
        }
    }

    pub fn has_waiters(&self) -> bool {
        Arc::strong_count(&self.waiters) > 1
    }

    pub fn offer(&self, prefix: Prefix) {
        self.prefix.send_replace(Some(prefix));
    }

    /// Call this before the partial file's bytes are overwritten.
    pub fn withdraw_offer(&self) {
        self.prefix.send_replace(None);
    }

    pub fn watch_prefix(&self) -> watch::Receiver<Option<Prefix>> {
        self.prefix.subscribe()
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.flight.withdraw_offer();
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        let mut flights = self.flights.0.lock().unwrap();
        // A new flight may have taken the entry already.
        if flights
            .get(&self.key)
            .is_some_and(|flight| flight.strong_count() == 0)
        {
            flights.remove(&self.key);
        }
    }
}
