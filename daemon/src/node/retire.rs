//! Takes revisions that belong to no model out of their folders, once no pod has them mounted. Else whoever got the
//! name next could read them. It acts only on the control plane's word.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use modelcache_manifest::{Assignment, CURRENT, Mounts};

use super::Node;
use crate::store::{Published, Shelf, Store};

/// The control plane hears of a new pod a moment after the kubelet may.
const GRACE: Duration = Duration::from_secs(30);
/// A pod's date is by the API server's clock, and a folder's by this node's.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// A pod on `current` holds every revision that was current on its node during its life.
pub fn is_mounted(published: &Published, mounts: &Mounts) -> bool {
    let was_current_since = |seconds| {
        published.links.iter().any(|link| link == CURRENT)
            || published.last_current + CLOCK_SKEW >= SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    };
    published.links.iter().chain([&published.revision]).any(|name| mounts.names.contains(name))
        || mounts.current_since.is_some_and(was_current_since)
}

fn belongs_to(published: &Published, model: &Assignment) -> bool {
    // Until it is resolved, nothing says that it is another model than the one whose files these are.
    (model.revisions.is_empty() && published.links.iter().any(|link| link == CURRENT))
        || model.history.contains(&published.revision)
        || model.all_revisions().any(|it| it.pin.revision() == published.revision)
}

impl Node {
    pub(super) async fn keep_retiring(self: Arc<Self>) {
        let (mut word, mut stray_since) = (self.in_use.subscribe(), HashMap::new());
        loop {
            self.close_abandoned_runs().await;
            self.retire(&mut stray_since).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
            if stray_since.is_empty() {
                let _ = word.changed().await;
            }
        }
    }

    async fn retire(&self, stray_since: &mut HashMap<(Shelf, String), Instant>) {
        let _rearranging = self.rearranging.lock().await;
        let earlier = std::mem::take(stray_since);
        for published in self.with_store(Store::published).await.unwrap_or_default() {
            let Shelf::Assigned(key) = &published.shelf else { continue };
            let is_free = self
                .in_use
                .borrow()
                .as_ref()
                .is_some_and(|in_use| !in_use.get(key).is_some_and(|it| is_mounted(&published, it)));
            if !is_free || self.view().model(key).is_some_and(|model| belongs_to(&published, model)) {
                continue;
            }
            let id = (published.shelf.clone(), published.revision.clone());
            let since = earlier.get(&id).copied().unwrap_or_else(Instant::now);
            if since.elapsed() < GRACE {
                stray_since.insert(id, since);
                continue;
            }
            match self.with_store(move |store| store.unpublish(&published)).await {
                Ok(()) => {
                    tracing::info!(model = %id.0, revision = %id.1, "unpublished, as no model or pod has it; its files stay cached")
                }
                Err(problem) => tracing::warn!(model = %id.0, "{problem}"),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_holds_what_it_names_and_on_current_all_that_was_current_in_its_life() {
        let holds = |name: &str, pod_made_at: u64, links: &[&str]| {
            let published = Published {
                shelf: Shelf::Pulled("m".parse().unwrap()),
                revision: "r1".into(),
                links: links.iter().map(|link| link.to_string()).collect(),
                last_current: SystemTime::UNIX_EPOCH + Duration::from_secs(1000),
            };
            let current_since = (name == CURRENT).then_some(pod_made_at);
            is_mounted(&published, &Mounts { names: [name.into()].into(), current_since })
        };
        assert!(holds("r1", 5000, &[]) && holds("commit", 5000, &["commit"]) && !holds("r2", 0, &[CURRENT]));
        assert!(holds(CURRENT, 999, &[]) && holds(CURRENT, 1060, &[]) && holds(CURRENT, 5000, &[CURRENT]));
        assert!(!holds(CURRENT, 1061, &[]));
    }
}
