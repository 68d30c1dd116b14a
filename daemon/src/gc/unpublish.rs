//! Cleans up after deleted models, in a cluster.
//!
//! A revision that belongs to no model is taken out of the model's folder once no pod has it
//! mounted. Otherwise the next model of that name could read it. Its blobs stay cached. Nothing is
//! done while the control plane is unreachable.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Assignment, InUse, Result};
use modelcache_store::{
    ModelId, Store,
    model::{Eviction, Published},
};

use super::{mounts::is_in_use, remove::withdraw_unused};
use crate::{
    cache::Cache,
    control::status::ControlStatus,
    replicas::{set::Replicas, view::View},
    workloads::Workloads,
};

/// A model that is deleted and created again within this time keeps its folders throughout.
const GRACE_PERIOD: Duration = Duration::from_secs(30);
const MIN_INTERVAL: Duration = Duration::from_secs(1);

pub struct Unpublisher {
    pub cache: Cache,
    pub status: Arc<ControlStatus>,
    pub replicas: Arc<Replicas>,
    pub workloads: Arc<dyn Workloads>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct FolderId {
    model: ModelId,
    revision: String,
}

impl From<&Published> for FolderId {
    fn from(published: &Published) -> Self {
        Self {
            model: published.model.clone(),
            revision: published.revision.clone(),
        }
    }
}

/// What one pass leaves for the next.
#[derive(Default)]
struct Memory {
    orphaned_since: HashMap<FolderId, Instant>,
    mounted: HashSet<FolderId>,
}

impl Unpublisher {
    pub async fn run(self: Arc<Self>) {
        let mut mounts = self.status.watch_mounts();
        let mut memory = Memory::default();
        loop {
            self.close_abandoned_runs().await;
            self.run_once(&mut memory).await;
            tokio::time::sleep(MIN_INTERVAL).await;
            if memory.orphaned_since.is_empty() {
                let _ = mounts.changed().await;
            }
        }
    }

    /// Removes the folders of writers' runs that the control plane no longer knows.
    async fn close_abandoned_runs(&self) {
        let _folders = self.replicas.lock_folders().await;
        let view = self.replicas.view();
        let stagings = view
            .desired
            .models
            .iter()
            .filter_map(|model| model.writing.as_ref()?.staging.as_ref());
        let assigned: Vec<_> = stagings.map(|staging| staging.run.clone()).collect();
        match self
            .cache
            .with_store(move |store| store.writer_runs().close_all_except(&assigned))
            .await
        {
            Ok(closed) => {
                for run in closed {
                    tracing::info!("removed the staging folder {run}, which no Job has");
                    self.cache.metrics.collected_folders.inc();
                }
            }
            Err(error) => tracing::warn!("{error}"),
        }
    }

    async fn run_once(self: &Arc<Self>, memory: &mut Memory) {
        let earlier = std::mem::take(&mut memory.orphaned_since);
        let published = self
            .cache
            .with_store(|store| store.models().published())
            .await;
        let Ok(published) = published.inspect_err(|error| tracing::warn!("{error}")) else {
            memory.orphaned_since = earlier;
            return;
        };
        let Some(in_use) = self.workloads.last_known_mounts() else {
            return;
        };
        self.record_use(&published, &in_use, &mut memory.mounted)
            .await;

        let view = self.replicas.view();
        let mut due = HashSet::new();
        for folder in published
            .iter()
            .filter(|folder| is_orphaned(folder, &view, &in_use))
        {
            let id = FolderId::from(folder);
            let mut since = earlier.get(&id).copied().unwrap_or_else(Instant::now);
            if since.elapsed() >= GRACE_PERIOD {
                due.insert(id.clone());
                // If the folder stays, it is tried again after another grace period.
                since = Instant::now();
            }
            memory.orphaned_since.insert(id, since);
        }
        if !due.is_empty()
            && let Err(error) = self.unpublish(due).await
        {
            tracing::warn!("{error}");
        }
    }

    /// A revision counts as used when its first pod comes, and again when its last pod goes.
    async fn record_use(
        &self,
        published: &[Published],
        in_use: &InUse,
        mounted: &mut HashSet<FolderId>,
    ) {
        let now_mounted = published
            .iter()
            .filter(|folder| is_in_use(folder, in_use))
            .map(FolderId::from)
            .collect();
        let changed: Vec<_> = mounted
            .symmetric_difference(&now_mounted)
            .cloned()
            .collect();
        *mounted = now_mounted;
        let record = move |store: &Store| {
            for folder in changed {
                store.model(&folder.model).note_use(&folder.revision);
            }
        };
        self.cache.with_store(record).await;
    }

    async fn unpublish(self: &Arc<Self>, due: HashSet<FolderId>) -> Result<()> {
        let in_use = self.workloads.read_mounts().await?;
        let _folders = self.replicas.lock_folders().await;
        let view = self.replicas.view();
        let workloads = self.workloads.clone();
        let unpublish = move |store: &Store| {
            let eviction = Eviction::begin(store)?;
            let mut orphans = store.models().published()?;
            orphans.retain(|folder| {
                due.contains(&folder.into()) && is_orphaned(folder, &view, &in_use)
            });
            for withdrawn in withdraw_unused(&eviction, &orphans, workloads.as_ref())? {
                let FolderId { model, revision } = withdrawn.published().into();
                eviction.unpublish(withdrawn)?;
                tracing::info!(
                    %model,
                    %revision,
                    "unpublished, as no model or pod has it; its files stay cached"
                );
            }
            Ok(())
        };
        self.cache.with_store(unpublish).await
    }
}

fn is_orphaned(published: &Published, view: &View, in_use: &InUse) -> bool {
    let ModelId::Assigned(key) = &published.model else {
        return false;
    };
    let has_model = view
        .model(key)
        .is_some_and(|model| belongs_to(published, model));
    !has_model && !is_in_use(published, in_use)
}

fn belongs_to(published: &Published, model: &Assignment) -> bool {
    // The current folder of an unresolved model stays, since it may well be that model's.
    (model.revisions.is_empty() && published.is_current())
        || model.history.contains(&published.revision)
        || model
            .all_revisions()
            .any(|revision| revision.pin.revision() == published.revision)
}
