//! Signs a bucket's requests, with a key that is renewed before it expires and after it is refused.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Bucket, Cloud, Error, Reason, Result};
use object_store::{
    aws::AwsAuthorizer,
    azure::{AzureAuthorizer, AzureCredential},
    client::{HttpRequest, HttpRequestBody},
};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use tokio::sync::Mutex;
use url::Url;

use super::{
    azure, gcs,
    key::{IssuedKey, Key},
    s3,
};
use crate::{
    Credentials,
    http::Http,
    signer::{Signer, secret_header},
};

/// A key is not renewed before it is this old. One that is refused sooner is wrong, not expired.
const MIN_KEY_AGE: Duration = Duration::from_secs(2);
/// A longer lifetime is treated as this one.
const MAX_LIFETIME: Duration = Duration::from_secs(86_400);
/// How long to wait after a failed renewal before the next attempt.
const RENEWAL_RETRY_PAUSE: Duration = Duration::from_secs(10);

struct CachedKey {
    key: Key,
    obtained_at: Instant,
    renew_at: Option<Instant>,
}

/// The signer for one bucket. It obtains its key when the first request is signed.
pub struct Session {
    pub bucket: Bucket,
    pub url: Url,
    region: String,
    http: Arc<Http>,
    credentials: Credentials,
    cache: Mutex<Option<CachedKey>>,
}

impl Session {
    pub fn new(
        http: Arc<Http>,
        bucket: &Bucket,
        url: &Url,
        region: &str,
        credentials: &Credentials,
    ) -> Self {
        Self {
            bucket: bucket.clone(),
            url: url.clone(),
            region: region.into(),
            http,
            credentials: credentials.clone(),
            cache: Mutex::default(),
        }
    }

    async fn obtain(&self, credentials: &Credentials) -> Result<CachedKey> {
        // A pin may name another endpoint than the credentials now do. That endpoint gets no key.
        let is_same_endpoint =
            locate(&self.bucket, &self.region, credentials).is_ok_and(|url| url == self.url);
        let issued = if is_same_endpoint {
            match self.bucket.cloud {
                Cloud::S3 => s3::obtain_key(&self.http, &self.region, credentials).await?,
                Cloud::Gcs => gcs::obtain_key(&self.http, credentials).await?,
                Cloud::Azure => azure::obtain_key(&self.http, &self.bucket, credentials).await?,
            }
        } else {
            IssuedKey::permanent(Key::Anonymous)
        };

        let obtained_at = Instant::now();
        let renew_at = issued.lifetime.map(|lifetime| {
            let usable_for = lifetime.min(MAX_LIFETIME) * 3 / 4;
            obtained_at + usable_for.max(MIN_KEY_AGE)
        });
        Ok(CachedKey {
            key: issued.key,
            obtained_at,
            renew_at,
        })
    }

    /// Obtains a key with renewed credentials. If they cannot be renewed, as when the control plane
    /// is unreachable, the original ones are used, since they may still work.
    async fn renew(&self) -> Result<CachedKey> {
        let renewed = self.credentials.renewed().await;
        let credentials = renewed.as_ref().unwrap_or(&self.credentials);
        self.obtain(credentials).await
    }

    async fn current_key(&self) -> Result<Key> {
        let mut cache = self.cache.lock().await;
        let cached = match &mut *cache {
            Some(cached) => cached,
            None => cache.insert(self.obtain(&self.credentials).await?),
        };

        if cached.renew_at.is_some_and(|at| Instant::now() >= at) {
            match self.renew().await {
                Ok(renewed) => *cached = renewed,
                Err(error) => {
                    tracing::warn!("going on with a key that will soon run out: {error}");
                    cached.renew_at = Some(Instant::now() + RENEWAL_RETRY_PAUSE);
                }
            }
        }
        Ok(cached.key.clone())
    }
}

/// The bucket's URL, at the endpoint that the credentials name.
pub fn locate(bucket: &Bucket, region: &str, credentials: &Credentials) -> Result<Url> {
    match bucket.cloud {
        Cloud::S3 => s3::locate(&bucket.name, region, credentials),
        Cloud::Gcs => gcs::locate(&bucket.name, credentials),
        Cloud::Azure => azure::locate(bucket, credentials),
    }
}

/// Refuses a URL that is too long with its SAS, since object_store panics beyond 64 KiB.
fn check_room_for_sas(url: &Url, key: &AzureCredential) -> Result<()> {
    const MAX_SIGNED_BYTES: usize = 20 << 10;

    let AzureCredential::SASToken(pairs) = key else {
        return Ok(());
    };
    let sas_bytes: usize = pairs
        .iter()
        .map(|(name, value)| name.len() + value.len() + 2)
        .sum();
    if url.as_str().len() + sas_bytes <= MAX_SIGNED_BYTES {
        return Ok(());
    }
    Err(Error::invalid(
        "a URL with its SAS is longer than 20 KiB; check the SAS token, and the endpoint",
    ))
}

#[async_trait::async_trait]
impl Signer for Session {
    async fn sign(&self, request: &mut reqwest::Request) -> Result<()> {
        let failed = || Error::new(Reason::Internal, "a request to the bucket cannot be signed");

        // object_store signs only its own type of request, so a copy is signed and copied back.
        let mut signed = HttpRequest::new(HttpRequestBody::empty());
        *signed.method_mut() = request.method().clone();
        *signed.headers_mut() = request.headers().clone();
        *signed.uri_mut() = request.url().as_str().parse().map_err(|_| failed())?;

        match self.current_key().await? {
            // Without an API version, Azure sends ETags in another form.
            Key::Anonymous if self.bucket.cloud == Cloud::Azure => {
                let version = secret_header("2023-11-03")?;
                signed.headers_mut().insert("x-ms-version", version);
            }
            Key::Anonymous => {}
            Key::Bearer(token) => {
                let authorization = secret_header(&format!("Bearer {token}"))?;
                signed.headers_mut().insert(AUTHORIZATION, authorization);
            }
            Key::Aws(key) => {
                AwsAuthorizer::new(&key, "s3", &self.region)
                    .try_authorize(&mut signed, None)
                    .map_err(|_| failed())?;
            }
            Key::Azure { key, account } => {
                check_room_for_sas(request.url(), &key)?;
                AzureAuthorizer::new(&key, &account)
                    .try_authorize(&mut signed)
                    .map_err(|_| failed())?;
            }
        }

        *request.url_mut() = signed.uri().to_string().parse().map_err(|_| failed())?;
        *request.headers_mut() = signed.into_parts().0.headers;
        Ok(())
    }

    async fn refresh(&self, _: &HeaderMap, signed_at: Instant) -> Result<bool> {
        let mut cache = self.cache.lock().await;
        if let Some(obtained_at) = cache.as_ref().map(|cached| cached.obtained_at) {
            if obtained_at > signed_at {
                // Another request has renewed the key in the meantime.
                return Ok(true);
            }
            if obtained_at.elapsed() < MIN_KEY_AGE {
                return Ok(false);
            }
        }

        *cache = Some(self.renew().await?);
        Ok(true)
    }
}
