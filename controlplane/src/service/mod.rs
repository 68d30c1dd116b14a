//! The gRPC services, the same in every shell.

mod admin;
mod fleet;
mod render;

use std::sync::Arc;

use modelcache_proto::{
    MAX_MESSAGE_BYTES, fleet::fleet_server::FleetServer, v1::control_plane_server::ControlPlaneServer,
};
use modelcache_transport::Services;

use crate::{backend::Authority, engine::Engine};

#[derive(Clone)]
struct Service {
    engine: Arc<Engine>,
    authority: Arc<dyn Authority>,
}

pub fn services(engine: Arc<Engine>, authority: Arc<dyn Authority>) -> Services {
    let service = Service { engine, authority };
    Services::default()
        .grpc(ControlPlaneServer::new(service.clone()))
        .grpc(FleetServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES))
}
