//! The daemon's side of the upload protocol, which `upload.proto` describes.

use std::{convert::Infallible, ops::Range, time::Duration};

use bytes::Bytes;
use modelcache_manifest::{Error, Offer, Reason, Result};
use modelcache_origin::Body;
use modelcache_proto::fleet::{
    FileRange, UploadHeader, UploadRequest, UploadResponse, upload_request::Step as Said,
    upload_response::Step,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::sender::Sender;

/// A caller that owes a message and sends none for this long has gone.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// Before it confirms, a caller lists its folder again, which is slow on a network's filesystem.
const CONFIRMATION_LIMIT: Duration = Duration::from_secs(600);
/// It is the limit on a pin too.
pub const MAX_OFFER_BYTES: u64 = 64 << 20;

/// What a caller sends.
pub struct Requests(pub Streaming<UploadRequest>);

/// What a caller is sent. The queue needs no bound, since each message is small and a caller that
/// does not read soon fails.
#[derive(Clone)]
pub struct Responses(pub mpsc::UnboundedSender<Result<UploadResponse, Status>>);

/// Asks the caller for ranges.
pub struct RangeRequester {
    responses: Responses,
    /// The lock keeps this queue in the order of the requests.
    pending: std::sync::Mutex<mpsc::UnboundedSender<PendingRange>>,
}

/// The ranges that the caller is still to send, in order.
pub struct PendingRanges(mpsc::UnboundedReceiver<PendingRange>);

struct PendingRange {
    length: u64,
    chunks: mpsc::Sender<Result<Bytes>>,
}

fn out_of_turn() -> Error {
    Error::invalid(
        "the caller sent something that was not asked for; run one release on both sides",
    )
}

pub fn interrupted() -> Error {
    let message =
        "the caller stopped sending, and nothing was published; the next upload goes on from here";
    Error::new(Reason::SourceUnreadable, message)
}

impl Responses {
    pub fn send(&self, step: Step) {
        let _ = self.0.send(Ok(UploadResponse { step: Some(step) }));
    }

    pub fn range_requester(&self) -> (RangeRequester, PendingRanges) {
        let (pending, queue) = mpsc::unbounded_channel();
        (
            RangeRequester {
                responses: self.clone(),
                pending: pending.into(),
            },
            PendingRanges(queue),
        )
    }
}

impl Sender for RangeRequester {
    fn send(&self, file: usize, range: Range<u64>) -> Body {
        let (chunks, body) = mpsc::channel(2);
        let pending = self.pending.lock().unwrap();
        let _ = pending.send(PendingRange {
            length: range.end - range.start,
            chunks,
        });
        self.responses.send(Step::Send(FileRange {
            file: file as u32,
            start: range.start,
            end: range.end,
        }));
        Body::streamed(ReceiverStream::new(body))
    }
}

impl Requests {
    async fn next(&mut self, within: Duration) -> Result<Said> {
        match tokio::time::timeout(within, self.0.message()).await {
            Ok(Ok(Some(request))) => request.step.ok_or_else(out_of_turn),
            _ => Err(interrupted()),
        }
    }

    async fn data(&mut self, most_bytes: u64) -> Result<Bytes> {
        match self.next(SILENCE_LIMIT).await? {
            Said::Data(data) if (1..=most_bytes).contains(&(data.len() as u64)) => Ok(data),
            _ => Err(out_of_turn()),
        }
    }

    pub async fn header(&mut self) -> Result<UploadHeader> {
        match self.next(SILENCE_LIMIT).await? {
            Said::Header(header) => Ok(header),
            _ => Err(out_of_turn()),
        }
    }

    pub async fn offer(&mut self, length: u64) -> Result<Offer> {
        if length > MAX_OFFER_BYTES {
            let message =
                "the list of the files takes more than 64 MiB, which is the limit; send fewer";
            return Err(Error::new(Reason::TooManyFiles, message));
        }

        let mut content = Vec::new();
        while (content.len() as u64) < length {
            content.extend(self.data(length - content.len() as u64).await?);
        }
        serde_json::from_slice(&content).map_err(|_| out_of_turn())
    }

    pub async fn confirmation(&mut self) -> Result<()> {
        match self.next(CONFIRMATION_LIMIT).await? {
            Said::Confirm(true) => Ok(()),
            _ => Err(out_of_turn()),
        }
    }

    /// Passes the caller's bytes on to the ranges. After a failure, every range gets that error.
    pub async fn fill(&mut self, mut pending: PendingRanges) -> Infallible {
        let mut failure = None;
        while let Some(range) = pending.0.recv().await {
            if failure.is_none() {
                failure = self.fill_one(&range).await.err();
            }
            if let Some(error) = &failure {
                let _ = range.chunks.send(Err(error.clone())).await;
            }
        }

        std::future::pending().await
    }

    async fn fill_one(&mut self, range: &PendingRange) -> Result<()> {
        let mut left = range.length;
        while left > 0 {
            let data = self.data(left).await?;
            left -= data.len() as u64;
            let _ = range.chunks.send(Ok(data)).await;
        }

        Ok(())
    }
}
