//! The node's metrics. Their names are public, and no label names a model.

use std::time::Duration;

use modelcache_manifest::{Capacity, Reason, ReplicaReport};
use modelcache_proto::v1::LookupResponse;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

type By<M> = Family<[(&'static str, String); 1], M>;

pub struct Metrics {
    pub origin_bytes: Counter,
    pub peer_bytes: Counter,
    pub sent_bytes: Counter,
    pub wrong_pieces: Counter,
    pub origin_fallbacks: Counter,
    pub collected_folders: Counter,
    pub evictions: Counter,
    pub evicted_bytes: Counter,
    pub scrubbed_bytes: Counter,
    pub skipped_items: Counter,
    hits: Counter,
    misses: By<Counter>,
    failures: By<Counter>,
    failed_checks: By<Counter>,
    time_to_ready: By<Histogram>,
    space: By<Gauge>,
    copies: By<Gauge>,
    connected: Gauge,
    on_root_disk: Gauge,
    registry: Registry,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("modelcache");
        let time_to_ready: By<Histogram> =
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(1.0, 2.0, 15)));
        registry.register("time_to_ready_seconds", "From lacking a revision to having it", time_to_ready.clone());
        let it = &mut registry;
        let received: By<Counter> = add(it, "received_bytes", "Bytes of files that this node has received");
        let [origin_bytes, peer_bytes] =
            ["origin", "peer"].map(|source| received.get_or_create(&[("source", source.into())]).clone());
        let failed_checks: By<Counter> = add(it, "failed_checks", "Files that were found missing, changed or wrong");
        // An alert cannot see a series rise from nothing.
        for found_by in ["download", "inspection", "lookup", "peer", "scrub"] {
            let _ = failed_checks.get_or_create(&[("found_by", found_by.into())]);
        }
        Self {
            origin_bytes,
            peer_bytes,
            failed_checks,
            time_to_ready,
            sent_bytes: add(it, "peer_sent_bytes", "Bytes of files that this node has sent to peers"),
            wrong_pieces: add(it, "peer_wrong_pieces", "Times that a peer's bytes failed their check"),
            origin_fallbacks: add(it, "origin_fallbacks", "Downloads that read the origin for want of a usable peer"),
            collected_folders: add(it, "collected_staging_folders", "Folders of writers that no Job had any more"),
            evictions: add(it, "evictions", "Revisions that were removed from the disk"),
            evicted_bytes: add(it, "evicted_bytes", "Bytes that were removed from the disk"),
            scrubbed_bytes: add(it, "scrubbed_bytes", "Bytes that were read again to check them"),
            skipped_items: add(it, "skipped_items", "Malformed parts of messages from the other half"),
            hits: add(it, "hits", "Lookups that were hits"),
            misses: add(it, "misses", "Lookups that were misses"),
            failures: add(it, "fetch_failures", "Attempts to get a revision that failed"),
            space: add(it, "space_bytes", "The cache's size, content, room, and excess over its budget"),
            copies: add(it, "copies", "Revisions that this node holds or should hold"),
            connected: add(it, "connected", "Whether the daemon is connected to the control plane"),
            on_root_disk: add(it, "on_root_disk", "Whether the cache shares the system's disk"),
            registry,
        }
    }
}

impl Metrics {
    pub fn count_lookup(&self, answer: &LookupResponse) {
        if answer.hit {
            self.hits.inc()
        } else {
            self.misses.get_or_create(&[("reason", answer.reason.clone())]).inc()
        };
    }

    pub fn count_failure(&self, reason: Reason) {
        self.failures.get_or_create(&[("reason", reason.to_string())]).inc();
    }

    pub fn count_failed_check(&self, found_by: &'static str) {
        self.failed_checks.get_or_create(&[("found_by", found_by.into())]).inc();
    }

    pub fn observe_arrival(&self, was_awaited: bool, took: Duration) {
        self.time_to_ready.get_or_create(&[("awaited", was_awaited.to_string())]).observe(took.as_secs_f64());
    }

    pub fn observe(&self, (capacity, excess): (Capacity, u64), copies: &[ReplicaReport], is_connected: bool) {
        let Capacity { total_bytes, free_bytes, cached_bytes, is_on_root_disk } = capacity;
        for (kind, bytes) in
            [("total", total_bytes), ("cached", cached_bytes), ("free", free_bytes), ("excess", excess)]
        {
            self.space.get_or_create(&[("kind", kind.into())]).set(bytes as i64);
        }
        for state in ["Queued", "Fetching", "Ready", "Failed"] {
            let count = copies.iter().filter(|copy| copy.state.as_str() == state).count();
            self.copies.get_or_create(&[("state", state.into())]).set(count as i64);
        }
        self.connected.set(is_connected.into());
        self.on_root_disk.set(is_on_root_disk.into());
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("writing to a String cannot fail");
        text
    }
}
