//! Keeps the folders of collections, and the Hub caches, in line with the replicas.
//!
//! A member that is no longer assigned goes only while the control plane is connected, since the
//! saved assignments may have been lost.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Assignment, Collection, HubName, InUse, Name, Result, Revision};
use modelcache_store::{ModelId, Store, model::Record, view::CollectionId};

use crate::{
    cache::Cache,
    control::status::ControlStatus,
    replicas::{set::Replicas, view::View},
};

const DEBOUNCE: Duration = Duration::from_millis(20);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The folders are compared with the replicas at least this often.
const MAX_INTERVAL: Duration = Duration::from_secs(30);

const SWEEP_INTERVAL: Duration = Duration::from_secs(600);

pub struct Views {
    pub cache: Cache,
    pub replicas: Arc<Replicas>,
    pub status: Arc<ControlStatus>,
    /// How long the files of a replaced or deleted member stay.
    pub keep_replaced: Duration,
    /// Pods get a Hub cache of their own, from their wait container.
    pub has_pods: bool,
}

/// What the views should show.
#[derive(Clone, Default, PartialEq)]
struct Wanted {
    /// A collection that pods mount is here even with no member.
    collections: BTreeMap<CollectionId, WantedCollection>,
    hub_caches: BTreeMap<Name, Vec<(HubName, Entry)>>,
    is_connected: bool,
    /// Whether any collection that is left out is known to be mounted by no pod.
    knows_mounts: bool,
}

#[derive(Clone, Default, PartialEq)]
struct WantedCollection {
    /// The UID of its namespace, or empty.
    tenant: String,
    members: BTreeMap<Name, Entry>,
}

#[derive(Clone)]
struct Entry {
    model: ModelId,
    /// It is present while the serving revision is ready on this node.
    serving: Option<Arc<Record>>,
    /// The revisions that stay visible until then.
    history: Vec<String>,
    is_unresolved: bool,
}

impl PartialEq for Entry {
    /// A repair gives an equal record, but other files.
    fn eq(&self, other: &Self) -> bool {
        self.serving.as_ref().map(Arc::as_ptr) == other.serving.as_ref().map(Arc::as_ptr)
            && self.model == other.model
            && self.history == other.history
            && self.is_unresolved == other.is_unresolved
    }
}

impl Entry {
    fn of(model: &Assignment, view: &View) -> Self {
        let serving = model.revisions.first();
        let mut history = model.history.clone();
        // A forbidden revision stays where it is shown already, and is shown nowhere else.
        let is_forbidden = |revision: &&Revision| {
            model
                .prohibition(revision.pin, &model.key.namespace)
                .is_some()
        };
        history.extend(serving.filter(is_forbidden).map(|it| it.pin.revision()));
        let allowed = serving.filter(|revision| !is_forbidden(revision));
        Self {
            model: ModelId::Assigned(model.key.clone()),
            serving: allowed.and_then(|revision| view.replica(model, revision).record()),
            history,
            is_unresolved: serving.is_none(),
        }
    }

    /// Whether a member may go on showing this revision while the serving one is not ready.
    fn may_keep(&self, revision: &String, store: &Store) -> bool {
        self.history.contains(revision)
            || (self.is_unresolved && store.model(&self.model).current().as_ref() == Some(revision))
    }
}

impl Views {
    pub async fn run(self) {
        let mut changes = self.replicas.subscribe();
        let interval = MAX_INTERVAL.min(self.keep_replaced);
        let mut applied = None;
        let mut swept_at = Instant::now();
        let mut applied_at = Instant::now();
        let mut last_error = None;
        let mut abandoned = Vec::new();
        loop {
            let wanted = self.wanted(self.status.mounts());
            if swept_at.elapsed() >= SWEEP_INTERVAL {
                let (plan, earlier) = (wanted.clone(), std::mem::take(&mut abandoned));
                abandoned = self
                    .cache
                    .with_store(move |store| plan.remove_abandoned(store, &earlier))
                    .await;
                swept_at = Instant::now();
            }
            if applied.as_ref() != Some(&wanted) || applied_at.elapsed() >= interval {
                let (plan, keep_replaced) = (wanted.clone(), self.keep_replaced);
                let error = self
                    .cache
                    .with_store(move |store| plan.apply(store, keep_replaced))
                    .await
                    .err();
                if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                    tracing::error!(reason = %error.reason, "{error}");
                    self.cache.metrics.count_failure(error.reason);
                }
                applied = error.is_none().then_some(wanted);
                applied_at = Instant::now();
                last_error = error;
            }

            tokio::time::sleep(DEBOUNCE).await;
            let _ = tokio::time::timeout(POLL_INTERVAL, changes.changed()).await;
        }
    }

    fn wanted(&self, mounts: Option<InUse>) -> Wanted {
        // This is read first, so that the assignments are at least as new.
        let is_connected = self.status.is_connected();
        let view = self.replicas.view();
        let mut wanted = Wanted {
            is_connected,
            knows_mounts: mounts.is_some(),
            ..Wanted::default()
        };

        for model in &view.desired.models {
            let namespace = || model.key.namespace.clone();
            if let Some(collection) = &model.collection {
                let id = CollectionId {
                    namespace: namespace(),
                    name: collection.clone(),
                };
                let collection = wanted.collections.entry(id).or_default();
                collection.tenant.clone_from(&model.tenant);
                collection
                    .members
                    .insert(model.key.name.clone(), Entry::of(model, &view));
            }
            if let Some(name) = model.hub_name.as_ref().filter(|_| !self.has_pods) {
                let entries = wanted.hub_caches.entry(namespace()).or_default();
                if entries.iter().all(|(taken, _)| taken != name) {
                    entries.push((name.clone(), Entry::of(model, &view)));
                }
            }
        }

        for (key, mounts) in mounts.into_iter().flatten() {
            if let Some(name) =
                Collection::of_claim_owner(&key.name).filter(|_| !key.is_cluster_wide())
            {
                let id = CollectionId {
                    namespace: key.namespace,
                    name,
                };
                let without_members = WantedCollection {
                    tenant: mounts.tenant,
                    members: BTreeMap::new(),
                };
                wanted.collections.entry(id).or_insert(without_members);
            }
        }

        wanted
    }
}

impl Wanted {
    /// It blocks. One failure holds up nothing else, and the first is returned.
    fn apply(&self, store: &Store, keep_replaced: Duration) -> Result<()> {
        let mut ids = store.collections()?;
        ids.extend(self.collections.keys().cloned());
        ids.sort();
        ids.dedup();

        let mut outcome = Ok(());
        for id in &ids {
            let applied = self.apply_collection(store, id, keep_replaced);
            outcome = outcome.and(applied.map_err(|error| {
                error.about(format!("the collection {}/{}", id.namespace, id.name))
            }));
        }
        outcome.and(self.apply_hub_caches(store))
    }

    fn apply_collection(
        &self,
        store: &Store,
        id: &CollectionId,
        keep_replaced: Duration,
    ) -> Result<()> {
        let folder = store.collection(id);
        let wanted = self.collections.get(id);
        let members = wanted.map(|wanted| &wanted.members);
        folder.create()?;
        if let Some(wanted) = wanted {
            folder.set_tenant(&wanted.tenant)?;
        }

        for (name, revision) in folder.members()? {
            let stays = match members.and_then(|members| members.get(&name)) {
                Some(entry) => entry.serving.is_some() || entry.may_keep(&revision, store),
                None => !self.is_connected,
            };
            if !stays {
                folder.hide(&name)?;
            }
        }

        let mut outcome = Ok(());
        for (name, entry) in members.into_iter().flatten() {
            if let Some(record) = &entry.serving {
                outcome = outcome.and(folder.show(name, &store.revision(&entry.model, record)));
            }
        }

        // With no pod and no member left, the namespace may be about to pass to another tenant.
        let age = if self.is_abandoned(id) {
            Duration::ZERO
        } else {
            keep_replaced
        };
        folder.remove_replaced(age)?;
        outcome
    }

    /// Removes the empty folders that were abandoned at the last sweep too, since a pod that has
    /// just mounted one may not be known yet. Returns those that are abandoned now.
    fn remove_abandoned(&self, store: &Store, earlier: &[CollectionId]) -> Vec<CollectionId> {
        let mut abandoned = store.collections().unwrap_or_default();
        abandoned.retain(|id| self.is_abandoned(id));
        for id in abandoned.iter().filter(|id| earlier.contains(id)) {
            store.collection(id).remove_if_empty();
        }

        abandoned
    }

    fn is_abandoned(&self, id: &CollectionId) -> bool {
        self.knows_mounts && !self.collections.contains_key(id)
    }

    fn apply_hub_caches(&self, store: &Store) -> Result<()> {
        for (namespace, entries) in &self.hub_caches {
            for (name, entry) in entries {
                if let Some(record) = &entry.serving {
                    let revision = store.revision(&entry.model, record);
                    store.hub_cache(namespace).show(
                        name,
                        &record.revision.hub_commit(),
                        &revision,
                    )?;
                }
            }
        }

        for namespace in store.hub_caches()?.iter().filter(|_| self.is_connected) {
            let entries = self.hub_caches.get(namespace).into_iter().flatten();
            let has_current = |entry: &Entry| store.model(&entry.model).current().is_some();
            let names: Vec<_> = entries
                .filter(|(_, entry)| has_current(entry))
                .map(|(name, _)| name)
                .collect();
            store.hub_cache(namespace).retain(&names)?;
        }

        Ok(())
    }
}
