//! Detects that a node which reads the origin for others has been cut off. Its peers have then gone
//! on without it. Until it gets a new route, it would read the same bytes a second time.

use std::ops::Range;

use tokio::time::Instant;

use super::client::READ_TIMEOUT;

#[derive(Clone, Default)]
pub struct Isolation {
    /// The last sign that the network works. It is kept only while this node reads the origin for
    /// others.
    last_contact: Option<Instant>,
    last_gap: Option<Range<Instant>>,
}

impl Isolation {
    pub fn note_peer(&mut self, now: Instant) {
        if let Some(last) = &mut self.last_contact {
            let last = std::mem::replace(last, now);
            if now >= last + READ_TIMEOUT {
                self.last_gap = Some(last..now);
            }
        }
    }

    pub fn note_origin(&mut self, now: Instant, has_readers: bool) {
        self.note_peer(now);
        self.last_contact = has_readers.then_some(now);
    }

    /// Returns the end of the last gap, if the route is from before the peers could have noticed
    /// it.
    pub fn route_is_stale_since(&self, routed_at: Option<Instant>) -> Option<Instant> {
        self.last_gap
            .as_ref()
            .filter(|gap| routed_at.is_none_or(|at| at < gap.start + READ_TIMEOUT))
            .map(|gap| gap.end)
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
    fn a_route_is_stale_after_a_gap_until_a_later_one_comes() {
        let (at, mut isolation) = (clock(), Isolation::default());
        isolation.note_origin(at(0), true);
        isolation.note_peer(at(12));
        isolation.note_origin(at(13), true);
        let stale_since = [None, Some(at(1)), Some(at(11))]
            .map(|routed_at| isolation.route_is_stale_since(routed_at));
        assert_eq!(stale_since, [Some(at(12)), Some(at(12)), None]);
    }

    #[test]
    fn a_slow_start_a_lone_reader_and_a_stalled_origin_make_no_route_stale() {
        let (at, mut isolation) = (clock(), Isolation::default());
        isolation.note_peer(at(0));
        isolation.note_origin(at(30), false);
        isolation.note_origin(at(60), true);
        (61..90).for_each(|second| isolation.note_peer(at(second)));
        isolation.note_origin(at(90), true);
        assert_eq!(isolation.route_is_stale_since(Some(at(0))), None);
    }
}
