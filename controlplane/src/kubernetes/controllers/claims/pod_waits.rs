//! Measures how long a pod has waited for its models. No I/O.

use kube::ResourceExt;

use crate::{
    engine::models::Models,
    kubernetes::{
        cluster::{slim_pod::SlimPod, usage, view::ClusterView},
        controllers::model::collection,
    },
};

/// Returns the seconds from a pod's arrival on its node until the last of its models was there.
/// `before` is a pod that has just changed. It is `None` unless that change was the pod's start.
pub fn of_started_pod(before: &SlimPod, models: &Models, view: &ClusterView) -> Option<u64> {
    let pod = view
        .cluster
        .model_pods
        .get(&before.namespace()?, &before.name_any())?;
    if !before.is_pending() || pod.is_pending() || pod.uid() != before.uid() {
        return None;
    }
    let node = pod.node()?;
    let group = view.members.get(node)?.group.name_any().parse().ok()?;
    let replicas = view.daemons.on(node)?.replicas;

    let mut last_ready_at = None;
    for (key, name) in usage::mounted_by(pod, view.cluster) {
        if collection::of_key(&key, view.cluster).is_some() {
            continue;
        }

        let pin = models
            .snapshot(&key)?
            .status
            .rollout
            .mounted_in(&group, name)?
            .pin;
        let replica = replicas
            .of(&key)
            .iter()
            .find(|replica| replica.pin == pin)?;
        last_ready_at = last_ready_at.max(Some(replica.ready_since?));
    }
    Some(last_ready_at?.saturating_sub(pod.arrived_at()?))
}
