//! The client side of the Hugging Face Hub's protocol.

mod endpoint;
mod listing;
mod refusal;

use std::{collections::HashSet, sync::Arc};

use modelcache_manifest::{
    Check, Digest, Error, HubSource, Origin, Pin, PinnedFile, Reason, Request, Result, Source,
    is_commit, quoted,
};
use reqwest::{
    Method, StatusCode,
    header::{AUTHORIZATION, HeaderMap},
};
use serde::{Deserialize, de::DeserializeOwned};
use url::Url;

use self::refusal::{file_refusal, no_revision, refusal};
use crate::{
    Credentials, RETRY_RESOLVE_FOR, Resolved, RetryPolicy, download_link,
    file::HttpFile,
    headers,
    http::{Call, Http, host, misbehaved},
    listing::{Listing, check_shards},
    signer::{RenewedHeaders, Signer},
};

const MAX_PAGES: usize = 50_000;

pub struct Hub {
    http: Arc<Http>,
    endpoint: Url,
    authorization: Arc<dyn Signer>,
    fingerprint: Digest,
}

impl Hub {
    pub fn new(http: &Arc<Http>, endpoint: Url, credentials: &Credentials) -> Result<Self> {
        let recipient = endpoint.clone();
        let authorization = RenewedHeaders::new(credentials, move |credentials: &Credentials| {
            Ok(credentials
                .hub_authorization(&recipient)?
                .map(|value| (AUTHORIZATION, value))
                .into_iter()
                .collect())
        })?;
        let fingerprint = credentials.fingerprint();
        Ok(Self {
            http: http.clone(),
            endpoint,
            authorization: Arc::new(authorization),
            fingerprint,
        })
    }

    pub fn file(&self, repo: &str, commit: &str, file: &PinnedFile) -> HttpFile {
        let call = self.file_call(repo, commit, file.path.as_str());
        let link = self.http.network.take_link(self.link_key(&call));
        HttpFile::new(&self.http, call, file, file_refusal).on_hub(link)
    }

    fn link_key(&self, call: &Call) -> Digest {
        Digest::of_fields([call.url.as_str(), &self.fingerprint.to_string()])
    }

    pub async fn resolve(&self, source: &HubSource, request: &Request) -> Result<Resolved> {
        let error = match self.resolve_as(source, request).await {
            Err(error) if error.reason == Reason::RevisionNotFound => no_revision(&source.revision),
            outcome => return outcome,
        };
        let Some(other) = source.other_reading() else {
            return Err(error);
        };
        let written_as = Some(request.source.to_string());
        let request = Request {
            source: Source::Hub(other.clone()),
            written_as,
            ..request.clone()
        };
        match self.resolve_as(&other, &request).await {
            Err(second) if second.reason == Reason::RevisionNotFound => Err(error),
            // A mistyped revision is likelier than a mistyped file with an @ in its name.
            Err(second) if second.reason == Reason::NoFilesSelected && source.subpath.is_some() => {
                Err(error)
            }
            outcome => outcome,
        }
    }

    async fn resolve_as(&self, source: &HubSource, request: &Request) -> Result<Resolved> {
        let repo = &source.repo;
        let commit = self.commit(source).await?;
        let listing = self.list(source, &commit, request).await?;
        listing::check(&listing, source)?;
        let warnings = listing.warnings();
        let origin = Origin::Hub {
            endpoint: self.endpoint.clone(),
            repo: repo.clone(),
            commit: commit.clone(),
        };
        let pin = Pin::new(origin, listing.chosen)?;

        check_shards(
            &listing.listed,
            &self.http,
            |path| Some(self.file_call(repo, &commit, path)),
            refusal,
        )
        .await?;
        if let (Some(asked), [file]) = (request.sha256, pin.files()) {
            self.check_digest(
                self.file_call(repo, &commit, file.path.as_str()),
                file,
                asked,
            )
            .await?;
        }
        // A gated repository may list its files, so only a file proves access.
        if let Some(largest) = pin.files().iter().max_by_key(|file| file.size) {
            self.check_access(self.file_call(repo, &commit, largest.path.as_str()))
                .await?;
        }
        Ok(Resolved {
            request: request.clone(),
            pin,
            warnings,
        })
    }

    async fn commit(&self, source: &HubSource) -> Result<String> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        let ask = async |revision| {
            self.json::<Info>(&self.api_call(&source.repo, "revision", revision))
                .await
        };
        match ask(&source.revision).await {
            Ok((_, Info { sha })) if !is_commit(&sha) => Err(misbehaved(
                &self.endpoint,
                format!("gave {} as a commit", quoted(&sha)),
            )),
            Ok((_, Info { sha }))
                if is_commit(&source.revision) && !sha.eq_ignore_ascii_case(&source.revision) =>
            {
                Err(misbehaved(
                    &self.endpoint,
                    format!("answered with another commit, {sha}"),
                ))
            }
            Ok((_, Info { sha })) => Ok(sha.to_ascii_lowercase()),
            // Mirrors answer a bare 404 for a repository and for a revision alike.
            Err(Error {
                reason: Reason::SourceNotFound,
                ..
            }) if source.revision != "main" && ask("main").await.is_ok() => {
                Err(no_revision(&source.revision))
            }
            Err(error) => Err(error),
        }
    }

    async fn list<'a>(
        &self,
        source: &HubSource,
        commit: &str,
        request: &'a Request,
    ) -> Result<Listing<'a, PinnedFile>> {
        let mut call = self.api_call(&source.repo, "tree", commit);
        call.url.set_query(Some("recursive=true"));
        let mut listing = Listing::new(request);
        let mut visited = HashSet::new();
        loop {
            let (headers, entries) = self.json::<Vec<_>>(&call).await?;
            listing::add(&mut listing, source, &entries)?;
            let Some(link) = headers::next_page(&headers) else {
                return Ok(listing);
            };
            let unusable = || {
                misbehaved(
                    &self.endpoint,
                    "continues its listing at a link that names no page",
                )
            };
            call.url = listing::next_page(&self.endpoint, &call.url, link).ok_or_else(unusable)?;
            if !visited.insert(call.url.clone()) || visited.len() > MAX_PAGES {
                return Err(misbehaved(
                    &self.endpoint,
                    "gives a listing that never ends",
                ));
            }
        }
    }

    /// The user's digest never enters the pin: that would let a known digest stand in for access to the content.
    async fn check_digest(&self, call: Call, file: &PinnedFile, asked: Digest) -> Result<()> {
        let actual = match file.check {
            Check::Sha256(listed) => listed,
            _ => Digest::of(self.http.fetch(&call, refusal).await?.1),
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

    async fn check_access(&self, call: Call) -> Result<()> {
        let ask = || download_link::look_up(&self.http, &call, Method::HEAD);
        let reply = RetryPolicy::new(RETRY_RESOLVE_FOR).retry(ask).await?;
        if let Some(link) = download_link::link_in(&reply) {
            self.http.network.keep_link(self.link_key(&call), link);
        }
        // A CDN may refuse HEAD on a link that was signed for GET. The Hub has let us in by then.
        let is_hubs_answer = reply.url.origin() == self.endpoint.origin();
        match reply.response.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if is_hubs_answer => {
                Err(refusal(&reply))
            }
            _ => Ok(()),
        }
    }

    async fn json<T: DeserializeOwned>(&self, call: &Call) -> Result<(HeaderMap, T)> {
        let (headers, content) = self.http.fetch(call, refusal).await?;
        let value = serde_json::from_slice(&content).map_err(|error| {
            let what = format!(
                "does not answer as a Hub does ({})",
                quoted(&error.to_string())
            );
            Error::new(
                Reason::OriginMisbehaved,
                format!("{} {what}; check HF_ENDPOINT", host(&self.endpoint)),
            )
            .concerning_credentials()
        })?;
        Ok((headers, value))
    }

    fn api_call(&self, repo: &str, view: &str, revision: &str) -> Call {
        self.call(
            ["api", "models"]
                .into_iter()
                .chain(repo.split('/'))
                .chain([view, revision]),
        )
    }

    fn file_call(&self, repo: &str, commit: &str, path: &str) -> Call {
        self.call(
            repo.split('/')
                .chain(["resolve", commit])
                .chain(path.split('/')),
        )
    }

    /// Each segment is escaped, so no name can change the shape of the URL.
    fn call<'a>(&self, segments: impl Iterator<Item = &'a str>) -> Call {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        Call::get(url).signed_by(self.authorization.clone())
    }
}
