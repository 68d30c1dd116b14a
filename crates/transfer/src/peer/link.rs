//! One batch's way to one peer. It measures the peer's rate, and bounds the pieces in flight by it.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use modelcache_manifest::Peer;
use modelcache_store::hash::PIECE_BYTES;
use tokio::time::Instant;

use super::PeerClient;
use crate::slots::{Slot, Slots};

/// The bytes that have yet to come take about this long, beyond their round trip. It covers the wait
/// of a request behind this node's own sending. More would delay each piece at every hop of a chain.
const QUEUE_TIME: Duration = Duration::from_millis(100);
const MAX_PIECES_IN_FLIGHT: usize = 24;
/// A rate is known after one piece, or after this long.
const MIN_MEASURED_TIME: Duration = Duration::from_millis(500);
/// The measurements are halved whenever they cover this long.
const MAX_MEASURED_TIME: Duration = Duration::from_secs(2);
/// They are dropped once the link has been idle for this long.
const MAX_IDLE_TIME: Duration = Duration::from_secs(5);

pub struct PeerLink {
    pub peer: Peer,
    pub client: PeerClient,
    slots: Arc<Slots>,
    meter: Mutex<Meter>,
}

/// Counts the link as busy while it lives.
pub struct Measured<'a> {
    link: &'a PeerLink,
    received: usize,
}

/// Measures a rate over the time in which any piece is in flight.
#[derive(Default)]
struct Meter {
    in_flight: usize,
    /// The bytes that have come of the pieces in flight.
    received_in_flight: usize,
    updated_at: Option<Instant>,
    bytes: f64,
    busy: Duration,
    idle: Duration,
    shortest_round_trip: Option<Duration>,
}

impl Meter {
    fn advance(&mut self, now: Instant) {
        let elapsed = now - self.updated_at.replace(now).unwrap_or(now);
        if self.in_flight > 0 {
            self.busy += elapsed;
            self.idle = Duration::ZERO;
        } else {
            self.idle += elapsed;
        }
        if self.idle >= MAX_IDLE_TIME {
            self.busy = Duration::ZERO;
            self.bytes = 0.0;
        }
        while self.busy > MAX_MEASURED_TIME {
            self.busy /= 2;
            self.bytes /= 2.0;
        }
    }

    fn rate(&self) -> Option<f64> {
        let is_known = self.busy >= MIN_MEASURED_TIME || self.bytes >= PIECE_BYTES as f64;
        (is_known && !self.busy.is_zero()).then(|| self.bytes / self.busy.as_secs_f64())
    }

    /// Whether a further piece may be requested, beside this many.
    fn has_room(&self, requested: usize) -> bool {
        let time = QUEUE_TIME + 2 * self.shortest_round_trip.unwrap_or_default();
        let wanted = self.rate().unwrap_or(0.0) * time.as_secs_f64();
        let to_come = (requested * PIECE_BYTES).saturating_sub(self.received_in_flight);
        requested < MAX_PIECES_IN_FLIGHT && to_come as f64 <= wanted
    }
}

impl PeerLink {
    pub fn new(peer: Peer, client: PeerClient) -> Self {
        Self {
            peer,
            client,
            slots: Arc::default(),
            meter: Mutex::default(),
        }
    }

    fn with_meter<T>(&self, work: impl FnOnce(&mut Meter) -> T) -> T {
        let mut meter = self.meter.lock().unwrap();
        meter.advance(Instant::now());
        work(&mut meter)
    }

    /// In bytes a second.
    pub fn rate(&self) -> Option<f64> {
        self.with_meter(|meter| meter.rate())
    }

    /// Waits until a further piece may be requested.
    pub async fn slot(&self) -> Slot {
        let has_room = |taken| self.with_meter(|meter| meter.has_room(taken));
        self.slots.acquire(has_room).await
    }

    pub fn measure(&self) -> Measured<'_> {
        self.with_meter(|meter| meter.in_flight += 1);
        Measured {
            link: self,
            received: 0,
        }
    }

    /// Notes the time from a request to the head of its answer.
    pub fn note_round_trip(&self, time: Duration) {
        self.with_meter(|meter| {
            meter.shortest_round_trip =
                Some(meter.shortest_round_trip.map_or(time, |old| old.min(time)));
        });
    }
}

impl Measured<'_> {
    pub fn add(&mut self, bytes: usize) {
        self.received += bytes;
        self.link.with_meter(|meter| {
            meter.bytes += bytes as f64;
            meter.received_in_flight += bytes;
        });
    }
}

impl Drop for Measured<'_> {
    fn drop(&mut self) {
        self.link.with_meter(|meter| {
            meter.in_flight -= 1;
            meter.received_in_flight -= self.received;
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Receives a piece every second, each in `piece_ms`.
    fn meter_after_pieces(piece_ms: u64, round_trip_ms: u64) -> Meter {
        let mut meter = Meter {
            shortest_round_trip: Some(Duration::from_millis(round_trip_ms)),
            ..Meter::default()
        };
        let mut now = Instant::now();
        for _ in 0..20 {
            now += Duration::from_secs(1);
            meter.advance(now);
            meter.in_flight += 1;
            now += Duration::from_millis(piece_ms);
            meter.bytes += PIECE_BYTES as f64;
            meter.advance(now);
            meter.in_flight -= 1;
        }
        meter
    }

    #[test]
    fn waiting_for_the_peer_to_have_a_piece_does_not_lower_its_rate() {
        let rate = meter_after_pieces(250, 0).rate().unwrap();
        assert_eq!((rate / PIECE_BYTES as f64).round(), 4.0);
    }

    #[test]
    fn the_rate_of_an_idle_link_is_forgotten() {
        let mut meter = meter_after_pieces(250, 0);
        meter.advance(meter.updated_at.unwrap() + MAX_IDLE_TIME);
        assert_eq!(meter.rate(), None);
    }

    #[test]
    fn a_slow_link_has_one_piece_in_flight_and_a_fast_or_long_one_more() {
        let window = |meter: Meter| (0..).find(|requested| !meter.has_room(*requested));
        assert_eq!(window(Meter::default()), Some(1));
        assert_eq!(window(meter_after_pieces(200, 1)), Some(1));
        assert_eq!(window(meter_after_pieces(10, 1)), Some(11));
        assert_eq!(window(meter_after_pieces(60, 50)), Some(4));
        assert_eq!(window(meter_after_pieces(1, 1)), Some(24));
    }

    #[test]
    fn the_next_piece_is_requested_before_the_last_one_ends() {
        let mut meter = meter_after_pieces(400, 0);
        meter.received_in_flight = PIECE_BYTES / 2;
        assert!(!meter.has_room(1));
        meter.received_in_flight = PIECE_BYTES / 8 * 7;
        assert!(meter.has_room(1) && !meter.has_room(2));
    }
}
