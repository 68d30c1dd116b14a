//! Builds the URLs of buckets and objects.

use modelcache_manifest::{Error, Result, quoted};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use crate::credentials::names::AWS_REGION;

/// The characters that are percent-encoded. Signatures are computed over exactly this encoding.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// Appends `suffix`, which must be escaped already and start with `/` or `?`.
pub fn join_url(root: &Url, suffix: &str) -> Url {
    let root = root.as_str().trim_end_matches('/');
    Url::parse(&format!("{root}{suffix}")).expect("a URL stays one")
}

/// AWS's own endpoint for a service in a region.
pub fn aws_endpoint(service: &str, region: &str) -> Result<Url> {
    let is_dns_label = region
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if !is_dns_label {
        return Err(invalid_region(region));
    }

    let domain = if region.starts_with("cn-") {
        "amazonaws.com.cn"
    } else {
        "amazonaws.com"
    };
    Url::parse(&format!("https://{service}.{region}.{domain}")).map_err(|_| invalid_region(region))
}

pub fn invalid_region(region: &str) -> Error {
    Error::invalid_credentials(format!(
        "{} is no region; set {AWS_REGION} to one like us-east-1",
        quoted(region)
    ))
}
