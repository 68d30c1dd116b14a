use std::io::{Read, Write};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, stream};
use http::HeaderMap;

use super::*;

/// Streams `hello` and `world`. The path says how the stream ends.
struct Streams;

impl Handler for Streams {
    fn respond(&self, request: Request) -> BoxFuture<'_, Response> {
        let part = |text: &'static str| Ok(Part::Bytes(Bytes::from(text)));
        let mut parts = vec![part("hello"), part("world")];
        match request.uri.path() {
            "/fails" => parts.push(Err(io::Error::other("wrong"))),
            "/long" => parts.push(part("!")),
            _ => {}
        }
        let body = Body::Stream {
            length: 10,
            parts: stream::iter(parts).boxed(),
        };
        std::future::ready(response(StatusCode::OK, body)).boxed()
    }

    fn refuse(&self, status: StatusCode, message: &str) -> Response {
        response(status, Body::Bytes(message.to_owned().into()))
    }

    fn count_sent(&self, _: u64) {}
}

fn response(status: StatusCode, body: Body) -> Response {
    Response {
        status,
        headers: HeaderMap::new(),
        body,
    }
}

/// Returns all that the server sends until it closes the connection.
async fn exchange(requests: &str) -> String {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = std::net::TcpStream::connect(socket.local_addr().unwrap()).unwrap();
    tokio::spawn(serve(socket, Arc::new(Streams), CancellationToken::new()));

    let requests = requests.to_owned();
    let talk = move || {
        client.write_all(requests.as_bytes()).unwrap();
        let mut received = String::new();
        client.read_to_string(&mut received).unwrap();
        received
    };
    tokio::task::spawn_blocking(talk).await.unwrap()
}

#[tokio::test]
async fn a_body_is_completed_only_if_its_stream_succeeds() {
    let head = "HTTP/1.1 200 OK\r\ncontent-length: 10\r\n\r\n";
    for ending in ["fails", "long"] {
        let requests = format!(
            "POST / HTTP/1.1\r\nContent-Length: 3\r\n\r\nabcHEAD / HTTP/1.1\r\n\r\n\
             GET /{ending} HTTP/1.1\r\n\r\n"
        );
        let expected = format!("{head}helloworld{head}{head}");
        assert_eq!(exchange(&requests).await, expected);
    }
}

#[tokio::test]
async fn a_body_that_is_not_read_is_never_taken_for_a_request() {
    let smuggled = "GET / HTTP/1.1\r\n\r\n";
    for framing in [
        "Transfer-Encoding: chunked",
        "Content-Length: 999999",
        "Content-Length: 0\r\nContent-Length: 18",
    ] {
        let received = exchange(&format!("PUT / HTTP/1.1\r\n{framing}\r\n\r\n{smuggled}")).await;
        assert_eq!(received.matches("HTTP/1.1").count(), 1, "{received}");
        assert!(received.contains("connection: close"), "{received}");
    }
}

#[tokio::test]
async fn a_malformed_or_huge_head_is_refused() {
    let huge = format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(20_000));
    let many = format!("GET / HTTP/1.1\r\n{}\r\n", "a: b\r\n".repeat(65));
    for (request, status) in [("\x16\x03\x01", "400"), (&huge, "431"), (&many, "431")] {
        let received = exchange(request).await;
        assert!(
            received.starts_with(&format!("HTTP/1.1 {status}")),
            "{received}"
        );
    }
}
