//! Which pods mount which revisions.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use modelcache_manifest::{CURRENT, InUse, ModelKey, Mounts, NodeName, link};

use crate::{
    decide::Pods,
    kubernetes::{
        names::{self, MODEL},
        resources::reader::Reader,
        watches::{Snapshot, named},
    },
};

/// For one model on one node. Beyond this, all of its revisions count as mounted there.
const MAX_NAMES: usize = 256;

#[derive(Default)]
pub struct Usage {
    pub by_model: HashMap<ModelKey, Pods>,
    pub by_node: HashMap<NodeName, InUse>,
    /// The pods behind each volume's name, as `<namespace>/<name>`.
    pub by_volume: HashMap<String, Vec<String>>,
    /// For each group, the pods that have not ended, each with its node.
    pub by_group: HashMap<String, Vec<(String, NodeName)>>,
    /// The pods that could write through each volume's name, whether or not that volume exists yet.
    pub writers: HashMap<String, Vec<Arc<Reader>>>,
    /// The pods with a `subPath` that can never lead to a revision, each with its first such name.
    pub misdirected: Vec<(Arc<Reader>, String)>,
}

/// From the volume, since a tenant can edit a claim. It outlasts the model for as long as a pod has it.
pub fn model_of(volume: &PersistentVolume) -> Option<ModelKey> {
    let (namespace, name) = volume.annotations().get(MODEL)?.split_once('/')?;
    ModelKey::parse(namespace, name).ok()
}

pub fn usage(cluster: &Snapshot) -> Usage {
    let mut usage = Usage::default();
    for pod in &cluster.readers {
        let namespace = pod.namespace().unwrap_or_default();
        let node = pod.node().and_then(|it| it.parse::<NodeName>().ok());
        for claim in pod.writable_claims().iter().filter(|_| !pod.has_ended()) {
            usage
                .writers
                .entry(names::of_reader_volume(&namespace, claim))
                .or_default()
                .push(pod.clone());
        }
        for (claim, volume) in pod.claims() {
            let behind = names::of_reader_volume(&namespace, &claim);
            let Some(key) = named(&cluster.volumes, &behind).and_then(model_of) else {
                continue;
            };
            // As Kubernetes sees it, a pod holds its claim from when it has a node until it is deleted.
            if node.is_some() {
                usage.by_volume.entry(behind).or_default().push(pod.id());
            }
            if pod.has_ended() {
                continue;
            }
            let names = pod
                .names_mounted(volume)
                .map(|name| name.unwrap_or(CURRENT).to_owned());
            let (names, unknown): (Vec<_>, Vec<_>) =
                names.partition(|name| link::is_mountable(name));
            usage
                .misdirected
                .extend(unknown.into_iter().next().map(|name| (pod.clone(), name)));
            let pods = usage.by_model.entry(key.clone()).or_default();
            pods.anywhere.extend(names.clone());
            let Some(node) = &node else { continue };
            pods.by_node.entry(node.clone()).or_default().extend(names);
            usage
                .by_group
                .entry(names::group_in(&claim).into())
                .or_default()
                .push((pod.id(), node.clone()));
            add_mounts(
                usage
                    .by_node
                    .entry(node.clone())
                    .or_default()
                    .entry(key)
                    .or_default(),
                pod,
                volume,
            );
        }
    }
    usage
}

/// All that these pods can have mounted. It goes by no volume, since the watch may not have shown that yet. So a claim
/// counts for the namespace's model of its name, and for the cluster's.
pub fn at_most(pods: &[Reader]) -> InUse {
    let mut in_use = InUse::new();
    for pod in pods {
        for (claim, volume) in pod.claims() {
            let Some((model, _)) = names::parts_of_claim(&claim) else {
                continue;
            };
            let own = ModelKey::parse(&pod.namespace().unwrap_or_default(), model.as_str());
            for key in own.into_iter().chain([ModelKey::of_cluster(model)]) {
                add_mounts(in_use.entry(key).or_default(), pod, volume);
            }
        }
    }
    in_use
}

fn add_mounts(mounts: &mut Mounts, pod: &Reader, volume: &str) {
    let made = pod
        .creation_timestamp()
        .map_or(0, |at| at.0.as_second().unsigned_abs());
    for name in pod.names_mounted(volume) {
        let since = match name {
            Some(CURRENT) => made,
            // No revision or link has such a name.
            Some(name) if !link::is_safe(name) => continue,
            Some(name) if mounts.names.len() < MAX_NAMES => {
                mounts.names.insert(name.into());
                continue;
            }
            // One that does not say which revision it reads holds them all.
            _ => 0,
        };
        mounts.names.insert(CURRENT.into());
        mounts.current_since = Some(
            mounts
                .current_since
                .map_or(since, |earlier| earlier.min(since)),
        );
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_mount_names_its_first_folder_and_anything_vaguer_holds_all() {
        let pod = |namespace: &str, made: &str, mount: serde_json::Value| {
            let spec = json!({
                "nodeName": "n",
                "volumes": [{ "name": "v", "persistentVolumeClaim": { "claimName": "m.g" } }, { "name": "other" }],
                "initContainers": [{ "name": names::WAIT_CONTAINER, "volumeMounts": [{ "name": "v", "mountPath": "/w" }] }],
                "containers": [{ "name": "c", "volumeMounts": [mount, { "name": "other", "mountPath": "/o", "subPath": "x" }] }],
            });
            let metadata = json!({ "name": "p", "namespace": namespace, "creationTimestamp": format!("1970-01-01T00:00:{made}Z") });
            Arc::new(from_value(json!({ "metadata": metadata, "spec": spec })).unwrap())
        };
        let mounts = |readers| {
            let volume = json!({ "metadata": { "name": "modelcache.team.m.g", "annotations": { MODEL: "team/m" } } });
            let cluster = Snapshot {
                readers,
                volumes: vec![Arc::new(from_value(volume).unwrap())],
                ..Snapshot::default()
            };
            let found = usage(&cluster)
                .by_node
                .into_values()
                .flat_map(InUse::into_values)
                .next()
                .unwrap_or_default();
            (
                found.names.into_iter().collect::<Vec<_>>().join(" "),
                found.current_since,
            )
        };
        let at = |field: &str, path: &str| json!({ "name": "v", "mountPath": "/m", field: path });
        assert_eq!(
            mounts(vec![pod("team", "10", at("subPath", "./abc/onnx"))]),
            ("abc".into(), None)
        );
        assert_eq!(
            mounts(vec![pod("stranger", "10", at("subPath", "abc"))]),
            ("".into(), None)
        );
        let following = ["20", "10"].map(|made| pod("team", made, at("subPath", "current")));
        assert_eq!(mounts(following.into()), ("current".into(), Some(10)));
        for vague in [at("subPath", ""), at("subPathExpr", "$(REVISION)")] {
            assert_eq!(
                mounts(vec![pod("team", "10", vague)]),
                ("current".into(), Some(0))
            );
        }
        assert_eq!(
            mounts(vec![pod("team", "10", at("subPath", "first-x_y"))]),
            ("".into(), None)
        );
        let many = (0..2 * MAX_NAMES)
            .map(|index| pod("team", "10", at("subPath", &format!("{index:012}"))));
        let (names, since) = mounts(many.collect());
        assert_eq!((names.split(' ').count(), since), (MAX_NAMES + 1, Some(0)));

        let unseen = at_most(&[Arc::unwrap_or_clone(pod(
            "other",
            "10",
            at("subPath", "abc"),
        ))]);
        assert_eq!(
            unseen.keys().map(ToString::to_string).collect::<Vec<_>>(),
            ["_cluster/m", "other/m"]
        );
    }
}
