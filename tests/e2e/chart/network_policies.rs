//! The chart's optional NetworkPolicies.

use super::{Objects, items, labels_of, selects};
use crate::harness::*;

/// A peer of a NetworkPolicy that stands for one kind of our pods.
fn peer(component: &str) -> Value {
    json!({ "podSelector": { "matchLabels": labels_of(component) } })
}

#[test]
fn network_policies_are_optional_and_cover_the_hook_that_runs_first() {
    assert!(Objects::with(json!({})).of_kind("NetworkPolicy").is_empty());

    let objects = Objects::with(json!({ "networkPolicy": { "enabled": true } }));
    assert_eq!(
        objects.policy("modelcache")["ingress"],
        json!([{ "ports": [{ "port": 7071 }, { "port": 10250 }] }])
    );
    assert_eq!(
        objects.policy("modelcache-daemon")["ingress"],
        json!([{ "ports": [{ "port": 7070 }] }])
    );
    for name in ["modelcache", "modelcache-daemon", "modelcache-writers"] {
        assert!(items(&objects.policy(name)["egress"]).contains(&json!({})));
    }
    let writers = objects.get("NetworkPolicy", "modelcache-writers");
    assert_eq!(writers["metadata"]["namespace"], "modelcache-init");

    let job = objects.get("Job", "modelcache-crds");
    let policy = objects.get("NetworkPolicy", "modelcache-crds");
    assert_eq!(
        policy["metadata"]["annotations"]["helm.sh/hook"],
        job["metadata"]["annotations"]["helm.sh/hook"]
    );
    assert!(policy["metadata"]["annotations"]["helm.sh/hook-weight"].is_null());
    assert_eq!(job["metadata"]["annotations"]["helm.sh/hook-weight"], "1");
    assert!(selects(
        &policy["spec"]["podSelector"],
        &job["spec"]["template"]["metadata"]["labels"]
    ));
}

#[test]
fn the_hub_endpoints_port_is_open_only_while_it_is_on() {
    for (enabled, ports) in [(false, &[7070][..]), (true, &[7070, 7072])] {
        let objects = Objects::with(json!({
            "hubEndpoint": { "enabled": enabled },
            "networkPolicy": { "enabled": true },
        }));
        let service = &objects.get("Service", "modelcache-node")["spec"];
        for opening in [service, &objects.policy("modelcache-daemon")["ingress"][0]] {
            let open = items(&opening["ports"]).iter().map(|it| it["port"].clone());
            assert_eq!(Value::from_iter(open), json!(ports));
        }
    }
}

#[test]
fn narrowed_network_policies_allow_exactly_our_flows() {
    let block = |cidr: &str| json!({ "ipBlock": { "cidr": cidr } });
    let api_server = block("10.0.0.0/28");
    let origin = block("10.1.0.0/16");
    let admin = block("10.2.0.0/16");
    let tenant = block("10.3.0.0/16");
    let objects = Objects::with(json!({ "networkPolicy": {
        "enabled": true,
        "controlPlaneCallers": [admin],
        "daemonCallers": [tenant],
        "apiServer": [api_server],
        "apiServerPorts": [8443],
        "origins": [origin],
    } }));

    let dns = json!({
        "ports": [{ "port": 53, "protocol": "UDP" }, { "port": 53, "protocol": "TCP" }],
    });
    let api = json!({ "ports": [{ "port": 8443 }], "to": [api_server] });
    let origins = json!({ "to": [origin] });
    let leader = json!({ "ports": [{ "port": 7071 }], "to": [peer("control-plane")] });
    let peers = json!({ "ports": [{ "port": 7070 }], "to": [peer("daemon")] });
    for (name, component, callers, egress) in [
        (
            "modelcache",
            "control-plane",
            json!([peer("control-plane"), peer("daemon"), admin, api_server]),
            json!([leader, dns, api, origins]),
        ),
        (
            "modelcache-daemon",
            "daemon",
            json!([peer("daemon"), tenant]),
            json!([peers, leader, dns, origins]),
        ),
        (
            "modelcache-writers",
            "writer",
            Value::Null,
            json!([dns, origins]),
        ),
        ("modelcache-hooks", "hook", Value::Null, json!([dns, api])),
        ("modelcache-crds", "hook", Value::Null, json!([dns, api])),
    ] {
        let policy = objects.policy(name);
        assert_eq!(policy["podSelector"], peer(component)["podSelector"]);
        assert_eq!(policy["policyTypes"], json!(["Ingress", "Egress"]));
        assert_eq!(policy["ingress"][0]["from"], callers, "{name}");
        assert_eq!(policy["egress"], egress, "{name}");
    }
}
