//! The nodes that exist, their daemons' connections, and what they last reported.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use modelcache_manifest::{Capacity, Error, ModelKey, Name, NodeName, NodeReport, Result};
use modelcache_proto::fleet::Errand;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{feed::Feed, models::Models, replicas::Replicas};
use crate::policy::{member::Member, placement::Placement};

/// How long a new leader expects a daemon to connect. It is longer than a daemon's longest delay
/// between two attempts.
const EXPECTED_FOR: Duration = Duration::from_secs(5);

/// A daemon that is silent for this long counts as lost. A restart or an upgrade takes less.
const LOST_AFTER: Duration = Duration::from_secs(120);
/// A rollout may leave a node behind whose daemon is silent for this long.
const SICK_AFTER: Duration = Duration::from_secs(30);

/// What the backend knows of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Membership {
    pub group: Name,
    /// It tells a machine from an earlier one of the same name.
    pub uid: String,
    /// Models do not wait for a node that is not live.
    pub is_live: bool,
    pub is_cordoned: bool,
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
    /// It is empty for a daemon that knows no compile caches.
    pub processor: String,
}

#[derive(Clone)]
pub struct Node {
    pub membership: Membership,
    pub capacity: Capacity,
    pub replicas: Replicas,
    /// It is `None` while a daemon is connected.
    pub silent_since: Option<Instant>,
    pub greeting: Greeting,
    pub(super) admin_ops: Option<mpsc::Sender<Box<Errand>>>,
    /// Cancelling it ends the daemon's stream.
    hang_up: CancellationToken,
}

impl Node {
    fn new(membership: Membership) -> Self {
        Self {
            membership,
            capacity: Capacity::default(),
            replicas: Replicas::default(),
            silent_since: Some(Instant::now()),
            greeting: Greeting::default(),
            admin_ops: None,
            hang_up: CancellationToken::new(),
        }
    }

    pub fn zone(&self) -> &str {
        if self.membership.zone.is_empty() {
            &self.greeting.zone
        } else {
            &self.membership.zone
        }
    }

    fn is_silent_for(&self, time: Duration) -> bool {
        self.silent_since
            .is_some_and(|since| since.elapsed() >= time)
    }

    /// Returns the models whose replicas may have changed.
    fn apply_report(&mut self, report: NodeReport, is_partial: bool) -> Vec<ModelKey> {
        self.capacity = report.capacity;
        if is_partial {
            self.replicas.update(report.replicas)
        } else {
            self.replicas.replace(report.replicas)
        }
    }

    fn as_member(&self, name: &NodeName, model: &ModelKey) -> Member {
        let is_connected = self.silent_since.is_none();
        let has_never_connected = !is_connected && self.greeting.instance.is_empty();
        Member {
            name: name.clone(),
            group: self.membership.group.clone(),
            is_wanted: true,
            is_connected,
            is_lost: self.is_silent_for(LOST_AFTER),
            // After a change of leader, the daemons of a large fleet take a while to connect.
            is_sick: self.is_silent_for(if has_never_connected {
                LOST_AFTER
            } else {
                SICK_AFTER
            }),
            is_cordoned: self.membership.is_cordoned,
            is_expected: has_never_connected && !self.is_silent_for(EXPECTED_FOR),
            free_bytes: (self.capacity.total_bytes > 0).then_some(self.capacity.free_bytes),
            address: self.greeting.address.clone(),
            zone: self.zone().into(),
            replicas: self.replicas.of(model).into(),
        }
    }
}

pub struct Nodes {
    table: Mutex<Table>,
    /// The nodes that have come, gone, connected, disconnected or reported.
    pub changed: Feed<NodeName>,
    models: Arc<Models>,
    shutdown: CancellationToken,
}

#[derive(Default)]
struct Table {
    by_name: HashMap<NodeName, Node>,
    by_group: HashMap<Name, BTreeSet<NodeName>>,
}

impl Table {
    fn insert(&mut self, name: &NodeName, node: Node) {
        let of_group = self.by_group.entry(node.membership.group.clone());
        of_group.or_default().insert(name.clone());
        self.by_name.insert(name.clone(), node);
    }

    /// It ends the daemon's stream, and returns the node's group.
    fn remove(&mut self, name: &NodeName) -> Option<Name> {
        let node = self.by_name.remove(name)?;
        node.hang_up.cancel();
        let group = node.membership.group;
        let of_group = self.by_group.get_mut(&group)?;
        of_group.remove(name);
        if of_group.is_empty() {
            self.by_group.remove(&group);
        }
        Some(group)
    }
}

/// The least time between two rounds of work that concern this many nodes: one millisecond for each
/// beyond 16, up to two seconds. More nodes make both more rounds and dearer ones, so without it
/// the load would grow with their square.
pub fn min_interval(nodes: usize) -> Duration {
    Duration::from_millis(nodes.saturating_sub(16).min(2000) as u64)
}

impl Nodes {
    pub(super) fn new(models: Arc<Models>, shutdown: CancellationToken) -> Self {
        Self {
            table: Mutex::default(),
            changed: Feed::default(),
            models,
            shutdown,
        }
    }

    pub fn get(&self, name: &NodeName) -> Option<Node> {
        self.table.lock().unwrap().by_name.get(name).cloned()
    }

    /// They are sorted by name.
    pub fn all(&self) -> Vec<(NodeName, Node)> {
        let nodes = self.table.lock().unwrap().by_name.clone();
        BTreeMap::from_iter(nodes).into_iter().collect()
    }

    pub fn count_in(&self, group: &Name) -> usize {
        let table = self.table.lock().unwrap();
        table.by_group.get(group).map_or(0, BTreeSet::len)
    }

    /// Adds or updates a node. `stored_report` is called only for a node that is new to the engine,
    /// and stands in until its daemon reports. A backend must not make two calls for one node at
    /// once.
    pub fn put(
        &self,
        name: NodeName,
        membership: Membership,
        stored_report: impl FnOnce() -> NodeReport,
    ) {
        let group = membership.group.clone();
        let mut table = self.table.lock().unwrap();
        let mut former_group = None;
        match table.by_name.get_mut(&name) {
            Some(node) if node.membership == membership => return,
            Some(node)
                if node.membership.uid == membership.uid && node.membership.group == group =>
            {
                node.membership = membership;
            }
            _ => {
                let mut node = Node::new(membership);
                node.apply_report(stored_report(), false);
                former_group = table.remove(&name);
                table.insert(&name, node);
            }
        }
        drop(table);
        for group in former_group.iter().chain([&group]) {
            self.announce_change(&name, group);
        }
    }

    pub fn remove(&self, name: &NodeName) {
        let group = self.table.lock().unwrap().remove(name);
        if let Some(group) = group {
            self.announce_change(name, &group);
        }
    }

    /// Removes the nodes whose daemons have been silent for this long, and returns whether there
    /// were any.
    pub fn remove_silent(&self, silence: Duration) -> bool {
        let mut table = self.table.lock().unwrap();
        let silent = table.by_name.iter();
        let silent = silent.filter(|(_, node)| node.is_silent_for(silence));
        let names: Vec<_> = silent.map(|(name, _)| name.clone()).collect();
        let groups: Vec<_> = names.iter().filter_map(|name| table.remove(name)).collect();
        drop(table);
        for (name, group) in names.iter().zip(&groups) {
            self.announce_change(name, group);
        }
        !names.is_empty()
    }

    /// Forgets the node's replicas, if its daemon has been silent for this long.
    pub fn forget_replicas_after(&self, name: &NodeName, silence: Duration) {
        let mut table = self.table.lock().unwrap();
        if let Some(node) = table.by_name.get_mut(name)
            && node.is_silent_for(silence)
            && !node.replicas.all().is_empty()
        {
            node.replicas = Replicas::default();
            let group = node.membership.group.clone();
            drop(table);
            self.announce_change(name, &group);
        }
    }

    fn announce_change(&self, node: &NodeName, group: &Name) {
        self.models.note_member_change(group);
        self.changed.publish(node);
    }

    /// The live nodes of the model's groups, sorted by name.
    pub(super) fn members(&self, model: &ModelKey, placement: &Placement) -> Vec<Member> {
        let table = self.table.lock().unwrap();
        let groups = placement.groups.keys();
        let mut members = Vec::new();
        for name in groups
            .filter_map(|group| table.by_group.get(group))
            .flatten()
        {
            let node = &table.by_name[name];
            if node.membership.is_live {
                members.push(node.as_member(name, model));
            }
        }
        drop(table);
        members.sort_by(|a, b| a.name.cmp(&b.name));
        members
    }

    /// A daemon's new stream replaces its old one. A second daemon under the same name is refused.
    pub fn connect(
        self: &Arc<Self>,
        name: &NodeName,
        greeting: Greeting,
        mut report: NodeReport,
        admin_ops: mpsc::Sender<Box<Errand>>,
    ) -> Result<Session> {
        self.models.share_keys(&mut report.replicas);
        let mut table = self.table.lock().unwrap();
        let node = table
            .by_name
            .get_mut(name)
            .ok_or_else(|| Error::invalid(format!("node {name} is in no group")))?;
        if node.silent_since.is_none() && node.greeting.instance != greeting.instance {
            return Err(name_taken(name));
        }

        let hang_up = self.shutdown.child_token();
        node.hang_up.cancel();
        node.hang_up = hang_up.clone();
        node.silent_since = None;
        let takes_compile_caches = !greeting.processor.is_empty();
        node.greeting = greeting;
        node.admin_ops = Some(admin_ops);
        node.apply_report(report, false);
        let group = node.membership.group.clone();
        drop(table);

        self.announce_change(name, &group);
        Ok(Session {
            nodes: self.clone(),
            node: name.clone(),
            group,
            takes_compile_caches,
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
    pub node: NodeName,
    pub group: Name,
    /// Release 0.1.0 cannot parse the key of a compile cache.
    pub takes_compile_caches: bool,
    pub hang_up: CancellationToken,
}

impl Session {
    /// Does nothing once the stream has been replaced.
    fn with_node<T>(&self, change: impl FnOnce(&mut Node) -> T) -> Option<T> {
        let mut table = self.nodes.table.lock().unwrap();
        if self.hang_up.is_cancelled() {
            return None;
        }
        table.by_name.get_mut(&self.node).map(change)
    }

    pub fn report(&self, mut report: NodeReport, is_partial: bool) {
        self.nodes.models.share_keys(&mut report.replicas);
        let changed = self.with_node(|node| node.apply_report(report, is_partial));
        for key in changed.unwrap_or_default() {
            if let Ok(entry) = self.nodes.models.get(&key) {
                entry.wake.notify_one();
            }
        }
        self.nodes.changed.publish(&self.node);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self
            .with_node(|node| node.silent_since = Some(Instant::now()))
            .is_some()
        {
            tracing::info!(node = %self.node, "the daemon has disconnected");
            self.nodes.announce_change(&self.node, &self.group);
        }
    }
}
