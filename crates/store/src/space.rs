//! The budget of a cache folder, and reservations against it.
//!
//! Space is reserved before a download, as partial files of full length, which every process on
//! the folder can count. Partial files and writers' folders are measured on each call. Blobs come
//! from a running count, so the cost follows the downloads under way and not the cache's size.

use std::{fs::Metadata, os::unix::fs::MetadataExt, path::Path};

use modelcache_manifest::{Amount, Capacity, Error, FetchKey, Reason, Result, human};

use crate::{
    Store,
    blob::Partial,
    fs::{self, IoContext},
};

/// What a file costs beyond its bytes: its last block, its provenance, and its part of a record.
const OVERHEAD_PER_FILE: u64 = 8 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The most that the cache may hold.
    pub limit: Option<Amount>,
    /// What stays free on the disk, whoever filled the rest.
    pub keep_free: Amount,
    /// The most that one namespace may have assigned or in use, which the daemon enforces. A
    /// percentage is of the cache's size.
    pub per_namespace: Option<Amount>,
}

impl Budget {
    pub const UNLIMITED: Self = Self {
        limit: None,
        keep_free: Amount::Bytes(0),
        per_namespace: None,
    };
}

/// The space for one file that is to be downloaded.
#[derive(Clone, Copy, Debug)]
pub struct Reservation {
    pub key: FetchKey,
    pub size: u64,
}

/// What some reservations need beyond what they have.
#[derive(Default)]
struct Demand {
    files: Vec<Reservation>,
    bytes: u64,
}

impl Demand {
    fn bytes_on_disk(&self) -> u64 {
        self.bytes + self.files.len() as u64 * OVERHEAD_PER_FILE
    }
}

/// A measurement of the disk, with the budget in bytes.
#[derive(Clone, Copy, Debug)]
struct Usage {
    disk_total: u64,
    /// The free bytes, less what is reserved but not yet allocated.
    disk_free: u64,
    keep_free: u64,
    /// It is `u64::MAX` if there is none.
    limit: u64,
    /// It is measured only under a limit, and is zero otherwise.
    cached: u64,
}

impl Usage {
    fn room_on_disk(self) -> u64 {
        self.disk_free.saturating_sub(self.keep_free)
    }

    fn room_under_limit(self) -> u64 {
        self.limit.saturating_sub(self.cached)
    }

    fn shortfall(self, demand: &Demand) -> u64 {
        let over_limit = (self.cached + demand.bytes).saturating_sub(self.limit);
        let needed_on_disk = demand.bytes_on_disk().saturating_add(self.keep_free);
        over_limit.max(needed_on_disk.saturating_sub(self.disk_free))
    }

    fn admit(self, demand: &Demand, root: &Path) -> Result<()> {
        let needed = human(demand.bytes);
        let root = root.display();
        let message = if demand.bytes > self.room_under_limit() {
            format!(
                "{needed} is needed, but the limit of {root} leaves {}, with {} cached; raise the \
                 limit",
                human(self.room_under_limit()),
                human(self.cached)
            )
        } else if demand.bytes_on_disk() > self.room_on_disk() {
            format!(
                "{needed} is needed, but the disk of {root} has {} free, and keeps {} free; free \
                 some space, or use a larger disk",
                human(self.disk_free),
                human(self.keep_free)
            )
        } else {
            return Ok(());
        };
        Err(Error::new(Reason::NoSpace, message))
    }
}

/// The space of one store.
#[derive(Clone, Copy)]
pub struct Space<'a> {
    store: &'a Store,
}

impl<'a> Space<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self { store }
    }

    pub fn budget(&self) -> Budget {
        self.store.budget
    }

    /// Reserves room for all of these files, or for none. The caller holds an activity.
    pub fn reserve(&self, files: &[Reservation]) -> Result<()> {
        let _lock = self.store.lock("space")?;
        let demand = self.demand(files);
        if demand.files.is_empty() {
            return Ok(());
        }
        self.usage()?.admit(&demand, self.store.root())?;
        for file in demand.files {
            let path = self.store.layout.partial(file.key);
            fs::keeping_date(&fs::open(&path)?, |opened| fs::allocate(opened, file.size))
                .context("reserve space for", &path)?;
        }
        Ok(())
    }

    /// Gives back what is reserved and unused, except for files that someone is downloading.
    pub fn release(&self, keys: impl IntoIterator<Item = FetchKey>) -> Result<()> {
        for key in keys {
            if let Some(lock) = self.store.blobs().try_lock(key)? {
                Partial::trim(lock)?;
            }
        }
        Ok(())
    }

    /// How many bytes must be evicted before these files fit.
    pub fn shortfall(&self, files: &[Reservation]) -> Result<u64> {
        let demand = self.demand(files);
        Ok(self.usage()?.shortfall(&demand))
    }

    /// How far the cache is beyond its budget.
    pub fn excess(&self) -> Result<u64> {
        self.shortfall(&[])
    }

    pub fn capacity(&self) -> Result<Capacity> {
        let usage = self.usage()?;
        let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
        Ok(Capacity {
            total_bytes: usage.limit.min(usage.disk_total),
            free_bytes: usage.room_on_disk().min(usage.room_under_limit()),
            cached_bytes: self.cached(&self.partial_files()?)?,
            // In a pod, /etc/hosts is a file on the kubelet's disk.
            is_on_root_disk: device(self.store.root()) == device(Path::new("/etc/hosts")),
        })
    }

    fn demand(&self, files: &[Reservation]) -> Demand {
        let mut demand = Demand::default();
        for file in files {
            let reserved = fs::length(&self.store.layout.partial(file.key));
            // Another process may have finished the file since the caller looked.
            if file.size > reserved && !self.store.blobs().contains(file.key) {
                demand.files.push(*file);
                demand.bytes += file.size - reserved;
            }
        }
        demand
    }

    fn partial_files(&self) -> Result<Vec<Metadata>> {
        let paths = fs::entries(&self.store.layout.partials())?;
        Ok(paths
            .iter()
            .filter_map(|path| path.metadata().ok())
            .collect())
    }

    /// The partial files are measured before the blobs. So a file that is committed in between
    /// counts twice, and is never missed.
    fn cached(&self, partial_files: &[Metadata]) -> Result<u64> {
        let partial_bytes: u64 = partial_files.iter().map(Metadata::len).sum();
        Ok(partial_bytes + self.store.usage.bytes()? + self.store.writer_runs().unstored_bytes())
    }

    #[allow(
        clippy::useless_conversion,
        reason = "the width of statvfs's fields differs between systems"
    )]
    fn usage(&self) -> Result<Usage> {
        let root = self.store.root();
        let budget = self.store.budget;
        let partial_files = self.partial_files()?;
        let unallocated = |file: &Metadata| file.len().saturating_sub(file.blocks() * 512);
        let unallocated_bytes = partial_files.iter().map(unallocated).sum();

        let disk = nix::sys::statvfs::statvfs(root).context("measure", root)?;
        let bytes = |blocks| u64::from(blocks).saturating_mul(u64::from(disk.fragment_size()));
        let disk_total = bytes(disk.blocks());
        Ok(Usage {
            disk_total,
            disk_free: bytes(disk.blocks_available()).saturating_sub(unallocated_bytes),
            keep_free: budget.keep_free.of(disk_total),
            limit: budget.limit.map_or(u64::MAX, |limit| limit.of(disk_total)),
            cached: if budget.limit.is_some() {
                self.cached(&partial_files)?
            } else {
                0
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{key, new_store};

    fn file(number: usize, size: u64) -> Reservation {
        Reservation {
            key: key(number),
            size,
        }
    }

    #[test]
    fn a_download_must_fit_both_the_limit_and_the_disk() {
        const GIB: u64 = 1 << 30;
        let refusal = |limit: u64, gib: u64| {
            let usage = Usage {
                disk_total: 100 * GIB,
                disk_free: 30 * GIB,
                keep_free: 10 * GIB,
                limit,
                cached: 10 * GIB,
            };
            let demand = Demand {
                files: vec![file(0, gib * GIB)],
                bytes: gib * GIB,
            };
            let outcome = usage.admit(&demand, Path::new("/c"));
            assert_eq!(outcome.is_err(), usage.shortfall(&demand) > 0);
            outcome.err().map(|error| error.message).unwrap_or_default()
        };
        assert_eq!(refusal(15 * GIB, 5), "");
        assert!(
            refusal(15 * GIB, 6).contains("6.0 GiB is needed, but the limit of /c leaves 5.0 GiB")
        );
        assert_eq!(refusal(u64::MAX, 19), "");
        assert!(refusal(u64::MAX, 21).contains("has 30.0 GiB free, and keeps 10.0 GiB free"));
    }

    #[test]
    fn a_reservation_counts_until_its_holder_is_gone() {
        let limit = Some("1000".parse().unwrap());
        let (_folder, store) = new_store(Budget {
            limit,
            ..Budget::UNLIMITED
        });
        let holder = store.begin().unwrap();
        store.space().reserve(&[file(1, 600)]).unwrap();
        let reserve_more = || {
            let _activity = store.begin()?;
            store.space().reserve(&[file(2, 300), file(3, 300)])
        };
        assert_eq!(reserve_more().unwrap_err().reason, Reason::NoSpace);
        assert_eq!(store.space().capacity().unwrap().free_bytes, 400);
        drop(holder);
        reserve_more().unwrap();
    }
}
