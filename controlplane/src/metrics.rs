//! The control plane's metrics. Their names are public, and no label names a model or a node.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use axum::{Router, routing::get};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::engine::Engine;

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub struct Metrics {
    pub collections: Counter,
    pub writable_mounts: Gauge,
    deletions: Family<Labels, Counter>,
    engine: OnceLock<Arc<Engine>>,
}

fn tally(items: impl IntoIterator<Item = Labels>) -> Family<Labels, Gauge> {
    let family = Family::<Labels, Gauge>::default();
    let mut counts = BTreeMap::<_, i64>::new();
    items
        .into_iter()
        .for_each(|labels| *counts.entry(labels).or_default() += 1);
    for (labels, count) in counts {
        family.get_or_create(&labels).set(count);
    }
    family
}

impl Metrics {
    pub fn lead(&self, engine: Arc<Engine>) {
        let _ = self.engine.set(engine);
    }

    pub fn count_deletion(&self, kind: &str) {
        self.deletions
            .get_or_create(&vec![("kind", kind.into())])
            .inc();
    }

    fn text(&self) -> String {
        let mut registry = Registry::with_prefix("modelcache");
        let leader = Gauge::<i64>::default();
        leader.set(self.engine.get().is_some().into());
        registry.register("leader", "Whether this replica leads", leader);
        registry.register(
            "collections",
            "Runs of the garbage collector",
            self.collections.clone(),
        );
        registry.register(
            "deleted_objects",
            "Kubernetes objects that the control plane has deleted",
            self.deletions.clone(),
        );
        if let Some(engine) = self.engine.get() {
            registry.register(
                "writable_mounts",
                "Pods that can write to a model",
                self.writable_mounts.clone(),
            );
            let skipped = engine.skipped_items.clone();
            registry.register(
                "skipped_items",
                "Malformed parts of messages, and subPaths that name nothing",
                skipped,
            );
            let models = engine.models();
            let count = Gauge::<i64>::default();
            count.set(models.len() as i64);
            registry.register("models", "Models that exist", count);
            let holding = models
                .iter()
                .flat_map(|it| &it.status.conditions)
                .filter(|it| it.holds);
            let conditions = holding.map(|it| {
                vec![
                    ("condition", it.kind.clone()),
                    ("reason", it.reason.clone()),
                ]
            });
            registry.register(
                "model_conditions",
                "Models for which a condition is true",
                tally(conditions),
            );
            let nodes = engine
                .nodes()
                .into_iter()
                .filter(|(_, node)| node.membership.is_live)
                .map(|(_, node)| {
                    vec![
                        ("group", node.membership.group.into()),
                        ("connected", node.silent_since.is_none().to_string()),
                    ]
                });
            let silence = Family::<Labels, Gauge>::default();
            for (_, node) in engine
                .nodes()
                .into_iter()
                .filter(|(_, node)| node.membership.is_live)
            {
                let longest = silence.get_or_create(&vec![("group", node.membership.group.into())]);
                longest.set(
                    longest.get().max(
                        node.silent_since
                            .map_or(0, |since| since.elapsed().as_secs() as i64),
                    ),
                );
            }
            registry.register(
                "daemon_silence_seconds",
                "The longest that a live node has had no daemon",
                silence,
            );
            registry.register(
                "nodes",
                "Live nodes, by whether their daemon is connected",
                tally(nodes),
            );
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("writing to a String cannot fail");
        text
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        let metrics = self.clone();
        Router::new().route(
            "/metrics",
            get(async move || modelcache_transport::metrics_page(metrics.text())),
        )
    }
}
