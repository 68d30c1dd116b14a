//! The Hub endpoint on a cluster, with the real Hugging Face clients in pods.

use super::{lab::*, pod::Pod};
use crate::harness::*;

const NODES: [&str; 3] = ["node1", "node2", "node3"];
const TOKEN: &str = "hf_LicenceLicenceLicenceLicenceLicence";

fn client(id: &str) -> Pod {
    let mut pod = Pod::new(id);
    pod.0["metadata"]["annotations"]["modelcache.dev/hub"] = json!("true");
    pod
}

/// Turns the endpoint on as the README says, until the result is dropped.
fn enable<'a>(lab: &'a Lab, more: &str) -> Undo<'a> {
    let rolled_out = "kubectl -n modelcache rollout status daemonset --timeout 200s \
                      --selector modelcache.dev/group=h100";
    let usual = lab.afterwards(&format!("{} && {rolled_out}", helm_upgrade("")));
    lab.helm_install(&format!("--set hubEndpoint.enabled=true {more}"));
    usual
}

/// Starts a pod with the clients, named after its node, and waits until its endpoint answers.
fn start_client(lab: &Lab, pod: Pod, node: &str) {
    assert_eq!(lab.create(pod.on(node).with_tools(lab)), "");
    lab.await_running(node);
    eventually("the node's endpoint answers", || {
        let ran = lab.exec(node, r#"curl -sm 3 "$HF_ENDPOINT/api/whoami-v2""#);
        ran.stdout.contains("modelcache")
    });
}

/// A script in which `count` clients download a repository at once, and print its weights' digest.
fn downloads(count: usize, args: &str) -> String {
    format!(
        r#"seq {count} | xargs -P0 -n1 sh -ec '
             folder=$(hf download --quiet --cache-dir "$(mktemp -d)" {args})
             sha256sum "$folder/{WEIGHTS}"'"#
    )
}

#[test]
fn pods_on_three_nodes_read_the_hub_once_and_go_on_while_it_throttles_or_is_down() {
    let lab = turn();
    let origin = &lab.sandbox.origin;
    let unserved = lab.try_out(client("early")).succeeds();
    assert_says(&unserved.stderr, &["hubEndpoint.enabled"]);
    assert!(!unserved.stdout.contains("HF_ENDPOINT"));

    let _usual = enable(&lab, "--set hubEndpoint.refreshAfter=20s");
    lab.group("notebooks", &NODES[1..], json!({}));
    let declared = lab.cache("declared", 3 * MIB + 2001, &["h100"]);
    lab.await_condition("cmodel declared", "Ready=True/Cached");
    for node in NODES {
        let pod = client(node);
        // A pod that mounts a model stays online too.
        let pod = match node {
            "node1" => pod.labelled("declared"),
            _ => pod,
        };
        start_client(&lab, pod, node);
    }
    lab.assert_reads("node1", "/mnt/models/declared", &declared);

    let model = lab.sandbox.model("lab/popular", 24 * MIB + 2002);
    let sent = origin.bytes_sent();
    let weights_before = origin.bytes_sent_of(WEIGHTS);
    at_once(NODES.into_iter().zip([4, 3, 3]), |(node, count)| {
        let ran = lab.exec(node, &downloads(count, "lab/popular")).succeeds();
        assert_eq!(ran.stdout.matches(model.weights.sha256()).count(), count);
    });
    let weights_sent = origin.bytes_sent_of(WEIGHTS) - weights_before;
    assert_one_copy(weights_sent, model.weights.size());
    assert_eq!(
        origin.bytes_sent() - sent - weights_sent,
        model.config.size()
    );
    let requests = origin.requests();
    let calls = requests
        .iter()
        .filter(|request| request.path.starts_with("/api/models/lab/popular/tree"));
    assert_eq!(calls.count(), 1);

    let sent = origin.bytes_sent();
    let ran = lab.exec("node2", &downloads(1, "lab/declared"));
    assert_says(&ran.succeeds().stdout, &[declared.weights.sha256()]);
    assert_eq!(origin.bytes_sent(), sent);

    assert_policy_binds_only_its_namespace(&lab);

    let published = lab.sandbox.publish_for_clients();
    let run_clients = |node| published.assert_all_worked(lab.exec(node, &published.script()));
    run_clients("node1");
    let sent = origin.bytes_sent();
    run_clients("node2");

    origin.behave(|behavior| behavior.throttles_for = Some(1));
    eventually("the answers are due, and the Hub refuses", || {
        lab.exec("node2", &downloads(1, "clients/model")).succeeds();
        stale_answers(&lab, "node2") > 0
    });
    run_clients("node2");
    origin.behave(|behavior| behavior.throttles_for = None);
    origin.set_down(true);
    run_clients("node1");
    assert_eq!(origin.bytes_sent(), sent);
    assert_says(
        &lab.plugin("ls --node node2").succeeds().stdout,
        &["clients/model"],
    );
}

fn assert_policy_binds_only_its_namespace(lab: &Lab) {
    let status = || {
        let url = format!("$HF_ENDPOINT/lab/popular/resolve/main/{WEIGHTS}");
        lab.exec("node2", &format!("curl -sI {url} | head -1"))
            .stdout
    };
    for (namespace, wanted) in [("default", "403"), ("elsewhere", "200")] {
        let labels = json!({ "kubernetes.io/metadata.name": namespace });
        let spec =
            json!({ "namespaceSelector": { "matchLabels": labels }, "deniedFiles": [WEIGHTS] });
        lab.try_resource("ModelPolicy", "hub", spec).succeeds();
        eventually(wanted, || status().contains(wanted));
    }
    // No pod has a node's own address, so every policy binds that caller.
    let ip = text(&lab.daemon_pod("node2")["status"]["podIP"]).to_owned();
    let from_node = format!("curl -sI http://{ip}:7072/lab/popular/resolve/main/{WEIGHTS}");
    assert_says(&lab.spawn_on("node2", &from_node).finish().stdout, &["403"]);
    lab.sh("kubectl delete modelpolicy hub");
}

fn stale_answers(lab: &Lab, node: &str) -> u64 {
    let pod = lab.daemon_pod(node);
    let metrics = lab.sh(&format!(
        "kubectl get --raw /api/v1/namespaces/modelcache/pods/https:{}:7070/proxy/metrics",
        text(&pod["metadata"]["name"])
    ));
    let value = |line: &str| {
        let value = line.strip_prefix("modelcache_hub_stale_answers_total ")?;
        value.parse().ok()
    };
    metrics.lines().find_map(value).unwrap()
}

#[test]
fn a_pod_gets_a_gated_model_only_with_a_token_and_in_an_air_gap_only_a_shared_one() {
    let lab = turn();
    let origin = &lab.sandbox.origin;
    let _usual = enable(&lab, "");
    let gated = lab.sandbox.model("lab/licensed", MIB + 2003);
    let access = Access::Gated {
        token: TOKEN.into(),
        masks: true,
    };
    origin.restrict("lab/licensed", access);
    lab.sh(&format!(
        "kubectl create secret generic licence --from-literal HF_TOKEN={TOKEN}"
    ));
    let _forget = lab.afterwards("kubectl delete secret licence");
    let spec = json!({
        "source": "hf://lab/licensed",
        "nodeGroups": ["h100"],
        "secretRef": { "name": "licence" },
    });
    lab.try_resource("CachedModel", "licensed", spec).succeeds();
    lab.await_condition("cmodel licensed", "Ready=True/Cached");
    start_client(&lab, client("node1"), "node1");

    let sent = origin.bytes_sent();
    let ran = lab.exec(
        "node1",
        &downloads(1, &format!("lab/licensed --token {TOKEN}")),
    );
    assert_says(&ran.succeeds().stdout, &[gated.weights.sha256()]);
    assert_eq!(origin.bytes_sent(), sent);
    lab.exec("node1", &downloads(1, "lab/licensed"))
        .fails(123, &["denied"]);

    let shared = lab.sandbox.model("lab/for-all", MIB + 2004);
    lab.sandbox.model("lab/for-one", MIB + 2005);
    for name in ["for-all", "for-one"] {
        lab.sh(&format!(
            "modelcache export lab/{name} --cache-dir carrier --to {name}.tar"
        ));
    }
    origin.set_down(true);
    let spec =
        json!({ "source": "hf://lab/for-all", "nodeGroups": ["h100"], "namespaceSelector": {} });
    lab.try_resource("ClusterCachedModel", "for-all", spec)
        .succeeds();
    lab.plugin("import for-all.tar -n _cluster").succeeds();
    lab.plugin("import for-one.tar --name for-one --group h100")
        .succeeds();
    lab.await_condition("ccmodel for-all", "Ready=True/Cached");
    lab.await_condition("cmodel for-one", "Ready=True/Cached");

    let ran = lab.exec("node1", &downloads(1, "lab/for-all"));
    assert_says(&ran.succeeds().stdout, &[shared.weights.sha256()]);
    let ran = lab.exec(
        "node1",
        r#"curl -s -w '%{http_code}' "$HF_ENDPOINT/lab/for-one/resolve/main/config.json""#,
    );
    assert!(ran.stdout.ends_with("503"), "{ran:?}");
}
