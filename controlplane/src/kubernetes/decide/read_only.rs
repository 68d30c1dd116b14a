//! Our part in keeping pods from writing to models.
//!
//! A runtime mounts a volume writable unless the pod asks for read-only. So the chart has an admission policy, which
//! refuses a pod that could write to a claim named `<anything>.<group>`. It reads the groups from an annotation of our
//! storage class, which is kept here.
//!
//! The policy cannot see pods that came before it knew their group. So a claim is made only once its group is listed,
//! and the namespace has no such pod.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use kube::ResourceExt;
use modelcache_manifest::{Error, Reason};
use serde_json::json;

use super::{Change, Step, World, usage::model_of};
use crate::{
    decide::status::some_of,
    kubernetes::{
        names::{self, READ_ONLY_GROUPS, STORAGE_CLASS},
        resources::reader::Reader,
        watches::{Snapshot, named},
    },
};

/// A group's claims in one namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Scope {
    pub namespace: String,
    pub group: String,
}

pub fn listed_groups(cluster: &Snapshot) -> BTreeSet<&str> {
    let list = named(&cluster.storage_classes, STORAGE_CLASS)
        .and_then(|it| it.annotations().get(READ_ONLY_GROUPS));
    list.into_iter()
        .flat_map(|list| list.split_terminator(','))
        .collect()
}

/// A deleted group stays listed for as long as it has a volume.
pub fn list_groups(cluster: &Snapshot) -> Option<Step> {
    let class = named(&cluster.storage_classes, STORAGE_CLASS)?;
    let volumes = cluster.volumes.iter().filter(|it| model_of(it).is_some());
    let of_volumes = volumes
        .filter_map(|it| it.metadata.name.as_deref())
        .map(names::group_in);
    let wanted: BTreeSet<_> = cluster
        .groups
        .iter()
        .filter_map(|it| it.metadata.name.as_deref())
        .chain(of_volumes)
        .collect();
    if wanted == listed_groups(cluster) {
        return None;
    }
    let list = Vec::from_iter(wanted).join(",");
    Some(Step::on(
        class,
        Change::Merge(json!({ "metadata": { "annotations": { READ_ONLY_GROUPS: list } } })),
    ))
}

pub fn lack_of_storage_class(cluster: &Snapshot) -> Option<Error> {
    let message = format!(
        "the StorageClass {STORAGE_CLASS} has been deleted, so pods may be able to write to models, and no claim is \
         made; run `helm upgrade --reuse-values` to put it back"
    );
    cluster
        .storage_classes
        .is_empty()
        .then(|| Error::new(Reason::StorageClassMissing, message))
}

/// Whether the watch has shown each of `pods` that could write to a claim.
pub fn are_all_watched(pods: &[Reader], cluster: &Snapshot) -> bool {
    let watched: HashSet<_> = cluster
        .readers
        .iter()
        .map(|pod| &pod.metadata.uid)
        .collect();
    pods.iter()
        .all(|pod| watched.contains(&pod.metadata.uid) || pod.writable_claims().is_empty())
}

/// The pods that can write to a model now, each with the volume's name.
pub fn writers<'a>(world: &World<'a>) -> Vec<(&'a str, &'a Arc<Reader>)> {
    let is_ours = |volume: &str| {
        named(&world.cluster.volumes, volume)
            .and_then(model_of)
            .is_some()
    };
    let by_volume = world
        .usage
        .writers
        .iter()
        .filter(|(volume, _)| is_ours(volume));
    by_volume
        .flat_map(|(volume, pods)| pods.iter().map(|pod| (volume.as_str(), pod)))
        .collect()
}

/// `None` if there are no such pods.
pub fn writable_mounts<'a>(pods: impl IntoIterator<Item = &'a Arc<Reader>>) -> Option<Error> {
    let pods: BTreeSet<_> = pods.into_iter().map(|pod| pod.id()).collect();
    let message = format!(
        "pods mount a model's claim without readOnly, and can change its files; delete {}, and then run \
         `kubectl modelcache verify`",
        some_of(&pods)
    );
    (!pods.is_empty()).then(|| Error::new(Reason::WritableMount, message))
}

pub fn trouble_of_group(group: &str, world: &World) -> Option<Error> {
    let writers = writers(world)
        .into_iter()
        .filter(|(volume, _)| names::group_in(volume) == group);
    writable_mounts(writers.map(|(_, pod)| pod)).or_else(|| lack_of_storage_class(world.cluster))
}
