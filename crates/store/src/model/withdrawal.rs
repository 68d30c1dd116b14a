//! Hides a revision's folder from new readers, as the first step of removing it.
//!
//! Until the second step, the folder comes back if the removal is cancelled, fails, or is cut short
//! by a crash.

use std::{fs::File, path::PathBuf};

use modelcache_manifest::Result;

use super::Published;
use crate::{
    Store,
    fs::{self, IoContext},
};

/// A hidden folder, which is restored when this is dropped. Its links stay, and lead nowhere.
pub struct Withdrawn {
    store: Store,
    published: Published,
    /// Keeps readers from locking the folder.
    _lock: File,
}

impl Withdrawn {
    /// Returns `None` if a reader has locked the folder. The caller holds the lock for publishing.
    pub(super) fn new(store: &Store, published: &Published) -> Result<Option<Self>> {
        let lock = File::open(&published.folder).context("open", &published.folder)?;
        if !fs::try_lock(&lock, &published.folder)? {
            return Ok(None);
        }
        let mut published = published.clone();
        // A damaged folder is hidden already, and keeps its name.
        if published.folder.ends_with(&published.revision) {
            let hidden = store
                .layout
                .withdrawn(&published.model, &published.revision);
            std::fs::rename(&published.folder, &hidden).context("withdraw", &published.folder)?;
            published.folder = hidden;
        }
        Ok(Some(Self {
            store: store.clone(),
            published,
            _lock: lock,
        }))
    }

    /// Restores the folders that a crash has left withdrawn. With nothing to restore it writes
    /// nothing, so it works on a read-only disk.
    pub fn restore_all(store: &Store) -> Result<()> {
        for published in store.models().published()? {
            if is_withdrawn(store, &published) {
                let _lock = store.lock("publish")?;
                restore(store, &published)?;
                tracing::info!(
                    model = %published.model,
                    revision = %published.revision,
                    "put back a withdrawn folder"
                );
            }
        }
        Ok(())
    }

    pub fn published(&self) -> &Published {
        &self.published
    }

    /// Takes the second step, after which the folder cannot come back. Returns its scratch path.
    pub(super) fn move_out(&self) -> Result<PathBuf> {
        self.store
            .model(&self.published.model)
            .move_out(&self.published)
    }
}

impl Drop for Withdrawn {
    fn drop(&mut self) {
        if let Err(error) = restore(&self.store, &self.published) {
            tracing::error!(model = %self.published.model, "a folder stays withdrawn: {error}");
        }
    }
}

fn is_withdrawn(store: &Store, published: &Published) -> bool {
    let hidden = store
        .layout
        .withdrawn(&published.model, &published.revision);
    published.folder == hidden && hidden.is_dir()
}

fn restore(store: &Store, published: &Published) -> Result<()> {
    if !is_withdrawn(store, published) {
        return Ok(());
    }
    let folder = store.layout.revision(&published.model, &published.revision);
    // The `flock` command leaves an empty file where it finds no folder.
    if folder.is_file() {
        fs::remove(&folder)?;
    }
    fs::rename_durably(&published.folder, &folder)
}
