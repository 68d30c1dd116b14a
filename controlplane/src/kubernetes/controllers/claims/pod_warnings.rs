//! Gives each pod whose mount is wrong one event, and one line in the log.

use std::collections::{BTreeSet, HashMap};

use futures::FutureExt;
use kube::{Client, Resource, ResourceExt, runtime::events::EventType};
use modelcache_manifest::{Reason, quoted};
use prometheus_client::metrics::{counter::Counter, gauge::Gauge};

use super::read_only;
use crate::kubernetes::{
    cluster::{slim_pod::SlimPod, state::ClusterState, usage},
    controllers::{Work, model::collection},
    events,
};

const UNKNOWN_SUB_PATH: &str = "UnknownSubPath";

pub struct PodWarnings {
    client: Client,
    writable_mounts: Gauge,
    skipped_items: Counter,
    /// The pods that have warnings now, by their `<namespace>/<name>`.
    warned: HashMap<String, Warned>,
}

#[derive(Default)]
struct Warned {
    uid: Option<String>,
    reasons: BTreeSet<&'static str>,
}

struct Warning {
    reason: &'static str,
    message: String,
}

impl Warned {
    fn is_writable(&self) -> bool {
        self.reasons.contains(Reason::WritableMount.as_str())
    }
}

impl PodWarnings {
    pub fn new(client: Client, writable_mounts: Gauge, skipped_items: Counter) -> Self {
        Self {
            client,
            writable_mounts,
            skipped_items,
            warned: HashMap::new(),
        }
    }

    pub fn plan(&mut self, namespace: &str, name: &str, cluster: &ClusterState) -> Work {
        let id = format!("{namespace}/{name}");
        let before = self.warned.remove(&id).unwrap_or_default();
        let mut now = Warned::default();
        let mut work = Work::default();
        if let Some(pod) = cluster.model_pods.get(namespace, name) {
            now.uid = pod.uid();
            for warning in warnings_about(pod, cluster) {
                now.reasons.insert(warning.reason);
                if before.uid != now.uid || !before.reasons.contains(warning.reason) {
                    work.calls.push(self.publish(pod, warning).boxed());
                }
            }
        }
        self.writable_mounts
            .inc_by(i64::from(now.is_writable()) - i64::from(before.is_writable()));
        if !now.reasons.is_empty() {
            self.warned.insert(id, now);
        }
        work
    }

    fn publish(&self, pod: &SlimPod, warning: Warning) -> impl Future<Output = ()> + use<> {
        let Warning { reason, message } = warning;
        tracing::warn!(pod = %pod.id(), %reason, "{message}");
        if reason == UNKNOWN_SUB_PATH {
            self.skipped_items.inc();
        }
        let event = events::event(EventType::Warning, reason, &message);
        let client = self.client.clone();
        let pod = pod.object_ref(&());
        async move { events::publish(&client, &pod, &[event]).await }
    }
}

fn warnings_about(pod: &SlimPod, cluster: &ClusterState) -> Vec<Warning> {
    let mut warnings = Vec::new();
    if !read_only::writable_model_claims(pod, cluster).is_empty() {
        warnings.push(Warning {
            reason: Reason::WritableMount.as_str(),
            message:
                "it can change a model's files; delete it, and set readOnly: true on its claim"
                    .into(),
        });
    }
    if let Some((key, name)) = usage::unknown_sub_path(pod, cluster) {
        let fault = match collection::of_key(&key, cluster) {
            Some(_) => "is emptied after the member changes; mount the collection with no subPath",
            None => "is no revision; write current, a revision or a commit",
        };
        warnings.push(Warning {
            reason: UNKNOWN_SUB_PATH,
            message: format!("its subPath {} {fault}", quoted(name)),
        });
    }
    warnings
}
