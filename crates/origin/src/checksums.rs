//! Parses the checksums that servers state in headers. It does no I/O.

use base64::{Engine, prelude::BASE64_STANDARD};
use modelcache_manifest::{Algorithm, Checksum};
use reqwest::header::HeaderMap;

use crate::headers;

/// How the checksums of zero bytes begin. A header that describes the response's body, and not the
/// file, has one of these in a response to HEAD.
const EMPTY_BODY_PREFIXES: [&str; 5] = [
    "00000000",
    "d41d8cd98f00b204",
    "da39a3ee5e6b4b0d",
    "e3b0c44298fc1c14",
    "cf83e1357eefb8bd",
];

/// A checksum from an `x-amz-checksum-*` header.
pub struct S3Checksum {
    pub checksum: Checksum,
    /// The number of parts, if the checksum is computed over the parts' own checksums.
    pub parts: Option<u64>,
}

fn unless_of_empty_body(checksum: Option<Checksum>) -> Option<Checksum> {
    checksum.filter(|checksum| {
        !EMPTY_BODY_PREFIXES
            .iter()
            .any(|prefix| checksum.value.starts_with(prefix))
    })
}

/// Whether this header of a redirect describes the file that the redirect leads to. The Hub and
/// Artifactory send such headers.
pub fn describes_redirect_target(name: &str) -> bool {
    name == "x-linked-etag" || name.starts_with("x-checksum-")
}

/// Parses a checksum in hex or in base64. The decoded length shows which of the two it is.
pub fn parse(algorithm: &str, value: &str) -> Option<Checksum> {
    let algorithm = Algorithm::named(algorithm)?;
    let value = value.trim().trim_matches([':', '"']);
    let decodings = [hex::decode(value).ok(), BASE64_STANDARD.decode(value).ok()];
    decodings
        .into_iter()
        .find_map(|bytes| Checksum::new(algorithm, &bytes?))
}

/// Parses a list such as `md5=…,crc32c=…`, where `separator` is `,` and `equals` is `=`.
fn parse_list(list: &str, separator: char, equals: char) -> impl Iterator<Item = Option<Checksum>> {
    list.split(separator)
        .filter_map(move |item| item.split_once(equals))
        .map(|(algorithm, value)| parse(algorithm, value))
}

/// The best checksum of the entire file that the headers state.
pub fn stated(headers: &HeaderMap) -> Option<Checksum> {
    let is_range = headers.contains_key("content-range");
    // GCS states the checksum of the stored bytes, even if it decompresses them for the response.
    let is_transcoded = headers::text(headers, "x-goog-stored-content-encoding") == Some("gzip")
        && headers::compression(headers).is_none();

    let mut found = Vec::new();
    for (name, value) in headers {
        let Ok(value) = value.to_str() else { continue };
        match name.as_str() {
            "repr-digest" | "digest" => found.extend(parse_list(value, ',', '=')),
            "content-digest" if !is_range => {
                found.extend(parse_list(value, ',', '=').map(unless_of_empty_body));
            }
            "x-goog-hash" if !is_transcoded => found.extend(parse_list(value, ',', '=')),
            "oc-checksum" => found.extend(parse_list(value, ' ', ':')),
            "content-md5" if !is_range && !is_transcoded => {
                found.push(unless_of_empty_body(parse("md5", value)));
            }
            "x-ms-blob-content-md5" => found.push(parse("md5", value)),
            "x-linked-etag" => found.push(parse("sha256", value)),
            other => {
                if let Some(algorithm) = other.strip_prefix("x-checksum-") {
                    found.push(parse(algorithm, value));
                }
            }
        }
    }
    if let Some(s3) = of_s3(headers)
        && s3.parts.is_none()
    {
        found.push(Some(s3.checksum));
    }

    found
        .into_iter()
        .flatten()
        .min_by_key(|checksum| checksum.algorithm)
}

/// The best checksum that S3 states. One of the entire object is preferred to one of its parts.
pub fn of_s3(headers: &HeaderMap) -> Option<S3Checksum> {
    // The response to a range request may have the checksum of that part alone.
    if headers.contains_key("content-range") {
        return None;
    }

    headers
        .iter()
        .filter_map(|(name, value)| parse_s3_header(name.as_str(), value.to_str().ok()?, headers))
        .min_by_key(|s3| (s3.parts.is_some(), s3.checksum.algorithm))
}

fn parse_s3_header(name: &str, value: &str, headers: &HeaderMap) -> Option<S3Checksum> {
    let algorithm = name.strip_prefix("x-amz-checksum-")?;
    let checksum = parse(algorithm, value.split('-').next()?)?;

    let uploaded_parts = headers::text(headers, "etag").and_then(part_count);
    let checksum_type = headers::text(headers, "x-amz-checksum-type");
    let parts = match (part_count(value), checksum_type) {
        (Some(parts), _) => Some(parts),
        (None, Some("COMPOSITE")) => Some(uploaded_parts?),
        (None, Some("FULL_OBJECT")) => None,
        (None, _) => {
            // A multipart upload's checksum is unusable if nothing says which type it has. The
            // exception is CRC64NVME, which always covers the entire object.
            if uploaded_parts.is_some() && checksum.algorithm != Algorithm::Crc64Nvme {
                return None;
            }
            None
        }
    };
    Some(S3Checksum { checksum, parts })
}

/// The number after the last dash, which S3 appends to a multipart upload's ETag or checksum.
fn part_count(text: &str) -> Option<u64> {
    let (_, count) = text.trim_matches('"').rsplit_once('-')?;
    count.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The MD5 of `123456789`, in base64 and in hex.
    const MD5: [&str; 2] = [
        "JfnnlDI7RTiF9RgfG2JNCw==",
        "25f9e794323b453885f5181f1b624d0b",
    ];
    /// The CRC32C of the same bytes.
    const CRC32C: &str = "4waSgw==";

    fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
        pairs
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect()
    }

    fn read(pairs: &[(&'static str, &str)]) -> Option<String> {
        stated(&headers(pairs)).map(|checksum| format!("{} {}", checksum.algorithm, checksum.value))
    }

    #[test]
    fn each_header_is_read_and_the_quickest_algorithm_wins() {
        for (name, value) in [
            ("content-md5", MD5[0].into()),
            ("x-checksum-md5", MD5[1].to_uppercase()),
            ("repr-digest", format!("unixsum=:AAA=:, md5=:{}:", MD5[0])),
            ("digest", format!("MD5={}", MD5[0])),
            ("oc-checksum", format!("ADLER32:091e01de MD5:{}", MD5[1])),
        ] {
            assert_eq!(
                read(&[(name, &value)]),
                Some(format!("MD5 {}", MD5[1])),
                "{name}"
            );
        }
        let both = format!("md5={},crc32c={CRC32C}", MD5[0]);
        assert_eq!(read(&[("x-goog-hash", &both)]).unwrap(), "CRC32C e3069283");
    }

    #[test]
    fn what_may_be_of_other_bytes_is_not_used() {
        let crc = ("x-amz-checksum-crc32c", CRC32C);
        for pairs in [
            &[("content-md5", MD5[0]), ("content-range", "bytes 0-0/9")][..],
            &[crc, ("content-range", "bytes 0-0/9")],
            &[crc, ("etag", "\"ab-2\"")],
            &[crc, ("x-amz-checksum-type", "COMPOSITE")],
            &[("x-amz-checksum-crc32c", "4waSgw==-2")],
            &[
                ("x-goog-hash", "crc32c=4waSgw=="),
                ("x-goog-stored-content-encoding", "gzip"),
            ],
            &[("content-md5", "1B2M2Y8AsgTpgAmY7PhCfg==")],
            &[("content-digest", "crc32c=:AAAAAA==:")],
            &[("x-checksum-md5", &MD5[1][1..])],
            &[("x-linked-etag", &"a".repeat(40))],
        ] {
            assert_eq!(read(pairs), None, "{pairs:?}");
        }
        assert!(
            read(&[
                crc,
                ("etag", "\"ab-2\""),
                ("x-amz-checksum-type", "FULL_OBJECT")
            ])
            .is_some()
        );
    }
}
