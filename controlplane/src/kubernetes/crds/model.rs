//! The CachedModel and ClusterCachedModel resources, and their conversions to the engine's types.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    CustomResource,
    api::ObjectMeta,
    core::{Selector, SelectorExt},
};
use modelcache_manifest::{Error, ModelKey, Result, human};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    common::{
        DNS_LABEL, NodeCounts, ResourceCondition, name_rule, read_conditions, traffic,
        write_conditions,
    },
    rollout::StoredRollout,
};
use crate::{
    kubernetes::names::REFRESH,
    model::{Condition, Model, Spec, Status, Unreadable},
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
#[kube(printcolumn = r#"{"name": "Revision", "type": "string", "jsonPath": ".status.revision"}"#)]
#[kube(printcolumn = r#"{"name": "Size", "type": "string", "jsonPath": ".status.display.size"}"#)]
#[kube(printcolumn = r#"{"name": "Nodes", "type": "string", "jsonPath": ".status.display.nodes"}"#)]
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
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].message", "priority": 1}"#
)]
#[kube(
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct CachedModelSpec {
    /// Where to download the model from. It is one of: hf://owner/model, with an
    /// optional /path and @revision; an s3://, gs://, az:// or oci:// URI; or the
    /// http(s) URL of a single file.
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

/// The state of the model, as decided and observed by modelcache's control
/// plane.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CachedModelStatus {
    /// The metadata.generation that this status describes.
    pub observed_generation: Option<i64>,
    /// The revision that new pods and other new readers get. A revision is one
    /// exact version of the model's files.
    pub revision: Option<String>,
    /// The revision that the spec resolved to. It replaces an earlier revision once
    /// every node has it.
    pub target_revision: Option<String>,
    /// The Hugging Face Hub commit of the target revision.
    pub commit: Option<String>,
    /// The size of the target revision.
    pub size_bytes: Option<i64>,
    /// The number of files in the target revision.
    pub files: Option<i64>,
    /// Where the files' digests come from. Verified: the model's origin or the spec
    /// gave them. Recorded: they were recorded from the first download.
    pub verification: Option<String>,
    /// How many files of the target revision are checked against each kind of
    /// checksum, such as SHA-256, CRC32C or none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub checksums: BTreeMap<String, i64>,
    /// How many nodes of the model's groups should have the target revision
    /// (desired), and how many have it (ready). Only Nodes that are Ready in
    /// Kubernetes and are not being deleted count.
    pub nodes: Option<NodeCounts>,
    /// How many bytes of the target revision the slowest node has.
    pub slowest_bytes_done: Option<i64>,
    /// How many bytes of the target revision the nodes have downloaded from the
    /// model's origin.
    pub origin_bytes: Option<i64>,
    /// How many bytes of the target revision the nodes have downloaded from each
    /// other.
    pub peer_bytes: Option<i64>,
    /// The PersistentVolumeClaims through which pods can mount the model, one for
    /// each group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<String>,
    /// The nodes that were chosen to hold the model, if spec.copies is set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<String>,
    /// The replaced revisions that pods can still ask for, newest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_revisions: Vec<String>,
    /// The full text of what the condition Warning reports. It is followed by
    /// advice, for example that the weights come in two formats.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The model's conditions. The types are Ready, Resolved, Reconciling, Stalled,
    /// Degraded, OriginFallback, SlowNode and Warning.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<ResourceCondition>,
    /// The values of the columns of `kubectl get`. Their wording may change.
    pub display: Option<Display>,
    /// The control plane's internal record of the revisions that the source was
    /// resolved to, as JSON.
    #[schemars(with = "Option<String>")]
    pub rollout: Option<StoredRollout>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Display {
    /// The source, with any secret in it removed.
    pub source: Option<String>,
    /// The size, in human-readable form.
    pub size: Option<String>,
    /// The numbers of ready and of desired nodes, such as 2/3.
    pub nodes: Option<String>,
    /// The slowest node's progress, or the reason of the condition that currently
    /// matters most.
    pub summary: Option<String>,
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
        }
    }
}

impl CachedModel {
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
                copies: copies.map(|copies| copies.try_into().unwrap_or(u32::MAX)),
                priority: priority
                    .map(|level| level.clamp(i32::MIN.into(), i32::MAX.into()) as i32),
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

    /// Converts the object's status to the engine's form.
    ///
    /// If the rollout is [unreadable](Self::unreadable), the result is incomplete, and the caller
    /// must not resolve or store anything based on it.
    pub fn stored_status(self) -> Status {
        let status = self.status.cloned().unwrap_or_default();
        let nodes = status.nodes.unwrap_or_default();
        let rollout = status.rollout.and_then(|stored| stored.parse());
        let holders = status.holders.iter().filter_map(|name| name.parse().ok());

        Status {
            observed_generation: status.observed_generation.unwrap_or(0),
            rollout: rollout.unwrap_or_default(),
            ready_nodes: nodes.ready as u32,
            desired_nodes: nodes.desired as u32,
            slowest_bytes_done: status.slowest_bytes_done.unwrap_or(0) as u64,
            traffic: traffic(status.origin_bytes, status.peer_bytes),
            holders: holders.collect(),
            claims: status.claims,
            conditions: read_conditions(&status.conditions),
        }
    }
}

fn non_empty(text: String) -> Option<String> {
    if text.is_empty() { None } else { Some(text) }
}

impl CachedModelStatus {
    /// Converts the engine's status to the form in which the resource holds it.
    pub fn new(model: &Model, status: &Status) -> Self {
        let rollout = &status.rollout;
        let target = rollout.target();
        let request = model.spec.request().ok();
        let display = Display {
            source: request.map(|request| request.source.to_string()),
            size: target.map(|target| human(target.bytes)),
            nodes: Some(format!("{}/{}", status.ready_nodes, status.desired_nodes)),
            summary: summary(status),
        };
        let checksums = target
            .iter()
            .flat_map(|target| &target.checksums)
            .map(|(kind, files)| (kind.clone(), (*files).into()))
            .collect();
        let earlier_revisions = rollout
            .earlier
            .iter()
            .map(|earlier| earlier.pin.revision())
            .collect();
        let warnings = rollout
            .all_warnings(&model.spec)
            .into_iter()
            .map(|warning| warning.message)
            .collect();

        Self {
            observed_generation: Some(status.observed_generation),
            revision: rollout
                .serving
                .as_ref()
                .map(|serving| serving.pin.revision()),
            target_revision: target.map(|target| target.pin.revision()),
            commit: target.and_then(|target| target.commit.clone()),
            size_bytes: target.map(|target| target.bytes as i64),
            files: target.map(|target| target.files.into()),
            verification: target.map(|target| target.verification.to_string()),
            checksums,
            nodes: Some(NodeCounts {
                ready: status.ready_nodes.into(),
                desired: status.desired_nodes.into(),
            }),
            slowest_bytes_done: Some(status.slowest_bytes_done as i64),
            origin_bytes: Some(status.traffic.origin_bytes as i64),
            peer_bytes: Some(status.traffic.peer_bytes as i64),
            claims: status.claims.clone(),
            holders: status.holders.iter().map(ToString::to_string).collect(),
            earlier_revisions,
            warnings,
            conditions: write_conditions(&status.conditions, status.observed_generation),
            display: Some(display),
            rollout: Some(StoredRollout::new(rollout)),
        }
    }
}

/// Returns the text of the Status column of `kubectl get`.
fn summary(status: &Status) -> Option<String> {
    let reason = &most_important_condition(status)?.reason;
    let is_downloading = reason == "Fetching" || reason == "Filling";
    match slowest_percent(status) {
        Some(percent) if is_downloading => Some(format!("{reason}, slowest {percent}%")),
        _ => Some(reason.clone()),
    }
}

/// A failure comes first, then the warning of a ready model, and then the condition `Ready`.
fn most_important_condition(status: &Status) -> Option<&Condition> {
    let if_true = |kind: &str| status.condition(kind).filter(|condition| condition.is_true);
    if let Some(failure) = if_true("Stalled").or(if_true("Degraded")) {
        return Some(failure);
    }
    if if_true("Ready").is_some()
        && let Some(warning) = if_true("Warning")
    {
        return Some(warning);
    }
    status.condition("Ready")
}

/// Returns how much of the target revision the slowest node has. It is `None` if there is no target
/// revision, or if its size is zero.
fn slowest_percent(status: &Status) -> Option<u128> {
    let total = u128::from(status.rollout.target()?.bytes);
    let done = u128::from(status.slowest_bytes_done);
    (done * 100).checked_div(total)
}
