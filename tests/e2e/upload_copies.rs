//! How the copies of a revision with no origin are kept, and what its status says of them.

use std::fs;

use crate::harness::*;

/// A fleet forgets a node soon, so that its loss shows.
fn forgetful() -> Sandbox {
    let mut sandbox = Sandbox::new();
    sandbox.set("MODELCACHE_NODE_TIMEOUT", "2s");
    sandbox
}

#[test]
fn it_survives_the_loss_of_any_node_and_says_when_it_is_at_risk_or_lost() {
    let sandbox = forgetful();
    let control_plane = sandbox.control_plane();
    let mut daemons =
        Vec::from(["a", "b", "c"].map(|node| (node, sandbox.daemon(&control_plane, node, "g"))));
    control_plane.assign_spec(
        "m",
        json!({ "source": "push://m", "nodeGroups": ["g"], "copies": 0 }),
    );
    let model = sandbox.folder_with_model("m", 3 * MIB);
    let report = control_plane.push("m", &[]);
    control_plane.wait("m", 2).succeeds();

    daemons.retain(|(node, _)| report["node"] != *node);
    for (_, daemon) in &daemons {
        model.assert_in(daemon.await_revision(&report));
    }
    control_plane.await_condition("m", "Degraded=False/AsExpected");

    daemons.pop();
    let at_risk = control_plane.await_condition("m", "Degraded=True/SingleCopy");
    assert_says(
        &at_risk,
        &[&format!("only {} has", daemons[0].0), "add a node"],
    );
    control_plane.command(&["gc"]).succeeds();
    control_plane.wait("m", 1).succeeds();

    daemons.clear();
    let fresh = sandbox.daemon(&control_plane, "fresh", "g");
    let lost = control_plane.await_condition("m", "Ready=False/UploadLost");
    assert_says(&lost, &["no node has", "push it again"]);
    control_plane.wait("m", 1).fails(1, &["push it again"]);

    assert_eq!(control_plane.push("m", &[])["revision"], report["revision"]);
    model.assert_in(fresh.await_revision(&report));
    control_plane.await_condition("m", "Ready=True/Cached");
}

#[test]
fn a_node_with_no_room_for_the_second_copy_ends_a_wait() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let _roomy = sandbox.daemon(&control_plane, "roomy", "default");
    sandbox.folder_with_model("m", 3 * MIB);
    control_plane.push("m", &[]);
    control_plane.wait("m", 1).succeeds();

    let _tight = sandbox.daemon_with(&control_plane, "tight", &["--limit", "1Mi"]);
    control_plane
        .wait("m", 2)
        .fails(1, &["only roomy has", "the limit of"]);
}

#[test]
fn neither_gc_nor_a_full_cache_takes_it_or_the_revision_before() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon_with(&control_plane, "n", &["--evict", "--limit", "12Mi"]);
    let pushed = [2, 3, 4].map(|mebibytes| {
        let model = sandbox.folder_with_model("m", mebibytes * MIB);
        (model, daemon.await_revision(&control_plane.push("m", &[])))
    });

    sandbox.model("o/large", 8 * MIB);
    control_plane.assign("large", "o/large", "default");
    control_plane.await_condition("large", "Stalled=True/NoSpace");
    control_plane.command(&["gc"]).succeeds();

    assert!(
        !fs::exists(&pushed[0].1).unwrap(),
        "only one replaced revision is kept"
    );
    for (model, folder) in &pushed[1..] {
        model.assert_in(folder);
    }
}

#[test]
fn a_former_group_keeps_it_until_two_nodes_of_the_new_one_have_it() {
    let sandbox = Sandbox::new();
    let mut control_plane = sandbox.control_plane();
    let old = sandbox.daemon(&control_plane, "old", "old");
    let model = sandbox.folder_with_model("m", 3 * MIB);
    let report = control_plane.push("m", &["--group", "old"]);
    let folder = old.await_revision(&report);

    control_plane.assign("m", "push://m", "new");
    control_plane.process.kill();
    control_plane.start_again();
    let first = sandbox.daemon(&control_plane, "first", "new");
    model.assert_in(first.await_revision(&report));
    control_plane.await_connected(2);
    control_plane.wait("m", 1).succeeds();
    eventually("gc has run", || {
        control_plane.command(&["gc"]).code == Some(0)
    });
    model.assert_in(&folder);

    let second = sandbox.daemon(&control_plane, "second", "new");
    model.assert_in(second.await_revision(&report));
    eventually("the old node has let go", || {
        old.lookup(json!({ "name": "m" }))["reason"] == "NotAssigned"
    });
}

#[test]
fn damage_is_repaired_from_a_peer_and_lost_manifests_come_back_from_a_node() {
    let sandbox = Sandbox::new();
    let mut control_plane = sandbox.control_plane();
    let daemons = ["a", "b"].map(|node| sandbox.daemon(&control_plane, node, "default"));
    let model = sandbox.folder_with_model("m", 5 * MIB);
    let report = control_plane.push("m", &[]);
    let folders = daemons
        .each_ref()
        .map(|daemon| daemon.await_revision(&report));

    control_plane.process.kill();
    sandbox.shell("rm state/assigned/*/*.pin.json state/assigned/*/*.seal.json");
    control_plane.start_again();
    control_plane.await_connected(2);
    flip_bit(
        format!("{}/model.safetensors", folders[0]).as_ref(),
        3 * MIB as u64,
    );
    control_plane.command(&["verify"]).fails(1, &[]);

    eventually("it is repaired", || {
        model
            .weights
            .is_in(format!("{}/model.safetensors", folders[0]).as_ref())
    });
}
