//! Reads a file from its origin: as parallel ranges where the origin allows, or else as one stream.
//!
//! | Module | Does |
//! | --- | --- |
//! | `window` | Decides from measurements how many ranges to request, and how long |
//! | `hedging` | Decides which requests are late, and are sent again |
//! | `link` | Makes a batch's requests wait for that window, and for the read-ahead |
//! | `range` | Reads one range, with its retries and its hedged requests |
//! | `stream` | Reads a whole file over one connection |
//!
//! A request for a resumable file that fails or stalls is retried here, for as long as the
//! `RetryPolicy` allows. For any other file, `download.rs` starts over.

mod hedging;
mod link;
mod range;
mod stream;
mod window;

use std::{
    convert::Infallible,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures::{FutureExt, StreamExt};
use modelcache_manifest::{Error, Result};
use modelcache_origin::{Body, FileSource};
use modelcache_store::hash::PIECE_BYTES;
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use self::link::Grant;
pub use self::link::OriginLink;
use super::Context;
use crate::{
    pipeline::{Input, PieceWriter},
    task::{join, spawn_owned},
    verdict::End,
};

/// A smaller file waits for its first answer, before it asks for more ranges. A server that ignores
/// ranges starts to send the whole file to each request, which only a large file can afford.
const RANGES_ASSUMED_FROM_BYTES: u64 = 256 << 20;

/// Reads from the pipeline's position to the file's end.
pub async fn read(context: &Arc<Context>, input: &Input) -> Result<End> {
    let file = &context.request.file;
    let reader = Arc::new(OriginReader {
        context: context.clone(),
        source: context.request.origin.open(file).await?,
        input: input.clone(),
        range_arrived: Notify::new(),
        has_bad_range: AtomicBool::new(false),
    });
    let end = match file.size {
        Some(size) if reader.source.is_sequential() => {
            let rest = reader
                .source
                .open(Some(input.position().written..size))
                .await?;
            stream::read(&reader, Some(Box::new(rest))).await?
        }
        Some(size) if context.is_resumable() => match reader.read_ranges(size).await? {
            None => End::Certain,
            Some(whole_file) => stream::read(&reader, Some(whole_file)).await?,
        },
        _ => stream::read(&reader, None).await?,
    };
    context
        .retry_policy
        .retry(|| reader.source.confirm())
        .await?;
    Ok(end)
}

struct OriginReader {
    context: Arc<Context>,
    source: Arc<dyn FileSource>,
    input: Input,
    /// Fires when an answer turns out to be a range.
    range_arrived: Notify,
    /// Whether a range has failed or was ignored. No further one is requested then.
    has_bad_range: AtomicBool,
}

/// The body of a server that has ignored a range, and is sending the whole file.
type WholeFile = Box<Body>;
type RangeTask = AbortOnDropHandle<Result<Option<WholeFile>>>;

impl OriginReader {
    fn link(&self) -> &Arc<OriginLink> {
        &self.context.request.batch.origin_link
    }

    /// Returns early with the body of a server that ignores ranges. A failure is returned once the
    /// ranges before it have arrived, so that those are kept.
    async fn read_ranges(self: &Arc<Self>, size: u64) -> Result<Option<WholeFile>> {
        let (started, in_order) = mpsc::unbounded_channel();
        let request_all = async {
            self.request_ranges(size, started).await?;
            std::future::pending::<Result<Infallible, Error>>().await
        };
        let await_all = async {
            let mut tasks = UnboundedReceiverStream::new(in_order);
            while let Some(task) = tasks.next().await {
                if let Some(whole_file) = join::<Result<_>>(task).await? {
                    return Ok(Some(whole_file));
                }
            }
            Ok(None)
        };
        tokio::select! {
            Err(error) = request_all => Err(error),
            outcome = await_all => outcome,
        }
    }

    /// Starts a task for each range, as fast as the link allows.
    async fn request_ranges(
        self: &Arc<Self>,
        size: u64,
        started: mpsc::UnboundedSender<RangeTask>,
    ) -> Result<()> {
        let context = &self.context;
        let own_slot = Arc::new(Semaphore::new(1));
        let mut next = self.input.position().written;
        self.link().announce(size.saturating_sub(next));
        let mut awaits_first_answer = size < RANGES_ASSUMED_FROM_BYTES;
        if !awaits_first_answer {
            // Ranges that waited for this would hold connections which other files can use.
            self.source.prepare().await;
        }
        while next < size && !self.has_bad_range.load(Relaxed) {
            self.link().until_hash_keeps_up(context, &self.input).await;

            let piece_length = (size - next).min(PIECE_BYTES as u64);
            if let Some(piece) = context.salvage(next, piece_length as usize).await {
                let mut writer = PieceWriter::new(self.input.clone(), next, Some(size), None);
                writer.write(piece.bytes.into()).await?;
                next += piece_length;
                continue;
            }

            let at_most = match context.salvage_source() {
                Some(_) => piece_length,
                None => size - next,
            };
            let grant = self.link().grant(context, &own_slot, at_most).await;
            if let Some(peers) = &context.request.peers {
                peers.selector.wait_for_fresh_route().await;
            }
            let range = next..next + grant.bytes;
            next = range.end;
            let _ = started.send(spawn_owned(self.clone().read_range(range, grant).boxed()));

            if std::mem::take(&mut awaits_first_answer) {
                self.range_arrived.notified().await;
            }
        }
        Ok(())
    }

    async fn read_range(
        self: Arc<Self>,
        range: Range<u64>,
        grant: Grant,
    ) -> Result<Option<WholeFile>> {
        let outcome = range::read(&self, range, grant).await;
        self.has_bad_range
            .fetch_or(!matches!(outcome, Ok(None)), Relaxed);
        outcome
    }
}
