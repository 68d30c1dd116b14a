//! Those who read the model folders: pods in a cluster, or else the host's processes.
//!
//! They differ in what the daemon knows of them, and in how they learn that a revision is ready.

use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use modelcache_manifest::{Assignment, Error, InUse, ModelKey, Name, Result, Revision};
use modelcache_proto::v1::Check;
use modelcache_store::{
    model::ModelDir,
    space::{is_on_root_disk, mounts::MOUNT_TABLE},
};
use tokio_util::sync::CancellationToken;

use crate::{
    control::{client::ControlClient, status::ControlStatus},
    disk_advice,
};

#[async_trait]
pub trait Workloads: Send + Sync {
    /// Whether the daemon may evict now, without an admin having asked it to.
    fn may_evict(&self) -> bool;

    /// What they mount, as last heard. It is `None` if that is unknown.
    fn last_known_mounts(&self) -> Option<InUse>;

    /// What they mount now. The answer covers all that existed when the call began.
    async fn read_mounts(&self) -> Result<InUse>;

    /// Lets them start on a published revision. It blocks.
    fn announce(&self, folder: ModelDir, model: &Assignment, revision: &Revision) -> Result<()>;

    /// Keeps new ones off a revision that is about to be repaired. It blocks.
    fn hide_damaged(&self, model: ModelDir, revision: &str) -> Result<()>;

    /// The claim through which they mount a model. It is empty if there is none.
    fn claim_name(&self, model: &ModelKey) -> String;

    /// The warnings for `doctor`, if the cache's disk is a bad choice for them. It blocks.
    fn check_disk(&self, folder: &Path) -> Vec<Check>;
}

pub struct Pods {
    pub group: Name,
    pub control: ControlClient,
    pub status: Arc<ControlStatus>,
    pub shutdown: CancellationToken,
}

#[async_trait]
impl Workloads for Pods {
    /// Evict only while connected, since the control plane alone knows what pods mount.
    fn may_evict(&self) -> bool {
        self.status.knows_mounts()
    }

    fn last_known_mounts(&self) -> Option<InUse> {
        self.status.mounts()
    }

    async fn read_mounts(&self) -> Result<InUse> {
        let answer = self
            .shutdown
            .run_until_cancelled(self.control.in_use())
            .await
            .ok_or_else(Error::stopped)?;
        answer.map_err(|error| {
            error.about("no folder is removed while it is unknown what pods mount")
        })
    }

    fn announce(&self, folder: ModelDir, model: &Assignment, revision: &Revision) -> Result<()> {
        folder.post_notice(model, revision)
    }

    fn hide_damaged(&self, model: ModelDir, revision: &str) -> Result<()> {
        model.hide_damaged(revision)
    }

    fn claim_name(&self, model: &ModelKey) -> String {
        model.claim_name(&self.group)
    }

    fn check_disk(&self, folder: &Path) -> Vec<Check> {
        let mounts = std::fs::read_to_string(MOUNT_TABLE).unwrap_or_default();
        let warnings = disk_advice::warnings(folder, is_on_root_disk(folder), &mounts);
        warnings
            .into_iter()
            .map(|warning| Check::warning("disk", warning))
            .collect()
    }
}

/// Processes find a revision by a lookup, and open it by its path. The daemon does not know of
/// them, unless they lock the revision's folder.
pub struct HostProcesses {
    /// Whether the user has allowed eviction, although what is in use is unknown.
    pub allows_eviction: bool,
    pub status: Arc<ControlStatus>,
}

#[async_trait]
impl Workloads for HostProcesses {
    /// Evict only while connected, since the saved assignments may be out of date.
    fn may_evict(&self) -> bool {
        self.allows_eviction && self.status.is_connected()
    }

    fn last_known_mounts(&self) -> Option<InUse> {
        Some(InUse::new())
    }

    async fn read_mounts(&self) -> Result<InUse> {
        Ok(InUse::new())
    }

    fn announce(&self, _: ModelDir, _: &Assignment, _: &Revision) -> Result<()> {
        Ok(())
    }

    /// The folder keeps its name, since a running process may still open files by that path.
    fn hide_damaged(&self, _: ModelDir, _: &str) -> Result<()> {
        Ok(())
    }

    fn claim_name(&self, _: &ModelKey) -> String {
        String::new()
    }

    fn check_disk(&self, _: &Path) -> Vec<Check> {
        Vec::new()
    }
}
