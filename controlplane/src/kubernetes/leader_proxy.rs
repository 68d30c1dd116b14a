//! Every replica answers: the leader by itself, and a follower by passing each call to the leader unchanged, token and
//! all.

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

const FORWARDED: &str = "modelcache-forwarded";
/// Longer than an election takes.
const LEADER_WAIT: Duration = Duration::from_secs(25);

#[derive(Clone, Default)]
pub enum Upstream {
    #[default]
    NoLeader,
    /// This replica has won, and is reading the cluster's state.
    Starting,
    Here(Router),
    Leader(Remote),
}

pub fn services(upstream: Arc<watch::Sender<Upstream>>) -> Services {
    let names = [
        control_plane_server::SERVICE_NAME,
        fleet_server::SERVICE_NAME,
    ];
    let handler = axum::routing::post(answer).with_state(upstream);
    names
        .into_iter()
        .fold(Services::default(), |services, name| {
            services.grpc_handler(name, handler.clone())
        })
}

async fn answer(
    State(upstream): State<Arc<watch::Sender<Upstream>>>,
    mut request: Request,
) -> Response {
    // Two replicas that each take the other for the leader must not pass a call back and forth.
    let was_forwarded = request
        .headers_mut()
        .insert(FORWARDED, HeaderValue::from_static("1"))
        .is_some();
    let is_usable = |upstream: &Upstream| {
        matches!(upstream, Upstream::Here(_))
            || (matches!(upstream, Upstream::Leader(_)) && !was_forwarded)
    };
    let mut routes = upstream.subscribe();
    let waiting = async {
        routes
            .wait_for(is_usable)
            .await
            .map(|upstream| upstream.clone())
    };
    match tokio::time::timeout(LEADER_WAIT, waiting).await {
        Ok(Ok(Upstream::Here(services))) => services.oneshot(request).await.into_response(),
        Ok(Ok(Upstream::Leader(leader))) => match leader
            .channel()
            .oneshot(request.map(tonic::body::Body::new))
            .await
        {
            Ok(response) => response.into_response(),
            Err(error) => Status::unavailable(format!(
                "{leader} does not answer ({}); try again",
                causes(&error)
            ))
            .into_http(),
        },
        _ => {
            Status::unavailable("no replica is leading; try again, or read the control plane's log")
                .into_http()
        }
    }
}
