//! A simulated daemon, which uses the whole protocol with the control plane but transfers no files.
//!
//! Each daemon has one task that keeps it connected, and one task for each replica that is not
//! ready yet. All of its state is in memory, and its tasks run until their runtime is dropped.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::TryStreamExt;
use modelcache_manifest::{
    Capacity, Desired, FetchReport, ModelKey, NodeReport, Pin, PinId, PinnedFile, ReplicaReport,
    ReplicaState, Revision, Seal, SealedFile, causes,
};
use modelcache_proto::fleet::{self, ConnectRequest, RevisionRef, fleet_client::FleetClient};
use modelcache_transport::{Channel, Remote};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

/// Identifies one revision of one model.
type ReplicaId = (ModelKey, PinId);

/// The same limit as in the real daemon.
const MODELS_AT_ONCE: usize = 4;
/// How long a fetch waits for its route.
const ROUTE_TIMEOUT: Duration = Duration::from_secs(20);
const MIN_REPORT_INTERVAL: Duration = Duration::from_millis(500);

pub struct SimulatedDaemon {
    node_name: String,
    pub group: String,
    /// It goes on to the next replica whenever one cannot be reached, as a Service would.
    control_planes: Vec<Remote>,
    current_replica: AtomicUsize,
    messages: AtomicU64,
    removals: AtomicU64,
    replicas: watch::Sender<BTreeMap<ReplicaId, ReplicaReport>>,
    /// The replicas that have a route in the control plane's latest directions.
    routed: watch::Sender<HashSet<ReplicaId>>,
    /// Limits how many replicas are fetched at once.
    fetch_slots: Semaphore,
    connected: watch::Sender<bool>,
}

impl SimulatedDaemon {
    pub fn start(node_name: String, group: String, control_planes: Vec<Remote>) -> Arc<Self> {
        let daemon = Arc::new(Self {
            node_name,
            group,
            control_planes,
            current_replica: Default::default(),
            messages: Default::default(),
            removals: Default::default(),
            replicas: Default::default(),
            routed: Default::default(),
            fetch_slots: Semaphore::new(MODELS_AT_ONCE),
            connected: Default::default(),
        });
        tokio::spawn(daemon.clone().stay_connected());
        daemon
    }

    /// Whether a stream to the control plane is open, and a message has arrived on it.
    pub fn is_connected(&self) -> bool {
        *self.connected.borrow()
    }

    /// How many messages the control plane has sent.
    pub fn messages(&self) -> u64 {
        self.messages.load(Relaxed)
    }

    /// How many replicas have stopped being assigned.
    pub fn removals(&self) -> u64 {
        self.removals.load(Relaxed)
    }

    pub fn replica_count(&self) -> usize {
        self.replicas.borrow().len()
    }

    fn client(&self) -> FleetClient<Channel> {
        let replica = self.current_replica.load(Relaxed) % self.control_planes.len();
        FleetClient::new(self.control_planes[replica].channel())
    }

    /// Opens a stream to the control plane, and after a random delay another whenever one ends.
    async fn stay_connected(self: Arc<Self>) {
        loop {
            let ended = self.run_stream().await;
            if ended.is_err_and(|status| causes(&status).contains("Connection refused")) {
                self.current_replica.fetch_add(1, Relaxed);
            }
            self.connected.send_replace(false);

            let delay = Duration::from_millis(fastrand::u64(1500..3000));
            tokio::time::sleep(delay).await;
        }
    }

    /// Sends reports and receives messages on one stream, until the stream ends.
    async fn run_stream(self: &Arc<Self>) -> Result<(), Status> {
        let (sender, receiver) = mpsc::channel(1);
        tokio::select! {
            result = self.receive_messages(receiver) => result,
            () = self.send_reports(sender) => unreachable!("reports are sent in an endless loop"),
        }
    }

    /// Sends a report at once, and then whenever a replica has changed. This never returns.
    async fn send_reports(&self, requests: mpsc::Sender<ConnectRequest>) {
        // Only the first request of a stream has the hello.
        let mut hello = Some(fleet::Hello {
            processor: String::new(),
            node: self.node_name.clone(),
            group: self.group.clone(),
            instance: "1".into(),
            address: format!("https://{}:7070", self.node_name),
            zone: String::new(),
            defers_access: true,
            takes_removals: true,
        });
        let capacity = Capacity {
            total_bytes: 1 << 40,
            free_bytes: 1 << 39,
            ..Default::default()
        };
        let mut replicas = self.replicas.subscribe();
        let mut previous_report = None;

        loop {
            let report = NodeReport {
                capacity,
                replicas: replicas.borrow_and_update().values().cloned().collect(),
            };
            let request = ConnectRequest {
                hello: hello.take(),
                ..ConnectRequest::after(previous_report.as_ref(), &report)
            };
            let _ = requests.send(request).await;
            previous_report = Some(report);

            tokio::time::sleep(MIN_REPORT_INTERVAL).await;
            let _ = replicas.changed().await;
        }
    }

    /// Opens a stream that sends `requests`, and applies each of the control plane's messages.
    async fn receive_messages(
        self: &Arc<Self>,
        requests: mpsc::Receiver<ConnectRequest>,
    ) -> Result<(), Status> {
        let response = self.client().connect(ReceiverStream::new(requests)).await?;
        let mut messages = response.into_inner();

        while let Some(message) = messages.message().await? {
            self.messages.fetch_add(1, Relaxed);
            match message.directions {
                Some(directions) => self.apply_directions(directions),
                None => {
                    self.apply_removals(&message);
                    self.apply_desired(message.desired(&mut Default::default()));
                }
            }
            self.connected.send_replace(true);
        }
        Ok(())
    }

    /// Records which replicas have a route. Where a route leads does not matter, because nothing is
    /// transferred.
    fn apply_directions(&self, directions: fleet::Directions) {
        let mut routed = HashSet::new();
        for route in directions.routes {
            let (replica_id, _) = route.parse().unwrap();
            routed.insert(replica_id);
        }
        self.routed.send_replace(routed);
    }

    fn apply_removals(&self, message: &fleet::ConnectResponse) {
        let is_removed = |key: &ModelKey| {
            if message.is_partial {
                message.removed.contains(&key.into())
            } else {
                !message
                    .models
                    .iter()
                    .any(|model| model.name == key.name.as_str())
            }
        };
        self.replicas.send_if_modified(|replicas| {
            let removed = replicas
                .extract_if(.., |(key, _), _| is_removed(key))
                .count();
            self.removals.fetch_add(removed as u64, Relaxed);
            removed > 0
        });
    }

    /// Starts to fetch each assigned revision that the daemon does not know yet.
    fn apply_desired(self: &Arc<Self>, desired: Desired) {
        for model in &desired.models {
            for revision in &model.revisions {
                let replica_id = (model.key.clone(), revision.pin);
                let is_known = self.replicas.borrow().contains_key(&replica_id);
                if !is_known {
                    self.spawn_fetch(model.key.clone(), revision.clone());
                }
            }
        }
    }

    /// Queues a replica, and starts a task that retries its fetch until it succeeds.
    fn spawn_fetch(self: &Arc<Self>, key: ModelKey, revision: Revision) {
        self.set_state(&key, &revision, ReplicaState::Queued);

        let daemon = self.clone();
        tokio::spawn(async move {
            let _slot = daemon.fetch_slots.acquire().await;
            while daemon.fetch(&key, &revision).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }

    /// Takes the steps of a real fetch, except for the download itself.
    async fn fetch(&self, key: &ModelKey, revision: &Revision) -> Result<(), Status> {
        let mut client = self.client();

        // Get the pin, which arrives in chunks of JSON.
        let request = fleet::GetPinRequest {
            revision: Some(RevisionRef::new(key, revision.pin)),
            node: String::new(),
        };
        let parts = client.get_pin(request).await?.into_inner();
        let pin_json = parts.map_ok(|part| part.chunk).try_concat().await?;
        let pin: Pin = serde_json::from_slice(&pin_json).unwrap();

        // Wait for a route, but go on without one after the timeout.
        self.set_state(key, revision, ReplicaState::Fetching);
        let replica_id = (key.clone(), revision.pin);
        let mut routed = self.routed.subscribe();
        let route_arrives = routed.wait_for(|routed| routed.contains(&replica_id));
        let _ = tokio::time::timeout(ROUTE_TIMEOUT, route_arrives).await;

        // Commit a seal that repeats the sizes and digests of the pin.
        let seal = Seal {
            files: pin.files().iter().map(sealed_file).collect(),
        };
        let request = fleet::CommitSealRequest {
            revision: Some(RevisionRef::new(key, revision.pin)),
            chunk: serde_json::to_vec(&seal).unwrap(),
        };
        client.commit_seal(tokio_stream::once(request)).await?;

        self.set_state(key, revision, ReplicaState::Ready);
        Ok(())
    }

    /// Records a replica's state, which the next report sends to the control plane.
    fn set_state(&self, key: &ModelKey, revision: &Revision, state: ReplicaState) {
        let fetch = if state == ReplicaState::Fetching {
            Some(Box::new(FetchReport {
                shares_done: vec![0],
                ..Default::default()
            }))
        } else {
            None
        };
        let bytes_done = if state == ReplicaState::Ready {
            revision.bytes
        } else {
            0
        };
        let report = ReplicaReport {
            fetch,
            ..ReplicaReport::new(key.clone(), revision.pin, state, bytes_done, revision.bytes)
        };

        self.replicas.send_modify(|replicas| {
            replicas.insert((key.clone(), revision.pin), report);
        });
    }
}

fn sealed_file(file: &PinnedFile) -> SealedFile {
    SealedFile {
        path: file.path.clone(),
        size: file.size.unwrap(),
        sha256: file.check.sha256().unwrap(),
    }
}
