//! Decides how many ranges a batch has in flight, how long they are, and which are late. No I/O.
//!
//! It measures the *latency*, which is the time to an answer's head, and the *pace*, which is the
//! rate of one connection while a body arrives. While more connections leave the pace as it is, the
//! link has room, and the window grows. Once they only share the link, the pace falls. The window
//! then settles where the pace is two thirds of its best.
//!
//! A far origin cannot afford the round trips of that search, so the window *opens wide* at once if
//! the latency is long. But a congested link has a long latency too, and more connections would
//! make it collapse. The first pace that is measured tells the two apart.

use std::{collections::VecDeque, time::Duration};

use modelcache_store::hash::PIECE_BYTES;
use tokio::time::Instant;

const MIN_CONNECTIONS: f64 = 4.0;
/// A wide window has one connection for each such part of the latency.
const OPENING_INTERVAL: Duration = Duration::from_millis(2);
const MAX_WIDE_CONNECTIONS: f64 = 64.0;
/// Before any pace is known, the requests in flight are for at most this part of the bytes. On a
/// slow link they all end late and together, and the node's peers wait as long.
const UNMEASURED_PART: f64 = 1.0 / 16.0;
/// An origin is far if one connection brings this much within the latency.
const FAR_FROM_BYTES: f64 = (1 << 20) as f64;

/// The best pace divided by the present one is the *load*. Below this load, the window doubles.
const LIGHT_LOAD: f64 = 1.15;
/// It doubles again only once the rate has risen this much, since the pace falls with a delay.
const GAIN_OF_DOUBLING: f64 = 1.4;
const TARGET_LOAD: f64 = 1.5;
const SMALL_STEP: f64 = 1.125;
/// If halving the window leaves less than this part of the rate, the best pace is out of date.
const KEPT_RATE: f64 = 0.7;
const MIN_ROUND_TIME: Duration = Duration::from_millis(50);
/// A lower pace with a longer latency suggests a link that others have filled. Each new connection
/// then gets the same small pace, at their cost. So the window grows only by a small step a second.
const CONGESTED: (f64, Duration) = (800_000.0, Duration::from_millis(20));
const CONGESTED_ROUND_TIME: Duration = Duration::from_secs(1);

const MAX_UNMEASURED_RANGE_BYTES: u64 = 8 << 20;
const MIN_BODY_TIME: Duration = Duration::from_millis(15);
const LATENCY_SAMPLES: usize = 31;
/// A longer latency is a pause of the origin, and says nothing of the link.
const MAX_LATENCY: Duration = Duration::from_secs(5);

/// No request counts as late before this.
const MIN_LATE_TIME: Duration = Duration::from_millis(200);
/// Hedges may ask for this part of the bytes. Beyond it, only a stalled request gets one.
const HEDGED_PART: f64 = 0.04;
const MIN_STALLED_TIME: Duration = Duration::from_secs(3);
const NO_HEDGES_AFTER_THROTTLING: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Bounds {
    pub connections: usize,
    pub range_bytes: u64,
    pub read_ahead_bytes: u64,
}

/// A request that is in flight.
#[derive(Clone, Copy)]
pub struct Request {
    pub waited: Duration,
    pub received: u64,
    pub missing: u64,
    /// How often its range has been hedged.
    pub hedges: u32,
}

/// Some bytes, and the time that connections waited for them.
#[derive(Clone, Copy, Default)]
struct Tally {
    bytes: f64,
    seconds: f64,
}

impl Tally {
    fn pace(self) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.bytes / self.seconds)
    }
}

/// The measurements since the window last changed.
struct Round {
    started: Instant,
    tally: Tally,
    samples: usize,
    /// Whether a request has waited for the window. If none has, the round says nothing about it.
    was_full: bool,
    /// Whether more requests were in flight than the window allows, as after it has shrunk.
    was_overfull: bool,
    /// Whether the hash was the bottleneck. More connections would then gain nothing.
    had_backlog: bool,
}

pub struct Window {
    bounds: Bounds,
    connections: f64,
    /// What all files had left when they turned to the origin. Others may come from peers.
    announced_bytes: u64,
    first_asked_at: Option<Instant>,
    latencies: VecDeque<Duration>,
    /// The median of those.
    latency: Option<Duration>,
    /// The latest samples of all connections. Older ones fade.
    recent: Tally,
    /// The pace of the latest response that has ended.
    ended_pace: f64,
    round: Option<Round>,
    /// The pace in the last round.
    pace: f64,
    /// The best pace that two rounds in a row have reached. One alone may have had a burst.
    best_pace: f64,
    /// The rate of all connections together in the last round, in bytes a second.
    rate: Option<f64>,
    /// The connections and their rate when the window began to shrink, or was last halved.
    before_shrinking: Option<(f64, f64)>,
    rate_before_doubling: f64,
    hedges_in_flight: usize,
    hedged_bytes: u64,
    throttled_at: Option<Instant>,
    random: fastrand::Rng,
}

fn wide_window(latency: Duration) -> f64 {
    let connections = latency.div_duration_f64(OPENING_INTERVAL);
    connections.min(MAX_WIDE_CONNECTIONS)
}

impl Round {
    fn new(started: Instant) -> Self {
        Self {
            started,
            tally: Tally::default(),
            samples: 0,
            was_full: false,
            was_overfull: false,
            had_backlog: false,
        }
    }
}

impl Window {
    pub fn new(bounds: Bounds) -> Self {
        Self {
            bounds,
            connections: MIN_CONNECTIONS,
            announced_bytes: 0,
            first_asked_at: None,
            latencies: VecDeque::new(),
            latency: None,
            recent: Tally::default(),
            ended_pace: 0.0,
            round: None,
            pace: 0.0,
            best_pace: 0.0,
            rate: None,
            before_shrinking: None,
            rate_before_doubling: 0.0,
            hedges_in_flight: 0,
            hedged_bytes: 0,
            throttled_at: None,
            random: fastrand::Rng::with_seed(0),
        }
    }

    /// Notes that a file is about to read this many bytes.
    pub fn announce(&mut self, bytes: u64) {
        self.announced_bytes += bytes;
    }

    /// Whether a further request may start, beside those that are in flight.
    pub fn has_room(&mut self, in_flight: usize, now: Instant) -> bool {
        if self.latency.is_none() {
            let unanswered_for = now - *self.first_asked_at.get_or_insert(now);
            self.open_unmeasured(unanswered_for);
        }
        let has_room = in_flight < self.connections as usize;
        if !has_room && let Some(round) = &mut self.round {
            round.was_full = true;
            round.was_overfull |= in_flight as f64 > self.connections * SMALL_STEP + 1.0;
        }
        has_room
    }

    fn unmeasured_bytes(&self) -> f64 {
        self.announced_bytes as f64 * UNMEASURED_PART
    }

    fn open_unmeasured(&mut self, latency: Duration) {
        let affordable = self.unmeasured_bytes() / PIECE_BYTES as f64;
        self.resize(wide_window(latency).min(affordable));
    }

    fn resize(&mut self, connections: f64) {
        self.connections = connections
            .max(MIN_CONNECTIONS)
            .min(self.bounds.connections as f64);
    }

    pub fn note_answer(&mut self, latency: Duration) {
        if self.latency.is_none() {
            self.open_unmeasured(latency);
        }
        if self.latencies.len() == LATENCY_SAMPLES {
            self.latencies.pop_front();
        }
        self.latencies.push_back(latency.min(MAX_LATENCY));
        let mut sorted = Vec::from(self.latencies.clone());
        sorted.sort();
        self.latency = Some(sorted[sorted.len() / 2]);
    }

    /// Notes that one connection has waited this long for some bytes of a body.
    pub fn note_bytes(&mut self, bytes: u64, waited: Duration, now: Instant) {
        let kept = 1.0 - 1.0 / (4.0 * self.connections);
        self.recent.bytes = self.recent.bytes * kept + bytes as f64;
        self.recent.seconds = self.recent.seconds * kept + waited.as_secs_f64();

        // A change of the window shows only after a round trip, so later rounds last for two.
        let (round_time, samples) = match self.rate.and(self.latency) {
            Some(_) if self.seems_congested() => (CONGESTED_ROUND_TIME, self.connections),
            Some(latency) => (MIN_ROUND_TIME.max(2 * latency), self.connections),
            None => (MIN_ROUND_TIME, MIN_CONNECTIONS),
        };
        let round = self.round.get_or_insert_with(|| Round::new(now));
        round.tally.bytes += bytes as f64;
        round.tally.seconds += waited.as_secs_f64();
        round.samples += 1;
        if now - round.started >= round_time && round.samples >= samples as usize {
            let ended = std::mem::replace(round, Round::new(now));
            self.end_round(ended, now);
        }
    }

    /// Notes that a response has ended, with these bytes, this long after its request.
    pub fn note_end(&mut self, bytes: u64, time: Duration) {
        self.ended_pace = bytes as f64 / time.as_secs_f64().max(1e-6);
    }

    fn end_round(&mut self, round: Round, now: Instant) {
        let Some(pace) = round.tally.pace() else {
            return;
        };
        let rate = round.tally.bytes / (now - round.started).as_secs_f64();
        let is_first = self.rate.replace(rate).is_none();
        self.best_pace = self.best_pace.max(pace.min(self.pace));
        self.pace = pace;
        if is_first {
            return self.open_measured();
        }
        if !round.was_full || round.was_overfull {
            return;
        }

        let load = self.best_pace / pace;
        if load >= TARGET_LOAD {
            self.shrink(rate);
        } else if !round.had_backlog {
            self.before_shrinking = None;
            let has_gained = rate >= self.rate_before_doubling * GAIN_OF_DOUBLING;
            let doubles = load < LIGHT_LOAD && has_gained && !self.seems_congested();
            if doubles {
                self.rate_before_doubling = rate;
            }
            self.resize(self.connections * if doubles { 2.0 } else { SMALL_STEP });
        }
    }

    fn open_measured(&mut self) {
        let latency = self.latency.unwrap_or_default();
        if self.pace * latency.as_secs_f64() >= FAR_FROM_BYTES {
            self.best_pace = self.pace;
            // The further requests are answered while the first ones wait for their successors.
            self.resize(wide_window(latency) * 1.5);
        } else {
            self.resize(MIN_CONNECTIONS);
        }
    }

    fn seems_congested(&self) -> bool {
        self.pace < CONGESTED.0 && self.latency > Some(CONGESTED.1)
    }

    /// On a full link, fewer connections bring the same rate. If they do not, each connection has
    /// become slower, and the present pace is the best.
    fn shrink(&mut self, rate: f64) {
        let present = (self.connections, rate);
        let (earlier_connections, earlier_rate) = *self.before_shrinking.get_or_insert(present);
        let is_halved = self.connections <= earlier_connections / 2.0;
        if self.connections <= MIN_CONNECTIONS || (is_halved && rate < earlier_rate * KEPT_RATE) {
            self.best_pace = self.pace;
            self.rate_before_doubling = 0.0;
            return;
        }
        if is_halved {
            self.before_shrinking = Some(present);
        }
        self.resize(self.connections / SMALL_STEP);
    }

    /// Notes that a request has had to wait for the hash.
    pub fn note_backlog(&mut self) {
        if let Some(round) = &mut self.round {
            round.had_backlog = true;
        }
    }

    /// The length of the next range. `bytes_left` is what the batch has yet to receive.
    pub fn range_bytes(&mut self, bytes_left: u64) -> u64 {
        let wanted = match self.latency.zip(self.recent.pace()) {
            None => {
                let wanted = self.unmeasured_bytes() / MAX_WIDE_CONNECTIONS;
                MAX_UNMEASURED_RANGE_BYTES.min(wanted as u64)
            }
            Some((latency, pace)) => {
                // A connection should spend about three quarters of its time on bodies.
                // The lengths vary, or all connections would wait for their answers together.
                let latencies = 2.0 + 2.0 * self.random.f64();
                let mut seconds = MIN_BODY_TIME.max(latency.mul_f64(latencies)).as_secs_f64();
                // The last ranges are shorter, so that they end together and leave little to hash.
                if let Some(rate) = self.rate {
                    let latency = latency.as_secs_f64();
                    let time_left = bytes_left as f64 / rate - latency;
                    seconds = seconds.min((time_left / 3.0).max(latency)).min(time_left);
                }
                ((pace * seconds) as u64).min(bytes_left / self.connections as u64 * 2)
            }
        };
        // Half of the read-ahead is left for what arrives while a range is late.
        let affordable = self.bounds.read_ahead_bytes / 2 / self.connections as u64;
        wanted.min(affordable).min(self.bounds.range_bytes)
    }

    /// While more than this waits for the hash, the hash is the bottleneck, and no request starts.
    /// It lasts a fast core for longer than a request takes to bring more.
    pub fn max_backlog_bytes(&self) -> u64 {
        let shortest = self.latencies.iter().min().copied().unwrap_or_default();
        (12 << 20) + (shortest.as_secs_f64() * 4e9) as u64
    }

    pub fn note_throttled(&mut self, now: Instant) {
        self.throttled_at = Some(now);
    }

    /// Decides whether to hedge a request. If so, call [`Self::end_hedge`] once that is answered.
    pub fn start_hedge(&mut self, request: Request, now: Instant) -> bool {
        let Some((latency, pace)) = self.latency.zip(self.recent.pace()) else {
            return false;
        };
        let is_throttled = self
            .throttled_at
            .is_some_and(|at| now < at + NO_HEDGES_AFTER_THROTTLING);
        let most_in_flight = (self.connections as usize / 4).max(2);
        if request.missing == 0 || is_throttled || self.hedges_in_flight >= most_in_flight {
            return false;
        }

        // Once only slow requests are left, the recent pace is their own.
        let pace = pace.max(self.ended_pace / 4.0);
        let usual_time_for = |bytes: u64| latency + Duration::from_secs_f64(bytes as f64 / pace);
        let usual = usual_time_for(request.received + (256 << 10));
        let budget = (self.announced_bytes as f64 * HEDGED_PART) as u64;
        let allowed = if self.hedged_bytes + request.missing <= budget {
            MIN_LATE_TIME.max(2 * usual)
        } else {
            MIN_STALLED_TIME.max(5 * usual)
        };
        // The time allowed doubles with each hedge, in case the whole link has slowed.
        if request.waited <= allowed * (1 << request.hedges) {
            return false;
        }
        self.hedges_in_flight += 1;
        self.hedged_bytes += request.missing;
        true
    }

    pub fn end_hedge(&mut self) {
        self.hedges_in_flight -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const STEP: Duration = Duration::from_millis(5);

    /// A link that its connections share evenly, each up to a cap. Rates are in MB/s.
    #[derive(Clone, Copy)]
    struct Link {
        latency_ms: u64,
        cap: f64,
        total: f64,
    }

    struct Simulation {
        window: Window,
        now: Instant,
        /// When each request in flight is answered, and how many bytes it lacks.
        requests: Vec<(Instant, f64)>,
    }

    impl Simulation {
        fn new() -> Self {
            let bounds = Bounds {
                connections: 1024,
                range_bytes: 32 * MIB,
                read_ahead_bytes: 32 << 30,
            };
            let mut window = Window::new(bounds);
            window.announce(1000 * MIB);
            Self {
                window,
                now: Instant::now(),
                requests: Vec::new(),
            }
        }

        /// Runs an endless download for some seconds. Returns the part of the link that it used.
        fn run(&mut self, link: Link, seconds: u32) -> f64 {
            let latency = Duration::from_millis(link.latency_ms);
            let mut received = 0.0;
            for _ in 0..seconds * 200 {
                while self.window.has_room(self.requests.len(), self.now) {
                    let bytes = self.window.range_bytes(1 << 50).max(2 * MIB);
                    self.requests.push((self.now + latency, bytes as f64));
                }
                self.now += STEP;
                let now = self.now;
                let streaming = self.requests.iter().filter(|(at, _)| *at < now).count();
                let pace = link.cap.min(link.total / streaming as f64) * 1e6;
                for (answered_at, missing) in self.requests.iter_mut().filter(|(at, _)| *at < now) {
                    if now - *answered_at <= STEP {
                        self.window.note_answer(latency);
                    }
                    let bytes = missing.min(pace * STEP.as_secs_f64());
                    *missing -= bytes;
                    received += bytes;
                    let waited = Duration::from_secs_f64(bytes / pace);
                    self.window.note_bytes(bytes as u64, waited, now);
                }
                self.requests.retain(|(_, missing)| *missing > 0.0);
            }
            received / (link.total * 1e6 * f64::from(seconds))
        }
    }

    fn link(latency_ms: u64, cap: f64, total: f64) -> Link {
        Link {
            latency_ms,
            cap,
            total,
        }
    }

    #[test]
    fn the_window_fills_any_link_without_far_too_many_connections() {
        for (link, most_connections) in [
            (link(100, 80.0, 3125.0), 160),
            (link(100, 80.0, 12_500.0), 640),
            (link(1000, 8.0, 312.0), 200),
            (link(0, 4.0, 200.0), 100),
            (link(0, 1000.0, 50.0), 20),
            // A congested link, whose latency is its queue.
            (link(120, 1000.0, 12.0), 20),
        ] {
            let mut simulation = Simulation::new();
            simulation.run(link, 40);
            let used = simulation.run(link, 20);
            let connections = simulation.requests.len();
            assert!(used > 0.93, "{used} of {} MB/s", link.total);
            assert!(
                connections <= most_connections,
                "{connections} for {} MB/s",
                link.total
            );
        }
    }

    #[test]
    fn the_window_follows_an_origin_whose_connections_become_slower() {
        let mut simulation = Simulation::new();
        simulation.run(link(50, 80.0, 1000.0), 5);
        let slower = link(50, 10.0, 1000.0);
        simulation.run(slower, 3);
        assert!(simulation.run(slower, 5) > 0.93);
    }

    #[test]
    fn a_late_request_is_hedged_within_a_budget_and_a_stalled_one_beyond_it() {
        let mut simulation = Simulation::new();
        simulation.run(link(100, 80.0, 1e6), 1);
        let Simulation {
            mut window, now, ..
        } = simulation;
        let mut is_hedged = |waited_ms, received_mib: u64, hedges| {
            let request = Request {
                waited: Duration::from_millis(waited_ms),
                received: received_mib * MIB,
                missing: 16 * MIB,
                hedges,
            };
            window.start_hedge(request, now)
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
    fn an_origin_that_throttles_gets_no_hedges() {
        let mut simulation = Simulation::new();
        simulation.run(link(100, 80.0, 1000.0), 1);
        let Simulation {
            mut window, now, ..
        } = simulation;
        let stalled = Request {
            waited: Duration::from_secs(60),
            received: 0,
            missing: MIB,
            hedges: 0,
        };
        window.note_throttled(now);
        assert!(!window.start_hedge(stalled, now));
        assert!(window.start_hedge(stalled, now + NO_HEDGES_AFTER_THROTTLING));
    }
}
