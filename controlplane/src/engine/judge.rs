//! Judges a model's revisions beside the model's task, one at a time.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{PinId, Result, Revision};
use modelcache_origin::backoff;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{entry::ModelEntry, review::Judged, sources::Sources};
use crate::{
    model::{Rollout, Verdict},
    policy::{member::Member, placement::Placement, verdicts},
};

const FIRST_DELAY: Duration = Duration::from_secs(2);
/// A verdict may stay provisional, and is then due again at once.
const PROVISIONAL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_DELAY: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Judge {
    /// The verdicts that are not in the stored rollout yet.
    pub verdicts: BTreeMap<PinId, Verdict>,
    attempt: Option<(PinId, AbortOnDropHandle<Result<Judged>>)>,
    /// The revisions to judge again though nothing seems to have changed, and when.
    repeats: HashMap<PinId, Repeat>,
    has_started: bool,
}

struct Repeat {
    at: Instant,
    attempts: u32,
    /// Whether the last attempt gave no verdict. No other attempt comes before `at` then.
    has_failed: bool,
}

impl Judge {
    pub fn repeat_now(&mut self, pin: PinId) {
        let repeat = Repeat {
            at: Instant::now(),
            attempts: 0,
            has_failed: false,
        };
        self.attempt.take_if(|(judged, _)| *judged == pin);
        self.repeats.insert(pin, repeat);
    }

    /// Starts an attempt if one is due. Returns how long it is until the next may be.
    pub fn follow(
        &mut self,
        sources: &Arc<Sources>,
        entry: &Arc<ModelEntry>,
        rollout: &Rollout,
        placement: &Placement,
        members: &[Member],
    ) -> Duration {
        // Which verdicts were worth repeating is not stored.
        if !std::mem::replace(&mut self.has_started, true) {
            let violated = rollout.verdicts.iter().filter(|(_, it)| it.is_violated());
            violated.for_each(|(pin, _)| self.repeat_later(*pin, false));
        }
        let has_policies = !placement.policies.is_empty();
        self.repeats
            .retain(|pin, _| has_policies && rollout.revision(*pin).is_some());
        if self.attempt.is_some() {
            return Duration::MAX;
        }

        let now = Instant::now();
        let repeat_of = |revision: &Revision| self.repeats.get(&revision.pin);
        let must_wait =
            |it: &Revision| repeat_of(it).is_some_and(|it| it.has_failed && it.at > now);
        let is_repeated = |it: &&Revision| repeat_of(it).is_some_and(|it| it.at <= now);
        let due = verdicts::due(rollout, placement, members).into_iter();
        let mut due = due.chain(rollout.all_revisions().filter(is_repeated));
        let Some(revision) = due.find(|revision| !must_wait(revision)).cloned() else {
            let waits = self.repeats.values().map(|it| it.at.duration_since(now));
            return waits.min().unwrap_or(Duration::MAX);
        };

        let (sources, entry, placement) = (sources.clone(), entry.clone(), placement.clone());
        let pin = revision.pin;
        let is_live = rollout.is_live(pin);
        let was_provisional = rollout
            .verdicts
            .get(&pin)
            .is_some_and(|it| it.is_provisional);
        let attempt = async move {
            if was_provisional {
                tokio::time::sleep(PROVISIONAL_INTERVAL).await;
            }
            sources.judge(&entry, &revision, is_live, &placement).await
        };
        let task = tokio::spawn(attempt.in_current_span());
        self.attempt = Some((pin, AbortOnDropHandle::new(task)));
        Duration::MAX
    }

    /// Waits for the attempt to end. Nothing is lost if the wait is cancelled.
    pub async fn finish(&mut self) {
        let Some((pin, attempt)) = &mut self.attempt else {
            return std::future::pending().await;
        };
        let (pin, outcome) = (*pin, attempt.await);
        self.attempt = None;
        match outcome {
            Ok(Ok(judged)) => {
                self.verdicts.insert(pin, judged.verdict);
                if judged.is_worth_repeating {
                    self.repeat_later(pin, false);
                } else {
                    self.repeats.remove(&pin);
                }
            }
            Ok(Err(error)) => {
                tracing::warn!("revision {} is not judged yet: {error}", pin.revision());
                self.repeat_later(pin, true);
            }
            // The runtime is shutting down. A panic would have ended the process.
            Err(_) => std::future::pending().await,
        }
    }

    fn repeat_later(&mut self, pin: PinId, has_failed: bool) {
        let attempts = self.repeats.get(&pin).map_or(0, |it| it.attempts);
        let most = if has_failed {
            5 * FIRST_DELAY
        } else {
            MAX_DELAY
        };
        let repeat = Repeat {
            at: Instant::now() + backoff(FIRST_DELAY, most, attempts),
            attempts: attempts.saturating_add(1),
            has_failed,
        };
        self.repeats.insert(pin, repeat);
    }
}
