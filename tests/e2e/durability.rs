//! The daemon's steps on disk, as strace sees and interrupts them, and a cache folder of the first
//! format.

use std::{fs, path::Path};

use crate::harness::*;

const STEPS: [&str; 7] = [
    "fsync",
    "rename,?renameat",
    "linkat",
    "symlink,?symlinkat",
    "unlink",
    "unlinkat",
    "mkdir,?mkdirat",
];

/// Prepares the cache folder `template`. It has the model `old`, which is no longer assigned, and
/// `kept`, which shares a file with it.
fn prepared(sandbox: &Sandbox) -> (Server<'_>, [Model; 2]) {
    let models = [("o/old", 3), ("o/kept", 1)].map(|(it, size)| sandbox.model(it, size * MIB));
    let control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon(&control_plane, "template", "default");
    ["old", "kept"]
        .iter()
        .for_each(|name| control_plane.cache(name, 1));
    control_plane.unassign("old");
    // Wait until the daemon has saved the change. strace counts calls for each thread, so other
    // writes would hide the first steps of the operation under test.
    eventually("it has saved that", || {
        daemon.lookup(json!({ "name": "old" }))["reason"] == "NotAssigned"
    });
    daemon.process.terminate().succeeds();
    (control_plane, models)
}

/// Starts a daemon under strace, on a new copy of the template. With -D, the returned process is
/// the daemon itself.
fn traced(
    sandbox: &Sandbox,
    control_plane: &Server,
    (strace, more): (&[&str], &[&str]),
) -> Process {
    sandbox
        .spawn_program("sh", &["-c", "rm -rf n && cp -a template n"])
        .finish()
        .succeeds();
    let daemon = [
        BINARY,
        "daemon",
        "--node",
        "n",
        "--cache-dir",
        "n",
        "--listen",
        "127.0.0.1:0",
        "--control-plane",
        &control_plane.address,
    ];
    sandbox.spawn_program("strace", &[&["-D", "-f"], strace, &daemon, more].concat())
}

/// Kills the daemon as the nth system call of each kind begins, for each n until it runs long
/// enough for `is_done` to hold. Returns the number of kills.
fn kill_at_each_step(
    sandbox: &Sandbox,
    control_plane: &Server,
    more: &[&str],
    is_done: impl Fn() -> bool,
    check: impl Fn(),
) -> usize {
    let mut kills = 0;
    for calls in STEPS {
        for nth in 1.. {
            let trace = format!("trace=?{calls}");
            let inject = format!("inject=?{calls}:signal=KILL:when={nth}");
            let mut daemon = traced(
                sandbox,
                control_plane,
                (&["-o", "/dev/null", "-e", &trace, "-e", &inject], more),
            );
            eventually("it is killed or done", || daemon.has_ended() || is_done());
            let was_killed = daemon.terminate().code.is_none();
            check();
            if !was_killed {
                break;
            }
            kills += 1;
        }
    }
    kills
}

#[track_caller]
fn assert_whole_or_absent(sandbox: &Sandbox, name: &str, model: &Model) {
    let folder = fs::read_dir(sandbox.path(&format!("n/models/default/{name}")));
    // The link to a withdrawn folder dangles, and is skipped.
    let entries = folder
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path());
    entries
        .filter(|path| path.exists())
        .for_each(|folder| model.assert_in(folder));
}

#[test]
fn a_kill_at_any_step_of_publishing_leaves_the_model_whole_or_absent() {
    let sandbox = Sandbox::new();
    let (control_plane, [_, model]) = prepared(&sandbox);
    sandbox
        .spawn_program("sh", &["-c", "rm -r template/*/default/kept/*"])
        .finish()
        .succeeds();
    let check = || {
        assert_whole_or_absent(&sandbox, "kept", &model);
        model.assert_in(
            sandbox
                .daemon(&control_plane, "n", "default")
                .ensure(json!({ "name": "kept" })),
        );
    };
    let is_done = || Path::new(&sandbox.path("n/models/default/kept/current")).exists();
    let kills = kill_at_each_step(&sandbox, &control_plane, &[], is_done, check);
    println!("{kills} kills");
    assert!(kills >= 14, "{kills}");
}

#[test]
fn a_kill_at_any_step_of_eviction_loses_nothing_else_and_leaks_nothing() {
    let sandbox = Sandbox::new();
    let (control_plane, [old, kept]) = prepared(&sandbox);
    let tight = ["--evict", "--limit", "2Mi"];
    let count = |folder| files_in(sandbox.path(&format!("n/{folder}")).as_ref()).len();
    let is_done = || count("blobs") == 3 && count("staging") == 0;
    let check = || {
        assert_whole_or_absent(&sandbox, "old", &old);
        let daemon = sandbox.daemon_with(&control_plane, "n", &tight);
        kept.assert_in(daemon.hit(json!({ "name": "kept" })));
        eventually("the eviction is finished", || {
            // These are the record of `kept`, and the copy of its pin.
            is_done() && count("records") == 2 && count("records/default/kept") == 2
        });
    };
    let kills = kill_at_each_step(&sandbox, &control_plane, &tight, is_done, check);
    println!("{kills} kills");
    assert!(kills >= 10, "{kills}");
}

#[test]
fn a_folder_that_was_withdrawn_when_the_daemon_died_is_put_back() {
    let sandbox = Sandbox::new();
    let (mut control_plane, [old, _]) = prepared(&sandbox);
    let current = Path::new(&sandbox.path("n/models/default/old")).join("current");
    let kill = [
        "-o",
        "/dev/null",
        "-P",
        "n/models/default/old/current",
        "-P",
        current.to_str().unwrap(),
    ];
    let kill = [&kill[..], &["-e", "inject=?unlink,unlinkat:signal=KILL"]].concat();
    assert_eq!(
        traced(
            &sandbox,
            &control_plane,
            (&kill, &["--evict", "--limit", "2Mi"])
        )
        .finish()
        .code,
        None
    );
    assert!(current.is_symlink() && !current.exists());

    control_plane.process.kill();
    let _daemon = sandbox.server(&[
        "daemon",
        "--node",
        "n",
        "--cache-dir",
        "n",
        "--control-plane",
        &control_plane.address,
    ]);
    eventually("it is back", || current.exists());
    old.assert_in(current);
}

/// Each step must follow the sync that it relies on. A kill cannot show that, because it keeps what
/// the kernel has cached, which a power cut loses.
#[test]
fn each_name_is_given_after_its_content_is_synced_and_taken_away_before_its_content_is() {
    let sandbox = Sandbox::new();
    let (control_plane, [old, _]) = prepared(&sandbox);
    let new = sandbox.model("o/new", 5 * MIB);
    control_plane.assign("new", "o/new", "default");
    let calls = format!(
        "trace=fdatasync,pwrite64,{}",
        STEPS.map(|it| format!("?{it}")).join(",")
    );
    let mut daemon = traced(
        &sandbox,
        &control_plane,
        (
            &["-zy", "-s0", "-o", "trace", "-e", &calls],
            &["--evict", "--limit", "7Mi"],
        ),
    );
    eventually("it is published", || {
        Path::new(&sandbox.path("n/models/default/new/current")).exists()
    });
    daemon.terminate().succeeds();

    let trace = fs::read_to_string(sandbox.path("trace"))
        .unwrap()
        .replace(&sandbox.path("n"), "");
    let lines: Vec<_> = trace.lines().collect();
    let has = |line: &str, parts: &[&str]| parts.iter().all(|part| line.contains(part));
    let source_of = |parts: &[&str]| {
        lines
            .iter()
            .find(|it| has(it, parts))
            .unwrap()
            .split('"')
            .nth(1)
            .unwrap()
            .to_owned()
    };
    // Checks that the other steps come in this order after the last call that matches the first
    // step.
    let assert_order = |steps: &[&[&str]]| {
        let mut rest = lines[lines.iter().rposition(|it| has(it, steps[0])).unwrap()..].iter();
        steps.iter().for_each(|step| {
            assert!(
                rest.any(|it| has(it, step)),
                "no {step:?} at its place in {steps:?}:\n{trace}"
            )
        });
    };
    let revision = text(&control_plane.model("new")["status"]["revision"]).to_owned();
    let blob = format!("/blobs/{}\"", new.weights.sha256());
    let record = format!("/records/default/new/{revision}.json");
    let folder = format!("/models/default/new/{revision}\"");
    let partial = source_of(&["rename", &blob]);
    let scratch = source_of(&["rename", &record]);
    let staged = source_of(&["rename", &folder]);
    let published = &["rename", &folder][..];
    let open = |path: &str| format!("<{path}>");
    assert_order(&[
        &["pwrite", &open(&partial)],
        &["fdatasync", &open(&partial)],
        &["rename", &blob],
        &["fsync", "</blobs>"],
        published,
    ]);
    assert_order(&[
        &["fsync", &open(&scratch)],
        &["rename", &record],
        &["fsync", "</records/default/new>"],
        published,
    ]);
    for inner in [staged.clone(), format!("{staged}/sub")] {
        assert_order(&[&[" linkat", &staged], &["fsync", &open(&inner)], published]);
    }
    let synced = &["fsync", "</models/default/new>"][..];
    assert_order(&[
        published,
        synced,
        &["rename", "/models/default/new/current"],
        synced,
    ]);

    assert_order(&[
        &["unlink", "/models/default/old/current"],
        &["rename", "\"/models/default/old/.withdrawn-"],
        &["fsync", "</models/default/old>"],
        &["unlink", "/records/default/old/"],
        &["fsync", "</records/default/old>"],
        &["unlink", "\"model.safetensors\""],
        &["unlink", &format!("/blobs/{}", old.weights.sha256())],
    ]);
}

/// The archive must never be regenerated. A later format adds an archive of its own beside it.
#[test]
fn a_folder_of_format_1_opens_whole() {
    let sandbox = Sandbox::new();
    let archive = format!("{CHART}/../../tests/e2e/format-1.tar.gz");
    sandbox
        .spawn_program("tar", &["-xzf", &archive, "--no-same-owner"])
        .finish()
        .succeeds();
    let run = |args: &[&str]| {
        sandbox
            .run(&[args, &["--cache-dir", "cache"]].concat())
            .succeeds()
    };
    let weights = Content::new(b"0123456789".repeat(500_000));
    assert!(weights.is_in(&run(&["lookup", "o/pulled"]).folder().join("w.bin")));
    assert_eq!(run(&["verify"]).stdout.matches("Whole").count(), 3);
    assert_says(&run(&["ls"]).stdout, &["Assigned", "Orphaned", "Partial"]);

    let serve = sandbox.server(&["serve", "--cache-dir", "cache", "--node", "n"]);
    assert!(weights.is_in(&Path::new(&serve.hit(json!({ "source": "o/assigned" }))).join("w.bin")));
    serve.wait("assigned", 1).succeeds();
    assert!(sandbox.origin.requests().is_empty());
}
