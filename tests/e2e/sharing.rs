//! What is asked for many times is fetched and stored once.

use std::{os::unix::fs::MetadataExt, path::Path};

use crate::{
    harness::*,
    peers::{FROM_ORIGIN, FROM_PEERS},
};

const WEIGHTS: &str = "model.safetensors";

fn inode(folder: impl AsRef<Path>, name: &str) -> u64 {
    folder.as_ref().join(name).metadata().unwrap().ino()
}

/// `fetched` is modelcache's own count, which leaves out hedges and so is exact. The origin's is
/// not: held ranges are hedged beyond the usual 4%, so any of them may have been sent twice.
#[track_caller]
fn assert_no_second_copy(sandbox: &Sandbox, model: &Model, fetched: u64) {
    assert_eq!(fetched, model.weights.size() + model.config.size());
    let sent = sandbox.origin.bytes_sent_of(WEIGHTS);
    assert_eq!(sent / model.weights.size(), 1, "{sent} bytes were sent");
}

#[test]
fn twenty_callers_share_one_transfer_that_outlives_them() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "a", "g");
    let hold = sandbox.origin.hold(WEIGHTS, MIB as u64);
    let ask = || daemon.begin("NodeCache/Ensure", json!({ "source": "o/m" }));
    let mut callers: Vec<_> = (0..20).map(|_| ask()).collect();
    let sees_progress = |caller: &Process| {
        caller
            .messages()
            .iter()
            .any(|it| it["reason"] == "Fetching" && it["bytesDone"] != "0")
    };
    eventually("all see progress", || callers.iter().all(sees_progress));
    callers
        .drain(..10)
        .for_each(|mut caller| drop(caller.kill()));
    drop(hold);
    callers
        .iter_mut()
        .for_each(|caller| model.assert_in(caller.ensured()));
    assert_no_second_copy(&sandbox, &model, daemon.metric(FROM_ORIGIN));
    assert_eq!(
        sandbox
            .origin
            .requests()
            .iter()
            .filter(|seen| seen.path.contains("/tree/"))
            .count(),
        1
    );

    let other = sandbox.model("o/other", 8 * MIB);
    let hold = sandbox.origin.hold(WEIGHTS, MIB as u64);
    let mut only_caller = daemon.begin("NodeCache/Ensure", json!({ "source": "o/other" }));
    eventually("the download is under way", || hold.waiting() > 0);
    only_caller.kill();
    drop(hold);
    other.assert_in(
        sandbox
            .run(&["wait", "o/other", "--daemon", &daemon.address])
            .folder(),
    );
}

#[test]
fn pulls_on_one_folder_all_succeed_and_fetch_once() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    sandbox.model("o/twin", 9 * MIB);
    let hold = sandbox.origin.hold(WEIGHTS, MIB as u64);
    let mut pulls =
        ["o/m", "o/m", "o/m", "o/twin"].map(|uri| sandbox.spawn(&["pull", uri, "-o", "json"]));
    let probes = || {
        sandbox
            .origin
            .requests()
            .iter()
            .filter(|seen| seen.method == "HEAD")
            .count()
    };
    eventually("all have resolved", || probes() >= 4 && hold.waiting() > 0);
    drop(hold);
    let mut fetched = 0;
    for pull in &mut pulls {
        let report = pull.finish().succeeds().json();
        model.assert_in(text(&report["path"]));
        fetched += report["fetchedBytes"].as_u64().unwrap();
    }
    assert_no_second_copy(&sandbox, &model, fetched);
    assert_eq!(files_in(&sandbox.cache().join("partial")), [""; 0]);
}

#[test]
fn a_pull_takes_over_from_one_that_is_killed() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 9 * MIB);
    let hold = sandbox.origin.hold(WEIGHTS, 5 * MIB as u64);
    let mut first = sandbox.spawn(&["pull", "o/m"]);
    eventually("the download is under way", || hold.waiting() > 0);
    let mut second = sandbox.spawn(&["pull", "o/m"]);
    second.logged("m: ");
    first.kill();
    drop(hold);
    model.assert_in(second.finish().folder());
}

#[test]
fn two_models_and_two_revisions_share_a_file() {
    let sandbox = Sandbox::new();
    let weights = Content::noise(1, 3 * MIB);
    let old = Content::new("old");
    let new = Content::new("new");
    sandbox
        .origin
        .push("o/m", "main", &[("w", &weights), ("notes", &old)]);
    let first = sandbox.pull("o/m");
    sandbox
        .origin
        .push("o/m", "main", &[("w", &weights), ("notes", &new)]);
    sandbox
        .origin
        .push("o/tuned", "main", &[("base/weights", &weights)]);
    let second = sandbox.pull("o/m");
    let tuned = sandbox.pull("o/tuned");

    assert!(old.is_in(&first.join("notes")) && new.is_in(&second.join("notes")));
    assert_eq!(
        second.with_file_name("current").canonicalize().unwrap(),
        second.canonicalize().unwrap()
    );
    assert_eq!(
        [inode(&second, "w"), inode(&tuned, "base/weights")],
        [inode(&first, "w"); 2]
    );
    assert_one_copy(
        sandbox.origin.bytes_sent(),
        weights.size() + old.size() + new.size(),
    );
}

#[test]
fn namespaces_on_other_nodes_borrow_a_file_that_is_arriving_or_stored() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 12 * MIB);
    sandbox.model_beside("o/tuned", 12 * MIB, &[("adapter", &Content::new("a"))]);
    let control_plane = sandbox.control_plane();
    let [first, second, third] =
        ["a", "b", "c"].map(|team| sandbox.daemon(&control_plane, team, team));
    let assign = |team: &str, source: &str| {
        let spec = json!({ "source": source, "nodeGroups": [team] });
        let request = json!({ "namespace": team, "name": "m", "spec": spec });
        control_plane.call("ControlPlane/AssignModel", request);
    };
    let weights_on = |node: &Server, team: &str| {
        Path::new(&node.ensure(json!({ "namespace": team, "name": "m" }))).join(WEIGHTS)
    };

    let hold = sandbox.origin.hold(WEIGHTS, 8 * MIB as u64);
    assign("a", "o/m");
    eventually("it is held", || hold.waiting() > 0);
    assign("b", "o/m");
    eventually("the second has the start", || second.metric(FROM_PEERS) > 0);
    drop(hold);
    assert!(model.weights.is_in(&weights_on(&first, "a")));
    assert!(model.weights.is_in(&weights_on(&second, "b")));

    assign("c", "o/tuned");
    assert!(model.weights.is_in(&weights_on(&third, "c")));
    assert!(second.metric(FROM_ORIGIN) + third.metric(FROM_ORIGIN) < 100);
}

#[test]
fn a_file_is_not_lent_to_a_namespace_that_the_origin_refuses() {
    let sandbox = Sandbox::new();
    sandbox.model("o/open", 3 * MIB);
    sandbox.model("o/gated", 3 * MIB);
    let gated = Access::Gated {
        token: "secret".into(),
        masks: false,
    };
    sandbox.origin.restrict("o/gated", gated);
    let control_plane = sandbox.control_plane();
    let _holder = sandbox.daemon(&control_plane, "a", "default");
    control_plane.cache("open", 1);

    let outsider = sandbox.daemon(&control_plane, "b", "other");
    control_plane.assign("gated", "o/gated", "other");
    control_plane.wait("gated", 1).fails(1, &["gated"]);
    assert_eq!(outsider.metric(FROM_PEERS), 0);
}

#[test]
fn a_mirror_that_lists_a_file_and_answers_404_for_it_grants_nothing() {
    let mut sandbox = Sandbox::new();
    let mirror = Mock::start(|request| {
        let lfs = json!({ "oid": "b".repeat(64), "size": 9 });
        let file =
            json!({ "type": "file", "path": "w", "oid": "c".repeat(40), "size": 9, "lfs": lfs });
        if request.contains("/revision/") {
            (200, json!({ "sha": "a".repeat(40) }).to_string())
        } else if request.contains("/tree/") {
            (200, json!([file]).to_string())
        } else {
            (404, String::new())
        }
    });
    sandbox.set("HF_ENDPOINT", &mirror.url);
    sandbox
        .run(&["plan", "o/m"])
        .fails(1, &["no such file, though it was listed"]);
}

#[test]
fn a_digest_from_another_origin_is_fetched_before_the_copy_is_shared() {
    let mut sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let first = sandbox.pull("o/m");

    let url = sandbox.origin.put("w.bin", &Content::noise(9, 3 * MIB));
    sandbox
        .run(&["pull", &url, "--sha256", model.weights.sha256()])
        .fails(1, &["expected SHA-256"]);

    let mirror = TestOrigin::start();
    mirror.push("o/m", "main", &[(WEIGHTS, &model.weights)]);
    sandbox.set("HF_ENDPOINT", &mirror.endpoint());
    assert_eq!(inode(sandbox.pull("o/m"), WEIGHTS), inode(first, WEIGHTS));
    assert_one_copy(mirror.bytes_sent(), model.weights.size());

    let read = |name| std::fs::read_to_string(sandbox.cache().join("origins").join(name)).unwrap();
    let provenance: String = files_in(&sandbox.cache().join("origins"))
        .into_iter()
        .map(read)
        .collect();
    assert_says(
        &provenance,
        &[
            &format!("{}/o/m/tree/{}", sandbox.origin.endpoint(), model.commit),
            &mirror.endpoint(),
        ],
    );
}

#[test]
fn a_second_daemon_on_a_folder_is_refused_but_a_pull_is_not() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let first = sandbox.server(&["serve", "--node", "first"]);
    let holder = format!(
        "another daemon (node first, process {})",
        first.process.id()
    );
    sandbox
        .run(&[
            "daemon",
            "--listen",
            "127.0.0.1:0",
            "--control-plane",
            &first.address,
        ])
        .fails(1, &[&holder, "--cache-dir"]);
    sandbox
        .run(&["serve", "--listen", "127.0.0.1:0"])
        .fails(1, &[&holder]);
    model.assert_in(sandbox.pull("o/m"));
    model.assert_in(first.ensure(json!({ "source": "o/m" })));
    assert_one_copy(sandbox.origin.bytes_sent_of(WEIGHTS), model.weights.size());
}
