//! Resolves a model's source beside the model's task, and retries a failure with growing delays.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Error, Reason, Result};
use modelcache_origin::backoff;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{
    entry::{Inputs, ModelEntry},
    sources::Sources,
};
use crate::{model::Model, policy::rollout::Resolution};

#[derive(Default)]
pub struct Resolver {
    /// The model that the attempts are for.
    model: Option<Model>,
    /// The value of `Inputs::retries` that they are for.
    retries: u64,
    /// It is a task of its own, since it may hold the entry's manifests while the model's task
    /// waits for them.
    attempt: Option<AbortOnDropHandle<Result<Resolution>>>,
    attempts: u32,
    pub error: Option<Error>,
}

impl Resolver {
    /// Starts afresh if the model has changed, or if a retry was asked for.
    pub(super) fn follow(&mut self, inputs: &Inputs) {
        let is_same_model = self.model.as_ref() == Some(&inputs.model);
        if is_same_model && self.retries == inputs.retries {
            return;
        }
        // An earlier failure stays in view during a retry, but says nothing about another spec.
        let error = if is_same_model {
            self.error.take()
        } else {
            None
        };
        *self = Self {
            model: Some(inputs.model.clone()),
            retries: inputs.retries,
            error,
            ..Self::default()
        };
    }

    /// Schedules an attempt, unless one is scheduled or under way.
    pub fn start(&mut self, sources: &Arc<Sources>, entry: &Arc<ModelEntry>, model: &Model) {
        if self.attempt.is_some() {
            return;
        }
        let sources = sources.clone();
        let entry = entry.clone();
        let model = model.clone();
        let delay = self.delay();
        let attempt = async move {
            tokio::time::sleep(delay).await;
            sources.resolve(&entry, &model).await
        };
        self.attempt = Some(AbortOnDropHandle::new(tokio::spawn(
            attempt.in_current_span(),
        )));
    }

    /// The count of attempts stays. So a source that changes after every resolve is asked less and
    /// less often.
    pub fn cancel(&mut self) {
        self.attempt = None;
        self.error = None;
    }

    pub fn has_tried(&self) -> bool {
        self.attempts > 0
    }

    fn delay(&self) -> Duration {
        let Some(earlier_attempts) = self.attempts.checked_sub(1) else {
            return Duration::ZERO;
        };
        let seconds = Duration::from_secs;
        let is_on_volume = self
            .model
            .as_ref()
            .is_some_and(|model| model.spec.identity().source.starts_with("pvc://"));
        match &self.error {
            // Each attempt only looks at the Job that reads the volume.
            Some(error) if error.reason == Reason::ReadingVolume => seconds(2),
            _ if is_on_volume => backoff(seconds(1), seconds(10), earlier_attempts),
            Some(error) if !error.reason.is_transient() => {
                backoff(seconds(5), seconds(300), earlier_attempts)
            }
            _ => backoff(seconds(1), seconds(60), earlier_attempts),
        }
    }

    /// Waits for the attempt to end. Nothing is lost if the wait is cancelled.
    pub async fn outcome(&mut self) -> Option<Resolution> {
        let Some(attempt) = &mut self.attempt else {
            return std::future::pending().await;
        };
        let Ok(outcome) = attempt.await else {
            // The runtime is shutting down. A panic would have ended the process.
            self.attempt = None;
            return std::future::pending().await;
        };
        self.attempt = None;
        self.attempts += 1;
        self.error = outcome.as_ref().err().cloned();
        outcome.ok()
    }
}
