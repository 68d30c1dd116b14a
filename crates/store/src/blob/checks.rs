//! Reads stored blobs to find damage, and puts back what a blob has lost.
//!
//! Only bytes that were read and found wrong are damage. A failure to read is an error.

use std::{fs::File, io, os::unix::fs::MetadataExt, path::Path};

use modelcache_manifest::{Digest, FetchKey, Result};

use super::{Blob, Blobs, Effort, Lease, Provenance, hash_with_table, stamp, verify};
use crate::{
    fs::{self, IoContext},
    hash::{Midstate, PIECE_BYTES},
};

impl Blobs<'_> {
    /// Reads a stored blob before it goes into a new revision, unless it has been hashed for that
    /// revision already. Returns false if the blob is gone afterwards, and must be fetched again.
    pub fn recheck(&self, blob: Blob, lease: &Lease) -> Result<bool> {
        if lease.acquired.has_verified(blob.sha256) {
            return Ok(true);
        }
        let path = self.store.layout.blob(blob.sha256);
        let is_right = match self.read_and_compare(blob.sha256, Effort::all_cores()) {
            // Only the name goes. The revisions that link to the file are left to their scrub.
            Err(error) if fs::is_media_error(&error) => {
                self.store.usage.track(&path, || fs::remove(&path))?;
                false
            }
            verdict => self.act_on(verdict.context("read", &path)?, blob.sha256)?,
        };
        if is_right {
            lease.acquired.note_verified(blob.sha256);
        }
        Ok(is_right)
    }

    /// Whether the stored blob may stand in for a file that has just been verified.
    pub(super) fn can_share(&self, blob: Blob, lease: &Lease) -> bool {
        self.is_intact(blob) && self.recheck(blob, lease).unwrap_or(false)
    }

    /// Reads all of a blob, and returns whether it is right. A corrupt one is quarantined.
    pub fn scrub(&self, sha256: Digest) -> Result<bool> {
        let verdict = self.read_and_compare(sha256, Effort::ONE_THREAD);
        self.act_on(
            verdict.context("read", &self.store.layout.blob(sha256))?,
            sha256,
        )
    }

    fn read_and_compare(&self, sha256: Digest, effort: Effort) -> io::Result<Verdict> {
        let Some(file) = fs::absent_is_none(File::open(self.store.layout.blob(sha256)))? else {
            return Ok(Verdict::Missing);
        };
        if self.verify(&file, sha256, effort)? {
            Ok(Verdict::Right)
        } else {
            Ok(Verdict::Wrong {
                inode: file.metadata()?.ino(),
            })
        }
    }

    /// Returns whether the blob is right.
    fn act_on(&self, verdict: Verdict, sha256: Digest) -> Result<bool> {
        if let Verdict::Wrong { inode } = verdict {
            self.quarantine(&self.store.layout.blob(sha256), sha256, Some(inode))?;
        }
        Ok(verdict == Verdict::Right)
    }

    /// Reads all of `file`, whatever its date, and compares it with the digest. If the file is
    /// right and its piece table is wrong, the table is rewritten.
    pub(crate) fn verify(&self, file: &File, sha256: Digest, effort: Effort) -> io::Result<bool> {
        let table_path = self.store.layout.table(sha256);
        let table = std::fs::read(&table_path).unwrap_or_default();
        if verify::matches_table(file, sha256, &table, effort) {
            return Ok(true);
        }

        let (found, table) = hash_with_table(file, effort)?;
        if found.sha256 != sha256 {
            return Ok(false);
        }
        let rewrite = || {
            let _activity = self.store.begin()?;
            fs::replace(&table_path, &table, &self.store.layout.scratch())
        };
        if let Err(error) = rewrite() {
            tracing::warn!("a damaged piece table stays: {error}");
        }
        Ok(true)
    }

    /// Marks the file at `path` as corrupt, and removes the blob if it is the same file. Only the
    /// file with this inode is touched, since a repair may have replaced it meanwhile.
    pub(crate) fn quarantine(&self, path: &Path, sha256: Digest, inode: Option<u64>) -> Result<()> {
        let has_inode = |path: &Path| {
            path.symlink_metadata()
                .is_ok_and(|found| Some(found.ino()) == inode)
        };
        if has_inode(path) {
            stamp::mark_corrupt(path)?;
        }
        let blob = self.store.layout.blob(sha256);
        if has_inode(&blob) {
            self.store.usage.track(&blob, || fs::remove(&blob))?;
        }
        Ok(())
    }

    /// Whether the blob has its name. It costs one `stat`.
    pub fn exists(&self, sha256: Digest) -> bool {
        self.store.layout.blob(sha256).exists()
    }

    /// Gives a missing blob its name back, from a revision's link to it. Returns whether it did.
    pub(crate) fn restore_from(&self, file: &Path, blob: Blob) -> Result<bool> {
        if self.exists(blob.sha256) || !stamp::is_intact(file, blob)? {
            return Ok(false);
        }
        let _activity = self.store.begin()?;
        let scratch = self.store.layout.scratch();
        std::fs::hard_link(file, &scratch).context("link", file)?;
        self.rename_into_place(&scratch, blob.sha256)?;
        // A rename onto another name of the same file does nothing.
        fs::remove(&scratch)?;
        Ok(true)
    }

    /// Rebuilds a piece table that has the wrong length, and returns whether it did. A scrub checks
    /// its content.
    pub(crate) fn restore_table(&self, blob: Blob) -> Result<bool> {
        let table_bytes = blob.size / PIECE_BYTES as u64 * Midstate::BYTES as u64;
        let has_table =
            || table_bytes == 0 || fs::length(&self.store.layout.table(blob.sha256)) == table_bytes;
        if has_table() || !self.exists(blob.sha256) {
            return Ok(false);
        }

        // The blob is read only if the disk can take the table.
        let activity = self.store.begin()?;
        let trial = self.store.layout.scratch();
        let written = std::fs::write(&trial, vec![0; table_bytes as usize]);
        fs::remove(&trial)?;
        written.context("write", &trial)?;
        drop(activity);

        Ok(self.scrub(blob.sha256)? && has_table())
    }

    /// Writes the provenance of a key that has none. Returns whether it did.
    pub(crate) fn restore_provenance(
        &self,
        key: FetchKey,
        provenance: impl FnOnce() -> Provenance,
    ) -> Result<bool> {
        if self.provenance(key).is_some() {
            return Ok(false);
        }
        let Some(lock) = self.try_lock(key)? else {
            return Ok(false);
        };
        lock.record(&provenance())?;
        Ok(true)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Right,
    Missing,
    Wrong { inode: u64 },
}
