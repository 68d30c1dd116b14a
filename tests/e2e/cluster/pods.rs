//! Pods mount models, and ask their node's daemon about them.

use super::{lab::*, pod::Pod};
use crate::harness::*;

#[test]
fn a_pod_of_any_user_reads_its_model_and_can_change_nothing() {
    let lab = turn();
    let model = lab.cache("plain", MIB + 60, &["h100"]);
    lab.cache("neighbour", MIB + 61, &["h100"]);
    lab.await_condition("cmodel plain", "Ready=True/Cached");
    lab.await_condition("cmodel neighbour", "Ready=True/Cached");
    eventually("status lists the claim", || {
        lab.get("cmodel plain")["status"]["claims"] == json!(["plain.h100"])
    });
    let owners = || {
        lab.sh(&format!(
            "find {} -printf '%p %U %G %m\\n' | sort",
            on_disk("node1", "/srv/h100/models/default/plain").display()
        ))
    };
    eventually("no progress is posted", || !owners().contains("progress"));
    let before = owners();

    // The second user is the daemon's own, who owns the files.
    for (name, user, sub_path, folder) in [
        ("stranger", 4321, "current", "/model"),
        ("owner", 65532, "", "/model/current"),
    ] {
        let mut pod = Pod::new(name).claiming("plain.h100", sub_path);
        pod.0["spec"]["securityContext"]["runAsUser"] = json!(user);
        pod.0["spec"]["securityContext"]["fsGroup"] = json!(777);
        lab.create(pod);
        lab.assert_reads(name, folder, &model);
        for write in [
            "touch new",
            "chmod 666 config.json",
            "rm empty",
            "mv sub other",
        ] {
            lab.exec(name, &format!("cd {folder}; {write}"))
                .fails(1, &["Read-only file system"]);
        }
    }
    let revision = lab.revision("cmodel plain");
    assert_eq!(
        lab.exec("owner", "ls /model | grep -vx current").stdout,
        format!("{revision}\n{revision}.json\n")
    );
    assert_eq!(owners(), before);
}

#[test]
fn the_documented_pods_and_lookups_work_and_need_no_control_plane_or_origin() {
    let lab = turn();
    let model = lab
        .sandbox
        .model("HuggingFaceTB/SmolLM2-135M-Instruct", MIB + 62);
    lab.label("node2", "h100");
    lab.sh(&documented("first model"));
    lab.await_nodes("cmodel smollm", 2, 2);
    let from_docs = |block: &str, pod: Pod| {
        let base = lab.sandbox.write("base.json", pod.0.to_string());
        let patch = lab.sandbox.write("patch.yaml", documented(block));
        Pod(serde_json::from_str(&lab.sh(&format!(
            "kubectl patch --local -f {base} --patch-file {patch} -o json \
             | sed 's/\"image\": \".*\"/\"image\": \"lab.local\\/busybox:1\"/'"
        )))
        .unwrap())
    };
    lab.create(from_docs("label", Pod::new("labelled").with_tools(&lab)));
    lab.assert_reads("labelled", "/mnt/models/smollm", &model);
    let found = lab.exec(
        "labelled",
        concat!(
            r#"cd "$(python -c 'import huggingface_hub as hub; "#,
            r#"print(hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct"))')"
           pwd; sha256sum model.safetensors; ! touch new "$HF_HUB_CACHE/new"
           cat "$(python -c 'import huggingface_hub as hub; "#,
            r#"print(hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "#,
            r#""sub/config.json"))')""#,
        ),
    );
    assert_says(
        &found.succeeds().stdout,
        &[&model.commit, model.weights.sha256(), "layers"],
    );

    let asker = from_docs(
        "lookup volume",
        Pod::new("asker").on("node2").with_tools(&lab),
    );
    lab.sandbox.origin.set_down(true);
    lab.scale(0);
    lab.create(from_docs("claim", Pod::new("warm")));
    lab.create(asker);
    lab.try_apply(Pod::new("refused").labelled("smollm").0)
        .fails(1, &["pods.modelcache.dev"]);
    lab.assert_reads("warm", "/mnt/models", &model);
    lab.await_running("asker");
    let python = format!("python - <<'END'\n{}END", documented("lookup python"));
    for script in [
        documented("lookup curl"),
        documented("lookup grpcurl"),
        python,
    ] {
        assert_says(
            &lab.exec("asker", &script).succeeds().stdout,
            &["node2", "smollm.h100", &model.commit],
        );
    }
    lab.scale(2);
}

#[test]
fn pods_that_come_before_their_model_or_any_node_wait_and_start_by_themselves() {
    let lab = turn();
    lab.group("cold", &[], json!({}));
    // The source has a typo at first, so no revision is known when the pods are admitted.
    let model = lab.sandbox.model("lab/early", 6 * MIB + 63);
    lab.try_resource(
        "CachedModel",
        "early",
        json!({ "source": "lab/erly", "nodeGroups": ["cold"] }),
    )
    .succeeds();
    lab.await_condition("cmodel early", "Stalled=True/SourceNotFound");
    let hold = lab.sandbox.origin.hold(WEIGHTS, 4 * MIB as u64);
    assert_says(
        &lab.create(
            Pod::new("labelled")
                .labelled("early")
                .reporting("/mnt/models/early"),
        ),
        &["the pod will wait for early"],
    );
    lab.create(
        Pod::new("plain")
            .claiming("early.cold", "current")
            .reporting("/model"),
    );
    lab.try_apply(Pod::new("typo").labelled("erly").0)
        .fails(1, &["has no model erly", "kubectl get cachedmodels"]);
    lab.sh("kubectl delete cmodel early");
    lab.try_resource(
        "CachedModel",
        "early",
        json!({ "source": "lab/early", "nodeGroups": ["cold"] }),
    )
    .succeeds();
    lab.await_condition("cmodel early", "Ready=True/ScaledToZero");

    lab.label("node2", "cold");
    eventually("progress is logged", || {
        lab.log("labelled", "modelcache-wait")
            .contains("4.0 MiB of 6.0 MiB is here")
    });
    assert!(
        ["labelled", "plain"]
            .iter()
            .all(|it| lab.pod(it)["status"]["phase"] == "Pending")
    );
    drop(hold);
    for pod in ["labelled", "plain"] {
        lab.await_running(pod);
        eventually("it has reported", || {
            lab.log(pod, "app").lines().count() == 4
        });
        assert_says(&lab.log(pod, "app"), &[model.weights.sha256()]);
    }
}

#[test]
fn copies_go_to_few_nodes_which_pods_prefer_and_a_cold_node_fetches_for_its_pod() {
    let lab = turn();
    lab.group("few", &["node2", "node3"], json!({}));
    lab.await_nodes("cng few", 2, 2);
    let model = lab.sandbox.model("lab/few", MIB + 64);
    lab.try_resource(
        "CachedModel",
        "few",
        json!({ "source": "lab/few", "nodeGroups": ["few"], "copies": 1 }),
    )
    .succeeds();
    lab.await_nodes("cmodel few", 1, 1);
    let is_node2 = lab.get("cmodel few")["status"]["holders"] == json!(["node2"]);
    let warm = if is_node2 { "node2" } else { "node3" };
    let cold = if is_node2 { "node3" } else { "node2" };
    eventually("the cold node has heard of it", || {
        lab.lookup(cold, "few")["reason"] == "Standby"
    });
    let labelled = || {
        lab.sh(&format!(
            "kubectl get nodes -o name -l warm.modelcache.dev/{}",
            lab.revision("cmodel few")
        ))
    };
    eventually("the warm node is labelled", || {
        labelled() == format!("node/{}", node_name(warm))
    });
    for name in ["a", "b", "c"] {
        lab.create(Pod::new(name).labelled("few"));
        assert_eq!(lab.await_running(name)["spec"]["nodeName"], node_name(warm));
    }

    lab.sandbox.origin.set_down(true);
    lab.create(Pod::new("cold").labelled("few").on(cold));
    lab.assert_reads("cold", "/mnt/models/few", &model);
    eventually("both nodes are labelled", || {
        labelled().lines().count() == 2
    });
    lab.sh("kubectl delete pod cold");
    lab.await_nodes("cmodel few", 1, 1);
    assert_eq!(
        (
            lab.lookup(cold, "few")["hit"].clone(),
            labelled().lines().count()
        ),
        (json!(true), 2)
    );
}

#[test]
fn the_control_plane_can_touch_only_its_own_labels_and_claims() {
    let lab = turn();
    let try_as_it = |line: &str| {
        lab.try_sh(&format!(
            "kubectl --as system:serviceaccount:modelcache:modelcache {line} --dry-run=server"
        ))
    };
    let patch = |body: Value| {
        lab.try_sh(&format!(
            "kubectl proxy --as system:serviceaccount:modelcache:modelcache \
                 --unix-socket proxy & trap 'kill $!; rm proxy' EXIT; \
                 until test -S proxy; do sleep 0.1; done
         curl -s --unix-socket proxy -X PATCH -H 'content-type: application/merge-patch+json' \
             -d '{body}' 'localhost/api/v1/nodes/node2?dryRun=All'"
        ))
        .stdout
    };
    assert_says(
        &patch(json!({ "metadata": { "labels": { "warm.modelcache.dev/x": "true" } } })),
        &[r#""kind": "Node""#],
    );
    for body in [
        json!({ "spec": { "unschedulable": true } }),
        json!({ "metadata": { "labels": { "gpu": "x" } } }),
        json!({ "metadata": { "labels": { "kubernetes.io/os": null } } }),
    ] {
        assert_says(&patch(body), &["may change only the labels"]);
    }

    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "resources": { "requests": { "storage": "1" } },
    });
    lab.try_apply(json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": { "name": "taken.h100" },
        "spec": spec,
    }))
    .succeeds();
    try_as_it("delete pvc taken.h100").fails(1, &["modelcache-local"]);
    lab.cache("taken", MIB + 65, &["h100"]);
    assert_says(
        &lab.await_condition("cmodel taken", "Degraded=True/KubernetesRefused"),
        &["taken.h100"],
    );
    lab.sh("kubectl delete pvc taken.h100");
    lab.await_condition("cmodel taken", "Degraded=False/AsExpected");
    eventually("it is bound", || {
        lab.get("cmodel taken")["status"]["claims"] == json!(["taken.h100"])
    });
}

#[test]
fn the_examples_are_admitted() {
    let lab = turn();
    lab.sh("kubectl create namespace examples");
    eventually("it has its account", || {
        !lab.get("serviceaccount default -n examples").is_null()
    });
    for (example, mount) in [
        ("vllm", "qwen3"),
        ("vllm-adapters", "adapters"),
        ("sglang", "qwen3"),
        ("llama-cpp", "qwen3-gguf"),
    ] {
        lab.sh(&format!(
            "kubectl -n examples apply -f {}/../examples/{example}.yaml",
            env!("CARGO_MANIFEST_DIR")
        ));
        let pod = eventually_some("it has a pod", || {
            lab.items(&format!("pods -n examples -l app={example}"))
                .pop()
        });
        assert_says(
            &pod["spec"]["containers"][0].to_string(),
            &[&format!("\"/mnt/models/{mount}\""), "HF_HUB_OFFLINE"],
        );
        let has_compile_cache = pod["spec"]["containers"][1]["name"] == "modelcache-save";
        assert_eq!(has_compile_cache, example != "llama-cpp");
    }
    lab.sh("kubectl -n examples delete deployments --all");
}
