//! The CompileCache resource, which stands for one archive of compiled kernels.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use kube::{CustomResource, ResourceExt};
use modelcache_manifest::ModelKey;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    common::{ResourceCondition, name_rule},
    model_status::CachedModelStatus,
    rollout::StoredRollout,
};
use crate::{
    kubernetes::names::LAST_USED,
    model::{Model, Status},
};

/// Which pods get the archive. The control plane writes this.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "modelcache.dev",
    version = "v1alpha1",
    kind = "CompileCache",
    status = "CompileCacheStatus",
    category = "modelcache",
    namespaced
)]
#[kube(doc = "The kernels that one pod has compiled, for others like it. Deleting it drops them.")]
#[kube(validation = name_rule())]
#[kube(printcolumn = r#"{"name": "Image", "type": "string", "jsonPath": ".spec.image"}"#)]
#[kube(printcolumn = r#"{"name": "Models", "type": "string", "jsonPath": ".spec.key.models"}"#)]
#[kube(printcolumn = r#"{"name": "Size", "type": "string", "jsonPath": ".status.size"}"#)]
#[kube(printcolumn = r#"{"name": "Nodes", "type": "string", "jsonPath": ".status.nodes"}"#)]
#[kube(
    printcolumn = r#"{"name": "Last used", "type": "date", "jsonPath": ".metadata.annotations.modelcache\\.dev/last-used"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Account", "type": "string", "jsonPath": ".spec.key.serviceAccount", "priority": 1}"#
)]
#[kube(
    printcolumn = r#"{"name": "GPU", "type": "string", "jsonPath": ".spec.key.gpu", "priority": 1}"#
)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct CompileCacheSpec {
    /// A pod of this namespace gets the archive if all of this is true of it.
    pub key: CompileKey,
    /// The server's image, as the first pod named it.
    pub image: String,
    /// The CacheNodeGroup that the first pod ran in.
    pub node_group: String,
}

/// All that a pod's kernels are taken to depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CompileKey {
    /// The name of the pod's ServiceAccount.
    pub service_account: String,
    /// The value of the pod's annotation modelcache.dev/compile-cache.
    pub label: String,
    /// The digest of the server's image.
    pub image_digest: String,
    /// A hash of the server's command and working directory.
    pub command: String,
    /// A hash of the server's arguments.
    pub arguments: String,
    /// A hash of each variable that has a literal value.
    pub variables: BTreeMap<String, String>,
    /// The models that the pod mounts, each with its revision.
    pub models: String,
    /// The server's limits on extended resources, such as its number of GPUs.
    pub devices: String,
    /// The node's architecture and processor, and a hash of its instructions.
    pub processor: String,
    /// The node's labels that name its GPU.
    pub gpu: String,
    /// The node's labels that name its GPU's driver.
    pub driver: String,
}

/// The state of the archive.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CompileCacheStatus {
    /// The metadata.generation that this status describes.
    pub observed_generation: Option<i64>,
    /// The size of the archive. It is absent until a pod has uploaded that.
    pub size_bytes: Option<i64>,
    /// The size, in human-readable form.
    pub size: Option<String>,
    /// How many nodes have the archive, out of those that should, such as 2/3.
    pub nodes: Option<String>,
    /// The nodes that keep the archive, whether or not they hold its models.
    pub holders: Vec<String>,
    /// The condition Ready, as a model has it.
    pub conditions: Vec<ResourceCondition>,
    /// The control plane's internal record of the archive, as JSON.
    #[schemars(with = "Option<String>")]
    pub rollout: Option<StoredRollout>,
}

impl CompileCacheStatus {
    pub fn new(model: &Model, status: &Status) -> Self {
        let mut whole = CachedModelStatus::new(model, status);
        // Before the upload, a model's condition would ask for a push.
        let has_archive = whole.size_bytes.is_some();
        whole
            .conditions
            .retain(|condition| has_archive && condition.r#type == "Ready");
        Self {
            observed_generation: whole.observed_generation,
            size_bytes: whole.size_bytes,
            size: whole.display.clone().and_then(|display| display.size),
            nodes: whole.display.and_then(|display| display.nodes),
            holders: whole.holders,
            conditions: whole.conditions,
            rollout: whole.rollout,
        }
    }
}

impl CompileCache {
    /// The key under which the engine and the nodes know the archive.
    pub fn model_key(&self) -> Option<ModelKey> {
        ModelKey::of_compile_cache(&self.namespace()?, &self.name_any()).ok()
    }

    /// A rollout that cannot be read counts as none, so the next pod uploads another archive.
    pub fn stored_status(&self) -> Status {
        let status = self.status.clone().unwrap_or_default();
        Status::from(CachedModelStatus {
            observed_generation: status.observed_generation,
            holders: status.holders,
            conditions: status.conditions,
            rollout: status.rollout,
            ..CachedModelStatus::default()
        })
    }

    pub fn size_bytes(&self) -> Option<u64> {
        Some(self.status.as_ref()?.size_bytes?.unsigned_abs())
    }

    pub fn last_used(&self) -> Timestamp {
        let stated = self.annotations().get(LAST_USED);
        let stated = stated.and_then(|text| text.parse().ok());
        let created = self.creation_timestamp().map(|time| time.0);
        stated.or(created).unwrap_or_default()
    }
}
