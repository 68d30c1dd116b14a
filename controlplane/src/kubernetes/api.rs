//! Helpers for calls to the API server. Every call has a timeout, and every failure says what was
//! attempted.

use std::{
    fmt::{Debug, Display},
    time::Duration,
};

use kube::{
    Api, Client, Resource,
    api::{ListParams, PatchParams},
};
use modelcache_manifest::{Error, Reason, Result, causes};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::names::PRODUCT;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// Creates a client from a kubeconfig, or from the pod's environment.
pub async fn connect() -> Result<Client> {
    let not_found = |error: &dyn Display| {
        Error::invalid(format!(
            "no Kubernetes was found ({error}); to run without it, give --state-dir"
        ))
    };
    let mut config = kube::Config::infer()
        .await
        .map_err(|error| not_found(&error))?;

    // A configured HTTP proxy is meant for origins, and not for the API server.
    config.proxy_url = None;
    Client::try_from(config).map_err(|error| not_found(&error))
}

/// Runs a call with a timeout. It keeps kube's error, so that the caller can check the status code.
pub async fn with_timeout<T>(call: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
    with_timeout_of(CALL_TIMEOUT, call).await
}

pub async fn with_timeout_of<T>(
    limit: Duration,
    call: impl Future<Output = kube::Result<T>>,
) -> kube::Result<T> {
    tokio::time::timeout(limit, call)
        .await
        .unwrap_or_else(|elapsed| Err(kube::Error::Service(elapsed.into())))
}

/// Runs a call with a timeout, and converts a failure with [`describe`].
pub async fn call<T>(
    action: impl Display,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    with_timeout(call)
        .await
        .map_err(|error| describe(action, &error))
}

/// Like [`call`], but gives `None` if the caller may not make the call.
pub async fn call_if_allowed<T>(
    action: impl Display,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<Option<T>> {
    match with_timeout(call).await {
        Err(error) if status_code(&error) == Some(403) => Ok(None),
        outcome => outcome.map(Some).map_err(|error| describe(action, &error)),
    }
}

/// A listing that is read one page at a time, so that the caller holds only what it wants.
pub struct Pages<K> {
    objects: Api<K>,
    /// It is `None` after the last page.
    next_request: Option<ListParams>,
}

impl<K> Pages<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    /// The limit in `params` is the size of a page.
    pub fn new(objects: Api<K>, params: ListParams) -> Self {
        Self {
            objects,
            next_request: Some(params),
        }
    }

    pub async fn next_page(&mut self) -> Result<Option<Vec<K>>> {
        let Some(params) = self.next_request.take() else {
            return Ok(None);
        };
        let action = format!("list {}", K::plural(&()));
        let page = call(action, self.objects.list(&params)).await?;
        let token = page.metadata.continue_.filter(|token| !token.is_empty());
        self.next_request = token.map(|token| params.continue_token(&token));
        Ok(Some(page.items))
    }
}

/// Returns the HTTP status code, if the API server answered.
pub fn status_code(error: &kube::Error) -> Option<u16> {
    if let kube::Error::Api(status) = error {
        Some(status.code)
    } else {
        None
    }
}

/// Converts kube's error to ours. `action` is what was attempted, such as "read the Secret".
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

/// Returns the parameters of a forced server-side apply with our field manager.
pub fn apply_params() -> PatchParams {
    PatchParams::apply(PRODUCT).force()
}

/// Builds the body of a server-side apply of `status`. It includes the uid, so that it cannot be
/// applied to a later object of the same name.
pub fn status_patch<K: Resource<DynamicType = ()>>(
    uid: &str,
    status: &impl serde::Serialize,
) -> Value {
    let api_version = K::api_version(&());
    let kind = K::kind(&());
    without_blanks(serde_json::json!({
        "apiVersion": api_version,
        "kind": kind,
        "metadata": { "uid": uid },
        "status": status,
    }))
}

/// Removes, at every depth, the fields that are null or an empty list. Applying an empty list would
/// remove the items that others have added to it.
pub fn without_blanks(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, field)| !is_blank(field))
            .map(|(name, field)| (name, without_blanks(field)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_blanks).collect(),
        other => other,
    }
}

fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}
