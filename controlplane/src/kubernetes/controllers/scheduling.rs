//! Makes the scheduler retry pods that it has refused because their claim was not bound.
//!
//! The scheduler retries such a pod when the claim changes. That retry can read an outdated copy of
//! the claim, and the next one then comes only after five minutes. Any further change to the claim
//! brings a retry at once. So we annotate a bound claim if one of its pods has no node.
//!
//! An annotation can be missed in the same way, and a pod can lack a node for other reasons. So the
//! annotation is changed again after 2, 4, 8 seconds and so on, up to [`LAST_RETRY_SECONDS`].
//!
//! A writer's Job is created only once its claim is bound. It needs this too, since the scheduler
//! may learn of the binding later than we do.

use std::collections::HashSet;

use k8s_openapi::{api::core::v1::PersistentVolumeClaim, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::json;

use crate::kubernetes::{
    action::{Action, Change, is_ours},
    cluster::{
        object::{claims_of, each, is_bound, is_deleted, label, named, node_of},
        snapshot::Snapshot,
        view::ClusterView,
    },
    crds::group::ManagementState,
    names::GROUP,
};

/// On a claim, this annotation has the time of the first retry.
const RETRIES_SINCE: &str = "modelcache.dev/scheduling-retries-since";
/// On a claim, this annotation has the number of the latest retry, from 1.
const RETRY: &str = "modelcache.dev/scheduling-retry";
const LAST_RETRY_SECONDS: i64 = 256;

pub fn plan(view: &ClusterView) -> Vec<Action> {
    let cluster = view.cluster;
    let awaited = awaited_claims(cluster);
    each(&cluster.claims)
        .filter(|claim| !is_unmanaged(claim, cluster))
        .chain(each(&cluster.job_claims))
        .chain(each(&cluster.model_claims))
        .filter(|claim| is_ours(*claim) && is_bound(claim) && !is_deleted(*claim))
        .filter(|claim| awaited.contains(&(claim.namespace(), claim.name_any())))
        .filter_map(|claim| ask_for_retry(claim, view.now))
        .collect()
}

/// The namespace and name of each claim that a pod without a node mounts.
fn awaited_claims(cluster: &Snapshot) -> HashSet<(Option<String>, String)> {
    let mut awaited = HashSet::new();
    for pod in each(&cluster.pods).chain(each(&cluster.job_pods)) {
        if node_of(pod).is_none() {
            awaited.extend(claims_of(pod).map(|claim| (pod.namespace(), claim.into())));
        }
    }
    for pod in each(&cluster.model_pods) {
        if pod.node().is_none() {
            awaited.extend(pod.claims().map(|(claim, _)| (pod.namespace(), claim)));
        }
    }
    awaited
}

fn is_unmanaged(claim: &PersistentVolumeClaim, cluster: &Snapshot) -> bool {
    label(claim, GROUP)
        .and_then(|name| named(&cluster.groups, name))
        .is_some_and(|group| group.spec.management_state == ManagementState::Unmanaged)
}

fn ask_for_retry(claim: &PersistentVolumeClaim, now: Timestamp) -> Option<Action> {
    let annotations = claim.annotations();
    let since = annotations.get(RETRIES_SINCE);
    let since = since.and_then(|time| time.parse().ok()).unwrap_or(now);
    let seconds = now.duration_since(since).as_secs();
    let due = (seconds.clamp(1, LAST_RETRY_SECONDS).ilog2() + 1).to_string();
    if annotations.get(RETRY) == Some(&due) {
        return None;
    }

    // The version keeps a lagging watch from starting the count again.
    let metadata = json!({
        "resourceVersion": claim.resource_version(),
        "annotations": { RETRIES_SINCE: since, RETRY: due },
    });
    Some(Action::on(
        claim,
        Change::Merge(json!({ "metadata": metadata })),
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::kubernetes::{names::component, testing::*};

    fn annotated(cluster: &TestCluster) -> Vec<String> {
        let actions = plan(&cluster.view()).into_iter();
        actions.map(|action| action.target.name).collect()
    }

    fn server() -> Value {
        plain("team/server").mounting("m.g")
    }

    fn with_model_pod(claim: Value, pod: Value) -> TestCluster {
        let mut cluster = TestCluster::new();
        add(&mut cluster.objects.model_claims, claim);
        add(&mut cluster.objects.model_pods, pod);
        cluster
    }

    #[test]
    fn daemons_writers_and_servers_are_retried_but_not_an_unmanaged_groups_daemons() {
        let mut cluster = with_model_pod(TestCluster::model_claim(), server());
        let objects = &mut cluster.objects;
        let group_claim = ours("own/modelcache-g", component::CACHE).in_phase("Bound");
        add(&mut objects.claims, group_claim);
        add(&mut objects.pods, plain("own/d").mounting("modelcache-g"));
        let job_claim = ours("init/run", component::WRITER).in_phase("Bound");
        add(&mut objects.job_claims, job_claim);
        add(&mut objects.job_pods, plain("init/w").mounting("run"));
        assert_eq!(annotated(&cluster), ["modelcache-g", "run", "m.g"]);

        cluster.replace_group(TestCluster::group().with(&["spec", "managementState"], "Unmanaged"));
        assert_eq!(annotated(&cluster), ["run", "m.g"]);
    }

    #[test]
    fn only_a_usable_claim_of_ours_with_a_waiting_pod_is_annotated() {
        let claim = TestCluster::model_claim;
        let table = [
            ("scheduled", claim(), server().on_node("up")),
            ("elsewhere", claim(), plain("other/server").mounting("m.g")),
            ("unbound", claim().in_phase("Pending"), server()),
            ("deleted", claim().deleted(), server()),
            ("a copy", claim().copied(), server()),
        ];
        for (case, claim, pod) in table {
            assert_eq!(annotated(&with_model_pod(claim, pod)), NOTHING, "{case}");
        }
    }

    #[test]
    fn a_pod_that_never_gets_a_node_is_retried_nine_times_however_old_its_claim_is() {
        let mut claim = TestCluster::model_claim().aged(86_400);
        let mut written_at = Vec::new();
        for second in 0..1200 {
            let cluster = with_model_pod(claim.clone(), server());
            let mut view = cluster.view();
            view.now = seconds_ago(1200 - second);
            for action in plan(&view) {
                let Change::Merge(patch) = action.change else {
                    panic!("not a merge patch")
                };
                for (name, value) in patch["metadata"]["annotations"].as_object().unwrap() {
                    claim = claim.with(&["metadata", "annotations", name], value);
                }
                written_at.push(second);
            }
        }
        assert_eq!(written_at, [0, 2, 4, 8, 16, 32, 64, 128, 256]);
    }
}
