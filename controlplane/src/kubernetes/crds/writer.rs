use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::EnvFromSource, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::{Scalar, name_rule};

/// What runs, and for whom.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "modelcache.dev",
    version = "v1alpha1",
    kind = "CacheWriter",
    category = "modelcache"
)]
#[kube(
    shortname = "cwriter",
    doc = "A container that fetches what the daemon cannot, as a Job in the init namespace."
)]
#[kube(validation = name_rule())]
#[kube(printcolumn = r#"{"name": "Image", "type": "string", "jsonPath": ".spec.container.image"}"#)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct CacheWriterSpec {
    /// It is called with the model's source and /mnt/models. It runs restricted, as the daemon's user.
    #[serde(default)]
    pub container: Container,
    /// An account of the init namespace. Without one, the Job has no token.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub service_account_name: String,
    /// The keys of a model's Secret that the Job gets: as variables, and as files in /var/run/secrets/modelcache.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub secret_keys: Vec<String>,
    /// The namespaces whose models may use it. Empty means all. A ClusterCachedModel always may.
    pub allowed_namespaces: LabelSelector,
    /// The most that one run may write, such as 200Gi. By default, what the node's cache has room for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_size: Option<Scalar>,
    /// How long a Job may take until its container runs. 600 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub start_deadline_seconds: Option<i32>,
    /// How long a Job may take in all. Six hours by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub active_deadline_seconds: Option<i32>,
    /// How many runs may fail before a model is Stalled. 3 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub attempts: Option<i32>,
}

/// The fields mean what they mean in a pod.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    /// Accepted and ignored, so that a container can be pasted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Without one, modelcache's own image downloads the source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// Always, IfNotPresent or Never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<String>,
    /// Replaces the image's entry point.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// They come before the source and the folder.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// A key that the model's Secret gives replaces a variable of the same name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<k8s_openapi::api::core::v1::EnvVar>,
    /// Secrets and ConfigMaps of the init namespace.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env_from: Vec<EnvFromSource>,
    /// Requests and limits, of any resource.
    pub resources: Resources,
    /// Where it starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Resources {
    /// What it is sure to get.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, Scalar>,
    /// The most that it may use.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: BTreeMap<String, Scalar>,
}
