//! Gives the node's bandwidth to the batch with the highest priority.
//!
//! A batch *yields* to one of higher priority: it sends no new request, and lets those in flight
//! end. It does not yield to one that is stalled or slow for reasons of its own. It also runs for a
//! tenth of the time in any case, so that it never starves.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use tokio::{sync::watch, time::Instant};

use crate::Progress;

/// A batch that has just begun or been raised has this long to show its rate.
const GRACE_TIME: Duration = Duration::from_secs(5);
/// A batch that is this many times slower than another would gain little from that one's yielding.
const SLOWER_BY: f64 = 8.0;
const MAX_YIELDING_TIME: Duration = Duration::from_secs(27);
/// How long a batch runs after it has yielded for the longest time.
const TURN_TIME: Duration = Duration::from_secs(3);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// The fields are compared in order, and greater comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    pub urgency: Urgency,
    pub level: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    #[default]
    Prefetch,
    /// Somebody waits on another node, which may read from this one.
    AwaitedElsewhere,
    Awaited,
}

/// All batches of a process.
#[derive(Default)]
pub struct Contenders(Mutex<Vec<Weak<Contender>>>);

/// One batch, as it competes with the others.
pub struct Contender {
    all: Arc<Contenders>,
    priority: watch::Receiver<Priority>,
    progress: Progress,
    standing: Mutex<Standing>,
}

#[derive(Clone, Copy)]
struct Standing {
    priority: Priority,
    priority_since: Instant,
    sampled_at: Instant,
    sampled_bytes: u64,
    /// A moving average, in bytes a second. It stands still while the batch yields.
    rate: f64,
    yielding_since: Option<Instant>,
    runs_until: Instant,
}

impl Standing {
    fn new(priority: Priority, bytes: u64, now: Instant) -> Self {
        Self {
            priority,
            priority_since: now,
            sampled_at: now,
            sampled_bytes: bytes,
            rate: 0.0,
            yielding_since: None,
            runs_until: now,
        }
    }

    fn update(&mut self, priority: Priority, bytes: u64, now: Instant) {
        if priority != self.priority {
            self.priority = priority;
            self.priority_since = now;
        }
        let elapsed = now - self.sampled_at;
        if elapsed < SAMPLE_INTERVAL {
            return;
        }
        if self.yielding_since.is_none() {
            let latest = (bytes - self.sampled_bytes) as f64 / elapsed.as_secs_f64();
            let kept = 0.5_f64.powf(elapsed.as_secs_f64());
            self.rate = self.rate * kept + latest * (1.0 - kept);
        }
        self.sampled_at = now;
        self.sampled_bytes = bytes;
    }

    fn is_moving(&self) -> bool {
        self.rate >= 1000.0 && self.yielding_since.is_none()
    }

    fn outranks(&self, other: &Self, now: Instant) -> bool {
        let is_new = now < self.priority_since + GRACE_TIME;
        let uses_the_link = self.is_moving() && self.rate * SLOWER_BY >= other.rate;
        self.priority > other.priority && (is_new || uses_the_link)
    }

    /// Decides whether the batch yields now.
    fn yields_to(&mut self, others: &[Self], now: Instant) -> bool {
        let is_starved = |since: Instant| now >= since + MAX_YIELDING_TIME;
        if self.yielding_since.is_some_and(is_starved) {
            self.runs_until = now + TURN_TIME;
        }
        let yields = now >= self.runs_until && others.iter().any(|other| other.outranks(self, now));
        self.yielding_since = yields.then(|| self.yielding_since.unwrap_or(now));
        yields
    }
}

fn bytes_received(progress: &Progress) -> u64 {
    let traffic = progress.traffic();
    traffic.origin_bytes + traffic.peer_bytes
}

impl Contenders {
    pub fn join(
        self: &Arc<Self>,
        priority: watch::Receiver<Priority>,
        progress: Progress,
    ) -> Arc<Contender> {
        let standing = Standing::new(
            *priority.borrow(),
            bytes_received(&progress),
            Instant::now(),
        );
        let contender = Arc::new(Contender {
            all: self.clone(),
            priority,
            progress,
            standing: Mutex::new(standing),
        });
        let mut all = self.0.lock().unwrap();
        all.retain(|contender| contender.strong_count() > 0);
        all.push(Arc::downgrade(&contender));
        contender
    }

    fn standings(&self) -> Vec<Standing> {
        let all: Vec<_> = self
            .0
            .lock()
            .unwrap()
            .iter()
            .filter_map(Weak::upgrade)
            .collect();
        all.iter().map(|contender| contender.standing()).collect()
    }
}

impl Contender {
    fn standing(&self) -> Standing {
        let priority = *self.priority.borrow();
        let mut standing = self.standing.lock().unwrap();
        standing.update(priority, bytes_received(&self.progress), Instant::now());
        *standing
    }

    pub fn must_yield(&self) -> bool {
        let all = self.all.standings();
        let yields = self
            .standing
            .lock()
            .unwrap()
            .yields_to(&all, Instant::now());
        self.progress.set_yielding(yields);
        yields
    }

    /// How many batches are moving. They share the process's connections.
    pub fn moving_batches(&self) -> usize {
        let all = self.all.standings();
        all.iter().filter(|standing| standing.is_moving()).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn priority(urgency: Urgency, level: i32) -> Priority {
        Priority { urgency, level }
    }

    /// Runs a batch of 100 MB/s alone for ten seconds, and then beside another. Returns the seconds
    /// after that one's start in which it did not yield.
    fn seconds_run_beside(other_priority: Priority, other_rate: u64) -> Vec<u64> {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let own_priority = priority(Urgency::Prefetch, 5);
        let mut own = Standing::new(own_priority, 0, start);
        let mut own_bytes = 1_000_000_000;
        let mut other = Standing::new(other_priority, 0, at(10));

        let mut seconds_run = Vec::new();
        for second in 0..40 {
            let now = at(10 + second);
            own.update(own_priority, own_bytes, now);
            other.update(other_priority, other_rate * second, now);
            if !own.yields_to(&[other], now) {
                own_bytes += 100_000_000;
                seconds_run.push(second);
            }
        }
        seconds_run
    }

    #[test]
    fn a_batch_yields_to_a_higher_one_but_never_starves() {
        for higher in [
            priority(Urgency::Prefetch, 6),
            priority(Urgency::AwaitedElsewhere, 0),
            priority(Urgency::Awaited, -9),
        ] {
            assert_eq!(seconds_run_beside(higher, 50_000_000), [27, 28, 29]);
        }
    }

    #[test]
    fn an_equal_or_lower_batch_gets_no_precedence() {
        for level in [5, 4] {
            let seconds = seconds_run_beside(priority(Urgency::Prefetch, level), 50_000_000);
            assert_eq!(seconds.len(), 40);
        }
    }

    #[test]
    fn a_higher_batch_that_is_stalled_or_slow_holds_up_others_only_at_its_start() {
        for rate in [0, 1_000_000] {
            let seconds = seconds_run_beside(priority(Urgency::Awaited, 0), rate);
            assert_eq!(seconds, Vec::from_iter(5..40));
        }
    }
}
