//! Runs modelcache or another downloader on a set of files, and measures its time and memory.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use crate::{
    harness::{BINARY, Content, TestOrigin},
    median,
    report::Times,
    version,
};

/// The repository that has the files on the test origin.
pub const REPO: &str = "bench/model";
/// A folder that is on a disk, and not on tmpfs.
pub const DISK: &str = "/var/tmp";
/// The size of the usual model, however many files it has.
const MODEL_MIB: u64 = 2048;
/// The file in the output folder to which GNU time writes the peak memory, in KiB.
const PEAK_MEMORY_FILE: &str = "peak";

const KSERVE_SCRIPT: &str =
    "import sys, kserve_storage; kserve_storage.Storage.download(sys.argv[1], '.')";

#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    Modelcache,
    ModelcacheWithSigner,
    Curl,
    Hf,
    S5cmd,
    Kserve,
    HfTransfer,
    Aria2,
    Aria2Unverified,
    AwsCrt,
    /// Copies the first file from the scratch folder, and downloads nothing.
    Dd,
}

/// One file of a model.
pub struct ModelFile {
    pub name: String,
    pub content: Content,
}

/// Pushes the files to the branch `main` of [`REPO`].
pub fn push_model(origin: &TestOrigin, files: &[ModelFile]) {
    let entries: Vec<(&str, &Content)> = files
        .iter()
        .map(|file| (file.name.as_str(), &file.content))
        .collect();
    origin.push(REPO, "main", &entries);
}

/// Whether `folder` has each of the files, with the right bytes.
pub fn has_files(folder: &Path, files: &[ModelFile]) -> bool {
    files
        .iter()
        .all(|file| file.content.is_in(&folder.join(&file.name)))
}

/// A model to download, and the test origin that serves it.
pub struct Workload {
    pub origin: TestOrigin,
    pub files: Vec<ModelFile>,
    /// A folder on tmpfs, for the origin's files and for warming up memory.
    scratch: PathBuf,
    /// The folder into which a tool downloads. Each run creates it, and removes it afterwards.
    pub output: PathBuf,
    /// The URI that modelcache, s5cmd and kserve-storage are given.
    pub source: String,
    /// More environment variables for each tool.
    pub variables: Vec<(&'static str, String)>,
    /// The other tools get the settings that are best for the far origin, and not their usual ones.
    pub is_far: bool,
    /// The public key for [`Tool::ModelcacheWithSigner`].
    pub signer: String,
}

/// The result of one run of a tool.
pub struct Run {
    pub seconds: f64,
    pub peak_memory_mib: f64,
    pub stderr: String,
}

/// The result of several runs of a tool.
pub struct Summary {
    /// The median time.
    pub seconds: f64,
    /// The highest peak of any run.
    pub peak_memory_mib: f64,
}

impl Summary {
    pub fn against(&self, other: &Self) -> Times {
        Times {
            ours: self.seconds,
            other: other.seconds,
        }
    }
}

impl Workload {
    /// Creates the usual model: 2 GiB of random bytes, in files of equal size.
    pub fn new(scratch: &Path, file_count: u64) -> Self {
        let mut files = Vec::new();
        for index in 0..file_count {
            let name = format!("part-{index}.safetensors");
            let path = scratch.join(&name);
            let content = Content::noise_on_disk(index, MODEL_MIB / file_count, &path);
            files.push(ModelFile { name, content });
        }
        Self::with_files(scratch, files)
    }

    pub fn with_files(scratch: &Path, files: Vec<ModelFile>) -> Self {
        Self::on(TestOrigin::start(), scratch, files)
    }

    pub fn on(origin: TestOrigin, scratch: &Path, files: Vec<ModelFile>) -> Self {
        push_model(&origin, &files);
        Self {
            origin,
            files,
            scratch: scratch.into(),
            output: scratch.join("output"),
            source: format!("hf://{REPO}"),
            variables: Vec::new(),
            is_far: false,
            signer: String::new(),
        }
    }

    /// Makes the test origin's bucket the source.
    pub fn use_bucket(&mut self) {
        for file in &self.files {
            self.origin.put(&format!("m/{}", file.name), &file.content);
        }
        self.source = "s3://bucket/m".into();
        self.variables = vec![
            ("AWS_ENDPOINT_URL", self.origin.endpoint()),
            ("S3_ENDPOINT_URL", self.origin.endpoint()),
            ("AWS_REGION", "us-east-1".into()),
            ("AWS_ACCESS_KEY_ID", "bench".into()),
            ("AWS_SECRET_ACCESS_KEY", "bench".into()),
        ];
    }

    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.content.size()).sum()
    }

    /// Runs each tool `rounds` times. The tools take turns, so that a period in which the machine
    /// is slow affects all of them alike.
    pub fn compare<const N: usize>(&self, tools: [Tool; N], rounds: usize) -> [Summary; N] {
        let mut runs_by_tool: [Vec<Run>; N] = std::array::from_fn(|_| Vec::new());
        for _ in 0..rounds {
            for (index, tool) in tools.into_iter().enumerate() {
                runs_by_tool[index].push(self.run(tool));
            }
        }

        runs_by_tool.map(|runs| Summary {
            seconds: median(runs.iter().map(|run| run.seconds)),
            peak_memory_mib: runs
                .iter()
                .map(|run| run.peak_memory_mib)
                .fold(0.0, f64::max),
        })
    }

    /// Runs a tool once, as a new process in an empty folder. Afterwards, checks the files' bytes.
    pub fn run(&self, tool: Tool) -> Run {
        fs::create_dir(&self.output).unwrap();
        // Sync now, so that this run's time does not include removing the previous run's files.
        nix::unistd::sync();
        warm_up_memory(&self.scratch.join("warm"), self.bytes().min(12 << 30));

        let mut command = self.gnu_time_command();
        self.add_tool_args(&mut command, tool);

        let started = Instant::now();
        let ran = command.output().expect("GNU time is installed");
        let seconds = started.elapsed().as_secs_f64();

        let stderr = String::from_utf8_lossy(&ran.stderr).into_owned();
        assert!(ran.status.success(), "{command:?}: {stderr}");

        // modelcache prints the model's folder. The other tools write into the current folder.
        let stdout = String::from_utf8(ran.stdout).unwrap();
        let folder = if matches!(tool, Tool::Modelcache | Tool::ModelcacheWithSigner) {
            PathBuf::from(stdout.trim())
        } else {
            self.output.clone()
        };
        assert!(
            has_files(&folder, &self.files),
            "{command:?} gave wrong bytes"
        );

        let peak_memory = fs::read_to_string(self.output.join(PEAK_MEMORY_FILE)).unwrap();
        let peak_memory_kib: f64 = peak_memory.trim().parse().unwrap();
        fs::remove_dir_all(&self.output).unwrap();

        Run {
            seconds,
            peak_memory_mib: peak_memory_kib / 1024.0,
            stderr,
        }
    }

    /// Returns a command for GNU time, to which a tool's command line is still to be added.
    fn gnu_time_command(&self) -> Command {
        let mut command = Command::new("time");
        command
            .args(["-f", "%M", "-o", PEAK_MEMORY_FILE])
            .current_dir(&self.output)
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap())
            .env("HOME", &self.output)
            .env("HF_ENDPOINT", self.origin.endpoint())
            .envs(self.variables.clone())
            .env("HF_HUB_DISABLE_UPDATE_CHECK", "1")
            .env("AWS_EC2_METADATA_DISABLED", "true");
        command
    }

    /// Adds a tool's command line to `command`. For aria2c, this also writes its input file.
    fn add_tool_args(&self, command: &mut Command, tool: Tool) {
        let urls = self.files.iter().map(|file| self.url_of(file));
        let takes_urls = matches!(tool, Tool::HfTransfer | Tool::Aria2 | Tool::Aria2Unverified);
        if self.is_far && takes_urls {
            // Every tool starts from the model's name, so these must first ask for its files.
            let listing = format!("{}/api/models/{REPO}/tree/main", self.origin.endpoint());
            command.args([
                "sh",
                "-c",
                r#"curl -fs -o listing "$0" && exec "$@""#,
                &listing,
            ]);
        }
        match tool {
            Tool::Modelcache => {
                command.args([BINARY, "pull", &self.source]);
            }
            Tool::ModelcacheWithSigner => {
                command.args([BINARY, "pull", &self.source, "--signer", &self.signer]);
            }
            Tool::Curl => {
                command.args(["curl", "-fsSL", "--parallel", "--remote-name-all"]);
                command.args(urls);
            }
            Tool::Hf => {
                command.args(["hf", "download", REPO, "--local-dir", ".", "--quiet"]);
            }
            Tool::S5cmd => {
                let pattern = format!("{}/*", self.source);
                command.args(["s5cmd", "--log", "error", "cp"]);
                if self.is_far {
                    command.args(["--concurrency", "48", "--part-size", "5"]);
                }
                command.args([&pattern, "./"]);
            }
            Tool::AwsCrt => {
                command.args(["kserve-python", &script("aws_crt.py")]);
                command.args(["60", "8"]);
                command.arg(&self.source);
            }
            Tool::Kserve => {
                command.args(["kserve-python", "-c", KSERVE_SCRIPT, &self.source]);
            }
            Tool::HfTransfer => {
                command.args(["hf-transfer-python", &script("hf_transfer_files.py")]);
                // The usual settings are those with which huggingface_hub called it.
                command.args(if self.is_far {
                    ["32", "8", "6"]
                } else {
                    ["100", "10", "1"]
                });
                command.args(urls);
            }
            Tool::Aria2 | Tool::Aria2Unverified => {
                let input = self.aria2_input(tool == Tool::Aria2);
                fs::write(self.output.join("list"), input).unwrap();
                command.args(["aria2c", "-q", "-x16", "-s16"]);
                if self.is_far {
                    command.arg("-j6");
                }
                command.args(["--file-allocation=none", "--input-file=list"]);
            }
            Tool::Dd => {
                let name = &self.files[0].name;
                command.args(["dd", "bs=4M", "conv=fsync"]);
                command.arg(format!("if={}/{name}", self.scratch.display()));
                command.arg(format!("of={name}"));
            }
        }
    }

    /// Returns an input file for aria2c, with each file's URL, name and maybe checksum.
    fn aria2_input(&self, is_verified: bool) -> String {
        let mut input = String::new();
        for file in &self.files {
            let url = self.url_of(file);
            let name = &file.name;
            let sha256 = file.content.sha256();
            input += &format!("{url}\n out={name}\n");
            if is_verified {
                input += &format!(" checksum=sha-256={sha256}\n");
            }
        }
        input
    }

    fn url_of(&self, file: &ModelFile) -> String {
        let folder = if self.source.starts_with("s3:") {
            "files/m".to_owned()
        } else {
            format!("{REPO}/resolve/main")
        };
        format!("{}/{folder}/{}", self.origin.endpoint(), file.name)
    }
}

/// Touches the memory that a run will write to, by writing and removing a file on tmpfs.
///
/// A virtual machine returns idle memory to its host. The page faults from using that memory again
/// can double any tool's time at random.
pub fn warm_up_memory(path: &Path, bytes: u64) {
    let mut file = fs::File::create(path).unwrap();
    let mebibyte = vec![1_u8; 1 << 20];
    for _ in 0..(bytes >> 20) + 512 {
        file.write_all(&mebibyte).unwrap();
    }
    fs::remove_file(path).unwrap();
}

/// Creates a temporary folder on tmpfs.
pub fn scratch_folder() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").expect("/dev/shm exists")
}

/// The path of one of the benchmark's Python scripts.
pub fn script(name: &str) -> String {
    format!(
        "{}/../tests/bench/scripts/{name}",
        env!("CARGO_MANIFEST_DIR")
    )
}

/// Returns the version of a package that is installed for the interpreter `python`.
pub fn python_package_version(python: &str, package: &str) -> String {
    let script = format!("from importlib.metadata import version; print(version('{package}'))");
    version(python, &["-c", &script])
}
