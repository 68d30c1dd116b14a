//! The node's metrics. Their names are public, and no label names a model.

use std::time::Duration;

use modelcache_manifest::{Capacity, Reason, ReplicaReport};
use modelcache_proto::v1::LookupResponse;
use modelcache_transfer::Counters;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use crate::hub::metrics::HubMetrics;

/// A metric with one label.
pub type Labelled<M> = Family<[(&'static str, String); 1], M>;

pub struct Metrics {
    pub transfer: Counters,
    pub hub: HubMetrics,
    pub collected_folders: Counter,
    pub evictions: Counter,
    pub evicted_bytes: Counter,
    pub read_errors: Counter,
    pub scrubbed_bytes: Counter,
    pub skipped_items: Counter,
    hits: Counter,
    misses: Labelled<Counter>,
    failures: Labelled<Counter>,
    failed_checks: Labelled<Counter>,
    mended: Labelled<Counter>,
    time_to_ready: Labelled<Histogram>,
    space: Labelled<Gauge>,
    replicas: Labelled<Gauge>,
    connected: Gauge,
    on_root_disk: Gauge,
    registry: Registry,
}

/// The values of the gauges, measured for one scrape.
pub struct Gauges {
    pub capacity: Capacity,
    pub excess_bytes: u64,
    pub replicas: Vec<ReplicaReport>,
    pub is_connected: bool,
}

pub fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

pub fn series(family: &Labelled<Counter>, label: &'static str, value: &str) -> Counter {
    family.get_or_create(&[(label, value.into())]).clone()
}

impl Default for Metrics {
    fn default() -> Self {
        let mut owned_registry = Registry::with_prefix("modelcache");
        let registry = &mut owned_registry;

        let time_to_ready: Labelled<Histogram> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(1.0, 2.0, 15)));
        registry.register(
            "time_to_ready_seconds",
            "From lacking a revision to having it",
            time_to_ready.clone(),
        );

        let received = register(
            registry,
            "received_bytes",
            "Bytes of files that this node has received",
        );
        let failed_checks = register(
            registry,
            "failed_checks",
            "Files that were found missing, changed or wrong",
        );
        // Each series starts at zero, since an alert cannot see one rise from nothing.
        for found_by in [
            "hub client",
            "inspection",
            "lookup",
            "peer",
            "reuse",
            "scrub",
        ] {
            series(&failed_checks, "found_by", found_by);
        }

        let mended = register(
            registry,
            "mended",
            "Kinds of files and links that a copy had lost, and got back",
        );
        for what in ["blob", "link", "piece table", "provenance", "record"] {
            series(&mended, "what", what);
        }

        let transfer = Counters {
            origin_bytes: series(&received, "source", "origin"),
            peer_bytes: series(&received, "source", "peer"),
            wrong_files: series(&failed_checks, "found_by", "download"),
            sent_bytes: register(
                registry,
                "peer_sent_bytes",
                "Bytes of files that this node has sent to peers",
            ),
            wrong_pieces: register(
                registry,
                "peer_wrong_pieces",
                "Times that a peer's bytes failed their check",
            ),
            origin_fallbacks: register(
                registry,
                "origin_fallbacks",
                "Downloads that read the origin for want of a usable peer",
            ),
        };
        Self {
            transfer,
            hub: HubMetrics::register(registry),
            failed_checks,
            mended,
            time_to_ready,
            read_errors: register(
                registry,
                "read_errors",
                "Times that a file could not be read to check it",
            ),
            collected_folders: register(
                registry,
                "collected_staging_folders",
                "Folders of writers that no Job had any more",
            ),
            evictions: register(
                registry,
                "evictions",
                "Revisions that were removed from the disk",
            ),
            evicted_bytes: register(
                registry,
                "evicted_bytes",
                "Bytes that were removed from the disk",
            ),
            scrubbed_bytes: register(
                registry,
                "scrubbed_bytes",
                "Bytes that were read again to check them",
            ),
            skipped_items: register(
                registry,
                "skipped_items",
                "Malformed parts of messages from the other half",
            ),
            hits: register(registry, "hits", "Lookups that were hits"),
            misses: register(registry, "misses", "Lookups that were misses"),
            failures: register(
                registry,
                "fetch_failures",
                "Attempts to get a revision that failed",
            ),
            space: register(
                registry,
                "space_bytes",
                "The cache's size, content, room, and excess over its budget",
            ),
            replicas: register(
                registry,
                "copies",
                "Revisions that this node holds or should hold",
            ),
            connected: register(
                registry,
                "connected",
                "Whether the daemon is connected to the control plane",
            ),
            on_root_disk: register(
                registry,
                "on_root_disk",
                "Whether the cache shares the system's disk",
            ),
            registry: owned_registry,
        }
    }
}

impl Metrics {
    pub fn count_lookup(&self, answer: &LookupResponse) {
        if answer.hit {
            self.hits.inc();
        } else {
            self.misses
                .get_or_create(&[("reason", answer.reason.clone())])
                .inc();
        }
    }

    pub fn count_failure(&self, reason: Reason) {
        series(&self.failures, "reason", reason.as_str()).inc();
    }

    pub fn count_mended(&self, what: &'static str) {
        series(&self.mended, "what", what).inc();
    }

    pub fn count_failed_check(&self, found_by: &'static str) {
        series(&self.failed_checks, "found_by", found_by).inc();
    }

    pub fn observe_time_to_ready(&self, was_awaited: bool, time: Duration) {
        self.time_to_ready
            .get_or_create(&[("awaited", was_awaited.to_string())])
            .observe(time.as_secs_f64());
    }

    /// Sets the gauges, and returns all metrics in the text format.
    pub fn encode(&self, gauges: &Gauges) -> String {
        let capacity = gauges.capacity;
        let space = [
            ("total", capacity.total_bytes),
            ("cached", capacity.cached_bytes),
            ("free", capacity.free_bytes),
            ("excess", gauges.excess_bytes),
        ];
        for (kind, bytes) in space {
            self.space
                .get_or_create(&[("kind", kind.into())])
                .set(bytes as i64);
        }
        for state in ["Queued", "Fetching", "Ready", "Failed"] {
            let count = gauges
                .replicas
                .iter()
                .filter(|replica| replica.state.as_str() == state)
                .count();
            self.replicas
                .get_or_create(&[("state", state.into())])
                .set(count as i64);
        }
        self.connected.set(gauges.is_connected.into());
        self.on_root_disk.set(capacity.is_on_root_disk.into());

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("writing to a String cannot fail");
        text
    }
}
