//! Simulates downloads of one share along the real routes, with nodes that are slow or stuck.

use std::time::Duration;

use modelcache_manifest::{Digest, ModelKey, Request, Revision, Traffic, Verification};

use super::*;
use crate::policy::routes::routes;

const MB: u64 = 1_000_000;
const TICKS_A_SECOND: u64 = 2;

/// Rates are in MB/s.
#[derive(Clone, Copy)]
struct Node {
    origin_rate: u64,
    send_rate: u64,
    receive_rate: u64,
    joins_at_second: u64,
    /// From then on, its transfers with peers are those of a healthy node.
    recovers_at_second: u64,
    is_yielding: bool,
}

const HEALTHY: Node = Node {
    origin_rate: 100,
    send_rate: 1000,
    receive_rate: 1000,
    joins_at_second: 2,
    recovers_at_second: u64::MAX,
    is_yielding: false,
};
/// It starts alone, and so becomes the reader.
const FIRST: Node = Node {
    joins_at_second: 0,
    ..HEALTHY
};
/// It starts next, so that the healthy nodes read through it.
const SECOND: Node = Node {
    joins_at_second: 1,
    ..HEALTHY
};

struct Outcome {
    /// When the last two nodes both had everything.
    seconds: u64,
    /// Every fault that was reported at any time, with the node's index.
    faults: Vec<(usize, Fault)>,
    /// The nodes that read the origin, in order.
    readers: Vec<usize>,
}

struct Simulation<'a> {
    nodes: &'a [Node],
    revision: Revision,
    traffic: Vec<Traffic>,
    peer_rates: Vec<BTreeMap<NodeName, u64>>,
}

fn name(index: usize) -> NodeName {
    index.to_string().parse().unwrap()
}

fn index_of(name: &NodeName) -> usize {
    name.as_str().parse().unwrap()
}

impl Simulation<'_> {
    fn done(&self, index: usize) -> u64 {
        self.traffic[index].origin_bytes + self.traffic[index].peer_bytes
    }

    fn member(&self, index: usize) -> Member {
        let size = self.revision.bytes;
        let done = self.done(index);
        let state = if done < size {
            ReplicaState::Fetching
        } else {
            ReplicaState::Ready
        };
        let key = ModelKey::parse("", "m").unwrap();
        let replica = ReplicaReport {
            traffic: self.traffic[index],
            fetch: (done < size).then(|| {
                Box::new(FetchReport {
                    shares_done: vec![done],
                    shares_left: vec![size - done],
                    peer_rates: self.peer_rates[index].clone(),
                    is_yielding: self.nodes[index].is_yielding,
                    ..FetchReport::default()
                })
            }),
            ..ReplicaReport::new(key, self.revision.pin, state, done, size)
        };
        Member::reporting(name(index), replica)
    }

    fn transfer(&mut self, index: usize, supply: &Supply, second: u64) {
        let link_of = |node: Node| {
            if second < node.recovers_at_second {
                node
            } else {
                HEALTHY
            }
        };
        let node = self.nodes[index];
        let done = self.done(index);
        let Supply::Peers(peers) = supply else {
            let bytes = node.origin_rate * MB / TICKS_A_SECOND;
            self.traffic[index].origin_bytes += bytes.min(self.revision.bytes - done);
            return;
        };
        let parent = index_of(&peers.parents[0].node);
        let rate = link_of(node)
            .receive_rate
            .min(link_of(self.nodes[parent]).send_rate)
            * MB;
        let bytes = (rate / TICKS_A_SECOND).min(self.done(parent).saturating_sub(done));
        if bytes > 0 {
            self.traffic[index].peer_bytes += bytes;
            self.peer_rates[index].insert(name(parent), rate);
        }
    }
}

/// Runs for ten minutes at most.
fn download(megabytes: u64, nodes: &[Node]) -> Outcome {
    let mut simulation = Simulation {
        nodes,
        revision: Revision {
            pin: PinId(Digest::of("pin")),
            seal: None,
            identity: Request::parse("o/m", &[], &[], "").unwrap().identity(),
            commit: None,
            bytes: megabytes * MB,
            files: 1,
            verification: Verification::Verified,
            checksums: Default::default(),
            is_uploaded: false,
        },
        traffic: vec![Traffic::default(); nodes.len()],
        peer_rates: vec![BTreeMap::new(); nodes.len()],
    };
    let mut outcome = Outcome {
        seconds: 0,
        faults: Vec::new(),
        readers: Vec::new(),
    };
    let mut observer = Observer::default();
    let mut current = Routes::new();
    let start = Instant::now();

    for tick in 0..600 * TICKS_A_SECOND {
        outcome.seconds = tick / TICKS_A_SECOND;
        if (nodes.len() - 2..nodes.len()).all(|index| simulation.done(index) == megabytes * MB) {
            break;
        }
        let members: Vec<_> = (0..nodes.len())
            .filter(|index| nodes[*index].joins_at_second <= outcome.seconds)
            .map(|index| simulation.member(index))
            .collect();
        let now = start + Duration::from_millis(tick * 1000 / TICKS_A_SECOND);
        let findings = observer.observe(simulation.revision.pin, &members, &current, now);
        current = routes(&simulation.revision, &members, &current, &findings);

        for (node, fault) in &findings.faults {
            if !outcome.faults.contains(&(index_of(node), *fault)) {
                outcome.faults.push((index_of(node), *fault));
            }
        }
        for index in 0..nodes.len() {
            let route = current.get(&name(index));
            let Some(supply) = route.and_then(|route| route.supplies.first()) else {
                continue;
            };
            if *supply == Supply::Origin && outcome.readers.last() != Some(&index) {
                outcome.readers.push(index);
            }
            simulation.transfer(index, supply, outcome.seconds);
        }
    }
    outcome
}

#[test]
fn a_healthy_fleet_keeps_its_reader_and_reports_nobody() {
    let outcome = download(4000, &[FIRST, SECOND, HEALTHY, HEALTHY]);
    assert_eq!((outcome.readers, outcome.faults), (vec![0], vec![]));
    assert!(outcome.seconds <= 42, "{}", outcome.seconds);
}

#[test]
fn an_origin_that_is_slow_for_all_costs_one_change_of_reader_and_is_nobodys_fault() {
    let nodes = [FIRST, HEALTHY, HEALTHY].map(|node| Node {
        origin_rate: 10,
        ..node
    });
    let outcome = download(4000, &nodes);
    assert_eq!((outcome.readers.len(), outcome.faults), (2, vec![]));
}

#[test]
fn an_origin_that_is_down_is_tried_by_ever_fewer_readers_and_is_nobodys_fault() {
    let nodes = [FIRST, HEALTHY, HEALTHY].map(|node| Node {
        origin_rate: 0,
        ..node
    });
    let outcome = download(4000, &nodes);
    assert_eq!((outcome.readers.len(), outcome.faults), (7, vec![]));
}

#[test]
fn readers_are_not_measured_against_a_fast_one_that_cannot_send() {
    let unfit = Node {
        send_rate: 2,
        ..FIRST
    };
    let slower = Node {
        origin_rate: 20,
        ..HEALTHY
    };
    let outcome = download(8000, &[unfit, slower, slower, slower]);
    assert!(outcome.readers.len() <= 4, "{:?}", outcome.readers);
}

#[test]
fn a_slow_node_is_reported_and_costs_the_others_a_few_seconds() {
    let slow_origin_link = |node| Node {
        origin_rate: 2,
        ..node
    };
    let slow_sender = |node| Node {
        send_rate: 2,
        ..node
    };
    let slow_receiver = |node| Node {
        receive_rate: 2,
        ..node
    };
    for (first, second, fault) in [
        (slow_origin_link(FIRST), SECOND, (0, Fault::SlowOriginLink)),
        (slow_sender(FIRST), SECOND, (0, Fault::SlowLink)),
        (FIRST, slow_sender(SECOND), (1, Fault::SlowLink)),
        (FIRST, slow_receiver(SECOND), (1, Fault::SlowLink)),
    ] {
        let outcome = download(4000, &[first, second, HEALTHY, HEALTHY]);
        assert_eq!(outcome.faults, [fault]);
        assert!(outcome.seconds <= 47, "{fault:?}: {}", outcome.seconds);
    }
}

#[test]
fn a_node_that_is_slow_for_a_moment_is_neither_reported_nor_replaced() {
    let recovering = |node| Node {
        recovers_at_second: 3,
        ..node
    };
    let slow_sender = recovering(Node {
        send_rate: 2,
        ..FIRST
    });
    let slow_receiver = recovering(Node {
        receive_rate: 2,
        ..SECOND
    });
    for (first, second) in [(slow_sender, SECOND), (FIRST, slow_receiver)] {
        let outcome = download(4000, &[first, second, HEALTHY, HEALTHY]);
        assert_eq!((outcome.readers, outcome.faults), (vec![0], vec![]));
    }
}

#[test]
fn a_stuck_node_costs_at_most_fifteen_seconds_and_is_reported_unless_it_yields() {
    for (index, is_yielding) in [(0, false), (1, false), (0, true)] {
        let mut nodes = [FIRST, SECOND, HEALTHY, HEALTHY];
        nodes[index] = Node {
            origin_rate: 0,
            receive_rate: 0,
            is_yielding,
            ..nodes[index]
        };
        let outcome = download(4000, &nodes);
        let expected = Vec::from_iter((!is_yielding).then_some((index, Fault::Stuck)));
        assert_eq!(outcome.faults, expected);
        assert!(outcome.seconds <= 55, "{index}: {}", outcome.seconds);
    }
}
