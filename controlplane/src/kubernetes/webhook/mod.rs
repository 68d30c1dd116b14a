//! The two admission webhooks for pods.
//!
//! The API server shows no proof of who it is, so any pod can call these, for any namespace. A request is therefore
//! checked like a stranger's, and an answer has no list of models, no source and no status message.

mod annotations;
mod inject;
mod limits;
mod pod;
mod read_only;
mod select;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    routing::post,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::PodSpec;
use kube::Client;
use modelcache_manifest::{Error, Name, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use self::limits::{MAX_REVIEW_BYTES, TOTAL_WEIGHT};
use super::{names::WEBHOOK_PATH, settings::Settings};

struct Webhook {
    client: Client,
    settings: Settings,
    capacity: Semaphore,
}

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    /// It goes into URLs.
    namespace: Name,
    object: Value,
    #[serde(default)]
    old_object: Value,
}

#[derive(Default)]
struct Admission {
    /// JSON patch.
    patch: Vec<Value>,
    warnings: Vec<String>,
}

#[derive(Clone, Copy)]
enum Task {
    Inject,
    MakeReadOnly,
}

pub fn routes(client: Client, settings: Settings) -> Router {
    let handler = |task| {
        post(async move |State(it): State<Arc<Webhook>>, body: Bytes| it.review(&body, task).await)
    };
    Router::new()
        .route(WEBHOOK_PATH, handler(Task::Inject))
        // Release 0.1.0 gave the API server a longer path.
        .route(&format!("{WEBHOOK_PATH}/{{any}}"), handler(Task::Inject))
        .route("/read-only", handler(Task::MakeReadOnly))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(Arc::new(Webhook {
            client,
            settings,
            capacity: Semaphore::new(TOTAL_WEIGHT as usize),
        }))
}

/// Editing JSON of another shape would panic.
fn check_shape(pod: &Value) -> Result<()> {
    PodSpec::deserialize(&pod["spec"])
        .map(drop)
        .map_err(|_| Error::invalid("the object is no pod"))
}

impl Webhook {
    async fn review(&self, body: &[u8], task: Task) -> Result<Json<Value>, (StatusCode, String)> {
        let weight =
            limits::weight(body).map_err(|error| (StatusCode::PAYLOAD_TOO_LARGE, error.message))?;
        let _share = self.capacity.acquire_many(weight).await;
        let Review { request } = serde_json::from_slice(body).map_err(|error| {
            (
                StatusCode::BAD_REQUEST,
                format!("this is no review: {error}"),
            )
        })?;
        Ok(Json(response(
            &request.uid,
            self.admit(&request, task).await,
        )))
    }

    async fn admit(&self, request: &Request, task: Task) -> Result<Admission> {
        if request.namespace.as_str() == self.settings.init_namespace {
            return Ok(Admission::default());
        }
        match task {
            Task::Inject => {
                check_shape(&request.object)?;
                self.inject(request).await
            }
            Task::MakeReadOnly => self.make_read_only(request).await,
        }
    }
}

fn response(uid: &str, outcome: Result<Admission>) -> Value {
    let mut response = match outcome {
        Ok(Admission { patch, warnings }) => {
            let patch = BASE64_STANDARD.encode(Value::from(patch).to_string());
            json!({ "allowed": true, "patchType": "JSONPatch", "patch": patch, "warnings": warnings })
        }
        Err(error) => {
            let code = if error.reason.is_transient() {
                503
            } else {
                400
            };
            json!({ "allowed": false, "status": { "code": code, "message": error.message } })
        }
    };
    response["uid"] = json!(uid);
    json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response })
}
