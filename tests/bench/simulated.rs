//! A daemon that speaks the whole protocol with the control plane, and moves no file.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::TryStreamExt;
use modelcache_manifest::{
    Capacity, Desired, FetchReport, ModelKey, NodeReport, Pin, PinId, ReplicaReport, ReplicaState,
    Revision, Seal, SealedFile,
};
use modelcache_proto::fleet::{self, ConnectRequest, RevisionRef, fleet_client::FleetClient};
use modelcache_transport::{Channel, Remote};
use tokio::sync::{Semaphore, mpsc, watch};
use tonic::Status;

type Id = (ModelKey, PinId);

/// As in the real daemon.
const MODELS_AT_ONCE: usize = 4;
const WAIT_FOR_ROUTE: Duration = Duration::from_secs(20);
const REPORT_EVERY: Duration = Duration::from_millis(500);

pub struct Simulated {
    name: String,
    remote: Remote,
    copies: watch::Sender<BTreeMap<Id, ReplicaReport>>,
    routed: watch::Sender<HashSet<Id>>,
    slots: Semaphore,
    pub is_connected: watch::Sender<bool>,
}

impl Simulated {
    pub fn start(name: String, remote: Remote) -> Arc<Self> {
        let (copies, routed, is_connected) = Default::default();
        let daemon = Arc::new(Self {
            name,
            remote,
            copies,
            routed,
            slots: Semaphore::new(MODELS_AT_ONCE),
            is_connected,
        });
        let running = daemon.clone();
        tokio::spawn(async move {
            loop {
                let _ = running.converse().await;
                running.is_connected.send_replace(false);
                tokio::time::sleep(Duration::from_millis(fastrand::u64(1500..3000))).await;
            }
        });
        daemon
    }

    fn client(&self) -> FleetClient<Channel> {
        FleetClient::new(self.remote.channel())
    }

    async fn converse(self: &Arc<Self>) -> Result<(), Status> {
        let (reports, outgoing) = mpsc::channel(1);
        let address = format!("https://{}:7070", self.name);
        let mut hello = Some(fleet::Hello {
            node: self.name.clone(),
            group: "g".into(),
            instance: "1".into(),
            address,
            zone: String::new(),
            defers_access: true,
        });
        let reporting = async {
            let mut copies = self.copies.subscribe();
            let capacity = Capacity {
                total_bytes: 1 << 40,
                free_bytes: 1 << 39,
                ..Default::default()
            };
            let mut sent = None;
            loop {
                let report = NodeReport {
                    capacity,
                    copies: copies.borrow_and_update().values().cloned().collect(),
                };
                let _ = reports
                    .send(ConnectRequest {
                        hello: hello.take(),
                        ..ConnectRequest::after(sent.as_ref(), &report)
                    })
                    .await;
                sent = Some(report);
                tokio::time::sleep(REPORT_EVERY).await;
                let _ = copies.changed().await;
            }
        };
        let listening = async {
            let mut incoming = self
                .client()
                .connect(tokio_stream::wrappers::ReceiverStream::new(outgoing))
                .await?
                .into_inner();
            while let Some(message) = incoming.message().await? {
                match message.directions {
                    Some(directions) => drop(
                        self.routed.send_replace(
                            directions
                                .routes
                                .into_iter()
                                .map(|it| it.parse().unwrap().0)
                                .collect(),
                        ),
                    ),
                    None => self.adopt(message.desired(&mut Default::default())),
                }
                self.is_connected.send_replace(true);
            }
            Ok(())
        };
        tokio::select! { ended = listening => ended, never = reporting => never }
    }

    fn adopt(self: &Arc<Self>, desired: Desired) {
        for (key, revision) in desired
            .models
            .iter()
            .flat_map(|model| model.revisions.iter().map(|it| (&model.key, it)))
        {
            if !self
                .copies
                .borrow()
                .contains_key(&(key.clone(), revision.pin))
            {
                self.set(key, revision, ReplicaState::Queued);
                let daemon = self.clone();
                let key = key.clone();
                let revision = revision.clone();
                tokio::spawn(async move {
                    let _slot = daemon.slots.acquire().await;
                    while daemon.fetch(&key, &revision).await.is_err() {
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                });
            }
        }
    }

    fn set(&self, key: &ModelKey, revision: &Revision, state: ReplicaState) {
        let fetch = (state == ReplicaState::Fetching).then(|| FetchReport {
            shares_done: vec![0],
            ..Default::default()
        });
        let done = if state == ReplicaState::Ready {
            revision.bytes
        } else {
            0
        };
        let copy = ReplicaReport {
            fetch,
            ..ReplicaReport::new(key.clone(), revision.pin, state, done, revision.bytes)
        };
        self.copies
            .send_modify(|copies| drop(copies.insert((key.clone(), revision.pin), copy)));
    }

    async fn fetch(&self, key: &ModelKey, revision: &Revision) -> Result<(), Status> {
        let mut client = self.client();
        let reference = || Some(RevisionRef::new(key, revision.pin));
        let parts = client
            .get_pin(fleet::GetPinRequest {
                revision: reference(),
                node: String::new(),
            })
            .await?
            .into_inner();
        let pin: Pin =
            serde_json::from_slice(&parts.map_ok(|it| it.chunk).try_concat().await?).unwrap();
        self.set(key, revision, ReplicaState::Fetching);
        let mut routed = self.routed.subscribe();
        let id = (key.clone(), revision.pin);
        let _ = tokio::time::timeout(
            WAIT_FOR_ROUTE,
            routed.wait_for(|routed| routed.contains(&id)),
        )
        .await;
        let file = |it: &modelcache_manifest::PinnedFile| SealedFile {
            path: it.path.clone(),
            size: it.size.unwrap(),
            sha256: it.check.sha256().unwrap(),
        };
        let chunk = serde_json::to_vec(&Seal {
            files: pin.files().iter().map(file).collect(),
        })
        .unwrap();
        client
            .commit_seal(tokio_stream::once(fleet::CommitSealRequest {
                revision: reference(),
                chunk,
            }))
            .await?;
        self.set(key, revision, ReplicaState::Ready);
        Ok(())
    }
}
