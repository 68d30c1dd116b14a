//! A queue of keys to reconcile, on kube's scheduler. A key waits in it at most once, and is never
//! handed out while its previous round still runs.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    pin::Pin,
    time::Duration,
};

use futures::StreamExt;
use kube::runtime::scheduler::{ScheduleRequest, Scheduler, scheduler};
use tokio::{sync::mpsc, time::Instant};
use tokio_stream::wrappers::UnboundedReceiverStream;

type Requests<K> = UnboundedReceiverStream<ScheduleRequest<K>>;

pub struct Queue<K> {
    requests: mpsc::UnboundedSender<ScheduleRequest<K>>,
    scheduler: Pin<Box<Scheduler<K, Requests<K>>>>,
    running: HashSet<K>,
    max_running: usize,
    /// Until when each key that has had a round lately is not handed out again.
    paused_until: HashMap<K, Instant>,
}

impl<K: Clone + Eq + Hash> Queue<K> {
    pub fn new(max_running: usize) -> Self {
        let (requests, receiver) = mpsc::unbounded_channel();
        Self {
            requests,
            scheduler: Box::pin(scheduler(UnboundedReceiverStream::new(receiver))),
            running: HashSet::new(),
            max_running,
            paused_until: HashMap::new(),
        }
    }

    /// If the key waits already, the earlier of the two times counts.
    pub fn add(&mut self, key: K, delay: Duration) {
        let mut run_at = Instant::now() + delay;
        if let Some(paused_until) = self.paused_until.get(&key) {
            run_at = run_at.max(*paused_until);
        }
        let _ = self.requests.send(ScheduleRequest {
            message: key,
            run_at,
        });
    }

    /// The key counts as running until [`Self::finish`]. Nothing is lost if the wait is cancelled.
    pub async fn next(&mut self) -> K {
        let scheduler = self.scheduler.as_mut();
        let key = if self.running.len() < self.max_running {
            let mut free = scheduler.hold_unless(|key| !self.running.contains(key));
            free.next().await
        } else {
            scheduler.hold().next().await
        };
        let key = key.expect("the queue holds the sender");
        self.running.insert(key.clone());
        key
    }

    /// Delays the key's next round, so that it covers a burst of changes.
    pub fn pause(&mut self, key: K, time: Duration) {
        let now = Instant::now();
        // Old pauses are dropped whenever the map would otherwise grow.
        if self.paused_until.len() == self.paused_until.capacity() {
            self.paused_until.retain(|_, until| *until > now);
            self.paused_until.reserve(self.paused_until.len());
        }
        self.paused_until.insert(key, now + time);
    }

    pub fn finish(&mut self, key: &K) {
        self.running.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    async fn next_within_a_minute(queue: &mut Queue<u8>) -> Option<u8> {
        tokio::time::timeout(HOUR / 60, queue.next()).await.ok()
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_runs_once_for_many_changes_and_never_beside_itself() {
        let mut queue = Queue::new(2);
        queue.add(1, HOUR);
        queue.add(1, Duration::ZERO);
        assert_eq!(next_within_a_minute(&mut queue).await, Some(1));

        queue.add(1, Duration::ZERO);
        queue.add(1, Duration::ZERO);
        assert_eq!(next_within_a_minute(&mut queue).await, None);
        queue.finish(&1);
        assert_eq!(next_within_a_minute(&mut queue).await, Some(1));
        queue.finish(&1);
        assert_eq!(next_within_a_minute(&mut queue).await, None);
    }

    #[tokio::test(start_paused = true)]
    async fn a_paused_key_waits_and_so_does_one_without_a_slot() {
        let mut queue = Queue::new(1);
        queue.pause(1, HOUR);
        queue.add(1, Duration::ZERO);
        queue.add(2, Duration::ZERO);
        queue.add(3, Duration::from_secs(1));
        assert_eq!(next_within_a_minute(&mut queue).await, Some(2));
        assert_eq!(next_within_a_minute(&mut queue).await, None);
        queue.finish(&2);
        assert_eq!(next_within_a_minute(&mut queue).await, Some(3));
        queue.finish(&3);
        assert_eq!(next_within_a_minute(&mut queue).await, None);
        assert_eq!(queue.next().await, 1);
    }
}
