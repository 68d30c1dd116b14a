//! Finds out how much room a download needs, and gets it. Nothing is evicted for a file, or for an
//! archive's content, before its whole size is known.

use std::sync::Arc;

use modelcache_manifest::{PinnedFile, Result};
use modelcache_store::{Store, space::Needs};
use modelcache_transfer::OriginSource;

use crate::{
    cache::Cache,
    gc::{quota::Charge, run::Evictor},
};

pub struct Room<'a> {
    pub cache: &'a Cache,
    pub evictor: &'a Arc<Evictor>,
    pub charge: Charge<'a>,
}

impl Room<'_> {
    /// Fails if the needs pass the namespace's limit, or do not fit even after an eviction. Returns
    /// whether there was one.
    pub async fn make(&self, needs: &Needs) -> Result<bool> {
        // No eviction helps against the quota, since evictable files do not count for it.
        self.charge.set_files(needs.files.clone()).await?;
        if self.check(needs).await.is_ok() {
            return Ok(false);
        }
        self.evictor.make_room(&self.charge.replica, needs).await;
        self.check(needs).await?;
        Ok(true)
    }

    async fn check(&self, needs: &Needs) -> Result<()> {
        let needs = needs.clone();
        self.cache
            .with_store(move |store| store.space().check(&needs))
            .await
    }

    /// Reads a file of unknown size without storing it, and returns its size. It stops at the size
    /// of the whole cache.
    pub async fn measure(&self, origin: &dyn OriginSource, file: &PinnedFile) -> Result<u64> {
        let capacity = self
            .cache
            .with_store(|store: &Store| store.space().capacity());
        let most_bytes = capacity.await?.total_bytes;
        let mut body = origin.open(file).await?.open(None).await?;
        let mut size = 0;
        while size <= most_bytes
            && let Some(chunk) = body.next().await?
        {
            size += chunk.len() as u64;
            self.cache
                .metrics
                .transfer
                .origin_bytes
                .inc_by(chunk.len() as u64);
        }
        Ok(size)
    }
}
