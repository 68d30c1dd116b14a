//! The pin: what the origin listed when a source was resolved. Its hash names the revision before
//! anything is downloaded.
//!
//! A pin is a plain value that other crates store as JSON. It is validated when it is built, and
//! again when it is deserialised. The module holds no state.
//!
//! - `origin`: where the files are fetched from.
//! - `file`: one pinned file, and how a download of it is checked.
//! - `id`: the hashes that give the pin's id and its files' fetch keys.

mod file;
mod id;
mod origin;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use url::Url;

pub use self::{
    file::{Check, PinnedFile},
    origin::Origin,
};
use crate::{
    Archives, Digest, Error, Evidence, Name, Reason, RelPath, Result, SealedFile, Selection,
    redact, signature::SIGNATURE_FILE,
};

pub const MAX_FILES: usize = 100_000;
/// The limit is far above any real file, and low enough that no sum of sizes overflows.
const MAX_FILE_BYTES: u64 = 64 << 40;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Pin {
    origin: Origin,
    files: Vec<PinnedFile>,
    /// How to unpack the pin's only file, if that is an archive of the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    unpack: Option<Archives>,
    /// It is no part of the pin's id, and may grow later.
    #[serde(skip_serializing_if = "Evidence::is_empty")]
    evidence: Evidence,
}

/// A [`Pin`] as it is deserialised, before it is validated.
#[derive(Deserialize)]
struct Unchecked {
    origin: Origin,
    files: Vec<PinnedFile>,
    unpack: Option<Archives>,
    #[serde(default)]
    evidence: Evidence,
}

/// Where the digests come from that a revision's files are checked against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verification {
    /// The origin, the user or a signature gave a digest for every file.
    Verified,
    /// The digests are those that the first node to download the files recorded.
    Recorded,
}

impl Pin {
    /// Sorts the files by path. Refuses too many files, a file that is too large, and paths that
    /// clash.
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
        RelPath::check_no_clashes(files.iter().map(|file| &file.path))?;
        Ok(Self {
            origin,
            files,
            unpack: None,
            evidence: Evidence::default(),
        })
    }

    /// Marks the pin's only file as an archive that holds the model.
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

    pub fn evidence(&self) -> &Evidence {
        &self.evidence
    }

    /// Adds newly found evidence to what the pin has.
    pub fn with_evidence(self, found: Evidence) -> Self {
        Self {
            evidence: found.after(&self.evidence),
            ..self
        }
    }

    /// Replaces what the pin says of its contents.
    pub fn with_contents(mut self, contents: Option<Vec<SealedFile>>) -> Self {
        self.evidence.contents = contents;
        self
    }

    /// Makes the files meet these digests. See [`PinnedFile::signed`].
    pub fn with_signed_digests(mut self, digests: &BTreeMap<RelPath, Digest>) -> Self {
        for file in &mut self.files {
            file.signed = digests.get(&file.path).copied().or(file.signed);
        }
        self
    }

    /// Whether only a node can tell which files the revision has.
    pub fn has_hidden_contents(&self) -> bool {
        self.is_from_writer() || self.archives().is_some()
    }

    pub fn has_signature_file(&self) -> bool {
        let mut paths = self.files.iter().map(|file| file.path.as_str());
        paths.any(|path| path == SIGNATURE_FILE)
    }

    /// Whether a signature can be added at the origin without changing the revision.
    pub fn may_gain_signatures(&self) -> bool {
        matches!(
            self.origin,
            Origin::Http { .. } | Origin::Bucket { .. } | Origin::Image { .. }
        )
    }

    pub fn writer(&self) -> Option<&Name> {
        match &self.origin {
            Origin::Writer { name, .. } => Some(name),
            _ => None,
        }
    }

    pub fn is_from_writer(&self) -> bool {
        matches!(self.origin, Origin::Writer { .. })
    }

    pub fn is_uploaded(&self) -> bool {
        matches!(self.origin, Origin::Upload { .. })
    }

    /// Returns the URL of an HTTP origin if it has a password or a query, either of which may grant
    /// access.
    pub fn secret_url(&self) -> Option<&Url> {
        let Origin::Http { url } = &self.origin else {
            return None;
        };
        let has_secret = url.as_str() != redact(url);
        has_secret.then_some(url)
    }

    /// Returns the pin without its [`Self::secret_url`]. The id and the fetch key stay the same.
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

    /// Returns a pin that a node may store. It is `None` if the origin's address has a password
    /// that [`Self::redacted`] cannot take out.
    pub fn without_secrets(&self) -> Option<Self> {
        let pin = self.redacted();
        let address = match &pin.origin {
            Origin::Hub { endpoint: url, .. }
            | Origin::Http { url }
            | Origin::Bucket { url, .. }
            | Origin::Image { url, .. } => Some(url),
            Origin::RedactedHttp { .. } | Origin::Writer { .. } | Origin::Upload { .. } => None,
        };
        let has_secret = address.is_some_and(|url| url.as_str() != redact(url));
        (!has_secret).then_some(pin)
    }

    /// Undoes [`Self::redacted`]. Returns `None` unless `url` is the URL that was left out.
    pub fn with_secret_url(&self, url: &str) -> Option<Self> {
        let restored = Self {
            origin: Origin::Http {
                url: url.parse().ok()?,
            },
            ..self.clone()
        };
        (restored.id() == self.id()).then_some(restored)
    }

    /// Refuses more than [`MAX_FILES`] files.
    pub fn check_count(files: usize) -> Result<()> {
        if files <= MAX_FILES {
            return Ok(());
        }
        let message = "more than 100,000 files are selected, which is the limit; \
            narrow them with include or exclude";
        Err(Error::new(Reason::TooManyFiles, message))
    }

    /// Checks the limits that hold for a new pin only. A stored one may be older than they are.
    pub fn check_limits(&self) -> Result<()> {
        self.files.iter().try_for_each(PinnedFile::check_limits)?;
        RelPath::check_folder_count(self.files.iter().map(|file| &file.path))
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Returns the files, sorted by path.
    pub fn files(&self) -> &[PinnedFile] {
        &self.files
    }

    /// Returns the Hub's commit, or the digest of the OCI manifest.
    pub fn commit(&self) -> Option<&str> {
        match &self.origin {
            Origin::Hub { commit, .. } | Origin::Image { digest: commit, .. } => Some(commit),
            Origin::Upload { commit, .. } => commit.as_deref(),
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
            }
            | Origin::Upload {
                archives: Some(layers),
                ..
            } => Some(layers),
            _ => self.unpack.as_ref(),
        }
    }

    /// Returns the total size. A file of unknown size counts as empty.
    pub fn bytes(&self) -> u64 {
        self.files.iter().filter_map(|file| file.size).sum()
    }

    pub fn verification(&self) -> Verification {
        if !self.is_from_writer() && self.files.iter().all(PinnedFile::has_digest) {
            Verification::Verified
        } else {
            Verification::Recorded
        }
    }

    /// Counts the files that are checked against each kind of checksum. The result is empty for a
    /// writer's pin, whose files are checked against nothing.
    pub fn checksums(&self) -> BTreeMap<String, u32> {
        let mut counts = BTreeMap::new();
        if self.is_from_writer() {
            return counts;
        }

        for file in &self.files {
            let kind = match (&file.check, &file.checksum) {
                _ if file.signed.is_some() => "SHA-256".into(),
                (Check::GitBlob(_), _) => "git blob id".into(),
                (Check::Sha256(_) | Check::EtagAndSha256(..), _) => "SHA-256".into(),
                (_, Some(checksum)) => checksum.kind(),
                (_, None) => "none".into(),
            };
            *counts.entry(kind).or_default() += 1;
        }
        counts
    }
}

impl TryFrom<Unchecked> for Pin {
    type Error = Error;

    fn try_from(pin: Unchecked) -> Result<Self> {
        Ok(Self {
            unpack: pin.unpack,
            evidence: pin.evidence,
            ..Self::new(pin.origin, pin.files)?
        })
    }
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
