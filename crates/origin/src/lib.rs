//! Resolves a model's source to a pin, and reads ranges of the pinned files from their origin.
//!
//! This crate is internal to modelcache and has no stable API.
//!
//! # Design
//!
//! [`Origins`] is the entry point. [`Origins::resolve`] lists a source and returns its pin, and
//! [`Origins::files`] opens each pinned file as a [`FileSource`].
//!
//! The crate writes only exports to disk, so a crash loses only what is in memory: connections,
//! each host's limit and pause, tokens, and download links. It runs no background work of its own.
//! Callers decide how many ranges to read at once, and a limiter bounds the requests to each host.
//!
//! | Subject | Modules |
//! |---|---|
//! | Kinds of source | `hub`, `web`, `bucket`, `oci` |
//! | Files on this machine: a folder to push, an export, an earlier cache | [`local`] |
//! | Asking the Hub for the callers of the Hub endpoint | [`mirror`] |
//! | Resolving | `listing`, `memory`, `preview`, `resolved` |
//! | Judging a source by a policy | `approval`, `signatures` |
//! | Reading a file | `file_source`, `file`, `download_link`, `body`, `stall` |
//! | Sending a request | `http`, `network`, `egress`, `host_limiter`, `retry`, `roots`, `failure` |
//! | Authentication | `credentials`, `signer` |
//! | Parsing a response | `headers`, `checksums`, `explanation`, `overload`, `xml` |
//!
//! # Where a request is retried
//!
//! [`RetryPolicy`] retries transient errors until a time limit. Listings, probes, token requests
//! and previews get 3 seconds, or 10 minutes while the origin throttles them. Requests to a cloud's
//! metadata service bypass it, and object_store retries them twice.
//!
//! A [`FileSource`] leaves the transient errors of a download to its caller.
//! `crates/transfer/src/lib.rs` lists every layer that retries a download, with those in this
//! crate.
//!
//! # Adding a kind of source
//!
//! - `crates/manifest/src`: a module for the source's type, exported from `lib.rs`; `source.rs`,
//!   for the `Source` variant and its scheme; `uri.rs`, for `FORMS`; `pin/origin.rs`, for the
//!   `Origin` variant; `pin/id.rs`, for its pin id and its fetch keys; and `pin/mod.rs`, for its
//!   commit, if it has one.
//! - This crate: a module that resolves the source and opens its files; `Origins::list` and
//!   `Origins::files` in this file; `credentials/mod.rs`, for `Service`; `credentials/names.rs`,
//!   for its variables; `credentials/local.rs`, for its login files; `signatures.rs`; and
//!   `chosen_endpoint` in `approval.rs`, if credentials can choose its endpoint.
//! - `cli/src/commands/convert/uri.rs`, which matches on every `Source`.
//! - `controlplane/src/kubernetes/credentials/identity.rs`, if it supports a workload identity.
//! - The texts that list the schemes: `cli/src/args/mod.rs`, `proto/modelcache/v1/model.proto`, and
//!   `controlplane/src/kubernetes/crds/model.rs`, from which the chart's CRDs are generated.
//! - `README.md`, `docs/sources.md` and `docs/credentials.md`.
//! - Any test or doc that uses the scheme as its example of an unknown one.
//!
//! Two cases need more, and the compiler does not point them out:
//!
//! - **A protocol other than HTTP.** Its ranges are made with [`Body::streamed`].
//!   `Http::send` applies the egress policy, so the new client must call `Network::check_egress`
//!   itself, and resolve names with `egress::resolve_non_local`.
//! - **A URI that can hold a secret.** Only an HTTP origin with one file is redacted. Extend:
//!   - `Source::expose` and `Source::check_not_redacted`;
//!   - `Pin::secret_url`, `Pin::redacted` and `Pin::with_secret_url`. As it is, `redacted` returns
//!     a pin of several files with its secret;
//!   - `pin_with_secret` and the match on `Source::Http` in `controlplane/src/engine/manifests.rs`;
//!   - `daemon/src/replicas/origin_access.rs`.

mod approval;
mod body;
mod bucket;
mod checksums;
mod credentials;
mod download_link;
mod egress;
mod explanation;
mod failure;
mod file;
mod file_source;
mod headers;
mod host_limiter;
mod http;
mod hub;
mod listing;
pub mod local;
mod memory;
pub mod mirror;
mod network;
mod oci;
mod overload;
mod preview;
mod resolved;
mod retry;
mod roots;
mod signatures;
mod signer;
mod stall;
mod web;
mod xml;

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{
    Error, Origin, Pin, Reason, Request, Result, Selection, Source, Warning, loading, weights,
};

pub use approval::{Review, chosen_endpoint};
pub use body::Body;
pub use credentials::{Credentials, Service, names};
pub use egress::{EgressPolicy, HostPattern};
pub use file_source::{FileSource, Files};
pub use resolved::Resolved;
pub use retry::{RetryPolicy, backoff};
pub use signatures::Signatures;

use crate::{
    bucket::BucketClient, file::HttpFile, http::Http, hub::Hub, network::Network, oci::Repositories,
};

/// An origin could else keep a resolve going for ever, a few bytes at a time.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(60 * 60);

/// The connections of one process to every origin. Clones share them, and their limits.
#[derive(Clone)]
pub struct Origins {
    network: Arc<Network>,
}

impl Origins {
    /// A connection that delivers almost nothing for `stall_timeout` is dropped.
    pub fn new(stall_timeout: Duration, egress: EgressPolicy) -> Self {
        Self {
            network: Arc::new(Network::new(stall_timeout, egress)),
        }
    }

    /// Reports each origin that throttles this process, with the length of the pause.
    pub fn throttling_events(&self) -> tokio::sync::broadcast::Receiver<(String, Duration)> {
        self.network.throttling_events.subscribe()
    }

    /// Pauses requests to an origin that has throttled another process. [`Self::throttling_events`]
    /// does not report this pause, so processes cannot pass it back and forth.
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

    /// Lists the source at its origin, and pins the files that the request selects.
    pub async fn resolve(&self, request: &Request, credentials: &Credentials) -> Result<Resolved> {
        self.resolve_with(request, credentials, Signatures::Skip)
            .await
    }

    /// Like [`Self::resolve`]. Signatures are read during its other requests, where that can be.
    pub async fn resolve_with(
        &self,
        request: &Request,
        credentials: &Credentials,
        signatures: Signatures,
    ) -> Result<Resolved> {
        request.source.check_not_redacted()?;

        let list = async {
            if request.unpack {
                self.list_archive(request, credentials, signatures).await
            } else {
                self.list(request, credentials, signatures).await
            }
        };
        let outcome = tokio::time::timeout(RESOLVE_TIMEOUT, list)
            .await
            .unwrap_or_else(|_| {
                let message = "listing it takes more than an hour, which is the limit; \
                           name a smaller part of it, or check the origin";
                Err(Error::new(Reason::OriginUnavailable, message))
            });
        let outcome = outcome.and_then(|resolved| resolved.pin.check_limits().map(|()| resolved));
        let mut resolved = outcome.map_err(|error| error.about(&request.source))?;

        let pin = &resolved.pin;
        let warnings = &mut resolved.warnings;
        if pin.archives().is_none() {
            warnings.extend(loading::check_names(&preview::sizes(pin)));
            warnings.extend(weights::lone_archive(pin));
        }
        warnings.extend(weights::duplicate_formats(pin));

        Ok(Resolved {
            warnings: Warning::condense(resolved.warnings),
            ..resolved
        })
    }

    /// Lists the source without the request's filters, since they apply to the archive's content.
    async fn list_archive(
        &self,
        request: &Request,
        credentials: &Credentials,
        signatures: Signatures,
    ) -> Result<Resolved> {
        let unfiltered = Request {
            selection: Selection::default(),
            ..request.clone()
        };
        let archive = self.list(&unfiltered, credentials, signatures).await?;

        let pin = archive.pin.unpacking(&request.selection)?;
        Ok(Resolved {
            request: Request {
                selection: request.selection.clone(),
                ..archive.request
            },
            pin,
            warnings: archive.warnings,
        })
    }

    async fn list(
        &self,
        request: &Request,
        credentials: &Credentials,
        signatures: Signatures,
    ) -> Result<Resolved> {
        let http = Http::new(&self.network, credentials)?;
        let with_signatures = async |resolved: Resolved| {
            let found = signatures
                .of(self.signatures(&resolved.pin, credentials))
                .await?;
            let pin = resolved.pin.with_evidence(found);
            Ok(Resolved { pin, ..resolved })
        };
        match &request.source {
            Source::Hub(source) => {
                let hub = Hub::new(&http, credentials.hub_endpoint()?, credentials)?;
                hub.resolve(source, request, signatures).await
            }
            Source::Http(url) => {
                with_signatures(web::resolve(&http, url, request, credentials).await?).await
            }
            Source::Bucket(source) => {
                bucket::resolve(http, source, request, credentials, signatures).await
            }
            Source::Image(source) => {
                with_signatures(oci::resolve(http, source, request, credentials).await?).await
            }
            Source::Push(_) | Source::Volume(_) => {
                let message =
                    "it has no origin to read; look it up on a node of its groups, or import it";
                Err(Error::new(Reason::AwaitingUpload, message))
            }
            Source::Foreign(_) => Err(Error::invalid("only a writer can fetch this; name one")),
        }
    }

    /// Checks the model's small files, such as its indexes, without downloading its weights.
    pub async fn preview(&self, pin: &Pin, credentials: &Credentials) -> Result<Vec<Warning>> {
        let files = self.files(pin, credentials)?;
        Ok(preview::check(pin, &files).await)
    }

    /// Returns a function that opens the pin's files. No request is sent until one is read.
    pub fn files(&self, pin: &Pin, credentials: &Credentials) -> Result<Files> {
        let http = Http::new(&self.network, credentials)?;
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
                    let source = HttpFile::new(&http, call.clone(), file, web::refusal);
                    Ok(Arc::new(source))
                })
            }
            Origin::RedactedHttp { .. } => {
                let message = "the control plane has not given this node the source's URL; \
                               check that it runs";
                return Err(Error::new(Reason::ControlPlaneUnavailable, message));
            }
            Origin::Bucket {
                bucket,
                url,
                region,
                folder,
            } => {
                let client = BucketClient::new(http, &bucket, &url, &region, credentials);
                Box::new(move |file| Ok(client.file(format!("{folder}{}", file.path), file)))
            }
            Origin::Writer { .. } => {
                let message = "a writer made it, and no peer that has it is in reach; \
                               see the other nodes' conditions";
                return Err(Error::new(Reason::OriginUnavailable, message));
            }
            Origin::Upload { .. } => {
                let message = "it has no origin, and no peer that has it is in reach; \
                               see the other nodes' conditions";
                return Err(Error::new(Reason::OriginUnavailable, message));
            }
            Origin::Image { url, .. } => {
                let repositories = Repositories::new(http, credentials);
                Box::new(move |file| {
                    let repository_url = file.repository.as_ref().unwrap_or(&url);
                    repositories.at(repository_url).file(file)
                })
            }
        })
    }
}
