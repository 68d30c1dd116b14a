//! Makes room: for a download, for the budget, or because an admin asks.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Problem, Reason, Result, human};
use modelcache_proto::v1::CollectGarbageResponse;

use super::{Node, bookings::Files};
use crate::{
    eviction::{Plan, is_in_use},
    joined,
    store::{Eviction, Inventory, Shelf, Store, Withdrawn},
};

const MEASURE_EVERY: Duration = Duration::from_secs(2);
const REST_WHEN_STUCK: Duration = Duration::from_secs(15);
/// The control plane hears of a new pod a moment after the kubelet may.
const NEWS_TIME: Duration = Duration::from_secs(2);

pub enum Goal {
    /// All that these files lack, and at least this much. If that cannot be had, nothing goes.
    Room(Files, u64),
    /// As much of the excess as can go.
    Budget,
    Everything {
        is_dry_run: bool,
    },
}

impl Node {
    /// Only on the control plane's present word. Where that knows no pods, only if the daemon was told that it may.
    pub(super) fn may_evict(&self) -> bool {
        if self.is_in_cluster {
            self.in_use.borrow().is_some()
        } else {
            self.evicts && self.directions.borrow().is_connected
        }
    }

    /// Returns whether it is worth trying again. `failures` counts the attempts that have lacked room.
    pub(super) async fn make_room(self: &Arc<Self>, files: &Files, failures: u32) -> bool {
        // A file of unknown size, or an archive, needs more than anyone could tell.
        let least = u64::from(failures > 1);
        self.may_evict() && (self.evict_unasked(Goal::Room(files.clone(), least)).await || least == 0)
    }

    /// Returns how far the cache is still beyond its budget.
    pub(super) async fn trim_to_budget(self: &Arc<Self>) -> Result<u64> {
        let excess = || self.with_store(|store| store.shortfall(&[]));
        while excess().await? > 0 {
            if !self.may_evict() || !self.evict_unasked(Goal::Budget).await {
                // Another task may have evicted meanwhile.
                return excess().await;
            }
        }
        Ok(0)
    }

    pub(super) async fn keep_within_budget(self: Arc<Self>) {
        loop {
            let is_stuck = self.may_evict() && self.trim_to_budget().await != Ok(0);
            tokio::time::sleep(if is_stuck { REST_WHEN_STUCK } else { MEASURE_EVERY }).await;
        }
    }

    async fn evict_unasked(self: &Arc<Self>, goal: Goal) -> bool {
        let outcome = self.evict(goal).await.inspect_err(|problem| tracing::warn!("cannot evict: {problem}"));
        outcome.is_ok_and(|it| it.freed_bytes > 0)
    }

    /// On a task of its own, so that nothing stays withdrawn when its caller goes.
    pub(super) async fn evict(self: &Arc<Self>, goal: Goal) -> Result<CollectGarbageResponse> {
        let node = self.clone();
        joined(self.tasks.spawn(async move {
            let _rearranging = node.rearranging.lock().await;
            let (evicting, runtime) = (node.clone(), tokio::runtime::Handle::current());
            node.with_store(move |store| evicting.evict_now(store, goal, &runtime)).await
        }))
        .await
    }

    fn evict_now(&self, store: &Store, goal: Goal, runtime: &tokio::runtime::Handle) -> Result<CollectGarbageResponse> {
        if self.is_in_cluster && self.in_use.borrow().is_none() {
            return Err(Problem::new(
                Reason::ControlPlaneUnavailable,
                "the daemon does not know what pods mount; try again",
            ));
        }
        let eviction = store.begin_eviction()?;
        let (holds, inventory) = (self.holds(store), store.inventory()?);
        let bytes = match &goal {
            Goal::Room(files, least) => store.shortfall(files)?.max(*least),
            Goal::Budget => store.shortfall(&[])?,
            Goal::Everything { .. } => u64::MAX,
        };
        let mut plan = holds.plan(&inventory, bytes);
        match goal {
            Goal::Everything { is_dry_run: true } => return Ok(holds.report(&plan, &inventory)),
            Goal::Room(..) | Goal::Budget if plan.bytes == 0 => return Ok(Default::default()),
            Goal::Room(..) if plan.bytes < bytes => return Ok(Default::default()),
            _ => {}
        }
        let mut withdrawn = eviction.withdraw_all(&mut plan, &inventory);
        if self.is_in_cluster && withdrawn.iter().any(|it| it.shelved.published.is_some()) {
            runtime.block_on(self.put_back_what_pods_got(&eviction, &mut withdrawn, &mut plan, &inventory))?;
        }
        for it in withdrawn {
            let (shelf, revision) = (it.shelved.shelf.clone(), it.shelved.name.clone());
            tracing::info!(model = %shelf, %revision, "evicting {}", human(inventory.bytes_of(&it.shelved)));
            if let (Shelf::Assigned(key), Some(revision)) = (shelf, &it.shelved.revision) {
                self.view().find(&(key, revision.pin)).inspect(|copy| self.doubt(copy));
            }
            eviction.forget(it)?;
        }
        eviction.remove_files(&plan.blobs, &plan.partials, &holds.booked)?;
        self.metrics().evictions.inc_by(plan.revisions.len() as u64);
        self.metrics().evicted_bytes.inc_by(plan.bytes);
        self.measure_again.notify_one();
        Ok(holds.report(&plan, &inventory))
    }

    /// A pod may have mounted a folder just before it was withdrawn. Without an answer, all of them count as mounted.
    async fn put_back_what_pods_got(
        &self,
        eviction: &Eviction,
        withdrawn: &mut Vec<Withdrawn>,
        plan: &mut Plan,
        inventory: &Inventory,
    ) -> Result<()> {
        tokio::time::sleep(NEWS_TIME).await;
        let in_use = self.fleet.in_use().await;
        let is_held = |it: &mut Withdrawn| {
            it.shelved.published.as_ref().is_some_and(|it| in_use.as_ref().is_none_or(|in_use| is_in_use(it, in_use)))
        };
        withdrawn.extract_if(.., is_held).try_for_each(|it| {
            plan.spare(&it.shelved, inventory);
            eviction.put_back(it)
        })
    }
}

impl Eviction {
    /// What cannot be withdrawn leaves the plan.
    pub(crate) fn withdraw_all(&self, plan: &mut Plan, inventory: &Inventory) -> Vec<Withdrawn> {
        let mut withdrawn = Vec::new();
        for it in plan.revisions.clone() {
            match self.withdraw(it.clone()).inspect_err(|problem| tracing::warn!(model = %it.shelf, "{problem}")) {
                Ok(Some(gone)) => withdrawn.push(gone),
                _ => plan.spare(&it, inventory),
            }
        }
        withdrawn
    }
}
