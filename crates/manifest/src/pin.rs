//! The pin: what the origin said when a source was resolved. Its hash names the revision before a byte moves.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use url::Url;

use crate::{
    Archives, Bucket, Checksum, Digest, Error, FetchKey, Name, PinId, Reason, RelPath, Result,
    Seal, Selection, redact, signed_url,
};

pub const MAX_FILES: usize = 100_000;
/// Far above any real file, and low enough that no sum of sizes overflows.
const MAX_FILE_BYTES: u64 = 64 << 40;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Pin {
    origin: Origin,
    files: Vec<PinnedFile>,
    /// Set if the one file is an archive of the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    unpack: Option<Archives>,
}

#[derive(Deserialize)]
struct Unchecked {
    origin: Origin,
    files: Vec<PinnedFile>,
    unpack: Option<Archives>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    Hub {
        endpoint: Url,
        repo: String,
        commit: String,
    },
    Http {
        url: Url,
    },
    /// An `Http` origin without its URL's password and query, for nodes that read from peers. It is never stored.
    RedactedHttp {
        url: String,
        pin: PinId,
        fetch_key: FetchKey,
    },
    /// `folder` is empty or ends in a slash.
    Bucket {
        bucket: Bucket,
        url: Url,
        region: String,
        folder: String,
    },
    /// `url` is the repository's in the registry's API, and `digest` the manifest's.
    Image {
        url: Url,
        digest: String,
        archives: Option<Archives>,
    },
    /// A writer makes the files, so only the seal knows them. `id` is random.
    Writer {
        name: Name,
        id: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedFile {
    pub path: RelPath,
    /// Some HTTP servers do not say.
    pub size: Option<u64>,
    pub check: Check,
    /// Never beside a `check` that is a digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<Checksum>,
    /// The bucket's id for this version of the object, or a URL's strong ETag. It is no part of the revision's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The OCI repository of a layer that the artifact only refers to, in the form of [`Origin::Image`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<Url>,
}

/// How a reader knows that it got the pinned content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Check {
    Sha256(Digest),
    /// The hash of `blob <size>\0` and the content, in hex: SHA-1, or SHA-256 if it has 64 digits.
    GitBlob(String),
    Etag(String),
    EtagAndSha256(String, Digest),
    /// Google's number for one version of an object.
    Generation(String),
    LastModified(String),
    /// The origin offers nothing to recognise the content by. This random value stands for one reading of it.
    Reading(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verification {
    /// The origin or the user gave a digest for every file.
    Verified,
    /// The first reader's digests are the reference.
    Recorded,
}

impl Pin {
    pub fn new(origin: Origin, mut files: Vec<PinnedFile>) -> Result<Self> {
        Self::check_count(files.len())?;
        if let Some(file) = files.iter().find(|file| file.size > Some(MAX_FILE_BYTES)) {
            let message = format!(
                "the origin says that {} is larger than 64 TiB; exclude it",
                file.path
            );
            return Err(Error::new(Reason::OriginMisbehaved, message));
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        RelPath::check_apart(files.iter().map(|file| &file.path))?;
        Ok(Self {
            origin,
            files,
            unpack: None,
        })
    }

    /// The same one file, as an archive of the model.
    pub fn unpacking(self, selection: &Selection) -> Result<Self> {
        if self.archives().is_some() {
            return Err(Error::invalid(
                "its layers are unpacked in any case; drop unpack",
            ));
        }
        let [archive] = &self.files[..] else {
            let count = self.files.len();
            return Err(Error::invalid(format!(
                "unpack is for one tar or zip, but it has {count} files; name one"
            )));
        };
        Ok(Self {
            unpack: Some(Archives::of_one(archive.path.clone(), selection)),
            ..self
        })
    }

    pub fn is_of_writer(&self) -> bool {
        matches!(self.origin, Origin::Writer { .. })
    }

    /// A writer's pin with the files that were written, and the same id. Any other has its files already.
    pub fn with_files_of(self, seal: &Seal) -> Result<Self> {
        if !self.is_of_writer() {
            return Ok(self);
        }
        let pinned = |it: &crate::SealedFile| {
            PinnedFile::new(it.path.clone(), Some(it.size), Check::Sha256(it.sha256))
        };
        Self::new(self.origin, seal.files.iter().map(pinned).collect())
    }

    /// The URL of an HTTP source that has a password or a query, either of which may grant access.
    pub fn secret_url(&self) -> Option<&Url> {
        let Origin::Http { url } = &self.origin else {
            return None;
        };
        (url.as_str() != redact(url)).then_some(url)
    }

    /// The same pin, with the same id and fetch key, and without [`Self::secret_url`].
    pub fn redacted(&self) -> Self {
        let (Some(url), [file]) = (self.secret_url(), self.files()) else {
            return self.clone();
        };
        let origin = Origin::RedactedHttp {
            url: redact(url),
            pin: self.id(),
            fetch_key: self.fetch_key(file),
        };
        Self {
            origin,
            ..self.clone()
        }
    }

    /// Undoes [`Self::redacted`]. `None` unless `url` is the one that was left out.
    pub fn with_secret_url(&self, url: &str) -> Option<Self> {
        let whole = Self {
            origin: Origin::Http {
                url: url.parse().ok()?,
            },
            ..self.clone()
        };
        (whole.id() == self.id()).then_some(whole)
    }

    pub fn check_count(files: usize) -> Result<()> {
        if files <= MAX_FILES {
            return Ok(());
        }
        let message = "more than 100,000 files are selected, which is the limit; narrow them with include or exclude";
        Err(Error::new(Reason::TooManyFiles, message))
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Sorted by path.
    pub fn files(&self) -> &[PinnedFile] {
        &self.files
    }

    pub fn commit(&self) -> Option<&str> {
        match &self.origin {
            Origin::Hub { commit, .. } | Origin::Image { digest: commit, .. } => Some(commit),
            Origin::Http { .. }
            | Origin::RedactedHttp { .. }
            | Origin::Bucket { .. }
            | Origin::Writer { .. } => None,
        }
    }

    pub fn archives(&self) -> Option<&Archives> {
        match &self.origin {
            Origin::Image {
                archives: Some(layers),
                ..
            } => Some(layers),
            _ => self.unpack.as_ref(),
        }
    }

    /// Files of unknown size count as empty.
    pub fn bytes(&self) -> u64 {
        self.files.iter().filter_map(|file| file.size).sum()
    }

    pub fn verification(&self) -> Verification {
        if !self.is_of_writer() && self.files.iter().all(PinnedFile::has_digest) {
            Verification::Verified
        } else {
            Verification::Recorded
        }
    }

    /// How many files are checked against each kind of checksum. A writer's are checked against nothing.
    pub fn checksums(&self) -> BTreeMap<String, u32> {
        let mut counts = BTreeMap::new();
        for file in self.files.iter().filter(|_| !self.is_of_writer()) {
            let kind = match (&file.check, &file.checksum) {
                (Check::GitBlob(_), _) => "git blob id".into(),
                (Check::Sha256(_) | Check::EtagAndSha256(..), _) => "SHA-256".into(),
                (_, Some(checksum)) => checksum.kind(),
                (_, None) => "none".into(),
            };
            *counts.entry(kind).or_default() += 1;
        }
        counts
    }

    /// Part of the stored format: the same pin must hash alike in every release.
    pub fn id(&self) -> PinId {
        let place = match &self.origin {
            Origin::Hub {
                endpoint,
                repo,
                commit,
            } => Digest::of_fields(["hub", endpoint.as_str(), repo, commit]),
            Origin::Http { url } => Digest::of_fields(["http", url.as_str()]),
            Origin::RedactedHttp { pin, .. } => return *pin,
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
                let unpacking = archives.iter().flat_map(Archives::id_fields);
                Digest::of_fields(
                    ["image".into(), url.to_string(), digest.clone()]
                        .into_iter()
                        .chain(unpacking),
                )
            }
        };
        let files = self
            .files
            .iter()
            .map(|f| Digest::of_fields([f.path.as_str(), &f.content_fields().join(" ")]));
        let elsewhere = self
            .files
            .iter()
            .filter_map(|file| Some(Digest::of(file.repository.as_ref()?.as_str())));
        let unpacking = self
            .unpack
            .iter()
            .map(|archives| Digest::of_fields(archives.id_fields()));
        let parts = std::iter::once(place)
            .chain(files)
            .chain(elsewhere)
            .chain(unpacking);
        PinId(Digest::of_fields(parts.map(|digest| digest.0)))
    }

    /// Names a file's content together with the party that vouches for it. Equal keys may share one fetch.
    ///
    /// A Hub vouches for its digests across repositories. A registry vouches within one, and a URL or an object only for
    /// itself: otherwise, knowing a digest would be enough to get someone else's file. A signature is no part of a
    /// URL here, if the origin has accepted it and stated a strong ETag.
    pub fn fetch_key(&self, file: &PinnedFile) -> FetchKey {
        let (kind, voucher) = match &self.origin {
            Origin::Hub { endpoint, .. } => ("hub", endpoint.to_string()),
            Origin::Http { url } => match signed_url::unsigned(url).zip(file.version.as_ref()) {
                Some((unsigned, etag)) => ("signed http", format!("{unsigned} {etag}")),
                None => ("http", url.to_string()),
            },
            Origin::RedactedHttp { fetch_key, .. } => return *fetch_key,
            Origin::Bucket { url, folder, .. } => {
                ("bucket", format!("{url} {folder}{}", file.path))
            }
            Origin::Image { url, .. } => {
                ("image", file.repository.as_ref().unwrap_or(url).to_string())
            }
            Origin::Writer { id, .. } => ("writer", id.clone()),
        };
        FetchKey(Digest::of_fields([
            kind,
            voucher.as_str(),
            &file.content_fields().join(" "),
        ]))
    }
}

impl PinnedFile {
    pub fn new(path: RelPath, size: Option<u64>, check: Check) -> Self {
        Self {
            path,
            size,
            check,
            checksum: None,
            version: None,
            repository: None,
        }
    }

    /// As the origin or the user gave it.
    pub fn sha256(&self) -> Option<Digest> {
        self.check
            .sha256()
            .or_else(|| self.checksum.as_ref()?.sha256())
    }

    pub fn has_digest(&self) -> bool {
        self.check.is_digest() || self.sha256().is_some()
    }

    fn content_fields(&self) -> [String; 3] {
        let (kind, value) = match &self.check {
            Check::Sha256(digest) => ("sha256", digest.to_string()),
            Check::GitBlob(id) => ("git", id.clone()),
            Check::Etag(etag) => ("etag", etag.clone()),
            Check::EtagAndSha256(etag, digest) => ("etag and sha256", format!("{etag} {digest}")),
            Check::Generation(number) => ("generation", number.clone()),
            Check::LastModified(date) => ("modified", date.clone()),
            Check::Reading(nonce) => ("reading", nonce.clone()),
        };
        [
            self.size.map_or("?".into(), |size| size.to_string()),
            kind.into(),
            value,
        ]
    }
}

impl Check {
    pub fn is_digest(&self) -> bool {
        self.sha256().is_some() || matches!(self, Self::GitBlob(_))
    }

    pub fn sha256(&self) -> Option<Digest> {
        if let Self::Sha256(digest) | Self::EtagAndSha256(_, digest) = self {
            Some(*digest)
        } else {
            None
        }
    }

    /// Whether bytes from separate requests can be joined without a change of the source going unnoticed.
    pub fn allows_joining(&self) -> bool {
        !matches!(self, Self::Reading(_))
    }
}

impl TryFrom<Unchecked> for Pin {
    type Error = Error;

    fn try_from(pin: Unchecked) -> Result<Self> {
        Ok(Self {
            unpack: pin.unpack,
            ..Self::new(pin.origin, pin.files)?
        })
    }
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hub {
                endpoint,
                repo,
                commit,
            } => {
                write!(
                    f,
                    "{}/{repo}/tree/{commit}",
                    redact(endpoint).trim_end_matches('/')
                )
            }
            Self::Http { url } => f.write_str(&redact(url)),
            Self::RedactedHttp { url, .. } => f.write_str(url),
            Self::Writer { name, .. } => write!(f, "the writer {name}"),
            Self::Bucket { url, folder, .. } => {
                write!(f, "{}/{folder}", redact(url).trim_end_matches('/'))
            }
            Self::Image { url, digest, .. } => {
                write!(f, "{}/manifests/sha256:{digest}", redact(url))
            }
        }
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(path: &str) -> PinnedFile {
        PinnedFile::new(
            path.parse().unwrap(),
            Some(1),
            Check::Sha256(Digest::of("x")),
        )
    }

    #[test]
    fn a_redacted_pin_has_no_secret_and_takes_back_only_its_own_url() {
        let http = |url: &str| {
            Pin::new(
                Origin::Http {
                    url: url.parse().unwrap(),
                },
                vec![file("w")],
            )
            .unwrap()
        };
        for url in [
            "https://me:SECRET@host/w",
            "https://SECRET@host/w",
            "https://host/w?sig=SECRET",
        ] {
            let pin = http(url);
            let sent = serde_json::to_string(&pin.redacted()).unwrap();
            assert!(!sent.contains("SECRET"), "{sent}");
            let received: Pin = serde_json::from_str(&sent).unwrap();
            assert_eq!(
                (received.id(), received.fetch_key(&file("w"))),
                (pin.id(), pin.fetch_key(&file("w")))
            );
            assert_eq!(received.with_secret_url(url), Some(pin));
            assert_eq!(received.with_secret_url("https://host/w?sig=other"), None);
        }
        assert_eq!(http("https://host/w").redacted(), http("https://host/w"));
    }

    fn hub(endpoint: &str, repo: &str, files: Vec<PinnedFile>) -> Pin {
        let origin = Origin::Hub {
            endpoint: endpoint.parse().unwrap(),
            repo: repo.into(),
            commit: "c".repeat(40),
        };
        Pin::new(origin, files).unwrap()
    }

    #[test]
    fn listing_order_does_not_change_the_revision() {
        let id = |paths: [&str; 2]| hub("https://hub", "o/m", paths.map(file).into()).id();
        assert_eq!(id(["a", "b"]), id(["b", "a"]));
        assert_ne!(id(["a", "b"]), id(["a", "c"]));
    }

    #[test]
    fn a_fetch_is_shared_within_a_hub_and_never_across_origins() {
        let key = |pin: Pin| pin.fetch_key(&file("w"));
        let http = |url: &str| {
            Pin::new(
                Origin::Http {
                    url: url.parse().unwrap(),
                },
                vec![],
            )
            .unwrap()
        };
        assert_eq!(
            key(hub("https://hub", "o/a", vec![])),
            key(hub("https://hub", "o/b", vec![]))
        );
        assert_ne!(
            key(hub("https://hub", "o/a", vec![])),
            key(hub("https://other", "o/a", vec![]))
        );
        assert_ne!(key(http("https://h/f?id=1")), key(http("https://h/f?id=2")));
    }

    #[test]
    fn a_checksum_or_a_version_changes_no_name_and_unpacking_changes_the_revisions() {
        let pin = |file| {
            Pin::new(
                Origin::Http {
                    url: "https://h/f".parse().unwrap(),
                },
                vec![file],
            )
            .unwrap()
        };
        let names = |pin: &Pin| (pin.id(), pin.fetch_key(&pin.files[0]));
        let plain = PinnedFile::new("f".parse().unwrap(), Some(1), Check::Etag("e".into()));
        let checksum = Checksum::new(crate::Algorithm::Crc32, &[0; 4]);
        let stated = pin(PinnedFile {
            checksum,
            version: Some("7".into()),
            ..plain.clone()
        });
        assert_eq!(names(&stated), names(&pin(plain)));
        assert_eq!(stated.verification(), Verification::Recorded);

        let unpacking = stated.clone().unpacking(&Selection::default()).unwrap();
        assert_ne!(unpacking.id(), stated.id());
        assert_eq!(
            serde_json::from_value::<Pin>(serde_json::json!(unpacking)).unwrap(),
            unpacking
        );
    }

    #[test]
    fn a_stored_pin_is_checked_again_when_read() {
        let json =
            serde_json::to_string(&hub("https://hub", "o/m", vec![file("a"), file("b")])).unwrap();
        assert!(serde_json::from_str::<Pin>(&json).is_ok());
        for path in ["\"../b\"", "\"a/b\"", "\"a\""] {
            assert!(
                serde_json::from_str::<Pin>(&json.replace("\"b\"", path)).is_err(),
                "{path}"
            );
        }
    }
}
