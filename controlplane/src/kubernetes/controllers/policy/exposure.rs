//! Which claims could show a forbidden revision to a new pod, and what such a pod may still mount.
//! No I/O.

use std::{collections::BTreeSet, sync::Arc};

use kube::ResourceExt;
use modelcache_manifest::{CURRENT, Collection, ModelKey, Name, PinId, Revision};

use crate::{
    engine::{entry::ModelSnapshot, models::Models},
    kubernetes::{
        cluster::{
            object::{label, model_of},
            state::ClusterState,
            terms::Term,
        },
        controllers::model::collection,
        crds::model::AnyModel,
        names::{self, GROUP},
    },
    policy::verdicts,
};

/// A namespace, and the name that a model's claims start with.
pub type Owner = (Name, Name);

pub enum Named {
    Model(Arc<ModelSnapshot>),
    /// A new leader has not got to it yet.
    NotLoaded,
    Collection,
    Nothing,
}

/// A model that only a finalizer holds counts as deleted, as it does for the engine.
fn existing<'a>(key: &ModelKey, cluster: &'a ClusterState) -> Option<AnyModel<'a>> {
    cluster
        .model(key)
        .filter(|it| it.metadata.deletion_timestamp.is_none())
}

pub fn model_named((namespace, name): &Owner, models: &Models, cluster: &ClusterState) -> Named {
    let own = ModelKey {
        namespace: namespace.clone(),
        name: name.clone(),
    };
    let keys = [own.clone(), ModelKey::of_cluster(name.clone())];
    if let Some(key) = keys.iter().find(|key| existing(key, cluster).is_some()) {
        return models.snapshot(key).map_or(Named::NotLoaded, Named::Model);
    }
    match collection::of_key(&own, cluster) {
        Some(_) => Named::Collection,
        None => Named::Nothing,
    }
}

/// Such a claim stays while pods use it, and nothing can judge what it shows.
pub fn claims_of_deleted_models(cluster: &ClusterState) -> BTreeSet<Owner> {
    let mut owners = BTreeSet::new();
    for volume in cluster.volumes.iter() {
        if let Some(key) = model_of(volume)
            && existing(&key, cluster).is_none()
            && Collection::of_claim_owner(&key.name).is_none()
            && let Some((namespace, _)) = names::parse_model_volume(&volume.name_any())
            && let Ok(namespace) = namespace.parse()
        {
            owners.insert((namespace, key.name));
        }
    }
    owners
}

/// Each forbidden revision, with each namespace that has the model and may not have that.
pub fn forbidden_revisions(snapshot: &ModelSnapshot) -> Vec<(Owner, PinId)> {
    let key = &snapshot.model.key;
    let mut all = Vec::new();
    for forbidden in &snapshot.assignment.forbidden {
        let offered = snapshot.placement.groups.values().flatten();
        let own = Some(&key.namespace).filter(|_| !key.is_cluster_wide());
        let bound = offered.chain(own).filter(|it| forbidden.applies_in(it));
        all.extend(bound.map(|namespace| ((namespace.clone(), key.name.clone()), forbidden.pin)));
    }
    all
}

/// The model's collection, if some node may show a forbidden revision there.
pub fn closed_collection(snapshot: &ModelSnapshot) -> Option<Owner> {
    let ModelSnapshot {
        model,
        placement,
        status,
        assignment,
    } = snapshot;
    let collection = assignment.collection.as_ref()?;
    let rollout = &status.rollout;
    let may_be_shown = |pin: PinId| {
        let mut serving = placement
            .groups
            .keys()
            .filter_map(|it| rollout.serving_in(it));
        if serving.any(|serving| serving.pin == pin) {
            return status.ready_nodes > 0 || rollout.target().is_some_and(|it| it.pin != pin);
        }
        !rollout.is_live(pin)
            && has_lagging_reader(snapshot)
            && verdicts::is_used(pin, rollout, placement)
    };
    let namespace = &model.key.namespace;
    let is_closed = assignment.forbidden.iter().any(|it| may_be_shown(it.pin));
    is_closed.then(|| (namespace.clone(), collection.key_in(namespace).name))
}

/// Whether a node that was left behind by a promotion still gives readers the replaced revision.
fn has_lagging_reader(snapshot: &ModelSnapshot) -> bool {
    let rollout = &snapshot.status.rollout;
    let target = rollout.target().map(|target| target.pin.revision());
    let groups = snapshot.status.groups.iter();
    let promoted = groups.filter(|group| Some(&group.revision) == target.as_ref());
    promoted.flat_map(|group| &group.behind).any(|node| {
        let names = snapshot.placement.pods.by_node.get(node);
        snapshot.assignment.collection.is_some() || names.is_some_and(|it| it.contains(CURRENT))
    })
}

/// The `subPath`s that lead to an allowed revision on every node.
pub fn allowed_names(
    snapshot: &ModelSnapshot,
    namespace: &Name,
    cluster: &ClusterState,
) -> Vec<String> {
    let rollout = &snapshot.status.rollout;
    let is_allowed = |revision: &Revision| {
        rollout.verdicts.contains_key(&revision.pin)
            && snapshot
                .assignment
                .prohibition(revision.pin, namespace)
                .is_none()
    };
    let allowed = rollout
        .all_revisions()
        .filter(|revision| is_allowed(revision));
    let mut names = Vec::from_iter(allowed.map(|revision| revision.pin.revision()));

    // The nodes of a group that the model has left keep their links as they were.
    let mut volumes = cluster
        .volumes
        .with(Term::Model(snapshot.model.key.clone()));
    let is_its_group = |name: &str| {
        snapshot
            .placement
            .groups
            .keys()
            .any(|it| it.as_str() == name)
    };
    let has_left_a_group = volumes.any(|it| !label(it, GROUP).is_some_and(is_its_group));

    // A first link belongs to one model, so it leads nowhere while that has no revision.
    let first_link = snapshot.model.first_link();
    if rollout.mounted_as(&first_link).is_none_or(is_allowed) {
        names.push(first_link);
    }
    let of_groups = rollout
        .by_group
        .keys()
        .map(|group| rollout.serving_in(group));
    let mut serving = of_groups.chain([rollout.serving.as_ref()]);
    if serving.all(|revision| revision.is_some_and(is_allowed))
        && !has_left_a_group
        && !has_lagging_reader(snapshot)
    {
        names.push(CURRENT.into());
    }
    names
}

/// Whether the model's folder may still hold what an earlier model of its name has left.
pub fn may_hold_unknown_revision(snapshot: &ModelSnapshot, cluster: &ClusterState) -> bool {
    let rollout = &snapshot.status.rollout;
    let created_at = cluster
        .model(&snapshot.model.key)
        .and_then(|it| it.metadata.creation_timestamp.clone());
    let created_at = created_at.map_or(0, |time| time.0.as_second().unsigned_abs());
    let mut pods = snapshot.placement.pod_mounts.iter();
    rollout.serving.is_none() || pods.any(|pod| pod.created_at < created_at)
}
