//! The pods and the CompileCaches, as the controller last planned them. The advisor reads this,
//! since only the leader's loop may look at the cluster's state.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use kube::ResourceExt;
use modelcache_manifest::{PinId, Reason, Result};

use super::{key::Located, pod::CompilePod};
use crate::{
    engine::{feed::Feed, models::Models},
    kubernetes::crds::compile_cache::CompileCache,
};

#[derive(Default)]
pub struct Table {
    pub pods: ByNamespace<KeyedPod>,
    pub caches: ByNamespace<CompileCache>,
    /// The UIDs of the pods that have been put in.
    pub changed_pods: Feed<String>,
}

pub struct KeyedPod {
    pub pod: Arc<CompilePod>,
    pub located: Result<Located>,
    /// The name of the CompileCache for the key, once that is complete.
    pub name: Option<String>,
}

/// A CompileCache, with what the engine knows of it.
pub struct Stored {
    pub cache: Arc<CompileCache>,
    /// It is `None` until a pod has uploaded one.
    pub archive: Option<Archive>,
}

#[derive(Clone, Copy)]
pub struct Archive {
    pub pin: PinId,
    pub bytes: u64,
    /// No node has it any more.
    pub is_lost: bool,
}

pub struct ByNamespace<T>(Mutex<HashMap<String, BTreeMap<String, Arc<T>>>>);

impl KeyedPod {
    pub fn new(pod: Arc<CompilePod>, located: Result<Located>) -> Self {
        let name = located.as_ref().ok().and_then(|located| located.key.name());
        Self { pod, located, name }
    }

    /// The CompileCache that the pod looked for at its start, or else the one for its key now.
    pub fn cache_name(&self) -> Option<&str> {
        let reported = self.pod.report().map(|report| report.name.as_str());
        let reported = reported.filter(|name| !name.is_empty());
        reported.or(self.name.as_deref())
    }
}

impl Stored {
    pub fn of(cache: Arc<CompileCache>, models: &Models) -> Self {
        let snapshot = cache.model_key().and_then(|key| models.snapshot(&key));
        let snapshot = snapshot.filter(|it| Some(&it.model.uid) == cache.metadata.uid.as_ref());
        let archive = snapshot.and_then(|snapshot| {
            let revision = snapshot.status.rollout.target()?;
            let stalled = snapshot.status.true_condition("Stalled");
            Some(Archive {
                pin: revision.pin,
                bytes: revision.bytes,
                is_lost: stalled.is_some_and(|it| it.reason == Reason::UploadLost.as_str()),
            })
        });
        Self { cache, archive }
    }

    /// Whether the pod started with this very archive, or tried to. A pod writes its own report, so
    /// that counts only within its ServiceAccount.
    pub fn was_sent_to(&self, pod: &CompilePod) -> bool {
        let uid = pod.report().map(|report| report.uid.clone());
        uid == self.cache.uid()
            && pod.partial_key.service_account == self.cache.spec.key.service_account
    }
}

impl<T> Default for ByNamespace<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> ByNamespace<T> {
    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<T>> {
        self.0.lock().unwrap().get(namespace)?.get(name).cloned()
    }

    pub fn all_in(&self, namespace: &str) -> Vec<Arc<T>> {
        let by_namespace = self.0.lock().unwrap();
        let items = by_namespace.get(namespace).into_iter();
        items.flat_map(BTreeMap::values).cloned().collect()
    }

    /// Adds, replaces or removes an item, and returns the previous one.
    pub fn set(&self, namespace: &str, name: &str, item: Option<Arc<T>>) -> Option<Arc<T>> {
        let mut by_namespace = self.0.lock().unwrap();
        let items = by_namespace.entry(namespace.into()).or_default();
        let previous = match item {
            Some(item) => items.insert(name.into(), item),
            None => items.remove(name),
        };
        if items.is_empty() {
            by_namespace.remove(namespace);
        }
        previous
    }
}
