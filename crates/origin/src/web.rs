//! Resolves the URL of one file on a plain web server.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use modelcache_manifest::{
    Check, Error, Origin, Pin, PinnedFile, Reason, RelPath, Request, Result, Selection, Source,
    Warning, WarningReason, quoted,
};
use reqwest::{Method, StatusCode, header::HeaderMap};
use url::Url;

use crate::{
    Credentials, RETRY_RESOLVE_FOR, Resolved, RetryPolicy, checksums,
    credentials::names::{HEADERS, HEADERS_HOST},
    headers,
    http::{Call, Http, Refusal, Reply, host},
    signer::{RenewedHeaders, secret_header},
};

/// A `HeaderMap` panics at some 25,000.
const MAX_HEADERS: usize = 100;

/// Programs that serve files, and are not files themselves.
const SCRIPTS: [&str; 8] = ["php", "asp", "aspx", "ashx", "jsp", "cgi", "do", "action"];

pub fn call(url: &Url, credentials: &Credentials) -> Result<Call> {
    let recipient = url.clone();
    let signer = RenewedHeaders::new(credentials, move |credentials: &Credentials| {
        given_headers(&recipient, credentials)
    })?;
    Ok(Call::get(url.clone()).signed_by(Arc::new(signer)))
}

/// KServe's Secret for a web server has a host, and a JSON object of headers for it.
fn given_headers(url: &Url, credentials: &Credentials) -> Result<HeaderMap> {
    let is_meant = credentials
        .endpoint(HEADERS_HOST, "https")?
        .is_some_and(|it| {
            it.host() == url.host() && it.port().is_none_or(|port| url.port() == Some(port))
        });
    let Some(json) = credentials.get(HEADERS).filter(|_| is_meant) else {
        return Ok(HeaderMap::new());
    };
    let malformed = || {
        Error::invalid(format!(
            r#"the key {HEADERS} is malformed; write it like {{"Authorization": "Bearer …"}}"#
        ))
    };
    let given: BTreeMap<String, String> = serde_json::from_str(json).map_err(|_| malformed())?;
    if given.len() > MAX_HEADERS {
        return Err(Error::invalid(format!(
            "the key {HEADERS} has more than {MAX_HEADERS} headers; give fewer"
        )));
    }
    let header = |(name, value): (&String, &String)| {
        Ok((
            name.parse().map_err(|_| malformed())?,
            secret_header(value.trim())?,
        ))
    };
    given.iter().map(header).collect()
}

/// The name in the URL, unless that has no extension of a file and the server gives a name that can be used.
fn file_name(url: &Url, headers: &HeaderMap, selection: &Selection) -> Result<RelPath> {
    let in_url = Source::file_name(url);
    let extension = in_url
        .as_ref()
        .ok()
        .and_then(|name| Some(name.as_str().rsplit_once('.')?.1.to_ascii_lowercase()));
    let is_of_file = |it: String| {
        it.contains(|c: char| c.is_ascii_alphabetic()) && !SCRIPTS.contains(&it.as_str())
    };
    let given = headers::file_name(headers)
        .filter(|name| selection.selects(name))
        .and_then(|name| name.parse().ok());
    given
        .filter(|_| !extension.is_some_and(is_of_file))
        .map_or(in_url, Ok)
}

pub async fn resolve(
    http: &Http,
    url: &Url,
    request: &Request,
    credentials: &Credentials,
) -> Result<Resolved> {
    let call = call(url, credentials)?;
    let describe = async || {
        RetryPolicy::new(RETRY_RESOLVE_FOR)
            .retry(|| probe(http, &call, refusal))
            .await
    };
    let (headers, size) = describe().await?;
    let path = file_name(url, &headers, &request.selection)?;
    if !request.selection.selects(path.as_str()) {
        let message = format!(
            "{} leaves out the one file, {}; drop it",
            request.selection,
            quoted(path.as_str())
        );
        return Err(Error::new(Reason::NoFilesSelected, message));
    }
    let is_page =
        headers::text(&headers, "content-type").is_some_and(|kind| kind.starts_with("text/html"));
    if is_page && request.sha256.is_none() && !path.as_str().contains(".htm") {
        let remedy = "give the file's direct download link, or its sha256 if the link is right";
        return Err(Error::invalid(format!(
            "this is a web page, such as a login or a listing, not a file; {remedy}"
        )));
    }
    let validator = validator(&headers, SystemTime::now());
    let version = if let Check::Etag(etag) = &validator {
        Some(etag.clone())
    } else {
        None
    };
    let mut checksum = checksums::stated(&headers);
    // A file with no version may be made anew for each request, with another checksum each time.
    if checksum.is_some()
        && !validator.allows_joining()
        && checksums::stated(&describe().await?.0) != checksum
    {
        checksum = None;
    }
    let check = match (request.sha256, validator) {
        (Some(asked), _) => Check::Sha256(asked),
        (None, Check::Reading(_))
            if let Some(stated) = checksum.as_ref().and_then(|it| it.sha256()) =>
        {
            Check::Sha256(stated)
        }
        (None, validator) => validator,
    };
    let mut warnings = Vec::from_iter(Selection::warning_about(
        &request.selection.unmatched([path.as_str()].into_iter()),
    ));
    if !check.allows_joining() {
        let message =
            "the server gives no ETag or date, so the file is read in one go; a sha256 lifts that";
        warnings.push(Warning::new(WarningReason::Advice, message));
    }
    let file = PinnedFile {
        checksum: checksum.filter(|_| !check.is_digest()),
        version,
        ..PinnedFile::new(path, size, check)
    };
    Ok(Resolved {
        request: request.clone(),
        pin: Pin::new(Origin::Http { url: url.clone() }, vec![file])?,
        warnings,
    })
}

/// The file's headers, and its size if the server tells it.
pub async fn probe(http: &Http, call: &Call, refusal: Refusal) -> Result<(HeaderMap, Option<u64>)> {
    match http
        .send(&Call {
            method: Method::HEAD,
            ..call.clone()
        })
        .await
        .map(|reply| reply.response)
    {
        Ok(head)
            if head.status() == StatusCode::OK
                && headers::content_length(head.headers()) > Some(0) =>
        {
            return Ok((
                head.headers().clone(),
                headers::content_length(head.headers()),
            ));
        }
        // A bucket states its checksum only in answer to HEAD, so that is tried again.
        Err(error) if error.reason == Reason::RateLimited || call.is_to_bucket => {
            return Err(error);
        }
        // A signed URL is valid for GET alone, and some servers tell a size only in answer to a range.
        _ => {}
    }
    let mut reply = http.send(&call.clone().range(&(0..1))).await?;
    // Some servers answer for an empty file with a range that ends before it starts.
    let is_odd = reply.response.status() == StatusCode::PARTIAL_CONTENT
        && headers::content_range(reply.response.headers()).is_none();
    if reply.refuses_range() || is_odd {
        drop(reply);
        reply = http.send(call).await?;
    }
    let headers = reply.response.headers();
    let size = match (reply.response.status(), headers::content_range(headers)) {
        (StatusCode::OK | StatusCode::PARTIAL_CONTENT, Some((_, total))) => total,
        (StatusCode::OK, None) => headers::content_length(headers),
        _ => return Err(refusal(&reply)),
    };
    Ok((headers.clone(), size))
}

/// The best that the server offers to recognise this content by.
pub fn validator(headers: &HeaderMap, now: SystemTime) -> Check {
    if let Some(etag) =
        headers::text(headers, "etag").filter(|etag| !etag.is_empty() && !etag.starts_with("W/"))
    {
        return Check::Etag(etag.into());
    }
    // A file could change again within the second of its date, and keep that date.
    let now = headers::date(headers, "date").unwrap_or(now);
    let is_settled = headers::date(headers, "last-modified")
        .is_some_and(|date| date + Duration::from_secs(1) <= now);
    match headers::text(headers, "last-modified") {
        Some(date) if is_settled => Check::LastModified(date.into()),
        _ => Check::Reading(format!("{:032x}", fastrand::u128(..))),
    }
}

pub fn refusal(reply: &Reply) -> Error {
    let host = host(&reply.url);
    let answer = reply.answer();
    let denied = |remedy: &str| {
        Error::new(
            Reason::AccessDenied,
            format!("{host} refuses access ({answer}); {remedy}"),
        )
    };
    match reply.response.status().as_u16() {
        _ if reply.said.mentions("expir") => denied("the URL or token has expired: give a new one"),
        _ if reply.said.code == "SignatureDoesNotMatch" => {
            denied("copy the whole URL again, and quote it in a shell")
        }
        401 | 403 if reply.url.query().is_some() => {
            denied("if the URL is signed, it may have expired: give a new one")
        }
        401 | 403 => denied(
            "give a signed URL, a user and password in the URL, or credentials as https-host and headers",
        ),
        404 | 410 => Error::new(
            Reason::SourceNotFound,
            format!("{host} has no such file ({answer}); check the URL"),
        ),
        _ => reply.unexpected(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_headers_than_a_map_can_hold_are_refused() {
        let headers: BTreeMap<_, _> = (0..40_000)
            .map(|index| (format!("h{index}"), "1"))
            .collect();
        let keys = [
            (HEADERS_HOST, "host".into()),
            (HEADERS, serde_json::to_string(&headers).unwrap()),
        ];
        let credentials = Credentials::new(keys.map(|(key, value)| (key.into(), value)));
        let refusal = call(&"https://host/w.bin".parse().unwrap(), &credentials)
            .err()
            .unwrap();
        assert!(refusal.message.contains("more than 100 headers"));
    }

    #[test]
    fn only_a_strong_validator_lets_ranges_be_joined() {
        let check = |etag: &str, modified_second: &str| {
            let modified = format!("Sun, 06 Nov 1994 08:49:{modified_second} GMT");
            let pairs = [
                ("etag", etag),
                ("last-modified", &modified),
                ("date", "Sun, 06 Nov 1994 08:49:37 GMT"),
            ];
            let headers = pairs
                .iter()
                .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
                .collect();
            validator(&headers, SystemTime::now())
        };
        assert_eq!(check("\"v1\"", "37"), Check::Etag("\"v1\"".into()));
        assert!(matches!(check("W/\"v1\"", "36"), Check::LastModified(_)));
        assert!(matches!(check("W/\"v1\"", "37"), Check::Reading(_)));
    }
}
