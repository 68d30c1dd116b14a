//! The objects that follow from which nodes and models exist: node records, CA bundles and stored manifests.

use std::collections::{BTreeSet, HashMap, HashSet};

use kube::ResourceExt;
use serde_json::json;

use super::{Step, World, drift, is_deleted, objects::metadata};
use crate::kubernetes::{
    names::{CA, CA_KEY, MANAGED_BY, MODEL_UID, PRODUCT},
    watches::{label, named},
};

pub fn node_records(world: &World) -> Vec<Step> {
    let records = &world.cluster.cache_nodes;
    let wanted = world.fleet.seats.iter().filter_map(|(name, seat)| {
        let spec = json!({ "group": seat.group.name_any(), "nodeUid": seat.node.uid() });
        match named(records, name) {
            // Another machine's or group's status must not pass for this one's.
            Some(record) if json!(record.spec) != spec => Step::delete(record),
            record => {
                drift::apply(json!({ "metadata": metadata(seat.group, "node", None, name), "spec": spec }), record)
            }
        }
    });
    let unwanted = records.iter().filter(|record| !world.fleet.seats.contains_key(&record.name_any()));
    wanted.chain(unwanted.filter_map(|record| Step::delete(&**record))).collect()
}

/// Our own namespace has the CA, and so has each with a model.
pub fn bundles(world: &World, bundle: &str) -> Vec<Step> {
    let is_open = |namespace: &String| named(&world.cluster.namespaces, namespace).is_some_and(|it| !is_deleted(it));
    let with_models = world.cluster.models.iter().filter_map(|model| model.namespace());
    let namespaces: BTreeSet<_> = with_models.chain([world.settings.namespace.clone()]).filter(is_open).collect();
    let mut existing: HashMap<_, _> =
        world.cluster.bundles.iter().map(|it| (it.namespace().unwrap_or_default(), &**it)).collect();
    let wanted = namespaces.iter().filter_map(|namespace| {
        let metadata = json!({ "name": CA, "namespace": namespace, "labels": { MANAGED_BY: PRODUCT } });
        drift::apply(json!({ "metadata": metadata, "data": { CA_KEY: bundle } }), existing.remove(namespace))
    });
    let mut steps: Vec<_> = wanted.collect();
    steps.extend(existing.into_values().filter(|it| label(*it, MANAGED_BY) == Some(PRODUCT)).filter_map(Step::delete));
    steps
}

/// An owner reference cannot reach across namespaces, so we remove a deleted model's manifests ourselves.
pub fn manifests(world: &World) -> Vec<Step> {
    let models: HashSet<_> = world.cluster.models.iter().filter_map(|model| model.metadata.uid.as_deref()).collect();
    let orphans =
        world.cluster.manifests.iter().filter(|it| label(&***it, MODEL_UID).is_some_and(|uid| !models.contains(uid)));
    orphans.filter_map(|manifest| Step::delete(&**manifest)).collect()
}
