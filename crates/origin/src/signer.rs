//! The trait that adds credentials to a request, and its implementations for plain headers.

use std::time::Instant;

use modelcache_manifest::{Error, Reason, Result};
use reqwest::header::{HeaderMap, HeaderValue};
use tokio::sync::Mutex;

use crate::Credentials;

#[async_trait::async_trait]
pub trait Signer: Send + Sync {
    async fn sign(&self, request: &mut reqwest::Request) -> Result<()>;

    /// Tries to get newer credentials after a request was refused. Returns whether a retry would be
    /// signed differently.
    async fn refresh(&self, _response_headers: &HeaderMap, _signed_at: Instant) -> Result<bool> {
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

/// Makes a header value that is marked as sensitive, so that messages hide it.
pub fn secret_header(value: &str) -> Result<HeaderValue> {
    let Ok(mut header) = HeaderValue::from_str(value) else {
        let message = "a token has characters that no header can; check the credentials";
        return Err(Error::new(Reason::AccessDenied, message));
    };
    header.set_sensitive(true);
    Ok(header)
}

/// Adds headers that `derive` takes directly from the credentials. After a refusal, the credentials
/// are read again.
pub struct HeaderSigner<F> {
    credentials: Credentials,
    derive: F,
    current: Mutex<CurrentHeaders>,
}

struct CurrentHeaders {
    headers: HeaderMap,
    changed_at: Instant,
}

impl CurrentHeaders {
    fn new(headers: HeaderMap) -> Self {
        Self {
            headers,
            changed_at: Instant::now(),
        }
    }
}

impl<F: Fn(&Credentials) -> Result<HeaderMap>> HeaderSigner<F> {
    pub fn new(credentials: &Credentials, derive: F) -> Result<Self> {
        let headers = derive(credentials)?;
        Ok(Self {
            credentials: credentials.clone(),
            derive,
            current: Mutex::new(CurrentHeaders::new(headers)),
        })
    }
}

#[async_trait::async_trait]
impl<F: Fn(&Credentials) -> Result<HeaderMap> + Send + Sync> Signer for HeaderSigner<F> {
    async fn sign(&self, request: &mut reqwest::Request) -> Result<()> {
        self.current.lock().await.headers.sign(request).await
    }

    async fn refresh(&self, _: &HeaderMap, signed_at: Instant) -> Result<bool> {
        let mut current = self.current.lock().await;
        if current.changed_at > signed_at {
            return Ok(true);
        }

        let renewed = self
            .credentials
            .renewed()
            .await
            .and_then(|credentials| (self.derive)(&credentials));
        // A failure to renew, such as an unreachable control plane, is ignored. The origin's
        // refusal is the more useful error.
        let Ok(headers) = renewed else {
            return Ok(false);
        };
        if headers == current.headers {
            return Ok(false);
        }

        *current = CurrentHeaders::new(headers);
        Ok(true)
    }
}
