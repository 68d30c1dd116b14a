//! Removes blobs, partial files and provenances. None of that needs free space or a free inode.

use std::{fs::File, os::unix::fs::MetadataExt, path::Path};

use modelcache_manifest::{Digest, FetchKey, Reason, Result};

use super::{Acquired, Blobs};
use crate::{fs, layout};

impl Blobs<'_> {
    /// Removes a blob and its table. Returns false, and removes nothing, if the blob is leased.
    pub(crate) fn remove(&self, sha256: Digest) -> Result<bool> {
        self.remove_if(sha256, |_| true)
    }

    /// Like [`Self::remove`], but leaves a blob that a model's folder links to.
    pub(crate) fn remove_unless_linked(&self, sha256: Digest) -> Result<bool> {
        self.remove_if(sha256, |path| {
            path.metadata().is_ok_and(|found| found.nlink() == 1)
        })
    }

    fn remove_if(&self, sha256: Digest, may_go: impl FnOnce(&Path) -> bool) -> Result<bool> {
        let path = self.store.layout.blob(sha256);
        // A large file's blocks are freed when it is closed, so that happens outside the locks.
        let _open = File::open(&path);
        self.store.usage.track(&path, || {
            self.store.leases.unless_blob_is_leased(sha256, || {
                if !may_go(&path) {
                    return Ok(());
                }
                fs::remove(&self.store.layout.table(sha256))?;
                fs::remove(&path)
            })
        })
    }

    /// Removes a partial file. Returns false, and removes nothing, if it is leased or being
    /// written.
    pub(crate) fn remove_partial(&self, key: FetchKey) -> Result<bool> {
        if self.store.leases.has_key(key) {
            return Ok(false);
        }
        self.unless_locked(key, || {
            fs::remove(&self.store.layout.partial_table(key))?;
            fs::remove(&self.store.layout.partial(key))
        })
    }

    /// Changes a key's partial file, unless someone is downloading it. Returns whether it did. The
    /// lock's file is not left behind, unless it has a provenance or a partial file.
    pub(crate) fn unless_locked(
        &self,
        key: FetchKey,
        change: impl FnOnce() -> Result<()>,
    ) -> Result<bool> {
        let lock_file = self.store.layout.provenance(key);
        let _lock = match self.try_lock(key) {
            Ok(Some(lock)) => Some(lock),
            Ok(None) => return Ok(false),
            // Nobody holds a lock whose file cannot be created.
            Err(error) if error.reason == Reason::NoSpace && !lock_file.exists() => None,
            Err(error) => return Err(error),
        };
        change()?;
        if fs::length(&lock_file) == 0 && !self.store.layout.partial(key).exists() {
            fs::remove(&lock_file)?;
        }
        Ok(true)
    }

    /// Removes what was stored for a revision that has been refused, as far as nothing else has
    /// come to use it. The revision's own leases must have ended.
    pub fn discard(
        &self,
        acquired: &Acquired,
        partials: impl IntoIterator<Item = FetchKey>,
    ) -> Result<()> {
        let acquired = acquired.take();
        let leased = self.leased();
        // An archive that was unpacked has no link, so only a record shows that it is used.
        let mut sealed = std::collections::HashSet::new();
        for (_, record) in self.store.models().records()? {
            sealed.extend(record.seal.files.iter().map(|file| file.sha256));
        }
        for sha256 in acquired
            .stored
            .into_iter()
            .filter(|sha256| !sealed.contains(sha256))
        {
            let found = fs::metadata(&self.store.layout.blob(sha256))?;
            if found.is_some_and(|found| found.nlink() == 1) && !leased.blobs.contains(&sha256) {
                self.remove(sha256)?;
            }
        }
        for key in partials {
            self.remove_partial(key)?;
        }
        self.remove_provenance_if_stale(acquired.keys)
    }

    /// Removes the provenance of each key that is not leased, and has neither blob nor partial
    /// file.
    pub(crate) fn remove_stale_provenance(&self) -> Result<()> {
        self.remove_provenance_if_stale(layout::names_in(&self.store.layout.provenances())?)
    }

    pub(crate) fn remove_provenance_if_stale(
        &self,
        keys: impl IntoIterator<Item = FetchKey>,
    ) -> Result<()> {
        let layout = &self.store.layout;
        for key in keys {
            let has_blob = || {
                self.provenance(key)
                    .is_some_and(|found| self.exists(found.sha256))
            };
            let is_stale =
                || !self.store.leases.has_key(key) && !layout.partial(key).exists() && !has_blob();
            // The second check is under the lock, since a download may have ended meanwhile.
            if is_stale()
                && let Some(_lock) = self.try_lock(key)?
                && is_stale()
            {
                fs::remove(&layout.provenance(key))?;
            }
        }
        self.store.bookkeeping.invalidate();
        Ok(())
    }
}
