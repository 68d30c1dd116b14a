//! Collections and `hubName`, without Kubernetes.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::harness::*;

fn push_adapter(
    sandbox: &Sandbox,
    control_plane: &Server,
    name: &str,
    version: usize,
    more: &[&str],
) {
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        sandbox.write(&format!("{name}/{file}"), version.to_string());
    }
    control_plane.push(name, &[&["--collection", "adapters"], more].concat());
}

/// Reads a member as a server does that resolves its link once.
fn version_of(member: &Path) -> Option<usize> {
    let folder = member.canonicalize().ok()?;
    let [config, weights] = ["adapter_config.json", "adapter_model.safetensors"]
        .map(|file| fs::read_to_string(folder.join(file)).unwrap());
    assert_eq!(config, weights);
    config.parse().ok()
}

#[test]
fn a_member_appears_changes_and_goes_whole_on_every_node() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    let _daemons = ["a", "b"].map(|node| sandbox.daemon(&control_plane, node, "default"));
    let members = ["a", "b"]
        .map(|node| Path::new(&sandbox.path(node)).join("views/collections/default/adapters/sql"));
    let await_version = |version| {
        eventually("both nodes show it", || {
            members.iter().all(|member| version_of(member) == version)
        })
    };
    push_adapter(&sandbox, &control_plane, "sql", 1, &[]);
    await_version(Some(1));
    let first = members[0].canonicalize().unwrap();

    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                assert!(members.iter().all(|member| version_of(member).is_some()));
                std::thread::yield_now();
            }
        });
        let changing = scope.spawn(|| {
            for version in 2..=5 {
                push_adapter(&sandbox, &control_plane, "sql", version, &[]);
                await_version(Some(version));
            }
        });
        let outcome = changing.join();
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });

    push_adapter(&sandbox, &control_plane, "foreign", 9, &["-n", "other"]);
    eventually("the other namespace has its own", || {
        version_of(
            sandbox
                .path("a/views/collections/other/adapters/foreign")
                .as_ref(),
        ) == Some(9)
    });
    assert!(!members[0].with_file_name("foreign").exists());

    control_plane.unassign("sql");
    await_version(None);
    let report = control_plane.command(&["gc"]).succeeds().stdout;
    assert!(!report.contains("sql"), "it would free nothing: {report}");
    assert_eq!(version_of(&first), Some(1), "a reader can finish");
}

#[test]
fn a_replaced_members_files_go_after_the_stated_time_and_a_lost_connection_takes_nothing() {
    let sandbox = Sandbox::new();
    let mut control_plane = sandbox.control_plane();
    let mut daemon = sandbox.daemon_with(&control_plane, "n", &["--keep-replaced-members", "1s"]);
    let member = Path::new(&sandbox.path("n")).join("views/collections/default/adapters/sql");
    let folders = [1, 2].map(|version| {
        push_adapter(&sandbox, &control_plane, "sql", version, &[]);
        eventually("it shows", || {
            fs::read_to_string(member.join("adapter_config.json"))
                .is_ok_and(|found| found == version.to_string())
        });
        member.canonicalize().unwrap()
    });
    eventually("the first has gone", || !folders[0].exists());

    control_plane.process.kill();
    daemon.process.terminate();
    sandbox.shell(
        "rm -f n/desired.*; mkdir n/views/collections/default/adapters/.revisions/stale.0.0",
    );
    daemon.start_again();
    eventually("the folder has been looked at", || {
        !folders[1].with_file_name("stale.0.0").exists()
    });
    assert_eq!(version_of(&member), Some(2));
}

#[test]
fn a_damaged_member_is_replaced() {
    let sandbox = Sandbox::new();
    let model = sandbox.model("o/m", MIB);
    let server = sandbox.server(&["serve"]);
    server.assign_spec(
        "m",
        json!({ "source": "o/m", "nodeGroups": ["default"], "collection": "all" }),
    );
    let weights = sandbox
        .cache()
        .join("views/collections/default/all/m/model.safetensors");
    eventually("it shows", || model.weights.is_in(&weights));

    flip_bit(&weights, 7);
    server.command(&["verify"]).fails(1, &[]);
    eventually("it is right again", || model.weights.is_in(&weights));
}

#[test]
fn the_real_hub_client_finds_a_model_from_s3_by_its_hub_name() {
    let sandbox = Sandbox::new();
    let minio = sandbox.site().minio(&[]);
    let weights = Content::noise(1, MIB);
    minio.upload(&[
        ("m/model.safetensors", &weights),
        ("m/config.json", &Content::new("{}")),
    ]);
    let site = Sandbox::new().with_variables(&sandbox, &minio.access());
    let server = site.server(&["serve"]);
    let spec =
        json!({ "source": minio.uri("m"), "nodeGroups": ["default"], "hubName": "acme/mirrored" });
    server.assign_spec("m", spec);

    let hub_cache = site.cache().join("views/hub/default");
    let main = hub_cache.join("models--acme--mirrored/refs/main");
    eventually("it has its name", || main.exists());
    let found = site
        .find_with_hub_client(hub_cache.to_str().unwrap(), "acme/mirrored")
        .folder();
    assert!(weights.is_in(&found.join("model.safetensors")));

    server.unassign("m");
    eventually("the name has gone", || !main.exists());
}

#[test]
fn a_malformed_collection_or_hub_name_is_refused() {
    let sandbox = Sandbox::new();
    let control_plane = sandbox.control_plane();
    for (mut spec, cause) in [
        (json!({ "collection": "../up" }), "not a valid name"),
        (json!({ "collection": "c".repeat(53) }), "52 characters"),
        (json!({ "collection": "c", "copies": 1 }), "drop copies"),
        (json!({ "hubName": "a/b/c" }), "write owner/model"),
        (json!({ "hubName": "a--b/c" }), "write owner/model"),
        (
            json!({ "include": ["*.json"] }),
            "give filters to `modelcache push`",
        ),
    ] {
        spec["source"] = json!("push://m");
        spec["nodeGroups"] = json!(["g"]);
        control_plane.refuses(
            "ControlPlane/AssignModel",
            json!({ "name": "m", "spec": spec }),
            &["InvalidArgument", cause],
        );
    }
}
