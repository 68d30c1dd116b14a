//! Which parameters of a URL only grant access to it.

use url::Url;

const OWN_SIGNATURES: [&str; 3] = ["x-amz-signature", "x-goog-signature", "x-oss-signature"];
/// Anyone may use these names. They are taken for signatures only beside an expiry or a cloud's own parameter.
const PLAIN_SIGNATURES: [&str; 2] = ["sig", "signature"];
const MARKS: [&str; 4] = ["expires", "key-pair-id", "se", "sv"];
/// What comes with a signature at S3, GCS, Alibaba's OSS, CloudFront and Azure.
const COMPANIONS: &str = "\
    x-amz-algorithm x-amz-credential x-amz-date x-amz-expires x-amz-signedheaders x-amz-security-token \
    x-amz-s3session-token x-amz-region-set awsaccesskeyid expires \
    x-goog-algorithm x-goog-credential x-goog-date x-goog-expires x-goog-signedheaders googleaccessid \
    x-oss-signature-version x-oss-credential x-oss-date x-oss-expires x-oss-security-token ossaccesskeyid security-token \
    policy key-pair-id hash-algorithm \
    sp st se sr si sip spr sv srt ss skoid sktid skt ske sks skv saoid suoid scid sdd";

/// The URL without its signature, or `None` if it is not signed in a way that we know.
///
/// A lone `sig` or `token` stays: on some servers it is what chooses the file.
pub(crate) fn unsigned(url: &Url) -> Option<Url> {
    let name = |pair: &str| {
        pair.split('=')
            .next()
            .unwrap_or_default()
            .to_ascii_lowercase()
    };
    let pairs: Vec<_> = url.query()?.split('&').collect();
    let has = |names: &[&str]| {
        pairs
            .iter()
            .any(|pair| names.contains(&name(pair).as_str()))
    };
    if !(has(&OWN_SIGNATURES) || (has(&PLAIN_SIGNATURES) && has(&MARKS))) {
        return None;
    }
    let grants_access = |pair: &str| {
        COMPANIONS
            .split(' ')
            .chain(OWN_SIGNATURES)
            .chain(PLAIN_SIGNATURES)
            .any(|known| known == name(pair))
    };
    let others: Vec<_> = pairs
        .into_iter()
        .filter(|pair| !grants_access(pair))
        .collect();
    let mut unsigned = url.clone();
    unsigned.set_query(Some(&others.join("&")));
    Some(unsigned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_chooses_the_content_stays() {
        let rest = |query: &str| {
            Some(
                unsigned(&format!("https://h/f?{query}").parse().unwrap())?
                    .query()?
                    .to_owned(),
            )
        };
        assert_eq!(
            rest("X-Amz-Date=1&versionId=7&X-Amz-Signature=a").unwrap(),
            "versionId=7"
        );
        assert_eq!(
            rest("sv=2024&se=2027&snapshot=1&sig=a").unwrap(),
            "snapshot=1"
        );
        assert_eq!(rest("Expires=1&Signature=a&Key-Pair-Id=k").unwrap(), "");
        for unknown in [
            "sig=a",
            "token=a&expires=1",
            "policy=alice&signature=a",
            "id=1",
        ] {
            assert_eq!(rest(unknown), None);
        }
    }
}
