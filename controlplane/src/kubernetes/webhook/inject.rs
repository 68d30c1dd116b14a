//! Gives a labelled pod its models. It reads the API server for each pod, so every replica can answer, and a model that
//! was made a moment ago is found.

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, ResourceExt};
use modelcache_manifest::{Error, Name, Reason, Result};
use serde_json::json;

use super::{
    Admission, Request, Webhook,
    annotations::Annotations,
    pod,
    select::{self, ResolvedModel},
};
use crate::kubernetes::{
    api,
    cluster::membership::is_active,
    controllers::model::placement::allows,
    crds::{
        group::CacheNodeGroup,
        model::{CachedModel, ClusterCachedModel},
    },
    objects::daemon_settings::DaemonSettings,
};

fn no_model(namespace: &str, name: &Name) -> Error {
    let message = format!(
        "namespace {namespace} has no model {name}; see `kubectl get cachedmodels --namespace {namespace}`, and create \
         it or fix the pod's annotation"
    );
    Error::new(Reason::ModelNotFound, message)
}

impl Webhook {
    pub(super) async fn inject(&self, request: &Request) -> Result<Admission> {
        let pod = &request.object;
        let annotations = Annotations::parse(&pod["metadata"]["annotations"])?;
        let namespaces = Api::<Namespace>::all(self.client.clone());
        let namespace = api::call(
            "read the namespace",
            namespaces.get_opt(request.namespace.as_str()),
        )
        .await?;
        let namespace = namespace
            .ok_or_else(|| no_model(request.namespace.as_str(), &annotations.models[0].name))?;
        let offered = futures::future::try_join_all(
            annotations
                .models
                .iter()
                .map(|wish| self.find(&namespace, &wish.name)),
        )
        .await?;
        let group = select::group(&annotations, &offered)?;
        let (mounts, mut warnings) = select::mounts(&annotations, &offered, &group, pod)?;

        let found = api::call(
            "read the group",
            Api::<CacheNodeGroup>::all(self.client.clone()).get_opt(group.as_str()),
        )
        .await?;
        if !found
            .as_ref()
            .is_some_and(|it| is_active(it) && allows(it, namespace.labels()))
        {
            warnings.push(format!(
                "the group {group} is missing, removed or closed to this namespace, so the pod will wait"
            ));
        }
        // The daemon's image is on the node already.
        let settings = |spec| DaemonSettings::merge(spec, &self.settings.daemon);
        let usual = Default::default();
        let image = found
            .as_ref()
            .and_then(|it| settings(&it.spec).ok())
            .map_or_else(|| settings(&usual), Ok)?
            .image;
        let changed = pod::inject(&pod["spec"], &annotations, &mounts, &image)?;
        let altered = changed
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(field, value)| pod["spec"][field] != **value);
        let patch =
            altered.map(|(field, value)| json!({ "op": "add", "path": format!("/spec/{field}"), "value": value }));
        Ok(Admission {
            patch: patch.collect(),
            warnings,
        })
    }

    async fn find(&self, namespace: &Namespace, name: &Name) -> Result<ResolvedModel> {
        let own = Api::<CachedModel>::namespaced(self.client.clone(), &namespace.name_any());
        if let Some(model) = api::call("read the model", own.get_opt(name.as_str())).await? {
            return ResolvedModel::new(model.any());
        }
        let shared = Api::<ClusterCachedModel>::all(self.client.clone());
        let found = api::call("read the model", shared.get_opt(name.as_str())).await?;
        match found.filter(|it| {
            it.any()
                .selector()
                .is_ok_and(|selects| selects(namespace.labels()))
        }) {
            Some(model) => ResolvedModel::new(model.any()),
            None => Err(no_model(&namespace.name_any(), name)),
        }
    }
}
