//! Hashes a file piece by piece, and keeps SHA-256's state at each boundary.
//!
//! Those states are the piece table. Any piece can be verified alone, against the states before
//! and after it. When every piece matches, the file's own digest is proven.

mod checksum;
mod midstate;

use modelcache_manifest::{Check, Checksum, Digest, PinnedFile};
pub use modelcache_sha256::best_lane_count;
use sha2::Digest as _;

use self::midstate::BLOCK_BYTES;
pub use self::{
    checksum::Checksummer,
    midstate::{Midstate, PIECE_BYTES},
};

/// A slice fits the processor's first-level cache, so the checksum finds there what SHA-256 has
/// just read.
const SLICE_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct FileHasher {
    midstate: Midstate,
    tail: Vec<u8>,
    size: u64,
    git: Option<GitHasher>,
    /// Computes the origin's checksum. The caller may take it out, to run it on another thread.
    pub checksummer: Option<Checksummer>,
}

#[derive(Clone)]
enum GitHasher {
    Sha1(sha1::Sha1),
    Sha256(sha2::Sha256),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hashed {
    pub size: u64,
    pub sha256: Digest,
    /// The file's git blob id, if the origin identifies the file by one.
    pub git_blob: Option<String>,
    /// The checksum of the kind that the origin stated, if it was computed.
    pub checksum: Option<Checksum>,
}

impl Hashed {
    /// It is false for a check that is no digest.
    pub fn matches(&self, check: &Check) -> bool {
        match check {
            Check::GitBlob(id) => self.git_blob.as_ref() == Some(id),
            _ => check.sha256() == Some(self.sha256),
        }
    }
}

impl Default for FileHasher {
    fn default() -> Self {
        Self {
            midstate: Midstate::START,
            tail: Vec::new(),
            size: 0,
            git: None,
            checksummer: None,
        }
    }
}

impl FileHasher {
    pub fn new(file: &PinnedFile, stated: Option<&Checksum>) -> Self {
        let header = format!("blob {}\0", file.size.unwrap_or(0));
        let git = match &file.check {
            Check::GitBlob(id) if id.len() == 40 => {
                Some(GitHasher::Sha1(sha1::Sha1::new_with_prefix(header)))
            }
            Check::GitBlob(_) => Some(GitHasher::Sha256(sha2::Sha256::new_with_prefix(header))),
            _ => None,
        };
        Self {
            git,
            checksummer: stated.map(Checksummer::like),
            ..Self::default()
        }
    }

    /// Hashes the next piece, and returns its entry of the table. Only a file's last piece may be
    /// short, and that one has no entry.
    pub fn add(&mut self, piece: &[u8]) -> Option<Midstate> {
        self.add_verified(piece, None)
    }

    pub fn state(&self) -> Midstate {
        self.midstate
    }

    /// Whether it computes more than SHA-256, and so must see even a verified piece.
    pub fn needs_every_byte(&self) -> bool {
        self.git.is_some() || self.checksummer.is_some()
    }

    /// Passes over a full piece that the caller has verified to lead from [`Self::state`] to
    /// `after`.
    pub fn skip(&mut self, after: Midstate) {
        assert!(!self.needs_every_byte(), "a checksum would miss a piece");
        self.midstate = after;
        self.size += PIECE_BYTES as u64;
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Like [`Self::add`], but skips SHA-256 if the caller has verified that the piece leads from
    /// [`Self::state`] to `after`.
    pub fn add_verified(&mut self, piece: &[u8], after: Option<Midstate>) -> Option<Midstate> {
        assert!(
            self.size.is_multiple_of(PIECE_BYTES as u64),
            "a piece follows a short one"
        );
        match &mut self.git {
            Some(GitHasher::Sha1(hasher)) => hasher.update(piece),
            Some(GitHasher::Sha256(hasher)) => hasher.update(piece),
            None => {}
        }
        let is_full = piece.len() == PIECE_BYTES;
        let known = if is_full { after } else { None };
        for slice in piece.chunks(SLICE_BYTES) {
            self.midstate = known.unwrap_or_else(|| self.midstate.after(slice));
            if let Some(checksummer) = &mut self.checksummer {
                checksummer.update(slice);
            }
        }
        self.tail = piece.as_chunks::<BLOCK_BYTES>().1.into();
        self.size += piece.len() as u64;
        is_full.then_some(self.midstate)
    }

    pub fn finish(self) -> Hashed {
        let git_blob = self.git.map(|git| match git {
            GitHasher::Sha1(hasher) => hex::encode(hasher.finalize()),
            GitHasher::Sha256(hasher) => hex::encode(hasher.finalize()),
        });
        let checksum = self.checksummer.map(Checksummer::finish);
        Hashed {
            size: self.size,
            sha256: self.midstate.finish(&self.tail, self.size),
            git_blob,
            checksum,
        }
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::Algorithm;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{noise, seeded};

    fn table(content: &[u8]) -> (Vec<Midstate>, Hashed) {
        let mut hasher = FileHasher::default();
        (
            content
                .chunks(PIECE_BYTES)
                .filter_map(|piece| hasher.add(piece))
                .collect(),
            hasher.finish(),
        )
    }

    #[test]
    fn every_length_around_the_padding_hashes_as_plain_sha256() {
        for content in (0..200).map(|length| noise(1, length)) {
            assert_eq!(
                table(&content).1.sha256,
                Digest::of(&content),
                "{} bytes",
                content.len()
            );
        }
    }

    #[test]
    fn git_blob_ids_are_the_ones_that_git_gives() {
        // From `echo hello | git hash-object --stdin`, in a SHA-1 and in a SHA-256 repository.
        for id in [
            "ce013625030ba8dba906f756967f9e9ca394464a",
            "2cf8d83d9ee29543b34a87727421fdecb7e3f3a183d337639025de576db9ebb4",
        ] {
            let file = PinnedFile::new("f".parse().unwrap(), Some(6), Check::GitBlob(id.into()));
            let mut hasher = FileHasher::new(&file, None);
            hasher.add(b"hello\n");
            assert_eq!(hasher.finish().git_blob.unwrap(), id);
        }
    }

    proptest! {
        #![proptest_config(seeded(48))]

        #[test]
        fn the_table_ends_in_plain_sha256(seed: u64, pieces in 0..4usize, more in -130..130isize) {
            let content = noise(seed, (pieces * PIECE_BYTES).saturating_add_signed(more));
            let (midstates, hashed) = table(&content);
            prop_assert_eq!(midstates.len(), content.len() / PIECE_BYTES);
            prop_assert_eq!(hashed.sha256, Digest::of(&content));
            for (index, midstate) in midstates.iter().enumerate() {
                let prefix = &content[..(index + 1) * PIECE_BYTES];
                prop_assert_eq!(midstate.finish(&[], prefix.len() as u64), Digest::of(prefix));
            }
        }

        #[test]
        fn a_checksum_covers_every_byte_whether_or_not_the_midstates_are_known(
            seed: u64,
            more in 0..40_000usize,
            known: bool,
        ) {
            let content = noise(seed, PIECE_BYTES + more);
            let crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc64Nvme, &content);
            let stated = Checksum {
                algorithm: Algorithm::Crc64Nvme,
                value: format!("{crc:016x}"),
                part_bytes: None,
            };
            let mut hasher = FileHasher {
                checksummer: Some(Checksummer::like(&stated)),
                ..FileHasher::default()
            };
            for piece in content.chunks(PIECE_BYTES) {
                hasher.add_verified(piece, known.then(|| hasher.state().after(piece)));
            }
            let hashed = hasher.finish();
            prop_assert_eq!(hashed.checksum, Some(stated));
            prop_assert_eq!(hashed.sha256, Digest::of(&content));
        }

        #[test]
        fn a_flipped_bit_breaks_its_own_piece_alone(
            seed: u64,
            at in 0..3 * PIECE_BYTES,
            bit in 0..8u8,
        ) {
            let mut content = noise(seed, 3 * PIECE_BYTES);
            let midstates = [vec![Midstate::START], table(&content).0].concat();
            content[at] ^= 1u8 << bit;
            for (index, piece) in content.chunks(PIECE_BYTES).enumerate() {
                let is_right = midstates[index].after(piece) == midstates[index + 1];
                prop_assert_eq!(is_right, index != at / PIECE_BYTES);
            }
        }
    }
}
