//! S3, Google Cloud Storage and Azure Blob Storage.
//!
//! object_store signs the requests and reads the clouds' keys. They travel over our own connections, as every origin's
//! do, and we read the listings ourselves: its paths cannot tell a folder's marker from an empty file.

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
/// Signatures are made over exactly this spelling.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// `rest` is escaped already, and starts with `/` or `?`.
fn below(root: &Url, rest: &str) -> Url {
    Url::parse(&format!("{}{rest}", root.as_str().trim_end_matches('/'))).expect("a URL stays one")
}

/// Elements that are out of order are buffered, so their number has a limit.
pub fn from_xml<T: DeserializeOwned>(content: &[u8]) -> Result<T, quick_xml::DeError> {
    let mut deserializer = quick_xml::de::Deserializer::from_reader(content);
    deserializer.event_buffer_size(NonZero::new(50_000));
    T::deserialize(&mut deserializer)
}

struct Page {
    /// Each key with its size.
    objects: Vec<(String, u64)>,
    next: Option<String>,
}

/// `None` if the answer is not a whole page.
type PageReader = fn(&[u8]) -> Option<Page>;

/// Where a bucket is, as the credentials say.
fn locate(bucket: &Bucket, region: &str, credentials: &Credentials) -> Result<Url> {
    match bucket.cloud {
        Cloud::S3 => s3::locate(&bucket.name, region, credentials),
        Cloud::Gcs => gcs::locate(&bucket.name, credentials),
        Cloud::Azure => azure::locate(bucket, credentials),
    }
}

#[derive(Clone)]
pub struct Objects {
    http: Arc<Http>,
    session: Arc<Session>,
}

impl Objects {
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

    fn call(&self, rest: &str) -> Call {
        Call {
            is_to_bucket: true,
            ..Call::get(below(&self.session.url, rest))
        }
        .signed_by(self.session.clone())
    }

    fn object_call(&self, key: &str) -> Call {
        match self.cloud() {
            Cloud::Gcs => self.call(&format!("/o/{}?alt=media", escape(key))),
            Cloud::S3 | Cloud::Azure => self.call(&format!("/{}", escape(key).replace("%2F", "/"))),
        }
    }

    /// The files below `folder`, which is empty or ends in a slash.
    async fn list<'a>(&self, folder: &str, request: &'a Request) -> Result<Listing<'a, RelPath>> {
        let mut listing = Listing::new(request);
        let mut tokens = HashSet::new();
        let mut token = None::<String>;
        let mut found = Vec::new();
        let broken =
            |how: &str| misbehaved(&self.session.url, format!("gives a listing that {how}"));
        loop {
            let (query, token_name, parse): (_, _, PageReader) = match self.cloud() {
                Cloud::S3 => (
                    "?list-type=2&encoding-type=url",
                    "continuation-token",
                    s3::page,
                ),
                Cloud::Gcs => ("/o?maxResults=1000", "pageToken", gcs::page),
                Cloud::Azure => ("?restype=container&comp=list", "marker", azure::page),
            };
            let parameters = [
                ("prefix", Some(folder).filter(|it| !it.is_empty())),
                (token_name, token.as_deref()),
            ];
            let parameters: String = parameters
                .iter()
                .filter_map(|(name, value)| Some(format!("&{name}={}", escape((*value)?))))
                .collect();
            let content = self
                .http
                .fetch(&self.call(&format!("{query}{parameters}")), refusal)
                .await?
                .1;
            let page = parse(&content).ok_or_else(|| broken("is cut off or malformed"))?;
            listing.count(page.objects.len())?;
            for (key, size) in page.objects {
                found.push((
                    key.strip_prefix(folder)
                        .ok_or_else(|| broken("strays from the folder"))?
                        .to_owned(),
                    size,
                ));
            }
            token = match page.next {
                None => break,
                Some(next) if tokens.insert(next.clone()) && tokens.len() <= MAX_PAGES => {
                    Some(next)
                }
                Some(_) => return Err(broken("never ends")),
            };
        }
        without_markers(&found).try_for_each(|path| listing.add(path, true, || path.parse()))?;
        Ok(listing)
    }
}

/// Tools stand for a folder with an empty object: named with a slash, with Hadoop's suffix, or just like the folder.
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
        s3::region(&http, &bucket.name, credentials).await?
    } else {
        String::new()
    };
    let url = locate(&bucket, &region, credentials)?;
    let objects = Objects::new(http, &bucket, &url, &region, credentials);

    let folder = source
        .key
        .as_ref()
        .map(|key| format!("{key}/"))
        .unwrap_or_default();
    let (folder, listing) = match objects.list(&folder, request).await {
        Ok(listing) if !listing.listed.is_empty() => (folder, listing),
        Err(error)
            if ![Reason::AccessDenied, Reason::SourceNotFound].contains(&error.reason)
                || source.key.is_none() =>
        {
            return Err(error);
        }
        // The right to read one object may come without the right to list, which Azure refuses with a 404.
        outcome => one_object(&objects, source, request, outcome.err()).await?,
    };
    listing.check_choice(None)?;
    let call_for = |path: &str| Some(objects.object_call(&format!("{folder}{path}")));
    check_shards(&listing.listed, &objects.http, call_for, refusal).await?;
    let mut warnings = listing.warnings();

    let probe = |path: RelPath| {
        let objects = objects.clone();
        let key = format!("{folder}{path}");
        async move {
            let description = objects
                .describe(&key)
                .await
                .map_err(|error| error.about(&path))?;
            Ok::<_, Error>(description.map(|description| (path, description)))
        }
    };
    let described: Vec<_> = stream::iter(listing.chosen)
        .map(probe)
        .buffered(PROBES_AT_ONCE)
        .try_collect()
        .await?;
    let mut files = Vec::new();
    for (path, description) in described.into_iter().flatten() {
        warnings.extend(compression_warning(&path, &description));
        let Description {
            size,
            check,
            checksum,
            version,
            ..
        } = description;
        let check = with_digest(check, request.sha256, &path)?;
        let checksum = checksum.filter(|_| !check.is_digest());
        files.push(PinnedFile {
            checksum,
            version,
            ..PinnedFile::new(path, size, check)
        });
    }
    if files.is_empty() {
        return Err(nothing_there());
    }
    let pin = Pin::new(
        Origin::Bucket {
            bucket,
            url,
            region,
            folder,
        },
        files,
    )?;
    Ok(Resolved {
        request: request.clone(),
        pin,
        warnings,
    })
}

/// It is delivered as it is stored, as boto3 delivers it.
fn compression_warning(path: &RelPath, description: &Description) -> Option<Warning> {
    let is_named_so = ["gz", ".zst", ".br"]
        .iter()
        .any(|end| path.as_str().ends_with(end));
    let coding = description.compression.as_ref().filter(|_| !is_named_so)?;
    let message = format!(
        "{} is stored as {coding}, and is delivered so; upload it plain",
        quoted(path.as_str())
    );
    Some(Warning::new(WarningReason::BrokenFile, message))
}

async fn one_object<'a>(
    objects: &Objects,
    source: &BucketSource,
    request: &'a Request,
    refused: Option<Error>,
) -> Result<(String, Listing<'a, RelPath>)> {
    let key = source.key.as_ref().ok_or_else(nothing_there)?.as_str();
    match objects.describe(key).await {
        Ok(Some(_)) => {}
        Err(error) if ![Reason::SourceNotFound, Reason::AccessDenied].contains(&error.reason) => {
            return Err(error);
        }
        Err(error) if error.reason == Reason::AccessDenied => return Err(refused.unwrap_or(error)),
        _ => return Err(refused.unwrap_or_else(nothing_there)),
    }
    let (folder, name) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
    let mut listing = Listing::new(request);
    listing.add(name, true, || name.parse())?;
    Ok((folder.into(), listing))
}

fn with_digest(check: Check, asked: Option<Digest>, path: &RelPath) -> Result<Check> {
    Ok(match (check, asked) {
        (check, None) => check,
        (Check::EtagAndSha256(_, actual), Some(asked)) if actual != asked => {
            let message = format!(
                "{path} should have SHA-256 {asked}, but the origin's has {actual}; check both"
            );
            return Err(Error::new(Reason::DigestMismatch, message));
        }
        (Check::Etag(etag) | Check::EtagAndSha256(etag, _), Some(asked)) => {
            Check::EtagAndSha256(etag, asked)
        }
        (_, Some(asked)) => Check::Sha256(asked),
    })
}

fn nothing_there() -> Error {
    Error::new(
        Reason::SourceNotFound,
        "the bucket has no such object, and no file in such a folder; check the path, and its case",
    )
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
    fn a_page_that_is_not_whole_is_no_page() {
        let s3 = "<ListBucketResult><IsTruncated>false</IsTruncated><Contents><Key>a</Key><Size>1</Size></Contents></ListBucketResult>";
        let azure = "<EnumerationResults><Blobs><Blob><Name>a</Name><Properties><Content-Length>1</Content-Length></Properties></Blob></Blobs><NextMarker/></EnumerationResults>";
        let gcs = r#"{"kind": "storage#objects", "items": [{"name": "a", "size": "1", "generation": "1"}]}"#;
        for (whole, parse) in [
            (s3, s3::page as PageReader),
            (azure, azure::page),
            (gcs, gcs::page),
        ] {
            assert!(
                parse(whole.as_bytes())
                    .is_some_and(|page| page.objects == [("a".into(), 1)] && page.next.is_none())
            );
            assert!(
                (0..whole.len()).all(|end| parse(&whole.as_bytes()[..end]).is_none()),
                "{whole}"
            );
            assert!(
                ["<html><body>Log in</body></html>", "{}"]
                    .iter()
                    .all(|other| parse(other.as_bytes()).is_none())
            );
        }
        assert!(s3::page(s3.replace("false", "true").as_bytes()).is_none());
    }
}
