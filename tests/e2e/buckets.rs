//! Object stores as sources: MinIO, Azurite and a GCS emulator, filled by the clouds' own SDKs.

use crate::harness::*;

const ODD_NAMES: [&str; 7] = [
    " padded ",
    "100%25 sure%",
    "a b+c",
    "q?x=1&y#z",
    "sub/模型 ü.bin",
    "x<y>&'\"",
    "~(!*$,;:@)",
];

fn behaves_as_a_folder(sandbox: &Sandbox, store: &Backend) {
    let weights = Content::noise(1, 5 * MIB + 1);
    let small = Content::new("small");
    let empty = Content::new("");
    let odd = ODD_NAMES.map(|name| format!("m/{name}"));
    let mut objects = vec![
        ("m/w.bin", &weights),
        ("m/empty", &empty),
        ("m/sub/", &empty),
        ("m-hf/w.bin", &small),
        ("only-marker/", &empty),
    ];
    objects.extend(odd.iter().map(|key| (key.as_str(), &small)));
    objects.extend(
        [
            "shards/q-00001-of-00002.gguf",
            "shards/q-00002-of-00002.gguf",
        ]
        .map(|key| (key, &small)),
    );
    store.upload(&objects);

    let mut expected = [&ODD_NAMES[..], &["empty", "w.bin"]].concat();
    expected.sort();
    for key in ["m", "m/"] {
        let folder = store.pull(key, &[]).folder();
        assert_eq!(files_in(&folder), expected);
        assert!(
            weights.is_in(&folder.join("w.bin"))
                && ODD_NAMES.iter().all(|name| small.is_in(&folder.join(name)))
        );
    }
    assert_eq!(files_in(&store.pull("m/a b+c", &[]).folder()), ["a b+c"]);
    assert_eq!(
        files_in(&store.pull("", &["--include", "*/w.bin"]).folder()),
        ["m-hf/w.bin", "m/w.bin"]
    );
    store
        .pull("m/w.bin", &["--sha256", weights.sha256()])
        .succeeds();
    store
        .pull("m-hf", &["--sha256", weights.sha256()])
        .fails(1, &[weights.sha256(), small.sha256()]);
    for absent in ["absent", "only-marker", "m/w"] {
        store
            .pull(absent, &[])
            .fails(1, &["no such object, and no file in such a folder"]);
    }
    store
        .pull("shards", &["--exclude", "*2-of*"])
        .fails(1, &["drops", "q-00002-of-00002.gguf"]);
    sandbox
        .pull_with(
            &store.access(),
            &[&store.uri("m").replace("models", "absent")],
        )
        .fails(1, &["no such bucket"]);

    // The object is replaced by another of the same size, just before its last piece is asked for.
    let old = Content::noise(2, 7 * MIB);
    let new = Content::noise(3, 7 * MIB);
    store.upload(&[("live/w.bin", &old)]);
    let address = store.url.trim_start_matches("http://");
    let wire = Wire::to(address);
    wire.cut_at("bytes=6291456-");
    let mut command = sandbox.command(BINARY, &["pull", &store.uri("live"), "--retry-for", "1h"]);
    command.envs(
        store
            .variables
            .iter()
            .map(|(name, value)| (name, value.replace(address, &wire.address))),
    );
    let mut pull = Process::spawn(command);
    eventually("it asks for the last piece", || wire.is_cut());
    store.upload(&[("live/w.bin", &new)]);
    wire.lead_to(Some(address));
    pull.logged("changed during the download");
    assert!(new.is_in(&pull.finish().folder().join("w.bin")));
}

#[test]
fn s3_behaves_as_a_folder() {
    let sandbox = Sandbox::new();
    behaves_as_a_folder(&sandbox, &sandbox.site().minio(&[]));
}

#[test]
fn gcs_behaves_as_a_folder() {
    let sandbox = Sandbox::new();
    behaves_as_a_folder(&sandbox, &sandbox.site().gcs_emulator());
}

#[test]
fn azure_behaves_as_a_folder_under_both_its_names() {
    let sandbox = Sandbox::new();
    let azurite = sandbox.site().azurite();
    behaves_as_a_folder(&sandbox, &azurite);
    let pulled = sandbox.pull_with(
        &azurite.access(),
        &["https://tester.blob.core.windows.net/models/m/a%20b+c"],
    );
    assert_eq!(files_in(&pulled.folder()), ["a b+c"]);

    let script = "import os, datetime, azure.storage.blob as blob
key = os.environ['AZURE_STORAGE_CONNECTION_STRING'].split('AccountKey=')[1].split(';')[0]
print(blob.generate_container_sas('tester', 'models', key, permission='rl', \
    expiry=datetime.datetime(2099, 1, 1)))";
    let token = sandbox
        .spawn_with(&azurite.access(), "kserve-python", &["-c", script])
        .finish()
        .succeeds()
        .stdout;
    let endpoint = format!("{}/tester", azurite.url);
    let pull = |name: &str, value: &str| {
        sandbox.pull_with(
            &[
                ("AZURE_STORAGE_ENDPOINT", &endpoint),
                ("AZURE_STORAGE_ACCOUNT", "tester"),
                (name, value),
            ],
            &["az://models/m"],
        )
    };
    pull("AZURE_STORAGE_SAS_TOKEN", &token).succeeds();
    // KServe's docs put a SAS token in the variable for the access key.
    pull("AZURE_STORAGE_ACCESS_KEY", &token).succeeds();
    pull("AZURE_STORAGE_ACCESS_KEY", &format!("?{token}")).succeeds();
    assert!(
        !pull("AZURE_STORAGE_ACCESS_KEY", "d3Jvbmc=")
            .fails(1, &["refuses access"])
            .stderr
            .contains("d3Jvbmc")
    );
}

#[test]
fn thousands_of_keys_all_arrive_with_the_bucket_in_the_hosts_name() {
    let sandbox = Sandbox::new();
    let minio = sandbox.site().minio(&[
        ("MINIO_DOMAIN", "minio.test"),
        ("MINIO_SITE_REGION", "us-east-1"),
        ("MINIO_DRIVE_SYNC", "off"),
    ]);
    let names: Vec<_> = (0..2500).map(|index| format!("many/{index:04}")).collect();
    let content = Content::new("x");
    minio.upload(
        &names
            .iter()
            .map(|name| (name.as_str(), &content))
            .collect::<Vec<_>>(),
    );
    // MinIO stands in for the proxy, so that no name has to resolve.
    let settings = [
        ("AWS_ENDPOINT_URL", "http://minio.test"),
        ("S3_USE_VIRTUAL_BUCKET", "true"),
        ("HTTP_PROXY", &minio.url),
    ];
    assert_eq!(
        files_in(
            &sandbox
                .pull_with(&[&MINIO_KEYS[..], &settings].concat(), &["s3://models"])
                .folder()
        ),
        names
    );
}

#[test]
fn a_listing_that_breaks_off_yields_no_model() {
    let page = |more: &str| {
        format!(
            "<ListBucketResult><IsTruncated>true</IsTruncated>{more}<Contents><Key>m/a</Key>\
             <Size>1</Size></Contents></ListBucketResult>"
        )
    };
    let first = page("<NextContinuationToken>2</NextContinuationToken>");
    for (second, cause) in [
        ((500, String::new()), "answered 500"),
        (
            (
                403,
                "<Error><Code>ExpiredToken</Code><Token-0>key-id</Token-0></Error>".into(),
            ),
            "refuses access",
        ),
        ((200, first[..70].into()), "cut off or malformed"),
        ((200, page("")), "cut off or malformed"),
        ((200, page(&"<a>".repeat(200_000))), "cut off or malformed"),
        ((200, first.clone()), "never ends"),
        ((200, first.replace("m/a", "m-hf/a")), "strays"),
    ] {
        let sandbox = Sandbox::new();
        let first = first.clone();
        let store = Mock::start(move |request| match request {
            _ if request.contains("continuation-token") => second.clone(),
            _ if request.contains("list-type") => (200, first.clone()),
            _ => (404, String::new()),
        });
        let ran = sandbox
            .spawn_with(
                &[("AWS_ENDPOINT_URL", &store.url)],
                BINARY,
                &["pull", "s3://b/m"],
            )
            .finish();
        assert!(!ran.fails(1, &[cause]).stderr.contains("key-id"));
        sandbox.assert_nothing_published();
    }
}

#[test]
fn nodes_share_a_buckets_model_and_the_control_plane_lends_its_keys() {
    let sandbox = Sandbox::new();
    let minio = sandbox.site().minio(&[]);
    let content = Content::noise(1, 9 * MIB);
    minio.upload(&[("m/w.bin", &content)]);
    let with_keys = Sandbox::new().with_variables(&sandbox, &minio.access());
    let control_plane = with_keys.control_plane();
    let nodes = ["a", "b", "c"].map(|node| sandbox.daemon(&control_plane, node, "g"));
    control_plane.assign("m", "s3://models/m/", "g");
    control_plane.wait("m", 3).succeeds();
    assert!(nodes.iter().all(|node| {
        content.is_in(format!("{}/w.bin", node.hit(json!({ "source": "s3://models/m" }))).as_ref())
    }));
    assert_eq!(
        text(&control_plane.model("m")["status"]["originBytes"]),
        content.size().to_string()
    );
}
