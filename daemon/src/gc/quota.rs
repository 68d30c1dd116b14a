//! Keeps each namespace within its limit.
//!
//! What counts is the namespace's revisions that cannot be evicted, and what its downloads and
//! writers are about to store. A blob counts once, however many of those have it.
//!
//! An exact count reads every record in the cache. So each count leaves an [`UpperBound`], and the
//! next is made only when that no longer shows that a charge fits.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use modelcache_manifest::{
    Amount, Digest, Error, FetchKey, Name, Reason, Result, human, setting::PER_NAMESPACE_LIMIT,
};
use modelcache_store::{Store, model::StoredRevision, space::Reservation};

use super::{plan::GcRoots, run::Evictor};
use crate::{cache::Cache, replicas::id::ReplicaId};

/// A count is not relied on for longer, since it misses changes that are made from outside.
const MAX_COUNT_AGE: Duration = Duration::from_secs(60);

pub struct Quota {
    cache: Cache,
    evictor: Arc<Evictor>,
    pending: Mutex<HashMap<ReplicaId, Pending>>,
    /// It is locked while a charge is checked, so that two cannot both count on the last room.
    bounds: tokio::sync::Mutex<HashMap<Name, UpperBound>>,
}

/// What one replica is about to store.
#[derive(Clone, Default)]
struct Pending {
    files: Vec<Reservation>,
    /// A writer's output, whose digests are not known yet.
    written_bytes: u64,
}

impl Pending {
    /// It counts equal and stored files too.
    fn bytes(&self) -> u64 {
        let sizes = self.files.iter().map(|file| file.size);
        sizes.fold(self.written_bytes, u64::saturating_add)
    }
}

/// The most that a namespace has taken: its last exact count, and all that was admitted since.
#[derive(Clone)]
struct UpperBound {
    bytes: u64,
    /// The revisions that the count left out. One may be assigned again without a download.
    evictable: Arc<[StoredRevision]>,
    counted_at: Instant,
}

impl UpperBound {
    fn is_recent(&self) -> bool {
        self.counted_at.elapsed() < MAX_COUNT_AGE
    }

    /// Returns `None` if only a new count can tell whether the bytes fit.
    fn raised_by(&self, bytes: u64, limit: u64, roots: &GcRoots) -> Option<Self> {
        let raised = Self {
            bytes: self.bytes.checked_add(bytes)?,
            ..self.clone()
        };
        let is_complete = !self.evictable.iter().any(|stored| roots.keeps(stored));
        (is_complete && raised.bytes <= limit).then_some(raised)
    }
}

/// One replica's pending bytes. They count against its namespace until this is dropped.
pub struct Charge<'a> {
    quota: &'a Quota,
    pub replica: ReplicaId,
}

impl Quota {
    pub fn new(cache: Cache, evictor: Arc<Evictor>) -> Self {
        Self {
            cache,
            evictor,
            pending: Mutex::default(),
            bounds: tokio::sync::Mutex::default(),
        }
    }

    pub fn open_charge(&self, replica: &ReplicaId) -> Charge<'_> {
        Charge {
            quota: self,
            replica: replica.clone(),
        }
    }

    async fn admit(&self, replica: &ReplicaId, own: Pending) -> Result<()> {
        let Some(limit) = self.cache.store().space().budget().per_namespace else {
            return Ok(());
        };
        let namespace = &replica.model.namespace;
        let mut bounds = self.bounds.lock().await;
        bounds.retain(|_, bound| bound.is_recent());
        let admission = Admission {
            namespace: namespace.clone(),
            limit,
            evictor: self.evictor.clone(),
            others: self.pending_beside(replica),
            own: own.clone(),
            added_bytes: own.bytes().saturating_sub(self.pending_bytes_of(replica)),
            bound: bounds.get(namespace).cloned(),
        };
        let bound = self
            .cache
            .with_store(move |store| admission.check(store))
            .await?;
        bounds.insert(namespace.clone(), bound);
        self.pending.lock().unwrap().insert(replica.clone(), own);
        Ok(())
    }

    fn pending_bytes_of(&self, replica: &ReplicaId) -> u64 {
        let pending = self.pending.lock().unwrap();
        pending.get(replica).map_or(0, Pending::bytes)
    }

    /// What the other replicas of the same namespace are about to store.
    fn pending_beside(&self, replica: &ReplicaId) -> Vec<Pending> {
        let pending = self.pending.lock().unwrap();
        let others = pending
            .iter()
            .filter(|(id, _)| *id != replica && id.model.namespace == replica.model.namespace);
        others.map(|(_, pending)| pending.clone()).collect()
    }
}

impl Charge<'_> {
    /// Fails if the files would take the namespace beyond its limit.
    pub async fn set_files(&self, files: Vec<Reservation>) -> Result<()> {
        self.set(Pending {
            files,
            written_bytes: 0,
        })
        .await
    }

    /// Fails if a writer's output would take the namespace beyond its limit.
    pub async fn set_written_bytes(&self, written_bytes: u64) -> Result<()> {
        self.set(Pending {
            files: Vec::new(),
            written_bytes,
        })
        .await
    }

    async fn set(&self, pending: Pending) -> Result<()> {
        self.quota.admit(&self.replica, pending).await
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.quota.pending.lock().unwrap().remove(&self.replica);
    }
}

/// All that one check needs, apart from the store.
struct Admission {
    namespace: Name,
    limit: Amount,
    evictor: Arc<Evictor>,
    others: Vec<Pending>,
    own: Pending,
    /// How much more `own` is than the charge that it replaces.
    added_bytes: u64,
    bound: Option<UpperBound>,
}

impl Admission {
    /// Returns the namespace's bound with this charge. It blocks.
    fn check(&self, store: &Store) -> Result<UpperBound> {
        let roots = self.evictor.last_known_roots();
        let limit = self.limit.of(store.space().capacity()?.total_bytes);
        let raise = |bound: &UpperBound| bound.raised_by(self.added_bytes, limit, &roots);
        match self.bound.as_ref().and_then(raise) {
            Some(raised) => Ok(raised),
            None => self.count(store, limit, &roots),
        }
    }

    fn count(&self, store: &Store, limit: u64, roots: &GcRoots) -> Result<UpperBound> {
        let inventory = store.models().inventory()?;
        let known_digest = |key| {
            store
                .blobs()
                .provenance(key)
                .map(|provenance| provenance.sha256)
        };

        let (kept, evictable): (Vec<_>, Vec<_>) = inventory
            .revisions
            .iter()
            .filter(|stored| stored.model.namespace() == self.namespace.as_str())
            .partition(|stored| roots.keeps(stored));
        let mut tally = Tally::default();
        for blob in kept.iter().flat_map(|stored| &stored.blobs) {
            tally
                .files
                .insert(Content::Blob(*blob), inventory.bytes_of([blob]));
        }
        let stored_bytes = tally.bytes();

        for pending in &self.others {
            tally.add(pending, known_digest);
        }
        let used = tally.bytes();
        tally.add(&self.own, known_digest);
        let needed = tally.bytes().saturating_sub(used);
        check_room(&self.namespace, limit, used, needed)?;

        let charges = self.others.iter().chain([&self.own]).map(Pending::bytes);
        Ok(UpperBound {
            bytes: charges.fold(stored_bytes, u64::saturating_add),
            evictable: evictable.into_iter().cloned().collect(),
            counted_at: Instant::now(),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Content {
    Blob(Digest),
    /// A file that has never been downloaded, so that its digest is unknown.
    New(FetchKey),
}

/// Adds up bytes, and counts the same content once.
#[derive(Default)]
struct Tally {
    files: HashMap<Content, u64>,
    written_bytes: u64,
}

impl Tally {
    fn add(&mut self, pending: &Pending, known_digest: impl Fn(FetchKey) -> Option<Digest>) {
        self.written_bytes += pending.written_bytes;
        for file in &pending.files {
            let content = known_digest(file.key).map_or(Content::New(file.key), Content::Blob);
            self.files.insert(content, file.size);
        }
    }

    fn bytes(&self) -> u64 {
        self.written_bytes + self.files.values().sum::<u64>()
    }
}

fn check_room(namespace: &Name, limit: u64, used: u64, needed: u64) -> Result<()> {
    let room = limit.saturating_sub(used);
    if needed <= room {
        return Ok(());
    }
    let message = format!(
        "{} is needed, but the limit of namespace {namespace} leaves {}, with {} taken; remove one \
         of its models or compile caches, or have an admin raise {PER_NAMESPACE_LIMIT}",
        human(needed),
        human(room),
        human(used)
    );
    Err(Error::new(Reason::NoSpace, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(name: &str) -> FetchKey {
        FetchKey(Digest::of(name))
    }

    fn files(names: &[&str]) -> Pending {
        let files = names
            .iter()
            .map(|name| Reservation {
                key: key(name),
                size: 10,
            })
            .collect();
        Pending {
            files,
            written_bytes: 0,
        }
    }

    #[test]
    fn content_that_is_stored_or_on_its_way_counts_once() {
        let blob = Digest::of("content");
        let known_digest = |fetch_key| (fetch_key == key("stored")).then_some(blob);
        let mut tally = Tally::default();
        tally.files.insert(Content::Blob(blob), 10);
        tally.add(&files(&["stored", "shared"]), known_digest);
        assert_eq!(tally.bytes(), 20);
        tally.add(&files(&["shared", "new"]), known_digest);
        assert_eq!(tally.bytes(), 30);
        tally.add(
            &Pending {
                files: Vec::new(),
                written_bytes: 5,
            },
            known_digest,
        );
        assert_eq!(tally.bytes(), 35);
    }

    #[test]
    fn a_bound_admits_charges_until_their_sum_passes_the_limit() {
        let roots = GcRoots::new(Arc::default(), None);
        let counted = UpperBound {
            bytes: 60,
            evictable: Arc::new([]),
            counted_at: Instant::now(),
        };
        let raised = counted.raised_by(30, 100, &roots).unwrap();
        assert_eq!(raised.raised_by(10, 100, &roots).unwrap().bytes, 100);
        assert!(raised.raised_by(11, 100, &roots).is_none());
        assert!(raised.raised_by(u64::MAX, 100, &roots).is_none());
    }

    #[test]
    fn a_namespace_beyond_its_limit_may_still_reuse_what_it_has() {
        let namespace = "team".parse().unwrap();
        assert_eq!(check_room(&namespace, 100, 60, 40), Ok(()));
        assert_eq!(
            check_room(&namespace, 100, 60, 41).unwrap_err().reason,
            Reason::NoSpace
        );
        assert_eq!(check_room(&namespace, 100, 500, 0), Ok(()));
    }
}
