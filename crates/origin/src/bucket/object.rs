//! One object: what its bucket says of it, and reading the version that was pinned.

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

use super::{Objects, escape, gcs, refusal};
use crate::{
    Body, FileSource, RETRY_RESOLVE_FOR, RetryPolicy, checksums,
    file::{HttpFile, changed},
    headers,
    http::Call,
    web,
};

pub struct Description {
    pub size: Option<u64>,
    pub check: Check,
    pub checksum: Option<Checksum>,
    pub version: Option<String>,
    /// The coding that it is stored in, and sent in.
    pub compression: Option<String>,
}

fn with_parameter(mut call: Call, name: &str, value: &str) -> Call {
    let before = call
        .url
        .query()
        .map(|query| format!("{query}&"))
        .unwrap_or_default();
    call.url
        .set_query(Some(&format!("{before}{name}={}", escape(value))));
    call
}

/// An ETag is never a digest, and nor is the checksum of a multipart upload, which hashes the parts' own.
fn whole_sha256(headers: &HeaderMap) -> Option<Digest> {
    let checksum = headers::text(headers, "x-amz-checksum-sha256")
        .filter(|_| headers::text(headers, "etag").is_some_and(|it| !it.contains('-')))?;
    BASE64_STANDARD
        .decode(checksum)
        .ok()?
        .try_into()
        .ok()
        .map(Digest)
}

impl Objects {
    /// Also proves that these credentials can read it, which a listing does not, and only then may a fetch be skipped.
    /// `None` if it only stands for a folder.
    pub(super) async fn describe(&self, key: &str) -> Result<Option<Description>> {
        if self.cloud() == Cloud::Gcs {
            return self
                .describe_at_gcs(&self.metadata_call(key))
                .await
                .map(Some);
        }
        let mut call = self.object_call(key);
        if self.cloud() == Cloud::S3 {
            call.headers
                .insert("x-amz-checksum-mode", HeaderValue::from_static("ENABLED"));
        }
        let (headers, size) = match RetryPolicy::new(RETRY_RESOLVE_FOR)
            .retry(|| web::probe(&self.http, &call, refusal))
            .await
        {
            // A store that fails on every HEAD may still answer GET, with no checksum.
            Err(error) if error.reason == Reason::OriginUnavailable => {
                web::probe(
                    &self.http,
                    &Call {
                        is_to_bucket: false,
                        ..call
                    },
                    refusal,
                )
                .await?
            }
            outcome => outcome?,
        };
        let is_folder = headers::text(&headers, "x-ms-meta-hdi_isfolder") == Some("true")
            || headers::text(&headers, "content-type")
                .is_some_and(|kind| kind.starts_with("application/x-directory"));
        if is_folder && size.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let check = match (
            web::validator(&headers, SystemTime::now()),
            whole_sha256(&headers),
        ) {
            (Check::Etag(etag), Some(sha256)) => Check::EtagAndSha256(etag, sha256),
            (check, _) => check,
        };
        let checksum = match (
            checksums::stated(&headers),
            checksums::of_s3(&headers),
            size,
        ) {
            (None, Some((checksum, Some(parts))), Some(size)) => {
                let part_bytes = self.part_bytes(key, size, parts).await?;
                part_bytes.map(|_| Checksum {
                    part_bytes,
                    ..checksum
                })
            }
            (whole, ..) => whole,
        };
        // S3 calls the version of an unversioned object "null", and overwrites it.
        let version = ["x-amz-version-id", "x-ms-version-id"]
            .iter()
            .find_map(|name| headers::text(&headers, name));
        let version = version
            .filter(|id| !["", "null"].contains(id))
            .map(String::from);
        let compression = headers::compression(&headers).map(String::from);
        Ok(Some(Description {
            size,
            check,
            checksum,
            version,
            compression,
        }))
    }

    fn metadata_call(&self, key: &str) -> Call {
        self.call(&format!("/o/{}", escape(key)))
    }

    async fn describe_at_gcs(&self, call: &Call) -> Result<Description> {
        gcs::describe(&self.http.fetch(call, refusal).await?.1, &self.session.url)
    }

    /// The size of the parts of a multipart upload, if they seem to have one size. S3 tells that for one part at a time.
    async fn part_bytes(&self, key: &str, size: u64, parts: u64) -> Result<Option<NonZero<u64>>> {
        if parts <= 1 {
            return Ok(NonZero::new(size));
        }
        let Some(first) = self
            .bytes_of_part(key, 1)
            .await?
            .filter(|first| size.div_ceil(first.get()) == parts)
        else {
            return Ok(None);
        };
        let samples = BTreeSet::from([2, parts / 2 + 1, parts - 1, parts])
            .into_iter()
            .filter(|number| *number > 1);
        let is_as_expected = async |number: u64| {
            let expected = first.get().min(size - (number - 1) * first.get());
            Ok::<_, Error>(self.bytes_of_part(key, number).await? == NonZero::new(expected))
        };
        Ok(try_join_all(samples.map(is_as_expected))
            .await?
            .into_iter()
            .all(|fits| fits)
            .then_some(first))
    }

    async fn bytes_of_part(&self, key: &str, number: u64) -> Result<Option<NonZero<u64>>> {
        let call = with_parameter(
            Call {
                method: Method::HEAD,
                ..self.object_call(key)
            },
            "partNumber",
            &number.to_string(),
        );
        let response = RetryPolicy::new(RETRY_RESOLVE_FOR)
            .retry(|| self.http.send(&call))
            .await?
            .response;
        let bytes =
            headers::content_length(response.headers()).filter(|_| response.status().is_success());
        Ok(bytes.and_then(NonZero::new))
    }

    pub fn file(&self, key: String, file: &PinnedFile) -> Arc<dyn FileSource> {
        let call = self.object_call(&key);
        let reader = |call| match self.cloud() {
            Cloud::Gcs => HttpFile::new(&self.http, call, file, refusal),
            Cloud::S3 | Cloud::Azure => {
                HttpFile::new(&self.http, call, file, refusal).allowing_compression()
            }
        };
        let (latest, pinned) = match (&file.check, &file.version) {
            (Check::Generation(number), _) => (
                with_parameter(call.clone(), "ifGenerationMatch", number),
                with_parameter(call, "generation", number),
            ),
            (_, Some(id)) => {
                let name = if self.cloud() == Cloud::Azure {
                    "versionid"
                } else {
                    "versionId"
                };
                (call.clone(), with_parameter(call, name, id))
            }
            (_, None) => return Arc::new(reader(call)),
        };
        Arc::new(Versioned {
            latest: reader(latest),
            pinned: reader(pinned),
            is_replaced: AtomicBool::new(false),
            objects: self.clone(),
            key,
            check: file.check.clone(),
        })
    }
}

/// Reads the latest version while that is the pinned one, since to name a version takes a further right at S3.
struct Versioned {
    latest: HttpFile,
    pinned: HttpFile,
    is_replaced: AtomicBool,
    objects: Objects,
    key: String,
    check: Check,
}

#[async_trait::async_trait]
impl FileSource for Versioned {
    async fn open(&self, range: Option<Range<u64>>) -> Result<Body> {
        if self.is_replaced.load(Relaxed) {
            return self.pinned.open(range).await;
        }
        // Without the right to list, a deleted object is a 403.
        let may_be_replaced = [
            Reason::SourceChanged,
            Reason::SourceNotFound,
            Reason::AccessDenied,
        ];
        let error = match self.latest.open(range.clone()).await {
            Err(error) if may_be_replaced.contains(&error.reason) => error,
            outcome => return outcome,
        };
        let outcome = self.pinned.open(range).await;
        self.is_replaced.fetch_or(outcome.is_ok(), Relaxed);
        outcome.map_err(|second| {
            if second.reason.is_transient() {
                second
            } else {
                error
            }
        })
    }

    async fn confirm(&self) -> Result<()> {
        let Check::Generation(number) = &self.check else {
            return if self.is_replaced.load(Relaxed) {
                &self.pinned
            } else {
                &self.latest
            }
            .confirm()
            .await;
        };
        // Each range asked for this generation, but some servers ignore the question.
        let call = with_parameter(self.objects.metadata_call(&self.key), "generation", number);
        match self.objects.describe_at_gcs(&call).await {
            Ok(now) if now.check == self.check => Ok(()),
            Err(error) if error.reason != Reason::SourceNotFound => Err(error),
            _ => Err(changed("it has another generation now".into())),
        }
    }
}
