//! Sends one HTTP request: follows its redirects, signs it for the right host only, and turns
//! failures into errors that say whether a retry can help.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use modelcache_manifest::{Error, Reason, Result, human};
use reqwest::{
    Method, Response, StatusCode,
    header::{self, HeaderMap, HeaderValue},
};
use tokio::time::timeout;
use url::Url;

use crate::{
    Credentials, RetryPolicy, checksums,
    explanation::{Explanation, secrets_of},
    failure::{host, misbehaved, proxy_for, transport_error, unavailable},
    headers,
    host_limiter::Slot,
    memory::{Account, Charge},
    network::Network,
    overload,
    retry::{RETRY_RESOLVE_FOR, RETRY_THROTTLED_FOR},
    signer::Signer,
    stall::StallDetector,
};

const MAX_REDIRECTS: usize = 10;
const MAX_ERROR_BYTES: u64 = 64 << 10;
const ERROR_BODY_TIMEOUT: Duration = Duration::from_secs(2);
/// A shorter pause is not reported, since it would be over before other nodes learned of it.
const MIN_REPORTED_PAUSE: Duration = Duration::from_secs(1);

/// Turns an unsuccessful reply into an error with a remedy. Each kind of origin has its own.
pub type RefusalMapper = fn(&Reply) -> Error;

/// The kinds of response that are read into memory.
#[derive(Clone, Copy)]
pub enum Expected {
    /// A token, or the description of one object.
    Small,
    /// A page of a listing, or a registry's manifest or config.
    Page,
    /// One of the model's own files, such as an index.
    File,
}

impl Expected {
    fn max_bytes(self) -> u64 {
        match self {
            Self::Small => 1 << 20,
            Self::Page => 16 << 20,
            Self::File => 64 << 20,
        }
    }
}

/// The HTTP client of one model, which trusts that model's CAs.
pub struct Http {
    pub client: reqwest::Client,
    pub network: Arc<Network>,
    /// The secret values among the model's credentials, which no message may repeat.
    pub secrets: Vec<String>,
    pub memory: Account,
    /// Clients with different scopes are throttled separately by the same host.
    limiter_scope: String,
}

/// A request that is not signed yet, and can be sent more than once.
#[derive(Clone)]
pub struct Call {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    /// A call with a body follows no redirect, since the body may hold a secret.
    pub body: Option<String>,
    /// The signer, and the only origin that it signs for, wherever redirects lead.
    pub signer: Option<(url::Origin, Arc<dyn Signer>)>,
    /// Whether a redirect to a download link is returned instead of followed.
    pub stops_at_download_link: bool,
    /// Whether the call goes to a bucket that is known to be up. A 503 to HEAD, which has no body
    /// to explain it, then counts as throttling.
    pub is_to_bucket: bool,
}

/// A response whose body is still unread, unless its status is an error.
pub struct Reply {
    pub response: Response,
    /// Where the redirects ended, or the download link that they stopped at.
    pub url: Url,
    pub slot: Option<Slot>,
    /// The origin's description of the error. It is empty for any other status.
    pub explanation: Explanation,
}

/// A successful response that was read into memory.
pub struct Fetched {
    pub headers: HeaderMap,
    pub content: Vec<u8>,
    _charge: Charge,
}

impl Call {
    pub fn get(url: Url) -> Self {
        Self {
            method: Method::GET,
            url,
            headers: HeaderMap::new(),
            body: None,
            signer: None,
            stops_at_download_link: false,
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

    pub fn range(mut self, range: &Range<u64>) -> Self {
        let value = format!("bytes={}-{}", range.start, range.end - 1);
        self.headers.insert(
            header::RANGE,
            value.try_into().expect("digits make a valid header"),
        );
        self
    }
}

impl Http {
    pub fn new(network: &Arc<Network>, credentials: &Credentials) -> Result<Arc<Self>> {
        Self::with_limiter_scope(network, credentials, String::new())
    }

    pub fn with_limiter_scope(
        network: &Arc<Network>,
        credentials: &Credentials,
        limiter_scope: String,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            limiter_scope,
            client: network.client(credentials)?,
            network: network.clone(),
            secrets: credentials.secrets(),
            memory: network.memory.account(),
        }))
    }

    pub fn stall_timeout(&self) -> Duration {
        self.network.stall_timeout
    }

    /// Reads a listing or another small response into memory, with retries.
    pub async fn fetch(
        &self,
        call: &Call,
        kind: Expected,
        map_refusal: RefusalMapper,
    ) -> Result<Fetched> {
        let limit = kind.max_bytes();
        let fetched = self.fetch_start(call, map_refusal, limit + 1).await?;
        if fetched.content.len() as u64 > limit {
            let what = format!("sent an answer of more than {}", human(limit));
            return Err(misbehaved(&call.url, what));
        }
        Ok(fetched)
    }

    /// Reads a response until it ends or `limit` bytes have arrived, with retries.
    pub async fn fetch_start(
        &self,
        call: &Call,
        map_refusal: RefusalMapper,
        limit: u64,
    ) -> Result<Fetched> {
        let attempt = || async {
            let mut reply = self.send(call).await?;
            match reply.response.status() {
                StatusCode::OK => {}
                StatusCode::PARTIAL_CONTENT if call.headers.contains_key(header::RANGE) => {}
                _ => return Err(map_refusal(&reply)),
            }

            let headers = reply.response.headers().clone();
            let mut charge = self.memory.charge();
            let content = reply.read(limit, self.stall_timeout(), &mut charge).await?;
            Ok(Fetched {
                headers,
                content,
                _charge: charge,
            })
        };
        RetryPolicy::new(RETRY_RESOLVE_FOR).retry(attempt).await
    }

    /// Sends the call and follows redirects. Throttling, transient server errors and a proxy's
    /// refusal are returned as errors. The caller must check for any other status.
    pub async fn send(&self, call: &Call) -> Result<Reply> {
        let mut url = call.url.clone();
        let mut has_refreshed = false;
        let mut checksum_headers = HeaderMap::new();

        for _ in 0..=MAX_REDIRECTS {
            let (reply, signed_at) = self.send_once(url.clone(), call).await?;
            let mut reply = reply.check_overload(self, call)?;
            let headers = reply.response.headers();

            match (reply.response.status().as_u16(), call.signer_for(&url)) {
                // S3 answers 301 with no location for a bucket of another region.
                (301, _) if !headers.contains_key(header::LOCATION) => return Ok(reply),
                (301..=303 | 307 | 308, _) if call.body.is_none() => {
                    let target = redirect_target(&url, headers)?;
                    let is_signed = target.origin() != url.origin() && target.query().is_some();
                    let is_download_link = is_signed || headers.contains_key("x-linked-etag");
                    if call.stops_at_download_link && is_download_link {
                        return Ok(Reply {
                            url: target,
                            ..reply
                        });
                    }

                    for (name, value) in headers {
                        if checksums::describes_redirect_target(name.as_str()) {
                            checksum_headers.append(name.clone(), value.clone());
                        }
                    }
                    url = target;
                }
                (407, _) => {
                    let proxy = proxy_for(&url).unwrap_or_default();
                    let message = format!("the proxy {proxy} refuses us; check its password");
                    return Err(Error::new(Reason::AccessDenied, message));
                }
                // Servers use many statuses to say that a token has expired.
                (400..=404 | 410 | 419 | 498, Some(signer)) if !has_refreshed => {
                    has_refreshed = true;
                    // Release the slot, since the request for a new key may go to the same host.
                    reply.slot = None;
                    if !signer.refresh(reply.response.headers(), signed_at).await? {
                        return Ok(reply);
                    }
                }
                _ => {
                    reply.response.headers_mut().extend(checksum_headers);
                    return Ok(reply);
                }
            }
        }

        let what = format!("redirects more than {MAX_REDIRECTS} times");
        Err(misbehaved(&call.url, what))
    }

    /// Sends the call to `url`, without following a redirect. Returns the reply, and the time when
    /// the request was signed.
    async fn send_once(&self, url: Url, call: &Call) -> Result<(Reply, Instant)> {
        self.network.check_egress(&url).await?;

        let request = self.signed_request(&url, call).await?;
        let signed_at = Instant::now();
        let signed_url = request.url().clone();
        let signed_headers = request.headers().clone();

        let limiter = self.network.limiter(host(&url) + &self.limiter_scope);
        let slot = limiter.acquire().await;
        let Ok(outcome) = timeout(self.stall_timeout(), self.client.execute(request)).await else {
            let what = format!("did not answer within {:?}", self.stall_timeout());
            return Err(unavailable(&url, what));
        };
        let response = outcome.map_err(|error| transport_error(&url, error))?;
        let mut reply = Reply {
            response,
            url,
            slot: Some(slot),
            explanation: Explanation::default(),
        };

        if reply.response.status().as_u16() >= 400 {
            let body = reply
                .read(
                    MAX_ERROR_BYTES,
                    ERROR_BODY_TIMEOUT,
                    &mut self.memory.charge(),
                )
                .await
                .unwrap_or_default();
            let mut secrets = secrets_of(&signed_url, &signed_headers, call.body.as_deref());
            secrets.extend_from_slice(&self.secrets);
            reply.explanation = Explanation::read(reply.response.headers(), &body, &secrets);
        }
        Ok((reply, signed_at))
    }

    async fn signed_request(&self, url: &Url, call: &Call) -> Result<reqwest::Request> {
        let mut builder = self
            .client
            .request(call.method.clone(), url.clone())
            .headers(call.headers.clone());
        if let Some(body) = &call.body {
            builder = builder.body(body.clone());
        }
        let mut request = builder
            .build()
            .map_err(|error| transport_error(url, error))?;

        if let Some(signer) = call.signer_for(url) {
            signer.sign(&mut request).await?;
        }
        // This header is added after signing, since proxies rewrite it.
        request.headers_mut().insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        Ok(request)
    }
}

impl Reply {
    /// The status and the origin's explanation, for use in a message.
    pub fn answer(&self) -> String {
        format!("{}{}", self.response.status(), self.explanation)
    }

    /// The error for a status that has no better remedy than to check the address.
    pub fn unexpected(&self) -> Error {
        misbehaved(&self.url, format!("answered {}", self.answer()))
    }

    /// Whether the status is one that servers use to refuse a range: because the file is empty or
    /// too short, or because they serve no ranges.
    pub fn refuses_range(&self) -> bool {
        matches!(self.response.status().as_u16(), 400 | 416 | 501)
    }

    /// Turns throttling and transient server errors into errors, and returns any other reply.
    fn check_overload(self, http: &Http, call: &Call) -> Result<Self> {
        let status = self.response.status();
        let is_busy_bucket = call.is_to_bucket
            && call.method == Method::HEAD
            && status == StatusCode::SERVICE_UNAVAILABLE;
        if is_busy_bucket
            || overload::is_throttling(status, self.response.headers(), &self.explanation)
        {
            return Err(self.pause_host(http));
        }
        if overload::is_transient(status, &self.explanation) {
            let what = format!("answered {}", self.answer());
            return Err(unavailable(&self.url, what));
        }

        if let Some(slot) = &self.slot {
            slot.record_accepted();
        }
        Ok(self)
    }

    /// Pauses the host that throttled this request, reports a long pause, and returns the error.
    fn pause_host(self, http: &Http) -> Error {
        let host = host(&self.url);
        let answer = self.answer();
        let requested = headers::requested_pause(self.response.headers(), SystemTime::now())
            .map(|pause| pause.min(RETRY_THROTTLED_FOR));

        let new_pause = self.slot.and_then(|slot| slot.record_throttled(requested));
        if let Some(pause) = new_pause
            && pause >= MIN_REPORTED_PAUSE
        {
            let _ = http.network.throttling_events.send((host.clone(), pause));
            tracing::warn!(
                "{host} limits our rate ({answer}); waiting {} s",
                pause.as_secs()
            );
        }

        let message = format!(
            "{host} keeps limiting our rate ({answer}); \
             wait, or use credentials with a higher limit"
        );
        Error::new(Reason::RateLimited, message).concerning_credentials()
    }

    /// Reads the body until it ends or `limit` bytes have arrived.
    pub async fn read(
        &mut self,
        limit: u64,
        stall_timeout: Duration,
        charge: &mut Charge,
    ) -> Result<Vec<u8>> {
        let mut detector = StallDetector::new(stall_timeout);
        let mut content = Vec::new();
        while (content.len() as u64) < limit
            && let Some(chunk) = detector.next_chunk(&mut self.response, &self.url).await?
        {
            charge.add(chunk.len())?;
            content.extend_from_slice(&chunk);
        }
        Ok(content)
    }
}

/// The URL that a redirect leads to. It must use HTTPS, or HTTP if `from` does.
fn redirect_target(from: &Url, headers: &HeaderMap) -> Result<Url> {
    let location = headers
        .get(header::LOCATION)
        .map(|value| String::from_utf8_lossy(value.as_bytes()));
    let Some(to) = location.and_then(|location| from.join(&location).ok()) else {
        return Err(misbehaved(from, "redirects without a valid Location"));
    };

    let is_safe = to.scheme() == "https" || (to.scheme() == "http" && from.scheme() == "http");
    if !is_safe {
        let what = format!(
            "redirects from {} to {}, which is unsafe",
            from.scheme(),
            to.scheme()
        );
        return Err(misbehaved(from, what));
    }
    Ok(to)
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
