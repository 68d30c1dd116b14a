//! `modelcache.v1.NodeCache`, and its Lookup and Ensure as JSON.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    routing::{get, put},
};
use futures::{StreamExt, stream::BoxStream};
use modelcache_manifest::{Error, Reason, Result, quoted};
use modelcache_proto::{
    status::from_error,
    v1::{
        EnsureRequest, EnsureResponse, ListRequest, ListResponse, LookupRequest, LookupResponse,
        node_cache_server::{NodeCache, NodeCacheServer},
    },
};
use modelcache_transport::Services;
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::{Code, Request, Response, Status};

use super::Node;
use crate::question::Question;

pub fn services(node: &Arc<Node>) -> Services {
    let routes = Router::new()
        .route("/v1/lookup", get(lookup_as_json))
        .route("/v1/ensure", put(ensure_as_json))
        .route("/metrics", get(metrics))
        .with_state(node.clone());
    Services::default().grpc(NodeCacheServer::new(Service(node.clone()))).http(routes)
}

struct Service(Arc<Node>);

#[tonic::async_trait]
impl NodeCache for Service {
    type EnsureStream = BoxStream<'static, Result<EnsureResponse, Status>>;

    async fn lookup(&self, request: Request<LookupRequest>) -> Result<Response<LookupResponse>, Status> {
        let (caller, _, asked) = request.into_parts();
        let question = question(&self.0, caller.as_ref(), asked)?;
        Ok(Response::new(self.0.counted_lookup(&question).await.0))
    }

    async fn ensure(&self, request: Request<EnsureRequest>) -> Result<Response<Self::EnsureStream>, Status> {
        let (caller, _, asked) = request.into_parts();
        let question = question(&self.0, caller.as_ref(), asked.into())?;
        // Holds the latest answer only, so a caller that does not read costs no memory.
        let (answers, latest) = watch::channel(Ok(LookupResponse::default()));
        let node = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = answers.closed() => {}
                outcome = node.ensure(&question, |answer| drop(answers.send(Ok(answer)))) => {
                    if let Err(error) = outcome {
                        let _ = answers.send(Err(error));
                    }
                }
            }
        });
        let stream = WatchStream::from_changes(latest).map(|answer| answer.map(Into::into).map_err(from_error));
        Ok(Response::new(stream.boxed()))
    }

    async fn list(&self, request: Request<ListRequest>) -> Result<Response<ListResponse>, Status> {
        let (caller, _, mut asked) = request.into_parts();
        self.0.confine(caller.as_ref(), &mut asked.namespace)?;
        let (node, group) = (self.0.name.to_string(), self.0.group.to_string());
        if asked.all && !self.0.is_in_cluster {
            let it = self.0.list_storage(asked.namespace.trim()).await.map_err(from_error)?;
            let (models, cached_bytes, free_bytes) = (it.models, it.cached_bytes, it.free_bytes);
            return Ok(Response::new(ListResponse { models, node, group, cached_bytes, free_bytes }));
        }
        let namespace = Some(asked.namespace.trim()).filter(|namespace| !namespace.is_empty());
        let namespace = namespace.map(modelcache_manifest::Name::namespace).transpose().map_err(from_error)?;
        let models = self.0.list(namespace.as_ref()).await;
        Ok(Response::new(ListResponse { models, node, group, ..ListResponse::default() }))
    }
}

async fn metrics(State(node): State<Arc<Node>>) -> impl axum::response::IntoResponse {
    let (capacity, excess) = node.with_store(|store| (store.capacity(), store.shortfall(&[]))).await;
    let is_connected = node.directions.borrow().is_connected;
    node.metrics().observe((capacity.unwrap_or_default(), excess.unwrap_or(0)), &node.view().reports(), is_connected);
    modelcache_transport::metrics_page(node.metrics().text())
}

fn question(node: &Node, caller: &HeaderMap, mut asked: LookupRequest) -> Result<Question, Status> {
    node.confine(caller, &mut asked.namespace)?;
    // Only a cluster has writers.
    let read = if node.is_in_cluster { modelcache_manifest::Source::of_any_scheme } else { str::parse };
    Question::parse_with(&asked, read).map_err(from_error)
}

type JsonAnswer = Result<Json<LookupResponse>, (StatusCode, Json<Error>)>;

fn question_in(uri: &Uri, node: &Node, caller: &HeaderMap) -> Result<Question, (StatusCode, Json<Error>)> {
    let asked = parse_query(uri.query().unwrap_or_default()).map_err(from_error);
    asked.and_then(|asked| question(node, caller, asked)).map_err(|refusal| {
        let (status, reason) = match refusal.code() {
            Code::Unauthenticated => (StatusCode::UNAUTHORIZED, Reason::AccessDenied),
            Code::PermissionDenied => (StatusCode::FORBIDDEN, Reason::AccessDenied),
            _ => (StatusCode::BAD_REQUEST, Reason::InvalidSpec),
        };
        (status, Json(Error::new(reason, refusal.message())))
    })
}

async fn lookup_as_json(State(node): State<Arc<Node>>, caller: HeaderMap, uri: Uri) -> JsonAnswer {
    Ok(Json(node.counted_lookup(&question_in(&uri, &node, &caller)?).await.0))
}

/// A PUT, since a web page cannot make a browser send one.
async fn ensure_as_json(State(node): State<Arc<Node>>, caller: HeaderMap, uri: Uri) -> JsonAnswer {
    let mut last = LookupResponse::default();
    node.ensure(&question_in(&uri, &node, &caller)?, |answer| last = answer).await.map_err(|error| {
        let status = match error.reason {
            Reason::ModelNotFound => StatusCode::NOT_FOUND,
            reason if reason.is_transient() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        (status, Json(error))
    })?;
    Ok(Json(last))
}

fn parse_query(query: &str) -> Result<LookupRequest> {
    let mut asked = LookupRequest::default();
    for (name, value) in url::form_urlencoded::parse(query.as_bytes()).into_owned() {
        match name.as_str() {
            "source" => asked.source = value,
            "name" => asked.name = value,
            "namespace" => asked.namespace = value,
            "sha256" => asked.sha256 = value,
            "unpack" => {
                asked.unpack =
                    value.parse().map_err(|_| Error::invalid("unpack is neither true nor false; write one of them"))?
            }
            "include" => asked.include.push(value),
            "exclude" => asked.exclude.push(value),
            _ => {
                let known = "source, name, namespace, include, exclude, sha256 and unpack";
                return Err(Error::invalid(format!("{} is not a parameter; there are {known}", quoted(&name))));
            }
        }
    }
    Ok(asked)
}
