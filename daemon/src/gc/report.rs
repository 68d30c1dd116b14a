//! Describes stored revisions and evictions to admins.

use std::{collections::BTreeMap, time::SystemTime};

use modelcache_proto::v1::{CollectGarbageResponse, NodeModel};
use modelcache_store::{
    model::{Inventory, StoredRevision},
    space::Footprint,
};

use super::plan::{GcRoots, Plan};

/// The usage of bytes that belong to no published revision.
const PARTIAL: &str = "Partial";

pub fn of_plan(plan: &Plan, roots: &GcRoots, inventory: &Inventory) -> CollectGarbageResponse {
    let mut removed: Vec<_> = plan
        .revisions
        .iter()
        .map(|stored| describe(stored, roots, inventory))
        .collect();
    removed.extend(describe_unreferenced(plan));
    CollectGarbageResponse {
        removed,
        freed_bytes: plan.bytes,
        ..Default::default()
    }
}

/// Gives each listed revision its usage, and adds all else that the disk holds for `namespace`. An
/// empty namespace stands for all.
pub fn add_usage(
    listed: &mut Vec<NodeModel>,
    roots: &GcRoots,
    inventory: &Inventory,
    namespace: &str,
) {
    let id = |entry: &NodeModel| {
        (
            entry.namespace.clone(),
            entry.name.clone(),
            entry.revision.clone(),
        )
    };
    let mut unlisted = BTreeMap::new();
    for stored in &inventory.revisions {
        let entry = describe(stored, roots, inventory);
        unlisted.insert(id(&entry), entry);
    }

    listed.retain(|entry| entry.state != "Standby");
    for entry in listed.iter_mut() {
        match unlisted.remove(&id(entry)) {
            Some(stored) => {
                entry.usage = stored.usage;
                entry.last_used = stored.last_used;
            }
            None => entry.usage = PARTIAL.into(),
        }
    }

    listed.extend(
        unlisted
            .into_values()
            .filter(|entry| namespace.is_empty() || entry.namespace == namespace),
    );
    if namespace.is_empty() {
        listed.extend(describe_unreferenced(
            &roots.plan(inventory, Footprint::EVERYTHING),
        ));
    }
}

fn describe(stored: &StoredRevision, roots: &GcRoots, inventory: &Inventory) -> NodeModel {
    let bytes = inventory.bytes_of(&stored.blobs);
    let last_used = stored.last_used.min(SystemTime::now());
    let mut entry = NodeModel {
        namespace: stored.model.namespace().into(),
        name: stored.model.name().to_string(),
        revision: stored.name.clone(),
        bytes_done: bytes,
        bytes_total: bytes,
        usage: roots.usage(stored).as_str().into(),
        last_used: humantime::format_rfc3339_seconds(last_used).to_string(),
        ..NodeModel::default()
    };
    if let Some(revision) = &stored.revision {
        entry.source = revision.identity.source.clone();
        entry.include = revision.identity.selection.include();
        entry.exclude = revision.identity.selection.exclude();
        entry.commit = revision.commit.clone().unwrap_or_default();
    }
    entry
}

fn describe_unreferenced(plan: &Plan) -> Option<NodeModel> {
    if plan.unreferenced_bytes == 0 {
        return None;
    }
    Some(NodeModel {
        usage: PARTIAL.into(),
        bytes_done: plan.unreferenced_bytes,
        bytes_total: plan.unreferenced_bytes,
        ..NodeModel::default()
    })
}
