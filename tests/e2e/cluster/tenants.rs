//! A namespace gets a model that another has cached only if it has access to that model itself.

use std::os::unix::fs::MetadataExt;

use super::{lab::*, pod::Pod};
use crate::harness::*;

impl Lab {
    pub fn cache_in(&self, namespace: &str, name: &str, spec: Value) {
        let metadata = json!({ "name": name, "namespace": namespace });
        self.try_apply(json!({
            "apiVersion": "modelcache.dev/v1alpha1",
            "kind": "CachedModel",
            "metadata": metadata,
            "spec": spec,
        }))
        .succeeds();
    }
}

fn weights(namespace: &str, model: &str) -> std::path::PathBuf {
    on_disk(
        "node1",
        &format!("/srv/h100/models/{namespace}/{model}/current/{WEIGHTS}"),
    )
}

#[test]
fn a_private_model_is_shared_on_disk_by_those_with_access_and_is_out_of_others_reach() {
    let lab = turn();
    let model = lab.sandbox.model("lab/private", MIB + 80);
    lab.sandbox.origin.restrict(
        "lab/private",
        Access::Gated {
            token: "right".into(),
            masks: false,
        },
    );
    let spec = json!({
        "source": "hf://lab/private",
        "nodeGroups": ["h100"],
        "secretRef": { "name": "hf" },
    });
    for namespace in ["owner", "partner"] {
        lab.namespace(namespace);
        lab.sh(&format!(
            "kubectl -n {namespace} create secret generic hf --from-literal HF_TOKEN=right"
        ));
        lab.cache_in(namespace, "private", spec.clone());
        lab.await_condition(
            &format!("cmodel private -n {namespace}"),
            "Ready=True/Cached",
        );
    }
    assert_eq!(
        weights("owner", "private").metadata().unwrap().ino(),
        weights("partner", "private").metadata().unwrap().ino()
    );

    lab.namespace("thief");
    for question in [
        json!({ "name": "private" }),
        json!({ "source": "hf://lab/private" }),
    ] {
        assert_eq!(
            lab.lookup_as("owner", "node1", question.clone())["hit"],
            true
        );
        assert_eq!(
            lab.lookup_as("thief", "node1", question)["reason"],
            "NotAssigned"
        );
    }
    lab.try_apply(Pod::new("thief/p").labelled("private").0)
        .fails(1, &["has no model private"]);
    lab.cache_in(
        "thief",
        "same-uri",
        json!({ "source": "hf://lab/private", "nodeGroups": ["h100"] }),
    );
    lab.await_condition("cmodel same-uri -n thief", "Stalled=True/AccessDenied");

    // The thief's own Hub lists the same digests, but serves other bytes.
    let own_hub = origin_at(8090);
    own_hub.push("lab/private", "main", &[(WEIGHTS, &model.weights)]);
    own_hub.inject(Fault::FlipBit(7).on(WEIGHTS));
    lab.sh(&format!(
        "kubectl -n thief create secret generic hf --from-literal HF_ENDPOINT={}",
        own_hub.endpoint()
    ));
    lab.cache_in("thief", "same-digests", spec.clone());
    lab.await_condition(
        "cmodel same-digests -n thief",
        "Stalled=True/DigestMismatch",
    );
    assert!(
        !files_in(&on_disk("node1", "/srv/h100/models/thief"))
            .iter()
            .any(|file| file.ends_with(WEIGHTS))
    );

    let claim = json!({
        "accessModes": ["ReadOnlyMany"],
        "storageClassName": "modelcache-local",
        "resources": { "requests": { "storage": "1" } },
        "volumeName": "modelcache.owner.private.h100",
    });
    let metadata = json!({ "name": "private.h100", "namespace": "thief" });
    lab.try_apply(json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": metadata,
        "spec": claim,
    }))
    .succeeds();
    eventually("it is turned down", || {
        lab.sh("kubectl -n thief events --for pvc/private.h100")
            .contains("already bound")
    });

    // A new namespace with the name of a deleted one inherits nothing.
    lab.sh("kubectl delete namespace partner");
    lab.namespace("partner");
    lab.cache_in("partner", "private", spec);
    lab.await_condition("cmodel private -n partner", "Stalled=True/SecretUnusable");
    eventually("its folder is empty", || {
        files_in(&on_disk("node1", "/srv/h100/models/partner/private")) == ["progress.txt"]
    });
}

#[test]
fn whoever_calls_the_webhook_learns_no_name_or_source_and_cannot_stop_it() {
    let lab = turn();
    lab.try_resource(
        "CachedModel",
        "hidden-name",
        json!({ "source": "lab/hidden-source", "nodeGroups": ["h100"] }),
    )
    .succeeds();
    lab.await_condition("cmodel hidden-name", "Stalled=True/SourceNotFound");
    let restarts = || {
        lab.items(REPLICAS)
            .iter()
            .map(|it| it["status"]["containerStatuses"][0]["restartCount"].clone())
            .collect::<Vec<_>>()
    };
    let before = restarts();
    let webhook = lab.get("mutatingwebhookconfiguration modelcache")["webhooks"][0].clone();
    let call = |path: &str, namespace: &str, pod: &Value| {
        let request =
            json!({ "uid": "1", "namespace": namespace, "operation": "CREATE", "object": pod });
        let review = lab
            .sandbox
            .write("review.json", json!({ "request": request }).to_string());
        let url = format!("https://{}{path}", lab.service("modelcache"));
        let line = format!(
            "cat {review} | {SCRIPT} on node1 curl -sSk -H 'content-type: application/json' \
             -d @- {url}"
        );
        lab.sandbox
            .spawn_program("sh", &["-c", &line])
            .finish()
            .succeeds()
            .stdout
    };
    let path = text(&webhook["clientConfig"]["service"]["path"]);
    let of_guess = call(path, "default", &Pod::new("p").labelled("guess").0);
    assert!(
        of_guess.contains("has no model guess") && !of_guess.contains("hidden"),
        "{of_guess}"
    );
    let of_name = call(path, "default", &Pod::new("p").labelled("hidden-name").0);
    assert!(
        of_name.contains("will wait") && !of_name.contains("hidden-source"),
        "{of_name}"
    );

    let mut misshapen = Pod::new("p").labelled("hidden-name").0;
    misshapen["spec"] = json!({ "containers": [1], "volumes": "x", "affinity": [] });
    assert_says(&call(path, "default", &misshapen), &["no pod"]);
    assert_says(
        &call("/read-only", "default", &misshapen),
        &[r#""allowed":true"#],
    );
    let swollen = json!({ "spec": { "containers": vec![json!({}); 1_000_000] } });
    for path in [path, "/read-only"] {
        assert_says(&call(path, "default", &swollen), &["make its spec smaller"]);
        assert_says(
            &call(path, "../secrets", &Pod::new("p").0),
            &["not a valid name"],
        );
    }
    assert_eq!(restarts(), before);
}

#[test]
fn a_cluster_model_has_claims_in_the_namespaces_that_it_selects_now() {
    let lab = turn();
    let model = lab.sandbox.model("lab/common", MIB + 81);
    lab.sandbox.origin.restrict(
        "lab/common",
        Access::Private {
            token: "admins".into(),
        },
    );
    lab.sh("kubectl -n modelcache create secret generic common --from-literal HF_TOKEN=admins");
    lab.namespace("old");
    let selector = json!({
        "matchExpressions": [{ "key": "team", "operator": "In", "values": ["old", "new"] }],
    });
    let spec = json!({
        "source": "lab/common",
        "nodeGroups": ["h100"],
        "secretRef": { "name": "common" },
        "namespaceSelector": selector,
    });
    lab.try_resource("ClusterCachedModel", "common", spec)
        .succeeds();
    lab.await_condition("ccmodel common", "Ready=True/Cached");
    lab.namespace("new");
    lab.create(Pod::new("old/p").claiming("common.h100", "current"));
    lab.create(Pod::new("new/p").labelled("common"));
    lab.assert_reads("old/p", "/model", &model);
    lab.assert_reads("new/p", "/mnt/models/common", &model);
    assert_eq!(
        lab.lookup_as("new", "node1", json!({ "name": "common" }))["claimName"],
        "common.h100"
    );
    assert_eq!(
        lab.lookup_as("default", "node1", json!({ "name": "common" }))["reason"],
        "NotAssigned"
    );
    assert!(
        lab.get("pvc common.h100").is_null()
            && !lab.get("configmap modelcache-ca -n new").is_null()
    );
    lab.try_apply(Pod::new("p").labelled("common").0)
        .fails(1, &["has no model common"]);
    assert_says(
        &lab.sh("kubectl get ccmodel"),
        &["REVISION", "1/1", "Cached"],
    );

    lab.sh("kubectl label namespace new team-");
    eventually("no new pod can use the claim", || {
        !lab.get("pvc common.h100 -n new")["metadata"]["deletionTimestamp"].is_null()
    });
    assert_says(
        &lab.await_condition("ccmodel common", "Degraded=True/ClaimInUse"),
        &["delete new/p"],
    );
    eventually("it is a miss", || {
        lab.lookup_as("new", "node1", json!({ "name": "common" }))["hit"] == false
    });
    lab.assert_reads("new/p", "/mnt/models/common", &model);

    // A namespace's own model takes the place of the cluster model of the same name.
    let own = lab.sandbox.model("lab/own", MIB + 82);
    lab.cache_in(
        "old",
        "common",
        json!({ "source": "lab/own", "nodeGroups": ["h100"] }),
    );
    lab.await_condition("cmodel common -n old", "Degraded=True/ClaimInUse");
    lab.create(Pod::new("old/q").labelled("common"));
    lab.sh("kubectl -n old delete pod p");
    lab.assert_reads("old/q", "/mnt/models/common", &own);
}
