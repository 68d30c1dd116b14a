//! Adds models to a pod's spec: their volumes and mounts, the Hugging Face cache, an init container
//! that waits for the models, and a preference for warm nodes.
//!
//! The spec is edited as JSON, so that the fields of newer Kubernetes releases pass through.
//! Editing a spec for the second time changes nothing.

use std::path::Path;

use k8s_openapi::api::core::v1::PodSpec;
use modelcache_manifest::{Digest, Error, Name, Result, quoted};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    affinity,
    annotations::{Annotations, CONTAINERS, RequestedModel},
    compile_cache,
    init_containers::{self, CLAIMS_PATH, WaitSettings},
    json::{find_or_push, items, items_mut},
};
use crate::kubernetes::names::{WAIT_CONTAINER, group_of, parse_model_claim};

pub const HUB_CACHE_PATH: &str = "/modelcache/hub";
pub const HUB_VOLUME: &str = "modelcache-hub";
/// The limit on a pod's number of containers times its number of models.
const MAX_MOUNTS: usize = 4096;
/// The fields of a spec that list the containers which can be given models.
const CONTAINER_FIELDS: [&str; 2] = ["initContainers", "containers"];

/// One model as a pod will mount it.
pub struct Mount {
    pub model: Name,
    pub claim: String,
    /// The revision or link to mount from the model's folder. It is `None` for a collection.
    pub sub_path: Option<String>,
    /// Where the containers see the model.
    pub path: String,
    /// The revision that `sub_path` leads to, or `None` if that is not known yet.
    pub revision: Option<String>,
    pub is_from_hub: bool,
}

/// A mount, with the name of the pod's volume for its claim.
pub struct MountWithVolume<'a> {
    pub mount: &'a Mount,
    pub volume: Value,
}

/// Refuses JSON that is not a pod's spec, since [`inject`] would panic on it.
pub fn check_shape(spec: &Value) -> Result<PodSpec> {
    PodSpec::deserialize(spec).map_err(|_| Error::invalid("the request holds no pod"))
}

/// Returns the `subPath` of a model in a pod that was admitted earlier.
pub fn sub_path_of<'a>(spec: &'a Value, model: &Name) -> Option<&'a str> {
    earlier_mounts(spec, model)
        .next()
        .map(|(sub_path, _)| sub_path)
}

/// Returns the `subPath` that an earlier admission gave this model, as in a pod that is restored
/// from a backup.
pub fn earlier_sub_path<'a>(spec: &'a Value, requested: &RequestedModel) -> Option<&'a str> {
    let mut mounts = earlier_mounts(spec, &requested.name);
    mounts
        .find(|(_, path)| *path == requested.path)
        .map(|(sub_path, _)| sub_path)
}

/// Reads each `subPath` of a model, with its mount path, from the wait container's arguments.
fn earlier_mounts<'a>(
    spec: &'a Value,
    model: &Name,
) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
    let prefix = format!("{CLAIMS_PATH}/{model}/");
    let containers = items(&spec["initContainers"]).iter();
    let args = containers
        .filter(|container| container["name"] == WAIT_CONTAINER)
        .flat_map(|container| items(&container["args"]));
    args.filter_map(move |arg| arg.as_str()?.strip_prefix(&prefix)?.split_once(':'))
}

/// The model and the group of a volume, if it names a model's claim.
pub fn model_of_volume(volume: &Value) -> Option<(Name, Name)> {
    parse_model_claim(volume["persistentVolumeClaim"]["claimName"].as_str()?)
}

/// The volumes that hold models, or the Hub cache. A backup must neither copy nor restore them.
pub fn model_volumes<'a>(spec: &'a Value, mounts: &[Mount]) -> Vec<&'a str> {
    let is_ours = |volume: &&Value| {
        volume["name"] == HUB_VOLUME
            || mounts
                .iter()
                .any(|mount| volume["persistentVolumeClaim"]["claimName"] == mount.claim)
    };
    items(&spec["volumes"])
        .iter()
        .filter(is_ours)
        .filter_map(|volume| volume["name"].as_str())
        .collect()
}

/// Returns the spec with the models added.
pub fn inject(
    spec: &Value,
    annotations: &Annotations,
    mounts: &[Mount],
    settings: &WaitSettings,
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

    // The init containers of an earlier admission are replaced below.
    items_mut(&mut spec["initContainers"]).retain(|container| !init_containers::is_ours(container));
    // Those of a compile cache depend on the wait container. Their own webhook adds them again.
    compile_cache::remove_containers(&mut spec);
    check_mount_count(&spec, mounts.len())?;
    check_containers_exist(&spec, &annotations.containers)?;

    let volumes = items(&spec["volumes"]).iter().filter(|volume| {
        model_of_volume(volume).is_some_and(|(_, group)| {
            mounts
                .iter()
                .any(|mount| group_of(&mount.claim) == group.as_str())
        })
    });
    let model_volumes: Vec<_> = volumes.map(|volume| volume["name"].clone()).collect();
    let mut servers = Vec::new();
    for field in CONTAINER_FIELDS {
        for container in items_mut(&mut spec[field]) {
            if !gets_models(container, field, &annotations.containers) {
                continue;
            }
            check_not_nested(container, mounts, &model_volumes)?;
            mount_models(container, &with_volumes)?;
            if has_hub_cache {
                use_hub_cache(container)?;
            }
            if annotations.prepulls {
                servers.push(container.clone());
            }
        }
    }

    let mut added = init_containers::prepull(&spec, &servers);
    with_volumes.retain(|with_volume| with_volume.mount.sub_path.is_some());
    if !with_volumes.is_empty() {
        added.push(init_containers::wait(
            &spec,
            &with_volumes,
            has_hub_cache,
            settings,
        ));
        for name in &settings.pull_secrets {
            find_or_push(
                &mut spec["imagePullSecrets"],
                "name",
                json!({ "name": name }),
            );
        }
    }
    items_mut(&mut spec["initContainers"]).splice(0..0, added);

    if annotations
        .prefers_warm
        .unwrap_or(!affinity::has_terms_at_risk(&spec))
    {
        for revision in mounts.iter().filter_map(|mount| mount.revision.as_ref()) {
            affinity::prefer_warm_nodes(&mut spec, revision);
        }
    }
    Ok(spec)
}

/// Returns the name of the volume for the mount's claim. An existing volume is reused, since a pod
/// hangs if two of its volumes name the same claim.
fn ensure_claim_volume(spec: &mut Value, mount: &Mount) -> Value {
    let wanted = parse_model_claim(&mount.claim);
    let mut volumes = items_mut(&mut spec["volumes"]).iter_mut();
    if let Some(volume) = volumes.find(|volume| model_of_volume(volume) == wanted) {
        // Without readOnly on the volume itself, an SELinux node would relabel the files.
        volume["persistentVolumeClaim"] = json!({ "claimName": mount.claim, "readOnly": true });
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

/// No mount point can be made inside a model's folder, which is read-only.
fn check_not_nested(container: &Value, mounts: &[Mount], model_volumes: &[Value]) -> Result<()> {
    let existing = items(&container["volumeMounts"]).iter();
    let of_models = existing.filter(|mount| model_volumes.contains(&mount["name"]));
    for outer in of_models.filter_map(|mount| mount["mountPath"].as_str()) {
        let is_inside = |mount: &&Mount| {
            Path::new(&mount.path)
                .parent()
                .is_some_and(|parent| parent.starts_with(outer))
        };
        if let Some(inner) = mounts.iter().find(is_inside) {
            return Err(Error::invalid(format!(
                "{} would be inside the read-only model at {}; write {}:{outer} for the same \
                 model, or set the annotation modelcache.dev/mount-path",
                inner.path,
                quoted(outer),
                inner.model
            )));
        }
    }
    Ok(())
}

fn mount_models(container: &mut Value, mounts: &[MountWithVolume]) -> Result<()> {
    for MountWithVolume { mount, volume } in mounts {
        let mut volume_mount = json!({ "name": volume, "mountPath": mount.path, "readOnly": true });
        if let Some(sub_path) = &mount.sub_path {
            volume_mount["subPath"] = json!(sub_path);
        }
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
