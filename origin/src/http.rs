//! One HTTP exchange: redirects, who gets the token, and which failures are worth another try.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use modelcache_manifest::{Problem, Reason, Result, causes, human};
use reqwest::{
    Method, Response, StatusCode,
    header::{self, HeaderMap, HeaderValue},
};
use tokio::sync::broadcast;
use url::Url;

use crate::{
    gate::{Gate, Slot},
    headers,
    patience::THROTTLE_PATIENCE,
    roots,
};

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Http {
    client: reqwest::Client,
    pub refusals: broadcast::Sender<(String, Duration)>,
    pub gates: Mutex<HashMap<String, Arc<Gate>>>,
    pub stall_timeout: Duration,
}

#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    /// Sent to this origin and to no other, wherever redirects lead.
    pub authorization: Option<(url::Origin, HeaderValue)>,
}

pub struct Reply {
    pub response: Response,
    /// Where the redirects ended.
    pub url: Url,
    pub slot: Slot,
}

impl Call {
    pub fn get(url: Url) -> Self {
        Self { method: Method::GET, url, headers: HeaderMap::new(), authorization: None }
    }

    pub fn range(mut self, range: &std::ops::Range<u64>) -> Self {
        let value = format!("bytes={}-{}", range.start, range.end - 1);
        self.headers.insert(header::RANGE, value.try_into().expect("digits make a valid header"));
        self
    }
}

impl Http {
    pub fn new(stall_timeout: Duration) -> Result<Self> {
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(roots::client_config())
            // HTTP/2 would put every range on one connection.
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("modelcache/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(Duration::from_secs(20))
            .build()
            .map_err(|error| Problem::new(Reason::Internal, format!("HTTP cannot be set up: {}", causes(&error))))?;
        Ok(Self { client, refusals: broadcast::Sender::new(64), gates: Mutex::default(), stall_timeout })
    }

    /// Follows redirects. Overload and server errors come back as problems; any other status is the caller's to read.
    pub async fn send(&self, call: &Call) -> Result<Reply> {
        let mut url = call.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.send_to(url, call).await?;
            if !matches!(reply.response.status().as_u16(), 301..=303 | 307 | 308) {
                return reply.unless_overloaded(self);
            }
            url = redirect_target(&reply.url, reply.response.headers())?;
        }
        Err(misbehaved(&call.url, format!("redirects more than {MAX_REDIRECTS} times")))
    }

    async fn send_to(&self, url: Url, call: &Call) -> Result<Reply> {
        let gate = self.gates.lock().unwrap().entry(host(&url)).or_default().clone();
        let slot = gate.enter().await;
        let mut request = self.client.request(call.method.clone(), url.clone()).headers(call.headers.clone());
        request = request.header(header::ACCEPT_ENCODING, "identity");
        if let Some((_, value)) = call.authorization.as_ref().filter(|(origin, _)| *origin == url.origin()) {
            request = request.header(header::AUTHORIZATION, value);
        }
        match tokio::time::timeout(self.stall_timeout, request.send()).await {
            Ok(Ok(response)) => Ok(Reply { response, url, slot }),
            Ok(Err(error)) => Err(broken(&url, error)),
            Err(_) => Err(unavailable(&url, format!("did not answer within {:?}", self.stall_timeout))),
        }
    }
}

impl Reply {
    /// How servers turn down a range: for an empty file, a shorter one, or always.
    pub fn refuses_range(&self) -> bool {
        matches!(self.response.status().as_u16(), 400 | 416 | 501)
    }

    fn unless_overloaded(self, http: &Http) -> Result<Self> {
        let status = self.response.status();
        let pause = headers::requested_pause(self.response.headers(), SystemTime::now());
        if status == StatusCode::TOO_MANY_REQUESTS {
            let pause = pause.unwrap_or(Duration::from_secs(1)).min(THROTTLE_PATIENCE);
            let host = host(&self.url);
            if self.slot.refused(pause) && !pause.is_zero() {
                let _ = http.refusals.send((host.clone(), pause));
                tracing::warn!("{host} limits our rate (429); waiting {} s, as it asks", pause.as_secs());
            }
            let message = format!("{host} keeps limiting our rate (429); wait, or use a token with a higher limit");
            return Err(Problem::new(Reason::RateLimited, message));
        }
        // 501 is how some servers refuse HEAD, which no retry mends.
        if (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED) || status == StatusCode::REQUEST_TIMEOUT
        {
            if let Some(pause) = pause.filter(|_| status == StatusCode::SERVICE_UNAVAILABLE) {
                self.slot.refused(pause.min(Duration::from_secs(60)));
            }
            return Err(unavailable(&self.url, format!("answered {status}")));
        }
        Ok(self)
    }

    /// The whole body of a listing or another small answer.
    pub async fn read(mut self, limit: u64, stall_timeout: Duration) -> Result<Vec<u8>> {
        let mut watch = crate::body::StallWatch::new(stall_timeout);
        let mut content = Vec::new();
        while let Some(chunk) = watch.next(&mut self.response, &self.url).await? {
            content.extend_from_slice(&chunk);
            if content.len() as u64 > limit {
                return Err(misbehaved(&self.url, format!("sent an answer of more than {}", human(limit))));
            }
        }
        Ok(content)
    }
}

fn redirect_target(from: &Url, headers: &HeaderMap) -> Result<Url> {
    let location = headers.get(header::LOCATION).map(|value| String::from_utf8_lossy(value.as_bytes()));
    match location.and_then(|location| from.join(&location).ok()) {
        Some(to) if to.scheme() == "https" || (to.scheme() == "http" && from.scheme() == "http") => Ok(to),
        Some(to) => {
            Err(misbehaved(from, format!("redirects from {} to {}, which is unsafe", from.scheme(), to.scheme())))
        }
        None => Err(misbehaved(from, "redirects without a valid Location")),
    }
}

/// Messages name only this much of a URL, since the rest may be a signature.
pub fn host(url: &Url) -> String {
    url.origin().ascii_serialization()
}

pub fn unavailable(url: &Url, what: impl std::fmt::Display) -> Problem {
    Problem::new(Reason::OriginUnavailable, format!("{} {what}; check the origin and the way to it", host(url)))
}

pub fn misbehaved(url: &Url, what: impl std::fmt::Display) -> Problem {
    Problem::new(Reason::OriginMisbehaved, format!("{} {what}; check the address, and any proxy between", host(url)))
}

pub fn broken(url: &Url, error: reqwest::Error) -> Problem {
    let connecting = error.is_connect();
    let error = error.without_url();
    let innermost = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source()).last();
    let cause = innermost.map(ToString::to_string).unwrap_or_default();
    // rustls's own error is out of reach, inside two layers of io::Error.
    if cause.contains("invalid peer certificate") {
        let remedy = "if a private CA signed it, name that CA's file in SSL_CERT_FILE";
        return Problem::new(Reason::UntrustedCertificate, format!("{} is not trusted ({cause}); {remedy}", host(url)));
    }
    unavailable(url, format!("{} ({cause})", if connecting { "cannot be reached" } else { "broke the connection" }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_never_drops_tls_or_leaves_http() {
        let follows = |from: &str, to: &str| {
            let headers = HeaderMap::from_iter([(header::LOCATION, to.parse().unwrap())]);
            redirect_target(&from.parse().unwrap(), &headers).is_ok()
        };
        assert!(follows("http://a/f", "https://b/f") && follows("https://a/f", "/g") && follows("http://a/f", "//b/f"));
        assert!(!follows("https://a/f", "http://a/f") && !follows("http://a/f", "file:///etc/passwd"));
    }
}
