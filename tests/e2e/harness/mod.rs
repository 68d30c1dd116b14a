//! What the end-to-end tests and the benchmarks use to run the real binary.
//!
//! A test starts from a [`Sandbox`], which owns a temporary folder, a test origin, and the
//! environment of the processes that it starts. A test waits for a state with [`eventually`], and
//! does not sleep. Child processes are killed, and the folder is removed, when their owners are
//! dropped. The threads of a [`Mock`] or a [`Wire`] run until the test binary exits. If that binary
//! is killed, its child processes and folders stay behind.
//!
//! - `process`: child processes and their output.
//! - `servers`: modelcache's control plane and daemon, and calls to them.
//! - `backends`: real object stores, a registry and a proxy.
//! - `registry`: builds images and artifacts, and pushes them to a registry.
//! - `mock`: an HTTP server whose responses a test writes itself.
//! - `wire`: a TCP relay that cuts, records or corrupts connections.
//! - `uploads`: folders to push, and the commands that send them.
//! - `signing`: keys, certificates, and the real `model-signing` and cosign.
//! - `hub_clients`: a Hub endpoint, and the real Hugging Face clients.
//! - `disk`: a small real file system, and damage to files.

mod backends;
mod disk;
mod hub_clients;
mod mock;
mod process;
pub mod registry;
mod servers;
mod signing;
mod uploads;
mod wire;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

pub use modelcache_test_origin::{Access, Content, Fault, Framing, Ranges, TestOrigin, Validator};
pub use serde_json::{Value, json};

pub use backends::{Backend, MINIO_KEYS, Site};
pub use disk::{Disk, flip_bit};
pub use hub_clients::{Answer, Endpoint, GGUF_REPO, LLAMA_CLI};
pub use mock::{Mock, Reply, S3_LISTING};
pub use process::{Process, Ran};
pub use servers::{Server, condition, own_loopback};
pub use signing::CURVES;
pub use uploads::resumable_bytes;
pub use wire::{Towards, Wire};

pub const MIB: usize = 1 << 20;
pub const BINARY: &str = env!("CARGO_BIN_EXE_modelcache");
/// The name of the latest release's binary, which `tests/run` builds.
pub const RELEASED: &str = "modelcache-released";
pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts/modelcache");
/// How long a test waits for anything. Only a broken product takes this long.
pub const DEADLINE: Duration = Duration::from_secs(300);

/// One test's own folder and origin. Its processes inherit only `PATH` from this machine, so they
/// see none of its tokens or proxies.
pub struct Sandbox {
    pub origin: TestOrigin,
    pub variables: BTreeMap<String, String>,
    folder: tempfile::TempDir,
}

/// The usual model: one large file, one small, one empty, and one in a folder.
pub struct Model {
    pub weights: Content,
    pub config: Content,
    pub commit: String,
}

impl Model {
    /// Checks that `folder` has exactly this model's files.
    #[track_caller]
    pub fn assert_in(&self, folder: impl AsRef<Path>) {
        let folder = folder.as_ref();
        assert_eq!(
            files_in(folder),
            [
                "config.json",
                "empty",
                "model.safetensors",
                "sub/config.json"
            ]
        );
        assert!(
            self.weights.is_in(&folder.join("model.safetensors")),
            "the weights differ"
        );
        assert!(
            self.config.is_in(&folder.join("config.json"))
                && self.config.is_in(&folder.join("sub/config.json"))
        );
    }
}

impl Sandbox {
    pub fn new() -> Self {
        Self::with(TestOrigin::start())
    }

    pub fn with(origin: TestOrigin) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let variables = [
            ("PATH", std::env::var("PATH").unwrap()),
            ("HOME", folder.path().display().to_string()),
            ("HF_ENDPOINT", origin.endpoint()),
            // Otherwise `hf` asks a package index for its latest version.
            ("HF_HUB_DISABLE_UPDATE_CHECK", "1".into()),
        ];
        Self {
            origin,
            variables: variables.map(|(name, value)| (name.into(), value)).into(),
            folder,
        }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.variables.insert(name.into(), value.into());
    }

    /// Copies another sandbox's variables except `HOME`, so that this one uses the other's origin.
    /// Then sets `more`.
    pub fn with_variables(mut self, other: &Self, more: &[(&str, &str)]) -> Self {
        for (name, value) in &other.variables {
            if name != "HOME" {
                self.set(name, value);
            }
        }
        for (name, value) in more {
            self.set(name, value);
        }
        self
    }

    /// Shortens the timeouts, so that a permanent fault fails a download within seconds.
    pub fn impatient(mut self) -> Self {
        self.set("MODELCACHE_STALL_TIMEOUT", "2s");
        self.set("MODELCACHE_RETRY_FOR", "3s");
        self
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// Writes a file in the sandbox's folder, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// The default cache folder.
    pub fn cache(&self) -> PathBuf {
        self.path(".cache/modelcache").into()
    }

    /// Pushes the usual model to the branch `main` of `repo`. The size also seeds the weights, so
    /// each size gives different bytes.
    pub fn model(&self, repo: &str, weight_bytes: usize) -> Model {
        self.model_beside(repo, weight_bytes, &[])
    }

    /// Pushes the usual model together with the files in `others`.
    pub fn model_beside(
        &self,
        repo: &str,
        weight_bytes: usize,
        others: &[(&str, &Content)],
    ) -> Model {
        let weights = Content::noise(weight_bytes as u64, weight_bytes);
        let config = Content::new(r#"{"layers": 2}"#);
        let empty = Content::new("");
        let files = [
            ("config.json", &config),
            ("empty", &empty),
            ("model.safetensors", &weights),
            ("sub/config.json", &config),
        ];

        let commit = self.origin.push(repo, "main", &[&files, others].concat());
        Model {
            commit,
            weights,
            config,
        }
    }

    pub fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command
            .args(args)
            .env_clear()
            .envs(&self.variables)
            .current_dir(self.folder.path());
        command
    }

    pub fn spawn_program(&self, program: &str, args: &[&str]) -> Process {
        Process::spawn(self.command(program, args))
    }

    /// Starts modelcache.
    pub fn spawn(&self, args: &[&str]) -> Process {
        self.spawn_program(BINARY, args)
    }

    /// Runs modelcache, and waits until it exits.
    pub fn run(&self, args: &[&str]) -> Ran {
        self.spawn(args).finish()
    }

    /// Starts a program with these variables in addition to the sandbox's own.
    pub fn spawn_with(&self, variables: &[(&str, &str)], program: &str, args: &[&str]) -> Process {
        let mut command = self.command(program, args);
        command.envs(variables.iter().copied());
        Process::spawn(command)
    }

    /// Runs `pull` with a new cache folder, so that nothing is cached yet.
    pub fn pull_with(&self, variables: &[(&str, &str)], args: &[&str]) -> Ran {
        let cache = self.path(&format!("cache-{:08x}", fastrand::u32(..)));
        let args = [&["pull", "--cache-dir", &cache], args].concat();
        self.spawn_with(variables, BINARY, &args).finish()
    }

    /// Runs a script in the sandbox's folder, and returns what it printed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.spawn_program("bash", &["-euc", script])
            .finish()
            .succeeds()
            .stdout
    }

    pub fn try_pull(&self, uri: &str) -> Ran {
        self.run(&["pull", uri])
    }

    /// Pulls a model into the default cache folder, and returns the model's folder.
    #[track_caller]
    pub fn pull(&self, uri: &str) -> PathBuf {
        self.try_pull(uri).folder()
    }

    #[track_caller]
    pub fn assert_nothing_published(&self) {
        assert_eq!(files_in(&self.cache().join("models")), [""; 0]);
    }

    /// Copies this chart to `folder`, with the default values of the latest release.
    pub fn copy_chart_with_released_values(&self, folder: &str) {
        self.spawn_program("cp", &["-r", CHART, folder])
            .finish()
            .succeeds();
        let released_values = of_release("source/charts/modelcache/values.yaml");
        fs::copy(released_values, self.path(&format!("{folder}/values.yaml"))).unwrap();
    }
}

/// A path in the folder where `tests/run` has built the latest release: `modelcache`, or something
/// below `source`.
pub fn of_release(path: &str) -> String {
    let search_path = std::env::var("PATH").unwrap();
    let binary = std::env::split_paths(&search_path)
        .find_map(|folder| folder.join(RELEASED).canonicalize().ok())
        .expect("use tests/run");
    binary.with_file_name(path).display().to_string()
}

/// The relative paths of all files below `folder`, sorted. Links are not followed.
pub fn files_in(folder: &Path) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().into_string().unwrap();
        if entry.file_type().unwrap().is_dir() {
            for inner in files_in(&entry.path()) {
                found.push(format!("{name}/{inner}"));
            }
        } else {
            found.push(name);
        }
    }
    found.sort();
    found
}

/// Each file of a folder as `name=content`.
pub fn contents_of(folder: impl AsRef<Path>) -> Vec<String> {
    let folder = folder.as_ref();
    let read = |name: &String| {
        let bytes = fs::read(folder.join(name)).unwrap();
        format!("{name}={}", String::from_utf8_lossy(&bytes).trim_end())
    };
    files_in(folder).iter().map(read).collect()
}

/// Runs each case on a thread of its own, for cases that mostly wait.
pub fn at_once<T: Send>(cases: impl IntoIterator<Item = T>, run: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| run(case));
        }
    });
}

/// Polls until `poll` returns a value. Panics after [`DEADLINE`], with `what` in the message.
#[track_caller]
pub fn eventually_some<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    let mut pause = Duration::from_millis(2);
    loop {
        let polled_at = Instant::now();
        if let Some(found) = poll() {
            return found;
        }
        assert!(started.elapsed() < DEADLINE, "gave up waiting until {what}");

        // Sleep for longer after a slow poll, such as one that runs kubectl, so that the processes
        // under test get the cores.
        let delay = pause.max(polled_at.elapsed() * 2);
        std::thread::sleep(delay.min(Duration::from_secs(1)));
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
}

/// Polls until the condition holds. Panics after [`DEADLINE`], with `what` in the message.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    eventually_some(what, || holds().then_some(()));
}

/// Checks that `text` contains all of `parts`.
#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// Checks that an origin has sent one copy of `size` bytes. The count is not exact, since a busy
/// machine makes requests late, and their hedges may waste 4%.
#[track_caller]
pub fn assert_one_copy(sent: u64, size: u64) {
    assert!(
        (size..=size + size / 20).contains(&sent),
        "the origin sent {sent} bytes for a copy of {size}"
    );
}

/// The string in a JSON value, or an empty one if the value is not a string.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
