//! Makes room: for a download, for the budget, or because an admin asks.

use std::{sync::Arc, time::Duration};

use modelcache_manifest::{Error, InUse, Reason, Result, human};
use modelcache_proto::v1::CollectGarbageResponse;

use super::{Node, bookings::Files};
use crate::{
    eviction::{Holds, Plan},
    joined,
    store::{Eviction, Inventory, Shelf, Store, Withdrawn},
};

const MEASURE_EVERY: Duration = Duration::from_secs(2);
const REST_WHEN_STUCK: Duration = Duration::from_secs(15);

#[derive(Clone)]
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
        let outcome = self.evict(goal).await.inspect_err(|error| tracing::warn!("cannot evict: {error}"));
        outcome.is_ok_and(|it| it.freed_bytes > 0)
    }

    /// On a task of its own, so that it ends even if its caller goes.
    pub(super) async fn evict(self: &Arc<Self>, goal: Goal) -> Result<CollectGarbageResponse> {
        let node = self.clone();
        joined(self.tasks.spawn(async move {
            let in_use = node.in_use_before(&goal).await?;
            let _rearranging = node.rearranging.lock().await;
            let evicting = node.clone();
            node.with_store(move |store| evicting.evict_now(store, &goal, in_use)).await
        }))
        .await
    }

    /// What the daemon was told may be old. If a folder is at stake it asks again, so that it hides none that a pod has.
    async fn in_use_before(self: &Arc<Self>, goal: &Goal) -> Result<InUse> {
        let unknown =
            || Error::new(Reason::ControlPlaneUnavailable, "the daemon does not know what pods mount; try again");
        let told = self.mounted().ok_or_else(unknown)?;
        if !self.is_in_cluster {
            return Ok(told);
        }
        let node = self.clone();
        let goal = goal.clone();
        let in_use = Some(told.clone());
        let planning = self.with_store(move |store| goal.plan(store, &node.holds(store, in_use), &store.inventory()?));
        let takes_a_folder = planning.await?.folders().next().is_some();
        if takes_a_folder { self.read_in_use().await } else { Ok(told) }
    }

    fn evict_now(&self, store: &Store, goal: &Goal, in_use: InUse) -> Result<CollectGarbageResponse> {
        let eviction = store.begin_eviction()?;
        let holds = self.holds(store, Some(in_use));
        let inventory = store.inventory()?;
        let mut plan = goal.plan(store, &holds, &inventory)?;
        match goal {
            Goal::Everything { is_dry_run: true } => return Ok(holds.report(&plan, &inventory)),
            Goal::Room(..) | Goal::Budget if plan.bytes == 0 => return Ok(Default::default()),
            _ => {}
        }
        let withdrawn = self.withdraw_unused(&eviction, plan.folders())?;
        let outcome = eviction.carry_out(&mut plan, withdrawn, &inventory, &holds);
        for it in &plan.revisions {
            if let (Shelf::Assigned(key), Some(revision)) = (&it.shelf, &it.revision) {
                self.view().find(&(key.clone(), revision.pin)).inspect(|copy| self.doubt(copy));
            }
        }
        outcome?;
        for it in &plan.revisions {
            tracing::info!(model = %it.shelf, revision = %it.name, "evicted {}", human(inventory.bytes_of(it)));
        }
        self.metrics().evictions.inc_by(plan.revisions.len() as u64);
        self.metrics().evicted_bytes.inc_by(plan.bytes);
        self.measure_again.notify_one();
        Ok(holds.report(&plan, &inventory))
    }
}

impl Goal {
    fn plan(&self, store: &Store, holds: &Holds, inventory: &Inventory) -> Result<Plan> {
        let bytes = match self {
            Self::Room(files, least) => store.shortfall(files)?.max(*least),
            Self::Budget => store.shortfall(&[])?,
            Self::Everything { .. } => u64::MAX,
        };
        let plan = holds.plan(inventory, bytes);
        let is_in_vain = matches!(self, Self::Room(..)) && plan.bytes < bytes;
        Ok(if is_in_vain { Plan::default() } else { plan })
    }
}

impl Eviction {
    /// A revision whose folder is not among `withdrawn` leaves the plan.
    pub(crate) fn carry_out(
        &self,
        plan: &mut Plan,
        mut withdrawn: Vec<Withdrawn>,
        inventory: &Inventory,
        holds: &Holds,
    ) -> Result<()> {
        for it in plan.revisions.clone() {
            let is_its =
                |folder: &mut Withdrawn| folder.published().shelf == it.shelf && folder.published().revision == it.name;
            let folder = withdrawn.extract_if(.., is_its).next();
            if it.published.is_some() && folder.is_none() {
                plan.spare(&it, inventory);
            } else {
                self.forget(&it, folder)?;
            }
        }
        self.remove_files(&plan.blobs, &plan.partials, &holds.booked)
    }
}
