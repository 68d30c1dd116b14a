//! The webhook that gives a labelled pod its models.
//!
//! It reads from the API server for each pod, and not from the leader's watches. Every instance can
//! therefore answer, and a model that was created a moment ago is found.

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use modelcache_manifest::{Error, Name, Reason, Result};
use serde_json::{Value, json};

use super::{
    annotations::Annotations,
    pod,
    review::{Admission, Request},
    select::{self, ResolvedModel, Selection},
};
use crate::kubernetes::{
    api,
    cluster::membership::is_active,
    controllers::model::placement::allows,
    crds::{
        group::{CacheNodeGroup, CacheNodeGroupSpec},
        model::{CachedModel, ClusterCachedModel},
    },
    objects::daemon_settings::DaemonSettings,
    settings::{DaemonDefaults, Settings},
};

pub async fn admit(client: &Client, settings: &Settings, request: &Request) -> Result<Admission> {
    let spec = &request.object["spec"];
    pod::check_shape(spec)?;
    let annotations = Annotations::parse(&request.object["metadata"]["annotations"])?;

    let Some(namespace) = read_namespace(client, &request.namespace).await? else {
        let first_model = &annotations.models[0].name;
        return Err(no_model(request.namespace.as_str(), first_model));
    };
    let models = find_models(client, &namespace, &annotations).await?;

    let group_name = select::group(&annotations, &models)?;
    let Selection {
        mounts,
        mut warnings,
    } = select::mounts(&annotations, &models, &group_name, spec)?;

    let group = read_group(client, &group_name).await?;
    let is_group_usable = group
        .as_ref()
        .is_some_and(|group| is_active(group) && allows(group, namespace.labels()));
    if !is_group_usable {
        warnings.push(format!(
            "the group {group_name} is missing, removed or closed to this namespace, so the pod \
             will wait"
        ));
    }

    let image = wait_container_image(group.as_ref(), &settings.daemon)?;
    let new_spec = pod::inject(spec, &annotations, &mounts, &image)?;
    Ok(Admission {
        patch: spec_patch(spec, &new_spec),
        warnings,
    })
}

async fn read_namespace(client: &Client, name: &Name) -> Result<Option<Namespace>> {
    let namespaces = Api::<Namespace>::all(client.clone());
    api::call("read the namespace", namespaces.get_opt(name.as_str())).await
}

async fn read_group(client: &Client, name: &Name) -> Result<Option<CacheNodeGroup>> {
    let groups = Api::<CacheNodeGroup>::all(client.clone());
    api::call("read the group", groups.get_opt(name.as_str())).await
}

/// Looks up the requested models concurrently, and returns them in the annotation's order.
async fn find_models(
    client: &Client,
    namespace: &Namespace,
    annotations: &Annotations,
) -> Result<Vec<ResolvedModel>> {
    let mut lookups = Vec::new();
    for requested in &annotations.models {
        lookups.push(find_model(client, namespace, &requested.name));
    }
    futures::future::try_join_all(lookups).await
}

/// Finds the namespace's own CachedModel, or else a ClusterCachedModel that selects the namespace.
async fn find_model(client: &Client, namespace: &Namespace, name: &Name) -> Result<ResolvedModel> {
    let models = Api::<CachedModel>::namespaced(client.clone(), &namespace.name_any());
    if let Some(model) = api::call("read the model", models.get_opt(name.as_str())).await? {
        return ResolvedModel::new(model.any());
    }

    let cluster_models = Api::<ClusterCachedModel>::all(client.clone());
    match api::call("read the model", cluster_models.get_opt(name.as_str())).await? {
        Some(model) if selects_namespace(&model, namespace) => ResolvedModel::new(model.any()),
        _ => Err(no_model(&namespace.name_any(), name)),
    }
}

fn selects_namespace(model: &ClusterCachedModel, namespace: &Namespace) -> bool {
    let selector = model.any().selector();
    selector.is_ok_and(|selects| selects(namespace.labels()))
}

fn no_model(namespace: &str, name: &Name) -> Error {
    let phrase = no_model_phrase(name.as_str());
    let message = format!(
        "namespace {namespace} has {phrase}; see `kubectl get cachedmodels --namespace \
         {namespace}`, and create it or fix the pod's annotation"
    );
    Error::new(Reason::ModelNotFound, message)
}

/// These words must not change. Release 0.1.0 has no reason in its refusals, and its `doctor`
/// recognises the webhook by them.
pub fn no_model_phrase(model: &str) -> String {
    format!("no model {model}")
}

/// The wait container uses the image of the group's daemon, since the node already has that image.
/// If the group is missing or its settings are invalid, the chart's default image is used.
fn wait_container_image(
    group: Option<&CacheNodeGroup>,
    defaults: &DaemonDefaults,
) -> Result<String> {
    if let Some(group) = group
        && let Ok(settings) = DaemonSettings::merge(&group.spec, defaults)
    {
        return Ok(settings.image);
    }
    let settings = DaemonSettings::merge(&CacheNodeGroupSpec::default(), defaults)?;
    Ok(settings.image)
}

/// Builds a JSON patch that sets each top-level field of the spec that has changed.
fn spec_patch(old_spec: &Value, new_spec: &Value) -> Vec<Value> {
    let mut patch = Vec::new();
    for (field, value) in new_spec.as_object().into_iter().flatten() {
        if old_spec[field] != *value {
            patch.push(json!({ "op": "add", "path": format!("/spec/{field}"), "value": value }));
        }
    }
    patch
}
