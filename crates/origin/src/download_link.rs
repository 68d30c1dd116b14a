//! Where a file's redirects lead. Ranges go straight there, since the Hub counts each redirect against a quota.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Reason, Result};
use reqwest::{Method, StatusCode, header::RANGE};
use tokio::sync::Mutex;
use url::Url;

use crate::http::{Call, Http, Reply};

/// A link is replaced no sooner than this, so that a CDN which refuses everything does not use up the quota.
const LEAST_LIFETIME: Duration = Duration::from_secs(1);
/// A link that has only failed for this long is replaced, however it failed.
const FAILURES_BORNE_FOR: Duration = Duration::from_secs(1);
/// After this long, a link is tried again at a server whose links were of no use.
const REDIRECTS_BORNE_FOR: Duration = Duration::from_secs(10);

/// How a link is asked for.
#[derive(Clone, Copy, PartialEq)]
pub enum Lookup {
    /// By the request for a range itself. The link may then serve that range alone.
    WithRequest,
    /// As the Hub's own client does. Some servers then sign the link for HEAD alone.
    ByHead,
    /// By a GET with no range. It is the last choice, since a server that stops redirecting sends the whole file.
    ByGet,
}

pub struct DownloadLink {
    http: Arc<Http>,
    state: Mutex<State>,
}

struct State {
    lookup: Lookup,
    link: Option<SignedLink>,
    /// When a request last went through the redirect instead of a link, and whether that worked.
    last_detour: Option<(Instant, bool)>,
}

enum AfterRefusal {
    TryAnotherLink,
    /// The server's links may each serve one request, or one range.
    TryRedirect,
    GiveUp,
}

struct SignedLink {
    url: Url,
    found_at: Instant,
    /// Requests that it has answered, apart from the one that it came from.
    served: u32,
    failing_since: Option<Instant>,
}

impl SignedLink {
    fn new(url: Url) -> Self {
        Self {
            url,
            found_at: Instant::now(),
            served: 0,
            failing_since: None,
        }
    }
}

/// Asks for the link without following it. The reply's `url` is the link, unless its status is an error.
pub async fn look_up(http: &Http, call: &Call, method: Method) -> Result<Reply> {
    let mut call = Call {
        method,
        stops_at_link: true,
        ..call.clone()
    };
    call.headers.remove(RANGE);
    http.send(&call).await
}

pub fn link_in(reply: &Reply) -> Option<Url> {
    let status = reply.response.status();
    (status.is_success() || status.is_redirection()).then(|| reply.url.clone())
}

impl DownloadLink {
    pub fn new(http: &Arc<Http>, lookup: Lookup, known: Option<Url>) -> Self {
        Self {
            http: http.clone(),
            state: Mutex::new(State {
                lookup,
                link: known.map(SignedLink::new),
                last_detour: None,
            }),
        }
    }

    pub async fn send(&self, call: &Call) -> Result<Reply> {
        let started = Instant::now();
        loop {
            // The other ranges wait on the lock, and so share one redirect.
            let mut state = self.state.lock().await;
            if state
                .last_detour
                .is_some_and(|(at, worked)| worked && at.elapsed() < REDIRECTS_BORNE_FOR)
            {
                drop(state);
                return self.http.send(call).await;
            }
            state.link.take_if(|link| {
                link.failing_since
                    .is_some_and(|since| since.elapsed() >= FAILURES_BORNE_FOR)
            });
            if state.link.is_none() {
                state.link = self.find(call, state.lookup).await?.map(SignedLink::new);
            }
            let Some(url) = state.link.as_ref().map(|link| link.url.clone()) else {
                let reply = self.http.send(call).await?;
                state.link = reply
                    .response
                    .status()
                    .is_success()
                    .then(|| SignedLink::new(reply.url.clone()));
                return Ok(reply);
            };
            drop(state);

            let reply = self
                .http
                .send(&Call {
                    url: url.clone(),
                    ..call.clone()
                })
                .await?;
            let status = reply.response.status();
            if url == call.url || status == StatusCode::RANGE_NOT_SATISFIABLE {
                return Ok(reply);
            }
            if status.is_success() {
                self.try_update(|link| link.served += u32::from(link.url == url));
                return Ok(reply);
            }
            // Whoever has the lock may be waiting for this slot.
            let reply = Reply {
                slot: None,
                ..reply
            };
            let mut state = self.state.lock().await;
            match state.after_refusal(&url, started) {
                AfterRefusal::TryAnotherLink => {}
                AfterRefusal::TryRedirect => {
                    let reply = self.http.send(call).await?;
                    let worked = reply.response.status().is_success();
                    state.last_detour = Some((Instant::now(), worked));
                    state.link.take_if(|_| worked);
                    return Ok(reply);
                }
                AfterRefusal::GiveUp => return Ok(reply),
            }
        }
    }

    /// `None` leaves it to the request itself, whose answer also has the reason of a refusal.
    async fn find(&self, call: &Call, lookup: Lookup) -> Result<Option<Url>> {
        let method = match lookup {
            Lookup::ByHead if call.headers.contains_key(RANGE) => Method::HEAD,
            Lookup::ByGet if call.headers.contains_key(RANGE) => Method::GET,
            _ => return Ok(None),
        };
        match look_up(&self.http, call, method).await {
            Ok(reply) => Ok(link_in(&reply)),
            // Some servers fail on every HEAD.
            Err(error) if lookup == Lookup::ByHead && error.reason == Reason::OriginUnavailable => {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Hears whether an answer was of use. An expired link may also answer with an error page, or not at all.
    pub fn note(&self, was_of_use: bool) {
        self.try_update(|link| {
            link.failing_since = if was_of_use {
                None
            } else {
                link.failing_since.or(Some(Instant::now()))
            };
        });
    }

    /// Never waits, since the caller may hold a slot. While the lock is held for long, the link is being replaced.
    fn try_update(&self, update: impl FnOnce(&mut SignedLink)) {
        if let Ok(mut state) = self.state.try_lock() {
            state.link.as_mut().map(update);
        }
    }
}

impl State {
    /// `url` has refused a request that began at `started`.
    fn after_refusal(&mut self, url: &Url, started: Instant) -> AfterRefusal {
        let Some(link) = self.link.as_ref().filter(|link| link.url == *url) else {
            return AfterRefusal::TryAnotherLink;
        };
        let is_new = link.found_at >= started || link.found_at.elapsed() < LEAST_LIFETIME;
        let may_detour = self
            .last_detour
            .is_none_or(|(at, _)| at.elapsed() >= LEAST_LIFETIME);
        match self.lookup {
            Lookup::WithRequest | Lookup::ByHead if link.served == 0 => self.lookup = Lookup::ByGet,
            _ if link.served <= 1 && is_new && may_detour => return AfterRefusal::TryRedirect,
            _ if is_new => return AfterRefusal::GiveUp,
            _ => {}
        }
        self.link = None;
        AfterRefusal::TryAnotherLink
    }
}
