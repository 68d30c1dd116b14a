//! Compares `push` with `pull`, and `export` and `import` with tar. It also measures how soon a
//! pushed adapter is visible in pods.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use crate::{
    download::{DISK, ModelFile, REPO, Tool, Workload, has_files, scratch_folder, warm_up_memory},
    harness::*,
    lab::*,
    median, memory_mib,
    pod::Pod,
    pods::Cluster,
    report::{Report, Table, Times},
    version,
};

const ROUNDS: usize = 5;
const MEMORY_LIMIT_MIB: f64 = 256.0;
const ADAPTER_BYTES: usize = 50 * MIB;
const NODES: [&str; 3] = ["node1", "node2", "node3"];

/// The part `uploads`.
pub fn measure() -> Report {
    let mut table = Table::comparison("2 GiB");
    for (work, file_count) in [("one file", 1), ("four files", 4)] {
        let scratch = scratch_folder();
        let workload = Workload::new(scratch.path(), file_count);
        compare_push(
            &mut table,
            &format!("push, {work}"),
            &workload,
            scratch.path(),
        );
        let on_disk = tempfile::tempdir_in(DISK).unwrap();
        for (medium, folder) in [("a disk", on_disk.path()), ("tmpfs", scratch.path())] {
            compare_with_tar(&mut table, &format!("{work}, {medium}"), &workload, folder);
        }
    }

    Report {
        table: Some(table),
        note: format!("With GNU tar {}.", version("tar", &["--version"])),
    }
}

/// Runs a command after the usual preparations, and returns its seconds and what it printed.
fn time(command: &mut Command, bytes: u64) -> (f64, String) {
    let scratch = scratch_folder();
    nix::unistd::sync();
    warm_up_memory(&scratch.path().join("warm"), bytes);

    let started = Instant::now();
    let ran = command.output().unwrap();
    let seconds = started.elapsed().as_secs_f64();
    assert!(
        ran.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&ran.stderr)
    );
    (seconds, String::from_utf8(ran.stdout).unwrap())
}

struct Push {
    seconds: f64,
    client_mib: f64,
    server_mib: f64,
}

/// Pushes to a new `serve`, whose cache is on tmpfs as that of the pull is.
fn push(workload: &Workload, folder: &Path) -> Push {
    let sandbox = Sandbox::new();
    let server = sandbox.server(&["serve"]);
    server.await_connected(1);

    let mut command = sandbox.command(
        "time",
        &["-f", "%M", "-o", "peak", BINARY, "push", "--name", "m"],
    );
    command
        .args(["--control-plane", &server.address])
        .arg(folder);
    let (seconds, _) = time(&mut command, workload.bytes());

    server.wait("m", 1).succeeds();
    assert!(has_files(
        server.hit(json!({ "name": "m" })).as_ref(),
        &workload.files
    ));
    let client_kib: f64 = fs::read_to_string(sandbox.path("peak"))
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    Push {
        seconds,
        client_mib: client_kib / 1024.0,
        server_mib: memory_mib(&server.process, "VmHWM"),
    }
}

fn compare_push(table: &mut Table, work: &str, workload: &Workload, folder: &Path) {
    let mut pushes = Vec::new();
    let mut pulls = Vec::new();
    for _ in 0..ROUNDS {
        pushes.push(push(workload, folder));
        pulls.push(workload.run(Tool::Modelcache).seconds);
    }

    let times = Times {
        ours: median(pushes.iter().map(|push| push.seconds)),
        other: median(pulls),
    };
    table.add_time_ratio(work, "pull", times, 1.5);
    let highest = |of: fn(&Push) -> f64| pushes.iter().map(of).fold(0.0, f64::max);
    table.add_figure(
        work,
        "peak memory of the command",
        highest(|push| push.client_mib),
        "MiB",
        MEMORY_LIMIT_MIB,
    );
    table.add_figure(
        work,
        "peak memory of the server",
        highest(|push| push.server_mib),
        "MiB",
        MEMORY_LIMIT_MIB,
    );
}

/// tar is followed by a sync of what it wrote, since modelcache syncs too.
fn compare_with_tar(table: &mut Table, work: &str, workload: &Workload, parent: &Path) {
    let folder = tempfile::tempdir_in(parent).unwrap();
    let run = |script: &str| {
        let mut command = Command::new("sh");
        command
            .args(["-ec", script, BINARY])
            .current_dir(&folder)
            .env("HF_ENDPOINT", workload.origin.endpoint());
        time(&mut command, workload.bytes())
    };
    let model = run(&format!("$0 pull {REPO} --cache-dir cache")).1;
    let check = |folder: PathBuf, files: &[ModelFile]| assert!(has_files(&folder, files));

    let [mut exports, mut packs, mut imports, mut unpacks] = [const { Vec::new() }; 4];
    for _ in 0..ROUNDS {
        exports.push(run(&format!("$0 export {REPO} --cache-dir cache --to m.tar")).0);
        let (seconds, imported) = run("$0 import m.tar --cache-dir site");
        imports.push(seconds);
        check(imported.trim().into(), &workload.files);
        run("rm -r m.tar site");

        packs.push(
            run(&format!(
                "tar -cf m.tar -C {} . && sync m.tar",
                model.trim()
            ))
            .0,
        );
        unpacks.push(run("mkdir site && tar -xf m.tar -C site && sync site/*").0);
        check(folder.path().join("site"), &workload.files);
        run("rm -r m.tar site");
    }

    for (command, ours, other) in [("export", exports, packs), ("import", imports, unpacks)] {
        let times = Times {
            ours: median(ours),
            other: median(other),
        };
        table.add_time_ratio(&format!("{command}, {work}"), "tar", times, 1.3);
    }
}

/// The part `adapters`.
pub fn measure_adapters() -> Report {
    let _cluster = Cluster::start("up");
    let lab = Lab::on_new_cluster();
    for node in NODES {
        lab.label(node, "h100");
    }
    lab.await_nodes("cng h100", 3, 3);
    let marks = NODES.map(|node| start_watching_pod(&lab, node));

    let mut table = Table::comparison("50 MiB, three nodes");
    for (work, is_new) in [("a new adapter", true), ("a new revision", false)] {
        let rounds = (0..ROUNDS).map(|round| {
            let name = format!("adapter-{}", if is_new { round } else { 0 });
            time_adapter(&lab, &name, usize::from(is_new) * ROUNDS + round, &marks)
        });
        table.add_figure(
            work,
            "from the push's end until every pod sees it",
            median(rounds),
            "s",
            3.0,
        );
    }

    Report {
        table: Some(table),
        note: "Each is the median of five pushes.".into(),
    }
}

/// Starts a pod that leaves a mark for each `version-N` file that it sees in a member. Returns the
/// folder of those marks on this machine.
fn start_watching_pod(lab: &Lab, node: &str) -> PathBuf {
    let mut pod = Pod::new(node).with_collections("adapters");
    pod.0["spec"]["nodeName"] = json!(node_name(node));
    let script = "while :; do for file in /mnt/models/adapters/*/version-*; do \
                  : > \"/tmp/${file##*/}\"; done; sleep 0.02; done";
    pod.0["spec"]["containers"][0]["command"][2] = json!(script);
    lab.create(pod);

    let uid = text(&lab.await_running(node)["metadata"]["uid"]).to_owned();
    on_disk(
        node,
        &format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/tmp"),
    )
}

fn time_adapter(lab: &Lab, name: &str, version: usize, marks: &[PathBuf]) -> f64 {
    let folder = format!("upload-{version}");
    let mark = format!("version-{version}");
    let weights = Content::noise(version as u64, ADAPTER_BYTES).read(0, ADAPTER_BYTES);
    lab.sandbox
        .write(&format!("{folder}/adapter_model.safetensors"), weights);
    lab.sandbox.write(&format!("{folder}/{mark}"), "");

    // The command is awaited directly, since polling would notice its end late.
    let args = [
        "on",
        "head",
        BINARY,
        "push",
        &folder,
        "--kube",
        "--name",
        name,
        "--group",
        "h100",
        "--collection",
        "adapters",
    ];
    assert!(
        lab.sandbox
            .command(SCRIPT, &args)
            .status()
            .unwrap()
            .success()
    );
    let pushed_at = Instant::now();
    while !marks.iter().all(|folder| folder.join(&mark).exists()) {
        assert!(pushed_at.elapsed() < DEADLINE, "{mark} does not appear");
        std::thread::sleep(Duration::from_millis(5));
    }
    pushed_at.elapsed().as_secs_f64()
}
