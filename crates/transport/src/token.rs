//! Bearer tokens: reading one from a file, and requiring it of callers.

use std::{
    fs,
    path::{Path, PathBuf},
};

use axum::{
    Router,
    extract::{Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
};
use http::{HeaderMap, Method, StatusCode};
use modelcache_manifest::{Digest, Error, Result, plain_text};
use subtle::ConstantTimeEq;

/// A bearer token. A token in a file is read at each use, because Kubernetes replaces projected
/// tokens while the process runs.
#[derive(Clone)]
pub enum Token {
    File(PathBuf),
    Fixed(String),
}

impl Token {
    /// Reads the file once, so that an unusable one is reported at start-up.
    pub fn from_file(path: &Path) -> Result<Self> {
        let token = Self::File(path.into());
        token.read()?;
        Ok(token)
    }

    pub fn read(&self) -> Result<String> {
        let path = match self {
            Self::File(path) => path,
            Self::Fixed(token) => return Ok(token.clone()),
        };
        let unusable = |why: &dyn std::fmt::Display| {
            Error::invalid(format!(
                "the token file {} is unusable: {why}",
                path.display()
            ))
        };

        let content = fs::read(path).map_err(|error| unusable(&error))?;
        let token = plain_text(&content).map_err(|error| unusable(&error))?;
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(unusable(
                &"it must hold one word of ASCII, such as the output of `openssl rand -hex 32`",
            ));
        }
        Ok(token)
    }

    /// Makes `routes` refuse every request that lacks this token.
    pub(crate) fn guard(self, routes: Router) -> Router {
        routes.layer(middleware::from_fn_with_state(self, require_token))
    }

    /// Whether `headers` carry this token. If the token cannot be read, that is logged and the
    /// answer is no.
    fn is_sent_in(&self, headers: &HeaderMap) -> bool {
        let expected = match self.read() {
            Ok(expected) => expected,
            Err(error) => {
                tracing::error!("{error}");
                return false;
            }
        };
        let Some(sent) = bearer(headers) else {
            return false;
        };

        // Digests are compared in constant time, so that timing reveals neither the token nor its
        // length.
        bool::from(Digest::of(sent).0.ct_eq(&Digest::of(expected).0))
    }
}

/// Returns the bearer token that a caller sent.
pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let authorization = headers.get(http::header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("bearer") {
        return None;
    }
    Some(token.trim())
}

async fn require_token(State(token): State<Token>, request: Request, next: Next) -> Response {
    if token.is_sent_in(request.headers()) {
        return next.run(request).await;
    }

    let message =
        "the token is missing or wrong; send the server's token as `authorization: Bearer <token>`";
    // A POST is taken for a gRPC call, and gets a gRPC status.
    match *request.method() {
        Method::POST => tonic::Status::unauthenticated(message).into_http(),
        _ => (StatusCode::UNAUTHORIZED, message).into_response(),
    }
}
