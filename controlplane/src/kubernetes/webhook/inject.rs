//! The webhook that gives a labelled pod its models.
//!
//! It reads from the API server for each pod, and not from the leader's watches. Every instance can
//! therefore answer, and a model that was created a moment ago is found.

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use modelcache_manifest::{Error, Name, Reason, Result};
use serde_json::Value;

use super::{
    annotations::{Annotations, HOLD_REVISION, HUB, parse_flag},
    claim, collections,
    group::{self, Candidate},
    hold,
    init_containers::WaitSettings,
    patch, pod,
    review::{Admission, Request},
    select::{ResolvedModel, Selector},
};
use crate::kubernetes::{
    api,
    cluster::membership::is_active,
    controllers::model::placement::allows,
    crds::{
        group::{CacheNodeGroup, CacheNodeGroupSpec},
        model::{CachedModel, ClusterCachedModel},
    },
    names::BACKUP_EXCLUDES,
    objects::daemon_settings::DaemonSettings,
    settings::{DaemonDefaults, Settings},
};

pub async fn admit(client: &Client, settings: &Settings, request: &Request) -> Result<Admission> {
    let spec = &request.object["spec"];
    let metadata = &request.object["metadata"];
    let pod = pod::check_shape(spec)?;
    let mut annotations = Annotations::parse(&metadata["annotations"])?;
    // A pod that uses the Hub endpoint stays online, with a cache that it can write to.
    let asks_for_endpoint = parse_flag(&metadata["annotations"], HUB) == Ok(Some(true));
    if asks_for_endpoint && settings.daemon.hub_endpoint.is_some() {
        annotations.wants_hub_cache = false;
    }
    let mut warnings = Vec::from_iter(mixed_revisions_warning(metadata, &annotations));
    // This comes before the models are read, since it may wait for a promotion to be stored.
    let hold = if annotations.holds_revision {
        hold::find(client, &request.namespace, metadata).await?
    } else {
        None
    };
    let first = annotations
        .models
        .first()
        .unwrap_or_else(|| &annotations.collections[0]);
    let first_model = &first.name;

    let Some(namespace) = read_namespace(client, &request.namespace).await? else {
        return Err(no_model(request.namespace.as_str(), first_model));
    };
    let models = find_models(client, &namespace, &annotations).await?;

    models
        .iter()
        .try_for_each(collections::check_is_no_member)?;
    let mut names = match &annotations.group {
        _ if !models.is_empty() => group::names(&annotations, &models)?,
        Some(group) => vec![group.clone()],
        None => collections::all_groups(client).await?,
    };
    let mut order = format!("has had {first_model} the longest");
    if let Some(collection) = annotations.collections.first().filter(|_| names.len() > 1) {
        collections::sort_groups(client, &request.namespace, collection, &mut names).await?;
        order = "is the first choice for its collection".into();
    }
    let candidates = usable_groups(client, &namespace, &names).await?;
    let chosen = group::choose(client, candidates, &pod, first_model, &order, &mut warnings).await;
    if chosen.is_none() && models.is_empty() && annotations.group.is_none() {
        return Err(collections::no_group());
    }
    let group = chosen
        .as_ref()
        .map_or_else(|| &names[0], |chosen| &chosen.name);
    if chosen.is_none() {
        warnings.push(format!(
            "the group {group} is missing, removed or closed to this namespace, so the pod will \
             wait"
        ));
    }

    let lookups = annotations
        .models
        .iter()
        .map(|requested| claim::find_usable(client, &request.namespace, &requested.name, group));
    let claims = try_join_all(lookups).await?;
    let mut selector = Selector {
        group,
        spec,
        hold: hold.as_ref(),
        warnings: &mut warnings,
    };
    let mut mounts = Vec::new();
    for ((requested, resolved), claim) in annotations.models.iter().zip(&models).zip(claims) {
        mounts.push(selector.mount(requested, resolved, claim)?);
    }
    for requested in &annotations.collections {
        mounts.push(
            collections::mount(client, &request.namespace, group, requested, &mut warnings).await?,
        );
    }

    let wait_settings = wait_settings(chosen.as_ref().map(|chosen| &chosen.object), settings)?;
    let new_spec = pod::inject(spec, &annotations, &mounts, &wait_settings)?;
    let mut patch = patch::of_spec(spec, &new_spec);
    let volumes = pod::model_volumes(&new_spec, &mounts);
    patch.push(patch::extend_list(metadata, BACKUP_EXCLUDES, &volumes));
    Ok(Admission { patch, warnings })
}

fn mixed_revisions_warning(metadata: &Value, annotations: &Annotations) -> Option<String> {
    let is_fixed = annotations.holds_revision
        || annotations
            .models
            .iter()
            .all(|model| model.version.is_some());
    (hold::is_part_of_a_server(metadata) && !is_fixed).then(|| {
        format!(
            "the pods of one server can get different revisions; give each the annotation \
             {HOLD_REVISION}: \"true\", or write name@commit"
        )
    })
}

async fn read_namespace(client: &Client, name: &Name) -> Result<Option<Namespace>> {
    let namespaces = Api::<Namespace>::all(client.clone());
    api::call("read the namespace", namespaces.get_opt(name.as_str())).await
}

async fn usable_groups(
    client: &Client,
    namespace: &Namespace,
    names: &[Name],
) -> Result<Vec<Candidate>> {
    let groups = Api::<CacheNodeGroup>::all(client.clone());
    let mut usable = Vec::new();
    for name in names {
        if let Some(object) = api::call("read the group", groups.get_opt(name.as_str())).await?
            && is_active(&object)
            && allows(&object, namespace.labels())
        {
            usable.push(Candidate {
                name: name.clone(),
                object,
            });
        }
    }
    Ok(usable)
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
    try_join_all(lookups).await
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

pub fn wait_settings(group: Option<&CacheNodeGroup>, settings: &Settings) -> Result<WaitSettings> {
    let webhook = &settings.webhook;
    let image = match webhook.image.clone().filter(|image| !image.is_empty()) {
        Some(image) => image,
        None => daemon_image(group, &settings.daemon)?,
    };
    let pull_secrets = webhook.image_pull_secrets.iter().flatten();
    Ok(WaitSettings {
        image,
        pull_secrets: pull_secrets.map(|secret| secret.name.clone()).collect(),
        resources: webhook.resources.clone().unwrap_or_default(),
    })
}

/// The image that the group's daemons are known to run, since its nodes have that. Until one has
/// run, it is the image that they are to run.
fn daemon_image(group: Option<&CacheNodeGroup>, defaults: &DaemonDefaults) -> Result<String> {
    if let Some(image) = group.and_then(|group| group.status.as_ref()?.running_image.clone()) {
        return Ok(image);
    }
    if let Some(group) = group
        && let Ok(settings) = DaemonSettings::merge(&group.spec, defaults)
    {
        return Ok(settings.image);
    }
    let settings = DaemonSettings::merge(&CacheNodeGroupSpec::default(), defaults)?;
    Ok(settings.image)
}
