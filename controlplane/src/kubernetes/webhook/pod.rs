//! Adds models to a pod's spec: their volumes and mounts, the Hugging Face cache, an init container
//! that waits for the models, and a preference for warm nodes.
//!
//! The spec is edited as JSON, so that the fields of newer Kubernetes releases pass through.
//! Editing a spec for the second time changes nothing.

use k8s_openapi::api::core::v1::PodSpec;
use modelcache_manifest::{Digest, Error, Name, Result, quoted};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    annotations::{Annotations, CONTAINERS, RequestedModel},
    json::{find_or_push, items, items_mut},
};
use crate::kubernetes::{
    names::{WAIT_CONTAINER, warm_label},
    objects::daemon_settings::USER,
};

/// The wait container mounts each model's whole claim in a folder under this path.
const CLAIMS_PATH: &str = "/modelcache/claims";
const HUB_CACHE_PATH: &str = "/modelcache/hub";
const HUB_VOLUME: &str = "modelcache-hub";
/// The limit on a pod's number of containers times its number of models.
const MAX_MOUNTS: usize = 4096;
/// The fields of a spec that list the containers which can be given models.
const CONTAINER_FIELDS: [&str; 2] = ["initContainers", "containers"];

/// One model as a pod will mount it.
pub struct Mount {
    pub model: Name,
    pub claim: String,
    /// The revision or link to mount from the model's folder.
    pub sub_path: String,
    /// Where the containers see the model.
    pub path: String,
    /// The revision that `sub_path` leads to, or `None` if that is not known yet.
    pub revision: Option<String>,
    pub is_from_hub: bool,
}

/// A mount, with the name of the pod's volume for its claim.
struct MountWithVolume<'a> {
    mount: &'a Mount,
    volume: Value,
}

/// Refuses JSON that is not a pod's spec, since [`inject`] would panic on it.
pub fn check_shape(spec: &Value) -> Result<()> {
    match PodSpec::deserialize(spec) {
        Ok(_) => Ok(()),
        Err(_) => Err(Error::invalid("the request holds no pod")),
    }
}

/// Returns the `subPath` that an earlier admission gave this model, as in a pod that is restored
/// from a backup. It is read from the wait container's arguments.
pub fn earlier_sub_path<'a>(spec: &'a Value, requested: &RequestedModel) -> Option<&'a str> {
    let wait_container = items(&spec["initContainers"])
        .iter()
        .find(|container| container["name"] == WAIT_CONTAINER)?;

    let prefix = format!("{CLAIMS_PATH}/{}/", requested.name);
    let suffix = format!(":{}", requested.path);
    items(&wait_container["args"])
        .iter()
        .find_map(|arg| arg.as_str()?.strip_prefix(&prefix)?.strip_suffix(&suffix))
}

/// Returns the spec with the models added. `image` is for the wait container.
pub fn inject(
    spec: &Value,
    annotations: &Annotations,
    mounts: &[Mount],
    image: &str,
) -> Result<Value> {
    let mut spec = spec.clone();
    let has_hub_cache = annotations.wants_hub_cache && mounts.iter().any(|mount| mount.is_from_hub);

    let mut with_volumes = Vec::new();
    for mount in mounts {
        let volume = ensure_claim_volume(&mut spec, mount);
        with_volumes.push(MountWithVolume { mount, volume });
    }
    if has_hub_cache {
        ensure_hub_volume(&mut spec);
    }

    // The wait container of an earlier admission is replaced below.
    items_mut(&mut spec["initContainers"]).retain(|container| container["name"] != WAIT_CONTAINER);
    check_mount_count(&spec, mounts.len())?;
    check_containers_exist(&spec, &annotations.containers)?;

    for field in CONTAINER_FIELDS {
        for container in items_mut(&mut spec[field]) {
            if !gets_models(container, field, &annotations.containers) {
                continue;
            }
            mount_models(container, &with_volumes)?;
            if has_hub_cache {
                use_hub_cache(container)?;
            }
        }
    }

    let waiting = wait_container(&spec, &with_volumes, has_hub_cache, image);
    items_mut(&mut spec["initContainers"]).insert(0, waiting);

    for mount in mounts {
        if let Some(revision) = &mount.revision {
            prefer_warm_nodes(&mut spec, revision);
        }
    }
    Ok(spec)
}

/// Returns the name of the volume for the mount's claim. An existing volume is reused, since a pod
/// hangs if two of its volumes name the same claim.
fn ensure_claim_volume(spec: &mut Value, mount: &Mount) -> Value {
    let existing = items(&spec["volumes"])
        .iter()
        .find(|volume| volume["persistentVolumeClaim"]["claimName"] == mount.claim);
    if let Some(volume) = existing {
        return volume["name"].clone();
    }

    let claim_hash = Digest::of(&mount.claim).prefix(6);
    let name = Name::slug(&format!("modelcache-{}", mount.model), &claim_hash);
    items_mut(&mut spec["volumes"]).push(json!({
        "name": name,
        "persistentVolumeClaim": { "claimName": mount.claim, "readOnly": true },
    }));
    json!(name)
}

/// The volume is in memory, since autoscalers do not remove a node whose pods have local storage.
fn ensure_hub_volume(spec: &mut Value) {
    let volume = json!({
        "name": HUB_VOLUME,
        "emptyDir": { "medium": "Memory", "sizeLimit": "8Mi" },
    });
    find_or_push(&mut spec["volumes"], "name", volume);
}

fn check_mount_count(spec: &Value, model_count: usize) -> Result<()> {
    let container_count = items(&spec["initContainers"]).len() + items(&spec["containers"]).len();
    if container_count * model_count > MAX_MOUNTS {
        return Err(Error::invalid(format!(
            "the pod's containers times its models are more than {MAX_MOUNTS}; split the pod"
        )));
    }
    Ok(())
}

fn check_containers_exist(spec: &Value, requested: &[String]) -> Result<()> {
    let existing: Vec<_> = CONTAINER_FIELDS
        .iter()
        .flat_map(|field| items(&spec[field]))
        .filter_map(|container| container["name"].as_str())
        .collect();

    for name in requested {
        if !existing.contains(&name.as_str()) {
            return Err(Error::invalid(format!(
                "{CONTAINERS}: the pod has no container {}; name some of {}",
                quoted(name),
                existing.join(", ")
            )));
        }
    }
    Ok(())
}

/// `field` is the field of the spec that lists the container.
fn gets_models(container: &Value, field: &str, requested: &[String]) -> bool {
    if requested.is_empty() {
        return field == "containers";
    }
    requested.iter().any(|name| container["name"] == *name)
}

fn mount_models(container: &mut Value, mounts: &[MountWithVolume]) -> Result<()> {
    for MountWithVolume { mount, volume } in mounts {
        let volume_mount = json!({
            "name": volume,
            "mountPath": mount.path,
            "subPath": mount.sub_path,
            "readOnly": true,
        });
        set_volume_mount(container, volume_mount)?;
    }
    Ok(())
}

/// Points the container's Hugging Face libraries at the cache that the wait container fills. A
/// container that sets a cache of its own is left unchanged.
fn use_hub_cache(container: &mut Value) -> Result<()> {
    let cache_variable = json!({ "name": "HF_HUB_CACHE", "value": HUB_CACHE_PATH });
    let cache_variable = find_or_push(&mut container["env"], "name", cache_variable);
    if cache_variable["value"] != HUB_CACHE_PATH {
        return Ok(());
    }

    let offline_variable = json!({ "name": "HF_HUB_OFFLINE", "value": "1" });
    find_or_push(&mut container["env"], "name", offline_variable);

    let volume_mount = json!({ "name": HUB_VOLUME, "mountPath": HUB_CACHE_PATH, "readOnly": true });
    set_volume_mount(container, volume_mount)
}

/// Adds the mount, or replaces a mount of the same volume at the same path. Fails if another volume
/// is mounted at that path.
fn set_volume_mount(container: &mut Value, mount: Value) -> Result<()> {
    let container_name = container["name"].clone();
    let existing = find_or_push(&mut container["volumeMounts"], "mountPath", mount.clone());
    if existing["name"] != mount["name"] {
        return Err(Error::invalid(format!(
            "the container {container_name} has the volume {} at {} already; mount the model \
             elsewhere, like name:/path, or leave that container out",
            existing["name"], mount["mountPath"]
        )));
    }
    *existing = mount;
    Ok(())
}

/// Builds the init container that holds the pod back until its models are on the node.
fn wait_container(
    spec: &Value,
    mounts: &[MountWithVolume],
    has_hub_cache: bool,
    image: &str,
) -> Value {
    let mut args = vec!["await-mounts".to_owned()];
    let mut volume_mounts = json!([]);
    if has_hub_cache {
        args.push(format!("--hub-cache={HUB_CACHE_PATH}"));
        let volume_mount = json!({ "name": HUB_VOLUME, "mountPath": HUB_CACHE_PATH });
        items_mut(&mut volume_mounts).push(volume_mount);
    }
    for MountWithVolume { mount, volume } in mounts {
        let claim_path = format!("{CLAIMS_PATH}/{}", mount.model);
        args.push(format!("{claim_path}/{}:{}", mount.sub_path, mount.path));
        let volume_mount = json!({ "name": volume, "mountPath": claim_path, "readOnly": true });
        find_or_push(&mut volume_mounts, "mountPath", volume_mount);
    }

    // Requests equal limits, so that a pod in the Guaranteed class stays in that class.
    let resources = json!({ "cpu": "100m", "memory": "64Mi" });
    json!({
        "name": WAIT_CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "args": args,
        "resources": { "requests": resources, "limits": resources },
        "volumeMounts": volume_mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": wait_security_context(spec),
    })
}

fn wait_security_context(spec: &Value) -> Value {
    let mut context = json!({
        "runAsNonRoot": true,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": { "drop": ["ALL"] },
        "seccompProfile": { "type": "RuntimeDefault" },
    });
    // The pod's user is overridden only if it is root, since a platform may have assigned the user.
    if spec["securityContext"]["runAsUser"] == 0 {
        context["runAsUser"] = json!(USER);
    }
    context
}

fn prefer_warm_nodes(spec: &mut Value, revision: &str) {
    let is_warm = json!({ "key": warm_label(revision), "operator": "Exists" });
    let term = json!({ "weight": 100, "preference": { "matchExpressions": [is_warm] } });

    let node_affinity = &mut spec["affinity"]["nodeAffinity"];
    let terms = &mut node_affinity["preferredDuringSchedulingIgnoredDuringExecution"];
    find_or_push(terms, "preference", term);
}
