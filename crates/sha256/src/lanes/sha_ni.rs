//! Two lanes, with the SHA instructions. Each instruction must wait for the one before it in its
//! stream, and the other stream's instructions fill that wait.

use std::arch::x86_64::*;

use bytemuck::must_cast;

use super::{Stream, fill_lanes};
use crate::constants::ROUND_CONSTANTS;

pub const LANES: usize = 2;

/// A state in the order that the instructions take. The words are named as in FIPS 180-4.
#[derive(Clone, Copy)]
struct State {
    abef: __m128i,
    cdgh: __m128i,
}

impl State {
    fn from_words([a, b, c, d, e, f, g, h]: [u32; 8]) -> Self {
        Self {
            abef: must_cast([f, e, b, a]),
            cdgh: must_cast([h, g, d, c]),
        }
    }

    fn to_words(self) -> [u32; 8] {
        let [f, e, b, a]: [u32; 4] = must_cast(self.abef);
        let [h, g, d, c]: [u32; 4] = must_cast(self.cdgh);
        [a, b, c, d, e, f, g, h]
    }
}

/// Hashes one or two streams that have equally many blocks.
#[target_feature(enable = "sha,sse4.1")]
pub fn compress(streams: &mut [Stream]) {
    let lanes: [_; LANES] = fill_lanes(streams);
    let mut states = lanes.map(|lane| State::from_words(lane.state));
    for (first, second) in lanes[0].blocks.iter().zip(lanes[1].blocks) {
        let mut words = [load_block(first), load_block(second)];
        let mut working = states;
        for group in 0..4 {
            four_rounds::<0>(&mut working, &mut words, group);
            four_rounds::<1>(&mut working, &mut words, group);
            four_rounds::<2>(&mut working, &mut words, group);
            four_rounds::<3>(&mut working, &mut words, group);
        }
        for (state, addend) in states.iter_mut().zip(working) {
            state.abef = _mm_add_epi32(state.abef, addend.abef);
            state.cdgh = _mm_add_epi32(state.cdgh, addend.cdgh);
        }
    }
    for (stream, state) in streams.iter_mut().zip(states) {
        stream.state = state.to_words();
    }
}

#[inline]
#[target_feature(enable = "sse4.1")]
fn load_block(block: &[u8; 64]) -> [__m128i; 4] {
    let big_endian = _mm_set_epi32(0x0c0d0e0f, 0x08090a0b, 0x04050607, 0x00010203);
    let mut words: [__m128i; 4] = must_cast(*block);
    for quarter in &mut words {
        *quarter = _mm_shuffle_epi8(*quarter, big_endian);
    }
    words
}

/// Runs four of a group's sixteen rounds in each lane, and replaces their words by the next
/// group's.
#[inline]
#[target_feature(enable = "sha,sse4.1")]
fn four_rounds<const AT: usize>(
    states: &mut [State; LANES],
    words: &mut [[__m128i; 4]; LANES],
    group: usize,
) {
    let constants = must_cast(ROUND_CONSTANTS.as_chunks::<4>().0[4 * group + AT]);
    for (state, words) in states.iter_mut().zip(words) {
        let terms = _mm_add_epi32(words[AT], constants);
        let upper_terms = _mm_unpackhi_epi64(terms, terms);
        state.cdgh = _mm_sha256rnds2_epu32(state.cdgh, state.abef, terms);
        state.abef = _mm_sha256rnds2_epu32(state.abef, state.cdgh, upper_terms);

        if group < 3 {
            let latest = words[(AT + 3) % 4];
            let early = _mm_sha256msg1_epu32(words[AT], words[(AT + 1) % 4]);
            let middle = _mm_alignr_epi8::<4>(latest, words[(AT + 2) % 4]);
            words[AT] = _mm_sha256msg2_epu32(_mm_add_epi32(early, middle), latest);
        }
    }
}
