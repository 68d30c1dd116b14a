//! Reads one file of one peer. It never uses a proxy.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{NodeName, Peer, Result, causes};
use modelcache_transport::{Token, tls::ClientConfig};
use reqwest::{Method, Response, StatusCode};
use url::Url;

use super::{AFTER, BEFORE, NODE, Stock};
use crate::hashing::Link;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A peer that says nothing for this long is taken for dead.
pub const SILENCE: Duration = Duration::from_secs(10);

const BUSY_PAUSE: Duration = Duration::from_millis(100);

/// How this node knows a peer, and shows who it is.
#[derive(Clone)]
pub struct PeerTrust {
    pub tls: Arc<ClientConfig>,
    /// The name in a peer's certificate, if it is not that of its address.
    pub name: Option<String>,
    /// In a cluster, a peer's certificate must name its node.
    pub checks_node: bool,
    pub token: Option<Token>,
}

#[derive(Debug)]
pub enum Setback {
    /// The peer has moved or restarted the file this moment. Asking again will do.
    Moved,
    /// It is sending all that it can to others. Asking again will do.
    Busy,
    Unreachable(String),
    /// The piece at this offset does not lead from the one state to the other.
    WrongPiece(u64),
    /// The peer's earlier pieces are not ours. One of the two readings was wrong, and the peer's is the later.
    Diverged,
}

#[derive(Clone)]
pub struct PeerFile {
    client: reqwest::Client,
    url: String,
    own_name: NodeName,
    token: Option<Token>,
}

fn unreachable(error: impl std::error::Error + 'static) -> Setback {
    Setback::Unreachable(causes(&error))
}

impl PeerFile {
    /// The result names no file yet; see [`Self::at`].
    pub async fn connect(peer: &Peer, trust: &PeerTrust, own_name: &NodeName) -> Result<Self, Setback> {
        let mut url = Url::parse(&peer.address).map_err(unreachable)?;
        let mut client = reqwest::Client::builder()
            .tls_backend_preconfigured((*trust.tls).clone())
            .http1_only()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(SILENCE);
        let name = trust.checks_node.then(|| peer.node.certified()).or(trust.name.clone());
        if let Some(name) = name.filter(|_| url.scheme() == "https") {
            let place = format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0));
            client = client.resolve_to_addrs(
                &name,
                &tokio::net::lookup_host(place).await.map_err(unreachable)?.collect::<Vec<_>>(),
            );
            url.set_host(Some(&name)).map_err(unreachable)?;
        }
        let (url, token) = (url.origin().ascii_serialization(), trust.token.clone());
        Ok(Self { client: client.build().map_err(unreachable)?, url, own_name: own_name.clone(), token })
    }

    /// Shares the connections.
    pub fn at(&self, path: &str) -> Self {
        Self { url: format!("{}{path}", self.url), ..self.clone() }
    }

    async fn send(&self, method: Method, rest: &str) -> Result<Response, Setback> {
        let mut request =
            self.client.request(method, format!("{}{rest}", self.url)).header(NODE, self.own_name.as_str());
        if let Some(token) = &self.token {
            request = request.bearer_auth(token.read().map_err(unreachable)?);
        }
        let response = request.send().await.map_err(|error| unreachable(error.without_url()))?;
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::CONFLICT => Err(Setback::Moved),
            StatusCode::SERVICE_UNAVAILABLE => Err(Setback::Busy),
            status => Err(Setback::Unreachable(format!("it answered {status}"))),
        }
    }

    pub async fn stock(&self, have: u64) -> Result<Stock, Setback> {
        let mut response = self.send(Method::GET, &format!("?have={have}")).await?;
        let mut content = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(unreachable)?.filter(|_| content.len() < 1024) {
            content.extend(chunk);
        }
        serde_json::from_slice(&content).map_err(unreachable)
    }

    /// Gives the bytes to `take`, and returns the states that the peer claims for before and after them.
    pub async fn piece(&self, index: u64, mut take: impl FnMut(&[u8])) -> Result<[Link; 2], Setback> {
        let mut response = loop {
            match self.send(Method::GET, &format!("/{index}")).await {
                Err(Setback::Busy) => tokio::time::sleep(BUSY_PAUSE).await,
                outcome => break outcome?,
            }
        };
        let link = |name| {
            let link = response.headers().get(name).and_then(|value| Link::from_hex(value.as_bytes()));
            link.ok_or_else(|| Setback::Unreachable(format!("its answer lacks {name}")))
        };
        let links = [link(BEFORE)?, link(AFTER)?];
        while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
            take(&chunk);
        }
        Ok(links)
    }

    pub async fn ping(&self) -> Result<(), Setback> {
        self.send(Method::GET, "/healthz").await.map(drop)
    }

    pub async fn doubt(&self) {
        let _ = self.send(Method::PUT, "/doubt").await;
    }
}
