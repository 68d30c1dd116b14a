//! Deletes the Kubernetes objects that we created, and that nothing owns any more.

pub mod plan;

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use prometheus_client::metrics::counter::Counter;

use crate::kubernetes::{action::Action, apply::Applier, cluster::view::ClusterView};

/// The collector runs in every pass. A run that deletes nothing is logged and counted this often.
const IDLE_REPORT_INTERVAL: Duration = Duration::from_secs(600);

pub struct GarbageCollector {
    runs: Counter,
    reported_at: Option<Instant>,
}

impl GarbageCollector {
    pub fn new(runs: Counter) -> Self {
        Self {
            runs,
            reported_at: None,
        }
    }

    /// `unused_claims` deletes the models' claims and volumes, which have a plan of their own.
    pub async fn collect(
        &mut self,
        view: &ClusterView<'_>,
        active_runs: &HashSet<String>,
        unused_claims: Vec<Action>,
        applier: &mut Applier,
    ) {
        let mut actions = unused_claims;
        actions.extend(plan::plan(view, active_runs));
        let deleted_before = applier.deleted;
        applier.apply(&actions).await;

        let deleted = applier.deleted - deleted_before;
        if deleted > 0
            || self
                .reported_at
                .is_none_or(|time| time.elapsed() >= IDLE_REPORT_INTERVAL)
        {
            tracing::info!(deleted, "the garbage collector has run");
            self.runs.inc();
            self.reported_at = Some(Instant::now());
        }
    }
}
