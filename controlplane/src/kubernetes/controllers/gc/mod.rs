//! Deletes the Kubernetes objects that we created, and that nothing owns any more.
//!
//! What a model, a group or a node has left is planned with its key. The rest is planned here.

pub mod plan;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use super::Work;
use crate::{kubernetes::cluster::view::ClusterView, metrics::Metrics};

/// A run is logged and counted this often, even if nothing is deleted.
const IDLE_REPORT_INTERVAL: Duration = Duration::from_secs(600);
/// A Job's pod becomes garbage with time, or when its node goes down.
const POD_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct GarbageCollector {
    metrics: Arc<Metrics>,
    reported_at: Option<Instant>,
}

impl GarbageCollector {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            metrics,
            reported_at: None,
        }
    }

    pub fn plan(&mut self, active_runs: &HashSet<String>, view: &ClusterView) -> Work {
        let since_report = self.reported_at.map(|time| time.elapsed());
        if since_report.is_none_or(|time| time >= IDLE_REPORT_INTERVAL) {
            self.metrics.note_collection(0);
            self.reported_at = Some(Instant::now());
        }

        let mut work = Work {
            garbage: plan::of_jobs(view, active_runs),
            ..Work::default()
        };
        if !view.cluster.job_pods.is_empty() {
            work.requeue_within(POD_CHECK_INTERVAL);
        }
        work
    }
}
