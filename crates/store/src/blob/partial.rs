//! A file that is being downloaded: its pieces so far, and their piece table.

use std::{collections::BTreeMap, fs::File, os::unix::fs::FileExt, time::Duration};

use modelcache_manifest::{Error, Reason, Result};

use super::{FetchLock, Lease, PieceFiles, Provenance};
use crate::{
    fs::{self, IoContext},
    hash::{FileHasher, Midstate, PIECE_BYTES},
    space::Reservation,
};

/// A partial file that nobody resumes is removed after this long. Nobody may ever ask for its key
/// again, as when a signed URL was replaced.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
const WRITE_BACK_EVERY: u64 = 8 << 20;
const MAX_DIRTY_BYTES: u64 = 32 << 20;

/// Pieces may be written in any order. Only those before the first gap can be read or resumed.
pub struct Partial {
    lock: FetchLock,
    files: PieceFiles,
    data: File,
    /// It is created with the first full piece, so a small file never has one.
    table: Option<File>,
    /// The bytes before the first gap.
    length: u64,
    /// The start and the end of each piece that was written beyond the first gap.
    beyond_gap: BTreeMap<u64, u64>,
    reserved: u64,
    attempt: u64,
}

impl Partial {
    /// Opens the key's partial file, and reserves `size` bytes for it. It counts as empty until it
    /// is resumed.
    ///
    /// If it is not `resumable`, its table is a scratch file, so no later download finds its bytes.
    pub fn open(lock: FetchLock, size: Option<u64>, resumable: bool) -> Result<Self> {
        let layout = &lock.store.layout;
        let files = PieceFiles {
            data: layout.partial(lock.key),
            table: if resumable {
                layout.partial_table(lock.key)
            } else {
                layout.scratch()
            },
        };
        let data = fs::open(&files.data)?;
        let table = if files.table.exists() {
            Some(fs::open(&files.table)?)
        } else {
            None
        };
        let mut partial = Self {
            reserved: data.metadata().context("read", &files.data)?.len(),
            lock,
            files,
            data,
            table,
            length: 0,
            beyond_gap: BTreeMap::new(),
            attempt: fastrand::u64(..),
        };
        partial.reserve(size.unwrap_or(0))?;
        Ok(partial)
    }

    /// Gives back the space of a key's partial file that holds no resumable bytes.
    pub(crate) fn trim(lock: FetchLock) -> Result<()> {
        let data = lock.store.layout.partial(lock.key);
        let table = lock.store.layout.partial_table(lock.key);
        let recorded = fs::length(&table) / Midstate::BYTES as u64 * PIECE_BYTES as u64;
        let kept = recorded.min(fs::length(&data));
        let written_at = table.metadata().and_then(|found| found.modified());
        let is_abandoned = written_at.is_ok_and(|at| at.elapsed().is_ok_and(|ago| ago > KEPT_FOR));

        if kept > 0 && !is_abandoned {
            return fs::open(&data)?.set_len(kept).context("trim", &data);
        }
        fs::remove(&table)?;
        fs::remove(&data)
    }

    /// The number of bytes before the first gap.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// A random number that changes whenever the file is started again.
    pub fn attempt(&self) -> u64 {
        self.attempt
    }

    pub fn files(&self) -> PieceFiles {
        self.files.clone()
    }

    /// Whether an earlier download has left pieces for [`Self::resume_piece`].
    pub fn may_resume(&self) -> bool {
        self.table.is_some()
    }

    /// Takes over the next piece that an earlier download left, if it matches the table. Call it
    /// until it returns false, which drops the rest of the table. `buffer` is one piece long.
    ///
    /// The piece is read and hashed again, since it was never synced: a power cut can leave a table
    /// that is ahead of the bytes.
    pub fn resume_piece(&mut self, hasher: &mut FileHasher, buffer: &mut [u8]) -> Result<bool> {
        let Some(table) = &self.table else {
            return Ok(false);
        };
        let entry_offset = table_offset(self.length);
        let mut recorded = [0; Midstate::BYTES];
        if table.read_exact_at(&mut recorded, entry_offset).is_ok()
            && self.data.read_exact_at(buffer, self.length).is_ok()
        {
            let mut advanced = hasher.clone();
            if advanced.add(buffer) == Some(Midstate::from_bytes(recorded)) {
                *hasher = advanced;
                self.length += PIECE_BYTES as u64;
                return Ok(true);
            }
        }
        table
            .set_len(entry_offset)
            .context("write", &self.files.table)?;
        Ok(false)
    }

    /// Writes the piece that starts at `offset`. `after` is its entry of the table, which every
    /// full piece has.
    pub fn write(&mut self, offset: u64, piece: &[u8], after: Option<Midstate>) -> Result<()> {
        assert!(
            offset.is_multiple_of(PIECE_BYTES as u64),
            "no piece starts at {offset}"
        );
        let end = offset + piece.len() as u64;
        self.reserve(end)?;
        self.data
            .write_all_at(piece, offset)
            .context("write", &self.files.data)?;
        if let Some(after) = after {
            let table = match &self.table {
                Some(table) => table,
                None => self.table.insert(fs::open(&self.files.table)?),
            };
            let written = table.write_all_at(&after.to_bytes(), table_offset(offset));
            written.context("write", &self.files.table)?;
        }

        let length_before = self.length;
        if offset >= self.length {
            self.beyond_gap.insert(offset, end);
        }
        while let Some(end) = self.beyond_gap.remove(&self.length) {
            self.length = end;
        }
        self.write_back(length_before)
    }

    /// Starts writing to disk each time that the file has grown past a further step.
    fn write_back(&self, length_before: u64) -> Result<()> {
        let start = length_before - length_before % WRITE_BACK_EVERY;
        let end = self.length - self.length % WRITE_BACK_EVERY;
        if start == end {
            return Ok(());
        }
        let wait_until = end.saturating_sub(MAX_DIRTY_BYTES);
        fs::write_back(&self.data, start..end, wait_until).context("write", &self.files.data)
    }

    /// Forgets every byte, and keeps the space.
    pub fn clear(&mut self) -> Result<()> {
        self.length = 0;
        self.beyond_gap.clear();
        self.table = None;
        self.attempt = fastrand::u64(..);
        fs::remove(&self.files.table)
    }

    /// Stores the file under its digest, which the caller has verified, and adds it to the lease.
    /// If that blob exists already, it is shared.
    pub fn commit(self, provenance: &Provenance, lease: &Lease) -> Result<()> {
        if self.length != provenance.size {
            let message = format!(
                "{} has a gap at byte {}; try again",
                provenance.path, self.length
            );
            return Err(Error::new(Reason::Internal, message));
        }
        let store = &self.lock.store;
        let PieceFiles {
            data: data_path,
            table: table_path,
        } = &self.files;
        lease.hold_blob(provenance.sha256);
        self.lock.record(provenance)?;
        if store.blobs().is_intact(provenance.blob()) {
            fs::remove(table_path)?;
            return fs::remove(data_path);
        }

        self.data.set_len(self.length).context("sync", data_path)?;
        self.data.sync_data().context("sync", data_path)?;
        if let Some(table) = &self.table {
            table.sync_data().context("sync", table_path)?;
        }

        // The bytes are renamed before the table. A blob can do without its table, while a partial
        // file without one would be downloaded again.
        store
            .blobs()
            .rename_into_place(data_path, provenance.sha256)?;
        let stored = store.blobs().pieces(provenance.sha256);
        super::stamp::apply(&self.data).context("protect", &stored.data)?;
        if self.table.is_some() {
            std::fs::rename(table_path, &stored.table).context("keep", table_path)?;
        }
        Ok(())
    }

    /// A file of unknown size reserves space as it grows.
    fn reserve(&mut self, size: u64) -> Result<()> {
        if size > self.reserved {
            let reservation = Reservation {
                key: self.lock.key,
                size,
            };
            self.lock.store.space().reserve(&[reservation])?;
            self.reserved = size;
        }
        Ok(())
    }
}

fn table_offset(data_offset: u64) -> u64 {
    data_offset / PIECE_BYTES as u64 * Midstate::BYTES as u64
}
