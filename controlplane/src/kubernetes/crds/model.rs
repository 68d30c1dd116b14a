//! The CachedModel and ClusterCachedModel resources, and their conversions to the engine's types.

use std::{collections::BTreeMap, time::SystemTime};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    CustomResource,
    api::ObjectMeta,
    core::{Rule, Selector, SelectorExt},
};
use modelcache_manifest::{Collection, Error, ModelKey, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    common::{DNS_LABEL, name_rule},
    model_status::CachedModelStatus,
};
use crate::{
    kubernetes::names::REFRESH,
    model::{Model, Spec, Status, Unreadable},
    policy::status,
};

/// Which model to cache, and on which nodes. A branch or tag in the source is
/// resolved only once. It is resolved again when the source or the filters
/// (include and exclude) change, or when the annotation modelcache.dev/refresh
/// gets a new value.
#[derive(Clone, Debug, Default, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "modelcache.dev",
    version = "v1alpha1",
    kind = "CachedModel",
    status = "CachedModelStatus",
    namespaced
)]
#[kube(
    shortname = "cmodel",
    category = "modelcache",
    doc = "A model that is kept, verified, on every node of some groups."
)]
#[kube(validation = name_rule())]
#[kube(validation = member_rule())]
#[kube(printcolumn = r#"{"name": "Revision", "type": "string", "jsonPath": ".status.revision"}"#)]
#[kube(printcolumn = r#"{"name": "Size", "type": "string", "jsonPath": ".status.display.size"}"#)]
#[kube(printcolumn = r#"{"name": "Nodes", "type": "string", "jsonPath": ".status.display.nodes"}"#)]
#[kube(
    printcolumn = r#"{"name": "Claims", "type": "string", "jsonPath": ".status.display.claims"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Status", "type": "string", "jsonPath": ".status.display.summary"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Source", "type": "string", "jsonPath": ".status.display.source", "priority": 1}"#
)]
#[kube(
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.display.message", "priority": 1}"#
)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct CachedModelSpec {
    /// Where to download the model from. It is one of: hf://owner/model, with an
    /// optional /path and @revision; an s3://, gs://, az:// or oci:// URI; the
    /// http(s) URL of a single file; pvc://claim/path; or push://name, for what
    /// `modelcache push` sends.
    #[schemars(length(min = 1, max = 8192))]
    pub source: String,
    /// The CacheNodeGroups whose nodes should hold the model.
    #[schemars(length(min = 1, max = 64), inner(length(max = 63), regex(pattern = DNS_LABEL)))]
    pub node_groups: Vec<String>,
    /// Download only the files that match one of these globs. They are interpreted
    /// as in `hf download`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub include: Vec<String>,
    /// Leave out files that match one of these globs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub exclude: Vec<String>,
    /// The SHA-256 that the file must have, for a model of which exactly one file
    /// is selected.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 128), extend("x-kubernetes-validations" = [{
        "rule": "self.trim().matches('^((sha256:)?[0-9a-fA-F]{64})?$')",
        "message": "give the 64 hex digits from sha256sum",
    }]))]
    pub sha256: String,
    /// If true, the source is a single tar or zip archive, and the model consists
    /// of the files in it. In that case include and exclude apply to those files,
    /// and sha256 applies to the archive.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unpack: bool,
    /// A Secret that holds the credentials and the endpoint for the source. Its
    /// keys are named like the usual environment variables, such as HF_TOKEN. It
    /// must be in the model's namespace or, for a ClusterCachedModel, in the
    /// namespace where modelcache is installed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,
    /// A ServiceAccount whose cloud identity is used to read the source. It must be
    /// in the model's namespace or, for a ClusterCachedModel, in the namespace
    /// where modelcache is installed. A Role in that namespace must allow
    /// modelcache to get the ServiceAccount and to create tokens for it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(
        length(max = 253),
        regex(pattern = "^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$")
    )]
    pub service_account_name: String,
    /// The name of a CacheWriter whose Job downloads the source. With a writer, the
    /// source may have any URI scheme.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(
        length(max = 63),
        regex(pattern = "^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$")
    )]
    pub writer: String,
    /// How many nodes of each group download the model ahead of time. By default,
    /// all of them do. Any other node downloads the model when a pod that uses it
    /// is scheduled there.
    #[serde(skip_serializing_if = "Option::is_none")]
    // The field is wider than its schema, because the API server accepts any 64-bit number.
    #[schemars(with = "Option<i32>", range(min = 0))]
    pub copies: Option<i64>,
    /// A model with a higher priority is downloaded first, and gets the node's
    /// bandwidth. A model that a pod waits for comes before all others. The
    /// default is 0, and it may be negative.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>")]
    pub priority: Option<i64>,
    /// A revision or commit that the model has had, or at least 7 digits of one. It
    /// is served in place of what the source resolves to now. status.earlierRevisions
    /// lists the choices.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 128), extend("x-kubernetes-validations" = [{
        "rule": "self.trim().matches('^([0-9a-fA-F]{7,64})?$')",
        "message": "give 7 or more hex digits of a revision or commit; a branch or tag belongs in the source",
    }]))]
    pub revision: String,
    /// How many replaced revisions stay on the nodes that have them. Those are evicted
    /// only when the cache is full. The default is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 0, max = 10))]
    pub keep_revisions: Option<i64>,
    /// The percentage of a group's nodes that must have a new revision before it
    /// serves in that group, rounded down to whole nodes. Only nodes that fail are
    /// left behind, and cordoned nodes do not count. The default is 90.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i32>", range(min = 1, max = 100))]
    pub promotion_threshold: Option<i64>,
    /// The owner/model by which Hugging Face clients in a pod find the model,
    /// whatever its source is.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(
        length(max = 193),
        regex(pattern = "^(([-._a-zA-Z0-9]+/)?[-._a-zA-Z0-9]+)?$")
    )]
    pub hub_name: String,
    /// A folder that the model shares with others of its namespace and group, in
    /// place of a claim of its own. It appears there under its name, and changes
    /// while pods run. A ClusterCachedModel cannot have one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(
        length(max = 52),
        regex(pattern = "^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$")
    )]
    pub collection: String,
}

/// Which model to cache, on which nodes, and which namespaces may use it.
#[derive(Clone, Debug, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "modelcache.dev",
    version = "v1alpha1",
    kind = "ClusterCachedModel",
    status = "CachedModelStatus"
)]
#[kube(
    shortname = "ccmodel",
    category = "modelcache",
    doc = "An admin's model, for the pods of many namespaces."
)]
#[kube(validation = name_rule())]
#[serde(rename_all = "camelCase")]
pub struct ClusterCachedModelSpec {
    #[serde(flatten)]
    pub model: CachedModelSpec,
    /// Selects the namespaces that get PersistentVolumeClaims for the model. An
    /// empty selector matches all namespaces. A namespace that has a CachedModel of
    /// the same name gets that model instead.
    pub namespace_selector: LabelSelector,
}

/// A borrowed view of a CachedModel or a ClusterCachedModel.
#[derive(Clone, Copy)]
pub struct AnyModel<'a> {
    pub metadata: &'a ObjectMeta,
    pub spec: &'a CachedModelSpec,
    pub status: Option<&'a CachedModelStatus>,
    /// Only a ClusterCachedModel has a selector.
    pub namespace_selector: Option<&'a LabelSelector>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
}

impl From<Spec> for CachedModelSpec {
    fn from(spec: Spec) -> Self {
        let Spec {
            source,
            node_groups,
            include,
            exclude,
            sha256,
            secret,
            service_account,
            copies,
            writer,
            unpack,
            priority,
            revision,
            keep_revisions,
            promotion_threshold,
            hub_name,
            collection,
        } = spec;
        let secret_ref = secret.map(|name| SecretRef { name });
        let copies = copies.map(|copies| i64::from(copies).min(i32::MAX.into()));

        Self {
            source,
            node_groups,
            include,
            exclude,
            sha256,
            unpack,
            secret_ref,
            service_account_name: service_account.unwrap_or_default(),
            writer: writer.unwrap_or_default(),
            copies,
            priority: priority.map(i64::from),
            revision: revision.unwrap_or_default(),
            keep_revisions: keep_revisions.map(i64::from),
            promotion_threshold: promotion_threshold.map(i64::from),
            hub_name: hub_name.unwrap_or_default(),
            collection: collection.unwrap_or_default(),
        }
    }
}

impl CachedModel {
    /// The key that the claims of its collection are named after.
    pub fn collection_key(&self) -> Option<ModelKey> {
        let name = Some(&self.spec.collection).filter(|name| !name.is_empty())?;
        let namespace = self.metadata.namespace.as_ref()?.parse().ok()?;
        Some(name.parse::<Collection>().ok()?.key_in(&namespace))
    }

    pub fn any(&self) -> AnyModel<'_> {
        AnyModel {
            metadata: &self.metadata,
            spec: &self.spec,
            status: self.status.as_ref(),
            namespace_selector: None,
        }
    }
}

impl ClusterCachedModel {
    pub fn any(&self) -> AnyModel<'_> {
        AnyModel {
            metadata: &self.metadata,
            spec: &self.spec.model,
            status: self.status.as_ref(),
            namespace_selector: Some(&self.spec.namespace_selector),
        }
    }
}

impl AnyModel<'_> {
    /// Converts the object to the engine's form.
    pub fn model(self) -> Result<Model> {
        let CachedModelSpec {
            source,
            node_groups,
            include,
            exclude,
            sha256,
            unpack,
            secret_ref,
            service_account_name,
            writer,
            copies,
            priority,
            revision,
            keep_revisions,
            promotion_threshold,
            hub_name,
            collection,
        } = self.spec.clone();
        let ObjectMeta {
            namespace,
            name,
            uid,
            generation,
            annotations,
            ..
        } = self.metadata;

        let name = name.as_deref().unwrap_or_default();
        let key = match namespace {
            Some(namespace) => ModelKey::parse(namespace, name)?,
            None => ModelKey::of_cluster(name.parse()?),
        };
        let refresh = annotations
            .as_ref()
            .and_then(|annotations| annotations.get(REFRESH));

        Ok(Model {
            key,
            uid: uid.clone().unwrap_or_default(),
            generation: generation.unwrap_or(0),
            spec: Spec {
                source,
                node_groups,
                include,
                exclude,
                sha256,
                unpack,
                secret: secret_ref.map(|secret| secret.name),
                service_account: non_empty(service_account_name),
                writer: non_empty(writer),
                copies: copies.map(saturating),
                priority: priority
                    .map(|level| level.clamp(i32::MIN.into(), i32::MAX.into()) as i32),
                revision: non_empty(revision.trim().into()),
                keep_revisions: keep_revisions.map(saturating),
                promotion_threshold: promotion_threshold.map(saturating),
                hub_name: non_empty(hub_name),
                collection: non_empty(collection),
            },
            refresh: refresh.cloned().unwrap_or_default(),
        })
    }

    /// Returns a function that tells from a namespace's labels whether a ClusterCachedModel selects
    /// that namespace. For a CachedModel, the function always returns false.
    pub fn selector(self) -> Result<impl Fn(&BTreeMap<String, String>) -> bool> {
        let selector = self
            .namespace_selector
            .cloned()
            .map(Selector::try_from)
            .transpose();
        let selector = selector.map_err(|error| {
            Error::invalid(format!("namespaceSelector: {error}; fix that selector"))
        })?;

        Ok(move |labels: &BTreeMap<String, String>| {
            selector
                .as_ref()
                .is_some_and(|selector| selector.matches(labels))
        })
    }

    /// Returns why the stored rollout cannot be read, or `None` if it can.
    pub fn unreadable(self) -> Option<Unreadable> {
        let status = self.status?;
        let cause = match &status.rollout {
            Some(rollout) => rollout.why_unusable(status.revision.as_ref())?,
            None => {
                let revision = status.revision.as_ref()?;
                format!("it is missing, though the revision {revision} serves")
            }
        };

        let revisions = status
            .revision
            .iter()
            .chain(&status.target_revision)
            .chain(&status.earlier_revisions);
        Some(Unreadable::new(
            "status.rollout",
            &cause,
            revisions.cloned().collect(),
        ))
    }

    /// Like [`Self::stored_status`], but never ready for a spec or a refresh that the control plane
    /// has not seen yet.
    pub fn current_status(self, model: &Model) -> Status {
        let stored = self.stored_status();
        let is_unresolved =
            stored.true_condition("Ready").is_some() && !stored.rollout.is_resolved_for(model);
        if stored.observed_generation == model.generation && !is_unresolved {
            return stored;
        }
        Status {
            conditions: status::unresolved(model, &stored, None, SystemTime::now()).conditions,
            ..stored
        }
    }

    /// Converts the object's status to the engine's form.
    ///
    /// If the rollout is [unreadable](Self::unreadable), the result is incomplete, and the caller
    /// must not resolve or store anything based on it.
    pub fn stored_status(self) -> Status {
        self.status.cloned().unwrap_or_default().into()
    }
}

fn saturating(number: i64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

fn non_empty(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

/// The API server refuses such a change, which would take the member away from running pods.
fn member_rule() -> Rule {
    Rule::new("!has(self.spec.collection) || !has(self.spec.copies)")
        .message("a collection's members are on every node of their groups; drop copies")
}
