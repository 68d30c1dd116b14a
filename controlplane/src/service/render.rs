//! Converts between the engine's types and the messages of `modelcache.v1`.

use std::{collections::BTreeMap, sync::Arc};

use modelcache_manifest::{ModelKey, NodeName, Revision};
use modelcache_proto::v1;

use crate::{
    engine::{entry::ModelSnapshot, nodes::Node},
    model::{GroupStatus, Model, Spec, Status},
};

pub fn spec(spec: Option<v1::ModelSpec>) -> Spec {
    let v1::ModelSpec {
        source,
        node_groups,
        include,
        exclude,
        sha256,
        secret_ref,
        copies,
        service_account_name,
        writer,
        unpack,
        priority,
        revision,
        keep_revisions,
        promotion_threshold,
        hub_name,
        collection,
    } = spec.unwrap_or_default();
    Spec {
        source,
        node_groups,
        include,
        exclude,
        sha256,
        secret: secret_ref.and_then(|secret| non_empty(secret.name)),
        copies,
        unpack,
        service_account: non_empty(service_account_name),
        writer: non_empty(writer),
        priority: (priority != 0).then_some(priority),
        revision: non_empty(revision),
        hub_name: non_empty(hub_name),
        collection: non_empty(collection),
        keep_revisions,
        promotion_threshold,
    }
}

/// Protobuf represents an absent string as an empty one.
fn non_empty(name: String) -> Option<String> {
    if name.is_empty() { None } else { Some(name) }
}

pub fn model(snapshot: &ModelSnapshot) -> v1::Model {
    model_with_status(&snapshot.model, &snapshot.status)
}

pub fn model_with_status(model: &Model, model_status: &Status) -> v1::Model {
    let Spec {
        node_groups,
        include,
        exclude,
        sha256,
        secret,
        copies,
        service_account,
        writer,
        unpack,
        priority,
        revision,
        keep_revisions,
        promotion_threshold,
        hub_name,
        collection,
        ..
    } = model.spec.clone();
    // The spec's own source is not shown, since it may be a signed URL.
    let source = model.spec.identity().source;
    let secret_ref = secret.map(|name| v1::SecretRef { name });
    v1::Model {
        namespace: model.key.namespace.to_string(),
        name: model.key.name.to_string(),
        generation: model.generation,
        spec: Some(v1::ModelSpec {
            source,
            node_groups,
            include,
            exclude,
            sha256,
            secret_ref,
            copies,
            service_account_name: service_account.unwrap_or_default(),
            writer: writer.unwrap_or_default(),
            unpack,
            priority: priority.unwrap_or(0),
            revision: revision.unwrap_or_default(),
            hub_name: hub_name.unwrap_or_default(),
            collection: collection.unwrap_or_default(),
            keep_revisions,
            promotion_threshold,
        }),
        status: Some(status(model_status, &model.spec)),
    }
}

fn status(status: &Status, spec: &Spec) -> v1::ModelStatus {
    let conditions = status.conditions.iter().map(|condition| v1::Condition {
        r#type: condition.type_.clone(),
        status: if condition.is_true { "True" } else { "False" }.into(),
        reason: condition.reason.clone(),
        message: condition.message.clone(),
        last_transition_time: condition.last_transition_time.clone(),
        observed_generation: status.observed_generation,
    });
    let warnings = status.rollout.all_warnings(spec);
    let serving = status.rollout.serving.as_ref();
    let target = status.rollout.target();
    v1::ModelStatus {
        observed_generation: status.observed_generation,
        revision: revision_name(serving),
        target_revision: revision_name(target),
        commit: target
            .and_then(|target| target.commit.clone())
            .unwrap_or_default(),
        size_bytes: target.map_or(0, |target| target.bytes),
        files: target.map_or(0, |target| target.files),
        verification: target
            .map(|target| target.verification.to_string())
            .unwrap_or_default(),
        nodes: Some(v1::NodeCounts {
            ready: status.ready_nodes,
            desired: status.desired_nodes,
        }),
        conditions: conditions.collect(),
        slowest_bytes_done: status.slowest_bytes_done,
        origin_bytes: status.traffic.origin_bytes,
        peer_bytes: status.traffic.peer_bytes,
        claims: status.claims.clone(),
        holders: status.holders.iter().map(ToString::to_string).collect(),
        warnings: warnings
            .into_iter()
            .map(|warning| warning.message)
            .collect(),
        signers: status.rollout.signers(),
        checksums: target
            .into_iter()
            .flat_map(|target| target.checksums.clone())
            .collect(),
        groups: status.groups.iter().map(group_status).collect(),
        slowest: status.slowest.as_ref().map(|slowest| v1::SlowestNode {
            node: slowest.node.to_string(),
            bytes_per_second: slowest.bytes_per_second,
            seconds_left: slowest.seconds_left,
        }),
    }
}

fn group_status(group: &GroupStatus) -> v1::GroupStatus {
    v1::GroupStatus {
        name: group.name.to_string(),
        revision: group.revision.clone(),
        nodes: Some(v1::NodeCounts {
            ready: group.ready_nodes,
            desired: group.desired_nodes,
        }),
        behind: group.behind.iter().map(ToString::to_string).collect(),
    }
}

fn revision_name(revision: Option<&Revision>) -> String {
    revision
        .map(|revision| revision.pin.revision())
        .unwrap_or_default()
}

/// Describes a node with its replicas of `models`. A replica of an unknown revision is left out.
pub fn node(
    name: &NodeName,
    node: &Node,
    models: &BTreeMap<ModelKey, Arc<ModelSnapshot>>,
) -> v1::Node {
    let mut node_models = Vec::new();
    for replica in node.replicas.all() {
        if let Some(snapshot) = models.get(&replica.key)
            && let Some(revision) = snapshot.status.rollout.revision(replica.pin)
        {
            node_models.push(v1::NodeModel::new(revision, replica));
        }
    }
    v1::Node {
        name: name.to_string(),
        group: node.membership.group.to_string(),
        connected: node.silent_since.is_none(),
        total_bytes: node.capacity.total_bytes,
        free_bytes: node.capacity.free_bytes,
        models: node_models,
    }
}
