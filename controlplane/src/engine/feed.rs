//! Tells subscribers which keys have changed. A subscriber that is slow gets each key once, however
//! often it has changed, so it costs at most one entry for each key.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::Notify;

pub struct Feed<K> {
    subscribers: Mutex<Vec<Weak<Subscription<K>>>>,
}

pub struct Subscription<K> {
    is_wanted: Box<dyn Fn(&K) -> bool + Send + Sync>,
    changed: Mutex<BTreeSet<K>>,
    wake: Notify,
}

impl<K> Default for Feed<K> {
    fn default() -> Self {
        Self {
            subscribers: Mutex::default(),
        }
    }
}

impl<K: Clone + Ord> Feed<K> {
    /// The subscription ends when it is dropped.
    pub fn subscribe(
        &self,
        is_wanted: impl Fn(&K) -> bool + Send + Sync + 'static,
    ) -> Arc<Subscription<K>> {
        let subscription = Arc::new(Subscription {
            is_wanted: Box::new(is_wanted),
            changed: Mutex::default(),
            wake: Notify::new(),
        });
        let mut subscribers = self.subscribers.lock().unwrap();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(&subscription));
        subscription
    }

    pub fn publish(&self, key: &K) {
        let subscribers = self.subscribers.lock().unwrap();
        for subscriber in subscribers.iter().filter_map(Weak::upgrade) {
            if (subscriber.is_wanted)(key) {
                subscriber.changed.lock().unwrap().insert(key.clone());
                subscriber.wake.notify_one();
            }
        }
    }
}

impl<K> Subscription<K> {
    /// Waits for a change, and returns all keys that have changed since the last call. Nothing is
    /// lost if the wait is cancelled.
    pub async fn next(&self) -> BTreeSet<K> {
        loop {
            let changed = std::mem::take(&mut *self.changed.lock().unwrap());
            if !changed.is_empty() {
                return changed;
            }
            self.wake.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_subscriber_gets_each_key_that_it_wants_once() {
        let feed = Feed::default();
        let even = feed.subscribe(|key: &u8| key.is_multiple_of(2));
        for key in [2, 1, 4, 2] {
            feed.publish(&key);
        }
        assert_eq!(even.next().now_or_never(), Some([2, 4].into()));
        feed.publish(&3);
        assert_eq!(even.next().now_or_never(), None);
    }
}
