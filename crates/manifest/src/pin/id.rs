//! Hashes a pin into its id, and its files into their fetch keys.
//!
//! Everything that is hashed here is a stored format: the same pin must give the same id and the
//! same keys in every release.

use url::Url;

use super::{Check, Origin, Pin, PinnedFile};
use crate::{Archives, Digest, FetchKey, PinId, signed_url};

impl Pin {
    /// Returns the id that names this pin's revision.
    pub fn id(&self) -> PinId {
        let origin = match &self.origin {
            Origin::Hub {
                endpoint,
                repo,
                commit,
            } => Digest::of_fields(["hub", endpoint.as_str(), repo, commit]),
            Origin::Http { url } => Digest::of_fields(["http", url.as_str()]),
            Origin::RedactedHttp { pin, .. } => return *pin,
            // The scope keeps an import from passing for the origin's own revision, and other
            // namespaces from guessing its name.
            Origin::Upload {
                scope,
                commit,
                archives,
            } => {
                let mut fields = vec![
                    "upload".to_owned(),
                    scope.0.to_string(),
                    commit.clone().unwrap_or_default(),
                ];
                if let Some(archives) = archives {
                    fields.extend(archives.id_fields());
                    fields.extend(archives.layers.iter().map(|layer| layer.path.to_string()));
                }
                Digest::of_fields(fields)
            }
            Origin::Writer { name, id } => {
                return PinId(Digest::of_fields(["writer", name.as_str(), id]));
            }
            Origin::Bucket { url, folder, .. } => {
                Digest::of_fields(["bucket", url.as_str(), folder])
            }
            Origin::Image {
                url,
                digest,
                archives,
            } => {
                let mut fields = vec!["image".to_owned(), url.to_string(), digest.clone()];
                fields.extend(archives.iter().flat_map(Archives::id_fields));
                Digest::of_fields(fields)
            }
        };

        let files = self
            .files
            .iter()
            .map(|file| Digest::of_fields([file.path.as_str(), &content_field(file)]));
        let other_repositories = self
            .files
            .iter()
            .filter_map(|file| file.repository.as_ref())
            .map(|repository| Digest::of(repository.as_str()));
        let unpacking = self
            .unpack
            .iter()
            .map(|archives| Digest::of_fields(archives.id_fields()));

        let parts = std::iter::once(origin)
            .chain(files)
            .chain(other_repositories)
            .chain(unpacking);
        PinId(Digest::of_fields(parts.map(|digest| digest.0)))
    }

    /// Returns a key that names a file's content, together with the scope in which the origin's
    /// statement about it is trusted. Files with equal keys may share one fetch.
    ///
    /// A Hub's digests are trusted across its repositories, a registry's within one repository, and
    /// those of a URL or an object only for itself. Otherwise, knowing a digest would be enough to
    /// get someone else's file. An upload's digests are trusted within its namespace.
    ///
    /// A URL's signature is left out of the key if the origin has accepted it and stated a strong
    /// ETag.
    pub fn fetch_key(&self, file: &PinnedFile) -> FetchKey {
        let (kind, scope) = match &self.origin {
            Origin::Hub { endpoint, .. } => return FetchKey::of_hub_file(endpoint, file),
            Origin::Http { url } => match (signed_url::unsigned(url), &file.version) {
                (Some(unsigned), Some(etag)) => ("signed http", format!("{unsigned} {etag}")),
                _ => ("http", url.to_string()),
            },
            Origin::RedactedHttp { fetch_key, .. } => return *fetch_key,
            Origin::Bucket { url, folder, .. } => {
                ("bucket", format!("{url} {folder}{}", file.path))
            }
            Origin::Image { url, .. } => {
                ("image", file.repository.as_ref().unwrap_or(url).to_string())
            }
            Origin::Writer { id, .. } => ("writer", id.clone()),
            Origin::Upload { scope, .. } => ("upload", scope.0.to_string()),
        };
        FetchKey::of(kind, &scope, file)
    }
}

impl FetchKey {
    /// The key of a file in any repository of this Hub.
    pub fn of_hub_file(endpoint: &Url, file: &PinnedFile) -> Self {
        Self::of("hub", endpoint.as_str(), file)
    }

    fn of(kind: &str, scope: &str, file: &PinnedFile) -> Self {
        Self(Digest::of_fields([kind, scope, &content_field(file)]))
    }
}

/// Describes a file's content by its size, the kind of its check, and that check's value.
fn content_field(file: &PinnedFile) -> String {
    let size = match file.size {
        Some(size) => size.to_string(),
        None => "?".to_owned(),
    };
    let (kind, value) = match &file.check {
        Check::Sha256(digest) => ("sha256", digest.to_string()),
        Check::GitBlob(id) => ("git", id.clone()),
        Check::Etag(etag) => ("etag", etag.clone()),
        Check::EtagAndSha256(etag, digest) => ("etag and sha256", format!("{etag} {digest}")),
        Check::Generation(number) => ("generation", number.clone()),
        Check::LastModified(date) => ("modified", date.clone()),
        Check::Reading(nonce) => ("reading", nonce.clone()),
    };
    format!("{size} {kind} {value}")
}
