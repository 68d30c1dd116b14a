//! Resolves a model's source in the background, and again after a failure, with growing pauses.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use modelcache_manifest::{Error, Origin, Pin, Result, Revision};
use modelcache_origin::{Resolved, backoff};

use super::Engine;
use crate::{decide::rollout::Resolution, model::Model};

#[derive(Default)]
pub struct Resolver {
    /// The model and the retry count that the attempts are for.
    subject: Option<(Model, u64)>,
    attempt: Option<BoxFuture<'static, Result<Resolution>>>,
    attempts: u32,
    pub error: Option<Error>,
}

impl Resolver {
    /// Makes sure that an attempt is under way or scheduled exactly if `is_needed`.
    pub fn steer(&mut self, engine: &Arc<Engine>, model: &Model, retries: u64, is_needed: bool) {
        let subject = Some((model.clone(), retries));
        if self.subject != subject {
            // An old failure stays in view during a retry, but says nothing about another spec.
            let is_retry = self
                .subject
                .as_ref()
                .is_some_and(|(earlier, _)| earlier == model);
            *self = Self {
                subject,
                error: self.error.take().filter(|_| is_retry),
                ..Self::default()
            };
        }
        if !is_needed {
            // The count stays, so a source that changes after every resolve is asked less and less often.
            self.attempt = None;
            self.error = None;
        }
        if is_needed && self.attempt.is_none() {
            let engine = engine.clone();
            let model = model.clone();
            let pause = self.pause();
            self.attempt = Some(Box::pin(async move {
                tokio::time::sleep(pause).await;
                resolve(&engine, &model).await
            }));
        }
    }

    pub fn has_tried(&self) -> bool {
        self.attempts > 0
    }

    fn pause(&self) -> Duration {
        let needs_a_person = self
            .error
            .as_ref()
            .is_some_and(|error| !error.reason.is_transient());
        let (first, longest) = if needs_a_person { (5, 300) } else { (1, 60) };
        let pause = |earlier| {
            backoff(
                Duration::from_secs(first),
                Duration::from_secs(longest),
                earlier,
            )
        };
        self.attempts.checked_sub(1).map_or(Duration::ZERO, pause)
    }

    /// Waits for the attempt to end. Nothing is lost if the wait is dropped.
    pub async fn outcome(&mut self) -> Option<Resolution> {
        let Some(attempt) = &mut self.attempt else {
            return std::future::pending().await;
        };
        let outcome = attempt.await;
        self.attempt = None;
        self.attempts += 1;
        self.error = outcome.as_ref().err().cloned();
        outcome.ok()
    }
}

async fn resolve(engine: &Engine, model: &Model) -> Result<Resolution> {
    let request = model.spec.request()?;
    let resolved = match &model.spec.writer {
        None => {
            engine
                .origins
                .resolve(&request, &engine.storage.credentials(model).await?)
                .await?
        }
        Some(name) => {
            let origin = Origin::Writer {
                name: name.parse()?,
                id: format!("{:032x}", fastrand::u128(..)),
            };
            Resolved {
                request,
                pin: Pin::new(origin, Vec::new())?,
                warnings: Vec::new(),
            }
        }
    };
    let revision = Revision::new(
        &resolved.request,
        &engine.store_pin(model, resolved.pin).await?,
    );
    let key = model.resolution_key().expect("the request has parsed");
    Ok(Resolution {
        key,
        revision,
        warnings: resolved.warnings,
    })
}
