//! A real OCI registry, with ORAS artifacts, ModelPacks and modelcar images.

use std::fs;

use base64::{Engine, prelude::*};
use tar::EntryType::{self, Char, Directory, Link, Regular, Symlink};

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
fn an_unsafe_or_endless_layer_publishes_nothing() {
    let mut sandbox = Sandbox::new();
    sandbox.set("OCI_PLAIN_HTTP", "true");
    let registry = open_registry(&sandbox);
    let claiming = |kind, size: u64| {
        let mut header = tar::Header::new_gnu();
        header.set_path("models/bomb").unwrap();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        [header.as_bytes(), &vec![b'a'; 2 * MIB][..]].concat()
    };
    let mut sparse = tar::Builder::new(Vec::new());
    sparse
        .append_pax_extensions([("GNU.sparse.major", &b"1"[..])])
        .unwrap();
    let sparse = [
        sparse.get_ref().clone(),
        tar(&[(Regular, "models/w", b"x")]),
    ]
    .concat();
    for (layer, cause) in [
        (
            tar(&[(Regular, "models/../../escape", b"x")]),
            "has the path",
        ),
        (
            tar(&[(Symlink, "models/secret", b"/etc/passwd")]),
            "link to no file of the archive",
        ),
        (
            tar(&[(Link, "models/secret", b"../etc/passwd")]),
            "link to no file of the archive",
        ),
        (
            tar(&[(Symlink, "models/a", b"b"), (Symlink, "models/b", b"a")]),
            "link to no file of the archive",
        ),
        (
            tar(&[
                (Symlink, "models/out", b"/tmp"),
                (Regular, "models/out/x", b"x"),
            ]),
            "other entries lie below",
        ),
        (tar(&[(Char, "models/device", b"")]), "a device or a pipe"),
        (
            tar(&[(Regular, "models/a", b""), (Regular, "models/a/b", b"")]),
            "both a file and the folder",
        ),
        (
            tar(&[(Regular, "app/main", b"x")]),
            "has its model in /models",
        ),
        (
            claiming(Regular, 1 << 40),
            "which is the limit for its size",
        ),
        (claiming(Regular, 4 << 20), "cannot be unpacked"),
        (
            claiming(EntryType::GNULongName, 1 << 33),
            "a header is too long",
        ),
        (sparse, "is a sparse file"),
    ] {
        registry.push_image("bad", &[layer]);
        sandbox
            .try_pull(&registry.1.uri("team/m:bad"))
            .fails(1, &[cause]);
        sandbox.assert_nothing_published();
    }
}

#[test]
fn no_shard_is_dropped_unnoticed() {
    let sandbox = Sandbox::new();
    let registry = open_registry(&sandbox);
    let packed = "application/vnd.cncf.model.weight.v1.tar";
    let shards = [
        "m-00001-of-00002.safetensors",
        "m-00002-of-00002.safetensors",
    ];
    registry.push(
        "apart",
        MODELPACK,
        &shards.map(|name| (packed, name, tar(&[(Regular, name, b"x")]))),
    );
    registry
        .1
        .pull("team/m:apart", &["--exclude", shards[1]])
        .fails(1, &[shards[1]]);
    let index = br#"{"weight_map": {"1": "a.safetensors", "2": "b.safetensors"}}"#;
    let files = [
        ("model.safetensors.index.json", &index[..]),
        ("a.safetensors", b"a"),
        ("b.safetensors", b"b"),
    ];
    registry.push(
        "together",
        MODELPACK,
        &[(
            packed,
            "all",
            tar(&files.map(|(name, it)| (Regular, name, it))),
        )],
    );
    registry
        .1
        .pull("team/m:together", &["--exclude", "b.*"])
        .fails(1, &["b.safetensors"]);
    registry.push(
        "unnamed",
        MODELPACK,
        &[("application/vnd.cncf.model.weight.v1.raw", "", b"x".into())],
    );
    registry
        .1
        .pull("team/m:unnamed", &[])
        .fails(1, &["have no name"]);
}

#[test]
fn a_link_to_a_folder_brings_that_folder_under_any_filter() {
    let sandbox = Sandbox::new();
    let registry = open_registry(&sandbox);
    let base = tar(&[
        (Regular, "usr/lib/libc", b"c"),
        (Symlink, "lib", b"usr/lib"),
        (Symlink, "usr/loop", b"."),
    ]);
    let cache = tar(&[
        (Regular, "data/blobs/ab", b"w"),
        (Symlink, "data/m/v1/w.bin", b"../../blobs/ab"),
        (Regular, "data/m/config.json", b"{}"),
        (Symlink, "data/m/latest", b"v1"),
        (Symlink, "models", b"/data/m"),
    ]);
    registry.push_image("v1", &[base, cache]);
    let pull = |filters: &[&str]| contents_of(registry.1.pull("team/m:v1", filters).folder());
    assert_eq!(
        pull(&[]),
        ["config.json={}", "latest/w.bin=w", "v1/w.bin=w"]
    );
    assert_eq!(
        pull(&["--include", "latest/*", "--include", "*.json"]),
        ["config.json={}", "latest/w.bin=w"]
    );
    assert_eq!(
        pull(&["--exclude", "latest"]),
        ["config.json={}", "v1/w.bin=w"]
    );

    // A folder replaces a lower layer's link only if it has an entry of its own.
    let lower = tar(&[(Regular, "data/w.bin", b"w"), (Symlink, "models", b"/data")]);
    let readme = (Regular, "models/README.md", &b"r"[..]);
    registry.push_image(
        "v1",
        &[lower.clone(), tar(&[(Directory, "models", b""), readme])],
    );
    assert_eq!(pull(&[]), ["README.md=r"]);
    registry.push_image("v1", &[lower, tar(&[readme])]);
    registry
        .1
        .pull("team/m:v1", &[])
        .fails(1, &["\"models\" is a link that other entries lie below"]);
}

#[test]
fn no_layer_is_dropped_or_overwritten_in_silence() {
    let sandbox = Sandbox::new();
    let registry = open_registry(&sandbox);
    let packed = "application/vnd.cncf.model.code.v1.tar";
    let raw = "application/vnd.cncf.model.weight.v1.raw";
    let one = |name, content: &str| (packed, "code", tar(&[(Regular, name, content.as_bytes())]));
    for (second, cause, exclude) in [
        (
            one("a/x", "other"),
            "two layers have other content at \"a/x\"",
            "a/x",
        ),
        (
            one("a", "x"),
            "two layers have other content at \"a/x\"",
            "a*",
        ),
        (
            one("a/x/y", "x"),
            "two layers have other content at \"a/x\"",
            "a/x",
        ),
        ((raw, "a/x", "other".into()), "lists \"a/x\" twice", "a/x"),
        (
            (raw, "", "x".into()),
            "weights that have no name",
            "layer-2",
        ),
        (
            (
                "application/vnd.oci.image.layer.v1.tar+gzip+encrypted",
                "",
                "x".into(),
            ),
            "is not supported",
            "layer-2",
        ),
    ] {
        registry.push(
            "v1",
            MODELPACK,
            &[(raw, "w.bin", "w".into()), one("a/x", "x"), second],
        );
        registry.1.pull("team/m:v1", &[]).fails(1, &[cause]);
        registry
            .1
            .pull("team/m:v1", &["--exclude", exclude])
            .succeeds();
    }

    let layers = [
        one("a/x", "x"),
        one("./a/x", "x"),
        (raw, "a/x", "x".into()),
        ("application/x-new", "", "new".into()),
    ];
    registry.push("v1", MODELPACK, &layers);
    let ran = registry.1.pull("team/m:v1", &[]);
    assert_says(
        &ran.stderr,
        &["\"application/x-new\" has no name, and is delivered as \"layer-3\""],
    );
    assert_eq!(contents_of(ran.folder()), ["a/x=x", "layer-3=new"]);

    let pushed = registry.push(
        "v1",
        MODELPACK,
        &[(raw, "w.bin", "w".into()), one("config.json", "{}")],
    );
    let uri = registry
        .1
        .uri(&format!("team/m@{}", text(&pushed["digest"])));
    for _ in ["fetched", "found"] {
        let ran = sandbox
            .spawn_with(
                &registry.1.access(),
                BINARY,
                &["pull", &uri, "--exclude", "*.bin"],
            )
            .finish();
        assert_says(&ran.succeeds().stderr, &["exclude drops all weights"]);
    }

    let variants =
        ["q4", "q8"].map(|tag| registry.push(tag, MODELPACK, &[(raw, "w.bin", tag.into())]));
    let index = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.index.v1+json",
        "manifests": variants,
    });
    registry.put("manifest", "team/m:both", "", index.to_string().as_bytes());
    registry.1.pull("team/m:both", &[]).fails(
        2,
        &["an index of 2 artifacts", text(&variants[1]["digest"])],
    );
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
