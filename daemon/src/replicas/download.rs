//! Starts one attempt to download a replica, and keeps what a failed one has found out.
//! `reconcile.rs` decides when the next begins.

use std::sync::Arc;

use modelcache_manifest::{Error, Pin, Reason, Result, Revision, Seal, Verification};
use modelcache_store::{Store, blob::Lease, model::Record, space::Needs};
use modelcache_transfer::peer::UpstreamSelector;
use tokio_util::sync::CancellationToken;

use super::{
    attempt::Attempt, earlier_attempts::EarlierAttempts, origin_access::OriginAccess,
    queue::DownloadQueue, replica::Replica, room::Room, set::Replicas,
};
use crate::{
    auth::Auth,
    cache::{
        Cache,
        fetch::{RevisionFetch, footprint_of, space_needed},
        sharing::PeerSharing,
    },
    control::client::ControlClient,
    gc::{quota::Quota, run::Evictor},
};

pub struct Downloader {
    pub cache: Cache,
    pub control: ControlClient,
    pub auth: Arc<dyn Auth>,
    pub replicas: Arc<Replicas>,
    pub evictor: Arc<Evictor>,
    pub quota: Arc<Quota>,
    pub queue: DownloadQueue,
}

/// What the control plane knows of a revision's files.
struct Manifests {
    pin: Arc<Pin>,
    /// It is `None` until the first node has all files.
    seal: Option<Seal>,
}

impl Downloader {
    pub(super) async fn download(
        &self,
        replica: &Replica,
        revision: &Revision,
        earlier: &mut EarlierAttempts,
        stop: &CancellationToken,
    ) -> Result<Record> {
        if let Some(refusal) = &earlier.refusal {
            return Err(refusal.clone());
        }
        let place = unless_stopped(stop, self.queue.enter(replica, revision.bytes)).await?;
        tokio::select! {
            outcome = self.download_now(replica, revision, earlier, stop) => outcome,
            never = place.keep_current() => match never {},
        }
    }

    async fn download_now(
        &self,
        replica: &Replica,
        revision: &Revision,
        earlier: &mut EarlierAttempts,
        stop: &CancellationToken,
    ) -> Result<Record> {
        let room = Room {
            cache: &self.cache,
            evictor: &self.evictor,
            charge: self.quota.open_charge(&replica.id),
        };
        let lease = self
            .cache
            .store()
            .blobs()
            .lease_with(earlier.acquired.clone());
        if let Some(needs) = &earlier.needs {
            needs.files.iter().for_each(|file| lease.hold_key(file.key));
            room.make(needs).await?;
            earlier.needs = None;
        }

        let manifests = unless_stopped(stop, self.get_manifests(replica)).await??;
        let mut attempt = self.prepare(replica, revision, manifests, room, lease, stop)?;
        let error = match attempt.run().await {
            Ok(record) => return Ok(record),
            Err(error) => attempt.origin.explain(error),
        };

        let Attempt {
            needs,
            has_measured,
            is_refused,
            fetch,
            ..
        } = attempt;
        drop(fetch);
        let lacks_room = error.reason == Reason::NoSpace;
        if is_refused || (lacks_room && has_measured) {
            self.discard(earlier, &needs).await;
        }
        if is_refused {
            earlier.refusal = Some(error.clone());
        } else if lacks_room {
            earlier.needs = Some(needs);
        }
        Err(error)
    }

    fn prepare<'a>(
        &'a self,
        replica: &'a Replica,
        revision: &'a Revision,
        manifests: Manifests,
        room: Room<'a>,
        lease: Lease,
        stop: &'a CancellationToken,
    ) -> Result<Attempt<'a>> {
        let Manifests { pin, seal } = manifests;
        let has_digests = seal.is_some() || pin.verification() == Verification::Verified;
        let origin = Arc::new(OriginAccess::new(
            &self.cache,
            &self.control,
            &self.auth,
            &replica.id,
            pin.clone(),
            has_digests,
        ));
        let sharing = Arc::new(self.start_sharing(replica)?);
        Ok(Attempt {
            control: &self.control,
            replicas: &self.replicas,
            replica,
            revision,
            room,
            needs: Needs {
                files: space_needed(&pin, seal.as_ref()),
                revision: footprint_of(&pin),
            },
            has_measured: false,
            is_refused: false,
            seal,
            fetch: RevisionFetch {
                cache: &self.cache,
                model: replica.id.model_id(),
                pin,
                origin: origin.clone(),
                peers: Some(sharing.clone()),
                progress: &replica.progress,
                priority: replica.watch_priority(),
                lease: Arc::new(lease),
                stop,
            },
            origin,
            sharing,
        })
    }

    /// Removes what the attempts have stored.
    async fn discard(&self, earlier: &EarlierAttempts, needs: &Needs) {
        let acquired = earlier.acquired.clone();
        let keys: Vec<_> = needs.files.iter().map(|file| file.key).collect();
        let discard = move |store: &Store| store.blobs().discard(&acquired, keys);
        if let Err(error) = self.cache.with_store(discard).await {
            tracing::warn!("the files of a refused revision stay until an eviction: {error}");
        }
    }

    async fn get_manifests(&self, replica: &Replica) -> Result<Manifests> {
        let id = &replica.id;
        let pin = self.control.pin(id).await?;

        let is_sealed = self
            .replicas
            .view()
            .revision(id)
            .is_some_and(|latest| latest.seal.is_some());
        if is_sealed {
            match self.control.seal(id, &pin).await {
                Ok(seal) => {
                    return Ok(Manifests {
                        pin: Arc::new(seal.fill_pin(pin)?),
                        seal: Some(seal),
                    });
                }
                // The seal's id is still known, and the commit compares this node's seal with it.
                Err(error) if error.reason == Reason::ManifestLost => {}
                Err(error) => return Err(error),
            }
        }
        if pin.is_from_writer() {
            let message = "nothing says what the writer wrote for this revision; refresh the model";
            return Err(Error::new(Reason::ManifestLost, message));
        }
        Ok(Manifests {
            pin: Arc::new(pin),
            seal: None,
        })
    }

    fn start_sharing(&self, replica: &Replica) -> Result<PeerSharing> {
        let trust = self.auth.peer_trust()?;
        let selector = UpstreamSelector::new(
            self.cache.fetcher.counters(),
            trust,
            replica.watch_routing(),
            self.replicas.notifier(),
        );
        Ok(PeerSharing::new(
            selector,
            replica.id.peer_path(),
            self.replicas.notifier(),
        ))
    }
}

pub(super) async fn unless_stopped<T>(
    stop: &CancellationToken,
    work: impl Future<Output = T>,
) -> Result<T> {
    stop.run_until_cancelled(work)
        .await
        .ok_or_else(Error::stopped)
}
