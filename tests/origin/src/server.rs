//! An HTTP/1.1 server with a thread for each connection. It reads each request, routes it, and
//! picks the fault to apply.

use std::{
    collections::HashMap,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    ops::Range,
    sync::Arc,
    thread,
    time::Instant,
};

use percent_encoding::percent_decode_str;

use crate::{Content, Fault, RecordedRequest, Shared, State, bucket, hub, send, web};

pub struct Request {
    pub method: String,
    /// The segments of the path, percent-decoded.
    pub segments: Vec<String>,
    /// The fields of the query, and those of a form in the body.
    pub query: HashMap<String, String>,
    pub headers: HashMap<String, String>,
}

pub struct Response {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Body,
}

pub enum Body {
    Text(String),
    File {
        name: String,
        content: Content,
        range: Range<u64>,
    },
}

pub enum Connection {
    Plain(TcpStream),
    Tls(Box<rustls::StreamOwned<rustls::ServerConnection, TcpStream>>),
}

pub trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

impl Connection {
    pub fn stream(&mut self) -> &mut dyn Stream {
        match self {
            Self::Plain(stream) => stream,
            Self::Tls(stream) => stream,
        }
    }

    /// Whether the client has closed the connection. Call this only in the middle of a response,
    /// when anything that a client sends means that it is closing.
    pub fn is_closed_by_client(&self) -> io::Result<bool> {
        let socket = match self {
            Self::Plain(socket) => socket,
            Self::Tls(stream) => &stream.sock,
        };
        socket.set_nonblocking(true)?;
        let is_silent = socket
            .peek(&mut [0])
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        socket.set_nonblocking(false)?;
        Ok(!is_silent)
    }
}

impl Response {
    pub fn status(status: u16) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: Body::Text(String::new()),
        }
    }

    pub fn with_text(self, text: &str) -> Self {
        Self {
            body: Body::Text(text.into()),
            ..self
        }
    }

    /// Adds or replaces a header.
    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers
            .retain(|(other, _)| !other.eq_ignore_ascii_case(name));
        self.headers.push((name, value.to_string()));
        self
    }
}

/// Starts a thread that accepts connections until the origin is dropped.
pub fn accept(listener: TcpListener, shared: Arc<Shared>, on_cdn: bool) {
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            if shared.state().is_closed {
                break;
            }
            let shared = shared.clone();
            // The result is ignored, because an error only means that the client has gone.
            thread::spawn(move || serve_connection(stream, &shared, on_cdn));
        }
    });
}

fn serve_connection(stream: TcpStream, shared: &Shared, on_cdn: bool) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut connection = match shared.tls.clone() {
        Some(config) => {
            let tls = rustls::ServerConnection::new(config).map_err(io::Error::other)?;
            Connection::Tls(Box::new(rustls::StreamOwned::new(tls, stream)))
        }
        None => Connection::Plain(stream),
    };

    loop {
        let request = read_request(connection.stream())?;
        let delay = shared.state().behavior.delay;
        thread::sleep(delay);

        let Some((response, fault)) = decide(&request, shared, on_cdn) else {
            return Ok(());
        };
        let counts_as_download = is_download(&request, &response);
        let outcome = send::write_response(&mut connection, shared, &request, response, fault);
        if counts_as_download {
            shared.state().downloads -= 1;
        }

        let is_reusable = outcome?;
        if !is_reusable {
            return Ok(());
        }
    }
}

fn is_download(request: &Request, response: &Response) -> bool {
    matches!(response.body, Body::File { .. }) && request.method == "GET"
}

/// Chooses the response and its fault, and records the request. Returns `None` while the origin is
/// down.
fn decide(request: &Request, shared: &Shared, on_cdn: bool) -> Option<(Response, Option<Fault>)> {
    let mut state = shared.state();
    let path = format!("/{}", request.segments.join("/"));
    let mut response = route(&state, shared, request, on_cdn);

    let fault = pick_fault(&mut state, request, &path, &response);
    match &fault {
        Some(Fault::Status(status, headers)) => {
            response = Response {
                headers: headers.clone(),
                ..Response::status(*status)
            }
        }
        Some(Fault::Saying(status, text)) => response = Response::status(*status).with_text(text),
        Some(Fault::Header(name, value)) => response = response.with(name, value),
        // The other faults take effect while the response is sent.
        _ => {}
    }

    if is_download(request, &response) && !state.is_down {
        let limit = state.behavior.most_downloads;
        if limit.is_some_and(|limit| state.downloads >= limit) {
            response = Response::status(429).with("Retry-After", 0);
        } else {
            state.downloads += 1;
        }
    }

    state.requests.push(RecordedRequest {
        at: Instant::now(),
        on_cdn,
        method: request.method.clone(),
        path,
        query: request.query.clone(),
        range: request.headers.get("range").cloned(),
        authorization: request.headers.get("authorization").cloned(),
        status: response.status,
    });

    if state.is_down {
        return None;
    }
    Some((response, fault))
}

/// Gets the response of the CDN, the file server or the Hub, before any fault.
fn route(state: &State, shared: &Shared, request: &Request, on_cdn: bool) -> Response {
    if on_cdn {
        return hub::cdn(state, request);
    }
    match request.segments.first().map(String::as_str) {
        Some("files") => web::respond(state, request),
        Some("bucket") => bucket::respond(state, request),
        _ => hub::respond(state, shared, request),
    }
}

/// Returns the fault of the first rule that applies. Only a GET that is not redirected gets one.
fn pick_fault(
    state: &mut State,
    request: &Request,
    path: &str,
    response: &Response,
) -> Option<Fault> {
    if request.method != "GET" || response.status == 302 {
        return None;
    }

    let range = match &response.body {
        Body::File { range, .. } => range.clone(),
        Body::Text(_) => 0..0,
    };
    let authorization = request.headers.get("authorization");
    for rule in &mut state.rules {
        if rule.applies_to(path, &range, authorization) {
            return Some(rule.fault.clone());
        }
    }
    None
}

fn read_request(stream: &mut dyn Stream) -> io::Result<Request> {
    let mut head = Vec::new();
    let mut block = [0; 4096];
    while !head.windows(4).any(|bytes| bytes == b"\r\n\r\n") {
        match stream.read(&mut block)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => head.extend_from_slice(&block[..length]),
        }
    }

    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut parsed = httparse::Request::new(&mut headers);
    let head_length = parsed.parse(&head).map_err(io::Error::other)?.unwrap();
    let target = parsed.path.unwrap_or_default();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));

    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let name_and_value = |header: &httparse::Header| {
        let value = String::from_utf8_lossy(header.value).into_owned();
        (header.name.to_lowercase(), value)
    };
    let headers: HashMap<_, _> = parsed.headers.iter().map(name_and_value).collect();

    let mut body = head[head_length..].to_vec();
    let length = headers.get("content-length").and_then(|it| it.parse().ok());
    let missing = length.unwrap_or(0_usize).saturating_sub(body.len());
    stream.take(missing as u64).read_to_end(&mut body)?;
    let form = String::from_utf8_lossy(&body).replace('+', " ");

    Ok(Request {
        method: parsed.method.unwrap_or_default().into(),
        segments: path.split('/').skip(1).map(decode).collect(),
        query: query
            .split('&')
            .chain(form.split('&'))
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (decode(name), decode(value)))
            .collect(),
        headers,
    })
}
