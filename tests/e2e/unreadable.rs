//! An item that cannot be parsed, in a message or in the stored state, stops no other model and
//! changes no weights.

use std::fs;

use crate::harness::*;

const SKIPPED: &str = "modelcache_skipped_items_total";

#[test]
fn each_half_skips_and_reports_one_bad_item_of_a_message() {
    for towards in [Towards::Caller, Towards::Target] {
        let sandbox = Sandbox::new();
        sandbox.model("o/a", MIB);
        let good = sandbox.model("o/good", 2 * MIB);
        let control_plane = sandbox.control_plane();
        control_plane.assign("garbled", "o/a", "default");
        control_plane.assign("good", "o/good", "default");
        let wire = Wire::to(&control_plane.address);
        wire.garble(towards, "garbled");
        let daemon = sandbox.daemon_at(&wire.address, "n", &[]);

        control_plane.wait("good", 1).succeeds();
        good.assert_in(daemon.hit(json!({ "name": "good" })));
        let reader = if towards == Towards::Caller {
            &daemon
        } else {
            &control_plane
        };
        eventually("it is reported", || {
            reader.metric(SKIPPED) > 0 && reader.process.stderr().contains("g/rbled")
        });
        assert_eq!(daemon.process.stderr().matches("connected to").count(), 1);
    }
}

#[test]
fn a_daemon_that_cannot_read_an_assignment_keeps_what_it_has_of_that_model() {
    let sandbox = Sandbox::new();
    let kept = sandbox.model("o/kept", MIB);
    sandbox.model("o/next", 2 * MIB);
    let control_plane = sandbox.control_plane();
    let wire = Wire::to(&control_plane.address);
    let mut daemon = sandbox.daemon_at(&wire.address, "n", &[]);
    control_plane.cache("kept", 1);

    wire.garble(
        Towards::Caller,
        text(&control_plane.model("kept")["status"]["revision"]),
    );
    daemon.process.terminate().succeeds();
    daemon.start_again();
    assert_says(
        &daemon.process.logged("skipping"),
        &["default/kept", "run the same release"],
    );
    control_plane.cache("next", 1);
    assert_says(
        &sandbox
            .run(&["gc", "--control-plane", &control_plane.address])
            .succeeds()
            .stdout,
        &["freed 0 B"],
    );
    kept.assert_in(daemon.hit(json!({ "name": "kept" })));
}

#[test]
fn a_stored_rollout_that_does_not_parse_stalls_its_model_and_is_left_alone() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let mut control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.cache("m", 1);
    control_plane.process.terminate().succeeds();
    let path = crate::upgrades::stored_status(&sandbox);
    let whole = fs::read_to_string(&path).unwrap();
    let of_later_release = whole.replace("\"Verified\"", "\"Signed\"");
    fs::write(&path, &of_later_release).unwrap();
    sandbox.model("o/m", 2 * MIB);

    control_plane.start_again();
    assert_says(
        &control_plane.await_condition("m", "Stalled=True/RolloutUnreadable"),
        &["status.json", "Signed"],
    );
    let refresh = json!({
        "name": "m",
        "refresh": true,
        "spec": { "source": "o/m", "nodeGroups": ["default"] },
    });
    control_plane.refuses(
        "ControlPlane/AssignModel",
        refresh,
        &["FailedPrecondition", "left as it is"],
    );
    sandbox.model("o/other", 3 * MIB);
    control_plane.cache("other", 1);
    assert_says(
        &sandbox
            .run(&["gc", "--control-plane", &control_plane.address])
            .succeeds()
            .stdout,
        &["freed 0 B"],
    );
    model.assert_in(daemon.hit(json!({ "name": "m" })));
    control_plane.process.terminate().succeeds();
    assert_eq!(fs::read_to_string(&path).unwrap(), of_later_release);

    fs::write(&path, whole).unwrap();
    let requests = sandbox.origin.requests().len();
    control_plane.start_again();
    control_plane.await_connected(1);
    control_plane.wait("m", 1).succeeds();
    model.assert_in(daemon.hit(json!({ "name": "m" })));
    assert_eq!(sandbox.origin.requests().len(), requests);
}
