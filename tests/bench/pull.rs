//! `modelcache pull` beside other downloaders.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use crc_fast::CrcAlgorithm;

use crate::{
    harness::{BINARY, Content, Sandbox, TestOrigin},
    median,
    table::Table,
    version,
};

const TOTAL_MIB: u64 = 2048;
const CAP: u64 = 40_000_000;
const KSERVE: &str =
    "import sys, kserve_storage; kserve_storage.Storage.download(sys.argv[1], '.')";
/// With the settings that huggingface_hub gave it.
const HF_TRANSFER: &str = "import sys, hf_transfer\nfor url in sys.argv[1:]: hf_transfer.download(url, url.split('/')[-1], 100, 10 << 20, 3, 5)";
const MOST_MEMORY_MIB: f64 = 192.0;
const DISK: &str = "/var/tmp";

#[derive(Clone, Copy, PartialEq)]
enum Tool {
    Modelcache,
    Curl,
    Hf,
    S5cmd,
    Kserve,
    HfTransfer,
    Aria2,
    Dd,
}

struct Bench {
    origin: TestOrigin,
    files: Vec<(String, Content)>,
    scratch: PathBuf,
    output: PathBuf,
    source: String,
    variables: Vec<(&'static str, String)>,
}

struct Figures {
    seconds: f64,
    memory_mib: f64,
    log: String,
}

impl Bench {
    fn new(scratch: &Path, count: u64) -> Self {
        let file = |index| {
            let name = format!("part-{index}.safetensors");
            (
                name.clone(),
                Content::noise_on_disk(index, TOTAL_MIB / count, &scratch.join(name)),
            )
        };
        Self::of(scratch, (0..count).map(file).collect())
    }

    fn of(scratch: &Path, files: Vec<(String, Content)>) -> Self {
        let origin = TestOrigin::start();
        let source = "hf://bench/model".into();
        origin.push(
            "bench/model",
            "main",
            &files
                .iter()
                .map(|(name, it)| (name.as_str(), it))
                .collect::<Vec<_>>(),
        );
        Self {
            origin,
            files,
            scratch: scratch.into(),
            output: scratch.join("output"),
            source,
            variables: Vec::new(),
        }
    }

    /// From an empty folder, in a fresh process. The files are compared afterwards.
    fn run(&self, tool: Tool) -> Figures {
        fs::create_dir(&self.output).unwrap();
        // Else this run would pay for the removal of the last one's files.
        nix::unistd::sync();
        warm_up_memory(&self.scratch.join("warm"));
        let mut command = Command::new("time");
        command
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap())
            .env("HOME", &self.output);
        command
            .env("HF_ENDPOINT", self.origin.endpoint())
            .current_dir(&self.output)
            .args(["-f", "%M", "-o", "peak"]);
        command
            .envs(self.variables.clone())
            .env("AWS_EC2_METADATA_DISABLED", "true");
        let url = |(name, _): &(String, _)| {
            format!("{}/bench/model/resolve/main/{name}", self.origin.endpoint())
        };
        match tool {
            Tool::Modelcache => command.args([BINARY, "pull", &self.source]),
            Tool::Curl => command
                .args(["curl", "-fsSL", "--parallel", "--remote-name-all"])
                .args(self.files.iter().map(url)),
            Tool::Hf => command.args([
                "hf",
                "download",
                "bench/model",
                "--local-dir",
                ".",
                "--quiet",
            ]),
            Tool::S5cmd => command.args([
                "s5cmd",
                "--log",
                "error",
                "cp",
                &format!("{}/*", self.source),
                "./",
            ]),
            Tool::Kserve => command.args(["kserve-python", "-c", KSERVE, &self.source]),
            Tool::HfTransfer => command
                .args(["hf-transfer-python", "-c", HF_TRANSFER])
                .args(self.files.iter().map(url)),
            Tool::Aria2 => {
                let entry = |it: &(String, Content)| {
                    format!(
                        "{}\n out={}\n checksum=sha-256={}\n",
                        url(it),
                        it.0,
                        it.1.sha256()
                    )
                };
                fs::write(
                    self.output.join("list"),
                    self.files.iter().map(entry).collect::<String>(),
                )
                .unwrap();
                command.args([
                    "aria2c",
                    "-q",
                    "-x16",
                    "-s16",
                    "--file-allocation=none",
                    "--input-file=list",
                ])
            }
            Tool::Dd => {
                let name = &self.files[0].0;
                command.args([
                    "dd",
                    "bs=4M",
                    "conv=fsync",
                    &format!("if={}/{name}", self.scratch.display()),
                    &format!("of={name}"),
                ])
            }
        };
        let started = Instant::now();
        let ran = command.output().expect("GNU time is installed");
        let seconds = started.elapsed().as_secs_f64();
        assert!(
            ran.status.success(),
            "{command:?}: {}",
            String::from_utf8_lossy(&ran.stderr)
        );

        let printed = String::from_utf8(ran.stdout).unwrap();
        let folder = if tool == Tool::Modelcache {
            printed.trim().into()
        } else {
            self.output.clone()
        };
        assert!(
            self.files
                .iter()
                .all(|(name, content)| content.is_in(&folder.join(name))),
            "{command:?} gave wrong bytes"
        );
        let kib: f64 = fs::read_to_string(self.output.join("peak"))
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        fs::remove_dir_all(&self.output).unwrap();
        Figures {
            seconds,
            memory_mib: kib / 1024.0,
            log: String::from_utf8_lossy(&ran.stderr).into(),
        }
    }

    /// The tools take turns, so that a slow minute hits all alike. Gives the median time and the highest memory.
    fn compare<const N: usize>(&self, tools: [Tool; N], rounds: usize) -> [Figures; N] {
        let rounds: Vec<_> = (0..rounds)
            .map(|_| tools.map(|tool| self.run(tool)))
            .collect();
        std::array::from_fn(|tool| {
            let memory_mib = rounds
                .iter()
                .map(|round| round[tool].memory_mib)
                .fold(0.0, f64::max);
            Figures {
                seconds: median(rounds.iter().map(|round| round[tool].seconds)),
                memory_mib,
                log: String::new(),
            }
        })
    }
}

/// A virtual machine hands idle memory back to its host, and touching it again can double any tool's time at random.
fn warm_up_memory(scratch: &Path) {
    let mut file = fs::File::create(scratch).unwrap();
    let block = vec![1; 1 << 20];
    (0..TOTAL_MIB + 512).for_each(|_| std::io::Write::write_all(&mut file, &block).unwrap());
    fs::remove_file(scratch).unwrap();
}

fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").expect("/dev/shm has room for 7 GiB")
}

fn version_in_python(python: &str, package: &str) -> String {
    version(
        python,
        &[
            "-c",
            &format!("import importlib.metadata as it; print(it.version('{package}'))"),
        ],
    )
}

pub fn measure() -> String {
    let mut table = Table::new("2 GiB");
    for (work, count) in [("one file", 1), ("four files", 4)] {
        let scratch = scratch();
        let bench = Bench::new(scratch.path(), count);
        let [ours, curl, hf_transfer, hf, kserve, aria2] = bench.compare(
            [
                Tool::Modelcache,
                Tool::Curl,
                Tool::HfTransfer,
                Tool::Hf,
                Tool::Kserve,
                Tool::Aria2,
            ],
            5,
        );
        table.at_most(work, "curl", [ours.seconds, curl.seconds], 1.1);
        for (name, peer, least) in [
            ("hf_transfer", hf_transfer, 1.0),
            ("hf", hf, 3.0),
            ("kserve-storage", kserve, 3.0),
            ("aria2c", aria2, 2.5),
        ] {
            table.faster(work, name, [ours.seconds, peer.seconds], least);
        }
        bench
            .origin
            .behave(|manner| manner.bytes_per_second_per_connection = Some(CAP));
        let [capped, hf] = bench.compare([Tool::Modelcache, Tool::Hf], 3);
        table.faster(
            &format!("{work}, capped"),
            "hf",
            [capped.seconds, hf.seconds],
            20.0,
        );
        table.under(
            work,
            "peak memory",
            (ours.memory_mib.max(capped.memory_mib), "MiB"),
            MOST_MEMORY_MIB,
        );
    }
    format!(
        "{table}\nWith curl {}, hf_transfer {}, hf {}, kserve-storage {} and aria2c {}.",
        version("curl", &["-V"]),
        version_in_python("hf-transfer-python", "hf_transfer"),
        version("hf", &["version"]),
        version_in_python("kserve-python", "kserve-storage"),
        version("aria2c", &["--version"])
    )
}

pub fn measure_other_shapes() -> String {
    let mut table = Table::new("Work");
    let scratch = scratch();
    let disk = tempfile::tempdir_in(DISK).unwrap();
    let bench = Bench {
        output: disk.path().join("output"),
        ..Bench::new(scratch.path(), 1)
    };
    let [ours, dd] = bench.compare([Tool::Modelcache, Tool::Dd], 5);
    table.at_most(
        "2 GiB to the disk",
        "`dd conv=fsync`",
        [ours.seconds, dd.seconds],
        1.15,
    );

    let mut sandbox = Sandbox::new();
    sandbox.set("HF_ENDPOINT", &bench.origin.endpoint());
    let file = sandbox
        .pull("bench/model")
        .join(&bench.files[0].0)
        .display()
        .to_string();
    let time = |program, args: &[&str]| {
        let started = Instant::now();
        let ran = sandbox.command(program, args).output().unwrap();
        assert!(ran.status.success());
        started.elapsed().as_secs_f64()
    };
    let round = |_| {
        [
            time(BINARY, &["verify", "--cache-dir", ".cache/modelcache"]),
            time("openssl", &["dgst", "-sha256", &file]),
        ]
    };
    let rounds: Vec<_> = (0..5).map(round).collect();
    table.faster(
        "`verify` of 2 GiB",
        "`openssl dgst -sha256`",
        [0, 1].map(|side| median(rounds.iter().map(|it| it[side]))),
        1.7,
    );
    drop(sandbox);

    let large = vec![(
        "large".into(),
        Content::zeros_on_disk(20 << 10, &disk.path().join("large")),
    )];
    let large = Bench {
        output: disk.path().join("output"),
        ..Bench::of(scratch.path(), large)
    };
    table.under(
        "20 GiB to the disk",
        "peak memory",
        (large.run(Tool::Modelcache).memory_mib, "MiB"),
        MOST_MEMORY_MIB,
    );

    let small = Bench::of(
        scratch.path(),
        (0..5000)
            .map(|index| (format!("{index}.bin"), Content::noise(index, 4096)))
            .collect(),
    );
    small
        .origin
        .behave(|manner| manner.delay = Duration::from_millis(20));
    let [ours, hf] = small.compare([Tool::Modelcache, Tool::Hf], 3);
    table.faster(
        "5,000 files of 4 KiB",
        "hf",
        [ours.seconds, hf.seconds],
        3.0,
    );
    format!(
        "{table}\nWith OpenSSL {}.",
        version("openssl", &["version"])
    )
}

/// The same URL, with and without a header that states its checksum.
pub fn measure_checksums() -> String {
    let mut table = Table::new("2 GiB");
    let scratch = scratch();
    let mut bench = Bench::new(scratch.path(), 1);
    let (name, content) = &bench.files[0];
    bench.source = bench.origin.put(name, content);
    let file = scratch.path().join(name).display().to_string();
    let crc = |algorithm, digits: usize| {
        format!(
            "{:0digits$x}",
            crc_fast::checksum_file(algorithm, &file, None).unwrap()
        )
    };
    let md5 =
        String::from_utf8(Command::new("md5sum").arg(&file).output().unwrap().stdout).unwrap();
    let stated = [
        vec![],
        vec![("x-amz-checksum-crc64nvme", crc(CrcAlgorithm::Crc64Nvme, 16))],
        vec![("x-amz-checksum-crc32", crc(CrcAlgorithm::Crc32IsoHdlc, 8))],
        vec![("x-amz-checksum-crc32c", crc(CrcAlgorithm::Crc32Iscsi, 8))],
        vec![("x-checksum-md5", md5[..32].to_owned())],
    ];
    let run = |headers: &Vec<_>| {
        bench
            .origin
            .behave(|manner| manner.headers.clone_from(headers));
        let figures = bench.run(Tool::Modelcache);
        assert_eq!(
            figures.log.contains("files checked"),
            !headers.is_empty(),
            "{}",
            figures.log
        );
        figures.seconds
    };
    let rounds: Vec<_> = (0..15).map(|_| stated.each_ref().map(run)).collect();
    let time = |index: usize| median(rounds.iter().map(|round| round[index]));
    for (index, name) in [(1, "with CRC64NVME"), (2, "with CRC32"), (3, "with CRC32C")] {
        table.at_most(name, "no checksum", [time(index), time(0)], 1.05);
    }
    format!(
        "{table}\nWith MD5, which has no target, it takes {:.2} times as long.",
        time(4) / time(0)
    )
}

pub fn measure_from_minio() -> String {
    let mut table = Table::new("2 GiB from MinIO");
    for (work, count) in [("one file", 1), ("four files", 4)] {
        let scratch = scratch();
        let sandbox = Sandbox::new();
        let mut bench = Bench::new(scratch.path(), count);
        let minio = sandbox.site().minio(&[("MINIO_API_ODIRECT", "off")]);
        for (name, content) in &bench.files {
            minio.upload_as(Some("sha256"), &[(&format!("m/{name}"), content)]);
        }
        bench.source = minio.uri("m");
        bench.variables = [
            minio.variables.clone(),
            vec![
                ("S3_ENDPOINT_URL", minio.url.clone()),
                ("AWS_REGION", "us-east-1".into()),
            ],
        ]
        .concat();
        let [ours, s5cmd, kserve] = bench
            .compare([Tool::Modelcache, Tool::S5cmd, Tool::Kserve], 5)
            .map(|it| it.seconds);
        table.at_most(work, "s5cmd", [ours, s5cmd], 1.2);
        table.faster(work, "kserve-storage", [ours, kserve], 2.0);
    }
    // This build of s5cmd does not know its own version.
    format!(
        "{table}\nWith s5cmd 2.3 and kserve-storage {}.",
        version_in_python("kserve-python", "kserve-storage")
    )
}
