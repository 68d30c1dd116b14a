//! Tests the keys and the advice, on pods as the API server would show them.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Digest, PinId, Reason, Result};
use modelcache_proto::fleet::AdviseRequest;
use serde_json::{Value, from_value, json};

use super::{
    advice::{self, Advice, SHORT_WAIT},
    key::{self, Located},
    pod::CompilePod,
    table::{Archive, KeyedPod, Stored},
};
use crate::kubernetes::{
    cluster::view::{ClusterView, DaemonState},
    crds::compile_cache::CompileKey,
    names::{GROUP, compile_cache::*},
    testing::*,
};

const RESTORE_END: &str = "/status/initContainerStatuses/0/state/terminated/finishedAt";

/// A pod on the node `up` that mounts the model `m`. Its folder is being filled.
pub fn starting(name: &str) -> Value {
    let server = json!({
        "name": "server",
        "image": "vllm:latest",
        "args": ["--port=1"],
        "env": [
            { "name": "LEVEL", "value": "3" },
            { "name": "POD", "valueFrom": { "fieldRef": { "fieldPath": "metadata.name" } } },
        ],
        "readinessProbe": {},
        "volumeMounts": [
            { "name": FOLDER_VOLUME, "mountPath": "/c" },
            { "name": "v", "mountPath": "/m", "subPath": "current" },
        ],
    });
    let restoring = json!({ "name": RESTORE_CONTAINER, "imageID": "docker.io/vllm@sha256:11" });
    plain(&format!("team/{name}"))
        .with(&["metadata", "annotations", ANNOTATION], "true")
        .on_node("up")
        .mounting("m.g")
        .with(&["spec", "serviceAccountName"], "default")
        .with(&["spec", "containers"], [server])
        .with(&["status", "initContainerStatuses"], [restoring])
}

fn edited(mut pod: Value, pointer: &str, value: Value) -> Value {
    *pod.pointer_mut(pointer).unwrap() = value;
    pod
}

/// Ends the restore with this report, a minute ago.
pub fn restored(mut pod: Value, report: Value) -> Value {
    let exit = json!({
        "exitCode": 0,
        "finishedAt": seconds_ago(60),
        "message": report.to_string(),
    });
    pod["status"]["initContainerStatuses"][0]["state"] = json!({ "terminated": exit });
    pod
}

pub fn missed(name: &str) -> Value {
    let report = json!({ "result": "Miss", "fingerprint": usual_key().fingerprint() });
    restored(starting(name), report)
}

pub fn hit(name: &str) -> Value {
    let cache = usual_key().name().unwrap();
    let report = json!({ "result": "Hit", "name": cache, "uid": cache });
    restored(starting(name), report)
}

pub fn exited(pod: Value, exit_code: i32, restarts: i32) -> Value {
    let status = json!({
        "name": "server",
        "restartCount": restarts,
        "state": { "terminated": { "exitCode": exit_code, "finishedAt": seconds_ago(1) } },
    });
    pod.with(&["status", "containerStatuses"], [status])
}

pub fn ready(pod: Value) -> Value {
    let condition = json!({ "type": "Ready", "status": "True" });
    pod.with(&["status", "conditions"], [condition])
}

pub fn daemon() -> Option<DaemonState> {
    Some(DaemonState {
        processor: "x86_64".into(),
        ..DaemonState::default()
    })
}

fn locate(pod: Value, node_labels: &[(&str, &str)], revision: &str) -> Result<Located> {
    let mut cluster = TestCluster::new();
    cluster.add_model_volume("team/m");
    let mut node = plain("up").labelled(GROUP, "g");
    for (name, value) in node_labels {
        node = node.labelled(name, value);
    }
    add(&mut cluster.objects.nodes, node);
    let view = ClusterView {
        daemons: &daemon(),
        ..cluster.view()
    };
    let pod: CompilePod = from_value(pod).unwrap();
    key::locate(&pod, &view, &|_, _, _| Some(revision.into()))
}

pub fn keyed(pod: Value) -> KeyedPod {
    let located = locate(pod.clone(), &[], "111111111111");
    KeyedPod::new(Arc::new(from_value(pod).unwrap()), located)
}

fn key_of(pod: Value) -> CompileKey {
    keyed(pod).located.unwrap().key
}

pub fn usual_key() -> CompileKey {
    key_of(starting("first"))
}

pub fn cache(key: &CompileKey) -> Value {
    plain(&format!("team/{}", key.name().unwrap()))
        .with(&["spec"], json!({ "key": key, "nodeGroup": "g" }))
        .with(&["status", "sizeBytes"], 10)
}

pub fn stored(cache: Value) -> Stored {
    Stored {
        cache: Arc::new(from_value(cache).unwrap()),
        archive: Some(Archive {
            pin: PinId(Digest::of("archive")),
            bytes: 10,
            is_lost: false,
        }),
    }
}

#[test]
fn each_part_of_the_key_misses_and_is_named() {
    let caches = [stored(cache(&usual_key()))];
    let changed = |pointer: &str, value: Value| key_of(edited(starting("p"), pointer, value));
    let on_node = |name, revision| locate(starting("p"), &[(name, "x")], revision).unwrap().key;
    let mut with_gpus = starting("p");
    with_gpus["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] = json!("2");
    let mut with_command = starting("p");
    with_command["spec"]["containers"][0]["command"] = json!(["serve"]);
    let label = starting("p").with(&["metadata", "annotations", ANNOTATION], "v2");
    let image = "/status/initContainerStatuses/0/imageID";

    for (key, part) in [
        (
            changed("/spec/serviceAccountName", json!("b")),
            "ServiceAccount",
        ),
        (key_of(label), "label"),
        (
            changed(image, json!("docker.io/vllm@sha256:22")),
            "image digest",
        ),
        (key_of(with_command), "command"),
        (
            changed("/spec/containers/0/args/0", json!("-x")),
            "arguments",
        ),
        (
            changed("/spec/containers/0/env/0/value", json!("2")),
            "variables (LEVEL)",
        ),
        (on_node("zone", "222222222222"), "models"),
        (key_of(with_gpus), "devices"),
        (on_node("nvidia.com/gpu.product", "111111111111"), "GPU"),
        (
            on_node("node.kubernetes.io/instance-type", "111111111111"),
            "GPU",
        ),
        (
            on_node("nvidia.com/cuda.driver.major", "111111111111"),
            "driver",
        ),
        (
            CompileKey {
                processor: "aarch64".into(),
                ..usual_key()
            },
            "processor",
        ),
    ] {
        let finding = advice::find(&key, &caches).unwrap();
        assert!(
            finding.miss.ends_with(&format!("differs in: {part}")),
            "{finding:?}"
        );
        assert_ne!(key.name(), usual_key().name());
    }

    for key in [
        changed("/spec/containers/0/image", json!("mirror/vllm:v1")),
        changed(image, json!("sha256:11")),
        changed("/spec/containers/0/env/1/name", json!("NODE")),
        on_node("zone", "111111111111"),
        key_of(starting("p").with(&["metadata", "annotations", ANNOTATION], " True")),
    ] {
        assert_eq!(advice::find(&key, &caches).unwrap().miss, "");
    }
}

#[test]
fn a_pod_waits_for_its_digest_only_if_that_could_make_it_a_hit() {
    let unreported = || starting("p").with(&["status"], json!({}));
    let caches = [stored(cache(&usual_key()))];
    assert_eq!(advice::find(&key_of(unreported()), &caches), None);

    let other = edited(unreported(), "/spec/containers/0/args/0", json!("-x"));
    assert_ne!(advice::find(&key_of(other), &caches).unwrap().miss, "");
    let pinned = edited(
        unreported(),
        "/spec/containers/0/image",
        json!("vllm:1@sha256:11"),
    );
    assert_eq!(advice::find(&key_of(pinned), &caches).unwrap().miss, "");
}

#[test]
fn an_ignored_variable_may_differ_among_the_pods_that_ignore_it() {
    let ignoring = |value: &str| {
        let pod = edited(
            starting("p"),
            "/spec/containers/0/env/0/value",
            json!(value),
        );
        key_of(pod.with(
            &["metadata", "annotations", IGNORED_VARIABLES],
            "RANK, LEVEL",
        ))
    };
    assert_eq!(ignoring("3"), ignoring("4"));
    assert_ne!(ignoring("3"), usual_key());
}

#[test]
fn a_server_that_hangs_gets_a_clean_start_however_long_its_probe_takes() {
    let running = |restarts: i32, ended: i64, unready_since: i64| {
        let last = json!({ "terminated": { "exitCode": 0, "finishedAt": seconds_ago(ended) } });
        let server = json!({
            "name": "server",
            "restartCount": restarts,
            "state": { "running": {} },
            "lastState": last,
        });
        let since = seconds_ago(unready_since);
        let unready = json!({ "type": "Ready", "status": "False", "lastTransitionTime": since });
        let pod = edited(hit("p"), RESTORE_END, json!(seconds_ago(6000)))
            .with(&["status", "containerStatuses"], [server])
            .with(&["status", "conditions"], [unready]);
        advise(pod, None, &AdviseRequest::default())
    };
    assert_eq!(running(3, 1, 6010), Advice::Clear);
    assert_eq!(running(2, 1, 6010), Advice::Wait(SHORT_WAIT));
    // These restarts came before a reboot, and then after a long time of being Ready.
    assert_eq!(running(3, 6020, 6010), Advice::Wait(SHORT_WAIT));
    assert!(matches!(running(3, 1, 100), Advice::Stop(_)));
}

#[test]
fn a_pod_outside_the_groups_has_no_key() {
    let error = locate(starting("p").on_node("elsewhere"), &[], "1").unwrap_err();
    assert_eq!(error.reason, Reason::UnknownGroup);
}

fn advise(pod: Value, stored: Option<&Stored>, request: &AdviseRequest) -> Advice {
    advice::advise(&keyed(pod), stored, request, seconds_ago(0))
}

fn quiet() -> AdviseRequest {
    AdviseRequest {
        quiet_bytes: Some(10),
        ..AdviseRequest::default()
    }
}

fn without_probe(pod: Value) -> Value {
    edited(pod, "/spec/containers/0/readinessProbe", Value::Null)
}

#[test]
fn only_a_ready_pod_or_one_that_has_succeeded_uploads_whatever_it_claims() {
    let uploads = |pod| advise(pod, None, &quiet()) == Advice::Upload(10);
    assert!(uploads(ready(missed("p"))));
    let of_job = |pod: Value| pod.with(&["spec", "restartPolicy"], "Never");
    assert!(uploads(of_job(exited(without_probe(missed("p")), 0, 0))));

    let moved_tag = json!([{ "name": "server", "imageID": "vllm@sha256:22" }]);
    let other_key = json!({ "result": "Miss", "fingerprint": "of another revision" });
    for pod in [
        missed("p"),
        ready(starting("p")),
        ready(hit("p")),
        of_job(exited(missed("p"), 0, 0)),
        of_job(exited(without_probe(missed("p")), 1, 0)),
        exited(without_probe(missed("p")), 0, 0),
        ready(missed("p")).deleted(),
        ready(missed("p")).with(&["status", "containerStatuses"], moved_tag),
        ready(restored(starting("p"), other_key)),
    ] {
        assert!(!uploads(pod.clone()), "{pod}");
    }
}

#[test]
fn a_server_with_no_probe_must_be_quiet_for_longer() {
    let first_advice = |pod| advise(pod, None, &AdviseRequest::default());
    let quiet_for = |seconds| Advice::AwaitQuiet(Duration::from_secs(seconds));
    assert_eq!(first_advice(ready(missed("p"))), quiet_for(5));
    assert_eq!(
        first_advice(ready(without_probe(missed("p")))),
        quiet_for(120)
    );
}

#[test]
fn the_third_failure_after_a_hit_clears_the_folder_and_the_pod_then_uploads() {
    let archive = stored(cache(&usual_key()));
    let asking = AdviseRequest::default();
    let after = |restarts| advise(exited(hit("p"), 1, restarts), Some(&archive), &asking);
    assert_eq!(after(1), Advice::Wait(SHORT_WAIT));
    assert_eq!(after(2), Advice::Clear);

    let cleared = AdviseRequest {
        has_cleared: true,
        ..quiet()
    };
    let again = |stored| advise(ready(hit("p")), stored, &cleared);
    assert_eq!(again(Some(&archive)), Advice::Wait(SHORT_WAIT));
    assert_eq!(again(None), Advice::Upload(10));
    let successor = stored(cache(&usual_key()).with(&["metadata", "uid"], "next"));
    assert!(matches!(again(Some(&successor)), Advice::Stop(_)));
}
