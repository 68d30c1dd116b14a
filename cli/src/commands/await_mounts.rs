//! The init container of a pod that mounts models. It reads only what the node's daemon leaves in their folders.

use std::{
    fs,
    io::{self, ErrorKind},
    path::Path,
    time::{Duration, Instant},
};

use modelcache_manifest::{
    Error, HubSource, Reason, Result, Source,
    notice::{self, Notice, PROGRESS},
    quoted,
};
use tokio_util::sync::CancellationToken;

use crate::args::AwaitMounts;

const POLL: Duration = Duration::from_millis(50);
const LOG_EVERY: Duration = Duration::from_secs(5);

pub async fn run(args: AwaitMounts, stop: CancellationToken) -> Result<()> {
    for mount in &args.mounts {
        let malformed = || {
            Error::invalid(format!(
                "{} is malformed; write FOLDER/REVISION:PATH",
                quoted(mount)
            ))
        };
        let (wanted, mounted_at) = mount.split_once(':').ok_or_else(malformed)?;
        let stopped = || Error::new(Reason::TimedOut, "stopped before the models were here");
        let notice = stop
            .run_until_cancelled(arrival(Path::new(wanted)))
            .await
            .ok_or_else(stopped)?;
        if let (Some(cache), Ok(Source::Hub(source)), Some(commit)) =
            (&args.hub_cache, notice.source.parse(), &notice.commit)
        {
            add_to_hub_cache(cache, &source, commit, mounted_at).map_err(|error| {
                let message = format!(
                    "cannot write to {}: {error}; give the pod the annotation modelcache.dev/hub-cache: \"false\"",
                    cache.display()
                );
                Error::new(Reason::CacheUnusable, message)
            })?;
        }
    }
    Ok(())
}

fn notice_of(wanted: &Path) -> Option<(String, Notice)> {
    let folder = wanted.canonicalize().ok()?;
    let revision = folder.file_name()?.to_str()?;
    let notice =
        serde_json::from_slice(&fs::read(folder.with_file_name(notice::file_name(revision))).ok()?)
            .ok()?;
    Some((revision.into(), notice))
}

async fn arrival(wanted: &Path) -> Notice {
    let name = |path: &Path| path.file_name().unwrap_or_default().display().to_string();
    let model = name(wanted.parent().unwrap_or(wanted));
    let started = Instant::now();
    let mut logged = None::<(String, Instant)>;
    loop {
        if let Some((revision, notice)) = notice_of(wanted) {
            tracing::info!(
                "{model} is here, revision {revision}, after {:.1?}",
                started.elapsed()
            );
            return notice;
        }
        let progress = fs::read_to_string(wanted.with_file_name(PROGRESS)).unwrap_or_default();
        let is_due = |(text, at): &(String, Instant)| {
            *text != progress && (text.is_empty() || at.elapsed() >= LOG_EVERY)
        };
        if logged.as_ref().is_none_or(is_due) {
            let why = match progress.trim() {
                "" => {
                    "this node is not fetching it yet; if that lasts, see the model's status".into()
                }
                lines => lines.replace('\n', "; "),
            };
            tracing::info!("waiting for {model} ({}): {why}", name(wanted));
            logged = Some((progress, Instant::now()));
        }
        tokio::time::sleep(POLL).await;
    }
}

/// `main` leads to it whatever its branch, so that code which names no revision works. Of two models from one
/// repository, the first has each name.
fn add_to_hub_cache(
    cache: &Path,
    source: &HubSource,
    commit: &str,
    mounted_at: &str,
) -> io::Result<()> {
    let repository = cache.join(format!("models--{}", source.repo.replace('/', "--")));
    let create = |path: &Path, make: &dyn Fn(&Path) -> io::Result<()>| match fs::create_dir_all(
        path.parent().unwrap_or(path),
    )
    .and_then(|()| make(path))
    {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    };
    create(&repository.join("snapshots").join(commit), &|path| {
        std::os::unix::fs::symlink(mounted_at, path)
    })?;
    let point = |path: &Path| {
        if path.exists() {
            Ok(())
        } else {
            fs::write(path, commit)
        }
    };
    ["main", &source.revision]
        .iter()
        .try_for_each(|name| create(&repository.join("refs").join(name), &point))
}
