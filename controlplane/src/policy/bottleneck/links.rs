//! Finds the nodes whose transfers with peers are much slower than those between other nodes.
//!
//! A slow transfer may be the fault of either end. The sender is at fault only if a second
//! measurement clears the receiver. Until then the receiver counts as slow. It moves to another
//! parent or its children move to the sender, which gives that second measurement.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use modelcache_manifest::NodeName;

use super::{Fault, Findings, Swarm, readers::Readers};

/// A rate is slow if a good one is this many times as high.
const SLOWER_BY: u64 = 8;
/// A slow transfer does harm only if the receiver is this many bytes and seconds behind the sender,
/// and has this many seconds left.
const MIN_BACKLOG_BYTES: u64 = 4 << 20;
const MIN_BACKLOG_SECONDS: u64 = 1;
const MIN_SECONDS_LEFT: u64 = 5;
/// A suspected node is reported, or replaced as a reader, only after this long. A node that is busy
/// for a moment shows a fast transfer sooner.
const CONFIRMED_AFTER: Duration = Duration::from_millis(1500);
const RANK_OF_A_SLOW_LINK: i64 = -2;

/// A node stays in these sets after the routes have changed, until it shows a fast transfer.
#[derive(Default)]
pub struct Links {
    slow_senders: BTreeSet<NodeName>,
    /// Each slow receiver, with the senders that were slow to it.
    slow_receivers: HashMap<NodeName, BTreeSet<NodeName>>,
    /// Since when each node in those sets has been at either end of a slow transfer.
    suspected_since: HashMap<NodeName, Instant>,
    /// The latest rate from each sender to each receiver. They are kept here, since a node's rates
    /// leave its reports when it finishes.
    rates: HashMap<(NodeName, NodeName), u64>,
    /// The upper quartile of those. The very best may be from one piece at a quiet moment.
    good_rate: u64,
    fast_senders: BTreeSet<NodeName>,
    fast_receivers: BTreeSet<NodeName>,
}

impl Links {
    pub(super) fn observe(
        &mut self,
        swarm: &Swarm,
        readers: &Readers,
        now: Instant,
        findings: &mut Findings,
    ) {
        let witnesses = self.sort_rates(swarm);
        for (receiver, node, fetch) in swarm.fetching() {
            for (sender, backlog) in swarm.backlogs(node) {
                let Some(&rate) = fetch.peer_rates.get(sender) else {
                    continue;
                };
                let does_harm = backlog.available
                    >= MIN_BACKLOG_BYTES.max(rate.saturating_mul(MIN_BACKLOG_SECONDS))
                    && backlog.left >= rate.saturating_mul(MIN_SECONDS_LEFT);
                if !self.is_slow(rate) || !does_harm {
                    continue;
                }
                if witnesses[sender] > 1 {
                    self.slow_senders.insert(sender.clone());
                }
                self.slow_receivers
                    .entry(receiver.clone())
                    .or_default()
                    .insert(sender.clone());
            }
        }
        for receiver in &self.fast_receivers {
            self.slow_senders
                .extend(self.slow_receivers.remove(receiver).unwrap_or_default());
        }

        self.slow_senders
            .retain(|node| !self.fast_senders.contains(node) && swarm.0.contains_key(node));
        self.slow_receivers.retain(|node, senders| {
            !senders.is_subset(&self.slow_senders) && swarm.0.contains_key(node)
        });
        self.update_suspects(now);
        self.add_to(findings, readers, now);
    }

    fn update_suspects(&mut self, now: Instant) {
        let earlier = std::mem::take(&mut self.suspected_since);
        let senders = self
            .slow_receivers
            .values()
            .flatten()
            .chain(&self.slow_senders);
        for node in senders.chain(self.slow_receivers.keys()) {
            let since = earlier.get(node).copied().unwrap_or(now);
            self.suspected_since.insert(node.clone(), since);
        }
    }

    fn is_slow(&self, rate: u64) -> bool {
        rate < self.good_rate / SLOWER_BY
    }

    /// Notes who has shown a fast transfer. Returns how many receivers find each sender slow.
    fn sort_rates<'a>(&mut self, swarm: &Swarm<'a>) -> HashMap<&'a NodeName, usize> {
        let rates = || {
            swarm.fetching().flat_map(|(receiver, _, fetch)| {
                fetch
                    .peer_rates
                    .iter()
                    .map(move |(sender, rate)| (sender, receiver, *rate))
            })
        };
        for (sender, receiver, rate) in rates() {
            self.rates.insert((sender.clone(), receiver.clone()), rate);
        }
        let mut sorted: Vec<_> = self.rates.values().copied().collect();
        sorted.sort_unstable();
        self.good_rate = sorted.get(sorted.len() * 3 / 4).copied().unwrap_or(0);

        self.fast_senders.clear();
        self.fast_receivers.clear();
        let mut witnesses = HashMap::new();
        for (sender, receiver, rate) in rates() {
            if self.is_slow(rate) {
                *witnesses.entry(sender).or_default() += 1;
            } else {
                self.fast_senders.insert(sender.clone());
                self.fast_receivers.insert(receiver.clone());
            }
        }
        witnesses
    }

    fn add_to(&self, findings: &mut Findings, readers: &Readers, now: Instant) {
        let is_confirmed = |node: &NodeName| now >= self.suspected_since[node] + CONFIRMED_AFTER;
        for node in self.slow_senders.iter().chain(self.slow_receivers.keys()) {
            findings.poor_parents.insert(node.clone());
            findings
                .reader_ranks
                .insert(node.clone(), RANK_OF_A_SLOW_LINK);
        }
        for node in self.slow_senders.iter().filter(|node| is_confirmed(node)) {
            findings.faults.insert(node.clone(), Fault::SlowLink);
            // A node that had the revision before is never replaced by the origin, which may be
            // out of reach by now.
            if readers.has_been(node) {
                findings.poor_readers.insert(node.clone());
            }
        }
        for (node, senders) in &self.slow_receivers {
            let is_at_fault = senders.len() > 1 || !senders.is_disjoint(&self.fast_senders);
            if is_at_fault && is_confirmed(node) {
                findings.faults.insert(node.clone(), Fault::SlowLink);
            } else {
                findings
                    .doubtful_parents
                    .insert(node.clone(), senders.clone());
            }
        }
    }
}
