//! A pod, cut down to what it mounts. Every pod of the cluster passes through the watch, and whole ones are large.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{PersistentVolumeClaimVolumeSource, Pod, VolumeMount};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde::{Deserialize, de::IgnoredAny};

use crate::kubernetes::names::{self, WAIT_CONTAINER};

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Pod)]
pub struct SlimPod {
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
    ephemeral_containers: Vec<Container>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    name: String,
    persistent_volume_claim: Option<PersistentVolumeClaimVolumeSource>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    volume_mounts: Vec<VolumeMount>,
}

impl SlimPod {
    pub fn node(&self) -> Option<&str> {
        self.spec.node_name.as_deref()
    }

    /// As `<namespace>/<name>`.
    pub fn id(&self) -> String {
        format!(
            "{}/{}",
            self.namespace().unwrap_or_default(),
            self.name_any()
        )
    }

    pub fn has_ended(&self) -> bool {
        ["Succeeded", "Failed"].contains(&self.status.phase.as_str())
    }

    /// Each claim that could be a model's, with the volume's name.
    pub fn claims(&self) -> impl Iterator<Item = (String, &str)> {
        self.spec
            .volumes
            .iter()
            .filter_map(|volume| Some((self.claim_of(volume)?, volume.name.as_str())))
    }

    /// An ephemeral volume uses any claim of the right name that a tenant has given the pod as its owner.
    fn claim_of(&self, volume: &Volume) -> Option<String> {
        let claim = match &volume.persistent_volume_claim {
            Some(source) => source.claim_name.clone(),
            None => volume.ephemeral.and(Some(format!(
                "{}-{}",
                self.metadata.name.as_ref()?,
                volume.name
            )))?,
        };
        names::parse_model_claim(&claim).map(|_| claim)
    }

    /// Those of [`Self::claims`] that some container can write to. The chart's `read-only.yaml` has the same rule.
    ///
    /// A kubelet may go by either of two volumes that name one claim, so a volume's `readOnly` counts only if all have it.
    pub fn writable_claims(&self) -> BTreeSet<String> {
        let is_read_only = |it: &Volume| {
            it.persistent_volume_claim
                .as_ref()
                .is_some_and(|it| it.read_only == Some(true))
        };
        let unguarded = self.spec.volumes.iter().filter(|it| !is_read_only(it));
        let unguarded: BTreeSet<_> = unguarded.filter_map(|it| self.claim_of(it)).collect();
        let Spec {
            init_containers,
            containers,
            ephemeral_containers,
            ..
        } = &self.spec;
        let mounts = init_containers
            .iter()
            .chain(containers)
            .chain(ephemeral_containers)
            .flat_map(|it| &it.volume_mounts);
        let written: BTreeSet<_> = mounts
            .filter(|it| it.read_only != Some(true))
            .map(|it| it.name.as_str())
            .collect();
        let writable = self
            .claims()
            .filter(|(claim, volume)| unguarded.contains(claim) && written.contains(volume));
        writable.map(|(claim, _)| claim).collect()
    }

    /// The revisions and links that it mounts of a volume. `None` is the whole volume, or a path that only the kubelet
    /// knows.
    pub fn names_mounted<'a>(&'a self, volume: &'a str) -> impl Iterator<Item = Option<&'a str>> {
        let init_containers = self
            .spec
            .init_containers
            .iter()
            .filter(|it| it.name != WAIT_CONTAINER);
        let containers = init_containers
            .chain(&self.spec.containers)
            .chain(&self.spec.ephemeral_containers);
        containers
            .flat_map(|it| &it.volume_mounts)
            .filter(move |mount| mount.name == volume)
            .map(|mount| {
                let path = mount
                    .sub_path
                    .as_ref()
                    .or(mount.sub_path_expr.as_ref())
                    .map_or("", String::as_str);
                path.split('/')
                    .find(|part| !["", "."].contains(part))
                    .filter(|part| !part.contains('$'))
            })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn can_write(volumes: Value, kind: &str, is_mount_read_only: bool) -> bool {
        let mounts = json!([{ "name": "a", "mountPath": "/m", "readOnly": is_mount_read_only }]);
        let spec = json!({ "volumes": volumes, kind: [{ "name": WAIT_CONTAINER, "volumeMounts": mounts }] });
        let pod: SlimPod =
            serde_json::from_value(json!({ "metadata": { "name": "m.gpu" }, "spec": spec }))
                .unwrap();
        pod.writable_claims().contains("m.gpu-a")
    }

    #[test]
    fn a_claim_is_writable_unless_all_its_volumes_or_all_its_mounts_are_read_only() {
        let volume = |name: &str, is_read_only: bool| json!({ "name": name, "persistentVolumeClaim": { "claimName": "m.gpu-a", "readOnly": is_read_only } });
        for kind in ["initContainers", "containers", "ephemeralContainers"] {
            for volumes in [
                json!([volume("a", false)]),
                json!([volume("a", true), volume("b", false)]),
                json!([{ "name": "a", "ephemeral": {} }]),
            ] {
                assert!(can_write(volumes.clone(), kind, false) && !can_write(volumes, kind, true));
            }
            assert!(!can_write(json!([volume("a", true)]), kind, false));
        }
    }
}
