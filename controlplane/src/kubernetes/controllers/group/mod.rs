//! Keeps each CacheNodeGroup's volume, claim and DaemonSet as its spec asks, and writes its status.
//!
//! [`plan`] decides for a group in any state. It keeps no state between passes.

mod claim_holders;
mod daemon_set;
pub mod finalizer;
pub mod plan;
mod prepare;
mod purge;
mod status;
pub mod teardown;

use kube::ResourceExt;
use modelcache_manifest::Error;

use crate::kubernetes::{apply::Applier, cluster::view::ClusterView};

/// `shared_refusal` is a refused write that every group depends on. It is shown in their status.
pub async fn reconcile(
    view: &ClusterView<'_>,
    shared_refusal: Option<Error>,
    applier: &mut Applier,
) {
    for group in &view.cluster.groups {
        let plan = plan::plan(group, view);
        if let Some(nodes) = &plan.unpurged
            && !nodes.is_empty()
        {
            tracing::warn!(
                "the files of the group {} stay on {}",
                group.name_any(),
                nodes.join(", ")
            );
        }
        let refusal = applier
            .apply(&plan.actions)
            .await
            .or(shared_refusal.clone());
        let status = status::plan(group, &plan, refusal.as_ref(), view);
        applier.apply(status.as_slice()).await;
    }
}
