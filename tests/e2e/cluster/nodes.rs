//! Nodes as they really are: unprepared, tainted, long-named, late, and gone.

use std::{fs, os::unix::fs::MetadataExt};

use super::lab::*;
use crate::harness::*;

#[test]
fn without_prepare_a_root_owned_folder_works_and_no_job_runs() {
    let lab = turn();
    let writes = lab.writes().len();
    lab.group(
        "bare",
        &["node2"],
        json!({ "storage": { "local": { "prepare": false } } }),
    );
    let model = lab.cache("bare", MIB + 1, &["bare"]);
    eventually("the missing folder is named", || {
        condition(&lab.get("cng bare"), "Ready=False/DaemonStarting")
            .is_some_and(|it| it.contains("/srv/bare must exist"))
    });
    lab.await_condition("cmodel bare", "Ready=False/WaitingForDaemon");

    lab.lab(&["on", "node2", "install", "-d", "-m", "755", "/srv/bare"]);
    lab.await_condition("cmodel bare", "Ready=True/Cached");
    model.assert_in(current("node2", "bare", "bare"));
    assert_eq!(on_disk("node2", "/srv/bare").metadata().unwrap().uid(), 0);
    assert!(
        !lab.writes()[writes..]
            .iter()
            .any(|write| write.contains("jobs"))
    );
}

#[test]
fn a_tainted_node_works_with_the_longest_names_and_a_security_context_as_written() {
    let lab = turn();
    let node = node_name("node3");
    let group = "g".repeat(63);
    let name = "m".repeat(63);
    assert_eq!(node.len(), 253);
    lab.sh(&format!("kubectl taint node {node} gpu=yes:NoExecute"));
    let term = json!({
        "matchExpressions": [{
            "key": "kubernetes.io/hostname",
            "operator": "In",
            "values": ["node3"],
        }],
    });
    let daemon = json!({
        "podSecurityContext": { "runAsUser": 1234 },
        "resources": { "limits": { "memory": "700Mi" } },
    });
    let affinity = json!({
        "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] },
    });
    lab.group(
        &group,
        &[],
        json!({ "nodeAffinity": affinity, "daemon": daemon }),
    );
    assert_says(
        &lab.await_condition(&format!("cng {group}"), "Ready=True/NoNodes"),
        &["taint gpu", &node],
    );

    let model = lab.cache(&name, MIB + 2, &[&group]);
    assert_says(
        &lab.await_condition(&format!("cmodel {name}"), "Ready=False/NoUsableNode"),
        &["taints"],
    );

    lab.patch(
        &format!("cng {group}"),
        json!({ "spec": { "tolerations": [{ "key": "gpu", "operator": "Exists" }] } }),
    );
    lab.await_condition(&format!("cng {group}"), "Ready=True/Running");
    lab.await_condition(&format!("cmodel {name}"), "Ready=True/Cached");
    model.assert_in(current("node3", &group, &name));
    assert_eq!(
        current("node3", &group, &name).metadata().unwrap().uid(),
        1234
    );
    lab.await_condition(&format!("cnode {node}"), "Ready=True/Connected");
    eventually("that was an event", || {
        lab.sh(&format!("kubectl events --for cachenode/{node}"))
            .contains("Connected")
    });

    let pod = lab.daemon_pod("node3")["spec"].clone();
    assert_eq!(pod["securityContext"], json!({ "runAsUser": 1234 }));
    let resources = json!({
        "requests": { "cpu": "100m", "memory": "256Mi" },
        "limits": { "memory": "700Mi" },
    });
    assert_eq!(pod["containers"][0]["resources"], resources);
    lab.sh(&format!("kubectl taint node {node} gpu-"));
}

#[test]
fn nodes_that_come_later_get_the_pinned_commit_and_one_that_returns_empty_inherits_nothing() {
    let lab = turn();
    lab.group("late", &[], json!({}));
    let model = lab.cache("late", MIB + 3, &["late"]);
    lab.await_condition("cmodel late", "Ready=True/ScaledToZero");
    lab.sandbox.model("lab/late", MIB + 4);

    lab.label("node2", "late");
    lab.lab(&["add", "node4"]);
    lab.label("node4", "late");
    lab.await_nodes("cmodel late", 2, 2);
    ["node2", "node4"]
        .iter()
        .for_each(|node| model.assert_in(current(node, "late", "late")));

    lab.lab(&["stop", "node4"]);
    lab.await_condition("cnode node4", "Ready=False/NodeNotReady");
    lab.await_nodes("cmodel late", 1, 1);
    eventually("its record forgets", || {
        lab.get("cnode node4")["status"]["models"].is_null()
    });
    fs::remove_dir_all(on_disk("node4", "/srv/late")).unwrap();
    // Damage the peer's replica, so that node4 has to read the origin, where the download can be
    // held.
    fs::remove_file(current("node2", "late", "late").join(WEIGHTS)).unwrap();
    fs::remove_dir_all(on_disk("node2", "/srv/late/blobs")).unwrap();
    let hold = lab.sandbox.origin.hold(WEIGHTS, 0);
    lab.lab(&["start", "node4"]);
    eventually("it fetches again", || {
        assert_ne!(lab.get("cmodel late")["status"]["nodes"]["ready"], 2);
        assert_ne!(
            lab.get("cnode node4")["status"]["models"][0]["state"],
            "Ready"
        );
        hold.waiting() > 0
    });
    drop(hold);
    lab.await_nodes("cmodel late", 2, 2);
    model.assert_in(current("node4", "late", "late"));

    // While a dead node's pod holds a deleted claim, the living daemons are left running.
    let living = lab.daemon_pod("node2")["metadata"]["uid"].clone();
    lab.lab(&["remove", "node4"]);
    lab.await_condition("cnode node4", "Ready=False/NodeNotReady");
    lab.sh("kubectl -n modelcache delete pvc modelcache-late --wait=false");
    assert_says(
        &lab.await_condition("cng late", "Stalled=True/ClaimInUse"),
        &["on node4, which is down"],
    );
    assert_eq!(lab.daemon_pod("node2")["metadata"]["uid"], living);

    lab.sh("kubectl delete node node4; \
            kubectl -n modelcache delete pods --field-selector spec.nodeName=node4 --force");
    eventually("its record goes", || lab.get("cnode node4").is_null());
    lab.await_condition("cng late", "Ready=True/Running");
    lab.await_nodes("cmodel late", 1, 1);
}
