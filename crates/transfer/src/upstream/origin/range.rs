//! Reads one range of a file.
//!
//! One late range holds up the hash of all that follows it. So its missing bytes are requested a
//! second time, as a *hedge*. The first request goes on until the hedge is answered. A hedge that
//! is late too is replaced by another.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use modelcache_manifest::{Reason, Result};
use modelcache_origin::{Body, FileSource};
use tokio::time::Instant;

use super::{
    OriginReader, WholeFile,
    hedging::Request,
    link::{Grant, Hedge},
};
use crate::pipeline::PieceWriter;

/// A request that fails after fewer bytes than this has made no progress.
const MIN_PROGRESS_BYTES: u64 = 32 << 10;
const LATENESS_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// After this many hedges, a range is left to the stall timeout.
const MAX_HEDGES: u32 = 3;
/// A body's pace is reported after this many bytes, or after this much time.
const SAMPLE_BYTES: u64 = 256 << 10;
const SAMPLE_TIME: Duration = Duration::from_millis(25);

/// After a failure, it asks only for the bytes that are still missing.
pub async fn read(
    reader: &OriginReader,
    range: Range<u64>,
    grant: Grant,
) -> Result<Option<WholeFile>> {
    let retry_policy = &reader.context.retry_policy;
    let _connection = grant.connection;
    let input = reader.input.clone();
    let mut writer = PieceWriter::new(input, range.start, Some(range.end), grant.read_ahead);
    let mut failures = 0;
    while writer.position() < range.end {
        let before = writer.position();
        let outcome = receive(reader, &mut writer, range.end).await;
        if outcome.is_ok() || writer.position() - before >= MIN_PROGRESS_BYTES {
            retry_policy.progressed();
            failures = 0;
        }
        match outcome {
            Ok(None) => {}
            Ok(whole_file) => return Ok(whole_file),
            Err(error) => {
                if error.reason == Reason::RateLimited {
                    reader.link().note_throttled();
                }
                retry_policy.after(error, failures).await?;
                failures += 1;
            }
        }
    }
    Ok(None)
}

/// Reads until a response ends, which may be before `end`.
async fn receive(
    reader: &OriginReader,
    writer: &mut PieceWriter,
    end: u64,
) -> Result<Option<WholeFile>> {
    let link = reader.link();
    let mut current = Response::request(&reader.source, writer.position()..end);
    let mut hedge: Option<(Response, Hedge)> = None;
    let mut hedges = 0;
    let mut next_check = Instant::now() + LATENESS_CHECK_INTERVAL;
    loop {
        let waiting_since = Instant::now();
        let event = tokio::select! {
            biased;
            event = current.events.next() => event.transpose()?,
            event = next_event(&mut hedge) => {
                let (response, _permit) = hedge.take().expect("it has answered");
                let Some(Ok(Event::Answered)) = event else { continue };
                current = response;
                Some(Event::Answered)
            }
            () = tokio::time::sleep_until(next_check) => Some(Event::Nothing),
        };
        current.waited += waiting_since.elapsed();

        match event {
            None => {
                current.report_pace(reader);
                link.note_end(current.received, current.asked_at.elapsed());
                return Ok(None);
            }
            Some(Event::WholeFile(body)) => return Ok(Some(body)),
            Some(Event::Answered) => {
                current.is_answered = true;
                current.waited = current.asked_at.elapsed();
                current.reported_at = Instant::now();
                link.note_answer(current.waited);
                reader.range_arrived.notify_one();
            }
            Some(Event::Bytes(chunk)) => current.write(reader, writer, chunk).await?,
            Some(Event::Nothing) => {}
        }

        if Instant::now() >= next_check {
            next_check = Instant::now() + LATENESS_CHECK_INTERVAL;
            let latest = hedge.as_ref().map_or(&current, |(response, _)| response);
            let request = Request {
                waited: latest.waited_so_far(),
                received: latest.received,
                missing: end - latest.start - latest.received,
                hedges,
                is_hedge: hedge.is_some(),
            };
            if hedges < MAX_HEDGES
                && let Some(permit) = link.hedge_if_late(request)
            {
                tracing::debug!("asking again for the bytes from {}", writer.position());
                let response = Response::request(&reader.source, writer.position()..end);
                hedge = Some((response, permit));
                hedges += 1;
            }
        }
    }
}

async fn next_event(hedge: &mut Option<(Response, Hedge)>) -> Option<Result<Event>> {
    match hedge {
        Some((response, _)) => response.events.next().await,
        None => std::future::pending().await,
    }
}

enum Event {
    /// The head of a range has come.
    Answered,
    WholeFile(WholeFile),
    Bytes(Bytes),
    /// Nothing has come, and it is time to check for lateness.
    Nothing,
}

/// One request, and what has come of its response.
struct Response {
    /// It is a stream, so that a wait for the next event can be interrupted and taken up again.
    events: BoxStream<'static, Result<Event>>,
    asked_at: Instant,
    is_answered: bool,
    start: u64,
    received: u64,
    /// The time spent waiting for the origin. Waiting for the disk is left out.
    waited: Duration,
    /// The bytes that have come since the pace was last reported.
    unreported_bytes: u64,
    /// The time that writing those has taken.
    unreported_disk_wait: Duration,
    reported_at: Instant,
}

impl Response {
    fn request(source: &Arc<dyn FileSource>, range: Range<u64>) -> Self {
        let start = range.start;
        let source = source.clone();
        let opening = async move { source.open(Some(range)).await };
        Self {
            events: stream::once(opening).flat_map(events_of).boxed(),
            asked_at: Instant::now(),
            is_answered: false,
            start,
            received: 0,
            waited: Duration::ZERO,
            unreported_bytes: 0,
            unreported_disk_wait: Duration::ZERO,
            reported_at: Instant::now(),
        }
    }

    fn waited_so_far(&self) -> Duration {
        if self.is_answered {
            self.waited
        } else {
            self.asked_at.elapsed()
        }
    }

    /// A hedge begins with bytes that the first request has brought meanwhile. Those are skipped.
    async fn write(
        &mut self,
        reader: &OriginReader,
        writer: &mut PieceWriter,
        mut chunk: Bytes,
    ) -> Result<()> {
        let known = writer.position() - (self.start + self.received);
        self.received += chunk.len() as u64;
        self.unreported_bytes += chunk.len() as u64;
        chunk.advance(chunk.len().min(known as usize));
        reader.context.progress.add_from_origin(chunk.len());
        let writing_since = Instant::now();
        writer.write(chunk).await?;
        self.unreported_disk_wait += writing_since.elapsed();

        if self.unreported_bytes >= SAMPLE_BYTES || self.reported_at.elapsed() >= SAMPLE_TIME {
            self.report_pace(reader);
        }
        Ok(())
    }

    /// The pace includes the wait for the disk, since more connections would not shorten that.
    fn report_pace(&mut self, reader: &OriginReader) {
        let bytes = std::mem::take(&mut self.unreported_bytes);
        let for_disk = std::mem::take(&mut self.unreported_disk_wait);
        let since = std::mem::replace(&mut self.reported_at, Instant::now());
        if bytes > 0 {
            reader
                .link()
                .note_bytes(bytes, self.reported_at - since, for_disk);
        }
    }
}

fn events_of(opened: Result<Body>) -> BoxStream<'static, Result<Event>> {
    let only = |event| stream::iter([event]);
    match opened {
        Ok(body) if body.is_range() => {
            let chunks = stream::try_unfold(body, |mut body| async move {
                let chunk = body.next().await?;
                Ok(chunk.map(|chunk| (Event::Bytes(chunk), body)))
            });
            only(Ok(Event::Answered)).chain(chunks).boxed()
        }
        opened => only(opened.map(|body| Event::WholeFile(Box::new(body)))).boxed(),
    }
}
