//! A file that is being downloaded: its pieces so far, and their piece table.

use std::{fs::File, os::unix::fs::FileExt, sync::Arc, time::Duration};

use modelcache_manifest::{Error, FetchKey, Reason, Result};

use super::{FetchLock, Lease, PartialData, PieceFiles, PieceRun, Provenance, verify};
use crate::{
    Store,
    fs::{self, IoContext},
    hash::{Midstate, PIECE_BYTES},
};

/// A partial file that nobody resumes is removed after this long. Nobody may ever ask for its key
/// again, as when a signed URL was replaced.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// Bytes are written through [`Self::data`], and each piece is then recorded, in order. Only
/// recorded pieces can be served or resumed.
pub struct Partial {
    lock: FetchLock,
    files: PieceFiles,
    data: Arc<PartialData>,
    /// It is created with the first full piece, so a small file never has one.
    table: Option<File>,
    /// The bytes that are recorded.
    length: u64,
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
        let data = Arc::new(PartialData::open(&lock.store, lock.key, size)?);
        let table = if files.table.exists() {
            Some(fs::open(&files.table)?)
        } else {
            None
        };
        Ok(Self {
            lock,
            files,
            data,
            table,
            length: 0,
            attempt: fastrand::u64(..),
        })
    }

    /// Gives back the space of a key's partial file that holds no resumable bytes.
    /// The caller keeps others from the key.
    pub(crate) fn trim(store: &Store, key: FetchKey) -> Result<()> {
        let data = store.layout.partial(key);
        let table = store.layout.partial_table(key);
        let recorded = fs::length(&table) / Midstate::BYTES as u64 * PIECE_BYTES as u64;
        let kept = recorded.min(fs::length(&data));
        let written_at = table.metadata().and_then(|found| found.modified());
        let is_abandoned = written_at.is_ok_and(|at| at.elapsed().is_ok_and(|ago| ago > KEPT_FOR));

        if kept > 0 && !is_abandoned {
            let trimmed = fs::keeping_date(&fs::open(&data)?, |file| file.set_len(kept));
            return trimmed.context("trim", &data);
        }
        fs::remove(&table)?;
        fs::remove(&data)
    }

    /// The number of bytes that are recorded.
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

    pub fn data(&self) -> &Arc<PartialData> {
        &self.data
    }

    /// Whether an earlier download has left a table.
    pub fn may_resume(&self) -> bool {
        self.table.is_some()
    }

    /// Whether the table has `state` as its entry for the first `length` bytes.
    pub fn has_entry(&self, length: u64, state: Midstate) -> bool {
        let entry = self.files.state_after(length / PIECE_BYTES as u64);
        entry.is_ok_and(|entry| entry == state)
    }

    /// The pieces that the table lists from `offset` on. The caller checks them before it resumes.
    /// They were never synced, so a power cut can leave a table that is ahead of the bytes.
    pub fn listed_from(&self, offset: u64) -> Vec<PieceRun> {
        let table = std::fs::read(&self.files.table).unwrap_or_default();
        let states = verify::states_in(&table);
        match states.get((offset / PIECE_BYTES as u64) as usize..) {
            Some(states @ [_, ..]) => PieceRun::split(offset, states),
            _ => Vec::new(),
        }
    }

    /// Takes over the first `length` bytes that an earlier download left, and drops the rest of the
    /// table.
    pub fn resume_at(&mut self, length: u64) -> Result<()> {
        if let Some(table) = &self.table {
            let cut = table.set_len(table_offset(length));
            cut.context("write", &self.files.table)?;
        }
        self.length = length;
        Ok(())
    }

    /// Records the next piece, whose `length` bytes are written. `after` is its entry of the table,
    /// which every full piece has.
    pub fn record(&mut self, length: usize, after: Option<Midstate>) -> Result<()> {
        if let Some(after) = after {
            let table = match &self.table {
                Some(table) => table,
                None => self.table.insert(fs::open(&self.files.table)?),
            };
            let written = table.write_all_at(&after.to_bytes(), table_offset(self.length));
            written.context("write", &self.files.table)?;
        }
        self.length += length as u64;
        Ok(())
    }

    /// Writes and records the next piece.
    pub fn append(&mut self, piece: &[u8], after: Option<Midstate>) -> Result<()> {
        self.data.write_at(piece, self.length)?;
        self.record(piece.len(), after)
    }

    /// Forgets every byte, and keeps the space.
    pub fn clear(&mut self) -> Result<()> {
        self.length = 0;
        self.table = None;
        self.attempt = fastrand::u64(..);
        fs::remove(&self.files.table)
    }

    /// Stores the file under its digest, which the caller has verified, and adds it to the lease.
    /// If that blob exists already, and is still right, it is shared.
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
        if store.blobs().can_share(provenance.blob(), lease) {
            lease.acquired.note_key(self.lock.key);
            fs::remove(table_path)?;
            return fs::remove(data_path);
        }

        let data = &self.data.file;
        data.set_len(self.length).context("sync", data_path)?;
        self.data.sync()?;
        if let Some(table) = &self.table {
            table.sync_data().context("sync", table_path)?;
        }

        // The bytes are renamed before the table. A blob can do without its table, while a partial
        // file without one would be downloaded again.
        store
            .blobs()
            .rename_into_place(data_path, provenance.sha256)?;
        lease.acquired.note_stored(provenance.sha256);
        lease.acquired.note_key(self.lock.key);
        let stored = store.blobs().pieces(provenance.sha256);
        super::stamp::apply(data).context("protect", &stored.data)?;
        if self.table.is_some() {
            std::fs::rename(table_path, &stored.table).context("keep", table_path)?;
        }
        Ok(())
    }
}

fn table_offset(data_offset: u64) -> u64 {
    data_offset / PIECE_BYTES as u64 * Midstate::BYTES as u64
}
