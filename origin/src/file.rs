//! Reads one pinned file over HTTP, and makes sure that each answer is the asked range of the pinned content.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use modelcache_manifest::{Check, PinnedFile, Problem, Reason, Result, quoted};
use reqwest::{StatusCode, header::HeaderMap};
use tokio::sync::Mutex;
use url::Url;

use crate::{
    Body, FileSource, headers,
    http::{Call, Http, Refusal, Reply, host, misbehaved, unavailable},
    web,
};

pub struct HttpFile {
    http: Arc<Http>,
    call: Call,
    size: Option<u64>,
    check: Check,
    refusal: Refusal,
    /// Where the redirects last ended. The Hub counts each one against a rate limit, so ranges go straight there.
    location: Mutex<Option<Url>>,
    /// Some answer did not say which version it was of, as a range need not.
    is_unvouched: AtomicBool,
}

impl HttpFile {
    pub fn new(http: &Arc<Http>, call: Call, file: &PinnedFile, refusal: Refusal) -> Self {
        Self {
            http: http.clone(),
            call,
            size: file.size,
            check: file.check.clone(),
            refusal,
            location: Mutex::new(None),
            is_unvouched: AtomicBool::new(false),
        }
    }

    async fn send(&self, call: &Call) -> Result<Reply> {
        loop {
            let mut location = self.location.lock().await;
            let Some(known) = location.clone() else {
                // The other ranges wait on the lock, and so share this one redirect.
                let reply = self.http.send(call).await?;
                if reply.response.status().is_success() {
                    *location = Some(reply.url.clone());
                } else if reply.url.origin() != call.url.origin() && reply.response.status() == StatusCode::FORBIDDEN {
                    let what = format!("refuses the link that {} has just given (403)", host(&call.url));
                    return Err(unavailable(&reply.url, what));
                }
                return Ok(reply);
            };
            drop(location);
            let outcome = self.http.send(&Call { url: known.clone(), ..call.clone() }).await;
            let expired = outcome.as_ref().is_ok_and(|reply| reply.response.status().is_client_error());
            if known == call.url || !expired {
                return outcome;
            }
            drop(outcome);
            self.location.lock().await.take_if(|location| *location == known);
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
                    return Err(changed(format!("its {name} was {} and is now {}", quoted(pinned), quoted(now))));
                }
                None => self.is_unvouched.store(true, Relaxed),
            }
        }
        match self.size.zip(size).filter(|(pinned, now)| pinned != now) {
            None => Ok(()),
            // Nothing says that the file has changed, so this is more likely an error page. What we have is kept.
            Some((pinned, now)) if self.check.allows_joining() => {
                Err(unavailable(url, format!("offers {now} bytes for a file that had {pinned}")))
            }
            Some((pinned, now)) => Err(changed(format!("it had {pinned} bytes and now has {now}"))),
        }
    }

    /// A digest would catch this by itself.
    fn check_unencoded(&self, url: &Url, headers: &HeaderMap) -> Result<()> {
        let is_archive = self.call.url.path().ends_with("gz");
        match headers::text(headers, "content-encoding")
            .filter(|it| !it.is_empty() && !it.eq_ignore_ascii_case("identity"))
        {
            Some(coding) if !self.check.is_digest() && !is_archive => Err(Problem::new(
                Reason::OriginMisbehaved,
                format!(
                    "{} sends the file as {}; store it plain, or give the sha256 of what it sends",
                    host(url),
                    quoted(coding)
                ),
            )),
            _ => Ok(()),
        }
    }
}

pub fn changed(how: String) -> Problem {
    let remedy = "refresh the model to take the new content, or use a source that does not change";
    Problem::new(Reason::SourceChanged, format!("the file changed at the origin: {how}; {remedy}"))
}

#[async_trait::async_trait]
impl FileSource for HttpFile {
    async fn open(&self, range: Option<Range<u64>>) -> Result<Body> {
        let call = range.as_ref().map_or(self.call.clone(), |range| self.call.clone().range(range));
        let reply = self.send(&call).await?;
        if range.is_some() && reply.refuses_range() {
            drop(reply);
            return self.open(None).await;
        }
        let (status, headers) = (reply.response.status(), reply.response.headers());
        if !matches!(status, StatusCode::OK | StatusCode::PARTIAL_CONTENT) {
            return Err((self.refusal)(&reply));
        }
        let sent = headers::content_range(headers);
        let size = sent.as_ref().map_or(headers::content_length(headers), |(_, total)| *total);
        self.check_unchanged(&reply.url, headers, size)?;
        self.check_unencoded(&reply.url, headers)?;
        // Some servers give a range the status 200. Some send less than was asked for, and are then asked for the rest.
        match (range, sent) {
            (Some(asked), Some((sent, _)))
                if sent.start == asked.start && sent.end <= asked.end && !sent.is_empty() =>
            {
                Ok(Body::range(reply, sent.end - sent.start, self.http.stall_timeout()))
            }
            (_, None) if status == StatusCode::OK => Ok(Body::whole(reply, self.size, self.http.stall_timeout())),
            (_, Some((sent, total))) if sent.start == 0 && Some(sent.end) == total => {
                Ok(Body::whole(reply, total, self.http.stall_timeout()))
            }
            _ => Err(misbehaved(&reply.url, "sent another range than the one asked for")),
        }
    }

    async fn confirm(&self) -> Result<()> {
        if !self.is_unvouched.load(Relaxed) {
            return Ok(());
        }
        let (headers, size) = web::probe(&self.http, &self.call, self.refusal).await?;
        if let Some((name, _)) = self.validator().filter(|(name, _)| !headers.contains_key(*name)) {
            return Err(changed(format!("it has no {name} any more")));
        }
        self.check_unchanged(&self.call.url, &headers, size)
    }
}
