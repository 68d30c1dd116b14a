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

use std::time::Duration;

use k8s_openapi::{api::core::v1::PersistentVolumeClaim, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::json;

use super::Work;
use crate::kubernetes::{
    action::{Action, Change, is_ours},
    cluster::{
        object::{is_bound, is_deleted, label},
        state::ClusterState,
        terms::{ClaimId, Term},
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

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub fn plan(id: &ClaimId, view: &ClusterView) -> Work {
    let Some(claim) = awaited_claim(id, view.cluster) else {
        return Work::default();
    };
    let mut work = Work::of(ask_for_retry(claim, view.now));
    if claim.annotations().get(RETRY) != Some(&retry_number(LAST_RETRY_SECONDS)) {
        work.requeue_within(CHECK_INTERVAL);
    }
    work
}

/// Returns the claim if it is a usable one of ours, and a pod without a node mounts it.
fn awaited_claim<'a>(id: &ClaimId, cluster: &'a ClusterState) -> Option<&'a PersistentVolumeClaim> {
    let ClaimId { namespace, name } = id;
    let of_group = cluster.claims.get(namespace, name);
    let claim = of_group
        .filter(|claim| !is_unmanaged(claim, cluster))
        .or(cluster.job_claims.get(namespace, name))
        .or(cluster.model_claims.get(namespace, name))?;
    let awaits = || Term::Awaits(id.clone());
    let is_awaited = cluster.pods.with(awaits()).next().is_some()
        || cluster.job_pods.with(awaits()).next().is_some()
        || cluster.model_pods.with(awaits()).next().is_some();
    (is_awaited && is_ours(claim) && is_bound(claim) && !is_deleted(claim)).then_some(claim)
}

fn retry_number(seconds: i64) -> String {
    (seconds.clamp(1, LAST_RETRY_SECONDS).ilog2() + 1).to_string()
}

fn is_unmanaged(claim: &PersistentVolumeClaim, cluster: &ClusterState) -> bool {
    label(claim, GROUP)
        .and_then(|name| cluster.groups.named(name))
        .is_some_and(|group| group.spec.management_state == ManagementState::Unmanaged)
}

fn ask_for_retry(claim: &PersistentVolumeClaim, now: Timestamp) -> Option<Action> {
    let annotations = claim.annotations();
    let since = annotations.get(RETRIES_SINCE);
    let since = since.and_then(|time| time.parse().ok()).unwrap_or(now);
    let due = retry_number(now.duration_since(since).as_secs());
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

    fn actions(view: &ClusterView) -> Vec<Action> {
        let claims = [("own", "modelcache-g"), ("init", "run"), ("team", "m.g")];
        let ids = claims.map(|(namespace, name)| ClaimId {
            namespace: namespace.into(),
            name: name.into(),
        });
        ids.iter().flat_map(|id| plan(id, view).actions).collect()
    }

    fn annotated(cluster: &TestCluster) -> Vec<String> {
        let actions = actions(&cluster.view()).into_iter();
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
            for action in actions(&view) {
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
