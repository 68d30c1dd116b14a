//! Serves gRPC, with its reflection and health services, and plain HTTP routes on one port.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::Request,
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{self, MethodRouter},
};
use futures::FutureExt;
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
    net::{TcpListener, TcpSocket, TcpStream},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::service::Routes;
use tonic_health::ServingStatus;

use crate::{
    ClientCertificate, KEEPALIVE, Token, file_server,
    limits::{
        calls::Calls,
        connections::{Connection, Connections},
    },
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an HTTP/1 connection may wait for its next request. It is longer than the 90 s for
/// which the API server and peers reuse a connection, because a request fails if it is sent just as
/// the server closes.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long calls in progress may take to finish at shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(200);
const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The connections that may wait to be accepted. After a change of leader, all daemons come at
/// once.
const BACKLOG: u32 = 4096;
/// The most bytes of an HTTP/1 request's line and headers.
const MAX_HEAD_BYTES: usize = 128 << 10;
/// What one HTTP/2 connection may send before its handlers read it.
const CONNECTION_WINDOW_BYTES: u32 = 256 << 10;
/// The same for a listener that takes uploads. It allows 80 MB a second at a round trip of 50 ms.
const UPLOAD_WINDOW_BYTES: u32 = 4 << 20;
const UPLOAD_FRAME_BYTES: u32 = 256 << 10;
/// A streamed response is produced no further ahead of its caller than this.
const SEND_BUFFER_BYTES: usize = 32 << 10;
const MAX_CALLS_PER_CONNECTION: u32 = 200;
/// The largest request to the services that need no token.
const MAX_ANONYMOUS_MESSAGE_BYTES: usize = 16 << 10;

/// gRPC services and HTTP routes, with the names that health and reflection report.
#[derive(Clone, Default)]
pub struct Services {
    routes: Router,
    names: Vec<&'static str>,
    healthz: Option<MethodRouter>,
}

impl Services {
    /// Adds a gRPC service.
    pub fn grpc<S>(self, service: S) -> Self
    where
        S: tower::Service<Request, Error = Infallible, Response: IntoResponse, Future: Send>,
        S: tonic::server::NamedService + Clone + Send + Sync + 'static,
    {
        self.grpc_handler(S::NAME, routing::post_service(service))
    }

    /// Adds the gRPC service `name`, with one handler for all of its methods.
    pub fn grpc_handler(mut self, name: &'static str, handler: MethodRouter) -> Self {
        self.routes = self.routes.route(&format!("/{name}/{{*method}}"), handler);
        self.names.push(name);
        self
    }

    /// Adds plain HTTP routes.
    pub fn http(self, routes: Router) -> Self {
        self.merge(Self {
            routes,
            ..Self::default()
        })
    }

    /// Sets the handler of `/healthz`. The default one says only that the server takes requests.
    pub fn healthz(self, handler: MethodRouter) -> Self {
        Self {
            healthz: Some(handler),
            ..self
        }
    }

    /// Merges two sets of services.
    pub fn merge(self, other: Self) -> Self {
        Self {
            routes: self.routes.merge(other.routes),
            names: [self.names, other.names].concat(),
            healthz: self.healthz.or(other.healthz),
        }
    }

    /// Requires `token`, if there is one, for all the routes that have been added so far.
    pub fn require_token(self, token: Option<Token>) -> Self {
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

    /// Returns the complete router, with health, reflection and `/healthz` added. Those need no
    /// token, because they reveal nothing that the published API does not.
    async fn with_health_and_reflection(self) -> Router {
        let (reporter, health) = tonic_health::server::health_reporter();
        for name in &self.names {
            reporter
                .set_service_status(name, ServingStatus::Serving)
                .await;
        }

        let reflection = || {
            let mut builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(modelcache_proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .with_service_name("grpc.health.v1.Health");
            for name in &self.names {
                builder = builder.with_service_name(*name);
            }
            builder
        };
        let unauthenticated =
            Routes::new(health.max_decoding_message_size(MAX_ANONYMOUS_MESSAGE_BYTES))
                .add_service(
                    reflection()
                        .build_v1()
                        .expect("the descriptors are generated")
                        .max_decoding_message_size(MAX_ANONYMOUS_MESSAGE_BYTES),
                )
                .add_service(
                    reflection()
                        .build_v1alpha()
                        .expect("the descriptors are generated")
                        .max_decoding_message_size(MAX_ANONYMOUS_MESSAGE_BYTES),
                );

        // `/healthz` exists beside gRPC health, because the kubelet's gRPC probe does not speak
        // TLS.
        let healthz = self
            .healthz
            .unwrap_or_else(|| routing::get(async || "ok\n"));
        let unauthenticated = unauthenticated
            .into_axum_router()
            .reset_fallback()
            .route("/healthz", healthz);

        self.routes
            .merge(unauthenticated)
            .fallback(unknown_route)
            .layer(middleware::from_fn(refuse_browser_posts))
    }
}

/// Wraps text in the OpenMetrics format in an HTTP response.
pub fn metrics_page(text: String) -> Response {
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([("content-type", content_type)], text).into_response()
}

async fn unknown_route(request: Request) -> Response {
    match *request.method() {
        Method::POST => tonic::Status::unimplemented("no such service here").into_http(),
        _ => (StatusCode::NOT_FOUND, "no such route\n").into_response(),
    }
}

/// Refuses a POST that is neither HTTP/2 nor JSON. Any web page can make a browser post to an open
/// loopback port, but only over HTTP/1, and not as JSON.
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

/// Returns the TLS configuration for each new connection, so that a certificate can be replaced
/// while the listener runs.
type TlsSource = Arc<dyn Fn() -> Option<Arc<ServerConfig>> + Send + Sync>;

/// A bound TCP port.
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    tls: Option<TlsSource>,
    takes_uploads: bool,
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Listener {
    /// `flag` is the one that gave the address.
    pub async fn bind(address: SocketAddr, flag: &str) -> Result<Self> {
        let failed = |error| {
            Error::invalid(format!(
                "cannot listen on {address}: {error}; choose another {flag}"
            ))
        };
        let socket = listen(address).map_err(failed)?;
        Ok(Self {
            address: socket.local_addr().map_err(failed)?,
            socket,
            tls: None,
            takes_uploads: false,
        })
    }

    /// Serves TLS, with the configuration that `current` returns for each new connection. While it
    /// returns `None`, new connections are closed.
    pub fn with_tls(
        self,
        current: impl Fn() -> Option<Arc<ServerConfig>> + Send + Sync + 'static,
    ) -> Self {
        Self {
            tls: Some(Arc::new(current)),
            ..self
        }
    }

    /// Lets a caller have more bytes in flight.
    pub fn taking_uploads(self) -> Self {
        Self {
            takes_uploads: true,
            ..self
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves downloads until `shutdown` is cancelled. It ignores the settings for TLS.
    pub async fn serve_files(
        self,
        handler: Arc<dyn file_server::Handler>,
        shutdown: CancellationToken,
    ) {
        file_server::serve(self.socket, handler, shutdown).await;
    }

    /// Serves until `shutdown` is cancelled, and then gives open connections a short time to
    /// finish.
    pub async fn serve(self, services: Services, shutdown: CancellationToken) {
        let routes = services.with_health_and_reflection().await;
        let calls = Arc::<Calls>::default();
        let connections = Connections::new();
        let tasks = TaskTracker::new();
        let mut refusal_logged_at = None::<Instant>;
        while let Some(accepted) = shutdown.run_until_cancelled(self.socket.accept()).await {
            let stream = match accepted {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                    continue;
                }
            };
            let Some(connection) = connections.admit().await else {
                if refusal_logged_at.is_none_or(|time| time.elapsed() >= REFUSAL_LOG_INTERVAL) {
                    tracing::warn!(
                        "refusing connections, since {} have calls in progress, which is the limit",
                        connections.limit
                    );
                    refusal_logged_at = Some(Instant::now());
                }
                continue;
            };

            let closed = connection.closed.clone();
            let handler = Handler {
                routes: routes.clone(),
                calls: calls.clone(),
                connection: Some(connection),
                takes_uploads: self.takes_uploads,
                client_certificate: None,
            };
            let serving = handle_connection(stream, self.tls.clone(), handler, shutdown.clone());
            tasks.spawn(closed.run_until_cancelled_owned(serving));
        }

        drop(self.socket);
        tasks.close();
        let _ = tokio::time::timeout(SHUTDOWN_GRACE, tasks.wait()).await;
    }
}

/// Answers the requests of one connection.
pub(crate) struct Handler {
    routes: Router,
    calls: Arc<Calls>,
    connection: Option<Arc<Connection>>,
    takes_uploads: bool,
    client_certificate: Option<ClientCertificate>,
}

impl Handler {
    /// For a connection within this process.
    pub(crate) fn in_process(routes: Router) -> Self {
        Self {
            routes,
            calls: Arc::default(),
            connection: None,
            takes_uploads: false,
            client_certificate: None,
        }
    }
}

/// Does the TLS handshake, if the listener has TLS, and then serves the connection.
async fn handle_connection(
    stream: TcpStream,
    tls: Option<TlsSource>,
    mut handler: Handler,
    shutdown: CancellationToken,
) {
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else {
        // The futures are boxed, or each connection would have room for all of them.
        return Box::pin(serve_http(stream, handler, shutdown)).await;
    };
    let Some(config) = tls() else { return };

    let handshake = Box::pin(TlsAcceptor::from(config).accept(stream));
    let stream = match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await {
        Ok(Ok(stream)) => Box::new(stream),
        Ok(Err(error)) => {
            tracing::debug!("a TLS handshake failed: {error}");
            return;
        }
        Err(_) => {
            tracing::debug!("a TLS handshake timed out");
            return;
        }
    };

    let (_, session) = stream.get_ref();
    let certificate = session.peer_certificates().and_then(<[_]>::first).cloned();
    handler.client_certificate = certificate.map(Arc::new).map(ClientCertificate);
    Box::pin(serve_http(stream, handler, shutdown)).await;
}

/// Serves HTTP/1 or HTTP/2 on one connection until it closes. When `shutdown` is cancelled, it
/// closes the connection gracefully.
pub(crate) async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    handler: Handler,
    shutdown: CancellationToken,
) {
    let ping_interval = handler
        .connection
        .as_ref()
        .map_or(KEEPALIVE, |connection| connection.ping_interval);
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .max_buf_size(MAX_HEAD_BYTES)
        .header_read_timeout(IDLE_TIMEOUT);
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_CALLS_PER_CONNECTION)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES)
        .keep_alive_interval(ping_interval)
        .keep_alive_timeout(KEEPALIVE);

    if handler.takes_uploads {
        builder
            .http2()
            .initial_connection_window_size(UPLOAD_WINDOW_BYTES)
            .initial_stream_window_size(UPLOAD_WINDOW_BYTES)
            .max_frame_size(UPLOAD_FRAME_BYTES);
    }

    let Handler {
        routes,
        calls,
        connection,
        client_certificate,
        ..
    } = handler;
    let service = tower::service_fn(move |request: Request<_>| {
        let mut request = request.map(axum::body::Body::new);
        if let Some(certificate) = &client_certificate {
            request.extensions_mut().insert(certificate.clone());
        }
        let response = calls
            .clone()
            .serve(connection.clone(), routes.clone(), request);
        Box::pin(response.map(Ok::<_, Infallible>))
    });
    let mut connection = std::pin::pin!(
        builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))
    );
    let is_interrupted = shutdown
        .run_until_cancelled(connection.as_mut())
        .await
        .is_none();
    if is_interrupted {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
