//! Child processes, whose output is kept in files so that a test can read it while they run.

use std::{
    fs,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{assert_says, eventually_some};

/// A child process, which is killed when this is dropped. If the test is failing then, its log is
/// printed.
pub struct Process {
    child: Child,
    label: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// The exit code and the output of a process that has ended.
#[derive(Debug)]
pub struct Ran {
    /// The exit code, or `None` if a signal ended the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        let stdout = NamedTempFile::new().unwrap();
        let stderr = NamedTempFile::new().unwrap();
        command
            .stdin(Stdio::null())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap());

        let label = format!(
            "{:?} {:?}",
            command.get_program(),
            command.get_args().collect::<Vec<_>>()
        );
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {label}: {error}; use tests/run"));
        Self {
            child,
            label,
            stdout,
            stderr,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Waits for a complete line of the log that has `marker`, and returns the rest of that line.
    #[track_caller]
    pub fn logged(&mut self, marker: &str) -> String {
        eventually_some(&format!("the log says {marker:?}"), || {
            let has_ended = self.has_ended();
            let rest = self
                .stderr()
                .split_once(marker)
                .and_then(|(_, rest)| Some(rest.split_once('\n')?.0.to_owned()));
            assert!(
                rest.is_some() || !has_ended,
                "it ended without saying {marker:?}"
            );
            rest
        })
    }

    /// Waits until the process ends.
    #[track_caller]
    pub fn finish(&mut self) -> Ran {
        let status = eventually_some(&format!("{} ends", self.label), || {
            self.child.try_wait().unwrap()
        });
        Ran {
            code: status.code(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        if !self.has_ended() {
            kill(Pid::from_raw(self.id() as i32), signal).unwrap();
        }
    }

    pub fn kill(&mut self) -> Ran {
        self.signal(Signal::SIGKILL);
        self.finish()
    }

    pub fn terminate(&mut self) -> Ran {
        self.signal(Signal::SIGTERM);
        self.finish()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.label, self.stderr());
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    /// Checks the exit status, and that the error has all of `parts`.
    #[track_caller]
    pub fn fails(self, code: i32, parts: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        assert_says(&self.stderr, parts);
        self
    }

    /// Checks that the command succeeded and printed one line, and returns that line as a path.
    #[track_caller]
    pub fn folder(self) -> PathBuf {
        let ran = self.succeeds();
        assert_eq!(ran.stdout.lines().count(), 1, "{}", ran.stdout);
        ran.stdout.trim_end().into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

/// The complete JSON messages in what a streaming call has printed so far.
pub fn messages(printed: &str) -> Vec<Value> {
    serde_json::Deserializer::from_str(printed)
        .into_iter()
        .map_while(Result::ok)
        .collect()
}
