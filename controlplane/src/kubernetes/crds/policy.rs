//! The ModelPolicy resource, with which an admin says which models some namespaces may have.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{CustomResource, ResourceExt, core::Selector};
use modelcache_manifest::{Error, Policy, Result, Signer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::common::ResourceCondition;
use crate::policy::scope::ScopedPolicy;

/// The rules, and the namespaces whose models must meet them. Every policy
/// that selects a namespace must hold.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "modelcache.dev",
    version = "v1alpha1",
    kind = "ModelPolicy",
    status = "ModelPolicyStatus",
    category = "modelcache"
)]
#[kube(doc = "Which sources, files and signers the models of some namespaces may have.")]
#[kube(printcolumn = r#"{"name": "Action", "type": "string", "jsonPath": ".spec.action"}"#)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].message"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct ModelPolicySpec {
    /// Selects the namespaces. Without it, the policy is for all of them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "!has(self.matchExpressions) || self.matchExpressions.all(it, \
            has(it.values) && it.values.size() > 0 \
            ? it.operator == 'In' || it.operator == 'NotIn' \
            : it.operator == 'Exists' || it.operator == 'DoesNotExist')",
        "message": "an operator is In or NotIn with values, or Exists or DoesNotExist without",
    }]))]
    pub namespace_selector: Option<LabelSelector>,
    #[serde(flatten)]
    pub rules: PolicyRules,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PolicyRules {
    /// Enforce keeps a revision that breaks a rule from nodes and from new pods.
    /// Warn only sets the model's condition PolicyViolated.
    #[serde(default)]
    pub action: PolicyAction,
    /// Patterns such as hf://Qwen/*, of which a model's source must match one.
    /// Without this field, every source is allowed. An empty list allows none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024))]
    pub allowed_sources: Option<Vec<String>>,
    /// Patterns such as *.bin. A model that has such a file is refused, until
    /// its own filters exclude that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub denied_files: Vec<String>,
    /// One of these must have signed the model. Without this field, no signature
    /// is needed. An empty list accepts none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub signers: Option<Vec<PolicySigner>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum PolicyAction {
    #[default]
    Enforce,
    Warn,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.publicKey) != has(self.rootCertificate) \
        && has(self.rootCertificate) == has(self.identity)",
    "message": "give either publicKey, or both rootCertificate and identity",
}]))]
#[serde(rename_all = "camelCase")]
pub struct PolicySigner {
    /// The name by which a model's status calls the signer.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
    /// An ECDSA key on P-256, P-384 or P-521, in PEM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_key: Option<String>,
    /// The authority that has issued the signer's certificate, in PEM. It may be
    /// several certificates, each of which is trusted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root_certificate: Option<String>,
    /// An email address, DNS name or URI that the signer's certificate must have
    /// as an alternative name. If it has no such names, its common name counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<String>,
}

/// Whether the rules are well formed. Violations are in the models' conditions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ModelPolicyStatus {
    /// The metadata.generation that this status describes.
    pub observed_generation: i64,
    /// The types are Ready and Stalled.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<ResourceCondition>,
}

impl PolicyRules {
    pub fn policy(&self, name: String) -> Policy {
        let signer = |signer: &PolicySigner| Signer {
            name: signer.name.clone(),
            public_key: signer.public_key.clone(),
            root_certificate: signer.root_certificate.clone(),
            identity: signer.identity.clone(),
        };
        Policy {
            name,
            only_warns: self.action == PolicyAction::Warn,
            allowed_sources: self.allowed_sources.clone(),
            denied_files: self.denied_files.clone(),
            signers: self
                .signers
                .as_ref()
                .map(|all| all.iter().map(signer).collect()),
        }
    }
}

impl ModelPolicySpec {
    fn selector(&self) -> Result<Selector> {
        let selector = self.namespace_selector.clone().unwrap_or_default();
        Selector::try_from(selector).map_err(|error| {
            Error::invalid(format!("namespaceSelector: {error}; fix that selector"))
        })
    }
}

impl ModelPolicy {
    pub fn check(&self) -> Result<()> {
        self.spec.selector()?;
        self.spec.rules.policy(self.name_any()).check()
    }

    /// A malformed selector selects every namespace.
    pub fn scoped(&self) -> ScopedPolicy {
        ScopedPolicy {
            policy: Arc::new(self.spec.rules.policy(self.name_any())),
            namespaces: self.spec.selector().unwrap_or_default(),
        }
    }
}
