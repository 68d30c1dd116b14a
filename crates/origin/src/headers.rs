//! Readers for the response headers that matter to us.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

use reqwest::header::HeaderMap;

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

pub fn date(headers: &HeaderMap, name: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(text(headers, name)?).ok()
}

pub fn content_length(headers: &HeaderMap) -> Option<u64> {
    text(headers, "content-length")?.parse().ok()
}

/// The range that was sent, and the size of the whole if it is known.
pub fn content_range(headers: &HeaderMap) -> Option<(Range<u64>, Option<u64>)> {
    let (range, total) = text(headers, "content-range")?
        .strip_prefix("bytes ")?
        .split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((
        first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?,
        total.parse().ok(),
    ))
}

/// In GitHub's form.
pub fn is_quota_spent(headers: &HeaderMap) -> bool {
    text(headers, "x-ratelimit-remaining") == Some("0")
}

/// How long the origin asks us to stay away: in the Hub's form, the standard one, S3's or GitHub's.
pub fn requested_pause(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
    // Against the origin's own clock, since ours may differ.
    let until = |time: SystemTime| {
        time.duration_since(date(headers, "date").unwrap_or(now))
            .ok()
    };
    // The Hub sends its quotas with every answer. Only one that is spent is the cause.
    let hub = || {
        let is_spent = |quota: &&str| quota.split(';').any(|part| part.trim() == "r=0");
        let quota = text(headers, "ratelimit")?.split(',').find(is_spent)?;
        quota
            .split(';')
            .find_map(|part| seconds(part.trim().strip_prefix("t=")?))
    };
    let standard =
        || seconds(text(headers, "retry-after")?).or_else(|| until(date(headers, "retry-after")?));
    let s3 = || Some(seconds(text(headers, "x-amz-retry-after")?)? / 1000);
    let github = || {
        let reset =
            seconds(text(headers, "x-ratelimit-reset").filter(|_| is_quota_spent(headers))?)?;
        until(SystemTime::UNIX_EPOCH.checked_add(reset)?)
    };
    hub().or_else(standard).or_else(s3).or_else(github)
}

/// The codings that change the bytes. `aws-chunked` is none: stores keep that header from the upload, on plain bytes.
pub fn compression(headers: &HeaderMap) -> Option<&str> {
    let is_compression = |coding: &&str| {
        ["gzip", "x-gzip", "deflate", "br", "zstd", "compress"]
            .iter()
            .any(|it| coding.eq_ignore_ascii_case(it))
    };
    let values = headers
        .get_all("content-encoding")
        .iter()
        .filter_map(|value| value.to_str().ok());
    values
        .flat_map(|value| value.split(','))
        .map(str::trim)
        .find(is_compression)
}

/// The name in `Content-Disposition` (RFC 6266), without any folder.
pub fn file_name(headers: &HeaderMap) -> Option<String> {
    // Many servers put UTF-8 into the plain form.
    let value = std::str::from_utf8(headers.get("content-disposition")?.as_bytes()).ok()?;
    let parameters = parameters(value);
    let named = |name: &str| {
        parameters
            .iter()
            .find(|it| it.0.trim().eq_ignore_ascii_case(name))
            .map(|it| it.1.trim())
    };
    let extended = named("filename*").and_then(|value| {
        let escaped = value.splitn(3, '\'').nth(2)?;
        percent_encoding::percent_decode_str(escaped)
            .decode_utf8()
            .ok()
    });
    let name = extended.as_deref().or(named("filename"))?;
    name.rsplit(['/', '\\'])
        .next()
        .filter(|name| !name.is_empty())
        .map(String::from)
}

/// Pairs of `name=value` between semicolons. A value may be quoted.
fn parameters(text: &str) -> Vec<(String, String)> {
    let mut parts = vec![String::new()];
    let mut is_quoted = false;
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let last = parts.len() - 1;
        match c {
            '"' => is_quoted = !is_quoted,
            ';' if !is_quoted => parts.push(String::new()),
            '\\' if is_quoted => {
                parts[last].push(chars.next_if(|next| "\"\\".contains(*next)).unwrap_or(c))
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

pub fn next_page(headers: &HeaderMap) -> Option<&str> {
    let links = headers
        .get_all("link")
        .iter()
        .filter_map(|value| value.to_str().ok());
    links
        .flat_map(|value| value.split('<'))
        .filter_map(|link| link.split_once('>'))
        .find_map(|(target, options)| {
            let is_next = |option: &str| matches!(option.trim(), "rel=\"next\"" | "rel=next");
            options.split([';', ',']).any(is_next).then_some(target)
        })
}

/// Of a challenge in WWW-Authenticate.
pub fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let rest = challenge.split_once(&format!("{name}="))?.1;
    rest.strip_prefix('"')
        .map_or(rest.split([',', ' ']).next(), |quoted| {
            quoted.split('"').next()
        })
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
    fn the_next_link_is_found_among_others() {
        let links = headers(&[("link", "</p?c=a,b>; rel=\"prev\", </p?c=c,d>; rel=\"next\"")]);
        assert_eq!(next_page(&links), Some("/p?c=c,d"));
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
