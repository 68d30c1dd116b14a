//! The entry point: starts a task for each request.

use std::sync::Arc;

use modelcache_manifest::Result;
use modelcache_store::{
    Store,
    blob::{Blob, Lease},
};
use tokio::sync::watch;
use tracing::Instrument;

use crate::{
    Batch, BlobHandle, BlobReader, BlobRequest, Counters, Limits, Priority, Progress,
    download::Download,
    flight::{Flight, Flights},
    resources::Resources,
    task::blocking,
    upstream::origin::OriginLink,
};

const OWN_BYTES_OF_A_BATCH: usize = 8 << 20;

/// Gets blobs into a store. Clones share their limits and their downloads in flight.
#[derive(Clone)]
pub struct Fetcher {
    pub(crate) resources: Arc<Resources>,
    flights: Arc<Flights>,
}

impl Fetcher {
    pub fn new(store: Store, limits: Limits, counters: Counters) -> Result<Self> {
        let resources = Arc::new(Resources::new(store, limits, counters)?);
        Ok(Self {
            resources,
            flights: Arc::default(),
        })
    }

    pub fn store(&self) -> &Store {
        &self.resources.store
    }

    pub fn limits(&self) -> &Limits {
        &self.resources.limits
    }

    pub fn counters(&self) -> &Counters {
        &self.resources.counters
    }

    /// Starts a batch of `progress.total()` bytes. Its priority may change while it runs.
    pub fn batch(&self, progress: Progress, priority: watch::Receiver<Priority>) -> Arc<Batch> {
        let resources = &self.resources;
        Arc::new(Batch {
            origin_link: Arc::new(OriginLink::new(&resources.limits, progress.total())),
            contender: resources.contenders.join(priority, progress.clone()),
            peer_pieces: resources.buffers.budget(OWN_BYTES_OF_A_BATCH),
            buffers: resources.buffers.clone(),
            progress,
        })
    }

    /// Starts to get a blob, unless it is stored. Dropping the handle stops the download.
    pub fn get(&self, mut request: BlobRequest) -> BlobHandle {
        request.stop = request.stop.child_token();
        let stop_on_drop = request.stop.clone().drop_guard();
        let span = tracing::error_span!("blob", file = %request.file.path);
        let flight = self.flights.join(request.key);
        let (outcome_sender, outcome) = watch::channel(None);
        let reader = BlobReader::arriving(self.store().clone(), flight.clone(), outcome);

        let resources = self.resources.clone();
        let task = async move {
            let result = fetch(resources, &flight, request).await;
            let blob = result.as_ref().map(|(blob, _)| *blob).map_err(Clone::clone);
            outcome_sender.send_replace(Some(blob));
            result
        };
        BlobHandle::new(reader, tokio::spawn(task.instrument(span)), stop_on_drop)
    }

    /// Reads a blob that is stored already. The caller keeps it from eviction.
    pub fn reader(&self, blob: Blob) -> BlobReader {
        BlobReader::stored(self.store().clone(), blob)
    }
}

async fn fetch(
    resources: Arc<Resources>,
    flight: &Arc<Flight>,
    request: BlobRequest,
) -> Result<(Blob, Lease)> {
    let key = request.key;
    let store = resources.store.clone();
    let lease = store.blobs().lease();
    lease.hold_key(key);
    let activity = {
        let store = store.clone();
        blocking(move || store.join_activity()).await?
    };

    match Download::new(resources, flight.clone(), request)
        .run()
        .await
    {
        Ok((blob, blob_lease)) => {
            lease.merge(blob_lease);
            Ok((blob, lease))
        }
        Err(error) => {
            // If this fails, the next process that finds no activity releases the space.
            let _ = blocking(move || store.space().release([key])).await;
            drop(activity);
            Err(error)
        }
    }
}
