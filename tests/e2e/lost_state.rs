//! A standalone control plane whose state is empty, restored, damaged or lost while it runs.

use std::fs;

use crate::harness::*;

fn by_name(name: &str) -> Value {
    json!({ "name": name })
}

fn await_unknown_copies(control_plane: &Server, count: u64) {
    eventually(&format!("{count} copies are unknown"), || {
        control_plane.metric("modelcache_unknown_copies") == count
    });
}

#[test]
fn an_empty_state_ends_no_hit_until_an_admin_accepts_it() {
    let sandbox = Sandbox::new();
    let kept = sandbox.model("o/kept", MIB);
    let dropped = sandbox.model("o/dropped", MIB + 1);
    let mut control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon_with(&control_plane, "n", &["--evict"]);
    control_plane.cache("kept", 1);
    control_plane.cache("dropped", 1);
    let admin = |command: &str, address: &str| sandbox.run(&[command, "--control-plane", address]);

    control_plane.process.kill();
    fs::remove_dir_all(sandbox.path("state")).unwrap();
    control_plane.start_again();
    await_unknown_copies(&control_plane, 2);
    admin("gc", &control_plane.address).succeeds();
    dropped.assert_in(daemon.hit(by_name("dropped")));
    let doctor = admin("doctor", &control_plane.address).fails(1, &[]);
    assert_says(&doctor.stdout, &["default/dropped", "accept-state"]);

    let sent = sandbox.origin.bytes_sent_of("model.safetensors");
    control_plane.cache("kept", 1);
    assert_eq!(sandbox.origin.bytes_sent_of("model.safetensors"), sent);
    await_unknown_copies(&control_plane, 1);
    dropped.assert_in(daemon.hit(by_name("dropped")));

    let accepted = admin("accept-state", &control_plane.address).succeeds();
    assert_says(&accepted.stdout, &["default/dropped"]);
    eventually("it is dropped", || {
        daemon.lookup(by_name("dropped"))["hit"] == false
    });
    kept.assert_in(daemon.hit(by_name("kept")));
    await_unknown_copies(&control_plane, 0);
}

#[test]
fn a_model_that_was_unassigned_while_its_node_was_away_is_no_lost_state() {
    let sandbox = Sandbox::new();
    sandbox.model("o/m", MIB);
    let mut control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.cache("m", 1);

    daemon.process.terminate();
    control_plane.unassign("m");
    control_plane.process.kill();
    control_plane.start_again();
    daemon.start_again();
    eventually("the node has dropped it", || {
        daemon.lookup(by_name("m"))["reason"] == "NotAssigned"
    });
    assert_eq!(control_plane.metric("modelcache_unknown_copies"), 0);
}

#[test]
fn a_state_that_is_restored_after_the_clock_was_ahead_locks_out_no_daemon() {
    let sandbox = Sandbox::new();
    let models = ["old", "newer", "newest"]
        .map(|name| sandbox.model(&format!("o/{name}"), MIB + name.len()));
    let mut control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.cache("old", 1);
    control_plane.process.terminate();
    sandbox.shell("cp -a state backup");

    // A clock that is ahead shows only in the epoch.
    let header_path = sandbox.path("state/state.json");
    let mut header: Value = serde_json::from_slice(&fs::read(&header_path).unwrap()).unwrap();
    header["epoch"] = (header["epoch"].as_u64().unwrap() * 2).into();
    fs::write(&header_path, header.to_string()).unwrap();
    control_plane.start_again();
    control_plane.cache("newer", 1);

    control_plane.process.kill();
    sandbox.shell("rm -r state && mv backup state");
    control_plane.start_again();
    control_plane.cache("newest", 1);
    await_unknown_copies(&control_plane, 1);
    for (name, model) in ["old", "newer", "newest"].iter().zip(&models) {
        model.assert_in(daemon.hit(by_name(name)));
    }
}

#[test]
fn what_the_state_loses_while_it_runs_comes_back_without_the_origin() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let mut control_plane = sandbox.control_plane();
    let _daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.cache("m", 1);
    let stored = || sandbox.shell("find state -name '*.json' | sort");
    let complete = eventually_some("the node is stored", || {
        Some(stored()).filter(|it| it.contains("nodes.json"))
    });
    sandbox.origin.set_down(true);

    for lost in ["state/assigned/*/*", "state/assigned", "state/*.json"] {
        sandbox.shell(&format!("rm -r {lost}"));
        eventually(&format!("{lost} is back"), || stored() == complete);
    }

    control_plane.process.kill();
    control_plane.start_again();
    let late = sandbox.daemon(&control_plane, "late", "default");
    model.assert_in(late.ensure(by_name("m")));
}

#[test]
fn a_damaged_pin_or_seal_is_taken_from_a_node() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let mut control_plane = sandbox.control_plane();
    let _daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.cache("m", 1);
    control_plane.process.terminate();
    sandbox.origin.set_down(true);

    let damaged = sandbox.shell(
        "find state/assigned -type f ! -name model.json ! -name status.json -print -exec truncate -s 20 {} +",
    );
    assert_eq!(damaged.lines().count(), 2, "{damaged}");
    control_plane.start_again();
    let late = sandbox.daemon(&control_plane, "late", "default");
    model.assert_in(late.ensure(by_name("m")));
}

#[test]
fn a_spec_that_is_damaged_while_it_is_stopped_ends_no_hit() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let mut control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.cache("m", 1);
    control_plane.process.terminate();

    sandbox.shell("truncate -s 1 state/state.json state/assigned/*/model.json");
    control_plane.start_again();
    await_unknown_copies(&control_plane, 1);
    assert_says(&control_plane.process.stderr(), &["model.json", "damaged"]);
    model.assert_in(daemon.hit(by_name("m")));

    control_plane.cache("m", 1);
    await_unknown_copies(&control_plane, 0);
}
