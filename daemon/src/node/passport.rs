//! What a daemon in a cluster needs to serve pods: its certificate, and the keys that their tokens are signed with.
//! It is kept on disk, so a restart needs no control plane.

use std::{sync::Arc, time::SystemTime};

use axum::http::HeaderMap;
use modelcache_manifest::{Error, Name, Reason, Result};
use modelcache_transport::{bearer, tls};
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::{Node, tokens::TokenKeys};
use crate::peers::PeerTrust;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Stored {
    version: String,
    certificate: String,
    key: String,
    token_keys: String,
    authorities: String,
}

pub struct Passport {
    version: String,
    server: Arc<tls::ServerConfig>,
    client: Arc<tls::ClientConfig>,
    token_keys: TokenKeys,
}

impl Stored {
    fn open(&self) -> Result<Arc<Passport>> {
        let unreadable =
            |error| Error::new(Reason::Internal, format!("the cluster's token keys cannot be read: {error}"));
        let (server, client) =
            tls::mutual_configs(self.certificate.as_bytes(), self.key.as_bytes(), self.authorities.as_bytes())?;
        Ok(Arc::new(Passport {
            version: self.version.clone(),
            server,
            client,
            token_keys: serde_json::from_str(&self.token_keys).map_err(unreadable)?,
        }))
    }
}

impl Node {
    fn passport(&self) -> Option<Arc<Passport>> {
        self.passport.read().unwrap().clone()
    }

    /// `None` until a new daemon has reached the control plane.
    pub fn tls(&self) -> Option<Arc<tls::ServerConfig>> {
        self.passport().map(|passport| passport.server.clone())
    }

    pub(super) fn peer_trust(&self) -> Result<PeerTrust> {
        if let Some(passport) = self.passport().filter(|_| self.is_in_cluster) {
            return Ok(PeerTrust { tls: passport.client.clone(), name: None, checks_node: true, token: None });
        }
        // In a cluster the token is this node's key to the control plane, and no peer may see it.
        let (name, token) = (self.trust.server_name.clone(), self.trust.token.clone().filter(|_| !self.is_in_cluster));
        Ok(PeerTrust { tls: self.trust.http_tls()?, name, checks_node: false, token })
    }

    pub(super) async fn load_passport(&self) {
        let stored = self.with_store(|store| store.passport::<Stored>()).await;
        *self.passport.write().unwrap() = stored.and_then(|stored| stored.open().ok());
    }

    pub(super) async fn renew_passport(&self, version: &str) -> Result<()> {
        // A disk may move to another node, and a certificate names its node.
        let with_node = |version: &str| format!("{version} {}", self.name);
        let version = with_node(version);
        if !self.is_in_cluster || self.passport().is_some_and(|passport| passport.version == version) {
            return Ok(());
        }
        let given = self.fleet.passport().await?;
        let stored = Stored {
            version: with_node(&given.version),
            authorities: given.authorities,
            certificate: given.certificate,
            key: given.key,
            token_keys: given.token_keys,
        };
        *self.passport.write().unwrap() = Some(stored.open()?);
        self.save_passport(stored).await;
        Ok(())
    }

    /// In a cluster, a caller sees its own namespace alone, and `asked` is set to that.
    pub(super) fn confine(&self, caller: &HeaderMap, asked: &mut String) -> Result<(), Status> {
        if !self.is_in_cluster {
            return Ok(());
        }
        let refuse =
            |why| Status::unauthenticated(format!("{why}; send a projected token for the audience modelcache"));
        let (token, passport) = bearer(caller).zip(self.passport()).ok_or_else(|| refuse("no token was sent"))?;
        let own: Name = passport.token_keys.namespace(token, SystemTime::now()).map_err(refuse)?;
        if !["", own.as_str()].contains(&asked.trim()) {
            return Err(Status::permission_denied(format!("the token is of namespace {own}, and sees no other")));
        }
        *asked = own.into();
        Ok(())
    }
}
