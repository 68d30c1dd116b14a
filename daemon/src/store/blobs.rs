//! Whole files, named by their SHA-256, and the record of where each came from.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, Read},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::Path,
    time::{Duration, SystemTime},
};

use modelcache_manifest::{Checksum, Digest, Error, RelPath, Result};
use serde::{Deserialize, Serialize};

use super::{
    Store,
    disk::{self, Doing},
    try_lock,
};
use crate::{
    checksum::Checksummer,
    hashing::{FileHasher, PIECE_BYTES},
};

/// Every stored file is dated 2000-01-01, so one `stat` shows whether anything has written to it since.
const STAMP: Duration = Duration::from_secs(946_684_800);

/// The date of a file that was read and found wrong, a day earlier.
pub(super) const CONDEMNED: Duration = Duration::from_secs(946_598_400);

/// Who vouched for a file. It is kept under the fetch key, and lets a later fetch of that key be skipped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Provenance {
    pub sha256: Digest,
    pub size: u64,
    /// Without any secret.
    pub origin: String,
    pub path: RelPath,
    pub fetched_at: String,
    /// The origin's checksum that it has passed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<Checksum>,
}

impl Provenance {
    pub fn now(sha256: Digest, size: u64, origin: String, path: RelPath) -> Self {
        Self {
            sha256,
            size,
            origin,
            path,
            fetched_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            checksum: None,
        }
    }
}

/// The right to fetch one file. Other tasks and processes wait, and then find it stored.
pub struct Claim {
    pub(super) store: Store,
    pub(super) fetch_key: Digest,
    provenance: File,
}

pub(super) fn is_stamped(found: &Metadata) -> bool {
    found.modified().is_ok_and(|modified| modified == SystemTime::UNIX_EPOCH + STAMP)
}

pub(super) fn stamp(file: &File) -> std::io::Result<()> {
    file.set_permissions(Permissions::from_mode(0o444))?;
    file.set_modified(SystemTime::UNIX_EPOCH + STAMP)
}

/// Whether `path` has this content. Only a file with a changed date, as after a plain copy, is read to find out.
pub(super) fn is_intact(path: &Path, size: u64, sha256: Digest) -> bool {
    let Ok(found) = path.symlink_metadata() else { return false };
    if !found.is_file()
        || found.len() != size
        || found.modified().is_ok_and(|at| at == SystemTime::UNIX_EPOCH + CONDEMNED)
    {
        return false;
    }
    if is_stamped(&found) {
        return true;
    }
    let Ok(file) = File::open(path) else { return false };
    let matches = super::pieces::hash(&file, |_| ()).sha256 == sha256;
    if matches {
        // If this fails, the next check reads the file again.
        let _ = stamp(&file);
    }
    matches
}

impl Store {
    /// The stored file that this fetch key led to before, if it is still whole.
    pub fn held(&self, fetch_key: Digest) -> Option<Provenance> {
        self.led_to(fetch_key).filter(|held| is_intact(&self.layout.blob(held.sha256), held.size, held.sha256))
    }

    /// An empty or torn record is one that is still being written, or never was.
    pub fn led_to(&self, fetch_key: Digest) -> Option<Provenance> {
        serde_json::from_slice(&fs::read(self.layout.provenance(fetch_key)).ok()?).ok()
    }

    /// A file that was stored without that check is read for it.
    pub fn has_checksum(&self, held: &Provenance, stated: &Checksum) -> bool {
        if let Some(sha256) = stated.sha256() {
            return sha256 == held.sha256;
        }
        let computed = || Checksummer::like(stated).read_all(self.open_blob(held.sha256).ok()?).ok();
        held.checksum.as_ref() == Some(stated) || computed().as_ref() == Some(stated)
    }

    pub fn open_blob(&self, sha256: Digest) -> Result<File> {
        let path = self.layout.blob(sha256);
        File::open(&path).doing("open", &path)
    }

    /// Stores bytes that are on this node already, unless `key` has led to a stored file before.
    pub fn absorb(
        &self,
        key: Digest,
        size: Option<u64>,
        mut content: impl Read,
        (origin, path): (&str, &RelPath),
        unreadable: impl Fn(io::Error) -> Error,
    ) -> Result<Provenance> {
        let claim = loop {
            match self.try_claim(key)? {
                Some(claim) => break claim,
                None => std::thread::sleep(Duration::from_millis(50)),
            }
        };
        if let Some(held) = self.held(key) {
            return Ok(held);
        }
        let mut partial = claim.open(size, false)?;
        let mut hasher = FileHasher::default();
        let mut piece = Vec::with_capacity(size.unwrap_or(u64::MAX).min(PIECE_BYTES as u64) as usize);
        while content.by_ref().take(PIECE_BYTES as u64).read_to_end(&mut piece).map_err(&unreadable)? > 0 {
            partial.append(&piece, hasher.add(&piece))?;
            piece.clear();
        }
        if size.is_some_and(|size| size != partial.length()) {
            return Err(unreadable(io::Error::other("a file in it has another size than it says")));
        }
        let provenance = Provenance::now(hasher.finish().sha256, partial.length(), origin.into(), path.clone());
        partial.commit(&provenance).map(|()| provenance)
    }

    /// `None` while someone else has the claim.
    pub fn try_claim(&self, fetch_key: Digest) -> Result<Option<Claim>> {
        let path = self.layout.provenance(fetch_key);
        let provenance = disk::open(&path)?;
        // An eviction may have removed the file since it was opened, and its lock then keeps nobody out.
        let is_ours = try_lock(&provenance, &path)? && provenance.metadata().is_ok_and(|it| it.nlink() > 0);
        Ok(is_ours.then(|| Claim { store: self.clone(), fetch_key, provenance }))
    }
}

impl Claim {
    /// Needs no sync: it counts only while the blob that it names is there, and its loss costs one fetch.
    pub(super) fn record(&self, provenance: &Provenance) -> Result<()> {
        let path = self.store.layout.provenance(self.fetch_key);
        let content = serde_json::to_vec(provenance).doing("write", &path)?;
        self.provenance.set_len(0).and_then(|()| self.provenance.write_all_at(&content, 0)).doing("write", &path)
    }
}
