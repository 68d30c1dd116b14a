//! Serves `WatchModels`. A watcher shares the engine's snapshots, and renders one only to send it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex},
};

use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use modelcache_manifest::{ModelKey, Name};
use modelcache_proto::v1;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{admin::matches_filter, render};
use crate::engine::{Engine, entry::ModelSnapshot};

/// The most watches of all the models of one namespace, and of all namespaces. A watch of one model
/// does not count.
const MAX_BROAD_WATCHES: usize = 256;

pub type ModelEvents = BoxStream<'static, Result<v1::WatchModelsResponse, Status>>;
type EventSender = mpsc::Sender<Result<Box<v1::WatchModelsResponse>, Status>>;

#[derive(Default)]
pub struct Watchers {
    /// Each broad watch holds a clone of its namespace's counter. `None` means all namespaces.
    broad: Mutex<HashMap<Option<Name>, Arc<()>>>,
}

impl Watchers {
    pub fn watch(
        &self,
        engine: Arc<Engine>,
        namespace: Option<Name>,
        name: Option<Name>,
    ) -> Result<ModelEvents, Status> {
        let counted = match name {
            Some(_) => None,
            None => Some(self.count_broad_watch(namespace.clone())?),
        };
        let is_watched = move |key: &ModelKey| {
            !key.is_compile_cache()
                && matches_filter(&namespace, &key.namespace)
                && matches_filter(&name, &key.name)
        };
        // The events are boxed, since a channel allocates room for 32 of them.
        let (events, stream) = mpsc::channel(1);
        tokio::spawn(async move {
            let _counted = counted;
            tokio::select! {
                _ = send_events(&engine, is_watched, &events) => {}
                () = events.closed() => {}
                () = engine.shutdown.cancelled() => {
                    let message = "the control plane is shutting down; watch again";
                    let _ = events.try_send(Err(Status::unavailable(message)));
                }
            }
        });
        Ok(ReceiverStream::new(stream).map_ok(|event| *event).boxed())
    }

    fn count_broad_watch(&self, namespace: Option<Name>) -> Result<Arc<()>, Status> {
        let mut broad = self.broad.lock().unwrap();
        broad.retain(|_, counter| Arc::strong_count(counter) > 1);
        let counter = broad.entry(namespace).or_default();
        if Arc::strong_count(counter) > MAX_BROAD_WATCHES {
            return Err(Status::resource_exhausted(format!(
                "{MAX_BROAD_WATCHES} watches of these models are open, which is the limit; close \
                 one, or watch a model by its name"
            )));
        }
        Ok(counter.clone())
    }
}

/// Sends an event for each watched model that exists, and then one for each change. Returns `None`
/// when the watcher has gone.
async fn send_events(
    engine: &Engine,
    is_watched: impl Fn(&ModelKey) -> bool + Clone + Send + Sync + 'static,
    events: &EventSender,
) -> Option<()> {
    let changes = engine.models.changed.subscribe(is_watched.clone());
    let existing = engine.models.snapshots().into_iter();
    let mut changed: BTreeSet<_> = existing
        .map(|snapshot| snapshot.model.key.clone())
        .filter(is_watched)
        .collect();
    let mut sent = BTreeMap::<ModelKey, Arc<ModelSnapshot>>::new();
    loop {
        for key in changed {
            // The slot is awaited first, so that a slow watcher holds no rendered event.
            let slot = events.reserve().await.ok()?;
            let current = engine.models.snapshot(&key);
            let previous = match &current {
                Some(current) => sent.insert(key, current.clone()),
                None => sent.remove(&key),
            };
            if let Some(event) = event_for(previous.as_deref(), current.as_deref()) {
                slot.send(Ok(Box::new(event)));
            }
        }
        changed = changes.next().await;
    }
}

fn event_for(
    previous: Option<&ModelSnapshot>,
    current: Option<&ModelSnapshot>,
) -> Option<v1::WatchModelsResponse> {
    let (event_type, model) = match (previous.map(render::model), current.map(render::model)) {
        (None, Some(current)) => ("Added", current),
        (Some(previous), Some(current)) if previous != current => ("Modified", current),
        (Some(previous), None) => ("Deleted", previous),
        _ => return None,
    };
    Some(v1::WatchModelsResponse {
        r#type: event_type.into(),
        model: Some(model),
    })
}
