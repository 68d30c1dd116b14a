//! An error as the Hub words it, by which clients choose their exception. No I/O.

use std::time::Duration;

use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use modelcache_manifest::{Error, Reason};
use modelcache_origin::mirror::Refusal;
use modelcache_transport::file_server::Response;

pub const REPO_COMMIT: HeaderName = HeaderName::from_static("x-repo-commit");
pub const REPO_NOT_FOUND: &str = "RepoNotFound";
pub const REVISION_NOT_FOUND: &str = "RevisionNotFound";
const ENTRY_NOT_FOUND: &str = "EntryNotFound";
const MAX_HEADER_CHARS: usize = 1000;

#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    /// It is empty unless it is one of the Hub's own.
    pub code: String,
    message: String,
    /// Whether the Hub has given no answer. A rate limit does not count, since a caller can cause
    /// it.
    pub is_unanswered: bool,
    headers: Vec<(HeaderName, String)>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            code: String::new(),
            message: message.into(),
            is_unanswered: false,
            headers: Vec::new(),
        }
    }

    /// A policy's refusal.
    pub fn forbidden(error: Error) -> Self {
        Self {
            code: error.reason.to_string(),
            ..Self::new(StatusCode::FORBIDDEN, format!("modelcache: {error}"))
        }
    }

    pub fn not_found(code: &str, message: impl Into<String>) -> Self {
        Self {
            code: code.into(),
            ..Self::new(StatusCode::NOT_FOUND, message)
        }
    }

    /// Given a commit, a client remembers for good that it lacks the file.
    pub fn no_entry(commit: Option<&str>, message: &str) -> Self {
        let failure = Self::not_found(ENTRY_NOT_FOUND, message);
        match commit {
            Some(commit) => failure.with_header(REPO_COMMIT, commit),
            None => failure,
        }
    }

    pub fn with_header(mut self, name: HeaderName, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn retrying_after(self, time: Duration) -> Self {
        self.with_header(header::RETRY_AFTER, time.as_secs() + 1)
    }

    pub fn into_response(self) -> Response {
        let mut response =
            super::json_response(serde_json::json!({ "error": self.message }).to_string());
        response.status = self.status;
        let headers = &mut response.headers;
        match self.status {
            StatusCode::METHOD_NOT_ALLOWED => set_text(headers, header::ALLOW, "GET, HEAD"),
            StatusCode::TOO_MANY_REQUESTS => set_text(headers, header::RETRY_AFTER, "1"),
            _ => {}
        }
        set_text(headers, HeaderName::from_static("x-error-code"), &self.code);
        set_text(
            headers,
            HeaderName::from_static("x-error-message"),
            &self.message,
        );
        for (name, value) in self.headers {
            set_text(headers, name, &value);
        }
        response
    }
}

/// Sets a header, unless the text is empty. What is not printable ASCII is replaced.
pub fn set_text(headers: &mut HeaderMap, name: HeaderName, text: &str) {
    let printable = |c: char| {
        if c.is_ascii_graphic() || c == ' ' {
            c
        } else {
            '?'
        }
    };
    let text: String = text.chars().take(MAX_HEADER_CHARS).map(printable).collect();
    if !text.is_empty() {
        headers.insert(name, HeaderValue::try_from(text).expect("it is printable"));
    }
}

impl From<&Refusal> for Failure {
    fn from(refusal: &Refusal) -> Self {
        let status = StatusCode::from_u16(refusal.status).unwrap_or(StatusCode::FORBIDDEN);
        Self {
            code: refusal.code.clone(),
            ..Self::new(status, &refusal.message)
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.reason {
            Reason::InvalidSpec | Reason::UnsafePath => StatusCode::BAD_REQUEST,
            Reason::AccessDenied | Reason::OriginForbidden => StatusCode::FORBIDDEN,
            Reason::TooManyFiles => StatusCode::UNPROCESSABLE_ENTITY,
            Reason::RateLimited => StatusCode::TOO_MANY_REQUESTS,
            reason if reason.is_transient() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_GATEWAY,
        };
        Self {
            is_unanswered: error.reason != Reason::RateLimited,
            ..Self::new(status, format!("modelcache: {}", error.message))
        }
    }
}
