//! What files and revisions take of a disk, beyond the bytes of their content. No I/O.

use std::{
    collections::HashSet,
    fmt,
    iter::Sum,
    ops::{Add, AddAssign},
};

use modelcache_manifest::{RelPath, human};

use crate::hash::PIECE_BYTES;

pub const BLOCK_BYTES: u64 = 4 << 10;
/// What a path takes in a record, in a pin and in its folder, apart from its text.
const BYTES_PER_PATH: u64 = 320;
/// The files and folders that every revision has: its own two folders and those above them, its
/// record, pin and notice, and its marks.
const ENTRIES_PER_REVISION: u64 = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub bytes: u64,
    pub inodes: u64,
}

impl Footprint {
    pub const EVERYTHING: Self = Self {
        bytes: u64::MAX,
        inodes: u64::MAX,
    };

    /// Small files or folders, which take one block each.
    pub fn of_entries(count: u64) -> Self {
        Self {
            bytes: count * BLOCK_BYTES,
            inodes: count,
        }
    }

    /// A stored file with its last block, its provenance and its piece table.
    pub fn of_file(size: u64) -> Self {
        Self {
            bytes: size + 2 * BLOCK_BYTES,
            inodes: 2 + u64::from(size >= PIECE_BYTES as u64),
        }
    }

    /// A revision with these paths, without its blobs. A link counts as an inode, as on tmpfs.
    pub fn of_revision<'a>(paths: impl IntoIterator<Item = &'a RelPath>) -> Self {
        let mut folders = HashSet::new();
        let mut footprint = Self::default();
        for path in paths {
            folders.extend(path.folders());
            footprint.bytes += BYTES_PER_PATH + 3 * path.as_str().len() as u64;
            footprint.inodes += 1;
        }
        footprint + Self::of_entries(ENTRIES_PER_REVISION + folders.len() as u64)
    }

    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    pub fn covers(self, other: Self) -> bool {
        self.bytes >= other.bytes && self.inodes >= other.inodes
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.bytes == 0 && self.inodes > 0 {
            write!(f, "{} inodes", self.inodes)
        } else {
            f.write_str(&human(self.bytes))
        }
    }
}

impl Add for Footprint {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            inodes: self.inodes.saturating_add(other.inodes),
        }
    }
}

impl AddAssign for Footprint {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Footprint {
    fn sum<I: Iterator<Item = Self>>(footprints: I) -> Self {
        footprints.fold(Self::default(), Add::add)
    }
}
