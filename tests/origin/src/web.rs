//! The plain file server, and the handling of byte ranges, which the Hub and its CDN use too.

use std::{
    ops::Range,
    time::{Duration, SystemTime},
};

use crate::{
    Behavior, Content, PlainFile, Ranges, State, Validator,
    server::{Body, Request, Response},
};

/// Answers a request for `/files/<name>`.
pub fn respond(state: &State, request: &Request) -> Response {
    let name = request.segments[1..].join("/");
    let Some(PlainFile { content, version }) = state.files.get(&name) else {
        return Response::status(404);
    };
    if let Some(status) = state.behavior.refuses_head
        && request.method == "HEAD"
    {
        return Response::status(status);
    }

    let mut response = file(&state.behavior, request, &name, content);
    for (header, value) in &state.behavior.headers {
        response = response.with(header, value);
    }

    let is_web_page = content.read(0, content.size().min(5) as usize) == b"<html";
    if is_web_page {
        return response.with("Content-Type", "text/html");
    }

    let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000 + version);
    match state.behavior.validator {
        Validator::Etag => response.with("ETag", format!("\"v{version}\"")),
        Validator::LastModifiedOfWhole if response.status == 206 => response,
        Validator::LastModified | Validator::LastModifiedOfWhole => {
            response.with("Last-Modified", httpdate::fmt_http_date(modified))
        }
        Validator::None => response,
    }
}

/// Answers with a file, or with the range of it that the request asks for.
pub fn file(behavior: &Behavior, request: &Request, name: &str, content: &Content) -> Response {
    let size = content.size();
    let requested = if behavior.ranges == Ranges::Ignored {
        None
    } else {
        requested_range(request, size)
    };

    let response = match &requested {
        None => Response::status(200),
        Some(range) if range.is_empty() || behavior.ranges == Ranges::Refused => {
            return Response::status(416).with("Content-Range", format!("bytes */{size}"));
        }
        Some(range) => {
            let status = if behavior.ranges == Ranges::ServedAs200 {
                200
            } else {
                206
            };
            let content_range = format!("bytes {}-{}/{size}", range.start, range.end - 1);
            Response::status(status).with("Content-Range", content_range)
        }
    };
    Response {
        body: Body::File {
            name: name.into(),
            content: content.clone(),
            range: requested.unwrap_or(0..size),
        },
        ..response
    }
}

/// Parses the `Range` header. The range ends at `size` at the latest.
fn requested_range(request: &Request, size: u64) -> Option<Range<u64>> {
    let header = request.headers.get("range")?;
    let (first, last) = header.strip_prefix("bytes=")?.split_once('-')?;
    let start = first.parse::<u64>().ok()?;
    let end = last.parse::<u64>().map_or(size, |last| size.min(last + 1));
    Some(start..end)
}
