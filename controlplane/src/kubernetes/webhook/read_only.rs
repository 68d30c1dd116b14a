//! Sets `readOnly` for a pod that mounts a model's claim without it.
//!
//! This is a convenience, so it refuses no pod. What it leaves writable, the admission policy refuses.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::Api;
use modelcache_manifest::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Admission, Request, Webhook, pod::items};
use crate::kubernetes::{
    api,
    cluster::{object::is_on_its_own_volume, slim_pod::SlimPod},
    crds::group::CacheNodeGroup,
    names,
};

/// Each costs up to two calls to the API server.
const MAX_CLAIMS: usize = 64;

impl Webhook {
    pub(super) async fn make_read_only(&self, request: &Request) -> Result<Admission> {
        let Ok(pod) = SlimPod::deserialize(&request.object) else {
            return Ok(Admission::default());
        };
        let mut ours = BTreeSet::new();
        for claim in pod.writable_claims().into_iter().take(MAX_CLAIMS) {
            match self.is_of_a_model(request, &claim).await {
                Ok(true) => drop(ours.insert(claim)),
                Ok(false) => {}
                Err(error) => tracing::warn!("a pod's claim is not made read-only: {error}"),
            }
        }
        let warning = |claim| {
            format!(
                "the claim {claim} is mounted read-only, since its name is that of a model's claim"
            )
        };
        let patch = patch(&request.object["spec"], &request.old_object["spec"], &ours);
        Ok(Admission {
            patch,
            warnings: ours.iter().map(warning).collect(),
        })
    }

    /// A claim that is still to be made counts if its group exists. One that is someone else's does not.
    async fn is_of_a_model(&self, request: &Request, claim: &str) -> Result<bool> {
        let groups = Api::<CacheNodeGroup>::all(self.client.clone());
        if api::call(
            "read the group",
            groups.get_metadata_opt(names::group_of(claim)),
        )
        .await?
        .is_none()
        {
            return Ok(false);
        }
        let claims = Api::<PersistentVolumeClaim>::namespaced(
            self.client.clone(),
            request.namespace.as_str(),
        );
        Ok(api::call("read the claim", claims.get_opt(claim))
            .await?
            .is_none_or(|it| is_on_its_own_volume(&it)))
    }
}

/// A new pod gets it on its volumes. Those of a running pod are fixed, so a new ephemeral container gets it on its mounts.
pub fn patch(spec: &Value, old_spec: &Value, claims: &BTreeSet<String>) -> Vec<Value> {
    let set = |path: String| json!({ "op": "add", "path": format!("/spec/{path}/readOnly"), "value": true });
    let is_ours = |volume: &Value| {
        volume["persistentVolumeClaim"]["claimName"]
            .as_str()
            .is_some_and(|it| claims.contains(it))
    };
    let volumes = items(&spec["volumes"])
        .iter()
        .enumerate()
        .filter(|(_, volume)| is_ours(volume));
    if old_spec.is_null() {
        return volumes
            .map(|(index, _)| set(format!("volumes/{index}/persistentVolumeClaim")))
            .collect();
    }
    let names: BTreeSet<_> = volumes.map(|(_, volume)| volume["name"].as_str()).collect();
    let running: BTreeSet<_> = items(&old_spec["ephemeralContainers"])
        .iter()
        .map(|it| it["name"].as_str())
        .collect();
    let mut patch = Vec::new();
    for (place, container) in items(&spec["ephemeralContainers"]).iter().enumerate() {
        for (index, mount) in items(&container["volumeMounts"]).iter().enumerate() {
            if !running.contains(&container["name"].as_str())
                && names.contains(&mount["name"].as_str())
            {
                patch.push(set(format!(
                    "ephemeralContainers/{place}/volumeMounts/{index}"
                )));
            }
        }
    }
    patch
}
