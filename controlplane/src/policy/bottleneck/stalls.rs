//! Finds the nodes that have bytes to fetch, and fetch none.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use modelcache_manifest::{FetchReport, NodeName, ReplicaReport};

use super::{Fault, Findings, Swarm};

const STUCK_AFTER: Duration = Duration::from_secs(7);
/// A reader that was replaced is stuck if it fetches nothing from its new parent for this long.
/// Otherwise it may have been the origin that stalled.
const CONFIRMED_AFTER: Duration = Duration::from_secs(2);
/// A borrower waits this long for its lender, before it reads the origin.
const LOAN_TIME: Duration = Duration::from_secs(20);
/// A parent that has made no progress for this long may lack what its child needs next.
const PARENT_MOVES_WITHIN: Duration = Duration::from_secs(3);
/// A reader's rank falls by this much each time that it stalls, which outweighs any rate.
const RANK_OF_A_STALL: i64 = -10;

#[derive(Default)]
pub struct Stalls {
    nodes: HashMap<NodeName, History>,
    /// How many readers have stalled since any byte came from the origin.
    readers_in_a_row: u32,
    origin_bytes: u64,
}

#[derive(Default)]
struct History {
    /// A number that changes whenever the node makes progress.
    mark: u64,
    moved_at: Option<Instant>,
    /// Since when it has had bytes to read from the origin, and made no progress.
    idle_reader_since: Option<Instant>,
    /// The same for bytes that a parent has.
    idle_child_since: Option<Instant>,
    /// It has stalled, and has made no progress since.
    is_suspect: bool,
    is_stalled_reader: bool,
    stalls_as_reader: i64,
    is_proven_stuck: bool,
}

fn progress_mark(replica: &ReplicaReport, fetch: &FetchReport) -> u64 {
    let traffic = [replica.traffic.origin_bytes, replica.traffic.peer_bytes];
    let counts = fetch.shares_done.iter().copied().chain(traffic);
    counts.fold(0, u64::wrapping_add)
}

/// Returns for how long `condition` has held.
fn time_while(since: &mut Option<Instant>, condition: bool, now: Instant) -> Duration {
    *since = condition.then(|| since.unwrap_or(now));
    since.map_or(Duration::ZERO, |since| now - since)
}

impl Stalls {
    pub(super) fn observe(&mut self, swarm: &Swarm, now: Instant, findings: &mut Findings) {
        let traffic = swarm
            .0
            .values()
            .map(|node| node.replica.traffic.origin_bytes);
        let origin_bytes = traffic.fold(0, u64::wrapping_add);
        if std::mem::replace(&mut self.origin_bytes, origin_bytes) != origin_bytes {
            self.readers_in_a_row = 0;
        }
        // While the origin itself is down, each reader gets twice as long as the one before.
        let reader_limit = STUCK_AFTER * (1 << self.readers_in_a_row.min(8));
        let mut has_new_stall = false;

        for (name, node, fetch) in swarm.fetching() {
            let has_backlog = swarm.backlogs(node).iter().any(|(parent, backlog)| {
                let moved_at = self.nodes.get(*parent).and_then(|parent| parent.moved_at);
                let is_moving = moved_at.is_some_and(|at| now - at < PARENT_MOVES_WITHIN);
                backlog.available > 0 && (is_moving || !swarm.is_fetching(parent))
            });
            let history = self.nodes.entry(name.clone()).or_default();
            let mark = progress_mark(node.replica, fetch);
            if mark != history.mark {
                *history = History {
                    mark,
                    moved_at: Some(now),
                    stalls_as_reader: history.stalls_as_reader,
                    ..History::default()
                };
            }

            let is_reader = node.left_at_origin() > 0;
            let idle_as_reader = time_while(&mut history.idle_reader_since, is_reader, now);
            let limit = reader_limit + LOAN_TIME * u32::from(node.has_loans);
            let was_stalled_reader = history.is_stalled_reader;
            history.is_stalled_reader =
                is_reader && (was_stalled_reader || idle_as_reader >= limit);
            if history.is_stalled_reader && !was_stalled_reader {
                history.stalls_as_reader += 1;
                history.is_suspect = true;
                has_new_stall = true;
            }

            let idle_as_child = time_while(&mut history.idle_child_since, has_backlog, now);
            let child_limit = if history.is_suspect {
                CONFIRMED_AFTER
            } else {
                STUCK_AFTER
            };
            if idle_as_child >= child_limit {
                history.is_suspect = true;
                history.is_proven_stuck = !fetch.is_yielding;
            }
            history.add_to(findings, name);
        }
        self.readers_in_a_row += u32::from(has_new_stall);

        self.nodes.retain(|name, _| swarm.is_fetching(name));
    }
}

impl History {
    fn add_to(&self, findings: &mut Findings, name: &NodeName) {
        if self.is_stalled_reader || self.is_proven_stuck {
            findings.poor_readers.insert(name.clone());
        }
        if self.is_suspect {
            findings.poor_parents.insert(name.clone());
        }
        if self.stalls_as_reader > 0 {
            *findings.reader_ranks.entry(name.clone()).or_default() +=
                self.stalls_as_reader * RANK_OF_A_STALL;
        }
        if self.is_proven_stuck {
            findings.faults.insert(name.clone(), Fault::Stuck);
        }
    }
}
