//! What the parsers of every kind of source share.

use percent_encoding::percent_decode_str;
use url::Url;

use crate::{Error, Result, quoted};

/// The remedy that ends an error about a malformed source.
pub(crate) const FORMS: &str =
    "write hf://owner/model[@revision], https://host/file, or an s3://, gs://, az:// or oci:// URI";

/// Decodes percent escapes.
pub(crate) fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8();
    decoded
        .map(Into::into)
        .map_err(|_| Error::invalid(format!("{} has escapes that are not UTF-8", quoted(text))))
}

/// Returns a URL without its user, password and query.
pub fn redact(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

/// Whether `query` is the fingerprint that `Display` shows in place of a real query.
pub(crate) fn is_fingerprint(query: &str) -> bool {
    let Some(digits) = query.strip_prefix("hidden-") else {
        return false;
    };
    digits.len() == 16 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}
