//! Which pods mount which revisions. Daemons evict by this. No I/O.

use std::{collections::HashMap, sync::Arc};

use kube::ResourceExt;
use modelcache_manifest::{CURRENT, InUse, ModelKey, Mounts, NodeName, link};

use super::{
    object::{model_of, named},
    slim_pod::SlimPod,
    snapshot::Snapshot,
};
use crate::{kubernetes::names, policy::placement::MountedNames};

/// The most names that are listed for one model on one node. With more, all of the model's
/// revisions count as mounted there.
const MAX_NAMES: usize = 256;

#[derive(Default)]
pub struct PodUsage {
    pub by_model: HashMap<ModelKey, MountedNames>,
    pub by_node: HashMap<NodeName, InUse>,
    /// For each volume, the pods that hold its claim, as `<namespace>/<name>`.
    pub by_volume: HashMap<String, Vec<String>>,
    /// For each group, the pods that use one of its models and have not ended.
    pub by_group: HashMap<String, Vec<PodOnNode>>,
    /// For each volume's name, the pods that could write to it. The volume may not exist yet.
    pub writable_by_volume: HashMap<String, Vec<Arc<SlimPod>>>,
    /// The pods with a `subPath` that can never lead to a revision, each with its first such name.
    pub unknown_sub_paths: Vec<(Arc<SlimPod>, String)>,
}

pub struct PodOnNode {
    /// It has the form `<namespace>/<name>`.
    pub pod: String,
    pub node: NodeName,
}

impl PodUsage {
    pub fn of(cluster: &Snapshot) -> Self {
        let mut usage = Self::default();
        for pod in &cluster.model_pods {
            usage.add_pod(pod, cluster);
        }
        usage
    }

    fn add_pod(&mut self, pod: &Arc<SlimPod>, cluster: &Snapshot) {
        let namespace = pod.namespace().unwrap_or_default();
        let node: Option<NodeName> = pod.node().and_then(|name| name.parse().ok());
        if !pod.has_ended() {
            for claim in pod.writable_claims() {
                let volume = names::model_volume(&namespace, &claim);
                self.writable_by_volume
                    .entry(volume)
                    .or_default()
                    .push(pod.clone());
            }
        }

        for (claim, pod_volume) in pod.claims() {
            let volume = names::model_volume(&namespace, &claim);
            let Some(model) = named(&cluster.volumes, &volume).and_then(model_of) else {
                continue;
            };
            // For Kubernetes, a pod holds its claim from when it has a node until it is deleted.
            if node.is_some() {
                self.by_volume.entry(volume).or_default().push(pod.id());
            }
            if pod.has_ended() {
                continue;
            }

            let names = pod
                .names_mounted(pod_volume)
                .map(|name| name.unwrap_or(CURRENT).to_owned());
            let (names, unknown): (Vec<_>, Vec<_>) =
                names.partition(|name| link::is_mountable(name));
            if let Some(name) = unknown.into_iter().next() {
                self.unknown_sub_paths.push((pod.clone(), name));
            }
            let mounted = self.by_model.entry(model.clone()).or_default();
            mounted.anywhere.extend(names.clone());

            let Some(node) = &node else { continue };
            mounted
                .by_node
                .entry(node.clone())
                .or_default()
                .extend(names);
            let group = names::group_of(&claim).into();
            self.by_group.entry(group).or_default().push(PodOnNode {
                pod: pod.id(),
                node: node.clone(),
            });
            let in_use = self.by_node.entry(node.clone()).or_default();
            add_mounts(in_use.entry(model).or_default(), pod, pod_volume);
        }
    }
}

/// All that these pods can have mounted.
///
/// It does not look at volumes, since the watch may not have shown a new one yet. So a claim counts
/// both for the namespace's model of that name, and for the cluster's.
pub fn possible_mounts(pods: &[SlimPod]) -> InUse {
    let mut in_use = InUse::new();
    for pod in pods {
        for (claim, pod_volume) in pod.claims() {
            let Some((name, _)) = names::parse_model_claim(&claim) else {
                continue;
            };
            let of_namespace = ModelKey::parse(&pod.namespace().unwrap_or_default(), name.as_str());
            for model in of_namespace.into_iter().chain([ModelKey::of_cluster(name)]) {
                add_mounts(in_use.entry(model).or_default(), pod, pod_volume);
            }
        }
    }
    in_use
}

fn add_mounts(mounts: &mut Mounts, pod: &SlimPod, pod_volume: &str) {
    let created_at = pod
        .creation_timestamp()
        .map_or(0, |time| time.0.as_second().unsigned_abs());
    for name in pod.names_mounted(pod_volume) {
        match name {
            Some(CURRENT) => hold_current_since(mounts, created_at),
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
        let mut cluster = Snapshot {
            model_pods: pods.into_iter().map(Arc::new).collect(),
            ..Snapshot::default()
        };
        let metadata = json!({ "name": "modelcache.team.m.g", "annotations": { MODEL: "team/m" } });
        add(&mut cluster.volumes, json!({ "metadata": metadata }));
        PodUsage::of(&cluster)
            .by_node
            .into_values()
            .flat_map(InUse::into_values)
            .next()
            .unwrap_or_default()
    }

    fn mounts(name: &str, current_since: Option<u64>) -> Mounts {
        Mounts {
            names: [name.into()].into(),
            current_since,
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
