//! Corrupt files, and the tools that find, repair and explain faults: the scrub, `verify` and
//! `doctor`.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use crate::harness::*;

const WEIGHTS: &str = "model.safetensors";
const PIECE: u64 = 2 << 20;

#[test]
fn a_scrub_finds_a_flipped_bit_and_only_that_piece_is_fetched_from_a_peer() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    let control_plane = sandbox.control_plane();
    let _peer = sandbox.daemon(&control_plane, "peer", "default");
    let daemon = sandbox.daemon_with(&control_plane, "n", &["--scrub-every", "200ms"]);
    control_plane.cache("m", 2);
    control_plane.assign("twin", "o/m", "default");
    control_plane.wait("twin", 2).succeeds();
    let folders = ["m", "twin"].map(|name| PathBuf::from(daemon.hit(json!({ "name": name }))));
    let received = || {
        ["peer", "origin"].map(|it| {
            daemon.metric(&format!(
                "modelcache_received_bytes_total{{source=\"{it}\"}}"
            ))
        })
    };
    let before = received();
    let reader = fs::File::open(folders[0].join(WEIGHTS)).unwrap();

    flip_bit(&folders[0].join(WEIGHTS), 5 << 20);
    eventually("both models are repaired", || {
        folders
            .iter()
            .all(|it| model.weights.is_in(&it.join(WEIGHTS)))
    });
    assert_eq!(received(), [before[0] + PIECE, before[1]]);
    assert!(daemon.metric("modelcache_failed_checks_total{found_by=\"scrub\"}") >= 1);
    let seen_by_reader = format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&reader));
    assert!(
        !model.weights.is_in(seen_by_reader.as_ref()),
        "the published file itself was written to"
    );
}

#[test]
fn a_scrub_keeps_to_its_rate() {
    let sandbox = Sandbox::new();
    let _ = sandbox.model("o/m", 9 * MIB);
    let control_plane = sandbox.control_plane();
    let started = std::time::Instant::now();
    let daemon = sandbox.daemon_with(
        &control_plane,
        "n",
        &["--scrub-every", "10ms", "--scrub-rate", "2Mi"],
    );
    control_plane.cache("m", 1);
    eventually("it has read four pieces", || {
        daemon.metric("modelcache_scrubbed_bytes_total") >= 4 * PIECE
    });
    assert!(started.elapsed().as_secs() >= 3);
}

/// Hedges may add 4% of the whole file, which is less than 1 MiB here.
#[track_caller]
fn assert_sent_since(sandbox: &Sandbox, before: u64, wanted: u64) {
    let sent = sandbox.origin.bytes_sent() - before;
    assert!((wanted..wanted + MIB as u64).contains(&sent), "{sent}");
}

#[test]
fn verify_names_damaged_files_stops_their_hits_and_repairs_them_by_the_piece() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    let serve = sandbox.server(&["serve", "--retry-for", "1s"]);
    serve.cache("m", 1);
    let verify = |more: &[&str]| {
        sandbox.run(&[&["verify", "--control-plane", &serve.address], more].concat())
    };
    assert_says(&verify(&[]).succeeds().stdout, &["9.0 MiB", "Whole"]);
    verify(&["absent"]).fails(1, &["no copy of absent"]);

    let folder = PathBuf::from(serve.hit(json!({ "name": "m" })));
    let sent = sandbox.origin.bytes_sent();
    [0, 8 << 20]
        .into_iter()
        .for_each(|offset| flip_bit(&folder.join(WEIGHTS), offset));
    assert_says(
        &verify(&["m", "--repair"]).succeeds().stdout,
        &["Repaired: model.safetensors"],
    );
    assert_sent_since(&sandbox, sent, PIECE + MIB as u64);
    model.assert_in(serve.hit(json!({ "name": "m" })));

    // A damaged piece table does not make its file count as damaged.
    flip_bit(
        &sandbox.cache().join("pieces").join(model.weights.sha256()),
        40,
    );
    assert_says(&verify(&[]).succeeds().stdout, &["Whole"]);
    sandbox.origin.set_down(true);
    flip_bit(&folder.join("config.json"), 1);
    assert_says(
        &verify(&["--repair"]).fails(1, &[]).stdout,
        &["Damaged: config.json, sub/config.json; not repaired"],
    );
    serve.miss(json!({ "name": "m" }));
    assert_says(&verify(&[]).fails(1, &[]).stdout, &["Damaged: config.json"]);
    sandbox.origin.set_down(false);
    model.assert_in(serve.ensure(json!({ "name": "m" })));
}

#[test]
fn verify_of_a_folder_repairs_from_the_pulled_commit() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 8 * MIB);
    let folder = sandbox.pull("o/m");
    sandbox.model("o/m", MIB);
    let run = |args: &[&str]| sandbox.run(&[args, &["--cache-dir", ".cache/modelcache"]].concat());
    run(&["verify"]).succeeds();
    flip_bit(&folder.join(WEIGHTS), (8 << 20) - 1);
    let report = run(&["verify", "-o", "json"]).fails(1, &[]).json();
    assert_eq!(
        report["nodes"][0]["models"][0]["damagedFiles"],
        json!([WEIGHTS])
    );
    run(&["lookup", "o/m"]).fails(1, &["Damaged"]);
    let sent = sandbox.origin.bytes_sent();
    run(&["verify", "--repair"]).succeeds();
    assert_sent_since(&sandbox, sent, PIECE);
    model.assert_in(run(&["lookup", "o/m"]).folder());
}

#[test]
fn doctor_gives_each_failure_its_remedy_and_wait_shows_each_node() {
    let sandbox = Sandbox::new();
    let _ = sandbox.model("o/m", 5 * MIB);
    let control_plane = sandbox.control_plane();
    let a = sandbox.daemon(&control_plane, "a", "default");
    let mut b = sandbox.daemon(&control_plane, "b", "default");
    let hold = sandbox.origin.hold(WEIGHTS, PIECE);
    control_plane.assign("m", "o/m", "default");
    let mut wait = sandbox.spawn(&[
        "wait",
        "m",
        "--nodes",
        "2",
        "--control-plane",
        &control_plane.address,
    ]);
    ["a: ", "b: "]
        .iter()
        .for_each(|node| assert_says(&wait.logged(node), &["of 5.0 MiB"]));
    drop(hold);
    wait.finish().succeeds();

    let doctor = || sandbox.run(&["doctor", "--control-plane", &control_plane.address]);
    assert_says(
        &doctor().succeeds().stdout,
        &[
            "it can read http",
            "it reaches b",
            "it reaches a",
            "any user may read",
            "it can write",
        ],
    );
    let _hidden = sandbox.daemon_with(
        &control_plane,
        "hidden",
        &["--group", "other", "--advertise", "127.0.0.1:1"],
    );
    fs::set_permissions(
        PathBuf::from(a.hit(json!({ "name": "m" }))).join("sub"),
        fs::Permissions::from_mode(0o700),
    )
    .unwrap();
    sandbox.origin.set_down(true);
    b.process.kill();
    let remedies = [
        "chmod o+rX",
        "check the origin",
        "let the daemons reach each other's port",
        "its daemon is not connected",
    ];
    assert_says(&doctor().fails(1, &[]).stdout, &remedies);
    assert_says(
        &sandbox
            .run(&["doctor", "--control-plane", "127.0.0.1:1"])
            .fails(1, &[])
            .stdout,
        &["check that it runs"],
    );
}

#[test]
fn a_file_that_has_rotted_in_a_former_cache_is_not_moved() {
    let sandbox = Sandbox::new();
    let [intact, rotten] = [("o/intact", 0), ("o/rotten", 1)].map(|(repo, more)| {
        let model = sandbox.model(repo, 2 * MIB + more);
        sandbox
            .run(&["pull", repo, "--cache-dir", "former"])
            .succeeds();
        model
    });
    let blob = format!("former/blobs/{}", rotten.weights.sha256());
    sandbox.shell(&format!(
        "touch -r {blob} date; chmod u+w {blob}
         printf rotten | dd of={blob} bs=1 seek=999 conv=notrunc 2>&1; touch -r date {blob}"
    ));

    let present = sandbox.cache().display().to_string();
    let control_plane = sandbox.control_plane();
    let _daemon = sandbox.server(&["daemon", "--control-plane", &control_plane.address]);
    eventually("it has its assignments", || {
        sandbox.cache().join("desired.json").exists()
    });
    let ran = sandbox
        .run(&["adopt", &present, "--from", "former", "--keep-free", "1Mi"])
        .succeeds();
    assert_says(&ran.stderr, &["is damaged"]);
    let sent = sandbox.origin.bytes_sent();
    intact.assert_in(sandbox.pull("o/intact"));
    assert_eq!(sandbox.origin.bytes_sent(), sent);
    rotten.assert_in(sandbox.pull("o/rotten"));
}
