//! The node's counters, as Prometheus reads them. Their names are public.

use prometheus_client::{
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

pub struct Metrics {
    pub origin_bytes: Counter,
    pub peer_bytes: Counter,
    pub sent_bytes: Counter,
    pub wrong_pieces: Counter,
    pub origin_fallbacks: Counter,
    pub collected_folders: Counter,
    registry: Registry,
}

impl Default for Metrics {
    fn default() -> Self {
        let mut registry = Registry::with_prefix("modelcache");
        let received = Family::<[(&str, &str); 1], Counter>::default();
        let [origin_bytes, peer_bytes] =
            ["origin", "peer"].map(|source| received.get_or_create(&[("source", source)]).clone());
        registry.register("received_bytes", "Bytes of files that this node has received", received);
        let mut counter = |name, help| {
            let counter = Counter::default();
            registry.register(name, help, counter.clone());
            counter
        };
        Self {
            origin_bytes,
            peer_bytes,
            sent_bytes: counter("peer_sent_bytes", "Bytes of files that this node has sent to peers"),
            wrong_pieces: counter("peer_wrong_pieces", "Times that a peer's bytes failed their check"),
            origin_fallbacks: counter("origin_fallbacks", "Downloads that read the origin for want of a usable peer"),
            collected_folders: counter("collected_staging_folders", "Folders of writers that no Job had any more"),
            registry,
        }
    }
}

impl Metrics {
    pub fn text(&self) -> String {
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry).expect("writing to a String cannot fail");
        text
    }
}
