//! The CacheWriter resource, which describes a container that fetches models in place of a daemon.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::EnvFromSource, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::{Scalar, name_rule};

/// The container that the writer's Jobs run, and which models may use it.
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
    /// The container that writes the model's files. It gets two arguments: the
    /// model's source, and /mnt/models, the folder to write to. It runs as the
    /// daemon's user, and meets the restricted Pod Security Standard.
    #[serde(default)]
    pub container: Container,
    /// The ServiceAccount of the Job. It must be in the init namespace
    /// (modelcache-init by default), where the Job runs. Without one, the Job gets
    /// no token.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub service_account_name: String,
    /// Which keys of a model's Secret are passed to the Job. Each becomes an
    /// environment variable, and a file in /var/run/secrets/modelcache.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub secret_keys: Vec<String>,
    /// Selects the namespaces whose models may use this writer. An empty selector
    /// matches all namespaces. A ClusterCachedModel may always use it.
    pub allowed_namespaces: LabelSelector,
    /// The maximum size that one run may write, such as 200Gi. By default, a run
    /// may write as much as the node's cache has room for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_size: Option<Scalar>,
    /// How many seconds a Job may take to start its container. The default is 600.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub start_deadline_seconds: Option<i32>,
    /// How many seconds a Job may take in total. The default is 21600 (six hours).
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub active_deadline_seconds: Option<i32>,
    /// How many runs may fail before the model gets the condition Stalled. The
    /// default is 3.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub attempts: Option<i32>,
}

/// The fields have the same meaning as in a pod's container.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    /// Ignored. It is accepted so that you can paste a container from a pod spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The container image. If it is omitted, modelcache's own image downloads the
    /// source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The image pull policy: Always, IfNotPresent or Never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<String>,
    /// Replaces the image's entry point.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// Arguments to pass before the model's source and the folder to write to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// Environment variables. A key that is passed from the model's Secret replaces
    /// a variable of the same name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<k8s_openapi::api::core::v1::EnvVar>,
    /// Secrets and ConfigMaps to take environment variables from. They must be in
    /// the init namespace, where the Job runs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env_from: Vec<EnvFromSource>,
    /// The container's requests and limits. Any kind of resource is allowed.
    pub resources: Resources,
    /// The container's working directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Resources {
    /// The resources that are reserved for the container.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: BTreeMap<String, Scalar>,
    /// The maximum resources that the container may use.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: BTreeMap<String, Scalar>,
}
