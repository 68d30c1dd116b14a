//! Removes the query parameters of a signed URL that only grant access to it.
//!
//! The result is hashed into fetch keys, so it is part of the stored format.

use url::Url;

/// The signature parameters whose names belong to one cloud.
const CLOUD_SIGNATURES: [&str; 3] = ["x-amz-signature", "x-goog-signature", "x-oss-signature"];

/// The signature parameters whose names any server might use. They count as signatures only
/// together with one of [`SIGNING_HINTS`].
const GENERIC_SIGNATURES: [&str; 2] = ["sig", "signature"];

/// The parameters that show a URL to be signed: an expiry, or a cloud's own parameter.
const SIGNING_HINTS: [&str; 4] = ["expires", "key-pair-id", "se", "sv"];

/// The parameters that accompany a signature at S3, GCS, Alibaba's OSS, CloudFront and Azure,
/// separated by spaces.
const SIGNING_PARAMETERS: &str = "\
    x-amz-algorithm x-amz-credential x-amz-date x-amz-expires x-amz-signedheaders \
    x-amz-security-token x-amz-s3session-token x-amz-region-set awsaccesskeyid expires \
    x-goog-algorithm x-goog-credential x-goog-date x-goog-expires x-goog-signedheaders \
    googleaccessid \
    x-oss-signature-version x-oss-credential x-oss-date x-oss-expires x-oss-security-token \
    ossaccesskeyid security-token \
    policy key-pair-id hash-algorithm \
    sp st se sr si sip spr sv srt ss skoid sktid skt ske sks skv saoid suoid scid sdd";

/// Returns the URL without its signature, or `None` if it is not signed in a known way.
///
/// A lone `sig` or `token` does not count as a signature, because some servers choose the file by
/// it.
pub(crate) fn unsigned(url: &Url) -> Option<Url> {
    let pairs: Vec<_> = url.query()?.split('&').collect();
    let has_any = |names: &[&str]| {
        pairs
            .iter()
            .any(|pair| names.contains(&parameter_name(pair).as_str()))
    };
    let is_signed =
        has_any(&CLOUD_SIGNATURES) || (has_any(&GENERIC_SIGNATURES) && has_any(&SIGNING_HINTS));
    if !is_signed {
        return None;
    }

    let kept: Vec<_> = pairs
        .into_iter()
        .filter(|pair| !grants_access(pair))
        .collect();
    let mut unsigned = url.clone();
    unsigned.set_query(Some(&kept.join("&")));
    Some(unsigned)
}

/// Returns the name of a `name=value` pair, in lower case.
fn parameter_name(pair: &str) -> String {
    pair.split('=')
        .next()
        .unwrap_or_default()
        .to_ascii_lowercase()
}

fn grants_access(pair: &str) -> bool {
    let name = parameter_name(pair);
    SIGNING_PARAMETERS
        .split(' ')
        .chain(CLOUD_SIGNATURES)
        .chain(GENERIC_SIGNATURES)
        .any(|known| known == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unsigned_query(query: &str) -> Option<String> {
        let url: Url = format!("https://h/f?{query}").parse().unwrap();
        let url = unsigned(&url)?;
        url.query().map(String::from)
    }

    #[test]
    fn parameters_that_choose_the_content_are_kept() {
        assert_eq!(
            unsigned_query("X-Amz-Date=1&versionId=7&X-Amz-Signature=a").unwrap(),
            "versionId=7"
        );
        assert_eq!(
            unsigned_query("sv=2024&se=2027&snapshot=1&sig=a").unwrap(),
            "snapshot=1"
        );
        assert_eq!(
            unsigned_query("Expires=1&Signature=a&Key-Pair-Id=k").unwrap(),
            ""
        );
        for unknown in [
            "sig=a",
            "token=a&expires=1",
            "policy=alice&signature=a",
            "id=1",
        ] {
            assert_eq!(unsigned_query(unknown), None);
        }
    }
}
