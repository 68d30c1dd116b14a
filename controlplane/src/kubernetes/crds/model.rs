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
    model::{Model, Spec, Status, Unreadable},
};

/// The model, and where it should be. A branch or tag is resolved once. It moves when the source or the filters change, or when the annotation modelcache.dev/refresh gets a new value.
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
    /// hf://owner/model, with an optional /path and @revision; an s3://, gs://, az:// or oci:// URI; or the http(s) URL of one file.
    #[schemars(length(min = 1, max = 8192))]
    pub source: String,
    /// The CacheNodeGroups whose nodes should hold the model.
    #[schemars(length(min = 1, max = 64), inner(length(max = 63), regex(pattern = DNS_LABEL)))]
    pub node_groups: Vec<String>,
    /// Take only files that match one of these globs, as `hf download` reads them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub include: Vec<String>,
    /// Leave out files that match one of these globs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub exclude: Vec<String>,
    /// The digest that the one selected file must have.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 128), extend("x-kubernetes-validations" = [{
        "rule": "self.trim().matches('^((sha256:)?[0-9a-fA-F]{64})?$')",
        "message": "give the 64 hex digits from sha256sum",
    }]))]
    pub sha256: String,
    /// The source is one tar or zip, and the model is what it holds. The filters then apply to those files, and sha256 to the archive.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unpack: bool,
    /// A Secret with the keys and the endpoint of the source, under the names of the usual variables. It is in the model's namespace, or for a ClusterCachedModel in modelcache's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,
    /// A ServiceAccount of the same namespace as the Secret, whose cloud identity reads the source. A Role there must lend it to modelcache.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(
        length(max = 253),
        regex(pattern = "^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$")
    )]
    pub service_account_name: String,
    /// A CacheWriter whose Job fetches the source, which may then have any scheme.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(
        length(max = 63),
        regex(pattern = "^([a-z0-9]([-a-z0-9]*[a-z0-9])?)?$")
    )]
    pub writer: String,
    /// How many nodes of each group fetch the model ahead of need. All, by default. Any other node fetches it when a pod lands there.
    #[serde(skip_serializing_if = "Option::is_none")]
    // The API server lets any 64-bit number through.
    #[schemars(with = "Option<i32>", range(min = 0))]
    pub copies: Option<i64>,
}

/// The model, where it should be, and who may use it.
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
    /// The namespaces that get claims. Empty means all. One that has a CachedModel of the same name gets that instead.
    pub namespace_selector: LabelSelector,
}

/// Either kind of model.
#[derive(Clone, Copy)]
pub struct AnyModel<'a> {
    pub metadata: &'a ObjectMeta,
    pub spec: &'a CachedModelSpec,
    pub status: Option<&'a CachedModelStatus>,
    /// Only a ClusterCachedModel has one.
    pub namespace_selector: Option<&'a LabelSelector>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SecretRef {
    /// The Secret's name.
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
}

/// What the control plane has decided and seen.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CachedModelStatus {
    /// The generation that this status describes.
    pub observed_generation: Option<i64>,
    /// What new readers get.
    pub revision: Option<String>,
    /// What the spec resolved to. It replaces an earlier revision once every node has it.
    pub target_revision: Option<String>,
    /// The Hub's commit of the target revision.
    pub commit: Option<String>,
    /// The size of the target revision.
    pub size_bytes: Option<i64>,
    /// The number of its files.
    pub files: Option<i64>,
    /// Verified if the origin or the spec gave the digests, and Recorded if the first reader did.
    pub verification: Option<String>,
    /// How many of its files are checked against each kind of checksum, such as SHA-256, CRC32C or none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub checksums: BTreeMap<String, i64>,
    /// The live nodes of the model's groups, and those that have the target revision.
    pub nodes: Option<NodeCounts>,
    /// What the slowest node has of the target revision.
    pub slowest_bytes_done: Option<i64>,
    /// What the nodes have received of the target revision from the origin.
    pub origin_bytes: Option<i64>,
    /// What they have received of it from each other.
    pub peer_bytes: Option<i64>,
    /// The claims that pods can mount, one for each group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<String>,
    /// The nodes that were chosen, if the spec has copies.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holders: Vec<String>,
    /// The replaced revisions that pods can still ask for, the latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier_revisions: Vec<String>,
    /// What the condition Warning tells, in full. Then advice, such as that the weights come in two formats.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Ready, Resolved, Reconciling, Stalled, Degraded, OriginFallback and Warning.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<ResourceCondition>,
    /// The columns of `kubectl get`. Their wording may change.
    pub display: Option<Display>,
    /// The control plane's own record of the pinned revisions, as JSON.
    #[schemars(with = "Option<String>")]
    pub rollout: Option<StoredRollout>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Display {
    /// The source, without any secret.
    pub source: Option<String>,
    /// The size, for people.
    pub size: Option<String>,
    /// Ready and desired nodes.
    pub nodes: Option<String>,
    /// The slowest node's progress, or the reason that matters most now.
    pub summary: Option<String>,
}

impl From<Spec> for CachedModelSpec {
    fn from(
        Spec {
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
        }: Spec,
    ) -> Self {
        let secret_ref = secret.map(|name| SecretRef { name });
        let copies = copies.map(|it| i64::from(it).min(i32::MAX.into()));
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
        let spec = &self.spec.model;
        let namespace_selector = Some(&self.spec.namespace_selector);
        AnyModel {
            metadata: &self.metadata,
            spec,
            status: self.status.as_ref(),
            namespace_selector,
        }
    }
}

impl AnyModel<'_> {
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
        let secret = secret_ref.map(|it| it.name);
        Ok(Model {
            key: match namespace {
                Some(namespace) => ModelKey::parse(namespace, name)?,
                None => ModelKey::of_cluster(name.parse()?),
            },
            uid: uid.clone().unwrap_or_default(),
            generation: generation.unwrap_or(0),
            spec: Spec {
                source,
                node_groups,
                include,
                exclude,
                sha256,
                unpack,
                secret,
                service_account: Some(service_account_name).filter(|name| !name.is_empty()),
                writer: Some(writer).filter(|name| !name.is_empty()),
                copies: copies.map(|it| it.try_into().unwrap_or(u32::MAX)),
            },
            refresh: annotations
                .as_ref()
                .and_then(|it| it.get(REFRESH))
                .cloned()
                .unwrap_or_default(),
        })
    }

    /// What tells, from a namespace's labels, whether a ClusterCachedModel is for it.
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

    pub fn unreadable(self) -> Option<Unreadable> {
        let status = self.status?;
        let cause = match &status.rollout {
            Some(rollout) => rollout.flaw(status.revision.as_ref())?,
            None => format!(
                "it is missing, though the revision {} serves",
                status.revision.as_ref()?
            ),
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

    /// If the rollout is [unreadable](Self::unreadable), nothing may be resolved or stored on the strength of this.
    pub fn stored_status(self) -> Status {
        let status = self.status.cloned().unwrap_or_default();
        let nodes = status.nodes.unwrap_or_default();
        Status {
            observed_generation: status.observed_generation.unwrap_or(0),
            rollout: status
                .rollout
                .and_then(|stored| stored.parse())
                .unwrap_or_default(),
            ready_nodes: nodes.ready as u32,
            desired_nodes: nodes.desired as u32,
            slowest_bytes_done: status.slowest_bytes_done.unwrap_or(0) as u64,
            traffic: traffic(status.origin_bytes, status.peer_bytes),
            holders: status
                .holders
                .iter()
                .filter_map(|name| name.parse().ok())
                .collect(),
            claims: status.claims,
            conditions: read_conditions(&status.conditions),
        }
    }
}

impl CachedModelStatus {
    pub fn new(model: &Model, status: &Status) -> Self {
        let target = status.rollout.target();
        let display = Display {
            source: model
                .spec
                .request()
                .ok()
                .map(|request| request.source.to_string()),
            size: target.map(|it| human(it.bytes)),
            nodes: Some(format!("{}/{}", status.ready_nodes, status.desired_nodes)),
            summary: summary(status),
        };
        Self {
            observed_generation: Some(status.observed_generation),
            revision: status.rollout.serving.as_ref().map(|it| it.pin.revision()),
            target_revision: target.map(|it| it.pin.revision()),
            commit: target.and_then(|it| it.commit.clone()),
            size_bytes: target.map(|it| it.bytes as i64),
            files: target.map(|it| it.files.into()),
            verification: target.map(|it| it.verification.to_string()),
            checksums: target
                .iter()
                .flat_map(|it| &it.checksums)
                .map(|(kind, files)| (kind.clone(), (*files).into()))
                .collect(),
            nodes: Some(NodeCounts {
                ready: status.ready_nodes.into(),
                desired: status.desired_nodes.into(),
            }),
            slowest_bytes_done: Some(status.slowest_bytes_done as i64),
            origin_bytes: Some(status.traffic.origin_bytes as i64),
            peer_bytes: Some(status.traffic.peer_bytes as i64),
            claims: status.claims.clone(),
            holders: status.holders.iter().map(ToString::to_string).collect(),
            earlier_revisions: status
                .rollout
                .earlier
                .iter()
                .map(|it| it.pin.revision())
                .collect(),
            warnings: status
                .rollout
                .all_warnings(&model.spec)
                .into_iter()
                .map(|it| it.message)
                .collect(),
            conditions: write_conditions(&status.conditions, status.observed_generation),
            display: Some(display),
            rollout: Some(StoredRollout::new(&status.rollout)),
        }
    }
}

fn summary(status: &Status) -> Option<String> {
    let trouble = ["Stalled", "Degraded"]
        .into_iter()
        .filter_map(|kind| status.condition(kind))
        .find(|it| it.is_true);
    let is_ready = status.condition("Ready").is_some_and(|ready| ready.is_true);
    let warning = status
        .condition("Warning")
        .filter(|warning| warning.is_true && is_ready);
    let reason = &trouble.or(warning).or(status.condition("Ready"))?.reason;
    let percent =
        |total| (u128::from(status.slowest_bytes_done) * 100).checked_div(u128::from(total));
    match status
        .rollout
        .target()
        .and_then(|target| percent(target.bytes))
    {
        Some(percent) if reason == "Fetching" || reason == "Filling" => {
            Some(format!("{reason}, slowest {percent}%"))
        }
        _ => Some(reason.clone()),
    }
}
