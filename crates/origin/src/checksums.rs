//! The checksums that servers state in headers. No I/O.

use base64::{Engine, prelude::BASE64_STANDARD};
use modelcache_manifest::{Algorithm, Checksum};
use reqwest::header::HeaderMap;

use crate::headers;

/// The starts of the checksums of no bytes. A header that is about the body has these in an answer to HEAD.
const OF_NOTHING: [&str; 5] = [
    "00000000",
    "d41d8cd98f00b204",
    "da39a3ee5e6b4b0d",
    "e3b0c44298fc1c14",
    "cf83e1357eefb8bd",
];

fn unless_of_nothing(checksum: Option<Checksum>) -> Option<Checksum> {
    checksum.filter(|checksum| {
        !OF_NOTHING
            .iter()
            .any(|start| checksum.value.starts_with(start))
    })
}

/// Headers that a redirect may carry about the file that it leads to: the Hub's, and Artifactory's.
pub fn describes_target(name: &str) -> bool {
    name == "x-linked-etag" || name.starts_with("x-checksum-")
}

/// In hex or in base64, which their lengths tell apart.
pub fn parse(algorithm: &str, value: &str) -> Option<Checksum> {
    let algorithm = Algorithm::named(algorithm)?;
    let value = value.trim().trim_matches([':', '"']);
    let decodings = [hex::decode(value).ok(), BASE64_STANDARD.decode(value).ok()];
    decodings
        .into_iter()
        .find_map(|bytes| Checksum::new(algorithm, &bytes?))
}

/// The best checksum of the whole file.
pub fn stated(headers: &HeaderMap) -> Option<Checksum> {
    let is_range = headers.contains_key("content-range");
    // GCS states the checksum of what it stores, and may send that unpacked.
    let is_transcoded = headers::text(headers, "x-goog-stored-content-encoding") == Some("gzip")
        && headers::compression(headers).is_none();
    let mut found = Vec::new();
    for (name, value) in headers
        .iter()
        .filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)))
    {
        let list = |separators: &'static [char], equals| {
            value
                .split(separators)
                .filter_map(move |item| item.split_once(equals))
                .map(|(name, value)| parse(name, value))
        };
        match name {
            "repr-digest" | "digest" => found.extend(list(&[','], '=')),
            "content-digest" if !is_range => found.extend(list(&[','], '=').map(unless_of_nothing)),
            "x-goog-hash" if !is_transcoded => found.extend(list(&[','], '=')),
            "oc-checksum" => found.extend(list(&[' '], ':')),
            "content-md5" if !is_range && !is_transcoded => {
                found.push(unless_of_nothing(parse("md5", value)))
            }
            "x-ms-blob-content-md5" => found.push(parse("md5", value)),
            "x-linked-etag" => found.push(parse("sha256", value)),
            _ if let Some(algorithm) = name.strip_prefix("x-checksum-") => {
                found.push(parse(algorithm, value))
            }
            _ => {}
        }
    }
    found.push(
        of_s3(headers)
            .filter(|(_, parts)| parts.is_none())
            .map(|(checksum, _)| checksum),
    );
    found
        .into_iter()
        .flatten()
        .min_by_key(|checksum| checksum.algorithm)
}

/// S3's checksum, with the number of parts if it is taken over the parts' own checksums.
pub fn of_s3(headers: &HeaderMap) -> Option<(Checksum, Option<u64>)> {
    let parts_in = |text: &str| {
        text.trim_matches('"')
            .rsplit_once('-')?
            .1
            .parse::<u64>()
            .ok()
    };
    let uploaded_parts = headers::text(headers, "etag").and_then(parts_in);
    let read = |(name, value): (&reqwest::header::HeaderName, &reqwest::header::HeaderValue)| {
        let value = value.to_str().ok()?;
        let checksum = parse(
            name.as_str().strip_prefix("x-amz-checksum-")?,
            value.split('-').next()?,
        )?;
        let parts = match (
            parts_in(value),
            headers::text(headers, "x-amz-checksum-type"),
        ) {
            (Some(parts), _) => Some(parts),
            (None, Some("COMPOSITE")) => Some(uploaded_parts?),
            (None, Some("FULL_OBJECT")) => None,
            // Nothing says which of the two it is. A CRC64NVME is never of parts.
            _ if uploaded_parts.is_some() && checksum.algorithm != Algorithm::Crc64Nvme => {
                return None;
            }
            _ => None,
        };
        Some((checksum, parts))
    };
    // The answer to a range may have the checksum of that part.
    let all = headers
        .iter()
        .filter(|_| !headers.contains_key("content-range"))
        .filter_map(read);
    all.min_by_key(|(checksum, parts)| (parts.is_some(), checksum.algorithm))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Those of `123456789`.
    const MD5: [&str; 2] = [
        "JfnnlDI7RTiF9RgfG2JNCw==",
        "25f9e794323b453885f5181f1b624d0b",
    ];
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
