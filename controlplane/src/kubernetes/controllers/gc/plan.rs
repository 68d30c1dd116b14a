//! Decides which of our objects are garbage. A namespace never is, whatever its labels.

use std::{collections::HashSet, time::Duration};

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, Secret};
use kube::{Resource, ResourceExt, api::ApiResource};
use modelcache_manifest::ModelKey;

use crate::kubernetes::{
    action::{Action, Change},
    cluster::{
        object::{is_deleted, label, model_of},
        terms::Term,
        view::ClusterView,
    },
    crds::model::AnyModel,
    names::{self, COMPONENT, GROUP, JOB_NAME, MODEL_UID, PARTS, PIN, component},
};

/// A pin that its model's status does not name is kept this long, since it is stored first.
const UNNAMED_PIN_GRACE_PERIOD: Duration = Duration::from_secs(600);
/// A pod whose Job is unknown is kept this long, since the watch of Jobs may lag.
const JOB_POD_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// All garbage in the cluster, apart from the models' claims and volumes. It looks at every object.
pub fn everything(view: &ClusterView, active_runs: &HashSet<String>) -> Vec<Action> {
    let cluster = view.cluster;
    let mut actions = of_jobs(view, active_runs);
    let models: HashSet<_> = cluster.manifests.iter().filter_map(model_of).collect();
    for model in &models {
        actions.extend(unused_manifests(model, view));
    }
    for group in cluster.group_names() {
        actions.extend(of_deleted_group(&group, view));
    }
    for cache_node in cluster.cache_nodes.iter() {
        actions.extend(unused_cache_node(&cache_node.name_any(), view));
    }
    actions
}

/// The objects of runs that have ended, and the pods of Jobs that are gone. `active_runs` has the
/// ids of the writers' runs that still need their objects.
pub fn of_jobs(view: &ClusterView, active_runs: &HashSet<String>) -> Vec<Action> {
    let cluster = view.cluster;
    let run_objects: HashSet<_> = active_runs
        .iter()
        .flat_map(|id| [id.clone(), names::job_volume(id)])
        .collect();

    let mut actions = of_ended_runs(cluster.jobs.iter(), &run_objects);
    for claim in cluster.job_claims.iter() {
        if !run_objects.contains(&claim.name_any()) {
            actions.extend(delete_run_secret(claim));
        }
    }
    actions.extend(of_ended_runs(cluster.job_claims.iter(), &run_objects));
    actions.extend(of_ended_runs(
        cluster.volumes.with(Term::OfWriter),
        &run_objects,
    ));
    for pod in cluster.job_pods.iter().filter(|pod| !has_owner(pod, view)) {
        actions.extend(Action::end_pod(pod, view));
    }
    actions
}

fn of_ended_runs<'a, K: Resource<DynamicType = ()> + 'a>(
    objects: impl Iterator<Item = &'a K>,
    run_objects: &HashSet<String>,
) -> Vec<Action> {
    objects
        .filter(|object| label(*object, COMPONENT) == Some(component::WRITER))
        .filter(|object| !run_objects.contains(&object.name_any()))
        .filter_map(Action::delete_if_ours)
        .collect()
}

/// There is nothing to delete while the group exists.
pub fn of_deleted_group(name: &str, view: &ClusterView) -> Vec<Action> {
    let cluster = view.cluster;
    if cluster.groups.named(name).is_some() {
        return Vec::new();
    }
    let group = || Term::Group(name.into());
    let mut actions = unless_of_model_or_run(cluster.jobs.with(group()));
    actions.extend(unless_of_model_or_run(cluster.job_claims.with(group())));
    actions.extend(unless_of_model_or_run(cluster.daemon_sets.with(group())));
    actions.extend(unless_of_model_or_run(cluster.claims.with(group())));
    actions.extend(unless_of_model_or_run(cluster.volumes.with(group())));
    actions.extend(
        cluster
            .pods
            .with(group())
            .filter_map(|pod| Action::end_pod(pod, view)),
    );
    actions
}

fn unless_of_model_or_run<'a, K: Resource<DynamicType = ()> + 'a>(
    objects: impl Iterator<Item = &'a K>,
) -> Vec<Action> {
    objects
        .filter(|object| {
            !matches!(
                label(*object, COMPONENT),
                Some(component::MODEL | component::WRITER)
            )
        })
        .filter_map(Action::delete_if_ours)
        .collect()
}

/// Deletes the CacheNode of a node that is in no group.
pub fn unused_cache_node(name: &str, view: &ClusterView) -> Option<Action> {
    if view.members.get(name).is_some() {
        return None;
    }
    Action::delete_if_ours(view.cluster.cache_nodes.named(name)?)
}

/// We may not list Secrets. So a run's claim stands for its Secret, which has the same name.
fn delete_run_secret(claim: &PersistentVolumeClaim) -> Option<Action> {
    if label(claim, COMPONENT) != Some(component::WRITER) {
        return None;
    }
    let mut action = Action::delete_if_ours(claim)?;
    action.target.resource = ApiResource::erase::<Secret>(&());
    action.change = Change::Delete {
        uid: None,
        is_forced: false,
    };
    Some(action)
}

fn has_owner(pod: &Pod, view: &ClusterView) -> bool {
    let Some(group) = label(pod, GROUP) else {
        return true;
    };
    match label(pod, JOB_NAME) {
        // A Job's pod that is being deleted counts as ownerless, so that it is forced if need be.
        Some(_) if is_deleted(pod) => false,
        Some(job) => view.cluster.jobs.named(job).is_some() || view.age(pod) < JOB_POD_GRACE_PERIOD,
        None => view.cluster.groups.named(group).is_some(),
    }
}

/// We delete a model's pins and seals ourselves, since an owner reference cannot cross namespaces.
pub fn unused_manifests(key: &ModelKey, view: &ClusterView) -> Vec<Action> {
    let model = view.cluster.model(key);
    let caches = &view.cluster.compile_caches;
    let compile_cache = key
        .compile_cache_name()
        .and_then(|name| caches.get(key.namespace.as_str(), name));
    let mut actions = Vec::new();
    for manifest in view.cluster.manifests.with(Term::Model(key.clone())) {
        let uid = label(manifest, MODEL_UID);
        let is_unused = match model.filter(|model| model.metadata.uid.as_deref() == uid) {
            None => compile_cache.is_none_or(|cache| cache.metadata.uid.as_deref() != uid),
            Some(model) => {
                label(manifest, PIN).is_some_and(|pin| has_dropped(model, pin))
                    && view.age(manifest) > UNNAMED_PIN_GRACE_PERIOD
            }
        };
        let is_ours = manifest.annotations().contains_key(PARTS);
        if is_unused && is_ours {
            actions.extend(Action::delete(manifest));
        }
    }
    actions
}

/// Whether the model's stored rollout is readable, and lacks the pin.
fn has_dropped(model: AnyModel, pin: &str) -> bool {
    let rollout = model.status.and_then(|status| status.rollout.as_ref());
    rollout.is_some_and(|rollout| !rollout.mentions(pin)) && model.unreadable().is_none()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::kubernetes::testing::*;

    fn garbage(cluster: &TestCluster, active_runs: &[&str]) -> Vec<String> {
        let active_runs = active_runs.iter().map(|id| id.to_string()).collect();
        deletions(&everything(&cluster.view(), &active_runs))
    }

    #[test]
    fn a_groups_objects_go_with_it_but_not_copies_of_them_or_models_volumes() {
        let mut cluster = TestCluster::new();
        let objects = &mut cluster.objects;
        add(
            &mut objects.daemon_sets,
            ours("own/modelcache-g", component::DAEMON),
        );
        add(
            &mut objects.daemon_sets,
            ours("own/backup", component::DAEMON).copied(),
        );
        add(
            &mut objects.claims,
            ours("own/modelcache-g", component::CACHE),
        );
        add(&mut objects.volumes, ours("modelcache-g", component::CACHE));
        add(
            &mut objects.pods,
            ours("own/on-up", component::DAEMON).on_node("up"),
        );
        add(
            &mut objects.pods,
            ours("own/on-down", component::DAEMON).on_node("down"),
        );
        add(&mut objects.pods, plain("own/control-plane").on_node("up"));
        let spec = json!({ "group": "g", "nodeUid": "up" });
        add(
            &mut objects.cache_nodes,
            ours("up", component::NODE).with(&["spec"], spec),
        );
        cluster.add_model_volume("team/m");
        assert_eq!(garbage(&cluster, &[]), NOTHING);

        cluster.objects.groups.clear();
        assert_eq!(
            garbage(&cluster, &[]),
            [
                "CacheNode up",
                "DaemonSet modelcache-g",
                "PersistentVolume modelcache-g",
                "PersistentVolumeClaim modelcache-g",
                "Pod on-down by force",
                "Pod on-up",
            ]
        );
    }

    #[test]
    fn a_runs_objects_and_its_secret_go_when_the_run_ends() {
        let mut cluster = TestCluster::new();
        let objects = &mut cluster.objects;
        add(&mut objects.jobs, ours("init/run", component::WRITER));
        add(&mut objects.job_claims, ours("init/run", component::WRITER));
        add(
            &mut objects.job_claims,
            ours("init/purge.g", component::PURGE),
        );
        add(
            &mut objects.volumes,
            ours("modelcache.run", component::WRITER),
        );
        assert_eq!(garbage(&cluster, &["run"]), NOTHING);
        assert_eq!(
            garbage(&cluster, &["other"]),
            [
                "Job run",
                "PersistentVolume modelcache.run",
                "PersistentVolumeClaim run",
                "Secret run"
            ]
        );
    }

    #[test]
    fn a_jobs_pod_goes_once_its_job_is_surely_gone() {
        let pod = |name, job| ours(name, component::PREPARE).labelled(JOB_NAME, job);
        let mut cluster = TestCluster::new();
        let objects = &mut cluster.objects;
        add(&mut objects.jobs, ours("init/job", component::PREPARE));
        add(&mut objects.job_pods, pod("init/owned", "job"));
        add(&mut objects.job_pods, pod("init/young", "unseen").aged(9));
        add(&mut objects.job_pods, pod("init/old", "gone").aged(10));
        add(
            &mut objects.job_pods,
            pod("init/stuck", "job").on_node("down").deleted(),
        );
        assert_eq!(garbage(&cluster, &[]), ["Pod old", "Pod stuck by force"]);
    }

    fn manifest(name: &str, model_uid: &str, pin: &str) -> Value {
        plain(&format!("own/{name}"))
            .labelled(MODEL_UID, model_uid)
            .labelled(PIN, pin)
            .with(
                &["metadata", "annotations", names::MODEL],
                format!("team/{model_uid}"),
            )
            .with(&["metadata", "annotations", PARTS], "1")
    }

    fn add_model(cluster: &mut TestCluster, name: &str, rollout: &str) {
        let spec = json!({ "source": "o/m", "nodeGroups": ["g"] });
        let model = plain(&format!("team/{name}"))
            .with(&["spec"], spec)
            .with(&["status", "rollout"], rollout);
        add(&mut cluster.objects.models, model);
    }

    #[test]
    fn a_manifest_goes_with_its_model_or_well_after_its_revision() {
        let pin = "ab".repeat(32);
        let mut cluster = TestCluster::new();
        add_model(
            &mut cluster,
            "m",
            &json!({ "first": pin, "warnings": [] }).to_string(),
        );
        add_model(&mut cluster, "frozen", "{");
        let manifests = &mut cluster.objects.manifests;
        add(manifests, manifest("named", "m", &pin[..40]));
        add(manifests, manifest("new", "m", "cdcd").aged(600));
        add(manifests, manifest("dropped", "m", "cdcd").aged(601));
        add(manifests, manifest("of-frozen", "frozen", "cdcd"));
        add(
            manifests,
            manifest("of-deleted", "deleted", &pin[..40]).aged(0),
        );
        add(
            manifests,
            manifest("copy", "deleted", "cdcd").with(
                &["metadata", "annotations"],
                json!({ names::MODEL: "team/deleted" }),
            ),
        );
        assert_eq!(
            garbage(&cluster, &[]),
            ["ConfigMap dropped", "ConfigMap of-deleted"]
        );
    }
}
