//! A node puts back what its cache folder has lost, and condemns nothing that it could not read.

use std::{fs, path::PathBuf};

use nix::sys::signal::Signal;

use crate::harness::*;

const WEIGHTS: &str = "model.safetensors";
const OFTEN: [&str; 2] = ["--scrub-every", "200ms"];

/// The files and links of a cache folder that must outlast a loss.
fn kept_files(sandbox: &Sandbox, node: &str) -> String {
    sandbox.shell(&format!(
        "cd {node} && find format desired.json blobs pieces origins records models \\
           ! -type d ! -name '*.scrubbed' 2>/dev/null | sort"
    ))
}

#[test]
fn whatever_a_running_node_loses_comes_back_without_the_origin() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 5 * MIB);
    let control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon_with(&control_plane, "n", &OFTEN);
    control_plane.cache("m", 1);
    let kept = eventually_some("all is written", || {
        Some(kept_files(&sandbox, "n"))
            .filter(|kept| kept.contains(".pin") && kept.contains("desired.json"))
    });
    sandbox.origin.set_down(true);

    for lost in [
        "blobs/*",
        "blobs",
        "pieces",
        "origins",
        "records",
        "models/default/m/current",
        "models/default/m/current/sub",
        "models",
        "format locks staging partial",
        "desired.*",
        "blobs pieces origins records",
    ] {
        // The daemon is paused, since it would put files back into a folder that `rm` is emptying.
        daemon.process.signal(Signal::SIGSTOP);
        sandbox.shell(&format!("cd n && chmod -R u+w . && rm -r {lost}"));
        daemon.process.signal(Signal::SIGCONT);
        eventually(&format!("{lost} is back"), || {
            kept_files(&sandbox, "n") == kept
        });
        model.assert_in(daemon.ensure(json!({ "name": "m" })));
    }
    assert!(daemon.metric("modelcache_mended_total{what=\"blob\"}") >= 2);

    let late = sandbox.daemon(&control_plane, "late", "default");
    model.assert_in(late.ensure(json!({ "name": "m" })));
}

#[test]
fn a_node_that_starts_with_damaged_assignments_serves_its_copies_with_no_control_plane() {
    let sandbox = Sandbox::new();
    let models = [sandbox.model("o/a", MIB), sandbox.model("o/b", MIB + 1)];
    let mut control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.cache("a", 1);
    control_plane.cache("b", 1);
    control_plane.process.kill();

    for damage in [
        "truncate -s 9 desired.json",
        "rm -f desired.*",
        "rm -rf desired.* format locks",
    ] {
        daemon.process.terminate();
        sandbox.shell(&format!("cd n && {damage}"));
        daemon.start_again();
        for (name, model) in ["a", "b"].iter().zip(&models) {
            model.assert_in(daemon.ensure(json!({ "name": name })));
        }
    }
}

#[test]
fn a_node_writes_what_has_changed_and_has_it_after_a_kill() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let mut control_plane = sandbox.control_plane();
    let names: Vec<_> = (0..12).map(|number| format!("m{number}")).collect();
    for name in &names {
        control_plane.assign(name, "o/m", "default");
    }
    let mut daemon = sandbox.daemon(&control_plane, "n", "default");
    for name in &names {
        control_plane.wait(name, 1).succeeds();
    }
    daemon.process.terminate();
    daemon.start_again();
    // The first write after a start is of the whole state.
    control_plane.unassign("m2");
    eventually("it has saved that", || {
        daemon.lookup(json!({ "name": "m2" }))["reason"] == "NotAssigned"
    });
    let read = |name: &str| fs::read_to_string(sandbox.path(name)).unwrap_or_default();
    let snapshot = read("n/desired.json");

    control_plane.unassign("m3");
    eventually("the change is on disk", || {
        read("n/desired.log").contains("m3")
    });
    assert_eq!(read("n/desired.json"), snapshot);
    assert!(!read("n/desired.log").contains("m4"));

    control_plane.process.kill();
    daemon.process.kill();
    daemon.start_again();
    model.assert_in(daemon.ensure(json!({ "name": "m4" })));
    daemon.miss(json!({ "name": "m3" }));
}

#[test]
fn a_stored_file_is_read_again_before_it_goes_into_another_model() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 5 * MIB);
    let serve = sandbox.server(&["serve"]);
    serve.cache("m", 1);
    let first = PathBuf::from(serve.hit(json!({ "name": "m" })));
    flip_bit(&first.join(WEIGHTS), 3 << 20);

    serve.assign("twin", "o/m", "default");
    model.assert_in(serve.ensure(json!({ "name": "twin" })));
    assert_eq!(
        serve.metric("modelcache_failed_checks_total{found_by=\"reuse\"}"),
        1
    );
    eventually("the first model is repaired too", || {
        model.weights.is_in(&first.join(WEIGHTS))
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_that_cannot_be_opened_is_not_taken_for_corrupt() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 5 * MIB);
    let mut control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon_with(&control_plane, "n", &OFTEN);
    control_plane.cache("m", 1);
    control_plane.process.kill();

    let id = daemon.process.id();
    sandbox.shell(&format!("prlimit --pid {id} --nofile=3:"));
    daemon.process.logged("Too many open files");
    daemon.process.logged("could not be inspected");
    sandbox.shell(&format!("prlimit --pid {id} --nofile=1024:"));

    let scrubbed = daemon.metric("modelcache_scrubbed_bytes_total");
    eventually("the scrub goes on", || {
        daemon.metric("modelcache_scrubbed_bytes_total") > scrubbed
    });
    model.assert_in(daemon.hit(json!({ "name": "m" })));
    let page = daemon.page("/metrics");
    let mut failed_checks = page
        .lines()
        .filter(|line| line.starts_with("modelcache_failed_checks_total"));
    assert!(failed_checks.all(|line| line.ends_with(" 0")), "{page}");
}
