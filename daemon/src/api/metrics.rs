//! `/metrics`, which measures the gauges at each scrape.

use std::sync::Arc;

use axum::{Router, routing::get};
use modelcache_transport::metrics_page;

use crate::{
    cache::Cache, control::status::ControlStatus, metrics::Gauges, replicas::set::Replicas,
};

pub fn routes(cache: Cache, replicas: Arc<Replicas>, status: Arc<ControlStatus>) -> Router {
    let scrape = async move || {
        let gauges = Gauges {
            capacity: cache
                .with_store(|store| store.space().capacity())
                .await
                .unwrap_or_default(),
            excess_bytes: cache
                .with_store(|store| store.space().excess())
                .await
                .map_or(0, |excess| excess.bytes),
            replicas: replicas.view().reports(),
            is_connected: status.is_connected(),
        };
        metrics_page(cache.metrics.encode(&gauges))
    };
    Router::new().route("/metrics", get(scrape))
}
