//! The control plane's gRPC services, which are the same for every backend.
//!
//! `admin` serves operators, `fleet` and `hub` serve daemons, and `uploads` serves those who send
//! files. All authenticate the caller through the backend's [`Authority`], and keep their state in
//! the [`Engine`].

mod admin;
mod fleet;
mod hub;
mod maintenance;
pub(crate) mod render;
mod stream;
mod uploads;
mod watchers;

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    middleware::{self, Next},
    response::Response,
    routing::post_service,
};
use modelcache_origin::mirror::Upstream;
use modelcache_proto::{
    MAX_MESSAGE_BYTES,
    fleet::{
        fleet_server::{self, FleetServer},
        upload_grants_server::UploadGrantsServer,
    },
    v1::control_plane_server::ControlPlaneServer,
};
use modelcache_transport::Services;
use tonic::metadata::MetadataMap;

use crate::{
    authority::Authority,
    engine::{Engine, hub::HubService},
};

#[derive(Clone)]
struct Service {
    engine: Arc<Engine>,
    authority: Arc<dyn Authority>,
    watchers: Arc<watchers::Watchers>,
    hub: Option<Arc<HubService>>,
}

/// What a gRPC method returns.
type RpcResult<T> = Result<tonic::Response<T>, tonic::Status>;

/// `hub` is the Hub behind the daemons' endpoints, if they may have those.
pub fn services(
    engine: Arc<Engine>,
    authority: Arc<dyn Authority>,
    hub: Option<Upstream>,
) -> Services {
    let service = Service {
        engine,
        authority,
        watchers: Arc::default(),
        hub: hub.map(|upstream| Arc::new(HubService::new(upstream))),
    };
    let server = FleetServer::new(service.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let authentication = middleware::from_fn_with_state(service.authority.clone(), only_daemons);
    let fleet = post_service(server).layer(authentication);
    Services::default()
        .grpc(UploadGrantsServer::new(service.clone()))
        .grpc(ControlPlaneServer::new(service))
        .grpc_handler(fleet_server::SERVICE_NAME, fleet)
}

/// Rejects a caller that is not a daemon before any message is read, since the Fleet service
/// accepts large messages.
async fn only_daemons(
    State(authority): State<Arc<dyn Authority>>,
    request: Request,
    next: Next,
) -> Response {
    let caller = MetadataMap::from_headers(request.headers().clone());
    let identity = authority.identify(&caller).await;
    drop(caller);
    match identity {
        Ok(_) => next.run(request).await,
        Err(status) => status.into_http(),
    }
}
