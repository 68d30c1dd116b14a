//! The resources of `modelcache.dev/v1alpha1`. Their doc comments are what `kubectl explain` shows.
//!
//! The types are lenient on purpose: one object that failed to parse would end the watch of all.

pub mod group;
pub mod lean;
pub mod model;
pub mod node;
pub mod reader;
pub mod rollout;
pub mod writer;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON,
};
use kube::{CustomResourceExt, core::Rule};
use modelcache_manifest::Traffic;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::Condition;

pub const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";

fn name_rule() -> Rule {
    Rule::new("self.metadata.name.size() <= 63 && !self.metadata.name.contains('.')")
        .message("the name must be a DNS label: at most 63 characters, and no dot")
}

/// One aspect of an object's state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResourceCondition {
    /// The aspect, such as Ready.
    pub r#type: String,
    /// True or False.
    pub status: String,
    /// The cause, as one word for programs.
    pub reason: String,
    /// The cause and the remedy, for people.
    pub message: String,
    /// When the status last changed.
    pub last_transition_time: String,
    /// The generation that it describes.
    #[serde(default)]
    pub observed_generation: i64,
}

/// How many nodes are ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeCounts {
    /// Of the desired nodes, those that are ready.
    pub ready: i64,
    /// The live nodes that belong here.
    pub desired: i64,
}

/// A size or an amount, written as a string or as any number, such as `cpu: 0.5`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Scalar(serde_json::Value);

impl Scalar {
    /// An empty string counts as omitted.
    pub fn text(given: &Option<Self>) -> Option<String> {
        let value = &given.as_ref()?.0;
        Some(
            value
                .as_str()
                .map_or_else(|| value.to_string(), |text| text.trim().into()),
        )
        .filter(|text| !text.is_empty())
    }
}

impl JsonSchema for Scalar {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Scalar".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "x-kubernetes-preserve-unknown-fields": true })
    }
}

fn traffic(origin_bytes: Option<i64>, peer_bytes: Option<i64>) -> Traffic {
    Traffic {
        origin_bytes: origin_bytes.unwrap_or(0) as u64,
        peer_bytes: peer_bytes.unwrap_or(0) as u64,
    }
}

pub fn write_conditions(conditions: &[Condition], generation: i64) -> Vec<ResourceCondition> {
    let write = |it: &Condition| ResourceCondition {
        r#type: it.kind.clone(),
        status: if it.holds { "True" } else { "False" }.into(),
        reason: it.reason.clone(),
        message: it.message.clone(),
        last_transition_time: it.since.clone(),
        observed_generation: generation,
    };
    conditions.iter().map(write).collect()
}

pub fn read_conditions(conditions: &[ResourceCondition]) -> Vec<Condition> {
    let read = |it: &ResourceCondition| Condition {
        kind: it.r#type.clone(),
        holds: it.status == "True",
        reason: it.reason.clone(),
        message: it.message.clone(),
        since: it.last_transition_time.clone(),
    };
    conditions.iter().map(read).collect()
}

pub fn definitions() -> [CustomResourceDefinition; 5] {
    let model = model::CachedModel::crd();
    let mut cluster_model = model::ClusterCachedModel::crd();
    cluster_model.spec.versions[0]
        .additional_printer_columns
        .clone_from(&model.spec.versions[0].additional_printer_columns);
    let mut all = [
        group::CacheNodeGroup::crd(),
        model,
        cluster_model,
        node::CacheNode::crd(),
        writer::CacheWriter::crd(),
    ];
    let schemas = all
        .iter_mut()
        .flat_map(|crd| &mut crd.spec.versions)
        .filter_map(|it| it.schema.as_mut());
    for status in schemas.filter_map(|it| {
        it.open_api_v3_schema
            .as_mut()?
            .properties
            .as_mut()?
            .get_mut("status")
    }) {
        // Else kstatus, and so Helm and Flux, would take an object that we have not seen yet for ready.
        status.default = Some(JSON(serde_json::json!({ "observedGeneration": -1 })));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_charts_definitions_are_those_of_the_types() {
        for crd in definitions() {
            let path = format!(
                "{}/../charts/modelcache/crds/{}.yaml",
                env!("CARGO_MANIFEST_DIR"),
                crd.spec.names.plural
            );
            let yaml = serde_saphyr::to_string(&crd).unwrap();
            let generated = format!(
                "# Generated from controlplane/src/kubernetes/resources. Do not edit.\n{yaml}"
            );
            if std::env::var_os("UPDATE_CRDS").is_some() {
                std::fs::write(&path, &generated).unwrap();
            }
            assert!(
                std::fs::read_to_string(&path).unwrap() == generated,
                "{path} is stale; run UPDATE_CRDS=1 tests/run charts"
            );
        }
    }
}
