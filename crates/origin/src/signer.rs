//! What adds credentials to a request.

use std::time::Instant;

use modelcache_manifest::{Error, Reason, Result};
use reqwest::header::{HeaderMap, HeaderValue};
use tokio::sync::Mutex;

use crate::Credentials;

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
    let stray = |_| {
        Error::new(
            Reason::AccessDenied,
            "a token has characters that no header can; check the credentials",
        )
    };
    let mut header = HeaderValue::from_str(value).map_err(stray)?;
    header.set_sensitive(true);
    Ok(header)
}

/// Headers that the credentials give as they are. After a refusal, the credentials are read again.
pub struct RenewedHeaders<F> {
    credentials: Credentials,
    derive: F,
    /// With the time when they last changed.
    current: Mutex<(HeaderMap, Instant)>,
}

impl<F: Fn(&Credentials) -> Result<HeaderMap>> RenewedHeaders<F> {
    pub fn new(credentials: &Credentials, derive: F) -> Result<Self> {
        let current = Mutex::new((derive(credentials)?, Instant::now()));
        Ok(Self {
            credentials: credentials.clone(),
            derive,
            current,
        })
    }
}

#[async_trait::async_trait]
impl<F: Fn(&Credentials) -> Result<HeaderMap> + Send + Sync> Signer for RenewedHeaders<F> {
    async fn sign(&self, request: &mut reqwest::Request) -> Result<()> {
        self.current.lock().await.0.sign(request).await
    }

    async fn reconsider(&self, _: &HeaderMap, sent_at: Instant) -> Result<bool> {
        let mut current = self.current.lock().await;
        if current.1 > sent_at {
            return Ok(true);
        }
        // With the control plane away, the origin's refusal is the better error.
        let renewed = self
            .credentials
            .renewed()
            .await
            .and_then(|credentials| (self.derive)(&credentials));
        let Some(renewed) = renewed.ok().filter(|renewed| *renewed != current.0) else {
            return Ok(false);
        };
        *current = (renewed, Instant::now());
        Ok(true)
    }
}
