//! A control plane with policies, and its daemons.

use super::*;

fn start(sandbox: &Sandbox, spec: Value) -> Server<'_> {
    let policy = sandbox.policy(spec);
    sandbox.server(&["controlplane", "--state-dir", "state", "--policy", &policy])
}

fn change_policy(sandbox: &Sandbox, control_plane: &mut Server, spec: Value) {
    control_plane.process.terminate();
    sandbox.policy(spec);
    control_plane.start_again();
}

fn assign(control_plane: &Server, name: &str, mut spec: Value) {
    spec["nodeGroups"] = json!(["default"]);
    control_plane.assign_spec(name, spec);
}

fn refresh(control_plane: &Server, name: &str) {
    let spec = &control_plane.model(name)["spec"];
    let request = json!({ "name": name, "spec": spec, "refresh": true });
    control_plane.call("ControlPlane/AssignModel", request);
}

/// Returns the model's status.
#[track_caller]
fn await_signed(control_plane: &Server, name: &str, nodes: usize) -> Value {
    control_plane.await_condition(name, "PolicyViolated=False/Compliant");
    control_plane.await_condition(name, "Ready=True/Cached");
    control_plane.wait(name, nodes).succeeds();
    let status = control_plane.model(name)["status"].clone();
    assert_eq!(status["signers"], json!(["ml-platform"]));
    assert_eq!(status["verification"], "Verified");
    status
}

#[track_caller]
fn assert_not_on(sandbox: &Sandbox, node: &str, name: &str) {
    let folder = sandbox.path(&format!("{node}/models/default/{name}"));
    assert_eq!(files_in(folder.as_ref()), [""; 0]);
}

#[track_caller]
fn await_miss(daemon: &Server, name: &str, reason: &str) {
    let request = json!({ "name": name });
    eventually(reason, || {
        daemon.lookup(request.clone())["reason"] == reason
    });
}

#[test]
fn every_node_must_meet_the_signed_digests_and_a_refused_revision_leaves_the_old_one() {
    let (mut sandbox, model) = with_signed_model();
    let store = Sandbox::new();
    let minio = store.site().minio(&[]);
    for (name, value) in minio.access() {
        sandbox.set(name, value);
    }
    upload(&minio, &sandbox, "m");
    sandbox.publish("m", "o/m");
    let control_plane = start(&sandbox, json!({ "signers": signed_by_team(&sandbox) }));
    let daemons = ["n1", "n2"].map(|node| sandbox.daemon(&control_plane, node, "default"));
    let sources = [("hub", "hf://o/m"), ("bucket", "s3://models/m")];
    for (name, source) in sources {
        assign(
            &control_plane,
            name,
            json!({ "source": source, "exclude": ["model.sig"] }),
        );
    }
    let signed = sources.map(|(name, _)| await_signed(&control_plane, name, 2));

    sandbox.shell(&format!("printf x | dd of=m/{WEIGHTS} conv=notrunc"));
    upload(&minio, &sandbox, "m");
    sandbox.publish("m", "o/m");
    for ((name, _), signed) in sources.into_iter().zip(&signed) {
        refresh(&control_plane, name);
        let message = control_plane.await_condition(name, "Stalled=True/SignedFileChanged");
        assert_says(
            &message,
            &[WEIGHTS, text(&signed["revision"]), "still serves"],
        );
        for daemon in &daemons {
            model.assert_in(daemon.hit(json!({ "name": name })));
        }
    }

    // Each is mended without another refresh.
    sandbox.sign("m", "team", "");
    upload(&minio, &sandbox, "m");
    sandbox.publish("m", "o/m");
    for ((name, _), before) in sources.into_iter().zip(&signed) {
        assert_ne!(
            await_signed(&control_plane, name, 2)["revision"],
            before["revision"]
        );
    }
}

#[test]
fn a_signed_file_that_is_overwritten_with_another_signed_one_is_not_published() {
    let (sandbox, _) = with_signed_model();
    sandbox.shell("cp m/config.json m/empty");
    sandbox.publish("m", "o/m");
    let control_plane = start(&sandbox, json!({ "signers": signed_by_team(&sandbox) }));
    let _daemon = sandbox.daemon(&control_plane, "n1", "default");
    assign(&control_plane, "m", json!({ "source": "o/m" }));
    let message = control_plane.await_condition("m", "Stalled=True/SignedFileChanged");
    assert_says(&message, &["on n1: empty"]);
    assert_not_on(&sandbox, "n1", "m");
}

#[test]
fn an_archive_that_was_replaced_before_the_policy_is_judged_before_it_serves_again() {
    let sandbox = Sandbox::new();
    sandbox.shell("echo >a.json; tar -cf new.tar a.json; echo >b.py; tar -cf old.tar a.json b.py");
    let mut control_plane = start(&sandbox, json!({}));
    let daemon = sandbox.daemon(&control_plane, "n1", "default");
    let [old, new] = ["old.tar", "new.tar"].map(|name| {
        assign(
            &control_plane,
            "m",
            json!({ "source": put(&sandbox, name), "unpack": true }),
        );
        control_plane.wait("m", 1).succeeds();
        control_plane.model("m")["status"]["targetRevision"].clone()
    });
    change_policy(
        &sandbox,
        &mut control_plane,
        json!({ "deniedFiles": ["*.py"] }),
    );
    control_plane.await_connected(1);

    let mut spec = control_plane.model("m")["spec"].clone();
    spec["revision"] = old;
    assign(&control_plane, "m", spec);
    control_plane.await_condition("m", "Stalled=True/FileDenied");
    assert_eq!(control_plane.model("m")["status"]["revision"], new);
    assert_eq!(contents_of(daemon.hit(json!({ "name": "m" }))), ["a.json="]);
}

#[test]
fn a_push_and_an_import_are_judged_before_any_byte_is_sent() {
    let (sandbox, model) = with_signed_model();
    sandbox.publish("m", "o/m");
    let export = |more: &[&str]| {
        let args = ["export", "o/m", "--exclude=model.sig", "--to=export.tar"];
        sandbox.run(&[&args, more].concat()).succeeds();
    };
    let rules = json!({
        "allowedSources": ["push://*", "hf://o/*"],
        "signers": signed_by_team(&sandbox),
    });
    let control_plane = start(&sandbox, rules);
    let daemon = sandbox.daemon(&control_plane, "n1", "default");
    let push = |more: &[&str]| {
        let args = [
            "push",
            "m",
            "--name=pushed",
            "--group=default",
            "--exclude=model.sig",
        ];
        control_plane.command(&[&args, more].concat())
    };
    let import =
        || control_plane.command(&["import", "export.tar", "--name=imported", "--group=default"]);

    sandbox.write("m/code.py", "");
    assert_refused(push(&[]), "UnsignedFile", &["code.py", "policy rules"]);
    export(&[]);
    sandbox.origin.set_down(true);
    assert_refused(import(), "SignatureMissing", &["--signer"]);
    assert_eq!(files_in(sandbox.path("n1/blobs").as_ref()), [""; 0]);

    sandbox.origin.set_down(false);
    control_plane.unassign("imported");
    export(&["--signer=team.pem"]);
    sandbox.origin.set_down(true);
    import().succeeds();
    push(&["--exclude=*.py"]).succeeds();
    for name in ["pushed", "imported"] {
        await_signed(&control_plane, name, 1);
        model.assert_in(daemon.hit(json!({ "name": name })));
    }
}

#[test]
fn an_unsigned_import_cannot_pass_for_an_allowed_source() {
    let sandbox = Sandbox::new();
    sandbox.model("o/m", 9);
    sandbox
        .run(&["export", "o/m", "--to=export.tar"])
        .succeeds();
    let mut control_plane = start(&sandbox, json!({ "allowedSources": ["hf://o/*"] }));
    let _daemon = sandbox.daemon(&control_plane, "n1", "default");
    let import = ["import", "export.tar", "--name=m", "--group=default"];
    assert_refused(
        control_plane.command(&import),
        "SourceNotAllowed",
        &["import://m"],
    );

    let rules = json!({ "allowedSources": ["hf://o/*", "import://*"] });
    change_policy(&sandbox, &mut control_plane, rules);
    control_plane.await_connected(1);
    control_plane.command(&import).succeeds();
}

#[test]
fn what_an_archive_holds_is_judged_before_any_node_publishes_it() {
    let (sandbox, _) = with_signed_model();
    sandbox.shell("tar -C m -cf good.tar .; echo >m/code.py; tar -C m -cf bad.tar .");
    let bad = put(&sandbox, "bad.tar");
    sandbox
        .run(&["export", &bad, "--unpack", "--to=export.tar"])
        .succeeds();
    let rules = json!({ "deniedFiles": ["*.py"], "signers": signed_by_team(&sandbox) });
    let control_plane = start(&sandbox, rules);
    let _daemons = ["n1", "n2"].map(|node| sandbox.daemon(&control_plane, node, "default"));

    assign(
        &control_plane,
        "good",
        json!({ "source": put(&sandbox, "good.tar"), "unpack": true }),
    );
    await_signed(&control_plane, "good", 2);
    assign(
        &control_plane,
        "bad",
        json!({ "source": bad, "unpack": true }),
    );
    let message = control_plane.await_condition("bad", "PolicyViolated=True/FileDenied");
    assert_says(&message, &["code.py"]);
    let import = control_plane.command(&["import", "export.tar", "--name=bad"]);
    assert_refused(import, "FileDenied", &["code.py"]);
    assert_not_on(&sandbox, "n1", "bad");
    assert_not_on(&sandbox, "n2", "bad");
}

#[test]
fn a_later_policy_judges_what_is_cached_and_takes_no_files() {
    let (sandbox, _) = with_signed_model();
    sandbox.publish("m", "o/signed");
    sandbox.shell("tar -C m -cf m.tar .");
    let unsigned = sandbox.model("o/unsigned", 9);
    let mut control_plane = start(
        &sandbox,
        json!({ "namespaceSelector": { "matchLabels": { "no": "ne" } } }),
    );
    let daemon = sandbox.daemon(&control_plane, "n1", "default");
    assign(
        &control_plane,
        "hub",
        json!({ "source": "o/signed", "include": [WEIGHTS] }),
    );
    assign(
        &control_plane,
        "tar",
        json!({ "source": put(&sandbox, "m.tar"), "unpack": true }),
    );
    assign(
        &control_plane,
        "unsigned",
        json!({ "source": "o/unsigned" }),
    );
    control_plane
        .command(&["push", "m", "--name=pushed", "--group=default"])
        .succeeds();
    let signed = ["hub", "tar", "pushed"];
    let folders = signed.map(|name| daemon.ensure(json!({ "name": name })));
    let folder = daemon.ensure(json!({ "name": "unsigned" }));
    let before = control_plane.model("unsigned")["status"].clone();
    assert!(!before.to_string().contains("PolicyViolated"));

    let mut rules = json!({ "action": "Warn", "signers": signed_by_team(&sandbox) });
    change_policy(&sandbox, &mut control_plane, rules.clone());
    let message = control_plane.await_condition("unsigned", "PolicyViolated=True/SignatureMissing");
    assert_says(&message, &["only warns"]);
    assign(&control_plane, "new", json!({ "source": "o/unsigned" }));
    for name in ["unsigned", "new"] {
        control_plane.wait(name, 1).succeeds();
        unsigned.assert_in(daemon.ensure(json!({ "name": name })));
    }

    rules["action"] = json!("Enforce");
    change_policy(&sandbox, &mut control_plane, rules.clone());
    for name in signed {
        await_signed(&control_plane, name, 1);
    }
    control_plane.await_condition("unsigned", "Stalled=True/SignatureMissing");
    await_miss(&daemon, "unsigned", "SignatureMissing");
    let late = sandbox.daemon(&control_plane, "n2", "default");
    for name in signed {
        late.ensure(json!({ "name": name }));
    }
    late.refuses(
        "NodeCache/Ensure",
        json!({ "name": "unsigned" }),
        &["no signature"],
    );
    assert_not_on(&sandbox, "n2", "unsigned");

    // The stored signatures are judged again, with no origin.
    sandbox.origin.set_down(true);
    let accepted = std::mem::replace(&mut rules["signers"], json!([]));
    change_policy(&sandbox, &mut control_plane, rules.clone());
    for name in signed {
        await_miss(&daemon, name, "UnknownSigner");
    }
    unsigned.assert_in(folder);
    rules["signers"] = accepted;
    change_policy(&sandbox, &mut control_plane, rules);
    for (name, folder) in signed.into_iter().zip(folders) {
        await_signed(&control_plane, name, 2);
        assert_eq!(daemon.ensure(json!({ "name": name })), folder);
    }
    control_plane.await_condition("unsigned", "PolicyViolated=True/PolicyUnchecked");
}

#[test]
fn a_forbidden_revision_comes_back_neither_by_name_nor_through_a_collection() {
    let sandbox = Sandbox::new();
    sandbox.model_beside("o/m", 9, &[("code.py", &Content::new(""))]);
    let mut control_plane = start(&sandbox, json!({}));
    let daemon = sandbox.daemon(&control_plane, "n1", "default");
    control_plane.cache("m", 1);
    let forbidden = control_plane.model("m")["status"]["revision"].clone();
    change_policy(
        &sandbox,
        &mut control_plane,
        json!({ "deniedFiles": ["*.py"] }),
    );
    await_miss(&daemon, "m", "FileDenied");

    sandbox.model("o/clean", 10);
    assign(
        &control_plane,
        "m",
        json!({ "source": "o/m", "collection": "all" }),
    );
    assign(
        &control_plane,
        "clean",
        json!({ "source": "o/clean", "collection": "all" }),
    );
    let collection = std::path::PathBuf::from(sandbox.path("n1/views/collections/default/all"));
    eventually("the clean member appears", || {
        collection.join("clean").exists()
    });
    assert!(!collection.join("m").exists());

    let clean = json!({ "source": "o/m", "collection": "all", "exclude": ["*.py"] });
    assign(&control_plane, "m", clean);
    eventually("the mended member appears", || {
        collection.join("m/config.json").exists()
    });
    assign(
        &control_plane,
        "m",
        json!({ "source": "o/m", "revision": forbidden }),
    );
    control_plane.await_condition("m", "Stalled=True/FileDenied");
    assert_ne!(daemon.lookup(json!({ "name": "m" }))["revision"], forbidden);
}
