//! Sends actions to the API server. It remembers recent ones, since a watch shows a write only a
//! moment later, and the next round would plan the same write again.

use std::{
    collections::HashMap,
    mem::{Discriminant, discriminant},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, stream};
use kube::{
    Api, Client, Resource,
    api::{DeleteParams, DynamicObject, Patch, PatchParams, Preconditions},
    core::Status,
    runtime::events::Event,
};
use modelcache_manifest::{Digest, Error, Reason};
use serde_json::Value;

use super::{
    action::{Action, Change, Target},
    api, events,
    names::PRODUCT,
};
use crate::metrics::Metrics;

const WRITES_AT_ONCE: usize = 8;
/// The same write is not repeated within this time, whether it succeeded or failed.
pub const MIN_REPEAT_INTERVAL: Duration = Duration::from_secs(3);
const ATTEMPTS_KEPT_FOR: Duration = Duration::from_secs(600);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);

pub struct Applier {
    client: Client,
    metrics: Arc<Metrics>,
    recent: Mutex<Recent>,
}

struct Recent {
    attempts: HashMap<AttemptKey, Attempt>,
    cleaned_at: Instant,
}

#[derive(Default)]
struct Tally {
    sent: usize,
    deleted: usize,
}

/// An object, and a kind of change to it.
type AttemptKey = (Target, Discriminant<Change>);

struct Attempt {
    seen_version: Option<String>,
    body: Option<Digest>,
    at: Instant,
    failure: Option<Error>,
}

fn key_of(action: &Action) -> AttemptKey {
    (action.target.clone(), discriminant(&action.change))
}

/// A status has no such digest, since its times differ from one round to the next.
fn body_digest(action: &Action) -> Option<Digest> {
    match &action.change {
        Change::Apply { object: body, .. } | Change::Merge(body) => {
            Some(Digest::of(body.to_string()))
        }
        Change::Delete { .. } | Change::Status { .. } | Change::MergeStatus { .. } => None,
    }
}

impl Attempt {
    fn makes_redundant(&self, action: &Action) -> bool {
        if self.seen_version != action.seen_version || self.body != body_digest(action) {
            return false;
        }
        // A patch that left the object's version as it was would change nothing again. That happens
        // when a webhook rewrites what we send, such as an image.
        let changed_nothing =
            self.failure.is_none() && self.seen_version.is_some() && self.body.is_some();
        changed_nothing || self.at.elapsed() < MIN_REPEAT_INTERVAL
    }
}

impl Recent {
    fn makes_redundant(&self, action: &Action) -> bool {
        let attempt = self.attempts.get(&key_of(action));
        attempt.is_some_and(|attempt| attempt.makes_redundant(action))
    }

    /// Why this very write failed the last time.
    fn failure_of(&self, action: &Action) -> Option<&Error> {
        let attempt = self.attempts.get(&key_of(action))?;
        attempt
            .failure
            .as_ref()
            .filter(|_| attempt.body == body_digest(action))
    }

    fn record(&mut self, action: &Action, failure: Option<Error>) {
        if let Some(error) = &failure
            && self.failure_of(action) != Some(error)
        {
            tracing::warn!("{error}");
        }
        let attempt = Attempt {
            seen_version: action.seen_version.clone(),
            body: body_digest(action),
            at: Instant::now(),
            failure,
        };
        self.attempts.insert(key_of(action), attempt);

        if self.cleaned_at.elapsed() >= CLEANUP_INTERVAL {
            self.attempts
                .retain(|_, attempt| attempt.at.elapsed() < ATTEMPTS_KEPT_FOR);
            self.attempts.shrink_to_fit();
            self.cleaned_at = Instant::now();
        }
    }
}

impl Applier {
    pub fn new(client: Client, metrics: Arc<Metrics>) -> Self {
        Self {
            client,
            metrics,
            recent: Mutex::new(Recent {
                attempts: HashMap::new(),
                cleaned_at: Instant::now(),
            }),
        }
    }

    /// Sends the actions that are due, concurrently, and returns how many those were. A failure is
    /// logged and remembered, and a later round plans the action again.
    pub async fn apply(&self, actions: &[Action]) -> usize {
        self.send_due(actions).await.sent
    }

    /// Like [`Self::apply`], but sends an action only if all before it have succeeded.
    pub async fn apply_in_order(&self, actions: &[Action]) -> usize {
        let mut sent = 0;
        for action in actions {
            sent += self.apply(std::slice::from_ref(action)).await;
            if self.recent.lock().unwrap().failure_of(action).is_some() {
                break;
            }
        }
        sent
    }

    /// Like [`Self::apply`], and counts as a run of the garbage collector if it deletes anything.
    pub async fn collect(&self, garbage: &[Action]) -> usize {
        let Tally { sent, deleted } = self.send_due(garbage).await;
        if deleted > 0 {
            self.metrics.note_collection(deleted);
        }
        sent
    }

    /// Whether [`Self::apply`] would send any of these.
    pub fn is_any_due(&self, actions: &[Action]) -> bool {
        let recent = self.recent.lock().unwrap();
        actions.iter().any(|action| !recent.makes_redundant(action))
    }

    /// The first refusal of one of these actions that needs a person.
    pub fn refusal_of(&self, actions: &[Action]) -> Option<Error> {
        let recent = self.recent.lock().unwrap();
        let mut failures = actions
            .iter()
            .filter_map(|action| recent.failure_of(action));
        failures.find(|error| !error.reason.is_transient()).cloned()
    }

    async fn send_due(&self, actions: &[Action]) -> Tally {
        let is_due = |action: &&Action| !self.recent.lock().unwrap().makes_redundant(action);
        let due: Vec<_> = actions.iter().filter(is_due).collect();
        let requests: Vec<_> = due
            .iter()
            .map(|action| send(&self.client, action).boxed())
            .collect();
        let outcomes: Vec<_> = stream::iter(requests)
            .buffered(WRITES_AT_ONCE)
            .collect()
            .await;

        let mut tally = Tally::default();
        for (action, outcome) in due.into_iter().zip(outcomes) {
            tally.sent += 1;
            if outcome.is_ok() && matches!(action.change, Change::Delete { .. }) {
                self.metrics.count_deletion(&action.target.resource.kind);
                tally.deleted += 1;
            }
            let failure = outcome
                .err()
                .and_then(|error| describe_failure(action, &error));
            self.recent.lock().unwrap().record(action, failure);
        }
        tally
    }
}

/// Returns `None` if the object has only changed or gone since the plan saw it.
fn describe_failure(action: &Action, error: &kube::Error) -> Option<Error> {
    let Target { resource, name, .. } = &action.target;
    let described = api::describe(format!("write the {} {name}", resource.kind), error);
    match api::status_code(error) {
        Some(409) => None,
        Some(404) if action.seen_version.is_some() => None,
        // The object's namespace or its resource type is missing.
        Some(404) => Some(Error::new(Reason::KubernetesRefused, described.message)),
        _ => Some(described),
    }
}

async fn send(client: &Client, action: &Action) -> kube::Result<()> {
    let object = ObjectClient::new(client, &action.target);
    let merging = PatchParams {
        field_manager: Some(PRODUCT.into()),
        ..PatchParams::default()
    };
    match &action.change {
        Change::Apply {
            object: wanted,
            replaces_uid,
        } => object.apply(wanted, replaces_uid.clone()).await,
        Change::Merge(patch) => object.patch(&merging, Patch::Merge(patch)).await,
        Change::Delete { uid, is_forced } => object.delete(uid.clone(), *is_forced).await,
        Change::Status { patch, events } => {
            object
                .patch_status(&api::apply_params(), Patch::Apply(patch), events)
                .await
        }
        Change::MergeStatus { patch, events } => {
            object
                .patch_status(&merging, Patch::Merge(patch), events)
                .await
        }
    }
}

/// The API calls for one object.
struct ObjectClient<'a> {
    client: &'a Client,
    target: &'a Target,
    api: Api<DynamicObject>,
}

impl<'a> ObjectClient<'a> {
    fn new(client: &'a Client, target: &'a Target) -> Self {
        let api = match &target.namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, &target.resource),
            None => Api::all_with(client.clone(), &target.resource),
        };
        Self {
            client,
            target,
            api,
        }
    }

    async fn apply(&self, wanted: &Value, replaces_uid: Option<String>) -> kube::Result<()> {
        tracing::debug!(
            "applying the {} {}",
            self.target.resource.kind,
            self.target.name
        );
        let Err(error) = self.patch(&api::apply_params(), Patch::Apply(wanted)).await else {
            return Ok(());
        };
        if let kube::Error::Api(status) = &error
            && replaces_uid.is_some()
            && is_refused_only_for_immutable_fields(&self.target.resource.kind, status)
        {
            return self.delete(replaces_uid, false).await;
        }
        Err(error)
    }

    async fn patch(&self, params: &PatchParams, patch: Patch<&Value>) -> kube::Result<()> {
        api::with_timeout(self.api.patch(&self.target.name, params, &patch)).await?;
        Ok(())
    }

    async fn patch_status(
        &self,
        params: &PatchParams,
        patch: Patch<&Value>,
        events: &[Event],
    ) -> kube::Result<()> {
        let object =
            api::with_timeout(self.api.patch_status(&self.target.name, params, &patch)).await?;
        events::publish(
            self.client,
            &object.object_ref(&self.target.resource),
            events,
        )
        .await;
        Ok(())
    }

    async fn delete(&self, uid: Option<String>, is_forced: bool) -> kube::Result<()> {
        let Target {
            resource,
            namespace,
            name,
        } = self.target;
        let params = DeleteParams {
            grace_period_seconds: is_forced.then_some(0),
            preconditions: Some(Preconditions {
                uid,
                resource_version: None,
            }),
            ..DeleteParams::background()
        };
        api::with_timeout(self.api.delete(name, &params)).await?;
        match namespace {
            Some(namespace) => tracing::info!("deleted the {} {namespace}/{name}", resource.kind),
            None => tracing::info!("deleted the {} {name}", resource.kind),
        }
        Ok(())
    }
}

/// The fields that we set and that cannot be changed, as the API server names them in a refusal.
fn immutable_fields(kind: &str) -> &'static [&'static str] {
    match kind {
        "ConfigMap" => &["data"],
        "DaemonSet" => &["spec.selector"],
        "PersistentVolume" => &[
            "spec.persistentvolumesource",
            "nodeAffinity",
            "spec.nodeAffinity",
        ],
        "PersistentVolumeClaim" => &["spec"],
        _ => &[],
    }
}

/// Only such a refusal justifies deleting the object. After any other, the replacement might be
/// refused too, and a working object would be lost for nothing.
fn is_refused_only_for_immutable_fields(kind: &str, status: &Status) -> bool {
    let causes = status
        .details
        .as_ref()
        .map(|details| &details.causes[..])
        .unwrap_or_default();
    let is_immutable = |field: &str| immutable_fields(kind).contains(&field);
    status.is_invalid()
        && !causes.is_empty()
        && causes.iter().all(|cause| is_immutable(&cause.field))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_object_is_replaced_only_if_nothing_but_an_immutable_field_is_in_the_way() {
        let merged_variable = "spec.template.spec.containers[0].env[2].valueFrom";
        let malformed_selector =
            "spec.nodeAffinity.required.nodeSelectorTerms[0].matchExpressions[0].key";
        let table: [(&str, &[&str], bool); 8] = [
            ("DaemonSet", &["spec.selector"], true),
            (
                "PersistentVolume",
                &["spec.persistentvolumesource", "nodeAffinity"],
                true,
            ),
            (
                "PersistentVolume",
                &["nodeAffinity", malformed_selector],
                false,
            ),
            ("DaemonSet", &[merged_variable], false),
            ("DaemonSet", &["spec"], false),
            ("MutatingWebhookConfiguration", &["spec"], false),
            // An admission policy's denial names no field.
            ("DaemonSet", &[""], false),
            ("DaemonSet", &[], false),
        ];
        for (kind, fields, is_replaced) in table {
            let causes: Vec<_> = fields
                .iter()
                .map(|field| json!({ "field": field, "message": "immutable" }))
                .collect();
            let status =
                json!({ "code": 422, "reason": "Invalid", "details": { "causes": causes } });
            let status = from_value(status).unwrap();
            assert_eq!(
                is_refused_only_for_immutable_fields(kind, &status),
                is_replaced,
                "{kind} {fields:?}"
            );
        }
    }
}
