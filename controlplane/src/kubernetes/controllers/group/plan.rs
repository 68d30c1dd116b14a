//! Decides what to do for one group.

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::PersistentVolumeClaim};
use kube::{ResourceExt, core::Selector};
use modelcache_manifest::{Error, Result};

use super::{
    claim_holders, daemon_set, finalizer, prepare,
    teardown::{self, TeardownOptions},
};
use crate::{
    kubernetes::{
        action::Action,
        cluster::{
            object::{is_bound, is_deleted, is_lost},
            view::ClusterView,
        },
        crds::group::{CacheNodeGroup, ManagementState},
        drift,
        names::{self, SPEC_HASH, component},
        objects::{
            pod::GroupTemplates,
            volume::{LocalVolume, speed_up_binding},
        },
    },
    policy::condition::Cause,
};

#[derive(Default)]
pub struct GroupPlan {
    pub actions: Vec<Action>,
    /// Why the spec is malformed. Everything is then left as it is.
    pub spec_error: Option<Error>,
    /// The pods that keep a deleted claim or volume from being replaced.
    pub blocking_pods: Vec<String>,
    /// The volume, the claim or the DaemonSet is still to be created.
    pub is_provisioning: bool,
    /// Some live node still runs a daemon of an earlier spec.
    pub is_updating: bool,
    /// What a group that is being taken down waits for.
    pub waiting: Option<Cause>,
    /// It is set when a purge has just ended, and has the nodes that keep their files.
    pub unpurged: Option<Vec<String>>,
}

pub fn plan(group: &CacheNodeGroup, view: &ClusterView) -> GroupPlan {
    let mut plan = match group.spec.management_state {
        _ if is_deleted(group) => take_down(group, view.settings.purges_on_delete, view),
        ManagementState::Removed => take_down(group, false, view),
        ManagementState::Unmanaged => GroupPlan::default(),
        ManagementState::Managed => match validate(group, view) {
            Ok(templates) => provision(&templates, view),
            Err(error) => GroupPlan {
                spec_error: Some(error),
                ..GroupPlan::default()
            },
        },
    };
    if !is_deleted(group) {
        plan.actions.extend(finalizer::set(group, true));
    } else if plan.waiting.is_none() {
        plan.actions.extend(finalizer::set(group, false));
    }
    plan
}

fn take_down(group: &CacheNodeGroup, purges: bool, view: &ClusterView) -> GroupPlan {
    let teardown = teardown::plan(
        group,
        TeardownOptions {
            waits_for_pods: true,
            purges,
        },
        view,
    );
    GroupPlan {
        actions: teardown.actions,
        waiting: teardown.waiting,
        unpurged: teardown.unpurged,
        ..GroupPlan::default()
    }
}

fn validate<'a>(group: &'a CacheNodeGroup, view: &ClusterView<'a>) -> Result<GroupTemplates<'a>> {
    if let Some(Err(error)) = group
        .spec
        .allowed_namespaces
        .clone()
        .map(Selector::try_from)
    {
        return Err(Error::invalid(format!(
            "allowedNamespaces: {error}; fix that selector"
        )));
    }
    GroupTemplates::new(group, view.settings)
}

fn provision(templates: &GroupTemplates, view: &ClusterView) -> GroupPlan {
    let group = templates.group;
    let name = names::group_object(&group.name_any());
    let volume = view.cluster.volumes.named(&name);
    let claim = view.cluster.claims.named(&name);
    let live_daemon_set = view.cluster.daemon_sets.named(&name);
    let wanted_volume = LocalVolume {
        group,
        component: component::CACHE,
        volume_name: name.clone(),
        claim_namespace: &view.settings.namespace,
        claim_name: name,
        path: templates.cache_path().into(),
        model: None,
    };
    let wanted_daemon_set = daemon_set::build(templates);

    let mut plan = GroupPlan {
        actions: wanted_volume.apply(volume, claim),
        is_provisioning: !live_daemon_set.is_some_and(is_observed) || !claim.is_some_and(is_bound),
        is_updating: has_outdated_daemon(group, &wanted_daemon_set, view),
        ..GroupPlan::default()
    };
    plan.actions
        .extend(drift::apply(&wanted_daemon_set, live_daemon_set));
    if let Some(claim) = claim {
        if is_deleted(claim) || is_lost(claim) || volume.is_some_and(is_deleted) {
            replace_claim(claim, view, &mut plan);
        } else if let Some(volume) = volume
            && !is_bound(claim)
        {
            plan.actions.extend(speed_up_binding(volume, claim));
        }
    }
    plan.actions.extend(prepare::plan(templates, view));
    plan
}

/// Whether Kubernetes has seen the DaemonSet's present spec.
fn is_observed(daemon_set: &DaemonSet) -> bool {
    let observed = daemon_set
        .status
        .as_ref()
        .and_then(|status| status.observed_generation);
    !is_deleted(daemon_set) && observed == daemon_set.metadata.generation
}

fn has_outdated_daemon(group: &CacheNodeGroup, wanted: &DaemonSet, view: &ClusterView) -> bool {
    let live_members = view.members.in_group(group).filter(|member| member.is_live);
    let mut pods = live_members.filter_map(|member| member.daemon_pod.as_deref());
    pods.any(|pod| pod.annotations().get(SPEC_HASH) != daemon_set::pod_hash(wanted))
}

/// Clears the way for a new claim. A bound volume goes only after its claim, and a claim only after
/// its pods. Our daemons are deleted for that only if nothing else holds the claim, since their
/// replacements cannot start until it is back.
fn replace_claim(claim: &PersistentVolumeClaim, view: &ClusterView, plan: &mut GroupPlan) {
    let name = claim.name_any();
    plan.is_provisioning = true;
    plan.blocking_pods = claim_holders::blocking(&name, view);
    if !plan.blocking_pods.is_empty() {
        return;
    }
    if is_deleted(claim) {
        plan.actions.extend(
            claim_holders::all(&name, view)
                .into_iter()
                .filter_map(Action::delete),
        );
    } else {
        plan.actions.extend(Action::delete(claim));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::kubernetes::{action::Change, names::FINALIZER, testing::*};

    fn plan_of(cluster: &TestCluster) -> GroupPlan {
        plan(cluster.objects.groups.named("g").unwrap(), &cluster.view())
    }

    fn volume() -> Value {
        ours("modelcache-g", component::CACHE)
    }

    fn claim() -> Value {
        ours("own/modelcache-g", component::CACHE).in_phase("Bound")
    }

    /// A group with its DaemonSet, and a daemon on the live node.
    fn running(volume: Value, claim: Value) -> TestCluster {
        let mut cluster = TestCluster::new();
        let objects = &mut cluster.objects;
        add(&mut objects.volumes, volume);
        add(&mut objects.claims, claim);
        add(
            &mut objects.daemon_sets,
            ours("own/modelcache-g", component::DAEMON),
        );
        add(
            &mut objects.pods,
            ours("own/daemon", component::DAEMON)
                .on_node("up")
                .mounting("modelcache-g"),
        );
        cluster
    }

    #[test]
    fn a_deleted_volume_is_replaced_by_way_of_its_claim_and_then_the_daemons() {
        let deletes = |volume, claim| deletions(&plan_of(&running(volume, claim)).actions);
        assert_eq!(deletes(volume(), claim()), NOTHING);
        assert_eq!(
            deletes(volume().deleted(), claim()),
            ["PersistentVolumeClaim modelcache-g"]
        );
        assert_eq!(
            deletes(volume(), claim().in_phase("Lost")),
            ["PersistentVolumeClaim modelcache-g"]
        );
        assert_eq!(
            deletes(volume().deleted(), claim().deleted()),
            ["Pod daemon"]
        );
    }

    #[test]
    fn no_daemon_is_stopped_while_the_claim_could_not_come_back() {
        let foreign = plain("own/debug").on_node("up");
        let on_dead_node = ours("own/lost", component::DAEMON).on_node("down");
        for (pod, description) in [
            (foreign, "own/debug"),
            (on_dead_node, "own/lost (on down, which is down)"),
        ] {
            let mut cluster = running(volume(), claim().deleted());
            add(&mut cluster.objects.pods, pod.mounting("modelcache-g"));
            let plan = plan_of(&cluster);
            assert_eq!(deletions(&plan.actions), NOTHING);
            assert_eq!(plan.blocking_pods, [description]);
        }
    }

    #[test]
    fn an_unmanaged_or_malformed_group_loses_nothing_and_a_removed_one_its_daemons() {
        let deletes = |path: &[&str], value| {
            let mut cluster = running(volume().deleted(), claim());
            cluster.replace_group(TestCluster::group().with(path, value));
            deletions(&plan_of(&cluster).actions)
        };
        assert_eq!(deletes(&["spec", "managementState"], "Unmanaged"), NOTHING);
        assert_eq!(deletes(&["spec", "daemon", "image"], "two words"), NOTHING);
        assert_eq!(
            deletes(&["spec", "managementState"], "Removed"),
            ["DaemonSet modelcache-g"]
        );
    }

    #[test]
    fn only_a_deleted_group_is_purged() {
        let purges = |group: Value| {
            let mut cluster = TestCluster::new();
            cluster.settings.purges_on_delete = true;
            cluster.replace_group(group);
            add(&mut cluster.objects.volumes, volume());
            plan_of(&cluster).waiting.unwrap().reason == "Purging"
        };
        assert!(purges(TestCluster::group().deleted()));
        assert!(!purges(
            TestCluster::group().with(&["spec", "managementState"], "Removed")
        ));
    }

    #[test]
    fn a_deleted_group_keeps_its_finalizer_until_all_is_gone() {
        let group = TestCluster::group()
            .deleted()
            .with(&["metadata", "finalizers"], ["theirs", FINALIZER]);
        let new_finalizers = |mut cluster: TestCluster| {
            cluster.replace_group(group.clone());
            plan_of(&cluster)
                .actions
                .into_iter()
                .find_map(|action| match action.change {
                    Change::Merge(patch) => Some(patch["metadata"]["finalizers"].clone()),
                    _ => None,
                })
        };
        assert_eq!(new_finalizers(running(volume(), claim())), None);
        assert_eq!(new_finalizers(TestCluster::new()), Some(["theirs"].into()));
    }
}
