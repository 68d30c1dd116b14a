//! A pod, cut down to what it mounts. Every pod of the cluster passes through the watch, and whole ones are large.

use k8s_openapi::api::core::v1::{PersistentVolumeClaimVolumeSource, Pod, VolumeMount};
use kube::{Resource, api::ObjectMeta};
use serde::Deserialize;

use crate::kubernetes::names::WAIT_CONTAINER;

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Pod)]
pub struct Reader {
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
    volumes: Vec<Volume>,
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    name: String,
    persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    volume_mounts: Vec<VolumeMount>,
}

impl Reader {
    pub fn node(&self) -> Option<&str> {
        self.spec.node_name.as_deref()
    }

    pub fn has_ended(&self) -> bool {
        ["Succeeded", "Failed"].contains(&self.status.phase.as_str())
    }

    /// Each claim that could be a model's, with the volume's name.
    pub fn claims(&self) -> impl Iterator<Item = (&str, &str)> {
        let claims = self
            .spec
            .volumes
            .iter()
            .filter_map(|it| Some((&*it.persistent_volume_claim.as_ref()?.claim_name, &*it.name)));
        claims.filter(|(claim, _)| claim.contains('.'))
    }

    /// The revisions and links that it mounts of a volume. `None` is the whole volume, or a path that only the kubelet
    /// knows.
    pub fn names_mounted<'a>(&'a self, volume: &'a str) -> impl Iterator<Item = Option<&'a str>> {
        let containers =
            self.spec.init_containers.iter().filter(|it| it.name != WAIT_CONTAINER).chain(&self.spec.containers);
        containers.flat_map(|it| &it.volume_mounts).filter(move |mount| mount.name == volume).map(|mount| {
            let path = mount.sub_path.as_ref().or(mount.sub_path_expr.as_ref()).map_or("", String::as_str);
            path.split('/').find(|part| !["", "."].contains(part)).filter(|part| !part.contains('$'))
        })
    }
}
