//! The caller's side of the upload protocol, which `upload.proto` describes.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use modelcache_manifest::{Error, Reason, Result};
use modelcache_proto::{
    chunks,
    fleet::{
        FileRange, UploadGrant, UploadHeader, UploadRequest, UploadResponse, upload_request::Step,
        upload_response::Step as Asked, uploads_client::UploadsClient,
    },
};
use modelcache_transfer::task::blocking;
use modelcache_transport::Remote;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{Content, Tally, Upload};
use crate::{commands::rpc, meter::Meter};

/// How many chunks are read ahead of the connection.
const READ_AHEAD: usize = 4;

/// What the daemon has asked for, in the order in which it must be answered.
enum Task {
    Offer(Arc<[u8]>),
    Range(Arc<dyn Content>, FileRange),
    Confirm,
}

/// Returns the name of the revision. It adds to the tally after a failure too.
pub async fn run(
    upload: &Upload<'_>,
    daemon: &Remote,
    grant: Option<UploadGrant>,
    tally: &mut Tally,
) -> Result<String> {
    let offer: Arc<[u8]> = serde_json::to_vec(upload.offer)
        .expect("an offer is plain data")
        .into();
    let (requests, outgoing) = mpsc::channel(READ_AHEAD);
    let header = UploadHeader {
        grant,
        offer_bytes: offer.len() as u64,
    };
    let _ = requests.try_send(UploadRequest {
        step: Some(Step::Header(header)),
    });

    let mut client = UploadsClient::new(daemon.channel());
    let responses = rpc::call(daemon, client.upload(ReceiverStream::new(outgoing))).await?;
    tally.has_reached_daemon = true;

    let (tasks, queue) = mpsc::unbounded_channel();
    let _ = tasks.send(Task::Offer(offer));
    let sent = Arc::new(AtomicU64::new(0));
    let outcome = tokio::select! {
        outcome = follow(upload, daemon, responses, &tasks, &sent) => outcome,
        Err(error) = answer(queue, requests, sent.clone()) => Err(error),
    };
    tally.sent_bytes += sent.load(Relaxed);
    outcome
}

async fn follow(
    upload: &Upload<'_>,
    daemon: &Remote,
    mut responses: Streaming<UploadResponse>,
    tasks: &mpsc::UnboundedSender<Task>,
    sent: &AtomicU64,
) -> Result<String> {
    let mut meter = Meter::new(upload.model.name.as_str());
    let total = upload.offer.seal.bytes();

    while let Some(response) = responses
        .message()
        .await
        .map_err(|status| daemon.error(status))?
    {
        let task = match response.step {
            Some(Asked::Send(range)) => Task::Range(upload.content.clone(), range),
            Some(Asked::Confirm(_)) => {
                tokio::task::block_in_place(upload.check_unchanged)?;
                Task::Confirm
            }
            Some(Asked::BytesDone(done)) => {
                meter.show(done, total, sent.load(Relaxed));
                continue;
            }
            Some(Asked::Revision(revision)) => return Ok(revision),
            None => continue,
        };
        let _ = tasks.send(task);
    }

    let message = format!("{daemon} has hung up");
    Err(Error::new(Reason::ControlPlaneUnavailable, message))
}

/// It returns only if a file cannot be read. If the call ends, the daemon's answer says why.
async fn answer(
    mut queue: mpsc::UnboundedReceiver<Task>,
    requests: mpsc::Sender<UploadRequest>,
    sent: Arc<AtomicU64>,
) -> Result<Infallible> {
    let send_all = move || {
        let send = |step| {
            requests
                .blocking_send(UploadRequest { step: Some(step) })
                .is_ok()
        };
        while let Some(task) = queue.blocking_recv() {
            match task {
                Task::Offer(content) => chunks::split(content).for_each(|chunk| {
                    send(Step::Data(chunk.into()));
                }),
                Task::Confirm => {
                    send(Step::Confirm(true));
                }
                Task::Range(content, range) => content.send(&range, &mut |chunk| {
                    let length = chunk.len() as u64;
                    let is_sent = send(Step::Data(chunk));
                    if is_sent {
                        sent.fetch_add(length, Relaxed);
                    }
                    is_sent
                })?,
            }
        }
        Ok::<_, Error>(())
    };

    blocking(send_all).await?;
    std::future::pending().await
}
