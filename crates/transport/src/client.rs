//! gRPC channels to modelcache's own services. They never use a proxy.

use std::{fmt, io, net::IpAddr, path::PathBuf, sync::Arc, time::Duration};

use http::{Uri, uri::Authority};
use hyper_util::rt::TokioIo;
use modelcache_manifest::{Error, Reason, Result, find_cause, quoted};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::TlsConnector;
use tokio_util::{either::Either, sync::CancellationToken};
use tonic::{
    Status,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Endpoint,
};

use crate::{KEEPALIVE, Services, Token, server, tls};

/// The timeout is short, because a Service with no endpoint on this node drops packets instead of
/// refusing them.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub type Channel = InterceptedService<tonic::transport::Channel, SendToken>;

/// How a client verifies its server, and authenticates itself.
#[derive(Clone, Default)]
pub struct Trust {
    /// The certificate authorities to trust. Without them, the system's roots are trusted.
    pub authorities: Option<Authorities>,
    /// The name in the server's certificate, if that differs from the host in its address.
    pub server_name: Option<String>,
    pub token: Option<Token>,
    /// Whether the token may be sent unencrypted to another machine.
    pub insecure: bool,
}

#[derive(Clone)]
pub enum Authorities {
    /// A PEM file. It is read for each connection, because a CA may be rotated.
    File(PathBuf),
    Pem(String),
}

impl Trust {
    /// Returns the TLS configuration for HTTP/1.1 requests to modelcache's own servers.
    pub fn http_tls(&self) -> Result<Arc<tls::ClientConfig>> {
        tls_config(self.authorities.as_ref(), &[])
    }
}

impl Authorities {
    fn read(&self) -> Result<Vec<u8>> {
        match self {
            Self::File(path) => tls::read(path),
            Self::Pem(text) => Ok(text.clone().into()),
        }
    }
}

/// Reads `authorities`, and returns a configuration that trusts them and offers `protocols`.
fn tls_config(
    authorities: Option<&Authorities>,
    protocols: &[&str],
) -> Result<Arc<tls::ClientConfig>> {
    let pem = authorities.map(Authorities::read).transpose()?;
    tls::client_config(pem.as_deref(), protocols)
}

/// The parsed address of a server.
struct Address {
    authority: Authority,
    /// The host, without the brackets of an IPv6 address.
    host: String,
    port: u16,
    uses_tls: bool,
}

impl Address {
    /// `default_to_tls` applies to an address that has no scheme.
    fn parse(text: &str, default_to_tls: bool) -> Option<Self> {
        let uri: Uri = text.trim().trim_end_matches('/').parse().ok()?;
        let uses_tls = match uri.scheme_str() {
            Some("https") => true,
            Some("http") => false,
            None => default_to_tls,
            Some(_) => return None,
        };
        if !matches!(uri.path(), "" | "/") {
            return None;
        }

        let authority = uri.authority()?.clone();
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let default_port = if uses_tls { 443 } else { 80 };
        let port = authority.port_u16().unwrap_or(default_port);
        Some(Self {
            authority,
            host,
            port,
            uses_tls,
        })
    }
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// A client's channel to one server. It connects on first use, and again whenever needed.
#[derive(Clone)]
pub struct Remote {
    channel: Channel,
    /// How messages name the server.
    label: String,
}

impl Remote {
    /// Creates a channel over TCP. `role` names the server in messages.
    ///
    /// `address` is `host:port`, with or without `http://` or `https://`. An address without a
    /// scheme uses TLS if `trust` has a CA.
    pub fn new(role: &str, address: &str, trust: Trust) -> Result<Self> {
        if address.contains('@') {
            return Err(Error::invalid(format!(
                "the address of {role} has a user or password; use --token-file"
            )));
        }
        let malformed = || {
            Error::invalid(format!(
                "{} is not an address; write it like http://host:7071",
                quoted(address)
            ))
        };
        let Address {
            authority,
            host,
            port,
            uses_tls,
        } = Address::parse(address, trust.authorities.is_some()).ok_or_else(malformed)?;

        let may_send_token = uses_tls || is_loopback(&host) || trust.insecure;
        if trust.token.is_some() && !may_send_token {
            let remedy = "use https://, or allow it with --insecure";
            return Err(Error::invalid(format!(
                "the token would travel to {authority} unencrypted; {remedy}"
            )));
        }

        let server_name = trust.server_name.unwrap_or_else(|| host.clone());
        let server_name = ServerName::try_from(server_name).map_err(|_| malformed())?;
        let authorities = trust.authorities;
        if uses_tls {
            // The CA is read once now, so that an unusable one is reported before the first call.
            tls_config(authorities.as_ref(), &["h2"])?;
        }

        let connect = tower::service_fn(move |_: Uri| {
            let host = host.clone();
            let server_name = server_name.clone();
            let authorities = authorities.clone();
            async move {
                let stream = TcpStream::connect((host, port)).await?;
                stream.set_nodelay(true)?;
                if !uses_tls {
                    return Ok::<_, io::Error>(TokioIo::new(Either::Left(stream)));
                }

                let config = tls_config(authorities.as_ref(), &["h2"]).map_err(io::Error::other)?;
                let connector = TlsConnector::from(config);
                let stream = connector.connect(server_name, stream).await?;
                Ok(TokioIo::new(Either::Right(stream)))
            }
        });
        // The scheme is always `http`, because the connector above does the TLS.
        let channel = Endpoint::from_shared(format!("http://{authority}"))
            .map_err(|_| malformed())?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE)
            .keep_alive_timeout(KEEPALIVE)
            .connect_with_connector_lazy(connect);
        Ok(Self {
            channel: Channel::new(channel, SendToken(trust.token)),
            label: format!("{role} at {authority}"),
        })
    }

    /// Creates a channel that speaks TLS over the streams that `dial` opens, such as a port that
    /// the API server forwards.
    pub fn tunnelled<S, F>(
        role: &str,
        trust: Trust,
        dial: impl Fn() -> F + Send + 'static,
    ) -> Result<Self>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        F: Future<Output = io::Result<S>> + Send + 'static,
    {
        let config = tls_config(trust.authorities.as_ref(), &["h2"])?;
        let server_name = ServerName::try_from(trust.server_name.unwrap_or_default())
            .map_err(|error| Error::invalid(error.to_string()))?;

        let connect = tower::service_fn(move |_: Uri| {
            let connector = TlsConnector::from(config.clone());
            let server_name = server_name.clone();
            let dialling = dial();
            async move {
                let tunnel = dialling.await?;
                let stream = connector.connect(server_name, tunnel).await?;
                Ok::<_, io::Error>(TokioIo::new(stream))
            }
        });
        let channel = Endpoint::from_static("http://modelcache")
            .http2_keep_alive_interval(KEEPALIVE)
            .connect_with_connector_lazy(connect);
        Ok(Self {
            channel: Channel::new(channel, SendToken(trust.token)),
            label: role.into(),
        })
    }

    /// Creates a channel to services in this same process. It uses no socket and no token.
    pub fn in_process(role: &str, services: Services) -> Self {
        let routes = services.into_routes();
        let connect = tower::service_fn(move |_: Uri| {
            let (client_end, server_end) = tokio::io::duplex(64 << 10);
            tokio::spawn(server::serve_http(
                server_end,
                server::Handler::in_process(routes.clone()),
                CancellationToken::new(),
            ));
            std::future::ready(Ok::<_, io::Error>(TokioIo::new(client_end)))
        });
        let channel =
            Endpoint::from_static("http://localhost").connect_with_connector_lazy(connect);
        Self {
            channel: Channel::new(channel, SendToken(None)),
            label: role.into(),
        }
    }

    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    /// Converts the status of a failed call to this server into an error.
    pub fn error(&self, status: Status) -> Error {
        if let Some(cause @ rustls::Error::InvalidCertificate(_)) = find_cause(&status) {
            let remedy = "give its CA as --tls-ca and its name as --tls-server-name; \
                a CA's own certificate cannot serve";
            return Error::new(
                Reason::UntrustedCertificate,
                format!("{} is not trusted ({cause}); {remedy}", self.label),
            );
        }
        modelcache_proto::status::to_error(&status, &self.label)
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)
    }
}

/// Adds the bearer token, if there is one, to each call.
#[derive(Clone)]
pub struct SendToken(Option<Token>);

impl Interceptor for SendToken {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, Status> {
        if let Some(token) = &self.0 {
            let token = token.read().map_err(modelcache_proto::status::from_error)?;
            let value = format!("Bearer {token}")
                .parse()
                .expect("a token is visible ASCII");
            request.metadata_mut().insert("authorization", value);
        }
        Ok(request)
    }
}
