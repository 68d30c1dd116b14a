//! Makes certain that no pod has a folder before it goes.
//!
//! The folder is hidden first, and then the node's pods are read from the API server. A kubelet mounts only for a pod
//! that the API server has stored. So a pod that got the folder is in that answer, and a later one cannot get it.

use modelcache_manifest::{InUse, Result};

use super::Node;
use crate::{
    eviction::is_in_use,
    store::{Eviction, Published, Withdrawn},
    transfer::stopped,
};

impl Node {
    pub(super) async fn read_in_use(&self) -> Result<InUse> {
        let outcome = self.shutdown.run_until_cancelled(self.fleet.in_use()).await.ok_or_else(stopped)?;
        outcome.map_err(|error| error.about("no folder is removed while it is unknown what pods mount"))
    }

    /// Returns the folders that may go. The others are put back, and so are all if there is no answer.
    ///
    /// It blocks, and keeps its thread while it waits, since others may take all the rest to wait for the eviction.
    pub(super) fn withdraw_unused<'a>(
        &self,
        eviction: &Eviction,
        folders: impl IntoIterator<Item = &'a Published>,
    ) -> Result<Vec<Withdrawn>> {
        let mut withdrawn = eviction.withdraw(folders);
        if self.is_in_cluster && !withdrawn.is_empty() {
            let in_use = tokio::runtime::Handle::current().block_on(self.read_in_use())?;
            withdrawn.retain(|it| !is_in_use(it.published(), &in_use));
        }
        Ok(withdrawn)
    }
}
