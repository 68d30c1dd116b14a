//! The bytes of a file, as they arrive. A response fails if it stalls or has the wrong length.

use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use modelcache_manifest::Result;
use reqwest::Response;
use url::Url;

use crate::{
    failure::{misbehaved, unavailable},
    headers,
    host_limiter::Slot,
    http::Reply,
    stall::StallDetector,
};

/// The bytes of one range of a file, or of the entire file.
pub struct Body {
    chunks: Chunks,
    is_range: bool,
}

enum Chunks {
    Http(Box<HttpBody>),
    Stream(BoxStream<'static, Result<Bytes>>),
}

struct HttpBody {
    response: Response,
    url: Url,
    stall_detector: StallDetector,
    remaining: Option<u64>,
    _slot: Option<Slot>,
}

impl Body {
    pub(crate) fn range(reply: Reply, length: u64, stall_timeout: Duration) -> Self {
        Self {
            chunks: HttpBody::chunks(reply, Some(length), stall_timeout),
            is_range: true,
        }
    }

    /// The body of an entire file releases its slot, to avoid a deadlock: its reader waits for
    /// memory, which another reader may hold while it waits for a slot.
    pub(crate) fn entire_file(
        mut reply: Reply,
        size: Option<u64>,
        stall_timeout: Duration,
    ) -> Self {
        reply.slot = None;
        Self {
            chunks: HttpBody::chunks(reply, size, stall_timeout),
            is_range: false,
        }
    }

    /// A range that does not come over HTTP. The stream must give exactly its bytes, or fail.
    pub fn streamed(chunks: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self {
            chunks: Chunks::Stream(chunks.boxed()),
            is_range: true,
        }
    }

    /// Whether this is the range that was asked for, rather than the entire file.
    pub fn is_range(&self) -> bool {
        self.is_range
    }

    /// Whether a dropped connection can be distinguished from the end of the file.
    pub fn has_certain_end(&self) -> bool {
        let Chunks::Http(body) = &self.chunks else {
            return true;
        };

        let headers = body.response.headers();
        body.remaining.is_some()
            || headers::content_length(headers).is_some()
            || headers::text(headers, "transfer-encoding")
                .is_some_and(|coding| coding.eq_ignore_ascii_case("chunked"))
    }

    /// Returns the next chunk. Fails if the body is longer or shorter than expected.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        match &mut self.chunks {
            Chunks::Http(body) => body.next().await,
            Chunks::Stream(chunks) => chunks.try_next().await,
        }
    }
}

impl HttpBody {
    fn chunks(reply: Reply, length: Option<u64>, stall_timeout: Duration) -> Chunks {
        Chunks::Http(Box::new(Self {
            response: reply.response,
            url: reply.url,
            stall_detector: StallDetector::new(stall_timeout),
            remaining: length,
            _slot: reply.slot,
        }))
    }

    async fn next(&mut self) -> Result<Option<Bytes>> {
        let chunk = self
            .stall_detector
            .next_chunk(&mut self.response, &self.url)
            .await?;

        match (&chunk, &mut self.remaining) {
            (Some(chunk), Some(remaining)) if chunk.len() as u64 > *remaining => {
                let what = "sent more bytes than the file's listed size";
                return Err(misbehaved(&self.url, what));
            }
            (Some(chunk), Some(remaining)) => *remaining -= chunk.len() as u64,
            (None, Some(remaining @ 1..)) => {
                let what = format!("ended its answer {remaining} bytes early");
                return Err(unavailable(&self.url, what));
            }
            _ => {}
        }
        Ok(chunk)
    }
}
