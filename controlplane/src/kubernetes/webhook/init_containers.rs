//! Builds the init containers that are added to a pod: one that waits for its models, and on
//! request those that pull its images meanwhile.

use modelcache_manifest::notice::TERMINATION_LOG;
use serde_json::{Value, json};

use super::{
    json::{find_or_push, items, items_mut},
    pod::{HUB_CACHE_PATH, HUB_VOLUME, MountWithVolume},
};
use crate::kubernetes::{
    crds::{
        common::Scalar,
        group::{CpuAndMemory, Resources},
    },
    names::WAIT_CONTAINER,
    objects::daemon_settings::USER,
    quantity,
};

/// The wait container mounts each model's whole claim in a folder under this path.
pub const CLAIMS_PATH: &str = "/modelcache/claims";
const PREPULL_PREFIX: &str = "modelcache-pull-";

/// What the chart and the group decide of the wait container.
#[derive(Default)]
pub struct WaitSettings {
    pub image: String,
    /// The names of Secrets in the pod's namespace.
    pub pull_secrets: Vec<String>,
    pub resources: Resources,
}

/// Whether an earlier admission has added this container.
pub fn is_ours(container: &Value) -> bool {
    let name = container["name"].as_str().unwrap_or_default();
    name == WAIT_CONTAINER || name.starts_with(PREPULL_PREFIX)
}

/// A kubelet pulls an image only when a container of it is to start. So each of these runs `true`
/// in the image of one of `servers`, while the node downloads the models.
pub fn prepull(spec: &Value, servers: &[Value]) -> Vec<Value> {
    let mut containers = json!([]);
    for (index, container) in servers.iter().enumerate() {
        let mut pulling = json!({
            "name": format!("{PREPULL_PREFIX}{index}"),
            "command": ["true"],
            "resources": resources_like_containers(spec),
        });
        for field in ["image", "imagePullPolicy", "securityContext"] {
            if let Some(value) = container.get(field) {
                pulling[field] = value.clone();
            }
        }
        find_or_push(&mut containers, "image", pulling);
    }
    items(&containers).into()
}

/// Builds the init container that holds the pod back until its models are on the node.
pub fn wait(
    spec: &Value,
    mounts: &[MountWithVolume],
    has_hub_cache: bool,
    settings: &WaitSettings,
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
        let sub_path = mount.sub_path.as_deref().unwrap_or_default();
        args.push(format!("{claim_path}/{sub_path}:{}", mount.path));
        let volume_mount = json!({ "name": volume, "mountPath": claim_path, "readOnly": true });
        find_or_push(&mut volume_mounts, "mountPath", volume_mount);
    }

    json!({
        "name": WAIT_CONTAINER,
        "image": settings.image,
        "imagePullPolicy": "IfNotPresent",
        "args": args,
        "env": [{ "name": "MODELCACHE_REPORT_TO", "value": TERMINATION_LOG }],
        "resources": given_resources(&settings.resources)
            .unwrap_or_else(|| resources_like_containers(spec)),
        "volumeMounts": volume_mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": wait_security_context(spec),
    })
}

fn given_resources(resources: &Resources) -> Option<Value> {
    let mut given = Value::Null;
    for (kind, amounts) in [
        ("requests", &resources.requests),
        ("limits", &resources.limits),
    ] {
        let CpuAndMemory { cpu, memory } = amounts.clone().unwrap_or_default();
        for (name, amount) in [("cpu", cpu), ("memory", memory)] {
            if let Some(text) = Scalar::text(&amount) {
                given[kind][name] = json!(text);
            }
        }
    }
    Some(given).filter(Value::is_object)
}

/// Copies the CPU and the memory of the container that requests the most. An init container runs
/// before that one, so it adds nothing to the pod's quota, and meets the same LimitRanges.
fn resources_like_containers(spec: &Value) -> Value {
    let mut resources = json!({});
    for (name, default) in [("cpu", "100m"), ("memory", "64Mi")] {
        let request = |own: &Value| quantity::parse(own["requests"][name].as_str()?);
        let all = items(&spec["containers"])
            .iter()
            .map(|container| &container["resources"]);
        let largest = all
            .filter_map(|own| Some((request(own)?, own)))
            .max_by(|a, b| a.0.total_cmp(&b.0));
        for kind in ["requests", "limits"] {
            let amount = largest.map_or(json!(default), |(_, own)| own[kind][name].clone());
            if !amount.is_null() {
                resources[kind][name] = amount;
            }
        }
    }
    resources
}

/// What Pod Security `restricted` asks of a container, apart from its user.
pub fn restricted_security_context() -> Value {
    json!({
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": { "drop": ["ALL"] },
        "seccompProfile": { "type": "RuntimeDefault" },
    })
}

pub fn wait_security_context(spec: &Value) -> Value {
    let mut context = restricted_security_context();
    context["runAsNonRoot"] = json!(true);
    // The pod's user is overridden only if it is root, since a platform may have assigned the user.
    if spec["securityContext"]["runAsUser"] == 0 {
        context["runAsUser"] = json!(USER);
    }
    context
}
