//! Where a model comes from: resolving a source to a pin, and reading ranges of its files.
//!
//! This crate is internal to modelcache and has no stable API.

mod body;
mod credentials;
mod file;
mod gate;
mod headers;
mod http;
mod hub;
mod patience;
mod roots;
mod web;

use std::{ops::Range, sync::Arc, time::Duration};

use modelcache_manifest::{Origin, Pin, PinnedFile, Request, Result, Source};

pub use body::Body;
pub use credentials::Credentials;
pub use patience::{Patience, backoff};

use crate::{file::HttpFile, http::Http, hub::Hub};

/// Someone waits for a resolve, so a dead origin is reported soon.
const RESOLVE_PATIENCE: Duration = Duration::from_secs(3);

/// The connections of one process to every origin. Clones share them, and their limits.
#[derive(Clone)]
pub struct Origins {
    http: Arc<Http>,
}

pub struct Resolved {
    pub pin: Pin,
    pub warnings: Vec<String>,
}

/// One pinned file, wherever it lives.
#[async_trait::async_trait]
pub trait FileSource: Send + Sync {
    /// Starts to read a range, or the whole file. A source that cannot serve ranges answers with the whole file.
    async fn open(&self, range: Option<Range<u64>>) -> Result<Body>;

    /// Called after the last byte. Fails if the bytes may be of more than one version of the file.
    async fn confirm(&self) -> Result<()>;
}

impl Origins {
    /// A connection that brings next to nothing for `stall_timeout` is dropped.
    pub fn new(stall_timeout: Duration) -> Result<Self> {
        Ok(Self { http: Arc::new(Http::new(stall_timeout)?) })
    }

    /// Tells of each origin that answers this process with 429, and how long it asks us to stay away.
    pub fn refusals(&self) -> tokio::sync::broadcast::Receiver<(String, Duration)> {
        self.http.refusals.subscribe()
    }

    /// Stays away from an origin that has refused another process. That is not told as a refusal, so it cannot echo.
    pub fn pause(&self, origin: String, time: Duration) {
        self.http.gates.lock().unwrap().entry(origin).or_default().pause(time.min(patience::THROTTLE_PATIENCE));
    }

    /// The origins that are paused, each with the time that is left.
    pub fn pauses(&self) -> Vec<(String, Duration)> {
        let gates = self.http.gates.lock().unwrap();
        gates
            .iter()
            .map(|(origin, gate)| (origin.clone(), gate.paused_for()))
            .filter(|(_, left)| !left.is_zero())
            .collect()
    }

    pub async fn resolve(&self, request: &Request, credentials: &Credentials) -> Result<Resolved> {
        request.source.check_unhidden()?;
        let resolved = match &request.source {
            Source::Hub(source) => {
                Hub::new(&self.http, credentials.hub_endpoint()?, credentials)?.resolve(source, request).await
            }
            Source::Http(url) => web::resolve(&self.http, url, request).await,
        };
        resolved.map_err(|problem| problem.about(&request.source))
    }

    pub fn file(&self, pin: &Pin, file: &PinnedFile, credentials: &Credentials) -> Result<Arc<dyn FileSource>> {
        Ok(Arc::new(match pin.origin() {
            Origin::Hub { endpoint, repo, commit } => {
                Hub::new(&self.http, endpoint.clone(), credentials)?.file(repo, commit, file)
            }
            Origin::Http { url } => HttpFile::new(&self.http, http::Call::get(url.clone()), file, web::refusal),
        }))
    }
}
