//! Runs `pull`, which downloads a model into a cache folder without a daemon.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_daemon::{Pull, Pulled, TakeFrom};
use modelcache_manifest::{Policy, Request, Result, Revision, Verification, human};
use modelcache_origin::{Credentials, local::EarlierCache};
use modelcache_transfer::Progress;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::report::{describe_checksums, revision_summary};
use crate::{
    args::{CacheArgs, Output, PullArgs},
    console,
    meter::Meter,
};

const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

pub async fn run(args: PullArgs, output: Output, stop: CancellationToken) -> Result<()> {
    let request = args.filter.request(&args.uri)?;
    let earlier_cache = args.from.as_deref().map(EarlierCache::open).transpose()?;
    let policies = args.approval.policies()?;
    let started = Instant::now();
    let outcome = fetch(
        &args.cache,
        &request,
        &policies,
        earlier_cache.map(TakeFrom::new),
        &stop,
    )
    .await?;
    report_pulled(
        &outcome.pulled,
        outcome.fetched_bytes,
        started.elapsed(),
        output,
    );
    Ok(())
}

pub struct Outcome {
    pub pulled: Pulled,
    /// What came from the origin.
    fetched_bytes: u64,
}

pub async fn fetch(
    args: &CacheArgs,
    request: &Request,
    policies: &[Policy],
    take_from: Option<Arc<TakeFrom>>,
    stop: &CancellationToken,
) -> Result<Outcome> {
    let cache = args.build_for_command(args.open_store()?, args.origins.build())?;
    let credentials = Credentials::from_env(&request.source).await?;
    let progress = Progress::default();
    let pull = Pull {
        cache: &cache,
        request,
        credentials: &credentials,
        progress: &progress,
        stop,
        take_from,
        policies,
    };

    let meter = Meter::new(request.source.short_name());
    let pulled = tokio::select! {
        outcome = pull.run() => outcome?,
        never = show_progress(meter, &progress) => match never {},
    };
    let taken_bytes = pull.take_from.map_or(0, |folder| folder.bytes_read());
    let fetched_bytes = progress.traffic().origin_bytes.saturating_sub(taken_bytes);
    Ok(Outcome {
        pulled,
        fetched_bytes,
    })
}

/// Updates the meter until this future is dropped.
pub async fn show_progress(mut meter: Meter, progress: &Progress) -> Infallible {
    loop {
        tokio::time::sleep(REDRAW_INTERVAL).await;
        let fetched_bytes = progress.traffic().origin_bytes;
        meter.show(progress.done(), progress.total(), fetched_bytes);
    }
}

fn report_pulled(pulled: &Pulled, fetched_bytes: u64, elapsed: Duration, output: Output) {
    let revision = &pulled.record.revision;
    let size = human(revision.bytes);
    let mut verification = describe_verification(revision);
    if !pulled.signers.is_empty() {
        verification += &format!(", signed by {}", pulled.signers.join(" and "));
    }
    let fetched = human(fetched_bytes);
    let seconds = elapsed.as_secs_f64();
    tracing::info!(
        "{}: {size}, {verification}; fetched {fetched} in {seconds:.1} s",
        revision.identity
    );

    let folder = pulled.folder.display().to_string();
    let mut report = revision_summary(revision, &pulled.warnings);
    report["signers"] = json!(pulled.signers);
    report["path"] = json!(folder);
    report["fetchedBytes"] = json!(fetched_bytes);
    report["files"] = json!(pulled.record.files());
    output.report(&report, || console::print(&folder));
}

/// Says how a revision was verified. If the origin gave no digests, it adds which other checksums
/// the files were checked with.
fn describe_verification(revision: &Revision) -> String {
    let verification = &revision.verification;
    let has_checksums = revision.checksums.keys().any(|kind| kind != "none");
    if *verification == Verification::Verified || !has_checksums {
        return verification.to_string();
    }
    let checksums = describe_checksums(revision);
    format!("{verification} (files checked: {checksums})")
}
