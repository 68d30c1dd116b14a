//! What each connected daemon has yet to be told. A change is posted only to the nodes that it
//! concerns, so its cost does not depend on the size of the fleet.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Mutex},
};

use modelcache_manifest::{ModelKey, Name, NodeName};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

/// What has changed for one node. The messages are built from the engine's present state.
#[derive(Debug, Default, PartialEq)]
pub struct Pending {
    /// The models whose assignment has changed or ended.
    pub models: BTreeSet<ModelKey>,
    /// What its pods mount has changed, or the version of its credentials.
    pub has_node_state: bool,
    /// Its routes have changed, or an origin has been paused.
    pub has_directions: bool,
}

#[derive(Default)]
pub struct Outbox {
    pending: Mutex<Pending>,
    wake: Notify,
}

#[derive(Default)]
pub struct Outboxes(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_node: HashMap<NodeName, Arc<Outbox>>,
    by_group: HashMap<Name, HashMap<NodeName, Arc<Outbox>>>,
}

/// One stream's outbox, which gets posts until this is dropped.
pub struct OpenOutbox<'a> {
    outboxes: &'a Outboxes,
    node: NodeName,
    group: Name,
    outbox: Arc<Outbox>,
}

impl Outbox {
    fn post(&self, change: impl FnOnce(&mut Pending)) {
        change(&mut self.pending.lock().unwrap());
        self.wake.notify_one();
    }
}

impl Outboxes {
    /// It replaces the outbox of the node's previous stream. A stream that has been hung up gets
    /// none, since its successor may have opened one already.
    pub fn open(
        &self,
        node: &NodeName,
        group: &Name,
        hang_up: &CancellationToken,
    ) -> Option<OpenOutbox<'_>> {
        let outbox = Arc::<Outbox>::default();
        let mut table = self.0.lock().unwrap();
        if hang_up.is_cancelled() {
            return None;
        }
        table.by_node.insert(node.clone(), outbox.clone());
        let of_group = table.by_group.entry(group.clone()).or_default();
        of_group.insert(node.clone(), outbox.clone());
        Some(OpenOutbox {
            outboxes: self,
            node: node.clone(),
            group: group.clone(),
            outbox,
        })
    }

    pub fn post(&self, node: &NodeName, change: impl FnOnce(&mut Pending)) {
        if let Some(outbox) = self.0.lock().unwrap().by_node.get(node) {
            outbox.post(change);
        }
    }

    pub fn post_to_all(&self, change: impl Fn(&mut Pending)) {
        for outbox in self.0.lock().unwrap().by_node.values() {
            outbox.post(&change);
        }
    }

    /// Posts a model to those nodes of a group that `is_affected` selects.
    pub fn post_model(
        &self,
        model: &ModelKey,
        group: &Name,
        is_affected: impl Fn(&NodeName) -> bool,
    ) {
        let table = self.0.lock().unwrap();
        for (node, outbox) in table.by_group.get(group).into_iter().flatten() {
            if is_affected(node) {
                outbox.post(|pending| {
                    pending.models.insert(model.clone());
                });
            }
        }
    }
}

impl OpenOutbox<'_> {
    /// Waits for a post, and empties the outbox. Nothing is lost if the wait is cancelled.
    pub async fn next(&self) -> Pending {
        self.outbox.wake.notified().await;
        std::mem::take(&mut self.outbox.pending.lock().unwrap())
    }
}

impl Drop for OpenOutbox<'_> {
    fn drop(&mut self) {
        let remove_own = |outboxes: &mut HashMap<NodeName, Arc<Outbox>>| {
            let current = outboxes.get(&self.node);
            if current.is_some_and(|current| Arc::ptr_eq(current, &self.outbox)) {
                outboxes.remove(&self.node);
            }
        };
        let mut table = self.outboxes.0.lock().unwrap();
        remove_own(&mut table.by_node);
        if let Some(of_group) = table.by_group.get_mut(&self.group) {
            remove_own(of_group);
            if of_group.is_empty() {
                table.by_group.remove(&self.group);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_model_reaches_only_its_groups_affected_nodes_on_their_latest_stream() {
        let outboxes = Outboxes::default();
        let open = |node: &str, group: &str| {
            outboxes
                .open(
                    &node.parse().unwrap(),
                    &group.parse().unwrap(),
                    &CancellationToken::new(),
                )
                .unwrap()
        };
        let replaced = open("a", "g");
        let [affected, unaffected, elsewhere] = [open("a", "g"), open("b", "g"), open("c", "h")];
        drop(replaced);

        let model = ModelKey::parse("", "m").unwrap();
        outboxes.post_model(&model, &"g".parse().unwrap(), |node| node.as_str() != "b");
        assert_eq!(
            affected.next().now_or_never().unwrap().models,
            [model].into()
        );
        assert_eq!(unaffected.next().now_or_never(), None);
        assert_eq!(elsewhere.next().now_or_never(), None);
    }
}
