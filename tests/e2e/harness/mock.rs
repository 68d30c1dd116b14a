//! An HTTP server whose replies a test writes itself, such as a token service, or an origin that is
//! broken in one way.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

/// An S3 listing of the one object `m/w.bin`.
pub const S3_LISTING: &str = "<ListBucketResult><IsTruncated>false</IsTruncated>\
    <Contents><Key>m/w.bin</Key><Size>1</Size></Contents></ListBucketResult>";

/// A server on a loopback port. It handles one request at a time, and records each.
pub struct Mock {
    pub url: String,
    seen: Arc<Mutex<Vec<String>>>,
}

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    headers: Vec<(String, String)>,
    body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: body.into(),
        }
        .with("etag", "\"1\"")
    }

    /// Replies with the range of `content` that the request asks for, or with all of it.
    pub fn file(request: &str, content: &[u8]) -> Self {
        let range = request
            .lines()
            .find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        let Some((first, last)) = range else {
            return Self::new(200, content);
        };

        let start = first.parse::<usize>().unwrap();
        let last = last.parse::<usize>().unwrap().min(content.len() - 1);
        let content_range = format!("bytes {first}-{last}/{}", content.len());
        Self::new(206, &content[start..=last]).with("content-range", content_range)
    }

    /// Adds or replaces a header.
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.retain(|(other, _)| other != name);
        self.headers.push((name.into(), value.to_string()));
        self
    }

    /// The reply as it is sent. The reply to a HEAD request has no body.
    fn encode(&self, request: &str) -> Vec<u8> {
        let status = self.status;
        let headers: String = self
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n"))
            .collect();
        let head = format!(
            "HTTP/1.1 {status} -\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n",
            self.body.len()
        );

        let mut message = head.into_bytes();
        if !request.starts_with("HEAD") {
            message.extend_from_slice(&self.body);
        }
        message
    }
}

impl Mock {
    /// Starts a server. `answer` gets the text of each request, and returns the status and the
    /// body.
    pub fn start(mut answer: impl FnMut(&str) -> (u16, String) + Send + 'static) -> Self {
        Self::serve(move |request| {
            let (status, body) = answer(request);
            Reply::new(status, body)
        })
    }

    /// Starts a server. `answer` gets the text of each request, and returns the reply.
    pub fn serve(mut answer: impl FnMut(&str) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let seen = Arc::<Mutex<Vec<String>>>::default();
        let mock = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            seen: seen.clone(),
        };

        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                // A client may close a connection unused, as when it drops a hedge.
                if !matches!(stream.peek(&mut [0]), Ok(1)) {
                    continue;
                }
                let request = read_request(&stream);
                let message = answer(&request).encode(&request);
                seen.lock().unwrap().push(request);
                // Write on another thread, so that a client that stops reading blocks no other.
                std::thread::spawn(move || stream.write_all(&message));
            }
        });
        mock
    }

    /// Starts an S3 store whose folder `m` has the one object `w.bin`. It serves the listing
    /// itself, and passes other requests to `answer`.
    pub fn s3(mut answer: impl FnMut(&str) -> Reply + Send + 'static) -> Self {
        Self::serve(move |request| {
            if request.contains("list-type=2") {
                Reply::new(200, S3_LISTING)
            } else {
                answer(request)
            }
        })
    }

    /// The text of each request so far.
    pub fn seen(&self) -> Vec<String> {
        self.seen.lock().unwrap().clone()
    }
}

/// Reads the head and the body of one request, as text.
fn read_request(stream: &TcpStream) -> String {
    let mut reader = BufReader::new(stream);
    let mut request = String::new();
    // The head ends with a line that has only CR and LF.
    while reader.read_line(&mut request).is_ok_and(|count| count > 2) {}

    let length = request
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse::<u64>().ok());
    let _ = reader
        .take(length.unwrap_or(0))
        .read_to_string(&mut request);
    request
}
