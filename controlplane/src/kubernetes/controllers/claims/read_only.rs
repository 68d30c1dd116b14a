//! The control plane's part in keeping pods from writing to models. No I/O.
//!
//! A runtime mounts a volume writable unless the pod asks for read-only. So the chart has an
//! admission policy, which refuses a pod that could write to a claim named `<anything>.<group>`.
//! The policy reads the groups from an annotation of our StorageClass, which is kept here.
//!
//! The policy has not seen the pods that were created before it knew their group. So a claim is
//! created only after its group is listed, and its namespace has been checked for such pods.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use kube::ResourceExt;
use modelcache_manifest::{Error, Reason, Result};
use serde_json::json;

use crate::{
    kubernetes::{
        action::{Action, Change},
        cluster::{
            object::{each, model_of, named},
            slim_pod::SlimPod,
            snapshot::Snapshot,
            view::ClusterView,
        },
        names::{self, READ_ONLY_GROUPS, STORAGE_CLASS},
    },
    policy::condition::name_some,
};

/// One group's claims in one namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scope {
    pub namespace: String,
    pub group: String,
}

/// A pod that can write to a model now.
pub struct WritableMount<'a> {
    pub group: &'a str,
    pub pod: &'a Arc<SlimPod>,
}

/// The groups that the admission policy knows.
pub fn listed_groups(cluster: &Snapshot) -> BTreeSet<&str> {
    let class = named(&cluster.storage_classes, STORAGE_CLASS);
    let list = class.and_then(|class| class.annotations().get(READ_ONLY_GROUPS));
    list.into_iter()
        .flat_map(|list| list.split_terminator(','))
        .collect()
}

/// Lists every group. A deleted group stays listed for as long as it has a model's volume.
pub fn plan_group_list(cluster: &Snapshot) -> Option<Action> {
    let class = named(&cluster.storage_classes, STORAGE_CLASS)?;
    let mut groups: BTreeSet<_> = each(&cluster.groups)
        .filter_map(|group| group.metadata.name.as_deref())
        .collect();
    for volume in each(&cluster.volumes).filter(|volume| model_of(volume).is_some()) {
        groups.extend(volume.metadata.name.as_deref().map(names::group_of));
    }
    if groups == listed_groups(cluster) {
        return None;
    }
    let annotations = json!({ READ_ONLY_GROUPS: Vec::from_iter(groups).join(",") });
    Some(Action::on(
        class,
        Change::Merge(json!({ "metadata": { "annotations": annotations } })),
    ))
}

pub fn check_storage_class(cluster: &Snapshot) -> Result<()> {
    if !cluster.storage_classes.is_empty() {
        return Ok(());
    }
    let message = format!(
        "the StorageClass {STORAGE_CLASS} has been deleted, so pods may be able to write to \
         models, and no claim is made; run `helm upgrade --reuse-values` to put it back"
    );
    Err(Error::new(Reason::StorageClassMissing, message))
}

/// Whether the watch has shown each of `pods` that could write to a claim.
pub fn are_all_watched(pods: &[SlimPod], cluster: &Snapshot) -> bool {
    let watched: HashSet<_> = each(&cluster.model_pods)
        .map(|pod| &pod.metadata.uid)
        .collect();
    pods.iter()
        .all(|pod| watched.contains(&pod.metadata.uid) || pod.writable_claims().is_empty())
}

pub fn writable_mounts<'a>(view: &'a ClusterView) -> Vec<WritableMount<'a>> {
    let mut mounts = Vec::new();
    for (volume, pods) in &view.usage.writable_by_volume {
        if named(&view.cluster.volumes, volume)
            .and_then(model_of)
            .is_some()
        {
            let group = names::group_of(volume);
            mounts.extend(pods.iter().map(|pod| WritableMount { group, pod }));
        }
    }
    mounts
}

/// Returns `None` if there are no such pods.
pub fn writable_mounts_error<'a>(
    pods: impl IntoIterator<Item = &'a Arc<SlimPod>>,
) -> Option<Error> {
    let pods: BTreeSet<_> = pods.into_iter().map(|pod| pod.id()).collect();
    if pods.is_empty() {
        return None;
    }
    let message = format!(
        "pods mount a model's claim without readOnly, and can change its files; delete {}, and \
         then run `kubectl modelcache verify`",
        name_some(pods)
    );
    Some(Error::new(Reason::WritableMount, message))
}

/// Why the group's models may not be safe from writes.
pub fn error_of_group(group: &str, view: &ClusterView) -> Option<Error> {
    let mounts = writable_mounts(view)
        .into_iter()
        .filter(|mount| mount.group == group);
    writable_mounts_error(mounts.map(|mount| mount.pod))
        .or_else(|| check_storage_class(view.cluster).err())
}
