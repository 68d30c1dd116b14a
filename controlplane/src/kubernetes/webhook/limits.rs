//! Limits the memory and the API calls that callers of the webhooks can make the control plane use.
//!
//! Parsed JSON can take a hundred times the memory of its text. Each review is therefore given a
//! weight before it is parsed, and the total weight of the reviews in progress is limited.

use modelcache_manifest::{Error, Result};

/// The API server accepts objects of up to 3 MiB.
pub const MAX_REVIEW_BYTES: usize = 4 << 20;
/// The most JSON values in one review. A pod with 500 environment variables has about 6,000.
const MAX_VALUES: u32 = 50_000;
/// The most weight that all reviews in progress may have together.
pub const TOTAL_WEIGHT: u32 = 2 * MAX_VALUES;
/// Even small reviews are limited in number, since each calls the API server with the same account
/// that renews the Lease.
const MAX_CONCURRENT_REVIEWS: u32 = 32;
const MIN_WEIGHT: u32 = TOTAL_WEIGHT / MAX_CONCURRENT_REVIEWS;

/// Estimates the number of JSON values in a review from its punctuation. The estimate errs on the
/// high side, since punctuation inside strings counts too.
pub fn weight(review: &[u8]) -> Result<u32> {
    let values = review.iter().filter(|byte| b"{[,".contains(byte)).count();
    match u32::try_from(values) {
        Ok(values) if values <= MAX_VALUES => Ok(values.max(MIN_WEIGHT)),
        _ => Err(Error::invalid(format!(
            "the pod has more than {MAX_VALUES} values; make its spec smaller"
        ))),
    }
}
