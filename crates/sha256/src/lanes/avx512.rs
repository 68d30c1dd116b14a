//! Sixteen lanes, with AVX-512.

use std::arch::x86_64::*;

use bytemuck::must_cast;

use super::Stream;

pub const LANES: usize = 16;
type Vector = __m512i;

super::rounds::define_compress!("avx512f,avx512bw");

/// Returns a vector for each of the sixteen words of the lanes' blocks at `index`.
#[inline]
#[target_feature(enable = "avx512f,avx512bw")]
fn load_blocks(lanes: &[Stream; LANES], index: usize) -> [Vector; 16] {
    let big_endian = _mm512_set4_epi32(0x0c0d0e0f, 0x08090a0b, 0x04050607, 0x00010203);
    let mut rows = [_mm512_setzero_si512(); 16];
    for (row, lane) in rows.iter_mut().zip(lanes) {
        *row = _mm512_shuffle_epi8(must_cast(lane.blocks[index]), big_endian);
    }

    // Interleaving the two halves of a matrix four times transposes it.
    let low = from_words(std::array::from_fn(|at| (at / 2 + at % 2 * 16) as u32));
    let high = add(low, from_words([8; LANES]));
    for _ in 0..4 {
        let before = rows;
        for at in 0..8 {
            rows[2 * at] = _mm512_permutex2var_epi32(before[at], low, before[at + 8]);
            rows[2 * at + 1] = _mm512_permutex2var_epi32(before[at], high, before[at + 8]);
        }
    }
    rows
}

#[inline(always)]
fn from_words(words: [u32; LANES]) -> Vector {
    must_cast(words)
}

#[inline(always)]
fn to_words(vector: Vector) -> [u32; LANES] {
    must_cast(vector)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn add(one: Vector, other: Vector) -> Vector {
    _mm512_add_epi32(one, other)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn and(one: Vector, other: Vector) -> Vector {
    _mm512_and_si512(one, other)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn xor(one: Vector, other: Vector) -> Vector {
    _mm512_xor_si512(one, other)
}

#[inline]
#[target_feature(enable = "avx512f")]
fn rotate(vector: Vector, bits: u32) -> Vector {
    _mm512_rorv_epi32(vector, from_words([bits; LANES]))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn shift(vector: Vector, bits: u32) -> Vector {
    _mm512_srlv_epi32(vector, from_words([bits; LANES]))
}
