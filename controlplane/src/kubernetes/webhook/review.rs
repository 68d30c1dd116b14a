//! The parts of an `AdmissionReview` that the webhooks read and write.

use base64::{Engine, prelude::BASE64_STANDARD};
use modelcache_manifest::{Error, Name, Result};
use serde::Deserialize;
use serde_json::{Value, json};

#[derive(Deserialize)]
pub struct Review {
    pub request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    pub uid: String,
    /// The namespace is validated as a [`Name`], since it goes into URLs.
    pub namespace: Name,
    /// The pod that is to be admitted.
    pub object: Value,
    /// The pod before the update, or null if the pod is new.
    #[serde(default)]
    pub old_object: Value,
}

/// The decision to admit a pod. The default admits the pod unchanged.
#[derive(Default)]
pub struct Admission {
    /// The operations of a JSON patch.
    pub patch: Vec<Value>,
    pub warnings: Vec<String>,
}

/// Builds the review that answers the request `uid`. An error refuses the pod.
pub fn response(uid: &str, outcome: Result<Admission>) -> Value {
    let mut response = match outcome {
        Ok(admission) => allowed(admission),
        Err(error) => refused(&error),
    };
    response["uid"] = json!(uid);

    json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": response,
    })
}

fn allowed(admission: Admission) -> Value {
    let patch = Value::from(admission.patch).to_string();
    json!({
        "allowed": true,
        "patchType": "JSONPatch",
        "patch": BASE64_STANDARD.encode(patch),
        "warnings": admission.warnings,
    })
}

fn refused(error: &Error) -> Value {
    let code = if error.reason.is_transient() {
        503
    } else {
        400
    };
    let status = json!({ "code": code, "reason": error.reason, "message": error.message });
    json!({ "allowed": false, "status": status })
}
