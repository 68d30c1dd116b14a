//! The Hub endpoint: it answers Hugging Face clients as the Hub would, from this node.
//!
//! | Module | Does |
//! | --- | --- |
//! | `api` | Parses a request, and builds its response |
//! | `metadata` | Asks the Hub, or the control plane, and decides what a caller may read |
//! | `shared` | Finds the models that an admin has shared, which need no Hub |
//! | `files` | Gets a file's bytes to a caller, from the disk, a download or a remote copy |
//! | `policies` | Knows which policies bind a caller |
//! | `rates` | Limits each caller's requests |
//!
//! A caller is known only by its address and its Hub token. The token stays in this process's
//! memory, and is sent to the Hub alone.
//!
//! Each connection, each question to the Hub and each download has one task. A crash loses the
//! answers that were given for tokens, and the record of unverified bytes that callers were sent.

mod api;
mod files;
mod metadata;
pub mod metrics;
mod policies;
mod rates;
mod shared;

use std::{net::IpAddr, sync::Arc, time::Duration};

use modelcache_manifest::{Amount, Policy};
use modelcache_origin::mirror::{HubToken, Upstream};
use modelcache_transport::file_server::Handler;

pub use self::files::{HubSpace, Lender};
use self::{
    api::Api,
    files::{Downloads, Files, Peers, Unverified, Upkeep},
    metadata::Metadata,
    policies::Policies,
    shared::SharedModels,
};
use crate::{
    api::ensure::Ensurer,
    auth::Auth,
    cache::Cache,
    control::{client::ControlClient, status::ControlStatus},
    gc::run::Evictor,
    tasks::Tasks,
};

#[derive(Clone)]
pub struct HubSettings {
    pub upstream: Upstream,
    /// How much its files may take. A percentage is of the cache's size.
    pub limit: Amount,
    /// How long an answer that may change is trusted.
    pub refresh_after: Duration,
    /// How long a token's access is trusted while the Hub cannot be asked.
    pub token_grace: Duration,
}

struct Caller {
    address: IpAddr,
    token: Option<HubToken>,
    /// The enforced policies that apply to it.
    policies: Vec<Arc<Policy>>,
}

/// The daemon's other parts that the endpoint calls.
pub struct Surroundings {
    pub cache: Cache,
    pub control: ControlClient,
    pub status: Arc<ControlStatus>,
    pub auth: Arc<dyn Auth>,
    pub space: Arc<HubSpace>,
    pub evictor: Arc<Evictor>,
    pub ensurer: Ensurer,
    pub tasks: Tasks,
}

pub async fn start(
    settings: HubSettings,
    scrub: crate::ScrubSettings,
    node: Surroundings,
) -> Arc<dyn Handler> {
    let Surroundings { cache, tasks, .. } = &node;
    let peers = Arc::new(Peers {
        control: node.control.clone(),
        status: node.status.clone(),
        auth: node.auth.clone(),
    });
    let unverified = Arc::new(Unverified::load(cache.clone()).await);
    let downloads = Arc::new(Downloads {
        cache: cache.clone(),
        upstream: settings.upstream.clone(),
        space: node.space.clone(),
        evictor: node.evictor.clone(),
        peers: peers.clone(),
        unverified: unverified.clone(),
        tasks: tasks.clone(),
        slots: Default::default(),
    });
    let upkeep = Arc::new(Upkeep {
        cache: cache.clone(),
        space: node.space.clone(),
        peers: peers.clone(),
    });
    node.space.trim().await;
    tasks.spawn_until_shutdown(upkeep.clone().report_at_each_connection());
    tasks.spawn_until_shutdown(upkeep.clone().trim_periodically());
    tasks.spawn_until_shutdown(upkeep.scrub_periodically(scrub));
    let policies = Policies::load(cache.clone(), node.control.clone(), node.status.clone());
    let policies = Arc::new(policies.await);
    tasks.spawn_until_shutdown(policies.clone().refresh_periodically());

    Arc::new(Api {
        policies,
        approvals: Default::default(),
        files: Arc::new(Files {
            cache: cache.clone(),
            upstream: settings.upstream.clone(),
            downloads,
            peers,
            unverified,
            passing: Default::default(),
            followers: Arc::default(),
        }),
        metrics: cache.metrics.hub.clone(),
        rates: rates::RateLimit::of_requests(),
        shared: SharedModels {
            cache: cache.clone(),
            ensurer: node.ensurer,
        },
        metadata: Metadata::new(settings, node.cache, node.control, node.status),
    })
}
