//! Remembers the Hub's answers, within a bound on memory.
//!
//! Callers that ask the same at once share one request. An answer that is due for a refresh is
//! still given while the Hub fails or is slow.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use lru::LruCache;
use modelcache_manifest::{Digest, Error, Reason, Result};
use tokio::time::Instant;

use super::{Answer, Dated, HubToken, Query, Subject};

const MAX_BYTES: usize = 64 << 20;
const SLOT_BYTES: usize = 1024;
const MAX_REFRESHES: usize = 256;
/// A refusal is asked about again after this long at most, even if the answer could not change.
const MAX_REFUSAL_AGE: Duration = Duration::from_secs(60);
/// The least time between two attempts that bring nothing new.
const RETRY_DELAY: Duration = Duration::from_secs(2);
/// For this long after the Hub has failed, a caller that has another answer does not wait for it.
const TROUBLE_LASTS: Duration = Duration::from_secs(60);

/// How old an answer may be for one caller.
#[derive(Clone, Copy)]
pub struct Terms {
    /// An older answer is refreshed.
    pub max_age: Duration,
    /// An older answer is not given, even if the refresh fails.
    pub max_stale: Duration,
    /// How long the caller waits for a refresh, if it has an old answer or a fallback.
    pub patience: Duration,
    /// Whether the caller can do without any answer.
    pub has_fallback: bool,
}

type Refresh = Shared<BoxFuture<'static, Result<Dated>>>;

#[derive(Clone, Default)]
pub struct Memo(Arc<Mutex<State>>);

struct State {
    slots: LruCache<Digest, Slot>,
    bytes: usize,
    refreshes: HashMap<Digest, Refresh>,
    /// When the Hub last failed, unless it has answered since.
    troubled_at: Option<Instant>,
}

#[derive(Clone, Default)]
struct Slot {
    known: Option<Dated>,
    /// The last attempt, if it brought nothing new.
    setback: Option<(Instant, Result<Dated>)>,
    bytes: usize,
}

impl Terms {
    pub fn is_fresh(&self, dated: &Dated) -> bool {
        let max_age = match *dated.answer {
            Answer::Refused(_) => self.max_age.min(MAX_REFUSAL_AGE),
            _ => self.max_age,
        };
        dated.age() <= max_age
    }
}

impl Default for State {
    fn default() -> Self {
        Self {
            slots: LruCache::unbounded(),
            bytes: 0,
            refreshes: HashMap::new(),
            troubled_at: None,
        }
    }
}

impl State {
    fn update(&mut self, id: Digest, change: impl FnOnce(&mut Slot)) {
        let slot = self.slots.get_or_insert_mut(id, Slot::default);
        self.bytes -= slot.bytes;
        change(slot);
        slot.bytes = SLOT_BYTES + slot.known.as_ref().map_or(0, |known| known.answer.bytes());
        self.bytes += slot.bytes;

        while self.bytes > MAX_BYTES
            && self.slots.len() > 1
            && let Some((_, oldest)) = self.slots.pop_lru()
        {
            self.bytes -= oldest.bytes;
        }
    }

    /// Keeps the newer of two answers. One that is dated in the future is the older.
    fn remember(&mut self, id: Digest, dated: &Dated) {
        self.update(id, |slot| {
            let is_newer = |known: &Dated| known.fetched_at > dated.fetched_at;
            let kept = slot.known.take();
            let kept = kept.filter(|known| is_newer(known) && known.age() < Duration::MAX);
            slot.known = Some(kept.unwrap_or_else(|| dated.clone()));
        });
    }

    fn is_troubled(&self) -> bool {
        self.troubled_at
            .is_some_and(|since| since.elapsed() < TROUBLE_LASTS)
    }
}

impl Memo {
    /// Whether the question has been asked, even if its answer is still to come.
    pub fn knows(&self, id: Digest) -> bool {
        let state = self.0.lock().unwrap();
        state.slots.contains(&id) || state.refreshes.contains_key(&id)
    }

    /// Takes in an answer that was stored elsewhere.
    pub fn remember(&self, id: Digest, dated: &Dated) {
        self.0.lock().unwrap().remember(id, dated);
    }

    /// Returns the answer for the holder of `token`. `fetch` is run only if the Hub must be asked.
    /// It outlives its callers, so that a later one finds its answer.
    pub async fn get(
        &self,
        query: &Query,
        token: Option<&HubToken>,
        terms: Terms,
        fetch: impl Future<Output = Result<Dated>> + Send + 'static,
    ) -> Result<Dated> {
        let id = query.id(token);
        let (stale, refresh, is_troubled) = {
            let mut state = self.0.lock().unwrap();
            let slot = state.slots.get(&id).cloned().unwrap_or_default();
            if let Some(known) = slot.known.as_ref().filter(|known| terms.is_fresh(known)) {
                return Ok(known.clone());
            }
            let refresh = match (state.refreshes.get(&id), slot.setback) {
                (Some(refresh), _) => refresh.clone(),
                (None, Some((at, outcome))) if at.elapsed() < RETRY_DELAY => {
                    std::future::ready(outcome).boxed().shared()
                }
                _ if slot.known.is_none() && state.refreshes.len() >= MAX_REFRESHES => {
                    return Err(too_many_refreshes());
                }
                _ => {
                    let refresh = self.spawn_refresh(query, token, terms, fetch);
                    state.refreshes.insert(id, refresh.clone());
                    refresh
                }
            };
            let stale = slot.known.filter(|known| known.age() <= terms.max_stale);
            (stale, refresh, state.is_troubled())
        };

        if stale.is_none() && !terms.has_fallback {
            return refresh.await;
        }
        let outcome = if is_troubled {
            refresh.now_or_never()
        } else {
            self.wait_for(refresh, terms.patience).await
        };
        let outcome = outcome.unwrap_or_else(|| Err(no_answer_yet()));
        let dated = outcome.or_else(|error| stale.ok_or(error))?;
        Ok(self.later_refusal(query, token, &dated).unwrap_or(dated))
    }

    /// An old answer must not show a repository as public that has since been found not to be.
    fn later_refusal(&self, query: &Query, token: Option<&HubToken>, old: &Dated) -> Option<Dated> {
        let id = query.repo.query(Subject::Visibility).id(token);
        let latest = self.0.lock().unwrap().slots.get(&id)?.known.clone()?;
        let was_public = matches!(&*old.answer, Answer::Info(info) if info.is_public);
        let is_refused = matches!(*latest.answer, Answer::Refused(_));
        (was_public && is_refused && latest.fetched_at > old.fetched_at).then_some(latest)
    }

    async fn wait_for(&self, refresh: Refresh, patience: Duration) -> Option<Result<Dated>> {
        let outcome = tokio::time::timeout(patience, refresh).await.ok();
        if outcome.is_none() {
            self.0.lock().unwrap().troubled_at = Some(Instant::now());
        }
        outcome
    }

    fn spawn_refresh(
        &self,
        query: &Query,
        token: Option<&HubToken>,
        terms: Terms,
        fetch: impl Future<Output = Result<Dated>> + Send + 'static,
    ) -> Refresh {
        let memo = self.clone();
        let query = query.clone();
        let token = token.cloned();
        let refresh = async move {
            let outcome = fetch.await;
            memo.note_outcome(&query, token.as_ref(), terms, outcome)
        };
        let refresh = refresh.boxed().shared();
        tokio::spawn(refresh.clone());
        refresh
    }

    /// Returns the newest answer, unless the attempt has failed.
    fn note_outcome(
        &self,
        query: &Query,
        token: Option<&HubToken>,
        terms: Terms,
        mut outcome: Result<Dated>,
    ) -> Result<Dated> {
        let id = query.id(token);
        let mut state = self.0.lock().unwrap();
        state.refreshes.remove(&id);
        match &mut outcome {
            Ok(dated) => {
                state.troubled_at = None;
                for (implied, dated) in dated.implied(query) {
                    state.remember(implied.id(token), &dated);
                }
                state.remember(id, dated);
                if let Some(newest) = state.slots.peek(&id).and_then(|slot| slot.known.clone()) {
                    *dated = newest;
                }
            }
            Err(error) if error.reason == Reason::OriginUnavailable => {
                state.troubled_at = Some(Instant::now())
            }
            Err(_) => {}
        }

        let is_fresh = outcome.as_ref().is_ok_and(|dated| terms.is_fresh(dated));
        let setback = (!is_fresh).then(|| (Instant::now(), outcome.clone()));
        state.update(id, |slot| slot.setback = setback);
        outcome
    }
}

fn too_many_refreshes() -> Error {
    let message =
        format!("{MAX_REFRESHES} questions to the Hub are open, which is the limit; try again");
    Error::new(Reason::RateLimited, message)
}

fn no_answer_yet() -> Error {
    Error::new(
        Reason::OriginUnavailable,
        "the Hub does not answer; try again",
    )
}

#[cfg(test)]
mod tests {
    use std::{
        future::{pending, ready},
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
        time::SystemTime,
    };

    use super::*;
    use crate::mirror::{Repo, RepoKind};

    const MINUTE: Duration = Duration::from_secs(60);
    const TERMS: Terms = Terms {
        max_age: MINUTE,
        max_stale: Duration::from_secs(3600),
        patience: Duration::from_secs(3),
        has_fallback: false,
    };

    fn query(revision: &str) -> Query {
        let repo = Repo {
            kind: RepoKind::Model,
            name: "o/m".parse().unwrap(),
        };
        repo.info(revision)
    }

    fn text(text: &str, minutes_old: u32) -> Dated {
        Dated {
            answer: Arc::new(Answer::Text(text.into())),
            fetched_at: SystemTime::now() - MINUTE * minutes_old,
        }
    }

    fn knowing(dated: &Dated) -> Memo {
        let memo = Memo::default();
        memo.remember(query("main").id(None), dated);
        memo
    }

    async fn get(
        memo: &Memo,
        fetch: impl Future<Output = Result<Dated>> + Send + 'static,
    ) -> Option<String> {
        let dated = memo.get(&query("main"), None, TERMS, fetch).await;
        match &*dated.ok()?.answer {
            Answer::Text(text) => Some(text.to_string()),
            other => panic!("{other:?}"),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_old_answer_stands_in_for_a_failed_or_slow_refresh_until_it_is_too_old() {
        let down = || ready(Err(no_answer_yet()));
        let up = || ready(Ok(text("new", 0)));
        assert_eq!(get(&knowing(&text("old", 0)), up()).await.unwrap(), "old");
        assert_eq!(get(&knowing(&text("old", 2)), up()).await.unwrap(), "new");
        assert_eq!(get(&knowing(&text("old", 2)), down()).await.unwrap(), "old");
        assert_eq!(get(&knowing(&text("old", 61)), down()).await, None);

        let memo = knowing(&text("old", 2));
        let started = Instant::now();
        for _ in 0..5 {
            assert_eq!(get(&memo, pending()).await.unwrap(), "old");
        }
        assert_eq!(started.elapsed(), TERMS.patience);
    }

    #[tokio::test(start_paused = true)]
    async fn an_older_answer_from_elsewhere_does_not_replace_a_newer_one() {
        let memo = knowing(&text("newer", 2));
        let answer = get(&memo, ready(Ok(text("older", 5)))).await;
        assert_eq!(answer.unwrap(), "newer");
    }

    #[tokio::test(start_paused = true)]
    async fn an_open_question_is_not_a_new_one() {
        let memo = Memo::default();
        let id = query("main").id(None);
        assert!(!memo.knows(id));
        assert_eq!(get(&memo, pending()).now_or_never(), None);
        assert!(memo.knows(id));
    }

    #[tokio::test(start_paused = true)]
    async fn callers_share_one_request_unless_their_tokens_differ() {
        let memo = Memo::default();
        let requests = Arc::new(AtomicUsize::new(0));
        let ask = async |token: Option<&str>| {
            let requests = requests.clone();
            let fetch = async move {
                requests.fetch_add(1, Relaxed);
                tokio::time::sleep(MINUTE).await;
                Ok(text("", 0))
            };
            let token = token.map(HubToken::new);
            memo.get(&query("main"), token.as_ref(), TERMS, fetch).await
        };
        let tokens = [None, None, Some("a"), Some("a"), Some("b")];
        futures::future::try_join_all(tokens.map(ask))
            .await
            .unwrap();
        assert_eq!(requests.load(Relaxed), 3);
    }

    #[test]
    fn the_least_recently_used_answers_go_when_memory_is_full() {
        let memo = Memo::default();
        let large = text(&"x".repeat(1 << 20), 0);
        let id = |number: usize| query(&number.to_string()).id(None);
        (0..100).for_each(|number| memo.remember(id(number), &large));
        assert!(!memo.knows(id(36)) && memo.knows(id(37)) && memo.knows(id(99)));
    }
}
