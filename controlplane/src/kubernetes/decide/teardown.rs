//! Takes a group down in order. Each stage is read off the cluster, so any replica can go on from any point.

use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::{
    Change, Step, World,
    claims::is_on_its_own_volume,
    daemon, drift, is_deleted,
    jobs::{self, end_of, jobs_of},
    membership::{daemon_group, nodes_of},
    node_of,
    objects::{Blueprint, metadata, root_of},
    workloads::{Plan, holders, stubborn},
    writers,
};
use crate::{
    decide::status::{Why, some_of},
    kubernetes::{
        names::{self, COMPONENT, FINALIZER, GROUP},
        resources::group::CacheNodeGroup,
        watches::{label, named},
    },
};

const PURGE: &str = "purge";
const PURGE_SECONDS: u64 = 120;

#[derive(Clone, Copy)]
pub struct Manner {
    /// If not, their claims stay until they end, and their nodes are not purged.
    pub waits_for_pods: bool,
    pub purges: bool,
}

/// `None` if it is as wanted.
pub fn set_finalizer(group: &CacheNodeGroup, is_wanted: bool) -> Option<Step> {
    let others = group
        .finalizers()
        .iter()
        .map(String::as_str)
        .filter(|it| *it != FINALIZER);
    let finalizers: Vec<_> = others.chain(is_wanted.then_some(FINALIZER)).collect();
    let patch = json!({ "metadata": { "finalizers": finalizers, "resourceVersion": group.resource_version() } });
    (finalizers.len() != group.finalizers().len()).then(|| Step::on(group, Change::Merge(patch)))
}

fn of<'a, K: Resource>(
    group: &'a CacheNodeGroup,
    objects: &'a [Arc<K>],
) -> impl Iterator<Item = &'a K> {
    let is_its = |it: &&K| {
        label(*it, GROUP) == group.metadata.name.as_deref()
            && it.annotations().contains_key(names::SPEC_HASH)
    };
    objects.iter().map(|it| &**it).filter(is_its)
}

/// The plan waits for nothing once all is gone. Nothing on a dead node is ever waited for.
pub fn plan(group: &CacheNodeGroup, manner: Manner, world: &World) -> Plan {
    let mut plan = Plan::default();
    plan.waiting = go_on(group, manner, world, &mut plan).err();
    plan
}

fn wait_for<T: ToString>(
    names: impl IntoIterator<Item = T>,
    reason: &str,
    what: &str,
) -> Result<(), Why> {
    let names = some_of(names);
    if names.is_empty() {
        Ok(())
    } else {
        Err(Why::new(reason, format!("it waits for {what} {names}")))
    }
}

fn go_on(
    group: &CacheNodeGroup,
    manner: Manner,
    world: &World,
    plan: &mut Plan,
) -> Result<(), Why> {
    let cluster = world.cluster;
    let name = names::of_group(&group.name_any());
    let on_live_node = |pod: &&k8s_openapi::api::core::v1::Pod| {
        node_of(pod).is_some_and(|node| world.is_live(node))
    };

    // No new pod can use a deleted claim, while running ones keep their mounts.
    let claims: Vec<_> = of(group, &cluster.reader_claims)
        .filter(|it| !is_deleted(*it) && is_on_its_own_volume(it))
        .collect();
    plan.steps
        .extend(claims.iter().filter_map(|it| Step::delete(*it)));
    wait_for(
        claims.iter().map(|it| it.name_any()),
        "ClosingClaims",
        "the deletion of the claims",
    )?;
    let pods = world
        .usage
        .by_group
        .get(&group.name_any())
        .into_iter()
        .flatten();
    let pods = pods
        .filter(|(_, node)| manner.waits_for_pods && world.is_live(node.as_str()))
        .map(|(pod, _)| pod);
    wait_for(
        pods.collect::<std::collections::BTreeSet<_>>(),
        "WaitingForPods",
        "the pods that use its models; delete",
    )?;

    plan.steps.extend(
        jobs_of(world, group, writers::COMPONENT)
            .chain(jobs_of(world, group, "prepare"))
            .filter_map(Step::collect),
    );
    let writing = of(group, &cluster.job_pods)
        .filter(|pod| label(*pod, COMPONENT) != Some(PURGE))
        .filter(on_live_node);
    wait_for(
        writing.map(ResourceExt::name_any),
        "StoppingWriters",
        "the end of the Jobs' pods",
    )?;

    plan.steps
        .extend(named(&cluster.daemon_sets, &name).and_then(Step::delete));
    wait_for(
        named(&cluster.daemon_sets, &name).map(|_| &name),
        "StoppingDaemons",
        "the deletion of the DaemonSet",
    )?;
    let daemons: Vec<_> = of(group, &cluster.pods)
        .filter(|pod| daemon_group(pod).is_some())
        .collect();
    plan.steps
        .extend(daemons.iter().filter_map(|pod| Step::end_pod(pod, world)));
    wait_for(
        daemons
            .into_iter()
            .filter(on_live_node)
            .map(ResourceExt::name_any),
        "StoppingDaemons",
        "the end of the pods",
    )?;

    // The group's own volume is deleted only after a purge, and so tells whether there has been one.
    if manner.purges && named(&cluster.volumes, &name).is_some_and(|it| !is_deleted(it)) {
        plan.unpurged = Some(purge(group, world, &mut plan.steps)?);
        plan.steps
            .extend(named(&cluster.volumes, &name).and_then(Step::delete));
        return Err(Why::new(
            "Removing",
            "it waits for the deletion of its claims and volumes",
        ));
    }
    plan.steps
        .extend(of(group, &cluster.jobs).filter_map(Step::delete));
    plan.steps.extend(
        of(group, &cluster.claims)
            .chain(of(group, &cluster.job_claims))
            .filter_map(Step::delete),
    );
    plan.steps
        .extend(of(group, &cluster.volumes).filter_map(Step::delete));
    // Kubernetes ends by itself what is deleted and only held by someone else's pod.
    let is_held = |volume: &String| {
        let on_dead_node = of(group, &cluster.job_pods).any(|pod| !on_live_node(&pod));
        (on_dead_node
            && cluster
                .job_claims
                .iter()
                .any(|it| names::of_job_volume(&it.name_any()) == *volume))
            || world.usage.by_volume.contains_key(volume)
            || (*volume == name && !stubborn(&holders(&name, world), world).is_empty())
    };
    let volumes =
        of(group, &cluster.volumes).filter(|it| !is_deleted(*it) || !is_held(&it.name_any()));
    wait_for(
        volumes.map(ResourceExt::name_any),
        "Removing",
        "the deletion of the volumes",
    )
}

/// Gives the nodes that keep their files, each with the cause.
fn purge(group: &CacheNodeGroup, world: &World, steps: &mut Vec<Step>) -> Result<Vec<String>, Why> {
    let root = root_of(group, world.cluster);
    let claim = format!("{PURGE}.{}", group.name_any());
    let daemon = daemon::settings(&group.spec, &world.settings.daemon);
    let daemon = match world.lack_of_init_namespace().map_or(daemon, Err) {
        Ok(daemon) => daemon,
        Err(error) => return Ok(vec![format!("every node ({error})")]),
    };
    let blueprint = Blueprint {
        group,
        daemon,
        settings: world.settings,
    };
    let is_bound = jobs::provide(
        &jobs::storage(group, PURGE, claim.clone(), root.into(), world),
        world,
        steps,
    );
    let is_overdue = match named(&world.cluster.volumes, &names::of_job_volume(&claim)) {
        Some(volume) => world.age(volume).as_secs() > PURGE_SECONDS,
        // Not even that could be made.
        None => group
            .status
            .iter()
            .flat_map(|it| &it.conditions)
            .any(|it| it.reason == "KubernetesRefused"),
    };
    let mut kept = Vec::new();
    let mut pending = Vec::new();
    for node in nodes_of(group, world.cluster) {
        let node_name = node.name_any();
        let template = blueprint.purge_pod(&node.name_any(), &claim);
        let name = blueprint.name_of_chore(PURGE, node, &template);
        let has_pods = world
            .usage
            .by_group
            .values()
            .flatten()
            .any(|(_, node)| node.as_str() == node_name);
        let successor = world
            .fleet
            .seats
            .get(&node_name)
            .filter(|seat| root_of(seat.group, world.cluster) == root);
        let cause = match named(&world.cluster.jobs, &name)
            .map(|job| end_of(job).map(|it| it.type_ == "Complete"))
        {
            Some(Some(true)) => continue,
            _ if !world.is_live(&node_name) => "it is down",
            None if has_pods => "pods there use models",
            None if successor.is_some() => "another group has that folder",
            Some(Some(false)) => "its purge Job failed",
            _ if is_overdue => "its purge Job did not end in time",
            job => {
                let metadata = metadata(group, PURGE, Some(&world.settings.init_namespace), &name);
                let job_spec = json!({ "metadata": metadata, "spec": { "backoffLimit": 1, "template": template } });
                steps.extend(
                    drift::apply::<Job>(job_spec, None).filter(|_| is_bound && job.is_none()),
                );
                pending.push(node_name);
                continue;
            }
        };
        kept.push(format!("{node_name} ({cause})"));
    }
    wait_for(pending, "Purging", "the removal of its files on").map(|()| kept)
}
