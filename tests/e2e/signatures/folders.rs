//! A folder that `model-signing` has signed, on the Hub, in a bucket and at a URL.

use super::*;

const TEAM: [&str; 2] = ["--signer", "team.pem"];

fn signed<'a>(command: &'a str, args: &[&'a str]) -> Vec<&'a str> {
    [&[command], args, &TEAM].concat()
}

#[test]
fn a_key_on_each_curve_is_accepted_among_several_and_also_with_filters() {
    let sandbox = Sandbox::new();
    let model = sandbox.folder_with_model("m", 3 * MIB);
    sandbox.write("m/.gitattributes", "not signed, and ignored");
    let signers = CURVES.map(|curve| format!("--signer={curve}.pem"));
    let signers = signers.each_ref().map(String::as_str);
    for curve in CURVES {
        sandbox.key(curve, curve);
    }

    for curve in CURVES {
        sandbox.sign("m", curve, "");
        let repo = format!("o/{curve}");
        sandbox.publish("m", &repo);
        let with = |args: &[&str]| run(&sandbox, &[args, &[&repo], &signers].concat());
        assert_signed_by(with(&["plan"]), curve);
        assert_signed_by(with(&["pull"]), curve);
        let filtered = assert_signed_by(with(&["pull", "--exclude=*.sig", "--exclude=.*"]), curve);
        model.assert_in(text(&filtered["path"]));
    }
}

#[test]
fn each_kind_of_tampering_has_a_reason_of_its_own() {
    let (sandbox, _) = with_signed_model();
    sandbox.key("stranger", "P-256");
    let resign = "model_signing sign key --signature model.sig . --private_key";
    let edit_payload = r#"sed -i 's/"payload":"ewog/"payload":"ewoJ/' model.sig"#;
    let cases = [
        (
            format!("{resign} ../stranger.key"),
            "UnknownSigner",
            "no signer's key",
        ),
        (edit_payload.into(), "UnknownSigner", "altered"),
        (format!("echo >>{WEIGHTS}"), "SignedFileChanged", WEIGHTS),
        (
            "echo >>config.json".into(),
            "SignedFileChanged",
            "config.json",
        ),
        ("echo >code.py".into(), "UnsignedFile", "code.py"),
        (
            "mkdir .github; truncate -s 2M .github/w".into(),
            "UnsignedFile",
            ".github/w",
        ),
        (
            format!("mv {WEIGHTS} b.safetensors"),
            "SignedFileRenamed",
            WEIGHTS,
        ),
        ("mv empty void".into(), "SignedFileRenamed", "void"),
        ("rm model.sig".into(), "SignatureMissing", "model-signing"),
        (
            "truncate -s 200 model.sig".into(),
            "SignatureMalformed",
            "sign it again",
        ),
        (
            "yes [ | head -c 9M >model.sig".into(),
            "SignatureMalformed",
            "sign it again",
        ),
        (
            "truncate -s 40M model.sig".into(),
            "SignatureMalformed",
            "16 MiB",
        ),
    ];
    for (index, (script, reason, part)) in cases.iter().enumerate() {
        sandbox.shell(&format!("rm -rf t; cp -r m t; cd t; {script}"));
        let repo = format!("o/t{index}");
        sandbox.publish("t", &repo);
        assert_both_refuse(&sandbox, &[&repo, TEAM[0], TEAM[1]], reason, &[part]);
    }
}

#[test]
fn the_forms_that_are_not_supported_are_named() {
    let (sandbox, _) = with_signed_model();
    // The command line of model-signing has no flags for the first two.
    let with_library = |hashing: &str| {
        format!(
            r#""$(dirname "$(realpath "$(command -v model_signing)")")/python" -c '
import model_signing as m
m.signing.Config().use_elliptic_key_signer(private_key="team.key").set_hashing_config(
    m.hashing.Config().{hashing}).sign("m", "m/model.sig")'"#
        )
    };
    let sign_blob = format!(
        "export HTTPS_PROXY=http://127.0.0.1:9 COSIGN_PASSWORD=
         cosign import-key-pair --key team.key --output-key-prefix cosign
         cosign sign-blob --yes --key cosign.key --use-signing-config=false --tlog-upload=false \
           --bundle m/model.sig m/{WEIGHTS}"
    );
    for (script, form) in [
        (with_library("use_shard_serialization()"), "shards"),
        (
            with_library(r#"use_file_serialization(hashing_algorithm="blake3")"#),
            "blake3",
        ),
        (sign_blob, "sign-blob"),
    ] {
        sandbox.shell(&format!("rm m/model.sig; {script}"));
        sandbox.publish("m", "o/m");
        let args = ["o/m", TEAM[0], TEAM[1]];
        assert_both_refuse(&sandbox, &args, "SignatureUnsupported", &[form]);
    }
}

#[test]
fn a_hub_that_lists_the_signed_digest_and_sends_other_bytes_publishes_nothing() {
    let (sandbox, _) = with_signed_model();
    sandbox.publish("m", "o/m");
    sandbox
        .origin
        .inject(Fault::FlipBit(MIB as u64).on(WEIGHTS));
    assert_refused(
        run(&sandbox, &signed("pull", &["o/m"])),
        "DigestMismatch",
        &[WEIGHTS],
    );
    sandbox.assert_nothing_published();
}

#[test]
fn a_signature_verifies_the_files_of_each_kind_of_bucket() {
    let (sandbox, model) = with_signed_model();
    sandbox.shell(&format!(
        "cp -r m changed; printf x | dd of=changed/{WEIGHTS} conv=notrunc"
    ));
    let site = sandbox.site();
    for backend in [site.minio(&[]), site.gcs_emulator(), site.azurite()] {
        upload(&backend, &sandbox, "m");
        upload(&backend, &sandbox, "changed");
        let unsigned = backend.pull("m", &["-o", "json"]).succeeds().json();
        assert_eq!(unsigned["verification"], "Recorded");
        let pull = |key, more: &[&str]| backend.pull(key, &[more, &TEAM, &["-o", "json"]].concat());
        let whole = assert_signed_by(pull("m", &[]), "team");
        assert_eq!(whole["revision"], unsigned["revision"]);
        let filtered = assert_signed_by(pull("m", &["--exclude", "model.sig"]), "team");
        model.assert_in(text(&filtered["path"]));
        assert_refused(pull("changed", &[]), "SignedFileChanged", &[WEIGHTS]);
    }
}

#[test]
fn a_file_that_was_signed_alone_may_lie_in_any_folder() {
    let (sandbox, _) = with_signed_model();
    sandbox.shell(
        "rm m/model.sig; cd m/sub
         model_signing sign key --private_key ../../team.key \
             --signature config.json.sig config.json",
    );
    sandbox.publish("m", "o/m");
    assert_signed_by(
        run(&sandbox, &signed("pull", &["o/m/sub/config.json"])),
        "team",
    );
}

#[test]
fn an_earlier_pull_passes_only_by_its_signature_and_then_needs_no_origin() {
    let (sandbox, _) = with_signed_model();
    let sandbox = sandbox.impatient();
    sandbox.key("stranger", "P-256");
    let pinned = format!("o/m@{}", sandbox.publish("m", "o/m"));
    let args = [pinned.as_str(), "--include", WEIGHTS];
    let by_stranger = [&["pull", "--signer=stranger.pem"], &args[..]].concat();
    run(&sandbox, &[&["pull"], &args[..]].concat()).succeeds();
    assert_refused(run(&sandbox, &by_stranger), "UnknownSigner", &[]);
    assert_signed_by(run(&sandbox, &signed("pull", &args)), "team");
    assert_one_copy(sandbox.origin.bytes_sent_of(WEIGHTS), 3 * MIB as u64);

    sandbox.origin.set_down(true);
    assert_signed_by(run(&sandbox, &signed("pull", &args)), "team");
    assert_refused(run(&sandbox, &by_stranger), "OriginUnavailable", &[]);
}

#[test]
fn an_archive_is_signed_from_inside_or_as_one_file() {
    let (sandbox, _) = with_signed_model();
    sandbox.shell(
        "tar -C m -cf inside.tar .
         tar -C m -cf outside.tar --exclude model.sig .
         model_signing sign key --private_key team.key --signature outside.tar.sig outside.tar
         cp outside.tar unsigned.tar
         echo >m/code.py; tar -C m -cf added.tar .",
    );
    let url = |name: &str| put(&sandbox, name);
    let pull = |name| run(&sandbox, &signed("pull", &[&url(name), "--unpack"]));
    assert_refused(pull("added.tar"), "UnsignedFile", &["code.py"]);
    assert_refused(
        pull("unsigned.tar"),
        "SignatureMissing",
        &["among its files"],
    );
    sandbox.assert_nothing_published();

    // A server may answer with a page for any missing file.
    sandbox.origin.put("model.sig", &Content::new("<html>"));
    let plan = run(&sandbox, &signed("plan", &[&url("inside.tar"), "--unpack"]));
    assert_says(&plan.succeeds().stderr, &["may yet be refused"]);
    assert_signed_by(pull("inside.tar"), "team");
    url("outside.tar.sig");
    assert_signed_by(pull("outside.tar"), "team");
}
