//! The objects that follow from which nodes and models exist: node records and labels, and CA bundles.

use std::collections::{BTreeSet, HashMap};

use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration},
        core::v1::Node,
    },
};
use kube::ResourceExt;
use modelcache_manifest::ReplicaState;
use serde_json::{Map, Value, json};

use super::{Change, Step, World, drift, is_deleted, objects::metadata};
use crate::kubernetes::{
    names::{CA, CA_KEY, MANAGED_BY, PRODUCT, WARM, WEBHOOK_PATH, warm_label},
    watches::{label, named},
};

pub fn node_records(world: &World) -> Vec<Step> {
    let records = &world.cluster.cache_nodes;
    let wanted = world.fleet.seats.iter().filter_map(|(name, seat)| {
        let spec = json!({ "group": seat.group.name_any(), "nodeUid": seat.node.uid() });
        match named(records, name) {
            // Another machine's or group's status must not pass for this one's.
            Some(record) if json!(record.spec) != spec => Step::delete(record),
            record => drift::apply(
                json!({ "metadata": metadata(seat.group, "node", None, name), "spec": spec }),
                record,
            ),
        }
    });
    wanted.collect()
}

pub fn spare_node_records(world: &World) -> Vec<Step> {
    let spare = world
        .cluster
        .cache_nodes
        .iter()
        .filter(|record| !world.fleet.seats.contains_key(&record.name_any()));
    spare
        .filter_map(|record| Step::collect(&**record))
        .collect()
}

pub fn warm_labels(node: &Node, world: &World) -> Option<Step> {
    let copies = world
        .daemons
        .get(&node.name_any())
        .into_iter()
        .flat_map(|daemon| daemon.copies.values().flatten());
    let whole = copies.filter(|copy| copy.state == ReplicaState::Ready);
    let wanted: BTreeSet<_> = whole.map(|copy| warm_label(&copy.pin.revision())).collect();
    let present: BTreeSet<_> = node
        .labels()
        .keys()
        .filter(|key| key.starts_with(WARM))
        .cloned()
        .collect();
    let change = |key: &String| {
        (
            key.clone(),
            if wanted.contains(key) {
                json!("true")
            } else {
                Value::Null
            },
        )
    };
    let labels: Map<_, _> = wanted.symmetric_difference(&present).map(change).collect();
    (!labels.is_empty()).then(|| {
        Step::on(
            node,
            Change::Merge(json!({ "metadata": { "labels": labels } })),
        )
    })
}

/// The chart leaves the CA to us, and the path of the webhook for labelled pods. It may also have left both webhooks out.
pub fn webhooks(world: &World, bundle: &str) -> Vec<Step> {
    let complete = |live: &MutatingWebhookConfiguration| {
        let webhook = |it: &MutatingWebhook| {
            let mut client = json!({ "caBundle": ByteString(bundle.into()) });
            if live.name_any() == PRODUCT {
                // A path that is there stays, since replicas of release 0.1.0 answer at no other.
                let path = it
                    .client_config
                    .service
                    .as_ref()
                    .and_then(|service| service.path.as_deref());
                client["service"] = json!({ "path": path.unwrap_or(WEBHOOK_PATH) });
            }
            json!({ "name": it.name, "clientConfig": client })
        };
        let webhooks: Vec<_> = live.webhooks.iter().flatten().map(webhook).collect();
        drift::apply(
            json!({ "metadata": { "name": live.name_any() }, "webhooks": webhooks }),
            Some(live),
        )
    };
    world
        .cluster
        .webhooks
        .iter()
        .chain(&world.cluster.read_only_webhooks)
        .filter_map(|it| complete(it))
        .collect()
}

/// Our own namespace has the CA, and so has each with a model.
pub fn bundles(world: &World, bundle: &str) -> Vec<Step> {
    let is_open = |namespace: &String| {
        named(&world.cluster.namespaces, namespace).is_some_and(|it| !is_deleted(it))
    };
    let with_claims = world
        .cluster
        .reader_claims
        .iter()
        .filter_map(|claim| claim.namespace());
    let with_models = world
        .cluster
        .models
        .iter()
        .filter_map(|model| model.namespace())
        .chain(with_claims);
    let namespaces: BTreeSet<_> = with_models
        .chain([world.settings.namespace.clone()])
        .filter(is_open)
        .collect();
    let mut existing: HashMap<_, _> = world
        .cluster
        .bundles
        .iter()
        .map(|it| (it.namespace().unwrap_or_default(), &**it))
        .collect();
    let wanted = namespaces.iter().filter_map(|namespace| {
        let metadata =
            json!({ "name": CA, "namespace": namespace, "labels": { MANAGED_BY: PRODUCT } });
        drift::apply(
            json!({ "metadata": metadata, "data": { CA_KEY: bundle } }),
            existing.remove(namespace),
        )
    });
    let mut steps: Vec<_> = wanted.collect();
    steps.extend(
        existing
            .into_values()
            .filter(|it| label(*it, MANAGED_BY) == Some(PRODUCT))
            .filter_map(Step::collect),
    );
    steps
}
