//! Tells the engine which nodes exist, and writes what their daemons report into CacheNodes and
//! node labels.

pub mod health;
pub mod plan;
mod status;

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use kube::ResourceExt;
use modelcache_manifest::ReplicaState;

use self::health::{RECONNECT_TIME, cache_node_of};
use crate::{
    engine::{Engine, nodes::Membership},
    kubernetes::{
        action::Action,
        apply::Applier,
        cluster::{
            object::label,
            view::{ClusterView, DaemonState},
        },
    },
};

const MAX_WRITES_PER_PASS: usize = 64;
/// A node that is fetching is written at most once in this time for each node beyond the eighth. At
/// 1,000 nodes, that is about once in 100 s.
const INTERVAL_PER_NODE: Duration = Duration::from_millis(100);

pub fn update_engine(engine: &Engine, view: &ClusterView) {
    for (name, member) in &view.members.by_node {
        let (Ok(node), Ok(group)) = (name.parse(), member.group.name_any().parse()) else {
            continue;
        };
        let membership = Membership {
            group,
            uid: member.node.uid().unwrap_or_default(),
            is_live: member.is_live,
            zone: label(member.node, "topology.kubernetes.io/zone")
                .unwrap_or_default()
                .into(),
        };
        let stored_report = || {
            let status =
                cache_node_of(member, view).and_then(|cache_node| cache_node.status.as_ref());
            status.map(|status| status.to_report()).unwrap_or_default()
        };
        engine.nodes.put(node, membership, stored_report);
    }
    engine
        .nodes
        .retain(|name, _| view.members.by_node.contains_key(name.as_str()));
    // A node that has been silent for this long may come back with another disk.
    engine.nodes.forget_replicas_after(RECONNECT_TIME);
}

pub fn daemons(engine: &Engine) -> BTreeMap<String, DaemonState> {
    let mut daemons = BTreeMap::new();
    for (name, node) in engine.nodes.all() {
        let daemon = DaemonState {
            silent_for: node.silent_since.map(|since| since.elapsed()),
            capacity: node.capacity,
            replicas: node.replicas,
        };
        daemons.insert(name.to_string(), daemon);
    }
    daemons
}

/// Paces the nodes' statuses and labels, which are the largest and the most frequent writes.
#[derive(Default)]
pub struct NodeController {
    written_at: HashMap<String, Instant>,
    /// The index of the node that was looked at last. The next pass continues after it.
    cursor: usize,
}

impl NodeController {
    pub async fn reconcile(&mut self, view: &ClusterView<'_>, applier: &mut Applier) {
        applier.apply(&plan::cache_nodes(view)).await;
        let updates = self.next_updates(view);
        applier.apply(&updates).await;
    }

    fn next_updates(&mut self, view: &ClusterView) -> Vec<Action> {
        let nodes = &view.cluster.nodes;
        let interval = INTERVAL_PER_NODE * nodes.len().saturating_sub(8) as u32;
        self.written_at.retain(|_, time| time.elapsed() < interval);

        let mut actions = Vec::new();
        for _ in 0..nodes.len() {
            self.cursor = (self.cursor + 1) % nodes.len();
            let node = &nodes[self.cursor];
            let name = node.name_any();
            if self.written_at.contains_key(&name)
                && view.daemons.get(&name).is_some_and(is_fetching)
            {
                continue;
            }

            let labels = plan::warm_labels(node, view);
            let status = view
                .members
                .by_node
                .get(&name)
                .and_then(|member| status::plan(member, view));
            if labels.is_some() || status.is_some() {
                self.written_at.insert(name, Instant::now());
            }
            actions.extend(labels);
            actions.extend(status);
            if actions.len() >= MAX_WRITES_PER_PASS {
                break;
            }
        }
        actions
    }
}

fn is_fetching(daemon: &DaemonState) -> bool {
    daemon
        .all_replicas()
        .any(|replica| matches!(replica.state, ReplicaState::Queued | ReplicaState::Fetching))
}
