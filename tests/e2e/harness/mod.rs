mod backends;
mod disk;
mod mock;
mod process;
pub mod registry;
mod servers;
mod wire;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

pub use backends::{Backend, MINIO_KEYS, Site};
pub use disk::{Disk, flip_bit};
pub use mock::{Mock, Reply, S3_LISTING};
pub use modelcache_test_origin::{Access, Content, Fault, Framing, Ranges, TestOrigin, Validator};
pub use process::{Process, Ran};
pub use serde_json::{Value, json};
pub use servers::{Server, condition, own_loopback};
pub use wire::{Towards, Wire};

pub const MIB: usize = 1 << 20;
pub const BINARY: &str = env!("CARGO_BIN_EXE_modelcache");
/// The latest release, which `tests/run` builds.
pub const RELEASED: &str = "modelcache-released";
pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../charts/modelcache");
/// Only a broken product waits this long.
pub const DEADLINE: Duration = Duration::from_secs(300);

/// A folder and an origin of one test's own. Its processes see no variable of the machine, so no token or proxy.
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

    /// Points at another sandbox's origin, with its variables and these.
    pub fn with_variables(mut self, other: &Self, more: &[(&str, &str)]) -> Self {
        self.variables.extend(
            other
                .variables
                .clone()
                .into_iter()
                .filter(|(name, _)| name != "HOME"),
        );
        more.iter().for_each(|(name, value)| self.set(name, value));
        self
    }

    /// Makes lasting faults fail within seconds.
    pub fn impatient(mut self) -> Self {
        self.set("MODELCACHE_STALL_TIMEOUT", "2s");
        self.set("MODELCACHE_RETRY_FOR", "3s");
        self
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(Path::new(&self.path(name)).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    /// The default cache folder.
    pub fn cache(&self) -> PathBuf {
        self.path(".cache/modelcache").into()
    }

    /// Each size gives other weights.
    pub fn model(&self, repo: &str, weight_bytes: usize) -> Model {
        self.model_beside(repo, weight_bytes, &[])
    }

    /// The usual model, in a repository that also has `others`.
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

    pub fn spawn(&self, args: &[&str]) -> Process {
        self.spawn_program(BINARY, args)
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        self.spawn(args).finish()
    }

    /// With these variables besides the sandbox's own.
    pub fn spawn_with(&self, variables: &[(&str, &str)], program: &str, args: &[&str]) -> Process {
        let mut command = self.command(program, args);
        command.envs(variables.iter().copied());
        Process::spawn(command)
    }

    /// Into a cache folder of its own, so that nothing is found there.
    pub fn pull_with(&self, variables: &[(&str, &str)], args: &[&str]) -> Ran {
        let cache = self.path(&format!("cache-{:08x}", fastrand::u32(..)));
        self.spawn_with(
            variables,
            BINARY,
            &[&["pull", "--cache-dir", &cache], args].concat(),
        )
        .finish()
    }

    /// Runs a script in the sandbox's folder, and gives what it printed.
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

    #[track_caller]
    pub fn pull(&self, uri: &str) -> PathBuf {
        self.try_pull(uri).folder()
    }

    #[track_caller]
    pub fn assert_nothing_published(&self) {
        assert_eq!(files_in(&self.cache().join("models")), [""; 0]);
    }
}

/// A path in the folder where `tests/run` has built the latest release: `modelcache`, or something below `source`.
pub fn of_release(path: &str) -> String {
    let places = std::env::var("PATH").unwrap();
    let binary = std::env::split_paths(&places)
        .find_map(|folder| folder.join(RELEASED).canonicalize().ok())
        .expect("use tests/run");
    binary.with_file_name(path).display().to_string()
}

/// Relative and sorted. Links are not followed.
pub fn files_in(folder: &Path) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().into_string().unwrap();
        if entry.file_type().unwrap().is_dir() {
            found.extend(
                files_in(&entry.path())
                    .iter()
                    .map(|inner| format!("{name}/{inner}")),
            );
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
        format!(
            "{name}={}",
            String::from_utf8_lossy(&fs::read(folder.join(name)).unwrap()).trim_end()
        )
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

#[track_caller]
pub fn eventually_some<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    let mut pause = Duration::from_millis(2);
    loop {
        let looked_at = Instant::now();
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < DEADLINE, "gave up waiting until {what}");
        // A look that runs kubectl must leave the cores to what it waits for.
        std::thread::sleep(
            pause
                .max(looked_at.elapsed() * 2)
                .min(Duration::from_secs(1)),
        );
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    eventually_some(what, || holds().then_some(()));
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
