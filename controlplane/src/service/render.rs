//! Between the engine's types and `modelcache.v1`.

use std::{collections::BTreeMap, sync::Arc};

use modelcache_manifest::{ModelKey, NodeName};
use modelcache_proto::v1;

use crate::{
    engine::{entry::ModelSnapshot, nodes::Node},
    model::{Spec, Status},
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
    } = spec.unwrap_or_default();
    let secret = secret_ref.map(|it| it.name).filter(|name| !name.is_empty());
    Spec {
        source,
        node_groups,
        include,
        exclude,
        sha256,
        secret,
        copies,
        unpack,
        service_account: Some(service_account_name).filter(|name| !name.is_empty()),
        writer: Some(writer).filter(|name| !name.is_empty()),
    }
}

pub fn model(snapshot: &ModelSnapshot) -> v1::Model {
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
        ..
    } = snapshot.model.spec.clone();
    let source = snapshot.assignment.identity.source.clone();
    let secret_ref = secret.map(|name| v1::SecretRef { name });
    v1::Model {
        namespace: snapshot.model.key.namespace.to_string(),
        name: snapshot.model.key.name.to_string(),
        generation: snapshot.model.generation,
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
        }),
        status: Some(status(&snapshot.status, &snapshot.model.spec)),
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
    let target = status.rollout.target();
    v1::ModelStatus {
        observed_generation: status.observed_generation,
        revision: status
            .rollout
            .serving
            .as_ref()
            .map(|it| it.pin.revision())
            .unwrap_or_default(),
        target_revision: target.map(|it| it.pin.revision()).unwrap_or_default(),
        commit: target.and_then(|it| it.commit.clone()).unwrap_or_default(),
        size_bytes: target.map_or(0, |it| it.bytes),
        files: target.map_or(0, |it| it.files),
        verification: target
            .map(|it| it.verification.to_string())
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
        warnings: status
            .rollout
            .all_warnings(spec)
            .into_iter()
            .map(|it| it.message)
            .collect(),
        checksums: target
            .into_iter()
            .flat_map(|it| it.checksums.clone())
            .collect(),
    }
}

pub fn node(
    name: &NodeName,
    node: &Node,
    models: &BTreeMap<ModelKey, Arc<ModelSnapshot>>,
) -> v1::Node {
    let held = models.iter().flat_map(|(key, snapshot)| {
        let copies = node.replicas.get(key).into_iter().flatten();
        copies.filter_map(|copy| {
            Some(v1::NodeModel::new(
                snapshot.status.rollout.revision(copy.pin)?,
                copy,
            ))
        })
    });
    v1::Node {
        name: name.to_string(),
        group: node.membership.group.to_string(),
        connected: node.silent_since.is_none(),
        total_bytes: node.capacity.total_bytes,
        free_bytes: node.capacity.free_bytes,
        models: held.collect(),
    }
}
