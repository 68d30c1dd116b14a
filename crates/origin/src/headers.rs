//! Parses the response headers that this crate uses. It does no I/O.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

use percent_encoding::percent_decode_str;
use reqwest::header::HeaderMap;

/// The content codings that change the bytes. `aws-chunked` is not one of them: stores keep that
/// header from the upload, but send plain bytes.
const COMPRESSIONS: [&str; 6] = ["gzip", "x-gzip", "deflate", "br", "zstd", "compress"];

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

pub fn date(headers: &HeaderMap, name: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(text(headers, name)?).ok()
}

pub fn content_length(headers: &HeaderMap) -> Option<u64> {
    text(headers, "content-length")?.parse().ok()
}

/// The range that was sent, and the file's size if it is known.
pub fn content_range(headers: &HeaderMap) -> Option<(Range<u64>, Option<u64>)> {
    let (range, total) = text(headers, "content-range")?
        .strip_prefix("bytes ")?
        .split_once('/')?;
    let (first, last) = range.split_once('-')?;

    let start = first.parse::<u64>().ok()?;
    let end = last.parse::<u64>().ok()?.checked_add(1)?;
    Some((start..end, total.parse().ok()))
}

/// Whether GitHub's rate limit header says that no requests are left.
pub fn is_quota_spent(headers: &HeaderMap) -> bool {
    text(headers, "x-ratelimit-remaining") == Some("0")
}

/// How long the origin asks us to wait before the next request.
pub fn requested_pause(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    // Times are compared with the origin's own clock, since ours may differ.
    let origin_now = date(headers, "date").unwrap_or(now);
    hub_pause(headers)
        .or_else(|| standard_pause(headers, origin_now))
        .or_else(|| s3_pause(headers))
        .or_else(|| github_pause(headers, origin_now))
}

/// The Hub lists its quotas in every response, so only a quota that is spent gives the pause.
fn hub_pause(headers: &HeaderMap) -> Option<Duration> {
    let spent_quota = text(headers, "ratelimit")?
        .split(',')
        .find(|quota| quota.split(';').any(|part| part.trim() == "r=0"))?;
    spent_quota
        .split(';')
        .find_map(|part| parse_seconds(part.trim().strip_prefix("t=")?))
}

/// `Retry-After` holds either a number of seconds or a date.
fn standard_pause(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    parse_seconds(text(headers, "retry-after")?)
        .or_else(|| date(headers, "retry-after")?.duration_since(now).ok())
}

/// S3 gives the pause in milliseconds.
fn s3_pause(headers: &HeaderMap) -> Option<Duration> {
    Some(parse_seconds(text(headers, "x-amz-retry-after")?)? / 1000)
}

/// GitHub gives the Unix time at which the quota is reset.
fn github_pause(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    if !is_quota_spent(headers) {
        return None;
    }
    let since_epoch = parse_seconds(text(headers, "x-ratelimit-reset")?)?;
    let reset_at = SystemTime::UNIX_EPOCH.checked_add(since_epoch)?;
    reset_at.duration_since(now).ok()
}

fn parse_seconds(text: &str) -> Option<Duration> {
    Duration::try_from_secs_f64(text.parse().ok()?).ok()
}

/// The first coding in `Content-Encoding` that is a compression.
pub fn compression(headers: &HeaderMap) -> Option<&str> {
    headers
        .get_all("content-encoding")
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split(','))
        .map(str::trim)
        .find(|coding| {
            COMPRESSIONS
                .iter()
                .any(|known| coding.eq_ignore_ascii_case(known))
        })
}

/// The name in `Content-Disposition` (RFC 6266), without any folder.
pub fn file_name(headers: &HeaderMap) -> Option<String> {
    // The header is read as UTF-8, since many servers put that into the plain `filename`.
    let value = std::str::from_utf8(headers.get("content-disposition")?.as_bytes()).ok()?;
    let parameters = split_parameters(value);
    let value_of = |wanted: &str| {
        parameters
            .iter()
            .find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))
            .map(|(_, value)| value.trim())
    };

    // The extended form is `charset'language'name`.
    let extended = value_of("filename*").and_then(|value| {
        let escaped = value.splitn(3, '\'').nth(2)?;
        percent_decode_str(escaped).decode_utf8().ok()
    });
    let path = extended.as_deref().or(value_of("filename"))?;

    path.rsplit(['/', '\\'])
        .next()
        .filter(|name| !name.is_empty())
        .map(String::from)
}

/// Parses `name=value` pairs that are separated by semicolons. A value may be quoted.
fn split_parameters(text: &str) -> Vec<(String, String)> {
    let mut parts = vec![String::new()];
    let mut is_quoted = false;
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let last = parts.len() - 1;
        match c {
            '"' => is_quoted = !is_quoted,
            ';' if !is_quoted => parts.push(String::new()),
            '\\' if is_quoted => {
                let escaped = chars.next_if(|next| "\"\\".contains(*next));
                parts[last].push(escaped.unwrap_or(c));
            }
            _ => parts[last].push(c),
        }
    }

    parts
        .iter()
        .filter_map(|part| part.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// The URL that the `Link` header gives for the next page of a listing.
pub fn next_page(headers: &HeaderMap) -> Option<&str> {
    let is_next = |option: &str| matches!(option.trim(), "rel=\"next\"" | "rel=next");
    headers
        .get_all("link")
        .iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split('<'))
        .filter_map(|entry| entry.split_once('>'))
        .find(|(_, options)| options.split([';', ',']).any(is_next))
        .map(|(target, _)| target)
}

/// The value of one parameter of a `WWW-Authenticate` challenge.
pub fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = challenge.split_once(&format!("{name}="))?;
    match rest.strip_prefix('"') {
        Some(quoted) => quoted.split('"').next(),
        None => rest.split([',', ' ']).next(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
        pairs
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.as_bytes().try_into().unwrap()))
            .collect()
    }

    #[test]
    fn a_pause_is_read_in_every_form() {
        let pause = |pairs: &[_]| {
            requested_pause(&headers(pairs), SystemTime::now()).map(|pause| pause.as_secs())
        };
        assert_eq!(
            pause(&[("ratelimit", "\"api\";r=0;t=55"), ("retry-after", "3")]),
            Some(55)
        );
        assert_eq!(pause(&[("retry-after", "3")]), Some(3));
        let dates = [
            ("date", "Sun, 06 Nov 1994 08:49:30 GMT"),
            ("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"),
        ];
        assert_eq!(pause(&dates), Some(7));
        assert_eq!(
            pause(&[("ratelimit", "\"api\";r=400;t=55"), ("retry-after", "3")]),
            Some(3)
        );
        assert_eq!(pause(&[("x-amz-retry-after", "2000")]), Some(2));
        let github = [
            dates[0],
            ("x-ratelimit-remaining", "0"),
            ("x-ratelimit-reset", "784111779"),
        ];
        assert_eq!(pause(&github), Some(9));
        for nonsense in ["-1", "NaN", "1e400", "soon"] {
            assert_eq!(pause(&[("retry-after", nonsense)]), None);
        }
    }

    #[test]
    fn the_next_page_is_found_among_others() {
        let pages = headers(&[("link", "</p?c=a,b>; rel=\"prev\", </p?c=c,d>; rel=\"next\"")]);
        assert_eq!(next_page(&pages), Some("/p?c=c,d"));
        assert_eq!(next_page(&headers(&[("link", "</p>; rel=\"prev\"")])), None);
    }

    #[test]
    fn a_file_name_is_read_in_every_form_and_has_no_folder() {
        for (value, expected) in [
            ("attachment; filename=w.bin", Some("w.bin")),
            (
                r#"inline;FileName="a;b \"c\".bin"; size=1"#,
                Some("a;b \"c\".bin"),
            ),
            (
                "attachment; filename=\"plain\"; filename*=UTF-8''%C3%BC%20b.bin",
                Some("ü b.bin"),
            ),
            ("attachment; filename=\"ü.bin\"", Some("ü.bin")),
            ("attachment; filename=\"../../etc/w.bin\"", Some("w.bin")),
            (r#"attachment; filename="C:\models\w.bin""#, Some("w.bin")),
            ("attachment; filename=\"\"", None),
            ("attachment", None),
        ] {
            assert_eq!(
                file_name(&headers(&[("content-disposition", value)])).as_deref(),
                expected,
                "{value}"
            );
        }
    }
}
