//! The ModelCatalog resource, which tells a namespace what it may use of the cluster's.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Toleration;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{group::RequiredAffinity, policy::PolicyRules};

/// The groups and the shared models that this namespace may use. It is written
/// by modelcache's control plane, and changing it grants nothing.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "modelcache.dev",
    version = "v1alpha1",
    kind = "ModelCatalog",
    namespaced
)]
#[kube(doc = "The node groups and the shared models that a namespace may use.")]
#[kube(printcolumn = r#"{"name": "Groups", "type": "string", "jsonPath": ".spec.display.groups"}"#)]
#[kube(
    printcolumn = r#"{"name": "Shared models", "type": "string", "jsonPath": ".spec.display.models"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct ModelCatalogSpec {
    /// The CacheNodeGroups that this namespace's models may name.
    pub groups: Vec<CatalogGroup>,
    /// The ClusterCachedModels that this namespace's pods may mount.
    pub shared_models: Vec<SharedModel>,
    /// The ModelPolicies that select this namespace, by their names.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub policies: BTreeMap<String, PolicyRules>,
    /// The values of the columns of `kubectl get`. Their wording may change.
    pub display: Display,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CatalogGroup {
    /// The name to write in a model's nodeGroups.
    pub name: String,
    /// The labels of the group's nodes, unless it has a nodeAffinity.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<BTreeMap<String, String>>,
    /// Selects the group's nodes, unless it has a nodeSelector.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_affinity: Option<RequiredAffinity>,
    /// The tolerations with which the group's daemons run on those nodes.
    pub tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SharedModel {
    /// The name to write in a pod's annotation.
    pub name: String,
    /// The source, with any secret in it removed.
    pub source: String,
    /// The model's groups that are open to this namespace.
    pub node_groups: Vec<String>,
    /// The revision that new pods get.
    pub revision: String,
    /// The size of the newest revision.
    pub size_bytes: i64,
    /// Whether the model's condition Ready is true.
    pub is_ready: bool,
    /// The reason of the model's condition Stalled, if that is true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled_with: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Display {
    /// The groups' names.
    pub groups: String,
    /// The shared models' names.
    pub models: String,
}
