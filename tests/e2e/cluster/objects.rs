//! A group's volume, claim and DaemonSet, when others delete, edit and add to them.

use std::time::Instant;

use super::{lab::*, pod::Pod};
use crate::harness::*;

fn uid(lab: &Lab, what: &str) -> Value {
    lab.get(what)["metadata"]["uid"].clone()
}

#[track_caller]
fn await_replacement(lab: &Lab, what: &str, old: &Value, group: &str) {
    eventually(&format!("{what} is replaced"), || {
        ![old, &Value::Null].contains(&&uid(lab, what))
    });
    eventually("its daemon runs", || {
        lab.daemon_pod("node2")["status"]["containerStatuses"][0]["ready"] == true
    });
    lab.await_condition(&format!("cng {group}"), "Ready=True/Running");
}

#[test]
fn what_is_deleted_comes_back_or_its_holder_is_named() {
    let lab = turn();
    lab.group("mend", &["node2"], json!({}));
    lab.cache("mend", MIB + 10, &["mend"]);
    lab.await_condition("cmodel mend", "Ready=True/Cached");
    let requests = lab.sandbox.origin.requests().len();
    for kind in ["daemonset", "pvc", "pv"] {
        let what = format!("{kind} modelcache-mend -n modelcache");
        let old = uid(&lab, &what);
        lab.sh(&format!("kubectl delete {what} --wait=false"));
        await_replacement(&lab, &what, &old, "mend");
    }

    let context = json!({
        "runAsNonRoot": true, "runAsUser": 1, "allowPrivilegeEscalation": false,
        "capabilities": { "drop": ["ALL"] }, "seccompProfile": { "type": "RuntimeDefault" },
    });
    let spec = json!({
        "nodeName": "node2", "terminationGracePeriodSeconds": 1,
        "containers": [{ "name": "c", "image": "lab.local/busybox:1", "securityContext": context }],
        "volumes": [{ "name": "v", "persistentVolumeClaim": { "claimName": "modelcache-mend" } }],
    });
    let metadata = json!({ "name": "inspector", "namespace": "modelcache" });
    lab.try_apply(json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec }))
        .succeeds();
    let claim = "pvc modelcache-mend -n modelcache";
    let old = uid(&lab, claim);
    lab.sh(&format!(
        "kubectl -n modelcache wait --for condition=Ready pod/inspector --timeout 200s; \
         kubectl delete {claim} --wait=false"
    ));
    assert_says(
        &lab.await_condition("cng mend", "Stalled=True/ClaimInUse"),
        &["delete modelcache/inspector"],
    );
    lab.sh("kubectl -n modelcache delete pod inspector");
    await_replacement(&lab, claim, &old, "mend");
    assert_eq!(lab.lookup("node2", "mend")["hit"], true);
    assert_eq!(lab.sandbox.origin.requests().len(), requests);
}

#[test]
fn management_states_and_immutable_fields() {
    let lab = turn();
    lab.group("state", &["node2"], json!({}));
    let model = lab.cache("state", MIB + 11, &["state"]);
    lab.await_condition("cmodel state", "Ready=True/Cached");
    let manage = |state| lab.patch("cng state", json!({ "spec": { "managementState": state } }));
    let daemon_set = "daemonset modelcache-state -n modelcache";

    // Replace the DaemonSet with one that has another selector, as an older release might have left
    // it.
    manage("Unmanaged");
    lab.await_condition("cng state", "Ready=True/Unmanaged");
    let mut other = lab.get(daemon_set);
    other["metadata"] = json!({
        "name": "modelcache-state",
        "namespace": "modelcache",
        "labels": other["metadata"]["labels"],
    });
    other["spec"]["selector"]["matchLabels"]["old"] = json!("yes");
    other["spec"]["template"]["metadata"]["labels"]["old"] = json!("yes");
    lab.sh(&format!("kubectl delete {daemon_set}"));
    lab.await_renewals(2);
    assert!(lab.get(daemon_set).is_null());
    lab.try_apply(other).succeeds();
    let old = uid(&lab, daemon_set);
    lab.await_renewals(2);
    assert_eq!(uid(&lab, daemon_set), old);

    manage("Managed");
    await_replacement(&lab, daemon_set, &old, "state");
    assert!(lab.get(daemon_set)["spec"]["selector"]["matchLabels"]["old"].is_null());
    lab.patch(
        daemon_set,
        json!({ "spec": { "updateStrategy": { "rollingUpdate": { "maxUnavailable": 1 } } } }),
    );
    eventually("an edit is undone", || {
        lab.get(daemon_set)["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"] == "33%"
    });

    lab.patch(
        "cng state",
        json!({ "spec": { "storage": { "local": { "path": "/srv/moved" } } } }),
    );
    lab.await_condition("cng state", "Ready=True/Running");
    assert_eq!(
        lab.get("pv modelcache-state")["spec"]["local"]["path"],
        "/srv/moved"
    );
    eventually("the model is at the new path", || {
        current("node2", "moved", "state").exists()
    });

    manage("Removed");
    lab.await_condition("cng state", "Ready=True/Removed");
    eventually("nothing of it is left", || {
        lab.items("pv,pvc,daemonsets,pods,jobs,cachenodes -A -l modelcache.dev/group=state")
            .is_empty()
    });
    assert_says(
        &lab.await_condition("cmodel state", "Stalled=True/GroupRemoved"),
        &["group state"],
    );
    model.assert_in(current("node2", "moved", "state"));
}

#[test]
fn at_rest_nothing_is_written_though_others_add_defaults() {
    let lab = turn();
    // The API server rewrites these quantities in their canonical form.
    lab.group(
        "rest",
        &["node2"],
        json!({ "daemon": { "resources": { "limits": { "cpu": 1.5, "memory": "1024Mi" } } } }),
    );
    lab.cache("rest", MIB + 12, &["rest", "h100"]);
    lab.try_resource(
        "CachedModel",
        "failing",
        json!({ "source": "lab/absent", "nodeGroups": ["h100"] }),
    )
    .succeeds();
    lab.await_condition("cmodel rest", "Ready=True/Cached");
    lab.await_condition("cmodel failing", "Stalled=True/SourceNotFound");

    let daemon_set = "daemonset modelcache-rest -n modelcache";
    let theirs = json!({
        "spec": {
            "template": { "spec": { "tolerations": [{ "key": "theirs", "operator": "Exists" }] } },
        },
    });
    lab.patch(daemon_set, theirs);
    lab.sh(&format!(
        "kubectl annotate pv/modelcache-rest cnode/node2 theirs=yes; \
         kubectl rollout status {daemon_set}"
    ));
    lab.await_condition("cng rest", "Ready=True/Running");
    // Wait for the daemon and the claims themselves. A group stays Ready through a short restart,
    // and a model is Ready before its claims are bound.
    eventually("the new daemon has connected", || {
        lab.daemon_log("node2")
            .contains("connected to the control plane")
    });
    for (model, claims) in [
        ("rest", json!(["rest.h100", "rest.rest"])),
        ("failing", json!(["failing.h100"])),
    ] {
        eventually("its claims are bound", || {
            lab.get(&format!("cmodel {model}"))["status"]["claims"] == claims
        });
    }
    eventually("it has settled", || {
        let before = lab.writes().len();
        // Wait for twice the three seconds by which a status write can be delayed.
        lab.await_renewals(4);
        lab.writes().len() == before
    });

    let versions = || {
        let ours = [
            lab.items("modelcache,pv,pvc,daemonsets -A"),
            lab.items("configmaps,secrets -n modelcache"),
        ]
        .concat();
        ours.iter()
            .map(|it| {
                format!(
                    "{} {}",
                    it["metadata"]["name"], it["metadata"]["resourceVersion"]
                )
            })
            .collect::<Vec<_>>()
    };
    let writes = lab.writes().len();
    let before = versions();
    // Wait for longer than the periods of the daemons' free-space reports and of the CA's polls.
    lab.await_renewals(13);
    assert_eq!(lab.writes()[writes..], [""; 0]);
    assert_eq!(versions(), before);
    assert_eq!(
        lab.get(daemon_set)["spec"]["template"]["spec"]["tolerations"][0]["key"],
        "theirs"
    );
}

#[test]
fn progress_shows_and_is_written_every_few_seconds_at_most() {
    let lab = turn();
    lab.sandbox
        .origin
        .inject(Fault::Trickle(100_000).on(WEIGHTS));
    lab.cache("slow", 2 * MIB - 1, &["h100"]);
    lab.await_condition("cmodel slow", "Ready=False/Fetching");
    let started = Instant::now();
    let writes = lab.writes().len();
    let percent = |row: String| {
        row.split_once("Fetching, slowest ")?
            .1
            .split_once('%')?
            .0
            .parse::<u32>()
            .ok()
    };
    eventually("progress shows", || {
        percent(lab.sh("kubectl get cmodel slow")).is_some_and(|percent| percent > 0)
    });
    lab.await_condition("cmodel slow", "Ready=True/Cached");
    let written = lab.writes()[writes..]
        .iter()
        .filter(|write| write.contains("cachedmodels/slow/status"))
        .count() as u64;
    // Allow three more writes for the claim, the seal and Ready, which are not delayed.
    assert!(
        (3..=started.elapsed().as_secs() / 3 + 4).contains(&written),
        "{written} in {:?}",
        started.elapsed()
    );
}

#[test]
fn an_object_that_a_policy_keeps_from_changing_is_not_replaced() {
    let lab = turn();
    lab.group("fixed", &[], json!({}));
    let daemon_set = "daemonset modelcache-fixed -n modelcache";
    eventually("it exists", || !uid(&lab, daemon_set).is_null());
    let original = uid(&lab, daemon_set);

    // The policy's denial has the same code as the API server's for an immutable field.
    let _undo = lab.afterwards(
        "kubectl delete validatingadmissionpolicybinding,validatingadmissionpolicy fixed; \
         kubectl delete cng fixed",
    );
    let rule = json!({
        "apiGroups": ["apps"],
        "apiVersions": ["v1"],
        "resources": ["daemonsets"],
        "resourceNames": ["modelcache-fixed"],
        "operations": ["UPDATE"],
    });
    let policy = json!({
        "matchConstraints": { "resourceRules": [rule] },
        "validations": [{ "expression": "false", "message": "it is immutable by our rules" }],
    });
    let binding = json!({ "policyName": "fixed", "validationActions": ["Deny"] });
    for (kind, spec) in [
        ("ValidatingAdmissionPolicy", policy),
        ("ValidatingAdmissionPolicyBinding", binding),
    ] {
        lab.try_apply(json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": { "name": "fixed" },
            "spec": spec,
        }))
        .succeeds();
    }
    eventually("the policy is in force", || {
        let update = lab.try_sh(&format!(
            "kubectl annotate --dry-run=server {daemon_set} a=b"
        ));
        update.stderr.contains("our rules")
    });

    lab.patch(
        "cng fixed",
        json!({ "spec": { "storage": { "limit": "1Gi" } } }),
    );
    assert_says(
        &lab.await_condition("cng fixed", "Stalled=True/KubernetesRefused"),
        &["our rules"],
    );
    assert_eq!(uid(&lab, daemon_set), original);
}

#[test]
fn someone_elses_volume_of_the_same_name_is_never_deleted() {
    let lab = turn();
    let spec = json!({
        "capacity": { "storage": "1Gi" },
        "accessModes": ["ReadWriteOnce"],
        "hostPath": { "path": "/srv/theirs" },
    });
    let metadata = json!({ "name": "modelcache-clash" });
    lab.try_apply(json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": metadata,
        "spec": spec,
    }))
    .succeeds();
    let theirs = uid(&lab, "pv modelcache-clash");
    lab.group("clash", &[], json!({}));
    assert_says(
        &lab.await_condition("cng clash", "Stalled=True/KubernetesRefused"),
        &["PersistentVolume modelcache-clash"],
    );
    assert_eq!(uid(&lab, "pv modelcache-clash"), theirs);
    lab.sh("kubectl delete cng clash --cascade=foreground; kubectl delete pv modelcache-clash");
}

#[test]
fn every_kind_of_claim_asks_the_scheduler_to_retry_its_waiting_pod() {
    let lab = turn();
    // Each pod also asks for what no node has, so that it is still waiting once its claim is bound.
    let huge = json!({ "resources": { "requests": { "cpu": 999 }, "limits": { "cpu": 999 } } });
    let pod = Pod::new("early").claiming("asked.h100", "current");
    lab.create(pod.read_only().on("absent"));
    lab.cache("asked", MIB + 13, &["h100"]);
    lab.group("asked", &["node2"], json!({ "daemon": huge }));
    lab.writer("asked", "touch w", json!({ "container": huge }));
    lab.written("asked-writer", "asked", "h100");

    for claims in [
        "pvc --field-selector metadata.name=asked.h100",
        "pvc -n modelcache --field-selector metadata.name=modelcache-asked",
        "pvc -n modelcache-init --selector modelcache.dev/group=h100",
    ] {
        let retries = |claim: &Value| {
            let number =
                claim["metadata"]["annotations"]["modelcache.dev/scheduling-retry"].as_str();
            number.map_or(0, |number| number.parse::<u32>().unwrap())
        };
        eventually(&format!("{claims} has asked twice"), || {
            lab.items(claims).iter().any(|claim| retries(claim) >= 2)
        });
    }
}
