//! Calls to the API server: none waits for ever, and each failure says what was tried.

use std::{fmt::Display, time::Duration};

use kube::{
    Client, Resource,
    api::{Api, PatchParams},
    runtime::events::{Event, EventType, Recorder},
};
use modelcache_manifest::{Problem, Reason, Result, causes};
use serde_json::Value;

use super::{names::PRODUCT, resources};
use crate::model::Condition;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_EVENT_BYTES: usize = 1000;

pub async fn connect() -> Result<Client> {
    let missing = |error: &dyn Display| {
        Problem::invalid(format!("no Kubernetes was found ({error}); to run without it, give --state-dir"))
    };
    let mut config = kube::Config::infer().await.map_err(|error| missing(&error))?;
    // The proxy is for origins alone.
    config.proxy_url = None;
    Client::try_from(config).map_err(|error| missing(&error))
}

pub async fn bounded<T>(call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(CALL_TIMEOUT, call).await.unwrap_or_else(|late| Err(kube::Error::Service(late.into())))
}

pub async fn call<T>(action: impl Display, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    bounded(call).await.map_err(|error| problem(action, &error))
}

pub fn code(error: &kube::Error) -> Option<u16> {
    if let kube::Error::Api(status) = error { Some(status.code) } else { None }
}

pub fn problem(action: impl Display, error: &kube::Error) -> Problem {
    match error {
        kube::Error::Api(status) if matches!(status.code, 400 | 403 | 422) => {
            Problem::new(Reason::KubernetesRefused, format!("Kubernetes refuses to {action}: {}", status.message))
        }
        kube::Error::Api(status) => {
            Problem::new(Reason::ControlPlaneUnavailable, format!("cannot {action}: {}", status.message))
        }
        other => Problem::new(
            Reason::ControlPlaneUnavailable,
            format!("cannot {action}: {}; check the API server", causes(other)),
        ),
    }
}

pub fn applying() -> PatchParams {
    PatchParams::apply(PRODUCT).force()
}

/// The body of a server-side apply of `status`. The uid keeps it off a later object of the same name.
pub fn status_patch<K: Resource<DynamicType = ()>>(uid: &str, status: &impl serde::Serialize) -> Value {
    let (api_version, kind) = (K::api_version(&()), K::kind(&()));
    without_blanks(
        serde_json::json!({ "apiVersion": api_version, "kind": kind, "metadata": { "uid": uid }, "status": status }),
    )
}

/// An empty list goes too: applying it would take from others what they have added.
pub fn without_blanks(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, it)| !it.is_null() && it.as_array().is_none_or(|items| !items.is_empty()))
            .map(|(name, it)| (name, without_blanks(it)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_blanks).collect(),
        other => other,
    }
}

/// One event for each change of state. Those that another condition already tells are left out.
pub fn events(before: &[Condition], after: &[Condition]) -> Vec<Event> {
    let is_new = |it: &&Condition| {
        !before.iter().any(|old| (&old.kind, old.holds, &old.reason) == (&it.kind, it.holds, &it.reason))
    };
    let is_trouble = |reason: &str| {
        after
            .iter()
            .any(|it| it.holds && it.reason == reason && !["Ready", "Resolved", "Reconciling"].contains(&&*it.kind))
    };
    let mut told: Vec<_> =
        after.iter().filter(is_new).filter(|it| it.kind == "Ready" || (it.holds && it.kind != "Reconciling")).collect();
    told.sort_by_key(|it| (it.kind != "Resolved", &it.reason));
    told.dedup_by_key(|it| &it.reason);
    let event = |it: &Condition| Event {
        type_: if is_trouble(&it.reason) { EventType::Warning } else { EventType::Normal },
        reason: it.reason.clone(),
        note: Some(it.message[..it.message.floor_char_boundary(MAX_EVENT_BYTES)].into()),
        action: "Reconcile".into(),
        secondary: None,
    };
    told.into_iter().map(event).collect()
}

/// A new recorder each time: one that remembers would fold a new message into an old event.
pub async fn publish(client: &Client, object: &k8s_openapi::api::core::v1::ObjectReference, events: &[Event]) {
    for event in events {
        if let Err(problem) =
            call("record an event", Recorder::new(client.clone(), PRODUCT.into()).publish(event, object)).await
        {
            tracing::warn!("{problem}");
        }
    }
}

/// Helm never upgrades the definitions in a chart's `crds/`, so a hook runs this.
pub async fn apply_definitions() -> Result<()> {
    let definitions = Api::all(connect().await?);
    for crd in resources::definitions() {
        let (name, patch) = (crd.metadata.name.clone().unwrap_or_default(), kube::api::Patch::Apply(&crd));
        let _: k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition =
            call(format!("apply {name}"), definitions.patch(&name, &applying(), &patch)).await?;
        tracing::info!("applied {name}");
    }
    Ok(())
}
