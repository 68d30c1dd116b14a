//! The types and rules that several resources share.

use std::fmt;

use kube::core::Rule;
use modelcache_manifest::Traffic;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::Condition;

pub const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";

pub fn name_rule() -> Rule {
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
        given
            .as_ref()
            .map(Self::to_string)
            .filter(|text| !text.is_empty())
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_str() {
            Some(text) => f.write_str(text.trim()),
            None => self.0.fmt(f),
        }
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

pub fn traffic(origin_bytes: Option<i64>, peer_bytes: Option<i64>) -> Traffic {
    Traffic {
        origin_bytes: origin_bytes.unwrap_or(0) as u64,
        peer_bytes: peer_bytes.unwrap_or(0) as u64,
    }
}

pub fn write_conditions(conditions: &[Condition], generation: i64) -> Vec<ResourceCondition> {
    let write = |it: &Condition| ResourceCondition {
        r#type: it.type_.clone(),
        status: if it.is_true { "True" } else { "False" }.into(),
        reason: it.reason.clone(),
        message: it.message.clone(),
        last_transition_time: it.last_transition_time.clone(),
        observed_generation: generation,
    };
    conditions.iter().map(write).collect()
}

pub fn read_conditions(conditions: &[ResourceCondition]) -> Vec<Condition> {
    let read = |it: &ResourceCondition| Condition {
        type_: it.r#type.clone(),
        is_true: it.status == "True",
        reason: it.reason.clone(),
        message: it.message.clone(),
        last_transition_time: it.last_transition_time.clone(),
    };
    conditions.iter().map(read).collect()
}
