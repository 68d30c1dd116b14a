//! From arguments to the parts that they describe.

use std::{env, net::SocketAddr, path::PathBuf};

use modelcache_controlplane::kubernetes;
use modelcache_daemon::ScrubSettings;
use modelcache_manifest::{Error, Name, NodeName, Rate, Request, Result, pem_text};
use modelcache_origin::{Credentials, EgressPolicy, Origins, names};
use modelcache_proto::v1::LookupRequest;
use modelcache_store::{Store, space::Budget};
use modelcache_transfer::Limits;
use modelcache_transport::{Authorities, Listener, Remote, Token, Trust, tls};

use crate::args::{
    Access, Cache, Client, Cluster, Filter, Identity, Kube, OriginRules, Peers, Subject, Upkeep,
};

pub fn cache_dir(given: Option<&PathBuf>) -> Result<PathBuf> {
    let variable = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let usual = || {
        Some(
            variable("XDG_CACHE_HOME")
                .or_else(|| Some(env::home_dir()?.join(".cache")))?
                .join("modelcache"),
        )
    };
    given
        .cloned()
        .or_else(usual)
        .ok_or_else(|| Error::invalid("there is no home folder; give --cache-dir"))
}

pub fn node_name(given: Option<NodeName>) -> NodeName {
    let host = || {
        nix::unistd::gethostname()
            .ok()?
            .to_str()?
            .to_lowercase()
            .parse()
            .ok()
    };
    given
        .or_else(host)
        .unwrap_or_else(|| "local".parse().expect("a valid name"))
}

pub fn outside_kubernetes() -> Error {
    Error::invalid(
        "give --state-dir to run without Kubernetes; in Kubernetes, install with the Helm chart",
    )
}

impl Cluster {
    pub fn settings(&self) -> Result<kubernetes::Settings> {
        let public = || std::fs::read("/etc/ssl/certs/ca-certificates.crt").unwrap_or_default();
        let extra = env::var_os("SSL_CERT_FILE").and_then(|path| std::fs::read(path).ok());
        let defaults = [
            names::AWS_REGION,
            names::AZURE_TENANT_ID,
            names::AZURE_AUTHORITY_HOST,
        ];
        let defaults = defaults
            .into_iter()
            .filter_map(|name| Some((name.into(), env::var(name).ok()?)));
        Ok(kubernetes::Settings {
            namespace: self
                .pod_namespace
                .clone()
                .ok_or_else(outside_kubernetes)?
                .into(),
            init_namespace: self.init_namespace.to_string(),
            daemon: kubernetes::DaemonDefaults::parse(&self.daemon_defaults),
            instance_identity_for: self.instance_identity_for.clone(),
            hub_endpoint: env::var("HF_ENDPOINT").ok(),
            identity_defaults: Credentials::new(defaults),
            purges_on_delete: self.purge_on_delete,
            ca_bundle: extra
                .map(|extra| [public(), b"\n".into(), pem_text(&extra).into()].concat()),
        })
    }
}

impl Filter {
    pub fn request(&self, uri: &str) -> Result<Request> {
        let request = Request::parse(
            uri,
            &self.include,
            &self.exclude,
            self.sha256.as_deref().unwrap_or_default(),
        )?;
        Ok(request.with_unpack(self.unpack))
    }

    pub fn question(&self, source: &str) -> LookupRequest {
        let include = self.include.clone();
        let exclude = self.exclude.clone();
        let sha256 = self.sha256.clone();
        LookupRequest {
            source: source.into(),
            include,
            exclude,
            sha256: sha256.unwrap_or_default(),
            unpack: self.unpack,
            ..Default::default()
        }
    }
}

impl Subject {
    /// A name has no slash, and a source always has one.
    pub fn question(&self) -> Result<LookupRequest> {
        let namespace = self.namespace.clone().unwrap_or_default();
        if self.model.contains('/') {
            self.filter.request(&self.model)?;
            return Ok(LookupRequest {
                namespace,
                ..self.filter.question(&self.model)
            });
        }
        Ok(LookupRequest {
            namespace,
            name: self.model.parse::<Name>()?.to_string(),
            ..self.filter.question("")
        })
    }
}

impl OriginRules {
    pub fn connect(&self) -> Origins {
        Origins::new(
            self.stall_timeout,
            EgressPolicy {
                denies_local: self.deny_local_origins,
                allowed: self.allowed_origins.clone(),
            },
        )
    }
}

impl Cache {
    pub fn store(&self) -> Result<Store> {
        Store::open(
            &cache_dir(self.cache_dir.as_ref())?,
            Budget {
                limit: self.limit,
                keep_free: self.keep_free,
                per_namespace: self.per_namespace_limit,
            },
        )
    }

    pub fn open(
        &self,
        store: Store,
        origins: Origins,
        peer_bandwidth: Option<Rate>,
    ) -> Result<modelcache_daemon::Cache> {
        let limits = Limits {
            retry_for: self.retry_for,
            origin_bandwidth: self.origin_bandwidth.map(|rate| rate.0),
            peer_bandwidth: peer_bandwidth.map(|rate| rate.0),
            ..Limits::default()
        };
        modelcache_daemon::Cache::new(store, origins, limits)
    }
}

impl Upkeep {
    pub fn scrub(&self) -> ScrubSettings {
        ScrubSettings {
            interval: self.scrub_every,
            bytes_per_second: self.scrub_rate.0,
        }
    }
}

impl Kube {
    pub fn is_meant(&self) -> bool {
        self.kube || self.kubeconfig.is_some() || self.context.is_some() || crate::args::is_plugin()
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

impl Peers {
    pub fn address(&self, listening: SocketAddr, has_tls: bool) -> Result<String> {
        let place = match self.advertise.as_deref().map(str::trim) {
            None if listening.ip().is_unspecified() => {
                format!("{}:{}", node_name(None), listening.port())
            }
            None => listening.to_string(),
            Some(text) => match text.parse() {
                Ok(ip) => SocketAddr::new(ip, listening.port()).to_string(),
                Err(_) if text.contains(':') => text.into(),
                Err(_) => format!("{text}:{}", listening.port()),
            },
        };
        if !place
            .parse::<tonic::codegen::http::uri::Authority>()
            .is_ok_and(|it| it.port().is_some() && !place.contains('@'))
        {
            return Err(Error::invalid(
                "--advertise is malformed; write a host or an IP address, with an optional :port",
            ));
        }
        Ok(format!(
            "{}://{place}",
            if has_tls { "https" } else { "http" }
        ))
    }
}

impl Access {
    pub fn token(&self) -> Result<Option<Token>> {
        self.token_file.as_deref().map(Token::from_file).transpose()
    }
}

impl Identity {
    pub async fn listen(&self, address: SocketAddr, access: &Access) -> Result<Listener> {
        let is_guarded = self.tls_cert.is_some() && access.token_file.is_some();
        if !(address.ip().is_loopback() || is_guarded || access.insecure) {
            return Err(Error::invalid(format!(
                "other machines can reach {address}; give --tls-cert, --tls-key and --token-file, or accept the risk \
                 with --insecure"
            )));
        }
        let Some((chain, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) else {
            return Listener::bind(address).await;
        };
        let config = tls::server_config(&tls::read(chain)?, &tls::read(key)?)?;
        Ok(Listener::bind(address)
            .await?
            .with_tls(move || Some(config.clone())))
    }
}

impl Client {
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
