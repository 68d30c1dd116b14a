//! Why peers speak HTTP/1.1: the same pieces through our own listener, as plain bodies and as gRPC messages.

use std::{net::SocketAddr, time::Instant};

use axum::{Router, extract::Request, routing};
use bytes::Bytes;
use modelcache_transport::{Listener, Services};
use tokio::task::JoinSet;
use tonic::transport::Endpoint;
use tonic_prost::ProstCodec;

use crate::{harness::MIB, median};

const PIECE_BYTES: usize = 2 * MIB;
const CONNECTIONS: usize = 4;
const PIECES_EACH: usize = 512;

async fn serve() -> SocketAddr {
    let piece = Bytes::from(vec![7; PIECE_BYTES]);
    let plain = routing::get({
        let piece = piece.clone();
        async move || piece
    });
    let grpc = routing::post(async move |request: Request| {
        let answer =
            tower::service_fn(|_| std::future::ready(Ok(tonic::Response::new(piece.clone()))));
        tonic::server::Grpc::new(ProstCodec::<Bytes, ()>::default())
            .unary(answer, request)
            .await
    });
    let listener = Listener::bind(([127, 0, 0, 1], 0).into()).await.unwrap();
    let address = listener.address();
    let services = Services::default().named("bench", grpc);
    tokio::spawn(listener.serve(
        services.http(Router::new().route("/piece", plain)),
        Default::default(),
    ));
    address
}

async fn over_http(address: SocketAddr) {
    let tls = modelcache_transport::Trust::default().http_tls().unwrap();
    let client = reqwest::Client::builder()
        .tls_backend_preconfigured((*tls).clone())
        .no_proxy()
        .build()
        .unwrap();
    let mut buffer = Vec::with_capacity(PIECE_BYTES);
    for _ in 0..PIECES_EACH {
        let mut response = client
            .get(format!("http://{address}/piece"))
            .send()
            .await
            .unwrap();
        buffer.clear();
        while let Some(chunk) = response.chunk().await.unwrap() {
            buffer.extend_from_slice(&chunk);
        }
        assert_eq!(buffer.len(), PIECE_BYTES);
    }
}

async fn over_grpc(address: SocketAddr) {
    let endpoint = Endpoint::new(format!("http://{address}")).unwrap();
    let window = 16 << 20;
    let endpoint = endpoint
        .initial_stream_window_size(window)
        .initial_connection_window_size(window);
    let mut client = tonic::client::Grpc::new(endpoint.connect_lazy());
    let mut buffer = Vec::with_capacity(PIECE_BYTES);
    for _ in 0..PIECES_EACH {
        client.ready().await.unwrap();
        let codec = ProstCodec::<(), Bytes>::default();
        let piece = client
            .unary(
                tonic::Request::new(()),
                "/bench/Piece".parse().unwrap(),
                codec,
            )
            .await
            .unwrap();
        buffer.clear();
        buffer.extend_from_slice(piece.get_ref());
        assert_eq!(buffer.len(), PIECE_BYTES);
    }
}

async fn time<F: Future<Output = ()> + Send + 'static>(
    read: fn(SocketAddr) -> F,
    address: SocketAddr,
) -> f64 {
    let started = Instant::now();
    (0..CONNECTIONS)
        .map(|_| read(address))
        .collect::<JoinSet<_>>()
        .join_all()
        .await;
    started.elapsed().as_secs_f64()
}

#[tokio::main]
pub async fn measure() -> String {
    let address = serve().await;
    let mut rounds = Vec::new();
    for _ in 0..5 {
        rounds.push([
            time(over_http, address).await,
            time(over_grpc, address).await,
        ]);
    }
    let [http, grpc] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side])));
    format!(
        "HTTP/1.1 takes {http:.2} s, and gRPC {grpc:.2} s, which is {:.1} times as long.",
        grpc / http
    )
}
