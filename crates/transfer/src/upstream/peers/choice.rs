//! Decides which peers are asked for a piece. No I/O.

use std::time::Duration;

use modelcache_store::hash::PIECE_BYTES;
use tokio::time::Instant;

/// A parent that is this many times slower than another would hold up that one's pieces.
const SLOWER_BY: f64 = 4.0;
/// A peer that sends less than this in a second is reported as slow.
const SLOW_RATE: f64 = PIECE_BYTES as f64;
const MIN_LATE_TIME: Duration = Duration::from_millis(250);
/// A piece is late once another parent could have sent this many in its time.
const LATE_AFTER_PIECES: f64 = 4.0;
/// The time after which a parent of unknown rate is asked too.
const LATE_WITHOUT_RATE: Duration = Duration::from_secs(2);
/// A spare usually has a piece a moment before the parents. Only a longer lead says that they fail.
const SPARE_LEAD_TIME: Duration = Duration::from_secs(1);
/// A parent that was outrun gets another chance after this long.
const OUTRUN_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Parent,
    /// A parent whose piece another has sent sooner, though it was asked later. It says when.
    Outrun(Instant),
    /// It is not read, since its bandwidth belongs to its own children.
    Spare,
    /// A spare that has had an overdue piece since this time.
    SpareAhead(Instant),
    /// A spare that has not answered.
    Failed,
}

impl Role {
    pub fn is_parent(self) -> bool {
        matches!(self, Self::Parent | Self::Outrun(_))
    }
}

/// A peer, as the choice for one piece sees it.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub role: Role,
    pub has_piece: bool,
    /// In bytes a second.
    pub rate: Option<f64>,
}

impl Candidate {
    fn can_send(&self) -> bool {
        self.has_piece && self.role.is_parent()
    }

    fn is_much_better_than(&self, other: &Self) -> bool {
        if (self.role == Role::Parent) != (other.role == Role::Parent) {
            return self.role == Role::Parent;
        }
        self.rate
            .zip(other.rate)
            .is_some_and(|(own, other)| own > other * SLOWER_BY)
    }
}

/// Whether the candidate should send the piece, once its link has room.
pub fn takes_piece(candidate: &Candidate, all: &[Candidate]) -> bool {
    let is_better = |other: &Candidate| other.can_send() && other.is_much_better_than(candidate);
    candidate.can_send() && !all.iter().any(is_better)
}

pub fn is_slow(candidate: &Candidate) -> bool {
    candidate.rate.is_some_and(|rate| rate < SLOW_RATE)
}

/// The candidate to ask as well for a piece that has been in flight for this long, if any.
pub fn hedge_at(candidates: &[Candidate], waited: Duration) -> Option<usize> {
    let late_after = |candidate: &Candidate| match candidate.rate {
        Some(rate) => {
            let seconds = LATE_AFTER_PIECES * PIECE_BYTES as f64 / rate.max(1.0);
            MIN_LATE_TIME.max(Duration::from_secs_f64(seconds))
        }
        None => LATE_WITHOUT_RATE,
    };
    (0..candidates.len())
        .filter(|index| candidates[*index].can_send() && waited >= late_after(&candidates[*index]))
        .min_by_key(|index| late_after(&candidates[*index]))
}

/// The candidates' next roles. One spare becomes a parent if it has long had an overdue piece.
pub fn roles_after(candidates: &[Candidate], is_overdue: bool, now: Instant) -> Vec<Role> {
    let mut roles: Vec<_> = candidates.iter().map(|candidate| candidate.role).collect();
    let is_long_ahead =
        |role: &Role| matches!(role, Role::SpareAhead(since) if now >= *since + SPARE_LEAD_TIME);
    let promoted = roles.iter().position(is_long_ahead).filter(|_| is_overdue);

    for (role, candidate) in roles.iter_mut().zip(candidates) {
        let is_ahead = is_overdue && candidate.has_piece && promoted.is_none();
        match *role {
            Role::Spare if is_ahead => *role = Role::SpareAhead(now),
            Role::SpareAhead(_) if !is_ahead => *role = Role::Spare,
            Role::Outrun(at) if now >= at + OUTRUN_TIME => *role = Role::Parent,
            _ => {}
        }
    }
    if let Some(index) = promoted {
        roles[index] = Role::Parent;
    }
    roles
}

#[cfg(test)]
mod tests {
    use super::{Role::*, *};

    fn having(role: Role, megabytes_a_second: Option<u32>) -> Candidate {
        Candidate {
            role,
            has_piece: true,
            rate: megabytes_a_second.map(|rate| f64::from(rate) * 1e6),
        }
    }

    fn lacking(role: Role) -> Candidate {
        Candidate {
            has_piece: false,
            ..having(role, Some(1000))
        }
    }

    fn takers<const N: usize>(all: [Candidate; N]) -> [bool; N] {
        all.map(|candidate| takes_piece(&candidate, &all))
    }

    #[test]
    fn every_parent_sends_unless_a_much_better_one_has_the_piece() {
        let parent = |rate| having(Parent, rate);
        assert_eq!(
            takers([parent(Some(10)), parent(Some(30)), parent(None)]),
            [true; 3]
        );
        assert_eq!(takers([parent(Some(10)), parent(Some(50))]), [false, true]);
        assert_eq!(takers([parent(Some(10)), lacking(Parent)]), [true, false]);
        assert_eq!(
            takers([parent(Some(1)), having(Outrun(Instant::now()), Some(99))]),
            [true, false]
        );
        assert_eq!(
            takers([lacking(Parent), having(Outrun(Instant::now()), None)]),
            [false, true]
        );
        assert_eq!(takers([lacking(Parent), having(Spare, None)]), [false; 2]);
    }

    #[test]
    fn a_parent_that_was_outrun_gets_another_chance() {
        let start = Instant::now();
        let role_at = |now| roles_after(&[having(Outrun(start), None)], false, now)[0];
        assert_eq!(
            [start, start + OUTRUN_TIME].map(role_at),
            [Outrun(start), Parent]
        );
    }

    #[test]
    fn a_late_piece_is_asked_of_the_fastest_other_parent() {
        let candidates = [
            having(Parent, Some(10)),
            having(Parent, Some(20)),
            having(Spare, Some(999)),
        ];
        let hedges = [100, 500, 5000].map(|ms| hedge_at(&candidates, Duration::from_millis(ms)));
        assert_eq!(hedges, [None, Some(1), Some(1)]);
    }

    #[test]
    fn one_spare_becomes_a_parent_after_it_has_long_had_an_overdue_piece() {
        let start = Instant::now();
        let later = start + SPARE_LEAD_TIME;
        let spares = [lacking(Spare), having(Spare, None), having(Spare, None)];
        assert_eq!(roles_after(&spares, false, start), [Spare; 3]);
        let roles = roles_after(&spares, true, start);
        assert_eq!(roles, [Spare, SpareAhead(start), SpareAhead(start)]);

        let ahead = [spares[0], having(roles[1], None), having(roles[2], None)];
        assert_eq!(roles_after(&ahead, true, start), roles);
        assert_eq!(roles_after(&ahead, false, later), [Spare; 3]);
        assert_eq!(roles_after(&ahead, true, later), [Spare, Parent, Spare]);
    }
}
