//! Which nodes may have a model's credentials: those that read its origin now.

use std::time::Duration;

use modelcache_manifest::{NodeName, PinId, Supply};

use super::{Engine, Entry};

/// A node that turns to the origin by itself reports that, and asks, at the same moment.
const REPORT_WAIT: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(50);

impl Engine {
    pub async fn may_read_origin(&self, node: &NodeName, entry: &Entry, pin: PinId) -> bool {
        let waiting = async {
            while !(self.is_diagnosing(node) || self.reads_origin(node, entry, pin)) {
                tokio::time::sleep(LOOK_EVERY).await;
            }
        };
        tokio::time::timeout(REPORT_WAIT, waiting).await.is_ok()
    }

    fn reads_origin(&self, node: &NodeName, entry: &Entry, pin: PinId) -> bool {
        let routes = entry.routes.lock().unwrap().clone();
        let route = routes.get(&pin).and_then(|routes| routes.get(node));
        if route.is_some_and(|it| {
            it.supplies
                .iter()
                .any(|supply| !matches!(supply, Supply::Peers(_)))
        }) {
            return true;
        }
        let Some(node) = self.node(node) else {
            return false;
        };
        let mut copies = node
            .copies
            .get(&entry.shown().model.key)
            .into_iter()
            .flatten();
        copies.any(|copy| copy.pin == pin && copy.fetch.is_some() && copy.is_fallback)
    }
}
