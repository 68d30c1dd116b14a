//! The nodes that exist, their daemons' connections, and what they last reported.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{
    Capacity, Error, ModelKey, Name, NodeName, NodeReport, ReplicaReport, Result,
};
use modelcache_proto::fleet::Errand;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::Engine;
use crate::decide::{Member, Placement};

/// Longer than a daemon's longest pause between attempts to connect.
const EXPECTED_FOR: Duration = Duration::from_secs(5);

/// Longer than a daemon takes to restart or upgrade.
const LOST_AFTER: Duration = Duration::from_secs(120);

/// What the shell knows of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub group: Name,
    /// Tells a machine from an earlier one of the same name.
    pub uid: String,
    /// Models do not wait for a node that is not live.
    pub is_live: bool,
    /// If empty, the daemon's own word counts.
    pub zone: String,
}

/// What a daemon says of itself.
#[derive(Clone, Default)]
pub struct Greeting {
    /// Empty until a daemon has connected.
    pub instance: String,
    pub address: String,
    pub zone: String,
    /// It asks for credentials only once it reads the origin.
    pub defers_access: bool,
}

#[derive(Clone)]
pub struct Node {
    pub membership: Membership,
    pub capacity: Capacity,
    pub copies: Arc<HashMap<ModelKey, Vec<ReplicaReport>>>,
    /// Since when no daemon is connected.
    pub silent_since: Option<Instant>,
    pub greeting: Greeting,
    pub(super) errands: Option<mpsc::Sender<Errand>>,
    /// Ends the daemon's stream.
    hang_up: CancellationToken,
}

/// One daemon's stream. Dropping it marks the node as disconnected.
pub struct Session {
    engine: Arc<Engine>,
    node: NodeName,
    pub hang_up: CancellationToken,
}

impl Node {
    fn new(membership: Membership) -> Self {
        Self {
            membership,
            capacity: Capacity::default(),
            copies: Arc::default(),
            silent_since: Some(Instant::now()),
            greeting: Greeting::default(),
            errands: None,
            hang_up: CancellationToken::new(),
        }
    }

    fn take(&mut self, report: NodeReport) -> Vec<ModelKey> {
        let mut copies: HashMap<_, Vec<_>> = HashMap::new();
        report.copies.into_iter().for_each(|copy| {
            copies
                .entry(copy.key.clone())
                .or_insert_with(|| Vec::with_capacity(1))
                .push(copy)
        });
        let differs = |key: &&ModelKey| copies.get(key) != self.copies.get(key);
        let altered = copies
            .keys()
            .chain(self.copies.keys())
            .filter(differs)
            .cloned()
            .collect();
        self.capacity = report.capacity;
        self.copies = Arc::new(copies);
        altered
    }

    fn take_changes(&mut self, changes: NodeReport) -> Vec<ModelKey> {
        self.capacity = changes.capacity;
        let altered = changes.copies.iter().map(|copy| copy.key.clone()).collect();
        for copy in changes.copies {
            let copies = Arc::make_mut(&mut self.copies)
                .entry(copy.key.clone())
                .or_insert_with(|| Vec::with_capacity(1));
            match copies.iter_mut().find(|it| it.pin == copy.pin) {
                Some(known) => *known = copy,
                None => copies.push(copy),
            }
        }
        altered
    }
}

impl Engine {
    /// `remembered` stands in until the daemon reports, and counts only for a node that is new to the engine.
    pub fn put_node(
        &self,
        name: NodeName,
        membership: Membership,
        remembered: impl FnOnce() -> NodeReport,
    ) {
        let mut nodes = self.nodes.lock().unwrap();
        match nodes.get_mut(&name) {
            Some(node) if node.membership == membership => return,
            Some(node)
                if (&node.membership.uid, &node.membership.group)
                    == (&membership.uid, &membership.group) =>
            {
                node.membership = membership;
            }
            _ => {
                let mut node = Node::new(membership);
                node.take(remembered());
                nodes
                    .insert(name, node)
                    .inspect(|replaced| replaced.hang_up.cancel());
            }
        }
        drop(nodes);
        self.announce_nodes();
    }

    /// Returns whether any node went.
    pub fn retain_nodes(&self, mut keep: impl FnMut(&NodeName, &Node) -> bool) -> bool {
        let gone: Vec<_> = self
            .nodes
            .lock()
            .unwrap()
            .extract_if(.., |name, node| !keep(name, node))
            .collect();
        gone.iter().for_each(|(_, node)| node.hang_up.cancel());
        if !gone.is_empty() {
            self.announce_nodes();
        }
        !gone.is_empty()
    }

    /// What a node has said counts no longer once its daemon has been silent this long.
    pub fn forget_copies_after(&self, silence: Duration) {
        let mut nodes = self.nodes.lock().unwrap();
        let silent = nodes.values_mut().filter(|node| {
            node.silent_since
                .is_some_and(|since| since.elapsed() >= silence)
        });
        let forgotten = silent
            .filter(|node| !node.copies.is_empty())
            .map(|node| node.copies = Arc::default())
            .count();
        drop(nodes);
        if forgotten > 0 {
            self.announce_nodes();
        }
    }

    fn announce_nodes(&self) {
        self.models
            .lock()
            .unwrap()
            .values()
            .for_each(|entry| entry.wake.notify_one());
        self.nodes_changed.send_replace(());
    }

    /// How long streams, models and the shell rest between two rounds of work. A round costs more with every node, and
    /// there are more changes, so without it the load would grow with the square.
    pub fn rest(&self) -> Duration {
        Duration::from_millis(
            self.nodes
                .lock()
                .unwrap()
                .len()
                .saturating_sub(16)
                .min(2000) as u64,
        )
    }

    pub fn node(&self, name: &NodeName) -> Option<Node> {
        self.nodes.lock().unwrap().get(name).cloned()
    }

    /// Sorted by name.
    pub fn nodes(&self) -> Vec<(NodeName, Node)> {
        self.nodes
            .lock()
            .unwrap()
            .iter()
            .map(|(name, node)| (name.clone(), node.clone()))
            .collect()
    }

    pub(super) fn members(&self, key: &ModelKey, placement: &Placement) -> Vec<Member> {
        let nodes = self.nodes.lock().unwrap();
        let placed = nodes.iter().filter(|(_, it)| {
            it.membership.is_live && placement.groups.contains_key(&it.membership.group)
        });
        let member = |(name, node): (&NodeName, &Node)| Member {
            name: name.clone(),
            group: node.membership.group.clone(),
            is_wanted: true,
            is_lost: node
                .silent_since
                .is_some_and(|since| since.elapsed() >= LOST_AFTER),
            free_bytes: (node.capacity.total_bytes > 0).then_some(node.capacity.free_bytes),
            is_connected: node.silent_since.is_none(),
            is_expected: node.greeting.instance.is_empty()
                && node
                    .silent_since
                    .is_some_and(|at| at.elapsed() < EXPECTED_FOR),
            address: node.greeting.address.clone(),
            zone: if node.membership.zone.is_empty() {
                &node.greeting.zone
            } else {
                &node.membership.zone
            }
            .clone(),
            copies: node.copies.get(key).cloned().unwrap_or_default(),
        };
        placed.map(member).collect()
    }

    /// A daemon's new stream replaces its old one. A second daemon under the same name is refused.
    pub fn connect(
        self: &Arc<Self>,
        name: &NodeName,
        greeting: Greeting,
        report: NodeReport,
        errands: mpsc::Sender<Errand>,
    ) -> Result<Session> {
        let hang_up = self.shutdown.child_token();
        {
            let mut nodes = self.nodes.lock().unwrap();
            let node = nodes
                .get_mut(name)
                .ok_or_else(|| Error::invalid(format!("node {name} is in no group")))?;
            if node.silent_since.is_none() && node.greeting.instance != greeting.instance {
                return Err(name_taken(name));
            }
            std::mem::replace(&mut node.hang_up, hang_up.clone()).cancel();
            node.silent_since = None;
            node.greeting = greeting;
            node.errands = Some(errands);
            node.take(report);
        }
        self.announce_nodes();
        Ok(Session {
            engine: self.clone(),
            node: name.clone(),
            hang_up,
        })
    }
}

pub fn name_taken(name: &NodeName) -> Error {
    Error::invalid(format!(
        "another daemon is connected as node {name}; give each daemon its own --node"
    ))
}

impl Session {
    /// Does nothing once the stream has been replaced.
    fn with_node<T>(&self, change: impl FnOnce(&mut Node) -> T) -> Option<T> {
        self.engine
            .nodes
            .lock()
            .unwrap()
            .get_mut(&self.node)
            .filter(|_| !self.hang_up.is_cancelled())
            .map(change)
    }

    pub fn report(&self, report: NodeReport, is_partial: bool) {
        let take = if is_partial {
            Node::take_changes
        } else {
            Node::take
        };
        let altered = self
            .with_node(|node| take(node, report))
            .unwrap_or_default();
        altered
            .iter()
            .filter_map(|key| self.engine.entry(key).ok())
            .for_each(|entry| entry.wake.notify_one());
        self.engine.nodes_changed.send_replace(());
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self
            .with_node(|node| node.silent_since = Some(Instant::now()))
            .is_some()
        {
            tracing::info!(node = %self.node, "the daemon has disconnected");
            self.engine.announce_nodes();
        }
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::{Digest, PinId, ReplicaState};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(7070),
            failure_persistence: None,
            ..Default::default()
        })]

        /// Each step gives the progress of three models with two revisions each, or leaves one out.
        #[test]
        fn changes_add_up_to_the_last_report(steps: Vec<[Option<bool>; 6]>) {
            let membership = Membership { group: "g".parse().unwrap(), uid: "".into(), is_live: true, zone: "".into() };
            let mut node = Node::new(membership); let mut sent = NodeReport::default();
            let mut states = [None; 6];
            for step in steps {
                // Most steps keep all copies, or few reports would be partial.
                let keeps = step[0].is_some();
                states = std::array::from_fn(|index| step[index].or(states[index].filter(|_| keeps)));
                let copy = |(index, done): (usize, &Option<bool>)| {
                    let key = ModelKey::parse("", &format!("m{}", index / 2)).unwrap();
                    Some(ReplicaReport::new(key, PinId(Digest([index as u8; 32])), ReplicaState::Fetching, (*done)?.into(), 1))
                };
                let report = NodeReport { copies: states.iter().enumerate().filter_map(copy).collect(), ..sent.clone() };
                match report.changes_since(&sent) {
                    Some(changes) => {
                        prop_assert!(changes.copies.iter().all(|it| !sent.copies.contains(it)));
                        node.take_changes(changes)
                    }
                    None => node.take(report.clone()),
                };
                let mut known: Vec<_> = node.copies.values().flatten().cloned().collect();
                known.sort_by_key(|it| it.pin);
                prop_assert_eq!(&known, &report.copies);
                sent = report;
            }
        }
    }
}
