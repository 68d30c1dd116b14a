//! A control plane with several daemons, through a model's life.

use std::{fs, path::Path};

use nix::sys::signal::Signal;

use crate::harness::*;

const WEIGHTS: &str = "model.safetensors";

#[test]
fn a_model_is_ready_only_when_its_whole_group_has_it() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let control_plane = sandbox.control_plane();
    let a = sandbox.daemon(&control_plane, "a", "g");
    let b = sandbox.daemon(&control_plane, "b", "g");
    let other = sandbox.daemon(&control_plane, "c", "h");
    let hold = sandbox.origin.hold(WEIGHTS, 2 * MIB as u64);
    let assigned = control_plane.assign("m", "o/m", "g");
    assert_says(
        &condition(&assigned, "Resolved=True/Resolved").unwrap(),
        &[&model.commit],
    );
    assert!(
        condition(&assigned, "Ready=False/Fetching").is_some(),
        "{assigned}"
    );
    eventually("progress shows", || {
        control_plane.model("m")["status"]["slowestBytesDone"] != "0"
    });
    assert_eq!(a.miss(json!({ "name": "m" })), "Fetching");
    assert_eq!(
        fs::read_dir(sandbox.path("a/models/default/m"))
            .unwrap()
            .count(),
        0
    );
    sandbox
        .run(&[
            "wait",
            "m",
            "--control-plane",
            &control_plane.address,
            "--timeout",
            "2s",
        ])
        .fails(1, &["on 0 of 2 nodes"]);

    drop(hold);
    control_plane.wait("m", 2).succeeds();
    [&a, &b]
        .iter()
        .for_each(|daemon| model.assert_in(daemon.hit(json!({ "source": "o/m" }))));
    model.assert_in(sandbox.path("b/models/default/m/current"));
    assert_eq!(other.miss(json!({ "source": "o/m" })), "NotAssigned");
    let nodes = control_plane.call("ControlPlane/ListNodes", json!({}))["nodes"].clone();
    let states = [0, 1, 2].map(|node| {
        (
            text(&nodes[node]["name"]),
            text(&nodes[node]["models"][0]["state"]),
        )
    });
    assert_eq!(states, [("a", "Ready"), ("b", "Ready"), ("c", "")]);
}

#[test]
fn a_late_node_gets_the_pinned_commit_and_only_a_refresh_moves_it() {
    let sandbox = Sandbox::new();
    let old = sandbox.model("o/m", 3 * MIB);
    let mut control_plane = sandbox.control_plane();
    assert!(
        condition(
            &control_plane.assign("m", "o/m", "g"),
            "Ready=True/ScaledToZero"
        )
        .is_some()
    );
    let new = sandbox.model("o/m", 4 * MIB);
    control_plane.process.kill();
    control_plane.start_again();
    assert_eq!(
        control_plane.assign("m", " hf://o/m@main", "g")["generation"],
        "1"
    );
    let daemon = sandbox.daemon(&control_plane, "a", "g");
    control_plane.wait("m", 1).succeeds();
    let old_folder = daemon.hit(json!({ "name": "m" }));
    old.assert_in(&old_folder);

    let hold = sandbox.origin.hold(WEIGHTS, MIB as u64);
    let refresh =
        json!({ "name": "m", "refresh": true, "spec": { "source": "o/m", "nodeGroups": ["g"] } });
    let status = control_plane.call("ControlPlane/AssignModel", refresh)["model"]["status"].clone();
    assert_ne!(status["revision"], status["targetRevision"]);
    eventually("the new revision is under way", || hold.waiting() > 0);
    assert_eq!(daemon.hit(json!({ "name": "m" })), old_folder);
    old.assert_in(sandbox.path("a/models/default/m/current"));

    drop(hold);
    control_plane.wait("m", 1).succeeds();
    eventually("current moves", || {
        new.weights.is_in(
            sandbox
                .path(&format!("a/models/default/m/current/{WEIGHTS}"))
                .as_ref(),
        )
    });
    eventually("lookups move", || {
        daemon.hit(json!({ "name": "m" })) != old_folder
    });
    new.assert_in(daemon.hit(json!({ "name": "m" })));
    old.assert_in(old_folder);
}

#[test]
fn a_failure_shows_with_its_node_and_clears_by_itself() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "a", "g");
    sandbox.origin.inject(Fault::FlipBit(7).on(WEIGHTS));
    control_plane.assign("m", "o/m", "g");
    control_plane
        .wait("m", 1)
        .fails(1, &["on a", WEIGHTS, model.weights.sha256()]);
    control_plane.await_condition("m", "Stalled=True/DigestMismatch");
    assert_eq!(daemon.miss(json!({ "name": "m" })), "DigestMismatch");
    daemon.refuses(
        "NodeCache/Ensure",
        json!({ "name": "m" }),
        &["DataLoss", model.weights.sha256()],
    );

    sandbox.origin.clear_faults();
    control_plane.await_condition("m", "Ready=True/Cached");
    model.assert_in(daemon.hit(json!({ "name": "m" })));
}

#[test]
fn a_typo_shows_at_once_and_leaves_the_old_revision_serving() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let serve = sandbox.server(&["serve"]);
    serve.assign("m", "o/m", "default");
    serve.wait("m", 1).succeeds();
    assert_says(
        &condition(
            &serve.assign("m", "o/typo", "default"),
            "Stalled=True/SourceNotFound",
        )
        .unwrap(),
        &["o/typo"],
    );
    serve.wait("m", 1).fails(1, &["no such repository"]);
    model.assert_in(serve.hit(json!({ "name": "m" })));

    let created = sandbox.model("o/typo", 2 * MIB);
    serve.await_condition("m", "Ready=True/Cached");
    eventually("it serves", || {
        created
            .weights
            .is_in(&Path::new(&serve.hit(json!({ "name": "m" }))).join(WEIGHTS))
    });
}

#[test]
fn the_first_reader_seals_a_source_that_has_no_digest() {
    let sandbox = Sandbox::new();
    let content = Content::noise(1, 3 * MIB);
    let url = sandbox.origin.put("w.bin", &content);
    let control_plane = sandbox.control_plane();
    let mut first = sandbox.daemon(&control_plane, "a", "g");
    assert_eq!(
        control_plane.assign("m", &url, "g")["status"]["verification"],
        "Recorded"
    );
    control_plane.wait("m", 1).succeeds();
    first.process.kill();

    sandbox.origin.inject(Fault::FlipBit(7).on("w.bin"));
    let mut second = sandbox.daemon(&control_plane, "b", "g");
    assert_says(
        &control_plane.await_condition("m", "Degraded=True/DigestMismatch"),
        &["on b", content.sha256()],
    );
    assert_eq!(second.miss(json!({ "name": "m" })), "DigestMismatch");
    sandbox.origin.clear_faults();
    assert!(content.is_in(&Path::new(&second.ensure(json!({ "name": "m" }))).join("w.bin")));

    second.process.kill();
    sandbox.origin.put("w.bin", &Content::noise(2, 3 * MIB));
    let _third = sandbox.daemon(&control_plane, "c", "g");
    assert_says(
        &control_plane.await_condition("m", "Degraded=True/SourceChanged"),
        &["on c", "refresh"],
    );
}

#[test]
fn a_node_that_loses_the_race_to_seal_takes_the_winners_bytes() {
    let sandbox = Sandbox::new();
    let content = Content::noise(1, 4 * MIB);
    let url = sandbox.origin.put("w.bin", &content);
    let control_plane = sandbox.control_plane();
    // No peer can reach this node, so the other node reads the origin too.
    let mut loser = sandbox.daemon_with(
        &control_plane,
        "a",
        &["--group", "g", "--advertise", "127.0.0.1:1"],
    );
    sandbox
        .origin
        .inject(Fault::FlipBit(7).on("w.bin").times(1));
    let hold = sandbox.origin.hold("w.bin", 3 * MIB as u64);
    control_plane.assign("m", &url, "g");
    eventually("it has a wrong piece", || hold.waiting() > 0);
    loser.process.signal(Signal::SIGSTOP);
    drop(hold);
    sandbox
        .daemon(&control_plane, "b", "g")
        .ensure(json!({ "name": "m" }));
    loser.process.signal(Signal::SIGCONT);
    assert!(content.is_in(&Path::new(&loser.ensure(json!({ "name": "m" }))).join("w.bin")));
}

#[test]
fn a_source_that_changes_before_anyone_has_it_is_resolved_again() {
    let sandbox = Sandbox::new();
    let url = sandbox.origin.put("w.bin", &Content::noise(1, 3 * MIB));
    let control_plane = sandbox.control_plane();
    control_plane.assign("m", &url, "g");
    let new = Content::noise(2, 3 * MIB);
    sandbox.origin.put("w.bin", &new);
    let daemon = sandbox.daemon(&control_plane, "a", "g");
    assert!(new.is_in(&Path::new(&daemon.ensure(json!({ "name": "m" }))).join("w.bin")));
}

#[test]
fn unassigning_keeps_the_files_and_a_reused_name_never_shows_them() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let other = sandbox.model("o/other", 2 * MIB);
    let mut serve = sandbox.server(&["serve"]);
    serve.assign("m", "o/m", "default");
    let folder = serve.ensure(json!({ "name": "m" }));
    let unassign = |serve: &Server| {
        serve.call("ControlPlane/UnassignModel", json!({ "name": "m" }))["existed"].clone()
    };
    assert_eq!([unassign(&serve), unassign(&serve)], [true, false]);
    eventually("it is a miss", || {
        serve.lookup(json!({ "name": "m" }))["reason"] == "NotAssigned"
    });
    model.assert_in(folder);
    serve.process.kill();
    serve.start_again();
    serve.refuses(
        "ControlPlane/GetModel",
        json!({ "name": "m" }),
        &["NotFound", "default/m"],
    );

    let hold = sandbox.origin.hold(WEIGHTS, 0);
    serve.assign("m", "o/other", "default");
    eventually("the other is under way", || hold.waiting() > 0);
    assert!(!fs::exists(sandbox.cache().join("models/default/m/current")).unwrap());
    drop(hold);
    other.assert_in(serve.ensure(json!({ "name": "m" })));
}

#[test]
fn a_node_that_returns_empty_inherits_nothing_and_one_that_stays_away_is_forgotten() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let control_plane = sandbox.server(&[
        "controlplane",
        "--state-dir",
        "state",
        "--node-timeout",
        "3s",
    ]);
    let unreachable = ["--group", "g", "--advertise", "127.0.0.1:1"];
    let _a = sandbox.daemon_with(&control_plane, "a", &unreachable);
    let mut b = sandbox.daemon_with(&control_plane, "b", &unreachable);
    control_plane.assign("m", "o/m", "g");
    control_plane.wait("m", 2).succeeds();
    let nodes = || control_plane.model("m")["status"]["nodes"].clone();

    b.process.kill();
    fs::remove_dir_all(sandbox.path("b")).unwrap();
    let hold = sandbox.origin.hold(WEIGHTS, 0);
    b.start_again();
    eventually("it counts as lacking", || {
        nodes() == json!({ "ready": 1, "desired": 2 })
    });
    drop(hold);
    model.assert_in(b.ensure(json!({ "name": "m" })));

    b.process.kill();
    eventually("it is forgotten", || {
        nodes() == json!({ "ready": 1, "desired": 1 })
    });
}

#[test]
fn a_second_daemon_under_one_name_is_told_so() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let mut first = sandbox.daemon(&control_plane, "a", "g");
    let mut second = sandbox.server(&[
        "daemon",
        "--control-plane",
        &control_plane.address,
        "--node",
        "a",
        "--group",
        "g",
    ]);
    second
        .process
        .logged("another daemon is connected as node a");
    first.process.terminate().succeeds();
    second.process.logged("connected to the control plane");
}

#[test]
fn models_whose_origins_hang_hold_up_no_other() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 30 * MIB);
    let serve = sandbox.server(&["serve", "--stall-timeout", "1h"]);
    let hold = sandbox.origin.hold("stuck", 0);
    for (seed, name) in (0..).zip(["stuck0", "stuck1", "stuck2"]) {
        serve.assign(
            name,
            &sandbox.origin.put(name, &Content::noise(seed, 110 * MIB)),
            "default",
        );
    }
    eventually("each hangs on several ranges", || hold.waiting() >= 12);
    model.assert_in(serve.ensure(json!({ "source": "o/m" })));
}

#[test]
fn ensure_tries_again_at_once_and_takes_a_new_password() {
    let sandbox = Sandbox::new();
    let serve = sandbox.server(&["serve"]);
    serve.assign("m", "o/m", "default");
    serve.refuses(
        "NodeCache/Ensure",
        json!({ "name": "m" }),
        &["no such repository"],
    );
    let asked = |what: &str| {
        sandbox
            .origin
            .requests()
            .iter()
            .filter(|seen| seen.path.contains(what))
            .count()
    };
    assert!(asked("/revision/") >= 2);
    sandbox
        .model("o/m", MIB)
        .assert_in(serve.ensure(json!({ "name": "m" })));

    let url = sandbox.origin.put("w.bin", &Content::noise(1, 99));
    let with =
        |password: &str| json!({ "source": url.replace("://", &format!("://me:{password}@")) });
    // The header is that of the login me:new.
    sandbox.origin.inject(
        Fault::status(401)
            .on("w.bin")
            .unless_authorized("Basic bWU6bmV3"),
    );
    serve.refuses("NodeCache/Ensure", with("old"), &["PermissionDenied"]);
    assert!(Content::noise(1, 99).is_in(&Path::new(&serve.ensure(with("new"))).join("w.bin")));
}

#[test]
fn a_source_as_it_is_shown_can_be_looked_up_and_never_replaces_the_real_one() {
    let sandbox = Sandbox::new();
    let serve = sandbox.server(&["serve"]);
    let url = sandbox.origin.put("w.bin", &Content::noise(1, 99)) + "?signature=1";
    let shown = serve.assign("m", &url, "default")["spec"].clone();
    assert_eq!(
        serve.ensure(json!({ "source": shown["source"] })),
        serve.hit(json!({ "source": url }))
    );
    serve.refuses(
        "ControlPlane/AssignModel",
        json!({ "name": "m", "spec": shown }),
        &["give the real URL"],
    );
}

#[test]
fn lost_manifests_are_made_good_from_the_recorded_commit() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let mut control_plane = sandbox.control_plane();
    let mut first = sandbox.daemon(&control_plane, "a", "g");
    control_plane.assign("m", "o/m", "g");
    control_plane.wait("m", 1).succeeds();
    first.process.kill();
    control_plane.process.terminate();
    let stored = files_in(sandbox.path("state").as_ref());
    let manifests = stored
        .iter()
        .filter(|name| name.ends_with(".pin.json") || name.ends_with(".seal.json"));
    assert_eq!(
        manifests
            .map(|name| fs::remove_file(sandbox.path(&format!("state/{name}"))).unwrap())
            .count(),
        2
    );
    sandbox.model("o/m", 2 * MIB);
    control_plane.start_again();
    model.assert_in(
        sandbox
            .daemon(&control_plane, "b", "g")
            .ensure(json!({ "name": "m" })),
    );
}
