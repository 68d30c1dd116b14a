//! Fills the pod's folder from the archive for its key. After any failure, the folder is empty.

use std::{
    fs,
    io::{self, Read},
    path::Path,
    time::Duration,
};

use bytes::{Buf, Bytes};
use modelcache_compile_folder::{clear, unpack};
use modelcache_manifest::{
    Digest, Error, Reason, Result,
    compile_cache::{self, FOLDER, RestoreReport, Restored},
    human,
};
use modelcache_proto::fleet::{
    Finding, RestoreRequest, RestoreResponse, compile_caches_client::CompileCachesClient,
    restore_response::Step,
};
use modelcache_transfer::task::blocking;
use modelcache_transport::Remote;
use sha2::{Digest as _, Sha256};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout, timeout_at},
};
use tonic::Streaming;

use super::{connect, timed_out};
use crate::args::{NodeDaemonArgs, RestoreKernelsArgs};

/// How long it may take to learn whether there is an archive.
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
/// How long all of it may take, with the node's download of the archive.
const TOTAL_LIMIT: Duration = Duration::from_secs(30);
/// How many chunks are received ahead of the disk.
const READ_AHEAD: usize = 4;
/// A kubelet cuts a container's message at 4 KiB, and at less in a pod of many containers.
const MAX_MESSAGE_BYTES: usize = 600;

pub async fn run(args: RestoreKernelsArgs) {
    // The pod starts after a bug too.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        let _ = clear(Path::new(FOLDER));
        std::process::exit(0);
    }));

    let started = Instant::now();
    let mut report = RestoreReport::default();
    if let Err(error) = restore(&args.daemon, started + TOTAL_LIMIT, &mut report).await {
        report.result = Restored::Failed;
        report.is_unusable = matches!(error.reason, Reason::UnsafeArchive | Reason::DigestMismatch);
        report.message = format!("it starts with an empty folder: {error}");
        if let Err(error) = clear(Path::new(FOLDER)) {
            tracing::error!("{error}");
        }
    }
    report.milliseconds = started.elapsed().as_millis() as u64;
    tracing::info!("{:?}: {}", report.result, report.message);

    let end = report.message.floor_char_boundary(MAX_MESSAGE_BYTES);
    report.message.truncate(end);
    let json = serde_json::to_vec(&report).expect("a report is plain data");
    if let Err(error) = fs::write(&args.report_to, json) {
        tracing::error!("cannot write the report: {error}");
    }
}

/// It notes in the report what it has learnt, also before a failure.
async fn restore(
    args: &NodeDaemonArgs,
    deadline: Instant,
    report: &mut RestoreReport,
) -> Result<()> {
    // The folder outlasts a restart of the node, after which this runs again.
    clear(Path::new(FOLDER))?;

    let asking = timeout(ANSWER_LIMIT, Call::start(connect(args)?));
    let (mut call, finding) = asking.await.map_err(|_| {
        timed_out(format!(
            "no answer came within {ANSWER_LIMIT:?}; check the node's daemon and the control plane"
        ))
    })??;
    report.name.clone_from(&finding.name);
    report.fingerprint = finding.fingerprint;
    if !finding.miss.is_empty() {
        report.result = Restored::Miss;
        report.message = finding.miss;
        return Ok(());
    }
    report.uid = finding.uid;
    compile_cache::check_size(finding.bytes)?;

    let (chunks, queue) = mpsc::channel(READ_AHEAD);
    let unpacking = blocking(move || unpack(Chunks::new(queue), Path::new(FOLDER)));
    let receiving = timeout_at(deadline, call.receive(finding.bytes, chunks));
    let (received, unpacked) = tokio::join!(receiving, unpacking);
    // A failure to receive also ends the tar too soon, so it is the cause.
    received.map_err(|_| {
        timed_out(format!(
            "the archive did not arrive within {TOTAL_LIMIT:?}; check the node's peers and its disk"
        ))
    })??;
    unpacked?;

    report.result = Restored::Hit;
    report.message = format!("it starts with {}, {}", finding.name, human(finding.bytes));
    Ok(())
}

struct Call {
    daemon: Remote,
    responses: Streaming<RestoreResponse>,
}

impl Call {
    async fn start(daemon: Remote) -> Result<(Self, Finding)> {
        let mut client = CompileCachesClient::new(daemon.channel());
        let response = client.restore(RestoreRequest {}).await;
        let responses = response.map_err(|status| daemon.error(status))?;
        let mut call = Self {
            responses: responses.into_inner(),
            daemon,
        };
        match call.next().await? {
            Step::Finding(finding) => Ok((call, finding)),
            _ => Err(call.broken()),
        }
    }

    fn broken(&self) -> Error {
        let message = format!("{} has broken off; see its log", self.daemon);
        Error::new(Reason::ControlPlaneUnavailable, message)
    }

    async fn next(&mut self) -> Result<Step> {
        let response = self.responses.message().await;
        let response = response.map_err(|status| self.daemon.error(status))?;
        response.and_then(|it| it.step).ok_or_else(|| self.broken())
    }

    /// It reads the whole archive even if nobody takes the chunks, since a tar can end early.
    async fn receive(&mut self, bytes: u64, chunks: mpsc::Sender<Bytes>) -> Result<()> {
        let expected: Digest = match self.next().await.map_err(not_from_the_archive)? {
            Step::Sha256(digest) => digest.parse()?,
            _ => return Err(self.broken()),
        };
        let mut hasher = Sha256::new();
        let mut received = 0;
        while received < bytes {
            let Step::Data(chunk) = self.next().await? else {
                return Err(self.broken());
            };
            received += chunk.len() as u64;
            let _ = chunks.send(chunk.clone()).await;
            hasher.update(&chunk);
        }

        if Digest(hasher.finalize().into()) != expected {
            let message = "the archive is damaged; have an admin check the node's disk";
            return Err(Error::new(Reason::DigestMismatch, message));
        }
        Ok(())
    }
}

/// Says whose failure it is, since the daemon's message reads as if it were about a model.
fn not_from_the_archive(error: Error) -> Error {
    error.about("the node cannot get the archive")
}

/// The chunks of a queue, as one stream. Reading blocks.
struct Chunks {
    queue: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Chunks {
    fn new(queue: mpsc::Receiver<Bytes>) -> Self {
        Self {
            queue,
            current: Bytes::new(),
        }
    }
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.is_empty() {
            match self.queue.blocking_recv() {
                Some(chunk) => self.current = chunk,
                None => return Ok(0),
            }
        }
        (&mut self.current).reader().read(buffer)
    }
}
