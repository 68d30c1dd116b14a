//! Downloads the endpoint's files into the store, one task for each.
//!
//! A download that has begun goes on without its callers, since a retry or a peer may follow.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use modelcache_manifest::{FetchKey, PinnedFile, Reason, Result, human};
use modelcache_origin::{FileSource, mirror::Upstream};
use modelcache_store::{
    Activity, Store,
    blob::{Blob, Lease, OpenBlob},
    hash::PIECE_BYTES,
    space::{Needs, Reservation},
};
use modelcache_transfer::{
    BlobReader, BlobRequest, OriginSource, Priority, Progress, ShareProgress, Urgency,
};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{HubFile, HubSpace, Peers, Unverified, unreadable};
use crate::{cache::Cache, gc::run::Evictor, tasks::Tasks};

const LARGE_DOWNLOADS: usize = 16;
/// Files of one piece have slots of their own, so that a config never waits for weights.
const SMALL_DOWNLOADS: usize = 64;

pub struct Downloads {
    pub cache: Cache,
    pub upstream: Upstream,
    pub space: Arc<HubSpace>,
    pub evictor: Arc<Evictor>,
    pub peers: Arc<Peers>,
    pub unverified: Arc<Unverified>,
    pub tasks: Tasks,
    pub slots: Slots,
}

pub struct Slots {
    large: Semaphore,
    small: Semaphore,
}

/// The downloads that wait or run.
#[derive(Default)]
pub struct Running(Mutex<HashMap<FetchKey, Control>>);

#[derive(Clone)]
struct Control {
    state: watch::Sender<State>,
    stop: CancellationToken,
    size: u64,
}

#[derive(Default)]
struct State {
    reader: Option<BlobReader>,
    /// The blob is `None` if the file could not be stored.
    outcome: Option<Result<Option<Arc<OpenBlob>>>>,
}

/// Watches one download.
pub struct Download(watch::Receiver<State>);

struct HubOrigin {
    upstream: Upstream,
    file: Arc<HubFile>,
}

impl Default for Slots {
    fn default() -> Self {
        Self {
            large: Semaphore::new(LARGE_DOWNLOADS),
            small: Semaphore::new(SMALL_DOWNLOADS),
        }
    }
}

impl Running {
    pub fn get(&self, key: FetchKey) -> Option<Download> {
        Some(Download(
            self.0.lock().unwrap().get(&key)?.state.subscribe(),
        ))
    }

    /// The room of those that have started.
    pub fn bytes(&self) -> u64 {
        let has_started = |control: &&Control| control.state.borrow().reader.is_some();
        let controls = self.0.lock().unwrap();
        controls
            .values()
            .filter(has_started)
            .map(|it| it.size)
            .sum()
    }

    /// Returns once all have ended. Their callers get the rest by passthrough.
    pub async fn stop_all(&self) {
        let controls: Vec<_> = self.0.lock().unwrap().values().cloned().collect();
        controls.iter().for_each(|control| control.stop.cancel());
        for control in controls {
            let _ = Download(control.state.subscribe()).verified().await;
        }
    }
}

impl Download {
    pub fn reader(&self) -> Option<BlobReader> {
        self.0.borrow().reader.clone()
    }

    /// Returns `None` if the download has ended without reading anything.
    pub async fn started(&self) -> Option<BlobReader> {
        let mut states = self.0.clone();
        let state = states.wait_for(|state| state.reader.is_some() || state.outcome.is_some());
        state.await.ok()?.reader.clone()
    }

    /// Returns `None` if the file could not be stored.
    pub async fn verified(&self) -> Result<Option<Arc<OpenBlob>>> {
        let mut states = self.0.clone();
        let state = states.wait_for(|state| state.outcome.is_some()).await;
        state
            .ok()
            .and_then(|state| state.outcome.clone())
            .unwrap_or(Ok(None))
    }
}

#[async_trait]
impl OriginSource for HubOrigin {
    fn address(&self) -> String {
        let endpoint = self.upstream.endpoint().as_str().trim_end_matches('/');
        format!("{endpoint}/{}/tree/{}", self.file.repo, self.file.commit)
    }

    async fn open(&self, pinned: &PinnedFile) -> Result<Arc<dyn FileSource>> {
        let file = &self.file;
        self.upstream
            .file(&file.repo, &file.commit, pinned, file.token.as_ref())
    }
}

impl Downloads {
    /// Joins the file's download, or starts one.
    pub fn start(self: &Arc<Self>, file: &Arc<HubFile>) -> Download {
        let mut running = self.space.running.0.lock().unwrap();
        if let Some(control) = running.get(&file.key) {
            return Download(control.state.subscribe());
        }
        let (state, download) = watch::channel(State::default());
        let control = Control {
            state,
            stop: self.tasks.shutdown.child_token(),
            size: file.size(),
        };
        running.insert(file.key, control.clone());

        let span = tracing::error_span!(parent: None, "hub", repo = %file.repo);
        let run = self.clone().run(file.clone(), control);
        self.tasks.spawn(run.instrument(span));
        Download(download)
    }

    async fn run(self: Arc<Self>, file: Arc<HubFile>, control: Control) {
        let path = &file.pinned.path;
        let outcome = match self.download(&file, &control).await {
            Err(_) if control.stop.is_cancelled() => Ok(None),
            Err(error) if matches!(error.reason, Reason::NoSpace | Reason::CacheUnusable) => {
                tracing::warn!("passing {path} through, since it cannot be stored: {error}");
                Ok(None)
            }
            // The token was the first caller's. Each of the others may have a better one.
            Err(error) if error.reason == Reason::AccessDenied => {
                tracing::warn!("passing {path} through, with each caller's own token: {error}");
                Ok(None)
            }
            Err(error) => {
                tracing::warn!(reason = %error.reason, "cannot download {path}: {error}");
                if error.reason == Reason::DigestMismatch {
                    self.unverified.note_wrong(file.key).await;
                }
                Err(error)
            }
            Ok(blob) => Ok(blob),
        };

        let is_stored = matches!(outcome, Ok(Some(_)));
        let was_announced = control.state.borrow().reader.is_some();
        self.space.running.0.lock().unwrap().remove(&file.key);
        control
            .state
            .send_modify(|state| state.outcome = Some(outcome));
        drop(control);
        if was_announced {
            let key = [file.key];
            let (stored, gone) = key.split_at(is_stored.into());
            let reporting = self.peers.report(stored, gone);
            self.tasks.shutdown.run_until_cancelled(reporting).await;
        }
    }

    /// Returns `None` if the file has no room, or nobody wants it any more.
    async fn download(
        &self,
        file: &Arc<HubFile>,
        control: &Control,
    ) -> Result<Option<Arc<OpenBlob>>> {
        let slots = if file.size() <= PIECE_BYTES as u64 {
            &self.slots.small
        } else {
            &self.slots.large
        };
        let _slot = tokio::select! {
            biased;
            () = control.stop.cancelled() => return Ok(None),
            slot = slots.acquire() => slot,
            () = control.state.closed() => return Ok(None),
        };

        // A model's download of the same file has reserved its room already.
        let blobs = self.cache.store().blobs();
        let is_for_a_model = blobs.is_leased(file.key);
        let lease = blobs.lease();
        lease.hold_key(file.key);
        let mut _activity = None;
        if !is_for_a_model {
            let Some(activity) = self.reserve(file).await? else {
                return Ok(None);
            };
            _activity = Some(activity);
        }

        let (blob, _lease) = self.fetch(file, control).await?;
        tracing::info!("fetched {}, {}", file.pinned.path, human(blob.size));
        let key = file.key;
        let open = move |store: &Store| {
            store.endpoint().note_use(key);
            store.blobs().pieces(blob.sha256).open()
        };
        let blob = Arc::new(self.cache.with_store(open).await.map_err(unreadable)?);
        self.unverified.settle(key, &blob).await;
        Ok(Some(blob))
    }

    /// The reservation lasts as long as the activity. Returns `None` if the budget has no room.
    async fn reserve(&self, file: &HubFile) -> Result<Option<Activity>> {
        if !self.space.could_hold(file).await? {
            return Ok(None);
        }
        let needs = Needs::of_files([Reservation {
            key: file.key,
            size: file.size(),
        }]);
        // Some of the endpoint's own files must go anyway, and that may make the room.
        if !self.space.has_room_for(file).await? {
            self.space.evict_for(&needs).await;
        }
        self.evictor.make_room_for_endpoint(&needs).await?;
        if !self.space.admit(file).await? {
            return Ok(None);
        }
        let reserve = move |store: &Store| {
            let activity = store.join_activity()?;
            store.space().reserve(&needs)?;
            Ok(Some(activity))
        };
        let outcome = self.cache.with_store(reserve).await;
        if outcome.is_err() {
            self.space.release(file).await;
        }
        outcome
    }

    async fn fetch(&self, file: &Arc<HubFile>, control: &Control) -> Result<(Blob, Lease)> {
        let fetcher = &self.cache.fetcher;
        let routing = self.peers.route(file, fetcher.counters());
        let (peers, router) = control
            .stop
            .run_until_cancelled(routing)
            .await
            .flatten()
            .unzip();
        let progress = Progress::default();
        progress.start(&[ShareProgress {
            size: file.size(),
            ..ShareProgress::default()
        }]);
        // It yields to a model for which a pod waits on this node, and to no other.
        let (_, priority) = watch::channel(Priority {
            urgency: Urgency::AwaitedElsewhere,
            level: 0,
        });
        let handle = fetcher.get(BlobRequest {
            key: file.key,
            file: file.pinned.clone(),
            sealed: None,
            origin: Arc::new(HubOrigin {
                upstream: self.upstream.clone(),
                file: file.clone(),
            }),
            peers,
            salvage: None,
            batch: fetcher.batch(progress.clone(), priority),
            share: 0,
            stop: control.stop.clone(),
        });
        control
            .state
            .send_modify(|state| state.reader = Some(handle.reader()));

        let rerouting = async {
            if let Some(router) = router {
                self.peers.reroute(router, file, &progress).await;
            }
            std::future::pending().await
        };
        tokio::select! {
            outcome = handle.done() => outcome,
            never = rerouting => never,
        }
    }
}
