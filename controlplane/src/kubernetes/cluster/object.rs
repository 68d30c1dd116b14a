//! Reads single facts from Kubernetes objects.

use k8s_openapi::api::{
    batch::v1::{Job, JobCondition},
    core::v1::{ContainerStatus, Node, PersistentVolume, PersistentVolumeClaim, Pod},
};
use kube::{Resource, ResourceExt};
use modelcache_manifest::ModelKey;

use crate::kubernetes::names::{self, COMPONENT, GROUP, MODEL, component};

/// The reasons for which a container waits when the kubelet cannot get its image.
const IMAGE_FAILURES: [&str; 5] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "ImageInspectError",
];

pub fn label<'a>(object: &'a impl ResourceExt, name: &str) -> Option<&'a str> {
    object.labels().get(name).map(String::as_str)
}

pub fn is_deleted(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

pub fn is_live(node: &Node) -> bool {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    !is_deleted(node)
        && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

pub fn is_cordoned(node: &Node) -> bool {
    node.spec
        .as_ref()
        .is_some_and(|spec| spec.unschedulable == Some(true))
}

pub fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn node_of_job(job: &Job) -> Option<&str> {
    job.spec
        .as_ref()?
        .template
        .spec
        .as_ref()?
        .node_name
        .as_deref()
}

/// The names of the claims that the pod's volumes refer to.
pub fn claims_of(pod: &Pod) -> impl Iterator<Item = &str> {
    pod.spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten())
        .filter_map(|volume| volume.persistent_volume_claim.as_ref())
        .map(|source| source.claim_name.as_str())
}

pub fn is_running(pod: &Pod) -> bool {
    let containers = pod
        .status
        .iter()
        .flat_map(|status| status.container_statuses.iter().flatten());
    containers
        .filter_map(|container| container.state.as_ref())
        .any(|state| state.running.is_some())
}

/// Whether one of our own pods passes its probes. Their copies keep only the conditions that are
/// not true.
pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    !is_deleted(pod)
        && is_running(pod)
        && conditions.all(|condition| condition.type_ != "Ready" || condition.status == "True")
}

/// The pod's group, if the pod is a daemon.
pub fn daemon_group(pod: &Pod) -> Option<&str> {
    if label(pod, COMPONENT) == Some(component::DAEMON) {
        label(pod, GROUP)
    } else {
        None
    }
}

/// The statuses of the pod's containers, without its init containers.
pub fn container_statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| status.container_statuses.iter().flatten())
}

/// Describes how a container that does not run has failed, if it has.
pub fn failed_exit(container: &ContainerStatus) -> Option<String> {
    /// A larger code stands for a signal, which the container's log does not explain.
    const LAST_OWN_CODE: i32 = 128;
    let state = container
        .state
        .as_ref()
        .filter(|state| state.running.is_none())?;
    let last_exit = container
        .last_state
        .as_ref()
        .and_then(|last| last.terminated.as_ref());
    let exit = state.terminated.as_ref().or(last_exit)?;
    // The reason Unknown follows a restart of the node, and is no crash.
    if exit.exit_code == 0 || exit.reason.as_deref() == Some("Unknown") {
        return None;
    }
    let log = exit
        .message
        .as_deref()
        .filter(|_| exit.exit_code <= LAST_OWN_CODE);
    let detail = log
        .and_then(|log| log.lines().last())
        .or(exit.reason.as_deref());
    Some(format!(
        "exits with {}: {}",
        exit.exit_code,
        detail.unwrap_or_default()
    ))
}

pub fn is_image_failure(waiting_reason: &str) -> bool {
    IMAGE_FAILURES.contains(&waiting_reason)
}

/// The condition that says how the Job ended, if it has.
pub fn end_of(job: &Job) -> Option<&JobCondition> {
    let mut conditions = job
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.find(|condition| {
        condition.status == "True" && matches!(condition.type_.as_str(), "Complete" | "Failed")
    })
}

pub fn is_complete(job: &Job) -> bool {
    end_of(job).is_some_and(|end| end.type_ == "Complete")
}

pub fn is_bound(claim: &PersistentVolumeClaim) -> bool {
    phase_of(claim) == Some("Bound")
}

/// Whether the claim's volume no longer exists.
pub fn is_lost(claim: &PersistentVolumeClaim) -> bool {
    phase_of(claim) == Some("Lost")
}

fn phase_of(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.status.as_ref()?.phase.as_deref()
}

/// The name of the volume that a model's claim should have.
pub fn expected_volume(claim: &PersistentVolumeClaim) -> String {
    names::model_volume(&claim.namespace().unwrap_or_default(), &claim.name_any())
}

/// Whether this really is a model's claim. Anyone can copy our labels to a claim of their own, but
/// that will not name our volume.
pub fn is_on_its_own_volume(claim: &PersistentVolumeClaim) -> bool {
    claim
        .spec
        .as_ref()
        .and_then(|spec| spec.volume_name.as_ref())
        == Some(&expected_volume(claim))
}

pub fn path_of(volume: &PersistentVolume) -> Option<&str> {
    Some(&volume.spec.as_ref()?.local.as_ref()?.path)
}

/// The key of a CachedModel or a ClusterCachedModel. The CRDs admit only names that parse.
pub fn model_key(model: &impl ResourceExt) -> Option<ModelKey> {
    match model.namespace() {
        Some(namespace) => ModelKey::parse(&namespace, &model.name_any()).ok(),
        None => model.name_any().parse().ok().map(ModelKey::of_cluster),
    }
}

/// The model that a manifest is of, or whose folder a volume shows. It is never read from a claim,
/// since a tenant can edit that. A volume outlasts its model for as long as a pod has it.
pub fn model_of(object: &impl ResourceExt) -> Option<ModelKey> {
    let (namespace, name) = object.annotations().get(MODEL)?.split_once('/')?;
    ModelKey::parse_stored(namespace, name).ok()
}
