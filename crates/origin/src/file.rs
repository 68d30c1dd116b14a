//! Reads one pinned file over HTTP, and checks that each response is the requested range of the
//! pinned content.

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
    failure::{host, misbehaved, unavailable},
    headers,
    http::{Call, Http, RefusalMapper, Reply},
    web,
};

/// A response that would end or restart a download counts only if a retry after each of these
/// pauses gets such a response too.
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
    map_refusal: RefusalMapper,
    download_link: DownloadLink,
    is_on_hub: bool,
    /// Whether the bytes are taken as the file even if the server labels them as compressed.
    allows_compression: bool,
    /// Set when a response does not name the file's version, which a range response need not do.
    /// `confirm` then asks the origin for the version.
    needs_confirmation: AtomicBool,
}

enum Opened {
    Body(Box<Body>),
    RangeRefused(StatusCode),
}

impl HttpFile {
    pub fn new(
        http: &Arc<Http>,
        call: Call,
        file: &PinnedFile,
        map_refusal: RefusalMapper,
    ) -> Self {
        let is_named_gzip = call.url.path().ends_with("gz") || file.path.as_str().ends_with("gz");
        Self {
            http: http.clone(),
            call,
            size: file.size,
            check: file.check.clone(),
            map_refusal,
            download_link: DownloadLink::new(http, Lookup::WithRequest, None),
            is_on_hub: false,
            // With a digest, unwanted compression is caught when the file is verified.
            allows_compression: file.check.is_digest() || is_named_gzip,
            needs_confirmation: AtomicBool::new(false),
        }
    }

    /// Marks the file as one on the Hub, whose download link is looked up without a range.
    /// `known_download_link` is one that the Hub gave a moment ago.
    pub fn on_hub(self, known_download_link: Option<Url>) -> Self {
        Self {
            download_link: DownloadLink::new(&self.http, Lookup::ByHead, known_download_link),
            is_on_hub: true,
            ..self
        }
    }

    /// Marks the file's URL as one that serves the bytes itself. No range then waits for the first
    /// one's answer to learn a download link.
    pub fn without_download_link(self) -> Self {
        let own_url = Some(self.call.url.clone());
        Self {
            download_link: DownloadLink::new(&self.http, Lookup::WithRequest, own_url),
            ..self
        }
    }

    /// Accepts any `Content-Encoding`. It suits stores that always send the bytes as uploaded.
    pub fn allowing_compression(self) -> Self {
        Self {
            allows_compression: true,
            ..self
        }
    }

    fn is_entire_file(&self, range: &Range<u64>) -> bool {
        range.start == 0 && Some(range.end) == self.size
    }

    async fn try_open(&self, range: Option<&Range<u64>>) -> Result<Opened> {
        let call = match range {
            Some(range) if self.is_on_hub && self.is_entire_file(range) => self.call.clone(),
            Some(range) => self.call.clone().range(range),
            None => self.call.clone(),
        };
        let outcome = self
            .download_link
            .send(&call)
            .await
            .and_then(|reply| self.check_reply(reply, range));

        // Throttling says nothing about the download link.
        let is_throttled = outcome
            .as_ref()
            .is_err_and(|error| error.reason == Reason::RateLimited);
        if !is_throttled {
            self.download_link.record_outcome(outcome.is_ok());
        }
        outcome
    }

    /// Checks that the reply has the pinned content, and opens its body.
    fn check_reply(&self, reply: Reply, range: Option<&Range<u64>>) -> Result<Opened> {
        let status = reply.response.status();
        let is_denial =
            matches!(status.as_u16(), 401 | 403) || reply.explanation.mentions("expired");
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
            return Err((self.map_refusal)(&reply));
        }

        let headers = reply.response.headers();
        let size = match headers::content_range(headers) {
            Some((_, total)) => total,
            None => headers::content_length(headers),
        };
        self.check_unchanged(&reply.url, headers, size)?;
        self.check_uncompressed(&reply.url, headers)?;

        let body = self.open_body(reply, range)?;
        Ok(Opened::Body(Box::new(body)))
    }

    /// Opens the body as the requested range or as the entire file, and fails if it is neither.
    fn open_body(&self, reply: Reply, range: Option<&Range<u64>>) -> Result<Body> {
        let is_ok = reply.response.status() == StatusCode::OK;
        let content_range = headers::content_range(reply.response.headers());
        let stall_timeout = self.http.stall_timeout();

        match (range, content_range) {
            // Some servers send a range with the status 200. Some send less than was asked for, and
            // the caller then asks for the rest.
            (Some(asked), Some((sent, _)))
                if sent.start == asked.start && sent.end <= asked.end && !sent.is_empty() =>
            {
                Ok(Body::range(reply, sent.end - sent.start, stall_timeout))
            }
            (Some(asked), None) if is_ok && self.is_entire_file(asked) => {
                Ok(Body::range(reply, asked.end, stall_timeout))
            }
            (_, None) if is_ok => Ok(Body::entire_file(reply, self.size, stall_timeout)),
            (_, Some((sent, total))) if sent.start == 0 && Some(sent.end) == total => {
                Ok(Body::entire_file(reply, total, stall_timeout))
            }
            _ => {
                let what = "sent another range than the one asked for";
                Err(misbehaved(&reply.url, what))
            }
        }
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
                    let how = format!(
                        "its {name} was {} and is now {}",
                        quoted(pinned),
                        quoted(now)
                    );
                    return Err(source_changed(how));
                }
                None => self.needs_confirmation.store(true, Relaxed),
            }
        }

        if let Some(pinned) = self.size
            && let Some(now) = size
            && pinned != now
        {
            if self.check.is_resumable() {
                // Nothing else says that the file has changed, so this is more likely an error
                // page. A transient error keeps the bytes that were fetched so far.
                let what = format!("offers {now} bytes for a file that had {pinned}");
                return Err(unavailable(url, what));
            }
            let how = format!("it had {pinned} bytes and now has {now}");
            return Err(source_changed(how));
        }
        Ok(())
    }

    fn check_uncompressed(&self, url: &Url, headers: &HeaderMap) -> Result<()> {
        if self.allows_compression {
            return Ok(());
        }
        let Some(coding) = headers::compression(headers) else {
            return Ok(());
        };

        let remedy = "store it plain, or give the sha256 of what it sends";
        let message = format!(
            "{} sends the file as {}; {remedy}",
            host(url),
            quoted(coding)
        );
        Err(Error::new(Reason::OriginMisbehaved, message))
    }
}

pub fn source_changed(how: String) -> Error {
    let remedy = "refresh the model to take the new content, or use a source that does not change";
    let message = format!("the file changed at the origin: {how}; {remedy}");
    Error::new(Reason::SourceChanged, message)
}

#[async_trait::async_trait]
impl FileSource for HttpFile {
    async fn prepare(&self) {
        self.download_link.prepare(&self.call).await;
    }

    async fn open(&self, range: Option<Range<u64>>) -> Result<Body> {
        let is_mid_file = range.as_ref().is_some_and(|range| range.start > 0);
        let mut pauses = PAUSES_BEFORE_GIVING_UP.into_iter();
        loop {
            let outcome = self.try_open(range.as_ref()).await;
            let should_retry = match &outcome {
                Ok(Opened::Body(body)) => is_mid_file && !body.is_range(),
                Ok(Opened::RangeRefused(status)) => {
                    is_mid_file || *status == StatusCode::BAD_REQUEST
                }
                // The caller retries transient errors under its own policy.
                Err(error) => !error.reason.is_transient(),
            };
            if should_retry && let Some(pause) = pauses.next() {
                // Release the connection and its slot before the pause.
                drop(outcome);
                tokio::time::sleep(pause).await;
                continue;
            }

            match outcome? {
                Opened::Body(body) => return Ok(*body),
                Opened::RangeRefused(_) => return self.open(None).await,
            }
        }
    }

    async fn confirm(&self) -> Result<()> {
        if !self.needs_confirmation.load(Relaxed) {
            return Ok(());
        }

        let probe = web::probe(&self.http, &self.call, self.map_refusal).await?;
        if let Some((name, _)) = self.validator()
            && !probe.headers.contains_key(name)
        {
            return Err(source_changed(format!("it has no {name} any more")));
        }
        self.check_unchanged(&self.call.url, &probe.headers, probe.size)
    }
}
