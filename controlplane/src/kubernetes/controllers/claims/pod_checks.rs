//! Checks a namespace's pods before it gets claims, and warns pods whose mounts are wrong.

use std::collections::{BTreeSet, HashSet};

use futures::{StreamExt, future::join_all, stream};
use kube::{
    Client, Resource, ResourceExt,
    runtime::events::{Event, EventType},
};
use modelcache_manifest::{Reason, quoted};
use prometheus_client::metrics::{counter::Counter, gauge::Gauge};

use super::read_only::{self, Scope};
use crate::kubernetes::{
    cluster::{pods, slim_pod::SlimPod, snapshot::Snapshot, view::ClusterView},
    events,
};

const NAMESPACES_AT_ONCE: usize = 8;
/// These two limit how long a pass takes. The rest follows in the next one.
const NAMESPACES_PER_PASS: usize = 64;
const WARNINGS_PER_PASS: usize = 16;
const UNKNOWN_SUB_PATH: &str = "UnknownSubPath";

pub struct PodChecks {
    client: Client,
    writable_mounts: Gauge,
    skipped_items: Counter,
    checked: HashSet<Scope>,
    warned: HashSet<WarningId>,
}

/// A pod's uid, and the reason of a warning.
type WarningId = (String, &'static str);

struct PodWarning<'a> {
    pod: &'a SlimPod,
    reason: &'static str,
    message: String,
}

impl PodWarning<'_> {
    fn id(&self) -> WarningId {
        (self.pod.uid().unwrap_or_default(), self.reason)
    }
}

impl PodChecks {
    pub fn new(client: Client, writable_mounts: Gauge, skipped_items: Counter) -> Self {
        Self {
            client,
            writable_mounts,
            skipped_items,
            checked: HashSet::new(),
            warned: HashSet::new(),
        }
    }

    /// The scopes in which the watch is known to have every pod that could write to a claim.
    pub fn checked(&self) -> &HashSet<Scope> {
        &self.checked
    }

    /// Call this for each snapshot, before any plan. Pods may get past the admission policy while
    /// their group is not listed.
    pub fn forget_unlisted(&mut self, cluster: &Snapshot) {
        let listed = read_only::listed_groups(cluster);
        self.checked
            .retain(|scope| listed.contains(scope.group.as_str()));
    }

    /// Lists the pods of each scope whose group the policy knows, and compares them with those of
    /// the watch. Returns whether any scope has passed.
    pub async fn check(&mut self, mut scopes: BTreeSet<Scope>, cluster: &Snapshot) -> bool {
        let listed = read_only::listed_groups(cluster);
        scopes.retain(|scope| listed.contains(scope.group.as_str()));
        let namespaces: BTreeSet<_> = scopes.iter().map(|scope| scope.namespace.clone()).collect();
        let client = self.client.clone();
        let requests = stream::iter(namespaces)
            .take(NAMESPACES_PER_PASS)
            .map(move |namespace| {
                let client = client.clone();
                async move { (pods::in_namespace(&client, &namespace).await, namespace) }
            });
        let listings: Vec<_> = requests
            .buffer_unordered(NAMESPACES_AT_ONCE)
            .collect()
            .await;

        let checked_before = self.checked.len();
        for (listing, namespace) in listings {
            match listing {
                Ok(pods) if read_only::are_all_watched(&pods, cluster) => {
                    self.checked.extend(
                        scopes
                            .iter()
                            .filter(|scope| scope.namespace == namespace)
                            .cloned(),
                    );
                }
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!("the claims of namespace {namespace} have to wait: {error}")
                }
            }
        }
        self.checked.len() > checked_before
    }

    /// Gives each pod whose mount is wrong one event, and one line in the log.
    pub async fn warn(&mut self, view: &ClusterView<'_>) {
        let warnings = pod_warnings(view);
        let ids: HashSet<_> = warnings.iter().map(PodWarning::id).collect();
        let writable_pods = ids
            .iter()
            .filter(|(_, reason)| *reason != UNKNOWN_SUB_PATH)
            .count();
        self.writable_mounts.set(writable_pods as i64);
        self.warned.retain(|id| ids.contains(id));

        let mut new = Vec::new();
        for warning in warnings {
            if new.len() < WARNINGS_PER_PASS && self.warned.insert(warning.id()) {
                new.push(warning);
            }
        }
        join_all(new.into_iter().map(|warning| self.publish(warning))).await;
    }

    async fn publish(&self, warning: PodWarning<'_>) {
        let PodWarning {
            pod,
            reason,
            message,
        } = warning;
        tracing::warn!(pod = %pod.id(), %reason, "{message}");
        if reason == UNKNOWN_SUB_PATH {
            self.skipped_items.inc();
        }
        let event = Event {
            type_: EventType::Warning,
            reason: reason.into(),
            note: Some(message),
            action: "Reconcile".into(),
            secondary: None,
        };
        events::publish(&self.client, &pod.object_ref(&()), &[event]).await;
    }
}

fn pod_warnings<'a>(view: &'a ClusterView) -> Vec<PodWarning<'a>> {
    let mut warnings = Vec::new();
    for mount in read_only::writable_mounts(view) {
        warnings.push(PodWarning {
            pod: mount.pod,
            reason: Reason::WritableMount.as_str(),
            message:
                "it can change a model's files; delete it, and set readOnly: true on its claim"
                    .into(),
        });
    }
    for (pod, name) in &view.usage.unknown_sub_paths {
        warnings.push(PodWarning {
            pod,
            reason: UNKNOWN_SUB_PATH,
            message: format!(
                "its subPath {} is no revision; write current, a revision or a commit",
                quoted(name)
            ),
        });
    }
    warnings
}
