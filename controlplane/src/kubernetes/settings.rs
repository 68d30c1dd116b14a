//! What the chart tells the control plane.

use std::time::Duration;

use k8s_openapi::api::core::v1::{EnvVar, LocalObjectReference, VolumeProjection};
use modelcache_manifest::{Error, ModelKey, Result};
use modelcache_origin::Credentials;
use serde::Deserialize;

use super::crds::group::{Daemon, Resources};

#[derive(Clone)]
pub struct Settings {
    /// Where the control plane and the daemons run.
    pub namespace: String,
    pub init_namespace: String,
    pub daemon: DaemonDefaults,
    pub webhook: WebhookSettings,
    pub compile_caches: CompileCacheSettings,
    /// The suffix of Services' full names, such as `cluster.local`.
    pub cluster_domain: String,
    /// The Hub for models whose Secret names none.
    pub hub_endpoint: Option<String>,
    /// The namespaces whose models may use the nodes' own cloud identity.
    pub instance_identity_for: Vec<String>,
    /// The region, tenant and authority for ServiceAccounts that name none.
    pub identity_defaults: Credentials,
    /// Whether a deleted group's files are removed from its nodes.
    pub purges_on_delete: bool,
    /// The public CAs followed by the chart's, if the chart has any. Writers need both in one file,
    /// since most tools take such a file for the complete list.
    pub ca_bundle: Option<Vec<u8>>,
}

impl Settings {
    /// The namespace of a model's Secret and ServiceAccount.
    pub fn credentials_namespace<'a>(&'a self, model: &'a ModelKey) -> &'a str {
        if model.is_cluster_wide() {
            &self.namespace
        } else {
            model.namespace.as_str()
        }
    }
}

/// The chart's `webhook` values, for the container that is added to pods.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WebhookSettings {
    pub image: Option<String>,
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
    pub resources: Option<Resources>,
}

impl WebhookSettings {
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|error| {
            Error::invalid(format!(
                "the chart's webhook values are malformed ({error}); fix them, and upgrade"
            ))
        })
    }
}

/// The chart's `compileCaches` values.
#[derive(Clone)]
pub struct CompileCacheSettings {
    /// The image from which pods get our program. The daemons' may be of an earlier release.
    pub image: String,
    pub keep_unused: Duration,
    pub max_per_namespace: usize,
}

/// The chart's `daemon` values.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonDefaults {
    #[serde(flatten)]
    pub daemon: Daemon,
    pub image_pull_secrets: Vec<LocalObjectReference>,
    /// Further variables for every daemon and writer.
    pub env: Vec<EnvVar>,
    /// The ConfigMap with further CAs.
    pub extra_cas: Option<VolumeProjection>,
    /// It is present if the daemons have a Hub endpoint.
    pub hub_endpoint: Option<HubEndpointSettings>,
    /// Why the values could not be parsed.
    #[serde(skip)]
    pub error: Option<Error>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct HubEndpointSettings {
    /// The daemons' variables for it, which writers do not get.
    pub env: Vec<EnvVar>,
}

impl DaemonDefaults {
    /// Malformed values become a condition of each group, and stop nothing that runs.
    pub fn parse(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_else(|error| {
            let message =
                format!("the chart's daemon values are malformed ({error}); fix them, and upgrade");
            Self {
                error: Some(Error::invalid(message)),
                ..Self::default()
            }
        })
    }
}
