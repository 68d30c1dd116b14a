//! One attempt to download a replica: get its pin, fetch its files, seal them and publish them.
//!
//! Within an attempt, files are fetched again after an eviction has made room, after a peer has
//! shown one to be wrong on this disk, and when another node has sealed other content. Any other
//! failure ends the attempt, and `reconcile.rs` starts the next.

use std::sync::Arc;

use modelcache_manifest::{Error, Pin, Reason, Result, Revision, Seal, Verification, human};
use modelcache_store::model::Record;
use modelcache_transfer::peer::UpstreamSelector;
use tokio_util::sync::CancellationToken;

use super::{
    origin_access::OriginAccess,
    queue::DownloadQueue,
    replica::{Event, Replica},
    seal::{self, Commit},
    set::Replicas,
};
use crate::{
    auth::Auth,
    cache::{
        Cache,
        fetch::{Fetched, RevisionFetch, space_needed},
        sharing::PeerSharing,
    },
    control::client::ControlClient,
    gc::{
        quota::{Charge, Quota},
        run::Evictor,
    },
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
    pub async fn download(
        &self,
        replica: &Replica,
        revision: &Revision,
        stop: &CancellationToken,
    ) -> Result<Record> {
        let place = unless_stopped(stop, self.queue.enter(replica, revision.bytes)).await?;
        tokio::select! {
            outcome = self.download_now(replica, revision, stop) => outcome,
            never = place.keep_current() => match never {},
        }
    }

    async fn download_now(
        &self,
        replica: &Replica,
        revision: &Revision,
        stop: &CancellationToken,
    ) -> Result<Record> {
        let Manifests { pin, seal } = unless_stopped(stop, self.get_manifests(replica)).await??;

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
        let files = space_needed(&pin, seal.as_ref());
        let charge = self.quota.open_charge(&replica.id);
        charge.set_files(files.clone()).await?;

        tracing::info!("fetching {}", revision.identity);
        replica.apply(Event::DownloadStarted(sharing.clone()));
        let model = replica.id.model_id();
        let download = Download {
            control: &self.control,
            replica,
            revision,
            sharing: &sharing,
            charge: &charge,
            fetch: RevisionFetch {
                cache: &self.cache,
                model: &model,
                pin,
                origin: origin.clone(),
                peers: Some(&sharing),
                progress: &replica.progress,
                priority: replica.watch_priority(),
                lease: Arc::new(self.cache.store().blobs().lease()),
                stop,
            },
        };

        let mut is_first_try = true;
        loop {
            let error = match download.fetch_and_publish(seal.clone()).await {
                Ok(record) => return Ok(record),
                Err(error) => error,
            };
            // No eviction helps against the quota, since evictable files do not count for it.
            let lacks_room = error.reason == Reason::NoSpace && !charge.was_refused();
            if !lacks_room
                || stop.is_cancelled()
                || !self.evictor.make_room(&files, is_first_try).await
            {
                return Err(origin.explain(error));
            }
            is_first_try = false;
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

/// A download that has its turn and its manifests.
struct Download<'a> {
    control: &'a ControlClient,
    replica: &'a Replica,
    revision: &'a Revision,
    sharing: &'a PeerSharing,
    charge: &'a Charge<'a>,
    fetch: RevisionFetch<'a>,
}

impl Download<'_> {
    async fn fetch_and_publish(&self, seal: Option<Seal>) -> Result<Record> {
        let fetched = self.fetch_sealed_content(seal).await?;

        let pin = &self.fetch.pin;
        if pin.files().iter().any(|file| file.size.is_none()) {
            self.charge
                .set_files(space_needed(pin, Some(&fetched.seal)))
                .await?;
        }
        let record = self
            .fetch
            .publish(fetched, self.revision.clone(), Vec::new())
            .await?;
        tracing::info!("ready, {}", human(record.revision.bytes));
        Ok(record)
    }

    /// Fetches until the stored files are those that the revision is sealed with.
    async fn fetch_sealed_content(&self, mut seal: Option<Seal>) -> Result<Fetched> {
        loop {
            let fetched = self.fetch.fetch_files(seal.as_ref()).await?;
            if !self.suspect_files_are_right(&fetched.seal).await? {
                continue;
            }
            if seal.is_some() {
                return Ok(fetched);
            }
            let committing =
                seal::commit(self.control, self.replica, &self.fetch.pin, &fetched.seal);
            match unless_stopped(self.fetch.stop, committing).await?? {
                Commit::Accepted => return Ok(fetched),
                Commit::Superseded(committed) => seal = Some(committed),
            }
        }
    }

    /// Rereads the files of which a peer has reported a wrong piece. A download hashes from memory,
    /// so a peer that reads from this disk can see a fault there first.
    async fn suspect_files_are_right(&self, seal: &Seal) -> Result<bool> {
        let mut are_right = true;
        for index in self.sharing.take_suspects() {
            let Some(file) = seal.files.get(index) else {
                continue;
            };
            let sha256 = file.sha256;
            if !self
                .fetch
                .cache
                .with_store(move |store| store.blobs().scrub(sha256))
                .await?
            {
                tracing::error!(
                    file = %file.path,
                    "{} is wrong on this disk; fetching it again",
                    file.path
                );
                self.sharing.withdraw_offer(index);
                are_right = false;
            }
        }
        Ok(are_right)
    }
}

async fn unless_stopped<T>(stop: &CancellationToken, work: impl Future<Output = T>) -> Result<T> {
    stop.run_until_cancelled(work)
        .await
        .ok_or_else(Error::stopped)
}
