//! Finds the pods that keep a group's claim from being deleted.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::kubernetes::cluster::{
    object::{claims_of, daemon_group, node_of},
    view::ClusterView,
};

/// The pods of our own namespace that have a node, and mount the claim.
pub fn all<'a>(claim: &str, view: &ClusterView<'a>) -> Vec<&'a Pod> {
    view.cluster
        .pods
        .iter()
        .filter(|pod| node_of(pod).is_some() && claims_of(pod).any(|name| name == claim))
        .collect()
}

/// Describes those that we do not delete: other people's pods, and any pod on a dead node.
pub fn blocking(claim: &str, view: &ClusterView) -> Vec<String> {
    let mut blocking = Vec::new();
    for pod in all(claim, view) {
        let name = format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
        let node = node_of(pod).unwrap_or_default();
        if !view.is_live(node) {
            blocking.push(format!("{name} (on {node}, which is down)"));
        } else if daemon_group(pod).is_none() {
            blocking.push(name);
        }
    }
    blocking
}
