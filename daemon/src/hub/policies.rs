//! Knows which policies bind each caller of the endpoint.
//!
//! Only the control plane can tell a caller's namespace from its address. A caller whom it does not
//! know, or about whom it cannot be asked, is bound by every enforced policy.

use std::{
    net::IpAddr,
    num::NonZero,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use lru::LruCache;
use modelcache_manifest::{Digest, Policy};
use modelcache_store::Store;

use crate::{
    cache::Cache,
    control::{client::ControlClient, status::ControlStatus},
};

const TRUSTED_FOR: Duration = Duration::from_secs(5);
/// A node that has no callers must still know the policies when the control plane goes.
const IDLE_REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const MAX_CALLERS: NonZero<usize> = NonZero::new(1024).unwrap();

/// The lock is held during a call to the control plane, so that other requests share its answer.
type Remembered<T> = tokio::sync::Mutex<(Option<Instant>, T)>;

pub struct Policies {
    cache: Cache,
    control: ControlClient,
    status: Arc<ControlStatus>,
    all: Remembered<Vec<Arc<Policy>>>,
    /// The names of the policies that do not apply to a caller.
    exemptions: Mutex<LruCache<IpAddr, Arc<Remembered<Vec<String>>>>>,
}

fn is_fresh(asked_at: Option<Instant>) -> bool {
    asked_at.is_some_and(|time| time.elapsed() < TRUSTED_FOR)
}

fn note_id() -> Digest {
    Digest::of("enforced")
}

impl Policies {
    pub async fn load(cache: Cache, control: ControlClient, status: Arc<ControlStatus>) -> Self {
        let read = |store: &Store| store.endpoint().policies().read(note_id());
        let saved = cache.with_store(read).await;
        Self {
            cache,
            control,
            status,
            all: (None, saved.map_or_else(Vec::new, |(policies, _)| policies)).into(),
            exemptions: Mutex::new(LruCache::new(MAX_CALLERS)),
        }
    }

    pub async fn refresh_periodically(self: Arc<Self>) {
        loop {
            self.all().await;
            let is_connected = self.status.is_connected();
            let interval = if is_connected {
                IDLE_REFRESH_INTERVAL
            } else {
                TRUSTED_FOR
            };
            tokio::time::sleep(interval).await;
        }
    }

    pub async fn of_caller(&self, address: IpAddr) -> Vec<Arc<Policy>> {
        let mut policies = self.all().await;
        if !policies.is_empty() {
            let exemptions = self.exemptions_of(address).await;
            policies.retain(|policy| !exemptions.contains(&policy.name));
        }
        policies
    }

    async fn all(&self) -> Vec<Arc<Policy>> {
        let (asked_at, known) = &mut *self.all.lock().await;
        if is_fresh(*asked_at) || !self.status.is_connected() {
            return known.clone();
        }
        if let Ok(latest) = self.control.hub_policies().await
            && latest != *known
        {
            known.clone_from(&latest);
            let save = move |store: &Store| {
                let notes = store.endpoint().policies();
                notes.write(note_id(), &latest, SystemTime::now())
            };
            if let Err(error) = self.cache.with_store(save).await {
                tracing::warn!("the policies are not saved: {error}");
            }
        }
        *asked_at = Some(Instant::now());
        known.clone()
    }

    async fn exemptions_of(&self, address: IpAddr) -> Vec<String> {
        if !self.status.is_connected() {
            return Vec::new();
        }
        let remembered = {
            let mut by_caller = self.exemptions.lock().unwrap();
            by_caller.get_or_insert(address, Arc::default).clone()
        };
        let (asked_at, names) = &mut *remembered.lock().await;
        if !is_fresh(*asked_at) {
            *names = self
                .control
                .hub_exemptions(address)
                .await
                .unwrap_or_default();
            *asked_at = Some(Instant::now());
        }
        names.clone()
    }
}
