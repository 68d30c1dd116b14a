//! The Hub endpoint under a policy, with the real `hf`.

use super::*;

#[test]
fn the_endpoint_sends_only_what_the_policy_approves_even_from_its_cache() {
    let (sandbox, model) = with_signed_model();
    sandbox.publish("m", "o/m");
    sandbox.publish("m", "x/m");
    sandbox.model("o/unsigned", 9);
    sandbox.shell(&format!(
        "cd m; echo >>config.json; echo >>{WEIGHTS}; echo new >a.txt; touch code.py"
    ));
    sandbox.publish("m", "o/tampered");
    let rules = json!({
        "allowedSources": ["hf://o/*"],
        "deniedFiles": ["*.py"],
        "signers": signed_by_team(&sandbox),
    });
    let mut warning = rules.clone();
    warning["action"] = json!("Warn");
    let policy = sandbox.policy(warning);
    let mut control_plane =
        sandbox.server(&["controlplane", "--state-dir=state", "--policy", &policy]);
    let mut endpoint = sandbox.endpoint_in(&control_plane, "n1", &[]);
    endpoint.download(&["o/tampered"]).succeeds();

    control_plane.process.terminate();
    sandbox.policy(rules);
    control_plane.start_again();
    let path = |repo: &str, file: &str| format!("/{repo}/resolve/main/{file}");
    endpoint.await_status(403, &path("x/m", WEIGHTS), &[]);
    let assert_refusals = |endpoint: &Endpoint| {
        for (path, reason) in [
            ("/api/models/x/m".into(), "SourceNotAllowed"),
            (path("o/unsigned", WEIGHTS), "SignatureMissing"),
            (path("o/tampered", WEIGHTS), "SignedFileChanged"),
            (path("o/tampered", "config.json"), "SignedFileChanged"),
            (path("o/tampered", "a.txt"), "UnsignedFile"),
            (path("o/tampered", "code.py"), "FileDenied"),
        ] {
            let answer = endpoint.curl(&path, &["--range", "0-0"]);
            answer.assert_refuses(403, &["policy rules"]);
            assert_says(&answer.headers, &[&reason.to_lowercase()]);
        }
    };
    assert_refusals(&endpoint);
    let folder = endpoint.download(&["o/m"]).folder();
    assert!(model.weights.is_in(&folder.join(WEIGHTS)));
    endpoint
        .download(&["o/unsigned"])
        .fails(1, &["no signature"]);

    control_plane.process.terminate();
    endpoint.restart();
    assert_refusals(&endpoint);
    endpoint
        .curl(&path("o/m", WEIGHTS), &[])
        .assert_is(&model.weights);

    let url = format!("--control-plane=http://{}", control_plane.address);
    let args = [
        "daemon",
        &url,
        "--node=n2",
        "--cache-dir=n2",
        "--hub-listen=127.0.0.1:0",
    ];
    let new_node = Endpoint::of(sandbox.server(&args));
    let answer = new_node.curl(&path("o/unsigned", WEIGHTS), &[]);
    answer.assert_refuses(503, &["does not know the policies"]);
}

#[test]
fn a_shared_model_that_is_forbidden_is_not_served_under_its_name() {
    let sandbox = Sandbox::new();
    sandbox.folder_with_model("m", 9);
    let policy = sandbox.policy(json!({}));
    let mut endpoint = sandbox.endpoint(&["--policy", &policy]);
    endpoint
        .server
        .push("m", &["--group=default", "--hub-name=acme/m"]);
    let path = "/acme/m/resolve/main/config.json";
    endpoint.await_status(200, path, &[]);

    sandbox.policy(json!({ "deniedFiles": ["empty"] }));
    endpoint.restart();
    endpoint
        .await_status(403, path, &[])
        .assert_refuses(403, &["policy rules"]);
}
