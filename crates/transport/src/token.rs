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

/// A bearer token. One in a file is read at each use, since projected tokens are replaced while we run.
#[derive(Clone)]
pub enum Token {
    File(PathBuf),
    Fixed(String),
}

impl Token {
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
        let token = plain_text(&fs::read(path).map_err(|error| unusable(&error))?)
            .map_err(|error| unusable(&error))?;
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(unusable(
                &"it must hold one word of ASCII, such as the output of `openssl rand -hex 32`",
            ));
        }
        Ok(token)
    }

    pub(crate) fn guard(self, routes: Router) -> Router {
        routes.layer(middleware::from_fn_with_state(self, require))
    }
}

/// The token that a caller sent.
pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers
        .get(http::header::AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    scheme
        .eq_ignore_ascii_case("bearer")
        .then_some(token.trim())
}

async fn require(State(token): State<Token>, request: Request, next: Next) -> Response {
    let expected = token
        .read()
        .inspect_err(|error| tracing::error!("{error}"))
        .ok();
    let same = |(sent, expected)| bool::from(Digest::of(sent).0.ct_eq(&Digest::of(expected).0));
    if bearer(request.headers()).zip(expected).is_some_and(same) {
        return next.run(request).await;
    }
    let message =
        "the token is missing or wrong; send the server's token as `authorization: Bearer <token>`";
    match *request.method() {
        Method::POST => tonic::Status::unauthenticated(message).into_http(),
        _ => (StatusCode::UNAUTHORIZED, message).into_response(),
    }
}
