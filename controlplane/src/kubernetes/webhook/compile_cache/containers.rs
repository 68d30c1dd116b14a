//! Builds the containers that fill a pod's folder and save it.
//!
//! Both run our program in the server's image, as the server's user. So the kubelet reports that
//! image's digest before the server starts, and they can read what the server keeps private.

use k8s_openapi::api::core::v1::LimitRange;
use modelcache_manifest::{
    compile_cache::{FOLDER, LOADER, PROGRAM, TOOLS},
    notice::TERMINATION_LOG,
};
use serde_json::{Value, json};

use crate::kubernetes::{
    names::{NODE_SERVICE, compile_cache::*},
    quantity,
    settings::Settings,
    webhook::{
        init_containers::{restricted_security_context, wait_security_context},
        json::{find_or_push, items_mut},
    },
};

pub const TOKEN_FILE: &str = "token";
const TOKEN_FOLDER: &str = "/modelcache/token";
/// What the saving container requests. Its limits are the same, so a Guaranteed pod stays one.
const SAVE_RESOURCES: [(&str, &str); 2] = [("cpu", "100m"), ("memory", "128Mi")];
/// The fields of the server's security context that our containers share.
const SHARED_CONTEXT: [&str; 5] = [
    "runAsUser",
    "runAsGroup",
    "runAsNonRoot",
    "seLinuxOptions",
    "appArmorProfile",
];

/// What the containers depend on, apart from the pod.
pub struct Surroundings<'a> {
    pub settings: &'a Settings,
    /// Our CA, as PEM. A namespace with no model has no ConfigMap of it.
    pub ca: &'a str,
    pub limit_ranges: &'a [LimitRange],
}

fn tools_mount() -> Value {
    json!({ "name": TOOLS_VOLUME, "mountPath": TOOLS })
}

/// The init container that copies our program into the pod.
pub fn install(spec: &Value, server: &Value, surroundings: &Surroundings) -> Value {
    json!({
        "name": INSTALL_CONTAINER,
        "image": surroundings.settings.compile_caches.image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["install-tools", TOOLS],
        "resources": resources_like(server),
        "volumeMounts": [tools_mount()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": wait_security_context(spec),
    })
}

pub fn add_install_to_wait(wait: &mut Value) {
    let variable = json!({ "name": "MODELCACHE_INSTALL_TOOLS", "value": TOOLS });
    find_or_push(&mut wait["env"], "name", variable);
    find_or_push(&mut wait["volumeMounts"], "name", tools_mount());
}

pub fn restore(server: &Value, surroundings: &Surroundings) -> Value {
    let mut container = in_servers_image(RESTORE_CONTAINER, server, surroundings);
    container["args"] = json!(["restore-kernels", format!("--report-to={TERMINATION_LOG}")]);
    container["resources"] = resources_like(server);
    if let Some(policy) = server.get("imagePullPolicy") {
        container["imagePullPolicy"] = policy.clone();
    }
    container
}

/// As a sidecar, it is stopped when the server has ended, and may then upload.
pub fn save(spec: &Value, server: &Value, is_sidecar: bool, surroundings: &Surroundings) -> Value {
    let mut container = in_servers_image(SAVE_CONTAINER, server, surroundings);
    container["args"] = json!(["save-kernels"]);
    container["imagePullPolicy"] = json!("IfNotPresent");
    if is_sidecar {
        container["restartPolicy"] = json!("Always");
        items_mut(&mut container["args"]).push(json!("--after-server"));
    }
    // Resources of the whole pod are shared, and a further request could exceed them.
    if spec.get("resources").is_none() {
        let amounts = save_resources(surroundings.limit_ranges);
        container["resources"] = json!({ "requests": amounts, "limits": amounts });
    }
    container
}

fn in_servers_image(name: &str, server: &Value, surroundings: &Surroundings) -> Value {
    let namespace = &surroundings.settings.namespace;
    let variables = [
        (
            "MODELCACHE_DAEMON",
            format!("https://{NODE_SERVICE}.{namespace}.svc:7070"),
        ),
        ("MODELCACHE_CA_PEM", surroundings.ca.into()),
        (
            "MODELCACHE_TOKEN_FILE",
            format!("{TOKEN_FOLDER}/{TOKEN_FILE}"),
        ),
        // These override the image's, whose libraries and GPUs are not for our program.
        ("LD_PRELOAD", String::new()),
        ("NVIDIA_VISIBLE_DEVICES", "void".into()),
    ];
    let mut context = restricted_security_context();
    for field in SHARED_CONTEXT {
        if let Some(value) = server["securityContext"].get(field) {
            context[field] = value.clone();
        }
    }
    json!({
        "name": name,
        "image": server["image"],
        "command": [format!("{TOOLS}/{LOADER}"), "--library-path", TOOLS, format!("{TOOLS}/{PROGRAM}")],
        "env": variables.map(|(name, value)| json!({ "name": name, "value": value })),
        "volumeMounts": [
            { "name": FOLDER_VOLUME, "mountPath": FOLDER },
            tools_mount(),
            { "name": TOKEN_VOLUME, "mountPath": TOKEN_FOLDER, "readOnly": true },
        ],
        "securityContext": context,
    })
}

/// An init container with the server's CPU and memory adds nothing to the pod's quota.
fn resources_like(server: &Value) -> Value {
    let mut resources = json!({});
    for kind in ["requests", "limits"] {
        for name in ["cpu", "memory"] {
            if let Some(amount) = server["resources"][kind].get(name) {
                resources[kind][name] = amount.clone();
            }
        }
    }
    resources
}

/// Each amount is raised to the namespace's minimum for a container.
fn save_resources(ranges: &[LimitRange]) -> Value {
    let mut amounts = json!({});
    for (name, default) in SAVE_RESOURCES {
        let limits = ranges.iter().flat_map(|range| &range.spec);
        let limits = limits.flat_map(|spec| &spec.limits);
        let minimums = limits
            .filter(|limit| limit.type_ == "Container")
            .filter_map(|limit| Some(limit.min.as_ref()?.get(name)?.0.as_str()));
        let size = |text: &&str| quantity::parse(text).unwrap_or_default();
        let largest = minimums
            .chain([default])
            .max_by(|a, b| size(a).total_cmp(&size(b)));
        amounts[name] = json!(largest);
    }
    amounts
}
