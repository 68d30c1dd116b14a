//! Reads one pinned file over HTTP, and makes sure that each answer is the asked range of the pinned content.

use std::{ops::Range, sync::Arc};

use modelcache_manifest::{Check, PinnedFile, Problem, Reason, Result, quoted};
use reqwest::{StatusCode, header::HeaderMap};
use tokio::sync::Mutex;
use url::Url;

use crate::{
    Body, FileSource, headers,
    http::{Call, Http, Reply, host, misbehaved},
};

pub struct HttpFile {
    http: Arc<Http>,
    call: Call,
    size: Option<u64>,
    check: Check,
    refusal: fn(&Reply) -> Problem,
    /// Where the redirects last ended. The Hub counts each one against a rate limit, so ranges go straight there.
    location: Mutex<Option<Url>>,
}

impl HttpFile {
    pub fn new(http: &Arc<Http>, call: Call, file: &PinnedFile, refusal: fn(&Reply) -> Problem) -> Self {
        Self {
            http: http.clone(),
            call,
            size: file.size,
            check: file.check.clone(),
            refusal,
            location: Mutex::new(None),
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
                    return Err(crate::http::unavailable(&reply.url, what));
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

    fn check_unchanged(&self, headers: &HeaderMap, size: Option<u64>) -> Result<()> {
        let differs = |name, pinned: &str| {
            let now = headers::text(headers, name).filter(|now| now.trim_start_matches("W/") != pinned)?;
            Some(format!("its {name} was {} and is now {}", quoted(pinned), quoted(now)))
        };
        let change = match (&self.check, self.size.zip(size)) {
            (_, Some((pinned, now))) if pinned != now => Some(format!("it had {pinned} bytes and now has {now}")),
            (Check::Etag(etag), _) => differs("etag", etag),
            (Check::LastModified(date), _) => differs("last-modified", date),
            _ => None,
        };
        change.map_or(Ok(()), |change| Err(changed(&change)))
    }
}

fn changed(how: &str) -> Problem {
    let remedy = "refresh the model to take the new content, or use a source that does not change";
    Problem::new(Reason::SourceChanged, format!("the file changed at the origin: {how}; {remedy}"))
}

#[async_trait::async_trait]
impl FileSource for HttpFile {
    async fn open(&self, range: Option<Range<u64>>) -> Result<Body> {
        let mut call = self.call.clone();
        if let Some(range) = &range {
            call = call.range(range);
        }
        let reply = self.send(&call).await?;
        let headers = reply.response.headers();
        match (reply.response.status(), range) {
            (StatusCode::PARTIAL_CONTENT, Some(asked)) => {
                let sent = headers::content_range(headers);
                self.check_unchanged(headers, sent.as_ref().and_then(|(_, total)| *total))?;
                // A server may send less than was asked for. The reader then asks for the rest.
                match sent.filter(|(sent, _)| sent.start == asked.start && sent.end <= asked.end && !sent.is_empty()) {
                    Some((sent, _)) => Ok(Body::range(reply, sent.end - sent.start, self.http.stall_timeout)),
                    None => Err(misbehaved(&reply.url, "sent another range than the one asked for")),
                }
            }
            (StatusCode::OK, _) => {
                self.check_unchanged(headers, headers::content_length(headers))?;
                Ok(Body::whole(reply, self.size, self.http.stall_timeout))
            }
            (StatusCode::RANGE_NOT_SATISFIABLE, Some(_)) => Err(changed("it is shorter than it was")),
            _ => Err((self.refusal)(&reply)),
        }
    }
}
