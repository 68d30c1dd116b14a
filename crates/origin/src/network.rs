//! What all requests of a process share: connections, the limits for each host, and the guard.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use modelcache_manifest::{Digest, Error, Reason, Result, causes};
use tokio::sync::broadcast;
use url::Url;

use crate::{
    Credentials, EgressPolicy,
    credentials::names::CA,
    egress::{PublicNames, public_addresses},
    host_limiter::HostLimiter,
    http::Http,
    roots,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PROXY_VARIABLES: [&str; 6] = [
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "ALL_PROXY",
    "https_proxy",
    "http_proxy",
    "all_proxy",
];
const MAX_CLIENTS: usize = 64;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
const LOOKUP_STANDS: Duration = Duration::from_secs(60);
const LINK_KEPT_FOR: Duration = Duration::from_secs(60);

pub struct Network {
    pub refusals: broadcast::Sender<(String, Duration)>,
    pub limiters: Mutex<HashMap<String, Arc<HostLimiter>>>,
    pub stall_timeout: Duration,
    egress: EgressPolicy,
    has_proxy: bool,
    /// One for each set of further CAs, so that no model uses a connection that only another would trust.
    clients: Mutex<HashMap<Option<Digest>, reqwest::Client>>,
    looked_up: Mutex<HashMap<String, Instant>>,
    /// From checks of access, for the downloads that follow. The key covers the file and the credentials.
    links: Mutex<HashMap<Digest, (Url, Instant)>>,
}

impl Network {
    pub fn new(stall_timeout: Duration, egress: EgressPolicy) -> Self {
        let has_proxy = PROXY_VARIABLES
            .iter()
            .any(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()));
        Self {
            refusals: broadcast::Sender::new(64),
            limiters: Mutex::default(),
            stall_timeout,
            egress,
            has_proxy,
            clients: Mutex::default(),
            looked_up: Mutex::default(),
            links: Mutex::default(),
        }
    }

    pub fn keep_link(&self, key: Digest, link: Url) {
        let mut links = self.links.lock().unwrap();
        links.retain(|_, (_, at)| at.elapsed() < LINK_KEPT_FOR);
        links.insert(key, (link, Instant::now()));
    }

    pub fn take_link(&self, key: Digest) -> Option<Url> {
        let (link, at) = self.links.lock().unwrap().remove(&key)?;
        (at.elapsed() < LINK_KEPT_FOR).then_some(link)
    }

    pub fn limiter(&self, host: String) -> Arc<HostLimiter> {
        self.limiters
            .lock()
            .unwrap()
            .entry(host)
            .or_default()
            .clone()
    }

    pub fn http(self: &Arc<Self>, credentials: &Credentials) -> Result<Arc<Http>> {
        let roots = credentials.get(CA);
        let mut clients = self.clients.lock().unwrap();
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        let client = match clients.get(&roots.map(Digest::of)) {
            Some(client) => client.clone(),
            None => clients
                .entry(roots.map(Digest::of))
                .or_insert(self.client(roots)?)
                .clone(),
        };
        Ok(Arc::new(Http {
            client,
            network: self.clone(),
            secrets: credentials.secrets(),
        }))
    }

    fn client(&self, more_roots: Option<&str>) -> Result<reqwest::Client> {
        // Else the user's name would be taken for the proxy's, and be looked up.
        let is_misread = |url: String| {
            url.rsplit_once('@')
                .is_some_and(|(login, _)| login.replacen("://", "", 1).contains(['#', '/', '?']))
        };
        if let Some(name) = PROXY_VARIABLES
            .iter()
            .find(|name| std::env::var(name).is_ok_and(is_misread))
        {
            return Err(Error::invalid(format!(
                "the password in {name} has #, / or ?; write them as %23, %2F and %3F"
            )));
        }
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(roots::client_config(more_roots)?)
            // HTTP/2 would put every range on one connection.
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("modelcache/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(Duration::from_secs(20));
        let client = if self.egress.denies_local {
            builder.dns_resolver(PublicNames)
        } else {
            builder
        }
        .build();
        client.map_err(|error| {
            Error::new(
                Reason::Internal,
                format!("HTTP cannot be set up: {}", causes(&error)),
            )
        })
    }

    /// A proxy resolves names by itself, so they are looked up here too. One that only the proxy knows has to pass.
    pub async fn permit(&self, url: &Url) -> Result<()> {
        self.egress.check(url)?;
        let Some(name) = url
            .domain()
            .filter(|_| self.egress.denies_local && self.has_proxy)
        else {
            return Ok(());
        };
        if self
            .looked_up
            .lock()
            .unwrap()
            .get(name)
            .is_some_and(|at| at.elapsed() < LOOKUP_STANDS)
        {
            return Ok(());
        }
        if let Ok(Err(error)) = tokio::time::timeout(LOOKUP_TIMEOUT, public_addresses(name)).await
            && let Some(forbidden) = error.downcast_ref::<Error>()
        {
            return Err(forbidden.clone());
        }
        let mut looked_up = self.looked_up.lock().unwrap();
        looked_up.retain(|_, at| at.elapsed() < LOOKUP_STANDS);
        looked_up.insert(name.into(), Instant::now());
        Ok(())
    }
}
