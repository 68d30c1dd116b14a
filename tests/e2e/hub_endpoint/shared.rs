//! Models that are served with no Hub.

use super::*;

fn import(from: &Sandbox, export_args: &[&str], endpoint: &Endpoint, import_args: &[&str]) {
    let file = from.path(&format!("{:08x}.tar", fastrand::u32(..)));
    from.run(&[&["export", "--to", &file], export_args].concat())
        .succeeds();
    let report = endpoint
        .server
        .command(&[&["import", &file], import_args].concat())
        .succeeds()
        .json();
    for model in report["models"].as_array().unwrap() {
        endpoint.server.await_revision(model);
    }
}

#[test]
fn in_an_air_gap_imported_models_are_served_by_name_unless_another_namespace_has_them() {
    let connected = Sandbox::new();
    connected.publish_for_clients();
    let model = connected.model("o/m", 3 * MIB);
    connected.model("o/teams", MIB);
    let site = Sandbox::new();
    site.origin.set_down(true);
    let mut endpoint = site.endpoint(&[]);
    import(
        &connected,
        &["o/m", GGUF_REPO, "clients/model"],
        &endpoint,
        &[],
    );
    import(&connected, &["o/teams"], &endpoint, &["-n", "team"]);
    endpoint.restart();

    let folder = endpoint.download(&["o/m"]).folder();
    model.assert_in(&folder);
    assert!(folder.ends_with(&model.commit));
    endpoint
        .begin(&[], "sh", &["-c", LLAMA_CLI])
        .finish()
        .succeeds();
    let script =
        "from transformers import AutoTokenizer; AutoTokenizer.from_pretrained('clients/model')";
    endpoint
        .begin(&[], "transformers-python", &["-c", script])
        .finish()
        .succeeds();
    assert_eq!(
        endpoint
            .curl("/o/teams/resolve/main/config.json", &[])
            .status,
        503
    );

    // Where the Hub answers, it decides. A caller could cause a rate limit, so that is an answer.
    site.origin.behave(|hub| hub.throttles_for = Some(1));
    site.origin.set_down(false);
    endpoint.await_status(429, FILE, &[]);
    site.origin.behave(|hub| hub.throttles_for = None);
    let (_, newer) = weights_in(&site, "o/m", MIB);
    eventually("the Hub's file is served", || {
        endpoint.curl(FILE, &[]).body.len() as u64 == newer.size()
    });
}

#[test]
fn a_filtered_model_never_passes_for_its_whole_commit() {
    let connected = Sandbox::new();
    let model = connected.model("o/m", MIB);
    let site = Sandbox::new();
    site.origin.set_down(true);
    let endpoint = site.endpoint(&[]);
    import(&connected, &["o/m", "--exclude", "sub/*"], &endpoint, &[]);

    let folder = endpoint.download(&["o/m"]).folder();
    assert_eq!(files_in(&folder), ["config.json", "empty", WEIGHTS]);
    assert!(!folder.ends_with(&model.commit));

    let at_commit = |path: &str| endpoint.curl(&path.replace('*', &model.commit), &[]);
    at_commit("/o/m/resolve/*/config.json").assert_is(&model.config);
    at_commit("/api/models/o/m/tree/*").assert_refuses(409, &["only some files"]);
    for path in [
        "/o/m/resolve/*/sub/config.json",
        "/o/m/resolve/main/sub/config.json",
    ] {
        let answer = at_commit(path);
        answer.assert_refuses(404, &["its filters"]);
        assert!(!answer.headers.contains("x-repo-commit"));
    }
}

#[test]
fn a_hub_name_that_begins_its_models_source_is_taken_all_the_same() {
    let connected = Sandbox::new();
    connected.model("acme/m-FP8", MIB);
    let site = Sandbox::new();
    let namesake = site.model("acme/m", 2 * MIB);
    let endpoint = site.endpoint(&[]);
    let spec = json!({ "source": "acme/m-FP8", "hubName": "acme/m", "nodeGroups": ["default"] });
    endpoint.server.assign_spec("m", spec);
    import(&connected, &["acme/m-FP8"], &endpoint, &[]);
    endpoint.server.wait("m", 1).succeeds();

    let by_commit = format!("/acme/m/resolve/{}/{WEIGHTS}", namesake.commit);
    endpoint
        .curl(&by_commit, &[])
        .assert_refuses(404, &["revisionnotfound"]);
}

#[test]
fn a_hub_name_comes_before_a_namesake_on_the_hub() {
    let sandbox = Sandbox::new();
    let namesake = sandbox.model("acme/m", 2 * MIB);
    let own = sandbox.folder_with_model("m", MIB);
    let endpoint = sandbox.endpoint(&[]);
    endpoint
        .server
        .await_revision(&endpoint.server.push("m", &["--hub-name", "acme/m"]));

    own.assert_in(endpoint.download(&["acme/m"]).folder());
    let by_commit = format!("/acme/m/resolve/{}/{WEIGHTS}", namesake.commit);
    endpoint
        .curl(&by_commit, &[])
        .assert_refuses(404, &["revisionnotfound"]);
    assert_eq!(sandbox.origin.requests().len(), 0);
}
