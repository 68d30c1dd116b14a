//! Objects in S3, Google Cloud Storage and Azure Blob Storage.

use std::fmt;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Error, RelPath, Result, source::decode};

const AZURE_SUFFIX: &str = ".blob.core.windows.net";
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
    /// A folder or one object. `None` is the whole bucket.
    pub key: Option<RelPath>,
}

impl BucketSource {
    /// The key is taken as it stands, as the clouds' own tools take it: `%`, `+` and `?` mean themselves.
    pub(crate) fn new(cloud: Cloud, account: Option<&str>, location: &str) -> Result<Self> {
        let (name, key) = location.split_once('/').unwrap_or((location, ""));
        let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '$')
            && name.len() <= 255
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.$".contains(&byte));
        if !is_name {
            // The text is not repeated: it may hold a key.
            let remedy = "write it like s3://bucket/folder, and give keys and endpoints as variables or in a Secret";
            return Err(Error::invalid(format!(
                "the bucket's name is malformed; {remedy}"
            )));
        }
        let key = key.trim_end_matches(|c: char| c == '/' || c.is_whitespace());
        let bucket = Bucket {
            cloud,
            name: name.into(),
            account: account.map(String::from),
        };
        Ok(Self {
            bucket,
            key: (!key.is_empty()).then(|| key.parse()).transpose()?,
        })
    }

    /// `None` for any other URL, and for one with a signature, which is a plain link to one file.
    pub(crate) fn from_azure_url(url: &Url) -> Option<Result<Self>> {
        let account = url
            .host_str()?
            .strip_suffix(AZURE_SUFFIX)
            .filter(|it| !it.is_empty() && !it.contains('.'))?;
        let is_plain = url.scheme() == "https" && url.query().is_none() && url.port().is_none();
        is_plain.then(|| Self::new(Cloud::Azure, Some(account), &decode(&url.path()[1..])?))
    }

    pub fn key(&self) -> &str {
        self.key.as_ref().map_or("", RelPath::as_str)
    }
}

impl fmt::Display for BucketSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let location = format!("{}/{}", self.bucket.name, self.key());
        let location = location.trim_end_matches('/');
        match (self.bucket.cloud, &self.bucket.account) {
            (_, Some(account)) => {
                write!(
                    f,
                    "https://{account}{AZURE_SUFFIX}/{}",
                    utf8_percent_encode(location, RESERVED)
                )
            }
            (Cloud::S3, _) => write!(f, "s3://{location}"),
            (Cloud::Gcs, _) => write!(f, "gs://{location}"),
            (Cloud::Azure, _) => write!(f, "az://{location}"),
        }
    }
}
