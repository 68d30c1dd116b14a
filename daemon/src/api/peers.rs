//! Says which blob a peer's request means, and whether that peer may read it. The `transfer` crate
//! speaks the protocol.
//!
//! A path names a replica and a file's index in its pin. It never names a digest, since knowing one
//! must grant nothing.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use axum::{
    Router,
    extract::{FromRequestParts, Path},
    http::{StatusCode, request::Parts},
};
use modelcache_manifest::{ModelKey, NodeName, Result};
use modelcache_store::{Store, blob::Blob};
use modelcache_transfer::{
    BlobReader,
    peer::{self, Catalog, Offer, STATUS_WAIT},
};

use crate::{
    auth::{Auth, PeerScope},
    cache::Cache,
    replicas::{
        id::ReplicaId,
        replica::{Content, Replica},
        set::Replicas,
    },
    scrub::Scrubber,
};

/// A peer may get its route a moment before this node does.
const ROUTE_WAIT: Duration = Duration::from_secs(3);

pub struct PeerCatalog {
    pub cache: Cache,
    pub auth: Arc<dyn Auth>,
    pub replicas: Arc<Replicas>,
    pub scrubber: Arc<Scrubber>,
}

pub fn routes(catalog: PeerCatalog) -> Router {
    let fetcher = catalog.cache.fetcher.clone();
    peer::routes(
        &fetcher,
        "/peer/v1/{namespace}/{name}/{pin}/{file}",
        catalog,
    )
}

#[derive(serde::Deserialize)]
struct FilePath {
    namespace: String,
    name: String,
    pin: String,
    file: usize,
}

impl FilePath {
    fn replica(&self) -> Result<ReplicaId> {
        Ok(ReplicaId {
            model: ModelKey::parse_stored(&self.namespace, &self.name)?,
            pin: self.pin.parse()?,
        })
    }
}

#[async_trait]
impl Catalog for PeerCatalog {
    async fn find(&self, request: &mut Parts) -> Result<Offer, StatusCode> {
        let Path(path) = Path::<FilePath>::from_request_parts(request, &())
            .await
            .map_err(|_| StatusCode::BAD_REQUEST)?;
        let id = path.replica().map_err(|_| StatusCode::BAD_REQUEST)?;
        if let PeerScope::RoutedTo(node) = self.auth.authenticate_peer(request)? {
            let waiting =
                tokio::time::timeout(ROUTE_WAIT, self.until_allowed(&id, &node, path.file));
            waiting.await.map_err(|_| StatusCode::FORBIDDEN)?;
        }

        let replica = self
            .replicas
            .view()
            .find(&id)
            .cloned()
            .ok_or(StatusCode::NOT_FOUND)?;
        if let Some(download) = replica.sharing() {
            download.selector.note_peer_request();
            let _ = tokio::time::timeout(STATUS_WAIT, download.until_offered(path.file)).await;
        }

        self.restore_if_lost(&replica, path.file).await;
        let blob = offered_blob(&self.cache, &replica, path.file)?;
        let cache = self.cache.clone();
        let scrubber = self.scrubber.clone();
        let on_corruption = Box::new(move || check_suspect(&cache, &scrubber, replica, path.file));
        Ok(Offer {
            blob,
            on_corruption,
        })
    }
}

impl PeerCatalog {
    /// Gives a lost blob its name back now, since the peer would otherwise turn to the origin.
    async fn restore_if_lost(&self, replica: &Replica, file: usize) {
        let Some(record) = replica.record() else {
            return;
        };
        let blobs = self.cache.store().blobs();
        if record
            .seal
            .files
            .get(file)
            .is_none_or(|sealed| blobs.exists(sealed.sha256))
        {
            return;
        }
        let model = replica.id.model_id();
        let restore = move |store: &Store| {
            store
                .revision(&model, &record)
                .restore_blob(&record.seal.files[file])
        };
        if self.cache.with_store(restore).await == Ok(true) {
            self.cache.metrics.count_mended("blob");
        }
    }

    async fn until_allowed(&self, id: &ReplicaId, node: &NodeName, file: usize) {
        let mut routes = self.replicas.watch_routes();
        while !self
            .replicas
            .view()
            .find(id)
            .is_some_and(|replica| replica.allows_peer(node, file))
        {
            routes
                .changed()
                .await
                .expect("the replicas outlive this call");
        }
    }
}

/// Returns `None` if the replica is being downloaded, and this file's download has not begun.
fn offered_blob(
    cache: &Cache,
    replica: &Replica,
    file: usize,
) -> Result<Option<BlobReader>, StatusCode> {
    match replica.content().ok_or(StatusCode::NOT_FOUND)? {
        Content::Arriving(download) => Ok(download.offered(file)),
        Content::Published(record) => {
            let sealed = record.seal.files.get(file).ok_or(StatusCode::NOT_FOUND)?;
            Ok(Some(cache.fetcher.reader(Blob::from(sealed))))
        }
    }
}

/// Has a file reread, after a peer has reported it wrong or it could not be read.
fn check_suspect(cache: &Cache, scrubber: &Arc<Scrubber>, replica: Arc<Replica>, file: usize) {
    // A download rereads its suspect files before it publishes them.
    if let Some(download) = replica.sharing() {
        download.suspect(file);
    }
    // The offer is looked up again, since the replica may have been evicted meanwhile.
    if let Ok(Some(reader)) = offered_blob(cache, &replica, file)
        && let Some(blob) = reader.blob()
    {
        scrubber.check_suspect_blob(replica, blob.sha256);
    }
}
