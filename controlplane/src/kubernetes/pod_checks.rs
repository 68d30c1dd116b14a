//! The leader's own dealings with tenants' pods: the check before a namespace gets claims, and warnings.

use std::collections::{BTreeSet, HashSet};

use futures::{StreamExt, stream};
use kube::{
    Client, Resource, ResourceExt,
    runtime::events::{Event, EventType},
};
use modelcache_manifest::{Reason, quoted};

use super::{
    decide::{
        World,
        read_only::{self, Scope},
    },
    events, pods,
    resources::reader::Reader,
    watches::Snapshot,
};

const NAMESPACES_AT_ONCE: usize = 8;
/// Both bound how long one pass takes. The rest follow in the next.
const NAMESPACES_PER_PASS: usize = 64;
const WARNINGS_PER_PASS: usize = 16;
const UNKNOWN_SUB_PATH: &str = "UnknownSubPath";

pub struct PodChecks {
    client: Client,
    pub checked: HashSet<Scope>,
    /// Each pod's uid, with the reason.
    warned: HashSet<(String, &'static str)>,
}

impl PodChecks {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            checked: HashSet::new(),
            warned: HashSet::new(),
        }
    }

    /// Call with each snapshot, before any plan. Pods may get past the policy while their group is not listed.
    pub fn forget_unlisted(&mut self, cluster: &Snapshot) {
        let listed = read_only::listed_groups(cluster);
        self.checked
            .retain(|scope| listed.contains(scope.group.as_str()));
    }

    /// Lists the namespaces' pods, now that the policy knows the groups, and compares them with the watch's. Returns
    /// whether any check has passed.
    pub async fn check(&mut self, mut wanted: BTreeSet<Scope>, cluster: &Snapshot) -> bool {
        let listed = read_only::listed_groups(cluster);
        wanted.retain(|scope| listed.contains(scope.group.as_str()));
        let namespaces: BTreeSet<_> = wanted.iter().map(|scope| scope.namespace.clone()).collect();
        let client = self.client.clone();
        let listings = stream::iter(namespaces)
            .take(NAMESPACES_PER_PASS)
            .map(move |namespace| {
                let client = client.clone();
                async move { (pods::in_namespace(&client, &namespace).await, namespace) }
            });
        let before = self.checked.len();
        for (pods, namespace) in listings
            .buffer_unordered(NAMESPACES_AT_ONCE)
            .collect::<Vec<_>>()
            .await
        {
            match pods {
                Ok(pods) if read_only::are_all_watched(&pods, cluster) => {
                    self.checked.extend(
                        wanted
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
        self.checked.len() > before
    }

    /// Gives each pod whose mount is wrong an event and a line in the log, once. Returns how many of these were for a
    /// `subPath`.
    pub async fn warn(&mut self, world: &World<'_>) -> usize {
        let mut warnings: Vec<(&Reader, &'static str, String)> = Vec::new();
        for (_, pod) in read_only::writers(world) {
            let message =
                "it can change a model's files; delete it, and set readOnly: true on its claim"
                    .into();
            warnings.push((pod, Reason::WritableMount.as_str(), message));
        }
        for (pod, name) in &world.usage.misdirected {
            let message = format!(
                "its subPath {} is no revision; write current, a revision or a commit",
                quoted(name)
            );
            warnings.push((pod, UNKNOWN_SUB_PATH, message));
        }
        let present: HashSet<_> = warnings
            .iter()
            .map(|(pod, reason, _)| (pod.uid().unwrap_or_default(), *reason))
            .collect();
        self.warned.retain(|id| present.contains(id));

        let mut new = Vec::new();
        for (pod, reason, message) in warnings {
            if new.len() < WARNINGS_PER_PASS
                && self.warned.insert((pod.uid().unwrap_or_default(), reason))
            {
                tracing::warn!(pod = %pod.id(), %reason, "{message}");
                let action = "Reconcile".into();
                let event = Event {
                    type_: EventType::Warning,
                    reason: reason.into(),
                    note: Some(message),
                    action,
                    secondary: None,
                };
                new.push((pod.object_ref(&()), event));
            }
        }
        let sub_paths = new
            .iter()
            .filter(|(_, event)| event.reason == UNKNOWN_SUB_PATH)
            .count();
        let publishing = new
            .iter()
            .map(|(pod, event)| events::publish(&self.client, pod, std::slice::from_ref(event)));
        futures::future::join_all(publishing).await;
        sub_paths
    }
}
