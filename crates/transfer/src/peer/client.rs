//! The connections to one peer. They never go through a proxy.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{NodeName, Peer, Result, causes};
use modelcache_store::{blob::Piece, hash::Midstate};
use modelcache_transport::{Token, tls::ClientConfig};
use reqwest::{Method, Response, StatusCode};
use url::Url;

use super::{AFTER_HEADER, BEFORE_HEADER, BlobStatus, NODE_HEADER};
use crate::buffers::Buffer;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A peer that sends nothing for this long counts as dead.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(10);
const BUSY_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_STATUS_BYTES: usize = 1024;

/// How this node authenticates a peer, and itself to the peer.
#[derive(Clone)]
pub struct PeerTrust {
    pub own_name: NodeName,
    pub tls: Arc<ClientConfig>,
    /// The name in a peer's certificate, if it is not that of its address.
    pub server_name: Option<String>,
    /// A peer's certificate must name its node, as in a cluster.
    pub checks_node: bool,
    pub token: Option<Token>,
}

#[derive(Debug)]
pub enum PeerError {
    /// The peer has just committed or restarted the file. Asking again will do.
    Moved,
    /// The peer is sending all that it can to others. Asking again will do.
    Busy,
    Unreachable(String),
    /// The piece at this offset does not lead from the one state to the other.
    WrongPiece(u64),
    /// The peer's earlier pieces differ from ours. One of the two readings was wrong, and the
    /// peer's is the later one.
    Diverged,
    /// A lender has long had nothing new, or is too slow.
    Idle,
}

/// Clones share the connections.
#[derive(Clone)]
pub struct PeerClient {
    client: reqwest::Client,
    /// The scheme, host and port.
    base_url: String,
    own_name: NodeName,
    token: Option<Token>,
}

fn unreachable(error: impl std::error::Error + 'static) -> PeerError {
    PeerError::Unreachable(causes(&error))
}

impl PeerClient {
    pub async fn connect(peer: &Peer, trust: &PeerTrust) -> Result<Self, PeerError> {
        let mut url = Url::parse(&peer.address).map_err(unreachable)?;
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured((*trust.tls).clone())
            .http1_only()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT);

        // The certificate is checked against the URL's host. So the expected name takes the host's
        // place, and is made to resolve to the peer's address.
        let server_name = if trust.checks_node {
            Some(peer.node.certificate_name())
        } else {
            trust.server_name.clone()
        };
        if let Some(name) = server_name
            && url.scheme() == "https"
        {
            let host = url.host_str().unwrap_or_default();
            let port = url.port_or_known_default().unwrap_or(0);
            let addresses = tokio::net::lookup_host(format!("{host}:{port}")).await;
            let addresses: Vec<_> = addresses.map_err(unreachable)?.collect();
            builder = builder.resolve_to_addrs(&name, &addresses);
            url.set_host(Some(&name)).map_err(unreachable)?;
        }

        Ok(Self {
            client: builder.build().map_err(unreachable)?,
            base_url: url.origin().ascii_serialization(),
            own_name: trust.own_name.clone(),
            token: trust.token.clone(),
        })
    }

    async fn send(&self, method: Method, path: &str) -> Result<Response, PeerError> {
        let url = format!("{}{path}", self.base_url);
        let mut request = self
            .client
            .request(method, url)
            .header(NODE_HEADER, self.own_name.as_str());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.read().map_err(unreachable)?);
        }
        let response = request
            .send()
            .await
            .map_err(|error| unreachable(error.without_url()))?;
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::CONFLICT => Err(PeerError::Moved),
            StatusCode::SERVICE_UNAVAILABLE => Err(PeerError::Busy),
            status => Err(PeerError::Unreachable(format!("it answered {status}"))),
        }
    }

    pub async fn ping(&self) -> Result<(), PeerError> {
        self.send(Method::GET, "/healthz").await?;
        Ok(())
    }

    pub(crate) async fn status(&self, path: &str, have: u64) -> Result<BlobStatus, PeerError> {
        let mut response = self
            .send(Method::GET, &format!("{path}?have={have}"))
            .await?;
        let mut content = Vec::new();
        while content.len() < MAX_STATUS_BYTES
            && let Some(chunk) = response.chunk().await.map_err(unreachable)?
        {
            content.extend(chunk);
        }
        serde_json::from_slice(&content).map_err(unreachable)
    }

    /// Requests a piece, and waits for the head of the answer.
    pub(crate) async fn piece(&self, path: &str, index: u64) -> Result<PieceResponse, PeerError> {
        loop {
            let asked_at = Instant::now();
            match self.send(Method::GET, &format!("{path}/{index}")).await {
                Err(PeerError::Busy) => tokio::time::sleep(BUSY_RETRY_DELAY).await,
                outcome => {
                    return Ok(PieceResponse {
                        response: outcome?,
                        round_trip: asked_at.elapsed(),
                    });
                }
            }
        }
    }

    pub(crate) async fn report_corruption(&self, path: &str) {
        let _ = self.send(Method::PUT, &format!("{path}/doubt")).await;
    }
}

pub(crate) struct PieceResponse {
    response: Response,
    pub round_trip: Duration,
}

impl PieceResponse {
    /// Reports each chunk's length. The caller verifies the piece.
    pub async fn read_into(
        mut self,
        mut buffer: Buffer,
        mut on_received: impl FnMut(usize),
    ) -> Result<Piece<Buffer>, PeerError> {
        let before = state_in(&self.response, BEFORE_HEADER)?;
        let after = state_in(&self.response, AFTER_HEADER)?;
        while let Some(chunk) = self.response.chunk().await.map_err(unreachable)? {
            on_received(buffer.fill(&chunk));
        }
        Ok(Piece {
            bytes: buffer,
            before,
            after,
        })
    }
}

fn state_in(response: &Response, header: &str) -> Result<Midstate, PeerError> {
    let value = response.headers().get(header);
    let state = value.and_then(|value| Midstate::from_hex(value.as_bytes()));
    state.ok_or_else(|| PeerError::Unreachable(format!("its answer lacks {header}")))
}
