//! Calls to the API server: none waits for ever, and each failure says what was tried.

use std::{fmt::Display, time::Duration};

use kube::{Client, Resource, api::PatchParams};
use modelcache_manifest::{Error, Reason, Result, causes};
use serde_json::Value;

use super::names::PRODUCT;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub async fn connect() -> Result<Client> {
    let missing = |error: &dyn Display| {
        Error::invalid(format!(
            "no Kubernetes was found ({error}); to run without it, give --state-dir"
        ))
    };
    let mut config = kube::Config::infer()
        .await
        .map_err(|error| missing(&error))?;
    // The proxy is for origins alone.
    config.proxy_url = None;
    Client::try_from(config).map_err(|error| missing(&error))
}

pub async fn bounded<T>(call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    tokio::time::timeout(CALL_TIMEOUT, call)
        .await
        .unwrap_or_else(|late| Err(kube::Error::Service(late.into())))
}

pub async fn call<T>(
    action: impl Display,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    bounded(call)
        .await
        .map_err(|error| describe(action, &error))
}

pub fn code(error: &kube::Error) -> Option<u16> {
    if let kube::Error::Api(status) = error {
        Some(status.code)
    } else {
        None
    }
}

pub fn describe(action: impl Display, error: &kube::Error) -> Error {
    match error {
        kube::Error::Api(status) if matches!(status.code, 400 | 403 | 422) => Error::new(
            Reason::KubernetesRefused,
            format!("Kubernetes refuses to {action}: {}", status.message),
        ),
        kube::Error::Api(status) => Error::new(
            Reason::ControlPlaneUnavailable,
            format!("cannot {action}: {}", status.message),
        ),
        other => Error::new(
            Reason::ControlPlaneUnavailable,
            format!("cannot {action}: {}; check the API server", causes(other)),
        ),
    }
}

pub fn applying() -> PatchParams {
    PatchParams::apply(PRODUCT).force()
}

/// The body of a server-side apply of `status`. The uid keeps it off a later object of the same name.
pub fn status_patch<K: Resource<DynamicType = ()>>(
    uid: &str,
    status: &impl serde::Serialize,
) -> Value {
    let api_version = K::api_version(&());
    let kind = K::kind(&());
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
