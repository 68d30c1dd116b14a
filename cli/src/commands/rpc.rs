//! Makes gRPC calls to a daemon or a control plane, with a time limit and readable errors.

use std::time::Duration;

use modelcache_manifest::Result;
use modelcache_proto::{
    MAX_MESSAGE_BYTES,
    v1::{
        CollectGarbageResponse, DiagnoseResponse, ListStorageResponse, VerifyResponse,
        control_plane_client::ControlPlaneClient, node_cache_client::NodeCacheClient,
    },
};
use modelcache_transport::{Channel, Remote};
use tonic::{Response, Status, Streaming};

/// How long a call may take to return its response. The messages of a stream have no time limit.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub fn node_cache_client(remote: &Remote) -> NodeCacheClient<Channel> {
    NodeCacheClient::new(remote.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

pub fn control_plane_client(remote: &Remote) -> ControlPlaneClient<Channel> {
    ControlPlaneClient::new(remote.channel()).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

/// Waits for the response to a call that was made to `remote`.
pub async fn call<T>(
    remote: &Remote,
    pending: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T> {
    match tokio::time::timeout(CALL_TIMEOUT, pending).await {
        Ok(Ok(response)) => Ok(response.into_inner()),
        Ok(Err(status)) => Err(remote.error(status)),
        Err(_) => Err(remote.error(Status::deadline_exceeded("the call timed out"))),
    }
}

/// Waits for a call that the control plane passes on to nodes, and returns their responses sorted
/// by node name. A node's error is logged, and its response is returned with the others.
pub async fn call_nodes<T: NodeResponse>(
    remote: &Remote,
    pending: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
) -> Result<Vec<T>> {
    let mut stream = call(remote, pending).await?;
    let mut responses: Vec<T> = Vec::new();
    while let Some(response) = stream
        .message()
        .await
        .map_err(|status| remote.error(status))?
    {
        if !response.error().is_empty() {
            tracing::error!("{}: {}", response.node(), response.error());
        }
        responses.push(response);
    }
    responses.sort_by(|left, right| left.node().cmp(right.node()));
    Ok(responses)
}

/// One node's response to a call that the control plane passes on to nodes.
pub trait NodeResponse {
    fn node(&self) -> &str;

    /// Why the call failed on this node. It is empty if the call succeeded.
    fn error(&self) -> &str;
}

macro_rules! impl_node_response {
    ($response:ty) => {
        impl NodeResponse for $response {
            fn node(&self) -> &str {
                &self.node
            }

            fn error(&self) -> &str {
                &self.error
            }
        }
    };
}

impl_node_response!(CollectGarbageResponse);
impl_node_response!(DiagnoseResponse);
impl_node_response!(ListStorageResponse);
impl_node_response!(VerifyResponse);
