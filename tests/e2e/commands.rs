//! What each command prints.

use crate::harness::*;

#[test]
fn plan_downloads_nothing_and_foretells_the_revision() {
    let sandbox = Sandbox::new();
    let one = Content::noise(1, 2 * MIB);
    let other = Content::noise(2, 2 * MIB);
    let commit = sandbox.origin.push(
        "o/m",
        "main",
        &[("model.safetensors", &one), ("pytorch_model.bin", &other)],
    );
    let plan = sandbox.run(&["plan", "o/m"]).succeeds();
    assert_says(
        &plan.stdout,
        &[
            &commit,
            "2.0 MiB  pytorch_model.bin",
            "files     2",
            "4194304 (4.0 MiB)",
        ],
    );
    assert_says(
        &plan.stderr,
        &[
            "warning",
            "2 formats",
            "--exclude '*pytorch_model*.bin*' would save 2.0 MiB",
        ],
    );

    let narrowed = ["o/m", "--exclude", "*pytorch_model*.bin*"];
    let plan = sandbox
        .run(&[&["plan", "--output", "json"][..], &narrowed].concat())
        .succeeds()
        .json();
    assert_eq!(
        (&plan["warnings"], text(&plan["files"][0]["sha256"])),
        (&json!([]), one.sha256())
    );
    assert_eq!(sandbox.origin.bytes_sent(), 0);
    assert!(!sandbox.cache().exists());
    assert!(
        sandbox
            .run(&[&["pull"][..], &narrowed].concat())
            .folder()
            .ends_with(text(&plan["revision"]))
    );
}

#[test]
fn a_commit_that_is_cached_needs_no_request() {
    let sandbox = Sandbox::new();
    let uri = format!("o/m@{}", sandbox.model("o/m", MIB).commit);
    let folder = sandbox.pull("o/m");
    let requests = sandbox.origin.requests().len();
    assert_eq!(
        (sandbox.pull(&uri), sandbox.origin.requests().len()),
        (folder, requests)
    );
}

#[test]
fn serve_prints_its_folders_and_a_line_that_works() {
    let sandbox = Sandbox::new();
    let models = [
        sandbox.model("o/large", 9 * MIB),
        sandbox.model("o/small", MIB),
    ];
    let mut serve = sandbox.server(&["serve", "o/large", "o/small"]);
    let line = format!("grpcurl {}", serve.process.logged("grpcurl "));
    let printed = serve.process.stdout();
    assert_eq!(printed.lines().count(), 2);
    models
        .iter()
        .zip(printed.lines())
        .for_each(|(model, folder)| model.assert_in(folder));
    models[0].assert_in(text(
        &sandbox
            .spawn_program("sh", &["-c", &line])
            .finish()
            .succeeds()
            .json()["path"],
    ));

    serve.process.terminate().succeeds();
    sandbox.origin.set_down(true);
    let requests = sandbox.origin.requests().len();
    serve.start_again();
    serve.process.logged("grpcurl ");
    assert_eq!(
        (serve.process.stdout(), sandbox.origin.requests().len()),
        (printed, requests)
    );
}

#[test]
fn serve_fails_on_a_typo_and_does_not_remember_it() {
    let sandbox = Sandbox::new();
    sandbox
        .run(&["serve", "o/typo", "--listen", "127.0.0.1:0"])
        .fails(1, &["no such repository"]);
    assert_eq!(
        sandbox
            .server(&["serve"])
            .call("ControlPlane/ListModels", json!({}))["models"],
        json!([])
    );
}

#[test]
fn lookup_ls_and_wait_report_as_text_and_as_json() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let serve = sandbox.server(&["serve"]);
    serve.assign("mine", "o/m", "default");
    let daemon = ["--daemon", &serve.address];
    let control_plane = ["--control-plane", &serve.address];
    let folder = ["--cache-dir", ".cache/modelcache"];
    let run = |args: &[&str], place: [&str; 2]| sandbox.run(&[args, &place].concat());

    assert_eq!(
        run(&["wait", "o/m"], control_plane).succeeds().stdout,
        "default/mine is ready: on 1 of 1 nodes\n"
    );
    assert_eq!(
        run(&["wait", "mine", "-o", "json"], control_plane).json()["status"]["commit"],
        model.commit
    );
    run(
        &["wait", "mine", "--nodes", "2", "--timeout", "2s"],
        control_plane,
    )
    .fails(1, &["1 of the 2 nodes"]);
    run(&["wait", "absent"], control_plane).fails(1, &["no model default/absent"]);
    for place in [daemon, folder] {
        model.assert_in(run(&["lookup", "mine"], place).folder());
        assert_eq!(
            run(&["lookup", "o/m", "-o", "json"], place)
                .succeeds()
                .json()["hit"],
            true
        );
        assert_eq!(
            run(&["lookup", "o/absent", "-o", "json"], place)
                .fails(1, &[])
                .json()["hit"],
            false
        );
        assert_eq!(
            run(&["lookup", "o/absent"], place)
                .fails(1, &["miss"])
                .stdout,
            ""
        );
    }
    for place in [daemon, control_plane, folder] {
        assert_says(
            &run(&["ls"], place).succeeds().stdout,
            &["NAMESPACE", "mine", "hf://o/m", "1.0 MiB"],
        );
        assert_eq!(
            run(&["ls", "-o", "json"], place).json()["nodes"][0]["models"][0]["name"],
            "mine"
        );
        assert_eq!(
            run(&["ls", "-o", "json", "-n", "other"], place).json()["nodes"][0]["models"],
            json!([])
        );
    }
    assert_says(
        &run(&["ls", "--models"], control_plane).succeeds().stdout,
        &["GROUPS", "mine", "1/1", "Cached"],
    );
    let ran = run(&["ls", "--models", "--daemon", daemon[1]], control_plane);
    assert_says(&ran.succeeds().stderr, &["warning: --daemon is ignored"]);
    let address = serve.address.clone();
    drop(serve);
    sandbox
        .run(&["lookup", "mine", "--daemon", &address])
        .fails(1, &[&address, "check that it runs"]);
}

#[test]
fn progress_is_a_bar_on_a_terminal_and_lines_elsewhere() {
    let mut sandbox = Sandbox::new();
    sandbox.set("TERM", "xterm");
    sandbox.model("o/m", 9 * MIB);
    sandbox
        .origin
        .behave(|it| it.bytes_per_second_per_connection = Some(20_000));
    let mut piped = sandbox.spawn(&["pull", "o/m"]);
    assert_says(&piped.logged("of 9.0 MiB, "), &["/s"]);
    assert!(!piped.kill().stderr.contains(['\x1b', '\r']));

    let on_terminal = "import pty, sys; pty.spawn(sys.argv[1:])";
    let terminal = sandbox.spawn_program("python3", &["-c", on_terminal, BINARY, "pull", "o/m"]);
    eventually("a bar shows", || {
        ["░", "of 9.0 MiB", "/s", " left", "\x1b["]
            .iter()
            .all(|it| terminal.stdout().contains(it))
    });
}

#[test]
fn every_flag_has_a_variable() {
    let mut sandbox = Sandbox::new();
    for command in [
        "pull",
        "plan",
        "serve",
        "controlplane",
        "daemon",
        "lookup",
        "wait",
        "ls",
        "verify",
        "gc",
        "doctor",
        "why",
    ] {
        let help = sandbox.run(&[command, "--help"]).succeeds().stdout;
        let starts = help
            .lines()
            .filter(|line| line.trim_start().starts_with('-'));
        let flags = starts.filter_map(|line| {
            line.split_whitespace()
                .take(2)
                .find_map(|word| word.strip_prefix("--"))
        });
        let variables: Vec<_> = flags
            .filter(|flag| *flag != "help")
            .map(|it| it.to_uppercase().replace('-', "_"))
            .collect();
        assert!(variables.len() >= 3, "{help}");
        variables
            .iter()
            .for_each(|variable| assert_says(&help, &[&format!("MODELCACHE_{variable}]")]));
    }
    sandbox.model("o/m", MIB);
    sandbox.set("MODELCACHE_CACHE_DIR", "~/elsewhere");
    sandbox.set("MODELCACHE_INCLUDE", "empty");
    sandbox.set("MODELCACHE_LIMIT", "");
    let folder = sandbox.pull("o/m");
    assert!(folder.starts_with(sandbox.path("elsewhere")));
    assert_eq!(files_in(&folder), ["empty"]);
}

#[test]
fn bash_completes_commands_and_flags() {
    let sandbox = Sandbox::new();
    let script = concat!(
        r#"source <("$0" completions bash); "#,
        r#"COMP_WORDS=(modelcache pull --cach); COMP_CWORD=2
        _modelcache modelcache --cach pull; echo "${COMPREPLY[@]}""#,
    );
    assert_eq!(
        sandbox
            .spawn_program("bash", &["-c", script, BINARY])
            .finish()
            .succeeds()
            .stdout,
        "--cache-dir\n"
    );
    for shell in ["zsh", "fish"] {
        assert_says(
            &sandbox.run(&["completions", shell]).succeeds().stdout,
            &["controlplane", "cache-dir"],
        );
    }
    sandbox.run(&["pul"]).fails(2, &["pull"]);
}
