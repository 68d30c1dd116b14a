//! Authentication and authorization of admins, daemons and pods, and the rotation of the CA.

use super::lab::*;
use crate::harness::*;

#[track_caller]
fn refused(ran: Ran, parts: &[&str]) {
    assert_ne!(ran.code, Some(0), "{ran:?}");
    assert_says(&ran.stderr, parts);
}

#[test]
fn an_admin_needs_a_token_and_the_rbac_right() {
    let lab = turn();
    lab.sh(
        "kubectl create serviceaccount nobody; kubectl create serviceaccount viewer; \
            kubectl create serviceaccount editor
            kubectl create rolebinding viewer --clusterrole view --serviceaccount default:viewer
            kubectl create rolebinding editor --clusterrole edit --serviceaccount default:editor",
    );
    let call = |caller, method: &str, request| {
        lab.grpcurl(
            "node1",
            &lab.service("modelcache"),
            caller,
            &format!("v1.ControlPlane/{method}"),
            request,
        )
    };
    let assign = |namespace| {
        json!({
            "namespace": namespace,
            "name": "m",
            "spec": { "source": "lab/absent", "nodeGroups": ["h100"] },
        })
    };

    refused(
        call("", "AssignModel", assign("default")),
        &["Unauthenticated", "no token"],
    );
    refused(
        call(
            "editor --audience modelcache",
            "AssignModel",
            assign("default"),
        ),
        &["Unauthenticated"],
    );
    refused(
        call("nobody", "GetModel", json!({ "name": "m" })),
        &["PermissionDenied", "default:nobody may not get"],
    );
    refused(
        call("viewer", "AssignModel", assign("default")),
        &["PermissionDenied", "modelcache-edit"],
    );
    refused(
        call("editor", "AssignModel", assign("kube-system")),
        &["PermissionDenied", "namespace kube-system"],
    );
    assert!(lab.items("cachedmodels -A").is_empty());

    call("editor", "AssignModel", assign("default")).succeeds();
    assert_eq!(
        call("viewer", "ListModels", json!({ "namespace": "default" }))
            .succeeds()
            .json()["models"][0]["name"],
        "m"
    );
    for (method, request) in [
        ("UnassignModel", json!({ "name": "m" })),
        ("ListModels", json!({})),
        ("WatchModels", json!({})),
        ("ListNodes", json!({})),
    ] {
        refused(call("viewer", method, request), &["PermissionDenied"]);
    }

    let may = |account: &str, action: &str| {
        lab.try_sh(&format!(
            "kubectl auth can-i {action} --as system:serviceaccount:{account}"
        ))
        .code
            == Some(0)
    };
    assert!(may("modelcache:modelcache", "get secrets"));
    for namespace in ["default", "modelcache", "modelcache-init"] {
        assert!(["list", "watch"].iter().all(|verb| !may(
            "modelcache:modelcache",
            &format!("{verb} secrets -n {namespace}")
        )));
    }
    assert!(
        !may("modelcache:modelcache-daemon", "get cachedmodels")
            && !may("default:editor", "patch cachedmodels --subresource status")
    );
}

#[test]
fn a_daemon_speaks_for_its_own_node_alone() {
    let lab = turn();
    lab.group("second", &["node2"], json!({}));
    lab.cache("theirs", MIB + 40, &["h100"]);
    lab.await_condition("cmodel theirs", "Ready=True/Cached");
    lab.await_condition("cng second", "Ready=True/Running");
    let unbound = "modelcache-daemon -n modelcache --audience modelcache";
    let of_node = |node| {
        format!(
            "{unbound} --bound-object-kind Pod --bound-object-name {}",
            text(&lab.daemon_pod(node)["metadata"]["name"])
        )
    };
    let call = |caller: &str, method: &str, request| {
        lab.grpcurl(
            "node1",
            &lab.service("modelcache"),
            caller,
            &format!("internal.v1.Fleet/{method}"),
            request,
        )
    };

    let hello = || json!({ "hello": { "node": "node1", "group": "h100", "instance": "impostor" } });
    refused(call("", "Connect", hello()), &["Unauthenticated"]);
    refused(
        call(&of_node("node2"), "Connect", hello()),
        &["PermissionDenied", "node2, and cannot speak for node1"],
    );
    refused(
        call(unbound, "Connect", hello()),
        &["PermissionDenied", "names its node"],
    );
    let tenant = "default --audience modelcache --bound-object-kind Node --bound-object-name node1";
    refused(call(tenant, "Connect", hello()), &["PermissionDenied"]);
    refused(
        call(tenant, "GetPassport", json!({})),
        &["PermissionDenied"],
    );

    let pin = eventually_some("the record has it", || {
        lab.get("cnode node1")["status"]["models"][0]
            .get("pin")
            .cloned()
    });
    let revision = json!({ "revision": { "namespace": "default", "name": "theirs", "pin": pin } });
    call(&of_node("node1"), "GetPin", revision.clone()).succeeds();
    // node1 gets no credentials, because it has the model and no longer reads the origin.
    assert_eq!(
        call(&of_node("node1"), "GetAccess", revision.clone())
            .succeeds()
            .json()["isWithheld"],
        true
    );
    for method in ["GetAccess", "GetPin"] {
        refused(
            call(&of_node("node2"), method, revision.clone()),
            &["not assigned to this node"],
        );
    }
}

#[test]
fn a_pod_needs_its_token_and_sees_its_own_namespace_alone() {
    let lab = turn();
    lab.sh("kubectl create namespace neighbour; kubectl -n neighbour create serviceaccount app");
    lab.cache("ours", MIB + 41, &["h100"]);
    lab.await_condition("cmodel ours", "Ready=True/Cached");
    assert_eq!(lab.lookup("node1", "ours")["hit"], true);
    let call = |caller, method: &str, request| {
        lab.grpcurl(
            "node1",
            &lab.service("modelcache-node"),
            caller,
            &format!("v1.NodeCache/{method}"),
            request,
        )
    };

    for method in ["Lookup", "Ensure"] {
        refused(
            call("", method, json!({ "name": "ours" })),
            &["Unauthenticated", "no token"],
        );
    }
    refused(
        call("default", "List", json!({})),
        &["Unauthenticated", "another audience"],
    );
    let neighbour = "app -n neighbour --audience modelcache";
    assert_eq!(
        call(neighbour, "Lookup", json!({ "source": "lab/ours" }))
            .succeeds()
            .json()["reason"],
        "NotAssigned"
    );
    assert_eq!(
        call(neighbour, "List", json!({})).succeeds().json()["models"],
        json!([])
    );
    refused(
        call(
            neighbour,
            "Lookup",
            json!({ "name": "ours", "namespace": "default" }),
        ),
        &["PermissionDenied"],
    );
    refused(
        call(neighbour, "Ensure", json!({ "source": "lab/ours" })),
        &["NotFound", "create a CachedModel"],
    );

    // Call it over HTTPS too, with the CA that is published in the model's own namespace.
    let ca = lab.sandbox.write(
        "own.crt",
        text(&lab.get("configmap modelcache-ca")["data"]["ca.crt"]),
    );
    let token = lab.sh("kubectl create token default --audience modelcache");
    let curl = |header: &str| {
        let url = "https://modelcache-node.modelcache.svc:7070/v1/lookup?name=ours";
        let address = lab.service("modelcache-node");
        lab.spawn_on(
            "node1",
            &format!("curl -sS --cacert {ca} --connect-to ::{address} -H '{header}' '{url}'"),
        )
        .finish()
        .succeeds()
        .json()
    };
    assert_eq!(curl(&format!("authorization: Bearer {token}"))["hit"], true);
    assert_eq!(curl("x-none: 1")["reason"], "AccessDenied");
    assert!(lab.get("configmap modelcache-ca -n neighbour").is_null());
}

#[test]
fn an_ageing_authority_gets_a_successor_that_takes_over_unnoticed() {
    let lab = turn();
    lab.cache("rotated", MIB + 42, &["h100"]);
    lab.await_condition("cmodel rotated", "Ready=True/Cached");
    let age = |index: usize, days: u64| {
        let stored = lab.sh("kubectl -n modelcache get secret modelcache-ca \
            -o 'jsonpath={.data.authorities\\.json}' | base64 -d");
        let mut authorities: Value = serde_json::from_str(&stored).unwrap();
        authorities[index]["created"] =
            json!(authorities[index]["created"].as_u64().unwrap() - days * 86_400);
        lab.patch(
            "secret modelcache-ca -n modelcache",
            json!({ "stringData": { "authorities.json": authorities.to_string() } }),
        );
        authorities
    };
    let signs = |authority: &str, service: &str| {
        let line = format!(
            "grpcurl -cacert {authority} -authority modelcache {} list",
            lab.service(service)
        );
        lab.spawn_on("node1", &line).finish().code == Some(0)
    };

    let first = lab
        .sandbox
        .write("first.crt", text(&age(0, 200)[0]["certificate"]));
    let published = || {
        text(&lab.get("configmap modelcache-ca")["data"]["ca.crt"])
            .matches("BEGIN")
            .count()
    };
    eventually("both are published", || published() == 2);
    eventually("the first still signs", || {
        signs(&first, "modelcache-node") && signs(&first, "modelcache")
    });

    // Replace the daemon's pod, because a new pod has the new ConfigMap at once. In real use, a
    // month gives every pod's copy of it time to follow.
    lab.sh(&format!(
        "kubectl -n modelcache delete pod {}",
        text(&lab.daemon_pod("node1")["metadata"]["name"])
    ));
    let successor = lab
        .sandbox
        .write("successor.crt", text(&age(1, 31)[1]["certificate"]));
    eventually("the successor signs", || {
        signs(&successor, "modelcache-node") && signs(&successor, "modelcache")
    });
    assert_eq!(lab.lookup("node1", "rotated")["hit"], true);
}
