//! `export` and `import`, and a cache folder that is carried to a site with no origin.

use std::{fs, path::Path};

use crate::harness::{registry::open_registry, *};

/// A site whose Hub is out of reach.
fn air_gapped() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.origin.set_down(true);
    sandbox
}

fn export(sandbox: &Sandbox, args: &[&str]) -> String {
    let file = sandbox.path("export.tar");
    sandbox
        .run(&[&["export", "--to", &file], args].concat())
        .succeeds();
    file
}

#[test]
fn the_same_specs_become_ready_with_no_origin_and_only_in_that_namespace() {
    let connected = Sandbox::new();
    let [first, second] =
        [("o/a", 3 * MIB), ("o/b", 9)].map(|(repo, size)| connected.model(repo, size));
    let file = export(&connected, &["o/a", "o/b"]);

    let site = air_gapped();
    let control_plane = site.control_plane();
    let daemons = ["n1", "n2"].map(|node| site.daemon(&control_plane, node, "g"));
    let elsewhere = site.daemon(&control_plane, "n3", "h");
    control_plane.assign("before", "hf://o/a", "g");
    let imported = control_plane
        .command(&["import", &file, "--group", "g"])
        .succeeds()
        .json();
    assert_eq!(imported["models"][0]["name"], "before");

    // These come later, and the second is on a group that the import did not go to.
    control_plane.assign("by-commit", &format!("hf://o/a@{}", first.commit), "g");
    control_plane.assign("after", "hf://o/b", "h");
    for (name, nodes, model, daemon) in [
        ("before", 2, &first, &daemons[0]),
        ("by-commit", 2, &first, &daemons[1]),
        ("after", 1, &second, &elsewhere),
    ] {
        control_plane.wait(name, nodes).succeeds();
        assert_eq!(control_plane.model(name)["status"]["commit"], model.commit);
        model.assert_in(daemon.hit(json!({ "name": name })));
    }

    let spec = json!({ "source": "hf://o/a", "nodeGroups": ["g"] });
    let request = json!({ "namespace": "other", "name": "m", "spec": spec });
    control_plane.call("ControlPlane/AssignModel", request);
    eventually("only the origin could answer", || {
        let model = control_plane.call(
            "ControlPlane/GetModel",
            json!({ "namespace": "other", "name": "m" }),
        );
        condition(&model["model"], "Resolved=False/OriginUnavailable").is_some()
    });
}

#[test]
fn an_import_never_answers_for_the_origin_and_a_refresh_returns_to_that() {
    let forger = Sandbox::new();
    let forged = forger.model("o/m", MIB);
    let file = export(&forger, &["o/m"]);

    let site = Sandbox::new();
    let real = site.model("o/m", 2 * MIB);
    let control_plane = site.control_plane();
    let daemon = site.daemon(&control_plane, "n", "default");
    let imported = control_plane
        .command(&["import", &file, "-n", "forger", "--name", "m"])
        .succeeds()
        .json();
    forged.assert_in(daemon.await_revision(&imported["models"][0]));

    control_plane.cache("m", 1);
    real.assert_in(daemon.hit(json!({ "source": "o/m" })));

    let spec = json!({ "source": "o/m", "nodeGroups": ["default"] });
    control_plane.call(
        "ControlPlane/AssignModel",
        json!({ "namespace": "forger", "name": "m", "spec": spec, "refresh": true }),
    );
    let lookup = json!({ "namespace": "forger", "name": "m" });
    eventually("the origin's revision serves", || {
        let answer = daemon.lookup(lookup.clone());
        answer["hit"] == true && answer["revision"] != imported["models"][0]["revision"]
    });
    real.assert_in(daemon.hit(lookup));
}

#[test]
fn a_failed_refresh_does_not_fall_back_to_another_models_import() {
    let site = Sandbox::new();
    site.model("o/m", MIB);
    let file = export(&site, &["o/m"]);
    let newer = site.model("o/m", 2 * MIB);
    let control_plane = site.control_plane();
    let _daemon = site.daemon(&control_plane, "n", "default");
    control_plane.cache("m", 1);
    control_plane
        .command(&["import", &file, "--name", "older"])
        .succeeds();

    site.origin.set_down(true);
    let spec = json!({ "source": "o/m", "nodeGroups": ["default"] });
    control_plane.call(
        "ControlPlane/AssignModel",
        json!({ "name": "m", "spec": spec, "refresh": true }),
    );
    control_plane.await_condition("m", "Resolved=False/OriginUnavailable");
    assert_eq!(control_plane.model("m")["status"]["commit"], newer.commit);
}

#[test]
fn the_last_import_serves_once_the_spec_names_no_commit() {
    let connected = Sandbox::new();
    let site = air_gapped();
    let server = site.server(&["serve"]);
    let assign = |revision: &str| {
        let spec = json!({ "source": "o/m", "nodeGroups": ["default"], "revision": revision });
        server.assign_spec("m", spec);
    };
    let [_, last] = [1, 2].map(|size| {
        let model = connected.model("o/m", size);
        connected.pull("o/m");
        assign(&model.commit);
        let file = export(&connected, &["o/m"]);
        server.command(&["import", &file]).succeeds();
        model
    });

    assign("");
    server.wait("m", 1).succeeds();
    assert_eq!(server.model("m")["status"]["commit"], last.commit);
}

#[test]
fn a_cache_folder_takes_an_import_with_the_same_digests_and_can_export_it_again() {
    let connected = Sandbox::new();
    let model = connected.model("o/m", 3 * MIB);
    let pulled = connected
        .run(&["pull", "o/m", "-o", "json"])
        .succeeds()
        .json();
    let file = export(&connected, &["o/m"]);

    let site = air_gapped();
    model.assert_in(
        site.run(&["import", &file, "--cache-dir", "cache"])
            .folder(),
    );
    let again = site
        .run(&["pull", "o/m", "--cache-dir", "cache", "-o", "json"])
        .succeeds()
        .json();
    assert_eq!(
        (&again["commit"], &again["files"]),
        (&pulled["commit"], &pulled["files"])
    );

    site.shell(&format!(
        "{BINARY} export o/m --cache-dir cache --to - | cat > piped.tar"
    ));
    model.assert_in(
        site.run(&["import", "piped.tar", "--cache-dir", "third"])
            .folder(),
    );
}

#[test]
fn a_pushed_model_and_an_unpacked_one_are_carried_too() {
    let connected = Sandbox::new();
    let server = connected.server(&["serve"]);
    let model = connected.folder_with_model("m", MIB);
    server.await_revision(&server.push("m", &["--hub-name", "acme/m"]));
    connected.shell("tar -czf m.tar.gz -C m .");
    let archive = Content::new(fs::read(connected.path("m.tar.gz")).unwrap());
    let url = connected.origin.put("m.tar.gz", &archive);
    let file = export(&connected, &["m"]);
    connected
        .run(&["export", &url, "--unpack", "--to", "unpacked.tar"])
        .succeeds();

    let site = air_gapped();
    connected.origin.set_down(true);
    let server = site.server(&["serve"]);
    for file in [file, connected.path("unpacked.tar")] {
        let imported = server.command(&["import", &file]).succeeds().json();
        model.assert_in(server.await_revision(&imported["models"][0]));
    }
    assert_eq!(server.model("m")["spec"]["hubName"], "acme/m");
}

#[test]
fn a_changed_byte_or_a_cut_is_refused() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let intact = fs::read(export(&sandbox, &["o/m"])).unwrap();
    let offset_of = |bytes: &[u8]| {
        intact
            .windows(bytes.len())
            .position(|found| found == bytes)
            .unwrap()
    };
    let last_digest = intact
        .windows(7)
        .rposition(|found| found == b"sha256:")
        .unwrap();
    let control_plane = sandbox.control_plane();
    let _daemon = sandbox.daemon(&control_plane, "n", "default");

    let flipped = |offset: usize| {
        let mut bytes = intact.clone();
        bytes[offset] ^= 1;
        bytes
    };
    for (bytes, cause) in [
        (
            flipped(offset_of(&model.weights.read(2 * MIB as u64, 32))),
            "model.safetensors: it does not have the SHA-256",
        ),
        (
            flipped(offset_of(b"\"layers\": 2")),
            "config.json: it does not have the SHA-256",
        ),
        (
            flipped(offset_of(model.commit.as_bytes())),
            "has another digest",
        ),
        (
            flipped(offset_of(b"org.cncf.model.filepath")),
            "has another digest",
        ),
        (flipped(last_digest + 9), "is damaged"),
        (flipped(offset_of(b"blobs/sha256/")), "is damaged"),
        (intact[..2 * MIB].to_vec(), "cut short"),
        (registry::gzip(&intact), "decompress it"),
        (Vec::new(), "no export"),
    ] {
        sandbox.write("bad.tar", bytes);
        sandbox.shell("rm -rf site");
        sandbox
            .run(&["import", "bad.tar", "--cache-dir", "site"])
            .fails(1, &[cause]);
        assert_eq!(files_in(Path::new(&sandbox.path("site/models"))), [""; 0]);
    }

    sandbox.origin.set_down(true);
    sandbox.write("bad.tar", flipped(offset_of(&model.weights.read(0, 32))));
    control_plane
        .command(&["import", "bad.tar"])
        .fails(1, &["copy a damaged export again"]);
    assert_eq!(
        files_in(Path::new(&sandbox.path("n/blobs")))
            .iter()
            .find(|blob| *blob == model.weights.sha256()),
        None
    );
}

#[test]
fn oras_copies_an_export_to_a_registry_and_back() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", 3 * MIB);
    let exported = sandbox
        .run(&["export", "o/m", "--to", "m.tar", "-o", "json"])
        .succeeds()
        .json();
    let tag = text(&exported["models"][0]["name"]);
    let registry = open_registry(&sandbox);
    let remote = registry.name("team/m:1");

    sandbox.shell(&format!(
        "oras cp -r --from-oci-layout m.tar:{tag} --to-plain-http {remote}"
    ));
    model.assert_in(registry.1.pull("team/m:1", &[]).folder());
    sandbox.shell(&format!("oras pull --plain-http {remote} -o by-oras"));
    model.assert_in(sandbox.path("by-oras"));

    sandbox.shell(&format!(
        "oras cp -r --from-plain-http {remote} --to-oci-layout back:1
         oras cp --from-plain-http {remote} --to-oci-layout bare:1"
    ));
    let imported = sandbox
        .run(&["import", "back", "--cache-dir", "site", "-o", "json"])
        .succeeds()
        .json();
    assert_eq!(imported["models"][0]["commit"], model.commit);
    sandbox
        .run(&["import", "bare", "--cache-dir", "site"])
        .fails(1, &["oras cp -r"]);
}

#[test]
fn a_fleet_takes_up_a_carried_cache_folder() {
    let connected = Sandbox::new();
    let [model, of_release] =
        [("o/m", 3 * MIB), ("o/old", MIB)].map(|(repo, size)| connected.model(repo, size));
    connected.pull("o/m");
    connected
        .spawn_program(RELEASED, &["pull", "o/old"])
        .finish()
        .succeeds();

    let site = air_gapped();
    site.shell(&format!("cp -R {} carrier", connected.cache().display()));
    let control_plane = site.control_plane();
    let daemons = ["carrier", "empty"].map(|node| site.daemon(&control_plane, node, "default"));
    for (name, model) in [("m", &model), ("old", &of_release)] {
        control_plane.assign(name, &format!("o/{name}@{}", model.commit), "default");
        control_plane.wait(name, 2).succeeds();
        model.assert_in(daemons[1].hit(json!({ "name": name })));
    }

    control_plane.command(&["gc", "--pulled"]).succeeds();
    assert_eq!(
        files_in(Path::new(&site.path("carrier/models/_pulled"))),
        [""; 0]
    );
    model.assert_in(daemons[0].hit(json!({ "name": "m" })));

    // A branch is taken from a folder only when someone asks for that.
    let folder = connected.cache().display().to_string();
    control_plane
        .command(&["import", &folder, "-n", "team"])
        .succeeds();
    control_plane
        .command(&["wait", "o/m", "-n", "team", "--nodes", "2"])
        .succeeds();
}

#[test]
fn two_namespaces_models_of_one_source_are_not_imported_into_one() {
    let sandbox = Sandbox::new();
    let server = sandbox.server(&["serve"]);
    for (namespace, size) in [("a", 1), ("b", 2)] {
        sandbox.folder_with_model("tuned", size);
        server.await_revision(&server.push("tuned", &["-n", namespace]));
    }

    let carried = sandbox.cache().display().to_string();
    server
        .command(&["import", &carried])
        .fails(2, &["two different revisions of push://tuned"]);
}
