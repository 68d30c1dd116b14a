//! Limits the calls in progress, and the bytes that they hold. A call beyond a limit is refused at
//! once, since waiting would hold memory too.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, BodyDataStream, Bytes},
    extract::Request,
    response::{IntoResponse, Response},
};
use futures::{FutureExt, StreamExt, stream};
use http::{Method, StatusCode};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use tokio::time::Instant;
use tonic::Status;
use tower::ServiceExt;

use super::{Usage, connections::Connection, hold_until_sent};

const MAX_GRPC_CALLS: usize = 16_384;
/// Probes and webhooks use HTTP, so a busy fleet cannot keep them out.
const MAX_HTTP_CALLS: usize = 4096;
/// The limit for health and reflection, which need no token.
const MAX_ANONYMOUS_CALLS: usize = 256;
/// The most bytes that all requests and unread responses may hold together.
const MAX_BYTES: usize = 256 << 20;
/// Calls that hold more than this may use only half of that, so that they never stop small ones.
const LARGE_CALL_BYTES: usize = 256 << 10;
/// A request must have arrived within this time, unless it is a stream that has been answered.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Calls {
    grpc_calls: Usage,
    http_calls: Usage,
    anonymous_calls: Usage,
    bytes: Usage,
}

/// Each kind of call has a limit of its own.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Grpc,
    Anonymous,
    Http,
}

impl Kind {
    fn of(path: &str) -> Self {
        if path.starts_with("/grpc.") {
            Self::Anonymous
        } else if path.starts_with("/modelcache.") {
            Self::Grpc
        } else {
            Self::Http
        }
    }
}

/// One call in progress.
struct Call {
    calls: Arc<Calls>,
    kind: Kind,
    request: Mutex<RequestState>,
}

struct RequestState {
    /// It is `None` for a stream that has been answered, whose messages are read one by one.
    charge: Option<Charge>,
    has_ended: bool,
}

/// Bytes that count against the limit until this is dropped.
struct Charge {
    calls: Arc<Calls>,
    bytes: usize,
}

struct ChargedBytes {
    bytes: Bytes,
    _charge: Charge,
}

fn overloaded(what: &str) -> Status {
    Status::resource_exhausted(format!(
        "the server has reached its limit of {what}; try again, or close some calls"
    ))
}

impl Calls {
    /// Passes a request to `routes`, within the limits.
    pub async fn serve(
        self: Arc<Self>,
        connection: Option<Arc<Connection>>,
        routes: Router,
        mut request: Request,
    ) -> Response {
        let path = request.uri().path();
        let kind = Kind::of(path);
        let is_public_grpc = path.starts_with("/modelcache.v1.");
        let Some(call) = self.begin(kind) else {
            let refusal = overloaded("calls in progress");
            if kind != Kind::Http {
                return refusal.into_http();
            }
            let message = format!("{}\n", refusal.message());
            return (StatusCode::SERVICE_UNAVAILABLE, message).into_response();
        };
        let busy = connection
            .filter(|_| kind != Kind::Anonymous)
            .map(|connection| connection.begin_call());

        if request.method() == Method::POST {
            request = request.map(|body| metered(body, call.clone()));
        }
        let Ok(mut response) = routes.oneshot(request).await;
        call.note_answer();
        if is_public_grpc {
            response = self.charge_first_message(response);
        }
        hold_until_sent(response, (call, busy))
    }

    fn count_of(&self, kind: Kind) -> (&Usage, usize) {
        match kind {
            Kind::Grpc => (&self.grpc_calls, MAX_GRPC_CALLS),
            Kind::Anonymous => (&self.anonymous_calls, MAX_ANONYMOUS_CALLS),
            Kind::Http => (&self.http_calls, MAX_HTTP_CALLS),
        }
    }

    fn begin(self: &Arc<Self>, kind: Kind) -> Option<Arc<Call>> {
        let (count, limit) = self.count_of(kind);
        if !count.try_add(1, limit) {
            return None;
        }
        Some(Arc::new(Call {
            calls: self.clone(),
            kind,
            request: Mutex::new(RequestState {
                charge: Some(self.empty_charge()),
                has_ended: false,
            }),
        }))
    }

    fn empty_charge(self: &Arc<Self>) -> Charge {
        Charge {
            calls: self.clone(),
            bytes: 0,
        }
    }

    /// Charges a response that is complete already, such as a list, until its caller has read it.
    fn charge_first_message(self: &Arc<Self>, response: Response) -> Response {
        let (parts, mut body) = response.into_parts();
        let Some(Some(mut first)) = body.frame().now_or_never() else {
            return Response::from_parts(parts, body);
        };
        if let Some(bytes) = first.as_mut().ok().and_then(|frame| frame.data_mut()) {
            let mut charge = self.empty_charge();
            if let Err(refusal) = charge.add(bytes.len()) {
                return refusal.into_http();
            }
            *bytes = Bytes::from_owner(ChargedBytes {
                bytes: std::mem::take(bytes),
                _charge: charge,
            });
        }
        let frames = stream::iter([first]).chain(BodyStream::new(body));
        Response::from_parts(parts, Body::new(StreamBody::new(frames)))
    }
}

/// Charges a request's bytes as they arrive, and ends a request that takes too long.
fn metered(body: Body, call: Arc<Call>) -> Body {
    let reader = RequestReader {
        chunks: body.into_data_stream(),
        call,
        deadline: None,
    };
    let chunks = stream::try_unfold(reader, async |mut reader| {
        let chunk = reader.next().await?;
        Ok::<_, axum::BoxError>(chunk.map(|chunk| (chunk, reader)))
    });
    Body::from_stream(chunks.fuse())
}

struct RequestReader {
    chunks: BodyDataStream,
    call: Arc<Call>,
    /// It is set by the first read, since the server may have kept the call waiting before.
    deadline: Option<Instant>,
}

impl RequestReader {
    async fn next(&mut self) -> Result<Option<Bytes>, axum::BoxError> {
        let deadline = *self
            .deadline
            .get_or_insert_with(|| Instant::now() + REQUEST_TIMEOUT);
        let chunk = match tokio::time::timeout_at(deadline, self.chunks.next()).await {
            Ok(chunk) => chunk,
            Err(_) if self.call.is_answered_stream() => self.chunks.next().await,
            Err(_) => {
                let message = format!(
                    "the request has not arrived within {REQUEST_TIMEOUT:?}; send it again"
                );
                return Err(Status::deadline_exceeded(message).into());
            }
        };
        let chunk = chunk.transpose().map_err(axum::Error::into_inner)?;

        let mut request = self.call.request.lock().unwrap();
        request.has_ended = chunk.is_none();
        if let Some((charge, chunk)) = request.charge.as_mut().zip(chunk.as_ref()) {
            charge.add(chunk.len())?;
        }
        Ok(chunk)
    }
}

impl Call {
    /// A complete request stays charged, since its handler may keep it for as long as it runs.
    fn note_answer(&self) {
        let mut request = self.request.lock().unwrap();
        if !request.has_ended {
            request.charge = None;
        }
    }

    fn is_answered_stream(&self) -> bool {
        self.request.lock().unwrap().charge.is_none()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.calls.count_of(self.kind).0.subtract(1);
    }
}

impl Charge {
    fn add(&mut self, bytes: usize) -> Result<(), Status> {
        let is_large = self.bytes + bytes > LARGE_CALL_BYTES;
        let limit = if is_large { MAX_BYTES / 2 } else { MAX_BYTES };
        if !self.calls.bytes.try_add(bytes, limit) {
            return Err(overloaded("bytes in requests and unread responses"));
        }
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.calls.bytes.subtract(self.bytes);
    }
}

impl AsRef<[u8]> for ChargedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
