//! A server whose answers a test writes itself: a token service, or an origin that is broken in one way.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
};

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

    /// The range of `content` that the request asks for, or all of it.
    pub fn file(request: &str, content: &[u8]) -> Self {
        let range = request
            .lines()
            .find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        let Some((first, last)) = range else {
            return Self::new(200, content);
        };
        let last = last.parse::<usize>().unwrap().min(content.len() - 1);
        Self::new(206, &content[first.parse().unwrap()..=last]).with(
            "content-range",
            format!("bytes {first}-{last}/{}", content.len()),
        )
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.retain(|(other, _)| other != name);
        self.headers.push((name.into(), value.to_string()));
        self
    }
}

impl Mock {
    /// `answer` gets the whole request, and gives the status and the body.
    pub fn start(mut answer: impl FnMut(&str) -> (u16, String) + Send + 'static) -> Self {
        Self::serve(move |request| {
            let (status, body) = answer(request);
            Reply::new(status, body)
        })
    }

    pub fn serve(mut answer: impl FnMut(&str) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let seen = Arc::<Mutex<Vec<String>>>::default();
        let mock = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            seen: seen.clone(),
        };
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut reader = BufReader::new(stream.try_clone().unwrap());
                let mut request = String::new();
                while reader.read_line(&mut request).is_ok_and(|count| count > 2) {}
                let length = request
                    .lines()
                    .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                let _ = reader
                    .take(length.unwrap_or(0))
                    .read_to_string(&mut request);
                let Reply {
                    status,
                    headers,
                    body,
                } = answer(&request);
                let headers: String = headers
                    .iter()
                    .map(|(name, value)| format!("{name}: {value}\r\n"))
                    .collect();
                let head = format!(
                    "HTTP/1.1 {status} -\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n",
                    body.len()
                );
                let body = if request.starts_with("HEAD") {
                    &[][..]
                } else {
                    &body
                };
                seen.lock().unwrap().push(request);
                // A client that stops reading must not hold up the next.
                let message = [head.as_bytes(), body].concat();
                std::thread::spawn(move || stream.write_all(&message));
            }
        });
        mock
    }

    /// An S3 store whose folder `m` has the one object `w.bin`, for which `answer` answers.
    pub fn s3(mut answer: impl FnMut(&str) -> Reply + Send + 'static) -> Self {
        Self::serve(move |request| match request.contains("list-type=2") {
            true => Reply::new(200, S3_LISTING),
            false => answer(request),
        })
    }

    pub fn seen(&self) -> Vec<String> {
        self.seen.lock().unwrap().clone()
    }
}

pub const S3_LISTING: &str = "<ListBucketResult><IsTruncated>false</IsTruncated><Contents><Key>m/w.bin</Key><Size>1</Size></Contents></ListBucketResult>";
