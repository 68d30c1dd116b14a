//! Asks the control plane which peers have a file, and tells it which this node has.
//!
//! Without the control plane, a node reads the Hub itself.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{FetchKey, Route, Supply};
use modelcache_proto::fleet::LocateHubFileRequest;
use modelcache_transfer::{
    Counters, PeerSource, Progress,
    peer::{Routing, UpstreamSelector},
};
use tokio::{sync::watch, time::Instant};

use super::{HubFile, lender::peer_path};
use crate::{
    auth::Auth,
    control::{client::ControlClient, status::ControlStatus},
};

/// A download that has got nothing from its peers for this long asks for a route again.
const STALL_TIME: Duration = Duration::from_secs(3);

pub struct Peers {
    pub control: ControlClient,
    pub status: Arc<ControlStatus>,
    pub auth: Arc<dyn Auth>,
}

pub struct Location {
    pub supply: Supply,
    /// The URL path at which the peers serve the file.
    pub path: String,
}

/// Keeps one download's route up to date.
pub struct Router {
    selector: Arc<UpstreamSelector>,
    routing: watch::Sender<Routing>,
    health_changes: watch::Receiver<()>,
}

impl Default for Location {
    fn default() -> Self {
        Self {
            supply: Supply::Origin,
            path: String::new(),
        }
    }
}

fn routing_to(supply: Supply) -> Routing {
    Routing {
        route: Some(Route {
            supplies: vec![supply],
            ..Route::default()
        }),
        is_connected: true,
        received_at: Some(Instant::now()),
    }
}

impl Peers {
    pub async fn locate(
        &self,
        file: &HubFile,
        is_downloading: bool,
        unusable_peers: Vec<String>,
    ) -> Option<Location> {
        if !self.status.is_connected() {
            return None;
        }
        let request = LocateHubFileRequest {
            key: file.key.to_string(),
            repo: serde_json::to_string(&file.repo).expect("a name is plain data"),
            commit: file.commit.clone(),
            path: file.pinned.path.to_string(),
            is_public: file.is_public,
            is_downloading,
            unusable_peers,
            ..Default::default()
        };
        let outcome = self.control.locate_hub_file(request).await;
        let (supply, grant) = outcome
            .inspect_err(|error| tracing::warn!("cannot ask which peers have a file: {error}"))
            .ok()?;
        let path = peer_path(file.key, grant);
        Some(Location { supply, path })
    }

    /// Announces a download. Returns `None` if it is to read the Hub.
    pub async fn route(&self, file: &HubFile, counters: &Counters) -> Option<(PeerSource, Router)> {
        let location = self.locate(file, true, Vec::new()).await?;
        if location.supply == Supply::Origin {
            return None;
        }
        let (routing, routes) = watch::channel(routing_to(location.supply));
        let (health_changed, health_changes) = watch::channel(());
        let trust = self.auth.peer_trust().ok()?;
        let selector = Arc::new(UpstreamSelector::new(
            counters,
            trust,
            routes,
            health_changed,
        ));
        let source = PeerSource {
            selector: selector.clone(),
            path: location.path,
            file: 0,
        };
        let router = Router {
            selector,
            routing,
            health_changes,
        };
        Some((source, router))
    }

    /// Asks again when a peer fails or stalls. It ends once the download reads the Hub.
    pub async fn reroute(&self, mut router: Router, file: &HubFile, progress: &Progress) {
        loop {
            let before = progress.done();
            let change = tokio::time::timeout(STALL_TIME, router.health_changes.changed()).await;
            if change.is_err() && progress.done() != before {
                continue;
            }
            let unusable = router.selector.health().unusable;
            let unusable = unusable.into_iter().map(String::from).collect();
            let Some(location) = self.locate(file, true, unusable).await else {
                router
                    .routing
                    .send_modify(|routing| routing.is_connected = false);
                continue;
            };
            let reads_origin = location.supply == Supply::Origin;
            router.routing.send_replace(routing_to(location.supply));
            if reads_origin {
                return;
            }
        }
    }

    /// A report that is lost costs a peer one request, or the Hub one more copy.
    pub async fn report(&self, stored: &[FetchKey], gone: &[FetchKey]) {
        if self.status.is_connected()
            && let Err(error) = self.control.report_hub_files(stored, gone).await
        {
            tracing::debug!("cannot report the Hub endpoint's files: {error}");
        }
    }
}
