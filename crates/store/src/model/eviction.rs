//! Removes revisions and blobs. What to remove is decided in the daemon's `gc::plan`.
//!
//! The folder goes first, then the record, then the blobs. So whatever a crash leaves is either a
//! complete revision, or blobs that the next eviction finds unreferenced.

use std::fs::File;

use modelcache_manifest::{Digest, Error, FetchKey, Reason, Result};

use super::{Published, StoredRevision, Withdrawn};
use crate::{Activity, DaemonLock, Store, fs};

/// The right to remove. While it lives, nothing is reserved or published.
pub struct Eviction<'a> {
    store: &'a Store,
    _activity: Activity,
    _space_lock: File,
    _publish_lock: File,
    _daemon_lock: Option<DaemonLock>,
}

/// The files that an eviction had to leave, since they are leased or being downloaded.
#[derive(Debug, Default)]
pub struct KeptFiles {
    pub blobs: Vec<Digest>,
    pub partials: Vec<FetchKey>,
}

impl<'a> Eviction<'a> {
    /// Begins an eviction in the daemon, whose leases say what it is downloading.
    pub fn begin(store: &'a Store) -> Result<Self> {
        Withdrawn::restore_all(store)?;
        Ok(Self {
            store,
            _activity: store.begin()?,
            _space_lock: store.lock("space")?,
            _publish_lock: store.lock("publish")?,
            _daemon_lock: None,
        })
    }

    /// Begins an eviction in another process. It fails beside a daemon or a pull, since it cannot
    /// see their leases.
    pub fn begin_offline(store: &'a Store) -> Result<Self> {
        let daemon_lock = store.lock_for_daemon("a gc").map_err(|error| {
            let message = format!("{error}; to go through a daemon, give --control-plane");
            Error::new(error.reason, message)
        })?;
        let activity = store.layout.lock("activity");
        if !fs::try_lock(&fs::open(&activity)?, &activity)? {
            let message = "a pull is using the cache folder; try again when it has ended";
            return Err(Error::new(Reason::CacheUnusable, message));
        }
        Ok(Self {
            _daemon_lock: Some(daemon_lock),
            ..Self::begin(store)?
        })
    }

    /// Hides these folders. It skips those that a reader has locked, or that cannot be moved.
    pub fn withdraw<'b>(&self, folders: impl IntoIterator<Item = &'b Published>) -> Vec<Withdrawn> {
        let mut withdrawn = Vec::new();
        for published in folders {
            match Withdrawn::new(self.store, published) {
                Ok(folder) => withdrawn.extend(folder),
                Err(error) => tracing::warn!(model = %published.model, "{error}"),
            }
        }
        withdrawn
    }

    /// Removes a revision's folder. Its blobs and its record stay, so it can be published again
    /// without a download.
    pub fn unpublish(&self, folder: Withdrawn) -> Result<()> {
        fs::remove(&folder.move_out()?)
    }

    /// Removes a revision's record, and its folder if it has one. Its blobs stay.
    pub fn remove_revision(
        &self,
        stored: &StoredRevision,
        folder: Option<Withdrawn>,
    ) -> Result<()> {
        let layout = &self.store.layout;
        let StoredRevision { model, name, .. } = stored;
        let scratch = folder.as_ref().map(Withdrawn::move_out).transpose()?;
        self.store.model(model).remove_notice(name)?;
        fs::remove(&layout.scrubbed(model, name))?;
        fs::remove(&layout.pin(model, name))?;
        fs::remove(&layout.record(model, name))?;
        self.store.bookkeeping.invalidate();
        if stored.revision.is_some() {
            fs::sync_folder(&layout.records_of(model))?;
        }
        if let Some(scratch) = scratch {
            fs::remove(&scratch)?;
        }
        Ok(())
    }

    /// Removes blobs and partial files, and returns those that stay. Leases are checked again
    /// here, since one may have been taken after the plan was made.
    pub fn remove_files(&self, blobs: &[Digest], partials: &[FetchKey]) -> Result<KeptFiles> {
        let mut kept = KeptFiles::default();
        for &blob in blobs {
            if !self.store.blobs().remove(blob)? {
                kept.blobs.push(blob);
            }
        }
        for &key in partials {
            if !self.store.blobs().remove_partial(key)? {
                kept.partials.push(key);
            }
        }
        self.store.blobs().remove_stale_provenance()?;
        Ok(kept)
    }
}
