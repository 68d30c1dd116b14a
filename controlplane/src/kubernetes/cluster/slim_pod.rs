//! A pod, reduced to the fields that say what it mounts.
//!
//! Every pod of the cluster passes through the watch, and whole pods are large.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaimVolumeSource, Pod, VolumeMount},
    apimachinery::pkg::apis::meta::v1::Time,
};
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
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    start_time: Option<Time>,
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

impl Volume {
    fn is_read_only_claim(&self) -> bool {
        self.persistent_volume_claim
            .as_ref()
            .is_some_and(|source| source.read_only == Some(true))
    }
}

impl SlimPod {
    pub fn node(&self) -> Option<&str> {
        self.spec.node_name.as_deref()
    }

    /// Returns `<namespace>/<name>`.
    pub fn id(&self) -> String {
        let namespace = self.namespace().unwrap_or_default();
        format!("{namespace}/{}", self.name_any())
    }

    /// In seconds since 1970.
    pub fn created_at(&self) -> u64 {
        let time = self.creation_timestamp();
        time.map_or(0, |time| time.0.as_second().unsigned_abs())
    }

    pub fn is_pending(&self) -> bool {
        self.status.phase == "Pending"
    }

    /// When the kubelet took the pod on, by the node's clock and in seconds since 1970.
    pub fn arrived_at(&self) -> Option<u64> {
        Some(
            self.status
                .start_time
                .as_ref()?
                .0
                .as_second()
                .unsigned_abs(),
        )
    }

    pub fn has_ended(&self) -> bool {
        ["Succeeded", "Failed"].contains(&self.status.phase.as_str())
    }

    /// Returns each claim that is named like a model's claim, with the name of the pod's volume
    /// that uses it.
    pub fn claims(&self) -> impl Iterator<Item = (String, &str)> {
        self.spec
            .volumes
            .iter()
            .filter_map(|volume| Some((self.claim_of(volume)?, volume.name.as_str())))
    }

    /// Returns the claim that a volume uses, if it is named like a model's claim.
    ///
    /// Ephemeral volumes count too. Such a volume uses any existing claim named `<pod>-<volume>`,
    /// once a tenant has made the pod that claim's owner.
    fn claim_of(&self, volume: &Volume) -> Option<String> {
        let claim = if let Some(source) = &volume.persistent_volume_claim {
            source.claim_name.clone()
        } else if volume.ephemeral.is_some() {
            format!("{}-{}", self.metadata.name.as_ref()?, volume.name)
        } else {
            return None;
        };

        if names::parse_model_claim(&claim).is_some() {
            Some(claim)
        } else {
            None
        }
    }

    /// Returns those of [`Self::claims`] that have a volume without `readOnly`.
    pub fn claims_with_writable_volume(&self) -> BTreeSet<String> {
        let volumes = self
            .spec
            .volumes
            .iter()
            .filter(|volume| !volume.is_read_only_claim());
        volumes.filter_map(|volume| self.claim_of(volume)).collect()
    }

    /// Returns those of [`Self::claims`] that some container can write to. The chart's
    /// `read-only.yaml` has the same rule.
    ///
    /// If several volumes name one claim, a kubelet may use the settings of any of them. So
    /// `readOnly` on a volume counts only if all volumes of that claim have it.
    pub fn writable_claims(&self) -> BTreeSet<String> {
        let claims_with_writable_volume = self.claims_with_writable_volume();

        let containers = self
            .spec
            .init_containers
            .iter()
            .chain(&self.spec.containers)
            .chain(&self.spec.ephemeral_containers);
        let volumes_with_writable_mount: BTreeSet<_> = containers
            .flat_map(|container| &container.volume_mounts)
            .filter(|mount| mount.read_only != Some(true))
            .map(|mount| mount.name.as_str())
            .collect();

        self.claims()
            .filter(|(claim, volume)| {
                claims_with_writable_volume.contains(claim)
                    && volumes_with_writable_mount.contains(volume)
            })
            .map(|(claim, _)| claim)
            .collect()
    }

    /// Returns the names of the revisions and links that the pod mounts from a volume. An item is
    /// `None` for a mount of the whole volume, or of a path that only the kubelet can expand.
    pub fn names_mounted<'a>(&'a self, volume: &'a str) -> impl Iterator<Item = Option<&'a str>> {
        self.mounts_by_container(volume).map(|(_, name)| name)
    }

    /// Like [`Self::names_mounted`], with the name of each mount's container.
    pub fn mounts_by_container<'a>(
        &'a self,
        volume: &'a str,
    ) -> impl Iterator<Item = (&'a str, Option<&'a str>)> {
        let init_containers = self
            .spec
            .init_containers
            .iter()
            .filter(|container| container.name != WAIT_CONTAINER);
        let containers = init_containers
            .chain(&self.spec.containers)
            .chain(&self.spec.ephemeral_containers);
        containers.flat_map(move |container| {
            let mounts = container.volume_mounts.iter();
            let mounts = mounts.filter(move |mount| mount.name == volume);
            mounts.map(|mount| (container.name.as_str(), first_sub_path_component(mount)))
        })
    }
}

/// Returns `None` if the mount has no sub-path, or if the first component contains a variable.
fn first_sub_path_component(mount: &VolumeMount) -> Option<&str> {
    let path = mount.sub_path.as_ref().or(mount.sub_path_expr.as_ref())?;
    let first = path.split('/').find(|part| !["", "."].contains(part))?;
    if first.contains('$') {
        None
    } else {
        Some(first)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn can_write(volumes: Value, kind: &str, is_mount_read_only: bool) -> bool {
        let mounts = json!([{ "name": "a", "mountPath": "/m", "readOnly": is_mount_read_only }]);
        let spec = json!({
            "volumes": volumes,
            kind: [{ "name": WAIT_CONTAINER, "volumeMounts": mounts }],
        });
        let pod: SlimPod =
            serde_json::from_value(json!({ "metadata": { "name": "m.gpu" }, "spec": spec }))
                .unwrap();
        pod.writable_claims().contains("m.gpu-a")
    }

    #[test]
    fn a_claim_is_writable_unless_all_its_volumes_or_all_its_mounts_are_read_only() {
        let volume = |name: &str, is_read_only: bool| {
            json!({
                "name": name,
                "persistentVolumeClaim": { "claimName": "m.gpu-a", "readOnly": is_read_only },
            })
        };
        for kind in ["initContainers", "containers", "ephemeralContainers"] {
            for volumes in [
                json!([volume("a", false)]),
                json!([volume("a", true), volume("b", false)]),
                json!([{ "name": "a", "ephemeral": {} }]),
            ] {
                assert!(can_write(volumes.clone(), kind, false));
                assert!(!can_write(volumes, kind, true));
            }
            assert!(!can_write(json!([volume("a", true)]), kind, false));
        }
    }
}
