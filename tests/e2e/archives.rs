//! The `unpack` option, with archives that the usual tools have made.

use std::fs;

use crate::harness::*;

const FILES: [&str; 3] = ["config.json={}", "sub/ü.bin=weights", "w.bin=weights"];

fn with_model() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("m/config.json", "{}");
    sandbox.write("m/sub/ü.bin", "weights");
    sandbox.write("m/w.bin", "weights");
    sandbox
}

fn serve(sandbox: &Sandbox, name: &str) -> String {
    sandbox
        .origin
        .put(name, &Content::new(fs::read(sandbox.path(name)).unwrap()))
}

fn python(sandbox: &Sandbox, script: &str) {
    sandbox
        .spawn_program("kserve-python", &["-c", script])
        .finish()
        .succeeds();
}

#[test]
fn an_archive_gives_the_files_that_kserve_gives() {
    let sandbox = with_model();
    let minio = sandbox.site().minio(&[]);
    python(
        &sandbox,
        "import shutil\n\
         for kind in 'tar gztar bztar xztar zip'.split(): shutil.make_archive('m', kind, 'm')",
    );
    let names = ["m.tar", "m.tar.gz", "m.tar.bz2", "m.tar.xz", "m.zip"];
    let contents = names.map(|name| Content::new(fs::read(sandbox.path(name)).unwrap()));
    let keys = names.map(|name| format!("{name}-alone/{name}"));
    minio.upload(
        &keys
            .iter()
            .map(String::as_str)
            .zip(&contents)
            .collect::<Vec<_>>(),
    );
    let script = "import sys, kserve_storage\n\
        for name in sys.argv[1:]: \
        kserve_storage.Storage.download(f's3://models/{name}-alone', f'theirs/{name}')";
    let variables = [
        &minio.access()[..],
        &[("AWS_EC2_METADATA_DISABLED", "true")],
    ]
    .concat();
    sandbox
        .spawn_with(
            &variables,
            "kserve-python",
            &[&["-c", script], &names[..]].concat(),
        )
        .finish()
        .succeeds();
    for (name, key) in names.iter().zip(&keys) {
        assert_eq!(contents_of(sandbox.path(&format!("theirs/{name}"))), FILES);
        for source in [key, &format!("{name}-alone")] {
            assert_eq!(
                contents_of(minio.pull(source, &["--unpack"]).folder()),
                FILES,
                "{source}"
            );
        }
    }
    let packed = minio.pull("m.zip-alone", &[]);
    assert_says(&packed.stderr, &["set unpack"]);
    assert_eq!(files_in(&packed.folder()), ["m.zip"]);
    minio
        .pull("", &["--unpack"])
        .fails(2, &["one tar or zip, but it has 5 files"]);
}

#[test]
fn filters_apply_to_the_files_and_sha256_to_the_archive_which_is_fetched_once() {
    let sandbox = with_model();
    let sha256 =
        sandbox.shell("ln -s sub m/latest; tar -C m -czf m.tgz .; sha256sum <m.tgz | cut -c-64");
    let url = serve(&sandbox, "m.tgz");
    let pull = |more: &[&str]| {
        sandbox.run(&[&["pull", &url, "--unpack", "--sha256", sha256.trim()], more].concat())
    };
    assert_eq!(
        files_in(&pull(&["--include", "*.bin"]).folder()),
        ["latest/ü.bin", "sub/ü.bin", "w.bin"]
    );
    let unmatched = pull(&["--exclude", "latest", "--exclude", "*.onnx"]);
    assert_says(
        &unmatched.stderr,
        &["no file matches the pattern \"*.onnx\";"],
    );
    assert_eq!(contents_of(unmatched.folder()), FILES);
    pull(&["--include", "*.onnx"]).fails(1, &["no file that is selected"]);
    assert_eq!(
        sandbox.origin.bytes_sent(),
        fs::metadata(sandbox.path("m.tgz")).unwrap().len()
    );
    assert_says(
        &sandbox.run(&["plan", &url, "--unpack"]).succeeds().stderr,
        &["not known before a pull"],
    );
}

#[test]
fn an_unsafe_damaged_or_endless_archive_publishes_nothing() {
    let sandbox = with_model();
    python(
        &sandbox,
        r#"
import bz2, gzip, pathlib, zipfile
def pack(name, entries, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(name, "w", method) as archive:
        for entry, content in entries: archive.writestr(entry, content)
    return pathlib.Path(name)
link = zipfile.ZipInfo("secret"); link.external_attr = 0o120777 << 16
pack("escape.zip", [("../w.bin", "x")])
pack("link.zip", [(link, "/etc/passwd")])
pack("bomb.zip", [("w.bin", bytes(300 << 20))])
pack("windows.zip", [("sub\\", ""), ("sub\\w.bin", "x")])
flipped = pack("flipped.zip", [("w.bin", "weights")], zipfile.ZIP_STORED)
pathlib.Path("cut.zip").write_bytes(flipped.read_bytes()[:-30])
flipped.write_bytes(flipped.read_bytes().replace(b"weights", b"weighds"))
import shutil; shutil.make_archive("m", "tar", "m")
packed = gzip.compress(pathlib.Path("m.tar").read_bytes(), 0)
pathlib.Path("flipped.tgz").write_bytes(packed.replace(b"weights", b"weighds"))
pathlib.Path("short.tgz").write_bytes(packed[:-4])
pathlib.Path("padded.tgz").write_bytes(packed + bytes(512))
wrong = bytearray(bz2.compress(pathlib.Path("m.tar").read_bytes())); wrong[10] ^= 1
pathlib.Path("flipped.tbz2").write_bytes(wrong)
"#,
    );
    sandbox.shell(
        "tar -C m -cf one.tar w.bin; head -c 1024 one.tar >short.tar; cat one.tar one.tar >two.tar
        head -c 5000 /dev/urandom >noise.tar; touch m/$'\\xe4'; tar -C m -cf latin.tar .",
    );
    for (name, cause) in [
        ("escape.zip", "has the path"),
        ("link.zip", "link to no file of the archive"),
        ("bomb.zip", "the limit for its size"),
        ("flipped.zip", "checksum"),
        ("flipped.tgz", "checksum"),
        ("flipped.tbz2", "cannot be unpacked"),
        ("short.tgz", "cannot be unpacked"),
        ("short.tar", "it is cut off"),
        ("two.tar", "more data follows its end"),
        ("cut.zip", "\"cut.zip\" cannot be unpacked"),
        ("noise.tar", "cannot be unpacked"),
        ("latin.tar", "name is not UTF-8"),
    ] {
        sandbox
            .run(&["pull", &serve(&sandbox, name), "--unpack"])
            .fails(1, &[cause]);
        sandbox.assert_nothing_published();
    }
    assert_eq!(
        files_in(
            &sandbox
                .run(&["pull", &serve(&sandbox, "windows.zip"), "--unpack"])
                .folder()
        ),
        ["sub/w.bin"]
    );
    assert_eq!(
        contents_of(
            sandbox
                .run(&["pull", &serve(&sandbox, "padded.tgz"), "--unpack"])
                .folder()
        ),
        FILES
    );
}

#[test]
fn nodes_share_the_archive_and_an_old_daemon_never_publishes_it_packed() {
    let sandbox = with_model();
    sandbox.shell("tar -C m -czf m.tgz .");
    let url = serve(&sandbox, "m.tgz") + "?secret=1";
    let control_plane = sandbox.control_plane();
    let nodes = ["a", "b"].map(|node| sandbox.daemon(&control_plane, node, "g"));
    control_plane.assign_spec(
        "m",
        json!({ "source": url, "nodeGroups": ["g", "old"], "unpack": true }),
    );
    for node in &nodes {
        assert_eq!(
            contents_of(node.ensure(json!({ "source": url, "unpack": true }))),
            FILES
        );
        assert_eq!(
            node.lookup(json!({ "source": url }))["reason"],
            "OtherSelection"
        );
    }
    assert_eq!(
        sandbox.origin.bytes_sent(),
        fs::metadata(sandbox.path("m.tgz")).unwrap().len()
    );

    let args = [
        "daemon",
        "--control-plane",
        &control_plane.address,
        "--node",
        "old",
        "--group",
        "old",
        "--cache-dir",
        "old",
    ];
    let old = sandbox.server_of(RELEASED, &args);
    control_plane.await_condition("m", "Degraded=True/Internal");
    old.miss(json!({ "name": "m" }));
}
