//! A real OCI registry, with ORAS artifacts, ModelPacks and modelcar images.

use std::{fs, io::Write};

use base64::{Engine, prelude::*};
use tar::EntryType::{self, Char, Link, Regular, Symlink};

use crate::harness::*;

const IMAGE: &str = "application/vnd.oci.image.config.v1+json";
const MODELPACK: &str = "application/vnd.cncf.model.config.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// Each entry has its content, or for a link its target. Names are written unchecked.
fn tar(entries: &[(EntryType, &str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (kind, name, content) in entries {
        let (mut header, body) = (tar::Header::new_gnu(), if *kind == Regular { *content } else { &[] });
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        if *kind != Regular {
            header.set_link_name_literal(content).unwrap();
        }
        header.set_entry_type(*kind);
        header.set_size(body.len() as u64);
        header.set_cksum();
        archive.append(&header, body).unwrap();
    }
    archive.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

struct Registry<'a>(&'a Sandbox, Backend<'a>);

impl Registry<'_> {
    fn oras(&self, args: &[&str]) {
        self.0.spawn_program("oras", &[args, &["--plain-http"]].concat()).finish().succeeds();
    }

    fn name(&self, reference: &str) -> String {
        self.1.uri(reference).replace("oci://", "")
    }

    fn put(&self, what: &str, reference: &str, media_type: &str, bytes: &[u8]) -> Value {
        self.oras(&[what, "push", &self.name(reference), &self.0.write("pushed", bytes)]);
        json!({ "mediaType": media_type, "size": bytes.len(), "digest": format!("sha256:{}", Content::new(bytes).sha256()) })
    }

    /// Each layer has its media type and its ModelPack path, if any.
    fn push(&self, tag: &str, config: &str, layers: &[(&str, &str, Vec<u8>)]) -> Value {
        let layer = |(media_type, path, bytes): &(&str, &str, Vec<u8>)| {
            let mut layer = self.put("blob", "team/m", media_type, bytes);
            layer["annotations"] = if path.is_empty() { json!({}) } else { json!({ "org.cncf.model.filepath": path }) };
            layer
        };
        let (config, layers): (_, Vec<_>) =
            (self.put("blob", "team/m", config, b"{}"), layers.iter().map(layer).collect());
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers });
        self.put("manifest", &format!("team/m:{tag}"), MANIFEST, manifest.to_string().as_bytes())
    }

    fn push_image(&self, tag: &str, layers: &[Vec<u8>]) -> Value {
        self.push(
            tag,
            IMAGE,
            &layers.iter().map(|it| ("application/vnd.oci.image.layer.v1.tar+gzip", "", gzip(it))).collect::<Vec<_>>(),
        )
    }
}

fn open_registry(sandbox: &Sandbox) -> Registry<'_> {
    Registry(sandbox, sandbox.site().registry(json!({})))
}

fn log_in(sandbox: &Sandbox, registry: &Registry, password: &str) {
    let login = json!({ "auths": { registry.name("").trim_end_matches('/'): { "auth": BASE64_STANDARD.encode(format!("me:{password}")) } } });
    fs::create_dir_all(sandbox.path(".docker")).unwrap();
    sandbox.write(".docker/config.json", login.to_string());
}

#[test]
fn an_oras_artifact_comes_from_a_registry_that_wants_a_password() {
    let (sandbox, weights) = (Sandbox::new(), Content::noise(1, 5 * MIB));
    let passwords = sandbox.write("passwords", "me:$2b$05$abcdefghijklmnopqrstuux7DVfxfgfXTmp/9Tsk6HzX2QQGjxePG\n");
    let registry =
        Registry(&sandbox, sandbox.site().registry(json!({ "htpasswd": { "realm": "test", "path": passwords } })));
    registry.1.pull("team/m:v1", &[]).fails(1, &["refuses access (401", "Docker config"]);
    log_in(&sandbox, &registry, "wrong");
    registry.1.pull("team/m:v1", &[]).fails(1, &["refuses access (401"]);

    log_in(&sandbox, &registry, "registry-password");
    sandbox.write("w.bin", weights.read(0, 5 * MIB));
    fs::create_dir(sandbox.path("tokenizer")).unwrap();
    sandbox.write("tokenizer/vocab.txt", "words");
    registry.oras(&["push", &registry.name("team/m:v1"), "w.bin", "tokenizer"]);
    let folder = registry.1.pull("team/m:v1", &[]).folder();
    assert_eq!(files_in(&folder), ["tokenizer/vocab.txt", "w.bin"]);
    assert!(weights.is_in(&folder.join("w.bin")));
    registry.1.pull("team/m:v2", &[]).fails(1, &["no such repository, tag or layer"]);
}

#[test]
fn a_registry_that_wants_a_token_gets_one_from_its_realm() {
    let sandbox = Sandbox::new();
    let openssl =
        |line: &str| sandbox.spawn_program("sh", &["-c", &format!("openssl {line}")]).finish().succeeds().stdout;
    let certificate = openssl("req -x509 -newkey rsa:2048 -nodes -subj /CN=realm -keyout realm.key | tee realm.pem");
    let chain: String = certificate.lines().filter(|line| !line.starts_with('-')).collect();
    let access = json!([{ "type": "repository", "name": "team/m", "actions": ["pull", "push"] }]);
    let claims = json!({ "iss": "realm", "aud": "registry", "exp": 4_000_000_000_u64, "access": access });
    let signed = [json!({ "alg": "RS256", "x5c": [chain] }), claims]
        .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    openssl(&format!("dgst -sha256 -sign realm.key -out signature {}", sandbox.write("signed", &signed)));
    let token = format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(fs::read(sandbox.path("signature")).unwrap()));
    let realm = Mock::start(move |_| (200, json!({ "token": token }).to_string()));
    let auth = json!({ "token": { "realm": realm.url, "service": "registry", "issuer": "realm", "rootcertbundle": sandbox.path("realm.pem") } });
    let registry = Registry(&sandbox, sandbox.site().registry(auth));
    log_in(&sandbox, &registry, "p");
    registry.push("v1", MODELPACK, &[("application/vnd.cncf.model.weight.v1.raw", "w.bin", vec![7; 9 * MIB])]);

    let before = realm.seen().len();
    assert_eq!(files_in(&registry.1.pull("team/m:v1", &[]).folder()), ["w.bin"]);
    let seen = &realm.seen()[before..];
    assert_eq!(seen.len(), 2, "one to resolve, and one for all ranges");
    assert_says(&seen[0], &["service=registry&scope=repository%3Ateam%2Fm%3Apull", "authorization: Basic bWU6cA=="]);
}

#[test]
fn a_modelpack_is_read_in_each_of_its_forms_and_filtered() {
    let sandbox = Sandbox::new();
    let (registry, weights) = (open_registry(&sandbox), Content::noise(1, 4 * MIB + 3));
    let kind = |form: &str| format!("application/vnd.cncf.model.weight.v1.{form}");
    let one = |name| tar(&[(Regular, name, name.as_bytes())]);
    let pushed = registry.push(
        "v1",
        MODELPACK,
        &[
            (&kind("raw"), "config.json", b"{}".into()),
            (&kind("tar"), "w.safetensors", tar(&[(Regular, "w.safetensors", &weights.read(0, 4 * MIB + 3))])),
            (&kind("tar+gzip"), "README.md", gzip(&one("README.md"))),
            (&kind("tar+zstd"), "code", zstd::encode_all(&one("./code/run.py")[..], 1).unwrap()),
        ],
    );
    let report = registry.1.pull("team/m:v1", &["--output", "json"]).succeeds().json();
    assert_eq!(files_in(text(&report["path"]).as_ref()), ["README.md", "code/run.py", "config.json", "w.safetensors"]);
    assert!(weights.is_in(format!("{}/w.safetensors", text(&report["path"])).as_ref()));
    assert_eq!(
        (format!("sha256:{}", text(&report["commit"])), text(&report["verification"])),
        (text(&pushed["digest"]).into(), "Verified")
    );

    let filtered = registry
        .1
        .pull(&format!("team/m@{}", text(&pushed["digest"])), &["--include", "*.py", "--output", "json"])
        .succeeds()
        .json();
    assert_eq!(files_in(text(&filtered["path"]).as_ref()), ["code/run.py"]);
    assert!(filtered["fetchedBytes"].as_u64() < Some(1000) && filtered["revision"] != report["revision"]);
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
    let (mut image, mut attestation) =
        (registry.push_image("amd64", &[base, lower, upper]), registry.push_image("other", &[tar(&[])]));
    image["platform"] = json!({ "os": "linux", "architecture": "amd64" });
    attestation["platform"] = json!({ "os": "unknown", "architecture": "unknown" });
    let index = json!({ "schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": [attestation, image] });
    registry.put("manifest", "team/m:latest", "", index.to_string().as_bytes());

    let control_plane = sandbox.control_plane();
    let first = sandbox.daemon(&control_plane, "a", "g");
    control_plane.assign("m", &registry.1.uri("team/m"), "g");
    control_plane.wait("m", 1).succeeds();
    drop(registry);
    for node in [&first, &sandbox.daemon(&control_plane, "b", "g")] {
        let folder = std::path::PathBuf::from(node.ensure(json!({ "name": "m" })));
        let read = |name: &String| format!("{name}={}", fs::read_to_string(folder.join(name)).unwrap());
        assert_eq!(
            files_in(&folder).iter().map(read).collect::<Vec<_>>(),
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
    sparse.append_pax_extensions([("GNU.sparse.major", &b"1"[..])]).unwrap();
    let sparse = [sparse.get_ref().clone(), tar(&[(Regular, "models/w", b"x")])].concat();
    for (layer, cause) in [
        (tar(&[(Regular, "models/../../escape", b"x")]), "has the path"),
        (tar(&[(Symlink, "models/secret", b"/etc/passwd")]), "link to no file of the archive"),
        (tar(&[(Link, "models/secret", b"../etc/passwd")]), "link to no file of the archive"),
        (tar(&[(Symlink, "models/a", b"b"), (Symlink, "models/b", b"a")]), "link to no file of the archive"),
        (tar(&[(Symlink, "models/out", b"/tmp"), (Regular, "models/out/x", b"x")]), "link to no file of the archive"),
        (tar(&[(Char, "models/device", b"")]), "a device or a pipe"),
        (tar(&[(Regular, "models/a", b""), (Regular, "models/a/b", b"")]), "both a file and the folder"),
        (tar(&[(Regular, "app/main", b"x")]), "has its model in /models"),
        (claiming(Regular, 1 << 40), "which is the limit for its size"),
        (claiming(Regular, 4 << 20), "cannot be unpacked"),
        (claiming(EntryType::GNULongName, 1 << 33), "a header is too long"),
        (sparse, "is a sparse file"),
    ] {
        registry.push_image("bad", &[layer]);
        sandbox.try_pull(&registry.1.uri("team/m:bad")).fails(1, &[cause]);
        sandbox.assert_nothing_published();
    }
}

#[test]
fn no_shard_is_dropped_unnoticed_and_olots_titled_layers_are_archives() {
    let sandbox = Sandbox::new();
    let (registry, packed) = (open_registry(&sandbox), "application/vnd.cncf.model.weight.v1.tar");
    let shards = ["m-00001-of-00002.safetensors", "m-00002-of-00002.safetensors"];
    registry.push("apart", MODELPACK, &shards.map(|name| (packed, name, tar(&[(Regular, name, b"x")]))));
    registry.1.pull("team/m:apart", &["--exclude", shards[1]]).fails(1, &[shards[1]]);
    let index = br#"{"weight_map": {"1": "a.safetensors", "2": "b.safetensors"}}"#;
    let files = [("model.safetensors.index.json", &index[..]), ("a.safetensors", b"a"), ("b.safetensors", b"b")];
    registry.push("together", MODELPACK, &[(packed, "all", tar(&files.map(|(name, it)| (Regular, name, it))))]);
    registry.1.pull("team/m:together", &["--exclude", "b.*"]).fails(1, &["b.safetensors"]);
    registry.push("unnamed", MODELPACK, &[("application/vnd.cncf.model.weight.v1.raw", "", b"x".into())]);
    registry.1.pull("team/m:unnamed", &[]).fails(1, &["have no name"]);

    let layer = tar(&[(Regular, "/models/w.bin", b"weights")]);
    let mut layer = registry.put("blob", "team/m", "application/vnd.oci.image.layer.v1.tar", &layer);
    layer["annotations"] =
        json!({ "org.opencontainers.image.title": "w.bin", "olot.layer.content.inlayerpath": "/models/w.bin" });
    let config = registry.put("blob", "team/m", IMAGE, b"{}");
    let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer] });
    registry.put("manifest", "team/m:olot", MANIFEST, manifest.to_string().as_bytes());
    assert_eq!(fs::read(registry.1.pull("team/m:olot", &[]).folder().join("w.bin")).unwrap(), b"weights");
}
