//! The public API, as grpcurl and curl see it.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

use crate::harness::*;

#[test]
fn reflection_and_health_cover_what_each_server_offers() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "a", "g");
    let serve = sandbox.server(&["serve"]);
    let kernels = "modelcache.internal.v1.CompileCaches";
    let fleet = "modelcache.internal.v1.Fleet";
    let grants = "modelcache.internal.v1.UploadGrants";
    let uploads = "modelcache.internal.v1.Uploads";
    let admin = "modelcache.v1.ControlPlane";
    let node = "modelcache.v1.NodeCache";
    for (server, offered) in [
        (&control_plane, &[fleet, grants, admin][..]),
        (&daemon, &[kernels, uploads, node]),
        (&serve, &[kernels, fleet, grants, uploads, admin, node]),
    ] {
        let listed = server.grpcurl(&["list"]).succeeds().stdout;
        assert_eq!(
            listed
                .lines()
                .filter(|name| name.starts_with("modelcache"))
                .collect::<Vec<_>>(),
            offered
        );
        for service in offered.iter().chain(&[""]) {
            let check = json!({ "service": service }).to_string();
            let args = [
                "-plaintext",
                "-d",
                &check,
                &server.address,
                "grpc.health.v1.Health/Check",
            ];
            assert_eq!(
                sandbox.spawn_program("grpcurl", &args).finish().json()["status"],
                "SERVING"
            );
        }
    }
    assert_says(
        &serve.grpcurl(&["describe", node]).succeeds().stdout,
        &["rpc Lookup", "rpc Ensure", "rpc List"],
    );
    sandbox
        .run(&["lookup", "o/m", "--daemon", &control_plane.address])
        .fails(2, &["does not offer", "check the address"]);
}

#[test]
fn a_watch_follows_a_model_from_assignment_to_removal() {
    let sandbox = Sandbox::new();
    sandbox.model("o/m", MIB);
    let serve = sandbox.server(&["serve"]);
    serve.assign("before", "o/m", "nobody");
    let watch = serve.begin(
        "ControlPlane/WatchModels",
        json!({ "namespace": "default" }),
    );
    let has_seen = |kind: &str, name: &str, state: &str| {
        let is_it = |it: &Value| {
            it["type"] == kind
                && it["model"]["name"] == name
                && condition(&it["model"], state).is_some()
        };
        watch.messages().iter().any(is_it)
    };
    eventually("it lists what exists", || {
        has_seen("Added", "before", "Ready=True/ScaledToZero")
    });
    let elsewhere = json!({
        "namespace": "team",
        "name": "hidden",
        "spec": { "source": "o/m", "nodeGroups": ["default"] },
    });
    serve.call("ControlPlane/AssignModel", elsewhere);
    serve.assign("before", "o/m", "default");
    eventually("it shows the change", || {
        has_seen("Modified", "before", "Ready=True/Cached")
    });
    serve.call("ControlPlane/UnassignModel", json!({ "name": "before" }));
    eventually("it shows the removal", || {
        has_seen("Deleted", "before", "Ready=True/Cached")
    });
    assert!(!watch.stdout().contains("hidden"));

    let count = |method, namespace| {
        serve.call(method, json!({ "namespace": namespace }))["models"]
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(
        ["", "team", "default"].map(|it| count("ControlPlane/ListModels", it)),
        [1, 1, 0]
    );
    eventually("the node agrees", || {
        ["", "team", "default"].map(|it| count("NodeCache/List", it)) == [1, 1, 0]
    });
}

#[test]
fn malformed_calls_are_refused_and_change_nothing() {
    let sandbox = Sandbox::new();
    let serve = sandbox.server(&["serve"]);
    let spec = json!({ "source": "o/m", "nodeGroups": ["g"] });
    for (request, cause) in [
        (json!({ "name": "m" }), "not a source"),
        (json!({ "name": "../m", "spec": spec }), "not a valid name"),
        (
            json!({ "name": "m", "namespace": "A", "spec": spec }),
            "namespace",
        ),
        (
            json!({ "name": "m", "spec": { "source": "o/m" } }),
            "nodeGroups",
        ),
        (
            json!({ "name": "m", "spec": { "source": "s4://b/m", "nodeGroups": ["g"] } }),
            "scheme",
        ),
        (
            json!({
                "name": "m",
                "spec": { "source": "o/m", "nodeGroups": ["g"], "secretRef": { "name": "s" } },
            }),
            "HF_TOKEN",
        ),
    ] {
        serve.refuses(
            "ControlPlane/AssignModel",
            request,
            &["InvalidArgument", cause],
        );
    }
    serve.refuses(
        "NodeCache/Lookup",
        json!({}),
        &["InvalidArgument", "source or its name"],
    );
    serve.refuses(
        "NodeCache/Lookup",
        json!({ "name": "m", "source": "o/m" }),
        &["InvalidArgument", "not both"],
    );
    serve.refuses(
        "NodeCache/Ensure",
        json!({ "name": "m" }),
        &["NotFound", "assign it"],
    );
    serve.refuses(
        "NodeCache/Ensure",
        json!({ "source": "o/typo" }),
        &["NotFound", "no such repository"],
    );
    assert_eq!(
        serve.call("ControlPlane/ListModels", json!({}))["models"],
        json!([])
    );
}

#[test]
fn curl_gets_lookups_as_json() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let serve = sandbox.server(&["serve"]);
    let curl = |query: &str| {
        let url = format!("http://{}/v1/lookup?{query}", serve.address);
        let ran = sandbox
            .spawn_program("curl", &["-s", "-w", "%{stderr}%{http_code}", &url])
            .finish()
            .succeeds();
        (ran.stderr.clone(), ran.json())
    };
    let (status, miss) = curl("source=hf://o/m");
    assert_eq!(
        (status.as_str(), &miss["hit"], text(&miss["reason"])),
        ("200", &json!(false), "NotAssigned")
    );
    serve.ensure(json!({ "source": "o/m" }));
    let (_, hit) = curl("source=hf%3A%2F%2Fo%2Fm");
    model.assert_in(text(&hit["path"]));
    assert_eq!(
        (&hit["subPath"], text(&hit["commit"])),
        (&hit["revision"], model.commit.as_str())
    );
    let (status, error) = curl("sorce=o/m");
    assert_eq!(
        (status.as_str(), text(&error["reason"])),
        ("400", "InvalidSpec")
    );
}

/// The API server reuses a connection to a webhook for 90 s. If the control plane closed it first,
/// a pod that was created at that moment would be refused.
#[test]
fn an_idle_connection_is_closed_only_after_its_client_would_have_closed_it() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let mut connection = TcpStream::connect(&control_plane.address).unwrap();
    connection.set_read_timeout(Some(DEADLINE)).unwrap();
    let asked_at = Instant::now();
    connection
        .write_all(b"GET /healthz HTTP/1.1\r\nHost: modelcache\r\n\r\n")
        .unwrap();

    let mut answer = String::new();
    connection.read_to_string(&mut answer).unwrap();
    assert!(answer.ends_with("ok\n"), "{answer}");
    assert!(
        asked_at.elapsed() > Duration::from_secs(100),
        "closed after {:?}",
        asked_at.elapsed()
    );
}
