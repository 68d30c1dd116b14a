//! In a cluster, a pod shows a service-account token, and a peer shows its node's certificate.
//!
//! The control plane issues the node's credentials. They are saved on disk, as `passport.json`, so
//! that a restart needs no control plane.

use std::{
    sync::{Arc, RwLock},
    time::SystemTime,
};

use async_trait::async_trait;
use axum::http::{HeaderMap, StatusCode, request::Parts};
use modelcache_manifest::{Error, NodeName, Origin, Reason, Result};
use modelcache_origin::Credentials;
use modelcache_proto::fleet::PodRef;
use modelcache_store::{Store, state::Written};
use modelcache_transfer::peer::{NODE_HEADER, PeerTrust};
use modelcache_transport::{ClientCertificate, Trust, bearer, tls};
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::{
    Auth, PeerScope, Scope,
    jwt::{Bearer, TokenKeys},
};
use crate::{
    control::client::ControlClient,
    state_file::{SavedState, Stored},
};

/// The node's credentials, as they are stored.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedCredentials {
    version: String,
    certificate: String,
    key: String,
    token_keys: String,
    authorities: String,
}

struct NodeCredentials {
    version: String,
    server: Arc<tls::ServerConfig>,
    client: Arc<tls::ClientConfig>,
    token_keys: TokenKeys,
}

impl Stored for SavedCredentials {
    fn read(store: &Store) -> Result<Option<Self>> {
        store.read_credentials()
    }

    fn write(&self, store: &Store, _: Option<(&Self, &Written)>) -> Result<Written> {
        store.write_credentials(self)
    }
}

impl SavedCredentials {
    fn parse(&self) -> Result<Arc<NodeCredentials>> {
        let (server, client) = tls::mutual_configs(
            self.certificate.as_bytes(),
            self.key.as_bytes(),
            self.authorities.as_bytes(),
        )?;
        let token_keys = serde_json::from_str(&self.token_keys).map_err(|error| {
            Error::new(
                Reason::Internal,
                format!("the cluster's token keys cannot be read: {error}"),
            )
        })?;
        Ok(Arc::new(NodeCredentials {
            version: self.version.clone(),
            server,
            client,
            token_keys,
        }))
    }
}

pub struct ClusterAuth {
    name: NodeName,
    trust: Trust,
    control: ControlClient,
    saved: Arc<SavedState<SavedCredentials>>,
    /// It is `None` until a new daemon has reached the control plane.
    credentials: RwLock<Option<Arc<NodeCredentials>>>,
}

impl ClusterAuth {
    pub async fn load(
        name: NodeName,
        trust: Trust,
        control: ControlClient,
        saved: Arc<SavedState<SavedCredentials>>,
    ) -> Self {
        let credentials = saved.load().await.and_then(|saved| saved.parse().ok());
        Self {
            name,
            trust,
            control,
            saved,
            credentials: RwLock::new(credentials),
        }
    }

    fn credentials(&self) -> Option<Arc<NodeCredentials>> {
        self.credentials.read().unwrap().clone()
    }

    /// The saved version includes the node's name, since a disk may move to another node.
    fn qualify(&self, version: &str) -> String {
        format!("{version} {}", self.name)
    }

    fn verify_token(&self, headers: &HeaderMap) -> Result<Bearer, Status> {
        let refuse = |cause| {
            Status::unauthenticated(format!(
                "{cause}; send a projected token for the audience modelcache"
            ))
        };
        let Some((token, credentials)) = bearer(headers).zip(self.credentials()) else {
            return Err(refuse("no token was sent"));
        };
        let outcome = credentials.token_keys.verify(token, SystemTime::now());
        outcome.map_err(refuse)
    }
}

#[async_trait]
impl Auth for ClusterAuth {
    fn authenticate_caller(&self, headers: &HeaderMap) -> Result<Scope, Status> {
        Ok(Scope::Namespace(self.verify_token(headers)?.namespace))
    }

    fn authenticate_pod(&self, headers: &HeaderMap) -> Result<PodRef, Status> {
        let Bearer { namespace, pod } = self.verify_token(headers)?;
        let pod = pod.ok_or_else(|| Status::permission_denied("the token is bound to no pod"))?;
        Ok(PodRef {
            namespace: namespace.into(),
            name: pod.name,
            uid: pod.uid,
        })
    }

    fn authenticate_peer(&self, request: &Parts) -> Result<PeerScope, StatusCode> {
        let header = request
            .headers
            .get(NODE_HEADER)
            .and_then(|value| value.to_str().ok());
        if let Some(node) = header.and_then(|name| name.parse::<NodeName>().ok())
            && let Some(certificate) = request.extensions.get::<ClientCertificate>()
            && certificate.is_valid_for(&node.certificate_name())
        {
            return Ok(PeerScope::RoutedTo(node));
        }
        Err(StatusCode::UNAUTHORIZED)
    }

    /// No token is sent, since this node's token is its key to the control plane.
    fn peer_trust(&self) -> Result<PeerTrust> {
        let own_name = self.name.clone();
        Ok(match self.credentials() {
            Some(credentials) => PeerTrust {
                own_name,
                tls: credentials.client.clone(),
                server_name: None,
                checks_node: true,
                token: None,
            },
            None => PeerTrust {
                own_name,
                tls: self.trust.http_tls()?,
                server_name: self.trust.server_name.clone(),
                checks_node: false,
                token: None,
            },
        })
    }

    fn server_tls(&self) -> Option<Arc<tls::ServerConfig>> {
        self.credentials()
            .map(|credentials| credentials.server.clone())
    }

    async fn renew(&self, version: &str) -> Result<()> {
        if self
            .credentials()
            .is_some_and(|credentials| credentials.version == self.qualify(version))
        {
            return Ok(());
        }
        let issued = self.control.node_credentials().await?;
        let saved = SavedCredentials {
            version: self.qualify(&issued.version),
            authorities: issued.authorities,
            certificate: issued.certificate,
            key: issued.key,
            token_keys: issued.token_keys,
        };
        *self.credentials.write().unwrap() = Some(saved.parse()?);
        if let Err(error) = self.saved.save(Arc::new(saved)).await {
            tracing::warn!(
                "until the disk takes it, \
                 a restart would need the control plane for a certificate: {error}"
            );
        }
        Ok(())
    }

    /// There are none. What a platform gives to the daemon's pod is not for tenants.
    async fn own_origin_credentials(&self, _: &Origin) -> Result<Credentials> {
        Ok(Credentials::default())
    }
}
