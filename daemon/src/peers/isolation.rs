//! Whether an origin's reader has been cut off. Its followers have then gone on without it, and until the control plane
//! says so, it would read the same bytes a second time.

use std::ops::Range;

use tokio::time::Instant;

use super::client::SILENCE;

#[derive(Default)]
pub struct Isolation {
    /// The last sign of the network, once this node reads the origin for others.
    last_contact: Option<Instant>,
    last_gap: Option<Range<Instant>>,
}

impl Isolation {
    pub fn note_peer(&mut self, now: Instant) {
        if let Some(last) = &mut self.last_contact {
            let last = std::mem::replace(last, now);
            if now >= last + SILENCE {
                self.last_gap = Some(last..now);
            }
        }
    }

    pub fn note_origin(&mut self, now: Instant, has_readers: bool) {
        self.note_peer(now);
        self.last_contact = has_readers.then_some(now);
    }

    /// The end of a gap that the route has not caught up with.
    pub fn doubts_route_since(&self, routed_at: Option<Instant>) -> Option<Instant> {
        self.last_gap.as_ref().filter(|gap| routed_at.is_none_or(|at| at < gap.start + SILENCE)).map(|gap| gap.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clock() -> impl Fn(u64) -> Instant {
        let start = Instant::now();
        move |seconds| start + std::time::Duration::from_secs(seconds)
    }

    #[test]
    fn a_route_is_doubted_after_a_gap_until_a_later_one_comes() {
        let (at, mut isolation) = (clock(), Isolation::default());
        isolation.note_origin(at(0), true);
        isolation.note_peer(at(12));
        isolation.note_origin(at(13), true);
        let doubts = [None, Some(at(1)), Some(at(11))].map(|routed_at| isolation.doubts_route_since(routed_at));
        assert_eq!(doubts, [Some(at(12)), Some(at(12)), None]);
    }

    #[test]
    fn a_slow_start_a_lone_reader_and_a_stalled_origin_raise_no_doubt() {
        let (at, mut isolation) = (clock(), Isolation::default());
        isolation.note_peer(at(0));
        isolation.note_origin(at(30), false);
        isolation.note_origin(at(60), true);
        (61..90).for_each(|second| isolation.note_peer(at(second)));
        isolation.note_origin(at(90), true);
        assert_eq!(isolation.doubts_route_since(Some(at(0))), None);
    }
}
