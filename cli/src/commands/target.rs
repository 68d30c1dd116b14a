//! Chooses the control plane or the cache folder that `ls`, `verify`, `gc` and `doctor` work on.

use std::path::PathBuf;

use modelcache_manifest::{Reason, Result};
use modelcache_proto::v1::ListNodesRequest;
use modelcache_store::{Store, space::Budget};
use modelcache_transport::Remote;

use super::rpc;
use crate::{
    args::{CONTROL_PLANE_ADDRESS, ClientArgs, NODE_ADDRESS, TargetArgs},
    wiring,
};

pub enum Target {
    ControlPlane(Remote),
    Folder(Store),
}

/// Opens the given cache folder, or else the default one.
pub fn open_folder(given: Option<&PathBuf>) -> Result<Store> {
    Store::open(&wiring::cache_dir(given)?, Budget::UNLIMITED)
}

impl TargetArgs {
    /// Whether the user chose a target, so that no default applies.
    pub fn is_explicit(&self) -> bool {
        self.cache_dir.is_some() || self.control_plane.is_some() || self.kube.is_requested()
    }

    /// Whether the target is the control plane of a Kubernetes cluster.
    pub fn is_kubernetes(&self) -> bool {
        self.cache_dir.is_none() && self.control_plane.is_none() && self.kube.is_requested()
    }

    /// Returns the `node` field of a request. It is empty for all nodes.
    pub fn node_filter(&self) -> String {
        self.node.clone().unwrap_or_default()
    }

    /// Opens the target that the user chose. The default is a control plane on this machine, or the
    /// default cache folder if there is none.
    pub(super) async fn open(&self) -> Result<Target> {
        if let Some(folder) = &self.cache_dir {
            return Ok(Target::Folder(open_folder(Some(folder))?));
        }
        if let Some(address) = &self.control_plane {
            return Ok(Target::ControlPlane(self.client.control_plane(address)?));
        }
        if self.kube.is_requested() {
            let cluster = self.kube.connect().await?;
            return Ok(Target::ControlPlane(cluster.control_plane().await?));
        }

        match local_control_plane(&self.client).await? {
            Some(remote) => Ok(Target::ControlPlane(remote)),
            None => Ok(Target::Folder(open_folder(None)?)),
        }
    }
}

/// Finds the control plane that runs on this machine, if one does.
pub async fn local_control_plane(client: &ClientArgs) -> Result<Option<Remote>> {
    // `serve` runs its control plane on the daemon's address.
    for address in [CONTROL_PLANE_ADDRESS, NODE_ADDRESS] {
        let remote = client.control_plane(address)?;
        if has_control_plane(&remote).await {
            return Ok(Some(remote));
        }
    }

    Ok(None)
}

/// Whether a control plane answers at `remote`. A refusal, such as for a missing token, counts as
/// an answer.
async fn has_control_plane(remote: &Remote) -> bool {
    let mut client = rpc::control_plane_client(remote);
    let outcome = rpc::call(remote, client.list_nodes(ListNodesRequest::default())).await;
    match outcome {
        Ok(_) => true,
        Err(error) => !matches!(
            error.reason,
            Reason::ControlPlaneUnavailable | Reason::InvalidSpec
        ),
    }
}
