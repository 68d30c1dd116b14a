//! Records the events of compile caches. An object gets at most one for each reason, also across
//! leaders, and only that one is logged and counted.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{Client, runtime::events::Event};
use tokio::sync::Semaphore;

use crate::kubernetes::events;

/// A new leader tries the events of all pods that have lately started.
const EVENTS_AT_ONCE: usize = 4;

#[derive(Clone)]
pub struct Recorder {
    client: Client,
    slots: Arc<Semaphore>,
}

impl Recorder {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            slots: Arc::new(Semaphore::new(EVENTS_AT_ONCE)),
        }
    }

    /// It returns at once. `count` is called later, if the event was new.
    pub fn record(
        &self,
        object: ObjectReference,
        event: Event,
        count: impl FnOnce() + Send + 'static,
    ) {
        let Self { client, slots } = self.clone();
        tokio::spawn(async move {
            let _slot = slots.acquire().await;
            let namespace = object.namespace.clone().unwrap_or_default();
            let name = object.name.clone().unwrap_or_default();
            let reason = event.reason.clone();
            let note = event.note.clone().unwrap_or_default();
            if events::publish_once(client, object, event, reason.clone()).await {
                // A pod may have written the note.
                let note = note.replace(char::is_control, " ");
                tracing::info!(%reason, "{namespace}/{name}: {note}");
                count();
            }
        });
    }
}
