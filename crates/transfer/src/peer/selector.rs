//! Chooses the upstream of each share of a batch. It follows the control plane's route. Without a
//! usable one it waits a while, and then takes a spare peer or the origin.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use modelcache_manifest::{NodeName, Peer, PeerSet, Route, Supply};
use prometheus_client::metrics::counter::Counter;
use tokio::{sync::watch, time::Instant};

use super::{PeerClient, PeerError, PeerLink, PeerTrust, isolation::Isolation};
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

/// What a download reads from.
#[derive(Clone, Debug)]
pub enum Upstream {
    Origin,
    Peers(Peers),
}

/// The usable peers for one blob.
#[derive(Clone, Debug)]
pub struct Peers {
    pub set: PeerSet,
    /// The URL path at which they serve it.
    pub path: String,
    /// Whether it is one lender, in the place of the origin.
    pub is_loan: bool,
}

/// The blob that an upstream is chosen for.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub share: usize,
    pub path: &'a str,
    /// The number by which loans name it. It is `None` once it takes no loan.
    pub file: Option<usize>,
}

impl Upstream {
    pub fn is_origin(&self) -> bool {
        matches!(self, Self::Origin)
    }

    /// Other spares are no reason to interrupt a download.
    fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Peers(one), Self::Peers(other)) => {
                one.set.parents == other.set.parents && one.path == other.path
            }
            _ => self.is_origin() && other.is_origin(),
        }
    }

    fn of(parents: Vec<Peer>, spares: Vec<Peer>, wanted: Wanted) -> Self {
        Self::Peers(Peers {
            set: PeerSet { parents, spares },
            path: wanted.path.into(),
            is_loan: false,
        })
    }
}

/// What a batch has learnt about its peers. The control plane routes by it.
#[derive(Clone, Default)]
pub struct PeerHealth {
    pub unusable: BTreeSet<NodeName>,
    pub slow: BTreeSet<NodeName>,
    /// The measured rates, in bytes a second.
    pub rates: BTreeMap<NodeName, u64>,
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
    links: HashMap<Peer, Arc<PeerLink>>,
    isolation: Isolation,
}

impl State {
    fn is_usable(&self, node: &NodeName) -> bool {
        let is_over = |penalty: &Penalty| Instant::now() >= penalty.until;
        !self.corrupt.contains(node) && self.unreachable.get(node).is_none_or(is_over)
    }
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
        let known = state.unreachable.keys().chain(&state.corrupt);
        let rate_of = |link: &Arc<PeerLink>| Some((link.peer.node.clone(), link.rate()? as u64));
        PeerHealth {
            unusable: known
                .filter(|node| !state.is_usable(node))
                .cloned()
                .collect(),
            slow: state.slow.clone(),
            rates: state.links.values().filter_map(rate_of).collect(),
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
    fn has_readers(&self) -> bool {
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

    pub(crate) async fn choose(&self, wanted: Wanted<'_>) -> Upstream {
        let mut routing = self.routing.clone();
        loop {
            let is_connected = routing.borrow_and_update().is_connected;
            if let Some(upstream) = self.routed_upstream(wanted) {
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
                .entry(wanted.share)
                .or_insert_with(Instant::now);
            let change = tokio::time::timeout_at(since + wait, routing.changed()).await;
            if !matches!(change, Ok(Ok(()))) {
                return self.spare_upstream(wanted);
            }
        }
    }

    /// Ends when the route names another usable upstream than `current`.
    pub(crate) async fn until_rerouted(&self, wanted: Wanted<'_>, current: &Upstream) {
        let mut routing = self.routing.clone();
        routing.mark_unchanged();
        while self
            .routed_upstream(wanted)
            .is_none_or(|upstream| upstream.is_same_as(current))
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

    fn usable(&self, mut peers: Vec<Peer>) -> Vec<Peer> {
        let state = self.state.lock().unwrap();
        peers.retain(|peer| state.is_usable(&peer.node));
        peers
    }

    /// The upstream that the route names, if there is a route and that upstream is usable.
    fn routed_upstream(&self, wanted: Wanted) -> Option<Upstream> {
        let supply = self.supply(wanted.share)?;
        let is_fallback = supply == Supply::Fallback;
        let upstream = match supply {
            Supply::Origin => self.lender(wanted).unwrap_or(Upstream::Origin),
            Supply::Fallback => Upstream::Origin,
            Supply::Peers(set) => {
                let parents =
                    Some(self.usable(set.parents)).filter(|parents| !parents.is_empty())?;
                Upstream::of(parents, self.usable(set.spares), wanted)
            }
        };
        self.note_fallback(wanted.share, is_fallback);
        self.state
            .lock()
            .unwrap()
            .unrouted_since
            .remove(&wanted.share);
        Some(upstream)
    }

    fn lender(&self, wanted: Wanted) -> Option<Upstream> {
        let loan = {
            let routing = self.routing.borrow();
            let mut loans = routing.route.as_ref()?.loans.iter();
            loans.find(|loan| Some(loan.file) == wanted.file)?.clone()
        };
        let path = loan.path();
        let lender = self.usable(vec![loan.lender]).pop()?;
        Some(Upstream::Peers(Peers {
            set: PeerSet {
                parents: vec![lender],
                spares: Vec::new(),
            },
            path,
            is_loan: true,
        }))
    }

    fn spare_upstream(&self, wanted: Wanted) -> Upstream {
        let mut peers = match self.supply(wanted.share) {
            Some(Supply::Peers(set)) => self.usable([set.parents, set.spares].concat()),
            _ => Vec::new(),
        };
        self.note_fallback(wanted.share, peers.is_empty());
        if peers.is_empty() {
            return Upstream::Origin;
        }
        let spares = peers.split_off(1);
        Upstream::of(peers, spares, wanted)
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

    pub(crate) async fn link(&self, peer: &Peer) -> Result<Arc<PeerLink>, PeerError> {
        if let Some(link) = self.state.lock().unwrap().links.get(peer) {
            return Ok(link.clone());
        }
        let client = PeerClient::connect(peer, &self.trust).await?;
        let link = Arc::new(PeerLink::new(peer.clone(), client));
        let links = &mut self.state.lock().unwrap().links;
        Ok(links.entry(peer.clone()).or_insert(link).clone())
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
