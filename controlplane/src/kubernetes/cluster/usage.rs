//! Which pods mount which revisions. Daemons evict by this. No I/O.

use std::collections::BTreeSet;

use kube::ResourceExt;
use modelcache_manifest::{CURRENT, Collection, InUse, ModelKey, Mounts, link};

use super::{object::model_of, slim_pod::SlimPod, state::ClusterState, terms::Term};
use crate::{
    kubernetes::names,
    policy::placement::{MountedNames, PodMount},
};

/// The most names that are listed for one model on one node. With more, all of the model's
/// revisions count as mounted there.
const MAX_NAMES: usize = 256;

/// One of a pod's volumes, which shows a model's folder.
struct ModelMount<'a> {
    model: ModelKey,
    pod_volume: &'a str,
}

/// A pod that has ended has none.
fn model_mounts<'a>(pod: &'a SlimPod, cluster: &ClusterState) -> Vec<ModelMount<'a>> {
    if pod.has_ended() {
        return Vec::new();
    }
    let namespace = pod.namespace().unwrap_or_default();
    let mount = |(claim, pod_volume): (String, &'a str)| {
        let volume = cluster
            .volumes
            .named(&names::model_volume(&namespace, &claim))?;
        let model = model_of(volume)?;
        Some(ModelMount { model, pod_volume })
    };
    pod.claims().filter_map(mount).collect()
}

/// What the node's pods mount.
pub fn on_node(node: &str, cluster: &ClusterState) -> InUse {
    let mut in_use = InUse::new();
    for pod in cluster.model_pods.with(Term::Node(node.into())) {
        for ModelMount { model, pod_volume } in model_mounts(pod, cluster) {
            add_mounts(in_use.entry(model).or_default(), pod, pod_volume);
        }
    }
    for (key, mounts) in &mut in_use {
        if Collection::of_claim_owner(&key.name).is_some() {
            let namespace = cluster.namespaces.named(key.namespace.as_str());
            mounts.tenant = namespace.and_then(ResourceExt::uid).unwrap_or_default();
        }
    }
    in_use
}

/// The names by which pods mount the model.
pub fn of_model(model: &ModelKey, cluster: &ClusterState) -> MountedNames {
    let mut mounted = MountedNames::default();
    let volumes = cluster.volumes.with(Term::Model(model.clone()));
    for pod in volumes.flat_map(|volume| cluster.model_pods.with(Term::Volume(volume.name_any()))) {
        let names = names_of_model(pod, model, cluster).filter(|name| link::is_mountable(name));
        let names: Vec<_> = names.map(String::from).collect();
        mounted.anywhere.extend(names.clone());
        if let Some(Ok(node)) = pod.node().filter(|_| !names.is_empty()).map(str::parse) {
            mounted.by_node.entry(node).or_default().extend(names);
        }
    }
    mounted
}

/// Each pod that mounts the model, with each name by which it does.
pub fn pod_mounts(model: &ModelKey, cluster: &ClusterState) -> BTreeSet<PodMount> {
    let mut all = BTreeSet::new();
    for volume in cluster.volumes.with(Term::Model(model.clone())) {
        let volume = volume.name_any();
        let Some((namespace, claim)) = names::parse_model_volume(&volume) else {
            continue;
        };
        for pod in cluster.model_pods.with(Term::Volume(volume.clone())) {
            let describe = |name: &str| {
                Some(PodMount {
                    namespace: namespace.parse().ok()?,
                    pod: pod.name_any(),
                    group: names::group_of(claim).parse().ok()?,
                    name: name.into(),
                    created_at: pod.created_at(),
                })
            };
            all.extend(names_of_model(pod, model, cluster).filter_map(describe));
        }
    }
    all
}

/// The names by which one pod mounts the model.
pub fn names_of_model<'a>(
    pod: &'a SlimPod,
    model: &ModelKey,
    cluster: &ClusterState,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let mut mounts = model_mounts(pod, cluster);
    mounts.retain(|mount| mount.model == *model);
    mounts
        .into_iter()
        .flat_map(|mount| mounted_names(pod, &mount))
}

fn mounted_names<'a>(
    pod: &'a SlimPod,
    mount: &ModelMount<'a>,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let names = pod.names_mounted(mount.pod_volume);
    names.map(|name| name.unwrap_or(CURRENT))
}

/// Each model that the pod mounts, with the name by which it does.
pub fn mounted_by<'a>(pod: &'a SlimPod, cluster: &ClusterState) -> Vec<(ModelKey, &'a str)> {
    let mounts = model_mounts(pod, cluster);
    mounts
        .iter()
        .flat_map(|mount| mounted_names(pod, mount).map(|name| (mount.model.clone(), name)))
        .collect()
}

/// The pod's first `subPath` that can never lead to a revision, with the model of its claim.
pub fn unknown_sub_path<'a>(
    pod: &'a SlimPod,
    cluster: &ClusterState,
) -> Option<(ModelKey, &'a str)> {
    let mut mounted = mounted_by(pod, cluster).into_iter();
    mounted.find(|(_, name)| !link::is_mountable(name))
}

/// The pods that hold the claim of a model's volume. For Kubernetes, a pod holds its claim from
/// when it has a node until it is deleted.
pub fn holders<'a>(volume: &str, cluster: &'a ClusterState) -> Vec<&'a SlimPod> {
    if cluster.volumes.named(volume).and_then(model_of).is_none() {
        return Vec::new();
    }
    let pods = cluster.model_pods.with(Term::Volume(volume.into()));
    pods.filter(|pod| pod.node().is_some()).collect()
}

/// The ids of these pods, sorted and each once.
pub fn ids<'a>(pods: impl IntoIterator<Item = &'a SlimPod>) -> BTreeSet<String> {
    pods.into_iter().map(SlimPod::id).collect()
}

/// The pods that could write to a volume of this name. The volume may not exist yet.
pub fn writers<'a>(volume: &str, cluster: &'a ClusterState) -> Vec<&'a SlimPod> {
    let Some((_, claim)) = names::parse_model_volume(volume) else {
        return Vec::new();
    };
    let pods = cluster.model_pods.with(Term::Volume(volume.into()));
    pods.filter(|pod| !pod.has_ended() && pod.writable_claims().contains(claim))
        .collect()
}

/// All that these pods can have mounted.
///
/// It does not look at volumes, since the watch may not have shown a new one yet. So a claim counts
/// both for the namespace's model of that name, and for the cluster's.
pub fn possible_mounts(pods: &[SlimPod]) -> InUse {
    let mut in_use = InUse::new();
    for pod in pods {
        for (claim, pod_volume) in pod.claims() {
            for model in names::models_of_claim(&pod.namespace().unwrap_or_default(), &claim) {
                add_mounts(in_use.entry(model).or_default(), pod, pod_volume);
            }
        }
    }
    in_use
}

fn add_mounts(mounts: &mut Mounts, pod: &SlimPod, pod_volume: &str) {
    for name in pod.names_mounted(pod_volume) {
        match name {
            Some(CURRENT) => hold_current_since(mounts, pod.created_at()),
            // No revision or link has such a name.
            Some(name) if !link::is_safe(name) => {}
            Some(name) if mounts.names.len() < MAX_NAMES => {
                mounts.names.insert(name.into());
            }
            // A pod that does not say which revision it reads holds them all.
            _ => hold_current_since(mounts, 0),
        }
    }
}

fn hold_current_since(mounts: &mut Mounts, time: u64) {
    mounts.names.insert(CURRENT.into());
    mounts.current_since = Some(
        mounts
            .current_since
            .map_or(time, |earlier| earlier.min(time)),
    );
}

#[cfg(test)]
mod tests {
    use kube::runtime::watcher::Event;
    use serde_json::{from_value, json};

    use super::*;
    use crate::kubernetes::{names::MODEL, testing::add};

    /// A pod, created at `second`, that mounts the claim `m.g` with this field in its mount.
    fn pod(namespace: &str, second: u32, field: &str, path: &str) -> SlimPod {
        let whole_volume = json!({ "name": "v", "mountPath": "/w" });
        let mounts = json!([
            { "name": "v", "mountPath": "/m", field: path },
            { "name": "other", "mountPath": "/o", "subPath": "x" },
        ]);
        let spec = json!({
            "nodeName": "n",
            "volumes": [
                { "name": "v", "persistentVolumeClaim": { "claimName": "m.g" } },
                { "name": "other" },
            ],
            "initContainers": [{ "name": names::WAIT_CONTAINER, "volumeMounts": [whole_volume] }],
            "containers": [{ "name": "c", "volumeMounts": mounts }],
        });
        let created = format!("1970-01-01T00:00:{second}Z");
        let metadata = json!({ "name": "p", "namespace": namespace, "creationTimestamp": created });
        from_value(json!({ "metadata": metadata, "spec": spec })).unwrap()
    }

    /// What the pods mount of the model `team/m`.
    fn mounts_of(pods: impl IntoIterator<Item = SlimPod>) -> Mounts {
        let mut cluster = ClusterState::default();
        for (index, mut pod) in pods.into_iter().enumerate() {
            pod.metadata.name = Some(format!("p{index}"));
            cluster.model_pods.apply(Event::Apply(pod));
        }
        let metadata = json!({ "name": "modelcache.team.m.g", "annotations": { MODEL: "team/m" } });
        add(&mut cluster.volumes, json!({ "metadata": metadata }));
        on_node("n", &cluster)
            .into_values()
            .next()
            .unwrap_or_default()
    }

    fn mounts(name: &str, current_since: Option<u64>) -> Mounts {
        Mounts {
            names: [name.into()].into(),
            current_since,
            ..Mounts::default()
        }
    }

    #[test]
    fn a_mount_names_its_first_folder() {
        assert_eq!(
            mounts_of([pod("team", 10, "subPath", "./abc/onnx")]),
            mounts("abc", None)
        );
        assert_eq!(
            mounts_of([pod("stranger", 10, "subPath", "abc")]),
            Mounts::default()
        );
        assert_eq!(
            mounts_of([pod("team", 10, "subPath", "first-x_y")]),
            Mounts::default()
        );
        let on_current = [20, 10].map(|second| pod("team", second, "subPath", "current"));
        assert_eq!(mounts_of(on_current), mounts("current", Some(10)));
    }

    #[test]
    fn a_vague_mount_or_too_many_names_hold_every_revision() {
        let all = mounts("current", Some(0));
        assert_eq!(mounts_of([pod("team", 10, "subPath", "")]), all);
        assert_eq!(
            mounts_of([pod("team", 10, "subPathExpr", "$(REVISION)")]),
            all
        );

        let many = mounts_of(
            (0..2 * MAX_NAMES).map(|index| pod("team", 10, "subPath", &format!("{index:012}"))),
        );
        assert_eq!(many.names.len(), MAX_NAMES + 1);
        assert_eq!(many.current_since, Some(0));
    }

    #[test]
    fn a_claim_whose_volume_is_unknown_counts_for_both_kinds_of_model() {
        let in_use = possible_mounts(&[pod("other", 10, "subPath", "abc")]);
        let models: Vec<_> = in_use.keys().map(ToString::to_string).collect();
        assert_eq!(models, ["_cluster/m", "other/m"]);
    }
}
