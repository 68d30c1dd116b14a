//! Runs one instance of the control plane. It follows the leader until it becomes the leader.

use std::{net::SocketAddr, sync::Arc};

use futures::future::join_all;
use kube::{Api, Client};
use modelcache_manifest::{Error, Result};
use modelcache_origin::Origins;
use modelcache_transport::{Authorities, Listener, Trust};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    api,
    auth::ClusterAuthority,
    certs::{self, Certificates},
    cluster::watches::Watches,
    compile_cache::{advisor::Advisor, table::Table},
    leader_proxy::{self, LeaderConnections, Upstream},
    lease::Election,
    names,
    reconcile::Reconciler,
    settings::Settings,
    storage::ClusterStorage,
    webhook,
};
use crate::{engine::Engine, metrics::Metrics, service};

/// Identifies this instance to the others.
pub struct PodIdentity {
    pub name: String,
    pub address: SocketAddr,
}

struct Instance {
    client: Client,
    settings: Settings,
    certs: watch::Receiver<Option<Arc<Certificates>>>,
    upstream: Arc<watch::Sender<Upstream>>,
    election: Election,
    metrics: Arc<Metrics>,
}

/// What a follower's connection to the leader was made with.
#[derive(PartialEq)]
struct Followed {
    address: String,
    ca_bundle: String,
}

/// Runs until `stop`, or fails when this instance loses the Lease. Each listener serves
/// everything.
pub async fn run(
    settings: Settings,
    identity: PodIdentity,
    listeners: Vec<Listener>,
    origins: Origins,
    stop: CancellationToken,
) -> Result<()> {
    let client = api::connect().await?;
    let (certs_sender, certs) = watch::channel(None);
    let instance = Instance {
        election: Election {
            leases: Api::namespaced(client.clone(), &settings.namespace),
            identity: identity.name,
            address: identity.address.to_string(),
        },
        client,
        settings,
        certs: certs.clone(),
        upstream: Arc::default(),
        metrics: Arc::default(),
    };

    let running = stop.child_token();
    let services = leader_proxy::services(instance.upstream.clone())
        .http(webhook::routes(
            instance.client.clone(),
            instance.settings.clone(),
            certs.clone(),
        ))
        .http(instance.metrics.routes());
    let serving = join_all(listeners.into_iter().map(|listener| {
        let certs = certs.clone();
        let tls = move || certs.borrow().as_ref().map(|certs| certs.server.clone());
        listener
            .with_tls(tls)
            .serve(services.clone(), running.clone())
    }));

    let working = async {
        let refreshing =
            certs::refresh_loop(instance.client.clone(), &instance.settings, certs_sender);
        let outcome = tokio::select! {
            lost = instance.follow_then_lead(origins, running.clone()) => Err(lost),
            () = refreshing => Ok(()),
            () = stop.cancelled() => Ok(()),
        };
        running.cancel();
        instance.election.resign().await;
        outcome
    };
    let (outcome, _) = tokio::join!(working, serving);
    outcome
}

impl Instance {
    /// Returns only when the Lease is lost.
    async fn follow_then_lead(&self, origins: Origins, running: CancellationToken) -> Error {
        let _ = self.certs.clone().wait_for(Option::is_some).await;
        let mut followed = None;
        let mut watches = Watches::start(&self.client, &self.settings);
        let term = tokio::select! {
            term = self.election.win(|leader| self.follow(leader, &mut followed)) => term,
            never = watches.follow() => match never {},
        };
        self.upstream.send_replace(Upstream::Starting);
        tracing::info!("this replica leads");

        let Self {
            client,
            settings,
            certs,
            metrics,
            ..
        } = self;
        let storage = ClusterStorage::new(client.clone(), settings);
        let engine = Engine::new(term.epoch, Arc::new(storage), origins, running.clone());
        let compile_caches = Arc::<Table>::default();
        let mut reconciler = Reconciler::new(
            client,
            settings.clone(),
            watches,
            engine.clone(),
            certs.clone(),
            metrics.clone(),
            compile_caches.clone(),
        );
        let leading = async {
            reconciler.load_cluster().await;
            metrics.lead(engine.clone());
            let advisor = Advisor::new(client.clone(), engine.clone(), compile_caches);
            // The daemons report a malformed endpoint.
            let hub = settings
                .daemon
                .hub_endpoint
                .as_ref()
                .and_then(|_| engine.origins.mirror_of(settings.hub_endpoint.clone()).ok());
            let namespace = settings.namespace.clone();
            let authority =
                ClusterAuthority::new(client.clone(), namespace, certs.clone(), advisor);
            let routes = service::services(engine, Arc::new(authority), hub).into_routes();
            self.upstream.send_replace(Upstream::Local(routes));
            reconciler.run().await
        };
        tokio::select! {
            lost = self.election.hold(term, running) => lost,
            never = leading => match never {},
        }
    }

    /// Points the proxy at the leader, unless it points there already.
    fn follow(&self, leader: Option<&str>, followed: &mut Option<Followed>) {
        let ca_bundle = self
            .certs
            .borrow()
            .as_ref()
            .map(|certs| certs.bundle.clone());
        let wanted = leader.zip(ca_bundle).map(|(address, ca_bundle)| Followed {
            address: address.into(),
            ca_bundle,
        });
        if wanted != *followed {
            let upstream = wanted
                .as_ref()
                .map_or(Upstream::NoLeader, |leader| self.connect(leader));
            self.upstream.send_replace(upstream);
            *followed = wanted;
        }
    }

    fn connect(&self, leader: &Followed) -> Upstream {
        tracing::info!("following the leader at {}", leader.address);
        let trust = Trust {
            authorities: Some(Authorities::Pem(leader.ca_bundle.clone())),
            server_name: Some(names::control_plane_host(&self.settings.namespace)),
            ..Trust::default()
        };
        Upstream::Leader(Arc::new(LeaderConnections::new(
            leader.address.clone(),
            trust,
        )))
    }
}
