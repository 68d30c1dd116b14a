//! Takes revisions that belong to no model out of their folders, once no pod has them mounted. Else whoever got the
//! name next could read them. It acts only on the control plane's word.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::Assignment;

use super::Node;
use crate::{
    eviction::is_in_use,
    store::{Published, Shelf, Store},
};

/// The control plane hears of a new pod a moment after the kubelet may.
const GRACE: Duration = Duration::from_secs(30);

fn belongs_to(published: &Published, model: &Assignment) -> bool {
    // Until it is resolved, nothing says that it is another model than the one whose files these are.
    (model.revisions.is_empty() && published.is_current())
        || model.history.contains(&published.revision)
        || model.all_revisions().any(|it| it.pin.revision() == published.revision)
}

impl Node {
    pub(super) async fn keep_retiring(self: Arc<Self>) {
        let (mut word, mut stray_since, mut mounted) = (self.in_use.subscribe(), HashMap::new(), HashSet::new());
        loop {
            self.close_abandoned_runs().await;
            self.retire(&mut stray_since, &mut mounted).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
            if stray_since.is_empty() {
                let _ = word.changed().await;
            }
        }
    }

    /// A revision counts as used when a pod comes, and again when the last one goes.
    async fn note_mounts(&self, published: &[Published], mounted: &mut HashSet<(Shelf, String)>) {
        let Some(in_use) = self.in_use.borrow().clone() else { return };
        let now =
            published.iter().filter(|it| is_in_use(it, &in_use)).map(|it| (it.shelf.clone(), it.revision.clone()));
        let earlier = std::mem::replace(mounted, now.collect());
        let used: Vec<_> = earlier.symmetric_difference(mounted).cloned().collect();
        self.with_store(move |store| used.iter().for_each(|(shelf, revision)| store.note_use(shelf, revision))).await;
    }

    async fn retire(
        &self,
        stray_since: &mut HashMap<(Shelf, String), Instant>,
        mounted: &mut HashSet<(Shelf, String)>,
    ) {
        let _rearranging = self.rearranging.lock().await;
        let earlier = std::mem::take(stray_since);
        let published = self.with_store(Store::published).await.unwrap_or_default();
        self.note_mounts(&published, mounted).await;
        for published in published {
            let Shelf::Assigned(key) = &published.shelf else { continue };
            let is_free = self.in_use.borrow().as_ref().is_some_and(|in_use| !is_in_use(&published, in_use));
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
