//! Brings a group's volume, claim, DaemonSet and Jobs to what they should be.

use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, core::Selector};
use modelcache_manifest::Error;

use super::{
    Step, World,
    binding::{help_binding, phase},
    daemon, drift, is_deleted,
    membership::daemon_group,
    node_of,
    objects::Blueprint,
    prepare,
    teardown::{self, Manner},
};
use crate::decide::status::Why;
use crate::kubernetes::{
    names,
    resources::group::{CacheNodeGroup, ManagementState},
    watches::named,
};

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The spec is malformed, so everything is left as it is.
    pub flaw: Option<Error>,
    /// Pods that keep a deleted claim or volume from coming back, or from going.
    pub holders: Vec<String>,
    /// Volume, claim or DaemonSet is still to be made.
    pub is_unfinished: bool,
    /// Some live node still runs a daemon of an earlier spec.
    pub is_updating: bool,
    /// What a group that is being taken down waits for.
    pub waiting: Option<Why>,
    /// Set when a purge has just ended, with the nodes that it left out.
    pub unpurged: Option<Vec<String>>,
}

pub fn plan(group: &CacheNodeGroup, world: &World) -> Plan {
    let manner = Manner {
        waits_for_pods: true,
        purges: is_deleted(group) && world.settings.purges_on_delete,
    };
    let mut plan = match group.spec.management_state {
        _ if is_deleted(group) => teardown::plan(group, manner, world),
        ManagementState::Unmanaged => Plan::default(),
        ManagementState::Removed => teardown::plan(group, manner, world),
        ManagementState::Managed => {
            let selector = group
                .spec
                .allowed_namespaces
                .clone()
                .map(Selector::try_from)
                .transpose();
            let selector = selector.map_err(|error| {
                Error::invalid(format!("allowedNamespaces: {error}; mend that selector"))
            });
            match selector.and_then(|_| daemon::settings(&group.spec, &world.settings.daemon)) {
                Ok(daemon) => keep_up(
                    &Blueprint {
                        group,
                        daemon,
                        settings: world.settings,
                    },
                    world,
                ),
                Err(flaw) => Plan {
                    flaw: Some(flaw),
                    ..Plan::default()
                },
            }
        }
    };
    if !is_deleted(group) || plan.waiting.is_none() {
        plan.steps
            .extend(teardown::set_finalizer(group, !is_deleted(group)));
    }
    plan
}

pub fn holders<'a>(claim: &str, world: &World<'a>) -> Vec<&'a Pod> {
    let mounts = |pod: &Pod| {
        let mut volumes = pod
            .spec
            .iter()
            .flat_map(|spec| spec.volumes.iter().flatten());
        volumes.any(|volume| {
            volume
                .persistent_volume_claim
                .as_ref()
                .is_some_and(|it| it.claim_name == claim)
        })
    };
    world
        .cluster
        .pods
        .iter()
        .map(|pod| &**pod)
        .filter(|pod| node_of(pod).is_some() && mounts(pod))
        .collect()
}

/// The holders that will not go by our hand: other people's pods, and any on a dead node.
pub fn stubborn(holders: &[&Pod], world: &World) -> Vec<String> {
    let describe = |pod: &&Pod| {
        let name = format!("{}/{}", pod.namespace()?, pod.name_any());
        let node = node_of(pod)?;
        match world.is_live(node) {
            true => daemon_group(pod).is_none().then_some(name),
            false => Some(format!("{name} (on {node}, which is down)")),
        }
    };
    holders.iter().filter_map(describe).collect()
}

fn keep_up(blueprint: &Blueprint, world: &World) -> Plan {
    let cluster = world.cluster;
    let name = names::of_group(&blueprint.group.name_any());
    let volume = named(&cluster.volumes, &name);
    let claim = named(&cluster.claims, &name);
    let daemon_set = named(&cluster.daemon_sets, &name);
    let mut plan = Plan::default();
    plan.steps.extend(drift::apply(blueprint.volume(), volume));
    plan.steps.extend(drift::apply(blueprint.claim(), claim));
    let wanted = blueprint.daemon_set();
    let hash = wanted["spec"]["template"]["metadata"]["annotations"][names::SPEC_HASH].as_str();
    let mut pods = world
        .fleet
        .of(blueprint.group)
        .filter(|seat| seat.is_live)
        .filter_map(|seat| seat.pod);
    plan.is_updating =
        pods.any(|pod| pod.annotations().get(names::SPEC_HASH).map(String::as_str) != hash);
    plan.steps.extend(drift::apply(wanted, daemon_set));
    let is_rolled_out = daemon_set.is_some_and(|it| {
        let status = it.status.clone().unwrap_or_default();
        !is_deleted(it) && status.observed_generation == it.metadata.generation
    });
    plan.is_unfinished = !is_rolled_out || claim.and_then(phase) != Some("Bound");

    // A bound volume goes only after its claim, and a claim after its pods. Our daemons are restarted for that only
    // when nothing else holds it, since no new pod can use a deleted claim.
    if let Some(claim) = claim.filter(|claim| {
        is_deleted(*claim) || phase(claim) == Some("Lost") || volume.is_some_and(is_deleted)
    }) {
        let holders = holders(&name, world);
        plan.holders = stubborn(&holders, world);
        plan.is_unfinished = true;
        match (plan.holders.is_empty(), is_deleted(claim)) {
            (true, true) => plan
                .steps
                .extend(holders.into_iter().filter_map(Step::delete)),
            (true, false) => plan.steps.extend(Step::delete(claim)),
            (false, _) => {}
        }
    } else if let Some((volume, claim)) = volume
        .zip(claim)
        .filter(|(_, claim)| phase(claim) != Some("Bound"))
    {
        plan.steps.extend(help_binding(volume, claim));
    }
    plan.steps.extend(prepare::steps(blueprint, world));
    plan
}
