//! When a node gets a Job that creates its cache folder.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;
use serde_json::json;

use super::{
    Step, World, drift, is_running,
    jobs::{end_of, jobs_of},
    membership::Seat,
    objects::{Blueprint, metadata},
};

/// A daemon that has run here is probably only restarting. After this long, its disk may be new.
const RESTART_TIME: Duration = Duration::from_secs(20);
/// If the daemon still does not run this long after the Job has ended, there is another.
const REPEAT_AFTER: Duration = Duration::from_secs(120);

/// How long ago it succeeded or failed.
fn ended(job: &Job, world: &World) -> Option<Duration> {
    let end = end_of(job)?;
    Some(
        world
            .now
            .duration_since(end.last_transition_time.as_ref()?.0)
            .try_into()
            .unwrap_or_default(),
    )
}

fn has_daemon(seat: &Seat, world: &World) -> bool {
    seat.pod.is_some_and(is_running)
        || world
            .daemons
            .get(&seat.node.name_any())
            .is_some_and(|it| it.silent_since.is_none())
}

fn may_be_restarting(seat: &Seat, world: &World) -> bool {
    let daemon = world
        .daemons
        .get(&seat.node.name_any())
        .filter(|daemon| daemon.capacity.total_bytes > 0);
    daemon
        .and_then(|daemon| daemon.silent_since)
        .is_some_and(|since| since.elapsed() < RESTART_TIME)
}

pub fn steps(blueprint: &Blueprint, world: &World) -> Vec<Step> {
    let group = blueprint.group;
    let mut steps = Vec::new();
    let mut unclaimed: HashMap<_, _> = jobs_of(world, group, "prepare")
        .map(|job| (job.name_any(), job))
        .collect();
    for seat in world
        .fleet
        .of(group)
        .filter(|seat| seat.is_live && group.spec.storage.local.prepare)
    {
        if unclaimed.is_empty() && has_daemon(seat, world) {
            continue;
        }
        let template = blueprint.prepare_pod(&seat.node.name_any());
        let name = blueprint.name_of_chore("prepare", seat.node, &template);
        match unclaimed.remove(&name) {
            Some(job)
                if ended(job, world)
                    .is_some_and(|ago| has_daemon(seat, world) || ago >= REPEAT_AFTER) =>
            {
                steps.extend(Step::delete(job));
            }
            None if world.lack_of_init_namespace().is_none()
                && !has_daemon(seat, world)
                && !may_be_restarting(seat, world) =>
            {
                let metadata = metadata(
                    group,
                    "prepare",
                    Some(&world.settings.init_namespace),
                    &name,
                );
                let spec = json!({ "backoffLimit": 2, "activeDeadlineSeconds": 600, "template": template });
                steps.extend(drift::apply::<Job>(
                    json!({ "metadata": metadata, "spec": spec }),
                    None,
                ));
            }
            _ => {}
        }
    }
    steps.extend(unclaimed.into_values().filter_map(Step::collect));
    steps
}
