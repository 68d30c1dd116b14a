//! `modelcache push`, to a fleet without Kubernetes.

use std::{fs, os::unix::fs::symlink, path::Path};

use nix::sys::signal::Signal;

use crate::harness::*;

const SLOW: [&str; 2] = ["--origin-bandwidth", "4Mi"];
const RECEIVED: &str = r#"modelcache_received_bytes_total{source="origin"}"#;

fn sent(report: &Value) -> usize {
    report["sentBytes"].as_u64().unwrap() as usize
}

/// Starts a push to a slow node, and returns once a part of it has arrived.
fn begin_slow_push(sandbox: &Sandbox, control_plane: &Server) -> Process {
    let push = control_plane.begin_command(&["push", "m", "--name", "m"]);
    eventually("some pieces have arrived", || {
        resumable_bytes(sandbox.path("n")) >= 8 * MIB as u64
    });
    push
}

#[test]
fn a_folder_reaches_every_node_and_a_second_push_sends_only_what_changed() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let daemons = ["a", "b"].map(|node| sandbox.daemon(&control_plane, node, "g"));
    let model = sandbox.folder_with_model("m", 5 * MIB);
    sandbox.write("m/.git/config", "url = https://user:token@example.test");

    let first = control_plane.push("m", &["--group", "g"]);
    assert_eq!(sent(&first), 5 * MIB + model.config.size() as usize);
    control_plane.wait("m", 2).succeeds();
    let late = sandbox.daemon(&control_plane, "late", "g");
    for daemon in daemons.iter().chain([&late]) {
        model.assert_in(daemon.await_revision(&first));
    }
    let stored = control_plane.model("m");
    assert_eq!(stored["spec"]["source"], "push://m");
    assert_eq!(stored["status"]["verification"], "Verified");

    sandbox.write("m/notes.txt", "tuned");
    let second = control_plane.push("m", &[]);
    assert_eq!(sent(&second), "tuned".len());
    control_plane.wait("m", 3).succeeds();
    assert_eq!(
        control_plane.model("m")["status"]["revision"],
        second["revision"]
    );
    let folder = late.await_revision(&second);
    assert_eq!(late.hit(json!({ "source": "push://m" })), folder);
    assert_eq!(
        fs::read_to_string(Path::new(&folder).join("notes.txt")).unwrap(),
        "tuned"
    );

    let again = control_plane.push("m", &[]);
    assert_eq!((sent(&again), &again["revision"]), (0, &second["revision"]));
    assert!(sandbox.origin.requests().is_empty());
}

#[test]
fn a_pushed_model_rolls_back_and_outlasts_a_restart_and_a_refresh() {
    let sandbox = Sandbox::new();
    let mut control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.assign("m", "push://m", "default");
    let waiting = control_plane.await_condition("m", "Stalled=True/AwaitingUpload");
    assert_says(&waiting, &["modelcache push DIR --name m"]);

    let [first, second] = [MIB, 2 * MIB].map(|size| {
        let model = sandbox.folder_with_model("m", size);
        let report = control_plane.push("m", &[]);
        daemon.await_revision(&report);
        (model, report)
    });
    let mut spec =
        json!({ "source": "push://m", "nodeGroups": ["default"], "revision": first.1["revision"] });
    control_plane.assign_spec("m", spec.clone());
    first.0.assert_in(daemon.await_revision(&first.1));
    control_plane
        .command(&["push", "m", "--name", "m"])
        .fails(2, &["remove spec.revision"]);

    control_plane.process.kill();
    control_plane.start_again();
    spec["revision"] = json!("");
    control_plane.call(
        "ControlPlane/AssignModel",
        json!({ "name": "m", "spec": spec, "refresh": true }),
    );
    second.0.assert_in(daemon.await_revision(&second.1));
}

#[test]
fn an_interrupted_push_publishes_nothing_and_resumes() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon_with(&control_plane, "n", &SLOW);
    let model = sandbox.folder_with_model("m", 40 * MIB);

    let mut push = begin_slow_push(&sandbox, &control_plane);
    push.logged(" of 40.0 MiB, ");
    push.kill();
    assert_eq!(daemon.miss(json!({ "name": "m" })), "AwaitingUpload");
    assert_eq!(files_in(Path::new(&sandbox.path("n/models"))), [""; 0]);

    let report = control_plane.push("m", &[]);
    assert!(sent(&report) <= 32 * MIB + 100, "{report}");
    model.assert_in(daemon.await_revision(&report));
}

#[test]
fn a_push_outlasts_a_restart_of_the_daemon_and_of_the_control_plane() {
    let sandbox = Sandbox::new();
    let mut control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon_with(&control_plane, "n", &SLOW);
    let model = sandbox.folder_with_model("m", 40 * MIB);

    let mut push = begin_slow_push(&sandbox, &control_plane);
    daemon.process.kill();
    daemon.start_again();
    eventually("it goes on", || {
        resumable_bytes(sandbox.path("n")) >= 20 * MIB as u64
    });
    control_plane.process.kill();
    control_plane.start_again();

    model.assert_in(daemon.await_revision(&push.finish().succeeds().json()));
}

#[test]
fn a_folder_that_changes_meanwhile_is_refused_and_the_last_revision_stays() {
    type Change = fn(&Sandbox);
    let changes: [(&str, Change); 3] = [
        ("model.safetensors", |sandbox| {
            drop(sandbox.folder_with_model("m", 20 * MIB))
        }),
        ("added", |sandbox| drop(sandbox.write("m/added", "late"))),
        ("empty", |sandbox| {
            fs::remove_file(sandbox.path("m/empty")).unwrap()
        }),
    ];
    at_once(changes, |(name, change)| {
        let sandbox = Sandbox::new();
        let control_plane = sandbox.control_plane();
        let daemon = sandbox.daemon_with(&control_plane, "n", &SLOW);
        let earlier = sandbox.folder_with_model("m", MIB);
        let report = control_plane.push("m", &[]);

        sandbox.folder_with_model("m", 48 * MIB);
        let mut push = begin_slow_push(&sandbox, &control_plane);
        push.signal(Signal::SIGSTOP);
        change(&sandbox);
        push.signal(Signal::SIGCONT);

        let failed = push.finish().fails(1, &["has changed meanwhile"]);
        assert!(
            name == "model.safetensors" || failed.stderr.contains(name),
            "{failed:?}"
        );
        assert_eq!(
            control_plane.model("m")["status"]["targetRevision"],
            report["revision"]
        );
        earlier.assert_in(daemon.await_revision(&report));
    });
}

#[test]
fn links_and_special_files_are_named_before_anything_is_sent() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "default");
    sandbox.write("secret", "private");
    for (script, parts) in [
        ("ln -s ../secret m/bad", ["m/bad", "leaves the folder"]),
        ("ln -s .. m/bad", ["m/bad", "leaves the folder"]),
        ("ln -s absent m/bad", ["m/bad", "leads nowhere"]),
        ("ln -s bad m/bad", ["m/bad", "leads nowhere"]),
        ("ln -s . m/bad", ["m/bad", "a folder that it is in"]),
        ("mkfifo m/bad", ["m/bad", "no regular file"]),
        ("touch m/bad$'\\xff'", ["m/bad", "not UTF-8"]),
        ("touch m/bad$'\\n'", ["bad", "control character"]),
    ] {
        sandbox.shell(&format!("rm -rf m; mkdir m; echo a > m/a; {script}"));
        control_plane
            .command(&["push", "m", "--name", "m"])
            .fails(1, &parts);
    }
    control_plane
        .command(&["push", "absent", "--name", "m"])
        .fails(1, &["absent", "check the path"]);
    control_plane
        .command(&["push", "m", "--name", "m", "--include", "x"])
        .fails(1, &["no file to send"]);
    control_plane.refuses(
        "ControlPlane/GetModel",
        json!({ "name": "m" }),
        &["NotFound"],
    );

    sandbox.shell("rm -rf m; mkdir -p m/d; echo a > m/d/a; mkfifo m/pipe; ln -s .. m/out");
    symlink("d/a", sandbox.path("m/file")).unwrap();
    symlink("d", sandbox.path("m/folder")).unwrap();
    let report = control_plane.push("m", &["--exclude", "pipe", "--exclude", "out"]);
    assert_eq!(
        contents_of(daemon.await_revision(&report)),
        ["d/a=a", "file=a", "folder/a=a"]
    );
}

#[test]
fn a_push_past_the_namespaces_limit_is_refused_at_once() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon_with(&control_plane, "n", &["--per-namespace-limit", "8Mi"]);
    let earlier = sandbox.folder_with_model("m", 5 * MIB);
    let report = control_plane.push("m", &[]);
    daemon.await_revision(&report);
    let received = daemon.metric(RECEIVED);

    sandbox.folder_with_model("m", 4 * MIB);
    let refused = control_plane.command(&["push", "m", "--name", "m"]);
    refused.fails(
        1,
        &["the limit of namespace default", "remove one of its models"],
    );
    assert_eq!(daemon.metric(RECEIVED), received);
    earlier.assert_in(daemon.await_revision(&report));
    control_plane.push("m", &["-n", "other"]);
}

#[test]
fn a_wrong_destination_is_explained() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let _daemon = sandbox.daemon(&control_plane, "n", "g");
    sandbox.folder_with_model("m", MIB);
    sandbox.model("o/hub", MIB);
    control_plane.assign("hub", "o/hub", "g");

    let push = |more: &[&str]| control_plane.command(&[&["push", "m"], more].concat());
    push(&["--name", "hub"]).fails(2, &["the source of default/hub is hf://o/hub"]);
    push(&["--name", "a", "--group", "typo"]).fails(1, &["no daemon of typo"]);
    push(&["--name", "b", "--group", "g", "--node", "x"]).fails(2, &["x is no live node"]);
    let spec = json!({ "source": "pvc://claim/m", "nodeGroups": ["g"] });
    control_plane.refuses(
        "ControlPlane/AssignModel",
        json!({ "name": "v", "spec": spec }),
        &["needs Kubernetes", "push"],
    );
}

#[test]
fn a_push_gives_up_on_a_daemon_that_it_cannot_reach() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let _daemon = sandbox.daemon_with(&control_plane, "n", &["--advertise", "127.0.0.1:1"]);
    sandbox.folder_with_model("m", MIB);

    control_plane
        .command(&["push", "m", "--name", "m"])
        .fails(1, &["trying again", "the daemon of n", "127.0.0.1:1"]);
}

#[test]
fn serve_takes_a_push_only_with_its_token() {
    let sandbox = Sandbox::new();
    let token = sandbox.write("token", "a-long-enough-secret-token");
    let server = sandbox.server(&["serve", "--token-file", &token]);
    let model = sandbox.folder_with_model("m", MIB);

    server
        .command(&["push", "m", "--name", "m"])
        .fails(1, &["refuses the call"]);
    server.push("m", &["--token-file", &token]);
    server
        .command(&["wait", "m", "--token-file", &token])
        .succeeds();
    model.assert_in(sandbox.cache().join("models/default/m/current"));
}
