//! Signs a bucket's requests, with a key that is renewed before it runs out and after it is refused.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Bucket, Cloud, Error, Reason, Result};
use object_store::{
    aws::{AwsAuthorizer, AwsCredential},
    azure::{AzureAuthorizer, AzureCredential},
    client::{HttpRequest, HttpRequestBody},
};
use reqwest::header::{AUTHORIZATION, HeaderMap};
use tokio::sync::Mutex;
use url::Url;

use super::{azure, gcs, locate, s3};
use crate::{
    Credentials,
    http::Http,
    signer::{Signer, secret_header},
};

/// A key that is refused this soon after we got it is wrong, and not just old.
const FRESH: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub enum Key {
    Anonymous,
    Bearer(String),
    Aws(Arc<AwsCredential>),
    /// With the account's name.
    Azure(Arc<AzureCredential>, String),
}

/// With how long it lasts, unless that is for ever.
pub type Granted = (Key, Option<Duration>);

struct Grant {
    key: Key,
    got_at: Instant,
    renew_at: Option<Instant>,
}

pub struct Session {
    pub bucket: Bucket,
    pub url: Url,
    region: String,
    http: Arc<Http>,
    credentials: Credentials,
    grant: Mutex<Option<Grant>>,
}

impl Session {
    pub fn new(
        http: Arc<Http>,
        bucket: &Bucket,
        url: &Url,
        region: &str,
        credentials: &Credentials,
    ) -> Self {
        let bucket = bucket.clone();
        let url = url.clone();
        let credentials = credentials.clone();
        Self {
            bucket,
            url,
            region: region.into(),
            http,
            credentials,
            grant: Mutex::default(),
        }
    }

    /// A pin may name another endpoint than the credentials now do, and that one gets no key.
    async fn obtain(&self, credentials: &Credentials) -> Result<Grant> {
        let (key, lifetime) = match self.bucket.cloud {
            _ if locate(&self.bucket, &self.region, credentials)
                .ok()
                .as_ref()
                != Some(&self.url) =>
            {
                (Key::Anonymous, None)
            }
            Cloud::S3 => s3::key(&self.http, &self.region, credentials).await?,
            Cloud::Gcs => gcs::key(&self.http, credentials).await?,
            Cloud::Azure => azure::key(&self.http, &self.bucket, credentials).await?,
        };
        let got_at = Instant::now();
        Ok(Grant {
            key,
            got_at,
            renew_at: lifetime
                .map(|time| got_at + (time.min(Duration::from_secs(86_400)) * 3 / 4).max(FRESH)),
        })
    }

    /// With the control plane away, the credentials that we have may still do.
    async fn renew(&self) -> Result<Grant> {
        self.obtain(
            self.credentials
                .renewed()
                .await
                .as_ref()
                .unwrap_or(&self.credentials),
        )
        .await
    }

    async fn key(&self) -> Result<Key> {
        let mut slot = self.grant.lock().await;
        let grant = match &mut *slot {
            Some(grant) => grant,
            None => slot.insert(self.obtain(&self.credentials).await?),
        };
        if grant.renew_at.is_some_and(|at| Instant::now() >= at) {
            match self.renew().await {
                Ok(fresh) => *grant = fresh,
                Err(error) => {
                    tracing::warn!("going on with a key that will soon run out: {error}");
                    grant.renew_at = Some(Instant::now() + 5 * FRESH);
                }
            }
        }
        Ok(grant.key.clone())
    }
}

/// object_store panics if a SAS takes a URL past 64 KiB.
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
        let mut signed = HttpRequest::new(HttpRequestBody::empty());
        *signed.method_mut() = request.method().clone();
        *signed.headers_mut() = request.headers().clone();
        *signed.uri_mut() = request.url().as_str().parse().map_err(|_| failed())?;
        match self.key().await? {
            // Without a version, Azure sends ETags in another form.
            Key::Anonymous if self.bucket.cloud == Cloud::Azure => drop(
                signed
                    .headers_mut()
                    .insert("x-ms-version", secret_header("2023-11-03")?),
            ),
            Key::Anonymous => {}
            Key::Bearer(token) => drop(
                signed
                    .headers_mut()
                    .insert(AUTHORIZATION, secret_header(&format!("Bearer {token}"))?),
            ),
            Key::Aws(key) => AwsAuthorizer::new(&key, "s3", &self.region)
                .try_authorize(&mut signed, None)
                .map_err(|_| failed())?,
            Key::Azure(key, account) => {
                check_room_for_sas(request.url(), &key)?;
                AzureAuthorizer::new(&key, &account)
                    .try_authorize(&mut signed)
                    .map_err(|_| failed())?
            }
        }
        *request.url_mut() = signed.uri().to_string().parse().map_err(|_| failed())?;
        *request.headers_mut() = signed.into_parts().0.headers;
        Ok(())
    }

    async fn reconsider(&self, _: &HeaderMap, sent_at: Instant) -> Result<bool> {
        let mut slot = self.grant.lock().await;
        match slot.as_ref().map(|grant| grant.got_at) {
            Some(got_at) if got_at > sent_at => return Ok(true),
            Some(got_at) if got_at.elapsed() < FRESH => return Ok(false),
            _ => *slot = Some(self.renew().await?),
        }
        Ok(true)
    }
}
