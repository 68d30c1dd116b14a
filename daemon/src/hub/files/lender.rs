//! Serves files to other nodes' Hub endpoints. Every daemon does, since its models have files too.
//!
//! A path names the file by its fetch key, together with a grant that the control plane must
//! confirm.

use std::{
    collections::HashSet,
    num::NonZeroUsize,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use axum::{
    Router,
    extract::{FromRequestParts, Path},
    http::{StatusCode, request::Parts},
};
use lru::LruCache;
use modelcache_manifest::{Digest, FetchKey, NodeName};
use modelcache_transfer::{
    BlobReader,
    peer::{self, Catalog, NODE_HEADER, Offer, STATUS_WAIT},
};

use super::{HubSpace, upkeep::scrub};
use crate::{auth::Auth, cache::Cache, control::client::ControlClient};

const REMEMBERED_GRANTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub struct Lender {
    cache: Cache,
    control: ControlClient,
    auth: Arc<dyn Auth>,
    space: Arc<HubSpace>,
    /// A transfer that has begun needs the control plane no more.
    confirmed: Mutex<LruCache<(NodeName, FilePath), ()>>,
    /// The blobs that are being hashed because of a peer's report.
    suspects: Arc<Mutex<HashSet<Digest>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, serde::Deserialize)]
struct FilePath {
    key: FetchKey,
    grant: Digest,
}

pub fn peer_path(key: FetchKey, grant: Digest) -> String {
    format!("/peer/hub/{key}/{grant}")
}

impl Lender {
    pub fn routes(
        cache: Cache,
        control: ControlClient,
        auth: Arc<dyn Auth>,
        space: Arc<HubSpace>,
    ) -> Router {
        let fetcher = cache.fetcher.clone();
        let lender = Self {
            cache,
            control,
            auth,
            space,
            confirmed: Mutex::new(LruCache::new(REMEMBERED_GRANTS)),
            suspects: Arc::default(),
        };
        peer::routes(&fetcher, "/peer/hub/{key}/{grant}", lender)
    }

    async fn authorize(&self, request: &Parts, path: FilePath) -> Result<(), StatusCode> {
        // In a cluster, this checks the header against the peer's certificate.
        self.auth.authenticate_peer(request)?;
        let header = request.headers.get(NODE_HEADER);
        let reader = header.and_then(|name| name.to_str().ok()?.parse::<NodeName>().ok());
        let shown = (reader.ok_or(StatusCode::UNAUTHORIZED)?, path);
        if self.confirmed.lock().unwrap().get(&shown).is_some() {
            return Ok(());
        }
        let checked = self
            .control
            .check_hub_grant(&shown.0, path.key, path.grant)
            .await;
        checked.map_err(|_| StatusCode::FORBIDDEN)?;
        self.confirmed.lock().unwrap().put(shown, ());
        Ok(())
    }

    /// Returns `None` for a download that has not begun to read yet.
    async fn reader(&self, key: FetchKey) -> Result<Option<BlobReader>, StatusCode> {
        if let Some(download) = self.space.running.get(key) {
            let started = tokio::time::timeout(STATUS_WAIT, download.started()).await;
            return Ok(started.ok().flatten());
        }
        let Some(blob) = self
            .cache
            .with_store(move |store| store.blobs().stored(key))
            .await
        else {
            let control = self.control.clone();
            tokio::spawn(async move { control.report_hub_files(&[], &[key]).await });
            return Err(StatusCode::NOT_FOUND);
        };
        Ok(Some(self.cache.fetcher.reader(blob)))
    }
}

#[async_trait]
impl Catalog for Lender {
    async fn find(&self, request: &mut Parts) -> Result<Offer, StatusCode> {
        let Path(path) = Path::<FilePath>::from_request_parts(request, &())
            .await
            .map_err(|_| StatusCode::BAD_REQUEST)?;
        self.authorize(request, path).await?;
        let reader = self.reader(path.key).await?;

        let stored = reader.as_ref().and_then(BlobReader::blob);
        let cache = self.cache.clone();
        let suspects = self.suspects.clone();
        let on_corruption = move || {
            if let Some(blob) = stored
                && suspects.lock().unwrap().insert(blob.sha256)
            {
                tokio::spawn(async move {
                    scrub(&cache, blob.sha256, "peer").await;
                    suspects.lock().unwrap().remove(&blob.sha256);
                });
            }
        };
        Ok(Offer {
            blob: reader,
            on_corruption: Box::new(on_corruption),
        })
    }
}
