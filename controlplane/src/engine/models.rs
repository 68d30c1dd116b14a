//! The table of models, with its indexes. A change to it is posted to the nodes that it concerns.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use modelcache_manifest::{
    Error, ModelKey, Name, NodeName, PinId, Reason, ReplicaReport, Result, Route,
};
use tokio_util::sync::CancellationToken;

use super::{
    entry::{ModelEntry, ModelSnapshot},
    feed::Feed,
    outbox::Outboxes,
    router::Routed,
};
use crate::{index::Index, model::Model};

pub struct Models {
    table: Mutex<Table>,
    /// The models that have come, gone, or got a new snapshot.
    pub changed: Feed<ModelKey>,
    outboxes: Arc<Outboxes>,
    shutdown: CancellationToken,
}

#[derive(Default)]
struct Table {
    entries: BTreeMap<ModelKey, Arc<ModelEntry>>,
    /// The models whose snapshot places them on a group.
    by_group: Index<Name, ModelKey>,
    /// The models in whose routes a node reads or lends.
    by_routed_node: Index<NodeName, ModelKey>,
}

impl Table {
    /// Whether the entry has not been removed or replaced. Its task may still be ending its round.
    fn has(&self, key: &ModelKey, entry: &ModelEntry) -> bool {
        let current = self.entries.get(key);
        current.is_some_and(|current| std::ptr::eq(current.as_ref(), entry))
    }
}

/// The nodes that have one of these routes, or lend a file in one.
fn routed_nodes(routes: &HashMap<PinId, Routed>) -> BTreeSet<&NodeName> {
    let readers = routes.values().flat_map(|routed| routed.routes.keys());
    readers.chain(lenders(routes)).collect()
}

fn lenders(routes: &HashMap<PinId, Routed>) -> impl Iterator<Item = &NodeName> {
    let loans = routes.values().flat_map(|routed| &routed.loans);
    loans.map(|(_, loan)| &loan.lender.node)
}

impl Models {
    pub(super) fn new(outboxes: Arc<Outboxes>, shutdown: CancellationToken) -> Self {
        Self {
            table: Mutex::default(),
            changed: Feed::default(),
            outboxes,
            shutdown,
        }
    }

    pub fn get(&self, key: &ModelKey) -> Result<Arc<ModelEntry>> {
        let entry = self.table.lock().unwrap().entries.get(key).cloned();
        entry.ok_or_else(|| {
            Error::new(
                Reason::ModelNotFound,
                format!("there is no model {key}; list the models, or assign it"),
            )
        })
    }

    pub fn snapshot(&self, key: &ModelKey) -> Option<Arc<ModelSnapshot>> {
        Some(self.table.lock().unwrap().entries.get(key)?.snapshot())
    }

    /// They are sorted by namespace and name.
    pub fn snapshots(&self) -> Vec<Arc<ModelSnapshot>> {
        let table = self.table.lock().unwrap();
        table
            .entries
            .values()
            .map(|entry| entry.snapshot())
            .collect()
    }

    pub fn entries(&self) -> Vec<Arc<ModelEntry>> {
        let table = self.table.lock().unwrap();
        table.entries.values().cloned().collect()
    }

    pub fn entries_in(&self, namespace: &Name) -> Vec<Arc<ModelEntry>> {
        // No name sorts before this one.
        let first = ModelKey {
            namespace: namespace.clone(),
            name: "0".parse().expect("a valid name"),
        };
        let table = self.table.lock().unwrap();
        let entries = table
            .entries
            .range(first..)
            .take_while(|(key, _)| key.namespace == *namespace);
        entries.map(|(_, entry)| entry.clone()).collect()
    }

    pub fn keys_in(&self, group: &Name) -> BTreeSet<ModelKey> {
        let table = self.table.lock().unwrap();
        table.by_group.get(group).cloned().collect()
    }

    /// Gives the replicas the table's own keys, so that thousands of nodes share one text.
    pub(super) fn share_keys(&self, replicas: &mut [ReplicaReport]) {
        let table = self.table.lock().unwrap();
        for replica in replicas {
            if let Some((key, _)) = table.entries.get_key_value(&replica.key) {
                replica.key = key.clone();
            }
        }
    }

    /// Adds an entry. The task of an earlier one with the same key is stopped.
    pub(super) fn insert(&self, snapshot: ModelSnapshot) -> Arc<ModelEntry> {
        let key = snapshot.model.key.clone();
        let entry = Arc::new(ModelEntry::new(snapshot, self.shutdown.child_token()));
        let mut table = self.table.lock().unwrap();
        self.remove_from(&mut table, &key);
        table.entries.insert(key.clone(), entry.clone());
        for group in entry.snapshot().placement.groups.keys() {
            table.by_group.insert(group.clone(), key.clone());
            self.outboxes.post_model(&key, group, |_| true);
        }
        self.changed.publish(&key);
        entry
    }

    pub fn remove(&self, key: &ModelKey) {
        self.remove_from(&mut self.table.lock().unwrap(), key);
    }

    fn remove_from(&self, table: &mut Table, key: &ModelKey) {
        let Some(entry) = table.entries.remove(key) else {
            return;
        };
        entry.stop.cancel();
        for group in entry.snapshot().placement.groups.keys() {
            table.by_group.remove(group, key);
            self.outboxes.post_model(key, group, |_| true);
        }
        for node in routed_nodes(&entry.routes()) {
            table.by_routed_node.remove(node, key);
            self.post_directions(node);
        }
        self.changed.publish(key);
    }

    /// Replaces an entry's snapshot, and posts it to the nodes whose assignment has changed.
    pub(super) fn update(&self, entry: &ModelEntry, snapshot: ModelSnapshot) {
        let old = entry.snapshot();
        if *old == snapshot {
            return;
        }
        let new = Arc::new(snapshot);
        let key = &new.model.key;
        let mut table = self.table.lock().unwrap();
        if !table.has(key, entry) {
            return;
        }
        entry.set_snapshot(new.clone());
        for group in old.placement.groups.keys() {
            table.by_group.remove(group, key);
        }
        for group in new.placement.groups.keys() {
            table.by_group.insert(group.clone(), key.clone());
        }
        drop(table);

        self.post_differences(&old, &new);
        self.changed.publish(key);
    }

    fn post_differences(&self, old: &ModelSnapshot, new: &ModelSnapshot) {
        let is_common_part_same = old.assignment == new.assignment;
        if is_common_part_same && old.demand() == new.demand() {
            return;
        }
        let old_groups = &old.placement.groups;
        let new_groups = &new.placement.groups;
        let groups: BTreeSet<_> = old_groups.keys().chain(new_groups.keys()).collect();
        for group in groups {
            let affects_all =
                !is_common_part_same || old_groups.get(group) != new_groups.get(group);
            self.outboxes.post_model(&new.model.key, group, |node| {
                affects_all || old.demand().differs_on(node, group, &new.demand())
            });
        }
    }

    /// Tells the group's models that one of its nodes has come, gone, connected or disconnected.
    pub(super) fn note_member_change(&self, group: &Name) {
        let table = self.table.lock().unwrap();
        for key in table.by_group.get(group) {
            table.entries[key].members_changed.notify_one();
        }
    }

    /// Replaces an entry's routes, and posts them to the nodes for which they have changed.
    pub(super) fn set_routes(&self, entry: &ModelEntry, routes: HashMap<PinId, Routed>) {
        let key = &entry.snapshot().model.key;
        let new = Arc::new(routes);
        let mut table = self.table.lock().unwrap();
        if !table.has(key, entry) {
            return;
        }
        let old = entry.replace_routes(new.clone());
        let old_nodes = routed_nodes(&old);
        let new_nodes = routed_nodes(&new);
        for &node in old_nodes.difference(&new_nodes) {
            table.by_routed_node.remove(node, key);
        }
        for &node in new_nodes.difference(&old_nodes) {
            table.by_routed_node.insert(node.clone(), key.clone());
        }
        drop(table);

        for &node in old_nodes.union(&new_nodes) {
            let differs = |pin: &PinId| {
                let old_route = old.get(pin).and_then(|routed| routed.routes.get(node));
                old_route != new.get(pin).and_then(|routed| routed.routes.get(node))
            };
            if old.keys().chain(new.keys()).any(differs) {
                self.post_directions(node);
            }
        }
        for node in lenders(&old).chain(lenders(&new)) {
            self.post_directions(node);
        }
    }

    fn post_directions(&self, node: &NodeName) {
        self.outboxes
            .post(node, |pending| pending.has_directions = true);
    }

    /// A node also has a route for each revision of which it lends a file.
    pub fn routes_of(&self, node: &NodeName) -> BTreeMap<(ModelKey, PinId), Route> {
        let mut found = BTreeMap::new();
        let mut lent = Vec::new();
        let table = self.table.lock().unwrap();
        for key in table.by_routed_node.get(node) {
            for (pin, routed) in table.entries[key].routes().iter() {
                if let Some(route) = routed.routes.get(node) {
                    found.insert((key.clone(), *pin), route.clone());
                }
                let loans = routed.loans.iter();
                lent.extend(loans.filter(|(_, loan)| loan.lender.node == *node).cloned());
            }
        }
        for (borrower, loan) in lent {
            let route: &mut Route = found.entry((loan.model, loan.pin)).or_default();
            route.borrowers.insert((borrower, loan.lent_file));
        }
        found
    }

    /// Waits until this version of the model has resolved or has failed to, for at most `limit`.
    /// Returns the model's snapshot at that time.
    pub async fn wait_for_resolution(
        &self,
        model: &Model,
        limit: Duration,
    ) -> Option<Arc<ModelSnapshot>> {
        let has_outcome = |snapshot: &ModelSnapshot| {
            snapshot.status.observed_generation >= model.generation
                && snapshot.model.refresh == model.refresh
                && (snapshot.status.rollout.is_resolved_for(&snapshot.model)
                    || snapshot.assignment.error.is_some())
        };
        self.wait_for(model, limit, has_outcome).await
    }

    /// Waits until the model's snapshot meets the condition, for at most `limit`. Returns the
    /// snapshot at that time.
    pub async fn wait_for(
        &self,
        model: &Model,
        limit: Duration,
        condition: impl Fn(&ModelSnapshot) -> bool,
    ) -> Option<Arc<ModelSnapshot>> {
        let key = model.key.clone();
        let changes = self.changed.subscribe(move |changed| *changed == key);
        let find = || {
            let snapshot = self.snapshot(&model.key)?;
            Some(snapshot).filter(|snapshot| snapshot.model.uid == model.uid)
        };
        let waiting = async {
            while !find().is_some_and(|snapshot| condition(&snapshot)) {
                changes.next().await;
            }
        };
        self.shutdown
            .run_until_cancelled(tokio::time::timeout(limit, waiting))
            .await;
        find()
    }
}
