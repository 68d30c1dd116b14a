//! Reads stored files piece by piece: to serve them, to verify them, and to salvage what is still
//! right of a damaged one.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use modelcache_manifest::Digest;

use crate::hash::{FileHasher, Hashed, Midstate, PIECE_BYTES};

/// The paths of a file's bytes and of its piece table. The file may be a blob or a partial one.
#[derive(Clone, Debug)]
pub struct PieceFiles {
    pub(crate) data: PathBuf,
    pub(crate) table: PathBuf,
}

/// A piece, with SHA-256's state before and after it. With those it can be verified alone.
pub struct Piece<Bytes = Vec<u8>> {
    pub bytes: Bytes,
    pub before: Midstate,
    /// After a file's last, short piece, this is the file's digest.
    pub after: Midstate,
}

impl<Bytes: std::ops::Deref<Target = [u8]>> Piece<Bytes> {
    /// Whether the bytes lead from the one state to the other, as the piece at `offset`.
    pub fn is_valid_at(&self, offset: u64) -> bool {
        self.before.after_piece(&self.bytes, offset) == self.after
    }
}

impl PieceFiles {
    pub fn read_at(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        File::open(&self.data)?.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    /// The recorded state after this many full pieces.
    pub fn state_after(&self, pieces: u64) -> io::Result<Midstate> {
        let Some(entry) = pieces.checked_sub(1) else {
            return Ok(Midstate::START);
        };
        let mut bytes = [0; Midstate::BYTES];
        File::open(&self.table)?.read_exact_at(&mut bytes, entry * Midstate::BYTES as u64)?;
        Ok(Midstate::from_bytes(bytes))
    }

    /// Reads a piece with its recorded states. A short piece needs the file's digest as `sha256`.
    pub fn read_piece(
        &self,
        index: u64,
        length: usize,
        sha256: Option<Digest>,
    ) -> io::Result<Piece> {
        let bytes = self.read_at(index * PIECE_BYTES as u64, length)?;
        let after = match sha256 {
            Some(sha256) if length < PIECE_BYTES => Midstate::of_digest(sha256),
            _ => self.state_after(index + 1)?,
        };
        Ok(Piece {
            bytes,
            before: self.state_after(index)?,
            after,
        })
    }
}

/// A file that may be damaged. Its pieces that are still right need not be downloaded again.
#[derive(Clone)]
pub struct SalvageSource {
    pub(crate) files: PieceFiles,
    pub(crate) sha256: Digest,
}

impl SalvageSource {
    /// Returns the piece if it is still right.
    pub fn piece(&self, offset: u64, length: usize) -> Option<Piece> {
        let index = offset / PIECE_BYTES as u64;
        let piece = self
            .files
            .read_piece(index, length, Some(self.sha256))
            .ok()?;
        piece.is_valid_at(offset).then_some(piece)
    }
}

/// How much of the machine a verification may use.
#[derive(Clone, Copy)]
pub struct Effort<'a> {
    pub threads: usize,
    /// Each thread calls this for each piece, with its length. It may sleep to limit the rate.
    pub on_read: &'a (dyn Fn(usize) + Sync),
}

impl Effort<'_> {
    pub const ONE_THREAD: Self = Self {
        threads: 1,
        on_read: &|_| (),
    };
}

/// Hashes a file to its end, or to the first read error, and also returns its piece table.
pub fn hash_with_table(file: &File, effort: Effort) -> (Hashed, Vec<u8>) {
    let mut hasher = FileHasher::default();
    let mut table = Vec::new();
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    while file
        .take(PIECE_BYTES as u64)
        .read_to_end(&mut piece)
        .is_ok()
    {
        let Some(after) = hasher.add(&piece) else {
            break;
        };
        (effort.on_read)(PIECE_BYTES);
        table.extend(after.to_bytes());
        piece.clear();
    }
    (hasher.finish(), table)
}

/// Whether every piece leads from its entry of the table to the next, and the last one to the
/// digest. That proves the file, and the pieces can be checked in parallel.
pub(super) fn matches_table(file: &File, sha256: Digest, table: &[u8], effort: Effort) -> bool {
    let size = file.metadata().map_or(0, |found| found.len());
    let full_pieces = size / PIECE_BYTES as u64;
    let (entries, _) = table.as_chunks::<{ Midstate::BYTES }>();

    // A short piece follows the full ones, and may be empty. The state after it is the digest.
    let state_after = |pieces: u64| match pieces {
        0 => Some(Midstate::START),
        pieces if pieces > full_pieces => Some(Midstate::of_digest(sha256)),
        pieces => entries
            .get(pieces as usize - 1)
            .copied()
            .map(Midstate::from_bytes),
    };
    let piece_matches = |index: u64, buffer: &mut [u8]| {
        let offset = index * PIECE_BYTES as u64;
        let bytes = &mut buffer[..(size - offset).min(PIECE_BYTES as u64) as usize];
        (effort.on_read)(bytes.len());
        let Some((before, after)) = state_after(index).zip(state_after(index + 1)) else {
            return false;
        };
        file.read_exact_at(bytes, offset).is_ok() && before.after_piece(bytes, offset) == after
    };

    let next_index = AtomicU64::new(0);
    let all_match = AtomicBool::new(true);
    let check_pieces = || {
        let mut buffer = vec![0; size.min(PIECE_BYTES as u64) as usize];
        while all_match.load(Relaxed) {
            let index = next_index.fetch_add(1, Relaxed);
            if index > full_pieces {
                break;
            }
            if !piece_matches(index, &mut buffer) {
                all_match.store(false, Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..effort.threads.min(full_pieces as usize) {
            scope.spawn(check_pieces);
        }
        check_pieces();
    });
    all_match.into_inner()
}
