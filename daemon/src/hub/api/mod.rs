//! Turns a client's request into a response, from the Hub's metadata or from a shared model.

mod approval;
mod failure;
mod file;
mod listing;
mod range;
mod route;

use std::{sync::Arc, time::Instant};

use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use modelcache_origin::mirror::HubToken;
use modelcache_transport::{
    bearer,
    file_server::{Body, Handler, Request, Response},
};

use self::{
    approval::Approvals,
    route::{Route, View},
};
pub use self::{
    failure::{Failure, REPO_NOT_FOUND, REVISION_NOT_FOUND},
    route::MAIN,
};
use super::{
    Caller,
    files::Files,
    metadata::{HubRevision, Metadata},
    metrics::HubMetrics,
    policies::Policies,
    rates::RateLimit,
    shared::{Found, SharedModels, SharedRevision},
};

pub struct Api {
    pub(super) metadata: Metadata,
    pub(super) shared: SharedModels,
    pub(super) files: Arc<Files>,
    pub(super) policies: Arc<Policies>,
    pub(super) approvals: Approvals,
    pub(super) rates: RateLimit,
    pub(super) metrics: HubMetrics,
}

/// One commit of a repository, which the caller may list.
enum Opened {
    Hub(HubRevision),
    Shared(SharedRevision),
}

impl Handler for Api {
    fn respond(&self, request: Request) -> BoxFuture<'_, Response> {
        let responding = async move {
            let outcome = self.answer(&request).await;
            self.counted(outcome.unwrap_or_else(Failure::into_response))
        };
        responding.boxed()
    }

    fn refuse(&self, status: StatusCode, message: &str) -> Response {
        self.counted(Failure::new(status, message).into_response())
    }

    fn count_sent(&self, bytes: u64) {
        self.metrics.sent_bytes.inc_by(bytes);
    }
}

impl Api {
    fn counted(&self, response: Response) -> Response {
        self.metrics.count_request(response.status);
        response
    }

    async fn answer(&self, request: &Request) -> Result<Response, Failure> {
        self.rates.admit(request.caller, Instant::now())?;
        let route = Route::parse(&request.method, &request.uri, request.body.as_deref())?;
        let token = bearer(&request.headers).filter(|token| !token.is_empty());
        let caller = Caller {
            address: request.caller,
            token: token.map(HubToken::new),
            policies: self.policies.of_caller(request.caller).await?,
        };

        let opened = self.open(&caller, &route).await?;
        match route.view {
            View::Info { options } => self.describe(&caller, &opened, options).await,
            View::Refs { pull_requests } => self.list_refs(&caller, &opened, pull_requests).await,
            View::Tree { folder, recursive } => {
                self.list_folder(&caller, &opened, &folder, recursive).await
            }
            View::PathsInfo { paths } => self.describe_paths(&caller, &opened, &paths).await,
            View::File(path) => self.send_file(&caller, &opened, &path, request).await,
        }
    }

    async fn open(&self, caller: &Caller, route: &Route) -> Result<Opened, Failure> {
        let Route { repo, revision, .. } = route;
        let fallback = match self.shared.find(repo, revision)? {
            Some(
                found @ Found {
                    is_fallback: false, ..
                },
            ) => {
                return Ok(Opened::Shared(self.shared.open(caller, found).await?));
            }
            fallback => fallback,
        };
        for policy in &caller.policies {
            let source = format!("hf://{repo}@{revision}");
            policy.judge_source(&source).map_err(Failure::forbidden)?;
        }
        let outcome = self
            .metadata
            .open(caller, repo, revision, fallback.is_some())
            .await;
        match (outcome, fallback) {
            (Err(failure), Some(found)) if failure.is_unanswered => {
                Ok(Opened::Shared(self.shared.open(caller, found).await?))
            }
            (outcome, _) => outcome.map(Opened::Hub),
        }
    }
}

fn json_response(json: impl Into<Bytes>) -> Response {
    let content_type = HeaderValue::from_static("application/json");
    Response {
        status: StatusCode::OK,
        headers: HeaderMap::from_iter([(header::CONTENT_TYPE, content_type)]),
        body: Body::Bytes(json.into()),
    }
}
