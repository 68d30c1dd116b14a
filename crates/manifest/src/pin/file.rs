//! One file of a pin, and how a download of it is checked.

use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Checksum, Digest, Error, Reason, RelPath, Result};

/// S3 allows a version id of this length.
const MAX_VALIDATOR_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PinnedFile {
    pub path: RelPath,
    /// The size in bytes. Some HTTP servers do not state it.
    pub size: Option<u64>,
    pub check: Check,
    /// A checksum that the origin states. It is never set if `check` is a digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checksum: Option<Checksum>,
    /// The bucket's id for this version of the object, or a URL's strong ETag. It is no part of the
    /// revision's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// The OCI repository that holds this layer, if the artifact only refers to it. It has the same
    /// form as the URL in [`crate::Origin::Image`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repository: Option<Url>,
    /// The digest that a signature gives for a file whose origin states no SHA-256. It is no part
    /// of the revision's name or of the fetch key, so it gives nobody a file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed: Option<Digest>,
}

/// How a node knows that it has downloaded the pinned content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Check {
    Sha256(Digest),
    /// The hash of `blob <size>\0` and the content, in hex. It is SHA-256 if it has 64 digits, and
    /// otherwise SHA-1.
    GitBlob(String),
    Etag(String),
    EtagAndSha256(String, Digest),
    /// The number that Google Cloud Storage gives to one version of an object.
    Generation(String),
    LastModified(String),
    /// A random value that stands for one download, because the origin offers nothing to recognise
    /// the content by.
    Reading(String),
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
            signed: None,
        }
    }

    /// Returns the file's SHA-256, if the origin, the user or a signature gave it.
    pub fn sha256(&self) -> Option<Digest> {
        self.check
            .sha256()
            .or_else(|| self.checksum.as_ref()?.sha256())
            .or(self.signed)
    }

    /// Refuses an ETag, a date or a version that is longer than any real one. A pin keeps them for
    /// each file.
    pub fn check_limits(&self) -> Result<()> {
        let validator = match &self.check {
            Check::Sha256(_) => "",
            Check::GitBlob(text)
            | Check::Etag(text)
            | Check::EtagAndSha256(text, _)
            | Check::Generation(text)
            | Check::LastModified(text)
            | Check::Reading(text) => text,
        };
        let version = self.version.as_deref().unwrap_or_default();
        if validator.len().max(version.len()) <= MAX_VALIDATOR_BYTES {
            return Ok(());
        }
        let message = format!(
            "the origin gives {} an ETag or a version of more than 1,024 bytes, which is the \
             limit; check the origin, and any proxy between",
            self.path
        );
        Err(Error::new(Reason::OriginMisbehaved, message))
    }

    pub fn has_digest(&self) -> bool {
        self.check.is_digest() || self.sha256().is_some()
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

    /// Whether the file may be read in several requests. That is safe only if a change of the
    /// file between the requests would be noticed.
    pub fn is_resumable(&self) -> bool {
        !matches!(self, Self::Reading(_))
    }
}
