//! The bytes of a partial file. They are written in any order, and from any thread.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use modelcache_manifest::{FetchKey, Result};

use super::PieceRun;
use crate::{
    Store,
    fs::{self, IoContext},
    hash::PIECE_BYTES,
    space::{Needs, Reservation},
};

/// A file of up to this size reserves nothing for itself. A download has reserved all its files
/// beforehand, and an archive checks the budget once for many small ones.
const MAX_UNRESERVED_BYTES: u64 = 64 << 10;

/// A byte counts as part of the file only once its [`Partial`](super::Partial) has recorded it. It
/// must not be written again after it was hashed.
pub struct PartialData {
    store: Store,
    key: FetchKey,
    path: PathBuf,
    pub(super) file: File,
    /// A second opening of the file. A file of one piece has none, since it is synced at once.
    write_back_file: Option<Arc<File>>,
    reserved: AtomicU64,
}

impl PartialData {
    pub(super) fn open(store: &Store, key: FetchKey, size: Option<u64>) -> Result<Self> {
        let path = store.layout.partial(key);
        let file = fs::open(&path)?;
        let write_back_file = if size.is_some_and(|size| size <= PIECE_BYTES as u64) {
            None
        } else {
            Some(Arc::new(fs::open(&path)?))
        };
        let data = Self {
            store: store.clone(),
            key,
            reserved: file.metadata().context("read", &path)?.len().into(),
            path,
            file,
            write_back_file,
        };
        data.reserve(size.unwrap_or(0))?;
        Ok(data)
    }

    /// It waits while the process has too many dirty pages.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let end = offset + bytes.len() as u64;
        self.reserve(end)?;
        let written = self.file.write_all_at(bytes, offset);
        written.context("write", &self.path)?;
        if let Some(file) = &self.write_back_file {
            let started = self.store.write_back.after_write(file, offset..end);
            started.context("write", &self.path)?;
        }
        Ok(())
    }

    pub fn read_at(&self, bytes: &mut [u8], offset: u64) -> Result<()> {
        let read = self.file.read_exact_at(bytes, offset);
        read.context("read", &self.path)
    }

    /// Counts the pieces of the run before the first one that is wrong or cannot be read.
    pub fn count_right(&self, run: &PieceRun) -> usize {
        run.count_right(&self.file, |_| ())
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_data().context("sync", &self.path)
    }

    /// Syncs the file, and gives it a date that no later write can give it. Returns that date.
    pub fn sync_and_date(&self) -> Result<SystemTime> {
        self.sync()?;
        let past = SystemTime::now() - Duration::from_secs(2);
        self.file.set_modified(past).context("date", &self.path)?;
        self.date()
    }

    pub fn date(&self) -> Result<SystemTime> {
        let date = self.file.metadata().and_then(|found| found.modified());
        date.context("read", &self.path)
    }

    /// A file of unknown size reserves space as it grows.
    fn reserve(&self, size: u64) -> Result<()> {
        if size > self.reserved.load(Relaxed).max(MAX_UNRESERVED_BYTES) {
            let key = self.key;
            self.store
                .space()
                .reserve(&Needs::of_files([Reservation { key, size }]))?;
            self.reserved.fetch_max(size, Relaxed);
        }
        Ok(())
    }
}
