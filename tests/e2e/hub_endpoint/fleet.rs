//! Several nodes, which cost the Hub no more than one.

use super::*;

const FROM_PEERS: &str = r#"modelcache_received_bytes_total{source="peer"}"#;

#[test]
fn ten_clients_on_three_nodes_cost_one_copy_and_one_set_of_calls() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 24 * MIB);
    let control_plane = sandbox.control_plane();
    let endpoints = ["a", "b", "c"].map(|node| {
        sandbox.endpoint_in(
            &control_plane,
            node,
            &["--group", node, "--hub-refresh-after", "1h"],
        )
    });

    // No download ends before all ten are under way. Half of the clients have a token.
    let hold = sandbox.origin.hold_byte(WEIGHTS, 23 * MIB as u64);
    let clients: Vec<_> = (0..10)
        .map(|number| {
            let token = format!("--token=hf_{number}");
            let args = ["o/m", &token];
            endpoints[number % 3].begin_download(&args[..1 + number % 2])
        })
        .collect();
    eventually("every client has most of the weights", || {
        let sent = |endpoint: &Endpoint| endpoint.server.metric("modelcache_hub_sent_bytes_total");
        endpoints.iter().map(sent).sum::<u64>() > 10 * 21 * MIB as u64
    });
    let sent_while_held = sandbox.origin.bytes_sent_of(WEIGHTS);
    drop(hold);
    for mut client in clients {
        model.assert_in(client.finish().folder());
    }

    assert!(sent_while_held <= model.weights.size());
    let from_origin = |endpoint: &Endpoint| {
        endpoint
            .server
            .metric(r#"modelcache_received_bytes_total{source="origin"}"#)
    };
    assert_eq!(
        endpoints
            .iter()
            .filter(|it| from_origin(it) > MIB as u64)
            .count(),
        1
    );
    // The held range is requested again as a late one.
    assert!(sandbox.origin.bytes_sent() <= model.weights.size() + 4 * MIB as u64);
    let tree = format!("/api/models/o/m/tree/{}", model.commit);
    assert_eq!(
        api_calls(&sandbox),
        ["/api/models/o/m/revision/main", &tree]
    );
    assert!(
        sandbox
            .origin
            .requests()
            .iter()
            .all(|it| it.authorization.is_none())
    );
}

#[test]
fn a_declared_models_files_cost_nothing_on_its_nodes_or_on_others() {
    let sandbox = Sandbox::new();
    let extra = Content::new("not selected");
    let model = sandbox.model_beside("o/m", 9 * MIB, &[("extra.bin", &extra)]);
    let control_plane = sandbox.control_plane();
    let holder = sandbox.daemon(&control_plane, "holder", "gpu");
    let beside = sandbox.endpoint_in(&control_plane, "beside", &["--group", "notebooks"]);
    let tiny = sandbox.endpoint_in(
        &control_plane,
        "tiny",
        &["--group", "ci", "--hub-limit", "1Mi"],
    );
    control_plane.assign_spec(
        "m",
        json!({ "source": "o/m", "exclude": ["*.bin"], "nodeGroups": ["gpu"] }),
    );
    control_plane.wait("m", 1).succeeds();
    let sent = sandbox.origin.bytes_sent();

    let header = beside.curl(FILE, &["--range", "2097100-2097200"]);
    assert!(header.body == model.weights.read(2_097_100, 101));
    for endpoint in [&tiny, &beside] {
        model.assert_in(endpoint.download(&["o/m", "--exclude", "*.bin"]).folder());
    }
    drop(holder);
    let holder = eventually_some("the name is free", || {
        let nodes = control_plane.call("ControlPlane/ListNodes", json!({}))["nodes"].to_string();
        nodes
            .contains(r#""connected":false"#)
            .then(|| sandbox.endpoint_in(&control_plane, "holder", &["--group", "gpu"]))
    });
    model.assert_in(holder.download(&["o/m", "--exclude", "*.bin"]).folder());
    assert_eq!(sandbox.origin.bytes_sent(), sent);
    assert_eq!(
        holder
            .server
            .metric(r#"modelcache_hub_space_bytes{kind="cached"}"#),
        0
    );

    holder
        .curl("/o/m/resolve/main/extra.bin", &[])
        .assert_is(&extra);
}

#[test]
fn a_client_finishes_when_the_node_that_reads_the_hub_dies() {
    let sandbox = Sandbox::new();
    let (_, weights) = weights_in(&sandbox, "o/m", 12 * MIB);
    let control_plane = sandbox.control_plane();
    let mut endpoints = ["a", "b", "c"].map(|node| sandbox.endpoint_in(&control_plane, node, &[]));
    let hold = sandbox.origin.hold(WEIGHTS, 8 * MIB as u64);
    let mut clients = Vec::new();
    for (endpoint, name) in endpoints.iter().zip(["a.out", "b.out", "c.out"]) {
        let file = sandbox.path(name);
        clients.push((endpoint.begin_curl(FILE, &file, &[]), file.clone()));
        await_bytes_in(&file, 7 * MIB);
    }

    endpoints[0].server.process.kill();
    drop(hold);
    for (curl, file) in clients.drain(1..) {
        Answer::of(curl, &file).assert_is(&weights);
    }
    assert!(endpoints[2].server.metric(FROM_PEERS) >= weights.size());
}

#[test]
fn a_node_needs_no_control_plane_and_a_new_one_learns_of_its_files() {
    let sandbox = Sandbox::new();
    let (_, weights) = weights_in(&sandbox, "o/m", 3 * MIB);
    let mut control_plane = sandbox.control_plane();
    let first = sandbox.endpoint_in(&control_plane, "a", &[]);
    // A node answers once it has learned that there are no policies.
    let (other, content) = weights_in(&sandbox, "o/other", 10);
    first.curl(&other, &[]).assert_is(&content);
    control_plane.process.kill();
    first.curl(FILE, &[]).assert_is(&weights);

    control_plane.start_again();
    let second = sandbox.endpoint_in(&control_plane, "b", &[]);
    eventually("a range comes from the first node", || {
        second.curl(FILE, &["--range", "0-9"]);
        second.server.metric(FROM_PEERS) > 0
    });
    let sent = sandbox.origin.bytes_sent();
    second.curl(FILE, &[]).assert_is(&weights);
    assert_eq!(sandbox.origin.bytes_sent(), sent);
}

#[test]
fn a_file_that_a_peer_has_evicted_or_damaged_comes_from_the_hub() {
    let sandbox = Sandbox::new();
    let files = ["o/evicted", "o/damaged"].map(|repo| weights_in(&sandbox, repo, 3 * MIB));
    let control_plane = sandbox.control_plane();
    let first = sandbox.endpoint_in(&control_plane, "a", &["--hub-limit", "4Mi"]);
    let second = sandbox.endpoint_in(&control_plane, "b", &[]);
    for (path, weights) in &files {
        first.curl(path, &[]).assert_is(weights);
    }
    let blob = sandbox.path(&format!("a/blobs/{}", files[1].1.sha256()));
    flip_bit(blob.as_ref(), 5);

    for (path, weights) in &files {
        second.curl(path, &[]).assert_is(weights);
    }
    eventually("the peer drops its damaged file", || {
        !fs::exists(&blob).unwrap()
    });
}
