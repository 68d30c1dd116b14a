//! Tells a former leader from one whose epoch is only low. No I/O.
//!
//! A former leader has a lower epoch than its successor. But so has a control plane whose state was
//! restored, or that follows one whose clock was ahead. The difference is that those last.

use std::time::{Duration, Instant};

/// A leader that has lost its Lease stops within 10 s.
const LONGER_THAN_A_FORMER_LEADER_LASTS: Duration = Duration::from_secs(12);

#[derive(Default)]
pub struct Epochs {
    accepted: u64,
    /// The lower epoch that was offered last, and since when it has been.
    refused: Option<(u64, Instant)>,
}

impl Epochs {
    pub fn accept(&mut self, epoch: u64, now: Instant) -> bool {
        if epoch < self.accepted {
            let since = match self.refused {
                Some((refused, since)) if refused == epoch => since,
                _ => now,
            };
            self.refused = Some((epoch, since));
            if now - since < LONGER_THAN_A_FORMER_LEADER_LASTS {
                return false;
            }
            tracing::warn!(
                "following a control plane whose epoch has gone back, as after a restore or a jump of its clock"
            );
        }
        self.accepted = epoch;
        self.refused = None;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lower_epoch_is_followed_only_once_it_has_outlasted_any_former_leader() {
        let start = Instant::now();
        let mut epochs = Epochs::default();
        let mut offer = |epoch, seconds| epochs.accept(epoch, start + Duration::from_secs(seconds));
        assert!(offer(9, 0));
        assert!(!offer(5, 1));
        // The present leader answers in between, so the count starts again.
        assert!(offer(9, 2));
        assert!(!offer(5, 20) && !offer(4, 30) && !offer(4, 41));
        assert!(offer(4, 42) && offer(5, 43));
    }
}
