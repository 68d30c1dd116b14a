//! Lets every instance answer gRPC calls.
//!
//! The leader handles a call itself. A follower forwards the call to the leader unchanged,
//! including the caller's token.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use http::HeaderValue;
use modelcache_manifest::{Result, causes};
use modelcache_proto::{
    fleet::{fleet_server, upload_grants_server},
    v1::control_plane_server,
};
use modelcache_transport::{Remote, Services, Trust, hold_until_sent};
use tokio::sync::watch;
use tonic::Status;
use tower::ServiceExt;

/// The header that marks a call as forwarded by another instance.
const FORWARDED: &str = "modelcache-forwarded";
/// How long a call waits for a leader. It is longer than an election takes.
const LEADER_WAIT: Duration = Duration::from_secs(25);

const CALLS_PER_CONNECTION: usize = 100;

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
    Leader(Arc<LeaderConnections>),
}

/// The connections to the leader. A server takes 200 calls on each, and every daemon that reaches
/// this instance keeps a call open.
pub struct LeaderConnections {
    address: String,
    trust: Trust,
    /// Each call in progress holds a clone of its connection.
    open: Mutex<Vec<Arc<Remote>>>,
}

impl LeaderConnections {
    pub fn new(address: String, trust: Trust) -> Self {
        Self {
            address,
            trust,
            open: Mutex::default(),
        }
    }

    fn with_room(&self) -> Result<Arc<Remote>> {
        let mut open = self.open.lock().unwrap();
        let has_room = |remote: &&Arc<Remote>| Arc::strong_count(remote) <= CALLS_PER_CONNECTION;
        if let Some(remote) = open.iter().find(has_room) {
            return Ok(remote.clone());
        }
        let remote = Arc::new(Remote::new(
            "the leader",
            &self.address,
            self.trust.clone(),
        )?);
        open.push(remote.clone());
        Ok(remote)
    }
}

/// Returns the control plane's gRPC services, each of which passes its calls to `upstream`.
pub fn services(upstream: Arc<watch::Sender<Upstream>>) -> Services {
    let handler = axum::routing::post(handle_call).with_state(upstream);
    Services::default()
        .grpc_handler(control_plane_server::SERVICE_NAME, handler.clone())
        .grpc_handler(upload_grants_server::SERVICE_NAME, handler.clone())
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
        Ok(Ok(Upstream::Leader(leader))) => forward(&leader, request).await,
        _ => {
            Status::unavailable("no replica is leading; try again, or read the control plane's log")
                .into_http()
        }
    }
}

async fn forward(connections: &LeaderConnections, request: Request) -> Response {
    let leader = match connections.with_room() {
        Ok(leader) => leader,
        Err(error) => return Status::unavailable(error.message).into_http(),
    };
    let request = request.map(tonic::body::Body::new);
    match leader.channel().oneshot(request).await {
        Ok(response) => hold_until_sent(response.into_response(), leader),
        Err(error) => {
            let message = format!("{leader} does not answer ({}); try again", causes(&error));
            Status::unavailable(message).into_http()
        }
    }
}
