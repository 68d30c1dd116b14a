//! Outside a cluster, whoever the server lets in may see everything.

use std::sync::Arc;

use async_trait::async_trait;
use axum::http::{HeaderMap, StatusCode, request::Parts};
use modelcache_manifest::{NodeName, Origin, Result};
use modelcache_origin::Credentials;
use modelcache_transfer::peer::PeerTrust;
use modelcache_transport::{Trust, tls};
use tonic::Status;

use super::{Auth, PeerScope, Scope};

pub struct StandaloneAuth {
    pub name: NodeName,
    pub trust: Trust,
}

#[async_trait]
impl Auth for StandaloneAuth {
    fn authenticate_caller(&self, _: &HeaderMap) -> Result<Scope, Status> {
        Ok(Scope::Everything)
    }

    fn authenticate_peer(&self, _: &Parts) -> Result<PeerScope, StatusCode> {
        Ok(PeerScope::Everything)
    }

    fn peer_trust(&self) -> Result<PeerTrust> {
        Ok(PeerTrust {
            own_name: self.name.clone(),
            tls: self.trust.http_tls()?,
            server_name: self.trust.server_name.clone(),
            checks_node: false,
            token: self.trust.token.clone(),
        })
    }

    fn server_tls(&self) -> Option<Arc<tls::ServerConfig>> {
        None
    }

    async fn renew(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn own_origin_credentials(&self, origin: &Origin) -> Result<Credentials> {
        Credentials::from_env(origin).await
    }
}
