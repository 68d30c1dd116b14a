//! The budget of a cache folder, and reservations against it.
//!
//! Space is reserved before a download, as partial files of full length, which every process on
//! the folder can count. Partial files and writers' folders are measured on each call. Blobs come
//! from a running count, so the cost follows the downloads under way and not the cache's size.
//!
//! The budget counts inodes too, and what the cache's own records and folders take.

mod bookkeeping;
mod footprint;
pub mod mounts;

use std::{fs::Metadata, os::unix::fs::MetadataExt, path::Path};

use modelcache_manifest::{
    Amount, Capacity, Error, FetchKey, Reason, Result, human,
    setting::{KEEP_FREE, LIMIT},
};

pub(crate) use self::bookkeeping::Bookkeeping;
pub use self::footprint::Footprint;
use crate::{
    Store,
    blob::Partial,
    fs::{self, IoContext},
};

/// At least this many inodes stay free, for the daemon's own files.
const MIN_FREE_INODES: u64 = 32;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The most that the cache may hold.
    pub limit: Option<Amount>,
    /// What stays free on the disk, whoever filled the rest.
    pub keep_free: Amount,
    /// The most that one namespace may have assigned or in use, which the daemon enforces. A
    /// percentage is of the cache's size.
    pub per_namespace: Option<Amount>,
    /// Whether a kubelet runs on the machine, and evicts pods when its disk fills.
    pub has_kubelet: bool,
}

impl Budget {
    pub const UNLIMITED: Self = Self {
        limit: None,
        keep_free: Amount::Bytes(0),
        per_namespace: None,
        has_kubelet: false,
    };
}

/// The space for one file that is to be downloaded.
#[derive(Clone, Copy, Debug)]
pub struct Reservation {
    pub key: FetchKey,
    pub size: u64,
}

/// All that a revision needs in the cache. Some of it may be there already.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    pub files: Vec<Reservation>,
    /// What its folder and its record take.
    pub revision: Footprint,
}

impl Needs {
    pub fn of_files(files: impl Into<Vec<Reservation>>) -> Self {
        Self {
            files: files.into(),
            revision: Footprint::default(),
        }
    }
}

/// The part of some needs that is neither stored nor reserved.
#[derive(Default)]
struct Demand {
    files: Vec<Reservation>,
    footprint: Footprint,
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
    /// It includes the bookkeeping. It is measured only under a limit, and is zero otherwise.
    cached: u64,
    /// It is `None` on a file system that has no fixed number of them.
    inodes: Option<Inodes>,
}

#[derive(Clone, Copy, Debug)]
struct Inodes {
    total: u64,
    free: u64,
}

impl Usage {
    fn room_on_disk(self) -> u64 {
        self.disk_free.saturating_sub(self.keep_free)
    }

    fn room_under_limit(self) -> u64 {
        self.limit.saturating_sub(self.cached)
    }

    /// The same share of the inodes stays free as of the bytes.
    fn inodes_kept_free(self, inodes: Inodes) -> u64 {
        let share = self.keep_free as f64 / self.disk_total.max(1) as f64;
        MIN_FREE_INODES.max((inodes.total as f64 * share) as u64)
    }

    fn shortfall(self, demand: Footprint) -> Footprint {
        let over_limit = self
            .cached
            .saturating_add(demand.bytes)
            .saturating_sub(self.limit);
        let needed_on_disk = demand.bytes.saturating_add(self.keep_free);
        let inodes = self.inodes.map(|inodes| {
            (demand.inodes + self.inodes_kept_free(inodes)).saturating_sub(inodes.free)
        });
        Footprint {
            bytes: over_limit.max(needed_on_disk.saturating_sub(self.disk_free)),
            inodes: inodes.unwrap_or(0),
        }
    }

    fn admit(self, demand: Footprint, root: &Path) -> Result<()> {
        let needed = human(demand.bytes);
        let root = root.display();
        let message = if demand.bytes > self.room_under_limit() {
            format!(
                "{needed} is needed, but the limit of {root} leaves {}, with {} cached; raise \
                 {LIMIT}",
                human(self.room_under_limit()),
                human(self.cached)
            )
        } else if demand.bytes > self.room_on_disk() {
            format!(
                "{needed} is needed, but the disk of {root} has {} usable, since it keeps {} \
                 free; free some space, lower {KEEP_FREE}, or use a larger disk",
                human(self.room_on_disk()),
                human(self.keep_free)
            )
        } else if let Some(inodes) = self.inodes
            && demand.inodes > 0
            && self.shortfall(demand).inodes > 0
        {
            format!(
                "{} inodes are needed, but the disk of {root} has {} free, and keeps {} free; \
                 select fewer files, or use a disk with more inodes",
                demand.inodes,
                inodes.free,
                self.inodes_kept_free(inodes)
            )
        } else {
            return Ok(());
        };
        Err(Error::new(Reason::NoSpace, message))
    }
}

/// Whether the folder is on the system's disk. In a pod, that is the kubelet's, which has the pod's
/// `/etc/hosts`.
pub fn is_on_root_disk(folder: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    device(folder) == device(Path::new("/etc/hosts"))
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

    /// Reserves room for all of the files, or for none. The rest of the needs must fit too, but is
    /// not reserved. The caller holds an activity.
    pub fn reserve(&self, needs: &Needs) -> Result<()> {
        let _lock = self.store.lock("space")?;
        let demand = self.demand(needs);
        if demand.footprint.is_zero() {
            return Ok(());
        }
        self.usage()?.admit(demand.footprint, self.store.root())?;

        let allocate = |file: &Reservation| {
            let path = self.store.layout.partial(file.key);
            fs::keeping_date(&fs::open(&path)?, |opened| fs::allocate(opened, file.size))
                .context("reserve space for", &path)
        };
        let outcome = demand.files.iter().try_for_each(allocate);
        if outcome.is_err() {
            let _ = self.release(demand.files.iter().map(|file| file.key));
        }
        outcome
    }

    /// Fails unless the needs fit now. It reserves nothing.
    pub fn check(&self, needs: &Needs) -> Result<()> {
        self.usage()?
            .admit(self.demand(needs).footprint, self.store.root())
    }

    /// Whether only the disk's bytes keep the needs from fitting, and this many more would do.
    pub(crate) fn would_fit_after_freeing(&self, needs: &Needs, bytes: u64) -> Result<bool> {
        let mut usage = self.usage()?;
        let demand = self.demand(needs).footprint;
        let fits_now = usage.shortfall(demand).is_zero();
        usage.disk_free += bytes;
        Ok(!fits_now && usage.shortfall(demand).is_zero())
    }

    /// Gives back what is reserved and unused, except for files that someone is downloading.
    pub fn release(&self, keys: impl IntoIterator<Item = FetchKey>) -> Result<()> {
        let blobs = self.store.blobs();
        for key in keys {
            blobs.unless_locked(key, || Partial::trim(self.store, key))?;
        }
        Ok(())
    }

    /// How much must be evicted before the needs fit.
    pub fn shortfall(&self, needs: &Needs) -> Result<Footprint> {
        Ok(self.usage()?.shortfall(self.demand(needs).footprint))
    }

    /// How far the cache is beyond its budget.
    pub fn excess(&self) -> Result<Footprint> {
        self.shortfall(&Needs::default())
    }

    /// How much should be evicted of what nothing needs. On the kubelet's disk, that is until two
    /// thirds more than `keep_free` is free, so that a new image does not cross the kubelet's line.
    pub fn excess_over_margin(&self) -> Result<Footprint> {
        if !self.store.budget.has_kubelet || !is_on_root_disk(self.store.root()) {
            return Ok(Footprint::default());
        }
        let usage = self.usage()?;
        let wanted_free = (usage.keep_free / 3).saturating_mul(5);
        Ok(Footprint {
            bytes: wanted_free.saturating_sub(usage.disk_free),
            inodes: 0,
        })
    }

    /// The cache's limit, or the size of its disk if that is less.
    pub fn size(&self) -> Result<u64> {
        let usage = self.usage()?;
        Ok(usage.limit.min(usage.disk_total))
    }

    pub fn capacity(&self) -> Result<Capacity> {
        let usage = self.usage()?;

        Ok(Capacity {
            total_bytes: usage.limit.min(usage.disk_total),
            free_bytes: usage.room_on_disk().min(usage.room_under_limit()),
            cached_bytes: self.cached(&self.partial_files()?)?,
            is_on_root_disk: is_on_root_disk(self.store.root()),
        })
    }

    fn demand(&self, needs: &Needs) -> Demand {
        let mut demand = Demand {
            files: Vec::new(),
            footprint: needs.revision,
        };
        for file in &needs.files {
            let lacking = match self.store.layout.partial(file.key).metadata() {
                Ok(reserved) => Footprint {
                    bytes: file.size.saturating_sub(reserved.len()),
                    inodes: 0,
                },
                Err(_) => Footprint::of_file(file.size),
            };
            // Another process may have finished the file since the caller looked.
            if !lacking.is_zero() && !self.store.blobs().contains(file.key) {
                demand.files.push(*file);
                demand.footprint += lacking;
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

    fn bookkeeping(&self, partial_files: &[Metadata]) -> Result<u64> {
        let of_partial_files = partial_files.len() as u64 * Footprint::of_file(0).bytes;
        Ok(of_partial_files + self.store.bookkeeping.bytes(self.store)?)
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
                self.cached(&partial_files)? + self.bookkeeping(&partial_files)?
            } else {
                0
            },
            inodes: (disk.files() > 0).then(|| Inodes {
                total: disk.files().into(),
                free: disk.files_available().into(),
            }),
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

    const GIB: u64 = 1 << 30;
    const USAGE: Usage = Usage {
        disk_total: 100 * GIB,
        disk_free: 30 * GIB,
        keep_free: 10 * GIB,
        limit: u64::MAX,
        cached: 10 * GIB,
        inodes: Some(Inodes {
            total: 1000,
            free: 300,
        }),
    };

    #[test]
    fn a_download_must_fit_the_limit_the_disk_and_its_inodes() {
        let refusal = |limit: u64, gib: u64, inodes: u64| {
            let usage = Usage { limit, ..USAGE };
            let demand = Footprint {
                bytes: gib * GIB,
                inodes,
            };
            let outcome = usage.admit(demand, Path::new("/c"));
            assert_eq!(outcome.is_ok(), usage.shortfall(demand).is_zero());
            outcome.err().map(|error| error.message).unwrap_or_default()
        };
        assert_eq!(refusal(15 * GIB, 5, 200), "");
        assert!(
            refusal(15 * GIB, 6, 1)
                .contains("6.0 GiB is needed, but the limit of /c leaves 5.0 GiB")
        );
        assert_eq!(refusal(u64::MAX, 20, 1), "");
        assert!(
            refusal(u64::MAX, 21, 1).contains("has 20.0 GiB usable, since it keeps 10.0 GiB free")
        );
        assert!(
            refusal(u64::MAX, 1, 201)
                .contains("201 inodes are needed, but the disk of /c has 300 free, and keeps 100")
        );
    }

    #[test]
    fn a_reservation_counts_with_its_bookkeeping_until_its_holder_is_gone() {
        let limit = Some("1000000".parse().unwrap());
        let (_folder, store) = new_store(Budget {
            limit,
            ..Budget::UNLIMITED
        });
        let holder = store.begin().unwrap();
        store
            .space()
            .reserve(&Needs::of_files([file(1, 600_000)]))
            .unwrap();
        let reserve_more = || {
            let _activity = store.begin()?;
            let empty_files = (2..100).map(|number| file(number, 0));
            store
                .space()
                .reserve(&Needs::of_files(Vec::from_iter(empty_files)))
        };
        assert_eq!(reserve_more().unwrap_err().reason, Reason::NoSpace);
        assert_eq!(store.space().capacity().unwrap().free_bytes, 400_000 - 8192);
        drop(holder);
        reserve_more().unwrap();
    }
}
