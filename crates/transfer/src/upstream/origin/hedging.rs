//! Decides which requests to an origin are late enough to be sent a second time. No I/O.

use std::time::Duration;

use tokio::time::Instant;

use super::window::Conditions;

/// No request counts as late before this.
const MIN_LATE_TIME: Duration = Duration::from_millis(200);
/// Hedges may waste this part of the bytes. Beyond it, only a stalled request gets one.
const HEDGED_PART: f64 = 0.04;
/// A request is dropped once its hedge is answered. So it wastes only the bytes that were on their
/// way, which are about this many at most.
const MAX_WASTED_BYTES: u64 = 8 << 20;
const MIN_STALLED_TIME: Duration = Duration::from_secs(3);
const NO_HEDGES_AFTER_THROTTLING: Duration = Duration::from_secs(10);
/// A request is allowed the time for this many bytes more than it has received.
const SLACK_BYTES: u64 = 256 << 10;

/// A request that is in flight.
#[derive(Clone, Copy)]
pub struct Request {
    pub waited: Duration,
    pub received: u64,
    pub missing: u64,
    /// How often its range has been hedged.
    pub hedges: u32,
    /// Whether it is an unanswered hedge. The next hedge then takes its place.
    pub is_hedge: bool,
}

impl Request {
    fn wasted_by_a_hedge(self) -> u64 {
        self.missing.min(MAX_WASTED_BYTES)
    }
}

/// The hedges of one batch.
#[derive(Default)]
pub struct Hedging {
    in_flight: usize,
    wasted_bytes: u64,
    throttled_at: Option<Instant>,
    /// The pace of the latest response that has ended.
    ended_pace: f64,
}

impl Hedging {
    /// Notes that a response has ended, with these bytes, this long after its request.
    pub fn note_end(&mut self, bytes: u64, time: Duration) {
        self.ended_pace = bytes as f64 / time.as_secs_f64().max(1e-6);
    }

    pub fn note_throttled(&mut self, now: Instant) {
        self.throttled_at = Some(now);
    }

    /// Decides whether to hedge a request. If so, call [`Self::end`] once that is answered.
    pub fn start(&mut self, request: Request, conditions: Conditions, now: Instant) -> bool {
        let is_throttled = self
            .throttled_at
            .is_some_and(|at| now < at + NO_HEDGES_AFTER_THROTTLING);
        let most_in_flight = (conditions.connections / 4).max(2);
        let has_room = request.is_hedge || self.in_flight < most_in_flight;
        if request.missing == 0 || is_throttled || !has_room {
            return false;
        }
        if request.waited <= self.allowed_time(request, conditions) {
            return false;
        }
        self.in_flight += 1;
        self.wasted_bytes += request.wasted_by_a_hedge();
        true
    }

    pub fn end(&mut self) {
        self.in_flight -= 1;
    }

    fn allowed_time(&self, request: Request, conditions: Conditions) -> Duration {
        // Once only slow requests are left, the present pace is their own.
        let pace = conditions.pace.max(self.ended_pace / 4.0);
        let body_seconds = (request.received + SLACK_BYTES) as f64 / pace;
        let usual = conditions.latency + Duration::from_secs_f64(body_seconds);

        let budget = (conditions.announced_bytes as f64 * HEDGED_PART) as u64;
        let allowed = if self.wasted_bytes + request.wasted_by_a_hedge() <= budget {
            MIN_LATE_TIME.max(2 * usual)
        } else {
            MIN_STALLED_TIME.max(5 * usual)
        };
        // The time doubles with each hedge, in case the whole link has slowed.
        allowed * (1 << request.hedges)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const CLOUD: Conditions = Conditions {
        latency: Duration::from_millis(100),
        pace: 80e6,
        connections: 64,
        announced_bytes: 500 * MIB,
    };
    const STALLED: Request = Request {
        waited: Duration::from_secs(60),
        received: 0,
        missing: MIB,
        hedges: 0,
        is_hedge: false,
    };

    #[test]
    fn a_late_request_is_hedged_within_a_budget_and_a_stalled_one_beyond_it() {
        let mut hedging = Hedging::default();
        let mut is_hedged = |waited_ms, received_mib: u64, hedges| {
            let request = Request {
                waited: Duration::from_millis(waited_ms),
                received: received_mib * MIB,
                missing: 16 * MIB,
                hedges,
                is_hedge: false,
            };
            hedging.start(request, CLOUD, Instant::now())
        };
        assert!(!is_hedged(190, 0, 0), "it is not late yet");
        assert!(!is_hedged(400, 16, 0), "its body comes at the usual pace");
        assert!(!is_hedged(400, 0, 1), "a second hedge waits twice as long");
        assert!(is_hedged(250, 0, 0), "its head is late");
        assert!(is_hedged(400, 2, 0), "its body is slow");
        assert!(!is_hedged(400, 0, 0), "the budget is spent");
        assert!(is_hedged(3100, 0, 0), "it has stalled");
    }

    #[test]
    fn hedges_add_at_most_a_quarter_to_the_connections() {
        let mut hedging = Hedging::default();
        let now = Instant::now();
        let started = (0..64).filter(|_| hedging.start(STALLED, CLOUD, now));
        assert_eq!(started.count(), 16);
        hedging.end();
        assert!(hedging.start(STALLED, CLOUD, now));
    }

    #[test]
    fn a_late_hedge_is_replaced_when_no_further_one_has_room() {
        let mut hedging = Hedging::default();
        let now = Instant::now();
        while hedging.start(STALLED, CLOUD, now) {}
        let late_hedge = Request {
            hedges: 1,
            is_hedge: true,
            ..STALLED
        };
        assert!(hedging.start(late_hedge, CLOUD, now));
    }

    #[test]
    fn an_origin_that_throttles_gets_no_hedges() {
        let mut hedging = Hedging::default();
        let now = Instant::now();
        hedging.note_throttled(now);
        assert!(!hedging.start(STALLED, CLOUD, now));
        assert!(hedging.start(STALLED, CLOUD, now + NO_HEDGES_AFTER_THROTTLING));
    }
}
