//! What `ls`, `verify`, `gc` and `doctor` work on.

use std::path::PathBuf;

use modelcache_manifest::{Reason, Result};
use modelcache_proto::v1::ListNodesRequest;
use modelcache_store::{Store, space::Budget};
use modelcache_transport::Remote;
use tonic::{Response, Status, Streaming};

use super::{answer, control_plane};
use crate::{
    args::{CONTROL_PLANE_ADDRESS, NODE_ADDRESS, Scope},
    wiring,
};

pub enum Target {
    ControlPlane(Remote),
    Folder(Store),
}

pub fn folder(given: Option<&PathBuf>) -> Result<Store> {
    Store::open(&wiring::cache_dir(given)?, Budget::UNLIMITED)
}

impl Scope {
    pub fn is_given(&self) -> bool {
        self.cache_dir.is_some() || self.control_plane.is_some() || self.kube.is_meant()
    }

    pub fn node(&self) -> String {
        self.node.clone().unwrap_or_default()
    }

    pub(super) async fn target(&self) -> Result<Target> {
        match (&self.cache_dir, &self.control_plane) {
            (Some(given), _) => return folder(Some(given)).map(Target::Folder),
            (_, Some(address)) => {
                return self.client.control_plane(address).map(Target::ControlPlane);
            }
            _ if self.kube.is_meant() => {
                return self
                    .kube
                    .connect()
                    .await?
                    .control_plane()
                    .await
                    .map(Target::ControlPlane);
            }
            _ => {}
        }
        for address in [CONTROL_PLANE_ADDRESS, NODE_ADDRESS] {
            let remote = self.client.control_plane(address)?;
            match answer(
                &remote,
                control_plane(&remote).list_nodes(ListNodesRequest::default()),
            )
            .await
            {
                Err(error)
                    if matches!(
                        error.reason,
                        Reason::ControlPlaneUnavailable | Reason::InvalidSpec
                    ) => {}
                _ => return Ok(Target::ControlPlane(remote)),
            }
        }
        folder(None).map(Target::Folder)
    }
}

/// Every node's answer, in the order of their names. `of` gives an answer's node and its error, which is logged.
pub async fn gather<T>(
    remote: &Remote,
    call: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
    of: fn(&T) -> (&String, &String),
) -> Result<Vec<T>> {
    let mut stream = answer(remote, call).await?;
    let mut answers = Vec::new();
    while let Some(answer) = stream
        .message()
        .await
        .map_err(|status| remote.error(status))?
    {
        if let (node, error) = of(&answer)
            && !error.is_empty()
        {
            tracing::error!("{node}: {error}");
        }
        answers.push(answer);
    }
    answers.sort_by(|a, b| of(a).0.cmp(of(b).0));
    Ok(answers)
}
