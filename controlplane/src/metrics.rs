//! The control plane's metrics. Their names are public, and no label names a model or a node.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use axum::{Router, routing::get};
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{engine::Engine, policy::drop_reason::DropReason};

type Labelled<M> = Family<Vec<(&'static str, String)>, M>;

/// The time that pods have waited for their models, by whether their node had them.
pub struct PodWaits(Labelled<Histogram>);

impl Default for PodWaits {
    fn default() -> Self {
        let family =
            Labelled::new_with_constructor(|| Histogram::new(exponential_buckets(1.0, 2.0, 15)));
        // Each series starts at zero, since an alert cannot see one rise from nothing.
        for result in ["hit", "miss"] {
            drop(family.get_or_create(&vec![("result", result.into())]));
        }
        Self(family)
    }
}

impl PodWaits {
    pub fn observe(&self, seconds: u64) {
        let result = if seconds == 0 { "hit" } else { "miss" };
        self.0
            .get_or_create(&vec![("result", result.into())])
            .observe(seconds as f64);
    }
}

pub struct CompileCacheCounts {
    starts: Labelled<Counter>,
    drops: Labelled<Counter>,
}

fn drop_labels(reason: DropReason) -> Vec<(&'static str, String)> {
    vec![("reason", format!("{reason:?}"))]
}

impl Default for CompileCacheCounts {
    fn default() -> Self {
        let starts = Labelled::default();
        for result in ["hit", "miss", "failed"] {
            drop(starts.get_or_create(&vec![("result", result.into())]));
        }
        let drops = Labelled::default();
        for reason in DropReason::ALL {
            drop(drops.get_or_create(&drop_labels(reason)));
        }
        Self { starts, drops }
    }
}

impl CompileCacheCounts {
    pub fn count_start(&self, result: &str) {
        self.starts
            .get_or_create(&vec![("result", result.into())])
            .inc();
    }

    pub fn count_drop(&self, reason: DropReason) {
        self.drops.get_or_create(&drop_labels(reason)).inc();
    }

    fn register(&self, registry: &mut Registry) {
        registry.register(
            "compile_cache_starts",
            "Pods that have started with a compile cache, by what they found",
            self.starts.clone(),
        );
        registry.register(
            "compile_cache_drops",
            "Compile caches that the control plane has dropped",
            self.drops.clone(),
        );
    }
}

#[derive(Default)]
pub struct Metrics {
    collections: Counter,
    pub writable_mounts: Gauge,
    pub pod_waits: PodWaits,
    pub compile_caches: CompileCacheCounts,
    deletions: Labelled<Counter>,
    /// It is set once this instance leads.
    engine: OnceLock<Arc<Engine>>,
}

fn gauge(value: i64) -> Gauge {
    let gauge = Gauge::default();
    gauge.set(value);
    gauge
}

impl Metrics {
    pub fn lead(&self, engine: Arc<Engine>) {
        let _ = self.engine.set(engine);
    }

    pub fn note_collection(&self, deleted: usize) {
        tracing::info!(deleted, "the garbage collector has run");
        self.collections.inc();
    }

    pub fn count_deletion(&self, kind: &str) {
        self.deletions
            .get_or_create(&vec![("kind", kind.into())])
            .inc();
    }

    pub fn routes(self: &Arc<Self>) -> Router {
        let metrics = self.clone();
        Router::new().route(
            "/metrics",
            get(async move || modelcache_transport::metrics_page(metrics.encode())),
        )
    }

    fn encode(&self) -> String {
        let mut registry = Registry::with_prefix("modelcache");
        let engine = self.engine.get();
        registry.register(
            "leader",
            "Whether this replica leads",
            gauge(engine.is_some().into()),
        );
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
        if let Some(engine) = engine {
            registry.register(
                "writable_mounts",
                "Pods that can write to a model",
                self.writable_mounts.clone(),
            );
            registry.register(
                "skipped_items",
                "Malformed parts of messages, and subPaths that name nothing",
                engine.skipped_items.clone(),
            );
            let unknown: usize = engine
                .unknown_copies
                .all()
                .values()
                .map(|copies| copies.len())
                .sum();
            registry.register(
                "unknown_copies",
                "Copies that nodes serve, and that the control plane's state does not know",
                gauge(unknown as i64),
            );
            registry.register(
                "pod_wait_seconds",
                "From a pod's arrival on its node until its models were there",
                self.pod_waits.0.clone(),
            );
            self.compile_caches.register(&mut registry);
            register_namespaces(&mut registry, engine);
            register_models(&mut registry, engine);
            register_nodes(&mut registry, engine);
        }

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)
            .expect("writing to a String cannot fail");
        text
    }
}

fn register_models(registry: &mut Registry, engine: &Engine) {
    let snapshots = engine.models.snapshots().into_iter();
    let (compile_caches, models): (Vec<_>, Vec<_>) =
        snapshots.partition(|snapshot| snapshot.model.key.is_compile_cache());
    registry.register(
        "compile_caches",
        "Compile caches that exist",
        gauge(compile_caches.len() as i64),
    );
    let conditions = Labelled::<Gauge>::default();
    for condition in models.iter().flat_map(|model| &model.status.conditions) {
        if condition.is_true {
            let labels = vec![
                ("condition", condition.type_.clone()),
                ("reason", condition.reason.clone()),
            ];
            conditions.get_or_create(&labels).inc();
        }
    }
    registry.register("models", "Models that exist", gauge(models.len() as i64));
    registry.register(
        "model_conditions",
        "Models for which a condition is true",
        conditions,
    );
}

fn register_namespaces(registry: &mut Registry, engine: &Engine) {
    let nodes = engine.nodes.all();
    let mut sums = BTreeMap::<_, u64>::new();
    for replica in nodes.iter().flat_map(|(_, node)| node.replicas.all()) {
        *sums.entry(&replica.key.namespace).or_default() += replica.bytes_done;
    }
    let bytes = Labelled::<Gauge>::default();
    for (namespace, sum) in sums {
        bytes
            .get_or_create(&vec![("namespace", namespace.to_string())])
            .set(sum as i64);
    }
    registry.register(
        "namespace_bytes",
        "The size of a namespace's assigned and mounted copies on all nodes",
        bytes,
    );
}

fn register_nodes(registry: &mut Registry, engine: &Engine) {
    let counts = Labelled::<Gauge>::default();
    let silence = Labelled::<Gauge>::default();
    for (_, node) in engine.nodes.all() {
        if !node.membership.is_live {
            continue;
        }
        let group = ("group", node.membership.group.to_string());
        let connected = ("connected", node.silent_since.is_none().to_string());
        counts.get_or_create(&vec![group.clone(), connected]).inc();

        let seconds = node
            .silent_since
            .map_or(0, |since| since.elapsed().as_secs() as i64);
        let longest = silence.get_or_create(&vec![group]);
        longest.set(longest.get().max(seconds));
    }
    registry.register(
        "daemon_silence_seconds",
        "The longest that a live node has had no daemon",
        silence,
    );
    registry.register(
        "nodes",
        "Live nodes, by whether their daemon is connected",
        counts,
    );
}
