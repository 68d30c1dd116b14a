//! Decides which replicas download at once.
//!
//! Only a few downloads run together, so that each ends soon. But a download never waits for one
//! of lower priority, nor for one that is stalled. Small models have a queue of their own, since
//! they wait for round trips and not for bandwidth.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    convert::Infallible,
    sync::Mutex,
    time::{Duration, Instant},
};

use modelcache_transfer::Priority;
use tokio::sync::oneshot;

use super::replica::Replica;

const LARGE_AT_ONCE: usize = 4;
const SMALL_AT_ONCE: usize = 32;
const MAX_SMALL_BYTES: u64 = 1 << 20;
/// Stalled downloads hold connections and disk space. So those of one priority are limited to this
/// many times the usual number, and all downloads together to twice that.
const WITH_STALLED: usize = 4;
const STALLED_AFTER: Duration = Duration::from_secs(5);
const PROGRESS_CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct DownloadQueue(Mutex<State>);

#[derive(Default)]
struct State {
    /// Both maps are keyed by the order of arrival.
    waiting: BTreeMap<u64, (Entry, oneshot::Sender<()>)>,
    running: BTreeMap<u64, Entry>,
    arrivals: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    priority: Priority,
    is_small: bool,
    is_stalled: bool,
}

/// A replica's place in the queue, and then among the running downloads.
pub struct Place<'a> {
    queue: &'a DownloadQueue,
    replica: &'a Replica,
    number: u64,
}

fn may_start<'a>(entry: &Entry, running: impl Iterator<Item = &'a Entry> + Clone) -> bool {
    let limit = if entry.is_small {
        SMALL_AT_ONCE
    } else {
        LARGE_AT_ONCE
    };
    let alike = running.filter(|other| other.is_small == entry.is_small);
    let ahead = alike
        .clone()
        .filter(|other| other.priority >= entry.priority);
    let moving = ahead.clone().filter(|other| !other.is_stalled);
    moving.count() < limit
        && ahead.count() < limit * WITH_STALLED
        && alike.count() < 2 * limit * WITH_STALLED
}

impl State {
    /// Starts the first waiting downloads of both kinds, for as long as they may start.
    fn dispatch(&mut self) {
        for is_small in [false, true] {
            while let Some((number, entry)) = self.first_waiting(is_small)
                && may_start(&entry, self.running.values())
                && let Some((_, started)) = self.waiting.remove(&number)
            {
                self.running.insert(number, entry);
                let _ = started.send(());
            }
        }
    }

    fn first_waiting(&self, is_small: bool) -> Option<(u64, Entry)> {
        self.waiting
            .iter()
            .map(|(number, (entry, _))| (*number, *entry))
            .filter(|(_, entry)| entry.is_small == is_small)
            .min_by_key(|(_, entry)| Reverse(entry.priority))
    }
}

impl DownloadQueue {
    /// Waits until the replica may download. `bytes` is zero if its size is unknown.
    pub async fn enter<'a>(&'a self, replica: &'a Replica, bytes: u64) -> Place<'a> {
        let mut priority = replica.watch_priority();
        let entry = Entry {
            priority: *priority.borrow_and_update(),
            is_small: (1..=MAX_SMALL_BYTES).contains(&bytes),
            is_stalled: false,
        };
        let (sender, mut started) = oneshot::channel();
        let number = self.change(|state| {
            state.arrivals += 1;
            state.waiting.insert(state.arrivals, (entry, sender));
            state.arrivals
        });
        let place = Place {
            queue: self,
            replica,
            number,
        };
        loop {
            tokio::select! {
                _ = &mut started => return place,
                _ = priority.changed() => place.update(false),
            }
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.lock().unwrap();
        let outcome = change(&mut state);
        state.dispatch();
        outcome
    }
}

impl Place<'_> {
    /// Tells the queue of the download's priority and stalls. Run it beside the download.
    pub async fn keep_current(&self) -> Infallible {
        let progress = &self.replica.progress;
        let mut done = progress.done();
        let mut moved_at = Instant::now();
        loop {
            tokio::time::sleep(PROGRESS_CHECK_INTERVAL).await;
            if progress.done() != done || progress.is_yielding() {
                done = progress.done();
                moved_at = Instant::now();
            }
            self.update(moved_at.elapsed() >= STALLED_AFTER);
        }
    }

    fn update(&self, is_stalled: bool) {
        let priority = *self.replica.watch_priority().borrow();
        self.queue.change(|state| {
            let waiting = state.waiting.get_mut(&self.number).map(|(entry, _)| entry);
            if let Some(entry) = waiting.or(state.running.get_mut(&self.number)) {
                entry.priority = priority;
                entry.is_stalled = is_stalled;
            }
        });
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.queue.change(|state| {
            state.waiting.remove(&self.number);
            state.running.remove(&self.number);
        });
    }
}

#[cfg(test)]
mod tests {
    use modelcache_transfer::Urgency;

    use super::*;

    fn large(level: i32) -> Entry {
        Entry {
            priority: Priority {
                urgency: Urgency::Prefetch,
                level,
            },
            is_small: false,
            is_stalled: false,
        }
    }

    #[test]
    fn a_download_waits_only_for_moving_ones_of_its_kind_and_at_least_its_priority() {
        let full = [large(0); LARGE_AT_ONCE];
        let small = Entry {
            is_small: true,
            ..large(-1)
        };
        let mut awaited = large(-1);
        awaited.priority.urgency = Urgency::Awaited;
        let starts = [large(-1), large(0), large(1), awaited, small]
            .map(|entry| may_start(&entry, full.iter()));
        assert_eq!(starts, [false, false, true, true, true]);
    }

    #[test]
    fn stalled_downloads_let_others_start_up_to_a_limit() {
        let stalled = Entry {
            is_stalled: true,
            ..large(0)
        };
        let starts = |entry: Entry, count| may_start(&entry, vec![stalled; count].iter());
        assert!(starts(large(0), 15) && !starts(large(0), 16));
        assert!(starts(large(1), 31) && !starts(large(1), 32));
    }

    #[test]
    fn the_highest_priority_starts_first_and_then_the_earliest() {
        let mut state = State::default();
        for (number, level) in (0..).zip([0, 0, 5, 0, 0, 0, 9, -1]) {
            state
                .waiting
                .insert(number, (large(level), oneshot::channel().0));
        }
        state.dispatch();
        assert_eq!(Vec::from_iter(state.running.into_keys()), [0, 1, 2, 6]);
    }
}
