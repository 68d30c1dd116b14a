//! Signatures and policies without Kubernetes, with the real `model-signing` and cosign.

mod certificates;
mod flags;
mod fleet;
mod folders;
mod hub_endpoint;
mod referrers;
mod registries;

use crate::harness::*;

const WEIGHTS: &str = "model.safetensors";

/// A sandbox with the key `team`, and the usual model in the folder `m`, which that key has signed.
fn with_signed_model() -> (Sandbox, Model) {
    let sandbox = Sandbox::new();
    sandbox.key("team", "P-256");
    // The weights are too large for `plan` to read.
    let model = sandbox.folder_with_model("m", 3 * MIB);
    sandbox.sign("m", "team", "");
    (sandbox, model)
}

/// The rule that the key `team` must have signed.
fn signed_by_team(sandbox: &Sandbox) -> Value {
    json!([{ "name": "ml-platform", "publicKey": sandbox.shell("cat team.pem") }])
}

/// Runs a command with its report as JSON.
fn run(sandbox: &Sandbox, args: &[&str]) -> Ran {
    sandbox.run(&[args, &["--output", "json"]].concat())
}

#[track_caller]
fn assert_refused(ran: Ran, reason: &str, parts: &[&str]) {
    let ran = ran.fails(1, parts);
    assert_eq!(ran.json()["error"]["reason"], reason, "{}", ran.stderr);
}

#[track_caller]
fn assert_signed_by(ran: Ran, signer: &str) -> Value {
    let report = ran.succeeds().json();
    assert_eq!(report["signers"], json!([signer]));
    assert_eq!(report["verification"], "Verified");
    report
}

/// Checks that `plan` foretells the refusal, and that `pull` publishes nothing.
#[track_caller]
fn assert_both_refuse(sandbox: &Sandbox, args: &[&str], reason: &str, parts: &[&str]) {
    let cache = sandbox.path("refused");
    assert_refused(run(sandbox, &[&["plan"], args].concat()), reason, parts);
    let pull = [&["pull", "--cache-dir", &cache], args].concat();
    assert_refused(run(sandbox, &pull), reason, parts);
    assert_eq!(files_in(format!("{cache}/models").as_ref()), [""; 0]);
}

fn upload(backend: &Backend, sandbox: &Sandbox, folder: &str) {
    let files = sandbox.read_folder(folder).into_iter();
    let files = Vec::from_iter(files.map(|(name, it)| (format!("{folder}/{name}"), it)));
    backend.upload(&Vec::from_iter(
        files.iter().map(|(key, it)| (key.as_str(), it)),
    ));
}

/// Serves one of the sandbox's files from the origin, and returns its URL.
fn put(sandbox: &Sandbox, file: &str) -> String {
    let content = Content::new(std::fs::read(sandbox.path(file)).unwrap());
    sandbox.origin.put(file, &content)
}
