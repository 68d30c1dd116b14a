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

use super::resources;
use crate::kubernetes::{
    names::{NODE_SERVICE, compile_cache::*},
    settings::Settings,
    webhook::{
        init_containers::{restricted_security_context, wait_security_context},
        json::{find_or_push, items_mut},
    },
};

pub const TOKEN_FILE: &str = "token";
const TOKEN_FOLDER: &str = "/modelcache/token";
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
        "resources": resources::like(server),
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
    container["resources"] = resources::like(server);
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
    if let Some(resources) = resources::for_saving(spec, surroundings.limit_ranges) {
        container["resources"] = resources;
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
    let loader = format!("{TOOLS}/{LOADER}");
    let program = format!("{TOOLS}/{PROGRAM}");
    json!({
        "name": name,
        "image": server["image"],
        "command": [loader, "--library-path", TOOLS, program],
        "env": variables.map(|(name, value)| json!({ "name": name, "value": value })),
        "volumeMounts": [
            { "name": FOLDER_VOLUME, "mountPath": FOLDER },
            tools_mount(),
            { "name": TOKEN_VOLUME, "mountPath": TOKEN_FOLDER, "readOnly": true },
        ],
        "securityContext": context,
    })
}
