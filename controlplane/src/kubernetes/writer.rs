//! Carries out steps. It remembers recent ones, since the watches show a write only a moment later.

use std::{
    collections::HashMap,
    mem::{Discriminant, discriminant},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, stream};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, Preconditions},
    runtime::events::Event,
};
use modelcache_manifest::{Digest, Error, Reason};
use serde_json::Value;

use super::{
    api,
    decide::{Change, Step, Target},
    names::PRODUCT,
};
use crate::metrics::Metrics;

const WRITES_AT_ONCE: usize = 8;
/// Within this time, a snapshot that lacks our write is taken to be behind, and a failed write is not repeated.
const SETTLE_TIME: Duration = Duration::from_secs(3);
const REMEMBERED: Duration = Duration::from_secs(600);

pub struct Writer {
    client: Client,
    metrics: Arc<Metrics>,
    /// How many objects it has deleted.
    pub deleted: u64,
    recent: HashMap<(Target, Discriminant<Change>), Attempt>,
}

struct Attempt {
    seen_version: Option<String>,
    body: Option<Digest>,
    at: Instant,
    failure: Option<Error>,
}

fn key(step: &Step) -> (Target, Discriminant<Change>) {
    (step.target.clone(), discriminant(&step.change))
}

/// A status has none, since its times differ from one pass to the next.
fn body(step: &Step) -> Option<Digest> {
    match &step.change {
        Change::Apply { object: body, .. } | Change::Merge(body) => {
            Some(Digest::of(body.to_string()))
        }
        Change::Delete { .. } | Change::Status { .. } | Change::MergeStatus { .. } => None,
    }
}

impl Attempt {
    /// An apply that changed nothing, as when a webhook rewrites the image, would change nothing again.
    fn makes_needless(&self, step: &Step) -> bool {
        let changed_nothing =
            self.failure.is_none() && self.seen_version.is_some() && self.body.is_some();
        self.seen_version == step.seen_version
            && self.body == body(step)
            && (self.at.elapsed() < SETTLE_TIME || changed_nothing)
    }
}

impl Writer {
    pub fn new(client: Client, metrics: Arc<Metrics>) -> Self {
        Self {
            client,
            metrics,
            deleted: 0,
            recent: HashMap::new(),
        }
    }

    /// As [`Self::write`], but no step is taken unless all before it went through.
    pub async fn write_in_turn(&mut self, steps: &[Step]) -> Option<Error> {
        for step in steps {
            let refusal = self.write(std::slice::from_ref(step)).await;
            if self
                .recent
                .get(&key(step))
                .is_some_and(|it| it.failure.is_some())
            {
                return refusal;
            }
        }
        None
    }

    /// Returns the first refusal that needs a person. Any other failure is logged, and the next pass tries again.
    pub async fn write(&mut self, steps: &[Step]) -> Option<Error> {
        self.recent
            .retain(|_, attempt| attempt.at.elapsed() < REMEMBERED);
        let due: Vec<_> = steps
            .iter()
            .filter(|step| {
                !self
                    .recent
                    .get(&key(step))
                    .is_some_and(|it| it.makes_needless(step))
            })
            .collect();
        let writes: Vec<_> = due
            .iter()
            .map(|step| perform(&self.client, step).boxed())
            .collect();
        let outcomes: Vec<_> = stream::iter(writes)
            .buffered(WRITES_AT_ONCE)
            .collect()
            .await;
        for (step, outcome) in due.into_iter().zip(outcomes) {
            let Target { resource, name, .. } = &step.target;
            if outcome.is_ok() && matches!(step.change, Change::Delete { .. }) {
                self.metrics.count_deletion(&resource.kind);
                self.deleted += 1;
            }
            // Gone or changed since the snapshot: the next one will tell.
            let is_outdated = |error: &kube::Error| {
                api::code(error) == Some(409)
                    || (api::code(error) == Some(404) && step.seen_version.is_some())
            };
            let describe = |error| match api::describe(
                format!("write the {} {name}", resource.kind),
                &error,
            ) {
                described if api::code(&error) == Some(404) => {
                    Error::new(Reason::KubernetesRefused, described.message)
                }
                described => described,
            };
            let failure = outcome
                .err()
                .filter(|error| !is_outdated(error))
                .map(describe);
            let attempt = Attempt {
                seen_version: step.seen_version.clone(),
                body: body(step),
                at: Instant::now(),
                failure: failure.clone(),
            };
            let earlier = self
                .recent
                .insert(key(step), attempt)
                .and_then(|earlier| earlier.failure);
            failure
                .filter(|error| Some(error) != earlier.as_ref())
                .inspect(|error| tracing::warn!("{error}"));
        }
        steps
            .iter()
            .filter_map(|step| self.recent.get(&key(step))?.failure.clone())
            .find(|it| !it.reason.is_transient())
    }
}

async fn perform(client: &Client, Step { target, change, .. }: &Step) -> kube::Result<()> {
    let Target {
        resource,
        namespace,
        name,
    } = target;
    let objects = match namespace {
        Some(namespace) => {
            Api::<DynamicObject>::namespaced_with(client.clone(), namespace, resource)
        }
        None => Api::all_with(client.clone(), resource),
    };
    let delete = async |uid: &Option<String>, is_forced: bool| {
        let params = DeleteParams {
            grace_period_seconds: is_forced.then_some(0),
            ..DeleteParams::background()
        };
        let params = params.preconditions(Preconditions {
            uid: uid.clone(),
            resource_version: None,
        });
        let place = namespace
            .as_ref()
            .map(|namespace| format!("{namespace}/"))
            .unwrap_or_default();
        api::bounded(objects.delete(name, &params))
            .await
            .map(|_| tracing::info!("deleted the {} {place}{name}", resource.kind))
    };
    let merging = PatchParams {
        field_manager: Some(PRODUCT.into()),
        ..PatchParams::default()
    };
    let write_status = async |params: &PatchParams, patch: Patch<&Value>, events: &[Event]| {
        let object = api::bounded(objects.patch_status(name, params, &patch)).await?;
        super::events::publish(client, &object.object_ref(resource), events).await;
        Ok(())
    };
    match change {
        Change::Apply {
            object,
            replaces_uid,
        } => {
            tracing::debug!("applying the {} {name}", resource.kind);
            match api::bounded(objects.patch(name, &api::applying(), &Patch::Apply(object))).await {
                Err(kube::Error::Api(status))
                    if replaces_uid.is_some()
                        && status.is_invalid()
                        && is_about_immutables_alone(&status) =>
                {
                    delete(replaces_uid, false).await
                }
                outcome => outcome.map(drop),
            }
        }
        Change::Merge(patch) => api::bounded(objects.patch(name, &merging, &Patch::Merge(patch)))
            .await
            .map(drop),
        Change::Delete { uid, is_forced } => delete(uid, *is_forced).await,
        Change::Status { patch, events } => {
            write_status(&api::applying(), Patch::Apply(patch), events).await
        }
        Change::MergeStatus { patch, events } => {
            write_status(&merging, Patch::Merge(patch), events).await
        }
    }
}

/// With any other fault, the replacement would be refused too, and a working object lost for nothing.
fn is_about_immutables_alone(status: &kube::core::Status) -> bool {
    let causes = status
        .details
        .as_ref()
        .map(|details| &details.causes[..])
        .unwrap_or_default();
    !causes.is_empty()
        && causes
            .iter()
            .all(|cause| cause.message.contains("immutable"))
}
