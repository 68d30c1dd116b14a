//! Serves blobs to peers, whether they are stored or still arriving.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{FromRequestParts, Path, State},
    http::{StatusCode, Uri, request::Parts},
    response::{IntoResponse, Response},
    routing::{get, put},
};
use modelcache_store::{blob::Piece, hash::PIECE_BYTES};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio_stream::wrappers::ReceiverStream;

use super::{AFTER_HEADER, BEFORE_HEADER, BlobStatus, STATUS_WAIT};
use crate::{BlobReader, Fetcher, handle::Availability, resources::Resources, task::blocking};

/// A limit on bandwidth takes effect in steps of this size.
const CHUNK_BYTES: usize = 256 << 10;
/// A request waits this long for a slot. That is well within the client's timeout, so the client
/// can tell a busy peer from a dead one.
const SLOT_WAIT: Duration = Duration::from_secs(5);
/// A client that takes nothing for this long loses its slot.
const SEND_TIMEOUT: Duration = Duration::from_secs(10);

/// Decides which blob a peer's request means, and whether that peer may read it.
#[async_trait::async_trait]
pub trait Catalog: Send + Sync {
    /// For a blob that is about to be requested, it should wait up to [`STATUS_WAIT`].
    async fn find(&self, request: &mut Parts) -> Result<Offer, StatusCode>;
}

/// A blob that the caller may read.
pub struct Offer {
    /// It is `None` if the blob's download has not begun.
    pub blob: Option<BlobReader>,
    /// Called when the peer reports a wrong piece, or when the stored blob cannot be read.
    pub on_corruption: Box<dyn FnOnce() + Send>,
}

struct Server {
    catalog: Box<dyn Catalog>,
    resources: Arc<Resources>,
}

/// The routes of the peer protocol. `blob_path` is the axum pattern of one blob's path, whose
/// parameters are the catalog's to read.
pub fn routes(fetcher: &Fetcher, blob_path: &str, catalog: impl Catalog + 'static) -> Router {
    let server = Server {
        catalog: Box::new(catalog),
        resources: fetcher.resources.clone(),
    };
    Router::new()
        .route(blob_path, get(status))
        .route(&format!("{blob_path}/doubt"), put(report_corruption))
        .route(&format!("{blob_path}/{{piece}}"), get(piece))
        .with_state(Arc::new(server))
}

impl FromRequestParts<Arc<Server>> for Offer {
    type Rejection = StatusCode;

    async fn from_request_parts(
        parts: &mut Parts,
        server: &Arc<Server>,
    ) -> Result<Self, StatusCode> {
        server.catalog.find(parts).await
    }
}

#[derive(serde::Deserialize)]
struct PiecePath {
    piece: u64,
}

fn status_of(availability: &Availability) -> BlobStatus {
    match availability {
        Availability::Partial(prefix) => BlobStatus {
            bytes: prefix.bytes,
            sha256: None,
        },
        Availability::Complete(blob) => BlobStatus {
            bytes: blob.size,
            sha256: Some(blob.sha256),
        },
        Availability::Nothing | Availability::Failed(_) => BlobStatus::default(),
    }
}

async fn status(offer: Offer, uri: Uri) -> Json<BlobStatus> {
    let Some(blob) = offer.blob else {
        return Json(BlobStatus::default());
    };
    let have = uri
        .query()
        .and_then(|query| query.strip_prefix("have=")?.parse().ok());
    let has_news = |availability: &Availability| {
        let status = status_of(availability);
        status.sha256.is_some() || status.bytes > have.unwrap_or(0)
    };
    let _ = tokio::time::timeout(STATUS_WAIT, blob.wait_for(has_news)).await;
    Json(status_of(&blob.availability()))
}

async fn report_corruption(offer: Offer) {
    (offer.on_corruption)();
}

async fn piece(
    State(server): State<Arc<Server>>,
    Path(path): Path<PiecePath>,
    offer: Offer,
) -> Result<Response, StatusCode> {
    let slots = server.resources.served_pieces.clone();
    let Ok(Ok(slot)) = tokio::time::timeout(SLOT_WAIT, slots.acquire_owned()).await else {
        return Err(StatusCode::SERVICE_UNAVAILABLE);
    };
    let piece = read_piece(offer, path.piece).await?;
    let headers = [
        (BEFORE_HEADER, piece.before.to_hex()),
        (AFTER_HEADER, piece.after.to_hex()),
        ("content-length", piece.bytes.len().to_string()),
    ];
    let body = send_throttled(server.resources.clone(), piece.bytes.into(), slot);
    Ok((headers, body).into_response())
}

/// A conflict tells the client to ask for the blob's status again.
async fn read_piece(offer: Offer, index: u64) -> Result<Piece, StatusCode> {
    let blob = offer.blob.ok_or(StatusCode::CONFLICT)?;
    let availability = blob.availability();
    let status = status_of(&availability);
    let left = status
        .bytes
        .saturating_sub(index.saturating_mul(PIECE_BYTES as u64));
    if left == 0 {
        return Err(StatusCode::CONFLICT);
    }

    let length = left.min(PIECE_BYTES as u64) as usize;
    let files = blob.files(&availability).ok_or(StatusCode::CONFLICT)?;
    let read = blocking(move || files.read_piece(index, length, status.sha256)).await;
    if !availability.is_same_content(&blob.availability()) {
        return Err(StatusCode::CONFLICT);
    }
    match read {
        Ok(piece) => Ok(piece),
        // The partial file has just been committed.
        Err(_) if status.sha256.is_none() => Err(StatusCode::CONFLICT),
        Err(_) => {
            (offer.on_corruption)();
            Err(StatusCode::INTERNAL_SERVER_ERROR)
        }
    }
}

/// Makes a body that is sent within the bandwidth limit. It holds the slot until it is sent.
fn send_throttled(resources: Arc<Resources>, bytes: Bytes, slot: OwnedSemaphorePermit) -> Body {
    let (sender, chunks) = mpsc::channel(1);
    tokio::spawn(async move {
        let _slot = slot;
        for chunk in bytes.chunks(CHUNK_BYTES) {
            let Ok(Ok(room)) = tokio::time::timeout(SEND_TIMEOUT, sender.reserve()).await else {
                return;
            };
            resources.to_peers.admit(chunk.len()).await;
            resources.counters.sent_bytes.inc_by(chunk.len() as u64);
            room.send(Ok::<_, Infallible>(bytes.slice_ref(chunk)));
        }
    });
    Body::from_stream(ReceiverStream::new(chunks))
}
