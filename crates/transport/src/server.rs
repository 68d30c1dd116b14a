//! One port for gRPC, its reflection and health, and plain HTTP routes.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::Request,
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{self, MethodRouter},
};
use http::{Method, StatusCode, Version};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
    service::TowerToHyperService,
};
use modelcache_manifest::{Error, Result};
use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::service::Routes;
use tonic_health::ServingStatus;

use crate::{ClientCertificate, KEEPALIVE, Token};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an HTTP/1 connection may wait for its next request. The API server and peers reuse one for 90 s, and a
/// request that crosses our close fails.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long calls under way may take to end, at shutdown.
const GRACE: Duration = Duration::from_secs(2);

/// gRPC services and HTTP routes, with the names that health and reflection report.
#[derive(Clone, Default)]
pub struct Services {
    routes: Router,
    names: Vec<&'static str>,
    healthz: Option<MethodRouter>,
}

impl Services {
    pub fn grpc<S>(self, service: S) -> Self
    where
        S: tower::Service<
                Request,
                Error = std::convert::Infallible,
                Response: IntoResponse,
                Future: Send,
            >,
        S: tonic::server::NamedService + Clone + Send + Sync + 'static,
    {
        self.named(S::NAME, routing::post_service(service))
    }

    /// Gives every method of the gRPC service `name` to one handler.
    pub fn named(mut self, name: &'static str, handler: MethodRouter) -> Self {
        self.routes = self.routes.route(&format!("/{name}/{{*method}}"), handler);
        self.names.push(name);
        self
    }

    pub fn http(self, routes: Router) -> Self {
        self.and(Self {
            routes,
            ..Self::default()
        })
    }

    /// Without a handler of its own, `/healthz` says only that the server takes requests.
    pub fn healthz(self, handler: MethodRouter) -> Self {
        Self {
            healthz: Some(handler),
            ..self
        }
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            routes: self.routes.merge(other.routes),
            names: [self.names, other.names].concat(),
            healthz: self.healthz.or(other.healthz),
        }
    }

    pub fn behind(self, token: Option<Token>) -> Self {
        match token {
            Some(token) => Self {
                routes: token.guard(self.routes),
                ..self
            },
            None => self,
        }
    }

    pub fn into_routes(self) -> Router {
        self.routes
    }

    /// Health and reflection need no token: they tell nothing that the published API does not.
    async fn with_health_and_reflection(self) -> Router {
        let (reporter, health) = tonic_health::server::health_reporter();
        for name in &self.names {
            reporter
                .set_service_status(name, ServingStatus::Serving)
                .await;
        }
        let reflection = || {
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(modelcache_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name("grpc.health.v1.Health");
            self.names
                .iter()
                .fold(builder, |builder, name| builder.with_service_name(*name))
        };
        let open = Routes::new(health)
            .add_service(
                reflection()
                    .build_v1()
                    .expect("the descriptors are generated"),
            )
            .add_service(
                reflection()
                    .build_v1alpha()
                    .expect("the descriptors are generated"),
            );
        let open = open.into_axum_router().reset_fallback();
        // The kubelet's own gRPC probe speaks no TLS.
        let open = open.route(
            "/healthz",
            self.healthz
                .unwrap_or_else(|| routing::get(async || "ok\n")),
        );
        self.routes
            .merge(open)
            .fallback(unknown_route)
            .layer(middleware::from_fn(refuse_browser_posts))
    }
}

pub fn metrics_page(text: String) -> Response {
    (
        [(
            "content-type",
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        text,
    )
        .into_response()
}

async fn unknown_route(request: Request) -> Response {
    match *request.method() {
        Method::POST => tonic::Status::unimplemented("no such service here").into_http(),
        _ => (StatusCode::NOT_FOUND, "no such route\n").into_response(),
    }
}

/// Any web page can make a browser post to an open loopback port, but only over HTTP/1, and not as JSON.
async fn refuse_browser_posts(request: Request, next: Next) -> Response {
    let is_json = request
        .headers()
        .get("content-type")
        .is_some_and(|kind| kind == "application/json");
    if request.method() == Method::POST && request.version() != Version::HTTP_2 && !is_json {
        return (
            StatusCode::HTTP_VERSION_NOT_SUPPORTED,
            "gRPC needs HTTP/2\n",
        )
            .into_response();
    }
    next.run(request).await
}

/// Gives the TLS settings for each new connection, so that a certificate can be replaced while we listen.
type TlsSource = Arc<dyn Fn() -> Option<Arc<ServerConfig>> + Send + Sync>;

pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    tls: Option<TlsSource>,
}

impl Listener {
    pub async fn bind(address: SocketAddr) -> Result<Self> {
        let failed = |error| {
            Error::invalid(format!(
                "cannot listen on {address}: {error}; choose another --listen"
            ))
        };
        let socket = TcpListener::bind(address).await.map_err(failed)?;
        Ok(Self {
            address: socket.local_addr().map_err(failed)?,
            socket,
            tls: None,
        })
    }

    /// While `current` has no settings to give, connections are closed.
    pub fn with_tls(
        self,
        current: impl Fn() -> Option<Arc<ServerConfig>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            tls: Some(Arc::new(current)),
            ..self
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn serve(self, services: Services, shutdown: CancellationToken) {
        let routes = services.with_health_and_reflection().await;
        let connections = TaskTracker::new();
        while let Some(accepted) = shutdown.run_until_cancelled(self.socket.accept()).await {
            match accepted {
                Ok((stream, _)) => {
                    connections.spawn(greet(
                        stream,
                        self.tls.clone(),
                        routes.clone(),
                        shutdown.clone(),
                    ));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        }
        drop(self.socket);
        connections.close();
        let _ = tokio::time::timeout(GRACE, connections.wait()).await;
    }
}

async fn greet(
    stream: TcpStream,
    tls: Option<TlsSource>,
    routes: Router,
    shutdown: CancellationToken,
) {
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else {
        return converse(stream, routes, shutdown).await;
    };
    let Some(config) = tls() else { return };
    match tokio::time::timeout(
        HANDSHAKE_TIMEOUT,
        tokio_rustls::TlsAcceptor::from(config).accept(stream),
    )
    .await
    {
        Ok(Ok(stream)) => {
            let proven = stream
                .get_ref()
                .1
                .peer_certificates()
                .and_then(<[_]>::first)
                .cloned();
            let routes = match proven {
                Some(certificate) => {
                    routes.layer(axum::Extension(ClientCertificate(Arc::new(certificate))))
                }
                None => routes,
            };
            converse(stream, routes, shutdown).await;
        }
        Ok(Err(error)) => tracing::debug!("a TLS handshake failed: {error}"),
        Err(_) => tracing::debug!("a TLS handshake timed out"),
    }
}

pub(crate) async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    routes: Router,
    shutdown: CancellationToken,
) {
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE);
    let mut connection = std::pin::pin!(
        builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes))
    );
    if shutdown
        .run_until_cancelled(connection.as_mut())
        .await
        .is_none()
    {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
