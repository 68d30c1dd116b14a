//! One round of work for one key: the writes that its plans ask for, and the reads that they need.

use std::time::Duration;

use futures::future::{BoxFuture, join_all};

use super::keys::Key;
use crate::kubernetes::{
    action::Action,
    apply::{Applier, MIN_REPEAT_INTERVAL},
};

#[derive(Default)]
pub struct Work {
    pub actions: Vec<Action>,
    /// Each of these is sent only if all before it have succeeded.
    pub ordered_actions: Vec<Action>,
    /// The deletions of objects that nothing owns any more.
    pub garbage: Vec<Action>,
    /// Other calls to the API server. The key is planned again after them.
    pub calls: Vec<BoxFuture<'static, ()>>,
    /// A slow read that several keys share. It runs beside the rounds, so that it holds up no other
    /// key, and this key is planned again after it.
    pub wait: Option<BoxFuture<'static, ()>>,
    /// When the plan may change, although no object does.
    pub requeue_after: Option<Duration>,
    /// Other keys whose plans this one has changed.
    pub next_keys: Vec<Key>,
}

impl Work {
    pub fn of(actions: impl IntoIterator<Item = Action>) -> Self {
        Self {
            actions: actions.into_iter().collect(),
            ..Self::default()
        }
    }

    /// Has the key planned again after at most this long.
    pub fn requeue_within(&mut self, delay: Duration) {
        self.requeue_after = Some(self.requeue_after.map_or(delay, |other| other.min(delay)));
    }

    pub fn is_empty(&self) -> bool {
        self.actions.is_empty()
            && self.ordered_actions.is_empty()
            && self.garbage.is_empty()
            && self.calls.is_empty()
    }

    /// Returns when the key should be planned again.
    ///
    /// After any call that is at once, since a plan may show the outcome in a status. If all
    /// actions had been sent a moment ago, it is when they may be repeated.
    pub async fn run(mut self, applier: &Applier) -> Option<Duration> {
        let calls = join_all(std::mem::take(&mut self.calls)).await.len();
        let sent = applier.apply(&self.actions).await
            + applier.apply_in_order(&self.ordered_actions).await
            + applier.collect(&self.garbage).await;
        if calls + sent > 0 {
            return Some(Duration::ZERO);
        }
        self.requeue_within(MIN_REPEAT_INTERVAL);
        self.requeue_after
    }
}
