//! Gives a labelled pod its models. It reads the API server for each pod, so every replica can answer, and a model that
//! was made a moment ago is found.

mod choice;
mod pod;
#[cfg(test)]
mod tests;
mod wishes;

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{Path, State},
    http::StatusCode,
    routing::post,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt, api::ListParams};
use modelcache_manifest::{Name, Problem, Reason, Result};
use serde_json::{Value, json};
use tokio::sync::watch;

use self::{choice::Offered, wishes::Wishes};
use super::{
    Settings, api,
    decide::{daemon, membership::is_active, placement::allows},
    keyring::Keyring,
    resources::{
        group::CacheNodeGroup,
        model::{AnyModel, CachedModel, ClusterCachedModel},
    },
};

/// The API server takes objects of 3 MiB.
const MAX_REVIEW_BYTES: usize = 4 << 20;
const MODELS_LISTED: usize = 50;

struct Webhook {
    client: Client,
    settings: Settings,
    keyring: watch::Receiver<Option<Arc<Keyring>>>,
}

pub fn routes(client: Client, settings: Settings, keyring: watch::Receiver<Option<Arc<Keyring>>>) -> Router {
    Router::new().route("/webhook/{key}", post(review)).with_state(Arc::new(Webhook { client, settings, keyring }))
}

async fn review(
    State(webhook): State<Arc<Webhook>>,
    Path(key): Path<String>,
    request: axum::extract::Request,
) -> Result<Json<Value>, StatusCode> {
    if !webhook.keyring.borrow().as_ref().is_some_and(|keyring| keyring.opens_webhook(&key)) {
        return Err(StatusCode::NOT_FOUND);
    }
    let body =
        axum::body::to_bytes(request.into_body(), MAX_REVIEW_BYTES).await.map_err(|_| StatusCode::PAYLOAD_TOO_LARGE)?;
    let review: Value = serde_json::from_slice(&body).map_err(|_| StatusCode::BAD_REQUEST)?;
    let request = &review["request"];
    let mut response = match webhook.admit(request["namespace"].as_str().unwrap_or_default(), &request["object"]).await
    {
        Ok((patch, warnings)) => {
            let patch = BASE64_STANDARD.encode(Value::from(patch).to_string());
            json!({ "allowed": true, "patchType": "JSONPatch", "patch": patch, "warnings": warnings })
        }
        Err(problem) => {
            let code = if problem.reason.is_transient() { 503 } else { 400 };
            json!({ "allowed": false, "status": { "code": code, "message": problem.message } })
        }
    };
    response["uid"] = request["uid"].clone();
    Ok(Json(json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response })))
}

impl Webhook {
    /// Gives a JSON patch, and warnings.
    async fn admit(&self, namespace: &str, pod: &Value) -> Result<(Vec<Value>, Vec<String>)> {
        if namespace == self.settings.init_namespace {
            return Ok(Default::default());
        }
        let wishes = Wishes::parse(&pod["metadata"]["annotations"])?;
        let namespace =
            api::call("read the namespace", Api::<Namespace>::all(self.client.clone()).get(namespace)).await?;
        let offered =
            futures::future::try_join_all(wishes.models.iter().map(|wish| self.find(&namespace, &wish.name))).await?;
        let group = choice::group(&wishes, &offered)?;
        let (mounts, mut warnings) = choice::mounts(&wishes, &offered, &group, pod)?;

        let found =
            api::call("read the group", Api::<CacheNodeGroup>::all(self.client.clone()).get_opt(group.as_str()))
                .await?;
        if !found.as_ref().is_some_and(|it| is_active(it) && allows(it, namespace.labels())) {
            warnings.push(format!(
                "the group {group} is missing, removed or closed to this namespace, so the pod will wait"
            ));
        }
        // The daemon's image is on the node already.
        let settings = |spec| daemon::settings(spec, &self.settings.daemon);
        let usual = Default::default();
        let image = found.as_ref().and_then(|it| settings(&it.spec).ok()).map_or_else(|| settings(&usual), Ok)?.image;
        let changed = pod::inject(&pod["spec"], &wishes, &mounts, &image)?;
        let altered = changed.as_object().into_iter().flatten().filter(|(field, value)| pod["spec"][field] != **value);
        let patch =
            altered.map(|(field, value)| json!({ "op": "add", "path": format!("/spec/{field}"), "value": value }));
        Ok((patch.collect(), warnings))
    }

    async fn find(&self, namespace: &Namespace, name: &Name) -> Result<Offered> {
        let own = Api::<CachedModel>::namespaced(self.client.clone(), &namespace.name_any());
        if let Some(model) = api::call("read the model", own.get_opt(name.as_str())).await? {
            return Offered::new(model.any());
        }
        let shared = Api::<ClusterCachedModel>::all(self.client.clone());
        let is_for_it = |model: AnyModel| model.selector().is_ok_and(|selects| selects(namespace.labels()));
        if let Some(model) =
            api::call("read the model", shared.get_opt(name.as_str())).await?.filter(|it| is_for_it(it.any()))
        {
            return Offered::new(model.any());
        }

        let all = ListParams::default();
        let (own, shared) = tokio::try_join!(
            api::call("list the models", own.list_metadata(&all)),
            api::call("list the models", shared.list(&all))
        )?;
        let shared = shared.iter().filter(|it| is_for_it(it.any())).map(ResourceExt::name_any);
        let names: std::collections::BTreeSet<_> = own.iter().map(ResourceExt::name_any).chain(shared).collect();
        let listed = names.iter().take(MODELS_LISTED).cloned().collect::<Vec<_>>().join(", ");
        let others = match names.len() {
            0 => "it has none yet".into(),
            1..=MODELS_LISTED => format!("it has {listed}"),
            count => format!("it has {listed} and {} more", count - MODELS_LISTED),
        };
        let message = format!(
            "namespace {} has no model {name}; {others}; create a CachedModel, or mend the pod's annotation",
            namespace.name_any()
        );
        Err(Problem::new(Reason::ModelNotFound, message))
    }
}
