//! Which pods mount which revisions.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use modelcache_manifest::{CURRENT, InUse, ModelKey, NodeName};

use crate::{
    decide::Pods,
    kubernetes::{
        names::{self, MODEL},
        watches::{Snapshot, named},
    },
};

#[derive(Default)]
pub struct Usage {
    pub by_model: HashMap<ModelKey, Pods>,
    pub by_node: HashMap<NodeName, InUse>,
    /// The pods behind each volume's name, as `<namespace>/<name>`.
    pub by_volume: HashMap<String, Vec<String>>,
    /// For each group, the pods that have not ended, each with its node.
    pub by_group: HashMap<String, Vec<(String, NodeName)>>,
}

/// From the volume, since a tenant can edit a claim. It outlasts the model for as long as a pod has it.
pub fn model_of(volume: &PersistentVolume) -> Option<ModelKey> {
    let (namespace, name) = volume.annotations().get(MODEL)?.split_once('/')?;
    ModelKey::parse(namespace, name).ok()
}

pub fn usage(cluster: &Snapshot) -> Usage {
    let mut usage = Usage::default();
    for pod in &cluster.readers {
        let (namespace, node) =
            (pod.namespace().unwrap_or_default(), pod.node().and_then(|it| it.parse::<NodeName>().ok()));
        for (claim, volume) in pod.claims() {
            let behind = names::of_reader_volume(&namespace, claim);
            let Some(key) = named(&cluster.volumes, &behind).and_then(model_of) else { continue };
            // As Kubernetes sees it, a pod holds its claim from when it has a node until it is deleted.
            if node.is_some() {
                usage.by_volume.entry(behind).or_default().push(format!("{namespace}/{}", pod.name_any()));
            }
            if pod.has_ended() {
                continue;
            }
            let pods = usage.by_model.entry(key.clone()).or_default();
            let names = || pod.names_mounted(volume).map(|name| name.unwrap_or(CURRENT).to_owned());
            pods.anywhere.extend(names());
            let Some(node) = &node else { continue };
            let (group, name) =
                (claim.rsplit('.').next().unwrap_or_default(), format!("{namespace}/{}", pod.name_any()));
            usage.by_group.entry(group.into()).or_default().push((name, node.clone()));
            pods.by_node.entry(node.clone()).or_default().extend(names());
            let mounts = usage.by_node.entry(node.clone()).or_default().entry(key).or_default();
            mounts.names.extend(names());
            if names().any(|name| name == CURRENT) {
                // One that does not say which revision it reads holds them all.
                let made = pod.creation_timestamp().filter(|_| pod.names_mounted(volume).all(|name| name.is_some()));
                let made = made.map_or(0, |at| at.0.as_second().unsigned_abs());
                mounts.current_since = Some(mounts.current_since.map_or(made, |since| since.min(made)));
            }
        }
    }
    usage
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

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
            let cluster =
                Snapshot { readers, volumes: vec![Arc::new(from_value(volume).unwrap())], ..Snapshot::default() };
            let found = usage(&cluster).by_node.into_values().flat_map(InUse::into_values).next().unwrap_or_default();
            (found.names.into_iter().collect::<Vec<_>>().join(" "), found.current_since)
        };
        let at = |field: &str, path: &str| json!({ "name": "v", "mountPath": "/m", field: path });
        assert_eq!(mounts(vec![pod("team", "10", at("subPath", "./abc/onnx"))]), ("abc".into(), None));
        assert_eq!(mounts(vec![pod("stranger", "10", at("subPath", "abc"))]), ("".into(), None));
        let following = ["20", "10"].map(|made| pod("team", made, at("subPath", "current")));
        assert_eq!(mounts(following.into()), ("current".into(), Some(10)));
        for vague in [at("subPath", ""), at("subPathExpr", "$(REVISION)")] {
            assert_eq!(mounts(vec![pod("team", "10", vague)]), ("current".into(), Some(0)));
        }
    }
}
