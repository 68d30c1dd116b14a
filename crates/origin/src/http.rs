//! One HTTP exchange: redirects, who gets the token, and which failures are worth another try.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use modelcache_manifest::{Error, Reason, Result, human};
use reqwest::{
    Method, Response, StatusCode,
    header::{self, HeaderMap, HeaderValue},
};
use url::Url;

use crate::{
    RETRY_RESOLVE_FOR, RetryPolicy,
    body::StallWatch,
    checksums,
    explanation::{Explanation, secrets_of},
    headers,
    host_limiter::Slot,
    network::Network,
    overload,
    retry::RETRY_THROTTLED_FOR,
    roots::UntrustedCertificate,
    signer::Signer,
};

const MAX_REDIRECTS: usize = 10;
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_ERROR_BYTES: u64 = 64 << 10;
const ERROR_BODY_TIMEOUT: Duration = Duration::from_secs(2);
/// A shorter pause is over before other nodes would hear of it.
const LEAST_TOLD_PAUSE: Duration = Duration::from_secs(1);

/// Says what an answer that is no success means, for one kind of origin.
pub type Refusal = fn(&Reply) -> Error;

/// The network, with the CAs that one model trusts.
pub struct Http {
    pub client: reqwest::Client,
    pub network: Arc<Network>,
    /// The keys among its credentials, which no message may repeat.
    pub secrets: Vec<String>,
}

#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    /// It may hold a secret, so it follows no redirect.
    pub body: Option<String>,
    /// Signs for this origin and for no other, wherever redirects lead.
    pub signer: Option<(url::Origin, Arc<dyn Signer>)>,
    /// Ends at a redirect to a download link, and does not follow it.
    pub stops_at_link: bool,
    /// It goes to a bucket that is known to answer. A 503 to HEAD has no body, and is then taken for throttling.
    pub is_to_bucket: bool,
}

pub struct Reply {
    pub response: Response,
    /// Where the redirects ended, or the link that they stopped at.
    pub url: Url,
    pub slot: Option<Slot>,
    /// Empty unless the status is an error.
    pub said: Explanation,
}

impl Call {
    pub fn get(url: Url) -> Self {
        Self {
            method: Method::GET,
            url,
            headers: HeaderMap::new(),
            body: None,
            signer: None,
            stops_at_link: false,
            is_to_bucket: false,
        }
    }

    pub fn signed_by(self, signer: Arc<dyn Signer>) -> Self {
        Self {
            signer: Some((self.url.origin(), signer)),
            ..self
        }
    }

    fn signer_for(&self, url: &Url) -> Option<&dyn Signer> {
        self.signer
            .as_ref()
            .filter(|(origin, _)| *origin == url.origin())
            .map(|(_, signer)| &**signer)
    }

    pub fn range(mut self, range: &std::ops::Range<u64>) -> Self {
        let value = format!("bytes={}-{}", range.start, range.end - 1);
        self.headers.insert(
            header::RANGE,
            value.try_into().expect("digits make a valid header"),
        );
        self
    }
}

impl Http {
    pub fn stall_timeout(&self) -> Duration {
        self.network.stall_timeout
    }

    /// The whole of a listing or another small answer, with retries.
    pub async fn fetch(&self, call: &Call, refusal: Refusal) -> Result<(HeaderMap, Vec<u8>)> {
        let (headers, content) = self
            .fetch_start(call, refusal, MAX_ANSWER_BYTES + 1)
            .await?;
        if content.len() as u64 > MAX_ANSWER_BYTES {
            return Err(misbehaved(
                &call.url,
                format!("sent an answer of more than {}", human(MAX_ANSWER_BYTES)),
            ));
        }
        Ok((headers, content))
    }

    /// Stops reading once it has `limit` bytes.
    pub async fn fetch_start(
        &self,
        call: &Call,
        refusal: Refusal,
        limit: u64,
    ) -> Result<(HeaderMap, Vec<u8>)> {
        let attempt = || async {
            let mut reply = self.send(call).await?;
            match reply.response.status() {
                StatusCode::OK => {}
                StatusCode::PARTIAL_CONTENT if call.headers.contains_key(header::RANGE) => {}
                _ => return Err(refusal(&reply)),
            }
            Ok((
                reply.response.headers().clone(),
                reply.read(limit, self.stall_timeout()).await?,
            ))
        };
        RetryPolicy::new(RETRY_RESOLVE_FOR).retry(attempt).await
    }

    /// Follows redirects. Overload and server errors come back as problems; any other status is the caller's to read.
    pub async fn send(&self, call: &Call) -> Result<Reply> {
        let mut url = call.url.clone();
        let mut has_reconsidered = false;
        let mut about_target = HeaderMap::new();
        for _ in 0..=MAX_REDIRECTS {
            let (reply, sent_at) = self.send_to(url.clone(), call).await?;
            let mut reply = reply.unless_overloaded(self, call)?;
            let headers = reply.response.headers();
            match (reply.response.status().as_u16(), call.signer_for(&url)) {
                // S3 answers 301 with no location for a bucket of another region.
                (301, _) if !headers.contains_key(header::LOCATION) => return Ok(reply),
                (301..=303 | 307 | 308, _) if call.body.is_none() => {
                    let target = redirect_target(&url, headers)?;
                    let is_signed = target.origin() != url.origin() && target.query().is_some();
                    if call.stops_at_link && (is_signed || headers.contains_key("x-linked-etag")) {
                        return Ok(Reply {
                            url: target,
                            ..reply
                        });
                    }
                    let described = headers
                        .iter()
                        .filter(|(name, _)| checksums::describes_target(name.as_str()));
                    about_target
                        .extend(described.map(|(name, value)| (name.clone(), value.clone())));
                    url = target;
                }
                (407, _) => {
                    let proxy = proxy_for(&url).unwrap_or_default();
                    return Err(Error::new(
                        Reason::AccessDenied,
                        format!("the proxy {proxy} refuses us; check its password"),
                    ));
                }
                // Servers have many ways to say that a token has run out.
                (400..=404 | 410 | 419 | 498, Some(signer)) if !has_reconsidered => {
                    has_reconsidered = true;
                    // A new key may have to come through the same gate.
                    reply.slot = None;
                    if !signer.reconsider(reply.response.headers(), sent_at).await? {
                        return Ok(reply);
                    }
                }
                _ => {
                    reply.response.headers_mut().extend(about_target);
                    return Ok(reply);
                }
            }
        }
        Err(misbehaved(
            &call.url,
            format!("redirects more than {MAX_REDIRECTS} times"),
        ))
    }

    /// Also says when it was signed.
    async fn send_to(&self, url: Url, call: &Call) -> Result<(Reply, Instant)> {
        self.network.permit(&url).await?;
        let mut request = self
            .client
            .request(call.method.clone(), url.clone())
            .headers(call.headers.clone());
        if let Some(body) = &call.body {
            request = request.body(body.clone());
        }
        let mut request = request.build().map_err(|error| broken(&url, error))?;
        if let Some(signer) = call.signer_for(&url) {
            signer.sign(&mut request).await?;
        }
        // Outside the signature, since proxies rewrite it.
        request.headers_mut().insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        let signed_at = Instant::now();
        let signed_url = request.url().clone();
        let signed_headers = request.headers().clone();
        let slot = Some(self.network.limiter(host(&url)).enter().await);
        let response =
            match tokio::time::timeout(self.stall_timeout(), self.client.execute(request)).await {
                Ok(outcome) => outcome.map_err(|error| broken(&url, error))?,
                Err(_) => {
                    return Err(unavailable(
                        &url,
                        format!("did not answer within {:?}", self.stall_timeout()),
                    ));
                }
            };
        let mut reply = Reply {
            response,
            url,
            slot,
            said: Explanation::default(),
        };
        if reply.response.status().as_u16() >= 400 {
            let body = reply
                .read(MAX_ERROR_BYTES, ERROR_BODY_TIMEOUT)
                .await
                .unwrap_or_default();
            let mut secrets = secrets_of(&signed_url, &signed_headers, call.body.as_deref());
            secrets.extend_from_slice(&self.secrets);
            reply.said = Explanation::read(reply.response.headers(), &body, &secrets);
        }
        Ok((reply, signed_at))
    }
}

impl Reply {
    /// The status, and the origin's own words for it.
    pub fn answer(&self) -> String {
        format!("{}{}", self.response.status(), self.said)
    }

    /// An error that has no better remedy than a look at the address.
    pub fn unexpected(&self) -> Error {
        misbehaved(&self.url, format!("answered {}", self.answer()))
    }

    /// How servers turn down a range: for an empty file, a shorter one, or always.
    pub fn refuses_range(&self) -> bool {
        matches!(self.response.status().as_u16(), 400 | 416 | 501)
    }

    fn unless_overloaded(self, http: &Http, call: &Call) -> Result<Self> {
        let status = self.response.status();
        let is_busy_bucket = call.is_to_bucket
            && call.method == Method::HEAD
            && status == StatusCode::SERVICE_UNAVAILABLE;
        if is_busy_bucket || overload::is_throttling(status, self.response.headers(), &self.said) {
            return Err(self.slow_down(http));
        }
        if overload::may_pass(status, &self.said) {
            return Err(unavailable(
                &self.url,
                format!("answered {}", self.answer()),
            ));
        }
        self.slot.as_ref().inspect(|slot| slot.accepted());
        Ok(self)
    }

    fn slow_down(self, http: &Http) -> Error {
        let host = host(&self.url);
        let answer = self.answer();
        let requested = headers::requested_pause(self.response.headers(), SystemTime::now());
        let pause = self
            .slot
            .and_then(|slot| slot.refused(requested.map(|pause| pause.min(RETRY_THROTTLED_FOR))));
        if let Some(pause) = pause.filter(|pause| *pause >= LEAST_TOLD_PAUSE) {
            let _ = http.network.refusals.send((host.clone(), pause));
            tracing::warn!(
                "{host} limits our rate ({answer}); waiting {} s",
                pause.as_secs()
            );
        }
        let message = format!(
            "{host} keeps limiting our rate ({answer}); wait, or use credentials with a higher limit"
        );
        Error::new(Reason::RateLimited, message).concerning_credentials()
    }

    /// Stops once it has `limit` bytes.
    async fn read(&mut self, limit: u64, stall_timeout: Duration) -> Result<Vec<u8>> {
        let mut watch = StallWatch::new(stall_timeout);
        let mut content = Vec::new();
        while (content.len() as u64) < limit
            && let Some(chunk) = watch.next(&mut self.response, &self.url).await?
        {
            content.extend_from_slice(&chunk);
        }
        Ok(content)
    }
}

fn redirect_target(from: &Url, headers: &HeaderMap) -> Result<Url> {
    let location = headers
        .get(header::LOCATION)
        .map(|value| String::from_utf8_lossy(value.as_bytes()));
    match location.and_then(|location| from.join(&location).ok()) {
        Some(to)
            if to.scheme() == "https" || (to.scheme() == "http" && from.scheme() == "http") =>
        {
            Ok(to)
        }
        Some(to) => Err(misbehaved(
            from,
            format!(
                "redirects from {} to {}, which is unsafe",
                from.scheme(),
                to.scheme()
            ),
        )),
        None => Err(misbehaved(from, "redirects without a valid Location")),
    }
}

/// Messages name only this much of a URL, since the rest may be a signature.
pub fn host(url: &Url) -> String {
    url.origin().ascii_serialization()
}

pub fn unavailable(url: &Url, what: impl std::fmt::Display) -> Error {
    Error::new(
        Reason::OriginUnavailable,
        format!("{} {what}; check the origin and the way to it", host(url)),
    )
}

pub fn misbehaved(url: &Url, what: impl std::fmt::Display) -> Error {
    Error::new(
        Reason::OriginMisbehaved,
        format!(
            "{} {what}; check the address, and any proxy between",
            host(url)
        ),
    )
}

/// Without its password.
fn proxy_for(url: &Url) -> Option<String> {
    let proxy = hyper_util::client::proxy::matcher::Matcher::from_env()
        .intercept(&host(url).parse().ok()?)?;
    Some(proxy.uri().authority()?.to_string())
}

pub fn broken(url: &Url, error: reqwest::Error) -> Error {
    let connecting = error.is_connect();
    let error = error.without_url();
    let innermost = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| {
        cause.source()
    })
    .last();
    let cause = innermost.map(ToString::to_string).unwrap_or_default();
    if let Some(forbidden) = innermost.and_then(|cause| cause.downcast_ref::<Error>()) {
        return forbidden.clone();
    }
    if let Some(untrusted) = UntrustedCertificate::behind(&error) {
        let message = format!(
            "{} is not trusted ({untrusted}); {}",
            host(url),
            untrusted.remedy()
        );
        return Error::new(Reason::UntrustedCertificate, message);
    }
    let way = proxy_for(url)
        .map(|proxy| format!(" through the proxy {proxy}, whose address or password may be wrong"));
    let what = if connecting {
        format!("cannot be reached{}", way.unwrap_or_default())
    } else {
        "broke the connection".into()
    };
    unavailable(url, format!("{what} ({cause})"))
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
        assert!(
            follows("http://a/f", "https://b/f")
                && follows("https://a/f", "/g")
                && follows("http://a/f", "//b/f")
        );
        assert!(
            !follows("https://a/f", "http://a/f") && !follows("http://a/f", "file:///etc/passwd")
        );
    }
}
