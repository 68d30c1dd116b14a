//! Every checksum that an origin states is checked, and an object's version is pinned.

use crate::{crashes::pieces_kept, harness::*};

const MARK: &str = "bytes for the wire to damage. ";

fn marked(size: usize) -> Content {
    Content::new(MARK.repeat(size / MARK.len()))
}

fn checked(ran: Ran) -> (String, Value) {
    let report = ran.succeeds().json();
    (
        text(&report["verification"]).into(),
        report["checksums"].clone(),
    )
}

#[test]
fn each_checksum_that_s3_states_catches_damage_on_the_way() {
    let sandbox = Sandbox::new();
    let mut minio = sandbox.site().minio(&[]);
    let cases = [
        ("crc64nvme", "CRC64NVME", "Recorded"),
        ("crc32", "CRC32", "Recorded"),
        ("crc32c", "CRC32C", "Recorded"),
        ("sha1", "SHA-1", "Recorded"),
        ("sha256", "SHA-256", "Verified"),
        ("multipart crc32", "CRC32 of parts", "Recorded"),
        ("multipart sha256", "SHA-256 of parts", "Recorded"),
    ];
    let content = marked(5 * MIB + 999);
    for (how, kind, verification) in cases {
        minio.upload_as(Some(how), &[(how, &content)]);
        assert_eq!(
            checked(minio.pull(how, &["--output", "json"])),
            (verification.into(), json!({ kind: 1 }))
        );
    }
    minio.upload_as(Some("multipart"), &[("bare", &content)]);
    assert_eq!(
        checked(minio.pull("bare", &["--output", "json"])).1,
        json!({ "none": 1 })
    );

    minio.through_wire().flip_bits_in(MARK);
    for (how, kind, _) in cases {
        minio
            .pull(how, &[])
            .fails(1, &["wrong after 3 tries", kind]);
    }
}

#[test]
fn the_checksums_of_gcs_and_azure_catch_damage_on_the_way() {
    let sandbox = Sandbox::new();
    for (mut store, kind) in [
        (sandbox.site().gcs_emulator(), "CRC32C"),
        (sandbox.site().azurite(), "MD5"),
    ] {
        store.upload(&[("m/w.bin", &marked(5 * MIB))]);
        assert_says(
            &store.pull("m", &[]).succeeds().stderr,
            &[&format!("Recorded (files checked: 1 by {kind})")],
        );
        store.through_wire().flip_bits_in(MARK);
        store
            .pull("m", &[])
            .fails(1, &["wrong after 3 tries", kind]);
    }
}

#[test]
fn a_urls_digest_header_is_checked_and_changes_no_revision() {
    let content = Content::noise(1, 5 * MIB);
    for (name, form, algorithm, verification) in [
        ("Repr-Digest", "sha-256=:B:", "sha256", "Verified"),
        ("Content-Digest", "sha-512=:B:", "sha512", "Recorded"),
        ("Digest", "SHA=B", "sha1", "Recorded"),
        ("Content-MD5", "B", "md5", "Recorded"),
        ("X-Checksum-Sha256", content.sha256(), "sha256", "Verified"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("w.bin", content.read(0, 5 * MIB));
        let value = form.replace(
            'B',
            &sandbox.shell(&format!("openssl {algorithm} -binary w.bin | base64 -w0")),
        );
        sandbox.origin.behave(|it| it.headers = vec![(name, value)]);
        let url = sandbox.origin.put("w.bin", &content);
        sandbox
            .origin
            .inject(Fault::FlipBit(3 * MIB as u64).on("w.bin"));
        sandbox.try_pull(&url).fails(1, &["wrong after 3 tries"]);
        sandbox.assert_nothing_published();

        sandbox.origin.clear_faults();
        let report = sandbox
            .run(&["pull", &url, "--output", "json"])
            .succeeds()
            .json();
        let of_release = sandbox
            .spawn_program(RELEASED, &["plan", &url, "--output", "json"])
            .finish()
            .json();
        assert_eq!(report["verification"], verification, "{name}");
        assert_eq!(report["revision"], of_release["revision"], "{name}");
    }
}

#[test]
fn a_checksum_covers_what_an_earlier_run_left_on_the_disk() {
    let sandbox = Sandbox::new();
    let content = Content::noise(1, 9 * MIB);
    sandbox.write("w.bin", content.read(0, 9 * MIB));
    let md5 = sandbox.shell("openssl md5 -binary w.bin | base64 -w0");
    sandbox
        .origin
        .behave(|it| it.headers = vec![("Content-MD5", md5)]);
    let url = sandbox.origin.put("w.bin", &content);
    let hold = sandbox.origin.hold("w.bin", 4 * MIB as u64);
    let mut pull = sandbox.spawn(&["pull", &url]);
    eventually("two pieces are on disk", || {
        pieces_kept(&sandbox.cache()) == 2
    });
    pull.kill();
    drop(hold);
    let report = sandbox
        .run(&["pull", &url, "--output", "json"])
        .succeeds()
        .json();
    assert_eq!(report["fetchedBytes"], 5 * MIB);
}

#[test]
fn a_damaged_file_that_the_release_stored_serves_no_new_model() {
    let sandbox = Sandbox::new();
    let mut minio = sandbox.site().minio(&[]);
    let content = marked(MIB);
    minio.upload_as(
        Some("crc32"),
        &[
            ("m/w.bin", &content),
            ("m/config.json", &Content::new("{}")),
        ],
    );
    let wire = minio.through_wire();
    let pull = |program, args: &[&str]| {
        sandbox
            .spawn_with(&minio.access(), program, &[&["pull"], args].concat())
            .finish()
            .folder()
    };
    wire.flip_bits_in(MARK);
    let damaged = pull(RELEASED, &["s3://models/m"]);
    assert!(!content.is_in(&damaged.join("w.bin")));

    wire.clear_faults();
    assert_eq!(
        pull(BINARY, &["s3://models/m"]),
        damaged,
        "a model keeps its revision"
    );
    assert!(content.is_in(&pull(BINARY, &["s3://models/m", "--include", "w.bin"]).join("w.bin")));
}

#[test]
fn damage_never_becomes_a_fleets_seal_and_status_says_what_was_checked() {
    let sandbox = Sandbox::new();
    let mut minio = sandbox.site().minio(&[]);
    let content = marked(5 * MIB);
    minio.upload_as(Some("crc64nvme"), &[("m/w.bin", &content)]);
    minio.upload(&[("m/config.json", &Content::new("{}"))]);
    let wire = minio.through_wire();
    wire.flip_bits_in(MARK);
    let with_keys = Sandbox::new().with_variables(&sandbox, &minio.access());
    let control_plane = with_keys.control_plane();
    let nodes = ["a", "b"].map(|node| sandbox.daemon(&control_plane, node, "g"));
    control_plane.assign("m", "s3://models/m", "g");
    assert_says(
        &control_plane.await_condition("m", "Degraded=True/DigestMismatch"),
        &["CRC64NVME"],
    );

    wire.clear_faults();
    eventually("both nodes have it", || {
        control_plane.assign("m", "s3://models/m", "g")["status"]["nodes"]["ready"] == 2
    });
    assert!(
        nodes
            .iter()
            .all(|node| content
                .is_in(format!("{}/w.bin", node.hit(json!({ "name": "m" }))).as_ref()))
    );
    assert_eq!(
        control_plane.model("m")["status"]["checksums"],
        json!({ "CRC64NVME": 1, "none": 1 })
    );
}

#[test]
fn a_refresh_takes_up_a_checksum_that_was_mended() {
    let sandbox = Sandbox::new();
    let state = |crc: &str| {
        sandbox
            .origin
            .behave(|it| it.headers = vec![("x-goog-hash", format!("crc32c={crc}"))])
    };
    let url = sandbox.origin.put("w.bin", &Content::new("123456789"));
    state("AAAAAA==");
    let server = sandbox.server(&["serve"]);
    let spec = server.assign("m", &url, "default")["spec"].clone();
    server.await_condition("m", "Degraded=True/DigestMismatch");
    state("4waSgw==");
    server.call(
        "ControlPlane/AssignModel",
        json!({ "name": "m", "spec": spec, "refresh": true }),
    );
    server.await_condition("m", "Ready=True/Cached");
}

#[test]
fn a_checksum_that_cannot_be_recomputed_refuses_no_good_file() {
    let sandbox = Sandbox::new();
    let uneven = Mock::s3(|request| {
        let part = request
            .split_once("partNumber=")
            .map(|(_, rest)| usize::from(rest.as_bytes()[0] - b'1'));
        let content = vec![0; part.map_or(19, |index| [6, 5, 7, 1][index])];
        Reply::file(request, &content).with("x-amz-checksum-crc32", "AAAAAQ==-4")
    });
    let ran = sandbox.pull_with(
        &[("AWS_ENDPOINT_URL", &uneven.url)],
        &["s3://b/m", "--output", "json"],
    );
    assert_eq!(checked(ran).1, json!({ "none": 1 }));

    let mut requests = 0;
    let generated = Mock::serve(move |_| {
        requests += 1;
        Reply::new(200, "w")
            .with("etag", "")
            .with("x-checksum-md5", format!("{requests:032}"))
    });
    sandbox.pull(&format!("{}/w.bin", generated.url));
}

#[test]
fn a_late_node_gets_the_pinned_version_of_an_object_that_s3_has_replaced() {
    let sandbox = Sandbox::new();
    let minio = sandbox.site().minio(&[]);
    let old = Content::noise(1, 5 * MIB);
    let new = Content::noise(2, 5 * MIB);
    minio.upload_as(Some("versioned"), &[("m/w.bin", &old)]);
    let with_keys = Sandbox::new().with_variables(&sandbox, &minio.access());
    let control_plane = with_keys.control_plane();
    control_plane.assign("m", "s3://models/m", "g");
    control_plane.await_condition("m", "Resolved=True/Resolved");
    minio.upload(&[("m/w.bin", &new)]);
    let node = sandbox.daemon(&control_plane, "late", "g");
    assert!(old.is_in(format!("{}/w.bin", node.ensure(json!({ "name": "m" }))).as_ref()));
}

/// This test uses mocks, because the emulators keep no versions. Each mock replaces its object as
/// soon as it has described it.
#[test]
fn gcs_and_azure_are_asked_for_the_pinned_version_once_it_is_replaced() {
    let sandbox = Sandbox::new();
    let gcs = Mock::serve(|request| match request {
        _ if request.contains("prefix=") => Reply::new(200, r#"{"kind": "storage#objects"}"#),
        _ if request.contains("ifGenerationMatch=1") => Reply::new(412, ""),
        _ if request.contains("alt=media&generation=1") => Reply::file(request, b"old"),
        _ => Reply::new(200, r#"{"name": "w", "size": "3", "generation": "1"}"#),
    });
    assert_eq!(
        contents_of(
            sandbox
                .pull_with(&[("STORAGE_EMULATOR_HOST", &gcs.url)], &["gs://b/w"])
                .folder()
        ),
        ["w=old"]
    );

    let azure = Mock::serve(|request| match request {
        _ if request.contains("comp=list") => {
            Reply::new(200, "<EnumerationResults><Blobs/></EnumerationResults>")
        }
        _ if request.contains("versionid=2026-01-01T00%3A00Z") => Reply::file(request, b"old"),
        _ if request.starts_with("GET") => Reply::file(request, b"new").with("etag", "\"2\""),
        _ => Reply::file(request, b"old").with("x-ms-version-id", "2026-01-01T00:00Z"),
    });
    let account = [
        ("AZURE_STORAGE_ENDPOINT", azure.url.as_str()),
        ("AZURE_STORAGE_ACCOUNT", "a"),
    ];
    assert_eq!(
        contents_of(sandbox.pull_with(&account, &["az://c/w"]).folder()),
        ["w=old"]
    );
}
