//! Space is reserved before a fetch, as partial files of full length, which every process on the folder can count.

use std::{
    fs::{File, Metadata},
    os::unix::fs::MetadataExt,
    path::Path,
};

use modelcache_manifest::{Amount, Capacity, Digest, Error, Reason, Result, human};

use super::{
    Store,
    disk::{self, Doing},
    try_lock,
};

/// What a file costs beyond its bytes: its last block, its provenance, and its part of the model's record.
const OVERHEAD_PER_FILE: u64 = 8 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The most that the cache may hold.
    pub limit: Option<Amount>,
    /// What stays free on the disk, whoever filled the rest.
    pub keep_free: Amount,
    /// The most that one namespace may have assigned or in use. A percentage is of the cache's size.
    pub per_namespace: Option<Amount>,
}

impl Budget {
    pub const UNLIMITED: Self = Self { limit: None, keep_free: Amount::Bytes(0), per_namespace: None };
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    disk_total: u64,
    /// Less what is reserved but not yet written.
    disk_free: u64,
    /// Measured only under a limit.
    cached: u64,
}

/// Held by whoever has reservations or scratch files. When nobody holds it, all of those are left over from a crash.
pub struct Activity {
    _lock: File,
}

impl Usage {
    fn room_on_disk(self, budget: Budget) -> u64 {
        self.disk_free.saturating_sub(budget.keep_free.of(self.disk_total))
    }

    fn room_under_limit(self, budget: Budget) -> u64 {
        budget.limit.map_or(u64::MAX, |limit| limit.of(self.disk_total).saturating_sub(self.cached))
    }

    fn shortfall(self, budget: Budget, bytes: u64, files: u64) -> u64 {
        let limit = budget.limit.map_or(u64::MAX, |limit| limit.of(self.disk_total));
        let on_disk = (bytes + files * OVERHEAD_PER_FILE).saturating_add(budget.keep_free.of(self.disk_total));
        (self.cached + bytes).saturating_sub(limit).max(on_disk.saturating_sub(self.disk_free))
    }

    fn admit(self, budget: Budget, bytes: u64, files: u64, root: &Path) -> Result<()> {
        let needed = human(bytes);
        let root = root.display();
        let message = if bytes > self.room_under_limit(budget) {
            let room = human(self.room_under_limit(budget));
            let cached = human(self.cached);
            format!("{needed} is needed, but the limit of {root} leaves {room}, with {cached} cached; raise the limit")
        } else if bytes + files * OVERHEAD_PER_FILE > self.room_on_disk(budget) {
            let free = human(self.disk_free);
            let kept = human(budget.keep_free.of(self.disk_total));
            format!(
                "{needed} is needed, but the disk of {root} has {free} free, and keeps {kept} free; \
                 free some space, or use a larger disk"
            )
        } else {
            return Ok(());
        };
        Err(Error::new(Reason::NoSpace, message))
    }
}

fn sum(folder: &Path, measure: impl Fn(&Metadata) -> u64) -> Result<u64> {
    Ok(disk::entries(folder)?.iter().filter_map(|path| path.metadata().ok()).map(|found| measure(&found)).sum())
}

impl Store {
    /// Call before any write.
    pub fn begin(&self) -> Result<Activity> {
        self.create()?;
        let path = self.layout.lock("activity");
        let lock = disk::open(&path)?;
        if try_lock(&lock, &path)? {
            disk::entries(&self.layout.staging())?.iter().try_for_each(|scratch| disk::remove(scratch))?;
            let partials = disk::entries(&self.layout.partials())?;
            self.release(partials.iter().filter_map(|path| path.file_stem()?.to_str()?.parse().ok()))?;
        }
        lock.lock_shared().doing("lock", &path)?;
        Ok(Activity { _lock: lock })
    }

    /// Reserves room for all of these fetch keys at these sizes, or for none.
    pub fn reserve(&self, files: &[(Digest, u64)]) -> Result<()> {
        let _lock = self.lock("space")?;
        let lacking = self.lacking(files);
        if lacking.is_empty() {
            return Ok(());
        }
        let bytes = lacking.iter().map(|(.., more)| more).sum();
        self.usage()?.admit(self.budget, bytes, lacking.len() as u64, self.root())?;
        lacking.iter().try_for_each(|&(key, size, _)| {
            let path = self.layout.partial(key);
            disk::allocate(&disk::open(&path)?, size).doing("reserve space for", &path)
        })
    }

    /// Each file that needs more room, with its size and how much more.
    fn lacking(&self, files: &[(Digest, u64)]) -> Vec<(Digest, u64, u64)> {
        let lacking = |&(key, size): &(Digest, u64)| {
            let reserved = self.layout.partial(key).metadata().map_or(0, |found| found.len());
            // Another process may have finished it since the caller looked.
            (size > reserved && self.held(key).is_none()).then(|| (key, size, size - reserved))
        };
        files.iter().filter_map(lacking).collect()
    }

    /// How much has to go before these files fit. With none, that is how far the cache is beyond its budget.
    pub fn shortfall(&self, files: &[(Digest, u64)]) -> Result<u64> {
        let lacking = self.lacking(files);
        Ok(self.usage()?.shortfall(self.budget, lacking.iter().map(|(.., more)| more).sum(), lacking.len() as u64))
    }

    /// Gives back what is reserved and unused, except for files that someone is fetching.
    pub fn release(&self, fetch_keys: impl IntoIterator<Item = Digest>) -> Result<()> {
        fetch_keys.into_iter().try_for_each(|key| self.try_claim(key)?.map_or(Ok(()), |claim| claim.trim()))
    }

    pub fn capacity(&self) -> Result<Capacity> {
        let usage = self.usage()?;
        Ok(Capacity {
            total_bytes: self.budget.limit.map_or(u64::MAX, |limit| limit.of(usage.disk_total)).min(usage.disk_total),
            free_bytes: usage.room_on_disk(self.budget).min(usage.room_under_limit(self.budget)),
            cached_bytes: self.cached()?,
            // In a pod, that file is the kubelet's.
            is_on_root_disk: [self.root(), Path::new("/etc/hosts")]
                .map(|it| it.metadata().ok().map(|it| it.dev()))
                .windows(2)
                .all(|it| it[0] == it[1]),
        })
    }

    fn cached(&self) -> Result<u64> {
        let [partials, blobs] = [self.layout.partials(), self.layout.blobs()].map(|folder| sum(&folder, Metadata::len));
        Ok(partials?
            + blobs?
            + super::written::bytes_in(&self.layout.runs(), |it| !super::blobs::is_stamped(it) || it.nlink() == 1))
    }

    #[allow(clippy::useless_conversion, reason = "the width of statvfs's fields differs between systems")]
    fn usage(&self) -> Result<Usage> {
        let partials = self.layout.partials();
        let unwritten = sum(&partials, |found| found.len().saturating_sub(found.blocks() * 512))?;
        let disk = nix::sys::statvfs::statvfs(self.root()).doing("measure", self.root())?;
        let bytes = |blocks| u64::from(blocks).saturating_mul(u64::from(disk.fragment_size()));
        let cached = match self.budget.limit {
            Some(_) => self.cached()?,
            None => 0,
        };
        Ok(Usage {
            disk_total: bytes(disk.blocks()),
            disk_free: bytes(disk.blocks_available()).saturating_sub(unwritten),
            cached,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fetch_must_fit_both_the_limit_and_the_disk() {
        const GIB: u64 = 1 << 30;
        let usage = Usage { disk_total: 100 * GIB, disk_free: 30 * GIB, cached: 10 * GIB };
        let refusal = |limit: Option<&str>, keep_free: &str, gib: u64| {
            let budget = Budget {
                limit: limit.map(|text| text.parse().unwrap()),
                keep_free: keep_free.parse().unwrap(),
                per_namespace: None,
            };
            usage.admit(budget, gib * GIB, 1, Path::new("/c")).err().map(|error| error.message).unwrap_or_default()
        };
        assert_eq!(refusal(Some("15Gi"), "10%", 5), "");
        assert!(refusal(Some("15Gi"), "10%", 6).contains("6.0 GiB is needed, but the limit of /c leaves 5.0 GiB"));
        assert_eq!(refusal(None, "10%", 19), "");
        assert!(refusal(None, "10%", 21).contains("has 30.0 GiB free, and keeps 10.0 GiB free"));
    }
}
