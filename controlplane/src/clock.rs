//! The wall clock, in the unit of stored state.

use std::time::UNIX_EPOCH;

/// Returns the seconds since 1970.
pub fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
