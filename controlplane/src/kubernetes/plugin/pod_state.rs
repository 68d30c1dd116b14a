//! Reads from a pod's status whether it has started, and what keeps it from that. No I/O.

use k8s_openapi::{
    api::core::v1::{ContainerState, ContainerStatus, Pod, PodCondition},
    jiff::Timestamp,
};
use kube::ResourceExt;
use modelcache_manifest::notice::WaitReport;

use crate::kubernetes::{
    cluster::object::{container_statuses, failed_exit},
    names::WAIT_CONTAINER,
};

/// The reasons with which a container waits while nothing is wrong.
const STARTING: [&str; 2] = ["ContainerCreating", "PodInitializing"];

pub fn scheduled_condition(pod: &Pod) -> Option<&PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions
        .iter()
        .find(|condition| condition.type_ == "PodScheduled")
}

/// Returns the earliest known start of any of the pod's containers, apart from init containers.
pub fn first_container_start(pod: &Pod) -> Option<Timestamp> {
    container_statuses(pod)
        .flat_map(|container| container.state.iter().chain(&container.last_state))
        .filter_map(start_time)
        .min()
}

fn start_time(state: &ContainerState) -> Option<Timestamp> {
    let started_at = match &state.running {
        Some(running) => &running.started_at,
        None => &state.terminated.as_ref()?.started_at,
    };
    started_at.as_ref().map(|time| time.0)
}

/// The wait is counted from when the pod was scheduled, or from its creation until then.
pub fn waiting_since(pod: &Pod) -> Option<Timestamp> {
    let scheduled = scheduled_condition(pod).filter(|scheduled| scheduled.status == "True");
    let time = scheduled.and_then(|scheduled| scheduled.last_transition_time.clone());
    Some(time.or_else(|| pod.creation_timestamp())?.0)
}

pub fn init_containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().flatten())
}

/// Whether each container runs, or has run to its end.
pub fn has_started(pod: &Pod) -> bool {
    let has_started = |container: &ContainerStatus| {
        container
            .state
            .as_ref()
            .and_then(start_time)
            .is_some_and(|time| time > Timestamp::UNIX_EPOCH)
    };
    container_statuses(pod).next().is_some() && container_statuses(pod).all(has_started)
}

fn wait_container(pod: &Pod) -> Option<&ContainerState> {
    init_containers(pod)
        .find(|container| container.name == WAIT_CONTAINER)?
        .state
        .as_ref()
}

pub fn is_waiting_for_models(pod: &Pod) -> bool {
    wait_container(pod).is_some_and(|state| state.running.is_some())
}

/// When the wait container ended well, and what it reported. An earlier release reports nothing.
pub fn end_of_wait(pod: &Pod) -> Option<(Timestamp, Option<WaitReport>)> {
    let exit = wait_container(pod)?
        .terminated
        .as_ref()
        .filter(|exit| exit.exit_code == 0)?;
    let report = exit
        .message
        .as_ref()
        .and_then(|json| serde_json::from_str(json).ok());
    Some((exit.finished_at.as_ref()?.0, report))
}

/// What the kubelet says is wrong with the pod, or with its first container that fails.
pub fn failure(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let of_pod = status
        .message
        .clone()
        .filter(|_| status.phase.as_deref() == Some("Failed"));
    of_pod.or_else(|| {
        init_containers(pod)
            .chain(container_statuses(pod))
            .find_map(container_failure)
    })
}

fn container_failure(container: &ContainerStatus) -> Option<String> {
    let name = &container.name;
    if let Some(exit) = failed_exit(container) {
        return Some(format!("the container {name} {exit}"));
    }
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let reason = waiting
        .reason
        .as_deref()
        .filter(|reason| !STARTING.contains(reason))?;
    Some(format!(
        "the container {name} waits with {reason}: {}",
        waiting.message.as_deref().unwrap_or_default()
    ))
}
