//! A real OCI registry, with ORAS artifacts, ModelPacks and modelcar images.

use std::fs;

use base64::{Engine, prelude::*};
use tar::EntryType::{Char, Link, Regular, Symlink};

use crate::harness::{registry::*, *};

fn log_in(sandbox: &Sandbox, registry: &Registry, password: &str) {
    let login = json!({
        "auths": {
            registry.name("").trim_end_matches('/'): {
                "auth": BASE64_STANDARD.encode(format!("me:{password}")),
            },
        },
    });
    fs::create_dir_all(sandbox.path(".docker")).unwrap();
    sandbox.write(".docker/config.json", login.to_string());
}

#[test]
fn an_oras_artifact_comes_from_a_registry_that_wants_a_password() {
    let sandbox = Sandbox::new();
    let weights = Content::noise(1, 5 * MIB);
    let passwords = sandbox.write(
        "passwords",
        "me:$2b$05$abcdefghijklmnopqrstuux7DVfxfgfXTmp/9Tsk6HzX2QQGjxePG\n",
    );
    let registry = Registry(
        &sandbox,
        sandbox
            .site()
            .registry(json!({ "htpasswd": { "realm": "test", "path": passwords } })),
    );
    registry
        .1
        .pull("team/m:v1", &[])
        .fails(1, &["refuses access (401", "Docker config"]);
    log_in(&sandbox, &registry, "wrong");
    registry
        .1
        .pull("team/m:v1", &[])
        .fails(1, &["refuses access (401"]);

    log_in(&sandbox, &registry, "registry-password");
    sandbox.write("w.bin", weights.read(0, 5 * MIB));
    fs::create_dir(sandbox.path("tokenizer")).unwrap();
    sandbox.write("tokenizer/vocab.txt", "words");
    registry.oras(&["push", &registry.name("team/m:v1"), "w.bin", "tokenizer"]);
    let folder = registry.1.pull("team/m:v1", &[]).folder();
    assert_eq!(files_in(&folder), ["tokenizer/vocab.txt", "w.bin"]);
    assert!(weights.is_in(&folder.join("w.bin")));
    registry
        .1
        .pull("team/m:v2", &[])
        .fails(1, &["no such repository, tag or layer"]);
}

#[test]
fn a_registry_that_wants_a_token_gets_one_from_its_realm() {
    let sandbox = Sandbox::new();
    let openssl = |line: &str| {
        sandbox
            .spawn_program("sh", &["-c", &format!("openssl {line}")])
            .finish()
            .succeeds()
            .stdout
    };
    let certificate = openssl(
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=realm -keyout realm.key | tee realm.pem",
    );
    let chain: String = certificate
        .lines()
        .filter(|line| !line.starts_with('-'))
        .collect();
    let access = json!([{ "type": "repository", "name": "team/m", "actions": ["pull", "push"] }]);
    let claims =
        json!({ "iss": "realm", "aud": "registry", "exp": 4_000_000_000_u64, "access": access });
    let signed = [json!({ "alg": "RS256", "x5c": [chain] }), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    openssl(&format!(
        "dgst -sha256 -sign realm.key -out signature {}",
        sandbox.write("signed", &signed)
    ));
    let token = format!(
        "{signed}.{}",
        BASE64_URL_SAFE_NO_PAD.encode(fs::read(sandbox.path("signature")).unwrap())
    );
    let realm = Mock::start(move |_| (200, json!({ "token": token }).to_string()));
    let auth = json!({
        "token": {
            "realm": realm.url,
            "service": "registry",
            "issuer": "realm",
            "rootcertbundle": sandbox.path("realm.pem"),
        },
    });
    let registry = Registry(&sandbox, sandbox.site().registry(auth));
    log_in(&sandbox, &registry, "p");
    registry.push(
        "v1",
        MODELPACK,
        &[(
            "application/vnd.cncf.model.weight.v1.raw",
            "w.bin",
            vec![7; 9 * MIB],
        )],
    );

    let before = realm.seen().len();
    assert_eq!(
        files_in(&registry.1.pull("team/m:v1", &[]).folder()),
        ["w.bin"]
    );
    let seen = &realm.seen()[before..];
    assert_eq!(seen.len(), 2, "one to resolve, and one for all ranges");
    assert_says(
        &seen[0],
        &[
            "service=registry&scope=repository%3Ateam%2Fm%3Apull",
            "authorization: Basic bWU6cA==",
        ],
    );
}

#[test]
fn a_modelpack_is_read_in_each_of_its_forms_and_filtered() {
    let sandbox = Sandbox::new();
    let registry = open_registry(&sandbox);
    let weights = Content::noise(1, 4 * MIB + 3);
    let kind = |form: &str| format!("application/vnd.cncf.model.weight.v1.{form}");
    let one = |name| tar(&[(Regular, name, name.as_bytes())]);
    let pushed = registry.push(
        "v1",
        MODELPACK,
        &[
            (&kind("raw"), "config.json", b"{}".into()),
            (
                &kind("tar"),
                "w.safetensors",
                tar(&[(Regular, "w.safetensors", &weights.read(0, 4 * MIB + 3))]),
            ),
            (&kind("tar+gzip"), "README.md", gzip(&one("README.md"))),
            (
                &kind("tar+zstd"),
                "code",
                zstd::encode_all(&one("./code/run.py")[..], 1).unwrap(),
            ),
        ],
    );
    let report = registry
        .1
        .pull("team/m:v1", &["--output", "json"])
        .succeeds()
        .json();
    assert_eq!(
        files_in(text(&report["path"]).as_ref()),
        ["README.md", "code/run.py", "config.json", "w.safetensors"]
    );
    assert!(weights.is_in(format!("{}/w.safetensors", text(&report["path"])).as_ref()));
    assert_eq!(
        (
            format!("sha256:{}", text(&report["commit"])),
            text(&report["verification"])
        ),
        (text(&pushed["digest"]).into(), "Verified")
    );

    let filtered = registry
        .1
        .pull(
            &format!("team/m@{}", text(&pushed["digest"])),
            &["--include", "*.py", "--output", "json"],
        )
        .succeeds()
        .json();
    assert_eq!(files_in(text(&filtered["path"]).as_ref()), ["code/run.py"]);
    assert!(
        filtered["fetchedBytes"].as_u64() < Some(1000)
            && filtered["revision"] != report["revision"]
    );
}

#[test]
fn a_modelcar_gives_what_a_container_would_see_in_models_on_every_node() {
    let mut sandbox = Sandbox::new();
    sandbox.set("OCI_PLAIN_HTTP", "true");
    let registry = open_registry(&sandbox);
    let base = tar(&[
        (Regular, "bin/sh", b"shell"),
        (Char, "dev/null", b""),
        (Symlink, "etc/mtab", b"../../proc/mounts"),
        (Regular, "opt/blob", b"linked"),
    ]);
    let lower = tar(&[
        (Regular, "models/w.bin", b"old"),
        (Link, "models/hard", b"models/w.bin"),
        (Regular, "models/gone", b""),
        (Regular, "models/sub/gone", b""),
    ]);
    let upper = tar(&[
        (Regular, "/models/w.bin", b"new"),
        (Regular, "models/.wh.gone", b""),
        (Regular, "models/sub/kept", b"kept"),
        (Regular, "models/sub/.wh..wh..opq", b""),
        (Symlink, "models/soft", b"/opt/blob"),
    ]);
    let mut image = registry.push_image("amd64", &[base, lower, upper]);
    let mut attestation = registry.push_image("other", &[tar(&[])]);
    image["platform"] = json!({ "os": "linux", "architecture": "amd64" });
    attestation["platform"] = json!({ "os": "unknown", "architecture": "unknown" });
    let index = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.index.v1+json",
        "manifests": [attestation, image],
    });
    registry.put(
        "manifest",
        "team/m:latest",
        "",
        index.to_string().as_bytes(),
    );

    let control_plane = sandbox.control_plane();
    let first = sandbox.daemon(&control_plane, "a", "g");
    control_plane.assign("m", &registry.1.uri("team/m"), "g");
    control_plane.wait("m", 1).succeeds();
    drop(registry);
    for node in [&first, &sandbox.daemon(&control_plane, "b", "g")] {
        let folder = std::path::PathBuf::from(node.ensure(json!({ "name": "m" })));
        assert_eq!(
            contents_of(&folder),
            ["hard=old", "soft=linked", "sub/kept=kept", "w.bin=new"]
        );
        assert!(!folder.join("soft").is_symlink());
    }
}

#[test]
fn only_a_mended_reading_is_a_new_revision_and_the_old_one_still_opens() {
    let mut sandbox = Sandbox::new();
    sandbox.set("OCI_PLAIN_HTTP", "true");
    let registry = open_registry(&sandbox);
    let pull = |program, pushed: &Value, filters: &[&str]| {
        let uri = registry
            .1
            .uri(&format!("team/m@{}", text(&pushed["digest"])));
        sandbox
            .spawn_program(program, &[&["pull", &uri], filters].concat())
            .finish()
    };
    let image = registry.push_image("plain", &[tar(&[(Regular, "models/v1/w.bin", b"w")])]);
    let weights = (
        "application/vnd.cncf.model.weight.v1.tar",
        "v1/w.bin",
        tar(&[(Regular, "v1/w.bin", b"w")]),
    );
    let pack = registry.push("pack", MODELPACK, &[weights]);
    for (pushed, filters) in [(&image, &[][..]), (&pack, &["--include", "*.bin"])] {
        assert_eq!(
            pull(RELEASED, pushed, filters).folder(),
            pull(BINARY, pushed, filters).folder()
        );
    }

    let linked = tar(&[
        (Regular, "models/v1/w.bin", b"w"),
        (Symlink, "models/latest", b"v1"),
    ]);
    let linked = registry.push_image("linked", &[linked]);
    let config = (
        "application/vnd.docker.ai.vllm.config.tar",
        "",
        tar(&[(Regular, "config.json", b"{}")]),
    );
    let docker = registry.push(
        "docker",
        MODELPACK,
        &[
            ("application/vnd.docker.ai.safetensors", "", "w".into()),
            config,
        ],
    );
    for (pushed, filters) in [(&linked, &["--include", "*.bin"][..]), (&docker, &[])] {
        let old = pull(RELEASED, pushed, filters).folder();
        let new = pull(BINARY, pushed, filters).folder();
        assert_eq!([files_in(&old).len(), files_in(&new).len()], [1, 2]);
    }
    let verified = sandbox
        .run(&["verify", "--cache-dir", ".cache/modelcache"])
        .succeeds()
        .stdout;
    assert_eq!(verified.matches("Whole").count(), 6);

    let twice = ["1", "2"].map(|it| {
        (
            "application/vnd.cncf.model.weight.v1.tar",
            "all",
            tar(&[(Regular, "w.bin", it.as_bytes())]),
        )
    });
    let twice = registry.push("twice", MODELPACK, &twice);
    pull(RELEASED, &twice, &[]).succeeds();
    pull(BINARY, &twice, &[]).fails(1, &["two layers have other content"]);

    // A fleet keeps the old release's interpretation of the layers, on new nodes too, until the
    // model is refreshed.
    let mut control_plane = sandbox.server_of(RELEASED, &["controlplane", "--state-dir", "state"]);
    let spec = json!({
        "source": registry.1.uri("team/m:linked"),
        "nodeGroups": ["g"],
        "include": ["*.bin"],
    });
    control_plane.assign_spec("m", spec.clone());
    control_plane.await_condition("m", "Resolved=True/Resolved");
    control_plane.process.terminate();
    control_plane.start_again_as(BINARY);
    let node = sandbox.daemon(&control_plane, "n", "g");
    assert_eq!(
        files_in(node.ensure(json!({ "name": "m" })).as_ref()),
        ["v1/w.bin"]
    );
    assert_says(
        &control_plane.await_condition("m", "Warning=True/NotChecked"),
        &["refresh the model"],
    );
    control_plane.call(
        "ControlPlane/AssignModel",
        json!({ "name": "m", "spec": spec, "refresh": true }),
    );
    eventually("the new reading serves", || {
        files_in(node.ensure(json!({ "name": "m" })).as_ref()).len() == 2
    });
    control_plane.await_condition("m", "Warning=False/AsExpected");

    let uri = registry
        .1
        .uri(&format!("team/m@{}", text(&image["digest"])));
    drop(registry);
    assert!(
        !sandbox
            .try_pull(&uri)
            .succeeds()
            .stderr
            .contains("warning: "),
        "a digest that was read again needs no registry"
    );
}
