//! Chooses the upstream of each share of a batch. It follows the control plane's route. Without a
//! usable one it waits a while, and then takes a spare peer or the origin.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Mutex,
    time::Duration,
};

use modelcache_manifest::{NodeName, Peer, Route, Supply};
use prometheus_client::metrics::counter::Counter;
use tokio::{sync::watch, time::Instant};

use super::{PeerClient, PeerError, PeerTrust, isolation::Isolation};
use crate::Counters;

/// How long a share waits for a usable route, before it chooses an upstream by itself.
const ROUTE_WAIT: Duration = Duration::from_secs(20);
const ROUTE_WAIT_WHILE_DISCONNECTED: Duration = Duration::from_secs(3);
/// A peer that did not answer is avoided this long, and four times as long each further time.
const AVOIDED_FOR: Duration = Duration::from_secs(30);

/// What the control plane last said about one batch. The route stands while it is unreachable.
#[derive(Clone, Default)]
pub struct Routing {
    pub route: Option<Route>,
    pub is_connected: bool,
    pub received_at: Option<Instant>,
}

/// The server that a download reads from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Upstream {
    Origin,
    Peer(Peer),
}

/// What a batch has learnt about its peers. The control plane routes by it.
#[derive(Clone, Default)]
pub struct PeerHealth {
    pub unusable: BTreeSet<NodeName>,
    pub slow: BTreeSet<NodeName>,
    /// Some share was last read from the origin because no peer was usable.
    pub is_falling_back: bool,
}

pub struct UpstreamSelector {
    trust: PeerTrust,
    routing: watch::Receiver<Routing>,
    health_changed: watch::Sender<()>,
    origin_fallbacks: Counter,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The peers that have sent wrong bytes.
    corrupt: BTreeSet<NodeName>,
    unreachable: HashMap<NodeName, Penalty>,
    slow: BTreeSet<NodeName>,
    fallback_shares: BTreeSet<usize>,
    has_fallen_back: bool,
    /// Since when each share has had no usable route.
    unrouted_since: HashMap<usize, Instant>,
    clients: HashMap<Peer, PeerClient>,
    isolation: Isolation,
}

struct Penalty {
    until: Instant,
    count: u32,
}

impl UpstreamSelector {
    /// `health_changed` fires whenever [`Self::health`] has news for the control plane.
    pub fn new(
        counters: &Counters,
        trust: PeerTrust,
        routing: watch::Receiver<Routing>,
        health_changed: watch::Sender<()>,
    ) -> Self {
        let origin_fallbacks = counters.origin_fallbacks.clone();
        Self {
            trust,
            routing,
            health_changed,
            origin_fallbacks,
            state: Mutex::default(),
        }
    }

    pub fn health(&self) -> PeerHealth {
        let state = self.state.lock().unwrap();
        let now = Instant::now();
        let avoided = state
            .unreachable
            .iter()
            .filter(|(_, penalty)| now < penalty.until);
        PeerHealth {
            unusable: avoided
                .map(|(node, _)| node)
                .chain(&state.corrupt)
                .cloned()
                .collect(),
            slow: state.slow.clone(),
            is_falling_back: !state.fallback_shares.is_empty(),
        }
    }

    /// Notes that a peer has asked this node for a blob, which shows that the network works.
    pub fn note_peer_request(&self) {
        self.state
            .lock()
            .unwrap()
            .isolation
            .note_peer(Instant::now());
    }

    /// Whether the route has any node read the batch from this one.
    pub(crate) fn has_readers(&self) -> bool {
        self.routing
            .borrow()
            .route
            .as_ref()
            .is_some_and(|route| !route.readers.is_empty())
    }

    /// Call this before asking the origin for more. It waits only if this node has just been cut
    /// off from everyone, since another node may have taken over from it meanwhile.
    pub(crate) async fn wait_for_fresh_route(&self) {
        let has_readers = self.has_readers();
        let isolation = {
            let isolation = &mut self.state.lock().unwrap().isolation;
            isolation.note_origin(Instant::now(), has_readers);
            isolation.clone()
        };
        let stale_since = |routing: &Routing| {
            let routed_at = routing.route.as_ref().and(routing.received_at);
            isolation.route_is_stale_since(routed_at)
        };
        let Some(since) = stale_since(&self.routing.borrow()) else {
            return;
        };
        let deadline = since + ROUTE_WAIT;
        if Instant::now() >= deadline {
            return;
        }

        tracing::info!("this node was cut off; asking who reads the origin now");
        let mut routing = self.routing.clone();
        let fresh_route = routing.wait_for(|routing| stale_since(routing).is_none());
        let _ = tokio::time::timeout_at(deadline, fresh_route).await;
        // The wait itself must not count as a further gap.
        self.state.lock().unwrap().isolation = Isolation::default();
    }

    pub(crate) async fn choose(&self, share: usize) -> Upstream {
        let mut routing = self.routing.clone();
        loop {
            let is_connected = routing.borrow_and_update().is_connected;
            if let Some(upstream) = self.routed_upstream(share) {
                return upstream;
            }
            let wait = if is_connected {
                ROUTE_WAIT
            } else {
                ROUTE_WAIT_WHILE_DISCONNECTED
            };
            let since = *self
                .state
                .lock()
                .unwrap()
                .unrouted_since
                .entry(share)
                .or_insert_with(Instant::now);
            let change = tokio::time::timeout_at(since + wait, routing.changed()).await;
            if !matches!(change, Ok(Ok(()))) {
                return self.spare_upstream(share);
            }
        }
    }

    /// Ends when the route names another usable upstream than `current`.
    pub(crate) async fn until_rerouted(&self, share: usize, current: &Upstream) {
        let mut routing = self.routing.clone();
        routing.mark_unchanged();
        while self
            .routed_upstream(share)
            .is_none_or(|upstream| upstream == *current)
        {
            if routing.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    fn supply(&self, share: usize) -> Option<Supply> {
        self.routing
            .borrow()
            .route
            .as_ref()?
            .supplies
            .get(share)
            .cloned()
    }

    fn is_usable(&self, peer: &Peer) -> bool {
        !self.health().unusable.contains(&peer.node)
    }

    /// The upstream that the route names, if there is a route and that upstream is usable.
    fn routed_upstream(&self, share: usize) -> Option<Upstream> {
        let supply = self.supply(share)?;
        let upstream = match &supply {
            Supply::Origin | Supply::Fallback => Upstream::Origin,
            Supply::Peers(peers) => Upstream::Peer(
                peers
                    .first()
                    .filter(|parent| self.is_usable(parent))?
                    .clone(),
            ),
        };
        self.note_fallback(share, supply == Supply::Fallback);
        self.state.lock().unwrap().unrouted_since.remove(&share);
        Some(upstream)
    }

    fn spare_upstream(&self, share: usize) -> Upstream {
        let spare = match self.supply(share) {
            Some(Supply::Peers(peers)) => peers.into_iter().find(|peer| self.is_usable(peer)),
            _ => None,
        };
        self.note_fallback(share, spare.is_none());
        spare.map_or(Upstream::Origin, Upstream::Peer)
    }

    fn note_fallback(&self, share: usize, is_fallback: bool) {
        let mut state = self.state.lock().unwrap();
        let has_changed = if is_fallback {
            state.fallback_shares.insert(share)
        } else {
            state.fallback_shares.remove(&share)
        };
        if is_fallback && !state.has_fallen_back {
            state.has_fallen_back = true;
            tracing::warn!("reading the origin, for want of a usable peer");
            self.origin_fallbacks.inc();
        }
        if has_changed {
            self.health_changed.send_replace(());
        }
    }

    pub(crate) async fn connect(&self, peer: &Peer) -> Result<PeerClient, PeerError> {
        if let Some(client) = self.state.lock().unwrap().clients.get(peer) {
            return Ok(client.clone());
        }
        let client = PeerClient::connect(peer, &self.trust).await?;
        Ok(self
            .state
            .lock()
            .unwrap()
            .clients
            .entry(peer.clone())
            .or_insert(client)
            .clone())
    }

    /// Avoids a peer for as long as this selector lives.
    pub(crate) fn avoid(&self, peer: &Peer, cause: &str) {
        if self.state.lock().unwrap().corrupt.insert(peer.node.clone()) {
            tracing::warn!(
                "avoiding the peer {} at {}: {cause}",
                peer.node,
                peer.address
            );
            self.health_changed.send_replace(());
        }
    }

    pub(crate) fn avoid_for_now(&self, peer: &Peer, cause: &str) {
        let now = Instant::now();
        let mut state = self.state.lock().unwrap();
        let penalty = state
            .unreachable
            .entry(peer.node.clone())
            .or_insert(Penalty {
                until: now,
                count: 0,
            });
        if penalty.until <= now {
            penalty.until = now + AVOIDED_FOR * 4_u32.pow(penalty.count.min(5));
            penalty.count += 1;
            tracing::warn!(
                "avoiding the peer {} at {} for now: {cause}",
                peer.node,
                peer.address
            );
            self.health_changed.send_replace(());
        }
    }

    /// Asks the control plane for a better peer. Reading from this one goes on meanwhile.
    pub(crate) fn report_slow(&self, peer: &Peer) {
        if self.state.lock().unwrap().slow.insert(peer.node.clone()) {
            tracing::info!("the peer {} is slow; asking for another", peer.node);
            self.health_changed.send_replace(());
        }
    }
}
