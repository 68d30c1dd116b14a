//! Fuzzes modelcache's own parsers. The first line of an input names the target to run.
//!
//! No input may cause a panic. If a parser accepts an input, the result must satisfy that parser's
//! invariants: for example, a path must stay inside its folder.
#![no_main]
#![allow(
    dead_code,
    reason = "private modules are included whole, so that their crates need not be built"
)]

#[path = "../../controlplane/src/kubernetes/webhook/annotations.rs"]
mod annotations;
#[path = "../../crates/origin/src/checksums.rs"]
mod checksums;
#[path = "../../crates/origin/src/headers.rs"]
mod headers;
#[path = "../../controlplane/src/model/version.rs"]
mod model;
#[path = "../../crates/origin/src/credentials/profile.rs"]
mod profile;
#[path = "../../daemon/src/auth/jwt.rs"]
mod tokens;
#[path = "../../crates/store/src/model/unpack/tree.rs"]
mod tree;
mod kubernetes {
    pub mod names {
        pub const GROUP: &str = "modelcache.dev/group";
    }
}

use std::{
    path::{Component, Path},
    time::UNIX_EPOCH,
};

use modelcache_manifest::*;
use modelcache_proto::fleet;
use prost::Message;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let newline = input.iter().position(|byte| *byte == b'\n');
    let (target, bytes) = input.split_at(newline.map_or(0, |index| index + 1));
    let text = &*String::from_utf8_lossy(bytes);

    match target.trim_ascii_end() {
        b"source" => fuzz_source(text),
        b"words" => fuzz_simple_values(text, bytes),
        b"files" => fuzz_selection(text),
        b"weights" => fuzz_model_files(bytes),
        b"manifest" => fuzz_pin_and_seal(bytes),
        b"signature" => fuzz_signature(bytes),
        b"fleet" => fuzz_fleet_messages(bytes),
        b"header" => fuzz_header(bytes),
        b"layers" => fuzz_layers(text),
        b"pod" => fuzz_pod_annotations(text),
        b"login" => fuzz_credentials(text),
        _ => {}
    }
});

/// Asserts that the path cannot lead out of a folder that it is joined to.
fn assert_stays_inside(path: impl AsRef<Path>) {
    let mut components = path.as_ref().components();
    assert!(components.all(|part| matches!(part, Component::Normal(_))));
}

/// A source and its default name must both parse again after they are printed.
fn fuzz_source(text: &str) {
    let Ok(source) = Source::of_any_scheme(text) else {
        return;
    };
    assert_eq!(
        Source::of_any_scheme(&source.expose()).as_ref(),
        Ok(&source)
    );

    let name = Request::of(source, &[], &[], "").unwrap().default_name();
    assert_eq!(name.as_str().parse(), Ok(name));
}

fn fuzz_simple_values(text: &str, bytes: &[u8]) {
    let _ = text.parse::<Digest>();
    let _ = text.parse::<Rate>();
    let _ = plain_text(bytes);
    let _ = quoted(text);

    if let Ok(path) = text.parse::<RelPath>() {
        assert_stays_inside(path);
    }
    if let Ok(name) = text.parse::<NodeName>() {
        assert_stays_inside(name.as_str());
    }
    if let Ok(amount) = text.parse::<Amount>() {
        assert_eq!(amount.to_string().parse(), Ok(amount));
    }
}

/// The first line is a glob to exclude, and the second is a safetensors index. Each further line is
/// a file's name.
fn fuzz_selection(text: &str) {
    let mut lines = text.lines();
    let glob = lines.next().unwrap_or_default();
    let index = lines.next().unwrap_or_default();

    let Ok(selection) = Selection::new(&[], &[glob.into()]) else {
        return;
    };
    let rebuilt = Selection::new(&selection.include(), &selection.exclude());
    assert_eq!(rebuilt.as_ref(), Ok(&selection));

    let mut filter = modelcache_manifest::Filter::new(&selection);
    let listed: weights::Listed = lines
        .map(|name| (name.into(), filter.list(name).unwrap_or(false)))
        .collect();
    let _ = weights::check_numbered_shards(&listed);
    for name in weights::indexes_to_check(&listed) {
        let _ = weights::check_index(&listed, name, index.as_bytes());
    }
}

/// The input is the content of each kind of file that the loading checks read.
fn fuzz_model_files(bytes: &[u8]) {
    let names = [
        "m.gguf",
        "m.onnx",
        "m.safetensors",
        "m.bin.index.json",
        "model_index.json",
        "modules.json",
    ];
    let sizes = names.map(|name| (name, bytes.len() as u64)).into();
    loading::check(&sizes, |_| Some(Ok(std::io::Cursor::new(bytes))));
}

fn fuzz_pin_and_seal(bytes: &[u8]) {
    let Ok((pin, seal)) = serde_json::from_slice::<(Pin, Seal)>(bytes) else {
        return;
    };

    let _ = pin.id();
    let _ = pin.bytes();
    let _ = pin.shares();
    let _ = seal.id();
    let _ = seal.check_against(&pin);
    for file in pin.files() {
        assert_stays_inside(&file.path);
    }
}

/// The input is a policy, and a bundle or its text. No forged signature may pass.
fn fuzz_signature(bytes: &[u8]) {
    let Ok((policy, bundle)) = serde_json::from_slice::<(Policy, serde_json::Value)>(bytes) else {
        return;
    };
    let mut evidence = Evidence::default();
    let text = bundle.as_str().map_or(bundle.to_string(), String::from);
    evidence.add_file(text.as_bytes());

    let _ = policy.check();
    let _ = policy.judge_source(&text);
    assert!(policy.signed_files(&evidence, 1 << 31).is_err());
}

/// The input is decoded as a message in each direction between a daemon and the control plane.
fn fuzz_fleet_messages(bytes: &[u8]) {
    if let Ok(request) = fleet::ConnectRequest::decode(bytes) {
        let _ = request.report(&mut Default::default());
    }

    if let Ok(response) = fleet::ConnectResponse::decode(bytes) {
        let desired = response.desired(&mut Default::default());
        for model in &desired.models {
            for link in model.links.keys() {
                assert_stays_inside(link);
            }
            assert_stays_inside(model.key.to_string());
        }
    }
}

/// The input is tried as the value of each of several response headers.
fn fuzz_header(bytes: &[u8]) {
    let Ok(value) = HeaderValue::from_bytes(bytes.trim_ascii()) else {
        return;
    };
    if let Ok(challenge) = value.to_str() {
        let _ = headers::parameter(challenge, "realm");
    }

    for name in [
        "content-range",
        "content-length",
        "retry-after",
        "ratelimit",
        "link",
        "content-disposition",
        "digest",
        "x-amz-checksum-crc32",
    ] {
        let mut response_headers = HeaderMap::new();
        response_headers.insert(HeaderName::from_static(name), value.clone());

        let _ = headers::content_length(&response_headers);
        let _ = headers::requested_pause(&response_headers, UNIX_EPOCH);
        let _ = headers::next_page(&response_headers);
        let _ = checksums::stated(&response_headers);
        if let Some(file_name) = headers::file_name(&response_headers) {
            assert!(!file_name.contains('/'));
        }
        if let Some((range, _)) = headers::content_range(&response_headers) {
            assert!(range.start <= range.end);
        }
    }
}

/// Each line is a file's name, or a link as `name>target`. Every three lines form a layer.
fn fuzz_layers(text: &str) {
    let mut tree = tree::Tree::default();
    for (number, line) in text.lines().enumerate() {
        let layer = number / 3;
        let (name, node) = match line.split_once('>') {
            Some((name, target)) => (name, tree::Node::Link(target.into())),
            None => (line, tree::Node::File(tree::EntryId { layer, number })),
        };

        let Some(path) = tree::join("", name) else {
            continue;
        };
        assert_stays_inside(&path);
        tree.insert(layer, path, node).unwrap();
    }

    if let Ok(files) = tree.files(|_| "", &|_| Ok(true)) {
        for file in files {
            assert_stays_inside(file.name);
        }
    }
}

/// The first line is a pod's list of models, and the rest is its mount path.
fn fuzz_pod_annotations(text: &str) {
    let (models, path) = text.split_once('\n').unwrap_or((text, ""));
    let given =
        serde_json::json!({ annotations::MODELS: models, "modelcache.dev/mount-path": path });
    let Ok(parsed) = annotations::Annotations::parse(&given) else {
        return;
    };

    for model in parsed.models {
        assert_stays_inside(model.path.strip_prefix('/').unwrap());
        assert!(!model.path.contains(['$', ':']));
    }
}

/// The input is tried as an AWS config file, and as a key set with a token on the next line. The
/// token must always be refused, since the fuzzer cannot produce a valid signature.
fn fuzz_credentials(text: &str) {
    if let Ok(config) = profile::File::parse(text.as_bytes()) {
        let profiles = profile::Profiles {
            config,
            credentials: Default::default(),
        };
        let _ = profiles.places("default");
        let _ = profiles.login("default");
    }

    let (keys, token) = text.split_once('\n').unwrap_or_default();
    if let Ok(keys) = serde_json::from_str::<tokens::TokenKeys>(keys) {
        assert!(keys.verify(token, UNIX_EPOCH).is_err());
    }
}
