//! What a daemon in a cluster needs to serve pods: its certificate, and the keys that their tokens are signed with.
//! It is kept on disk, so a restart needs no control plane.

use std::{sync::Arc, time::SystemTime};

use axum::http::HeaderMap;
use modelcache_manifest::{Name, Problem, Reason, Result};
use modelcache_transport::{bearer, tls};
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::{Node, tokens::TokenKeys};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    version: String,
    certificate: String,
    key: String,
    token_keys: String,
}

pub struct Passport {
    version: String,
    server: Arc<tls::ServerConfig>,
    token_keys: TokenKeys,
}

impl Stored {
    fn open(&self) -> Result<Arc<Passport>> {
        let unreadable =
            |error| Problem::new(Reason::Internal, format!("the cluster's token keys cannot be read: {error}"));
        Ok(Arc::new(Passport {
            version: self.version.clone(),
            server: tls::server_config(self.certificate.as_bytes(), self.key.as_bytes())?,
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

    pub(super) async fn load_passport(&self) {
        let stored = self.with_store(|store| store.passport::<Stored>()).await;
        *self.passport.write().unwrap() = stored.and_then(|stored| stored.open().ok());
    }

    pub(super) async fn renew_passport(&self, version: &str) -> Result<()> {
        if !self.is_in_cluster || self.passport().is_some_and(|passport| passport.version == version) {
            return Ok(());
        }
        let given = self.fleet.passport().await?;
        let stored = Stored {
            version: given.version,
            certificate: given.certificate,
            key: given.key,
            token_keys: given.token_keys,
        };
        *self.passport.write().unwrap() = Some(stored.open()?);
        if let Err(problem) = self.with_store(move |store| store.save_passport(&stored)).await {
            tracing::warn!("a restart would need the control plane for a certificate: {problem}");
        }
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
