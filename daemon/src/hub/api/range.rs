//! Parses the `Range` header. No I/O.

use axum::http::{StatusCode, header};

use super::Failure;
use crate::hub::files::{Extent, Wanted};

/// `header` is the header's value, and `size` that of the file.
pub fn parse(header: &str, size: u64) -> Result<Wanted, Failure> {
    let refuse = |message: &str| {
        Failure::new(StatusCode::RANGE_NOT_SATISFIABLE, message)
            .with_header(header::CONTENT_RANGE, format!("bytes */{size}"))
    };
    let malformed =
        || refuse("ask for one range, written like bytes=0-999, bytes=1000- or bytes=-8");
    let bounds = header
        .trim()
        .strip_prefix("bytes=")
        .and_then(|range| range.split_once('-'));
    let (first, last) = bounds.ok_or_else(malformed)?;
    let number = |text: &str| text.trim().parse::<u64>().map_err(|_| malformed());

    let (range, extent) = match (first, last) {
        ("", length) => (size.saturating_sub(number(length)?)..size, Extent::Part),
        (first, "") => (number(first)?..size, Extent::Rest),
        _ => {
            let end = number(last)?.saturating_add(1).min(size);
            (number(first)?..end, Extent::Part)
        }
    };
    if range.is_empty() {
        return Err(refuse(
            "the range has no byte of the file; start the download again",
        ));
    }
    if range == (0..size) {
        return Ok(Wanted::whole(size));
    }
    Ok(Wanted { range, extent })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_range_is_cut_to_the_file_and_anything_else_is_refused() {
        let parse = |header| {
            parse(header, 100)
                .ok()
                .map(|wanted| (wanted.range, wanted.extent))
        };
        assert_eq!(parse("bytes=0-0"), Some((0..1, Extent::Part)));
        assert_eq!(
            parse("bytes=90-18446744073709551615"),
            Some((90..100, Extent::Part))
        );
        assert_eq!(parse("bytes=-8"), Some((92..100, Extent::Part)));
        assert_eq!(parse("bytes=10-"), Some((10..100, Extent::Rest)));
        for whole in ["bytes=0-", "bytes=0-100000", "bytes=-200"] {
            assert_eq!(parse(whole), Some((0..100, Extent::Whole)));
        }
        for refused in [
            "bytes=100-",
            "bytes=5-4",
            "bytes=-0",
            "bytes=-",
            "bytes=0-1,4-5",
            "lines=1-2",
        ] {
            assert_eq!(parse(refused), None, "{refused}");
        }
    }
}
