//! A daemon either answers, reports that it is unhealthy, or exits.

use std::path::Path;

use crate::harness::*;

/// Attaches strace to all threads of a running server. They continue untraced once the result is
/// dropped.
fn strace(sandbox: &Sandbox, server: &Server, path: &Path, inject: &str) -> Process {
    let id = server.process.id().to_string();
    let inject = format!("inject={inject}");
    let args = [
        "-f",
        "-p",
        &id,
        "-o",
        "/dev/null",
        "-P",
        path.to_str().unwrap(),
        "-e",
        &inject,
    ];
    let mut tracer = sandbox.spawn_program("strace", &args);
    tracer.logged("attached");
    tracer
}

#[test]
fn many_awaited_models_of_small_files_all_arrive_and_hold_up_no_lookup() {
    let sandbox = Sandbox::new();
    let warm = sandbox.model("o/warm", MIB);
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon_with(&control_plane, "n", &["--stall-timeout", "1h"]);
    control_plane.cache("warm", 1);

    let hold = sandbox.origin.hold("small-", 0);
    let files_of = |model: u64| {
        (0..60).map(move |it| {
            (
                format!("small-{it}"),
                Content::noise(model * 60 + it, 20_000),
            )
        })
    };
    let await_model = |model: u64| {
        let name = format!("m{model}");
        let files = files_of(model).collect::<Vec<_>>();
        let files: Vec<_> = files
            .iter()
            .map(|(name, content)| (name.as_str(), content))
            .collect();
        sandbox.origin.push(&format!("o/{name}"), "main", &files);
        control_plane.assign(&name, &format!("o/{name}"), "default");
        eventually("the daemon knows it", || {
            daemon.lookup(json!({ "name": name }))["reason"] != "NotAssigned"
        });
        let ensure = daemon.begin("NodeCache/Ensure", json!({ "name": name }));
        let is_asked_for = || {
            sandbox
                .origin
                .requests()
                .iter()
                .any(|it| it.path.contains(&format!("/{name}/resolve/")))
        };
        eventually("it is being fetched", is_asked_for);
        ensure
    };
    let waiting: Vec<_> = (0..12).map(await_model).collect();
    warm.assert_in(daemon.hit(json!({ "name": "warm" })));
    assert_eq!(daemon.page("/healthz"), "ok\n");

    drop(hold);
    for (model, mut ensure) in (0..).zip(waiting) {
        let folder = ensure.ensured();
        assert!(
            files_of(model).all(|(name, content)| content.is_in(&Path::new(&folder).join(name)))
        );
    }
}

#[test]
fn the_health_check_fails_for_as_long_as_lookups_hang() {
    let sandbox = Sandbox::new();
    // With so many files, a lookup hangs on a blocking thread, and the server still takes requests.
    let names: Vec<_> = (0..40).map(|index| format!("file-{index}")).collect();
    let content = Content::new("x");
    sandbox.origin.push(
        "o/m",
        "main",
        &names
            .iter()
            .map(|name| (name.as_str(), &content))
            .collect::<Vec<_>>(),
    );
    let control_plane = sandbox.control_plane();
    let daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.cache("m", 1);
    let file = Path::new(&daemon.hit(json!({ "name": "m" }))).join("file-0");

    let hung_disk = strace(&sandbox, &daemon, &file, "statx:delay_enter=3600s");
    let mut lookup = daemon.begin("NodeCache/Lookup", json!({ "name": "m" }));
    let url = format!("http://{}/healthz", daemon.address);
    assert_says(
        &sandbox
            .spawn_program("curl", &["-si", &url])
            .finish()
            .stdout,
        &[" 503 ", "lookups hang"],
    );
    assert!(!lookup.has_ended());

    drop(hung_disk);
    assert_eq!(lookup.finish().succeeds().json()["hit"], true);
    assert_eq!(daemon.page("/healthz"), "ok\n");
}

/// A failing `close` causes the panic. The standard library panics if it cannot close a folder, and
/// the daemon lists this folder in a task of its own.
#[test]
fn a_panic_in_a_task_ends_the_process() {
    let sandbox = Sandbox::new();
    sandbox.model("o/m", MIB);
    let control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon(&control_plane, "n", "default");
    control_plane.cache("m", 1);

    let _fault = strace(
        &sandbox,
        &daemon,
        sandbox.path("n/blobs").as_ref(),
        "close:error=EIO",
    );
    sandbox.run(&["ls", "--daemon", &daemon.address]);
    daemon.process.finish().fails(101, &["panicked"]);
}
