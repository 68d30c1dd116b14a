//! Checks a namespace's pods before it gets claims.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
    stream,
};
use kube::Client;

use super::read_only::{self, Scope};
use crate::kubernetes::cluster::{pods, slim_pod::SlimPod, state::ClusterState};

const NAMESPACES_AT_ONCE: usize = 8;
/// After a failed check, the namespace's pods are listed again no sooner than this.
pub const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct PodChecks {
    client: Client,
    checked: HashSet<Scope>,
    /// They are keyed by namespace.
    listings: HashMap<String, Listing>,
}

struct Listing {
    /// The groups that the admission policy knew before the listing began.
    groups: Vec<String>,
    started_at: Instant,
    /// It gives `None` after an error.
    pods: Shared<BoxFuture<'static, Option<Arc<[SlimPod]>>>>,
}

impl PodChecks {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            checked: HashSet::new(),
            listings: HashMap::new(),
        }
    }

    /// The scopes in which the watch is known to have every pod that could write to a claim.
    pub fn checked(&self) -> &HashSet<Scope> {
        &self.checked
    }

    /// Pods may get past the admission policy while their group is not listed.
    pub fn forget_unlisted(&mut self, cluster: &ClusterState) {
        let listed = read_only::listed_groups(cluster);
        self.checked
            .retain(|scope| listed.contains(scope.group.as_str()));
        self.listings.clear();
    }

    /// Compares the listings that have ended with the pods of the watch.
    pub fn take_listings(&mut self, cluster: &ClusterState) {
        let known_scopes = self.checked.len();
        self.listings
            .retain(|namespace, listing| match listing.pods.peek() {
                Some(Some(pods)) if read_only::are_all_watched(pods, cluster) => {
                    self.checked
                        .extend(listing.groups.iter().map(|group| Scope {
                            namespace: namespace.clone(),
                            group: group.clone(),
                        }));
                    false
                }
                Some(_) => listing.started_at.elapsed() < RETRY_INTERVAL,
                None => true,
            });
        if self.checked.len() > known_scopes && self.listings.is_empty() {
            self.checked
                .retain(|scope| cluster.has_namespace(&scope.namespace));
        }
    }

    /// Returns a call that lists the pods of these scopes, as far as the policy knows their groups.
    /// Models that wait for the same namespace share its listing.
    pub fn list(
        &mut self,
        scopes: &BTreeSet<Scope>,
        cluster: &ClusterState,
    ) -> Option<BoxFuture<'static, ()>> {
        let listed = read_only::listed_groups(cluster);
        let mut unfinished = Vec::new();
        for scope in scopes
            .iter()
            .filter(|scope| listed.contains(scope.group.as_str()))
        {
            let listing = self.listings.entry(scope.namespace.clone());
            let listing = listing.or_insert_with_key(|namespace| Listing {
                groups: listed.iter().map(ToString::to_string).collect(),
                started_at: Instant::now(),
                pods: list_pods(self.client.clone(), namespace.clone())
                    .boxed()
                    .shared(),
            });
            if listing.pods.peek().is_none() {
                unfinished.push(listing.pods.clone());
            }
        }
        if unfinished.is_empty() {
            return None;
        }
        let listings = stream::iter(unfinished).buffer_unordered(NAMESPACES_AT_ONCE);
        Some(listings.for_each(|_| std::future::ready(())).boxed())
    }
}

async fn list_pods(client: Client, namespace: String) -> Option<Arc<[SlimPod]>> {
    match pods::in_namespace(&client, &namespace).await {
        Ok(pods) => Some(pods.into()),
        Err(error) => {
            tracing::warn!("the claims of namespace {namespace} have to wait: {error}");
            None
        }
    }
}
