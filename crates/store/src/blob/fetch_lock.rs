//! The file `origins/<key>`. It is both the lock on a fetch key and the record of its download.

use std::{
    fs::File,
    os::unix::fs::{FileExt, MetadataExt},
    time::SystemTime,
};

use modelcache_manifest::{Checksum, Digest, FetchKey, RelPath, Result};
use serde::{Deserialize, Serialize};

use super::Blob;
use crate::{
    Store,
    fs::{self, IoContext},
    space::Footprint,
};

/// Which blob a fetch key led to, and where it came from. It lets a later download be skipped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Provenance {
    pub sha256: Digest,
    pub size: u64,
    /// The origin's address, without any secret.
    pub origin: String,
    pub path: RelPath,
    pub fetched_at: String,
    /// The origin's checksum that the blob has passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<Checksum>,
}

impl Provenance {
    pub fn now(blob: Blob, origin: String, path: RelPath) -> Self {
        Self {
            sha256: blob.sha256,
            size: blob.size,
            origin,
            path,
            fetched_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            checksum: None,
        }
    }

    pub fn blob(&self) -> Blob {
        Blob {
            sha256: self.sha256,
            size: self.size,
        }
    }
}

/// The right to download one file. Other threads and processes wait, and then find it stored.
pub struct FetchLock {
    pub(super) store: Store,
    pub(super) key: FetchKey,
    file: File,
}

impl FetchLock {
    pub(super) fn try_new(store: &Store, key: FetchKey) -> Result<Option<Self>> {
        let path = store.layout.provenance(key);
        let file = fs::open(&path)?;
        if !fs::try_lock(&file, &path)? {
            return Ok(None);
        }
        // An eviction may have removed the file since it was opened. Its lock then excludes nobody.
        if !file.metadata().is_ok_and(|found| found.nlink() > 0) {
            return Ok(None);
        }
        Ok(Some(Self {
            store: store.clone(),
            key,
            file,
        }))
    }

    /// Writes the provenance, without a sync. It counts only while the blob that it names exists,
    /// and its loss costs one download.
    pub(crate) fn record(&self, provenance: &Provenance) -> Result<()> {
        let path = self.store.layout.provenance(self.key);
        let content = serde_json::to_vec(provenance).context("write", &path)?;
        if fs::length(&path) == 0 {
            self.store.bookkeeping.add(Footprint::of_file(0));
        }
        self.file.set_len(0).context("write", &path)?;
        self.file.write_all_at(&content, 0).context("write", &path)
    }
}
