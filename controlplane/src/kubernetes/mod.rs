//! The shell for Kubernetes: its API holds all durable state, and a Lease elects the replica that acts on it.

mod access;
mod api;
mod credentials;
mod decide;
mod events;
mod front;
mod keyring;
mod lease;
mod names;
pub mod operator;
mod pki;
mod pod_checks;
mod pods;
mod reconcile;
mod resources;
mod storage;
mod uninstall;
mod upgrade;
mod watches;
mod webhook;
mod writer;
mod writer_secrets;

use std::{net::SocketAddr, sync::Arc};

use kube::{Api, Client};
use modelcache_manifest::{Error, Result};
use modelcache_origin::{Credentials, Origins};
use modelcache_transport::{Authorities, Listener, Remote, Trust};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::{
    access::Access, front::Route, keyring::Keyring, lease::Election, reconcile::Reconciler,
    storage::ClusterStorage, watches::Watches, writer::Writer,
};
pub use self::{decide::daemon::DaemonDefaults, uninstall::uninstall, upgrade::apply_definitions};
use crate::{engine::Engine, metrics::Metrics, service};

#[derive(Clone)]
pub struct Settings {
    /// Where the control plane and the daemons run.
    pub namespace: String,
    pub init_namespace: String,
    pub daemon: DaemonDefaults,
    /// The Hub for models whose Secret names none.
    pub hub_endpoint: Option<String>,
    /// The namespaces whose models may use the nodes' own cloud identity.
    pub instance_identity_for: Vec<String>,
    /// The region, tenant and authority for lent identities that name none.
    pub identity_defaults: Credentials,
    /// Whether a group's files go with it.
    pub purges_on_delete: bool,
    /// The public CAs with the chart's, if it has any. Other tools take such a file for all that there are.
    pub ca_bundle: Option<Vec<u8>>,
}

struct Replica {
    client: Client,
    settings: Settings,
    keyring: watch::Receiver<Option<Arc<Keyring>>>,
    route: Arc<watch::Sender<Route>>,
    election: Election,
    metrics: Arc<Metrics>,
}

/// Runs until `stop`. It fails when it loses the Lease, so that nothing of its time as leader lives on.
/// `address` is where other replicas reach this one.
pub async fn run(
    settings: Settings,
    (pod_name, address): (String, SocketAddr),
    listener: Listener,
    origins: Origins,
    stop: CancellationToken,
) -> Result<()> {
    let client = api::connect().await?;
    let (fresh_keyring, keyring) = watch::channel(None);
    let election = Election {
        leases: Api::namespaced(client.clone(), &settings.namespace),
        identity: pod_name,
        address: address.to_string(),
    };
    let replica = Replica {
        client,
        settings,
        keyring: keyring.clone(),
        route: Arc::default(),
        election,
        metrics: Arc::default(),
    };
    let listener = listener.with_tls(move || {
        keyring
            .borrow()
            .as_ref()
            .map(|keyring| keyring.server.clone())
    });

    let webhook = webhook::routes(replica.client.clone(), replica.settings.clone());
    let running = stop.child_token();
    let working = async {
        let keeping = keyring::keep_fresh(
            replica.client.clone(),
            replica.settings.namespace.clone(),
            fresh_keyring,
        );
        let outcome = tokio::select! {
            lost = replica.follow_then_lead(origins, running.clone()) => Err(lost),
            () = keeping => Ok(()),
            () = stop.cancelled() => Ok(()),
        };
        running.cancel();
        replica.election.resign().await;
        outcome
    };
    tokio::join!(
        working,
        listener.serve(
            front::services(replica.route.clone())
                .http(webhook)
                .http(replica.metrics.routes()),
            running.clone()
        )
    )
    .0
}

impl Replica {
    async fn follow_then_lead(&self, origins: Origins, running: CancellationToken) -> Error {
        let _ = self.keyring.clone().wait_for(Option::is_some).await;
        let mut followed = None;
        let term = self
            .election
            .win(|leader| self.follow(leader, &mut followed))
            .await;
        self.route.send_replace(Route::Starting);
        tracing::info!("this replica leads");

        let Self {
            client,
            settings,
            keyring,
            ..
        } = self;
        let vault = credentials::Vault::new(client.clone(), settings.clone());
        let storage = ClusterStorage {
            client: client.clone(),
            namespace: settings.namespace.clone(),
            vault,
        };
        let engine = Engine::new(term.epoch, Arc::new(storage), origins, running.clone());
        let reconciler = Reconciler {
            settings: settings.clone(),
            watches: Watches::start(client, settings),
            engine: engine.clone(),
            keyring: keyring.clone(),
            writer: Writer::new(client.clone(), self.metrics.clone()),
            secrets: writer_secrets::WriterSecrets::new(client.clone(), settings.namespace.clone()),
            pod_checks: pod_checks::PodChecks::new(client.clone()),
            metrics: self.metrics.clone(),
            collected_at: None,
            described_at: Default::default(),
            last_described: 0,
            refusals: Default::default(),
        };
        let leading = async {
            reconciler.sync().await;
            self.metrics.lead(engine.clone());
            let access = Access::new(client.clone(), settings.namespace.clone(), keyring.clone());
            self.route.send_replace(Route::Here(
                service::services(engine, Arc::new(access)).into_routes(),
            ));
            reconciler.run().await
        };
        tokio::select! {
            lost = self.election.hold(term, running) => lost,
            never = leading => match never {},
        }
    }

    /// `followed` is the address and the bundle that the present route was made with.
    fn follow(&self, leader: Option<&str>, followed: &mut Option<(String, String)>) {
        let bundle = self
            .keyring
            .borrow()
            .as_ref()
            .map(|keyring| keyring.bundle.clone());
        let now = leader.map(String::from).zip(bundle);
        if now == *followed {
            return;
        }
        let remote = now.as_ref().and_then(|(address, bundle)| {
            tracing::info!("following the leader at {address}");
            let server_name = Some(names::control_plane_host(&self.settings.namespace));
            let trust = Trust {
                authorities: Some(Authorities::Pem(bundle.clone())),
                server_name,
                ..Trust::default()
            };
            Remote::new("the leader", address, trust)
                .inspect_err(|error| tracing::warn!("{error}"))
                .ok()
        });
        self.route
            .send_replace(remote.map_or(Route::NoLeader, Route::Leader));
        *followed = now;
    }
}
