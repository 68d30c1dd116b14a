//! Reads stored files piece by piece: to serve them, and to salvage what is still right of a
//! damaged one.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::PathBuf,
};

use modelcache_manifest::Digest;

use crate::hash::{Midstate, PIECE_BYTES};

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
        let mut file = File::open(&self.data)?;
        file.seek(SeekFrom::Start(offset))?;
        // Unlike `read_exact`, this needs no buffer that is filled with zeros first.
        let mut bytes = Vec::with_capacity(length);
        if file.take(length as u64).read_to_end(&mut bytes)? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(bytes)
    }

    /// The recorded state after this many full pieces.
    pub fn state_after(&self, pieces: u64) -> io::Result<Midstate> {
        match pieces {
            0 => Ok(Midstate::START),
            _ => state_in(&File::open(&self.table)?, pieces),
        }
    }

    pub fn open(&self) -> io::Result<OpenBlob> {
        Ok(OpenBlob {
            data: File::open(&self.data)?,
            table: File::open(&self.table).ok(),
        })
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

/// A blob that stays readable after its eviction.
pub struct OpenBlob {
    pub data: File,
    table: Option<File>,
}

impl OpenBlob {
    /// The state after this many full pieces, of which there must be at least one. Without a table,
    /// they are hashed.
    pub fn state_after(&self, pieces: u64) -> io::Result<Midstate> {
        if let Some(table) = &self.table {
            return state_in(table, pieces);
        }
        let mut state = Midstate::START;
        let mut piece = vec![0; PIECE_BYTES];
        for offset in (0..pieces).map(|index| index * PIECE_BYTES as u64) {
            self.data.read_exact_at(&mut piece, offset)?;
            state = state.after_piece(&piece, offset);
        }
        Ok(state)
    }
}

fn state_in(table: &File, pieces: u64) -> io::Result<Midstate> {
    let mut bytes = [0; Midstate::BYTES];
    table.read_exact_at(&mut bytes, (pieces - 1) * Midstate::BYTES as u64)?;
    Ok(Midstate::from_bytes(bytes))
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
