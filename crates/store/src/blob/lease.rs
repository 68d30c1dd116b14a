//! Leases keep blobs and partial files from eviction while no model's folder links to them.
//!
//! They live in memory, so they bind only the process that took them. An offline `gc` therefore
//! refuses to run beside any other process. A daemon does not see the leases of a `pull` beside it,
//! and spares that pull's files only as far as [`Leased::since`] covers them.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use modelcache_manifest::{Digest, FetchKey, Result};

/// A file's date comes from a coarser clock than ours, and may lag by this much.
const FILE_CLOCK_LAG: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Resource {
    /// The key's partial file and provenance.
    Key(FetchKey),
    Blob(Digest),
    /// Every lease holds the time at which it was taken.
    Since(SystemTime),
}

/// How many leases hold each resource.
#[derive(Default)]
pub struct Leases(Mutex<HashMap<Resource, usize>>);

/// What was leased at one moment.
#[derive(Clone, Debug, Default)]
pub struct Leased {
    pub keys: HashSet<FetchKey>,
    pub blobs: HashSet<Digest>,
    /// When the oldest lease was taken. A file that has changed since then may be one that another
    /// process is downloading at the same time.
    pub since: Option<SystemTime>,
}

/// Holds any number of blobs and fetch keys, until it is dropped.
pub struct Lease {
    leases: Arc<Leases>,
    held: Mutex<HashSet<Resource>>,
    pub(super) acquired: Arc<Acquired>,
}

/// What has been stored or verified for one revision. It may outlast a lease, so that a later
/// attempt reads nothing twice, and a refused revision can be removed whole.
#[derive(Default)]
pub struct Acquired(Mutex<AcquiredSets>);

#[derive(Clone, Default)]
pub(super) struct AcquiredSets {
    /// The blobs that were hashed, as they arrived or from the disk.
    verified: HashSet<Digest>,
    /// Those of them that were not in the store before.
    pub stored: HashSet<Digest>,
    /// The keys whose provenance was written.
    pub keys: HashSet<FetchKey>,
}

impl Acquired {
    pub(super) fn has_verified(&self, sha256: Digest) -> bool {
        self.0.lock().unwrap().verified.contains(&sha256)
    }

    pub(super) fn note_verified(&self, sha256: Digest) {
        self.0.lock().unwrap().verified.insert(sha256);
    }

    pub(super) fn note_stored(&self, sha256: Digest) {
        self.note_verified(sha256);
        self.0.lock().unwrap().stored.insert(sha256);
    }

    pub(super) fn note_key(&self, key: FetchKey) {
        self.0.lock().unwrap().keys.insert(key);
    }

    pub(super) fn take(&self) -> AcquiredSets {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    fn add(&self, other: &Self) {
        let other = other.0.lock().unwrap().clone();
        let mut sets = self.0.lock().unwrap();
        sets.verified.extend(other.verified);
        sets.stored.extend(other.stored);
        sets.keys.extend(other.keys);
    }
}

impl Leases {
    pub fn snapshot(&self) -> Leased {
        let mut leased = Leased::default();
        for resource in self.0.lock().unwrap().keys() {
            match *resource {
                Resource::Key(key) => {
                    leased.keys.insert(key);
                }
                Resource::Blob(sha256) => {
                    leased.blobs.insert(sha256);
                }
                Resource::Since(time) => {
                    leased.since = Some(leased.since.map_or(time, |oldest| oldest.min(time)));
                }
            }
        }
        leased
    }

    pub fn has_key(&self, key: FetchKey) -> bool {
        self.0.lock().unwrap().contains_key(&Resource::Key(key))
    }

    /// Calls `remove` unless the blob is leased, and returns whether it did. Nobody can lease the
    /// blob meanwhile.
    pub fn unless_blob_is_leased(
        &self,
        sha256: Digest,
        remove: impl FnOnce() -> Result<()>,
    ) -> Result<bool> {
        let counts = self.0.lock().unwrap();
        if counts.contains_key(&Resource::Blob(sha256)) {
            return Ok(false);
        }
        remove()?;
        Ok(true)
    }
}

impl Lease {
    pub(super) fn new(leases: Arc<Leases>, acquired: Arc<Acquired>) -> Self {
        let lease = Self {
            leases,
            held: Mutex::default(),
            acquired,
        };
        lease.hold(Resource::Since(SystemTime::now() - FILE_CLOCK_LAG));
        lease
    }

    /// Holds the key's partial file, which need not exist yet.
    pub fn hold_key(&self, key: FetchKey) {
        self.hold(Resource::Key(key));
    }

    pub(crate) fn hold_blob(&self, sha256: Digest) {
        self.hold(Resource::Blob(sha256));
    }

    /// Takes over the keys and blobs that `other` holds.
    pub fn merge(&self, mut other: Self) {
        self.acquired.add(&other.acquired);
        for resource in other.held.get_mut().unwrap().iter() {
            if !matches!(resource, Resource::Since(_)) {
                self.hold(*resource);
            }
        }
    }

    fn hold(&self, resource: Resource) {
        let mut held = self.held.lock().unwrap();
        if held.insert(resource) {
            *self.leases.0.lock().unwrap().entry(resource).or_default() += 1;
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut counts = self.leases.0.lock().unwrap();
        for resource in self.held.get_mut().unwrap().drain() {
            if let Entry::Occupied(mut count) = counts.entry(resource) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
        if counts.is_empty() {
            counts.shrink_to_fit();
        }
    }
}
