//! The files that `--signer` and `--policy` name, as users save them.

use super::*;

const POLICY: &str = "\
apiVersion: modelcache.dev/v1alpha1
kind: ModelPolicy
metadata: {name: production}
spec:
  allowedSources: ['hf://o/*']
  deniedFiles: ['*.py']
";

fn as_windows_saves(text: &str) -> [Vec<u8>; 2] {
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    [text.into_bytes(), utf16]
}

#[test]
fn a_key_is_read_however_it_was_saved_and_a_wrong_file_is_named() {
    let (sandbox, _) = with_signed_model();
    sandbox.publish("m", "o/m");
    let key = sandbox.shell("cat team.pem");
    let indented = format!("the team's key\n\n  {}", key.replace('\n', " \n  "));
    for content in as_windows_saves(&key).into_iter().chain([indented.into()]) {
        sandbox.write("saved.pem", content);
        assert_signed_by(
            run(&sandbox, &["plan", "o/m", "--signer=saved.pem"]),
            "saved",
        );
    }

    sandbox.shell("openssl genpkey -algorithm ed25519 | openssl pkey -pubout >edwards.pem");
    let requests = sandbox.origin.requests().len();
    for (flag, cause) in [
        ("--signer=team.key", "private key"),
        ("--signer=edwards.pem", "P-256, P-384 or P-521"),
        ("--signer=m/model.sig", "BEGIN PUBLIC KEY"),
        ("--signer=absent.pem", "cannot read"),
        ("--signer=/dev/zero", "2 MiB"),
        ("--signer-identity=me", "root certificate"),
    ] {
        sandbox.run(&["pull", "o/m", flag]).fails(2, &[cause]);
    }
    assert_eq!(sandbox.origin.requests().len(), requests);
}

#[test]
fn a_policy_file_refuses_sources_and_files_or_only_warns() {
    let sandbox = Sandbox::new();
    sandbox.model_beside("o/m", 9, &[("sub/Code.PY", &Content::new(""))]);
    for content in as_windows_saves(POLICY) {
        sandbox.write("p.yaml", content);
        assert_both_refuse(
            &sandbox,
            &["o/m", "--policy=p.yaml"],
            "FileDenied",
            &["sub/Code.PY"],
        );
    }
    run(
        &sandbox,
        &["pull", "o/m", "--policy=p.yaml", "--exclude=*.PY"],
    )
    .succeeds();
    let requests = sandbox.origin.requests().len();
    let parts = ["policy production", "hf://o/*"];
    assert_both_refuse(
        &sandbox,
        &["x/m", "--policy=p.yaml"],
        "SourceNotAllowed",
        &parts,
    );
    assert_eq!(sandbox.origin.requests().len(), requests);

    sandbox.write("p.yaml", format!("{POLICY}  action: Warn\n  signers: []"));
    sandbox.origin.inject(Fault::status(400).on("model.sig"));
    for command in ["plan", "pull"] {
        let ran = run(&sandbox, &[command, "o/m", "--policy=p.yaml"]).succeeds();
        assert_says(&ran.stderr, &["sub/Code.PY", "only warns"]);
    }
}

#[test]
fn a_malformed_policy_is_refused_whole() {
    let sandbox = Sandbox::new();
    for (content, cause) in [
        (POLICY.replace("deniedFiles", "denyFiles"), "denyFiles"),
        (POLICY.replace("hf://", ""), "no scheme"),
        (POLICY.replace("['*.py']", "'*.py'"), "malformed"),
        (
            POLICY.replace("ModelPolicy", "CachedModel"),
            "kind: ModelPolicy",
        ),
        (
            format!("{POLICY}  signers: [{{name: a, key: b}}]"),
            "\"key\"",
        ),
        (
            format!("{POLICY}  signers: [{{name: a, publicKey: b}}]"),
            "the signer a",
        ),
        (
            format!("{POLICY}  namespaceSelector: {{tier: a}}"),
            "\"tier\"",
        ),
        (format!("{POLICY}---\n{POLICY}"), "two policies"),
        ("# nothing\n".into(), "no ModelPolicy"),
    ] {
        sandbox.write("p.yaml", content);
        sandbox
            .run(&["serve", "--policy=p.yaml"])
            .fails(2, &[cause]);
    }
}
