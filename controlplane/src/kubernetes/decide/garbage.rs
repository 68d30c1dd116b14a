//! What we made, and nothing owns any more. A namespace is never among it, whatever its labels.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use kube::{Resource, ResourceExt};

use super::{Step, World, is_deleted, tidy, writers};
use crate::kubernetes::{
    names::{self, COMPONENT, GROUP, MODEL_UID, PARTS, PIN},
    watches::{label, named},
};

/// A pin is stored before the status that names it.
const UNNAMED_PIN_KEPT_FOR: Duration = Duration::from_secs(600);

/// `runs` are the ids of the writers' runs that still need their objects. The models' claims have their own plan.
pub fn steps(world: &World, runs: &HashSet<String>) -> Vec<Step> {
    let cluster = world.cluster;
    let mut steps = manifests(world);
    let wanted: HashSet<_> = runs
        .iter()
        .flat_map(|id| [id.clone(), names::of_job_volume(id)])
        .collect();
    steps.extend(ownerless(&cluster.jobs, &wanted, world));
    let spent = cluster
        .job_claims
        .iter()
        .map(|it| &**it)
        .filter(|it| !wanted.contains(&it.name_any()));
    steps.extend(spent.filter_map(writers::delete_keys));
    steps.extend(ownerless(&cluster.job_claims, &wanted, world));
    steps.extend(ownerless(&cluster.daemon_sets, &wanted, world));
    steps.extend(ownerless(&cluster.claims, &wanted, world));
    steps.extend(ownerless(&cluster.volumes, &wanted, world));
    for pod in cluster
        .job_pods
        .iter()
        .chain(&cluster.pods)
        .map(|pod| &**pod)
    {
        let has_owner = match (label(pod, GROUP), label(pod, "job-name")) {
            (None, _) => true,
            (_, Some(job)) => {
                !is_deleted(pod)
                    && (named(&cluster.jobs, job).is_some() || world.age(pod).as_secs() < 10)
            }
            (Some(group), None) => named(&cluster.groups, group).is_some(),
        };
        steps.extend(Step::end_pod(pod, world).filter(|_| !has_owner));
    }
    steps.extend(tidy::spare_node_records(world));
    steps
}

fn ownerless<K: Resource<DynamicType = ()>>(
    objects: &[Arc<K>],
    wanted: &HashSet<String>,
    world: &World,
) -> Vec<Step> {
    let is_ownerless = |object: &&K| match label(*object, COMPONENT) {
        Some("model") => false,
        Some(writers::COMPONENT) => !wanted.contains(&object.name_any()),
        _ => {
            label(*object, GROUP).is_some_and(|group| named(&world.cluster.groups, group).is_none())
        }
    };
    objects
        .iter()
        .map(|it| &**it)
        .filter(is_ownerless)
        .filter_map(Step::collect)
        .collect()
}

/// An owner reference cannot reach across namespaces, so we remove a deleted model's manifests ourselves.
fn manifests(world: &World) -> Vec<Step> {
    let models: HashMap<_, _> = world
        .cluster
        .all_models()
        .map(|it| (it.metadata.uid.as_deref(), it))
        .collect();
    let orphans = world.cluster.manifests.iter().map(|it| &**it).filter(|it| {
        match models.get(&label(*it, MODEL_UID)) {
            None => true,
            // The status has each pin that the model knows, in full.
            Some(model) => {
                let rollout = model.status.and_then(|status| status.rollout.as_ref());
                rollout
                    .zip(label(*it, PIN))
                    .is_some_and(|(known, pin)| !known.mentions(pin))
                    && model.unreadable().is_none()
                    && world.age(*it) > UNNAMED_PIN_KEPT_FOR
            }
        }
    });
    orphans
        .filter(|it| it.annotations().contains_key(PARTS))
        .filter_map(Step::delete)
        .collect()
}
