//! The room that the endpoint's files take, and how it is shown.

use super::*;

const CACHED: &str = r#"modelcache_hub_space_bytes{kind="cached"}"#;

/// The sources that `ls` shows with the usage `Hub`.
fn listed(endpoint: &Endpoint) -> Vec<String> {
    let report = endpoint.server.command(&["ls"]).succeeds().json();
    let entries = report["nodes"][0]["models"].as_array().unwrap().iter();
    let of_hub = entries.filter(|entry| entry["usage"] == "Hub");
    of_hub.map(|entry| text(&entry["source"]).into()).collect()
}

#[test]
fn files_go_by_last_use_within_their_own_limit_and_ls_and_the_metrics_show_them() {
    let sandbox = Sandbox::new();
    let files = ["o/a", "o/b", "datasets/o/c"].map(|repo| weights_in(&sandbox, repo, 4 * MIB));
    let mut endpoint = sandbox.endpoint(&["--hub-limit", "10Mi"]);
    for (path, weights) in [&files[0], &files[1], &files[0]] {
        endpoint.curl(path, &[]).assert_is(weights);
    }
    endpoint.curl("/o/a/resolve/main/missing", &[]);
    for (series, value) in [
        (r#"modelcache_hub_requests_total{result="ok"}"#, 3),
        (r#"modelcache_hub_requests_total{result="refused"}"#, 1),
        (r#"modelcache_hub_files_total{source="download"}"#, 2),
        (r#"modelcache_hub_files_total{source="disk"}"#, 1),
        (
            r#"modelcache_hub_space_bytes{kind="limit"}"#,
            10 * MIB as u64,
        ),
        (CACHED, 8 * MIB as u64),
    ] {
        assert_eq!(endpoint.server.metric(series), value, "{series}");
    }

    endpoint.restart();
    endpoint.server.await_connected(1);
    endpoint.curl(&files[2].0, &[]).assert_is(&files[2].1);
    assert_eq!(listed(&endpoint), ["hf://datasets/o/c", "hf://o/a"]);
    assert_eq!(files_in(&sandbox.cache().join("blobs")).len(), 2);
    let table = sandbox
        .run(&["ls", "--daemon", &endpoint.server.address])
        .succeeds()
        .stdout;
    assert_says(&table, &["hf://o/a", "4.0 MiB", "Hub"]);
    assert!(!table.contains("Partial"), "{table}");

    endpoint.server.command(&["gc"]).succeeds();
    assert_eq!(listed(&endpoint), [""; 0]);
    eventually("the metric follows", || endpoint.server.metric(CACHED) == 0);
}

#[test]
fn a_file_beyond_the_limit_arrives_whole_or_resumed_and_is_never_stored() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 21 * MIB);
    let endpoint = sandbox.endpoint(&["--hub-limit", "5Mi"]);
    model.assert_in(endpoint.download(&["o/m"]).folder());
    assert_eq!(sandbox.origin.bytes_sent_of(WEIGHTS), model.weights.size());

    let file = sandbox.write("resumed", model.weights.read(0, 9 * MIB + 1));
    endpoint
        .begin_curl(FILE, &file, &["--continue-at", "-"])
        .finish()
        .succeeds();
    assert!(model.weights.is_in(file.as_ref()));
    assert_eq!(
        endpoint
            .server
            .metric(r#"modelcache_space_bytes{kind="cached"}"#),
        13
    );
}

#[test]
fn the_endpoint_never_displaces_a_model_and_gives_way_to_one() {
    at_once([&[][..], &["--evict"]], |evict| {
        let sandbox = Sandbox::new();
        let assigned = sandbox.model("o/assigned", 12 * MIB);
        let endpoint =
            sandbox.endpoint(&[&["--limit", "30Mi", "--hub-limit", "100%"], evict].concat());
        endpoint.server.cache("assigned", 1);

        // The second evicts the first, and the third would fit only without the model.
        for (repo, mebibytes) in [("o/a", 10), ("o/b", 10), ("o/c", 20)] {
            let (path, weights) = weights_in(&sandbox, repo, mebibytes * MIB);
            endpoint.curl(&path, &[]).assert_is(&weights);
        }
        assert_eq!(listed(&endpoint), ["hf://o/b"]);
        assigned.assert_in(endpoint.server.hit(json!({ "name": "assigned" })));

        sandbox.model("o/later", 15 * MIB);
        endpoint.server.cache("later", 1);
        assert_eq!(listed(&endpoint), [""; 0]);
    });
}

#[test]
fn a_running_download_gives_way_to_a_model_and_its_client_still_gets_the_file() {
    let sandbox = Sandbox::new();
    let weights = Content::noise(1, 20 * MIB);
    sandbox
        .origin
        .push("o/m", "main", &[("held.bin", &weights)]);
    let hold = sandbox.origin.hold("held.bin", 10 * MIB as u64);
    let endpoint = sandbox.endpoint(&["--limit", "30Mi", "--hub-limit", "100%"]);
    let file = sandbox.path("got");
    let curl = endpoint.begin_curl("/o/m/resolve/main/held.bin", &file, &[]);
    await_bytes_in(&file, 9 * MIB);

    sandbox.model("o/assigned", 15 * MIB);
    endpoint.server.cache("assigned", 1);
    drop(hold);
    Answer::of(curl, &file).assert_is(&weights);
}

#[test]
fn a_running_download_goes_before_the_revision_that_is_kept_for_a_rollback() {
    let sandbox = Sandbox::new();
    let endpoint = sandbox.endpoint(&["--limit", "30Mi", "--hub-limit", "100%", "--evict"]);
    let has_kept = || {
        let listing = endpoint.server.command(&["ls"]).succeeds().stdout;
        listing.contains("Kept")
    };
    sandbox.model("o/old", 8 * MIB);
    endpoint.server.cache("old", 1);
    sandbox.model("o/new", MIB);
    endpoint.server.assign("old", "o/new", "default");
    eventually("the old revision is kept", has_kept);

    let weights = Content::noise(1, 16 * MIB);
    let origin = &sandbox.origin;
    origin.push("o/m", "main", &[("held.bin", &weights)]);
    let hold = origin.hold("held.bin", 10 * MIB as u64);
    let file = sandbox.path("got");
    let curl = endpoint.begin_curl("/o/m/resolve/main/held.bin", &file, &[]);
    await_bytes_in(&file, 9 * MIB);

    sandbox.model("o/assigned", 9 * MIB);
    endpoint.server.cache("assigned", 1);
    drop(hold);
    Answer::of(curl, &file).assert_is(&weights);
    assert!(has_kept());
}

#[test]
fn a_file_that_a_model_comes_to_share_is_the_models_and_a_deleted_model_makes_room() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 10 * MIB);
    let endpoint = sandbox.endpoint(&["--limit", "25Mi", "--hub-limit", "16Mi", "--evict"]);
    endpoint.curl(FILE, &[]).assert_is(&model.weights);
    endpoint.server.cache("m", 1);
    assert_one_copy(sandbox.origin.bytes_sent_of(WEIGHTS), model.weights.size());

    let fetch = |repo: &str, mebibytes: usize| {
        let (path, weights) = weights_in(&sandbox, repo, mebibytes * MIB);
        endpoint.curl(&path, &[]).assert_is(&weights);
        listed(&endpoint)
    };
    assert_eq!(fetch("o/a", 10), ["hf://o/a"]);
    assert!(
        sandbox
            .cache()
            .join("blobs")
            .join(model.weights.sha256())
            .exists()
    );

    endpoint.server.unassign("m");
    eventually("it is unassigned", || {
        endpoint.server.lookup(json!({ "name": "m" }))["reason"] == "NotAssigned"
    });
    assert_eq!(fetch("o/b", 16), ["hf://o/b"]);
}
