//! Reads one request from a connection.

use std::{io, net::IpAddr, time::Duration};

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri,
    header::{CONNECTION, CONTENT_LENGTH, TRANSFER_ENCODING},
};
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
const MAX_BODY_BYTES: usize = 128 << 10;
const READ_BYTES: usize = 2 << 10;
/// It is longer than the 90 s for which common clients reuse a connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// A request must arrive within this time from its first byte.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Request {
    pub caller: IpAddr,
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    /// It is `None` if it is larger than 128 KiB or states no length, and so was not read.
    pub body: Option<Vec<u8>>,
    pub(super) keeps_alive: bool,
    pub(super) takes_interim_responses: bool,
}

pub enum Received {
    Request(Box<Request>),
    Invalid(StatusCode, &'static str),
}

const MALFORMED: Received = Received::Invalid(
    StatusCode::BAD_REQUEST,
    "the request is malformed; send HTTP/1.1, without TLS",
);
const TOO_LARGE: Received = Received::Invalid(
    StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
    "the request's path and headers may have 16 KiB, in 64 headers; send less",
);
const TOO_SLOW: Received = Received::Invalid(
    StatusCode::REQUEST_TIMEOUT,
    "the request did not arrive within 10 s; send it again",
);

/// `input` has the bytes that were received and not yet used.
pub async fn read(
    stream: &mut TcpStream,
    input: &mut Vec<u8>,
    caller: IpAddr,
) -> io::Result<Received> {
    if input.is_empty() {
        input.shrink_to(READ_BYTES);
        timeout(IDLE_TIMEOUT, read_more(stream, input)).await??;
    }
    let reading = read_begun(stream, input, caller);
    timeout(REQUEST_TIMEOUT, reading)
        .await
        .unwrap_or(Ok(TOO_SLOW))
}

async fn read_begun(
    stream: &mut TcpStream,
    input: &mut Vec<u8>,
    caller: IpAddr,
) -> io::Result<Received> {
    let mut received = loop {
        match take_head(input, caller) {
            Some(received) => break received,
            None => read_more(stream, input).await?,
        }
    };
    let Received::Request(request) = &mut received else {
        return Ok(received);
    };

    match body_length(&request.headers).filter(|length| *length <= MAX_BODY_BYTES) {
        Some(length) => {
            while input.len() < length {
                read_more(stream, input).await?;
            }
            request.body = Some(input.drain(..length).collect());
        }
        None => request.keeps_alive = false,
    }
    Ok(received)
}

async fn read_more(stream: &mut TcpStream, input: &mut Vec<u8>) -> io::Result<()> {
    input.reserve(READ_BYTES);
    match stream.read_buf(input).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

/// Removes a request's head from the input. Returns `None` while that is incomplete.
fn take_head(input: &mut Vec<u8>, caller: IpAddr) -> Option<Received> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let length = match head.parse(&input[..input.len().min(MAX_HEAD_BYTES)]) {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) if input.len() < MAX_HEAD_BYTES => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return Some(TOO_LARGE);
        }
        Err(_) => return Some(MALFORMED),
    };
    let request = convert(&head, caller).map(Box::new);
    input.drain(..length);
    Some(request.map_or(MALFORMED, Received::Request))
}

fn convert(head: &httparse::Request, caller: IpAddr) -> Option<Request> {
    let mut headers = HeaderMap::new();
    for header in head.headers.iter() {
        let name = HeaderName::from_bytes(header.name.as_bytes()).ok()?;
        headers.append(name, HeaderValue::from_bytes(header.value).ok()?);
    }
    let is_http_1_1 = head.version == Some(1);
    let closes = |value: &HeaderValue| value.as_bytes().eq_ignore_ascii_case(b"close");
    Some(Request {
        caller,
        method: head.method?.parse().ok()?,
        uri: head.path?.parse().ok()?,
        body: None,
        keeps_alive: is_http_1_1 && !headers.get(CONNECTION).is_some_and(closes),
        takes_interim_responses: is_http_1_1,
        headers,
    })
}

/// It is `None` unless the length is certain.
fn body_length(headers: &HeaderMap) -> Option<usize> {
    if headers.contains_key(TRANSFER_ENCODING) {
        return None;
    }
    match Vec::from_iter(headers.get_all(CONTENT_LENGTH))[..] {
        [] => Some(0),
        [length] => length.to_str().ok()?.parse().ok(),
        _ => None,
    }
}
