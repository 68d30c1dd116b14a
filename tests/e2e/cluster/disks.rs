//! Disks that are missing, late, shared with the kubelet, or someone else's.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
};

use super::{lab::*, pod::Pod};
use crate::harness::*;

/// Mounts a new, empty disk on a node until the result is dropped.
fn mount_disk<'a>(lab: &'a Lab, node: &str, path: &str) -> Undo<'a> {
    lab.lab(&[
        "on",
        node,
        "mount",
        "--mkdir",
        "-t",
        "tmpfs",
        "-o",
        "size=64m,mode=755",
        "nvme",
        path,
    ]);
    lab.afterwards(&format!("{SCRIPT} on {node} umount --lazy {path} || true"))
}

fn is_mounted(lab: &Lab, node: &str, path: &str) -> bool {
    lab.spawn_on(node, &format!("findmnt {path}")).finish().code == Some(0)
}

fn group_at(lab: &Lab, name: &str, nodes: &[&str], storage: Value) {
    nodes.iter().for_each(|node| lab.label(node, name));
    lab.try_resource("CacheNodeGroup", name, json!({ "storage": storage }))
        .succeeds();
}

#[test]
fn a_required_disk_is_waited_for_and_taken_up_whenever_it_comes() {
    const PATH: &str = "/srv/nvme/models/cache";
    let lab = turn();
    // On node3 the folder is left from a time without the disk, so its daemon's pod mounts that.
    fs::create_dir_all(on_disk("node3", PATH)).unwrap();
    group_at(
        &lab,
        "nvme",
        &["node2", "node3"],
        json!({ "local": { "path": PATH, "requireMount": true } }),
    );
    let model = lab.cache("late", MIB + 210, &["nvme"]);
    for node in ["node2", "node3"] {
        assert_says(
            &lab.await_condition(
                &format!("cnode {}", node_name(node)),
                "Ready=False/NotMounted",
            ),
            &[PATH, "nodeGroups.nvme.storage.local.requireMount"],
        );
    }

    let _disks = ["node2", "node3"].map(|node| mount_disk(&lab, node, "/srv/nvme"));
    lab.await_nodes("cmodel late", 2, 2);
    lab.restart_daemon("node3");
    for node in ["node2", "node3"] {
        lab.create(Pod::new(node).labelled("late").on(node));
        lab.assert_reads(node, "/mnt/models/late", &model);
        assert!(is_mounted(&lab, node, "/srv/nvme"));
        assert_eq!(files_in(&on_disk(node, "/srv/nvme")), [""; 0]);
    }
}

#[test]
fn a_disk_that_is_mounted_on_a_running_cache_is_taken_up_and_stays_mounted() {
    let lab = turn();
    group_at(
        &lab,
        "covered",
        &["node2"],
        json!({ "local": { "path": "/srv/covered" }, "keepFree": "1%" }),
    );
    let model = lab.cache("covered", MIB + 211, &["covered"]);
    lab.await_nodes("cmodel covered", 1, 1);
    assert_says(
        &lab.await_condition("cng covered", "OnRootDisk=True/SharedWithKubelet"),
        &[
            "/srv/covered is on the kubelet's disk",
            "below its mount point",
        ],
    );

    let _disk = mount_disk(&lab, "node2", "/srv/covered");
    lab.await_condition("cng covered", "OnRootDisk=False/AsExpected");
    lab.create(Pod::new("reader").labelled("covered"));
    lab.assert_reads("reader", "/mnt/models/covered", &model);
    assert!(is_mounted(&lab, "node2", "/srv/covered"));
    assert_says(
        &lab.plugin("doctor --node node2").stdout,
        &["is the disk's mount point", "is in memory"],
    );
}

#[test]
fn a_folder_with_foreign_files_is_refused_and_a_cache_of_another_user_is_taken_over() {
    let lab = turn();
    let folder = on_disk("node2", "/srv/foreign");
    let file = folder.join("token");
    fs::create_dir(&folder).unwrap();
    fs::write(&file, "hf_x").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    let owners = || {
        [&folder, &file].map(|path| {
            path.metadata()
                .map(|found| (found.uid(), found.gid(), found.mode()))
                .unwrap()
        })
    };
    let before = owners();

    // On node3, root has filled the cache beforehand, as for a machine image.
    let model = lab.sandbox.model("lab/seeded", MIB + 212);
    let seeded = on_disk("node3", "/srv/foreign");
    lab.sh(&format!(
        "modelcache pull lab/seeded --cache-dir {}",
        seeded.display()
    ));
    let sent = lab.sandbox.origin.bytes_sent_of(WEIGHTS);

    lab.group("foreign", &["node2", "node3"], json!({}));
    lab.try_resource(
        "CachedModel",
        "seeded",
        json!({ "source": "lab/seeded", "nodeGroups": ["foreign"] }),
    )
    .succeeds();
    assert_says(
        &lab.await_condition("cnode node2", "Ready=False/PrepareFailed"),
        &[
            "/srv/foreign is no cache",
            "token",
            "nodeGroups.foreign.storage.local.path",
        ],
    );
    eventually("the kubelet has mounted the folder", || {
        lab.daemon_pod("node2")["status"]["phase"] == "Running"
    });
    assert_eq!(owners(), before);
    lab.await_nodes("cmodel seeded", 1, 2);
    model.assert_in(current("node3", "foreign", "seeded"));
    assert_eq!(lab.sandbox.origin.bytes_sent_of(WEIGHTS), sent);
}

#[test]
fn on_the_kubelets_disk_spare_files_go_while_downloads_still_have_room() {
    let lab = turn();
    // The margin is two thirds of keepFree, so it is a quarter more than is free.
    let disk = nix::sys::statvfs::statvfs(&on_disk("node2", "/srv")).unwrap();
    let keep_free = disk.blocks_available() * disk.fragment_size() / 4 * 3;
    group_at(
        &lab,
        "margin",
        &["node2"],
        json!({ "local": { "path": "/srv/margin" }, "keepFree": keep_free }),
    );
    let [assigned, spare] = [("assigned", 213), ("spare", 214)].map(|(name, more)| {
        let model = lab.cache(name, MIB + more, &["margin"]);
        lab.await_condition(&format!("cmodel {name}"), "Ready=True/Cached");
        on_disk("node2", "/srv/margin/blobs").join(model.weights.sha256())
    });
    assert!(spare.exists());
    lab.sh("kubectl delete cmodel spare");
    eventually("its files are evicted", || !spare.exists());
    assert!(assigned.exists());
}

#[test]
fn a_full_disk_takes_no_pushed_revision_and_refuses_the_next_push() {
    let lab = turn();
    let _disk = mount_disk(&lab, "node2", "/srv/small");
    let storage = json!({ "local": { "path": "/srv/small/cache" } });
    group_at(&lab, "small", &["node2"], storage);
    lab.cache("spare", MIB + 212, &["small"]);
    lab.await_condition("cmodel spare", "Ready=True/Cached");
    let push = || lab.plugin("push kept --name kept --group small -o json");
    let pushed = [213, 214].map(|more| {
        let model = lab.sandbox.folder_with_model("kept", 3 * MIB + more);
        let report = push().succeeds().json();
        lab.await_revision("kept", text(&report["revision"]));
        (model, report)
    });
    lab.sh("kubectl delete cmodel spare");

    let on_node = |script: &str| {
        let script = format!("cd /srv/small/cache/models/default; {script}");
        lab.spawn_on("node2", &script).finish()
    };
    on_node("cat /dev/zero > /srv/small/filler").fails(1, &["No space left"]);
    lab.sandbox.folder_with_model("kept", 3 * MIB + 215);
    push().fails(1, &["free some space"]);
    eventually("the daemon has evicted what it can", || {
        on_node("test -e spare").code == Some(1)
    });
    lab.plugin("gc").succeeds();

    for (model, report) in &pushed {
        let hashed = on_node(&format!(
            "sha256sum kept/{}/*.safetensors",
            text(&report["revision"])
        ));
        assert_says(&hashed.stdout, &[model.weights.sha256()]);
    }
    lab.create(Pod::new("server").labelled("kept"));
    lab.assert_reads("server", "/mnt/models/kept", &pushed[1].0);
}
