//! The leader's loop. Each pass takes one view of the cluster, and runs the controllers in turn.

use std::{convert::Infallible, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use kube::Client;
use tokio::sync::watch;

use super::{
    apply::Applier,
    certs::Certificates,
    cluster::{snapshot::Snapshot, view::ClusterView, watches::Watches},
    controllers::{
        ca_bundle,
        claims::{pod_checks::PodChecks, read_only},
        gc::GarbageCollector,
        group,
        model::ModelController,
        node::{self, NodeController},
        scheduling,
    },
    settings::Settings,
};
use crate::{engine::Engine, metrics::Metrics};

/// The delay after each pass, so that the next one covers a burst of changes.
const DEBOUNCE: Duration = Duration::from_millis(200);
/// A pass runs at least this often, since some decisions depend on how long something has lasted.
const MAX_INTERVAL: Duration = Duration::from_secs(2);

pub struct Reconciler {
    settings: Settings,
    watches: Watches,
    engine: Arc<Engine>,
    certs: watch::Receiver<Option<Arc<Certificates>>>,
    applier: Applier,
    models: ModelController,
    nodes: NodeController,
    pod_checks: PodChecks,
    collector: GarbageCollector,
}

impl Reconciler {
    pub fn new(
        client: &Client,
        settings: Settings,
        engine: Arc<Engine>,
        certs: watch::Receiver<Option<Arc<Certificates>>>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            watches: Watches::start(client, &settings),
            applier: Applier::new(client.clone(), metrics.clone()),
            models: ModelController::new(client.clone(), settings.clone(), engine.clone()),
            nodes: NodeController::default(),
            pod_checks: PodChecks::new(
                client.clone(),
                metrics.writable_mounts.clone(),
                engine.skipped_items.clone(),
            ),
            collector: GarbageCollector::new(metrics.collections.clone()),
            settings,
            engine,
            certs,
        }
    }

    /// Tells the engine of every node and model. No daemon may connect before this has returned,
    /// since it would take a missing model for a deleted one.
    pub async fn load_cluster(&self) {
        self.watches.synced().await;
        let cluster = self.watches.snapshot();
        let view = ClusterView::new(&self.settings, &cluster, Timestamp::now());
        self.update_credentials_version();
        node::update_engine(&self.engine, &view);
        self.models.update_engine(&view, self.pod_checks.checked());
    }

    pub async fn run(mut self) -> Infallible {
        let mut reports = self.engine.nodes.changed.subscribe();
        let mut assignments = self.engine.models.assignments_changed.subscribe();
        loop {
            self.models.read_writer_secrets().await;
            let has_more_work = self.pass(&self.watches.snapshot()).await;
            tokio::time::sleep(DEBOUNCE + self.engine.nodes.min_interval()).await;
            if has_more_work {
                continue;
            }
            tokio::select! {
                () = self.watches.changed() => {}
                _ = reports.changed() => {}
                _ = assignments.changed() => {}
                () = tokio::time::sleep(MAX_INTERVAL) => {}
            }
        }
    }

    /// Returns whether the next pass has work to do, even if nothing changes.
    async fn pass(&mut self, cluster: &Snapshot) -> bool {
        let mut view = ClusterView::new(&self.settings, cluster, Timestamp::now());
        self.update_credentials_version();
        // The nodes come first. Without them, a new model would count as ready on all of none.
        node::update_engine(&self.engine, &view);
        view.daemons = node::daemons(&self.engine);
        self.pod_checks.forget_unlisted(cluster);
        let models = self.models.update_engine(&view, self.pod_checks.checked());

        let applier = &mut self.applier;
        let certs = self.certs.borrow().clone();
        if let Some(certs) = certs {
            applier
                .apply(&ca_bundle::plan_config_maps(&view, &certs.bundle))
                .await;
            applier
                .apply(&ca_bundle::plan_webhooks(cluster, &certs.bundle))
                .await;
        }
        let listing_refusal = applier
            .apply(read_only::plan_group_list(cluster).as_slice())
            .await;
        group::reconcile(&view, listing_refusal, applier).await;
        self.models.apply(&models, applier).await;
        applier.apply(&scheduling::plan(&view)).await;
        self.pod_checks.warn(&view).await;
        self.nodes.reconcile(&view, applier).await;
        self.collector
            .collect(&view, &models.active_runs, models.unused_claims, applier)
            .await;
        self.pod_checks.check(models.unchecked, cluster).await
    }

    fn update_credentials_version(&self) {
        if let Some(certs) = &*self.certs.borrow() {
            self.engine
                .set_credentials_version(&certs.credentials_version);
        }
    }
}
