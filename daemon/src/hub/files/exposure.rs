//! What callers have been sent of one file before it was verified. No I/O.

use std::{collections::BTreeSet, net::IpAddr, ops::Range};

use modelcache_manifest::Digest;
use modelcache_store::hash::PIECE_BYTES;
use modelcache_transfer::Checkpoint;

/// Beyond this, the file is verified before more is sent. It allows 64 GiB in ranges of 4 MiB.
const MAX_CLAIMS: usize = 16_384;

/// Says what some bytes were, so that they can be compared with the verified file.
#[derive(Clone, Debug, PartialEq)]
pub enum Claim {
    /// It stands for all bytes up to the checkpoint, since a caller that resumes has those too.
    Start(Checkpoint),
    Sample(Range<u64>, Digest),
}

#[derive(Clone, Default)]
pub struct Exposure {
    pub claims: Vec<Claim>,
    pub callers: BTreeSet<IpAddr>,
    /// The claims' ranges, merged and sorted.
    covered: Vec<Range<u64>>,
    pub sampled_bytes: u64,
}

impl Claim {
    fn range(&self) -> Range<u64> {
        match self {
            Self::Start(checkpoint) => 0..checkpoint.pieces * PIECE_BYTES as u64,
            Self::Sample(range, _) => range.clone(),
        }
    }

    /// Whether this one is wrong whenever the other is.
    pub fn implies(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Start(own), Self::Start(other)) => {
                own.attempt == other.attempt && own.pieces >= other.pieces
            }
            _ => self == other,
        }
    }
}

impl Exposure {
    pub fn add(&mut self, claim: Claim) {
        if self.claims.iter().any(|known| known.implies(&claim)) {
            return;
        }
        self.claims.retain(|known| !claim.implies(known));
        if let Claim::Sample(range, _) = &claim {
            self.sampled_bytes += range.end - range.start;
        }
        self.cover(claim.range());
        self.claims.push(claim);
    }

    fn cover(&mut self, mut range: Range<u64>) {
        let first = self
            .covered
            .partition_point(|other| other.end < range.start);
        let after = self
            .covered
            .partition_point(|other| other.start <= range.end);
        for other in &self.covered[first..after] {
            range = range.start.min(other.start)..range.end.max(other.end);
        }
        self.covered.splice(first..after, [range]);
    }

    /// Whether a caller could have all of a file of this size, or no more can be remembered.
    pub fn must_be_verified(&self, size: u64) -> bool {
        self.covered.first() == Some(&(0..size)) || self.claims.len() >= MAX_CLAIMS
    }

    /// Forgets the claims that have been found right.
    pub fn forget(&mut self, right: &[Claim]) {
        let mut claims = std::mem::take(&mut self.claims);
        claims.retain(|claim| !right.iter().any(|right| right.implies(claim)));
        self.covered.clear();
        self.sampled_bytes = 0;
        claims.into_iter().for_each(|claim| self.add(claim));
    }
}

#[cfg(test)]
mod tests {
    use modelcache_store::hash::Midstate;

    use super::*;

    const PIECE: u64 = PIECE_BYTES as u64;

    fn start(attempt: u64, pieces: u64) -> Claim {
        Claim::Start(Checkpoint {
            attempt,
            pieces,
            state: Midstate::START,
        })
    }

    fn sample(range: Range<u64>) -> Claim {
        Claim::Sample(range, Digest::of(""))
    }

    #[test]
    fn a_file_must_be_verified_once_its_last_gap_is_sent_in_whatever_order() {
        let size = 3 * PIECE + 10;
        let claims = [
            sample(3 * PIECE..size),
            start(1, 2),
            sample(2 * PIECE - 5..3 * PIECE),
        ];
        for order in [
            [0, 1, 2],
            [0, 2, 1],
            [1, 0, 2],
            [1, 2, 0],
            [2, 0, 1],
            [2, 1, 0],
        ] {
            let mut exposure = Exposure::default();
            let verdicts = order.map(|index| {
                exposure.add(claims[index].clone());
                exposure.must_be_verified(size)
            });
            assert_eq!(verdicts, [false, false, true], "{order:?}");
        }
    }

    #[test]
    fn each_attempt_keeps_its_furthest_claim_until_that_is_found_right() {
        let mut exposure = Exposure::default();
        for claim in [
            start(1, 2),
            start(1, 5),
            start(1, 3),
            start(2, 1),
            sample(0..7),
            sample(0..7),
        ] {
            exposure.add(claim);
        }
        assert_eq!(exposure.claims, [start(1, 5), start(2, 1), sample(0..7)]);
        assert_eq!(exposure.sampled_bytes, 7);

        exposure.forget(&[start(1, 4), start(2, 1), sample(0..7)]);
        assert_eq!(exposure.claims, [start(1, 5)]);
    }
}
