//! Measures how long many cold nodes take to download one model, when they share a slow network
//! connection to the origin.

use std::{
    net::TcpListener,
    path::Path,
    process::{Command, Stdio},
    time::Instant,
};

use nix::sched::{CloneFlags, unshare};

use crate::{
    download::{ModelFile, REPO, has_files, push_model},
    harness::*,
    median,
    report::{Report, Table, Target},
    version,
};

const NODES: usize = 8;
const FILES: usize = 4;
const FILE_BYTES: usize = 128 * MIB;
const ROUNDS: usize = 3;
/// The target for the time of [`NODES`] nodes, divided by the time of one node.
const MAX_RATIO: f64 = 1.25;

/// A model on an origin whose bandwidth is limited.
struct SlowOrigin {
    /// The sandbox that owns the origin.
    hub: Sandbox,
    files: Vec<ModelFile>,
}

/// A finished download of the model to one or more nodes.
struct Download {
    seconds: f64,
    /// The model's folder on each node.
    folders: Vec<String>,
}

/// The cost of one download.
struct Run {
    seconds: f64,
    /// The bytes that the origin sent, divided by the size of the model.
    copies_from_origin: f64,
}

/// One tool's row of the table.
struct Figures {
    one_node_seconds: f64,
    all_nodes_seconds: f64,
    /// The highest [`Run::copies_from_origin`] of the downloads to all nodes.
    copies_from_origin: f64,
}

impl Figures {
    fn ratio(&self) -> f64 {
        self.all_nodes_seconds / self.one_node_seconds
    }

    fn cells(&self, tool: &str) -> Vec<String> {
        vec![
            tool.to_owned(),
            format!("{:.1} s", self.one_node_seconds),
            format!("{:.1} s", self.all_nodes_seconds),
            format!("{:.2}", self.ratio()),
            format!("{:.2}", self.copies_from_origin),
        ]
    }
}

pub fn measure() -> Report {
    let origin = SlowOrigin::start();
    let ours = measure_modelcache(&origin);
    let hf = measure_hf(&origin);

    let mut table = Table::new(&[
        "512 MiB in four files",
        "One node",
        "Eight nodes",
        "Ratio",
        "Copies from the origin",
    ]);
    // The target is for the ratio, so it is shown right after that column.
    table.show_targets_before(4);

    let target = Target {
        description: format!("at most {MAX_RATIO}"),
        is_met: ours.ratio() <= MAX_RATIO,
    };
    table.add_row(ours.cells("modelcache"), Some(target));
    table.add_row(hf.cells("`hf download`"), None);
    Report {
        table: Some(table),
        note: format!("With hf {}.", version("hf", &["version"])),
    }
}

fn measure_modelcache(origin: &SlowOrigin) -> Figures {
    let mut one_node = Vec::new();
    let mut all_nodes = Vec::new();
    for _ in 0..ROUNDS {
        one_node.push(origin.run(download_with_modelcache, 1));
        all_nodes.push(origin.run(download_with_modelcache, NODES));
    }

    let copies = all_nodes.iter().map(|run| run.copies_from_origin);
    Figures {
        one_node_seconds: median(one_node.iter().map(|run| run.seconds)),
        all_nodes_seconds: median(all_nodes.iter().map(|run| run.seconds)),
        copies_from_origin: copies.fold(0.0, f64::max),
    }
}

fn measure_hf(origin: &SlowOrigin) -> Figures {
    let one_node = origin.run(download_with_hf, 1);
    let all_nodes = origin.run(download_with_hf, NODES);
    Figures {
        one_node_seconds: one_node.seconds,
        all_nodes_seconds: all_nodes.seconds,
        copies_from_origin: all_nodes.copies_from_origin,
    }
}

impl SlowOrigin {
    fn start() -> Self {
        let files: Vec<ModelFile> = (0..FILES)
            .map(|index| ModelFile {
                name: format!("part-{index}.safetensors"),
                content: Content::noise(index as u64, FILE_BYTES),
            })
            .collect();
        let hub = Sandbox::with(TestOrigin::on(rate_limited_listeners(), None));
        push_model(&hub.origin, &files);
        Self { hub, files }
    }

    /// Downloads the model to this many nodes in a new sandbox, and checks each node's files.
    fn run(&self, download_to: fn(&Sandbox, usize) -> Download, nodes: usize) -> Run {
        let sandbox = Sandbox::new().with_variables(&self.hub, &[]);
        let sent_before = self.hub.origin.bytes_sent();

        let download = download_to(&sandbox, nodes);
        for folder in &download.folders {
            assert!(has_files(Path::new(folder), &self.files), "wrong bytes");
        }

        let sent = self.hub.origin.bytes_sent() - sent_before;
        Run {
            seconds: download.seconds,
            copies_from_origin: sent as f64 / (FILES * FILE_BYTES) as f64,
        }
    }
}

/// Starts a daemon for each node. The time runs from the assignment until all nodes are ready.
fn download_with_modelcache(sandbox: &Sandbox, nodes: usize) -> Download {
    let control_plane = sandbox.control_plane();
    let daemons: Vec<_> = (0..nodes)
        .map(|index| sandbox.daemon(&control_plane, &format!("n{index}"), "g"))
        .collect();

    let started = Instant::now();
    control_plane.assign("m", REPO, "g");
    control_plane.wait("m", nodes).succeeds();
    let seconds = started.elapsed().as_secs_f64();

    let folders = daemons
        .iter()
        .map(|daemon| daemon.hit(json!({ "name": "m" })))
        .collect();
    Download { seconds, folders }
}

/// Runs one `hf download` for each node, all at once. The time runs until the last one ends.
fn download_with_hf(sandbox: &Sandbox, nodes: usize) -> Download {
    let started = Instant::now();
    let folders: Vec<String> = (0..nodes)
        .map(|index| sandbox.path(&index.to_string()))
        .collect();

    let children: Vec<_> = folders
        .iter()
        .map(|folder| {
            let args = ["download", REPO, "--local-dir", folder.as_str(), "--quiet"];
            let mut command = sandbox.command("hf", &args);
            command.stdout(Stdio::null()).spawn().unwrap()
        })
        .collect();
    for mut child in children {
        assert!(child.wait().unwrap().success());
    }

    let seconds = started.elapsed().as_secs_f64();
    Download { seconds, folders }
}

/// Binds the origin's two listeners in a new network namespace, whose outgoing traffic is limited
/// to 400 Mbit/s. The namespace exists for as long as the listeners do.
fn rate_limited_listeners() -> [TcpListener; 2] {
    // This runs on a new thread, because `unshare` moves the thread that calls it.
    let listen_in_new_namespace = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        run_script(&format!(
            "ip link add name inner type veth peer name outer netns {}
             ip addr add 10.76.0.2/24 dev inner; ip link set inner up
             tc qdisc add dev inner root tbf rate 400mbit burst 256k latency 50ms",
            std::process::id()
        ));
        ["10.76.0.2:80", "10.76.0.2:81"].map(|address| TcpListener::bind(address).unwrap())
    };
    let listeners = std::thread::spawn(listen_in_new_namespace).join().unwrap();

    run_script("ip addr add 10.76.0.1/24 dev outer; ip link set outer up");
    listeners
}

fn run_script(script: &str) {
    let status = Command::new("sh").args(["-ec", script]).status().unwrap();
    assert!(status.success(), "{script}; use tests/bench/run");
}
