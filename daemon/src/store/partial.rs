//! A file on its way in: bytes that are appended in order, and their piece table.

use std::{
    fs::{self, File},
    io::{BufReader, Read},
    os::unix::fs::FileExt,
    path::PathBuf,
    time::Duration,
};

use modelcache_manifest::Result;

use super::{
    Claim, PieceFiles, Provenance, blobs,
    disk::{self, Doing},
};
use crate::hashing::{FileHasher, Link, PIECE_BYTES};

/// Nobody may ever ask for it again, as when a signed URL was replaced.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
const WRITE_BACK_EVERY: u64 = 8 << 20;
const MAX_DIRTY_BYTES: u64 = 32 << 20;

pub struct Partial {
    claim: Claim,
    path: PathBuf,
    data: File,
    table_path: PathBuf,
    /// Opened with the first full piece: most files have none.
    table: Option<File>,
    length: u64,
    reserved: u64,
    reading: u64,
}

impl Claim {
    /// The table of a file that cannot be resumed goes among the scratch files, so its bytes are not kept either.
    pub fn open(self, size: Option<u64>, resumable: bool) -> Result<Partial> {
        let layout = &self.store.layout;
        let path = layout.partial(self.fetch_key);
        let table_path = if resumable { layout.partial_table(self.fetch_key) } else { layout.scratch() };
        let data = disk::open(&path)?;
        let reserved = data.metadata().doing("read", &path)?.len();
        let mut partial = Partial {
            claim: self,
            path,
            data,
            table_path,
            table: None,
            length: 0,
            reserved,
            reading: fastrand::u64(..),
        };
        partial.reserve(size.unwrap_or(0))?;
        Ok(partial)
    }

    /// Gives back the space that holds no resumable bytes.
    pub(super) fn trim(self) -> Result<()> {
        let path = self.store.layout.partial(self.fetch_key);
        let table = self.store.layout.partial_table(self.fetch_key);
        let length_of = |path: &PathBuf| path.metadata().map_or(0, |found| found.len());
        let is_abandoned =
            table.metadata().and_then(|it| it.modified()).is_ok_and(|at| at.elapsed().is_ok_and(|ago| ago > KEPT_FOR));
        match (length_of(&table) / Link::BYTES as u64 * PIECE_BYTES as u64).min(length_of(&path)) {
            kept @ 1.. if !is_abandoned => disk::open(&path)?.set_len(kept).doing("trim", &path),
            _ => disk::remove(&table).and_then(|()| disk::remove(&path)),
        }
    }
}

impl Partial {
    pub fn length(&self) -> u64 {
        self.length
    }

    /// Changes whenever the file is started again.
    pub fn reading(&self) -> u64 {
        self.reading
    }

    pub fn files(&self) -> PieceFiles {
        PieceFiles { data: self.path.clone(), table: self.table_path.clone() }
    }

    /// Takes up what an earlier run left, as far as it matches the table, and reports each piece that does.
    ///
    /// The bytes are read and hashed again, and not just trusted: they were never synced, so a power cut can leave a
    /// table that is ahead of them.
    pub fn resume(&mut self, mut hasher: FileHasher, mut found: impl FnMut(u64) -> bool) -> Result<FileHasher> {
        self.length = 0;
        let Ok(table) = File::open(&self.table_path) else { return Ok(hasher) };
        let mut table = BufReader::new(table);
        let mut recorded = [0; Link::BYTES];
        let mut piece = vec![0; PIECE_BYTES];
        while table.read_exact(&mut recorded).is_ok() && self.data.read_exact_at(&mut piece, self.length).is_ok() {
            let mut next = hasher.clone();
            if next.add(&piece).map(Link::to_bytes) != Some(recorded) {
                break;
            }
            hasher = next;
            self.length += PIECE_BYTES as u64;
            if !found(self.length) {
                return Ok(hasher);
            }
        }
        let table = self.table.insert(disk::open(&self.table_path)?);
        table.set_len(table_offset(self.length)).doing("write", &self.table_path)?;
        Ok(hasher)
    }

    pub fn append(&mut self, piece: &[u8], link: Option<Link>) -> Result<()> {
        let start = self.length;
        let end = self.length + piece.len() as u64;
        self.reserve(end)?;
        self.data.write_all_at(piece, start).doing("write", &self.path)?;
        self.length = end;
        let Some(link) = link else { return Ok(()) };
        let table = match &self.table {
            Some(table) => table,
            None => self.table.insert(disk::open(&self.table_path)?),
        };
        table.write_all_at(&link.to_bytes(), table_offset(start)).doing("write", &self.table_path)?;
        if end.is_multiple_of(WRITE_BACK_EVERY) {
            disk::write_back(&self.data, end - WRITE_BACK_EVERY..end, end.saturating_sub(MAX_DIRTY_BYTES))
                .doing("write", &self.path)?;
        }
        Ok(())
    }

    /// Forgets every byte, and keeps the space.
    pub fn clear(&mut self) -> Result<()> {
        self.length = 0;
        self.table = None;
        self.reading = fastrand::u64(..);
        disk::remove(&self.table_path)
    }

    /// Stores the file under its digest, which the caller has checked. A copy that is already there is shared.
    pub fn commit(self, provenance: &Provenance) -> Result<()> {
        let layout = &self.claim.store.layout;
        let blob = layout.blob(provenance.sha256);
        self.claim.record(provenance)?;
        if blobs::is_intact(&blob, provenance.size, provenance.sha256) {
            return disk::remove(&self.table_path).and_then(|()| disk::remove(&self.path));
        }
        self.data.set_len(self.length).and_then(|()| self.data.sync_data()).doing("sync", &self.path)?;
        if let Some(table) = &self.table {
            table.sync_data().doing("sync", &self.table_path)?;
        }
        // The bytes go first: without its table a partial file would be fetched again, while a blob can do without.
        fs::rename(&self.path, &blob).doing("write", &blob)?;
        blobs::stamp(&self.data).doing("protect", &blob)?;
        if self.table.is_some() {
            fs::rename(&self.table_path, layout.table(provenance.sha256)).doing("keep", &self.table_path)?;
        }
        Ok(())
    }

    /// A file of unknown size reserves as it grows.
    fn reserve(&mut self, size: u64) -> Result<()> {
        if size > self.reserved {
            self.claim.store.reserve(&[(self.claim.fetch_key, size)])?;
            self.reserved = size;
        }
        Ok(())
    }
}

fn table_offset(data_offset: u64) -> u64 {
    data_offset / PIECE_BYTES as u64 * Link::BYTES as u64
}
