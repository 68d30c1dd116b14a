//! Blobs: complete files, named by their SHA-256. Nothing here knows of models.
//!
//! A file that is still to be downloaded has no digest yet, so it goes by its *fetch key*. The
//! holder of the key's [`FetchLock`] writes it as a [`Partial`], and commits that as a [`Blob`].
//! The commit records a [`Provenance`], which leads from the key to the blob from then on. A
//! [`Lease`] keeps a partial file or a blob from eviction until a model's folder links to it.

mod adopt;
mod checks;
mod fetch_lock;
mod lease;
mod partial;
mod partial_data;
mod pieces;
mod removal;
pub(crate) mod stamp;
#[cfg(test)]
mod tests;
mod usage;
mod verify;
mod write_back;

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
    time::Duration,
};

use modelcache_manifest::{Checksum, Digest, Error, FetchKey, RelPath, Result};

pub use self::{
    fetch_lock::{FetchLock, Provenance},
    lease::{Acquired, Lease, Leased},
    partial::Partial,
    partial_data::PartialData,
    pieces::{OpenBlob, Piece, PieceFiles, SalvageSource},
    verify::{Effort, PieceRun},
};
pub(crate) use self::{
    lease::Leases, usage::BlobUsage, verify::hash_with_table, write_back::WriteBack,
};
use crate::{
    Store,
    fs::{self, IoContext},
    hash::{Checksummer, FileHasher, PIECE_BYTES},
};

/// An import tries a fetch lock this often while someone else holds it.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blob {
    pub sha256: Digest,
    pub size: u64,
}

/// What is known of a file's content, beyond its fetch key.
#[derive(Clone, Debug, Default)]
pub struct Expected {
    /// The digest that another node has sealed.
    pub sha256: Option<Digest>,
    /// The origin's checksum. It is ignored beside `sha256`, whose bytes have passed it already.
    pub checksum: Option<Checksum>,
}

/// Describes bytes that are on this node already, such as an entry of an archive.
pub struct Import<'a> {
    pub key: FetchKey,
    pub size: Option<u64>,
    /// The origin and the path to record as the provenance.
    pub origin: &'a str,
    pub path: &'a RelPath,
    /// Describes a failure to read the bytes.
    pub read_error: &'a dyn Fn(io::Error) -> Error,
}

/// The blobs of one store.
#[derive(Clone, Copy)]
pub struct Blobs<'a> {
    store: &'a Store,
}

impl<'a> Blobs<'a> {
    pub(crate) fn new(store: &'a Store) -> Self {
        Self { store }
    }

    /// Starts a lease that holds nothing yet.
    pub fn lease(&self) -> Lease {
        self.lease_with(Arc::default())
    }

    /// Like [`Self::lease`], for a further attempt at the same revision.
    pub fn lease_with(&self, acquired: Arc<Acquired>) -> Lease {
        Lease::new(self.store.leases.clone(), acquired)
    }

    /// All that this process's leases hold now. That includes the blob that a leased key leads to,
    /// which another download may have stored in the meantime.
    pub fn leased(&self) -> Leased {
        let mut leased = self.store.leases.snapshot();
        let provenances = leased.keys.iter().filter_map(|key| self.provenance(*key));
        leased
            .blobs
            .extend(provenances.map(|provenance| provenance.sha256));
        leased
    }

    /// Returns `None` while another thread or process holds the lock.
    pub fn try_lock(&self, key: FetchKey) -> Result<Option<FetchLock>> {
        FetchLock::try_new(self.store, key)
    }

    /// What the key was last downloaded as. The blob itself may be gone.
    pub fn provenance(&self, key: FetchKey) -> Option<Provenance> {
        // An empty or torn record is one that is still being written, or never was.
        let content = std::fs::read(self.store.layout.provenance(key)).ok()?;
        serde_json::from_slice(&content).ok()
    }

    /// Whether the key leads to an intact blob. Nothing keeps that blob from eviction.
    pub fn contains(&self, key: FetchKey) -> bool {
        self.stored(key).is_some()
    }

    /// The intact blob that the key leads to. Nothing keeps it from eviction.
    pub fn stored(&self, key: FetchKey) -> Option<Blob> {
        let blob = self.provenance(key)?.blob();
        self.is_intact(blob).then_some(blob)
    }

    /// Whether a download of this process has the key, or is waiting to publish it.
    pub fn is_leased(&self, key: FetchKey) -> bool {
        self.store.leases.has_key(key)
    }

    /// Finds the intact blob that the key leads to, if it is as expected, and adds it to the lease.
    /// It is not read, so [`Self::recheck`] must pass before it is published.
    pub fn find(&self, key: FetchKey, expected: &Expected, lease: &Lease) -> Option<Blob> {
        let provenance = self.provenance(key)?;
        let blob = provenance.blob();

        // The blob is leased before it is checked, so that no eviction can come between the two.
        let candidate = self.lease();
        candidate.hold_blob(blob.sha256);
        if !self.is_intact(blob) || !self.is_as_expected(&provenance, expected) {
            return None;
        }
        lease.merge(candidate);
        Some(blob)
    }

    /// A blob that cannot be checked counts as absent, which costs only its download.
    fn is_intact(&self, blob: Blob) -> bool {
        stamp::is_intact(&self.store.layout.blob(blob.sha256), blob).unwrap_or(false)
    }

    fn is_as_expected(&self, provenance: &Provenance, expected: &Expected) -> bool {
        if let Some(sha256) = expected.sha256 {
            return sha256 == provenance.sha256;
        }
        let Some(stated) = &expected.checksum else {
            return true;
        };
        if let Some(sha256) = stated.sha256() {
            return sha256 == provenance.sha256;
        }
        if provenance.checksum.as_ref() == Some(stated) {
            return true;
        }

        // The blob was stored without this checksum, so it is read to compute it.
        let Ok(file) = self.open(provenance.sha256) else {
            return false;
        };
        Checksummer::like(stated)
            .read_all(file)
            .is_ok_and(|computed| computed == *stated)
    }

    pub fn path(&self, sha256: Digest) -> std::path::PathBuf {
        self.store.layout.blob(sha256)
    }

    pub fn open(&self, sha256: Digest) -> Result<File> {
        let path = self.store.layout.blob(sha256);
        File::open(&path).context("open", &path)
    }

    pub fn pieces(&self, sha256: Digest) -> PieceFiles {
        PieceFiles {
            data: self.store.layout.blob(sha256),
            table: self.store.layout.table(sha256),
        }
    }

    /// Stores `content`, unless its key leads to a blob already. The blob is added to the lease.
    pub fn import(&self, import: Import, content: impl Read, lease: &Lease) -> Result<Blob> {
        lease.hold_key(import.key);
        let lock = self.wait_for_lock(import.key)?;
        if let Some(blob) = self.find(import.key, &Expected::default(), lease)
            && self.recheck(blob, lease)?
        {
            return Ok(blob);
        }

        let key = import.key;
        let outcome = self.write(lock, import, content, lease);
        if outcome.is_err() {
            let _ = self.store.space().release([key]);
        }
        outcome
    }

    fn wait_for_lock(&self, key: FetchKey) -> Result<FetchLock> {
        loop {
            match self.try_lock(key)? {
                Some(lock) => return Ok(lock),
                None => std::thread::sleep(LOCK_POLL_INTERVAL),
            }
        }
    }

    fn write(
        &self,
        lock: FetchLock,
        import: Import,
        content: impl Read,
        lease: &Lease,
    ) -> Result<Blob> {
        let (partial, blob) = Self::fill(lock, &import, content)?;
        let provenance = Provenance::now(blob, import.origin.into(), import.path.clone());
        partial.commit(&provenance, lease)?;
        Ok(blob)
    }

    /// Writes and hashes a partial file, which is still to be committed.
    fn fill(lock: FetchLock, import: &Import, mut content: impl Read) -> Result<(Partial, Blob)> {
        let mut partial = Partial::open(lock, import.size, false)?;
        let mut hasher = FileHasher::default();
        let capacity = import.size.unwrap_or(u64::MAX).min(PIECE_BYTES as u64);
        let mut piece = Vec::with_capacity(capacity as usize);
        loop {
            piece.clear();
            let read = content
                .by_ref()
                .take(PIECE_BYTES as u64)
                .read_to_end(&mut piece);
            if read.map_err(import.read_error)? == 0 {
                break;
            }
            partial.append(&piece, hasher.add(&piece))?;
        }
        if import.size.is_some_and(|size| size != partial.length()) {
            let cause = io::Error::other("a file in it has another size than it says");
            return Err((import.read_error)(cause));
        }

        let blob = Blob {
            sha256: hasher.finish().sha256,
            size: partial.length(),
        };
        Ok((partial, blob))
    }

    /// Stores a file on the same disk by a hard link. The caller has computed its digest and table.
    pub(crate) fn link(&self, file: &Path, blob: Blob, table: &[u8], lease: &Lease) -> Result<()> {
        let layout = &self.store.layout;
        lease.hold_blob(blob.sha256);
        if self.can_share(blob, lease) {
            return Ok(());
        }
        if !table.is_empty() {
            fs::replace(&layout.table(blob.sha256), table, &layout.scratch())?;
        }
        stamp::apply_and_sync(file).context("sync", file)?;

        let scratch = layout.scratch();
        std::fs::hard_link(file, &scratch).context("write", &layout.blob(blob.sha256))?;
        self.rename_into_place(&scratch, blob.sha256)?;
        lease.acquired.note_stored(blob.sha256);
        Ok(())
    }

    /// Gives a verified and synced file its name as a blob.
    fn rename_into_place(&self, file: &Path, sha256: Digest) -> Result<()> {
        let path = self.store.layout.blob(sha256);
        self.store.usage.track(&path, || {
            std::fs::rename(file, &path).context("write", &path)
        })
    }
}
