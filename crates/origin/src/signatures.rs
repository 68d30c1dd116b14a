//! Finds a pin's signatures at its origin, whether or not the filters have selected them.

use futures::future::try_join_all;
use modelcache_manifest::{
    Error, Evidence, Origin, Pin, Reason, Result,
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
        let names = names_of_signatures(pin);
        let names = names.iter().map(String::as_str);
        let (calls, refusal): (Vec<Call>, RefusalMapper) = match pin.origin() {
            Origin::Hub {
                endpoint,
                repo,
                commit,
            } => {
                let hub = Hub::new(&http, endpoint.clone(), credentials)?;
                let calls = names.map(|name| hub.file_call(repo, commit, name));
                (calls.collect(), hub::refusal)
            }
            Origin::Bucket {
                bucket,
                url,
                region,
                folder,
            } => {
                let client = BucketClient::new(http.clone(), bucket, url, region, credentials);
                let calls = names.map(|name| client.object_call(&format!("{folder}{name}")));
                (calls.collect(), bucket::refusal)
            }
            Origin::Http { url } => {
                let calls = names.map(|name| web::call(&beside(url, name), credentials));
                (calls.collect::<Result<_>>()?, web::refusal)
            }
            Origin::Image { url, digest, .. } => {
                return oci::signatures::find(http, url, digest.parse()?, pin, credentials).await;
            }
            Origin::RedactedHttp { .. } | Origin::Writer { .. } | Origin::Upload { .. } => {
                return Ok(Evidence::default());
            }
        };

        let reads = calls.iter().map(|call| read(&http, call, refusal));
        let mut evidence = Evidence::default();
        for content in try_join_all(reads).await?.into_iter().flatten() {
            evidence.add_file(&content);
        }
        Ok(evidence)
    }
}

fn names_of_signatures(pin: &Pin) -> Vec<String> {
    match pin.files() {
        [file] => vec![SIGNATURE_FILE.into(), format!("{}.sig", file.path)],
        _ => vec![SIGNATURE_FILE.into()],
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
