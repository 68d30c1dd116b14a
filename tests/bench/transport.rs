//! Measures HTTP/1.1 against gRPC, which shows why peers use HTTP/1.1. modelcache's own listener
//! sends the same pieces as plain response bodies and as gRPC messages.

use std::{net::SocketAddr, time::Instant};

use axum::{Router, extract::Request, routing};
use bytes::Bytes;
use modelcache_transport::{Listener, Services};
use tokio::task::JoinSet;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use crate::{harness::MIB, median, report::Report};

const PIECE_BYTES: usize = 2 * MIB;
const CONNECTIONS: usize = 4;
const PIECES_PER_CONNECTION: usize = 512;
const ROUNDS: usize = 5;
/// The size of gRPC's flow-control windows.
const WINDOW_BYTES: u32 = 16 << 20;

#[tokio::main]
pub async fn measure() -> Report {
    let address = start_server().await;

    let mut http_seconds = Vec::new();
    let mut grpc_seconds = Vec::new();
    for _ in 0..ROUNDS {
        http_seconds.push(time_readers(read_over_http, address).await);
        grpc_seconds.push(time_readers(read_over_grpc, address).await);
    }

    let http = median(http_seconds);
    let grpc = median(grpc_seconds);
    let ratio = grpc / http;
    let note = format!(
        "HTTP/1.1 takes {http:.2} s, and gRPC {grpc:.2} s, which is {ratio:.1} times as long."
    );
    Report { table: None, note }
}

/// Starts a server that answers every HTTP or gRPC request with the same piece.
async fn start_server() -> SocketAddr {
    let piece = Bytes::from(vec![7; PIECE_BYTES]);
    let http = routing::get({
        let piece = piece.clone();
        async move || piece
    });
    let grpc = routing::post(async move |request: Request| {
        let respond =
            tower::service_fn(|_| std::future::ready(Ok(tonic::Response::new(piece.clone()))));
        tonic::server::Grpc::new(ProstCodec::<Bytes, ()>::default())
            .unary(respond, request)
            .await
    });
    let services = Services::default()
        .grpc_handler("bench", grpc)
        .http(Router::new().route("/piece", http));

    let listener = Listener::bind(([127, 0, 0, 1], 0).into(), "--listen")
        .await
        .unwrap();
    let address = listener.address();
    tokio::spawn(listener.serve(services, Default::default()));
    address
}

/// Runs `read` once for each connection, all at once, and returns the seconds until all have ended.
async fn time_readers<F>(read: fn(SocketAddr) -> F, address: SocketAddr) -> f64
where
    F: Future<Output = ()> + Send + 'static,
{
    let started = Instant::now();
    let mut readers = JoinSet::new();
    for _ in 0..CONNECTIONS {
        readers.spawn(read(address));
    }
    readers.join_all().await;
    started.elapsed().as_secs_f64()
}

/// Reads pieces on one HTTP connection, and copies each into a buffer, as a daemon does.
async fn read_over_http(address: SocketAddr) {
    let tls = modelcache_transport::Trust::default().http_tls().unwrap();
    let client = reqwest::Client::builder()
        .tls_backend_preconfigured((*tls).clone())
        .no_proxy()
        .build()
        .unwrap();

    let mut buffer = Vec::with_capacity(PIECE_BYTES);
    for _ in 0..PIECES_PER_CONNECTION {
        let url = format!("http://{address}/piece");
        let mut response = client.get(url).send().await.unwrap();

        buffer.clear();
        while let Some(chunk) = response.chunk().await.unwrap() {
            buffer.extend_from_slice(&chunk);
        }
        assert_eq!(buffer.len(), PIECE_BYTES);
    }
}

/// Reads pieces on one gRPC connection, and copies each into a buffer.
async fn read_over_grpc(address: SocketAddr) {
    let endpoint = Endpoint::new(format!("http://{address}"))
        .unwrap()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES);
    let mut client = tonic::client::Grpc::new(endpoint.connect_lazy());

    let mut buffer = Vec::with_capacity(PIECE_BYTES);
    for _ in 0..PIECES_PER_CONNECTION {
        client.ready().await.unwrap();
        let request = tonic::Request::new(());
        let path = "/bench/Piece".parse().unwrap();
        let codec = ProstCodec::<(), Bytes>::default();
        let piece = client.unary(request, path, codec).await.unwrap();

        buffer.clear();
        buffer.extend_from_slice(piece.get_ref());
        assert_eq!(buffer.len(), PIECE_BYTES);
    }
}
