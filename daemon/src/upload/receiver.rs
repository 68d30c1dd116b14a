//! Makes room for an offer, stores its files, and publishes them in the model's folder.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{
    Contents, Error, Identity, ModelKey, Offer, Pin, Reason, Result, Revision, Scope,
};
use modelcache_store::{Store, blob::Lease, space::Needs};
use modelcache_transfer::Progress;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::sender::{Sender, SentFiles};
use crate::{
    approval,
    cache::{
        Cache,
        fetch::{RevisionFetch, footprint_of, space_needed},
        publish::{Assembled, Unassembled},
    },
    gc::{quota::Quota, run::Evictor},
    replicas::{id::ReplicaId, room::Room, set::Replicas, view::View},
};

/// How long a change may take to arrive from the control plane.
const ASSIGNMENT_WAIT: Duration = Duration::from_secs(15);

pub struct Receiver {
    pub cache: Cache,
    pub replicas: Arc<Replicas>,
    pub evictor: Arc<Evictor>,
    pub quota: Arc<Quota>,
}

/// An offer for one model.
pub struct Incoming {
    pub id: ReplicaId,
    pub offer: Offer,
    pub pin: Arc<Pin>,
    identity: Identity,
}

impl Incoming {
    pub fn new(model: &ModelKey, identity: Identity, scope: Scope, offer: Offer) -> Result<Self> {
        let pin = Arc::new(offer.pin(scope, &identity)?);
        Ok(Self {
            id: ReplicaId::new(model, pin.id()),
            offer,
            pin,
            identity,
        })
    }
}

/// A revision whose files are all stored, and not visible yet.
pub struct Received<'a> {
    fetch: RevisionFetch<'a>,
    room: Room<'a>,
    assembled: Assembled,
}

/// Keeps a published revision's files, and counts them against its namespace, until it is assigned.
pub struct Reserved<'a> {
    _lease: Arc<Lease>,
    _room: Room<'a>,
}

impl Receiver {
    pub async fn receive<'a>(
        &'a self,
        incoming: &Incoming,
        sender: impl Sender + 'static,
        progress: &'a Progress,
        stop: &'a CancellationToken,
    ) -> Result<Received<'a>> {
        let Incoming {
            id,
            offer,
            pin,
            identity,
        } = incoming;
        // The model's folder may hold another tenant's files until its assignment has come.
        if !self.until(|view| view.model(&id.model).is_some()).await {
            let message = "the node has not heard of the model; check its daemon's connection";
            return Err(Error::new(Reason::ControlPlaneUnavailable, message));
        }

        let fetch = RevisionFetch {
            cache: &self.cache,
            model: id.model_id(),
            pin: pin.clone(),
            origin: Arc::new(SentFiles::new(pin.clone(), sender)),
            peers: None,
            progress,
            priority: watch::Sender::default().subscribe(),
            lease: Arc::new(self.cache.store().blobs().lease()),
            stop,
        };
        let room = Room {
            cache: &self.cache,
            evictor: &self.evictor,
            charge: self.quota.open_charge(id),
        };
        let mut needs = Needs {
            files: space_needed(pin, Some(&offer.seal)),
            revision: footprint_of(pin),
        };
        needs
            .files
            .iter()
            .for_each(|file| fetch.lease.hold_key(file.key));

        // The room for an archive's entries is known only after a first try.
        let mut is_first_try = true;
        let assembled = loop {
            room.make(&needs).await?;
            let fetched = fetch.fetch_files(Some(&offer.seal)).await?;
            match fetch
                .assemble(fetched, Revision::of(identity.clone(), pin), Vec::new())
                .await
            {
                Ok(assembled) => break assembled,
                Err(Unassembled::NoRoom(_, of_entries)) if is_first_try => {
                    needs.files.extend(of_entries.files);
                    needs.revision = of_entries.revision;
                }
                Err(
                    Unassembled::NoRoom(error, _)
                    | Unassembled::Refused(error)
                    | Unassembled::Failed(error),
                ) => return Err(error),
            }
            is_first_try = false;
        };

        needs.files.extend(&assembled.entries);
        room.charge.set_files(needs.files).await?;
        Ok(Received {
            fetch,
            room,
            assembled,
        })
    }

    /// Has the replica of a committed revision look at the disk, once it is assigned.
    pub async fn wake_replica(&self, id: &ReplicaId) {
        self.until(|view| view.find(id).inspect(|replica| replica.wake()).is_some())
            .await;
    }

    /// Returns false if the assignments do not come to meet the condition in time.
    async fn until(&self, condition: impl Fn(&View) -> bool) -> bool {
        let mut changes = self.replicas.subscribe();
        let waiting = async {
            while !condition(&self.replicas.view()) {
                let _ = changes.changed().await;
            }
        };
        tokio::time::timeout(ASSIGNMENT_WAIT, waiting).await.is_ok()
    }
}

impl<'a> Received<'a> {
    /// It is `None` unless the files are archives.
    pub async fn unpacked_contents(&self) -> Result<Option<Contents>> {
        let Some(files) = self.assembled.record.unpacked.clone() else {
            return Ok(None);
        };
        let read = move |store: &Store| approval::contents(store, &files).map(Some);
        self.fetch.cache.with_store(read).await
    }

    pub async fn publish(self) -> Result<Reserved<'a>> {
        let Self {
            fetch,
            room,
            assembled,
        } = self;
        let record = fetch.publish(assembled).await?;
        fetch.save_pin(record).await;
        Ok(Reserved {
            _lease: fetch.lease,
            _room: room,
        })
    }
}
