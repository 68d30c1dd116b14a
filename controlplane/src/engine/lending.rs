//! Finds the revisions that share files with one that is about to be fetched, and adds the loans to
//! that one's routes. `policy::loans` chooses the lenders.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures::{StreamExt, stream};
use modelcache_manifest::{PinId, Revision};

use super::{entry::ModelEntry, manifests::Manifests, models::Models, nodes::Nodes};
use crate::policy::{
    loans::{Borrower, LargeFiles, Lender, MIN_LENT_BYTES},
    member::Member,
    routes::Routes,
};

/// A new leader must read the pins from the storage. A download waits no longer than this for them.
const SEARCH_TIME: Duration = Duration::from_secs(2);
const READS_AT_ONCE: usize = 16;
const MAX_LENDERS: usize = 8;

pub struct Lending {
    models: Arc<Models>,
    nodes: Arc<Nodes>,
    manifests: Arc<Manifests>,
    /// The number of the latest revision to get its first routes.
    last_turn: Mutex<u64>,
}

/// A revision's large files, and the other revisions that have some of them.
#[derive(Default)]
pub struct Overlaps {
    files: Arc<LargeFiles>,
    others: Vec<Other>,
}

struct Other {
    entry: Arc<ModelEntry>,
    pin: PinId,
    files: Arc<LargeFiles>,
}

/// A revision of unknown size has zero bytes until it is sealed.
fn may_have_large_files(revision: &Revision) -> bool {
    revision.is_uploaded || (revision.files > 0 && !(1..MIN_LENT_BYTES).contains(&revision.bytes))
}

impl Lending {
    pub fn new(models: Arc<Models>, nodes: Arc<Nodes>, manifests: Arc<Manifests>) -> Self {
        Self {
            models,
            nodes,
            manifests,
            last_turn: Mutex::default(),
        }
    }

    /// Hold it from reading other revisions' routes until a revision's first ones are set. Of two
    /// revisions that start at once, the later then always sees the earlier.
    pub fn lock_turns(&self) -> MutexGuard<'_, u64> {
        self.last_turn.lock().unwrap()
    }

    pub async fn find_overlaps(&self, entry: &Arc<ModelEntry>, revision: &Revision) -> Overlaps {
        let mut overlaps = Overlaps::default();
        if may_have_large_files(revision) {
            let _ =
                tokio::time::timeout(SEARCH_TIME, self.search(entry, revision.pin, &mut overlaps))
                    .await;
        }
        // The revisions that are on the most nodes are the likeliest to have a lender.
        overlaps.others.sort_by_cached_key(|other| {
            let snapshot = other.entry.snapshot();
            (
                std::cmp::Reverse(snapshot.status.ready_nodes),
                other.entry.turn(other.pin).unwrap_or(u64::MAX),
            )
        });
        overlaps.others.truncate(MAX_LENDERS);
        overlaps
    }

    async fn search(&self, own: &Arc<ModelEntry>, own_pin: PinId, overlaps: &mut Overlaps) {
        overlaps.files = self.manifests.large_files(own, own_pin).await;
        if overlaps.files.is_empty() {
            return;
        }
        let mut candidates = Vec::new();
        for entry in self.models.entries() {
            for revision in entry.snapshot().status.rollout.all_revisions() {
                let is_own = Arc::ptr_eq(&entry, own) && revision.pin == own_pin;
                if !is_own && may_have_large_files(revision) {
                    candidates.push((entry.clone(), revision.pin));
                }
            }
        }

        let read = |(entry, pin): (Arc<ModelEntry>, PinId)| async move {
            let files = self.manifests.large_files(&entry, pin).await;
            Other { entry, pin, files }
        };
        let mut others = stream::iter(candidates)
            .map(read)
            .buffer_unordered(READS_AT_ONCE)
            .boxed();
        while let Some(other) = others.next().await {
            if other
                .files
                .keys()
                .any(|key| overlaps.files.contains_key(key))
            {
                overlaps.others.push(other);
            }
        }
    }

    /// `turn` is the borrowing revision's own.
    pub fn add_loans(
        &self,
        entry: &ModelEntry,
        overlaps: &Overlaps,
        turn: u64,
        members: &[Member],
        routes: &mut Routes,
    ) {
        let states: Vec<_> = overlaps
            .others
            .iter()
            .map(|other| {
                let snapshot = other.entry.snapshot();
                let members = self.nodes.members(&snapshot.model.key, &snapshot.placement);
                (other, snapshot, members, other.entry.routes())
            })
            .collect();
        let mut lenders = Vec::new();
        for (other, snapshot, members, routed) in &states {
            let earlier = routed.get(&other.pin).filter(|routed| routed.turn < turn);
            lenders.push(Lender {
                model: &snapshot.model.key,
                pin: other.pin,
                files: &other.files,
                members,
                routes: earlier.map(|routed| &routed.routes),
            });
        }
        if lenders.is_empty() {
            return;
        }

        let borrower = Borrower {
            model: &entry.snapshot().model.key,
            files: &overlaps.files,
            nodes: members.iter().map(|member| &member.name).collect(),
        };
        for (node, route) in routes {
            route.loans = borrower.loans(node, route, &lenders);
        }
    }
}
