//! Tests the edits of a pod's spec, without an API server.

use modelcache_manifest::Result;
use serde_json::{Value, from_value, json};

use super::{containers::Surroundings, pod};
use crate::kubernetes::{
    names::{WAIT_CONTAINER, compile_cache::*},
    testing::{TestCluster, With},
    webhook::json::items,
};

fn server() -> Value {
    json!({ "containers": [{ "name": "server", "image": "vllm:1" }] })
}

fn inject(spec: &Value) -> Result<Value> {
    let minimum = json!({ "type": "Container", "min": { "cpu": "50m", "memory": "1Gi" } });
    let maximum = json!({ "type": "Pod", "max": { "cpu": "16" } });
    let range = json!({ "metadata": {}, "spec": { "limits": [minimum, maximum] } });
    let surroundings = Surroundings {
        settings: &TestCluster::new().settings,
        ca: "pem",
        limit_ranges: &[from_value(range).unwrap()],
    };
    let taken = ["CUDA_CACHE_PATH".to_owned()].into();
    pod::inject(spec, &json!("server"), &taken, &surroundings)
}

fn names(containers: &Value) -> Vec<&str> {
    let containers = items(containers).iter();
    containers.map(|it| it["name"].as_str().unwrap()).collect()
}

#[test]
fn the_wait_container_installs_the_tools_only_if_it_is_of_this_release() {
    let with_wait = |image: &str| {
        let wait = json!({ "name": WAIT_CONTAINER, "image": image });
        let spec = server().with(&["initContainers"], json!([wait, { "name": "own" }]));
        inject(&spec).unwrap()["initContainers"].clone()
    };
    let same = with_wait("modelcache:1");
    assert_eq!(names(&same), [WAIT_CONTAINER, RESTORE_CONTAINER, "own"]);
    assert_eq!(same[0]["volumeMounts"][0]["name"], TOOLS_VOLUME);
    assert_eq!(
        names(&with_wait("modelcache:0")),
        [WAIT_CONTAINER, INSTALL_CONTAINER, RESTORE_CONTAINER, "own"]
    );
}

#[test]
fn only_a_pod_that_ends_gets_a_sidecar_and_a_second_admission_changes_nothing() {
    let lasting = inject(&server()).unwrap();
    assert_eq!(names(&lasting["containers"]), ["server", SAVE_CONTAINER]);
    let job = inject(&server().with(&["restartPolicy"], "OnFailure")).unwrap();
    assert_eq!(names(&job["containers"]), ["server"]);
    assert_eq!(job["initContainers"][2]["restartPolicy"], "Always");

    for spec in [lasting, job] {
        assert_eq!(inject(&spec).unwrap(), spec);
    }
}

#[test]
fn the_pods_own_variables_stay() {
    let mut spec = server();
    spec["containers"][0]["env"] = json!([{ "name": "TRITON_CACHE_DIR", "value": "/mine" }]);
    let variables = inject(&spec).unwrap()["containers"][0]["env"].clone();
    let values = |name: &str| -> Vec<_> {
        let named = items(&variables).iter().filter(|it| it["name"] == name);
        named.map(|it| it["value"].clone()).collect()
    };
    assert_eq!(values("TRITON_CACHE_DIR"), ["/mine"]);
    assert_eq!(values("CUDA_CACHE_PATH"), [""; 0]);
    assert_eq!(values("VLLM_CACHE_ROOT"), ["/modelcache/compile/vllm"]);
}

#[test]
fn our_containers_share_the_servers_user_but_not_its_privileges_or_its_gpu() {
    let mut spec = server();
    spec["containers"][0]["securityContext"] = json!({ "runAsUser": 7, "privileged": true });
    spec["containers"][0]["resources"]["limits"] = json!({ "cpu": "8", "nvidia.com/gpu": "1" });
    let spec = inject(&spec).unwrap();
    let restore = &spec["initContainers"][1];
    let save = &spec["containers"][1];
    for container in [restore, save] {
        assert_eq!(container["securityContext"]["runAsUser"], 7);
        assert!(container["securityContext"]["privileged"].is_null());
    }
    assert_eq!(restore["resources"], json!({ "limits": { "cpu": "8" } }));
    let amounts = json!({ "cpu": "100m", "memory": "1Gi" });
    assert_eq!(
        save["resources"],
        json!({ "requests": amounts, "limits": amounts })
    );
}

#[test]
fn a_volume_that_others_may_share_is_never_taken_for_the_folder() {
    let claim = json!({ "name": FOLDER_VOLUME, "persistentVolumeClaim": { "claimName": "c" } });
    let error = inject(&server().with(&["volumes"], [claim])).unwrap_err();
    assert!(error.message.contains("no emptyDir"), "{error}");

    for path in ["/modelcache/compile", "/modelcache/"] {
        let mut spec = server();
        spec["containers"][0]["volumeMounts"] = json!([{ "name": "shared", "mountPath": path }]);
        assert!(inject(&spec).unwrap_err().message.contains("covers"));
    }
}

#[test]
fn a_pod_at_its_namespaces_maximum_gets_no_cache() {
    let mut spec = server();
    spec["containers"][0]["resources"]["limits"]["cpu"] = json!("16");
    assert!(inject(&spec).unwrap_err().message.contains("LimitRange"));
}

#[test]
fn the_server_is_the_named_container_or_else_the_one_with_a_gpu() {
    let gpu = json!({ "name": "gpu", "resources": { "limits": { "amd.com/gpu": "1" } } });
    let spec = json!({ "containers": [{ "name": "proxy" }, gpu, { "name": "named" }] });
    let chosen = |annotations: Value| {
        let metadata = json!({ "annotations": annotations });
        pod::choose_server(&metadata, &spec).unwrap()["name"].clone()
    };
    assert_eq!(chosen(json!({})), "gpu");
    assert_eq!(
        chosen(json!({ "modelcache.dev/containers": "init, named" })),
        "named"
    );
}
