//! Takes revisions that belong to no model out of their folders, once no pod has them mounted. Else whoever got the
//! name next could read them. It acts only on the control plane's word.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Assignment, InUse, Result};

use super::Node;
use crate::{
    eviction::is_in_use,
    store::{Published, Shelf, Store},
};

/// A model that is deleted and made again within this time keeps its folders throughout.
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

    fn is_stray(&self, published: &Published, in_use: &InUse) -> bool {
        let Shelf::Assigned(key) = &published.shelf else { return false };
        !is_in_use(published, in_use) && !self.view().model(key).is_some_and(|model| belongs_to(published, model))
    }

    async fn retire(
        self: &Arc<Self>,
        stray_since: &mut HashMap<(Shelf, String), Instant>,
        mounted: &mut HashSet<(Shelf, String)>,
    ) {
        let earlier = std::mem::take(stray_since);
        let published = self.with_store(Store::published).await.unwrap_or_default();
        self.note_mounts(&published, mounted).await;
        let Some(in_use) = self.mounted() else { return };
        let mut due = HashSet::new();
        for stray in published.into_iter().filter(|it| self.is_stray(it, &in_use)) {
            let id = (stray.shelf, stray.revision);
            let mut since = earlier.get(&id).copied().unwrap_or_else(Instant::now);
            if since.elapsed() >= GRACE {
                due.insert(id.clone());
                // If it stays, it is tried again after the same time.
                since = Instant::now();
            }
            stray_since.insert(id, since);
        }
        if !due.is_empty()
            && let Err(error) = self.unpublish(due).await
        {
            tracing::warn!("{error}");
        }
    }

    async fn unpublish(self: &Arc<Self>, due: HashSet<(Shelf, String)>) -> Result<()> {
        let in_use = self.read_in_use().await?;
        let _rearranging = self.rearranging.lock().await;
        let node = self.clone();
        self.with_store(move |store| {
            let eviction = store.begin_eviction()?;
            let mut strays = store.published()?;
            strays.retain(|it| due.contains(&(it.shelf.clone(), it.revision.clone())) && node.is_stray(it, &in_use));
            for withdrawn in node.withdraw_unused(&eviction, &strays)? {
                let Published { shelf, revision, .. } = withdrawn.published().clone();
                eviction.unpublish(withdrawn)?;
                tracing::info!(model = %shelf, %revision, "unpublished, as no model or pod has it; its files stay cached");
            }
            Ok(())
        })
        .await
    }
}
