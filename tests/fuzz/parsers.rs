//! An input's first line names its target. No input may panic, and what is accepted must keep its promises.
#![no_main]
#![allow(
    dead_code,
    reason = "private modules are taken in whole, to spare building their crates"
)]

#[path = "../../crates/origin/src/checksums.rs"]
mod checksums;
#[path = "../../crates/origin/src/headers.rs"]
mod headers;
#[path = "../../crates/origin/src/credentials/profile.rs"]
mod profile;
#[path = "../../daemon/src/auth/jwt.rs"]
mod tokens;
#[path = "../../crates/store/src/model/unpack/tree.rs"]
mod tree;
#[path = "../../controlplane/src/kubernetes/webhook/wishes.rs"]
mod wishes;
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

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (target, bytes) = input.split_at(
        input
            .iter()
            .position(|byte| *byte == b'\n')
            .map_or(0, |end| end + 1),
    );
    let text = &*String::from_utf8_lossy(bytes);
    match target.trim_ascii_end() {
        b"source" => source(text),
        b"words" => words(text, bytes),
        b"files" => files(text),
        b"weights" => weight_files(bytes),
        b"manifest" => manifest(bytes),
        b"fleet" => messages(bytes),
        b"header" => header(bytes),
        b"layers" => layers(text),
        b"pod" => pod(text),
        b"login" => login(text),
        _ => {}
    }
});

fn assert_stays_inside(path: impl AsRef<Path>) {
    assert!(
        path.as_ref()
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
    );
}

fn source(text: &str) {
    if let Ok(source) = Source::of_any_scheme(text) {
        assert_eq!(
            Source::of_any_scheme(&source.expose()).as_ref(),
            Ok(&source)
        );
        let name = Request::of(source, &[], &[], "").unwrap().default_name();
        assert_eq!(name.as_str().parse(), Ok(name));
    }
}

fn words(text: &str, bytes: &[u8]) {
    let _ = (
        text.parse::<Digest>(),
        text.parse::<Rate>(),
        plain_text(bytes),
        quoted(text),
    );
    let _ = text.parse::<RelPath>().map(assert_stays_inside);
    let _ = text
        .parse::<NodeName>()
        .map(|name| assert_stays_inside(name.as_str()));
    let _ = text
        .parse::<Amount>()
        .map(|amount| assert_eq!(amount.to_string().parse(), Ok(amount)));
}

/// A glob, an index, and then the names of files.
fn files(text: &str) {
    let mut lines = text.lines();
    let glob = lines.next().unwrap_or_default();
    let index = lines.next().unwrap_or_default();
    let Ok(selection) = Selection::new(&[], &[glob.into()]) else {
        return;
    };
    assert_eq!(
        Selection::new(&selection.include(), &selection.exclude()).as_ref(),
        Ok(&selection)
    );
    let listed = lines
        .map(|name| (name.into(), selection.selects(name)))
        .collect();
    let _ = weights::check_numbered_shards(&listed);
    weights::indexes_in_doubt(&listed)
        .iter()
        .for_each(|name| drop(weights::check_index(&listed, name, index.as_bytes())));
}

fn weight_files(bytes: &[u8]) {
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

fn manifest(bytes: &[u8]) {
    if let Ok((pin, seal)) = serde_json::from_slice::<(Pin, Seal)>(bytes) {
        let _ = (
            pin.id(),
            pin.bytes(),
            pin.shares(),
            seal.id(),
            seal.check_against(&pin),
        );
        pin.files()
            .iter()
            .for_each(|file| assert_stays_inside(&file.path));
    }
}

fn messages(bytes: &[u8]) {
    let _ = fleet::ConnectRequest::decode(bytes).map(|it| it.report(&mut Default::default()));
    if let Ok(desired) =
        fleet::ConnectResponse::decode(bytes).map(|it| it.desired(&mut Default::default()))
    {
        desired
            .models
            .iter()
            .flat_map(|model| model.links.keys().cloned().chain([model.key.to_string()]))
            .for_each(assert_stays_inside);
    }
}

fn header(bytes: &[u8]) {
    let Ok(value) = reqwest::header::HeaderValue::from_bytes(bytes.trim_ascii()) else {
        return;
    };
    let _ = value
        .to_str()
        .map(|challenge| headers::parameter(challenge, "realm"));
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
        let all = [(name.parse().unwrap(), value.clone())]
            .into_iter()
            .collect();
        let _ = (
            headers::content_length(&all),
            headers::requested_pause(&all, UNIX_EPOCH),
            headers::next_page(&all),
        );
        checksums::stated(&all);
        headers::file_name(&all).inspect(|name| assert!(!name.contains('/')));
        headers::content_range(&all).inspect(|(range, _)| assert!(range.start <= range.end));
    }
}

/// Each line is a file, or a link as `name>target`.
fn layers(text: &str) {
    let mut tree = tree::Tree::default();
    for (index, line) in text.lines().enumerate() {
        let (name, target) = line
            .split_once('>')
            .map_or((line, None), |(name, target)| (name, Some(target)));
        let Some(path) = tree::join("", name).inspect(|path| assert_stays_inside(path)) else {
            continue;
        };
        let node = target.map_or(tree::Node::File((index / 3, index)), |it| {
            tree::Node::Link(it.into())
        });
        tree.put(index / 3, path, node).unwrap();
    }
    tree.files(|_| "", &|_| true)
        .into_iter()
        .flatten()
        .for_each(|(name, _)| assert_stays_inside(name));
}

fn pod(text: &str) {
    let (models, path) = text.split_once('\n').unwrap_or((text, ""));
    let annotations =
        serde_json::json!({ wishes::MODELS: models, "modelcache.dev/mount-path": path });
    for wish in wishes::Wishes::parse(&annotations)
        .into_iter()
        .flat_map(|it| it.models)
    {
        assert_stays_inside(wish.path.strip_prefix('/').unwrap());
        assert!(!wish.path.contains(['$', ':']));
    }
}

/// An AWS profile; or a key set, and then a token, which no fuzzer can sign.
fn login(text: &str) {
    if let Ok(config) = profile::File::parse(text.as_bytes()) {
        let profiles = profile::Profiles {
            config,
            credentials: Default::default(),
        };
        let _ = (profiles.places("default"), profiles.login("default"));
    }
    let (keys, token) = text.split_once('\n').unwrap_or_default();
    let _ = serde_json::from_str::<tokens::TokenKeys>(keys)
        .map(|keys| assert!(keys.namespace(token, UNIX_EPOCH).is_err()));
}
