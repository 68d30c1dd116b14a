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

impl Mock {
    /// `answer` gets the whole request, and gives the status and the body.
    pub fn start(mut answer: impl FnMut(&str) -> (u16, String) + Send + 'static) -> Self {
        let (listener, seen) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<String>>>::default());
        let mock = Self { url: format!("http://{}", listener.local_addr().unwrap()), seen: seen.clone() };
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (mut reader, mut request) = (BufReader::new(&stream), String::new());
                while reader.read_line(&mut request).is_ok_and(|count| count > 2) {}
                let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                let _ = reader.take(length.unwrap_or(0)).read_to_string(&mut request);
                let (status, body) = answer(&request);
                seen.lock().unwrap().push(request);
                let head = format!(
                    "HTTP/1.1 {status} -\r\nconnection: close\r\netag: \"1\"\r\ncontent-length: {}",
                    body.len()
                );
                let _ = write!(&stream, "{head}\r\n\r\n{body}");
            }
        });
        mock
    }

    pub fn seen(&self) -> Vec<String> {
        self.seen.lock().unwrap().clone()
    }
}
