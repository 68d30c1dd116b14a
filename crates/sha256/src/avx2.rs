//! FIPS 180-4, section 6.2.2. A block's message schedule does not depend on the state, so eight are made at once, in loops
//! that the compiler turns into vector instructions.

const LANES: usize = 8;
type Words = [u32; LANES];

/// The first 32 bits of the fractions of the cube roots of the first 64 primes.
const CONSTANTS: [u32; 64] = {
    let mut constants = [0; 64];
    let mut found = 0;
    let mut number = 2_u128;
    while found < 64 {
        let mut divisor = 2;
        while number % divisor != 0 {
            divisor += 1;
        }
        if divisor == number {
            let mut root = 0_u128;
            let mut bit = 1 << 35;
            while bit > 0 {
                if (root | bit).pow(3) <= number << 96 {
                    root |= bit;
                }
                bit >>= 1;
            }
            constants[found] = root as u32;
            found += 1;
        }
        number += 1;
    }
    constants
};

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

/// Gives each round's word plus its constant.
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
            terms[round][lane] = words[round][lane].wrapping_add(CONSTANTS[round]);
        }
    }
}

#[inline(always)]
fn rounds(state: &mut [u32; 8], terms: &[Words; 64], lane: usize) {
    let mut working = *state;
    // After eight rounds each word is back in its register, so none is moved.
    for eight in terms.as_chunks::<8>().0 {
        for term in eight {
            let [a, b, c, d, e, f, g, h] = working;
            let first = h
                .wrapping_add(term[lane])
                .wrapping_add((e & f) ^ (!e & g))
                .wrapping_add(e.rotate_right(6) ^ e.rotate_right(11) ^ e.rotate_right(25));
            let second = (a.rotate_right(2) ^ a.rotate_right(13) ^ a.rotate_right(22))
                .wrapping_add(((a ^ b) & (b ^ c)) ^ b);
            working = [
                first.wrapping_add(second),
                a,
                b,
                c,
                d.wrapping_add(first),
                e,
                f,
                g,
            ];
        }
    }
    for (word, more) in state.iter_mut().zip(working) {
        *word = word.wrapping_add(more);
    }
}
