//! The finalizer that keeps a deleted group until it has been taken down.

use kube::ResourceExt;
use serde_json::json;

use crate::kubernetes::{
    action::{Action, Change},
    crds::group::CacheNodeGroup,
    names::FINALIZER,
};

/// Returns `None` if the finalizer is as wanted already.
pub fn set(group: &CacheNodeGroup, is_wanted: bool) -> Option<Action> {
    let mut finalizers = group.finalizers().to_vec();
    finalizers.retain(|finalizer| finalizer != FINALIZER);
    if is_wanted {
        finalizers.push(FINALIZER.into());
    }
    if finalizers.len() == group.finalizers().len() {
        return None;
    }
    let metadata = json!({ "finalizers": finalizers, "resourceVersion": group.resource_version() });
    Some(Action::on(
        group,
        Change::Merge(json!({ "metadata": metadata })),
    ))
}
