//! Resolves the URL of one file on a plain web server.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use modelcache_manifest::{
    Check, Error, Filter, Origin, Pin, PinnedFile, Reason, RelPath, Request, Result, Selection,
    Source, Warning, WarningReason, quoted,
};
use reqwest::{
    Method, StatusCode,
    header::{HeaderMap, HeaderName},
};
use url::Url;

use crate::{
    Credentials, Resolved, RetryPolicy, checksums,
    credentials::names::{HEADERS, HEADERS_HOST},
    failure::host,
    headers,
    http::{Call, Http, RefusalMapper, Reply},
    retry::RETRY_RESOLVE_FOR,
    signer::{HeaderSigner, secret_header},
};

/// The limit on configured headers. Without one, a `HeaderMap` would panic at about 25,000.
const MAX_HEADERS: usize = 100;

/// Extensions of programs that serve files. A URL that ends in one does not name the file.
const SCRIPT_EXTENSIONS: [&str; 8] = ["php", "asp", "aspx", "ashx", "jsp", "cgi", "do", "action"];

/// What a server says about a file without sending it.
pub struct Probe {
    pub headers: HeaderMap,
    /// The file's size, if the server gives it.
    pub size: Option<u64>,
}

/// The call that reads `url`, with the headers that the credentials give for its host.
pub fn call(url: &Url, credentials: &Credentials) -> Result<Call> {
    let recipient = url.clone();
    let signer = HeaderSigner::new(credentials, move |credentials: &Credentials| {
        configured_headers(&recipient, credentials)
    })?;
    Ok(Call::get(url.clone()).signed_by(Arc::new(signer)))
}

/// Reads KServe's form of Secret for a web server: a host, and a JSON object of headers for it.
fn configured_headers(url: &Url, credentials: &Credentials) -> Result<HeaderMap> {
    let Some(recipient) = credentials.endpoint(HEADERS_HOST, "https")? else {
        return Ok(HeaderMap::new());
    };
    let is_recipient = recipient.host() == url.host()
        && recipient.port().is_none_or(|port| url.port() == Some(port));
    match credentials.get(HEADERS) {
        Some(json) if is_recipient => parse_headers(json),
        _ => Ok(HeaderMap::new()),
    }
}

fn parse_headers(json: &str) -> Result<HeaderMap> {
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

    let mut headers = HeaderMap::new();
    for (name, value) in &given {
        let name = name.parse::<HeaderName>().map_err(|_| malformed())?;
        headers.append(name, secret_header(value.trim())?);
    }
    Ok(headers)
}

/// The file's name is the one in the URL. If that has no file extension, a usable name in
/// `Content-Disposition` is preferred.
fn file_name(url: &Url, headers: &HeaderMap, filter: &Filter) -> Result<RelPath> {
    let in_url = Source::file_name(url);
    if in_url.as_ref().is_ok_and(has_file_extension) {
        return in_url;
    }

    let in_headers = headers::file_name(headers).and_then(|name| name.parse::<RelPath>().ok());
    match in_headers {
        Some(name) if filter.selects(name.as_str())? => Ok(name),
        _ => in_url,
    }
}

fn has_file_extension(name: &RelPath) -> bool {
    let Some((_, extension)) = name.as_str().rsplit_once('.') else {
        return false;
    };
    let extension = extension.to_ascii_lowercase();
    extension.contains(|c: char| c.is_ascii_alphabetic())
        && !SCRIPT_EXTENSIONS.contains(&extension.as_str())
}

pub async fn resolve(
    http: &Http,
    url: &Url,
    request: &Request,
    credentials: &Credentials,
) -> Result<Resolved> {
    let call = call(url, credentials)?;
    let Probe { headers, size } = probe_with_retries(http, &call, refusal).await?;
    let mut filter = Filter::new(&request.selection);
    let path = file_name(url, &headers, &filter)?;
    check_is_wanted(&path, &headers, request, &mut filter)?;

    let validator = validator(&headers, SystemTime::now());
    let version = match &validator {
        Check::Etag(etag) => Some(etag.clone()),
        _ => None,
    };

    let mut checksum = checksums::stated(&headers);
    // A file with no version may be generated for each request, with another checksum each time. So
    // its checksum is used only if a second probe gives the same.
    if checksum.is_some() && !validator.is_resumable() {
        let second = probe_with_retries(http, &call, refusal).await?;
        if checksums::stated(&second.headers) != checksum {
            checksum = None;
        }
    }

    let stated_sha256 = checksum.as_ref().and_then(|checksum| checksum.sha256());
    let check = match (request.sha256, validator, stated_sha256) {
        (Some(asked), _, _) => Check::Sha256(asked),
        (None, Check::Reading(_), Some(stated)) => Check::Sha256(stated),
        (None, validator, _) => validator,
    };
    if check.is_digest() {
        checksum = None;
    }

    let unmatched = filter.unmatched();
    let mut warnings = Vec::from_iter(Selection::warning_about(&unmatched));
    if !check.is_resumable() {
        let message =
            "the server gives no ETag or date, so the file is read in one go; a sha256 lifts that";
        warnings.push(Warning::new(WarningReason::Advice, message));
    }

    let file = PinnedFile {
        checksum,
        version,
        ..PinnedFile::new(path, size, check)
    };
    Ok(Resolved {
        request: request.clone(),
        pin: Pin::new(Origin::Http { url: url.clone() }, vec![file])?,
        warnings,
    })
}

/// Fails if the filters leave the file out, or if it is a web page that was not asked for.
fn check_is_wanted(
    path: &RelPath,
    headers: &HeaderMap,
    request: &Request,
    filter: &mut Filter,
) -> Result<()> {
    if !filter.list(path.as_str())? {
        let message = format!(
            "{} leaves out the one file, {}; drop it",
            request.selection,
            quoted(path.as_str())
        );
        return Err(Error::new(Reason::NoFilesSelected, message));
    }

    let is_page =
        headers::text(headers, "content-type").is_some_and(|kind| kind.starts_with("text/html"));
    if is_page && request.sha256.is_none() && !path.as_str().contains(".htm") {
        let remedy = "give the file's direct download link, or its sha256 if the link is right";
        return Err(Error::invalid(format!(
            "this is a web page, such as a login or a listing, not a file; {remedy}"
        )));
    }
    Ok(())
}

pub async fn probe_with_retries(
    http: &Http,
    call: &Call,
    map_refusal: RefusalMapper,
) -> Result<Probe> {
    RetryPolicy::new(RETRY_RESOLVE_FOR)
        .retry(|| probe(http, call, map_refusal))
        .await
}

/// Asks for a file's headers with HEAD, and falls back to GET. A signed link is valid for GET
/// alone, and some servers give a size only in response to a range.
pub async fn probe(http: &Http, call: &Call, map_refusal: RefusalMapper) -> Result<Probe> {
    match probe_by_head(http, call).await? {
        Some(probe) => Ok(probe),
        None => probe_by_get(http, call, map_refusal).await,
    }
}

/// Returns `None` if GET should be tried instead.
async fn probe_by_head(http: &Http, call: &Call) -> Result<Option<Probe>> {
    let head = Call {
        method: Method::HEAD,
        ..call.clone()
    };
    let reply = match http.send(&head).await {
        Ok(reply) => reply,
        // These errors are returned so that the caller retries HEAD. A bucket states its checksum
        // only in response to HEAD.
        Err(error) if error.reason == Reason::RateLimited || call.is_to_bucket => {
            return Err(error);
        }
        Err(_) => return Ok(None),
    };

    let headers = reply.response.headers();
    let size = headers::content_length(headers);
    if reply.response.status() != StatusCode::OK || size.unwrap_or(0) == 0 {
        return Ok(None);
    }
    Ok(Some(Probe {
        headers: headers.clone(),
        size,
    }))
}

async fn probe_by_get(http: &Http, call: &Call, map_refusal: RefusalMapper) -> Result<Probe> {
    let first_byte = call.clone().range(&(0..1));
    let mut reply = http.send(&first_byte).await?;

    // For an empty file, some servers send a range that ends before it starts.
    let has_invalid_range = reply.response.status() == StatusCode::PARTIAL_CONTENT
        && headers::content_range(reply.response.headers()).is_none();
    if reply.refuses_range() || has_invalid_range {
        // Release the slot, which the next request may need.
        drop(reply);
        reply = http.send(call).await?;
    }

    let headers = reply.response.headers();
    let size = match (reply.response.status(), headers::content_range(headers)) {
        (StatusCode::OK | StatusCode::PARTIAL_CONTENT, Some((_, total))) => total,
        (StatusCode::OK, None) => headers::content_length(headers),
        _ => return Err(map_refusal(&reply)),
    };
    Ok(Probe {
        headers: headers.clone(),
        size,
    })
}

/// The best way to recognise this content again: a strong ETag, or else its date. With neither, the
/// result is a random value that stands for one reading of the file.
pub fn validator(headers: &HeaderMap, now: SystemTime) -> Check {
    if let Some(etag) = headers::text(headers, "etag")
        && !etag.is_empty()
        && !etag.starts_with("W/")
    {
        return Check::Etag(etag.into());
    }

    // A date is used only once it is a second old. Until then the file could change again and keep
    // the same date.
    let now = headers::date(headers, "date").unwrap_or(now);
    let is_old_enough = headers::date(headers, "last-modified")
        .is_some_and(|date| date + Duration::from_secs(1) <= now);
    match headers::text(headers, "last-modified") {
        Some(date) if is_old_enough => Check::LastModified(date.into()),
        _ => Check::Reading(format!("{:032x}", fastrand::u128(..))),
    }
}

/// Turns a web server's unsuccessful reply into an error with a remedy.
pub fn refusal(reply: &Reply) -> Error {
    let host = host(&reply.url);
    let answer = reply.answer();
    let denied = |remedy: &str| {
        let message = format!("{host} refuses access ({answer}); {remedy}");
        Error::new(Reason::AccessDenied, message)
    };

    if reply.explanation.mentions("expir") {
        return denied("the URL or token has expired: give a new one");
    }
    if reply.explanation.code == "SignatureDoesNotMatch" {
        return denied("copy the whole URL again, and quote it in a shell");
    }
    match reply.response.status().as_u16() {
        401 | 403 if reply.url.query().is_some() => {
            denied("if the URL is signed, it may have expired: give a new one")
        }
        401 | 403 => denied(
            "give a signed URL, a user and password in the URL, \
             or credentials as https-host and headers",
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
