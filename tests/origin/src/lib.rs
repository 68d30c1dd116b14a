//! A Hugging Face Hub, its CDN and a plain file server, for tests. It counts what it sends, and fails on demand.
//!
//! It shares no code with modelcache, and the real `hf` client works against it. This crate is internal.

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

pub struct TestOrigin {
    shared: Arc<Shared>,
}

/// How the origin behaves. The default is a well-mannered Hub.
#[derive(Clone, Default)]
pub struct Manner {
    /// Entries on one page of a tree, if not 1,000.
    pub page_size: Option<usize>,
    /// What a mirror puts before every path.
    pub prefix: String,
    pub ranges: Ranges,
    /// The status with which the file server refuses HEAD.
    pub refuses_head: Option<u16>,
    pub framing: Framing,
    pub validator: Validator,
    pub bytes_per_second_per_connection: Option<u64>,
    /// Before each answer.
    pub delay: Duration,
    /// More downloads at once than this get 429.
    pub most_downloads: Option<usize>,
    /// Answers a bare 404 instead of naming what is missing.
    pub gives_no_error_codes: bool,
    /// A mirror passes on the links to further pages as this Hub has made them.
    pub upstream: Option<String>,
    /// A link serves only the method that it was asked for with, as one to S3 does.
    pub signs_method: bool,
    /// What the CDN answers to an expired link, if not 403.
    pub status_of_expiry: Option<u16>,
    /// The file server sends these with every file.
    pub headers: Vec<(&'static str, String)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Ranges {
    #[default]
    Served,
    ServedAs200,
    /// Answers with the whole file.
    Ignored,
    /// Answers 416.
    Refused,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Framing {
    #[default]
    Length,
    Chunked,
    /// The body ends when the connection does.
    Close,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Validator {
    #[default]
    Etag,
    LastModified,
    /// A date, which the answer to a range leaves out.
    LastModifiedOfWhole,
    None,
}

#[derive(Clone)]
pub enum Access {
    Private {
        token: String,
    },
    /// Anyone may list it, perhaps with masked hashes.
    Gated {
        token: String,
        masks: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub at: Instant,
    pub on_cdn: bool,
    pub method: String,
    pub path: String,
    pub query: HashMap<String, String>,
    pub range: Option<String>,
    pub authorization: Option<String>,
    pub status: u16,
}

struct Shared {
    state: Mutex<State>,
    hub: SocketAddr,
    cdn: SocketAddr,
    tls: Option<Arc<rustls::ServerConfig>>,
}

#[derive(Default)]
struct State {
    manner: Manner,
    repos: HashMap<String, hub::Repo>,
    /// Each with the number of its version.
    files: HashMap<String, (Content, u64)>,
    rules: Vec<Rule>,
    /// Signed links of an earlier generation have expired.
    link_generation: u64,
    downloads: usize,
    is_down: bool,
    is_closed: bool,
    seen: Vec<Seen>,
    sent: HashMap<String, u64>,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    fn url(&self, address: SocketAddr) -> String {
        format!(
            "{}://{address}",
            if self.tls.is_some() { "https" } else { "http" }
        )
    }
}

impl TestOrigin {
    pub fn start() -> Self {
        Self::on(
            ["127.0.0.1:0"; 2].map(|address| TcpListener::bind(address).unwrap()),
            None,
        )
    }

    /// The first listener is the Hub and the file server, and the second the CDN.
    pub fn on([hub, cdn]: [TcpListener; 2], tls: Option<Arc<rustls::ServerConfig>>) -> Self {
        let state = Mutex::default();
        let address = |listener: &TcpListener| listener.local_addr().unwrap();
        let shared = Arc::new(Shared {
            state,
            hub: address(&hub),
            cdn: address(&cdn),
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
            self.shared.state().manner.prefix
        )
    }

    pub fn behave(&self, change: impl FnOnce(&mut Manner)) {
        change(&mut self.shared.state().manner);
    }

    /// Moves `branch` to a new commit with exactly these files, and returns the commit.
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
        let version = state.files.get(name).map_or(1, |(_, version)| version + 1);
        state.files.insert(name.into(), (content.clone(), version));
        format!(
            "{}/files/{}",
            self.shared.url(self.shared.hub),
            hub::escape(name)
        )
    }

    /// The first rule that fits a request applies.
    pub fn inject(&self, rule: Rule) {
        self.shared.state().rules.push(rule);
    }

    /// Keeps back the bytes of a file from `offset` on, until the result is dropped.
    pub fn hold(&self, name: &str, offset: u64) -> Hold {
        self.hold_range(name, offset..u64::MAX)
    }

    /// Stops each answer at this byte. Ranges that start after it are sent.
    pub fn hold_byte(&self, name: &str, offset: u64) -> Hold {
        self.hold_range(name, offset..offset + 1)
    }

    fn hold_range(&self, name: &str, held: Range<u64>) -> Hold {
        let (hold, fault) = Hold::new(held);
        self.inject(fault.on(name));
        hold
    }

    /// Later requests meet no fault. Answers that are held stay so.
    pub fn mend(&self) {
        self.shared.state().rules.clear();
    }

    pub fn expire_links(&self) {
        self.shared.state().link_generation += 1;
    }

    /// While it is down, every request is counted and then cut off.
    pub fn set_down(&self, is_down: bool) {
        self.shared.state().is_down = is_down;
    }

    pub fn requests(&self) -> Vec<Seen> {
        self.shared.state().seen.clone()
    }

    /// Bytes of files, without listings and headers.
    pub fn bytes_sent(&self) -> u64 {
        self.shared.state().sent.values().sum()
    }

    pub fn bytes_sent_of(&self, name: &str) -> u64 {
        self.shared.state().sent.get(name).copied().unwrap_or(0)
    }
}

impl Drop for TestOrigin {
    fn drop(&mut self) {
        self.shared.state().is_closed = true;
        // Wakes the two threads that accept. An address in another network namespace is not ours to call.
        for address in [self.shared.hub, self.shared.cdn]
            .into_iter()
            .filter(|address| address.ip().is_loopback())
        {
            let _ = TcpStream::connect(address);
        }
    }
}
