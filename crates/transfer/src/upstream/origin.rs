//! Reads a file from its origin: as parallel ranges where the origin allows, or else as one stream.
//!
//! A request for a resumable file that fails or stalls is retried here, for as long as the
//! `RetryPolicy` allows. For any other file, `download.rs` starts over.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Error, Reason, Result};
use modelcache_origin::{Body, FileSource};
use modelcache_store::hash::PIECE_BYTES;
use tokio::sync::{Notify, OwnedSemaphorePermit, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::{Context, ReadAheadLimit};
use crate::{
    buffers::{Buffer, MAX_RANGE_BYTES, RangeBuffer},
    pipeline::Pipeline,
    task::{join, spawn_owned},
    verdict::End,
};

/// A request that fails after fewer bytes than this has made no progress.
const MIN_PROGRESS_BYTES: usize = 32 << 10;
/// An origin that sends a piece this quickly is near. It is asked for longer ranges, over fewer
/// connections, since each request costs the origin too.
const NEAR_PIECE_TIME: Duration = Duration::from_millis(20);
/// A smaller file keeps to ranges of one piece, since it gains more from having all in flight.
const LONG_RANGES_FROM_BYTES: u64 = 512 << 20;
const STRAGGLER_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Reads from the pipeline's position to the file's end.
pub async fn read(context: &Arc<Context>, pipeline: &mut Pipeline) -> Result<End> {
    let file = &context.request.file;
    let reader = Arc::new(OriginReader {
        context: context.clone(),
        source: context.request.origin.open(file).await?,
        range_arrived: Notify::new(),
    });
    let end = match file.size {
        Some(size) if context.is_resumable() => match reader.read_ranges(size, pipeline).await? {
            None => End::Certain,
            Some(whole_file) => reader.read_stream(Some(whole_file), pipeline).await?,
        },
        _ => reader.read_stream(None, pipeline).await?,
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
    /// Fires when an answer turns out to be a range, and again when a piece has come quickly.
    range_arrived: Notify,
}

enum Answer {
    Range(RangeBuffer),
    /// The server ignored the range, and is sending the whole file.
    WholeFile(Box<Body>),
}

struct InFlight {
    task: AbortOnDropHandle<Result<Answer>>,
    _read_ahead: Vec<OwnedSemaphorePermit>,
}

impl OriginReader {
    /// Returns early with the body of a server that ignores ranges.
    async fn read_ranges(
        self: &Arc<Self>,
        size: u64,
        pipeline: &mut Pipeline,
    ) -> Result<Option<Box<Body>>> {
        let (started, mut in_order) = mpsc::unbounded_channel();
        let remaining = pipeline.length()..size;
        let request_all = async {
            self.request_ranges(remaining, started).await?;
            std::future::pending().await
        };
        let push_all = async {
            while let Some(in_flight) = in_order.recv().await {
                match join(in_flight.task).await? {
                    Answer::WholeFile(body) => return Ok(Some(body)),
                    Answer::Range(range) => {
                        for piece in range.0 {
                            pipeline.push(piece)?;
                        }
                    }
                }
            }
            Ok(None)
        };
        tokio::select! {
            outcome = request_all => outcome,
            outcome = push_all => outcome,
        }
    }

    /// Starts a task for each range, as fast as memory and the limits allow.
    async fn request_ranges(
        self: &Arc<Self>,
        remaining: Range<u64>,
        started: mpsc::UnboundedSender<InFlight>,
    ) -> Result<()> {
        let context = &self.context;
        let size = remaining.end;
        let file_read_ahead = ReadAheadLimit::new(size);
        let mut next = remaining.start;
        let mut is_first = true;
        while next < size {
            let start = next;
            let length = (size - start).min(self.range_bytes(size) as u64) as usize;
            next += length as u64;
            if let Some(piece) = context.salvage(start, length).await {
                let task = spawn_owned(async { Ok(Answer::Range(RangeBuffer(vec![piece.bytes]))) });
                let _ = started.send(InFlight {
                    task,
                    _read_ahead: Vec::new(),
                });
                continue;
            }

            let read_ahead = self.wait_for_peers(&file_read_ahead, length).await;
            context.resources.from_origins.admit(length).await;
            let buffer = context.request.batch.memory.range_buffer(length).await?;
            let task = spawn_owned(self.clone().read_range(start..next, buffer));
            let _ = started.send(InFlight {
                task,
                _read_ahead: read_ahead,
            });

            if is_first {
                is_first = false;
                self.wait_for_first_range(size).await;
            }
        }
        Ok(())
    }

    fn range_bytes(&self, file_size: u64) -> usize {
        let is_long = file_size >= LONG_RANGES_FROM_BYTES
            && self.context.request.batch.latency.is_near()
            && self.context.salvage_source().is_none();
        if is_long {
            MAX_RANGE_BYTES
        } else {
            PIECE_BYTES
        }
    }

    /// Holds a request back for the sake of the peers that read from this node, if there are any.
    async fn wait_for_peers(
        &self,
        file_limit: &ReadAheadLimit,
        bytes: usize,
    ) -> Vec<OwnedSemaphorePermit> {
        let request = &self.context.request;
        let mut permits = Vec::new();
        if let Some(peers) = &request.peers {
            if peers.selector.has_readers() {
                permits.push(file_limit.acquire(bytes).await);
                permits.push(request.batch.read_ahead.acquire(bytes).await);
            }
            peers.selector.wait_for_fresh_route().await;
        }
        permits
    }

    async fn wait_for_first_range(&self, file_size: u64) {
        // Without this wait, a server that ignores ranges would send the whole file fifty times.
        self.range_arrived.notified().await;
        if file_size >= LONG_RANGES_FROM_BYTES {
            // The first piece runs alone for a moment, since none is quick among fifty others.
            let _ = tokio::time::timeout(NEAR_PIECE_TIME, self.range_arrived.notified()).await;
        }
    }

    /// Fills the buffer. After a failure it asks only for the bytes that are still missing.
    async fn read_range(
        self: Arc<Self>,
        range: Range<u64>,
        mut buffer: RangeBuffer,
    ) -> Result<Answer> {
        let retry_policy = &self.context.retry_policy;
        let asked_at = Instant::now();
        let mut failures = 0;
        let mut replacements = 0;
        while !buffer.is_full() {
            let before = buffer.len();
            let missing = range.start + before as u64..range.end;
            let outcome = match self.source.open(Some(missing)).await {
                Ok(body) if !body.is_range() => return Ok(Answer::WholeFile(Box::new(body))),
                Ok(body) => {
                    self.range_arrived.notify_one();
                    self.receive(body, &mut buffer, &mut replacements).await
                }
                Err(error) => Err(error),
            };
            if outcome.is_ok() || buffer.len() - before >= MIN_PROGRESS_BYTES {
                retry_policy.progressed();
                failures = 0;
            }
            if let Err(error) = outcome {
                retry_policy.after(error, failures).await?;
                failures += 1;
            }
        }

        if buffer.len() == PIECE_BYTES && asked_at.elapsed() < NEAR_PIECE_TIME {
            self.context.request.batch.latency.set_near();
            self.range_arrived.notify_one();
        }
        Ok(Answer::Range(buffer))
    }

    /// Reads one body into the buffer. It fails if that takes much longer than usual.
    async fn receive(
        &self,
        mut body: Body,
        buffer: &mut RangeBuffer,
        replacements: &mut u32,
    ) -> Result<()> {
        let latency = &self.context.request.batch.latency;
        let started = Instant::now();
        let before = buffer.len();
        let pieces = buffer.0.len() as u32;
        let receiving = async {
            while let Some(chunk) = body.next().await? {
                self.context.progress.add_from_origin(buffer.fill(&chunk));
            }
            Ok::<_, Error>(())
        };
        let straggling = async {
            while !latency.is_straggler(started.elapsed() / pieces, *replacements) {
                tokio::time::sleep(STRAGGLER_CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            biased;
            outcome = receiving => outcome?,
            () = straggling => {
                *replacements += 1;
                return Err(unavailable("stalled on one part of the file"));
            }
        }

        if buffer.len() - before == PIECE_BYTES * pieces as usize {
            latency.observe(started.elapsed() / pieces);
        }
        Ok(())
    }

    /// Reads the whole file over one connection. `opened` is a body that has arrived already.
    async fn read_stream(
        &self,
        mut opened: Option<Box<Body>>,
        pipeline: &mut Pipeline,
    ) -> Result<End> {
        let retry_policy = &self.context.retry_policy;
        let mut failures = 0;
        loop {
            let before = pipeline.length();
            let error = match self.read_stream_once(opened.take(), pipeline).await {
                Err(error) if self.context.is_resumable() => error,
                outcome => return outcome,
            };
            if pipeline.length() > before {
                retry_policy.progressed();
                failures = 0;
            }
            retry_policy.after(error, failures).await?;
            failures += 1;
        }
    }

    /// Reads from the file's start, and skips what the pipeline has already.
    async fn read_stream_once(
        &self,
        opened: Option<Box<Body>>,
        pipeline: &mut Pipeline,
    ) -> Result<End> {
        let context = &self.context;
        let mut body = match opened {
            Some(body) => *body,
            None => self.source.open(None).await?,
        };
        let mut to_skip = pipeline.length();
        context.progress.set(to_skip);

        let mut unfinished: Option<Buffer> = None;
        while let Some(chunk) = body.next().await? {
            context.resources.from_origins.admit(chunk.len()).await;
            let skipped = to_skip.min(chunk.len() as u64);
            to_skip -= skipped;
            let mut rest = &chunk[skipped as usize..];
            context.progress.add_from_origin(rest.len());
            while !rest.is_empty() {
                let mut buffer = match unfinished.take() {
                    Some(buffer) => buffer,
                    None => context.request.batch.memory.buffer(PIECE_BYTES).await?,
                };
                rest = &rest[buffer.fill(rest)..];
                if buffer.is_full() {
                    pipeline.push(buffer)?;
                } else {
                    unfinished = Some(buffer);
                }
            }
        }

        if to_skip > 0 {
            return Err(unavailable("sent less of the file than it did before"));
        }
        if let Some(last_piece) = unfinished {
            pipeline.push(last_piece)?;
        }
        Ok(if body.has_certain_end() {
            End::Certain
        } else {
            End::Unconfirmed
        })
    }
}

fn unavailable(what: &str) -> Error {
    let message = format!("the origin {what}; check the origin and the way to it");
    Error::new(Reason::OriginUnavailable, message)
}
