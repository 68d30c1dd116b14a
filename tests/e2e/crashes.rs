//! Pulls and servers that are killed, stopped and restarted.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
};

use crate::harness::*;

const WEIGHTS: &str = "model.safetensors";
const MOST_REFETCHED: u64 = 512 << 20;

/// How many pieces of partial files are on disk, according to their piece tables.
pub fn pieces_kept(cache: &Path) -> u64 {
    let tables = files_in(&cache.join("partial"))
        .into_iter()
        .filter(|name| name.ends_with(".pieces"));
    tables
        .filter_map(|name| cache.join("partial").join(name).metadata().ok())
        .map(|table| table.len() / 32)
        .sum()
}

pub fn partial_weights(cache: &Path) -> PathBuf {
    let table = files_in(&cache.join("partial"))
        .into_iter()
        .find(|name| name.ends_with(".pieces"))
        .unwrap();
    cache.join("partial").join(table).with_extension("")
}

#[test]
fn sigkill_at_the_worst_moment_costs_at_most_512_mib() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 640 * MIB);
    // The origin never sends one byte, so the ranges after it use up the read-ahead.
    let hold = sandbox.origin.hold_byte(WEIGHTS, 41 * MIB as u64);
    let mut pull = sandbox.spawn(&["pull", "o/m", "--stall-timeout", "1h"]);
    eventually("it is far ahead, and has long been held", || {
        sandbox.origin.bytes_sent() >= 440 << 20 && hold.waiting() >= 3
    });
    assert_eq!(pull.kill().code, None);
    sandbox
        .run(&["lookup", "o/m", "--cache-dir", ".cache/modelcache"])
        .fails(1, &["miss"]);
    sandbox.assert_nothing_published();

    sandbox.origin.clear_faults();
    model.assert_in(sandbox.pull("o/m"));
    let again = sandbox.origin.bytes_sent_of(WEIGHTS) - model.weights.size();
    assert!((400 << 20..=MOST_REFETCHED).contains(&again), "{again}");
}

/// strace delivers the kill as the nth system call of one kind begins, so each step of the store is
/// interrupted once.
#[cfg(target_os = "linux")]
#[test]
fn sigkill_at_every_step_leaves_no_partial_hit() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 5 * MIB);
    let mut kills = 0;
    for calls in [
        "mkdir,?mkdirat",
        "pwrite64",
        "fdatasync",
        "fsync",
        "rename,?renameat",
        "fchmod",
        "linkat",
        "symlink,?symlinkat",
    ] {
        for nth in 1.. {
            let _ = fs::remove_dir_all(sandbox.cache());
            let trace = format!("trace=?{calls}");
            let inject = format!("inject=?{calls}:signal=KILL:when={nth}");
            let args = [
                "-f",
                "-o",
                "/dev/null",
                "-e",
                &trace,
                "-e",
                &inject,
                BINARY,
                "pull",
                "o/m",
            ];
            let ran = sandbox.spawn_program("strace", &args).finish();
            if ran.code.is_some() {
                ran.succeeds();
                assert!(nth > 1, "{calls} was never called");
                break;
            }
            kills += 1;
            let model_folders = fs::read_dir(sandbox.cache().join("models/_pulled"))
                .into_iter()
                .flatten()
                .flatten();
            for visible in
                model_folders.flat_map(|folder| fs::read_dir(folder.path()).unwrap().flatten())
            {
                model.assert_in(visible.path());
            }
            let lookup = sandbox.run(&["lookup", "o/m", "--cache-dir", ".cache/modelcache"]);
            if lookup.code == Some(0) {
                model.assert_in(lookup.folder());
            }
            model.assert_in(sandbox.pull("o/m"));
            assert_eq!(
                [
                    files_in(&sandbox.cache().join("partial")),
                    files_in(&sandbox.cache().join("staging"))
                ],
                [[""; 0]; 2]
            );
        }
    }
    assert!(kills >= 20, "{kills}");
}

#[test]
fn sigterm_keeps_what_has_arrived_and_a_damaged_part_of_that_is_noticed() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 20 * MIB);
    let hold = sandbox.origin.hold(WEIGHTS, 16 * MIB as u64);
    let mut pull = sandbox.spawn(&["pull", "o/m"]);
    eventually("16 MiB are on disk", || {
        pieces_kept(&sandbox.cache()) == 8 && hold.waiting() >= 2
    });
    pull.terminate().fails(1, &["stopped"]);
    drop(hold);

    File::options()
        .write(true)
        .open(partial_weights(&sandbox.cache()))
        .unwrap()
        .write_all_at(b"rot", 13 << 20)
        .unwrap();
    let ran = sandbox
        .run(&["pull", "o/m", "--output", "json"])
        .succeeds()
        .json();
    model.assert_in(text(&ran["path"]));
    assert_eq!(ran["fetchedBytes"], 8 * MIB);
}

#[test]
fn a_killed_daemon_goes_on_where_it_was() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 20 * MIB);
    let control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon(&control_plane, "a", "g");
    let hold = sandbox.origin.hold(WEIGHTS, 16 * MIB as u64);
    control_plane.assign("m", "o/m", "g");
    eventually("16 MiB are on disk", || {
        pieces_kept(Path::new(&sandbox.path("a"))) == 8
    });
    daemon.process.kill();
    daemon.start_again();
    daemon.miss(json!({ "name": "m" }));
    drop(hold);

    control_plane.wait("m", 1).succeeds();
    model.assert_in(daemon.hit(json!({ "name": "m" })));
    let first_pieces = sandbox
        .origin
        .requests()
        .into_iter()
        .filter(|it| it.on_cdn && it.range.as_deref() == Some("bytes=0-2097151"));
    assert_eq!(first_pieces.count(), 1);
}

#[test]
fn restarts_need_nobody_and_ask_the_origin_nothing() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let mut control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon(&control_plane, "a", "g");
    control_plane.assign("m", "o/m", "g");
    control_plane.wait("m", 1).succeeds();
    let before = control_plane.model("m");
    let requests = sandbox.origin.requests().len();

    sandbox.origin.set_down(true);
    control_plane.process.kill();
    daemon.process.kill();
    daemon.start_again();
    model.assert_in(daemon.hit(json!({ "source": "hf://o/m" })));
    model.assert_in(daemon.ensure(json!({ "name": "m" })));

    control_plane.start_again();
    control_plane.await_connected(1);
    eventually("it is as before", || control_plane.model("m") == before);
    daemon.process.terminate().succeeds();
    control_plane.process.terminate().succeeds();
    assert_eq!(sandbox.origin.requests().len(), requests);
}

#[test]
fn a_download_finishes_while_the_control_plane_is_away() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let mut control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "a", "g");
    let hold = sandbox.origin.hold(WEIGHTS, MIB as u64);
    control_plane.assign("m", "o/m", "g");
    eventually("the download is under way", || hold.waiting() > 0);
    control_plane.process.kill();
    drop(hold);
    model.assert_in(daemon.ensure(json!({ "name": "m" })));

    control_plane.start_again();
    control_plane.wait("m", 1).succeeds();
    let state = PathBuf::from(sandbox.path("state"));
    eventually("the seal follows", || {
        files_in(&state)
            .iter()
            .any(|name| name.ends_with(".seal.json"))
    });
}

#[test]
fn servers_stop_cleanly_on_sigterm_in_the_middle_of_things() {
    let sandbox = Sandbox::new();
    sandbox.model("o/m", 9 * MIB);
    let hold = sandbox.origin.hold(WEIGHTS, MIB as u64);
    let mut serve = sandbox.server(&["serve", "o/m"]);
    eventually("the download is under way", || hold.waiting() > 0);
    let mut callers = [
        serve.begin("NodeCache/Ensure", json!({ "source": "o/m" })),
        serve.begin("ControlPlane/WatchModels", json!({})),
    ];
    eventually("the streams are open", || {
        callers.iter().all(|caller| !caller.messages().is_empty())
    });
    assert_eq!(serve.process.terminate().succeeds().stdout, "");
    callers
        .iter_mut()
        .for_each(|caller| assert_says(&caller.finish().stderr, &["Unavailable", "shutting down"]));
}

#[test]
fn a_damaged_file_is_a_miss_and_is_then_restored() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let mut control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "a", "g");
    let question = json!({ "source": "o/m" });
    let weights = PathBuf::from(daemon.ensure(question.clone())).join(WEIGHTS);

    let hold = sandbox.origin.hold(WEIGHTS, 0);
    fs::set_permissions(&weights, fs::Permissions::from_mode(0o644)).unwrap();
    File::options()
        .write(true)
        .open(&weights)
        .unwrap()
        .write_all_at(b"rot", 9)
        .unwrap();
    daemon.miss(question.clone());
    drop(hold);
    model.assert_in(daemon.ensure(question.clone()));

    control_plane.process.kill();
    sandbox.origin.set_down(true);
    fs::remove_file(&weights).unwrap();
    model.assert_in(daemon.ensure(question));
}

#[test]
fn a_plain_copy_of_a_cache_folder_opens_with_no_origin() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let mut serve = sandbox.server(&["serve"]);
    serve.ensure(json!({ "source": "o/m" }));
    serve.process.terminate().succeeds();
    sandbox.origin.set_down(true);
    sandbox
        .spawn_program("cp", &["-R", ".cache/modelcache", "copy"])
        .finish()
        .succeeds();
    let folder = sandbox
        .server(&["serve", "--cache-dir", "copy"])
        .ensure(json!({ "source": "o/m" }));
    assert_says(&folder, &["/copy/"]);
    model.assert_in(folder);
}
