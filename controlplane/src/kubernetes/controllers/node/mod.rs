//! Tells the engine which nodes exist and what their pods mount. It writes what their daemons
//! report into CacheNodes and node labels.

mod damage;
pub mod health;
pub mod plan;
mod status;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::FutureExt;
use kube::{Client, ResourceExt};
use modelcache_manifest::ReplicaState;

use self::health::cache_node_of;
use super::{Work, former, gc, keys::Key};
use crate::{
    engine::{Engine, nodes::Membership},
    kubernetes::{
        cluster::{
            object::{is_cordoned, label},
            usage,
            view::{ClusterView, DaemonState},
        },
        events,
    },
};

/// A node that is fetching is written at most once in this time for each fetching node beyond the
/// eighth. With 1,000 of them, that is about once in 100 s.
const INTERVAL_PER_FETCHING_NODE: Duration = Duration::from_millis(100);

pub fn update_engine(engine: &Engine, name: &str, view: &ClusterView) {
    let Ok(node) = name.parse() else { return };
    engine.set_in_use(&node, usage::on_node(name, view.cluster));

    let member = view.members.get(name);
    let Some((member, Ok(group))) = member.map(|member| (member, member.group.name_any().parse()))
    else {
        engine.nodes.remove(&node);
        return;
    };
    let zone = label(member.node.as_ref(), "topology.kubernetes.io/zone");
    let membership = Membership {
        group,
        uid: member.node.uid().unwrap_or_default(),
        is_live: member.is_live,
        is_cordoned: is_cordoned(&member.node),
        zone: zone.unwrap_or_default().into(),
    };
    let stored_report = || {
        let cache_node = cache_node_of(member, view);
        cache_node
            .map(|cache_node| cache_node.status().to_report())
            .unwrap_or_default()
    };
    engine.nodes.put(node, membership, stored_report);
}

/// Paces the nodes' statuses and labels, which are the largest and the most frequent writes.
pub struct NodeController {
    client: Client,
    engine: Arc<Engine>,
    /// For each node that reports damage, the ids of the reports that have their events.
    recorded_damage: HashMap<String, HashSet<String>>,
    /// What each node's group last learnt of its daemon.
    for_groups: HashMap<String, GroupFacts>,
    fetching: HashSet<String>,
    /// When each of the fetching nodes was last written.
    written_at: HashMap<String, Instant>,
}

#[derive(Clone, Copy, PartialEq)]
struct GroupFacts {
    is_connected: bool,
    is_on_root_disk: bool,
}

impl NodeController {
    pub fn new(client: Client, engine: Arc<Engine>) -> Self {
        Self {
            client,
            recorded_damage: HashMap::new(),
            engine,
            for_groups: HashMap::new(),
            fetching: HashSet::new(),
            written_at: HashMap::new(),
        }
    }

    /// Returns the keys that a change of the node's daemon concerns.
    pub fn note_daemon(&mut self, name: &str, view: &ClusterView) -> Vec<Key> {
        let daemon = view.daemons.on(name);
        if daemon.as_ref().is_some_and(is_fetching) {
            self.fetching.insert(name.into());
        } else {
            self.fetching.remove(name);
            self.written_at.remove(name);
        }

        let facts = daemon.map(|daemon| GroupFacts {
            is_connected: daemon.silent_for.is_none(),
            is_on_root_disk: daemon.capacity.is_on_root_disk,
        });
        let earlier_facts = match facts {
            Some(facts) => self.for_groups.insert(name.into(), facts),
            None => self.for_groups.remove(name),
        };
        let mut keys = vec![Key::Node(name.into())];
        if facts != earlier_facts {
            keys.extend(
                view.members
                    .get(name)
                    .map(|member| Key::Group(member.group.name_any())),
            );
        }
        keys
    }

    pub fn plan(&mut self, name: &str, view: &ClusterView) -> Work {
        // A node that has been silent for this long may come back with another disk.
        if let Ok(node) = name.parse() {
            self.engine
                .nodes
                .forget_replicas_after(&node, health::reconnect_time(view));
        }

        // The CacheNode is the only record of the old folder, so it stays until there is another.
        if let Some(action) = former::record(name, view) {
            return Work::of([action]);
        }
        let member = view.members.get(name);
        let mut work = Work::of(member.and_then(|member| plan::cache_node(member, view)));
        work.garbage.extend(gc::plan::unused_cache_node(name, view));
        work.requeue_after = member.and_then(|member| health::changes_after(member, view));
        self.record_damage(name, view, &mut work);
        if let Some(delay) = self.time_until_next_write(name) {
            work.requeue_within(delay);
            return work;
        }

        let labels = view
            .cluster
            .nodes
            .named(name)
            .and_then(|node| plan::warm_labels(node, view));
        let status = member.and_then(|member| status::plan(member, view));
        if self.fetching.contains(name) && (labels.is_some() || status.is_some()) {
            self.written_at.insert(name.into(), Instant::now());
        }
        work.actions.extend(labels);
        work.actions.extend(status);
        work
    }

    fn record_damage(&mut self, name: &str, view: &ClusterView, work: &mut Work) {
        let recorded = self.recorded_damage.remove(name).unwrap_or_default();
        let mut reported = HashSet::new();
        for replica in view.daemons.on(name).unwrap_or_default().replicas.all() {
            let Some(damage) = &replica.damage else {
                continue;
            };
            let id = format!("{name} {} {} {}", replica.key, replica.pin, damage.found_at);
            if !recorded.contains(&id)
                && let Some(model) = self.engine.models.snapshot(&replica.key)
            {
                for (object, event) in
                    damage::events(name, replica, damage, &model.status.rollout, view)
                {
                    let publishing =
                        events::publish_once(self.client.clone(), object, event, id.clone());
                    work.calls.push(publishing.map(drop).boxed());
                }
            }
            reported.insert(id);
        }
        if !reported.is_empty() {
            self.recorded_damage.insert(name.into(), reported);
        }
    }

    fn time_until_next_write(&self, name: &str) -> Option<Duration> {
        let interval = INTERVAL_PER_FETCHING_NODE * self.fetching.len().saturating_sub(8) as u32;
        interval.checked_sub(self.written_at.get(name)?.elapsed())
    }
}

fn is_fetching(daemon: &DaemonState) -> bool {
    let mut replicas = daemon.replicas.all().iter();
    replicas.any(|replica| matches!(replica.state, ReplicaState::Queued | ReplicaState::Fetching))
}
