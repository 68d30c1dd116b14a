//! A download that has its turn and its manifests: it fetches the files, seals them and publishes
//! them.
//!
//! Files are fetched again after an eviction has made room, after a check has shown one to be wrong
//! on this disk, and when another node has sealed other content. Any other failure ends it.

use std::sync::Arc;

use modelcache_manifest::{Reason, Result, Revision, Seal, Traffic, human};
use modelcache_store::{Store, model::Record, space::Needs};

use super::{
    download::unless_stopped,
    origin_access::OriginAccess,
    replica::{Event, Replica},
    room::Room,
    seal::{self, Commit},
    set::Replicas,
};
use crate::{
    cache::{
        fetch::{Fetched, RevisionFetch, space_needed},
        publish::Unassembled,
        sharing::PeerSharing,
    },
    control::client::ControlClient,
};

pub struct Attempt<'a> {
    pub control: &'a ControlClient,
    pub replicas: &'a Replicas,
    pub replica: &'a Replica,
    pub revision: &'a Revision,
    pub room: Room<'a>,
    pub origin: Arc<OriginAccess>,
    pub sharing: Arc<PeerSharing>,
    pub fetch: RevisionFetch<'a>,
    /// It is `None` until the first node has all files.
    pub seal: Option<Seal>,
    /// All that the revision is known to need.
    pub needs: Needs,
    /// Whether some of that is known only from reading the files.
    pub has_measured: bool,
    /// Whether its archives can never be unpacked.
    pub is_refused: bool,
}

impl Attempt<'_> {
    pub async fn run(&mut self) -> Result<Record> {
        self.room.charge.set_files(self.needs.files.clone()).await?;
        tracing::info!("fetching {}", self.revision.identity);
        self.replica
            .apply(Event::DownloadStarted(self.sharing.clone()));
        self.recover_files().await?;

        let mut is_first_try = true;
        loop {
            let error = match self.fetch_and_publish().await {
                Err(error)
                    if error.reason == Reason::NoSpace && !self.fetch.stop.is_cancelled() =>
                {
                    error
                }
                outcome => return outcome,
            };
            match self.room.make(&self.needs).await {
                Ok(has_evicted) if has_evicted || is_first_try => {}
                Ok(_) => return Err(error),
                Err(_) if self.remove_corrupt_files().await? => {}
                Err(lack) => return Err(lack),
            }
            is_first_try = false;
        }
    }

    /// Takes up the files that the revision's folder has, if the rest of the store has lost them.
    async fn recover_files(&self) -> Result<()> {
        let Some(seal) = self.seal.clone() else {
            return Ok(());
        };
        let model = self.fetch.model.clone();
        let pin = self.fetch.pin.clone();
        let record = Record::new(self.revision.clone(), &pin, seal, Traffic::default());
        let recover = move |store: &Store| store.revision(&model, &record).recover_files(&pin);
        self.fetch.cache.with_store(recover).await
    }

    /// Makes room for a repair that has none for a second copy. Returns whether it removed any.
    async fn remove_corrupt_files(&self) -> Result<bool> {
        let id = self.replica.id.clone();
        let needs = self.needs.clone();
        let remove = move |store: &Store| {
            let model = id.model_id();
            match store.model(&model).record(&id.revision())? {
                Some(record) => store.revision(&model, &record).remove_corrupt_files(&needs),
                None => Ok(false),
            }
        };
        self.fetch.cache.with_store(remove).await
    }

    async fn fetch_and_publish(&mut self) -> Result<Record> {
        let fetched = match self.fetch_sealed_content(self.seal.clone()).await {
            Err(error) if error.reason == Reason::NoSpace => {
                self.measure_unknown_size().await;
                return Err(error);
            }
            outcome => outcome?,
        };
        let pin = self.fetch.pin.clone();
        self.needs.files = space_needed(&pin, Some(&fetched.seal));
        self.has_measured =
            pin.archives().is_some() || pin.files().iter().any(|file| file.size.is_none());

        let assembling = self
            .fetch
            .assemble(fetched, self.revision.clone(), Vec::new());
        let assembled = match assembling.await {
            Ok(assembled) => assembled,
            Err(Unassembled::Failed(error)) => return Err(error),
            Err(Unassembled::Refused(error)) => {
                self.is_refused = true;
                return Err(error);
            }
            Err(Unassembled::NoRoom(error, of_entries)) => {
                self.needs.files.extend(of_entries.files);
                self.needs.revision = of_entries.revision;
                return Err(error);
            }
        };
        if let Some(files) = &assembled.record.unpacked {
            let cache = self.fetch.cache;
            let approving =
                seal::approve_contents(self.control, self.replicas, cache, self.replica, files);
            unless_stopped(self.fetch.stop, approving).await??;
        }
        if self.has_measured {
            self.needs.files.extend(&assembled.entries);
            self.room.charge.set_files(self.needs.files.clone()).await?;
        }

        let record = self.fetch.publish(assembled).await?;
        tracing::info!("ready, {}", human(record.revision.bytes));
        Ok(self.fetch.save_pin(record).await)
    }

    /// A node that may not read the origin knows only how much of the file had arrived.
    async fn measure_unknown_size(&mut self) {
        let pin = self.fetch.pin.clone();
        let ([file], None) = (pin.files(), &self.seal) else {
            return;
        };
        if file.size.is_some() {
            return;
        }
        let measuring = self.room.measure(self.origin.as_ref(), file);
        let size = self.fetch.stop.run_until_cancelled(measuring).await;
        let size = size
            .and_then(Result::ok)
            .unwrap_or(self.replica.progress.done());
        self.needs.files[0].size = size;
        self.has_measured = true;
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
                self.fetch.cache.damage_found.notify_one();
                are_right = false;
            }
        }
        Ok(are_right)
    }
}
