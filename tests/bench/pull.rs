//! `modelcache pull` beside curl and `hf download`.

use std::{
    fmt::Write,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use crate::{
    harness::{BINARY, Content, Sandbox, TestOrigin},
    median, verdict, version,
};

const TOTAL_MIB: u64 = 2048;
const CAP: u64 = 40_000_000;
const KSERVE: &str = "import sys, kserve_storage; kserve_storage.Storage.download(sys.argv[1], '.')";
const MOST_MEMORY_MIB: f64 = 192.0;

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Modelcache,
    Curl,
    Hf,
    S5cmd,
    Kserve,
}

struct Bench {
    origin: TestOrigin,
    files: Vec<(String, Content)>,
    output: PathBuf,
    source: String,
    variables: Vec<(&'static str, String)>,
}

struct Figures {
    seconds: f64,
    memory_mib: f64,
}

impl Bench {
    fn new(scratch: &Path, count: u64) -> Self {
        let file = |index| {
            let name = format!("part-{index}.safetensors");
            (name.clone(), Content::noise_on_disk(index, TOTAL_MIB / count, &scratch.join(name)))
        };
        let (origin, files): (_, Vec<_>) = (TestOrigin::start(), (0..count).map(file).collect());
        origin.push("bench/model", "main", &files.iter().map(|(name, it)| (name.as_str(), it)).collect::<Vec<_>>());
        Self { origin, files, output: scratch.join("output"), source: "bench/model".into(), variables: Vec::new() }
    }

    /// From an empty folder, in a fresh process. The files are compared afterwards.
    fn run(&self, tool: Tool) -> Figures {
        fs::create_dir(&self.output).unwrap();
        warm_up_memory(&self.output.join("warm"));
        let mut command = Command::new("time");
        command.env_clear().env("PATH", std::env::var("PATH").unwrap()).env("HOME", &self.output);
        command.env("HF_ENDPOINT", self.origin.endpoint()).current_dir(&self.output).args(["-f", "%M", "-o", "peak"]);
        command.envs(self.variables.clone()).env("AWS_EC2_METADATA_DISABLED", "true");
        let url = |(name, _): &(String, _)| format!("{}/bench/model/resolve/main/{name}", self.origin.endpoint());
        match tool {
            Tool::Modelcache => command.args([BINARY, "pull", &self.source]),
            Tool::Curl => {
                command.args(["curl", "-fsSL", "--parallel", "--remote-name-all"]).args(self.files.iter().map(url))
            }
            Tool::Hf => command.args(["hf", "download", "bench/model", "--local-dir", ".", "--quiet"]),
            Tool::S5cmd => command.args(["s5cmd", "--log", "error", "cp", &format!("{}/*", self.source), "./"]),
            Tool::Kserve => command.args(["kserve-python", "-c", KSERVE, &self.source]),
        };
        let started = Instant::now();
        let ran = command.output().expect("GNU time is installed");
        let seconds = started.elapsed().as_secs_f64();
        assert!(ran.status.success(), "{command:?}: {}", String::from_utf8_lossy(&ran.stderr));

        let printed = String::from_utf8(ran.stdout).unwrap();
        let folder = if tool == Tool::Modelcache { printed.trim().into() } else { self.output.clone() };
        assert!(
            self.files.iter().all(|(name, content)| content.is_in(&folder.join(name))),
            "{command:?} gave wrong bytes"
        );
        let kib: f64 = fs::read_to_string(self.output.join("peak")).unwrap().trim().parse().unwrap();
        fs::remove_dir_all(&self.output).unwrap();
        Figures { seconds, memory_mib: kib / 1024.0 }
    }

    /// The tools take turns, so that a slow minute hits all alike. Gives the median time and the highest memory.
    fn compare<const N: usize>(&self, tools: [Tool; N], rounds: usize) -> [Figures; N] {
        let rounds: Vec<_> = (0..rounds).map(|_| tools.map(|tool| self.run(tool))).collect();
        std::array::from_fn(|tool| {
            let memory_mib = rounds.iter().map(|round| round[tool].memory_mib).fold(0.0, f64::max);
            Figures { seconds: median(rounds.iter().map(|round| round[tool].seconds)), memory_mib }
        })
    }
}

/// A virtual machine hands idle memory back to its host, and touching it again can double any tool's time at random.
fn warm_up_memory(scratch: &Path) {
    let (mut file, block) = (fs::File::create(scratch).unwrap(), vec![1; 1 << 20]);
    (0..TOTAL_MIB + 512).for_each(|_| std::io::Write::write_all(&mut file, &block).unwrap());
    fs::remove_file(scratch).unwrap();
}

pub fn measure() -> String {
    let mut table =
        "| 2 GiB | Measure | modelcache | Peer | Ratio | Target | |\n|---|---|---|---|---|---|---|\n".to_owned();
    let mut row = |work: &str, measure: &str, [ours, theirs, ratio]: [String; 3], target: &str, is_met: bool| {
        writeln!(table, "| {work} | {measure} | {ours} | {theirs} | {ratio} | {target} | {} |", verdict(is_met))
            .unwrap();
    };
    let times = |ours: &Figures, theirs: &Figures, ratio: f64| {
        [format!("{:.2} s", ours.seconds), format!("{:.2} s", theirs.seconds), format!("{ratio:.2}")]
    };
    for (work, count) in [("one file", 1), ("four files", 4)] {
        eprintln!("{work}");
        let scratch = tempfile::tempdir_in("/dev/shm").expect("/dev/shm has room for 4 GiB");
        let bench = Bench::new(scratch.path(), count);
        let [ours, curl, hf] = bench.compare([Tool::Modelcache, Tool::Curl, Tool::Hf], 7);
        let (slower, faster) = (ours.seconds / curl.seconds, hf.seconds / ours.seconds);
        row(work, "time, against curl", times(&ours, &curl, slower), "at most 1.25", slower <= 1.25);
        row(work, "speed, against hf", times(&ours, &hf, faster), "at least 2.5", faster >= 2.5);

        bench.origin.behave(|manner| manner.bytes_per_second_per_connection = Some(CAP));
        let [capped, capped_hf] = bench.compare([Tool::Modelcache, Tool::Hf], 3);
        let faster = capped_hf.seconds / capped.seconds;
        row(
            work,
            "speed at 40 MB/s a connection, against hf",
            times(&capped, &capped_hf, faster),
            "at least 10",
            faster >= 10.0,
        );

        let memory = ours.memory_mib.max(capped.memory_mib);
        let cells = [format!("{memory:.0} MiB"), format!("{:.0} MiB", hf.memory_mib), String::new()];
        row(work, "peak memory, beside hf", cells, "at most 192 MiB", memory <= MOST_MEMORY_MIB);
    }

    format!("{table}\nWith curl {} and hf {}.", version("curl", &["-V"]), version("hf", &["version"]))
}

pub fn measure_from_minio() -> String {
    let mut table =
        "| 2 GiB from MinIO | Measure | modelcache | Peer | Ratio | Target | |\n|---|---|---|---|---|---|---|\n"
            .to_owned();
    for (work, count) in [("one file", 1), ("four files", 4)] {
        let (scratch, sandbox) = (tempfile::tempdir_in("/dev/shm").unwrap(), Sandbox::new());
        let (mut bench, minio) =
            (Bench::new(scratch.path(), count), sandbox.site().minio(&[("MINIO_API_ODIRECT", "off")]));
        for (name, content) in &bench.files {
            minio.upload_as(Some("sha256"), &[(&format!("m/{name}"), content)]);
        }
        bench.source = minio.uri("m");
        bench.variables =
            [minio.variables.clone(), vec![("S3_ENDPOINT_URL", minio.url.clone()), ("AWS_REGION", "us-east-1".into())]]
                .concat();
        let [ours, s5cmd, kserve] =
            bench.compare([Tool::Modelcache, Tool::S5cmd, Tool::Kserve], 5).map(|it| it.seconds);
        let (slower, faster) = (ours / s5cmd, kserve / ours);
        writeln!(
            table,
            "| {work} | time, against s5cmd | {ours:.2} s | {s5cmd:.2} s | {slower:.2} | at most 1.2 | {} |",
            verdict(slower <= 1.2)
        )
        .unwrap();
        writeln!(
            table,
            "| {work} | speed, against kserve-storage | {ours:.2} s | {kserve:.2} s | {faster:.2} | at least 2 | {} |",
            verdict(faster >= 2.0)
        )
        .unwrap();
    }
    let kserve =
        version("kserve-python", &["-c", "import importlib.metadata as it; print(it.version('kserve-storage'))"]);
    format!("{table}\nWith s5cmd {} and kserve-storage {kserve}.", version("s5cmd", &["version"]))
}
