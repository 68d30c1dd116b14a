//! The kinds of pods that get a compile cache.

use super::*;

#[test]
fn pytorch_compiles_on_one_node_and_runs_no_compiler_on_another() {
    let lab = turn();
    group_on(&lab, "torch", &["node2", "node3"], json!({}));
    lab.cache("torch", MIB + 300, &["h100", "torch"]);
    lab.await_condition("cmodel torch", "Ready=True/Cached");
    let pod = |name, node| {
        let pod = Pod::new(name).labelled("torch").on(node);
        pod.compiling_with_torch(&lab, "true")
    };

    lab.create(pod("first", "node2"));
    let first = lab.torch_report("first");
    assert_eq!(first["counters"]["fxgraph_cache_miss"], 1, "{first}");
    assert!(first["compilations"].as_array().unwrap().len() > 1);
    assert_says(text(&first["ninja"]), &["op.so"]);

    // One node of each group holds the archive. So node3 has it only for holding the model.
    let cache = lab.await_saved("first");
    eventually("it is fetched ahead", || {
        archive_on("node3", "torch", &cache).exists()
            && archive_on("node1", "h100", &cache).exists()
    });

    lab.create(pod("second", "node3"));
    let second = lab.torch_report("second");
    lab.assert_start("second", "Hit", &[text(&cache["metadata"]["name"])]);
    assert_eq!(second["counters"]["fxgraph_cache_hit"], 1, "{second}");
    assert!(
        second["counters"]["fxgraph_cache_miss"].is_null(),
        "{second}"
    );
    assert_eq!(second["compilations"], json!([]));
    assert_eq!(second["output"], first["output"]);
    assert_says(text(&second["ninja"]), &["no work to do"]);
    assert_eq!(second["built_at"], first["built_at"]);
}

#[test]
fn twenty_pods_at_once_give_one_archive_and_a_node_that_lacks_it_fetches_it() {
    let lab = turn();
    group_on(&lab, "crowd", &["node2", "node3"], json!({}));
    let mut crowd = server("crowd", "crowd");
    crowd.0["spec"]["nodeSelector"] = json!({ "modelcache.dev/group": "crowd" });
    lab.deploy(crowd, 20);
    let pods = lab.await_rollout("crowd");
    for pod in &pods {
        eventually("it has no more to do", || {
            lab.log(pod, "modelcache-save")
                .contains("nothing more to do")
        });
    }

    let has_uploaded = |pod: &&String| lab.log(pod, "modelcache-save").contains("uploaded");
    let uploaders: Vec<_> = pods.iter().filter(has_uploaded).collect();
    assert_eq!(uploaders.len(), 1, "{uploaders:?}");
    let caches = lab.items("compilecaches");
    assert_eq!(caches.len(), 1);

    // With no model in its key, the archive is not fetched ahead to another group.
    assert!(!archive_on("node1", "h100", &caches[0]).exists());
    lab.create(server("late", "crowd"));
    assert_eq!(&lab.kernel_of("late"), uploaders[0]);
}

#[test]
fn any_user_with_a_read_only_root_gets_it_and_the_pods_own_variables_stay() {
    let lab = turn();
    lab.namespace("users");
    let minimum = json!({ "type": "Container", "min": { "memory": "200Mi" } });
    lab.try_apply(json!({
        "apiVersion": "v1",
        "kind": "LimitRange",
        "metadata": { "name": "minimum", "namespace": "users" },
        "spec": { "limits": [minimum] },
    }))
    .succeeds();
    lab.sh("kubectl -n users create configmap paths --from-literal VLLM_CACHE_ROOT=/tmp/vllm");
    lab.lab(&["busybox-image", "lab.local/as-user:1", "4321"]);

    let as_user = |name: &str, user: Value| {
        let mut pod = server(&format!("users/{name}"), "true");
        pod.0["spec"]["securityContext"]["runAsUser"] = Value::Null;
        pod.set_variable("TRITON_CACHE_DIR", "/tmp/triton");
        let server = pod.server();
        server["image"] = json!("lab.local/as-user:1");
        server["envFrom"] = json!([{ "configMapRef": { "name": "paths" } }]);
        server["securityContext"]["runAsUser"] = user;
        server["securityContext"]["readOnlyRootFilesystem"] = json!(true);
        pod
    };
    // Only its image says which user the first pod has.
    lab.save_kernels(as_user("first", Value::Null));
    assert_eq!(lab.create(as_user("second", json!(1_000_700_000))), "");
    assert_eq!(lab.kernel_of("users/second"), "first");

    let script =
        "echo more >> $CUDA_CACHE_PATH/kernel; mkdir $CUDA_CACHE_PATH/new $SGLANG_CACHE_DIR
                  echo $TRITON_CACHE_DIR $VLLM_CACHE_ROOT";
    let ran = lab.exec("users/second", script).succeeds();
    assert_eq!(ran.stdout.trim(), "/tmp/triton /tmp/vllm");

    let mut as_documented = Pod::new("documented");
    let block: Value = serde_saphyr::from_str(&documented("compile cache")).unwrap();
    as_documented.0["metadata"]["annotations"] = block["metadata"]["annotations"].clone();
    let admitted = lab.try_out(as_documented).succeeds().json();
    assert_eq!(admitted["spec"]["containers"][1]["name"], "modelcache-save");
    let unchanged = lab.try_out(server("off", "false")).succeeds().json();
    assert!(unchanged["spec"]["initContainers"].is_null());
}

#[test]
fn a_job_completes_and_the_next_one_hits() {
    let lab = turn();
    let _jobs = lab.afterwards("kubectl delete jobs --all");
    let kernel_in = |name: &str| {
        run_job(
            &lab,
            name,
            "job",
            &format!("{COMPILE}; cat $CUDA_CACHE_PATH/kernel"),
        );
        lab.sh(&format!(
            "kubectl wait --for condition=Complete job/{name} --timeout 200s >&2
             kubectl logs -c app job/{name}"
        ))
    };
    let first = kernel_in("first");
    assert!(first.starts_with("first-"), "{first}");
    assert_eq!(kernel_in("second"), first);
}
