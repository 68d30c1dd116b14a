//! Where a model comes from: resolving a source to a pin, and reading ranges of its files.
//!
//! This crate is internal to modelcache and has no stable API.

mod body;
mod bucket;
mod checksums;
mod credentials;
mod download_link;
mod egress;
mod explanation;
mod file;
mod headers;
mod host_limiter;
mod http;
mod hub;
mod listing;
mod network;
mod oci;
mod overload;
mod preview;
mod retry;
mod roots;
mod signer;
mod web;

use std::{ops::Range, sync::Arc, time::Duration};

use modelcache_manifest::{
    Error, Origin, Pin, PinnedFile, Reason, Request, Result, Selection, Source, Warning, loading,
    weights,
};

pub use body::Body;
pub use credentials::{Credentials, Service, names};
pub use egress::{EgressPolicy, HostPattern};
pub use retry::{RetryPolicy, backoff};

use crate::{bucket::Objects, file::HttpFile, hub::Hub, network::Network, oci::Repositories};

/// Someone waits for a resolve, so a dead origin is reported soon.
const RETRY_RESOLVE_FOR: Duration = Duration::from_secs(3);

/// The connections of one process to every origin. Clones share them, and their limits.
#[derive(Clone)]
pub struct Origins {
    network: Arc<Network>,
}

/// Opens the files of one pin, which share one login.
pub type Files = Box<dyn Fn(&PinnedFile) -> Result<Arc<dyn FileSource>> + Send + Sync>;

pub struct Resolved {
    /// As it was read, which only the origin can decide for some `hf://` URIs.
    pub request: Request,
    pub pin: Pin,
    /// What the listing shows. The files' content is checked once they are fetched.
    pub warnings: Vec<Warning>,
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
    pub fn new(stall_timeout: Duration, egress: EgressPolicy) -> Self {
        Self {
            network: Arc::new(Network::new(stall_timeout, egress)),
        }
    }

    /// Tells of each origin that throttles this process, and how long it asks us to stay away.
    pub fn refusals(&self) -> tokio::sync::broadcast::Receiver<(String, Duration)> {
        self.network.refusals.subscribe()
    }

    /// Stays away from an origin that has refused another process. That is not told as a refusal, so it cannot echo.
    pub fn pause(&self, origin: String, time: Duration) {
        self.network
            .limiter(origin)
            .pause(time.min(retry::RETRY_THROTTLED_FOR));
    }

    /// The origins that are paused, each with the time that is left.
    pub fn pauses(&self) -> Vec<(String, Duration)> {
        let limiters = self.network.limiters.lock().unwrap();
        limiters
            .iter()
            .map(|(origin, limiter)| (origin.clone(), limiter.paused_for()))
            .filter(|(_, left)| !left.is_zero())
            .collect()
    }

    pub async fn resolve(&self, request: &Request, credentials: &Credentials) -> Result<Resolved> {
        request.source.check_unhidden()?;
        let resolving = async {
            let mut resolved = if request.unpack {
                // The filters are for what is in the archive.
                let whole = Request {
                    selection: Selection::default(),
                    ..request.clone()
                };
                let Resolved {
                    request: read,
                    pin,
                    warnings,
                } = self.list(&whole, credentials).await?;
                let pin = pin.unpacking(&request.selection)?;
                Resolved {
                    request: Request {
                        selection: request.selection.clone(),
                        ..read
                    },
                    pin,
                    warnings,
                }
            } else {
                self.list(request, credentials).await?
            };
            if resolved.pin.archives().is_none() {
                resolved
                    .warnings
                    .extend(loading::check_names(&preview::sizes(&resolved.pin)));
                resolved
                    .warnings
                    .extend(weights::lone_archive(&resolved.pin));
            }
            resolved
                .warnings
                .extend(weights::duplicate_formats(&resolved.pin));
            Ok(Resolved {
                warnings: Warning::condense(resolved.warnings),
                ..resolved
            })
        };
        resolving
            .await
            .map_err(|error: Error| error.about(&request.source))
    }

    async fn list(&self, request: &Request, credentials: &Credentials) -> Result<Resolved> {
        let http = self.network.http(credentials)?;
        match &request.source {
            Source::Hub(source) => {
                Hub::new(&http, credentials.hub_endpoint()?, credentials)?
                    .resolve(source, request)
                    .await
            }
            Source::Http(url) => web::resolve(&http, url, request, credentials).await,
            Source::Bucket(source) => bucket::resolve(http, source, request, credentials).await,
            Source::Image(source) => oci::resolve(http, source, request, credentials).await,
            Source::Foreign(_) => Err(Error::invalid("only a writer can fetch this; name one")),
        }
    }

    /// What the model's small files, such as its indexes, show without a download of its weights.
    pub async fn preview(&self, pin: &Pin, credentials: &Credentials) -> Result<Vec<Warning>> {
        Ok(preview::check(pin, &self.files(pin, credentials)?).await)
    }

    pub fn files(&self, pin: &Pin, credentials: &Credentials) -> Result<Files> {
        let http = self.network.http(credentials)?;
        Ok(match pin.origin().clone() {
            Origin::Hub {
                endpoint,
                repo,
                commit,
            } => {
                let hub = Hub::new(&http, endpoint, credentials)?;
                Box::new(move |file| Ok(Arc::new(hub.file(&repo, &commit, file))))
            }
            Origin::Http { url } => {
                let call = web::call(&url, credentials)?;
                Box::new(move |file| {
                    Ok(Arc::new(HttpFile::new(
                        &http,
                        call.clone(),
                        file,
                        web::refusal,
                    )))
                })
            }
            Origin::RedactedHttp { .. } => {
                let message = "the control plane has not given this node the source's URL; check that it runs";
                return Err(Error::new(Reason::ControlPlaneUnavailable, message));
            }
            Origin::Bucket {
                bucket,
                url,
                region,
                folder,
            } => {
                let objects = Objects::new(http, &bucket, &url, &region, credentials);
                Box::new(move |file| Ok(objects.file(format!("{folder}{}", file.path), file)))
            }
            Origin::Writer { .. } => {
                let message = "a writer made it, and no peer that has it is in reach; see the other nodes' conditions";
                return Err(Error::new(Reason::OriginUnavailable, message));
            }
            Origin::Image { url, .. } => {
                let repositories = Repositories::new(http, credentials);
                Box::new(move |file| {
                    repositories
                        .at(file.repository.as_ref().unwrap_or(&url))
                        .file(file)
                })
            }
        })
    }
}
