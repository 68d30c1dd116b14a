//! Pushes, exports and imports, on a cluster.

use std::fs;

use super::{
    lab::*,
    pod::Pod,
    self_service::{AS_TENANT, become_admin_of},
    sources::site,
};
use crate::harness::*;

const FIND_BY_HUB_NAME: &str = r#"
    cd "$(python -c "import huggingface_hub as hub; print(hub.snapshot_download('$NAME'))")"
    pwd; sha256sum model.safetensors"#;

#[test]
fn a_pushed_model_reaches_every_node_rolls_and_outlasts_its_nodes() {
    let lab = turn();
    lab.group(
        "pushed",
        &["node2", "node3"],
        json!({ "storage": { "perNamespaceLimit": "16Mi" } }),
    );
    lab.await_condition("cng pushed", "Ready=True/Running");
    let push = || lab.plugin("push tuned --name tuned --group pushed -o json");
    lab.sandbox.folder_with_model("tuned", 3 * MIB + 200);
    push().succeeds();
    lab.plugin("wait tuned --nodes 2").succeeds();

    let model = lab.sandbox.folder_with_model("tuned", 3 * MIB + 201);
    let report = push().succeeds().json();
    assert_eq!(report["sentBytes"], model.weights.size());
    lab.plugin("wait tuned --nodes 2").succeeds();
    assert_eq!(lab.revision("cmodel tuned"), report["revision"]);
    assert_eq!(
        lab.get("cmodel tuned")["metadata"]["annotations"],
        Value::Null
    );
    lab.create(Pod::new("server").labelled("tuned"));
    lab.assert_reads("server", "/mnt/models/tuned", &model);
    lab.sh("kubectl delete pod server");

    lab.sandbox.folder_with_model("tuned", 12 * MIB);
    push().fails(1, &["the limit of namespace default"]);
    lab.plugin("gc").succeeds();

    lab.sh(&format!(
        "kubectl label node {} modelcache.dev/group-",
        node_name("node3")
    ));
    assert_says(
        &lab.await_condition("cmodel tuned", "Degraded=True/SingleCopy"),
        &["only node2 has"],
    );
    lab.lab(&["add", "node4"]);
    let _remove = lab.afterwards(&format!(
        "{SCRIPT} remove node4; kubectl delete node node4 --ignore-not-found"
    ));
    lab.label("node4", "pushed");
    lab.await_nodes("cmodel tuned", 2, 2);
    model.assert_in(current("node4", "pushed", "tuned"));
    lab.await_condition("cmodel tuned", "Degraded=False/AsExpected");

    lab.sh("kubectl label node node2 node4 modelcache.dev/group-");
    assert_says(
        &lab.await_condition("cmodel tuned", "Ready=False/UploadLost"),
        &["push it again"],
    );
}

#[test]
fn only_whoever_may_write_the_model_uploads_and_a_digest_gives_nothing() {
    let lab = turn();
    for namespace in ["pusher", "onlooker"] {
        lab.namespace(namespace);
    }
    become_admin_of(&lab, "pusher");
    let model = lab.sandbox.folder_with_model("private", 2 * MIB + 202);
    let push = |more: &str| {
        lab.plugin(&format!(
            "push private --name m --group h100 -o json {more}"
        ))
    };

    push(AS_TENANT).fails(1, &["--role=modelcache-upload"]);
    lab.sh(
        "kubectl -n modelcache create rolebinding pusher --role=modelcache-upload \
         --serviceaccount pusher:owner",
    );
    let _unbind = lab.afterwards("kubectl -n modelcache delete rolebinding pusher");
    let own = push(AS_TENANT).succeeds().json();
    push(&format!("{AS_TENANT} -n onlooker")).fails(1, &["Kubernetes refuses"]);

    // The node has every byte, and still asks another namespace for all of them.
    let other = push("-n onlooker").succeeds().json();
    assert_eq!(other["sentBytes"], own["sentBytes"]);
    assert!(other["sentBytes"].as_u64() >= Some(model.weights.size()));
    assert_ne!(other["revision"], own["revision"]);

    let address = lab.service("modelcache");
    let grant = |caller: &str, request: Value| {
        lab.grpcurl(
            "node1",
            &address,
            caller,
            "internal.v1.UploadGrants/Grant",
            request,
        )
    };
    for name in ["m", "absent"] {
        let request = json!({ "namespace": "onlooker", "name": name });
        assert_says(
            &grant("owner -n pusher", request.clone()).stderr,
            &["PermissionDenied", "may not update"],
        );
        assert_says(&grant("", request.clone()).stderr, &["Unauthenticated"]);
        let of_a_job = "default -n onlooker --audience modelcache-upload";
        assert_says(
            &grant(of_a_job, request).stderr,
            &["PermissionDenied", "not of the Job"],
        );
        let guess = json!({ "namespace": "onlooker", "name": name, "writeProof": "1.0" });
        assert_says(
            &grant("", guess).stderr,
            &["PermissionDenied", "lacks the annotation"],
        );
    }

    // A pipeline in the cluster needs only a token.
    lab.sandbox.write("private/notes", "from CI");
    lab.sh("kubectl -n pusher create token owner > token");
    let in_cluster = format!(
        "cd {}; modelcache push private --name m -n pusher -o json --control-plane {address} \
         --tls-ca ca.crt --tls-server-name modelcache --token-file token",
        lab.sandbox.path("")
    );
    assert_eq!(
        lab.spawn_on("node2", &in_cluster)
            .finish()
            .succeeds()
            .json()["sentBytes"],
        7
    );
}

#[test]
fn an_export_makes_the_same_manifests_ready_with_no_origin_and_pods_find_hub_names() {
    let lab = turn();
    let model = lab.cache("carried", 3 * MIB + 203, &["h100"]);
    lab.await_condition("cmodel carried", "Ready=True/Cached");
    let daemon = lab.daemon_pod("node1");
    lab.sh(&documented("export from a node")
        .replace("DAEMON_POD", text(&daemon["metadata"]["name"]))
        .replace("qwen3", "carried")
        .replace("team-a", "default"));
    lab.sh("kubectl delete cmodel carried");
    lab.sandbox.origin.set_down(true);

    lab.group("gapped", &["node2"], json!({}));
    lab.namespace("outsider");
    let spec = json!({ "source": "hf://lab/carried", "nodeGroups": ["gapped"] });
    for namespace in ["default", "outsider"] {
        lab.cache_in(namespace, "carried", spec.clone());
    }
    lab.await_condition("cng gapped", "Ready=True/Running");
    let mut damaged = fs::read(lab.sandbox.path("carried.tar")).unwrap();
    damaged[2 * MIB] ^= 1;
    lab.sandbox.write("damaged.tar", damaged);
    lab.plugin("import damaged.tar")
        .fails(1, &["does not have the SHA-256"]);
    lab.plugin("import carried.tar").succeeds();
    lab.await_condition("cmodel carried", "Ready=True/Cached");
    assert_eq!(lab.get("cmodel carried")["status"]["commit"], model.commit);

    let minio = site(&lab).minio(&[]);
    let mirrored = Content::noise(204, MIB);
    minio.upload(&[("m/model.safetensors", &mirrored)]);
    let keys: String = minio
        .access()
        .iter()
        .map(|(name, value)| format!(" --from-literal {name}={value}"))
        .collect();
    lab.sh(&format!("kubectl create secret generic mirror{keys}"));
    let _forget = lab.afterwards("kubectl delete secret mirror");
    let spec = json!({
        "source": minio.uri("m"),
        "nodeGroups": ["gapped"],
        "secretRef": { "name": "mirror" },
        "hubName": "acme/mirrored",
    });
    lab.try_resource("CachedModel", "mirrored", spec).succeeds();

    lab.create(
        Pod::new("server")
            .labelled("carried,mirrored")
            .with_tools(&lab),
    );
    lab.await_running("server");
    let find = |name: &str| {
        lab.exec("server", &format!("NAME={name}\n{FIND_BY_HUB_NAME}"))
            .succeeds()
            .stdout
    };
    assert_says(
        &find("lab/carried"),
        &[&model.commit, model.weights.sha256()],
    );
    assert_says(&find("acme/mirrored"), &[mirrored.sha256()]);
    lab.await_condition(
        "cmodel carried -n outsider",
        "Resolved=False/OriginUnavailable",
    );

    let shared =
        json!({ "source": "hf://lab/carried", "nodeGroups": ["gapped"], "namespaceSelector": {} });
    lab.try_resource("ClusterCachedModel", "base", shared)
        .succeeds();
    lab.plugin("import carried.tar -n _cluster").succeeds();
    lab.await_condition("ccmodel base", "Ready=True/Cached");
}

#[test]
fn a_node_adopts_the_hub_cache_that_it_had_before() {
    let lab = turn();
    let model = lab.sandbox.model("lab/adopted", 3 * MIB + 205);
    let script =
        "HF_HUB_CACHE=/srv/huggingface/hub hf download lab/adopted; chmod -R a+rX /srv/huggingface";
    lab.spawn_on("node1", script).finish().succeeds();
    let sent = lab.sandbox.origin.bytes_sent_of(WEIGHTS);

    let job = documented("adopt a cache")
        .replace("gpu-node-1", "node1")
        .replace("MODELCACHE_IMAGE", "lab.local/modelcache:1")
        .replace("Qwen/Qwen3-8B", "lab/adopted")
        .replace("https://huggingface.co", &lab.sandbox.origin.endpoint())
        .replace("/mnt/nvme/modelcache", "/srv/h100")
        .replace("/mnt/nvme/huggingface", "/srv/huggingface");
    lab.sh(&format!(
        "kubectl apply -f {}",
        lab.sandbox.write("adopt.yaml", job)
    ));
    let _delete = lab.afterwards("kubectl delete -f adopt.yaml");
    lab.sh("kubectl wait -f adopt.yaml --for condition=Complete --timeout 200s");

    lab.try_resource(
        "CachedModel",
        "adopted",
        json!({ "source": "hf://lab/adopted", "nodeGroups": ["h100"] }),
    )
    .succeeds();
    lab.await_condition("cmodel adopted", "Ready=True/Cached");
    lab.plugin("gc --pulled").succeeds();
    assert_eq!(
        files_in(&on_disk("node1", "/srv/h100/models/_pulled")),
        [""; 0]
    );
    model.assert_in(current("node1", "h100", "adopted"));
    assert_eq!(lab.sandbox.origin.bytes_sent_of(WEIGHTS), sent);
}
