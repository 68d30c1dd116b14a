//! The state that all requests of a process share: connections, each host's limiter, the egress
//! policy, and recent download links.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use modelcache_manifest::{Digest, Error, Reason, Result, causes};
use tokio::{sync::broadcast, time::timeout};
use url::Url;

use crate::{
    Credentials, EgressPolicy,
    credentials::names::CA,
    egress::{NonLocalResolver, resolve_non_local},
    host_limiter::HostLimiter,
    memory::Memory,
    roots,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const PROXY_VARIABLES: [&str; 6] = [
    "HTTPS_PROXY",
    "HTTP_PROXY",
    "ALL_PROXY",
    "https_proxy",
    "http_proxy",
    "all_proxy",
];
const MAX_CLIENTS: usize = 64;
/// From this many hosts on, the limiters of unused ones are dropped.
const MAX_IDLE_LIMITERS: usize = 1024;
const DNS_CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const DNS_CHECK_TTL: Duration = Duration::from_secs(60);
const DOWNLOAD_LINK_TTL: Duration = Duration::from_secs(60);

pub struct Network {
    /// Announces each host that throttles this process, with the length of the pause.
    pub throttling_events: broadcast::Sender<(String, Duration)>,
    pub limiters: Mutex<HashMap<String, Arc<HostLimiter>>>,
    pub stall_timeout: Duration,
    pub memory: Memory,
    egress: EgressPolicy,
    has_proxy: bool,
    /// One client for each set of extra CAs, so that no model uses a connection that only another
    /// model would trust.
    clients: Mutex<HashMap<Option<Digest>, reqwest::Client>>,
    /// When each name last passed the DNS check in `check_egress`.
    checked_names: Mutex<HashMap<String, Instant>>,
    /// Download links from access checks, kept for the downloads that follow. The key is a hash of
    /// the file's URL and the credentials.
    download_links: Mutex<HashMap<Digest, (Url, Instant)>>,
}

impl Network {
    pub fn new(stall_timeout: Duration, egress: EgressPolicy) -> Self {
        let has_proxy = PROXY_VARIABLES
            .iter()
            .any(|name| std::env::var_os(name).is_some_and(|value| !value.is_empty()));
        Self {
            throttling_events: broadcast::Sender::new(64),
            limiters: Mutex::default(),
            stall_timeout,
            memory: Memory::default(),
            egress,
            has_proxy,
            clients: Mutex::default(),
            checked_names: Mutex::default(),
            download_links: Mutex::default(),
        }
    }

    /// Returns a network that shares no connection and no limit with this one.
    pub fn with_same_settings(&self) -> Self {
        Self::new(self.stall_timeout, self.egress.clone())
    }

    pub fn keep_download_link(&self, key: Digest, url: Url) {
        let mut download_links = self.download_links.lock().unwrap();
        download_links.retain(|_, (_, kept_at)| kept_at.elapsed() < DOWNLOAD_LINK_TTL);
        download_links.insert(key, (url, Instant::now()));
    }

    pub fn take_download_link(&self, key: Digest) -> Option<Url> {
        let (url, kept_at) = self.download_links.lock().unwrap().remove(&key)?;
        (kept_at.elapsed() < DOWNLOAD_LINK_TTL).then_some(url)
    }

    pub fn limiter(&self, host: String) -> Arc<HostLimiter> {
        let mut limiters = self.limiters.lock().unwrap();
        if limiters.len() >= MAX_IDLE_LIMITERS && !limiters.contains_key(&host) {
            limiters.retain(|_, limiter| {
                Arc::strong_count(limiter) > 1 || !limiter.paused_for().is_zero()
            });
        }
        limiters.entry(host).or_default().clone()
    }

    /// Returns a client that also trusts the CAs in the credentials.
    pub fn client(&self, credentials: &Credentials) -> Result<reqwest::Client> {
        let extra_roots = credentials.get(CA);
        let key = extra_roots.map(Digest::of);

        let mut clients = self.clients.lock().unwrap();
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        if let Some(client) = clients.get(&key) {
            return Ok(client.clone());
        }
        let client = self.build_client(extra_roots)?;
        clients.insert(key, client.clone());
        Ok(client)
    }

    fn build_client(&self, extra_roots: Option<&str>) -> Result<reqwest::Client> {
        check_proxy_passwords()?;

        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(roots::client_config(extra_roots)?)
            // HTTP/2 would put every range on one connection.
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("modelcache/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT);
        if self.egress.denies_local {
            builder = builder.dns_resolver(NonLocalResolver);
        }

        builder.build().map_err(|error| {
            let message = format!("HTTP cannot be set up: {}", causes(&error));
            Error::new(Reason::Internal, message)
        })
    }

    /// Checks a URL against the egress policy.
    ///
    /// A proxy resolves names by itself, which bypasses `NonLocalResolver`, so with a proxy the
    /// name is also looked up here. A name that does not resolve passes, since the proxy may know
    /// it.
    pub async fn check_egress(&self, url: &Url) -> Result<()> {
        self.egress.check(url)?;

        let Some(name) = url.domain() else {
            return Ok(());
        };
        let needs_dns_check = self.egress.denies_local && self.has_proxy;
        if !needs_dns_check || self.was_checked_recently(name) {
            return Ok(());
        }

        if let Ok(Err(error)) = timeout(DNS_CHECK_TIMEOUT, resolve_non_local(name)).await
            && let Some(forbidden) = error.downcast_ref::<Error>()
        {
            return Err(forbidden.clone());
        }

        let mut checked_names = self.checked_names.lock().unwrap();
        checked_names.retain(|_, checked_at| checked_at.elapsed() < DNS_CHECK_TTL);
        checked_names.insert(name.into(), Instant::now());
        Ok(())
    }

    fn was_checked_recently(&self, name: &str) -> bool {
        let checked_names = self.checked_names.lock().unwrap();
        checked_names
            .get(name)
            .is_some_and(|checked_at| checked_at.elapsed() < DNS_CHECK_TTL)
    }
}

/// Refuses a proxy URL whose password has an unescaped `#`, `/` or `?`. The user name would be
/// parsed as the proxy's host, and be looked up in DNS.
fn check_proxy_passwords() -> Result<()> {
    let is_misread = |url: String| {
        url.rsplit_once('@')
            .is_some_and(|(login, _)| login.replacen("://", "", 1).contains(['#', '/', '?']))
    };
    for name in PROXY_VARIABLES {
        if std::env::var(name).is_ok_and(is_misread) {
            return Err(Error::invalid(format!(
                "the password in {name} has #, / or ?; write them as %23, %2F and %3F"
            )));
        }
    }
    Ok(())
}
