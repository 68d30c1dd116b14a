//! Pushes, on a cluster.

use nix::sys::signal::Signal;

use super::{
    lab::*,
    pod::Pod,
    self_service::{AS_TENANT, become_admin_of},
};
use crate::harness::*;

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
fn an_interrupted_push_resumes_and_a_folder_that_is_unsafe_or_changes_is_refused() {
    const PUSH: &str = "push slow --name slow --group slow -o json";
    let lab = turn();
    lab.group(
        "slow",
        &["node2"],
        json!({ "bandwidth": { "origin": "4Mi" } }),
    );
    lab.await_condition("cng slow", "Ready=True/Running");
    let begin_push = || {
        let push = lab.spawn_plugin(PUSH);
        eventually("some pieces have arrived", || {
            resumable_bytes(on_disk("node2", "/srv/slow")) >= 8 * MIB as u64
        });
        push
    };
    let served = current("node2", "slow", "slow");

    let model = lab.sandbox.folder_with_model("slow", 48 * MIB + 207);
    let mut push = begin_push();
    push.logged(" of 48.0 MiB, ");
    push.kill();
    lab.await_condition("cmodel slow", "Stalled=True/AwaitingUpload");
    assert!(!served.exists());

    let report = lab.plugin(PUSH).succeeds().json();
    assert!(
        report["sentBytes"].as_u64() < Some(41 * MIB as u64),
        "{report}"
    );
    lab.await_condition("cmodel slow", "Ready=True/Cached");

    for (command, cause) in [
        ("ln -s ../values.json", "leaves the folder"),
        ("mkfifo", "no regular file"),
    ] {
        lab.sh(&format!("{command} slow/bad"));
        lab.plugin(PUSH).fails(1, &["slow/bad", cause]);
        lab.sh("rm slow/bad");
    }

    lab.sandbox.folder_with_model("slow", 48 * MIB + 208);
    let mut push = begin_push();
    push.signal(Signal::SIGSTOP);
    lab.sandbox.folder_with_model("slow", MIB);
    push.signal(Signal::SIGCONT);
    push.finish().fails(1, &["has changed meanwhile"]);

    let status = &lab.get("cmodel slow")["status"];
    assert_eq!(status["targetRevision"], report["revision"]);
    model.assert_in(served);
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
