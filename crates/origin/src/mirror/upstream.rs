//! Sends a mirror's requests to the Hub.
//!
//! It has connections and limiters of its own, and one limiter for each token. So a caller that is
//! throttled holds up neither another caller nor a model's download.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Digest, Error, FetchKey, PinnedFile, Reason, Result, quoted};
use reqwest::Method;
use url::Url;

use super::{Answer, Entry, Query, Refusal, Repo, RepoInfo, RepoKind, Subject, Tree};
use crate::{
    Credentials, FileSource, Origins, RetryPolicy,
    credentials::names::{HF_ENDPOINT, HF_TOKEN},
    failure::{host, misbehaved},
    headers,
    http::{Call, Http, Reply},
    hub::Hub,
    listing::{Pages, next_page_url},
    network::Network,
    retry::RETRY_RESOLVE_FOR,
};

const MAX_PAGE_BYTES: u64 = 16 << 20;
/// It allows about 120,000 files with ordinary names.
const MAX_TREE_BYTES: usize = 48 << 20;
/// A query waits out a pause up to this long. After a longer one, it fails at once.
const MAX_PAUSE: Duration = Duration::from_secs(5);
const MAX_THROTTLED_ATTEMPTS: u32 = 3;
const QUERY_TIMEOUT: Duration = Duration::from_secs(600);

/// A caller's token. It implements neither `Debug` nor `Serialize`.
#[derive(Clone)]
pub struct HubToken(Arc<str>);

impl HubToken {
    pub fn new(token: &str) -> Self {
        Self(token.into())
    }

    pub(super) fn fingerprint(&self) -> Digest {
        Digest::of(&*self.0)
    }
}

#[derive(Clone)]
pub struct Upstream {
    network: Arc<Network>,
    endpoint: Url,
}

/// The requests of one query.
struct Session {
    http: Arc<Http>,
    hub: Hub,
}

/// A successful response, or the Hub's refusal.
type Outcome<T> = std::result::Result<T, Refusal>;

struct Page {
    json: String,
    next: Option<String>,
}

impl Origins {
    /// `endpoint` is the value of `HF_ENDPOINT`. A password in it is dropped, since it would give
    /// every caller that account's access.
    pub fn mirror_of(&self, endpoint: Option<String>) -> Result<Upstream> {
        let given = Credentials::new(endpoint.map(|endpoint| (HF_ENDPOINT.into(), endpoint)));
        Ok(Upstream {
            network: Arc::new(self.network.with_same_settings()),
            endpoint: given.hub_endpoint()?,
        })
    }
}

impl Upstream {
    pub fn endpoint(&self) -> &Url {
        &self.endpoint
    }

    /// The key that the same file has in any model from this Hub.
    pub fn fetch_key(&self, file: &PinnedFile) -> FetchKey {
        FetchKey::of_hub_file(&self.endpoint, file)
    }

    /// The name under which the answer without a token is stored. It differs between Hubs.
    pub fn name_of(&self, query: &Query) -> Digest {
        Digest::of_fields([self.endpoint.as_str().as_bytes(), &query.id(None).0])
    }

    pub fn file(
        &self,
        repo: &Repo,
        commit: &str,
        file: &PinnedFile,
        token: Option<&HubToken>,
    ) -> Result<Arc<dyn FileSource>> {
        let hub = self.session(token)?.hub;
        Ok(Arc::new(hub.file(&repo.to_string(), commit, file)))
    }

    /// How much longer the Hub throttles the holder of `token`.
    pub fn paused_for(&self, token: Option<&HubToken>) -> Duration {
        self.network.limiter(self.limiter_name(token)).paused_for()
    }

    /// Pauses the requests without a token, since the Hub has throttled those of another process.
    pub fn pause(&self, time: Duration) {
        self.network.limiter(self.limiter_name(None)).pause(time);
    }

    fn limiter_name(&self, token: Option<&HubToken>) -> String {
        host(&self.endpoint) + &scope_of(token)
    }

    fn session(&self, token: Option<&HubToken>) -> Result<Session> {
        let endpoint = (HF_ENDPOINT.into(), self.endpoint.to_string());
        let secret = token.map(|token| (HF_TOKEN.into(), token.0.to_string()));
        let credentials = Credentials::new([endpoint].into_iter().chain(secret));
        let http = Http::with_limiter_scope(&self.network, &credentials, scope_of(token))?;
        let hub = Hub::new(&http, self.endpoint.clone(), &credentials)?;
        Ok(Session { http, hub })
    }

    /// A refusal is an answer. It is an error if the Hub gives none.
    pub async fn ask(&self, query: &Query, token: Option<&HubToken>) -> Result<Answer> {
        let answering = self.answer(query, token);
        let Ok(outcome) = tokio::time::timeout(QUERY_TIMEOUT, answering).await else {
            let message = "the Hub has not answered within 10 minutes; try again";
            return Err(Error::new(Reason::OriginUnavailable, message));
        };
        Ok(outcome?.unwrap_or_else(Answer::Refused))
    }

    async fn answer(&self, query: &Query, token: Option<&HubToken>) -> Result<Outcome<Answer>> {
        let session = self.session(token)?;
        let call = session.call_for(query);
        match &query.subject {
            Subject::Access { .. } => self.retry(token, || session.check_access(&call)).await,
            Subject::Tree { .. } => self.list(&session, call, token).await,
            Subject::Info { .. } | Subject::Refs { .. } | Subject::Visibility => {
                match self.retry(token, || session.page(&call)).await? {
                    Ok(page) => self.parse(query, &page.json).map(Ok),
                    Err(refusal) => Ok(Err(refusal)),
                }
            }
        }
    }

    fn parse(&self, query: &Query, json: &str) -> Result<Answer> {
        match &query.subject {
            Subject::Info { options, .. } if options.is_empty() => RepoInfo::parse(json)
                .map(Answer::Info)
                .ok_or_else(|| self.is_no_hub("its description has no commit")),
            _ => Ok(Answer::Text(json.into())),
        }
    }

    async fn list(
        &self,
        session: &Session,
        mut call: Call,
        token: Option<&HubToken>,
    ) -> Result<Outcome<Answer>> {
        let too_large = || {
            let message = "the listing is larger than 48 MiB, which is the limit; ask for single \
                           files or folders";
            Error::new(Reason::TooManyFiles, message)
        };
        let mut entries = Vec::new();
        let mut bytes = 0;
        let mut charge = session.http.memory.charge();
        let mut pages = Pages::default();
        loop {
            let page = match self.retry(token, || session.page(&call)).await? {
                Ok(page) => page,
                Err(refusal) => return Ok(Err(refusal)),
            };
            let listed: Vec<Entry> = serde_json::from_str(&page.json)
                .map_err(|error| self.is_no_hub(&quoted(&error.to_string())))?;
            let page_bytes = listed.iter().map(Entry::bytes).sum();
            bytes += page_bytes;
            if bytes > MAX_TREE_BYTES {
                return Err(too_large());
            }
            charge.add(page_bytes)?;
            entries.extend(listed);

            let Some(next) = page.next else {
                let tree = Tree::new(entries, MAX_TREE_BYTES).ok_or_else(too_large)?;
                return Ok(Ok(Answer::Tree(Arc::new(tree))));
            };
            call.url = next_page_url(&self.endpoint, &call.url, &next)
                .filter(|url| pages.follow(url.as_str()))
                .ok_or_else(|| misbehaved(&self.endpoint, "gives a listing that never ends"))?;
        }
    }

    /// Retries briefly, since a caller waits and an old answer may do.
    async fn retry<T, F>(&self, token: Option<&HubToken>, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let policy = RetryPolicy::new(RETRY_RESOLVE_FOR);
        let mut failures = 0;
        loop {
            let pause = self.paused_for(token);
            if pause > MAX_PAUSE {
                let message = format!(
                    "{} limits our rate; try again in {} s",
                    host(&self.endpoint),
                    pause.as_secs()
                );
                return Err(Error::new(Reason::RateLimited, message));
            }
            let error = match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
            failures += 1;
            if error.reason == Reason::RateLimited && failures >= MAX_THROTTLED_ATTEMPTS {
                return Err(error);
            }
            policy.after(error, failures).await?;
        }
    }

    fn is_no_hub(&self, cause: &str) -> Error {
        let message = format!(
            "{} does not answer as a Hub does ({cause}); check the daemon's HF_ENDPOINT",
            host(&self.endpoint)
        );
        Error::new(Reason::OriginMisbehaved, message)
    }
}

fn scope_of(token: Option<&HubToken>) -> String {
    token.map_or(String::new(), |token| format!(" {}", token.fingerprint()))
}

impl Session {
    fn call_for(&self, query: &Query) -> Call {
        let kind = match query.repo.kind {
            RepoKind::Model => "models",
            RepoKind::Dataset => "datasets",
        };
        let name = query.repo.name.to_string();
        let api_call = |rest: &[&str], parameters: &[(String, String)]| {
            let start = ["api", kind].into_iter().chain(name.split('/'));
            let mut call = self.hub.call(start.chain(rest.iter().copied()));
            if !parameters.is_empty() {
                call.url.query_pairs_mut().extend_pairs(parameters);
            }
            call
        };
        let flag = |name: &str, value: &str, is_set: bool| {
            Vec::from_iter(is_set.then(|| (name.to_owned(), value.to_owned())))
        };

        match &query.subject {
            Subject::Info { revision, options } => api_call(&["revision", revision], options),
            Subject::Visibility => api_call(&[], &[]),
            Subject::Refs { pull_requests } => {
                api_call(&["refs"], &flag("include_prs", "1", *pull_requests))
            }
            Subject::Tree {
                commit,
                folder,
                recursive,
            } => {
                let mut rest = vec!["tree", commit];
                rest.extend(folder.split_terminator('/'));
                api_call(&rest, &flag("recursive", "true", *recursive))
            }
            Subject::Access { commit, path } => Call {
                method: Method::HEAD,
                stops_at_download_link: true,
                ..self.hub.file_call(&query.repo.to_string(), commit, path)
            },
        }
    }

    async fn page(&self, call: &Call) -> Result<Outcome<Page>> {
        let mut reply = self.http.send(call).await?;
        if !reply.response.status().is_success() {
            return refusal_in(&reply).map(Err);
        }
        let next = headers::next_page(reply.response.headers()).map(String::from);
        let mut charge = self.http.memory.charge();
        let content = reply
            .read(MAX_PAGE_BYTES + 1, self.http.stall_timeout(), &mut charge)
            .await?;
        if content.len() as u64 > MAX_PAGE_BYTES {
            return Err(misbehaved(&call.url, "sent an answer of more than 16 MiB"));
        }
        let json = String::from_utf8(content)
            .map_err(|_| misbehaved(&call.url, "sent an answer that is no text"))?;
        Ok(Ok(Page { json, next }))
    }

    async fn check_access(&self, call: &Call) -> Result<Outcome<Answer>> {
        let reply = self.http.send(call).await?;
        let status = reply.response.status();
        // A redirect to a login page has none of these.
        let describes_a_file = ["x-linked-etag", "x-repo-commit", "etag"]
            .iter()
            .any(|name| reply.response.headers().contains_key(*name));
        if (status.is_success() || status.is_redirection()) && describes_a_file {
            return Ok(Ok(Answer::Granted));
        }
        refusal_in(&reply).map(Err)
    }
}

fn refusal_in(reply: &Reply) -> Result<Refusal> {
    let status = reply.response.status();
    if !status.is_client_error() {
        return Err(reply.unexpected());
    }
    Ok(Refusal {
        status: status.as_u16(),
        code: reply.explanation.code.clone(),
        message: reply.explanation.message.clone(),
    })
}
