//! Receives reviews over HTTP, and passes each to the webhook that its path names.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    routing::post,
};
use kube::Client;
use modelcache_manifest::Result;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};

use super::{
    compile_cache, hub, inject,
    limits::{self, MAX_REVIEW_BYTES, TOTAL_WEIGHT},
    read_only,
    review::{self, Admission, Request, Review},
};
use crate::kubernetes::{certs::Certificates, names::WEBHOOK_PATH, settings::Settings};

#[derive(Clone, Copy)]
enum Webhook {
    Inject,
    ReadOnly,
    CompileCache,
    Hub,
}

struct Handler {
    client: Client,
    settings: Settings,
    certs: watch::Receiver<Option<Arc<Certificates>>>,
    /// Each review holds as many permits as its [weight](limits::weight) until it is answered.
    capacity: Semaphore,
}

pub fn routes(
    client: Client,
    settings: Settings,
    certs: watch::Receiver<Option<Arc<Certificates>>>,
) -> Router {
    let handler = Arc::new(Handler {
        client,
        settings,
        certs,
        capacity: Semaphore::new(TOTAL_WEIGHT as usize),
    });
    let serve = |webhook: Webhook| {
        post(
            async move |State(handler): State<Arc<Handler>>, body: Bytes| {
                handler.review(&body, webhook).await
            },
        )
    };

    Router::new()
        .route(WEBHOOK_PATH, serve(Webhook::Inject))
        // Release 0.1.0 gave the API server a longer path.
        .route(&format!("{WEBHOOK_PATH}/{{any}}"), serve(Webhook::Inject))
        .route("/read-only", serve(Webhook::ReadOnly))
        .route("/compile-cache", serve(Webhook::CompileCache))
        .route("/hub", serve(Webhook::Hub))
        .layer(DefaultBodyLimit::max(MAX_REVIEW_BYTES))
        .with_state(handler)
}

impl Handler {
    async fn review(
        &self,
        body: &[u8],
        webhook: Webhook,
    ) -> Result<Json<Value>, (StatusCode, String)> {
        let weight =
            limits::weight(body).map_err(|error| (StatusCode::PAYLOAD_TOO_LARGE, error.message))?;
        let _permits = self.capacity.acquire_many(weight).await;

        let Review { request } = serde_json::from_slice(body).map_err(|error| {
            let message = format!("this is no review: {error}");
            (StatusCode::BAD_REQUEST, message)
        })?;
        let outcome = self.admit(&request, webhook).await;
        Ok(Json(review::response(&request.uid, outcome)))
    }

    async fn admit(&self, request: &Request, webhook: Webhook) -> Result<Admission> {
        if request.namespace.as_str() == self.settings.init_namespace {
            return Ok(Admission::default());
        }

        match webhook {
            Webhook::Inject => inject::admit(&self.client, &self.settings, request).await,
            Webhook::ReadOnly => Ok(read_only::admit(&self.client, request).await),
            Webhook::Hub => Ok(hub::admit(&self.settings, request)),
            Webhook::CompileCache => {
                let certs = self.certs.borrow().clone();
                let ca = certs.as_ref().map_or("", |certs| &certs.bundle);
                Ok(compile_cache::admit(&self.client, &self.settings, ca, request).await)
            }
        }
    }
}
