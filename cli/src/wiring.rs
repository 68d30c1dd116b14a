//! Builds stores, listeners, clients and settings from the arguments that describe them.

use std::{
    env, fs,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use modelcache_controlplane::kubernetes;
use modelcache_daemon::{Cache, Mode, ScrubSettings};
use modelcache_manifest::{Error, Name, NodeName, Rate, Request, Result, pem_text};
use modelcache_origin::{Credentials, EgressPolicy, Origins, names};
use modelcache_proto::v1::LookupRequest;
use modelcache_store::{DaemonLock, Store, space::Budget};
use modelcache_transfer::{Limits, Machine};
use modelcache_transport::{Authorities, Listener, Remote, Token, Trust, tls};
use tonic::codegen::http::uri::Authority;

use crate::args::{
    AccessArgs, CacheArgs, ClientArgs, ClusterArgs, FilterArgs, KubeArgs, ModelArgs, OriginArgs,
    PeerArgs, ServerTlsArgs, UpkeepArgs, is_kubectl_plugin,
};

/// Returns the given cache folder, or else the default one.
pub fn cache_dir(given: Option<&PathBuf>) -> Result<PathBuf> {
    if let Some(folder) = given {
        return Ok(folder.clone());
    }
    if let Some(cache_home) = env::var_os("XDG_CACHE_HOME")
        && !cache_home.is_empty()
    {
        return Ok(PathBuf::from(cache_home).join("modelcache"));
    }
    match env::home_dir() {
        Some(home) => Ok(home.join(".cache").join("modelcache")),
        None => Err(Error::invalid("there is no home folder; give --cache-dir")),
    }
}

/// Returns the given name, or else the host name, or `local` if the host name is not valid.
pub fn node_name(given: Option<NodeName>) -> NodeName {
    given
        .or_else(host_name)
        .unwrap_or_else(|| "local".parse().expect("a valid name"))
}

fn host_name() -> Option<NodeName> {
    let name = nix::unistd::gethostname().ok()?;
    name.to_str()?.to_lowercase().parse().ok()
}

/// Takes the lock that keeps a second daemon out of the cache folder.
pub fn lock_for_daemon(store: &Store, node: &NodeName) -> Result<DaemonLock> {
    let holder = format!("node {node}, process {}", std::process::id());
    store.lock_for_daemon(&holder)
}

/// Binds a listener in a pod, whose network may be IPv4, IPv6 or both.
///
/// An unspecified address is bound as `[::]`, which accepts both. If that fails, the address is
/// bound as given, since the kernel may have no IPv6 at all.
pub async fn bind_in_pod(address: SocketAddr, flag: &str) -> Result<Listener> {
    if address.ip().is_unspecified() {
        let dual_stack = SocketAddr::from((Ipv6Addr::UNSPECIFIED, address.port()));
        if let Ok(listener) = Listener::bind(dual_stack, flag).await {
            return Ok(listener);
        }
    }
    Listener::bind(address, flag).await
}

/// The error for a missing flag that the Helm chart would have set.
pub fn outside_kubernetes() -> Error {
    Error::invalid(
        "give --state-dir to run without Kubernetes; in Kubernetes, install with the Helm chart",
    )
}

impl ClusterArgs {
    pub fn settings(&self) -> Result<kubernetes::Settings> {
        let namespace = self.pod_namespace.clone().ok_or_else(outside_kubernetes)?;
        Ok(kubernetes::Settings {
            namespace: namespace.into(),
            init_namespace: self.init_namespace.to_string(),
            daemon: kubernetes::DaemonDefaults::parse(&self.daemon_defaults),
            webhook: kubernetes::WebhookSettings::parse(&self.webhook_settings)?,
            compile_caches: kubernetes::CompileCacheSettings {
                image: self.compile_cache_image.clone(),
                keep_unused: self.keep_unused_compile_caches,
                max_per_namespace: self.max_compile_caches,
            },
            cluster_domain: self.cluster_domain.clone(),
            instance_identity_for: self.instance_identity_for.clone(),
            hub_endpoint: hub_endpoint(),
            identity_defaults: identity_defaults(),
            purges_on_delete: self.purge_on_delete,
            ca_bundle: ca_bundle(),
        })
    }
}

/// The Hub that this process reads, unless it is the public one.
pub fn hub_endpoint() -> Option<String> {
    env::var(names::HF_ENDPOINT).ok()
}

/// Reads the defaults for workload identities from this process's environment.
fn identity_defaults() -> Credentials {
    let variables = [
        names::AWS_REGION,
        names::AZURE_TENANT_ID,
        names::AZURE_AUTHORITY_HOST,
    ];
    let values = variables.into_iter().filter_map(|name| {
        let value = env::var(name).ok()?;
        Some((name.into(), value))
    });
    Credentials::new(values)
}

/// Returns the system's CA certificates followed by those in `SSL_CERT_FILE`, or `None` if that
/// variable names no readable file.
fn ca_bundle() -> Option<Vec<u8>> {
    let extra_path = env::var_os("SSL_CERT_FILE")?;
    let extra = fs::read(extra_path).ok()?;

    let mut bundle = fs::read("/etc/ssl/certs/ca-certificates.crt").unwrap_or_default();
    bundle.push(b'\n');
    bundle.extend_from_slice(pem_text(&extra).as_bytes());
    Some(bundle)
}

impl FilterArgs {
    pub fn request(&self, uri: &str) -> Result<Request> {
        let sha256 = self.sha256.as_deref().unwrap_or_default();
        let request = Request::parse(uri, &self.include, &self.exclude, sha256)?;
        Ok(request.with_unpack(self.unpack))
    }

    /// `model` is a source or a name.
    pub fn lookup_request(&self, model: &str, namespace: Option<&str>) -> Result<LookupRequest> {
        let mut request = LookupRequest {
            namespace: namespace.unwrap_or_default().into(),
            include: self.include.clone(),
            exclude: self.exclude.clone(),
            sha256: self.sha256.clone().unwrap_or_default(),
            unpack: self.unpack,
            ..Default::default()
        };

        // A source always contains a slash, and a name never does.
        if model.contains('/') {
            // Parsing the source here reports a malformed one before any server is asked.
            self.request(model)?;
            request.source = model.into();
        } else {
            request.name = model.parse::<Name>()?.to_string();
        }

        Ok(request)
    }
}

impl ModelArgs {
    pub fn lookup_request(&self) -> Result<LookupRequest> {
        self.filter
            .lookup_request(&self.model, self.namespace.as_deref())
    }
}

impl OriginArgs {
    pub fn build(&self) -> Origins {
        let policy = EgressPolicy {
            denies_local: self.deny_local_origins,
            allowed: self.allowed_origins.clone(),
        };
        Origins::new(self.stall_timeout, policy)
    }
}

impl CacheArgs {
    pub fn open_store(&self) -> Result<Store> {
        self.open_store_beside(false)
    }

    /// Opens the cache of a node in a cluster.
    pub fn open_node_store(&self) -> Result<Store> {
        self.open_store_beside(true)
    }

    fn open_store_beside(&self, has_kubelet: bool) -> Result<Store> {
        let folder = cache_dir(self.cache_dir.as_ref())?;
        let budget = Budget {
            limit: self.limit,
            keep_free: self.keep_free,
            per_namespace: self.per_namespace_limit,
            has_kubelet,
        };
        Store::open(&folder, budget)
    }

    /// Builds the cache of a command that downloads one model, and ends.
    pub fn build_for_command(&self, store: Store, origins: Origins) -> Result<Cache> {
        let limits = self.limits(Machine::detect(), Limits::COMMAND_MEMORY_BYTES);
        Cache::new(store, origins, limits)
    }

    pub fn build_for_server(
        &self,
        store: Store,
        origins: Origins,
        peer_bandwidth: Option<Rate>,
    ) -> Result<Cache> {
        let machine = Machine::detect();
        let limits = Limits {
            peer_bandwidth: peer_bandwidth.map(|rate| rate.0),
            ..self.limits(machine, Limits::daemon_memory_bytes(machine))
        };
        Cache::new(store, origins, limits)
    }

    fn limits(&self, machine: Machine, default_memory_bytes: u64) -> Limits {
        let sized = Limits::sized(
            machine,
            self.transfer_memory.unwrap_or(default_memory_bytes),
        );
        Limits {
            origin_connections: self
                .origin_connections
                .map_or(sized.origin_connections, usize::from),
            max_range_bytes: self.range_size,
            read_ahead_bytes: self.read_ahead.unwrap_or(sized.read_ahead_bytes),
            retry_for: self.retry_for,
            origin_bandwidth: self.origin_bandwidth.map(|rate| rate.0),
            ..sized
        }
    }
}

impl UpkeepArgs {
    pub fn standalone_mode(&self) -> Mode {
        Mode::Standalone { evicts: self.evict }
    }

    pub fn scrub_settings(&self) -> ScrubSettings {
        ScrubSettings {
            interval: self.scrub_every,
            bytes_per_second: self.scrub_rate.0,
        }
    }
}

impl KubeArgs {
    /// Whether the user asked for Kubernetes, with a flag or by running the kubectl plugin.
    pub fn is_requested(&self) -> bool {
        self.kube || self.kubeconfig.is_some() || self.context.is_some() || is_kubectl_plugin()
    }

    pub async fn connect(&self) -> Result<kubernetes::plugin::Cluster> {
        kubernetes::plugin::Cluster::connect(
            self.kubeconfig.as_deref(),
            self.context.clone(),
            self.install_namespace.to_string(),
        )
        .await
    }
}

impl PeerArgs {
    /// Returns the URL at which peers reach a daemon that listens on `listening`.
    pub fn advertised_url(&self, listening: SocketAddr, has_tls: bool) -> Result<String> {
        let authority = self.advertised_authority(listening);
        let has_port = authority
            .parse::<Authority>()
            .is_ok_and(|parsed| parsed.port().is_some());
        if !has_port || authority.contains('@') {
            return Err(Error::invalid(
                "--advertise is malformed; write a host or an IP address, with an optional :port",
            ));
        }

        let scheme = if has_tls { "https" } else { "http" };
        Ok(format!("{scheme}://{authority}"))
    }

    /// Returns the `host:port` to advertise, without checking it.
    fn advertised_authority(&self, listening: SocketAddr) -> String {
        let port = listening.port();
        let Some(given) = self.advertise.as_deref().map(str::trim) else {
            if listening.ip().is_unspecified() {
                return format!("{}:{port}", node_name(None));
            }
            return listening.to_string();
        };

        if let Ok(ip) = given.parse::<IpAddr>() {
            SocketAddr::new(ip, port).to_string()
        } else if given.contains(':') {
            given.to_owned()
        } else {
            format!("{given}:{port}")
        }
    }
}

impl AccessArgs {
    pub fn token(&self) -> Result<Option<Token>> {
        self.token_file.as_deref().map(Token::from_file).transpose()
    }
}

impl ServerTlsArgs {
    pub fn is_enabled(&self) -> bool {
        self.tls_cert.is_some()
    }

    /// Binds a listener outside Kubernetes. An address that other machines can reach needs both TLS
    /// and a token, or else `--insecure`.
    pub async fn listen(&self, address: SocketAddr, access: &AccessArgs) -> Result<Listener> {
        let is_protected = self.is_enabled() && access.token_file.is_some();
        let is_allowed = address.ip().is_loopback() || is_protected || access.insecure;
        if !is_allowed {
            return Err(Error::invalid(format!(
                "other machines can reach {address}; give --tls-cert, --tls-key and --token-file, \
                 or accept the risk with --insecure"
            )));
        }

        let (Some(chain), Some(key)) = (&self.tls_cert, &self.tls_key) else {
            return Listener::bind(address, "--listen").await;
        };
        let config = tls::server_config(&tls::read(chain)?, &tls::read(key)?)?;
        let listener = Listener::bind(address, "--listen").await?;
        Ok(listener.with_tls(move || Some(config.clone())))
    }
}

impl ClientArgs {
    pub fn daemon(&self, address: &str) -> Result<Remote> {
        Remote::new("the daemon", address, self.trust()?)
    }

    pub fn control_plane(&self, address: &str) -> Result<Remote> {
        Remote::new("the control plane", address, self.trust()?)
    }

    pub fn trust(&self) -> Result<Trust> {
        Ok(Trust {
            authorities: self.tls_ca.clone().map(Authorities::File),
            server_name: self.tls_server_name.clone(),
            token: self.access.token()?,
            insecure: self.access.insecure,
        })
    }
}
