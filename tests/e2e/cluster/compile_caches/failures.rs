//! Whatever fails, the pod starts as if it had no cache, and an event says why.

use std::fs;

use super::{keys::Caller, *};

/// The pod has compiled its own kernel, so its folder had none.
#[track_caller]
fn assert_started_cold(lab: &Lab, id: &str, cause: &str) {
    assert_eq!(lab.kernel_of(id), id);
    lab.assert_start(id, "Failed", &["empty folder", cause]);
}

#[test]
fn a_pod_starts_without_its_daemon_or_the_control_plane() {
    let lab = turn();
    lab.group("down", &["node2"], json!({}));
    let cache = lab.save_kernels(server("first", "down"));
    lab.lookup("node2", "absent");
    let admit = |name| {
        let gate = json!([{ "name": "test/admitted" }]);
        lab.create(server(name, "down").with_spec("schedulingGates", gate));
    };
    let release = |name| {
        let patch = json!({ "spec": { "schedulingGates": null } });
        lab.patch(&format!("pod {name}"), patch);
    };

    // node3 has no daemon. The one of node1 hangs, and has the only copy.
    let daemon = lab.daemon_pod("node1");
    lab.signal("node1", &daemon, "SIGSTOP");
    lab.create(server("hung-peer", "down").on("node2"));
    lab.create(server("no-daemon", "down").on("node3"));
    lab.create(server("hung-daemon", "down"));
    lab.await_running("hung-peer");
    lab.await_running("hung-daemon");
    lab.signal("node1", &daemon, "SIGCONT");
    assert_started_cold(&lab, "hung-peer", "the archive");
    assert_started_cold(&lab, "no-daemon", "the node's daemon");
    assert_started_cold(&lab, "hung-daemon", "the node's daemon");

    admit("no-control-plane");
    lab.scale(0);
    release("no-control-plane");
    lab.create(Pod::new("not-admitted").compiling("down", "true"));
    lab.await_server("no-control-plane");
    lab.await_server("not-admitted");
    lab.plugin("why pod/not-admitted").fails(1, &[]);

    // The new leader has the archive, and tells of the start that it has missed.
    lab.scale(2);
    assert_started_cold(&lab, "no-control-plane", "control plane");
    eventually("the leader reaches the daemon", || {
        lab.plugin("ls --node node1").code == Some(0)
    });
    lab.lookup("node1", "absent");
    lab.create(server("afterwards", "down"));
    assert_eq!(lab.kernel_of("afterwards"), "first");
    assert!(!is_gone(&lab, &cache));

    admit("no-answer");
    let replicas = lab.items(REPLICAS);
    replicas
        .iter()
        .for_each(|pod| lab.signal("node1", pod, "SIGSTOP"));
    release("no-answer");
    lab.await_running("no-answer");
    replicas
        .iter()
        .for_each(|pod| lab.signal("node1", pod, "SIGCONT"));
    assert_started_cold(&lab, "no-answer", "no answer came within 10s");
}

#[test]
fn a_full_disk_a_slow_link_and_an_oversized_folder_cost_only_the_cache() {
    let lab = turn();
    let spec = json!({ "storage": { "perNamespaceLimit": "2Mi" } });
    lab.group("tight", &["node2"], spec);
    lab.group("far", &["node3"], json!({}));
    // The padding comes after the kernel in the archive, and a pod with no room does without it.
    let script = format!(
        "{COMPILE}; cd /modelcache/compile; test -e pad || head -c 3000000 /dev/zero > pad; true"
    );
    let pod = |name| Pod::new(name).compiling("full", &script).on("node1");
    let sparse = "truncate -s 5G /modelcache/compile/huge";
    lab.create(Pod::new("oversized").compiling("full", sparse).on("node1"));
    lab.lookup("node2", "absent");
    let mut over_limit = pod("over-limit").on("node2");
    over_limit.set_variable("OTHER", "key");
    lab.create(over_limit);
    let cache = lab.save_kernels(pod("first"));

    // The archive would take a minute to reach node3.
    lab.lookup("node3", "absent");
    lab.sh("tc qdisc add dev to-node3 root tbf rate 400kbit burst 16kb latency 50ms");
    let slow_link = lab.afterwards("tc qdisc del dev to-node3 root");
    lab.create(pod("slow-link").on("node3"));

    let mut small = pod("small-volume");
    let memory = json!({ "medium": "Memory", "sizeLimit": "1Mi" });
    let volumes = small.0["spec"]["volumes"].as_array_mut().unwrap();
    volumes.push(json!({ "name": "modelcache-compile", "emptyDir": memory }));
    lab.create(small);
    lab.create(pod("no-room").on("node2"));
    assert_started_cold(&lab, "small-volume", "No space left");
    assert_started_cold(&lab, "no-room", "namespace");
    lab.await_running("slow-link");
    drop(slow_link);
    assert_started_cold(&lab, "slow-link", "did not arrive within 30s");
    assert!(!is_gone(&lab, &cache));

    for (id, cause) in [
        ("oversized", "the limit is 4.0 GiB"),
        ("over-limit", "namespace"),
    ] {
        assert_says(&lab.await_pod_event(id, "CompileCacheNotSaved"), &[cause]);
        lab.await_server(id);
    }
}

#[test]
fn a_damaged_or_hostile_archive_is_dropped_and_replaced() {
    let lab = turn();
    // Only a pod with this name has an empty folder, so that its container uploads nothing.
    let script = format!("test $(hostname) = forger || {{ {COMPILE}; }}");
    let pod = |name| Pod::new(name).compiling("hostile", &script).on("node1");
    lab.create(pod("forger"));
    let sound = lab.save_kernels(server("first", "damaged"));

    // The damage keeps the size and the date, as that of a disk would.
    let archive = archive_on("node1", "h100", &sound);
    let content = fs::read(&archive).unwrap();
    let kernel = content.windows(6).position(|it| it == b"first\n").unwrap();
    flip_bit(&archive, kernel as u64);
    lab.create(server("victim", "damaged"));

    let mut hostile = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_ustar();
    header.set_size(0);
    header.set_mode(0o755);
    header.set_entry_type(tar::EntryType::Symlink);
    hostile
        .append_link(&mut header, "cuda", "/modelcache/tools")
        .unwrap();
    header.set_entry_type(tar::EntryType::Regular);
    hostile
        .append_data(&mut header, "cuda/kernel", &b""[..])
        .unwrap();
    let forger = Caller::of(&lab, "forger", "node1");
    let grant = forger.grant();
    forger
        .upload(&grant, &hostile.into_inner().unwrap())
        .succeeds();
    let forged = lab.get(&format!("compilecache {}", &text(&grant["name"])[1..]));
    lab.create(pod("target"));

    assert_started_cold(&lab, "victim", "damaged");
    assert_started_cold(&lab, "target", "does not follow its folder");
    let uid = lab.pod("target")["metadata"]["uid"].clone();
    let volumes = format!("/var/lib/kubelet/pods/{}/volumes", text(&uid));
    let tools = on_disk("node1", &volumes).join("kubernetes.io~empty-dir/modelcache-tools");
    assert!(tools.join("modelcache").exists() && !tools.join("kernel").exists());

    for (cache, id) in [(sound, "victim"), (forged, "target")] {
        await_drop(&lab, &cache, "damaged or malformed");
        let successor = lab.await_saved(id);
        assert_eq!(successor["metadata"]["name"], cache["metadata"]["name"]);
    }
    lab.create(server("healed", "damaged"));
    assert_eq!(lab.kernel_of("healed"), "victim");
}
