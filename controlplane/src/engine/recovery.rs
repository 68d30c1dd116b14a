//! Finds a pin or a seal again that the storage has lost: at the origin, or on a node.
//!
//! A revision's name is the hash of its pin, and the rollout has the hash of its seal. So whatever
//! is found can be checked.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Origin, Pin, PinId, Seal, Source};
use modelcache_origin::Origins;
use modelcache_proto::fleet::{RevisionRef, errand::Task, finish_errand_request::Outcome};

use super::{admin_ops::AdminOps, entry::ModelEntry, manifests::serialize, nodes::Nodes};
use crate::{
    model::Model,
    storage::{Manifest, Storage},
};

const NODES_ASKED: usize = 3;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub struct FailedSearch {
    at: Instant,
    pause: Duration,
}

pub struct Recovery {
    pub storage: Arc<dyn Storage>,
    pub origins: Origins,
    pub nodes: Arc<Nodes>,
    pub admin_ops: Arc<AdminOps>,
}

/// Whether `content` is that very manifest.
pub fn is_right(entry: &ModelEntry, manifest: Manifest, content: &[u8]) -> bool {
    match manifest {
        Manifest::Pin(id) => serde_json::from_slice::<Pin>(content).is_ok_and(|pin| pin.id() == id),
        Manifest::Seal(pin) => serde_json::from_slice::<Seal>(content)
            .is_ok_and(|seal| entry.committed_seal(pin).is_none_or(|id| id == seal.id())),
    }
}

impl Recovery {
    /// After a search in vain, it does not search for a while, since every node may ask.
    pub async fn find(&self, entry: &ModelEntry, manifest: Manifest) -> Option<Vec<u8>> {
        let last_failure = entry
            .failed_searches
            .lock()
            .unwrap()
            .get(&manifest)
            .copied();
        if last_failure.is_some_and(|failure| failure.at.elapsed() < failure.pause) {
            return None;
        }
        let found = self.search(entry, manifest).await;

        let mut failures = entry.failed_searches.lock().unwrap();
        if found.is_some() {
            failures.remove(&manifest);
        } else {
            let pause = last_failure.map_or(FIRST_PAUSE, |last| MAX_PAUSE.min(2 * last.pause));
            let at = Instant::now();
            failures.insert(manifest, FailedSearch { at, pause });
        }
        found
    }

    async fn search(&self, entry: &ModelEntry, manifest: Manifest) -> Option<Vec<u8>> {
        match manifest {
            Manifest::Pin(id) => {
                if let Some(pin) = self.resolve_again(entry, id).await {
                    return Some(serialize(&pin));
                }
                let pin = serde_json::from_slice(&self.ask_nodes(entry, manifest).await?).ok()?;
                Some(serialize(&with_secret(pin, &entry.snapshot().model)?))
            }
            Manifest::Seal(pin) => {
                entry.committed_seal(pin)?;
                self.ask_nodes(entry, manifest).await
            }
        }
    }

    /// Resolves the revision's recorded commit. Returns `None` unless that gives the very same pin.
    async fn resolve_again(&self, entry: &ModelEntry, id: PinId) -> Option<Pin> {
        let snapshot = entry.snapshot();
        let model = &snapshot.model;
        if model.spec.writer.is_some() || snapshot.status.rollout.revision(id)?.is_uploaded {
            return None;
        }
        let mut request = snapshot.status.rollout.revision(id)?.request().ok()?;
        if matches!(request.source, Source::Http(_)) {
            // Only the spec has a URL's secrets.
            request.source = model.spec.request().ok()?.source;
        }
        let credentials = self.storage.credentials(model).await.ok()?;
        let resolved = self.origins.resolve(&request, &credentials).await.ok()?;
        Some(resolved.pin).filter(|pin| pin.id() == id)
    }

    async fn ask_nodes(&self, entry: &ModelEntry, manifest: Manifest) -> Option<Vec<u8>> {
        let snapshot = entry.snapshot();
        let key = &snapshot.model.key;
        let mut holders = self.nodes.members(key, &snapshot.placement);
        holders.retain(|member| member.is_connected && member.has(manifest.pin()));
        fastrand::shuffle(&mut holders);

        for holder in holders.iter().take(NODES_ASKED) {
            let revision = RevisionRef::new(key, manifest.pin());
            let task = match manifest {
                Manifest::Pin(_) => Task::SendPin(revision),
                Manifest::Seal(_) => Task::SendSeal(revision),
            };
            let answer =
                tokio::time::timeout(ANSWER_TIMEOUT, self.admin_ops.run(&holder.name, task));
            if let Ok(Ok(Outcome::Manifest(content))) = answer.await
                && is_right(entry, manifest, &content)
            {
                return Some(content);
            }
        }
        None
    }
}

/// A node has a URL's pin without the password and the query, which only the spec has.
fn with_secret(pin: Pin, model: &Model) -> Option<Pin> {
    if !matches!(pin.origin(), Origin::RedactedHttp { .. }) {
        return Some(pin);
    }
    pin.with_secret_url(&model.spec.request().ok()?.source.expose())
}
