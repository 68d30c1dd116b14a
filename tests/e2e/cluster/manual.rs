//! Runs the manual's code blocks that no other test runs.

use nix::sched::{CloneFlags, unshare};

use super::lab::*;
use crate::harness::*;

/// The commands run in a network namespace of their own, because they use the default ports. The
/// test origin is the Hub there.
#[test]
fn the_commands_without_kubernetes_work_as_written() {
    let inside = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let mut sandbox = Sandbox::new();
        let binaries = std::path::Path::new(BINARY).parent().unwrap().display();
        sandbox.set("PATH", &format!("{binaries}:{}", sandbox.variables["PATH"]));
        let start = |script: &str| sandbox.spawn_program("bash", &["-ec", script]);
        let run = |script: &str| start(script).finish().succeeds().stdout;
        run("ip link set lo up");
        let model = sandbox.model("HuggingFaceTB/SmolLM2-135M-Instruct", MIB);
        let _ = sandbox.model("Qwen/Qwen3-0.6B", 99);
        model.assert_in(run(&documented("first pull")).lines().last().unwrap());
        let block = documented("pull").replace(
            "https://example.com/tiny.gguf",
            &sandbox.origin.put("tiny.gguf", &model.weights),
        );
        assert_says(
            &run(&format!("digest={}; {block}", model.weights.sha256())),
            &["/models/"],
        );

        sandbox.folder_with_model("model", 9);
        run(&documented("sign"));
        sandbox.publish("model", "acme/model");
        let ran = start(&documented("signed pull")).finish().succeeds();
        assert_says(&ran.stderr, &["signed by ml-platform"]);

        let mut servers = start(&format!(
            "trap 'kill $(jobs -p); wait' EXIT\n{}wait",
            documented("servers")
        ));
        eventually("they listen", || {
            servers.stderr().matches("listening on").count() == 3
        });
        let ran = start(&documented("two nodes")).finish();
        let tools =
            start("modelcache ls; modelcache verify; modelcache gc; modelcache doctor").finish();
        servers.terminate();
        model.assert_in(ran.succeeds().stdout.lines().last().unwrap());
        assert_says(
            &tools.succeeds().stdout,
            &["TOTAL", "Whole", "freed 0 B", "it reaches b"],
        );

        let block = documented("hub endpoint");
        let (server, client) = block.split_once(" &\n").unwrap();
        let mut endpoint = start(&format!("exec {server}"));
        endpoint.logged("the Hub endpoint is at");
        let sent = sandbox.origin.bytes_sent();
        assert_says(&run(client), &[&model.commit]);
        assert_eq!(sandbox.origin.bytes_sent(), sent, "it has the pulled files");
        endpoint.terminate();

        let mut serve = sandbox.spawn(&["serve"]);
        serve.logged("listening on");
        assert_says(
            &run(&documented("serve")),
            &[&model.commit, r#""hit":true"#],
        );
    };
    std::thread::spawn(inside).join().unwrap();
}

#[test]
fn the_values_and_resources_are_accepted() {
    let lab = turn();
    lab.namespace("team-a");
    let file = |name| {
        lab.sandbox.write(
            "block.yaml",
            documented(name).replace("name: h100", "name: documented"),
        )
    };
    assert_says(
        &lab.sh(&format!(
            "helm template {CHART} --values {}",
            file("values")
        )),
        &["/mnt/nvme/modelcache"],
    );
    lab.sh(&format!(
        "kubectl create --validate=strict -f {}",
        file("group")
    ));
    lab.await_condition("cng documented", "Ready=True/NoNodes");
    lab.sh(&format!(
        "kubectl create --validate=strict -f {}",
        file("model")
    ));
    lab.sh(&format!(
        "kubectl create --validate=strict -f {}",
        file("policy")
    ));
    lab.await_condition("modelpolicy production", "Ready=True/Warns");
    lab.sh(&documented("refresh").replace("kubectl", "kubectl -n team-a"));
}
