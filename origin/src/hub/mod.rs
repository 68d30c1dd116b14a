//! The client side of the Hugging Face Hub's protocol.

mod endpoint;
mod listing;

use std::{collections::HashSet, sync::Arc};

use modelcache_manifest::{
    Check, Digest, HubSource, Origin, Pin, PinnedFile, Problem, Reason, Request, Result, is_commit, quoted, weights,
};
use reqwest::{
    Method, StatusCode,
    header::{AUTHORIZATION, HeaderMap},
};
use serde::{Deserialize, de::DeserializeOwned};
use url::Url;

use crate::{
    Credentials, Patience, RESOLVE_PATIENCE, Resolved,
    file::HttpFile,
    headers,
    http::{Call, Http, Reply, host, misbehaved},
    listing::{Listing, check_shards},
};

const MAX_PAGES: usize = 50_000;

pub struct Hub {
    http: Arc<Http>,
    endpoint: Url,
    authorization: Arc<HeaderMap>,
}

impl Hub {
    pub fn new(http: &Arc<Http>, endpoint: Url, credentials: &Credentials) -> Result<Self> {
        let authorization =
            Arc::new(credentials.hub_authorization(&endpoint)?.map(|it| (AUTHORIZATION, it)).into_iter().collect());
        Ok(Self { http: http.clone(), endpoint, authorization })
    }

    pub fn file(&self, repo: &str, commit: &str, file: &PinnedFile) -> HttpFile {
        HttpFile::new(&self.http, self.file_call(repo, commit, file.path.as_str()), file, file_refusal)
    }

    pub async fn resolve(&self, source: &HubSource, request: &Request) -> Result<Resolved> {
        let repo = &source.repo;
        let commit = self.commit(source).await?;
        let listing = self.list(source, &commit, request).await?;
        listing::check(&listing, source)?;
        let origin = Origin::Hub { endpoint: self.endpoint.clone(), repo: repo.clone(), commit: commit.clone() };
        let pin = Pin::new(origin, listing.chosen)?;

        let mut warnings =
            check_shards(&listing.listed, &self.http, |path| self.file_call(repo, &commit, path), refusal).await?;
        if let (Some(asked), [file]) = (request.sha256, pin.files()) {
            self.check_digest(self.file_call(repo, &commit, file.path.as_str()), file, asked).await?;
        }
        // A gated repository may list its files, so only a file proves access.
        if let Some(largest) = pin.files().iter().max_by_key(|file| file.size) {
            self.check_access(self.file_call(repo, &commit, largest.path.as_str())).await?;
        }
        warnings.extend(weights::duplicate_formats(&pin));
        Ok(Resolved { pin, warnings })
    }

    async fn commit(&self, source: &HubSource) -> Result<String> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
        }
        let ask = async |revision| self.json::<Info>(&self.api_call(&source.repo, "revision", revision)).await;
        match ask(&source.revision).await {
            Ok((_, Info { sha })) if !is_commit(&sha) => {
                Err(misbehaved(&self.endpoint, format!("gave {} as a commit", quoted(&sha))))
            }
            Ok((_, Info { sha })) if is_commit(&source.revision) && !sha.eq_ignore_ascii_case(&source.revision) => {
                Err(misbehaved(&self.endpoint, format!("answered with another commit, {sha}")))
            }
            Ok((_, Info { sha })) => Ok(sha.to_ascii_lowercase()),
            // Mirrors answer a bare 404 for a repository and for a revision alike.
            Err(Problem { reason: Reason::SourceNotFound, .. })
                if source.revision != "main" && ask("main").await.is_ok() =>
            {
                Err(no_revision())
            }
            Err(problem) => Err(problem),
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
            let Some(link) = headers::next_page(&headers) else { return Ok(listing) };
            call.url =
                call.url.join(link).ok().filter(|next| next.origin() == self.endpoint.origin()).ok_or_else(|| {
                    misbehaved(&self.endpoint, "continues its listing on another host, which is not followed")
                })?;
            if !visited.insert(call.url.clone()) || visited.len() > MAX_PAGES {
                return Err(misbehaved(&self.endpoint, "gives a listing that never ends"));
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
        let message = format!("{} should have SHA-256 {asked}, but the origin's has {actual}; check both", file.path);
        Err(Problem::new(Reason::DigestMismatch, message))
    }

    async fn check_access(&self, call: Call) -> Result<()> {
        let call = Call { method: Method::HEAD, ..call };
        let reply = Patience::new(RESOLVE_PATIENCE).retry(|| self.http.send(&call)).await?;
        // A CDN may refuse HEAD on a link that was signed for GET. The Hub has let us in by then.
        let is_hubs_answer = reply.url.origin() == self.endpoint.origin();
        match reply.response.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if is_hubs_answer => Err(refusal(&reply)),
            _ => Ok(()),
        }
    }

    async fn json<T: DeserializeOwned>(&self, call: &Call) -> Result<(HeaderMap, T)> {
        let (headers, content) = self.http.fetch(call, refusal).await?;
        let value = serde_json::from_slice(&content).map_err(|error| {
            let what = format!("does not answer as a Hub does ({})", quoted(&error.to_string()));
            Problem::new(Reason::OriginMisbehaved, format!("{} {what}; check HF_ENDPOINT", host(&self.endpoint)))
        })?;
        Ok((headers, value))
    }

    fn api_call(&self, repo: &str, view: &str, revision: &str) -> Call {
        self.call(["api", "models"].into_iter().chain(repo.split('/')).chain([view, revision]))
    }

    fn file_call(&self, repo: &str, commit: &str, path: &str) -> Call {
        self.call(repo.split('/').chain(["resolve", commit]).chain(path.split('/')))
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

fn no_revision() -> Problem {
    Problem::new(
        Reason::RevisionNotFound,
        "the repository has no such revision; name one of its branches, tags or commits",
    )
}

fn gated() -> Problem {
    let remedy = "accept its terms on its page, and set HF_TOKEN to a token of that account";
    Problem::new(Reason::AccessDenied, format!("the repository is gated, and we have no access; {remedy}"))
}

fn file_refusal(reply: &Reply) -> Problem {
    if reply.response.status() != StatusCode::NOT_FOUND {
        return refusal(reply);
    }
    let remedy = "exclude it, refresh the model, or check that HF_TOKEN may still read it";
    Problem::new(
        Reason::SourceNotFound,
        format!("{} has no such file, though it was listed; {remedy}", host(&reply.url)),
    )
}

fn refusal(reply: &Reply) -> Problem {
    let (status, host) = (reply.response.status(), host(&reply.url));
    let missing = |what: &str| Problem::new(Reason::SourceNotFound, format!("{host} has no such {what}"));
    match (headers::text(reply.response.headers(), "x-error-code"), status.as_u16()) {
        (Some("GatedRepo"), _) => gated(),
        (Some("RevisionNotFound"), _) => no_revision(),
        (Some("RepoNotFound"), _) | (_, 404) => {
            missing("repository, or it is private; check the name, and set HF_TOKEN if it is private")
        }
        (_, 401 | 403) => Problem::new(
            Reason::AccessDenied,
            format!(
                "{host} refuses access ({status}): the repository is missing or private, or the token is wrong; \
                 check the name, and set HF_TOKEN to a token that may read it"
            ),
        ),
        _ => misbehaved(&reply.url, format!("answered {status}")),
    }
}
