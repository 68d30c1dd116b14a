//! HTTP/1.1, with a thread for each connection.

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

use crate::{Content, Fault, Seen, Shared, hub, send, web};

pub struct Request {
    pub method: String,
    /// Decoded.
    pub segments: Vec<String>,
    pub query: HashMap<String, String>,
    pub headers: HashMap<String, String>,
}

pub struct Answer {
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

    /// Only for the middle of an answer, when all that a client may send is its goodbye.
    pub fn has_left(&self) -> io::Result<bool> {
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

impl Answer {
    pub fn status(status: u16) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: Body::Text(String::new()),
        }
    }

    pub fn saying(self, text: &str) -> Self {
        Self {
            body: Body::Text(text.into()),
            ..self
        }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers
            .retain(|(other, _)| !other.eq_ignore_ascii_case(name));
        self.headers.push((name, value.to_string()));
        self
    }
}

pub fn accept(listener: TcpListener, shared: Arc<Shared>, on_cdn: bool) {
    thread::spawn(move || {
        for stream in listener
            .incoming()
            .flatten()
            .take_while(|_| !shared.state().is_closed)
        {
            let shared = shared.clone();
            // An error here is a client that has left.
            thread::spawn(move || converse(stream, &shared, on_cdn));
        }
    });
}

fn converse(stream: TcpStream, shared: &Shared, on_cdn: bool) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut connection = match shared.tls.clone().map(rustls::ServerConnection::new) {
        Some(tls) => {
            Connection::Tls(rustls::StreamOwned::new(tls.map_err(io::Error::other)?, stream).into())
        }
        None => Connection::Plain(stream),
    };
    loop {
        let request = read_request(connection.stream())?;
        let delay = shared.state().manner.delay;
        thread::sleep(delay);
        let Some((answer, fault)) = decide(&request, shared, on_cdn) else {
            return Ok(());
        };
        let is_download = matches!(answer.body, Body::File { .. }) && request.method == "GET";
        let outcome = send::answer(&mut connection, shared, &request, answer, fault);
        shared.state().downloads -= usize::from(is_download);
        if !outcome? {
            return Ok(());
        }
    }
}

fn decide(request: &Request, shared: &Shared, on_cdn: bool) -> Option<(Answer, Option<Fault>)> {
    let mut state = shared.state();
    let path = format!("/{}", request.segments.join("/"));
    let mut answer = match request.segments.first().map(String::as_str) {
        _ if on_cdn => hub::cdn(&state, request),
        Some("files") => web::answer(&state, request),
        _ => hub::answer(&state, shared, request),
    };
    let range = if let Body::File { range, .. } = &answer.body {
        range.clone()
    } else {
        0..0
    };
    let may_fail = request.method == "GET" && answer.status != 302;
    let mut rules = state.rules.iter_mut().filter(|_| may_fail);
    let authorization = request.headers.get("authorization");
    let fault = rules.find_map(|rule| {
        rule.strikes(&path, &range, authorization)
            .then(|| rule.fault.clone())
    });
    match &fault {
        Some(Fault::Status(status, headers)) => {
            answer = Answer {
                headers: headers.clone(),
                ..Answer::status(*status)
            }
        }
        Some(Fault::Saying(status, text)) => answer = Answer::status(*status).saying(text),
        Some(Fault::Header(name, value)) => answer = answer.with(name, value),
        _ => {}
    }
    if matches!(answer.body, Body::File { .. }) && request.method == "GET" && !state.is_down {
        if state
            .manner
            .most_downloads
            .is_some_and(|most| state.downloads >= most)
        {
            answer = Answer::status(429).with("Retry-After", 0);
        } else {
            state.downloads += 1;
        }
    }
    state.seen.push(Seen {
        at: Instant::now(),
        on_cdn,
        method: request.method.clone(),
        path,
        query: request.query.clone(),
        range: request.headers.get("range").cloned(),
        authorization: authorization.cloned(),
        status: answer.status,
    });
    (!state.is_down).then_some((answer, fault))
}

fn read_request(stream: &mut dyn Stream) -> io::Result<Request> {
    let mut head = Vec::new();
    let mut block = [0; 4096];
    while !head.ends_with(b"\r\n\r\n") {
        match stream.read(&mut block)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            length => head.extend_from_slice(&block[..length]),
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(&head).map_err(io::Error::other)?;
    let target = parsed.path.unwrap_or_default();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let header = |it: &httparse::Header| {
        (
            it.name.to_lowercase(),
            String::from_utf8_lossy(it.value).into_owned(),
        )
    };
    Ok(Request {
        method: parsed.method.unwrap_or_default().into(),
        segments: path.split('/').skip(1).map(decode).collect(),
        query: query
            .split('&')
            .filter_map(|pair| pair.split_once('='))
            .map(|(k, v)| (decode(k), decode(v)))
            .collect(),
        headers: parsed.headers.iter().map(header).collect(),
    })
}
