//! Layers of an image or a ModelPack that are unsafe, that conflict, or that a filter cuts through.

use tar::EntryType::{self, Char, Directory, Link, Regular, Symlink};

use crate::harness::{registry::*, *};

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
