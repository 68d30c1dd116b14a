//! Checks a file against its piece table. The pieces are independent, so each thread checks several
//! at once, in vector lanes.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::FileExt,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use modelcache_manifest::Digest;

use crate::hash::{FileHasher, Hashed, Midstate, PIECE_BYTES, best_lane_count};

/// This much is read of each piece in turn. The slices of all lanes fit the processor's cache.
const SLICE_BYTES: usize = 64 << 10;

const MAX_THREADS: usize = 16;

/// How much of the machine a verification may use.
#[derive(Clone, Copy)]
pub struct Effort<'a> {
    pub threads: usize,
    /// Each thread calls this with the length of each read. It may sleep to limit the rate.
    pub on_read: &'a (dyn Fn(usize) + Sync),
}

impl Effort<'_> {
    pub const ONE_THREAD: Self = Self {
        threads: 1,
        on_read: &|_| (),
    };

    pub fn all_cores() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            threads: cores.min(MAX_THREADS),
            ..Self::ONE_THREAD
        }
    }
}

/// Hashes a file to its end, and also returns its piece table.
pub fn hash_with_table(file: &File, effort: Effort) -> io::Result<(Hashed, Vec<u8>)> {
    let mut hasher = FileHasher::default();
    let mut table = Vec::new();
    let mut piece = Vec::with_capacity(PIECE_BYTES);
    loop {
        file.take(PIECE_BYTES as u64).read_to_end(&mut piece)?;
        let Some(after) = hasher.add(&piece) else {
            break;
        };
        (effort.on_read)(PIECE_BYTES);
        table.extend(after.to_bytes());
        piece.clear();
    }
    Ok((hasher.finish(), table))
}

/// Full pieces that follow one another in a file, with their entries of the table.
#[derive(Clone, Debug)]
pub struct PieceRun {
    pub offset: u64,
    /// The state before the first piece, and then the state after each.
    pub states: Vec<Midstate>,
}

impl PieceRun {
    /// Divides the pieces from `offset` on into runs that one thread checks at once. `states` is
    /// as in a run.
    pub(super) fn split(offset: u64, states: &[Midstate]) -> Vec<Self> {
        let lanes = best_lane_count();
        let pieces = states.len() - 1;
        let run = |first: usize| Self {
            offset: offset + (first * PIECE_BYTES) as u64,
            states: states[first..=pieces.min(first + lanes)].into(),
        };
        (0..pieces).step_by(lanes).map(run).collect()
    }

    /// The recorded state after each piece.
    pub fn entries(&self) -> &[Midstate] {
        &self.states[1..]
    }

    /// Counts the pieces before the first one that is wrong or cannot be read.
    pub(super) fn count_right(&self, file: &File, on_read: impl Fn(usize)) -> usize {
        let mut states = self.states[..self.entries().len()].to_vec();
        let mut buffer = vec![0; states.len() * SLICE_BYTES];
        for start in (0..PIECE_BYTES).step_by(SLICE_BYTES) {
            for (lane, slice) in buffer.chunks_mut(SLICE_BYTES).enumerate() {
                let offset = self.offset + (lane * PIECE_BYTES + start) as u64;
                if lane < states.len() && file.read_exact_at(slice, offset).is_err() {
                    states.truncate(lane);
                }
            }
            on_read(states.len() * SLICE_BYTES);
            states = Midstate::after_each(states.into_iter().zip(buffer.chunks(SLICE_BYTES)));
        }
        let pairs = states.iter().zip(self.entries());
        pairs.take_while(|(found, entry)| found == entry).count()
    }
}

/// The state before a file's first piece, and then each whole entry of its table.
pub(super) fn states_in(table: &[u8]) -> Vec<Midstate> {
    let entries = table.as_chunks().0.iter().copied();
    let entries = entries.map(Midstate::from_bytes);
    std::iter::once(Midstate::START).chain(entries).collect()
}

/// Whether every piece leads from its entry of the table to the next, and the last one to the
/// digest. That proves the file.
pub(super) fn matches_table(file: &File, sha256: Digest, table: &[u8], effort: Effort) -> bool {
    let size = file.metadata().map_or(0, |found| found.len());
    let full_pieces = (size / PIECE_BYTES as u64) as usize;
    let states = states_in(table);
    let Some(states) = states.get(..=full_pieces) else {
        return false;
    };

    // A short piece follows the full ones, and may be empty. The state after it is the digest.
    let last_offset = (full_pieces * PIECE_BYTES) as u64;
    let mut last_piece = vec![0; (size - last_offset) as usize];
    (effort.on_read)(last_piece.len());
    file.read_exact_at(&mut last_piece, last_offset).is_ok()
        && states[full_pieces].after_piece(&last_piece, last_offset) == Midstate::of_digest(sha256)
        && are_all_right(file, &PieceRun::split(0, states), effort)
}

fn are_all_right(file: &File, runs: &[PieceRun], effort: Effort) -> bool {
    let next_run = AtomicUsize::new(0);
    let are_right = AtomicBool::new(true);
    let check_runs = || {
        while are_right.load(Relaxed)
            && let Some(run) = runs.get(next_run.fetch_add(1, Relaxed))
        {
            if run.count_right(file, effort.on_read) < run.entries().len() {
                are_right.store(false, Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..effort.threads.min(runs.len()) {
            scope.spawn(check_runs);
        }
        check_runs();
    });
    are_right.into_inner()
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::*;
    use crate::testing::noise;

    #[test]
    fn one_wrong_byte_in_any_piece_is_found_and_so_is_a_cut() {
        let content = noise(1, 19 * PIECE_BYTES + 5);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&content).unwrap();
        file.rewind().unwrap();
        let (hashed, table) = hash_with_table(&file, Effort::ONE_THREAD).unwrap();
        let effort = Effort {
            threads: 2,
            ..Effort::ONE_THREAD
        };
        let matches = || matches_table(&file, hashed.sha256, &table, effort);
        let whole = PieceRun {
            offset: 0,
            states: states_in(&table),
        };
        assert!(matches());

        for piece in 0..20 {
            let at = (piece * PIECE_BYTES + piece * 110_000).min(content.len() - 1);
            file.write_all_at(&[!content[at]], at as u64).unwrap();
            assert!(!matches(), "piece {piece}");
            assert_eq!(whole.count_right(&file, |_| ()), piece);
            file.write_all_at(&[content[at]], at as u64).unwrap();
        }

        file.set_len(7 * PIECE_BYTES as u64 - 1).unwrap();
        assert!(!matches());
        assert_eq!(whole.count_right(&file, |_| ()), 6);
    }
}
