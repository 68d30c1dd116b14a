//! How much of the control plane a caller of the webhooks can take. No I/O.
//!
//! Parsed JSON can take a hundred times the memory of its text, so a review is weighed before it is parsed.

use modelcache_manifest::{Error, Result};

/// The API server takes objects of 3 MiB.
pub const MAX_REVIEW_BYTES: usize = 4 << 20;
/// A pod with 500 variables has about 6,000.
const MAX_VALUES: u32 = 50_000;
/// The weight of all reviews that are being answered.
pub const TOTAL_WEIGHT: u32 = 2 * MAX_VALUES;
/// Each reads the API server under our name, as the Lease does.
const REVIEWS_AT_ONCE: u32 = 32;

/// At least as many as the review has values. Punctuation inside strings counts too.
pub fn weight(review: &[u8]) -> Result<u32> {
    let values = review.iter().filter(|byte| b"{[,".contains(byte)).count();
    let too_many = || {
        Error::invalid(format!(
            "the pod has more than {MAX_VALUES} values; make its spec smaller"
        ))
    };
    let values = u32::try_from(values)
        .ok()
        .filter(|values| *values <= MAX_VALUES)
        .ok_or_else(too_many)?;
    Ok(values.max(TOTAL_WEIGHT / REVIEWS_AT_ONCE))
}
