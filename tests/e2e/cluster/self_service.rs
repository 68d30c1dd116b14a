//! What a namespace's admin can find out and do with no other rights.

use super::{lab::*, pod::Pod};
use crate::harness::*;

pub const AS_TENANT: &str = "--kubeconfig tenant.conf";

pub fn become_admin_of(lab: &Lab, namespace: &str) {
    lab.sh(&format!(
        "kubectl -n {namespace} create serviceaccount owner
         kubectl -n {namespace} create rolebinding owner --clusterrole admin \
           --serviceaccount {namespace}:owner
         cp $KUBECONFIG tenant.conf
         kubectl {AS_TENANT} config set-credentials owner \
           --token $(kubectl -n {namespace} create token owner)
         kubectl {AS_TENANT} config set-context --current --user owner --namespace {namespace}"
    ));
}

#[test]
fn a_tenant_finds_waits_for_and_explains_its_own_models_and_sees_no_others() {
    let lab = turn();
    lab.namespace("self");
    become_admin_of(&lab, "self");
    let tenant = |args: &str| lab.plugin(&format!("{args} {AS_TENANT}"));
    let team = |name| json!({ "matchLabels": { "team": name } });
    lab.group(
        "secret-pool",
        &[],
        json!({ "allowedNamespaces": team("other") }),
    );
    lab.cache("secret-model", MIB + 190, &["h100"]);
    lab.sandbox.model("lab/common", MIB + 191);
    for (name, selector) in [("common", team("self")), ("secret-common", team("other"))] {
        let spec = json!({
            "source": "lab/common",
            "nodeGroups": ["h100"],
            "namespaceSelector": selector,
        });
        lab.try_resource("ClusterCachedModel", name, spec)
            .succeeds();
    }
    assert_says(
        &tenant("wait common --timeout 200s").succeeds().stdout,
        &["common is ready"],
    );

    lab.sandbox.model("lab/own", 3 * MIB + 192);
    let hold = lab.sandbox.origin.hold(WEIGHTS, MIB as u64);
    lab.cache_in(
        "self",
        "own",
        json!({ "source": "lab/own", "nodeGroups": ["h100"] }),
    );
    lab.create(Pod::new("self/server").labelled("own,common"));
    let why = || tenant("why pod/server -o json");
    eventually("why gives the progress", || {
        why().stdout.contains("of 3.0 MiB is here")
    });
    assert_eq!(why().code, Some(1));
    tenant("wait own --timeout 1s").fails(1, &["on 0 of 1 nodes"]);
    eventually("doctor fails", || {
        tenant("doctor").stdout.contains("self/server waits")
    });

    drop(hold);
    tenant("wait hf://lab/own --timeout 200s").succeeds();
    lab.await_running("self/server");
    let explained = &why().json()["models"];
    assert_eq!(
        [&explained[0]["result"], &explained[1]["result"]],
        ["Miss", "Hit"]
    );
    assert_says(
        &tenant("doctor").succeeds().stdout,
        &["the API server reaches it"],
    );

    lab.cache_in(
        "self",
        "typo",
        json!({ "source": "lab/own", "nodeGroups": ["h200"] }),
    );
    let refused = tenant("wait typo").fails(1, &["name one of h100"]).stderr;
    let [models, groups] = ["ls", "ls --groups"].map(|args| tenant(args).succeeds().stdout);
    assert_says(&models, &["hf://lab/own", "hf://lab/common", "1/1"]);
    assert_says(&groups, &["modelcache.dev/group=h100"]);
    let objects = lab.sh(&format!(
        "kubectl {AS_TENANT} get modelcatalogs,cachedmodels -o yaml"
    ));
    assert!(
        ![refused, models, groups, objects]
            .concat()
            .contains("secret-")
    );
    tenant("ls -n default").fails(1, &["refuses"]);
    tenant("gc").fails(1, &["refuses"]);
}

#[test]
fn limit_ranges_need_no_setting_and_a_full_quota_shows_in_the_columns_and_at_admission() {
    let lab = turn();
    lab.namespace("limited");
    let limits = json!([
        {
            "type": "PersistentVolumeClaim",
            "min": { "storage": "1Gi" },
            "max": { "storage": "2Gi" },
        },
        {
            "type": "Container",
            "min": { "cpu": "10m", "memory": "128Mi" },
            "max": { "cpu": "50m", "memory": "256Mi" },
        },
    ]);
    let metadata = json!({ "name": "usual", "namespace": "limited" });
    let range = json!({
        "apiVersion": "v1",
        "kind": "LimitRange",
        "metadata": metadata,
        "spec": { "limits": limits },
    });
    lab.try_apply(range).succeeds();
    let quota = "persistentvolumeclaims=1,limits.cpu=100m,limits.memory=512Mi";
    lab.sh(&format!(
        "kubectl -n limited create quota usual --hard {quota}"
    ));
    let model = lab.sandbox.model("lab/limited", MIB + 193);
    let spec = json!({ "source": "lab/limited", "nodeGroups": ["h100"] });
    lab.cache_in("limited", "first", spec.clone());
    lab.create(Pod::new("limited/first").labelled("first"));
    lab.assert_reads("limited/first", "/mnt/models/first", &model);

    lab.cache_in("limited", "second", spec);
    lab.await_condition(
        "cmodel second -n limited",
        "ClaimFailed=True/KubernetesRefused",
    );
    assert_says(
        &lab.sh("kubectl -n limited get cmodel second -o wide"),
        &[" 0/1 ", "KubernetesRefused", "exceeded quota"],
    );
    assert_says(
        &lab.create(Pod::new("limited/second").labelled("second")),
        &["the claim second.h100 cannot be made"],
    );
    assert_says(
        &lab.plugin("why pod/second -n limited").stdout,
        &["does not exist", "exceeded quota"],
    );

    lab.patch(
        "quota usual -n limited",
        json!({ "spec": { "hard": { "persistentvolumeclaims": "2" } } }),
    );
    lab.assert_reads("limited/second", "/mnt/models/second", &model);
}
