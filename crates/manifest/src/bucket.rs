//! Sources in S3, Google Cloud Storage and Azure Blob Storage.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Error, RelPath, Result, uri::decode};

const AZURE_SUFFIX: &str = ".blob.core.windows.net";
/// The characters that are escaped in the path of an Azure URL.
const RESERVED: &AsciiSet = &CONTROLS.add(b'%').add(b' ').add(b'?').add(b'#').add(b'\\');

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cloud {
    S3,
    Gcs,
    Azure,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bucket {
    pub cloud: Cloud,
    pub name: String,
    /// Azure's storage account, if the source names it.
    pub account: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketSource {
    pub bucket: Bucket,
    /// The key of a folder or of one object. `None` means the entire bucket.
    pub key: Option<RelPath>,
}

impl BucketSource {
    /// Parses a `location` of the form `bucket[/key]`.
    ///
    /// The key is taken literally, as the clouds' own tools take it, so `%`, `+` and `?` have no
    /// special meaning.
    pub(crate) fn new(cloud: Cloud, account: Option<&str>, location: &str) -> Result<Self> {
        let (name, key) = location.split_once('/').unwrap_or((location, ""));
        if !is_bucket_name(name) {
            // The message does not quote the input, because it may hold an access key.
            let remedy = "write it like s3://bucket/folder, \
                and give keys and endpoints as variables or in a Secret";
            return Err(Error::invalid(format!(
                "the bucket's name is malformed; {remedy}"
            )));
        }
        let bucket = Bucket {
            cloud,
            name: name.into(),
            account: account.map(String::from),
        };

        let key = key.trim_end_matches(|c: char| c == '/' || c.is_whitespace());
        let key = if key.is_empty() {
            None
        } else {
            Some(key.parse()?)
        };
        Ok(Self { bucket, key })
    }

    /// Parses a URL of the form `https://account.blob.core.windows.net/container[/key]`.
    ///
    /// Returns `None` for any other URL. That includes a URL with a signature, which is a download
    /// link to one file.
    pub(crate) fn from_azure_url(url: &Url) -> Option<Result<Self>> {
        let account = url.host_str()?.strip_suffix(AZURE_SUFFIX)?;
        let is_account = !account.is_empty() && !account.contains('.');
        let is_plain = url.scheme() == "https" && url.query().is_none() && url.port().is_none();
        if !is_account || !is_plain {
            return None;
        }

        let location = decode(&url.path()[1..]);
        Some(location.and_then(|location| Self::new(Cloud::Azure, Some(account), &location)))
    }

    pub fn key(&self) -> &str {
        self.key.as_ref().map_or("", RelPath::as_str)
    }
}

fn is_bucket_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '$')
        && name.len() <= 255
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.$".contains(&byte))
}

impl fmt::Display for BucketSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let location = format!("{}/{}", self.bucket.name, self.key());
        let location = location.trim_end_matches('/');
        if let Some(account) = &self.bucket.account {
            let path = utf8_percent_encode(location, RESERVED);
            return write!(f, "https://{account}{AZURE_SUFFIX}/{path}");
        }
        match self.bucket.cloud {
            Cloud::S3 => write!(f, "s3://{location}"),
            Cloud::Gcs => write!(f, "gs://{location}"),
            Cloud::Azure => write!(f, "az://{location}"),
        }
    }
}
