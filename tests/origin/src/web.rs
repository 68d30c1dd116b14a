//! The plain file server, and the ranges that the Hub serves too.

use std::time::{Duration, SystemTime};

use crate::{
    Content, Manner, Ranges, State, Validator,
    server::{Answer, Body, Request},
};

pub fn answer(state: &State, request: &Request) -> Answer {
    let name = request.segments[1..].join("/");
    let Some((content, version)) = state.files.get(&name) else {
        return Answer::status(404);
    };
    if let Some(status) = state
        .manner
        .refuses_head
        .filter(|_| request.method == "HEAD")
    {
        return Answer::status(status);
    }
    let answer = file(&state.manner, request, &name, content);
    let answer = state
        .manner
        .headers
        .iter()
        .fold(answer, |answer, (name, value)| answer.with(name, value));
    let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000 + version);
    match state.manner.validator {
        _ if content.read(0, content.size().min(5) as usize) == b"<html" => {
            answer.with("Content-Type", "text/html")
        }
        Validator::Etag => answer.with("ETag", format!("\"v{version}\"")),
        Validator::LastModifiedOfWhole if answer.status == 206 => answer,
        Validator::LastModified | Validator::LastModifiedOfWhole => {
            answer.with("Last-Modified", httpdate::fmt_http_date(modified))
        }
        Validator::None => answer,
    }
}

pub fn file(manner: &Manner, request: &Request, name: &str, content: &Content) -> Answer {
    let size = content.size();
    let asked = request
        .headers
        .get("range")
        .filter(|_| manner.ranges != Ranges::Ignored)
        .and_then(|range| {
            let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
            Some(first.parse().ok()?..last.parse().map_or(size, |last: u64| size.min(last + 1)))
        });
    let answer = match &asked {
        None => Answer::status(200),
        Some(range) if range.is_empty() || manner.ranges == Ranges::Refused => {
            return Answer::status(416).with("Content-Range", format!("bytes */{size}"));
        }
        Some(range) => Answer::status(if manner.ranges == Ranges::ServedAs200 {
            200
        } else {
            206
        })
        .with(
            "Content-Range",
            format!("bytes {}-{}/{size}", range.start, range.end - 1),
        ),
    };
    Answer {
        body: Body::File {
            name: name.into(),
            content: content.clone(),
            range: asked.unwrap_or(0..size),
        },
        ..answer
    }
}
