//! Finds out what the Hub has, and whether a caller may read it.
//!
//! Every repository is first asked about with no token, since `anonymous` shares those answers with
//! the cluster. A caller's token is used only if that does not settle it, and the answer then
//! serves only that token on this node.

mod anonymous;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::http::StatusCode;
use modelcache_manifest::{Error, Reason, RelPath};
use modelcache_origin::mirror::{
    Answer, Dated, Entry, HubToken, Memo, Query, Repo, RepoInfo, Subject, Terms, Tree,
};

use self::anonymous::Anonymous;
use super::{
    Caller, HubSettings,
    api::{Failure, MAIN, REPO_NOT_FOUND, REVISION_NOT_FOUND},
    metrics::HubMetrics,
    rates::RateLimit,
};
use crate::{
    cache::Cache,
    control::{client::ControlClient, status::ControlStatus},
};

const PATIENCE: Duration = Duration::from_secs(3);
/// It is longer, since the old answer may be about a token that has been revoked.
const PATIENCE_WITH_TOKEN: Duration = Duration::from_secs(10);

pub struct Metadata {
    settings: HubSettings,
    anonymous: Arc<Anonymous>,
    by_token: Memo,
    new_questions: RateLimit,
    metrics: HubMetrics,
}

/// A commit that the Hub has shown to a caller.
pub struct HubRevision {
    pub repo: Repo,
    pub info: RepoInfo,
    /// The token with which to ask more about it.
    viewer: Option<HubToken>,
}

/// How an answer may be used.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Plain,
    /// It cannot change, as the listing of a public commit.
    Lasting,
    /// The caller has a fallback, and so does not wait long.
    Optional,
}

impl Metadata {
    pub fn new(
        settings: HubSettings,
        cache: Cache,
        control: ControlClient,
        status: Arc<ControlStatus>,
    ) -> Self {
        Self {
            metrics: cache.metrics.hub.clone(),
            anonymous: Arc::new(Anonymous::new(
                settings.upstream.clone(),
                cache,
                control,
                status,
            )),
            by_token: Memo::default(),
            new_questions: RateLimit::of_new_questions(),
            settings,
        }
    }

    pub async fn open(
        &self,
        caller: &Caller,
        repo: &Repo,
        revision: &str,
        has_fallback: bool,
    ) -> Result<HubRevision, Failure> {
        let usage = if has_fallback {
            Use::Optional
        } else {
            Use::Plain
        };
        let mut failure = match self.open_as_asked(caller, repo, revision, usage).await {
            Ok(opened) => return Ok(opened),
            Err(failure) => failure,
        };
        // Some mirrors do not say what is missing. If `main` exists, it is the revision.
        if failure.status == StatusCode::NOT_FOUND && failure.code.is_empty() {
            let has_main =
                revision != MAIN && self.open_as_asked(caller, repo, MAIN, usage).await.is_ok();
            failure.code = if has_main {
                REVISION_NOT_FOUND
            } else {
                REPO_NOT_FOUND
            }
            .into();
        }
        Err(failure)
    }

    async fn open_as_asked(
        &self,
        caller: &Caller,
        repo: &Repo,
        revision: &str,
        usage: Use,
    ) -> Result<HubRevision, Failure> {
        let query = repo.info(revision);
        let info_for = async |token| match &*self.ask(caller, token, &query, usage).await? {
            Answer::Info(info) => Ok(info.clone()),
            other => Err(failure_in(other)),
        };
        let (info, viewer) = match (info_for(None).await, &caller.token) {
            (Ok(info), _) if info.is_public => (info, None),
            (Ok(info), token) => (info, token.clone()),
            (Err(anonymous), Some(token)) if anonymous.code != REVISION_NOT_FOUND => {
                match info_for(Some(token)).await {
                    Ok(info) => (info, Some(token.clone())),
                    // The Hub is known to hide the repository, so no fallback may show it.
                    Err(mut failure) => {
                        failure.is_unanswered &= anonymous.is_unanswered;
                        return Err(failure);
                    }
                }
            }
            (Err(failure), _) => return Err(failure),
        };
        Ok(HubRevision {
            repo: repo.clone(),
            info,
            viewer,
        })
    }

    /// Fails unless the Hub would give the caller this file.
    pub async fn check_access(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        path: &RelPath,
    ) -> Result<(), Failure> {
        if hub.info.is_public {
            return Ok(());
        }
        let query = hub.repo.query(Subject::Access {
            commit: hub.info.commit.clone(),
            path: path.to_string(),
        });
        match &*self
            .ask(caller, caller.token.as_ref(), &query, Use::Plain)
            .await?
        {
            Answer::Granted => Ok(()),
            other => Err(failure_in(other)),
        }
    }

    pub async fn text(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        subject: Subject,
    ) -> Result<Arc<str>, Failure> {
        let query = hub.repo.query(subject);
        match &*self.ask_about(caller, hub, &query, Use::Plain).await? {
            Answer::Text(json) => Ok(json.clone()),
            other => Err(failure_in(other)),
        }
    }

    /// Returns `None` if the query's folder does not exist.
    pub async fn tree(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        query: &Query,
    ) -> Result<Option<Arc<Tree>>, Failure> {
        let usage = if hub.info.is_public {
            Use::Lasting
        } else {
            Use::Plain
        };
        let is_of_a_folder =
            matches!(&query.subject, Subject::Tree { folder, .. } if !folder.is_empty());
        match &*self.ask_about(caller, hub, query, usage).await? {
            Answer::Tree(tree) => Ok(Some(tree.clone())),
            Answer::Refused(refusal) if is_of_a_folder && refusal.is_of_missing_entry() => Ok(None),
            other => Err(failure_in(other)),
        }
    }

    pub async fn entry(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        path: &str,
    ) -> Result<Option<Entry>, Failure> {
        let query = hub.repo.listing_with(&hub.info, path);
        let tree = self.tree(caller, hub, &query).await?;
        Ok(tree.and_then(|tree| tree.find(path).cloned()))
    }

    /// A caller's token has a rate limit of its own, so it helps while the others are throttled.
    async fn ask_about(
        &self,
        caller: &Caller,
        hub: &HubRevision,
        query: &Query,
        usage: Use,
    ) -> Result<Arc<Answer>, Failure> {
        let outcome = self.ask(caller, hub.viewer.as_ref(), query, usage).await;
        let is_throttled = |failure: &Failure| failure.status == StatusCode::TOO_MANY_REQUESTS;
        if hub.viewer.is_none()
            && caller.token.is_some()
            && outcome.as_ref().is_err_and(is_throttled)
        {
            return self.ask(caller, caller.token.as_ref(), query, usage).await;
        }
        outcome
    }

    async fn ask(
        &self,
        caller: &Caller,
        token: Option<&HubToken>,
        query: &Query,
        usage: Use,
    ) -> Result<Arc<Answer>, Failure> {
        let is_known = match token {
            Some(_) => self.by_token.knows(query.id(token)),
            None => self.anonymous.knows(query).await,
        };
        // A refresh is never refused, or a caller could keep an old answer alive by its own rate.
        if !is_known {
            self.new_questions.admit(caller.address, Instant::now())?;
        }

        let terms = self.terms(token, usage);
        let outcome = match token {
            Some(token) => self.ask_with_token(token, query, terms).await,
            None => self.anonymous.clone().ask(query, terms).await,
        };
        match outcome {
            Ok(dated) => {
                self.metrics
                    .stale_answers
                    .inc_by((!terms.is_fresh(&dated)).into());
                Ok(dated.answer)
            }
            Err(error) if error.reason == Reason::RateLimited => {
                Err(Failure::from(error).retrying_after(self.settings.upstream.paused_for(token)))
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn ask_with_token(
        &self,
        token: &HubToken,
        query: &Query,
        terms: Terms,
    ) -> Result<Dated, Error> {
        let upstream = self.settings.upstream.clone();
        let own_token = token.clone();
        let own_query = query.clone();
        let fetch = async move {
            let outcome = upstream.ask(&own_query, Some(&own_token)).await;
            outcome
                .map(Dated::now)
                .inspect_err(|error| log_failure(&own_query, error))
        };
        self.by_token.get(query, Some(token), terms, fetch).await
    }

    fn terms(&self, token: Option<&HubToken>, usage: Use) -> Terms {
        let anonymous = Terms {
            max_age: match usage {
                Use::Lasting => Duration::MAX,
                _ => self.settings.refresh_after,
            },
            max_stale: Duration::MAX,
            patience: PATIENCE,
            has_fallback: usage == Use::Optional,
        };
        if token.is_none() {
            return anonymous;
        }
        Terms {
            max_stale: self.settings.token_grace,
            patience: PATIENCE_WITH_TOKEN,
            ..anonymous
        }
    }
}

fn failure_in(answer: &Answer) -> Failure {
    match answer {
        Answer::Refused(refusal) => refusal.into(),
        _ => Error::new(
            Reason::Internal,
            "an answer is to another question; try again",
        )
        .into(),
    }
}

fn log_failure(query: &Query, error: &Error) {
    tracing::warn!(repo = %query.repo, reason = %error.reason, "cannot ask the Hub: {error}");
}
