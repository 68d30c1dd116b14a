//! Reads single pieces for peers, and checks a stored file when one of them doubts it.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::FileExt,
    path::PathBuf,
    time::SystemTime,
};

use modelcache_manifest::{Digest, Result};

use super::{Store, disk};
use crate::hashing::{FileHasher, Hashed, Link, PIECE_BYTES};

/// A file's bytes and its piece table.
#[derive(Clone, Debug)]
pub struct PieceFiles {
    pub(super) data: PathBuf,
    pub(super) table: PathBuf,
}

impl PieceFiles {
    /// The piece with the recorded states before and after it. A short piece has none after it.
    pub fn read(&self, index: u64, length: usize) -> io::Result<(Vec<u8>, Link, Option<Link>)> {
        let link = |entry: u64| {
            let mut bytes = [0; Link::BYTES];
            File::open(&self.table)?
                .read_exact_at(&mut bytes, entry * Link::BYTES as u64)
                .map(|()| Link::from_bytes(bytes))
        };
        let mut piece = vec![0; length];
        File::open(&self.data)?.read_exact_at(&mut piece, index * PIECE_BYTES as u64)?;
        Ok((
            piece,
            index.checked_sub(1).map_or(Ok(Link::START), link)?,
            (length == PIECE_BYTES).then(|| link(index)).transpose()?,
        ))
    }
}

/// Reads a file to its end, or to the first error. `each` gets the entries of its table.
pub(super) fn hash(file: &File, mut each: impl FnMut(Link)) -> Hashed {
    let (mut hasher, mut piece) = (FileHasher::default(), Vec::with_capacity(PIECE_BYTES));
    while file.take(PIECE_BYTES as u64).read_to_end(&mut piece).is_ok() {
        let Some(link) = hasher.add(&piece) else { break };
        each(link);
        piece.clear();
    }
    hasher.finish()
}

impl Store {
    pub fn piece_files(&self, sha256: Digest) -> PieceFiles {
        PieceFiles { data: self.layout.blob(sha256), table: self.layout.table(sha256) }
    }

    /// Hashes a stored file whatever its date, and returns whether it is right. A wrong table is mended. A wrong file
    /// loses its name and its date, so every model that links to it is a miss until it is fetched again.
    pub fn scrub(&self, sha256: Digest) -> Result<bool> {
        let (PieceFiles { data, table }, mut links) = (self.piece_files(sha256), Vec::new());
        let Ok(file) = File::open(&data) else { return Ok(false) };
        if hash(&file, |link| links.extend(link.to_bytes())).sha256 != sha256 {
            disk::Doing::doing(file.set_modified(SystemTime::now()), "mark", &data)?;
            return disk::remove(&data).map(|()| false);
        }
        if fs::read(&table).unwrap_or_default() != links {
            let _activity = self.begin()?;
            disk::replace(&table, &links, &self.layout.scratch())?;
        }
        Ok(true)
    }
}
