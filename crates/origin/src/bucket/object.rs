//! Describes one object in a bucket, and reads the version of it that was pinned.

use std::{
    collections::BTreeSet,
    num::NonZero,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::future::try_join_all;
use modelcache_manifest::{Check, Checksum, Cloud, Digest, Error, PinnedFile, Reason, Result};
use reqwest::{
    Method,
    header::{HeaderMap, HeaderValue},
};

use super::{address::escape, answers::Description, client::BucketClient, gcs, refusal::refusal};
use crate::{
    Body, FileSource, RetryPolicy, checksums,
    file::{HttpFile, source_changed},
    headers,
    http::{Call, Expected},
    retry::RETRY_RESOLVE_FOR,
    web::{self, Probe},
};

fn with_parameter(mut call: Call, name: &str, value: &str) -> Call {
    let existing = call
        .url
        .query()
        .map(|query| format!("{query}&"))
        .unwrap_or_default();
    let query = format!("{existing}{name}={}", escape(value));
    call.url.set_query(Some(&query));
    call
}

/// The SHA-256 of the object's content, if S3 states it. An ETag is never a digest. Nor is the
/// checksum of a multipart upload, which hashes the parts' checksums.
fn content_sha256(headers: &HeaderMap) -> Option<Digest> {
    let is_multipart = headers::text(headers, "etag")?.contains('-');
    if is_multipart {
        return None;
    }

    let encoded = headers::text(headers, "x-amz-checksum-sha256")?;
    let bytes = BASE64_STANDARD.decode(encoded).ok()?;
    bytes.try_into().ok().map(Digest)
}

fn version_id(headers: &HeaderMap) -> Option<String> {
    let id = ["x-amz-version-id", "x-ms-version-id"]
        .iter()
        .find_map(|name| headers::text(headers, name))?;
    match id {
        // S3 calls the version of an unversioned object "null", and overwrites that version.
        "" | "null" => None,
        id => Some(id.to_owned()),
    }
}

fn is_labelled_as_folder(headers: &HeaderMap) -> bool {
    headers::text(headers, "x-ms-meta-hdi_isfolder") == Some("true")
        || headers::text(headers, "content-type")
            .is_some_and(|kind| kind.starts_with("application/x-directory"))
}

impl BucketClient {
    /// Describes an object, or returns `None` if it is only a folder's marker.
    ///
    /// Unlike a listing, this proves that the credentials can read the object. A fetch may be
    /// skipped only with that proof.
    pub(super) async fn describe(&self, key: &str) -> Result<Option<Description>> {
        if self.cloud() == Cloud::Gcs {
            let description = self.describe_at_gcs(&self.metadata_call(key)).await?;
            return Ok(Some(description));
        }

        let Probe { headers, size } = self.probe(key).await?;
        if is_labelled_as_folder(&headers) && size.unwrap_or(0) == 0 {
            return Ok(None);
        }

        let validator = web::validator(&headers, SystemTime::now());
        let check = match (validator, content_sha256(&headers)) {
            (Check::Etag(etag), Some(sha256)) => Check::EtagAndSha256(etag, sha256),
            (check, _) => check,
        };
        let checksum = match checksums::stated(&headers) {
            Some(checksum) => Some(checksum),
            None => self.multipart_checksum(key, &headers, size).await?,
        };
        Ok(Some(Description {
            size,
            check,
            checksum,
            version: version_id(&headers),
            compression: headers::compression(&headers).map(String::from),
        }))
    }

    async fn probe(&self, key: &str) -> Result<Probe> {
        let mut call = self.object_call(key);
        if self.cloud() == Cloud::S3 {
            let enabled = HeaderValue::from_static("ENABLED");
            call.headers.insert("x-amz-checksum-mode", enabled);
        }

        let outcome = web::probe_with_retries(&self.http, &call, refusal).await;
        match outcome {
            // A store that fails on every HEAD may still answer GET, though with no checksum.
            Err(error) if error.reason == Reason::OriginUnavailable => {
                call.is_to_bucket = false;
                web::probe(&self.http, &call, refusal).await
            }
            outcome => outcome,
        }
    }

    fn metadata_call(&self, key: &str) -> Call {
        self.call(&format!("/o/{}", escape(key)))
    }

    async fn describe_at_gcs(&self, call: &Call) -> Result<Description> {
        let content = self
            .http
            .fetch(call, Expected::Small, refusal)
            .await?
            .content;
        gcs::parse_description(&content, &self.session.url)
    }

    /// The checksum of a multipart upload. It can be verified only if the parts' size is known.
    async fn multipart_checksum(
        &self,
        key: &str,
        headers: &HeaderMap,
        size: Option<u64>,
    ) -> Result<Option<Checksum>> {
        if let Some(s3) = checksums::of_s3(headers)
            && let Some(parts) = s3.parts
            && let Some(size) = size
            && let Some(part_bytes) = self.uniform_part_size(key, size, parts).await?
        {
            return Ok(Some(Checksum {
                part_bytes: Some(part_bytes),
                ..s3.checksum
            }));
        }
        Ok(None)
    }

    /// The size of a multipart upload's parts, if they seem to have one size. Only a few parts are
    /// sampled, since S3 gives the size of one part per request.
    async fn uniform_part_size(
        &self,
        key: &str,
        size: u64,
        parts: u64,
    ) -> Result<Option<NonZero<u64>>> {
        if parts <= 1 {
            return Ok(NonZero::new(size));
        }
        let Some(first) = self.part_size(key, 1).await? else {
            return Ok(None);
        };
        if size.div_ceil(first.get()) != parts {
            return Ok(None);
        }

        let samples = BTreeSet::from([2, parts / 2 + 1, parts - 1, parts])
            .into_iter()
            .filter(|number| *number > 1);
        let has_expected_size = async |number: u64| {
            let expected = first.get().min(size - (number - 1) * first.get());
            Ok::<_, Error>(self.part_size(key, number).await? == NonZero::new(expected))
        };
        let results = try_join_all(samples.map(has_expected_size)).await?;
        let is_uniform = !results.contains(&false);
        Ok(is_uniform.then_some(first))
    }

    async fn part_size(&self, key: &str, number: u64) -> Result<Option<NonZero<u64>>> {
        let head = Call {
            method: Method::HEAD,
            ..self.object_call(key)
        };
        let call = with_parameter(head, "partNumber", &number.to_string());
        let reply = RetryPolicy::new(RETRY_RESOLVE_FOR)
            .retry(|| self.http.send(&call))
            .await?;

        if !reply.response.status().is_success() {
            return Ok(None);
        }
        Ok(headers::content_length(reply.response.headers()).and_then(NonZero::new))
    }

    pub fn file(&self, key: String, file: &PinnedFile) -> Arc<dyn FileSource> {
        let mut latest = self.object_call(&key);
        let mut pinned = latest.clone();
        if let Check::Generation(number) = &file.check {
            latest = with_parameter(latest, "ifGenerationMatch", number);
            pinned = with_parameter(pinned, "generation", number);
        } else if let Some(id) = &file.version {
            let name = match self.cloud() {
                Cloud::Azure => "versionid",
                Cloud::S3 | Cloud::Gcs => "versionId",
            };
            pinned = with_parameter(pinned, name, id);
        } else {
            return Arc::new(self.http_file(latest, file));
        }

        Arc::new(VersionedObject {
            latest: self.http_file(latest, file),
            pinned: self.http_file(pinned, file),
            is_replaced: AtomicBool::new(false),
            client: self.clone(),
            key,
            check: file.check.clone(),
        })
    }

    fn http_file(&self, call: Call, file: &PinnedFile) -> HttpFile {
        let http_file = HttpFile::new(&self.http, call, file, refusal).without_download_link();
        match self.cloud() {
            Cloud::Gcs => http_file,
            Cloud::S3 | Cloud::Azure => http_file.allowing_compression(),
        }
    }
}

/// An object whose pinned version has an id. It is read as the latest version until it has been
/// replaced, since naming a version needs an extra permission at S3.
struct VersionedObject {
    latest: HttpFile,
    pinned: HttpFile,
    is_replaced: AtomicBool,
    client: BucketClient,
    key: String,
    check: Check,
}

#[async_trait::async_trait]
impl FileSource for VersionedObject {
    async fn open(&self, range: Option<Range<u64>>) -> Result<Body> {
        if self.is_replaced.load(Relaxed) {
            return self.pinned.open(range).await;
        }

        // Without the right to list, a request for a deleted object gets a 403.
        let may_mean_replaced = [
            Reason::SourceChanged,
            Reason::SourceNotFound,
            Reason::AccessDenied,
        ];
        let latest_error = match self.latest.open(range.clone()).await {
            Err(error) if may_mean_replaced.contains(&error.reason) => error,
            outcome => return outcome,
        };

        match self.pinned.open(range).await {
            Ok(body) => {
                self.is_replaced.store(true, Relaxed);
                Ok(body)
            }
            Err(error) if error.reason.is_transient() => Err(error),
            Err(_) => Err(latest_error),
        }
    }

    async fn confirm(&self) -> Result<()> {
        let Check::Generation(number) = &self.check else {
            let file = if self.is_replaced.load(Relaxed) {
                &self.pinned
            } else {
                &self.latest
            };
            return file.confirm().await;
        };

        // Each range asked for this generation, but some servers ignore that parameter.
        let call = with_parameter(self.client.metadata_call(&self.key), "generation", number);
        match self.client.describe_at_gcs(&call).await {
            Ok(now) if now.check == self.check => Ok(()),
            Err(error) if error.reason != Reason::SourceNotFound => Err(error),
            _ => Err(source_changed("it has another generation now".into())),
        }
    }
}
