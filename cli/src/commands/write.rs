//! What a writer with no container of its own runs: a verified pull, laid out as plain files.

use std::{fs, time::Duration};

use modelcache_daemon::{
    Bandwidth, Progress, Pull, Pulled, Transfers,
    store::{Budget, Store},
};
use modelcache_manifest::{Error, Reason, Result};
use modelcache_origin::Credentials;
use tokio_util::sync::CancellationToken;

use crate::args::Write;

const RETRY_FOR: Duration = Duration::from_secs(60);

pub async fn run(mut args: Write, stop: CancellationToken) -> Result<()> {
    args.origins.deny_local_origins = true;
    // Inside the folder, since that is the only disk, and since links cannot leave it.
    let request = args.filter.request(&args.uri)?;
    let cache = args.folder.join(".modelcache-download");
    let transfers = Transfers::new(
        Store::open(&cache, Budget::UNLIMITED)?,
        args.origins.connect(),
        RETRY_FOR,
        Bandwidth::default(),
    );
    let credentials = Credentials::from_env(&request.source).await?;
    let progress = Progress::default();
    let pull =
        Pull { transfers: &transfers, request: &request, credentials: &credentials, progress: &progress, stop: &stop };
    let Pulled { folder, .. } = pull.run().await?;
    let lay_out = || {
        for entry in fs::read_dir(&folder)?.collect::<std::io::Result<Vec<_>>>()? {
            fs::rename(entry.path(), args.folder.join(entry.file_name()))?;
        }
        fs::remove_dir_all(&cache)
    };
    let failed = |error| format!("cannot move the files into {}: {error}", args.folder.display());
    lay_out().map_err(|error| Error::new(Reason::CacheUnusable, failed(error)))
}
