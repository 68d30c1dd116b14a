//! Brings a file's bytes to the pipeline from the origin: as parallel ranges where the source allows, else as one stream.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use modelcache_manifest::{Error, Reason, Result};
use modelcache_origin::{Body, FileSource, RetryPolicy};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Lanes,
    buffers::{Allowance, Buffer, LONGEST_SPAN, Span},
    pipeline::Pipeline,
    progress::FileProgress,
};
use crate::{
    blocking,
    hashing::{Link, PIECE_BYTES},
    joined,
    peers::Supplier,
    store::Remains,
};

/// An attempt that brings less than this before it fails has made no headway.
const HEADWAY_BYTES: usize = 32 << 10;

/// Each request costs the origin too. Once one has brought a piece this soon, a quarter of the connections will do.
const QUICK_PIECE: Duration = Duration::from_millis(20);
/// A smaller file gains more from having all its pieces under way.
const LONG_SPANS_FROM: u64 = 512 << 20;

type Source = Arc<dyn FileSource>;

pub struct Reader {
    pub lanes: Arc<Lanes>,
    pub lead: Arc<Lead>,
    pub size: Option<u64>,
    /// Whether bytes from separate requests may be joined.
    pub joinable: bool,
    pub remains: Mutex<Option<Remains>>,
    pub memory: Arc<Allowance>,
    pub pace: Arc<Pace>,
    pub patience: RetryPolicy,
    pub progress: FileProgress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Certain,
    /// The server closed the connection, and gave no length to tell that from a cut.
    Unconfirmed,
}

enum Piece {
    Filled(Span),
    /// The server ignored the range.
    WholeFile(Box<Body>),
}

/// Bounds what is under way from the origin while peers follow, since all of that is lost if this node dies, and reaches
/// them only at the end. There is one for the model, and one for each file.
pub struct Lead {
    bytes: Arc<Semaphore>,
    supplier: Option<Arc<Supplier>>,
}

impl Lead {
    pub fn new(total_bytes: u64, supplier: Option<Arc<Supplier>>) -> Self {
        let bytes = (total_bytes / 10).clamp(2 * PIECE_BYTES as u64, 1 << 30);
        Self { bytes: Arc::new(Semaphore::new(bytes as usize)), supplier }
    }

    async fn take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        self.supplier.as_ref().filter(|supplier| supplier.has_readers())?;
        self.bytes.clone().acquire_many_owned(bytes as u32).await.ok()
    }
}

/// How long a piece usually takes. One slow connection holds up all behind it, so it is replaced.
#[derive(Default)]
pub struct Pace {
    usual: Mutex<Option<Duration>>,
    is_quick: AtomicBool,
}

impl Pace {
    fn note(&self, took: Duration) {
        let mut usual = self.usual.lock().unwrap();
        *usual = Some(usual.map_or(took, |usual| (usual * 7 + took) / 8));
    }

    /// Doubles with each replacement, in case the whole link has slowed.
    fn is_straggling(&self, took: Duration, replacements: u32) -> bool {
        let allowed = |usual: Duration| (usual * 10).max(Duration::from_secs(3)) * (1 << replacements.min(10));
        self.usual.lock().unwrap().is_some_and(|usual| took > allowed(usual))
    }
}

impl Reader {
    pub async fn read(self: &Arc<Self>, source: &Source, pipeline: &mut Pipeline) -> Result<End> {
        let end = match self.size.filter(|_| self.joinable) {
            None => self.stream(source, None, pipeline).await?,
            Some(size) => match self.ranges(source, size, pipeline).await? {
                None => End::Certain,
                whole_file => self.stream(source, whole_file, pipeline).await?,
            },
        };
        self.patience.retry(|| source.confirm()).await.map(|()| end)
    }

    /// The piece from the damaged file that this one replaces, if it is right there.
    pub async fn salvage(&self, offset: u64, length: usize) -> Option<(Buffer, [Link; 2])> {
        let remains = self.remains.lock().unwrap().clone()?;
        let mut buffer = self.memory.buffer(length).await.ok()?;
        let (piece, links) = blocking(move || remains.piece(offset, length)).await?;
        self.progress.salvage(buffer.fill(&piece));
        Some((buffer, links))
    }

    /// Returns early with the body of a server that ignores ranges.
    async fn ranges(
        self: &Arc<Self>,
        source: &Source,
        size: u64,
        pipeline: &mut Pipeline,
    ) -> Result<Option<Box<Body>>> {
        let (started, mut in_order) = mpsc::unbounded_channel();
        let (first, own_lead) = (pipeline.length(), Lead::new(size, self.lead.supplier.clone()));
        let start_pieces = async move {
            let (ranges_work, mut is_first) = (Arc::new(Notify::new()), true);
            let mut next = first;
            while next < size {
                let is_long = size >= LONG_SPANS_FROM
                    && self.pace.is_quick.load(Relaxed)
                    && self.remains.lock().unwrap().is_none();
                let (start, length) =
                    (next, (size - next).min(if is_long { LONGEST_SPAN } else { PIECE_BYTES } as u64) as usize);
                next += length as u64;
                if let Some((buffer, _)) = self.salvage(start, length).await {
                    let _ = started.send((
                        AbortOnDropHandle::new(tokio::spawn(async { Ok(Piece::Filled(Span(vec![buffer]))) })),
                        (None, None),
                    ));
                    continue;
                }
                let lead = (own_lead.take(length).await, self.lead.take(length).await);
                if let Some(supplier) = &self.lead.supplier {
                    supplier.await_fresh_route().await;
                }
                self.lanes.origin.admit(length).await;
                let span = self.memory.span(length).await?;
                let piece = tokio::spawn(self.clone().piece(source.clone(), start..next, span, ranges_work.clone()));
                let _ = started.send((AbortOnDropHandle::new(piece), lead));
                if std::mem::take(&mut is_first) {
                    // Else a server that ignores ranges would start to send the whole file fifty times.
                    ranges_work.notified().await;
                    if size >= LONG_SPANS_FROM {
                        // Among fifty others, no piece would show how quick it can be.
                        let _ = tokio::time::timeout(QUICK_PIECE, ranges_work.notified()).await;
                    }
                }
            }
            drop(started);
            std::future::pending().await
        };
        let pass_on_pieces = async {
            while let Some((piece, _lead)) = in_order.recv().await {
                match joined(piece).await? {
                    Piece::Filled(span) => span.0.into_iter().try_for_each(|buffer| pipeline.push(buffer))?,
                    Piece::WholeFile(body) => return Ok(Some(body)),
                }
            }
            Ok(None)
        };
        tokio::select! {
            outcome = start_pieces => outcome,
            outcome = pass_on_pieces => outcome,
        }
    }

    async fn piece(
        self: Arc<Self>,
        source: Source,
        range: Range<u64>,
        mut span: Span,
        ranges_work: Arc<Notify>,
    ) -> Result<Piece> {
        let (mut failures, mut replacements, asked_at) = (0, 0, Instant::now());
        while !span.is_full() {
            let before = span.len();
            let outcome = match source.open(Some(range.start + before as u64..range.end)).await {
                Ok(body) if !body.is_range() => return Ok(Piece::WholeFile(Box::new(body))),
                Ok(body) => {
                    ranges_work.notify_one();
                    self.receive(body, &mut span, &mut replacements).await
                }
                Err(error) => Err(error),
            };
            if outcome.is_ok() || span.len() - before >= HEADWAY_BYTES {
                self.patience.progressed();
                failures = 0;
            }
            if let Err(error) = outcome {
                self.patience.after(error, failures).await?;
                failures += 1;
            }
        }
        if span.len() == PIECE_BYTES && asked_at.elapsed() < QUICK_PIECE {
            self.pace.is_quick.store(true, Relaxed);
            ranges_work.notify_one();
        }
        Ok(Piece::Filled(span))
    }

    async fn receive(&self, mut body: Body, span: &mut Span, replacements: &mut u32) -> Result<()> {
        let (started, before) = (Instant::now(), span.len());
        let pieces = span.0.len() as u32;
        let straggling = async {
            while !self.pace.is_straggling(started.elapsed() / pieces, *replacements) {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            *replacements += 1;
            let message = "the origin stalled on one part of the file; check the origin and the way to it";
            Err(Error::new(Reason::OriginUnavailable, message))
        };
        let receiving = async {
            while let Some(chunk) = body.next().await? {
                self.progress.receive(span.fill(&chunk));
            }
            Ok::<_, Error>(())
        };
        tokio::select! {
            biased;
            outcome = receiving => outcome?,
            outcome = straggling => outcome?,
        }
        if span.len() - before == PIECE_BYTES * pieces as usize {
            self.pace.note(started.elapsed() / pieces);
        }
        Ok(())
    }

    async fn stream(&self, source: &Source, mut opened: Option<Box<Body>>, pipeline: &mut Pipeline) -> Result<End> {
        let mut failures = 0;
        loop {
            let before = pipeline.length();
            let body = match opened.take() {
                Some(body) => Ok(*body),
                None => source.open(None).await,
            };
            let error = match async { self.stream_once(body?, pipeline).await }.await {
                Err(error) if self.joinable => error,
                outcome => return outcome,
            };
            if pipeline.length() > before {
                self.patience.progressed();
                failures = 0;
            }
            self.patience.after(error, failures).await?;
            failures += 1;
        }
    }

    /// Reads from the file's start, and drops what the pipeline has already.
    async fn stream_once(&self, mut body: Body, pipeline: &mut Pipeline) -> Result<End> {
        let mut to_skip = pipeline.length();
        self.progress.set(to_skip);
        let mut filling: Option<Buffer> = None;
        while let Some(chunk) = body.next().await? {
            self.lanes.origin.admit(chunk.len()).await;
            let skipped = to_skip.min(chunk.len() as u64);
            to_skip -= skipped;
            let mut rest = &chunk[skipped as usize..];
            self.progress.receive(rest.len());
            while !rest.is_empty() {
                let buffer = match &mut filling {
                    Some(buffer) => buffer,
                    None => filling.insert(self.memory.buffer(PIECE_BYTES).await?),
                };
                rest = &rest[buffer.fill(rest)..];
                filling.take_if(|buffer| buffer.room() == 0).map_or(Ok(()), |full| pipeline.push(full))?;
            }
        }
        if to_skip > 0 {
            let message = "the origin sent less of the file than it did before; check the origin and the way to it";
            return Err(Error::new(Reason::OriginUnavailable, message));
        }
        filling.map_or(Ok(()), |last| pipeline.push(last))?;
        Ok(if body.has_certain_end() { End::Certain } else { End::Unconfirmed })
    }
}
