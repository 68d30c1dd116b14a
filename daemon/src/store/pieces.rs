//! Stored files, piece by piece: for peers, for checking them, and for saving what is right of a damaged one.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::SystemTime,
};

use modelcache_manifest::{Digest, RelPath, Result, SealedFile};

use super::{
    Record, Shelf, Store, blobs,
    disk::{self, Doing},
};
use crate::hashing::{FileHasher, Hashed, Link, PIECE_BYTES};

/// A file that was read and found wrong.
#[derive(Clone, Debug)]
pub struct Flaw {
    pub path: RelPath,
    pub sha256: Digest,
    /// `None` if it is missing.
    inode: Option<u64>,
}

/// A file that may be damaged.
#[derive(Clone)]
pub struct Remains {
    files: PieceFiles,
    sha256: Digest,
}

impl Remains {
    /// The piece with its states before and after, if it is still right.
    pub fn piece(&self, offset: u64, length: usize) -> Option<(Vec<u8>, [Link; 2])> {
        let (piece, before, after) = self.files.read(offset / PIECE_BYTES as u64, length).ok()?;
        let after = after.unwrap_or(Link::from_bytes(self.sha256.0));
        (before.through(&piece, offset) == after).then_some((piece, [before, after]))
    }
}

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
    let mut hasher = FileHasher::default();
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    while file.take(PIECE_BYTES as u64).read_to_end(&mut piece).is_ok() {
        let Some(link) = hasher.add(&piece) else { break };
        each(link);
        piece.clear();
    }
    hasher.finish()
}

/// Whether every piece leads from its entry of the table to the next, and the last to the digest. That proves the file.
fn follows_table(file: &File, size: u64, sha256: Digest, table: &[u8], (threads, pace): Effort) -> bool {
    let links = table.as_chunks::<{ Link::BYTES }>().0;
    let full_pieces = size / PIECE_BYTES as u64;
    let entry = |index: u64| links.get(index as usize).copied().map(Link::from_bytes);
    let next = AtomicU64::new(0);
    let holds = AtomicBool::new(true);
    let work = || {
        let mut buffer = vec![0; size.min(PIECE_BYTES as u64) as usize];
        // The last piece is short, and may be empty.
        while let index = next.fetch_add(1, Relaxed)
            && index <= full_pieces
            && holds.load(Relaxed)
        {
            let offset = index * PIECE_BYTES as u64;
            let piece = &mut buffer[..(size - offset).min(PIECE_BYTES as u64) as usize];
            pace(piece.len());
            let before = index.checked_sub(1).map_or(Some(Link::START), entry);
            let after = if index == full_pieces { Some(Link::from_bytes(sha256.0)) } else { entry(index) };
            let is_read = file.read_exact_at(piece, offset).is_ok();
            holds.fetch_and(
                is_read && before.zip(after).is_some_and(|(it, after)| it.through(piece, offset) == after),
                Relaxed,
            );
        }
    };
    std::thread::scope(|scope| {
        (1..threads.min(full_pieces as usize)).for_each(|_| drop(scope.spawn(work)));
        work();
    });
    holds.into_inner()
}

/// How many threads may read, and what each calls before it reads that many bytes.
pub type Effort<'a> = (usize, &'a (dyn Fn(usize) + Sync));

impl Store {
    pub fn piece_files(&self, sha256: Digest) -> PieceFiles {
        PieceFiles { data: self.layout.blob(sha256), table: self.layout.table(sha256) }
    }

    /// Reads all of it, whatever its date. A wrong table is mended.
    fn is_right(&self, file: &File, sha256: Digest, effort: Effort) -> bool {
        let path = self.layout.table(sha256);
        let mut links = Vec::new();
        let size = file.metadata().map_or(0, |found| found.len());
        if follows_table(file, size, sha256, &fs::read(&path).unwrap_or_default(), effort) {
            return true;
        }
        let note = |link: Link| {
            effort.1(PIECE_BYTES);
            links.extend(link.to_bytes());
        };
        let is_right = hash(file, note).sha256 == sha256;
        if is_right
            && let Err(error) = self.begin().and_then(|_it| disk::replace(&path, &links, &self.layout.scratch()))
        {
            tracing::warn!("a damaged piece table stays: {error}");
        }
        is_right
    }

    /// Reads what readers get, and not the blobs: after a plain copy of the cache, those are other files.
    pub fn find_flaws(&self, shelf: &Shelf, record: &Record, effort: Effort) -> Vec<Flaw> {
        let folder = self.folder(shelf, record);
        let flaw = |SealedFile { path, sha256, .. }: &SealedFile| {
            let found = folder.join(path).symlink_metadata().ok().filter(fs::Metadata::is_file);
            let file = found.as_ref().and_then(|_| File::open(folder.join(path)).ok());
            let is_right = file.is_some_and(|file| self.is_right(&file, *sha256, effort));
            (!is_right).then(|| Flaw { path: path.clone(), sha256: *sha256, inode: found.map(|it| it.ino()) })
        };
        record.files().iter().filter_map(flaw).collect()
    }

    /// The files of a copy that is not ready, which are missing or known to be wrong. It reads none.
    pub fn known_flaws(&self, shelf: &Shelf, record: &Record) -> Vec<Flaw> {
        let folder = self.folder_or_aside(shelf, record);
        let is_right = |file: &SealedFile| {
            folder.join(&file.path).metadata().is_ok_and(|it| it.len() == file.size && blobs::is_stamped(&it))
        };
        let wrong = record.files().iter().filter(|file| folder.is_dir() && !is_right(file));
        wrong.map(|file| Flaw { path: file.path.clone(), sha256: file.sha256, inode: None }).collect()
    }

    /// Makes every model that links to that very file a miss, until it is replaced. Its bytes are left alone.
    pub fn condemn(&self, shelf: &Shelf, record: &Record, flaw: &Flaw) -> Result<()> {
        let paths = record.files().iter().filter(|file| file.sha256 == flaw.sha256);
        paths
            .map(|file| self.folder(shelf, record).join(&file.path))
            .try_for_each(|path| self.condemn_at(&path, flaw.sha256, flaw.inode))
    }

    fn condemn_at(&self, path: &Path, sha256: Digest, inode: Option<u64>) -> Result<()> {
        let is_it = |path: &Path| path.symlink_metadata().is_ok_and(|found| Some(found.ino()) == inode);
        if is_it(path) {
            disk::set_date(path, SystemTime::UNIX_EPOCH + blobs::CONDEMNED).doing("mark", path)?;
        }
        if is_it(&self.layout.blob(sha256)) { disk::remove(&self.layout.blob(sha256)) } else { Ok(()) }
    }

    /// Returns whether a stored file is right, and condemns it if not.
    pub fn scrub(&self, sha256: Digest) -> Result<bool> {
        let path = self.layout.blob(sha256);
        let Ok(file) = File::open(&path) else { return Ok(false) };
        if self.is_right(&file, sha256, (1, &|_| ())) {
            return Ok(true);
        }
        self.condemn_at(&path, sha256, file.metadata().ok().map(|it| it.ino())).map(|()| false)
    }

    /// What is left of each sealed file of a revision that was published before.
    pub fn remains(&self, shelf: &Shelf, revision: &str) -> Vec<Remains> {
        let Some(record) = self.record(shelf, revision) else { return Vec::new() };
        let folder = self.folder_or_aside(shelf, &record);
        let remains = |file: &SealedFile| Remains {
            files: PieceFiles { data: folder.join(&file.path), table: self.layout.table(file.sha256) },
            sha256: file.sha256,
        };
        record.seal.files.iter().filter(|_| folder.is_dir()).map(remains).collect()
    }
}
