//! Inspects the cache folder, and puts back whatever it has lost. It reads no file's content,
//! except to rebuild a piece table. The `scrub` does that.
//!
//! Pods that mount a claim make no lookup, so nothing else would notice a missing file or link.

use std::{
    collections::{BTreeSet, HashSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use modelcache_manifest::{Error, ModelKey, Pin, Result};
use modelcache_store::{
    DaemonLock, ModelId, Store,
    model::{Integrity, Record},
};
use tracing::Instrument;

use crate::{
    cache::Cache,
    control::{client::ControlClient, status::ControlStatus},
    replicas::{model_dir, replica::Replica, set::Replicas},
    workloads::Workloads,
};

const PIN_WAIT: Duration = Duration::from_secs(5);

pub struct Mender {
    pub cache: Cache,
    pub control: ControlClient,
    pub status: Arc<ControlStatus>,
    pub replicas: Arc<Replicas>,
    pub workloads: Arc<dyn Workloads>,
    pub lock: Arc<Mutex<DaemonLock>>,
}

impl Mender {
    pub async fn inspect_periodically(self: Arc<Self>, interval: Duration) {
        let mut unneeded = HashSet::new();
        loop {
            let waiting = tokio::time::timeout(interval, self.cache.damage_found.notified());
            let is_routine = waiting.await.is_err();

            let lock = self.lock.clone();
            let mend_layout = move |store: &Store| store.mend_layout(&mut lock.lock().unwrap());
            if let Err(error) = self.cache.with_store(mend_layout).await {
                tracing::warn!("{error}");
            }
            for (replica, _) in self.replicas.view().ready() {
                self.inspect(&replica).await;
            }
            if is_routine {
                unneeded = self
                    .remove_empty_folders(unneeded)
                    .await
                    .unwrap_or_else(|error| {
                        tracing::warn!("{error}");
                        HashSet::new()
                    });
            }
        }
    }

    /// Starts the repair of a replica whose files have changed, and mends all else at once.
    pub async fn inspect(&self, replica: &Replica) {
        let Some(record) = replica.record() else {
            return;
        };
        let mending = async {
            if let Err(error) = self.mend(replica, record).await {
                tracing::warn!("the copy could not be inspected, or not be mended: {error}");
            }
        };
        mending.instrument(replica.id.span()).await;
    }

    async fn mend(&self, replica: &Replica, record: Arc<Record>) -> Result<()> {
        let model = replica.id.model_id();
        let inspect = {
            let model = model.clone();
            let record = record.clone();
            move |store: &Store| store.revision(&model, &record).inspect()
        };
        if self.cache.with_store(inspect).await? != Integrity::Intact {
            self.replicas.report_changed_file(replica, "inspection");
            return Ok(());
        }

        let pin = self.find_pin(replica, &record).await?;
        let folders = self.replicas.lock_folders().await;
        let view = self.replicas.view();
        let id = replica.id.clone();
        let workloads = self.workloads.clone();
        let mend = {
            let (model, record) = (model.clone(), record.clone());
            move |store: &Store| {
                let revision = store.revision(&model, &record);
                // It may have been evicted since it was inspected.
                let Some(assignment) = view.model(&id.model).filter(|_| revision.path().is_dir())
                else {
                    return Ok(BTreeSet::new());
                };
                let has_linked = model_dir::present(store, assignment, id.pin, workloads.as_ref());
                let mut mended = revision.mend(pin.as_ref().map(|(pin, _)| pin))?;
                if let Some((pin, Source::ControlPlane)) = pin {
                    revision.save_pin(&pin)?;
                }
                mended.extend(has_linked?.then_some("link"));
                Ok::<_, Error>(mended)
            }
        };
        let mended = self.cache.with_store(mend).await?;
        drop(folders);
        mended.into_iter().for_each(|what| self.note_mended(what));

        let mend_tables = move |store: &Store| store.revision(&model, &record).mend_tables();
        if self.cache.with_store(mend_tables).await? {
            self.note_mended("piece table");
        }
        Ok(())
    }

    fn note_mended(&self, what: &'static str) {
        tracing::warn!("a {what} was missing or damaged, and is restored");
        self.cache.metrics.count_mended(what);
    }

    /// The node's own copy of the pin, or else the control plane's.
    async fn find_pin(
        &self,
        replica: &Replica,
        record: &Arc<Record>,
    ) -> Result<Option<(Pin, Source)>> {
        let model = replica.id.model_id();
        let record = record.clone();
        let read = move |store: &Store| store.revision(&model, &record).pin();
        if let Some(pin) = self.cache.with_store(read).await? {
            return Ok(Some((pin, Source::Disk)));
        }
        if !self.status.is_connected() {
            return Ok(None);
        }
        let pin = tokio::time::timeout(PIN_WAIT, self.control.pin(&replica.id)).await;
        Ok(pin
            .ok()
            .and_then(Result::ok)
            .map(|pin| (pin, Source::ControlPlane)))
    }

    /// Removes the empty folders of models that were unneeded at the last inspection too. A pod
    /// that has just mounted one may not be known yet. Returns the models that are unneeded now.
    async fn remove_empty_folders(&self, earlier: HashSet<ModelKey>) -> Result<HashSet<ModelKey>> {
        let Some(in_use) = self
            .workloads
            .last_known_mounts()
            .filter(|_| self.status.is_connected())
        else {
            return Ok(HashSet::new());
        };
        let _folders = self.replicas.lock_folders().await;
        let view = self.replicas.view();
        let remove = move |store: &Store| {
            let mut unneeded = HashSet::new();
            for id in store.models().ids()? {
                if let ModelId::Assigned(key) = &id
                    && view.model(key).is_none()
                    && !in_use.contains_key(key)
                {
                    if earlier.contains(key) {
                        store.model(&id).remove_if_empty()?;
                    }
                    unneeded.insert(key.clone());
                }
            }
            Ok(unneeded)
        };
        self.cache.with_store(remove).await
    }
}

/// Where a pin was found.
enum Source {
    Disk,
    ControlPlane,
}
