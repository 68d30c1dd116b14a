//! Models whose source is a PersistentVolumeClaim.

use super::{lab::*, pod::Pod};
use crate::harness::*;

const MODEL: &str = "cmodel tuned -n trainers";

/// Creates a ReadWriteOnce claim on a folder that only node1 has. The volume does not say so, as
/// one that can be attached to any node does not.
fn create_claim(lab: &Lab) -> Undo<'_> {
    lab.lab(&[
        "on",
        "node1",
        "install",
        "-d",
        "-o",
        "1234",
        "-m",
        "700",
        "/srv/training",
    ]);
    let modes = json!(["ReadWriteOnce"]);
    let volume = json!({
        "accessModes": modes,
        "storageClassName": "training",
        "capacity": { "storage": "1Gi" },
        "hostPath": { "path": "/srv/training", "type": "Directory" },
    });
    let claim = json!({
        "accessModes": modes,
        "storageClassName": "training",
        "volumeName": "training",
        "resources": { "requests": { "storage": "1Gi" } },
    });
    for (kind, spec) in [
        ("PersistentVolume", volume),
        ("PersistentVolumeClaim", claim),
    ] {
        let metadata = json!({ "name": "training", "namespace": "trainers" });
        lab.try_apply(
            json!({ "apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec }),
        )
        .succeeds();
    }
    lab.afterwards(
        "kubectl delete namespace trainers --wait=false; kubectl delete pv training --wait=false",
    )
}

#[test]
fn a_volume_that_is_in_use_is_read_once_for_all_nodes_after_the_team_allows_it() {
    let lab = turn();
    lab.namespace("trainers");
    lab.group("serving", &["node2", "node3"], json!({}));
    let kserve = json!({
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": "LocalModelNamespaceCache",
        "metadata": { "name": "tuned", "namespace": "trainers" },
        "spec": { "sourceModelUri": "pvc://training/runs/$(HOME)/", "nodeGroups": ["serving"] },
    });
    lab.sandbox.write("kserve.json", kserve.to_string());
    lab.sh("modelcache convert kserve.json | kubectl apply -f -");
    assert_says(
        &lab.await_condition(MODEL, "Stalled=True/SourceNotFound"),
        &["has no claim training"],
    );

    let _claim = create_claim(&lab);
    lab.create(
        Pod::new("trainers/trainer")
            .claiming("training", "")
            .on("node1"),
    );
    lab.await_running("trainers/trainer");
    let train = |more: &str| {
        let script = format!("umask 077; mkdir -p '/model/runs/$(HOME)'; cd /model/runs/*; {more}");
        lab.exec("trainers/trainer", &script).succeeds().stdout
    };
    let digest =
        train("head -c 3000000 /dev/urandom > model.safetensors; sha256sum model.safetensors");

    let refusal = lab.await_condition(MODEL, "Stalled=True/KubernetesRefused");
    lab.sh(refusal.split('`').nth(1).expect("it gives a command"));
    lab.await_condition(MODEL, "Ready=True/Cached");
    lab.await_nodes(MODEL, 2, 2);
    assert_eq!(lab.items("jobs -n trainers").len(), 1);
    eventually("the status counts one reading", || {
        lab.get(MODEL)["status"]["originBytes"] == 3_000_000
    });
    lab.create(Pod::new("trainers/server").labelled("tuned"));
    lab.await_running("trainers/server");
    assert_eq!(
        lab.exec("trainers/server", "cd /mnt/models/tuned; sha256sum *")
            .succeeds()
            .stdout,
        digest
    );

    let first = lab.revision(MODEL);
    let refresh = || {
        lab.sh(&format!(
            "kubectl annotate --overwrite {MODEL} modelcache.dev/refresh=$RANDOM"
        ))
    };
    train("ln -s /var/run/modelcache/token token");
    refresh();
    eventually("the link is named", || {
        condition(&lab.get(MODEL), "Stalled=True/SourceUnreadable")
            .is_some_and(|message| message.contains("leaves the folder"))
    });
    assert_eq!(lab.revision(MODEL), first);

    train("rm token; echo {} > config.json");
    refresh();
    eventually("the new revision serves", || lab.revision(MODEL) != first);
    assert_eq!(lab.get(MODEL)["status"]["files"], 2);
}
