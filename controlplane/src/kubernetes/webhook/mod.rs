//! The two admission webhooks for pods.
//!
//! The API server shows no proof of who it is, so any pod can call these, for any namespace. A request is therefore
//! checked like a stranger's, and an answer has nothing beyond what the pod's own spec will show.

mod choice;
mod inject;
mod pod;
mod read_only;
#[cfg(test)]
mod tests;
mod wishes;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    routing::post,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::PodSpec;
use kube::Client;
use modelcache_manifest::{Name, Problem, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{Settings, names::WEBHOOK_PATH};

/// The API server takes objects of 3 MiB.
const MAX_REVIEW_BYTES: usize = 4 << 20;
/// Each reads the API server under our name, as the Lease does.
const REVIEWS_AT_ONCE: usize = 32;

struct Webhook {
    client: Client,
    settings: Settings,
    slots: Semaphore,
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

pub fn routes(client: Client, settings: Settings) -> Router {
    let inject = post(async |State(it): State<Arc<Webhook>>, Json(Review { request })| {
        it.answer(&request, it.inject(&request)).await
    });
    let make_read_only = post(async |State(it): State<Arc<Webhook>>, Json(Review { request })| {
        it.answer(&request, it.make_read_only(&request)).await
    });
    Router::new()
        .route(WEBHOOK_PATH, inject.clone())
        // Release 0.1.0 gave the API server a longer path.
        .route(&format!("{WEBHOOK_PATH}/{{any}}"), inject)
        .route("/read-only", make_read_only)
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(Arc::new(Webhook { client, settings, slots: Semaphore::new(REVIEWS_AT_ONCE) }))
}

/// Editing JSON of another shape would panic.
fn check_shape(pod: &Value) -> Result<()> {
    PodSpec::deserialize(&pod["spec"]).map(drop).map_err(|_| Problem::invalid("the object is no pod"))
}

impl Webhook {
    async fn answer(&self, request: &Request, admitting: impl Future<Output = Result<Admission>>) -> Json<Value> {
        let outcome = async {
            if request.namespace.as_str() == self.settings.init_namespace {
                return Ok(Admission::default());
            }
            check_shape(&request.object)?;
            let _slot = self.slots.acquire().await;
            admitting.await
        };
        let mut response = match outcome.await {
            Ok(Admission { patch, warnings }) => {
                let patch = BASE64_STANDARD.encode(Value::from(patch).to_string());
                json!({ "allowed": true, "patchType": "JSONPatch", "patch": patch, "warnings": warnings })
            }
            Err(problem) => {
                let code = if problem.reason.is_transient() { 503 } else { 400 };
                json!({ "allowed": false, "status": { "code": code, "message": problem.message } })
            }
        };
        response["uid"] = json!(request.uid);
        Json(json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response }))
    }
}
