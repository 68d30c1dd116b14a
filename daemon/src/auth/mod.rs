//! Who may ask this daemon for what, and how it proves itself to others.
//!
//! [`cluster`] checks pods' tokens and peers' certificates, with credentials that it saves on disk.
//! [`standalone`] leaves the checks to the server, which may require one shared token.

pub mod cluster;
mod jwt;
pub mod standalone;

use std::sync::Arc;

use async_trait::async_trait;
use axum::http::{HeaderMap, StatusCode, request::Parts};
use modelcache_manifest::{NodeName, Origin, Result};
use modelcache_origin::Credentials;
use modelcache_proto::fleet::PodRef;
use modelcache_transfer::peer::PeerTrust;
use modelcache_transport::tls;
use tonic::Status;

/// What a caller of the API may see.
pub enum Scope {
    /// One namespace's models.
    Namespace(modelcache_manifest::Name),
    /// Every namespace's models, and all else that the disk holds.
    Everything,
}

/// What a peer may read.
pub enum PeerScope {
    /// The replicas whose route names this node as a reader.
    RoutedTo(NodeName),
    Everything,
}

#[async_trait]
pub trait Auth: Send + Sync {
    fn authenticate_caller(&self, headers: &HeaderMap) -> Result<Scope, Status>;

    /// Accepts only a caller whose token names its pod.
    fn authenticate_pod(&self, _: &HeaderMap) -> Result<PodRef, Status> {
        Err(Status::unimplemented("this daemon runs without Kubernetes"))
    }

    fn authenticate_peer(&self, request: &Parts) -> Result<PeerScope, StatusCode>;

    /// How this node checks the peers that it reads from, and proves itself to them.
    fn peer_trust(&self) -> Result<PeerTrust>;

    /// The certificate that the control plane has issued to this node, if any.
    fn server_tls(&self) -> Option<Arc<tls::ServerConfig>>;

    /// Gets new credentials for the node, unless it has those of this version.
    async fn renew(&self, version: &str) -> Result<()>;

    /// The credentials to read an origin with, when the control plane has none to give.
    async fn own_origin_credentials(&self, origin: &Origin) -> Result<Credentials>;
}

impl Scope {
    /// Returns the namespace that a request is about. For a caller of one namespace, an empty
    /// `requested` means that namespace, and any other is refused.
    pub fn namespace(&self, requested: &str) -> Result<String, Status> {
        let requested = requested.trim();
        match self {
            Self::Everything => Ok(requested.into()),
            Self::Namespace(own) if requested.is_empty() || requested == own.as_str() => {
                Ok(own.to_string())
            }
            Self::Namespace(own) => Err(Status::permission_denied(format!(
                "the token is of namespace {own}, and sees no other"
            ))),
        }
    }
}
