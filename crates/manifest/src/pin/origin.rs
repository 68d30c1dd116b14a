//! The location that a pin's files are fetched from.

use std::fmt;

use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Archives, Bucket, FetchKey, Name, PinId, Scope, redact};

/// Where a pin's files are fetched from. `Display` and `Debug` never show a URL's password or
/// query.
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
    /// An `Http` origin without its URL's password and query, for nodes that read from peers, and
    /// for their disks.
    RedactedHttp {
        url: String,
        pin: PinId,
        fetch_key: FetchKey,
    },
    Bucket {
        bucket: Bucket,
        url: Url,
        region: String,
        /// The prefix of the files' keys. It is empty or ends in a slash.
        folder: String,
    },
    Image {
        /// The repository's URL in the registry's API.
        url: Url,
        /// The digest of the manifest.
        digest: String,
        archives: Option<Archives>,
    },
    /// A writer produces the files, so only the seal lists them.
    Writer {
        name: Name,
        /// A random value.
        id: String,
    },
    /// A caller has sent the files to a node. Other nodes get them only from peers.
    Upload {
        scope: Scope,
        commit: Option<String>,
        archives: Option<Archives>,
    },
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
            Self::Upload { .. } => f.write_str("an upload"),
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
