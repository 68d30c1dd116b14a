//! Runs `await-mounts`, the init container that delays a pod until its models are on the node.
//!
//! It calls no server. It reads only the files that the node's daemon writes in the models'
//! folders.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::symlink,
    path::Path,
    time::{Duration, Instant},
};

use modelcache_manifest::{
    Error, Reason, Result,
    notice::{self, HubEntry, Notice, PROGRESS, WaitReport},
    quoted,
};
use tokio_util::sync::CancellationToken;

use crate::{args::AwaitMountsArgs, kernels};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const LOG_INTERVAL: Duration = Duration::from_secs(5);

/// A revision that the daemon has published.
struct Published {
    revision: String,
    notice: Notice,
}

/// The text of the progress file when it was last logged.
struct LoggedProgress {
    text: String,
    at: Instant,
}

impl LoggedProgress {
    /// Whether `progress` should be logged now. A change is logged at most every [`LOG_INTERVAL`],
    /// except that the start of a download is logged at once.
    fn is_outdated_by(&self, progress: &str) -> bool {
        self.text != progress && (self.text.is_empty() || self.at.elapsed() >= LOG_INTERVAL)
    }
}

pub async fn run(args: AwaitMountsArgs, stop: CancellationToken) -> Result<()> {
    if let Some(folder) = &args.install_tools {
        kernels::install::run(folder)?;
    }

    let mut mounts = Vec::new();
    let mut report = WaitReport::default();
    for mount in &args.mounts {
        let Some((revision_path, mount_path)) = mount.split_once(':') else {
            let message = format!("{} is malformed; write FOLDER/REVISION:PATH", quoted(mount));
            return Err(Error::invalid(message));
        };
        let revision_path = Path::new(revision_path);
        if read_published(revision_path)?.is_none() {
            report.missed.push(model_name(revision_path));
        }
        mounts.push((revision_path, mount_path));
    }

    for (revision_path, mount_path) in mounts {
        let waiting = wait_until_published(revision_path);
        let Some(notice) = stop.run_until_cancelled(waiting).await else {
            let message = "stopped before the models were here";
            return Err(Error::new(Reason::TimedOut, message));
        };
        let notice = notice?;

        if let Some(hub_cache) = &args.hub_cache {
            for (entry, branch) in notice.hub_entries() {
                add_to_hub_cache(hub_cache, &entry, &branch, mount_path)
                    .map_err(|error| cannot_write(hub_cache, error))?;
            }
        }
    }
    if let Some(path) = &args.report_to {
        // Only `why` reads the report, so the pod starts without it too.
        let _ = fs::write(
            path,
            serde_json::to_vec(&report).expect("a report is plain data"),
        );
    }
    Ok(())
}

/// Waits until the revision at `revision_path` is published, and logs its progress meanwhile. The
/// path is a revision's folder, or a link to one.
async fn wait_until_published(revision_path: &Path) -> Result<Notice> {
    let model = model_name(revision_path);
    let wanted = file_name(revision_path);
    let progress_path = revision_path.with_file_name(PROGRESS);
    let started = Instant::now();
    let mut last_logged: Option<LoggedProgress> = None;
    loop {
        if let Some(Published { revision, notice }) = read_published(revision_path)? {
            let waited = started.elapsed();
            tracing::info!("{model} is here, revision {revision}, after {waited:.1?}");
            return Ok(notice);
        }

        let progress = unless_absent(&progress_path, fs::read_to_string)?.unwrap_or_default();
        let should_log = match &last_logged {
            Some(logged) => logged.is_outdated_by(&progress),
            None => true,
        };
        if should_log {
            let state = describe_progress(&progress);
            tracing::info!("waiting for {model} ({wanted}): {state}");
            last_logged = Some(LoggedProgress {
                text: progress,
                at: Instant::now(),
            });
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Reads the notice beside a revision's folder. It returns `None` until both exist.
fn read_published(revision_path: &Path) -> Result<Option<Published>> {
    let Some(folder) = unless_absent(revision_path, fs::canonicalize)? else {
        return Ok(None);
    };
    let revision = file_name(&folder);
    let notice_path = folder.with_file_name(notice::file_name(&revision));
    let read_notice = |path| Ok(serde_json::from_slice(&fs::read(path)?)?);
    let Some(notice) = unless_absent(&notice_path, read_notice)? else {
        return Ok(None);
    };
    let listing = unless_absent(&folder, fs::read_dir)?;
    Ok(listing.map(|_| Published { revision, notice }))
}

/// Only absence is a reason to wait. Any other failure ends the container, so the pod shows it.
fn unless_absent<'a, T>(
    path: &'a Path,
    read: impl FnOnce(&'a Path) -> io::Result<T>,
) -> Result<Option<T>> {
    let error = match read(path) {
        Ok(content) => return Ok(Some(content)),
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => error,
    };
    let remedy = if error.kind() == ErrorKind::PermissionDenied {
        "have an admin run `kubectl modelcache doctor`; on a node with SELinux, the daemon needs \
         the level s0"
    } else {
        "have an admin run `kubectl modelcache doctor`, and check the node's disk"
    };
    let message = format!("cannot read {}: {error}; {remedy}", path.display());
    Err(Error::new(Reason::CacheUnusable, message))
}

fn model_name(revision_path: &Path) -> String {
    file_name(revision_path.parent().unwrap_or(revision_path))
}

fn describe_progress(progress: &str) -> String {
    let lines = progress.trim();
    if lines.is_empty() {
        return "this node is not fetching it yet; if that lasts, see the model's status".into();
    }
    lines.replace('\n', "; ")
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

/// Links a mounted model into a folder that has the layout of the Hub client's cache.
///
/// The ref `main` points to the model whatever its branch is, so that code which names no revision
/// finds it. If two models come from one repository, the first keeps any name that both need.
fn add_to_hub_cache(
    hub_cache: &Path,
    entry: &HubEntry,
    branch: &str,
    mount_path: &str,
) -> io::Result<()> {
    let HubEntry { name, commit } = entry;
    let repository = hub_cache.join(name.cache_folder());

    let snapshot = repository.join("snapshots").join(commit);
    ignore_already_exists(create_snapshot(&snapshot, mount_path))?;

    for ref_name in ["main", branch] {
        let ref_path = repository.join("refs").join(ref_name);
        ignore_already_exists(create_ref(&ref_path, commit))?;
    }
    Ok(())
}

fn create_snapshot(path: &Path, mount_path: &str) -> io::Result<()> {
    create_parent(path)?;
    symlink(mount_path, path)
}

fn create_ref(path: &Path, commit: &str) -> io::Result<()> {
    create_parent(path)?;
    if path.exists() {
        return Ok(());
    }
    fs::write(path, commit)
}

fn create_parent(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))
}

fn ignore_already_exists(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}

fn cannot_write(hub_cache: &Path, error: io::Error) -> Error {
    let message = format!(
        "cannot write to {}: {error}; give the pod the annotation modelcache.dev/hub-cache: \
         \"false\"",
        hub_cache.display()
    );
    Error::new(Reason::CacheUnusable, message)
}
