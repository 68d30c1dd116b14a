//! Keeps one model's routes current. They live only in memory, and a new leader computes them from
//! the nodes' reports.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Loan, NodeName, PinId, Revision};

use super::{
    entry::ModelEntry,
    lending::{Lending, Overlaps},
    models::Models,
};
use crate::{
    model::Rollout,
    policy::{
        bottleneck::{Fault, Observer},
        member::Member,
        routes::{Routes, has_warm_node, routes, should_wait_for_nodes},
    },
};

/// How long the first node to start on a revision waits for the others, so that reading the origin
/// is spread over all of them.
const GATHERING_TIME: Duration = Duration::from_secs(1);
const GATHERING_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A node that is stuck sends no reports, so a download is also looked at this often.
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// The routes of one revision.
#[derive(Clone, PartialEq)]
pub struct Routed {
    pub routes: Routes,
    /// The loans in those routes, each with its borrower.
    pub loans: Vec<(NodeName, Loan)>,
    /// Revisions are numbered in the order in which they get their first routes.
    pub turn: u64,
}

pub struct Router {
    models: Arc<Models>,
    lending: Arc<Lending>,
    /// The revisions that are being fetched now.
    downloads: HashMap<PinId, Download>,
}

struct Download {
    /// When a node was first seen to fetch the revision.
    started_at: Instant,
    /// Whether the first routes still wait for more nodes.
    is_gathering: bool,
    overlaps: Overlaps,
    observer: Observer,
    faults: BTreeMap<NodeName, Fault>,
}

impl Router {
    pub fn new(models: Arc<Models>, lending: Arc<Lending>) -> Self {
        Self {
            models,
            lending,
            downloads: HashMap::new(),
        }
    }

    /// The nodes that hold up a download.
    pub fn faults(&self) -> BTreeMap<NodeName, Fault> {
        self.downloads
            .values()
            .flat_map(|download| download.faults.clone())
            .collect()
    }

    /// Returns how soon it must be called again, if no report comes.
    pub async fn update(
        &mut self,
        entry: &Arc<ModelEntry>,
        rollout: &Rollout,
        members: &[Member],
    ) -> Duration {
        let fetched: Vec<_> = rollout
            .all_revisions()
            .filter(|revision| is_being_fetched(revision.pin, members))
            .collect();
        self.downloads
            .retain(|pin, _| fetched.iter().any(|revision| revision.pin == *pin));
        for revision in &fetched {
            self.gather(entry, revision, members).await;
        }
        self.route(entry, &fetched, members);

        if self
            .downloads
            .values()
            .any(|download| download.is_gathering)
        {
            GATHERING_POLL_INTERVAL
        } else if self.downloads.is_empty() {
            Duration::MAX
        } else {
            WATCH_INTERVAL
        }
    }

    /// Ends the wait for more nodes, if it is time.
    async fn gather(&mut self, entry: &Arc<ModelEntry>, revision: &Revision, members: &[Member]) {
        let download = self
            .downloads
            .entry(revision.pin)
            .or_insert_with(|| Download {
                started_at: Instant::now(),
                is_gathering: true,
                overlaps: Overlaps::default(),
                observer: Observer::default(),
                faults: BTreeMap::new(),
            });
        let is_early = download.started_at.elapsed() < GATHERING_TIME;
        if !download.is_gathering || should_wait_for_nodes(revision, members, is_early) {
            return;
        }
        if !has_warm_node(revision, members) {
            download.overlaps = self.lending.find_overlaps(entry, revision).await;
        }
        download.is_gathering = false;
    }

    fn route(&mut self, entry: &ModelEntry, fetched: &[&Revision], members: &[Member]) {
        let previous = entry.routes();
        let mut planned = Vec::new();
        for revision in fetched {
            let download = self
                .downloads
                .get_mut(&revision.pin)
                .expect("it was gathered");
            if !download.is_gathering {
                let earlier = previous.get(&revision.pin);
                planned.push((revision.pin, download.plan(revision, members, earlier)));
            }
        }

        let mut last_turn = None;
        let mut current = HashMap::new();
        for (pin, mut routes) in planned {
            let turn = previous
                .get(&pin)
                .map(|routed| routed.turn)
                .unwrap_or_else(|| {
                    let last_turn = last_turn.get_or_insert_with(|| self.lending.lock_turns());
                    **last_turn += 1;
                    **last_turn
                });
            let overlaps = &self.downloads[&pin].overlaps;
            self.lending
                .add_loans(entry, overlaps, turn, members, &mut routes);
            let loans = loans_in(&routes);
            current.insert(
                pin,
                Routed {
                    routes,
                    loans,
                    turn,
                },
            );
        }
        if current != *previous {
            self.models.set_routes(entry, current);
        }
    }
}

impl Download {
    fn plan(
        &mut self,
        revision: &Revision,
        members: &[Member],
        earlier: Option<&Routed>,
    ) -> Routes {
        let no_routes = Routes::new();
        let earlier = earlier.map_or(&no_routes, |routed| &routed.routes);
        let findings = self
            .observer
            .observe(revision.pin, members, earlier, Instant::now());
        let routes = routes(revision, members, earlier, &findings);
        self.faults = findings.faults;
        routes
    }
}

fn loans_in(routes: &Routes) -> Vec<(NodeName, Loan)> {
    let mut loans = Vec::new();
    for (node, route) in routes {
        loans.extend(route.loans.iter().map(|loan| (node.clone(), loan.clone())));
    }
    loans.sort_by_key(|(_, loan)| loan.file);
    loans
}

fn is_being_fetched(pin: PinId, members: &[Member]) -> bool {
    let connected = members.iter().filter(|member| member.is_connected);
    connected
        .filter_map(|member| member.replica(pin))
        .any(|replica| replica.fetch.is_some())
}
