//! The Hub endpoint's metrics. Their names are public, and no label names a repository or a caller.

use axum::http::StatusCode;
use prometheus_client::{
    metrics::{counter::Counter, gauge::Gauge},
    registry::Registry,
};

use crate::metrics::{Labelled, register, series};

#[derive(Clone)]
pub struct HubMetrics {
    requests: Labelled<Counter>,
    pub files_from_disk: Counter,
    pub files_from_downloads: Counter,
    pub files_passed_through: Counter,
    pub sent_bytes: Counter,
    pub stale_answers: Counter,
    pub cached_bytes: Gauge,
    pub limit_bytes: Gauge,
}

impl HubMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let requests = register(registry, "hub_requests", "Requests to the Hub endpoint");
        for result in ["ok", "refused", "limited", "failed"] {
            series(&requests, "result", result);
        }
        let files = register(
            registry,
            "hub_files",
            "Files and ranges that the Hub endpoint has begun to send",
        );
        let space: Labelled<Gauge> = register(
            registry,
            "hub_space_bytes",
            "What the Hub endpoint's files take, and may take",
        );
        let gauge = |kind: &str| space.get_or_create(&[("kind", kind.into())]).clone();
        Self {
            requests,
            files_from_disk: series(&files, "source", "disk"),
            files_from_downloads: series(&files, "source", "download"),
            files_passed_through: series(&files, "source", "passthrough"),
            sent_bytes: register(
                registry,
                "hub_sent_bytes",
                "Bytes that the Hub endpoint has sent to clients",
            ),
            stale_answers: register(
                registry,
                "hub_stale_answers",
                "Old answers that were used since the Hub gave no new one",
            ),
            cached_bytes: gauge("cached"),
            limit_bytes: gauge("limit"),
        }
    }

    pub fn count_request(&self, status: StatusCode) {
        let result = match status.as_u16() {
            ..400 => "ok",
            429 => "limited",
            // It is the status of a route that the endpoint does not serve.
            400..=499 | 501 => "refused",
            _ => "failed",
        };
        series(&self.requests, "result", result).inc();
    }
}
