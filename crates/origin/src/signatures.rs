//! Finds a pin's signatures at its origin, whether or not the filters have selected them.

use futures::future::try_join_all;
use modelcache_manifest::{
    Error, Evidence, Origin, Pin, Reason, RelPath, Result,
    signature::{MAX_SIGNATURE_BYTES, SIGNATURE_FILE},
};
use url::Url;

use crate::{
    Credentials, Origins,
    bucket::{self, BucketClient},
    http::{Call, Http, RefusalMapper},
    hub::{self, Hub},
    oci, web,
};

impl Origins {
    /// A pin that has no origin has no signatures there.
    pub async fn signatures(&self, pin: &Pin, credentials: &Credentials) -> Result<Evidence> {
        let http = Http::new(&self.network, credentials)?;
        let paths = Vec::from_iter(pin.files().iter().map(|file| &file.path));
        match pin.origin() {
            Origin::Hub {
                endpoint,
                repo,
                commit,
            } => {
                let hub = Hub::new(&http, endpoint.clone(), credentials)?;
                let call_for = |name: &str| Ok(hub.file_call(repo, commit, name));
                beside_files(&http, &paths, call_for, hub::refusal).await
            }
            Origin::Bucket {
                bucket,
                url,
                region,
                folder,
            } => {
                let client = BucketClient::new(http.clone(), bucket, url, region, credentials);
                let call_for = |name: &str| Ok(client.object_call(&format!("{folder}{name}")));
                beside_files(&http, &paths, call_for, bucket::refusal).await
            }
            Origin::Http { url } => {
                let call_for = |name: &str| web::call(&beside(url, name), credentials);
                beside_files(&http, &paths, call_for, web::refusal).await
            }
            Origin::Image { url, digest, .. } => {
                oci::signatures::find(http, url, digest.parse()?, pin, credentials).await
            }
            Origin::RedactedHttp { .. } | Origin::Writer { .. } | Origin::Upload { .. } => {
                Ok(Evidence::default())
            }
        }
    }
}

/// Reads `model.sig`, and the signature of a file that is selected alone.
pub(crate) async fn beside_files(
    http: &Http,
    paths: &[&RelPath],
    call_for: impl Fn(&str) -> Result<Call>,
    map_refusal: RefusalMapper,
) -> Result<Evidence> {
    let mut calls = vec![call_for(SIGNATURE_FILE)?];
    if let [path] = paths {
        calls.push(call_for(&format!("{path}.sig"))?);
    }
    let reads = calls.iter().map(|call| read(http, call, map_refusal));
    let mut evidence = Evidence::default();
    for content in try_join_all(reads).await?.into_iter().flatten() {
        evidence.add_file(&content);
    }
    Ok(evidence)
}

/// Whether resolving a source reads its signatures too.
#[derive(Clone, Copy, PartialEq)]
pub enum Signatures {
    Skip,
    Read,
    /// A failure to read them is only logged.
    Try,
}

impl Signatures {
    /// Runs `reading` only if the signatures are wanted.
    pub(crate) async fn of(
        self,
        reading: impl Future<Output = Result<Evidence>>,
    ) -> Result<Evidence> {
        match self {
            Self::Skip => Ok(Evidence::default()),
            Self::Read => reading.await,
            Self::Try => Ok(reading.await.unwrap_or_else(|error| {
                tracing::warn!("{error}");
                Evidence::default()
            })),
        }
    }
}

/// The query stays, since it may grant access to the whole folder.
fn beside(url: &Url, name: &str) -> Url {
    let mut url = url.clone();
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.pop().push(name);
    }
    url
}

/// A bucket denies access to a missing object, if the caller may not list it.
pub(crate) fn is_absent(error: &Error) -> bool {
    matches!(error.reason, Reason::SourceNotFound | Reason::AccessDenied)
}

/// Reads no more than it takes to see that a signature is too large.
pub(crate) async fn read(
    http: &Http,
    call: &Call,
    map_refusal: RefusalMapper,
) -> Result<Option<Vec<u8>>> {
    let limit = MAX_SIGNATURE_BYTES as u64 + 1;
    match http.fetch_start(call, map_refusal, limit).await {
        Ok(fetched) => Ok(Some(fetched.content)),
        Err(error) if is_absent(&error) => Ok(None),
        Err(error) => Err(error.about("its signature")),
    }
}
