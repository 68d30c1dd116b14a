//! Compile caches. Apart from the test with PyTorch, a shell script stands in for the compiler.

mod failures;
mod keys;
mod life_cycle;
mod pods;

use super::{compiling::*, lab::*, pod::Pod};
use crate::harness::*;

/// A pod on node1 that makes one small kernel, unless it finds it.
fn server(id: &str, label: &str) -> Pod {
    Pod::new(id).compiling(label, COMPILE).on("node1")
}

/// Creates a Job whose pods run `script`, and have no probe.
fn run_job(lab: &Lab, name: &str, label: &str, script: &str) {
    let mut pod = server(name, label).with_spec("restartPolicy", json!("Never"));
    pod.server()["command"][2] = json!(script);
    pod.server()["startupProbe"] = Value::Null;
    pod.0["spec"]["terminationGracePeriodSeconds"] = Value::Null;
    let annotations = &pod.0["metadata"]["annotations"];
    let template = json!({ "metadata": { "annotations": annotations }, "spec": pod.0["spec"] });
    lab.try_apply(json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": { "name": name },
        "spec": { "template": template, "backoffLimit": 0 },
    }))
    .succeeds();
}

/// Creates a group, and waits until pods on its nodes reach their daemon.
fn group_on(lab: &Lab, name: &str, nodes: &[&str], spec: Value) {
    lab.group(name, nodes, spec);
    for node in nodes {
        lab.lookup(node, "absent");
    }
}

fn is_gone(lab: &Lab, cache: &Value) -> bool {
    let caches = lab.items("compilecaches -A");
    let mut uids = caches.iter().map(|it| &it["metadata"]["uid"]);
    uids.all(|uid| *uid != cache["metadata"]["uid"])
}

#[track_caller]
fn await_drop(lab: &Lab, cache: &Value, cause: &str) {
    eventually("the CompileCache is gone", || is_gone(lab, cache));
    assert_says(&lab.await_event_of(cache, "CompileCacheDropped"), &[cause]);
}
