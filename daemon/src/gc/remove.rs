//! Carries out a plan, without taking a folder from a pod. Both functions block.
//!
//! A folder is hidden first, and then the node's pods are read from the API server. A kubelet
//! mounts only for a pod that the API server has stored. So a pod that got the folder is in that
//! answer, and a later pod cannot get the folder.

use modelcache_manifest::Result;
use modelcache_store::model::{Eviction, Inventory, Published, Withdrawn};

use super::{mounts::is_in_use, plan::Plan};
use crate::workloads::Workloads;

/// Hides the folders, and returns those that may go. The others are restored, and so are all if it
/// cannot be learnt what pods mount.
///
/// It keeps its thread while it waits for that answer. It might not get another, since all other
/// blocking threads may be waiting for this eviction's locks.
pub fn withdraw_unused<'a>(
    eviction: &Eviction,
    folders: impl IntoIterator<Item = &'a Published>,
    workloads: &dyn Workloads,
) -> Result<Vec<Withdrawn>> {
    let mut withdrawn = eviction.withdraw(folders);
    if !withdrawn.is_empty() {
        let in_use = tokio::runtime::Handle::current().block_on(workloads.read_mounts())?;
        withdrawn.retain(|folder| !is_in_use(folder.published(), &in_use));
    }
    Ok(withdrawn)
}

/// Removes what the plan names, and takes out of the plan what had to stay: each revision whose
/// folder is not among `withdrawn`, and each file that a download turns out to be using.
pub fn carry_out(
    eviction: &Eviction,
    plan: &mut Plan,
    mut withdrawn: Vec<Withdrawn>,
    inventory: &Inventory,
) -> Result<()> {
    for stored in plan.revisions.clone() {
        let position = withdrawn.iter().position(|folder| {
            let published = folder.published();
            published.model == stored.model && published.revision == stored.name
        });
        let folder = position.map(|position| withdrawn.swap_remove(position));
        if stored.published.is_some() && folder.is_none() {
            plan.keep_revision(&stored, inventory);
        } else {
            eviction.remove_revision(&stored, folder)?;
        }
    }
    let kept = eviction.remove_files(&plan.blobs, &plan.partials)?;
    plan.keep_blobs(&kept.blobs, inventory);
    plan.keep_partials(&kept.partials, inventory);
    Ok(())
}
