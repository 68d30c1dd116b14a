//! The nodes that exist, their daemons' connections, and what they last reported.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use modelcache_manifest::{
    Capacity, Error, ModelKey, Name, NodeName, NodeReport, ReplicaReport, Result,
};
use modelcache_proto::fleet::Errand;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::models::Models;
use crate::policy::{member::Member, placement::Placement};

/// How long a new leader expects a daemon to connect. It is longer than a daemon's longest delay
/// between two attempts.
const EXPECTED_FOR: Duration = Duration::from_secs(5);

/// A daemon that is silent for this long counts as lost. A restart or an upgrade takes less.
const LOST_AFTER: Duration = Duration::from_secs(120);

/// What the backend knows of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub group: Name,
    /// It tells a machine from an earlier one of the same name.
    pub uid: String,
    /// Models do not wait for a node that is not live.
    pub is_live: bool,
    /// If it is empty, the zone that the daemon states is used.
    pub zone: String,
}

/// What a daemon says of itself when it connects.
#[derive(Clone, Default)]
pub struct Greeting {
    /// It identifies the daemon's process, and is empty until one has connected.
    pub instance: String,
    pub address: String,
    pub zone: String,
    /// The daemon asks for credentials only when it reads the origin. Release 0.1.0 always asks.
    pub defers_access: bool,
}

#[derive(Clone)]
pub struct Node {
    pub membership: Membership,
    pub capacity: Capacity,
    pub replicas: Arc<HashMap<ModelKey, Vec<ReplicaReport>>>,
    /// It is `None` while a daemon is connected.
    pub silent_since: Option<Instant>,
    pub greeting: Greeting,
    pub(super) admin_ops: Option<mpsc::Sender<Errand>>,
    /// Cancelling it ends the daemon's stream.
    hang_up: CancellationToken,
}

impl Node {
    fn new(membership: Membership) -> Self {
        Self {
            membership,
            capacity: Capacity::default(),
            replicas: Arc::default(),
            silent_since: Some(Instant::now()),
            greeting: Greeting::default(),
            admin_ops: None,
            hang_up: CancellationToken::new(),
        }
    }

    fn is_silent_for(&self, time: Duration) -> bool {
        self.silent_since
            .is_some_and(|since| since.elapsed() >= time)
    }

    /// Returns the models whose replicas have changed.
    fn apply_whole_report(&mut self, report: NodeReport) -> Vec<ModelKey> {
        let previous = std::mem::take(&mut self.replicas);
        self.apply_partial_report(report);
        let keys = self.replicas.keys().chain(previous.keys());
        keys.filter(|key| self.replicas.get(key) != previous.get(key))
            .cloned()
            .collect()
    }

    /// Returns the models that the report names.
    fn apply_partial_report(&mut self, report: NodeReport) -> Vec<ModelKey> {
        self.capacity = report.capacity;
        let mut changed = Vec::new();
        for replica in report.replicas {
            changed.push(replica.key.clone());
            // Most models have one replica on a node, and a default Vec would reserve four.
            let of_model = Arc::make_mut(&mut self.replicas)
                .entry(replica.key.clone())
                .or_insert_with(|| Vec::with_capacity(1));
            match of_model.iter_mut().find(|known| known.pin == replica.pin) {
                Some(known) => *known = replica,
                None => of_model.push(replica),
            }
        }
        changed
    }

    fn as_member(&self, name: &NodeName, model: &ModelKey) -> Member {
        let is_connected = self.silent_since.is_none();
        let has_never_connected = !is_connected && self.greeting.instance.is_empty();
        let zone = if self.membership.zone.is_empty() {
            &self.greeting.zone
        } else {
            &self.membership.zone
        };
        Member {
            name: name.clone(),
            group: self.membership.group.clone(),
            is_wanted: true,
            is_connected,
            is_lost: self.is_silent_for(LOST_AFTER),
            is_expected: has_never_connected && !self.is_silent_for(EXPECTED_FOR),
            free_bytes: (self.capacity.total_bytes > 0).then_some(self.capacity.free_bytes),
            address: self.greeting.address.clone(),
            zone: zone.clone(),
            replicas: self.replicas.get(model).cloned().unwrap_or_default(),
        }
    }
}

pub struct Nodes {
    by_name: Mutex<BTreeMap<NodeName, Node>>,
    /// It fires for each report too.
    pub changed: watch::Sender<()>,
    models: Arc<Models>,
    shutdown: CancellationToken,
}

impl Nodes {
    pub(super) fn new(models: Arc<Models>, shutdown: CancellationToken) -> Self {
        Self {
            by_name: Mutex::default(),
            changed: watch::Sender::new(()),
            models,
            shutdown,
        }
    }

    pub fn get(&self, name: &NodeName) -> Option<Node> {
        self.by_name.lock().unwrap().get(name).cloned()
    }

    /// They are sorted by name.
    pub fn all(&self) -> Vec<(NodeName, Node)> {
        self.by_name
            .lock()
            .unwrap()
            .iter()
            .map(|(name, node)| (name.clone(), node.clone()))
            .collect()
    }

    /// Adds or updates a node. `stored_report` is called only for a node that is new to the engine,
    /// and stands in until its daemon reports.
    pub fn put(
        &self,
        name: NodeName,
        membership: Membership,
        stored_report: impl FnOnce() -> NodeReport,
    ) {
        let mut nodes = self.by_name.lock().unwrap();
        match nodes.get_mut(&name) {
            Some(node) if node.membership == membership => return,
            Some(node)
                if node.membership.uid == membership.uid
                    && node.membership.group == membership.group =>
            {
                node.membership = membership;
            }
            _ => {
                let mut node = Node::new(membership);
                node.apply_partial_report(stored_report());
                if let Some(replaced) = nodes.insert(name, node) {
                    replaced.hang_up.cancel();
                }
            }
        }
        drop(nodes);
        self.announce_change();
    }

    /// Removes the other nodes, and returns whether there were any.
    pub fn retain(&self, mut keep: impl FnMut(&NodeName, &Node) -> bool) -> bool {
        let removed: Vec<_> = self
            .by_name
            .lock()
            .unwrap()
            .extract_if(.., |name, node| !keep(name, node))
            .collect();
        if removed.is_empty() {
            return false;
        }
        for (_, node) in removed {
            node.hang_up.cancel();
        }
        self.announce_change();
        true
    }

    /// Forgets the replicas of each node whose daemon has been silent for this long.
    pub fn forget_replicas_after(&self, silence: Duration) {
        let mut has_changed = false;
        for node in self.by_name.lock().unwrap().values_mut() {
            if node.is_silent_for(silence) && !node.replicas.is_empty() {
                node.replicas = Arc::default();
                has_changed = true;
            }
        }
        if has_changed {
            self.announce_change();
        }
    }

    fn announce_change(&self) {
        self.models.wake_all();
        self.changed.send_replace(());
    }

    /// The least time between two rounds of work of a stream, a model or the backend: one
    /// millisecond for each node beyond 16, up to two seconds. More nodes make both more rounds and
    /// dearer ones, so without it the load would grow with their square.
    pub fn min_interval(&self) -> Duration {
        let nodes = self.by_name.lock().unwrap().len();
        Duration::from_millis(nodes.saturating_sub(16).min(2000) as u64)
    }

    /// The live nodes of the model's groups.
    pub(super) fn members(&self, model: &ModelKey, placement: &Placement) -> Vec<Member> {
        let is_member = |node: &Node| {
            node.membership.is_live && placement.groups.contains_key(&node.membership.group)
        };
        let nodes = self.by_name.lock().unwrap();
        nodes
            .iter()
            .filter(|(_, node)| is_member(node))
            .map(|(name, node)| node.as_member(name, model))
            .collect()
    }

    /// A daemon's new stream replaces its old one. A second daemon under the same name is refused.
    pub fn connect(
        self: &Arc<Self>,
        name: &NodeName,
        greeting: Greeting,
        report: NodeReport,
        admin_ops: mpsc::Sender<Errand>,
    ) -> Result<Session> {
        let mut nodes = self.by_name.lock().unwrap();
        let node = nodes
            .get_mut(name)
            .ok_or_else(|| Error::invalid(format!("node {name} is in no group")))?;
        if node.silent_since.is_none() && node.greeting.instance != greeting.instance {
            return Err(name_taken(name));
        }

        let hang_up = self.shutdown.child_token();
        node.hang_up.cancel();
        node.hang_up = hang_up.clone();
        node.silent_since = None;
        node.greeting = greeting;
        node.admin_ops = Some(admin_ops);
        node.apply_whole_report(report);
        drop(nodes);

        self.announce_change();
        Ok(Session {
            nodes: self.clone(),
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

/// One daemon's stream. Dropping it marks the node as disconnected.
pub struct Session {
    nodes: Arc<Nodes>,
    node: NodeName,
    pub hang_up: CancellationToken,
}

impl Session {
    /// Does nothing once the stream has been replaced.
    fn with_node<T>(&self, change: impl FnOnce(&mut Node) -> T) -> Option<T> {
        let mut nodes = self.nodes.by_name.lock().unwrap();
        if self.hang_up.is_cancelled() {
            return None;
        }
        nodes.get_mut(&self.node).map(change)
    }

    pub fn report(&self, report: NodeReport, is_partial: bool) {
        let changed = self.with_node(|node| {
            if is_partial {
                node.apply_partial_report(report)
            } else {
                node.apply_whole_report(report)
            }
        });
        for key in changed.unwrap_or_default() {
            if let Ok(entry) = self.nodes.models.get(&key) {
                entry.wake.notify_one();
            }
        }
        self.nodes.changed.send_replace(());
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self
            .with_node(|node| node.silent_since = Some(Instant::now()))
            .is_some()
        {
            tracing::info!(node = %self.node, "the daemon has disconnected");
            self.nodes.announce_change();
        }
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::{Digest, PinId, ReplicaState};
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// Three models have two replicas each. A replica is absent, or has done zero or one byte.
    fn report_of(states: [Option<bool>; 6]) -> NodeReport {
        let mut report = NodeReport::default();
        for (index, state) in states.into_iter().enumerate() {
            let Some(is_done) = state else { continue };
            let key = ModelKey::parse("", &format!("m{}", index / 2)).unwrap();
            let pin = PinId(Digest([index as u8; 32]));
            report.replicas.push(ReplicaReport::new(
                key,
                pin,
                ReplicaState::Fetching,
                is_done.into(),
                1,
            ));
        }
        report
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7070),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn changes_add_up_to_the_last_report(steps: Vec<[Option<bool>; 6]>) {
            let mut node = Node::new(Membership {
                group: "g".parse().unwrap(),
                uid: String::new(),
                is_live: true,
                zone: String::new(),
            });
            let mut sent = NodeReport::default();
            let mut states = [None; 6];
            for step in steps {
                // Only some steps drop replicas, or few reports would be partial.
                if step[0].is_none() {
                    states = [None; 6];
                }
                states = std::array::from_fn(|index| step[index].or(states[index]));
                let report = report_of(states);
                match report.changes_since(&sent) {
                    Some(changes) => {
                        prop_assert!(changes.replicas.iter().all(|new| !sent.replicas.contains(new)));
                        node.apply_partial_report(changes)
                    }
                    None => node.apply_whole_report(report.clone()),
                };

                let mut known: Vec<_> = node.replicas.values().flatten().cloned().collect();
                known.sort_by_key(|replica| replica.pin);
                prop_assert_eq!(&known, &report.replicas);
                sent = report;
            }
        }
    }
}
