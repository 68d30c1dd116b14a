//! Many cold nodes behind one narrow link to the origin.

use std::{net::TcpListener, path::Path, process::Command, time::Instant};

use nix::sched::{CloneFlags, unshare};

use crate::{harness::*, median, verdict, version};

const NODES: usize = 8;
const FILES: u64 = 4;
const FILE_BYTES: usize = 128 * MIB;

fn sh(script: &str) {
    assert!(
        Command::new("sh")
            .args(["-ec", script])
            .status()
            .unwrap()
            .success(),
        "{script}; use tests/bench/run"
    );
}

/// The listeners keep their network alive.
fn shaped_listeners() -> [TcpListener; 2] {
    let inside = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        sh(&format!(
            "ip link add name inner type veth peer name outer netns {}
             ip addr add 10.76.0.2/24 dev inner; ip link set inner up
             tc qdisc add dev inner root tbf rate 400mbit burst 256k latency 50ms",
            std::process::id()
        ));
        ["10.76.0.2:80", "10.76.0.2:81"].map(|address| TcpListener::bind(address).unwrap())
    };
    let listeners = std::thread::spawn(inside).join().unwrap();
    sh("ip addr add 10.76.0.1/24 dev outer; ip link set outer up");
    listeners
}

struct Fleet {
    hub: Sandbox,
    files: Vec<(String, Content)>,
}

impl Fleet {
    /// `fetch` gives the folders. Returns the seconds that it reports, and the copies that the origin sent.
    fn run(&self, fetch: impl FnOnce(&Sandbox) -> (f64, Vec<String>)) -> (f64, f64) {
        let sandbox = Sandbox::new().with_variables(&self.hub, &[]);
        let sent = self.hub.origin.bytes_sent();
        let (seconds, folders) = fetch(&sandbox);
        let is_whole = |folder| {
            self.files
                .iter()
                .all(|(name, it)| it.is_in(&Path::new(folder).join(name)))
        };
        assert!(folders.iter().all(is_whole), "wrong bytes");
        (
            seconds,
            (self.hub.origin.bytes_sent() - sent) as f64 / (FILES as usize * FILE_BYTES) as f64,
        )
    }

    fn ours(&self, count: usize) -> (f64, f64) {
        self.run(|sandbox| {
            let control_plane = sandbox.control_plane();
            let nodes: Vec<_> = (0..count)
                .map(|it| sandbox.daemon(&control_plane, &format!("n{it}"), "g"))
                .collect();
            let started = Instant::now();
            control_plane.assign("m", "bench/model", "g");
            control_plane.wait("m", count).succeeds();
            (
                started.elapsed().as_secs_f64(),
                nodes
                    .iter()
                    .map(|node| node.hit(json!({ "name": "m" })))
                    .collect(),
            )
        })
    }

    fn hf(&self, count: usize) -> (f64, f64) {
        self.run(|sandbox| {
            let (started, folders): (_, Vec<_>) = (
                Instant::now(),
                (0..count).map(|it| sandbox.path(&it.to_string())).collect(),
            );
            let start = |folder: &String| {
                let mut command = sandbox.command(
                    "hf",
                    &["download", "bench/model", "--local-dir", folder, "--quiet"],
                );
                command.stdout(std::process::Stdio::null()).spawn().unwrap()
            };
            let copies: Vec<_> = folders.iter().map(start).collect();
            assert!(
                copies
                    .into_iter()
                    .all(|mut copy| copy.wait().unwrap().success())
            );
            (started.elapsed().as_secs_f64(), folders)
        })
    }
}

pub fn measure() -> String {
    let files: Vec<_> = (0..FILES)
        .map(|it| {
            (
                format!("part-{it}.safetensors"),
                Content::noise(it, FILE_BYTES),
            )
        })
        .collect();
    let hub = Sandbox::with(TestOrigin::on(shaped_listeners(), None));
    hub.origin.push(
        "bench/model",
        "main",
        &files
            .iter()
            .map(|(name, it)| (name.as_str(), it))
            .collect::<Vec<_>>(),
    );
    let fleet = Fleet { hub, files };

    let rounds: Vec<_> = (0..3).map(|_| [fleet.ours(1), fleet.ours(NODES)]).collect();
    let [one, many] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side].0)));
    let copies = rounds.iter().map(|round| round[1].1).fold(0.0, f64::max);
    let (hf_one, _) = fleet.hf(1);
    let (hf_many, hf_copies) = fleet.hf(NODES);
    let ratio = many / one;
    let hf_ratio = hf_many / hf_one;
    format!(
        "| 512 MiB in four files | One node | Eight nodes | Ratio | Target | | Copies from the origin |\n\
         |---|---|---|---|---|---|---|\n\
         | modelcache | {one:.1} s | {many:.1} s | {ratio:.2} | at most 1.25 | {} | {copies:.2} |\n\
         | `hf download` | {hf_one:.1} s | {hf_many:.1} s | {hf_ratio:.2} | | | {hf_copies:.2} |\n\nWith hf {}.",
        verdict(ratio <= 1.25),
        version("hf", &["version"])
    )
}
