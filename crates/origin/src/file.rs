//! Reads one pinned file over HTTP, and makes sure that each answer is the asked range of the pinned content.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use modelcache_manifest::{Check, Error, PinnedFile, Reason, Result, quoted};
use reqwest::{StatusCode, header::HeaderMap};
use url::Url;

use crate::{
    Body, FileSource,
    download_link::{DownloadLink, Lookup},
    headers,
    http::{Call, Http, Refusal, Reply, host, misbehaved, unavailable},
    web,
};

/// An answer that would end or restart a download is believed only if it comes again after each of these.
const PAUSES_BEFORE_GIVING_UP: [Duration; 3] = [
    Duration::from_millis(100),
    Duration::from_millis(300),
    Duration::from_millis(900),
];

pub struct HttpFile {
    http: Arc<Http>,
    call: Call,
    size: Option<u64>,
    check: Check,
    refusal: Refusal,
    link: DownloadLink,
    is_on_hub: bool,
    /// What the server sends is the file, even if it calls that compressed.
    allows_compression: bool,
    /// Some answer did not say which version it was of, as a range need not.
    is_unvouched: AtomicBool,
}

enum Opened {
    Body(Box<Body>),
    RangeRefused(StatusCode),
}

impl HttpFile {
    pub fn new(http: &Arc<Http>, call: Call, file: &PinnedFile, refusal: Refusal) -> Self {
        Self {
            http: http.clone(),
            size: file.size,
            check: file.check.clone(),
            refusal,
            link: DownloadLink::new(http, Lookup::WithRequest, None),
            is_on_hub: false,
            // A digest would catch a change by itself.
            allows_compression: file.check.is_digest()
                || [call.url.path(), file.path.as_str()]
                    .iter()
                    .any(|it| it.ends_with("gz")),
            is_unvouched: AtomicBool::new(false),
            call,
        }
    }

    /// Its link is never asked for with a range. `known` is one that was given a moment ago.
    pub fn on_hub(self, known: Option<Url>) -> Self {
        Self {
            link: DownloadLink::new(&self.http, Lookup::ByHead, known),
            is_on_hub: true,
            ..self
        }
    }

    /// For stores that always send the bytes that they were given.
    pub fn allowing_compression(self) -> Self {
        Self {
            allows_compression: true,
            ..self
        }
    }

    async fn try_open(&self, range: Option<&Range<u64>>) -> Result<Opened> {
        let is_all = range.is_some_and(|range| range.start == 0 && Some(range.end) == self.size);
        let call = match range {
            Some(range) if !(is_all && self.is_on_hub) => self.call.clone().range(range),
            _ => self.call.clone(),
        };
        let outcome = self
            .link
            .send(&call)
            .await
            .and_then(|reply| self.accept(reply, range, is_all));
        if !outcome
            .as_ref()
            .is_err_and(|error| error.reason == Reason::RateLimited)
        {
            self.link.note(outcome.is_ok());
        }
        outcome
    }

    fn accept(&self, reply: Reply, range: Option<&Range<u64>>, is_all: bool) -> Result<Opened> {
        let status = reply.response.status();
        let headers = reply.response.headers();
        let is_denial = matches!(status.as_u16(), 401 | 403) || reply.said.mentions("expired");
        if is_denial && reply.url.origin() != self.call.url.origin() {
            let what = format!(
                "refuses the link that {} has just given ({})",
                host(&self.call.url),
                reply.answer()
            );
            return Err(unavailable(&reply.url, what));
        }
        if range.is_some() && reply.refuses_range() && !is_denial {
            return Ok(Opened::RangeRefused(status));
        }
        if !matches!(status, StatusCode::OK | StatusCode::PARTIAL_CONTENT) {
            return Err((self.refusal)(&reply));
        }
        let sent = headers::content_range(headers);
        let size = sent
            .as_ref()
            .map_or(headers::content_length(headers), |(_, total)| *total);
        self.check_unchanged(&reply.url, headers, size)?;
        self.check_uncompressed(&reply.url, headers)?;
        let stall_timeout = self.http.stall_timeout();
        // Some servers give a range the status 200. Some send less than was asked for, and are then asked for the rest.
        let body = match (range, sent) {
            (Some(asked), Some((sent, _)))
                if sent.start == asked.start && sent.end <= asked.end && !sent.is_empty() =>
            {
                Body::range(reply, sent.end - sent.start, stall_timeout)
            }
            (Some(asked), None) if status == StatusCode::OK && is_all => {
                Body::range(reply, asked.end, stall_timeout)
            }
            (_, None) if status == StatusCode::OK => Body::whole(reply, self.size, stall_timeout),
            (_, Some((sent, total))) if sent.start == 0 && Some(sent.end) == total => {
                Body::whole(reply, total, stall_timeout)
            }
            _ => {
                return Err(misbehaved(
                    &reply.url,
                    "sent another range than the one asked for",
                ));
            }
        };
        Ok(Opened::Body(body.into()))
    }

    /// The header that names the pinned version, with its value.
    fn validator(&self) -> Option<(&'static str, &str)> {
        match &self.check {
            Check::Etag(etag) | Check::EtagAndSha256(etag, _) => Some(("etag", etag)),
            Check::LastModified(date) => Some(("last-modified", date)),
            _ => None,
        }
    }

    fn check_unchanged(&self, url: &Url, headers: &HeaderMap, size: Option<u64>) -> Result<()> {
        if let Some((name, pinned)) = self.validator() {
            match headers::text(headers, name) {
                Some(now) if now.trim_start_matches("W/") == pinned => {}
                Some(now) => {
                    return Err(changed(format!(
                        "its {name} was {} and is now {}",
                        quoted(pinned),
                        quoted(now)
                    )));
                }
                None => self.is_unvouched.store(true, Relaxed),
            }
        }
        match self.size.zip(size).filter(|(pinned, now)| pinned != now) {
            None => Ok(()),
            // Nothing says that the file has changed, so this is more likely an error page. What we have is kept.
            Some((pinned, now)) if self.check.allows_joining() => Err(unavailable(
                url,
                format!("offers {now} bytes for a file that had {pinned}"),
            )),
            Some((pinned, now)) => Err(changed(format!("it had {pinned} bytes and now has {now}"))),
        }
    }

    fn check_uncompressed(&self, url: &Url, headers: &HeaderMap) -> Result<()> {
        let Some(coding) = headers::compression(headers).filter(|_| !self.allows_compression)
        else {
            return Ok(());
        };
        let remedy = "store it plain, or give the sha256 of what it sends";
        Err(Error::new(
            Reason::OriginMisbehaved,
            format!(
                "{} sends the file as {}; {remedy}",
                host(url),
                quoted(coding)
            ),
        ))
    }
}

pub fn changed(how: String) -> Error {
    let remedy = "refresh the model to take the new content, or use a source that does not change";
    Error::new(
        Reason::SourceChanged,
        format!("the file changed at the origin: {how}; {remedy}"),
    )
}

#[async_trait::async_trait]
impl FileSource for HttpFile {
    async fn open(&self, range: Option<Range<u64>>) -> Result<Body> {
        let has_begun = range.as_ref().is_some_and(|range| range.start > 0);
        let mut pauses = PAUSES_BEFORE_GIVING_UP.into_iter();
        loop {
            let outcome = self.try_open(range.as_ref()).await;
            let is_setback = match &outcome {
                Ok(Opened::Body(body)) => has_begun && !body.is_range(),
                Ok(Opened::RangeRefused(status)) => has_begun || *status == StatusCode::BAD_REQUEST,
                // The caller has its own patience for the others.
                Err(error) => !error.reason.is_transient(),
            };
            match pauses.next().filter(|_| is_setback) {
                Some(pause) => {
                    drop(outcome);
                    tokio::time::sleep(pause).await;
                }
                None => match outcome? {
                    Opened::Body(body) => return Ok(*body),
                    Opened::RangeRefused(_) => return self.open(None).await,
                },
            }
        }
    }

    async fn confirm(&self) -> Result<()> {
        if !self.is_unvouched.load(Relaxed) {
            return Ok(());
        }
        let (headers, size) = web::probe(&self.http, &self.call, self.refusal).await?;
        if let Some((name, _)) = self
            .validator()
            .filter(|(name, _)| !headers.contains_key(*name))
        {
            return Err(changed(format!("it has no {name} any more")));
        }
        self.check_unchanged(&self.call.url, &headers, size)
    }
}
