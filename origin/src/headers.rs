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
    let (range, total) = text(headers, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, total.parse().ok()))
}

/// How long the origin asks us to stay away: the Hub's `RateLimit`, else `Retry-After` in either of its forms.
pub fn requested_pause(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let hub =
        || text(headers, "ratelimit")?.split([';', ',']).find_map(|part| seconds(part.trim().strip_prefix("t=")?));
    // Against the origin's own clock, since ours may differ.
    let until = || date(headers, "retry-after")?.duration_since(date(headers, "date").unwrap_or(now)).ok();
    hub().or_else(|| seconds(text(headers, "retry-after")?)).or_else(until)
}

pub fn next_page(headers: &HeaderMap) -> Option<&str> {
    let links = headers.get_all("link").iter().filter_map(|value| value.to_str().ok());
    links.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>')).find_map(|(target, options)| {
        let is_next = |option: &str| matches!(option.trim(), "rel=\"next\"" | "rel=next");
        options.split([';', ',']).any(is_next).then_some(target)
    })
}

/// Of a challenge in WWW-Authenticate.
pub fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let rest = challenge.split_once(&format!("{name}="))?.1;
    rest.strip_prefix('"').map_or(rest.split([',', ' ']).next(), |quoted| quoted.split('"').next())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn a_pause_is_read_in_every_form() {
        let pause = |pairs: &[_]| requested_pause(&headers(pairs), SystemTime::now()).map(|pause| pause.as_secs());
        assert_eq!(pause(&[("ratelimit", "\"api\";r=0;t=55"), ("retry-after", "3")]), Some(55));
        assert_eq!(pause(&[("retry-after", "3")]), Some(3));
        let dates = [("date", "Sun, 06 Nov 1994 08:49:30 GMT"), ("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT")];
        assert_eq!(pause(&dates), Some(7));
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
}
