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
//! - `address`, `answers`: the URLs and the parsed answers that the clouds have in common.
//! - `client`: listing a folder.
//! - `session`, `key`: signing requests, and renewing the key.
//! - `exchange`, `sts`: getting a key from a token service or a metadata service.
//! - `object`: describing one object, and reading its pinned version.
//! - `refusal`: the clouds' errors, and their remedies.

mod address;
mod answers;
mod azure;
mod client;
pub mod exchange;
mod gcs;
mod key;
mod object;
mod refusal;
mod s3;
mod session;
mod sts;

use std::sync::Arc;

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use modelcache_manifest::{
    BucketSource, Check, Cloud, Digest, Error, Origin, Pin, PinnedFile, Reason, RelPath, Request,
    Result, Warning, WarningReason, quoted,
};

use self::answers::Description;
pub use self::{client::BucketClient, refusal::refusal, session::locate};
use crate::{
    Credentials, Resolved,
    http::Http,
    listing::{Listing, check_shards},
    signatures::{Signatures, beside_files},
};

const PROBES_AT_ONCE: usize = 32;

pub async fn resolve(
    http: Arc<Http>,
    source: &BucketSource,
    request: &Request,
    credentials: &Credentials,
    signatures: Signatures,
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
    let paths = Vec::from_iter(&listing.selected);
    let call_for = |name: &str| Ok(client.object_call(&format!("{folder}{name}")));
    let reading = signatures.of(beside_files(&client.http, &paths, call_for, refusal));
    let pinning = pin_files(
        &client,
        &folder,
        listing.selected.clone(),
        request,
        &mut warnings,
    );
    let (files, evidence) = futures::try_join!(pinning, reading)?;

    let origin = Origin::Bucket {
        bucket,
        url,
        region,
        folder,
    };
    Ok(Resolved {
        request: request.clone(),
        pin: Pin::new(origin, files)?.with_evidence(evidence),
        warnings,
    })
}

async fn pin_files(
    client: &BucketClient,
    folder: &str,
    paths: Vec<RelPath>,
    request: &Request,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<PinnedFile>> {
    let mut files = Vec::new();
    let mut described = describe_all(client, folder, paths);
    while let Some((path, description)) = described.try_next().await? {
        let Some(description) = description else {
            continue;
        };
        warnings.extend(compression_warning(&path, &description));
        let file = pinned_file(path, description, request.sha256)?;
        file.check_limits()?;
        files.push(file);
    }
    if files.is_empty() {
        return Err(not_found());
    }
    Ok(files)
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
    let mut listing = Listing::new(request, &client.http);
    listing.add(name, true, || name.parse())?;
    Ok((folder.into(), listing))
}

/// Describes the objects concurrently. One that turns out to be a folder's marker has `None`.
fn describe_all(
    client: &BucketClient,
    folder: &str,
    paths: Vec<RelPath>,
) -> BoxStream<'static, Result<(RelPath, Option<Description>)>> {
    let (client, folder) = (client.clone(), folder.to_owned());
    let describe = move |path: RelPath| {
        let client = client.clone();
        let key = format!("{folder}{path}");
        async move {
            let description = client
                .describe(&key)
                .await
                .map_err(|error| error.about(&path))?;
            Ok((path, description))
        }
    };
    stream::iter(paths)
        .map(describe)
        .buffered(PROBES_AT_ONCE)
        .boxed()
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
