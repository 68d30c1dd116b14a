//! Gets the answers that need no token: from memory, the disk, the control plane or the Hub.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use modelcache_manifest::{Error, Result};
use modelcache_origin::mirror::{Answer, Dated, Memo, Query, Subject, Terms, Upstream};
use modelcache_store::{Store, space::Footprint};

use super::log_failure;
use crate::{
    cache::Cache,
    control::{client::ControlClient, hub::Relayed, status::ControlStatus},
};

const MAX_STORED: Footprint = Footprint {
    bytes: 128 << 20,
    inodes: 10_000,
};
/// The stored answers are trimmed whenever this much has been written.
const TRIM_AFTER_BYTES: usize = 16 << 20;
/// An answer counts at least this much for that, which bounds the number of files too.
const MIN_ANSWER_BYTES: usize = 32 << 10;

pub struct Anonymous {
    upstream: Upstream,
    cache: Cache,
    control: ControlClient,
    status: Arc<ControlStatus>,
    memo: Memo,
    untrimmed_bytes: AtomicUsize,
}

impl Anonymous {
    pub fn new(
        upstream: Upstream,
        cache: Cache,
        control: ControlClient,
        status: Arc<ControlStatus>,
    ) -> Self {
        Self {
            upstream,
            cache,
            control,
            status,
            memo: Memo::default(),
            untrimmed_bytes: TRIM_AFTER_BYTES.into(),
        }
    }

    /// Whether this has been asked before. An answer on the disk is read into memory.
    pub async fn knows(&self, query: &Query) -> bool {
        if self.memo.knows(query.id(None)) {
            return true;
        }
        self.load(&query.repo.query(Subject::Visibility)).await;
        // Another caller may have asked meanwhile.
        self.load(query).await || self.memo.knows(query.id(None))
    }

    async fn load(&self, query: &Query) -> bool {
        let name = self.upstream.name_of(query);
        let read = move |store: &Store| store.endpoint().answers().read(name);
        let Some((answer, fetched_at)) = self.cache.with_store(read).await else {
            return false;
        };
        self.memo
            .remember(query.id(None), &Dated { answer, fetched_at });
        true
    }

    pub async fn ask(self: Arc<Self>, query: &Query, terms: Terms) -> Result<Dated> {
        let memo = self.memo.clone();
        let own_query = query.clone();
        let fetch = async move {
            let outcome = self.fetch(&own_query, terms).await;
            let dated = outcome.inspect_err(|error| log_failure(&own_query, error))?;
            self.save(own_query, dated.clone()).await;
            Ok::<_, Error>(dated)
        };
        memo.get(query, None, terms, fetch).await
    }

    /// The node asks the Hub itself only if the control plane cannot.
    async fn fetch(&self, query: &Query, terms: Terms) -> Result<Dated> {
        if self.status.is_connected() {
            match self
                .control
                .ask_hub(self.upstream.endpoint(), query, terms.max_age)
                .await
            {
                Ok(Relayed::Answer(dated)) => return Ok(dated),
                Ok(Relayed::Failure { error, pause }) => {
                    self.upstream.pause(pause);
                    return Err(error);
                }
                Err(error) => tracing::warn!("asking the Hub without the control plane: {error}"),
            }
        }
        self.upstream.ask(query, None).await.map(Dated::now)
    }

    /// A failure is ignored, since the answer is still in memory.
    async fn save(&self, query: Query, dated: Dated) {
        let mut notes = dated.implied(&query);
        notes.push((query, dated));
        let bytes = notes
            .iter()
            .map(|(_, dated)| dated.answer.bytes().max(MIN_ANSWER_BYTES));
        let bytes = bytes.sum();
        let upstream = self.upstream.clone();
        let must_trim = self.untrimmed_bytes.fetch_add(bytes, Relaxed) >= TRIM_AFTER_BYTES;
        if must_trim {
            self.untrimmed_bytes.store(0, Relaxed);
        }
        let save = move |store: &Store| {
            let answers = store.endpoint().answers();
            for (query, Dated { answer, fetched_at }) in notes {
                let name = upstream.name_of(&query);
                // A refusal only replaces an answer, so that made-up names do not fill the folder.
                if !matches!(*answer, Answer::Refused(_)) || answers.has(name) {
                    answers.write_if_newer(name, &answer, fetched_at)?;
                }
            }
            if must_trim {
                answers.trim_to(MAX_STORED)?;
            }
            Ok::<_, Error>(())
        };
        if let Err(error) = self.cache.with_store(save).await {
            tracing::debug!("an answer of the Hub is not saved: {error}");
        }
    }
}
