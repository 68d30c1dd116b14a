//! The client side of the Hugging Face Hub's protocol.
//!
//! A resolve turns the revision into a commit, lists the commit's tree page by page, and then
//! checks that a file can be read. Only signatures are read beside that check. The module has no
//! state of its own: the download link from the access check is kept in `Network`.
//!
//! `endpoint` decides which Hub is called and whether it gets the token, `listing` parses the tree,
//! and `refusal` explains the Hub's errors.

mod endpoint;
pub mod listing;
mod refusal;

use std::sync::Arc;

use modelcache_manifest::{
    Check, Digest, Error, HubSource, Origin, Pin, PinnedFile, Reason, Request, Result, Source,
    is_commit, quoted,
};
use reqwest::{
    Method,
    header::{AUTHORIZATION, HeaderMap},
};
use serde::{Deserialize, de::DeserializeOwned};
use url::Url;

pub use self::refusal::refusal;
use self::refusal::{file_refusal, revision_not_found};
use crate::{
    Credentials, Resolved, RetryPolicy, download_link,
    failure::{host, misbehaved},
    file::HttpFile,
    headers,
    http::{Call, Expected, Fetched, Http, Reply},
    listing::{Listing, NAMES_PER_TURN, Pages, check_shards, next_page_url},
    retry::RETRY_RESOLVE_FOR,
    signatures::{Signatures, beside_files},
    signer::{HeaderSigner, Signer},
};

pub struct Hub {
    http: Arc<Http>,
    endpoint: Url,
    signer: Arc<dyn Signer>,
    credentials_fingerprint: Digest,
}

impl Hub {
    pub fn new(http: &Arc<Http>, endpoint: Url, credentials: &Credentials) -> Result<Self> {
        let recipient = endpoint.clone();
        let signer = HeaderSigner::new(credentials, move |credentials: &Credentials| {
            let mut headers = HeaderMap::new();
            if let Some(value) = credentials.hub_authorization(&recipient)? {
                headers.insert(AUTHORIZATION, value);
            }
            Ok(headers)
        })?;
        Ok(Self {
            http: http.clone(),
            endpoint,
            signer: Arc::new(signer),
            credentials_fingerprint: credentials.fingerprint(),
        })
    }

    pub fn file(&self, repo: &str, commit: &str, file: &PinnedFile) -> HttpFile {
        let call = self.file_call(repo, commit, file.path.as_str());
        let key = self.download_link_key(&call);
        let known_download_link = self.http.network.take_download_link(key);
        HttpFile::new(&self.http, call, file, file_refusal).on_hub(known_download_link)
    }

    fn download_link_key(&self, call: &Call) -> Digest {
        Digest::of_fields([call.url.as_str(), &self.credentials_fingerprint.to_string()])
    }

    /// Resolves the source. If its revision does not exist and its URI is ambiguous, the URI's
    /// other reading is tried.
    pub async fn resolve(
        &self,
        source: &HubSource,
        request: &Request,
        signatures: Signatures,
    ) -> Result<Resolved> {
        let error = match self.resolve_as(source, request, signatures).await {
            Err(error) if error.reason == Reason::RevisionNotFound => {
                revision_not_found(&source.revision)
            }
            outcome => return outcome,
        };
        let Some(other) = source.alternative_parse() else {
            return Err(error);
        };

        let request = Request {
            source: Source::Hub(other.clone()),
            written_as: Some(request.source.to_string()),
            ..request.clone()
        };
        match self.resolve_as(&other, &request, signatures).await {
            Err(second) if second.reason == Reason::RevisionNotFound => Err(error),
            // The first error is reported, since a mistyped revision is likelier than a mistyped
            // file with an @ in its name.
            Err(second) if second.reason == Reason::NoFilesSelected && source.subpath.is_some() => {
                Err(error)
            }
            outcome => outcome,
        }
    }

    async fn resolve_as(
        &self,
        source: &HubSource,
        request: &Request,
        signatures: Signatures,
    ) -> Result<Resolved> {
        let repo = &source.repo;
        let commit = self.resolve_commit(source).await?;
        let listing = self.list(source, &commit, request).await?;
        listing::check_selection(&listing, source)?;

        let warnings = listing.warnings();
        let origin = Origin::Hub {
            endpoint: self.endpoint.clone(),
            repo: repo.clone(),
            commit: commit.clone(),
        };
        let pin = Pin::new(origin, listing.selected)?;

        let call_for = |path: &str| Some(self.file_call(repo, &commit, path));
        check_shards(&listing.listed, &self.http, call_for, refusal).await?;
        if let (Some(asked), [file]) = (request.sha256, pin.files()) {
            let call = self.file_call(repo, &commit, file.path.as_str());
            self.check_digest(call, file, asked).await?;
        }
        // A gated repository may list its files, so only a request for a file proves access.
        let largest = pin.files().iter().max_by_key(|file| file.size);
        let largest = largest.expect("the selection is not empty");
        let checking = self.check_access(self.file_call(repo, &commit, largest.path.as_str()));
        let paths = Vec::from_iter(pin.files().iter().map(|file| &file.path));
        let call_for = |name: &str| Ok(self.file_call(repo, &commit, name));
        let reading = signatures.of(beside_files(&self.http, &paths, call_for, refusal));
        let ((), evidence) = futures::try_join!(checking, reading)?;

        Ok(Resolved {
            request: request.clone(),
            pin: pin.with_evidence(evidence),
            warnings,
        })
    }

    /// The commit that the source's revision names, in lower case.
    async fn resolve_commit(&self, source: &HubSource) -> Result<String> {
        let repo = &source.repo;
        let revision = &source.revision;
        let commit = match self.fetch_commit(repo, revision).await {
            Ok(commit) => commit,
            Err(error) => {
                // Mirrors answer a bare 404 for a missing repository and a missing revision alike.
                // If `main` exists, it is the revision that is missing.
                let lacks_revision = error.reason == Reason::SourceNotFound
                    && revision != "main"
                    && self.fetch_commit(repo, "main").await.is_ok();
                if lacks_revision {
                    return Err(revision_not_found(revision));
                }
                return Err(error);
            }
        };

        if !is_commit(&commit) {
            let what = format!("gave {} as a commit", quoted(&commit));
            return Err(misbehaved(&self.endpoint, what));
        }
        if is_commit(revision) && !commit.eq_ignore_ascii_case(revision) {
            let what = format!("answered with another commit, {commit}");
            return Err(misbehaved(&self.endpoint, what));
        }
        Ok(commit.to_ascii_lowercase())
    }

    async fn fetch_commit(&self, repo: &str, revision: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }

        let call = self.api_call(repo, "revision", revision);
        let (_, info) = self.fetch_json::<Info>(&call).await?;
        Ok(info.sha)
    }

    async fn list<'a>(
        &self,
        source: &HubSource,
        commit: &str,
        request: &'a Request,
    ) -> Result<Listing<'a, PinnedFile>> {
        let mut call = self.api_call(&source.repo, "tree", commit);
        call.url.set_query(Some("recursive=true"));

        let mut listing = Listing::new(request, &self.http);
        let mut pages = Pages::default();
        loop {
            let (headers, entries) = self.fetch_json::<Vec<listing::Entry>>(&call).await?;
            for entries in entries.chunks(NAMES_PER_TURN) {
                listing::add_entries(&mut listing, source, entries)?;
                tokio::task::yield_now().await;
            }

            let Some(next_page) = headers::next_page(&headers) else {
                return Ok(listing);
            };
            let Some(url) = next_page_url(&self.endpoint, &call.url, next_page) else {
                let what = "continues its listing at a link that names no page";
                return Err(misbehaved(&self.endpoint, what));
            };
            if !pages.follow(url.as_str()) {
                let what = "gives a listing that never ends";
                return Err(misbehaved(&self.endpoint, what));
            }
            call.url = url;
        }
    }

    /// Compares the user's digest with the origin's. The user's never enters the pin, since knowing
    /// a digest would then be enough to get the content.
    async fn check_digest(&self, call: Call, file: &PinnedFile, asked: Digest) -> Result<()> {
        let actual = match file.check {
            Check::Sha256(listed) => listed,
            _ => Digest::of(
                self.http
                    .fetch(&call, Expected::File, refusal)
                    .await?
                    .content,
            ),
        };
        if actual == asked {
            return Ok(());
        }

        let message = format!(
            "{} should have SHA-256 {asked}, but the origin's has {actual}; check both",
            file.path
        );
        Err(Error::new(Reason::DigestMismatch, message))
    }

    /// Checks that the credentials can read a file, and keeps its download link for the download.
    async fn check_access(&self, call: Call) -> Result<()> {
        // Only the Hub's own refusal counts. A CDN may refuse HEAD on a download link that was
        // signed for GET, but by then the Hub has granted access.
        let is_refusal = |reply: &Reply| {
            reply.url.origin() == self.endpoint.origin()
                && reply.response.status().is_client_error()
        };
        let look_up = async |method: Method| {
            let attempt = || download_link::look_up(&self.http, &call, method.clone());
            RetryPolicy::new(RETRY_RESOLVE_FOR).retry(attempt).await
        };
        let mut reply = look_up(Method::HEAD).await?;
        // Apart from these two, a refusal may be of the method alone.
        if is_refusal(&reply) && !matches!(reply.response.status().as_u16(), 401 | 403) {
            drop(reply);
            reply = look_up(Method::GET).await?;
        }
        if is_refusal(&reply) {
            return Err(file_refusal(&reply));
        }

        if let Some(url) = download_link::found_in(&reply) {
            let key = self.download_link_key(&call);
            self.http.network.keep_download_link(key, url);
        }
        Ok(())
    }

    async fn fetch_json<T: DeserializeOwned>(&self, call: &Call) -> Result<(HeaderMap, T)> {
        let Fetched {
            headers, content, ..
        } = self.http.fetch(call, Expected::Page, refusal).await?;
        let value = serde_json::from_slice(&content).map_err(|error| {
            let what = format!(
                "does not answer as a Hub does ({})",
                quoted(&error.to_string())
            );
            let message = format!("{} {what}; check HF_ENDPOINT", host(&self.endpoint));
            Error::new(Reason::OriginMisbehaved, message).concerning_credentials()
        })?;
        Ok((headers, value))
    }

    fn api_call(&self, repo: &str, view: &str, revision: &str) -> Call {
        let segments = ["api", "models"]
            .into_iter()
            .chain(repo.split('/'))
            .chain([view, revision]);
        self.call(segments)
    }

    pub fn file_call(&self, repo: &str, commit: &str, path: &str) -> Call {
        let segments = repo
            .split('/')
            .chain(["resolve", commit])
            .chain(path.split('/'));
        self.call(segments)
    }

    /// A GET of a path below the endpoint. Each segment is escaped, so that no name can change the
    /// structure of the URL.
    pub fn call<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Call {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        Call::get(url).signed_by(self.signer.clone())
    }
}
