//! Lookup and Ensure as JSON over HTTP.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    routing::{get, put},
};
use modelcache_manifest::{Error, Reason, Result, quoted};
use modelcache_proto::{
    status::from_error,
    v1::{LookupRequest, LookupResponse},
};
use tonic::{Code, Status};

use super::{handler::Handler, query::Query};

type Refusal = (StatusCode, Json<Error>);

/// Ensure is a PUT, since a web page cannot make a browser send one.
pub fn routes(handler: Arc<Handler>) -> Router {
    Router::new()
        .route("/v1/lookup", get(lookup))
        .route("/v1/ensure", put(ensure))
        .with_state(handler)
}

async fn lookup(
    State(handler): State<Arc<Handler>>,
    headers: HeaderMap,
    uri: Uri,
) -> Result<Json<LookupResponse>, Refusal> {
    let query = authorize(&handler, &headers, &uri).map_err(bad_request)?;
    Ok(Json(handler.lookups.lookup(&query).await.answer))
}

async fn ensure(
    State(handler): State<Arc<Handler>>,
    headers: HeaderMap,
    uri: Uri,
) -> Result<Json<LookupResponse>, Refusal> {
    let query = authorize(&handler, &headers, &uri).map_err(bad_request)?;
    let hit = handler
        .ensurer
        .ensure(&query, |_| ())
        .await
        .map_err(failed_ensure)?;
    Ok(Json(hit))
}

fn authorize(handler: &Handler, headers: &HeaderMap, uri: &Uri) -> Result<Query, Status> {
    let request = parse_parameters(uri.query().unwrap_or_default()).map_err(from_error)?;
    handler.authorize(headers, request)
}

fn bad_request(status: Status) -> Refusal {
    let (code, reason) = match status.code() {
        Code::Unauthenticated => (StatusCode::UNAUTHORIZED, Reason::AccessDenied),
        Code::PermissionDenied => (StatusCode::FORBIDDEN, Reason::AccessDenied),
        _ => (StatusCode::BAD_REQUEST, Reason::InvalidSpec),
    };
    (code, Json(Error::new(reason, status.message())))
}

fn failed_ensure(error: Error) -> Refusal {
    let code = match error.reason {
        Reason::ModelNotFound => StatusCode::NOT_FOUND,
        reason if reason.is_transient() => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::UNPROCESSABLE_ENTITY,
    };
    (code, Json(error))
}

fn parse_parameters(parameters: &str) -> Result<LookupRequest> {
    let mut request = LookupRequest::default();
    for (name, value) in url::form_urlencoded::parse(parameters.as_bytes()).into_owned() {
        match name.as_str() {
            "source" => request.source = value,
            "name" => request.name = value,
            "namespace" => request.namespace = value,
            "sha256" => request.sha256 = value,
            "include" => request.include.push(value),
            "exclude" => request.exclude.push(value),
            "unpack" => {
                let malformed =
                    |_| Error::invalid("unpack is neither true nor false; write one of them");
                request.unpack = value.parse().map_err(malformed)?;
            }
            _ => {
                let known = "source, name, namespace, include, exclude, sha256 and unpack";
                return Err(Error::invalid(format!(
                    "{} is not a parameter; there are {known}",
                    quoted(&name)
                )));
            }
        }
    }
    Ok(request)
}
