//! Where each file of one download comes from right now: as the control plane says, or without it as best we can.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Mutex,
    time::Duration,
};

use modelcache_manifest::{ModelKey, NodeName, Peer, PinId, Route, Supply};
use prometheus_client::metrics::counter::Counter;
use tokio::{sync::watch, time::Instant};

use super::{Offers, PeerFile, PeerTrust, Setback, isolation::Isolation};

/// How long a file waits for a usable route before it helps itself.
const WAIT_FOR_ROUTE: Duration = Duration::from_secs(20);
const WAIT_WHILE_DISCONNECTED: Duration = Duration::from_secs(3);
/// A peer that did not answer gets another chance after this long, and four times as long each further time.
const AVOIDED_FOR: Duration = Duration::from_secs(30);

/// The control plane's last word. It stands while the control plane is away.
#[derive(Default)]
pub struct Directions {
    pub routes: HashMap<(ModelKey, PinId), Route>,
    pub is_connected: bool,
    pub heard_at: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    Origin,
    Peer(Peer),
}

#[derive(Clone, Default)]
pub struct Complaints {
    pub unusable: BTreeSet<NodeName>,
    pub slow: BTreeSet<NodeName>,
    /// The shares that were last read from the origin for want of a peer.
    pub fallbacks: BTreeSet<usize>,
}

pub struct Supplier {
    revision: (ModelKey, PinId),
    own_name: NodeName,
    trust: PeerTrust,
    directions: watch::Receiver<Directions>,
    /// Makes the node report now.
    pub report: watch::Sender<()>,
    pub offers: Offers,
    fallback_count: Mutex<Option<Counter>>,
    complaints: Mutex<Complaints>,
    /// Until when each peer that did not answer is avoided, and how often it has been.
    silent: Mutex<HashMap<NodeName, (Instant, u32)>>,
    /// Since when each share has had no usable route.
    stranded: Mutex<HashMap<usize, Instant>>,
    connections: Mutex<HashMap<Peer, PeerFile>>,
    isolation: Mutex<Isolation>,
}

impl Supplier {
    /// `fallback_count` grows by one if this download has to do without a peer.
    pub fn new(
        revision: (ModelKey, PinId),
        own_name: NodeName,
        trust: PeerTrust,
        directions: watch::Receiver<Directions>,
        report: watch::Sender<()>,
        fallback_count: Counter,
    ) -> Self {
        Self {
            revision,
            own_name,
            trust,
            directions,
            report,
            offers: Offers::default(),
            fallback_count: Mutex::new(Some(fallback_count)),
            complaints: Mutex::default(),
            silent: Mutex::default(),
            stranded: Mutex::default(),
            connections: Mutex::default(),
            isolation: Mutex::default(),
        }
    }

    pub fn complaints(&self) -> Complaints {
        let (mut complaints, silent) = (self.complaints.lock().unwrap().clone(), self.silent.lock().unwrap());
        let avoided = silent.iter().filter(|(_, (until, _))| Instant::now() < *until);
        complaints.unusable.extend(avoided.map(|(node, _)| node.clone()));
        complaints
    }

    fn supply(&self, share: usize) -> Option<Supply> {
        self.directions.borrow().routes.get(&self.revision)?.supplies.get(share).cloned()
    }

    /// Whether any node reads this revision from us.
    pub fn has_readers(&self) -> bool {
        self.directions.borrow().routes.get(&self.revision).is_some_and(|route| !route.readers.is_empty())
    }

    pub fn note_reader(&self) {
        self.isolation.lock().unwrap().note_peer(Instant::now());
    }

    /// Call before asking the origin for more. It waits only if this node has just been cut off from everyone.
    pub async fn await_fresh_route(&self) {
        let has_readers = self.has_readers();
        self.isolation.lock().unwrap().note_origin(Instant::now(), has_readers);
        let doubted_since = |directions: &Directions| {
            let routed_at = directions.heard_at.filter(|_| directions.routes.contains_key(&self.revision));
            self.isolation.lock().unwrap().doubts_route_since(routed_at)
        };
        let until = doubted_since(&self.directions.borrow()).map(|since| since + WAIT_FOR_ROUTE);
        if let Some(until) = until.filter(|until| Instant::now() < *until) {
            tracing::info!(model = %self.revision.0, "this node was cut off; asking who reads the origin now");
            let mut directions = self.directions.clone();
            let _ = tokio::time::timeout_at(until, directions.wait_for(|it| doubted_since(it).is_none())).await;
            // The wait itself is no further gap.
            *self.isolation.lock().unwrap() = Isolation::default();
        }
    }

    fn is_usable(&self, peer: &Peer) -> bool {
        !self.complaints().unusable.contains(&peer.node)
    }

    fn note_fallback(&self, share: usize, is_fallback: bool) {
        let fallbacks = &mut self.complaints.lock().unwrap().fallbacks;
        let is_news = if is_fallback { fallbacks.insert(share) } else { fallbacks.remove(&share) };
        if is_news {
            self.report.send_replace(());
        }
        if let Some(count) = self.fallback_count.lock().unwrap().take_if(|_| is_fallback) {
            tracing::warn!(model = %self.revision.0, "reading the origin, for want of a usable peer");
            count.inc();
        }
    }

    fn as_directed(&self, share: usize) -> Option<Choice> {
        let supply = self.supply(share)?;
        let choice = match &supply {
            Supply::Origin | Supply::Fallback => Choice::Origin,
            Supply::Peers(peers) => Choice::Peer(peers.first().filter(|parent| self.is_usable(parent))?.clone()),
        };
        self.note_fallback(share, supply == Supply::Fallback);
        self.stranded.lock().unwrap().remove(&share);
        Some(choice)
    }

    pub async fn choose(&self, share: usize) -> Choice {
        let mut directions = self.directions.clone();
        loop {
            let wait =
                if directions.borrow_and_update().is_connected { WAIT_FOR_ROUTE } else { WAIT_WHILE_DISCONNECTED };
            if let Some(choice) = self.as_directed(share) {
                return choice;
            }
            let since = *self.stranded.lock().unwrap().entry(share).or_insert_with(Instant::now);
            if !matches!(tokio::time::timeout_at(since + wait, directions.changed()).await, Ok(Ok(()))) {
                let peers = if let Some(Supply::Peers(peers)) = self.supply(share) { peers } else { Vec::new() };
                let spare = peers.into_iter().find(|peer| self.is_usable(peer));
                self.note_fallback(share, spare.is_none());
                return spare.map_or(Choice::Origin, Choice::Peer);
            }
        }
    }

    /// Ends when the control plane has named another source than `choice`.
    pub async fn replaced(&self, share: usize, choice: &Choice) {
        let mut directions = self.directions.clone();
        directions.mark_unchanged();
        while self.as_directed(share).is_none_or(|now| now == *choice) {
            if directions.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    pub async fn open(&self, peer: &Peer, file: usize) -> Result<PeerFile, Setback> {
        let known = self.connections.lock().unwrap().get(peer).cloned();
        let connection = match known {
            Some(known) => known,
            None => PeerFile::connect(peer, &self.trust, &self.own_name).await?,
        };
        let connection = self.connections.lock().unwrap().entry(peer.clone()).or_insert(connection).clone();
        Ok(connection.at(&format!("/peer/v1/{}/{}/{file}", self.revision.0, self.revision.1)))
    }

    /// For the rest of this download.
    pub fn avoid(&self, peer: &Peer, why: &str) {
        if self.complaints.lock().unwrap().unusable.insert(peer.node.clone()) {
            tracing::warn!(model = %self.revision.0, "avoiding the peer {} at {}: {why}", peer.node, peer.address);
            self.report.send_replace(());
        }
    }

    pub fn avoid_for_now(&self, peer: &Peer, why: &str) {
        let (mut silent, now) = (self.silent.lock().unwrap(), Instant::now());
        let (until, times) = silent.entry(peer.node.clone()).or_insert((now, 0));
        if *until <= now {
            (*until, *times) = (now + AVOIDED_FOR * 4_u32.pow((*times).min(5)), *times + 1);
            tracing::warn!(model = %self.revision.0, "avoiding the peer {} at {} for now: {why}", peer.node, peer.address);
            self.report.send_replace(());
        }
    }

    /// The read goes on, until the control plane has a better parent.
    pub fn find_slow(&self, peer: &Peer) {
        if self.complaints.lock().unwrap().slow.insert(peer.node.clone()) {
            tracing::info!(model = %self.revision.0, "the peer {} is slow; asking for another", peer.node);
            self.report.send_replace(());
        }
    }
}
