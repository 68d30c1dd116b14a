//! Artifacts and images that cosign or `model-signing` has signed, and their exports.

use tar::EntryType::Regular;

use super::*;
use crate::harness::registry::{Registry, open_registry, tar};

const BUNDLE_TYPE: &str = "application/vnd.dev.sigstore.bundle.v0.3+json";

pub fn push(registry: &Registry, tag: &str, files: &str) -> String {
    let image = registry.name(&format!("team/m:{tag}"));
    registry
        .0
        .shell(&format!("cd m; oras push --plain-http {image} {files}"));
    image
}

fn pull(registry: &Registry, tag: &str, key: &str, more: &[&str]) -> Ran {
    let signer = format!("--signer={key}.pem");
    let args = [more, &[&signer, "-o", "json"]].concat();
    registry.1.pull(&format!("team/m:{tag}"), &args)
}

#[test]
fn cosign_signs_an_artifact_on_each_curve_and_no_other() {
    let (sandbox, _) = with_signed_model();
    let registry = open_registry(&sandbox);
    let image = push(&registry, "v1", "config.json model.safetensors");
    assert_refused(
        pull(&registry, "v1", "team", &[]),
        "SignatureMissing",
        &["cosign"],
    );
    sandbox.cosign(&image, "team", "--new-bundle-format=false");
    assert_refused(
        pull(&registry, "v1", "team", &[]),
        "SignatureUnsupported",
        &["cosign 2"],
    );

    for curve in CURVES {
        sandbox.key(curve, curve);
        sandbox.cosign(&image, curve, "");
    }
    for curve in CURVES {
        assert_signed_by(pull(&registry, "v1", curve, &["--include", WEIGHTS]), curve);
    }
    assert_refused(pull(&registry, "v1", "team", &[]), "UnknownSigner", &[]);

    // The signatures of one manifest are listed as those of another.
    let other = push(&registry, "v2", "config.json");
    let tag_of = |image: &str| {
        let digest = sandbox.shell(&format!("oras resolve --plain-http {image}"));
        digest.trim().replace(':', "-")
    };
    let signatures = registry.name(&format!("team/m:{}", tag_of(&image)));
    registry.oras(&["tag", &signatures, &tag_of(&other)]);
    let ran = pull(&registry, "v2", CURVES[0], &[]);
    assert_refused(ran, "SignedFileChanged", &["another manifest"]);
}

#[test]
fn model_sig_counts_as_a_layer_and_as_a_referrer() {
    let (sandbox, _) = with_signed_model();
    let registry = open_registry(&sandbox);
    push(
        &registry,
        "layer",
        "config.json model.safetensors model.sig",
    );
    assert_signed_by(pull(&registry, "layer", "team", &[]), "team");
    assert_signed_by(
        pull(&registry, "layer", "team", &["--include", WEIGHTS]),
        "team",
    );

    let image = push(&registry, "referrer", "config.json model.safetensors");
    registry.oras(&[
        "attach",
        "--artifact-type",
        BUNDLE_TYPE,
        &image,
        "m/model.sig",
    ]);
    assert_signed_by(pull(&registry, "referrer", "team", &[]), "team");
}

#[test]
fn an_export_carries_cosigns_signature_and_cannot_be_rearranged() {
    let (sandbox, _) = with_signed_model();
    let registry = open_registry(&sandbox);
    let layer = |content: &str| tar(&[(Regular, "models/a.json", content.as_bytes())]);
    registry.push_image("car", &[layer("withdrawn"), layer("approved")]);
    sandbox.cosign(&registry.name("team/m:car"), "team", "");
    sandbox.cosign(&push(&registry, "files", "config.json empty"), "team", "");

    let site = Sandbox::new();
    let policy = site.policy(json!({ "signers": signed_by_team(&sandbox) }));
    let server = site.server(&["serve", "--policy", &policy]);
    let import = |name: &str, cache: &str| {
        let cache = sandbox.path(cache);
        server.command(&["import", &cache, "--name", name, "--group", "default"])
    };
    let edit = |cache: &str, script: &str| {
        let files = format!("$(grep -rlE '\"seal\"|\"evidence\"' {cache} --include '*.json')");
        sandbox.shell(&format!("sed -i '{script}' {files}"));
    };
    for tag in ["car", "files"] {
        let source = registry.1.uri(&format!("team/m:{tag}"));
        let args = [
            "export",
            &source,
            "--signer=team.pem",
            "--cache-dir",
            tag,
            "--to",
            "export.tar",
        ];
        sandbox
            .spawn_with(&registry.1.access(), BINARY, &args)
            .finish()
            .succeeds();
        import(tag, "export.tar").succeeds();
        server.await_condition(tag, "PolicyViolated=False/Compliant");
        assert_eq!(
            server.model(tag)["status"]["signers"],
            json!(["ml-platform"])
        );
    }
    assert_eq!(
        contents_of(server.ensure(json!({ "name": "car" }))),
        ["a.json=approved"]
    );

    edit("files", r#"s/"path":"empty"/"path":"else"/g"#);
    sandbox.shell("for file in $(find files -name empty); do mv $file ${file%empty}else; done");
    assert_refused(import("renamed", "files"), "SignedFileRenamed", &["else"]);
}
