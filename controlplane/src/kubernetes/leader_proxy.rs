//! Lets every instance answer gRPC calls.
//!
//! The leader handles a call itself. A follower forwards the call to the leader unchanged,
//! including the caller's token.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use http::HeaderValue;
use modelcache_manifest::causes;
use modelcache_proto::{fleet::fleet_server, v1::control_plane_server};
use modelcache_transport::{Remote, Services};
use tokio::sync::watch;
use tonic::Status;
use tower::ServiceExt;

/// The header that marks a call as forwarded by another instance.
const FORWARDED: &str = "modelcache-forwarded";
/// How long a call waits for a leader. It is longer than an election takes.
const LEADER_WAIT: Duration = Duration::from_secs(25);

/// Where this instance sends the calls that it receives.
#[derive(Clone, Default)]
pub enum Upstream {
    #[default]
    NoLeader,
    /// This instance has won the election, and is still reading the cluster's state.
    Starting,
    /// This instance is the leader, and these are its services.
    Local(Router),
    /// Another instance is the leader.
    Leader(Remote),
}

/// Returns the control plane's gRPC services, each of which passes its calls to `upstream`.
pub fn services(upstream: Arc<watch::Sender<Upstream>>) -> Services {
    let handler = axum::routing::post(handle_call).with_state(upstream);
    Services::default()
        .grpc_handler(control_plane_server::SERVICE_NAME, handler.clone())
        .grpc_handler(fleet_server::SERVICE_NAME, handler)
}

async fn handle_call(
    State(upstream): State<Arc<watch::Sender<Upstream>>>,
    mut request: Request,
) -> Response {
    let was_forwarded = request.headers().contains_key(FORWARDED);
    request
        .headers_mut()
        .insert(FORWARDED, HeaderValue::from_static("1"));

    // A call is forwarded at most once. Otherwise two instances that each take the other for the
    // leader would pass it back and forth.
    let is_usable = |upstream: &Upstream| match upstream {
        Upstream::Local(_) => true,
        Upstream::Leader(_) => !was_forwarded,
        Upstream::NoLeader | Upstream::Starting => false,
    };
    let mut updates = upstream.subscribe();
    let usable_upstream = async {
        updates
            .wait_for(is_usable)
            .await
            .map(|upstream| upstream.clone())
    };

    match tokio::time::timeout(LEADER_WAIT, usable_upstream).await {
        Ok(Ok(Upstream::Local(services))) => services.oneshot(request).await.into_response(),
        Ok(Ok(Upstream::Leader(leader))) => forward(leader, request).await,
        _ => {
            Status::unavailable("no replica is leading; try again, or read the control plane's log")
                .into_http()
        }
    }
}

async fn forward(leader: Remote, request: Request) -> Response {
    let request = request.map(tonic::body::Body::new);
    match leader.channel().oneshot(request).await {
        Ok(response) => response.into_response(),
        Err(error) => {
            let message = format!("{leader} does not answer ({}); try again", causes(&error));
            Status::unavailable(message).into_http()
        }
    }
}
