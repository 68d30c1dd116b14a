//! Keeps a caller from completing a file with wrong bytes.
//!
//! Clients check only a file's size. So all that is sent before a file is verified is recorded, and
//! compared with the file afterwards. A difference is an *incident*. For a day after one, the file
//! cannot be resumed, and the callers that were sent some of it get no ranges of it.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    num::NonZeroUsize,
    os::unix::fs::FileExt,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use axum::http::StatusCode;
use lru::LruCache;
use modelcache_manifest::{Digest, Error, FetchKey, Reason};
use modelcache_store::{Store, blob::OpenBlob, space::Footprint};
use modelcache_transfer::{Checkpoint, task::blocking};

use super::{
    Delivery, Extent,
    exposure::{Claim, Exposure},
};
use crate::{cache::Cache, hub::api::Failure};

const INCIDENT_LASTS: Duration = Duration::from_secs(24 * 3600);
const MAX_INCIDENTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Over all files. Beyond that, the files that were sent longest ago are forgotten.
const MAX_CLAIMS: usize = 100_000;

pub struct Unverified {
    cache: Cache,
    exposures: Mutex<Exposures>,
    incidents: Mutex<LruCache<FetchKey, Incident>>,
}

struct Exposures {
    files: LruCache<FetchKey, Exposure>,
    claims: usize,
}

struct Incident {
    at: SystemTime,
    callers: BTreeSet<IpAddr>,
}

impl Exposures {
    fn change<T>(&mut self, key: FetchKey, change: impl FnOnce(&mut Exposure) -> T) -> T {
        let mut exposure = self.files.pop(&key).unwrap_or_default();
        self.claims -= exposure.claims.len();
        let outcome = change(&mut exposure);
        self.claims += exposure.claims.len();
        if !exposure.claims.is_empty() {
            self.files.put(key, exposure);
        }
        while self.claims > MAX_CLAIMS
            && let Some((_, forgotten)) = self.files.pop_lru()
        {
            self.claims -= forgotten.claims.len();
        }
        outcome
    }
}

impl Incident {
    fn is_recent(&self) -> bool {
        !self.at.elapsed().is_ok_and(|age| age > INCIDENT_LASTS)
    }
}

impl Unverified {
    pub async fn load(cache: Cache) -> Self {
        let read = |store: &Store| {
            let notes = store.endpoint().incidents();
            let mut incidents = LruCache::new(MAX_INCIDENTS);
            for id in notes.ids().unwrap_or_default() {
                if let Some((callers, at)) = notes.read(id) {
                    incidents.put(FetchKey(id), Incident { at, callers });
                }
            }
            incidents
        };
        let exposures = Exposures {
            files: LruCache::unbounded(),
            claims: 0,
        };
        Self {
            incidents: Mutex::new(cache.with_store(read).await),
            exposures: Mutex::new(exposures),
            cache,
        }
    }

    /// Call it before the bytes are sent. If it returns true, the response may end only once the
    /// file is verified.
    pub(super) fn record(&self, delivery: &Delivery, claim: Claim) -> bool {
        let file = &delivery.file;
        self.exposures.lock().unwrap().change(file.key, |exposure| {
            exposure.callers.insert(delivery.caller);
            exposure.add(claim);
            exposure.must_be_verified(file.size())
        })
    }

    pub fn sampled_bytes(&self, key: FetchKey) -> u64 {
        let exposures = self.exposures.lock().unwrap();
        exposures
            .files
            .peek(&key)
            .map_or(0, |exposure| exposure.sampled_bytes)
    }

    pub(super) fn claims(&self, key: FetchKey) -> Vec<Claim> {
        let exposures = self.exposures.lock().unwrap();
        exposures
            .files
            .peek(&key)
            .map_or(Vec::new(), |exposure| exposure.claims.clone())
    }

    /// Fails if the caller may be adding to wrong bytes. One that resumes may have another address
    /// by now, as a pod with a volume has.
    pub(super) fn check(&self, delivery: &Delivery) -> Result<(), Failure> {
        let mut incidents = self.incidents.lock().unwrap();
        let incident = incidents
            .get(&delivery.file.key)
            .filter(|incident| incident.is_recent());
        let is_refused = incident.is_some_and(|incident| match delivery.wanted.extent {
            Extent::Whole => false,
            Extent::Rest => true,
            Extent::Part => incident.callers.contains(&delivery.caller),
        });
        if !is_refused {
            return Ok(());
        }
        let message = "bytes of this file that modelcache sent earlier have failed its digest; \
                       delete the partial download, and download the whole file again";
        Err(Failure::new(StatusCode::CONFLICT, message))
    }

    /// Compares all claims with the verified file. They stay until that is done, so that each
    /// caller that comes meanwhile compares them too.
    pub async fn settle(&self, key: FetchKey, blob: &Arc<OpenBlob>) {
        let claims = self.claims(key);
        if claims.is_empty() {
            return;
        }
        let blob = blob.clone();
        let compare = move || (claims.iter().all(|claim| holds(claim, &blob)), claims);
        match blocking(compare).await {
            (true, claims) => self.note_right(key, &claims),
            (false, _) => self.note_wrong(key).await,
        }
    }

    /// Fails unless the bytes of one response were right.
    pub async fn check_own(
        &self,
        sent: Vec<Checkpoint>,
        blob: &Arc<OpenBlob>,
    ) -> Result<(), Error> {
        let blob = blob.clone();
        if blocking(move || {
            sent.into_iter()
                .all(|sent| holds(&Claim::Start(sent), &blob))
        })
        .await
        {
            return Ok(());
        }
        Err(Error::new(
            Reason::DigestMismatch,
            "the bytes that were sent were wrong",
        ))
    }

    pub(super) fn note_right(&self, key: FetchKey, claims: &[Claim]) {
        let mut exposures = self.exposures.lock().unwrap();
        exposures.change(key, |exposure| exposure.forget(claims));
    }

    /// Takes all that has been sent of the file as wrong.
    pub async fn note_wrong(&self, key: FetchKey) {
        let at = SystemTime::now();
        let callers = {
            // Both are locked, so that nobody finds neither the claims nor the incident.
            let mut exposures = self.exposures.lock().unwrap();
            let mut incidents = self.incidents.lock().unwrap();
            let mut callers = exposures.change(key, std::mem::take).callers;
            if callers.is_empty() {
                return;
            }
            let earlier = incidents.pop(&key).filter(Incident::is_recent);
            callers.extend(earlier.into_iter().flat_map(|incident| incident.callers));
            incidents.put(
                key,
                Incident {
                    at,
                    callers: callers.clone(),
                },
            );
            callers
        };
        tracing::error!(
            "the Hub endpoint has sent wrong bytes of the file {key} to {callers:?}; they cannot \
             complete it, and must download it again"
        );
        self.cache.metrics.count_failed_check("hub client");

        let save = move |store: &Store| {
            let notes = store.endpoint().incidents();
            notes.write(key.0, &callers, at)?;
            notes.trim_to(Footprint {
                bytes: u64::MAX,
                inodes: MAX_INCIDENTS.get() as u64,
            })
        };
        if let Err(error) = self.cache.with_store(save).await {
            tracing::warn!("after a restart, those callers could resume the file: {error}");
        }
    }
}

/// A claim that cannot be checked counts as wrong.
fn holds(claim: &Claim, blob: &OpenBlob) -> bool {
    match claim {
        Claim::Start(sent) => blob
            .state_after(sent.pieces)
            .is_ok_and(|state| state == sent.state),
        Claim::Sample(range, digest) => {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            blob.data.read_exact_at(&mut bytes, range.start).is_ok() && Digest::of(bytes) == *digest
        }
    }
}
