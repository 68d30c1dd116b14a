//! Hides a revision's folder from new readers, as the first step of removing it. Until the second, it can come back:
//! when the removal is called off or fails, and after a crash.

use std::{
    fs::{self, File},
    path::PathBuf,
};

use modelcache_manifest::Result;

use super::{
    Published, Store,
    disk::{self, Doing},
    try_lock,
};

/// Puts the folder back when it is dropped. Its links stay meanwhile, and lead nowhere.
pub struct Withdrawn {
    store: Store,
    published: Published,
    /// Keeps readers from locking the folder.
    _lock: File,
}

impl Withdrawn {
    /// `None` if a reader has locked the folder. The caller holds the lock for publishing.
    pub(super) fn new(store: &Store, published: &Published) -> Result<Option<Self>> {
        let lock = File::open(&published.folder).doing("open", &published.folder)?;
        if !try_lock(&lock, &published.folder)? {
            return Ok(None);
        }
        let mut published = published.clone();
        // A damaged folder is hidden already.
        if published.folder.ends_with(&published.revision) {
            let hidden = store.layout.withdrawn(&published.shelf, &published.revision);
            fs::rename(&published.folder, &hidden).doing("withdraw", &published.folder)?;
            published.folder = hidden;
        }
        Ok(Some(Self { store: store.clone(), published, _lock: lock }))
    }

    pub fn published(&self) -> &Published {
        &self.published
    }

    /// After this it cannot come back. Returns where it is now.
    pub(super) fn take_off_shelf(&self) -> Result<PathBuf> {
        self.store.take_off_shelf(&self.published)
    }
}

impl Drop for Withdrawn {
    fn drop(&mut self) {
        if let Err(error) = self.store.put_back(&self.published) {
            tracing::error!(model = %self.published.shelf, "a folder stays withdrawn: {error}");
        }
    }
}

impl Store {
    /// Puts back what a crash has left withdrawn. With nothing to do it writes nothing, as a read-only disk needs.
    pub fn restore_withdrawn(&self) -> Result<()> {
        for published in self.published()?.iter().filter(|it| self.is_withdrawn(it)) {
            let _lock = self.lock("publish")?;
            self.put_back(published)?;
            tracing::info!(model = %published.shelf, revision = %published.revision, "put back a withdrawn folder");
        }
        Ok(())
    }

    fn is_withdrawn(&self, published: &Published) -> bool {
        published.folder == self.layout.withdrawn(&published.shelf, &published.revision) && published.folder.is_dir()
    }

    fn put_back(&self, published: &Published) -> Result<()> {
        if !self.is_withdrawn(published) {
            return Ok(());
        }
        let folder = self.layout.shelf(&published.shelf).join(&published.revision);
        // `flock` leaves an empty file where it finds no folder.
        if folder.is_file() {
            disk::remove(&folder)?;
        }
        disk::rename_durably(&published.folder, &folder)
    }
}
