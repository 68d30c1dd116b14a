//! Describes stored revisions and evictions to admins.

use std::{
    collections::{BTreeMap, HashSet},
    time::SystemTime,
};

use modelcache_proto::v1::{CollectGarbageResponse, NodeModel};
use modelcache_store::{
    endpoint::{EndpointFile, FileEntry},
    model::{Inventory, StoredRevision},
    space::Footprint,
};

use super::plan::{GcRoots, Plan};

/// The usage of bytes that belong to no published revision.
const PARTIAL: &str = "Partial";
/// The usage of the Hub endpoint's files.
const HUB: &str = "Hub";

pub fn of_plan(plan: &Plan, roots: &GcRoots, inventory: &Inventory) -> CollectGarbageResponse {
    let mut removed: Vec<_> = plan
        .revisions
        .iter()
        .map(|stored| describe(stored, roots, inventory))
        .collect();
    let of_endpoint = endpoint_files_in(plan, inventory);
    removed.extend(describe_endpoint(&of_endpoint));
    removed.extend(describe_unreferenced(plan, inventory));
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
        let stored = inventory
            .endpoint_files
            .iter()
            .filter(|file| file.blob.is_some());
        listed.extend(describe_endpoint(&Vec::from_iter(stored)));
        let plan = roots.plan(inventory, Footprint::EVERYTHING);
        listed.extend(describe_unreferenced(&plan, inventory));
    }
}

fn describe(stored: &StoredRevision, roots: &GcRoots, inventory: &Inventory) -> NodeModel {
    let bytes = inventory.bytes_of(&stored.blobs);
    let mut entry = NodeModel {
        namespace: stored.model.namespace().into(),
        name: stored.model.name().to_string(),
        revision: stored.name.clone(),
        bytes_done: bytes,
        bytes_total: bytes,
        usage: roots.usage(stored).as_str().into(),
        last_used: rfc3339(stored.last_used),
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

fn endpoint_files_in<'a>(plan: &Plan, inventory: &'a Inventory) -> Vec<&'a EndpointFile> {
    let planned: HashSet<_> = plan.blobs.iter().collect();
    let is_planned = |file: &&EndpointFile| file.blob.is_some_and(|blob| planned.contains(&blob));
    inventory.endpoint_files.iter().filter(is_planned).collect()
}

/// Gives one entry for each commit. The files are sorted by their last use.
fn describe_endpoint(files: &[&EndpointFile]) -> Vec<NodeModel> {
    let mut commits = BTreeMap::new();
    for file in files {
        let FileEntry { source, commit, .. } = &file.entry;
        let entry = commits
            .entry((source, commit))
            .or_insert_with(|| NodeModel {
                source: source.clone(),
                commit: commit.clone(),
                state: "Ready".into(),
                usage: HUB.into(),
                ..NodeModel::default()
            });
        entry.bytes_done += file.bytes;
        entry.bytes_total += file.bytes;
        entry.last_used = rfc3339(file.last_used);
    }
    commits.into_values().collect()
}

fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.min(SystemTime::now())).to_string()
}

fn describe_unreferenced(plan: &Plan, inventory: &Inventory) -> Option<NodeModel> {
    let of_endpoint = endpoint_files_in(plan, inventory)
        .into_iter()
        .map(|file| file.bytes);
    let bytes = plan.unreferenced_bytes.saturating_sub(of_endpoint.sum());
    if bytes == 0 {
        return None;
    }
    Some(NodeModel {
        usage: PARTIAL.into(),
        bytes_done: bytes,
        bytes_total: bytes,
        ..NodeModel::default()
    })
}
