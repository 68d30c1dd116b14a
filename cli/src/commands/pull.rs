use std::time::{Duration, Instant};

use modelcache_daemon::{Pull, Pulled};
use modelcache_manifest::{Result, human};
use modelcache_origin::Credentials;
use modelcache_transfer::Progress;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{
    args::{self, Output},
    console,
    meter::Meter,
};

pub async fn run(args: args::Pull, output: Output, stop: CancellationToken) -> Result<()> {
    let request = args.filter.request(&args.uri)?;
    let cache = args
        .cache
        .open(args.cache.store()?, args.cache.origins.connect(), None)?;
    let credentials = Credentials::from_env(&request.source).await?;
    let progress = Progress::default();
    let started = Instant::now();
    let pull = Pull {
        cache: &cache,
        request: &request,
        credentials: &credentials,
        progress: &progress,
        stop: &stop,
    };
    let showing = async {
        let mut meter = Meter::new(request.source.short_name());
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            meter.show(
                progress.done(),
                progress.total(),
                progress.traffic().origin_bytes,
            );
        }
    };
    let Pulled {
        folder,
        record,
        warnings,
    } = tokio::select! { pulled = pull.run() => pulled?, never = showing => never };

    let revision = &record.revision;
    let fetched = human(progress.traffic().origin_bytes);
    let size = human(revision.bytes);
    let seconds = started.elapsed().as_secs_f64();
    tracing::info!(
        "{}: {size}, {}; fetched {fetched} in {seconds:.1} s",
        revision.identity,
        super::verification(revision)
    );
    let mut report = super::summary(revision, &warnings);
    report["path"] = json!(folder.display().to_string());
    report["fetchedBytes"] = json!(progress.traffic().origin_bytes);
    report["files"] = json!(record.files());
    output.report(&report, || console::print(folder.display()));
    Ok(())
}
