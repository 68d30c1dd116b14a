//! Eight lanes, with AVX2.

use std::arch::x86_64::*;

use bytemuck::must_cast;

use super::Stream;

pub const LANES: usize = 8;
type Vector = __m256i;

super::rounds::define_compress!("avx2");

/// Returns a vector for each of the sixteen words of the lanes' blocks at `index`.
#[inline]
#[target_feature(enable = "avx2")]
fn load_blocks(lanes: &[Stream; LANES], index: usize) -> [Vector; 16] {
    let big_endian = _mm_set_epi32(0x0c0d0e0f, 0x08090a0b, 0x04050607, 0x00010203);
    let big_endian = _mm256_set_m128i(big_endian, big_endian);
    let quarter_of = |lane: usize, quarter: usize| -> __m128i {
        must_cast(lanes[lane].blocks[index].as_chunks::<16>().0[quarter])
    };

    // Each half of a vector is transposed by itself, as a matrix of four lanes and four words.
    let mut words = [_mm256_setzero_si256(); 16];
    for (quarter, rows) in words.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        for (lane, row) in rows.iter_mut().enumerate() {
            let both = _mm256_set_m128i(quarter_of(lane + 4, quarter), quarter_of(lane, quarter));
            *row = _mm256_shuffle_epi8(both, big_endian);
        }
        for _ in 0..2 {
            *rows = [
                _mm256_unpacklo_epi32(rows[0], rows[2]),
                _mm256_unpackhi_epi32(rows[0], rows[2]),
                _mm256_unpacklo_epi32(rows[1], rows[3]),
                _mm256_unpackhi_epi32(rows[1], rows[3]),
            ];
        }
    }
    words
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
#[target_feature(enable = "avx2")]
fn add(one: Vector, other: Vector) -> Vector {
    _mm256_add_epi32(one, other)
}

#[inline]
#[target_feature(enable = "avx2")]
fn and(one: Vector, other: Vector) -> Vector {
    _mm256_and_si256(one, other)
}

#[inline]
#[target_feature(enable = "avx2")]
fn xor(one: Vector, other: Vector) -> Vector {
    _mm256_xor_si256(one, other)
}

#[inline]
#[target_feature(enable = "avx2")]
fn rotate(vector: Vector, bits: u32) -> Vector {
    let wrapped = _mm256_sllv_epi32(vector, from_words([32 - bits; LANES]));
    _mm256_or_si256(shift(vector, bits), wrapped)
}

#[inline]
#[target_feature(enable = "avx2")]
fn shift(vector: Vector, bits: u32) -> Vector {
    _mm256_srlv_epi32(vector, from_words([bits; LANES]))
}
