//! Serves files to peers, and checks a file that one of them doubts. See the `peers` module for the protocol.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{FromRequestParts, Path, State},
    http::{StatusCode, Uri, request::Parts},
    response::{IntoResponse, Response},
    routing::{get, put},
};
use modelcache_manifest::{Digest, ModelKey, NodeName};
use modelcache_transport::ClientCertificate;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::{Node, copy::Copy};
use crate::{
    hashing::{Link, PIECE_BYTES},
    peers::{AFTER, BEFORE, Holding, NODE, STOCK_WAIT, Stock},
};

/// A reader may hear of its route a moment before we do.
const ROUTE_WAIT: Duration = Duration::from_secs(3);
/// A limit on bandwidth takes effect in steps of this size.
const CHUNK_BYTES: usize = 256 << 10;
/// The wait for a disk is the same for one reader as for a thousand, and their pieces would fill the memory.
pub const PIECES_AT_ONCE: usize = 16;
/// Well within a reader's patience, so that it can tell a busy peer from a dead one.
const SLOT_WAIT: Duration = Duration::from_secs(5);
/// A reader that takes nothing for this long loses its slot.
const SEND_WAIT: Duration = Duration::from_secs(10);

pub fn routes(node: &Arc<Node>) -> Router {
    let file = "/peer/v1/{namespace}/{name}/{pin}/{file}";
    let routes = Router::new().route(file, get(stock)).route(&format!("{file}/doubt"), put(doubt));
    routes.route(&format!("{file}/{{piece}}"), get(piece)).with_state(node.clone())
}

/// A file that the caller may read.
struct Asked {
    copy: Arc<Copy>,
    file: usize,
    piece: u64,
}

#[derive(serde::Deserialize)]
struct Place {
    namespace: String,
    name: String,
    pin: String,
    file: usize,
    #[serde(default)]
    piece: u64,
}

impl FromRequestParts<Arc<Node>> for Asked {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, node: &Arc<Node>) -> Result<Self, StatusCode> {
        let Path(place) = Path::<Place>::from_request_parts(parts, node).await.map_err(|_| StatusCode::BAD_REQUEST)?;
        let revision = ModelKey::parse(&place.namespace, &place.name).and_then(|key| Ok((key, place.pin.parse()?)));
        let revision = revision.map_err(|_| StatusCode::BAD_REQUEST)?;
        if node.is_in_cluster {
            let caller = parts.headers.get(NODE).and_then(|name| name.to_str().ok()?.parse::<NodeName>().ok());
            let is_proven = |name: &NodeName| {
                parts.extensions.get::<ClientCertificate>().is_some_and(|it| it.names(&name.certified()))
            };
            let caller = caller.filter(is_proven).ok_or(StatusCode::UNAUTHORIZED)?;
            let mut directions = node.directions.subscribe();
            let is_reader = || node.view().find(&revision).is_some_and(|copy| copy.is_read_by(&caller));
            let waiting = async { while !is_reader() && directions.changed().await.is_ok() {} };
            tokio::time::timeout(ROUTE_WAIT, waiting).await.map_err(|_| StatusCode::FORBIDDEN)?;
        }
        let copy = node.view().find(&revision).cloned().ok_or(StatusCode::NOT_FOUND)?;
        copy.supplier().inspect(|supplier| supplier.note_reader());
        Ok(Self { copy, file: place.file, piece: place.piece })
    }
}

async fn stock(Asked { copy, file, .. }: Asked, uri: Uri) -> Result<Json<Stock>, StatusCode> {
    let have = uri.query().and_then(|query| query.strip_prefix("have=")?.parse().ok()).unwrap_or(0);
    let stock = || copy.holding(file).map(|holding| holding.map(|it| it.stock()).unwrap_or_default());
    if let Some(supplier) = copy.supplier() {
        let mut changes = supplier.offers.changed.subscribe();
        let has_no_more = || stock().is_some_and(|stock| stock.sha256.is_none() && stock.bytes <= have);
        let _ =
            tokio::time::timeout(STOCK_WAIT, async { while has_no_more() && changes.changed().await.is_ok() {} }).await;
    }
    stock().map(Json).ok_or(StatusCode::NOT_FOUND)
}

async fn piece(State(node): State<Arc<Node>>, Asked { copy, file, piece }: Asked) -> Result<Response, StatusCode> {
    let slot = tokio::time::timeout(SLOT_WAIT, node.seeding_slots.clone().acquire_owned()).await;
    let slot = slot.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    let holding = copy.holding(file).ok_or(StatusCode::NOT_FOUND)?.ok_or(StatusCode::CONFLICT)?;
    let stock = holding.stock();
    let left = stock.bytes.checked_sub(piece.saturating_mul(PIECE_BYTES as u64)).filter(|left| *left > 0);
    let length = left.ok_or(StatusCode::CONFLICT)?.min(PIECE_BYTES as u64) as usize;
    let files = match &holding {
        Holding::Partial { files, .. } => files.clone(),
        Holding::Whole { sha256, .. } => node.transfers.store.piece_files(*sha256),
    };
    let read = crate::blocking(move || files.read(piece, length)).await;
    let is_unchanged = copy.holding(file).flatten().is_some_and(|now| holding.lasts_into(&now));
    let (bytes, before, after) = match (read, stock.sha256) {
        (Ok(read), _) if is_unchanged => read,
        (Err(_), Some(sha256)) if is_unchanged => {
            node.check(copy, sha256);
            return Err(StatusCode::INTERNAL_SERVER_ERROR);
        }
        _ => return Err(StatusCode::CONFLICT),
    };
    let after = after.or(stock.sha256.map(|sha256| Link::from_bytes(sha256.0))).ok_or(StatusCode::CONFLICT)?;

    let (bytes, lanes, (sender, chunks)) = (Bytes::from(bytes), node.transfers.lanes.clone(), mpsc::channel(1));
    tokio::spawn(async move {
        let _slot = slot;
        for chunk in bytes.chunks(CHUNK_BYTES) {
            let Ok(Ok(room)) = tokio::time::timeout(SEND_WAIT, sender.reserve()).await else { return };
            lanes.peers_out.admit(chunk.len()).await;
            lanes.metrics.sent_bytes.inc_by(chunk.len() as u64);
            room.send(Ok::<_, Infallible>(bytes.slice_ref(chunk)));
        }
    });
    let headers = [(BEFORE, before.to_hex()), (AFTER, after.to_hex()), ("content-length", length.to_string())];
    Ok((headers, Body::from_stream(ReceiverStream::new(chunks))).into_response())
}

async fn doubt(State(node): State<Arc<Node>>, Asked { copy, file, .. }: Asked) {
    // A download checks what was doubted before it publishes.
    copy.supplier().inspect(|supplier| supplier.offers.doubt(file));
    if let Some(Holding::Whole { sha256, .. }) = copy.holding(file).flatten() {
        node.check(copy, sha256);
    }
}

impl Node {
    /// Hashes the file in the background, unless that is under way. If it is wrong, the copy's keeper restores it.
    fn check(self: &Arc<Self>, copy: Arc<Copy>, sha256: Digest) {
        if !self.scrubbing.lock().unwrap().insert(sha256) {
            return;
        }
        let node = self.clone();
        tokio::spawn(async move {
            match node.with_store(move |store| store.scrub(sha256)).await {
                Ok(true) => tracing::info!(model = %copy.key, "a peer doubted the file {sha256}, which is right here"),
                outcome => {
                    let more = outcome.err().map(|error| format!("; {error}")).unwrap_or_default();
                    tracing::error!(model = %copy.key, "the file {sha256} is wrong on this disk; fetching it again{more}");
                    node.metrics().count_failed_check("peer");
                    node.doubt(&copy);
                }
            }
            node.scrubbing.lock().unwrap().remove(&sha256);
        });
    }
}
