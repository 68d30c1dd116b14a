//! Each mistake shows as a condition that names it, and that clears by itself once the mistake is
//! fixed.

use super::lab::*;
use crate::harness::*;

#[test]
fn a_missing_secret_and_a_wrong_token() {
    let lab = turn();
    let model = lab.sandbox.model("lab/private", MIB + 20);
    lab.sandbox.origin.restrict(
        "lab/private",
        Access::Private {
            token: "hf_SECRET".into(),
        },
    );
    let spec =
        json!({ "source": "lab/private", "nodeGroups": ["h100"], "secretRef": { "name": "hf" } });
    lab.try_resource("CachedModel", "private", spec).succeeds();
    assert_says(
        &lab.await_condition("cmodel private", "Stalled=True/SecretUnusable"),
        &["no Secret default/hf"],
    );

    let set_token = |token: &str| {
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": { "name": "hf" },
            "stringData": { "HF_TOKEN": token },
        });
        lab.try_apply(secret).succeeds();
    };
    set_token("hf_SECRET_but_wrong");
    assert_says(
        &lab.await_condition("cmodel private", "Stalled=True/AccessDenied"),
        &["Secret default/hf", "lab/private"],
    );
    eventually("it is a warning", || {
        lab.sh("kubectl events --for cachedmodel/private --types Warning")
            .contains("AccessDenied")
    });

    set_token("hf_SECRET\n");
    lab.await_condition("cmodel private", "Ready=True/Cached");
    model.assert_in(current("node1", "h100", "private"));
    let shown = lab.sh("kubectl get modelcache,events,configmaps -A -o json
                        kubectl -n modelcache logs -l app.kubernetes.io/name=modelcache --tail -1");
    assert!(!shown.contains("hf_SECRET"));
    lab.try_sh(&format!(
        "grep -r hf_SECRET {}",
        on_disk("node1", "/srv/h100").display()
    ))
    .fails(1, &[]);
}

#[test]
fn an_unknown_closed_empty_or_overlapping_group() {
    let lab = turn();
    let model = lab.cache("early", MIB + 21, &["h100", "later"]);
    assert_says(
        &lab.await_condition("cmodel early", "Stalled=True/UnknownGroup"),
        &["no CacheNodeGroup later", "h100"],
    );
    eventually("the other group has it meanwhile", || {
        current("node1", "h100", "early").exists()
    });

    lab.group(
        "later",
        &[],
        json!({ "allowedNamespaces": { "matchLabels": { "gpu-users": "yes" } } }),
    );
    assert_says(
        &lab.await_condition("cng later", "Ready=True/NoNodes"),
        &["check its selector"],
    );
    assert_says(
        &lab.await_condition("cmodel early", "Stalled=True/NamespaceNotAllowed"),
        &["later", "default"],
    );
    lab.sh("kubectl label namespace default gpu-users=yes");
    lab.await_condition("cmodel early", "Ready=True/Cached");
    model.assert_in(current("node1", "h100", "early"));

    let daemon = lab.daemon_pod("node1")["metadata"]["uid"].clone();
    lab.group(
        "rival",
        &[],
        json!({ "nodeSelector": { "kubernetes.io/hostname": "node1" } }),
    );
    assert_says(
        &lab.await_condition("cng rival", "Overlapping=True/SharedNodes"),
        &["node1 (served by h100) with h100"],
    );
    assert_says(
        &lab.await_condition("cng h100", "Overlapping=True/SharedNodes"),
        &["with rival"],
    );
    let rivals_pod = || {
        lab.items("pods -n modelcache -l modelcache.dev/group=rival")
            .pop()
            .unwrap_or_default()
    };
    eventually("the second daemon is kept off", || {
        condition(&rivals_pod(), "PodScheduled=False/Unschedulable")
            .is_some_and(|why| why.contains("anti-affinity"))
    });
    assert_eq!(lab.daemon_pod("node1")["metadata"]["uid"], daemon);
    lab.sh("kubectl delete cng rival");
    lab.await_condition("cng h100", "Overlapping=False/AsExpected");
}

#[test]
fn a_malformed_value_leaves_the_daemon_running_and_a_wrong_image_is_named() {
    let lab = turn();
    lab.group(
        "typo",
        &["node2"],
        json!({ "daemon": { "image": "lab.local/absent:1", "imagePullPolicy": "Never" } }),
    );
    assert_says(
        &lab.await_condition("cng typo", "Degraded=True/PrepareFailed"),
        &["on node2", "image lab.local/absent:1"],
    );
    let set = |daemon: Value| lab.patch("cng typo", json!({ "spec": { "daemon": daemon } }));
    set(json!({ "image": null }));
    lab.await_condition("cng typo", "Ready=True/Running");

    let daemon = lab.daemon_pod("node2")["metadata"]["uid"].clone();
    set(json!({ "resources": { "requests": { "memory": "1GB" } } }));
    assert_says(
        &lab.await_condition("cng typo", "Stalled=True/InvalidSpec"),
        &["daemon.resources.requests.memory", "1GB"],
    );
    set(json!({ "resources": { "requests": { "memory": "8Gi" } } }));
    assert_says(
        &lab.await_condition("cng typo", "Stalled=True/KubernetesRefused"),
        &["less than or equal to memory limit"],
    );
    set(json!({ "resources": null }));
    lab.await_condition("cng typo", "Ready=True/Running");
    assert_eq!(lab.daemon_pod("node2")["metadata"]["uid"], daemon);
}
