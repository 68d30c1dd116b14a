//! SHA-256's compression function for processors with AVX2, after FIPS 180-4, section 6.2.2.
//!
//! A block's message schedule does not depend on the state, so the schedules of eight blocks are
//! computed at once, in loops that the compiler turns into vector instructions. The rounds then run
//! on one block after another.

use crate::constants::ROUND_CONSTANTS;

/// How many blocks are in a batch, which is how many words fit in an AVX2 register.
const LANES: usize = 8;

/// One word for each block of a batch.
type Words = [u32; LANES];

#[target_feature(enable = "avx2,bmi1,bmi2")]
pub fn compress(state: &mut [u32; 8], batches: &[[[u8; 64]; LANES]]) {
    let mut terms = [[0; LANES]; 64];
    for blocks in batches {
        schedule(blocks, &mut terms);
        for lane in 0..LANES {
            rounds(state, &terms, lane);
        }
    }
}

/// Computes the message schedules of a batch. Writes each round's word plus that round's constant
/// to `terms`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "a lane indexes several rounds")]
fn schedule(blocks: &[[u8; 64]; LANES], terms: &mut [Words; 64]) {
    let mut words = [[0_u32; LANES]; 64];
    for (lane, block) in blocks.iter().enumerate() {
        for (round, bytes) in block.as_chunks().0.iter().enumerate() {
            words[round][lane] = u32::from_be_bytes(*bytes);
        }
    }

    for round in 16..64 {
        for lane in 0..LANES {
            let early = words[round - 15][lane];
            let late = words[round - 2][lane];
            words[round][lane] = words[round - 16][lane]
                .wrapping_add(early.rotate_right(7) ^ early.rotate_right(18) ^ (early >> 3))
                .wrapping_add(words[round - 7][lane])
                .wrapping_add(late.rotate_right(17) ^ late.rotate_right(19) ^ (late >> 10));
        }
    }

    for round in 0..64 {
        for lane in 0..LANES {
            terms[round][lane] = words[round][lane].wrapping_add(ROUND_CONSTANTS[round]);
        }
    }
}

/// Runs the 64 rounds of the block in `lane`. The variables are named as in FIPS 180-4.
#[inline(always)]
fn rounds(state: &mut [u32; 8], terms: &[Words; 64], lane: usize) {
    let mut working = *state;
    // The rounds run in groups of eight. After eight rounds each word is back in its register, so
    // the compiler need not move any.
    for group in terms.as_chunks::<8>().0 {
        for term in group {
            let [a, b, c, d, e, f, g, h] = working;
            let t1 = h
                .wrapping_add(term[lane])
                .wrapping_add((e & f) ^ (!e & g))
                .wrapping_add(e.rotate_right(6) ^ e.rotate_right(11) ^ e.rotate_right(25));
            let t2 = (a.rotate_right(2) ^ a.rotate_right(13) ^ a.rotate_right(22))
                .wrapping_add(((a ^ b) & (b ^ c)) ^ b);
            working = [t1.wrapping_add(t2), a, b, c, d.wrapping_add(t1), e, f, g];
        }
    }

    for (word, addend) in state.iter_mut().zip(working) {
        *word = word.wrapping_add(addend);
    }
}
