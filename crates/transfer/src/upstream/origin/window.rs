//! Decides how many ranges a batch has in flight, and how long they are. No I/O.
//!
//! It measures the *latency*, which is the time to an answer's head, and the *pace*, which is the
//! rate of one connection while a body arrives. While more connections leave the pace as it is, the
//! link has room, and the window grows. Once they only share the link, the pace falls. The window
//! then settles where the pace is two thirds of its best.
//!
//! It also shrinks while the hash or the disk is the bottleneck. Further connections would then only
//! push pieces out of memory, which must be read back for the hash.
//!
//! A far origin cannot afford the round trips of that search, so the window *opens wide* at once if
//! the latency is long. But a congested link has a long latency too, and more connections would
//! make it collapse. The pace of the first bodies tells the two apart.

use std::{collections::VecDeque, time::Duration};

use modelcache_store::hash::PIECE_BYTES;
use tokio::time::Instant;

const PIECE: u64 = PIECE_BYTES as u64;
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
/// A request lasts at least this long, since each costs both ends some processor time.
const MIN_REQUEST_TIME: Duration = Duration::from_millis(30);
/// On a busy node, up to this much of a latency is a wait for the processor. Longer ranges would not
/// hide it.
const SCHEDULING_DELAY: Duration = Duration::from_millis(20);
const LATENCY_SAMPLES: usize = 31;
/// A longer latency is a pause of the origin, and says nothing of the link.
const MAX_LATENCY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Bounds {
    pub connections: usize,
    pub range_bytes: u64,
    pub read_ahead_bytes: u64,
}

/// What a request can expect at present.
#[derive(Clone, Copy)]
pub struct Conditions {
    pub latency: Duration,
    /// In bytes a second.
    pub pace: f64,
    pub connections: usize,
    /// What the batch is to read from its origin in all.
    pub announced_bytes: u64,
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
    /// Whether a request has had to wait for the hash.
    had_backlog: bool,
    /// The part of the tally's time in which connections waited for the disk.
    disk_seconds: f64,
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
    round: Option<Round>,
    /// When the first bytes came.
    first_bytes_at: Option<Instant>,
    /// Whether it is still undecided whether the origin is far.
    is_opening: bool,
    /// The pace in the last round.
    pace: f64,
    /// The best pace that two rounds in a row have reached. One alone may have had a burst.
    best_pace: f64,
    /// The rate of all connections together in the last round, in bytes a second.
    rate: Option<f64>,
    /// The connections and their rate when the window began to shrink, or was last halved.
    before_shrinking: Option<(f64, f64)>,
    rate_before_doubling: f64,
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
            disk_seconds: 0.0,
        }
    }

    fn was_limited_by_node(&self) -> bool {
        self.had_backlog || self.disk_seconds > self.tally.seconds / 2.0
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
            round: None,
            first_bytes_at: None,
            is_opening: true,
            pace: 0.0,
            best_pace: 0.0,
            rate: None,
            before_shrinking: None,
            rate_before_doubling: 0.0,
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
        let (round_time, samples) = match self.latency.filter(|_| !self.is_opening) {
            Some(_) if self.seems_congested() => (CONGESTED_ROUND_TIME, self.connections),
            Some(latency) => (MIN_ROUND_TIME.max(2 * latency), self.connections),
            None => (MIN_ROUND_TIME, MIN_CONNECTIONS),
        };
        self.first_bytes_at.get_or_insert(now);
        let round = self.round.get_or_insert_with(|| Round::new(now));
        round.tally.bytes += bytes as f64;
        round.tally.seconds += waited.as_secs_f64();
        round.samples += 1;
        if now - round.started >= round_time && round.samples >= samples as usize {
            let ended = std::mem::replace(round, Round::new(now));
            self.end_round(ended, now);
        }
    }

    fn end_round(&mut self, round: Round, now: Instant) {
        let Some(pace) = round.tally.pace() else {
            return;
        };
        let rate = round.tally.bytes / (now - round.started).as_secs_f64();
        self.rate = Some(rate);
        let earlier_pace = std::mem::replace(&mut self.pace, pace);
        if self.is_opening {
            return self.open_measured(now);
        }
        self.best_pace = self.best_pace.max(pace.min(earlier_pace));
        if !round.was_full || round.was_overfull {
            return;
        }

        let load = self.best_pace / pace;
        if round.was_limited_by_node() {
            self.before_shrinking = None;
            self.resize(self.connections / SMALL_STEP);
        } else if load >= TARGET_LOAD {
            self.shrink(rate);
        } else {
            self.before_shrinking = None;
            let has_gained = rate >= self.rate_before_doubling * GAIN_OF_DOUBLING;
            let doubles = load < LIGHT_LOAD && has_gained && !self.seems_congested();
            if doubles {
                self.rate_before_doubling = rate;
            }
            self.resize(self.connections * if doubles { 2.0 } else { SMALL_STEP });
        }
    }

    /// The origin has one latency to show that it is far, since connections that start together
    /// lose packets at first.
    fn open_measured(&mut self, now: Instant) {
        let latency = self.latency.unwrap_or_default();
        if self.pace * latency.as_secs_f64() >= FAR_FROM_BYTES {
            self.is_opening = false;
            self.best_pace = self.pace;
            // The further requests are answered while the first ones wait for their successors.
            self.resize(wide_window(latency) * 1.5);
        } else {
            self.is_opening = self.first_bytes_at.is_some_and(|at| now < at + latency);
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

    /// Notes that a connection has waited this long for the disk to take its bytes.
    pub fn note_disk_wait(&mut self, time: Duration) {
        if let Some(round) = &mut self.round {
            round.disk_seconds += time.as_secs_f64();
        }
    }

    /// The length of the next range, in whole pieces. `bytes_left` is what the batch has yet to
    /// receive.
    pub fn range_bytes(&mut self, bytes_left: u64) -> u64 {
        let wanted = match self.conditions() {
            None => {
                let wanted = self.unmeasured_bytes() / MAX_WIDE_CONNECTIONS;
                let affordable = self.read_ahead_share() / 2;
                MAX_UNMEASURED_RANGE_BYTES
                    .min(wanted as u64)
                    .min(affordable)
            }
            Some(conditions) => {
                let wanted = self.efficient_bytes(conditions, bytes_left);
                // The random part keeps the average when the length is rounded down.
                wanted.min(self.affordable_bytes(conditions)) + self.random.u64(..PIECE)
            }
        };
        let most = self.bounds.range_bytes.min(self.bounds.read_ahead_bytes);
        (wanted.min(most) / PIECE).max(1) * PIECE
    }

    /// The length with which a connection spends about three quarters of its time on bodies.
    fn efficient_bytes(&mut self, conditions: Conditions, bytes_left: u64) -> u64 {
        let latency = conditions.latency.saturating_sub(SCHEDULING_DELAY);
        let latency = latency.max(self.shortest_latency()).as_secs_f64();
        // The lengths vary, or all connections would wait for their answers together.
        let latencies = 2.0 + 2.0 * self.random.f64();
        let mut bytes = conditions.pace * latency * latencies;

        if let Some(rate) = self.rate {
            bytes = bytes.max(rate / self.connections * MIN_REQUEST_TIME.as_secs_f64());
            // The last ranges are shorter, so that they end together and leave little to hash.
            let time_left = bytes_left as f64 / rate - latency;
            // With less than this, more than half of the connections would wait for answers.
            let least = 2.0 * rate * latency / self.connections;
            let last = (conditions.pace * time_left / 3.0).max(least);
            bytes = bytes
                .min(last)
                .min(self.best_pace.max(conditions.pace) * time_left);
        }
        (bytes as u64).min(bytes_left / conditions.connections as u64 * 2)
    }

    /// The longest range that the read-ahead allows each connection.
    ///
    /// Half of the read-ahead is left for what arrives while a range is late. But that reserve is
    /// used rather than let a connection wait for answers more than half of its time.
    fn affordable_bytes(&self, conditions: Conditions) -> u64 {
        let share = self.read_ahead_share();
        let in_one_latency = conditions.pace * conditions.latency.as_secs_f64();
        (in_one_latency as u64).clamp(share / 2, share)
    }

    fn read_ahead_share(&self) -> u64 {
        self.bounds.read_ahead_bytes / self.connections as u64
    }

    /// While more than this waits for the hash, the hash is the bottleneck, and no request starts.
    /// It lasts a fast core for longer than a request takes to bring more.
    pub fn max_backlog_bytes(&self) -> u64 {
        (12 << 20) + (self.shortest_latency().as_secs_f64() * 4e9) as u64
    }

    fn shortest_latency(&self) -> Duration {
        self.latencies.iter().min().copied().unwrap_or_default()
    }

    /// It is `None` until a body has begun to arrive.
    pub fn conditions(&self) -> Option<Conditions> {
        Some(Conditions {
            latency: self.latency?,
            pace: self.recent.pace()?,
            connections: self.connections as usize,
            announced_bytes: self.announced_bytes,
        })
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
        on_step: fn(&mut Window),
    }

    impl Simulation {
        fn new() -> Self {
            Self::within(1024, 32 << 30)
        }

        fn within(connections: usize, read_ahead_bytes: u64) -> Self {
            let bounds = Bounds {
                connections,
                range_bytes: 32 * MIB,
                read_ahead_bytes,
            };
            let mut window = Window::new(bounds);
            window.announce(1000 * MIB);
            Self {
                window,
                now: Instant::now(),
                requests: Vec::new(),
                on_step: |_| (),
            }
        }

        /// Runs an endless download for some seconds. Returns the part of the link that it used.
        fn run(&mut self, link: Link, seconds: u32) -> f64 {
            let latency = Duration::from_millis(link.latency_ms);
            let mut received = 0.0;
            for _ in 0..seconds * 200 {
                while self.window.has_room(self.requests.len(), self.now) {
                    let bytes = self.window.range_bytes(1 << 50);
                    self.requests.push((self.now + latency, bytes as f64));
                }
                (self.on_step)(&mut self.window);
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
    fn a_small_read_ahead_still_fills_most_of_a_far_link() {
        let mut simulation = Simulation::within(95, 550 * MIB);
        let far = link(1000, 8.0, 312.0);
        simulation.run(far, 5);
        let used = simulation.run(far, 20);
        assert!(used > 0.85, "{used}");
    }

    #[test]
    fn a_far_origin_whose_first_bytes_come_slowly_still_gets_a_wide_window() {
        let mut simulation = Simulation::new();
        simulation.run(link(1700, 0.1, 312.0), 2);
        let far = link(1700, 8.0, 312.0);
        simulation.run(far, 1);
        assert_eq!(simulation.requests.len(), 96);
    }

    #[test]
    fn the_window_shrinks_while_the_hash_or_the_disk_is_the_bottleneck() {
        let hindrances: [fn(&mut Window); 2] = [Window::note_backlog, |window| {
            window.note_disk_wait(Duration::from_secs(3600))
        }];
        for hinder in hindrances {
            let mut simulation = Simulation::new();
            let cloud = link(100, 80.0, 3125.0);
            simulation.run(cloud, 5);
            simulation.on_step = hinder;
            simulation.run(cloud, 20);
            assert_eq!(simulation.requests.len(), 4);
        }
    }

    #[test]
    fn no_range_is_longer_than_the_read_ahead() {
        let mut simulation = Simulation::within(1, 5 * MIB);
        for _ in 0..100 {
            let bytes = simulation.window.range_bytes(1 << 50);
            assert!([2 * MIB, 4 * MIB].contains(&bytes), "{bytes}");
            simulation.run(link(100, 80.0, 1000.0), 1);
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
}
