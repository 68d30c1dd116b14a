//! The gRPC services, the same in every shell.

mod admin;
mod fleet;
mod maintenance;
mod render;
mod stream;

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    middleware::{self, Next},
    response::Response,
    routing::post_service,
};
use modelcache_proto::{
    MAX_MESSAGE_BYTES,
    fleet::fleet_server::{self, FleetServer},
    v1::control_plane_server::ControlPlaneServer,
};
use modelcache_transport::Services;
use tonic::metadata::MetadataMap;

use crate::{authority::Authority, engine::Engine};

#[derive(Clone)]
struct Service {
    engine: Arc<Engine>,
    authority: Arc<dyn Authority>,
}

pub fn services(engine: Arc<Engine>, authority: Arc<dyn Authority>) -> Services {
    let service = Service { engine, authority };
    let fleet = post_service(
        FleetServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES),
    );
    let fleet = fleet.layer(middleware::from_fn_with_state(
        service.authority.clone(),
        only_daemons,
    ));
    Services::default()
        .grpc(ControlPlaneServer::new(service))
        .grpc_handler(fleet_server::SERVICE_NAME, fleet)
}

/// Fleet takes large messages, so a stranger is turned away before any is read.
async fn only_daemons(
    State(authority): State<Arc<dyn Authority>>,
    request: Request,
    next: Next,
) -> Response {
    match authority
        .identify(&MetadataMap::from_headers(request.headers().clone()))
        .await
    {
        Ok(_) => next.run(request).await,
        Err(status) => status.into_http(),
    }
}
