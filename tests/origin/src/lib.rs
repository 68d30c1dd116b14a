//! A Hugging Face Hub, its CDN and a plain file server, for tests. It counts what it sends, and
//! fails on demand.
//!
//! It shares no code with modelcache, and the real `hf` client works against it. This crate is
//! internal.
//!
//! A [`TestOrigin`] listens on two ports: one for the Hub and the file server, and one for the CDN.
//! Each port has a thread that accepts connections, and each connection has a thread of its own.
//! They share the repositories, files, fault rules and counters under one mutex, which is not held
//! while a response is sent. That state is in memory, and ends with the test.
//!
//! - `server` reads a request, routes it, and picks the fault to apply.
//! - `hub` answers for the Hub and its CDN, `web` for the file server, and `bucket` for the same
//!   files as an S3 bucket.
//! - `send` writes the response, with its framing, rate limit and fault.
//! - `content` has the bytes and digests of a file, and `fault` has the faults and their rules.

mod bucket;
mod content;
mod fault;
mod hub;
mod send;
mod server;
mod web;

use std::{
    collections::HashMap,
    net::{SocketAddr, TcpListener, TcpStream},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

pub use content::Content;
pub use fault::{Fault, Hold, Rule};

/// A running origin. It stops accepting connections when it is dropped.
pub struct TestOrigin {
    shared: Arc<Shared>,
}

/// How the origin behaves. The default is a Hub that works correctly.
#[derive(Clone, Default)]
pub struct Behavior {
    /// The number of entries on one page of a tree listing. The default is 1,000.
    pub page_size: Option<usize>,
    /// The prefix that a mirror puts before every path of the Hub.
    pub prefix: String,
    pub ranges: Ranges,
    /// The status with which the file server refuses HEAD.
    pub refuses_head: Option<u16>,
    pub framing: Framing,
    pub validator: Validator,
    pub bytes_per_second_per_connection: Option<u64>,
    /// How long the origin waits before each response.
    pub delay: Duration,
    /// The limit on concurrent downloads. Further ones get 429.
    pub most_downloads: Option<usize>,
    /// Answers a bare 404 instead of naming what is missing.
    pub gives_no_error_codes: bool,
    /// The URL of the Hub behind a mirror. Links to further pages of a listing point there, because
    /// a mirror passes them on unchanged.
    pub upstream: Option<String>,
    /// Makes a signed link valid only for the method that it was requested with, as on S3.
    pub signs_method: bool,
    /// The status with which the CDN refuses an expired signed link. The default is 403.
    pub status_of_expiry: Option<u16>,
    /// Offers each large file by Xet too, as the real Hub does. Xet itself is not served.
    pub offers_xet: bool,
    /// Answers 429 to every request to the Hub, and asks for a pause of this many seconds.
    pub throttles_for: Option<u64>,
    /// Headers that the file server sends with every file.
    pub headers: Vec<(&'static str, String)>,
}

/// How the origin answers a request for a byte range.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ranges {
    #[default]
    Served,
    /// Sends the range, but with status 200.
    ServedAs200,
    /// Answers with the whole file.
    Ignored,
    /// Answers 416.
    Refused,
}

/// How a response marks the end of a file's body.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Framing {
    #[default]
    Length,
    Chunked,
    /// The body ends when the connection does.
    Close,
}

/// The header by which the file server identifies a file's version.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Validator {
    #[default]
    Etag,
    LastModified,
    /// Sends `Last-Modified`, except in a 206 response.
    LastModifiedOfWhole,
    None,
}

/// Who may read a repository.
#[derive(Clone)]
pub enum Access {
    /// Every request needs the token.
    Private { token: String },
    /// Downloads need the token, but anyone may list the files. With `masks`, a listing without the
    /// token has its SHA-256 digests masked.
    Gated { token: String, masks: bool },
}

/// A request that the origin received, and the status that it chose for it.
#[derive(Clone, Debug)]
pub struct RecordedRequest {
    pub at: Instant,
    pub on_cdn: bool,
    pub method: String,
    pub path: String,
    pub query: HashMap<String, String>,
    pub range: Option<String>,
    pub authorization: Option<String>,
    pub status: u16,
}

/// What the test and all connection threads share.
struct Shared {
    state: Mutex<State>,
    hub: SocketAddr,
    cdn: SocketAddr,
    tls: Option<Arc<rustls::ServerConfig>>,
}

#[derive(Default)]
struct State {
    behavior: Behavior,
    repos: HashMap<String, hub::Repo>,
    /// The file server's files, by name.
    files: HashMap<String, PlainFile>,
    rules: Vec<Rule>,
    /// The generation of new signed links. Those of an earlier generation have expired.
    link_generation: u64,
    /// The number of downloads in progress.
    downloads: usize,
    is_down: bool,
    is_closed: bool,
    requests: Vec<RecordedRequest>,
    /// The bytes sent of each file, by its name.
    sent: HashMap<String, u64>,
}

struct PlainFile {
    content: Content,
    /// Starts at 1, and increases each time that the file is replaced.
    version: u64,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    fn url(&self, address: SocketAddr) -> String {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{address}")
    }
}

impl TestOrigin {
    /// Starts an origin on two free loopback ports, without TLS.
    pub fn start() -> Self {
        let hub = TcpListener::bind("127.0.0.1:0").unwrap();
        let cdn = TcpListener::bind("127.0.0.1:0").unwrap();
        Self::on([hub, cdn], None)
    }

    /// Starts an origin on these listeners. The first is for the Hub and the file server, and the
    /// second for the CDN.
    pub fn on([hub, cdn]: [TcpListener; 2], tls: Option<Arc<rustls::ServerConfig>>) -> Self {
        let shared = Arc::new(Shared {
            state: Mutex::default(),
            hub: hub.local_addr().unwrap(),
            cdn: cdn.local_addr().unwrap(),
            tls,
        });
        server::accept(hub, shared.clone(), false);
        server::accept(cdn, shared.clone(), true);
        Self { shared }
    }

    /// The value for `HF_ENDPOINT`.
    pub fn endpoint(&self) -> String {
        format!(
            "{}{}",
            self.shared.url(self.shared.hub),
            self.shared.state().behavior.prefix
        )
    }

    pub fn behave(&self, change: impl FnOnce(&mut Behavior)) {
        change(&mut self.shared.state().behavior);
    }

    /// Moves `branch` to a new commit with exactly these files, and returns the commit. A dataset
    /// is named `datasets/owner/name`.
    pub fn push(&self, repo: &str, branch: &str, files: &[(&str, &Content)]) -> String {
        self.shared
            .state()
            .repos
            .entry(repo.into())
            .or_default()
            .push(branch, files)
    }

    pub fn restrict(&self, repo: &str, access: Access) {
        self.shared
            .state()
            .repos
            .entry(repo.into())
            .or_default()
            .access = Some(access);
    }

    /// Serves or replaces a plain file, and returns its URL.
    pub fn put(&self, name: &str, content: &Content) -> String {
        let mut state = self.shared.state();
        let version = state.files.get(name).map_or(1, |file| file.version + 1);
        let file = PlainFile {
            content: content.clone(),
            version,
        };
        state.files.insert(name.into(), file);

        format!(
            "{}/files/{}",
            self.shared.url(self.shared.hub),
            hub::escape(name)
        )
    }

    /// Adds a fault rule. The first rule that matches a request applies.
    pub fn inject(&self, rule: Rule) {
        self.shared.state().rules.push(rule);
    }

    /// Holds back the bytes of a file from `offset` on, until the result is dropped.
    pub fn hold(&self, name: &str, offset: u64) -> Hold {
        self.hold_range(name, offset..u64::MAX)
    }

    /// Stops each response at this byte, until the result is dropped. Ranges that start after the
    /// byte are sent.
    pub fn hold_byte(&self, name: &str, offset: u64) -> Hold {
        self.hold_range(name, offset..offset + 1)
    }

    fn hold_range(&self, name: &str, held: Range<u64>) -> Hold {
        let (hold, fault) = Hold::new(held);
        self.inject(fault.on(name));
        hold
    }

    /// Removes all fault rules. Responses that are already held stay held.
    pub fn clear_faults(&self) {
        self.shared.state().rules.clear();
    }

    /// Makes every signed link that has been issued so far expire.
    pub fn expire_links(&self) {
        self.shared.state().link_generation += 1;
    }

    /// Takes the origin down, or brings it back. While it is down, it records each request and then
    /// closes the connection.
    pub fn set_down(&self, is_down: bool) {
        self.shared.state().is_down = is_down;
    }

    pub fn requests(&self) -> Vec<RecordedRequest> {
        self.shared.state().requests.clone()
    }

    /// The bytes of file content sent so far. Listings and headers do not count.
    pub fn bytes_sent(&self) -> u64 {
        self.shared.state().sent.values().sum()
    }

    pub fn bytes_sent_of(&self, name: &str) -> u64 {
        self.shared.state().sent.get(name).copied().unwrap_or(0)
    }
}

impl Drop for TestOrigin {
    fn drop(&mut self) {
        // The files are freed now, since a thread that is never woken would keep them.
        let mut state = self.shared.state();
        state.is_closed = true;
        state.repos.clear();
        state.files.clear();
        drop(state);

        // Connect once to wake each accepting thread. An address that is not loopback is skipped,
        // because it belongs to another network namespace.
        for address in [self.shared.hub, self.shared.cdn] {
            if address.ip().is_loopback() {
                let _ = TcpStream::connect(address);
            }
        }
    }
}
