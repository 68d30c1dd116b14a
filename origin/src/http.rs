//! One HTTP exchange: redirects, who gets the token, and which failures are worth another try.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use modelcache_manifest::{Problem, Reason, Result, human};
use reqwest::{
    Method, Response, StatusCode,
    header::{self, HeaderMap, HeaderValue},
};
use url::Url;

use crate::{Patience, RESOLVE_PATIENCE, gate::Slot, headers, network::Network, patience::THROTTLE_PATIENCE};

const MAX_REDIRECTS: usize = 10;
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_ERROR_BYTES: u64 = 64 << 10;

/// Says what an answer that is no success means, for one kind of origin.
pub type Refusal = fn(&Reply) -> Problem;

/// The network, with the CAs that one model trusts.
pub struct Http {
    pub client: reqwest::Client,
    pub network: Arc<Network>,
}

#[async_trait::async_trait]
pub trait Signer: Send + Sync {
    async fn sign(&self, request: &mut reqwest::Request) -> Result<()>;

    /// Hears that a request was refused, and returns whether another would be signed differently.
    async fn reconsider(&self, _refusal: &HeaderMap, _sent_at: Instant) -> Result<bool> {
        Ok(false)
    }
}

#[async_trait::async_trait]
impl Signer for HeaderMap {
    async fn sign(&self, request: &mut reqwest::Request) -> Result<()> {
        request.headers_mut().extend(self.clone());
        Ok(())
    }
}

pub fn secret_header(value: &str) -> Result<HeaderValue> {
    let stray =
        |_| Problem::new(Reason::AccessDenied, "a token has characters that no header can; check the credentials");
    let mut header = HeaderValue::from_str(value).map_err(stray)?;
    header.set_sensitive(true);
    Ok(header)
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
}

pub struct Reply {
    pub response: Response,
    /// Where the redirects ended.
    pub url: Url,
    pub slot: Option<Slot>,
}

impl Call {
    pub fn get(url: Url) -> Self {
        Self { method: Method::GET, url, headers: HeaderMap::new(), body: None, signer: None }
    }

    pub fn signed_by(self, signer: Arc<dyn Signer>) -> Self {
        Self { signer: Some((self.url.origin(), signer)), ..self }
    }

    fn signer_for(&self, url: &Url) -> Option<&dyn Signer> {
        self.signer.as_ref().filter(|(origin, _)| *origin == url.origin()).map(|(_, signer)| &**signer)
    }

    pub fn range(mut self, range: &std::ops::Range<u64>) -> Self {
        let value = format!("bytes={}-{}", range.start, range.end - 1);
        self.headers.insert(header::RANGE, value.try_into().expect("digits make a valid header"));
        self
    }
}

impl Http {
    pub fn stall_timeout(&self) -> Duration {
        self.network.stall_timeout
    }

    /// The whole of a listing or another small answer, with retries.
    pub async fn fetch(&self, call: &Call, refusal: Refusal) -> Result<(HeaderMap, Vec<u8>)> {
        let attempt = || async {
            let reply = self.send(call).await?;
            if reply.response.status() == StatusCode::OK {
                return Ok((
                    reply.response.headers().clone(),
                    reply.read(MAX_ANSWER_BYTES, self.stall_timeout()).await?,
                ));
            }
            let problem = refusal(&reply);
            let said = reply.read(MAX_ERROR_BYTES, self.stall_timeout()).await.unwrap_or_default();
            Err(match error_code(&String::from_utf8_lossy(&said)) {
                Some(code) => Problem::new(problem.reason, format!("{problem} (it says {code})")),
                None => problem,
            })
        };
        Patience::new(RESOLVE_PATIENCE).retry(attempt).await
    }

    /// Follows redirects. Overload and server errors come back as problems; any other status is the caller's to read.
    pub async fn send(&self, call: &Call) -> Result<Reply> {
        let (mut url, mut has_reconsidered) = (call.url.clone(), false);
        for _ in 0..=MAX_REDIRECTS {
            let (mut reply, sent_at) = self.send_to(url.clone(), call).await?;
            let has_location = reply.response.headers().contains_key(header::LOCATION);
            match (reply.response.status().as_u16(), call.signer_for(&url)) {
                // S3 answers 301 with no location for a bucket of another region.
                (301, _) if !has_location => return Ok(reply),
                (301..=303 | 307 | 308, _) if call.body.is_none() => {
                    url = redirect_target(&url, reply.response.headers())?
                }
                (400 | 401 | 403, Some(signer)) if !std::mem::replace(&mut has_reconsidered, true) => {
                    // A new key may have to come through the same gate.
                    reply.slot = None;
                    if !signer.reconsider(reply.response.headers(), sent_at).await? {
                        return Ok(reply);
                    }
                }
                (407, _) => {
                    let proxy = proxy_for(&url).unwrap_or_default();
                    return Err(Problem::new(
                        Reason::AccessDenied,
                        format!("the proxy {proxy} refuses us; check its password"),
                    ));
                }
                _ => return reply.unless_overloaded(self),
            }
        }
        Err(misbehaved(&call.url, format!("redirects more than {MAX_REDIRECTS} times")))
    }

    /// Also says when it was signed.
    async fn send_to(&self, url: Url, call: &Call) -> Result<(Reply, Instant)> {
        self.network.permit(&url).await?;
        let mut request = self.client.request(call.method.clone(), url.clone()).headers(call.headers.clone());
        if let Some(body) = &call.body {
            request = request.body(body.clone());
        }
        let mut request = request.build().map_err(|error| broken(&url, error))?;
        if let Some(signer) = call.signer_for(&url) {
            signer.sign(&mut request).await?;
        }
        // Outside the signature, since proxies rewrite it.
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let (signed_at, slot) = (Instant::now(), Some(self.network.gate(host(&url)).enter().await));
        match tokio::time::timeout(self.stall_timeout(), self.client.execute(request)).await {
            Ok(Ok(response)) => Ok((Reply { response, url, slot }, signed_at)),
            Ok(Err(error)) => Err(broken(&url, error)),
            Err(_) => Err(unavailable(&url, format!("did not answer within {:?}", self.stall_timeout()))),
        }
    }
}

/// The one word by which a cloud names an error. The rest of its answer may repeat a key.
fn error_code(answer: &str) -> Option<&str> {
    let rest =
        ["<Code>", r#""error":""#, r#""code":""#].iter().find_map(|before| Some(answer.split_once(before)?.1))?;
    rest.split(['<', '"'])
        .next()
        .filter(|code| (1..=48).contains(&code.len()) && code.bytes().all(|it| it.is_ascii_alphabetic() || it == b'_'))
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
            if self.slot.is_some_and(|slot| slot.refused(pause)) && !pause.is_zero() {
                let _ = http.network.refusals.send((host.clone(), pause));
                tracing::warn!("{host} limits our rate (429); waiting {} s, as it asks", pause.as_secs());
            }
            let message = format!("{host} keeps limiting our rate (429); wait, or use a token with a higher limit");
            return Err(Problem::new(Reason::RateLimited, message));
        }
        // 501 is how some servers refuse HEAD, which no retry mends.
        if (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED) || status == StatusCode::REQUEST_TIMEOUT
        {
            if let Some((pause, slot)) = pause.filter(|_| status == StatusCode::SERVICE_UNAVAILABLE).zip(self.slot) {
                slot.refused(pause.min(Duration::from_secs(60)));
            }
            return Err(unavailable(&self.url, format!("answered {status}")));
        }
        Ok(self)
    }

    async fn read(mut self, limit: u64, stall_timeout: Duration) -> Result<Vec<u8>> {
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

/// Without its password.
fn proxy_for(url: &Url) -> Option<String> {
    let proxy = hyper_util::client::proxy::matcher::Matcher::from_env().intercept(&host(url).parse().ok()?)?;
    Some(proxy.uri().authority()?.to_string())
}

pub fn broken(url: &Url, error: reqwest::Error) -> Problem {
    let connecting = error.is_connect();
    let error = error.without_url();
    let innermost = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source()).last();
    let cause = innermost.map(ToString::to_string).unwrap_or_default();
    if let Some(forbidden) = innermost.and_then(|cause| cause.downcast_ref::<Problem>()) {
        return forbidden.clone();
    }
    // rustls's own error is out of reach, inside two layers of io::Error.
    if let Some(cause) = cause.find("invalid peer certificate").map(|start| &cause[start..]) {
        let remedy = match cause.contains("CaUsedAsEndEntity") {
            true => "its certificate is marked as a CA's; issue one with basicConstraints=CA:FALSE",
            false => {
                "if a private CA signed it, give that CA in SSL_CERT_FILE, the chart's extraCAs, or a Secret's ca.crt"
            }
        };
        return Problem::new(Reason::UntrustedCertificate, format!("{} is not trusted ({cause}); {remedy}", host(url)));
    }
    let way = proxy_for(url).map(|proxy| format!(" through the proxy {proxy}, whose address or password may be wrong"));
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
        assert!(follows("http://a/f", "https://b/f") && follows("https://a/f", "/g") && follows("http://a/f", "//b/f"));
        assert!(!follows("https://a/f", "http://a/f") && !follows("http://a/f", "file:///etc/passwd"));
    }
}
