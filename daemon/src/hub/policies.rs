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
use modelcache_manifest::{Digest, Error, Policy, Reason, Result};
use modelcache_store::Store;

use crate::{
    cache::Cache,
    control::{client::ControlClient, status::ControlStatus},
};

const TRUSTED_FOR: Duration = Duration::from_secs(5);
/// A node that has no callers must still know the policies when the control plane goes.
const IDLE_REFRESH_INTERVAL: Duration = Duration::from_secs(60);
const FIRST_CONNECTION_WAIT: Duration = Duration::from_secs(5);
const MAX_CALLERS: NonZero<usize> = NonZero::new(1024).unwrap();

/// The lock is held during a call to the control plane, so that other requests share its answer.
type Remembered<T> = tokio::sync::Mutex<(Option<Instant>, T)>;

pub struct Policies {
    cache: Cache,
    control: ControlClient,
    status: Arc<ControlStatus>,
    /// It is `None` until a control plane has answered once.
    all: Remembered<Option<Vec<Arc<Policy>>>>,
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
            all: (None, saved.map(|(policies, _)| policies)).into(),
            exemptions: Mutex::new(LruCache::new(MAX_CALLERS)),
        }
    }

    pub async fn refresh_periodically(self: Arc<Self>) {
        let mut connection = self.status.watch_connection();
        loop {
            self.all().await;
            let _ = tokio::time::timeout(IDLE_REFRESH_INTERVAL, connection.changed()).await;
        }
    }

    pub async fn of_caller(&self, address: IpAddr) -> Result<Vec<Arc<Policy>>> {
        let mut policies = match self.all().await {
            Some(policies) => policies,
            None => self.first_answer().await?,
        };
        if !policies.is_empty() {
            let exemptions = self.exemptions_of(address).await;
            policies.retain(|policy| !exemptions.contains(&policy.name));
        }
        Ok(policies)
    }

    /// A new node may get a request a moment before it has connected.
    async fn first_answer(&self) -> Result<Vec<Arc<Policy>>> {
        let mut connection = self.status.watch_connection();
        let connecting = connection.wait_for(|is_connected| *is_connected);
        let _ = tokio::time::timeout(FIRST_CONNECTION_WAIT, connecting)
            .await
            .map(drop);
        self.all().await.ok_or_else(|| {
            let message = "this node does not know the policies yet; check that its daemon \
                           reaches the control plane";
            Error::new(Reason::ControlPlaneUnavailable, message)
        })
    }

    async fn all(&self) -> Option<Vec<Arc<Policy>>> {
        let (asked_at, known) = &mut *self.all.lock().await;
        if is_fresh(*asked_at) || !self.status.is_connected() {
            return known.clone();
        }
        if let Ok(latest) = self.control.hub_policies().await
            && Some(&latest) != known.as_ref()
        {
            *known = Some(latest.clone());
            let save = move |store: &Store| {
                let notes = store.endpoint().policies();
                notes.write(note_id(), &latest, SystemTime::now())
            };
            if let Err(error) = self.cache.with_store(save).await {
                tracing::warn!("the policies are not saved: {error}");
            }
        }
        *asked_at = known.is_some().then(Instant::now);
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
