//! What the Hub endpoint keeps, in `endpoint/`.
//!
//! Its files are ordinary blobs. An entry in `files/` says that a blob counts against the
//! endpoint's budget, and when it was last used. `notes` has small files of JSON.
//!
//! Nothing here is synced. A blob that loses its entry is evicted as one of no model.

mod notes;

use std::{os::unix::fs::MetadataExt, path::PathBuf, time::SystemTime};

use modelcache_manifest::{Digest, FetchKey, RelPath, Result};
use serde::{Deserialize, Serialize};

pub use self::notes::Notes;
use crate::{
    Store,
    fs::{self, IoContext},
    layout,
};

#[derive(Clone, Copy)]
pub struct Endpoint<'a> {
    store: &'a Store,
}

/// Says what a file was first fetched as.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FileEntry {
    /// The repository, as `hf://owner/name` or `hf://datasets/owner/name`.
    pub source: String,
    pub commit: String,
    pub path: RelPath,
    pub size: u64,
    /// When its bytes were last found right.
    pub checked_at: SystemTime,
}

#[derive(Clone, Debug)]
pub struct EndpointFile {
    pub key: FetchKey,
    pub entry: FileEntry,
    pub last_used: SystemTime,
    /// It is `None` while the file is incomplete, and once it is gone or a model has it too.
    pub blob: Option<Digest>,
    /// The size of that blob, or else of the partial file.
    pub bytes: u64,
}

impl Store {
    pub fn endpoint(&self) -> Endpoint<'_> {
        Endpoint { store: self }
    }
}

impl<'a> Endpoint<'a> {
    /// The Hub's answers to requests without a token.
    pub fn answers(self) -> Notes<'a> {
        Notes::new(self.store, "answers")
    }

    /// The files of which callers were sent wrong bytes.
    pub fn incidents(self) -> Notes<'a> {
        Notes::new(self.store, "incidents")
    }

    /// The policies that the endpoint enforces while no control plane can be asked.
    pub fn policies(self) -> Notes<'a> {
        Notes::new(self.store, "policies")
    }

    fn folder(&self) -> PathBuf {
        self.store.layout.endpoint().join("files")
    }

    fn entry_path(&self, key: FetchKey) -> PathBuf {
        self.folder().join(key.to_string())
    }

    pub fn record(&self, key: FetchKey, entry: &FileEntry, last_used: SystemTime) -> Result<()> {
        fs::create_folders(&self.folder())?;
        self.store
            .write_unsynced(&self.entry_path(key), entry, last_used)
    }

    /// It does nothing for a file that has no entry, such as one of a model.
    pub fn note_use(&self, key: FetchKey) {
        let _ = fs::set_date(&self.entry_path(key), SystemTime::now());
    }

    /// Notes that the file's bytes have just been found right.
    pub fn note_check(&self, key: FetchKey) -> Result<()> {
        let Some(mut file) = self.describe(key)? else {
            return Ok(());
        };
        file.entry.checked_at = SystemTime::now();
        self.record(key, &file.entry, file.last_used)
    }

    /// Removes a file's entry alone.
    pub fn forget(&self, key: FetchKey) -> Result<()> {
        fs::remove(&self.entry_path(key))
    }

    /// They are sorted by their last use, the oldest first.
    pub fn files(&self) -> Result<Vec<EndpointFile>> {
        let mut files = Vec::new();
        for key in layout::names_in(&self.folder())? {
            files.extend(self.describe(key)?);
        }
        files.sort_by_key(|file| file.last_used);
        Ok(files)
    }

    fn describe(&self, key: FetchKey) -> Result<Option<EndpointFile>> {
        let path = self.entry_path(key);
        let Some(entry) = fs::read_json::<FileEntry>(&path)? else {
            let _ = fs::remove(&path);
            return Ok(None);
        };
        let Some(found) = fs::metadata(&path)? else {
            return Ok(None);
        };
        // The partial file is measured first, so that a commit in between cannot hide the file.
        let partial_bytes = fs::length(&self.store.layout.partial(key));
        let blob = self.unshared_blob(key)?;
        Ok(Some(EndpointFile {
            key,
            last_used: found.modified().context("read", &path)?,
            bytes: blob.map_or(partial_bytes, |_| entry.size),
            blob,
            entry,
        }))
    }

    fn unshared_blob(&self, key: FetchKey) -> Result<Option<Digest>> {
        let Some(provenance) = self.store.blobs().provenance(key) else {
            return Ok(None);
        };
        let found = fs::metadata(&self.store.layout.blob(provenance.sha256))?;
        let is_unshared = found.is_some_and(|found| found.nlink() == 1);
        Ok(is_unshared.then_some(provenance.sha256))
    }

    /// Removes a file's entry, with its bytes unless a model has them. Returns false, and keeps the
    /// entry, if the file is leased.
    pub fn remove(&self, key: FetchKey) -> Result<bool> {
        let blobs = self.store.blobs();
        if !blobs.remove_partial(key)? {
            return Ok(false);
        }
        if let Some(provenance) = blobs.provenance(key)
            && !blobs.remove_unless_linked(provenance.sha256)?
        {
            return Ok(false);
        }
        blobs.remove_provenance_if_stale([key])?;
        self.forget(key)?;
        Ok(true)
    }
}
