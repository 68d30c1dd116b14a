//! Resolves and reads models in S3, Google Cloud Storage and Azure Blob Storage.
//!
//! object_store signs the requests and reads the clouds' keys. The requests go over our own
//! connections, as every origin's do. We also parse the listings ourselves, since object_store's
//! paths cannot tell a folder's marker from an empty file.
//!
//! A resolve lists the folder page by page, and then probes the selected objects concurrently. The
//! only state is the current key, which a `Session` holds in memory.
//!
//! - `s3`, `gcs`, `azure`: each cloud's addresses, listing format and credentials.
//! - `session`: signing requests, and renewing the key.
//! - `exchange`, `sts`: getting a key from a token service or a metadata service.
//! - `object`: describing one object, and reading its pinned version.
//! - `refusal`: the clouds' errors, and their remedies.

mod azure;
pub mod exchange;
mod gcs;
mod object;
mod refusal;
mod s3;
mod session;
mod sts;

use std::{collections::HashSet, num::NonZero, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use modelcache_manifest::{
    Bucket, BucketSource, Check, Cloud, Digest, Error, Origin, Pin, PinnedFile, Reason, RelPath,
    Request, Result, Warning, WarningReason, quoted,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use url::Url;

use self::{object::Description, refusal::refusal, session::Session};
use crate::{
    Credentials, Resolved,
    http::{Call, Http, misbehaved},
    listing::{Listing, check_shards},
};

const PROBES_AT_ONCE: usize = 32;
const MAX_PAGES: usize = 50_000;
/// The characters that are percent-encoded. Signatures are computed over exactly this encoding.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// Appends `suffix`, which must be escaped already and start with `/` or `?`.
fn join_url(root: &Url, suffix: &str) -> Url {
    let root = root.as_str().trim_end_matches('/');
    Url::parse(&format!("{root}{suffix}")).expect("a URL stays one")
}

/// Parses XML. Elements that are out of order are buffered, so their number has a limit.
pub fn from_xml<T: DeserializeOwned>(content: &[u8]) -> Result<T, quick_xml::DeError> {
    let mut deserializer = quick_xml::de::Deserializer::from_reader(content);
    deserializer.event_buffer_size(NonZero::new(50_000));
    T::deserialize(&mut deserializer)
}

/// One page of a listing.
struct Page {
    /// Each object's key and size.
    objects: Vec<(String, u64)>,
    next_token: Option<String>,
}

/// Returns `None` if the content is not a complete page.
type PageParser = fn(&[u8]) -> Option<Page>;

/// How a cloud lists a bucket.
struct ListApi {
    /// What follows the bucket's URL in the request for the first page.
    query: &'static str,
    token_parameter: &'static str,
    parse_page: PageParser,
}

impl ListApi {
    fn of(cloud: Cloud) -> Self {
        match cloud {
            Cloud::S3 => Self {
                query: "?list-type=2&encoding-type=url",
                token_parameter: "continuation-token",
                parse_page: s3::parse_page,
            },
            Cloud::Gcs => Self {
                query: "/o?maxResults=1000",
                token_parameter: "pageToken",
                parse_page: gcs::parse_page,
            },
            Cloud::Azure => Self {
                query: "?restype=container&comp=list",
                token_parameter: "marker",
                parse_page: azure::parse_page,
            },
        }
    }
}

/// The bucket's URL, at the endpoint that the credentials name.
fn locate(bucket: &Bucket, region: &str, credentials: &Credentials) -> Result<Url> {
    match bucket.cloud {
        Cloud::S3 => s3::locate(&bucket.name, region, credentials),
        Cloud::Gcs => gcs::locate(&bucket.name, credentials),
        Cloud::Azure => azure::locate(bucket, credentials),
    }
}

/// Lists, describes and reads the objects of one bucket.
#[derive(Clone)]
pub struct BucketClient {
    http: Arc<Http>,
    session: Arc<Session>,
}

impl BucketClient {
    pub fn new(
        http: Arc<Http>,
        bucket: &Bucket,
        url: &Url,
        region: &str,
        credentials: &Credentials,
    ) -> Self {
        Self {
            session: Arc::new(Session::new(http.clone(), bucket, url, region, credentials)),
            http,
        }
    }

    fn cloud(&self) -> Cloud {
        self.session.bucket.cloud
    }

    fn call(&self, suffix: &str) -> Call {
        let call = Call {
            is_to_bucket: true,
            ..Call::get(join_url(&self.session.url, suffix))
        };
        call.signed_by(self.session.clone())
    }

    fn object_call(&self, key: &str) -> Call {
        match self.cloud() {
            Cloud::Gcs => self.call(&format!("/o/{}?alt=media", escape(key))),
            Cloud::S3 | Cloud::Azure => self.call(&format!("/{}", escape(key).replace("%2F", "/"))),
        }
    }

    /// Lists the files below `folder`, which is empty or ends in a slash.
    async fn list<'a>(&self, folder: &str, request: &'a Request) -> Result<Listing<'a, RelPath>> {
        let mut listing = Listing::new(request);
        let mut found = Vec::new();
        let mut seen_tokens = HashSet::new();
        let mut token = None::<String>;
        loop {
            let page = self.fetch_page(folder, token.as_deref()).await?;
            listing.count_entries(page.objects.len())?;
            for (key, size) in page.objects {
                let Some(path) = key.strip_prefix(folder) else {
                    return Err(self.bad_listing("strays from the folder"));
                };
                found.push((path.to_owned(), size));
            }

            let Some(next) = page.next_token else { break };
            if !seen_tokens.insert(next.clone()) || seen_tokens.len() > MAX_PAGES {
                return Err(self.bad_listing("never ends"));
            }
            token = Some(next);
        }

        for path in without_markers(&found) {
            listing.add(path, true, || path.parse())?;
        }
        Ok(listing)
    }

    async fn fetch_page(&self, folder: &str, token: Option<&str>) -> Result<Page> {
        let api = ListApi::of(self.cloud());
        let mut query = api.query.to_owned();
        if !folder.is_empty() {
            query.push_str(&format!("&prefix={}", escape(folder)));
        }
        if let Some(token) = token {
            query.push_str(&format!("&{}={}", api.token_parameter, escape(token)));
        }

        let content = self.http.fetch(&self.call(&query), refusal).await?.content;
        (api.parse_page)(&content).ok_or_else(|| self.bad_listing("is cut off or malformed"))
    }

    fn bad_listing(&self, how: &str) -> Error {
        misbehaved(&self.session.url, format!("gives a listing that {how}"))
    }
}

/// Drops the markers, which are the empty objects that tools create to represent a folder. A
/// marker's name ends in a slash or in Hadoop's suffix, or equals the name of a folder.
fn without_markers(found: &[(String, u64)]) -> impl Iterator<Item = &str> {
    let folders: HashSet<_> = found
        .iter()
        .flat_map(|(path, _)| path.match_indices('/').map(|(end, _)| &path[..end]))
        .collect();
    let is_marker = move |path: &str, size| {
        path.is_empty()
            || path.ends_with('/')
            || (size == 0 && (path.ends_with("_$folder$") || folders.contains(path)))
    };

    found
        .iter()
        .filter(move |(path, size)| !is_marker(path, *size))
        .map(|(path, _)| path.as_str())
}

pub async fn resolve(
    http: Arc<Http>,
    source: &BucketSource,
    request: &Request,
    credentials: &Credentials,
) -> Result<Resolved> {
    let bucket = source.bucket.clone();
    let region = if bucket.cloud == Cloud::S3 {
        s3::find_region(&http, &bucket.name, credentials).await?
    } else {
        String::new()
    };
    let url = locate(&bucket, &region, credentials)?;
    let client = BucketClient::new(http, &bucket, &url, &region, credentials);

    let (folder, listing) = list_source(&client, source, request).await?;
    listing.check_selection(None)?;
    let call_for = |path: &str| Some(client.object_call(&format!("{folder}{path}")));
    check_shards(&listing.listed, &client.http, call_for, refusal).await?;

    let mut warnings = listing.warnings();
    let described = describe_all(&client, &folder, listing.selected).await?;
    let mut files = Vec::new();
    for (path, description) in described {
        warnings.extend(compression_warning(&path, &description));
        files.push(pinned_file(path, description, request.sha256)?);
    }
    if files.is_empty() {
        return Err(not_found());
    }

    let origin = Origin::Bucket {
        bucket,
        url,
        region,
        folder,
    };
    Ok(Resolved {
        request: request.clone(),
        pin: Pin::new(origin, files)?,
        warnings,
    })
}

/// Lists the source as a folder, or else as one object. Also returns the folder that the listing's
/// paths are relative to.
async fn list_source<'a>(
    client: &BucketClient,
    source: &BucketSource,
    request: &'a Request,
) -> Result<(String, Listing<'a, RelPath>)> {
    let folder = match &source.key {
        Some(key) => format!("{key}/"),
        None => String::new(),
    };
    let list_error = match client.list(&folder, request).await {
        Ok(listing) if !listing.listed.is_empty() => return Ok((folder, listing)),
        Ok(_) => None,
        Err(error) => {
            // Credentials may have the right to read one object but not to list, which Azure
            // refuses with a 404.
            let is_refused = matches!(error.reason, Reason::AccessDenied | Reason::SourceNotFound);
            if !is_refused || source.key.is_none() {
                return Err(error);
            }
            Some(error)
        }
    };
    list_one_object(client, source, request, list_error).await
}

/// Lists a source that names one object. If that is missing or unreadable, `list_error` from the
/// attempt to list it as a folder is the preferred error.
async fn list_one_object<'a>(
    client: &BucketClient,
    source: &BucketSource,
    request: &'a Request,
    list_error: Option<Error>,
) -> Result<(String, Listing<'a, RelPath>)> {
    let key = source.key.as_ref().ok_or_else(not_found)?.as_str();
    match client.describe(key).await {
        Ok(Some(_)) => {}
        Err(error) if error.reason == Reason::AccessDenied => {
            return Err(list_error.unwrap_or(error));
        }
        Err(error) if error.reason != Reason::SourceNotFound => return Err(error),
        Ok(None) | Err(_) => return Err(list_error.unwrap_or_else(not_found)),
    }

    let name_start = key.rfind('/').map_or(0, |slash| slash + 1);
    let (folder, name) = key.split_at(name_start);
    let mut listing = Listing::new(request);
    listing.add(name, true, || name.parse())?;
    Ok((folder.into(), listing))
}

/// Describes the objects concurrently, and drops any that turns out to be a folder's marker.
async fn describe_all(
    client: &BucketClient,
    folder: &str,
    paths: Vec<RelPath>,
) -> Result<Vec<(RelPath, Description)>> {
    let describe = |path: RelPath| {
        let client = client.clone();
        let key = format!("{folder}{path}");
        async move {
            let description = client
                .describe(&key)
                .await
                .map_err(|error| error.about(&path))?;
            Ok::<_, Error>(description.map(|description| (path, description)))
        }
    };
    let described: Vec<_> = stream::iter(paths)
        .map(describe)
        .buffered(PROBES_AT_ONCE)
        .try_collect()
        .await?;
    Ok(described.into_iter().flatten().collect())
}

/// Warns of an object that is stored compressed although its name does not say so. It is delivered
/// as it is stored, which is also what boto3 does.
fn compression_warning(path: &RelPath, description: &Description) -> Option<Warning> {
    let coding = description.compression.as_ref()?;
    let is_named_compressed = ["gz", ".zst", ".br"]
        .iter()
        .any(|suffix| path.as_str().ends_with(suffix));
    if is_named_compressed {
        return None;
    }

    let message = format!(
        "{} is stored as {coding}, and is delivered so; upload it plain",
        quoted(path.as_str())
    );
    Some(Warning::new(WarningReason::BrokenFile, message))
}

fn pinned_file(
    path: RelPath,
    description: Description,
    sha256: Option<Digest>,
) -> Result<PinnedFile> {
    let check = match sha256 {
        Some(asked) => with_digest(description.check, asked, &path)?,
        None => description.check,
    };
    let checksum = if check.is_digest() {
        None
    } else {
        description.checksum
    };
    Ok(PinnedFile {
        checksum,
        version: description.version,
        ..PinnedFile::new(path, description.size, check)
    })
}

/// Adds the user's digest to a check. Fails if the origin states another digest.
fn with_digest(check: Check, asked: Digest, path: &RelPath) -> Result<Check> {
    match check {
        Check::EtagAndSha256(_, actual) if actual != asked => {
            let message = format!(
                "{path} should have SHA-256 {asked}, but the origin's has {actual}; check both"
            );
            Err(Error::new(Reason::DigestMismatch, message))
        }
        Check::Etag(etag) | Check::EtagAndSha256(etag, _) => Ok(Check::EtagAndSha256(etag, asked)),
        _ => Ok(Check::Sha256(asked)),
    }
}

fn not_found() -> Error {
    let message = "the bucket has no such object, and no file in such a folder; \
                   check the path, and its case";
    Error::new(Reason::SourceNotFound, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markers_are_dropped_and_empty_files_kept() {
        let found = [
            ("", 0),
            ("a/", 0),
            ("b", 0),
            ("b/empty", 0),
            ("c_$folder$", 0),
            ("d", 0),
            ("dd/x", 1),
        ];
        let found = found.map(|(path, size)| (path.to_owned(), size));
        assert_eq!(
            without_markers(&found).collect::<Vec<_>>(),
            ["b/empty", "d", "dd/x"]
        );
    }

    #[test]
    fn an_incomplete_page_is_rejected() {
        let s3 = "<ListBucketResult><IsTruncated>false</IsTruncated>\
                  <Contents><Key>a</Key><Size>1</Size></Contents></ListBucketResult>";
        let azure = "<EnumerationResults><Blobs><Blob><Name>a</Name>\
                     <Properties><Content-Length>1</Content-Length></Properties>\
                     </Blob></Blobs><NextMarker/></EnumerationResults>";
        let gcs = concat!(
            r#"{"kind": "storage#objects", "#,
            r#""items": [{"name": "a", "size": "1", "generation": "1"}]}"#
        );
        for (complete, parse) in [
            (s3, s3::parse_page as PageParser),
            (azure, azure::parse_page),
            (gcs, gcs::parse_page),
        ] {
            let page = parse(complete.as_bytes()).unwrap();
            assert!(page.objects == [("a".into(), 1)] && page.next_token.is_none());

            for end in 0..complete.len() {
                assert!(parse(&complete.as_bytes()[..end]).is_none(), "{complete}");
            }
            for other in ["<html><body>Log in</body></html>", "{}"] {
                assert!(parse(other.as_bytes()).is_none());
            }
        }
        assert!(s3::parse_page(s3.replace("false", "true").as_bytes()).is_none());
    }
}
