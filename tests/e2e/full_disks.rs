//! Models that cannot fit or are refused, and a disk with no byte or inode left.

use std::{fs, path::PathBuf};

use nix::sys::statvfs::statvfs;

use crate::harness::{
    registry::{gzip, tar},
    *,
};

const WEIGHTS: &str = "model.safetensors";

fn free_inodes(disk: &Disk) -> u64 {
    statvfs(disk.cache().as_str()).unwrap().files_free()
}

fn serve_on<'a>(sandbox: &'a Sandbox, disk: &Disk, more: &[&str]) -> Server<'a> {
    sandbox.server(&[&["serve", "--cache-dir", &disk.cache()], more].concat())
}

/// Unassigns a model, and returns its folder, which stays until it is evicted.
fn make_evictable(serve: &Server, name: &str) -> PathBuf {
    let folder = serve.hit(json!({ "name": name }));
    serve.unassign(name);
    eventually("the daemon has heard", || {
        serve.lookup(json!({ "name": name }))["hit"] == false
    });
    folder.into()
}

#[test]
fn a_model_with_more_files_than_inodes_takes_none_and_evicts_nothing() {
    let sandbox = Sandbox::new();
    let files: Vec<_> = (0..600)
        .map(|number| (format!("f{number}"), Content::new(number.to_string())))
        .collect();
    let files: Vec<_> = files
        .iter()
        .map(|(name, content)| (name.as_str(), content))
        .collect();
    sandbox.origin.push("o/many", "main", &files);
    let spare = sandbox.model("o/spare", MIB);
    sandbox.model("o/small", MIB + 1);
    let disk = Disk::new(&sandbox, "64m,nr_inodes=500");
    let serve = serve_on(&sandbox, &disk, &["--evict"]);
    serve.cache("spare", 1);
    let spare_folder = make_evictable(&serve, "spare");
    let free_before = free_inodes(&disk);

    serve.assign("many", "o/many", "default");
    assert_says(
        &serve.await_condition("many", "Stalled=True/NoSpace"),
        &["inodes are needed", "a disk with more inodes"],
    );
    assert!(free_inodes(&disk) + 20 > free_before);
    serve.cache("small", 1);
    spare.assert_in(spare_folder);
}

#[test]
fn a_disk_with_no_byte_and_no_inode_left_can_be_emptied() {
    let sandbox = Sandbox::new();
    sandbox.model("o/m", 5 * MIB);
    let disk = Disk::new(&sandbox, "16m,nr_inodes=200");
    let serve = serve_on(&sandbox, &disk, &[]);
    serve.cache("m", 1);
    let folder = make_evictable(&serve, "m");
    let filler = disk.fill();
    for number in 0..free_inodes(&disk) {
        let _ = fs::write(format!("{filler}-{number}"), "");
    }

    let collected = sandbox
        .run(&["gc", "--control-plane", &serve.address])
        .succeeds();
    assert_says(&collected.stdout, &["freed 5.0 MiB"]);
    assert!(!folder.exists());
}

#[test]
fn a_file_of_unknown_size_that_never_fits_evicts_nothing_and_is_not_read_again() {
    let sandbox = Sandbox::new().impatient();
    let spare = sandbox.model("o/spare", 2 * MIB);
    let disk = Disk::new(&sandbox, "16m");
    let serve = serve_on(&sandbox, &disk, &["--evict"]);
    serve.cache("spare", 1);
    let spare_folder = make_evictable(&serve, "spare");
    let url = sandbox.origin.put("w.bin", &Content::noise(1, 20 * MIB));
    sandbox.origin.behave(|it| {
        it.framing = Framing::Chunked;
        it.ranges = Ranges::Ignored;
    });

    serve.assign("large", &url, "default");
    serve.await_condition("large", "Stalled=True/NoSpace");
    let requests = sandbox.origin.requests().len();
    eventually("it has been tried twice more", || {
        serve.metric("modelcache_fetch_failures_total{reason=\"NoSpace\"}") >= 3
    });
    assert_eq!(sandbox.origin.requests().len(), requests);
    spare.assert_in(spare_folder);
    assert!(serve.metric("modelcache_space_bytes{kind=\"cached\"}") < 3 << 20);
}

#[test]
fn a_refused_archive_leaves_nothing_and_is_read_once() {
    let sandbox = Sandbox::new().impatient();
    let weights = Content::noise(1, 2 * MIB).read(0, 2 * MIB);
    let archive = tar(&[
        (tar::EntryType::Regular, "w.bin", &weights),
        (tar::EntryType::Symlink, "outside", b"/etc/passwd"),
    ]);
    let url = sandbox.origin.put("m.tar", &Content::new(archive));
    let disk = Disk::new(&sandbox, "16m");
    let serve = serve_on(&sandbox, &disk, &[]);

    serve.assign_spec(
        "m",
        json!({ "source": url, "unpack": true, "nodeGroups": ["default"] }),
    );
    serve.await_condition("m", "Stalled=True/UnsafeArchive");
    for folder in ["blobs", "partial", "pieces", "origins"] {
        let folder = PathBuf::from(disk.cache()).join(folder);
        assert_eq!(files_in(&folder), [""; 0], "{folder:?}");
    }
    assert!(sandbox.origin.bytes_sent_of("m.tar") < 5 << 20);
}

#[test]
fn an_archive_of_empty_files_counts_against_the_limit() {
    let sandbox = Sandbox::new();
    let names: Vec<_> = (0..5000).map(|number| format!("d{number}/f")).collect();
    let entries: Vec<_> = names
        .iter()
        .map(|name| (tar::EntryType::Regular, name.as_str(), &b""[..]))
        .collect();
    let url = sandbox
        .origin
        .put("m.tar.gz", &Content::new(gzip(&tar(&entries))));
    let disk = Disk::new(&sandbox, "64m");

    sandbox
        .run(&[
            "pull",
            &url,
            "--unpack",
            "--cache-dir",
            &disk.cache(),
            "--limit",
            "4Mi",
        ])
        .fails(1, &["is needed, but the limit"]);
    assert!(files_in(disk.cache().as_ref()).len() < 20);
}

#[test]
fn a_copy_is_repaired_on_a_disk_that_has_no_room_for_a_second() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    let disk = Disk::new(&sandbox, "14m");
    let serve = serve_on(&sandbox, &disk, &["--scrub-every", "200ms"]);
    serve.cache("m", 1);

    let weights = PathBuf::from(serve.hit(json!({ "name": "m" }))).join(WEIGHTS);
    flip_bit(&weights, 3 << 20);
    eventually("the scrub finds it", || {
        serve.page("/metrics").contains("found_by=\"scrub\"} 1")
    });
    model.assert_in(serve.ensure(json!({ "name": "m" })));
}

#[test]
fn a_full_disk_takes_no_pushed_revision_and_refuses_the_next_push() {
    let sandbox = Sandbox::new();
    sandbox.model("o/spare", MIB);
    let disk = Disk::new(&sandbox, "32m");
    let serve = serve_on(&sandbox, &disk, &["--evict", "--keep-free", "4Mi"]);
    serve.cache("spare", 1);
    let pushed = [2, 3].map(|mebibytes| {
        let model = sandbox.folder_with_model("m", mebibytes * MIB);
        (model, serve.await_revision(&serve.push("m", &[])))
    });
    let spare_folder = make_evictable(&serve, "spare");

    let filler = disk.fill();
    let next = sandbox.folder_with_model("m", 4 * MIB);
    serve
        .command(&["push", "m", "--name", "m"])
        .fails(1, &["free some space"]);
    eventually("the daemon has evicted what it can", || {
        !spare_folder.exists()
    });
    serve.command(&["gc"]).succeeds();
    for (model, folder) in &pushed {
        model.assert_in(folder);
    }

    fs::remove_file(filler).unwrap();
    next.assert_in(serve.await_revision(&serve.push("m", &[])));
}
