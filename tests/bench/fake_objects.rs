//! Nodes and Pods with the fields and the sizes that those of a GPU cluster have.

use crate::harness::{Value, json};

fn digest(seed: usize) -> String {
    format!("sha256:{:064x}", seed as u128 * 0x9e37_79b9_7f4a_7c15)
}

/// Entries named `<prefix>-<number>`, as a JSON object.
fn entries(prefix: &str, count: usize, value: &str) -> serde_json::Map<String, Value> {
    (0..count)
        .map(|index| (format!("{prefix}-{index}"), json!(value)))
        .collect()
}

pub fn node_conditions(heartbeat: &str) -> Value {
    let condition = |type_, status| {
        json!({
            "type": type_, "status": status, "reason": format!("Kubelet{type_}"),
            "message": "kubelet is posting its status",
            "lastHeartbeatTime": heartbeat, "lastTransitionTime": "2026-01-01T00:00:00Z",
        })
    };
    json!([
        condition("MemoryPressure", "False"),
        condition("DiskPressure", "False"),
        condition("PIDPressure", "False"),
        condition("Ready", "True"),
    ])
}

/// It has 40 labels, and the 50 images that a kubelet lists at most.
pub fn node(name: &str, group: &str) -> Value {
    let mut labels = entries("feature.node.kubernetes.io/property", 36, "true");
    labels.extend([
        ("modelcache.dev/group".into(), json!(group)),
        ("kubernetes.io/hostname".into(), json!(name)),
        ("kubernetes.io/os".into(), json!("linux")),
        ("topology.kubernetes.io/zone".into(), json!("zone-a")),
    ]);
    let image = |index| {
        let repository = format!("registry.example.com/platform/image-{index}");
        let names = [
            format!("{repository}@{}", digest(index)),
            format!("{repository}:v1.2.3"),
        ];
        json!({ "names": names, "sizeBytes": 1_000_000_000 })
    };
    let resources = json!({ "cpu": "192", "memory": "2Ti", "pods": "110", "nvidia.com/gpu": "8" });
    json!({
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": entries("cloud.example.com/setting", 8, &digest(1)),
        },
        "spec": { "providerID": format!("cloud:///zone-a/{name}") },
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": node_conditions("2026-01-01T00:00:00Z"),
            "addresses": [{ "type": "Hostname", "address": name }],
            "images": Vec::from_iter((0..50).map(image)),
        },
    })
}

fn container(name: &str) -> Value {
    let variable =
        |index| json!({ "name": format!("SETTING_{index}"), "value": "some-typical-value" });
    let probe = json!({ "httpGet": { "path": "/healthz", "port": 8080 } });
    json!({
        "name": name,
        "image": format!("registry.example.com/team/{name}@{}", digest(2)),
        "args": ["--port=8080", "--config=/etc/app/config.yaml", "--log-format=json"],
        "env": Vec::from_iter((0..15).map(variable)),
        "resources": { "requests": { "cpu": "1", "memory": "1Gi" }, "limits": { "memory": "2Gi" } },
        "livenessProbe": probe,
        "readinessProbe": probe,
        "volumeMounts": [{ "name": "config", "mountPath": "/etc/app" }],
    })
}

/// A pod with a sidecar, which mounts no model.
pub fn other_pod(name: &str, node: &str) -> Value {
    json!({
        "metadata": {
            "name": name,
            "labels": entries("app.example.com/label", 8, "some-typical-value"),
            "annotations": entries("app.example.com/checksum", 4, &digest(3)),
        },
        "spec": {
            "nodeName": node,
            "containers": [container("app"), container("sidecar")],
            "volumes": [{ "name": "config", "configMap": { "name": "config" } }],
        },
    })
}

pub fn daemon_pod(node: &str, group: &str) -> Value {
    let claim = json!({ "claimName": format!("modelcache-{group}") });
    json!({
        "metadata": {
            "name": node,
            "labels": { "modelcache.dev/group": group, "app.kubernetes.io/component": "daemon" },
        },
        "spec": {
            "nodeName": node,
            "serviceAccountName": "modelcache-daemon",
            "containers": [container("daemon")],
            "volumes": [{ "name": "config", "persistentVolumeClaim": claim }],
        },
    })
}
