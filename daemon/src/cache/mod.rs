//! A cache folder, with all that is needed to fill it. The daemon and `pull` both use it.

pub mod checks;
pub mod fetch;
pub mod publish;
pub mod sharing;

use std::sync::Arc;

use modelcache_manifest::Result;
use modelcache_origin::Origins;
use modelcache_store::Store;
use modelcache_transfer::{Fetcher, Limits, task::blocking};
use tokio::sync::Notify;

use crate::metrics::Metrics;

/// A process has one. Clones share their limits, downloads and metrics.
#[derive(Clone)]
pub struct Cache {
    pub(crate) fetcher: Fetcher,
    pub(crate) origins: Origins,
    pub(crate) metrics: Arc<Metrics>,
    /// Fires when a blob has been quarantined, since any published revision may link to it.
    pub(crate) damage_found: Arc<Notify>,
}

impl Cache {
    pub fn new(store: Store, origins: Origins, limits: Limits) -> Result<Self> {
        let metrics = Arc::new(Metrics::default());
        let fetcher = Fetcher::new(store, limits, metrics.transfer.clone())?;
        Ok(Self {
            fetcher,
            origins,
            metrics,
            damage_found: Arc::default(),
        })
    }

    pub(crate) fn store(&self) -> &Store {
        self.fetcher.store()
    }

    /// Runs `work` on a thread that may block, as every call to the store does.
    pub(crate) async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> T {
        let store = self.store().clone();
        blocking(move || work(&store)).await
    }
}
