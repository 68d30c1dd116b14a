//! What a writer with no container of its own runs: a verified pull, laid out as plain files.

use std::fs;

use modelcache_daemon::{Cache, Pull, Pulled};
use modelcache_manifest::{Error, Reason, Result};
use modelcache_origin::Credentials;
use modelcache_store::{Store, space::Budget};
use modelcache_transfer::{Limits, Progress};
use tokio_util::sync::CancellationToken;

use crate::args::Write;

pub async fn run(mut args: Write, stop: CancellationToken) -> Result<()> {
    args.origins.deny_local_origins = true;
    // Inside the folder, since that is the only disk, and since links cannot leave it.
    let request = args.filter.request(&args.uri)?;
    let cache_dir = args.folder.join(".modelcache-download");
    let store = Store::open(&cache_dir, Budget::UNLIMITED)?;
    let cache = Cache::new(store, args.origins.connect(), Limits::default())?;
    let credentials = Credentials::from_env(&request.source).await?;
    let progress = Progress::default();
    let pull = Pull {
        cache: &cache,
        request: &request,
        credentials: &credentials,
        progress: &progress,
        stop: &stop,
    };
    let Pulled { folder, .. } = pull.run().await?;
    let lay_out = || {
        for entry in fs::read_dir(&folder)?.collect::<std::io::Result<Vec<_>>>()? {
            fs::rename(entry.path(), args.folder.join(entry.file_name()))?;
        }
        fs::remove_dir_all(&cache_dir)
    };
    let failed = |error| {
        format!(
            "cannot move the files into {}: {error}",
            args.folder.display()
        )
    };
    lay_out().map_err(|error| Error::new(Reason::CacheUnusable, failed(error)))
}
