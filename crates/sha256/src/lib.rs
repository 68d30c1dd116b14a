//! SHA-256's compression function, at the best speed that the processor allows.
//!
//! Many GPU hosts have no SHA instructions. For those, the sha2 crate has only portable code, and
//! the libraries with faster code hide the intermediate state that a piece table needs. So this
//! crate uses its own AVX2 code on such hosts, and sha2 everywhere else.
//!
//! One stream is serial. But a piece table gives the state before each piece, so pieces can be
//! checked as independent streams. [`compress_many`] hashes several of those on one core.
//!
//! The crate starts no thread, and its only state is the measured speed of each method. It is
//! separate from the daemon so that test builds can optimise it.
//!
//! This crate is internal to modelcache and has no stable API.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod constants;
mod lanes;

use sha2::block_api::compress256;

pub use self::lanes::{Stream, best_lane_count, compress_many};

/// Updates a SHA-256 `state` with complete 64-byte blocks. It adds no padding.
pub fn compress(state: &mut [u32; 8], blocks: &[[u8; 64]]) {
    #[cfg(target_arch = "x86_64")]
    if !is_x86_feature_detected!("sha") {
        return compress_without_sha_instructions(state, blocks);
    }
    compress256(state, blocks);
}

#[cfg(target_arch = "x86_64")]
#[allow(
    unsafe_code,
    reason = "only a check at run time can show that the processor has a feature"
)]
fn compress_without_sha_instructions(state: &mut [u32; 8], mut blocks: &[[u8; 64]]) {
    if is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
    {
        // The AVX2 code takes eight blocks at a time, and sha2 takes those that are left over.
        let (batches, rest) = blocks.as_chunks();
        // SAFETY: the function is safe code that needs only the three features checked above.
        unsafe { avx2::compress(state, batches) };
        blocks = rest;
    }
    compress256(state, blocks);
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn any_state_and_number_of_blocks_gives_what_sha2_gives() {
        let mut random = fastrand::Rng::with_seed(7070);
        for count in 0..300 {
            let mut blocks = vec![[0; 64]; count];
            random.fill(blocks.as_flattened_mut());
            let mut ours: [u32; 8] = std::array::from_fn(|_| random.u32(..));
            let mut expected = ours;
            compress_without_sha_instructions(&mut ours, &blocks);
            compress256(&mut expected, &blocks);
            assert_eq!(ours, expected, "{count} blocks");
        }
    }
}
