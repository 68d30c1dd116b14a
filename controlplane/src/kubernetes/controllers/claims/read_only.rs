//! The control plane's part in keeping pods from writing to models. No I/O.
//!
//! A runtime mounts a volume writable unless the pod asks for read-only. So the chart has an
//! admission policy, which refuses a pod that could write to a claim named `<anything>.<group>`.
//! The policy reads the groups from an annotation of our StorageClass, which is kept here.
//!
//! The policy has not seen the pods that were created before it knew their group. So a claim is
//! created only after its group is listed, and its namespace has been checked for such pods.

use std::collections::BTreeSet;

use kube::ResourceExt;
use modelcache_manifest::{Error, Reason, Result};
use serde_json::json;

use crate::{
    kubernetes::{
        action::{Action, Change},
        cluster::{object::model_of, slim_pod::SlimPod, state::ClusterState, terms::Term, usage},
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

/// The groups that the admission policy knows.
pub fn listed_groups(cluster: &ClusterState) -> BTreeSet<&str> {
    let class = cluster.storage_classes.named(STORAGE_CLASS);
    let list = class.and_then(|class| class.annotations().get(READ_ONLY_GROUPS));
    list.into_iter()
        .flat_map(|list| list.split_terminator(','))
        .collect()
}

/// Lists every group. A deleted group stays listed for as long as it has a model's volume.
pub fn plan_group_list(cluster: &ClusterState) -> Option<Action> {
    let class = cluster.storage_classes.named(STORAGE_CLASS)?;
    let mut groups: BTreeSet<_> = cluster
        .groups
        .iter()
        .filter_map(|group| group.metadata.name.as_deref())
        .collect();
    let has_model_volume = |group: &&str| {
        let mut volumes = cluster.volumes.with(Term::Group((*group).into()));
        volumes.any(|volume| model_of(volume).is_some())
    };
    groups.extend(cluster.volumes.groups().filter(has_model_volume));
    if groups == listed_groups(cluster) {
        return None;
    }
    let annotations = json!({ READ_ONLY_GROUPS: Vec::from_iter(groups).join(",") });
    Some(Action::on(
        class,
        Change::Merge(json!({ "metadata": { "annotations": annotations } })),
    ))
}

pub fn check_storage_class(cluster: &ClusterState) -> Result<()> {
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
pub fn are_all_watched(pods: &[SlimPod], cluster: &ClusterState) -> bool {
    pods.iter().all(|pod| {
        let watched = cluster
            .model_pods
            .get(&pod.namespace().unwrap_or_default(), &pod.name_any());
        watched.is_some_and(|watched| watched.uid() == pod.uid())
            || pod.writable_claims().is_empty()
    })
}

/// The claims through which the pod can write to a model now.
pub fn writable_model_claims(pod: &SlimPod, cluster: &ClusterState) -> Vec<String> {
    if pod.has_ended() {
        return Vec::new();
    }
    let namespace = pod.namespace().unwrap_or_default();
    let is_of_model = |claim: &String| {
        let volume = cluster
            .volumes
            .named(&names::model_volume(&namespace, claim));
        volume.and_then(model_of).is_some()
    };
    pod.writable_claims()
        .into_iter()
        .filter(is_of_model)
        .collect()
}

/// Returns `None` if there are no such pods.
pub fn writable_mounts_error<'a>(pods: impl IntoIterator<Item = &'a SlimPod>) -> Option<Error> {
    let pods = usage::ids(pods);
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
pub fn error_of_group(group: &str, cluster: &ClusterState) -> Option<Error> {
    let writes_to_group = |pod: &&SlimPod| {
        let claims = writable_model_claims(pod, cluster);
        claims.iter().any(|claim| names::group_of(claim) == group)
    };
    writable_mounts_error(
        cluster
            .model_pods
            .with(Term::Writable)
            .filter(writes_to_group),
    )
    .or_else(|| check_storage_class(cluster).err())
}
