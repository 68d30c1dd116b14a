//! Runs `write`, which downloads and verifies a source, and leaves it in a folder as plain files.
//! A writer that has no container of its own runs this command.

use std::{fs, io, path::Path};

use modelcache_daemon::{Cache, Pull};
use modelcache_manifest::{Error, Reason, Result};
use modelcache_origin::Credentials;
use modelcache_store::{Store, space::Budget};
use modelcache_transfer::{Limits, Progress};
use tokio_util::sync::CancellationToken;

use crate::args::WriteArgs;

pub async fn run(mut args: WriteArgs, stop: CancellationToken) -> Result<()> {
    args.origins.deny_local_origins = true;
    let request = args.filter.request(&args.uri)?;

    // The temporary cache is inside the output folder, since that folder is the writer's only disk,
    // and since hard links cannot leave it.
    let cache_dir = args.folder.join(".modelcache-download");
    let store = Store::open(&cache_dir, Budget::UNLIMITED)?;
    let cache = Cache::new(store, args.origins.build(), Limits::default())?;
    let credentials = Credentials::from_env(&request.source).await?;
    let progress = Progress::default();
    let pull = Pull {
        cache: &cache,
        request: &request,
        credentials: &credentials,
        progress: &progress,
        stop: &stop,
        take_from: None,
        policies: &[],
    };
    let pulled = pull.run().await?;

    let cannot_move = |error: io::Error| {
        let folder = args.folder.display();
        let message = format!("cannot move the files into {folder}: {error}");
        Error::new(Reason::CacheUnusable, message)
    };
    move_entries(&pulled.folder, &args.folder).map_err(cannot_move)?;
    fs::remove_dir_all(&cache_dir).map_err(cannot_move)
}

fn move_entries(from: &Path, to: &Path) -> io::Result<()> {
    // The folder is listed completely before the first rename changes it.
    let entries = fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()?;
    for entry in entries {
        fs::rename(entry.path(), to.join(entry.file_name()))?;
    }
    Ok(())
}
