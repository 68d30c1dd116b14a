//! Channels to our own services. They never use a proxy.

use std::{io, path::PathBuf, time::Duration};

use http::Uri;
use hyper_util::rt::TokioIo;
use modelcache_manifest::{Error, Reason, Result, find_cause, quoted};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_util::{either::Either, sync::CancellationToken};
use tonic::{
    Status,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Endpoint,
};

use crate::{KEEPALIVE, Services, Token, server, tls};

/// Short, because a Service with no endpoint on this node drops packets instead of refusing them.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

pub type Channel = InterceptedService<tonic::transport::Channel, SendToken>;

/// How a client knows its server, and shows who it is.
#[derive(Clone, Default)]
pub struct Trust {
    /// Without them, the system's roots are trusted.
    pub authorities: Option<Authorities>,
    /// The name in the certificate, if it is not the address's.
    pub server_name: Option<String>,
    pub token: Option<Token>,
    /// Allows a token over plaintext to another machine.
    pub insecure: bool,
}

#[derive(Clone)]
pub enum Authorities {
    /// Read at each connection, since a CA may be rotated.
    File(PathBuf),
    Pem(String),
}

impl Trust {
    /// For plain HTTP/1.1 to our own servers.
    pub fn http_tls(&self) -> Result<std::sync::Arc<tls::ClientConfig>> {
        tls::client_config(
            self.authorities
                .as_ref()
                .map(Authorities::read)
                .transpose()?
                .as_deref(),
            &[],
        )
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

/// A server, connected to on first use and again whenever needed.
#[derive(Clone)]
pub struct Remote {
    channel: Channel,
    label: String,
}

impl Remote {
    /// `address` is `host:port`, with or without `http://` or `https://`. Without, a CA implies TLS.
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
        let uri: Uri = address
            .trim()
            .trim_end_matches('/')
            .parse()
            .map_err(|_| malformed())?;
        let uses_tls = match uri.scheme_str() {
            Some("https") => true,
            Some("http") => false,
            None => trust.authorities.is_some(),
            Some(_) => return Err(malformed()),
        };
        let authority = uri
            .authority()
            .filter(|_| matches!(uri.path(), "" | "/"))
            .ok_or_else(malformed)?
            .clone();
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        let port = authority
            .port_u16()
            .unwrap_or(if uses_tls { 443 } else { 80 });
        let is_local = host == "localhost"
            || host
                .parse()
                .is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        if trust.token.is_some() && !(uses_tls || is_local || trust.insecure) {
            let remedy = "use https://, or allow it with --insecure";
            return Err(Error::invalid(format!(
                "the token would travel to {authority} unencrypted; {remedy}"
            )));
        }
        let name = ServerName::try_from(trust.server_name.unwrap_or_else(|| host.clone()))
            .map_err(|_| malformed())?;
        let settings = move || {
            tls::client_config(
                trust
                    .authorities
                    .as_ref()
                    .map(Authorities::read)
                    .transpose()?
                    .as_deref(),
                &["h2"],
            )
        };
        if uses_tls {
            settings()?;
        }

        let connect = tower::service_fn(move |_: Uri| {
            let host = host.clone();
            let name = name.clone();
            let settings = settings.clone();
            async move {
                let stream = TcpStream::connect((host, port)).await?;
                stream.set_nodelay(true)?;
                if !uses_tls {
                    return Ok::<_, io::Error>(TokioIo::new(Either::Left(stream)));
                }
                let connector =
                    tokio_rustls::TlsConnector::from(settings().map_err(io::Error::other)?);
                Ok(TokioIo::new(Either::Right(
                    connector.connect(name, stream).await?,
                )))
            }
        });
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

    /// Speaks TLS over what `dial` opens, such as a port that the API server forwards.
    pub fn tunnelled<S, F>(
        role: &str,
        trust: Trust,
        dial: impl Fn() -> F + Send + 'static,
    ) -> Result<Self>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        F: Future<Output = io::Result<S>> + Send + 'static,
    {
        let settings = tls::client_config(
            trust
                .authorities
                .as_ref()
                .map(Authorities::read)
                .transpose()?
                .as_deref(),
            &["h2"],
        )?;
        let name = ServerName::try_from(trust.server_name.unwrap_or_default())
            .map_err(|it| Error::invalid(it.to_string()))?;
        let connect = tower::service_fn(move |_: Uri| {
            let connector = tokio_rustls::TlsConnector::from(settings.clone());
            let name = name.clone();
            let dialling = dial();
            async move {
                Ok::<_, io::Error>(TokioIo::new(
                    connector.connect(name, dialling.await?).await?,
                ))
            }
        });
        let endpoint =
            Endpoint::from_static("http://modelcache").http2_keep_alive_interval(KEEPALIVE);
        Ok(Self {
            channel: Channel::new(
                endpoint.connect_with_connector_lazy(connect),
                SendToken(trust.token),
            ),
            label: role.into(),
        })
    }

    /// Reaches services of this same process, with no socket and no token.
    pub fn in_process(role: &str, services: Services) -> Self {
        let routes = services.into_routes();
        let connect = tower::service_fn(move |_: Uri| {
            let (ours, theirs) = tokio::io::duplex(64 << 10);
            tokio::spawn(server::converse(
                theirs,
                routes.clone(),
                CancellationToken::new(),
            ));
            std::future::ready(Ok::<_, io::Error>(TokioIo::new(ours)))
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

    pub fn error(&self, status: Status) -> Error {
        if let Some(cause @ rustls::Error::InvalidCertificate(_)) = find_cause(&status) {
            let remedy = "give its CA as --tls-ca and its name as --tls-server-name; a CA's own certificate cannot serve";
            return Error::new(
                Reason::UntrustedCertificate,
                format!("{} is not trusted ({cause}); {remedy}", self.label),
            );
        }
        modelcache_proto::status::to_error(&status, &self.label)
    }
}

impl std::fmt::Display for Remote {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.label)
    }
}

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
