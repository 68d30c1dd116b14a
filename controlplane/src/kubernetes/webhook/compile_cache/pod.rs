//! Adds a compile cache to a pod's spec: the folder, the engines' variables, and our containers.
//!
//! Editing a spec for the second time changes nothing.

use std::{collections::BTreeSet, path::Path};

use modelcache_manifest::{Error, Result, compile_cache::FOLDER};
use serde_json::{Value, json};

use super::{
    containers::{self, Surroundings, TOKEN_FILE},
    resources,
};
use crate::kubernetes::{
    names::{PRODUCT, WAIT_CONTAINER, compile_cache::*},
    webhook::{
        annotations::{CONTAINERS, split_list},
        json::{find_or_push, items, items_mut},
    },
};

pub const VOLUMES: [&str; 2] = [FOLDER_VOLUME, TOOLS_VOLUME];
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";

/// Each engine's variable, and its folder. The folders must not change, as archives name them.
const FOLDER_VARIABLES: [(&str, &str); 9] = [
    ("VLLM_CACHE_ROOT", "vllm"),
    ("SGLANG_CACHE_DIR", "sglang"),
    ("SGLANG_JIT_CACHE_DIR", "sglang-jit"),
    ("TORCHINDUCTOR_CACHE_DIR", "inductor"),
    ("TRITON_CACHE_DIR", "triton"),
    ("FLASHINFER_WORKSPACE_BASE", "flashinfer"),
    ("DG_JIT_CACHE_DIR", "deep-gemm"),
    ("TILELANG_CACHE_DIR", "tilelang"),
    ("CUDA_CACHE_PATH", "cuda"),
];
/// Inductor keeps precompiled headers outside its cache, so it would build them after a hit too.
const PRECOMPILE_HEADERS: &str = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS";

fn variables() -> impl Iterator<Item = (&'static str, String)> {
    let folders = FOLDER_VARIABLES.into_iter();
    folders
        .map(|(name, folder)| (name, format!("{FOLDER}/{folder}")))
        .chain([(PRECOMPILE_HEADERS, "0".into())])
}

pub fn is_our_variable(name: &str) -> bool {
    variables().any(|(ours, _)| ours == name)
}

/// Removes the containers of an earlier admission, as in a pod that is restored from a backup.
pub fn remove_containers(spec: &mut Value) {
    for field in ["initContainers", "containers"] {
        if let Some(containers) = spec.get_mut(field).and_then(Value::as_array_mut) {
            containers.retain(|container| !is_ours(container));
        }
    }
}

pub fn is_ours(container: &Value) -> bool {
    let ours = [INSTALL_CONTAINER, RESTORE_CONTAINER, SAVE_CONTAINER];
    ours.iter().any(|name| container["name"] == *name)
}

/// One container gets the folder. It is the first that the pod names for its models or as its
/// default, or else the first with a device such as a GPU, or else the first.
pub fn choose_server<'a>(metadata: &Value, spec: &'a Value) -> Result<&'a Value> {
    let containers = items(&spec["containers"]).iter();
    let mut containers = containers.filter(|container| container["name"] != SAVE_CONTAINER);
    let annotation = |name: &str| metadata["annotations"][name].as_str().unwrap_or_default();
    let mut names = split_list(annotation(CONTAINERS)).chain([annotation(DEFAULT_CONTAINER)]);
    let has_device = |container: &&Value| {
        let limits = container["resources"]["limits"].as_object();
        limits.is_some_and(|limits| limits.keys().any(|name| name.contains('/')))
    };

    let named = names.find_map(|name| containers.clone().find(|it| it["name"] == name));
    named
        .or_else(|| containers.clone().find(has_device))
        .or_else(|| containers.next())
        .ok_or_else(|| Error::invalid("it has no container"))
}

/// Returns the spec with the cache added. `taken_variables` are set through `envFrom`.
pub fn inject(
    spec: &Value,
    server_name: &Value,
    taken_variables: &BTreeSet<String>,
    surroundings: &Surroundings,
) -> Result<Value> {
    let mut spec = spec.clone();
    remove_containers(&mut spec);
    add_volumes(&mut spec)?;

    let name = json!({ "name": server_name });
    let server = find_or_push(&mut spec["containers"], "name", name);
    mount_folder(server)?;
    for (name, value) in variables().filter(|(name, _)| !taken_variables.contains(*name)) {
        let variable = json!({ "name": name, "value": value });
        find_or_push(&mut server["env"], "name", variable);
    }
    let server = server.clone();

    let restore = containers::restore(&server, surroundings);
    let after_install = add_install(&mut spec, &server, surroundings);
    items_mut(&mut spec["initContainers"]).insert(after_install, restore);

    // A sidecar delays the server by one of the kubelet's rounds, so only a pod that ends gets one.
    let ends = matches!(spec["restartPolicy"].as_str(), Some("Never" | "OnFailure"));
    let save = containers::save(&spec, &server, ends, surroundings);
    let field = if ends { "initContainers" } else { "containers" };
    items_mut(&mut spec[field]).push(save);
    resources::check_fits(&spec, surroundings.limit_ranges)?;
    Ok(spec)
}

/// A pod may define the folder's volume itself, to set its medium or its size.
fn add_volumes(spec: &mut Value) -> Result<()> {
    for name in VOLUMES {
        let volume = json!({ "name": name, "emptyDir": {} });
        if !find_or_push(&mut spec["volumes"], "name", volume)["emptyDir"].is_object() {
            return Err(Error::invalid(format!(
                "its volume {name} is no emptyDir, and would be emptied; rename that"
            )));
        }
    }
    let token = json!({ "serviceAccountToken": { "audience": PRODUCT, "path": TOKEN_FILE } });
    let volume = json!({ "name": TOKEN_VOLUME, "projected": { "sources": [token] } });
    *find_or_push(&mut spec["volumes"], "name", volume.clone()) = volume.clone();
    Ok(())
}

/// A mount at the folder's path or above it would hide the folder, or leave it no mount point.
fn mount_folder(server: &mut Value) -> Result<()> {
    let mount = json!({ "name": FOLDER_VOLUME, "mountPath": FOLDER });
    let others = items(&server["volumeMounts"])
        .iter()
        .filter(|it| **it != mount);
    let mut paths = others.filter_map(|other| other["mountPath"].as_str());
    if let Some(path) = paths.find(|path| Path::new(FOLDER).starts_with(path)) {
        return Err(Error::invalid(format!(
            "its own mount at {path} covers {FOLDER}; mount that elsewhere"
        )));
    }
    find_or_push(&mut server["volumeMounts"], "mountPath", mount);
    Ok(())
}

/// Has our program copied into the pod, and returns the index after the container that does it.
/// The wait container does, unless its image is another. That saves a container's start.
fn add_install(spec: &mut Value, server: &Value, surroundings: &Surroundings) -> usize {
    let settings = surroundings.settings;
    for secret in settings.webhook.image_pull_secrets.iter().flatten() {
        let secret = json!({ "name": secret.name });
        find_or_push(&mut spec["imagePullSecrets"], "name", secret);
    }

    let install = containers::install(spec, server, surroundings);
    let init_containers = items_mut(&mut spec["initContainers"]);
    let wait_index = init_containers
        .iter()
        .position(|container| container["name"] == WAIT_CONTAINER);
    match wait_index {
        Some(index) if init_containers[index]["image"] == install["image"] => {
            containers::add_install_to_wait(&mut init_containers[index]);
            index + 1
        }
        _ => {
            let index = wait_index.map_or(0, |index| index + 1);
            init_containers.insert(index, install);
            index + 1
        }
    }
}
