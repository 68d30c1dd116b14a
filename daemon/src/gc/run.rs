//! Runs evictions: to make room for a download, to stay within the budget, or for an admin.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use modelcache_manifest::{Error, InUse, Reason, Result, human};
use modelcache_proto::v1::{CollectGarbageRequest, CollectGarbageResponse};
use modelcache_store::{
    ModelId, Store,
    model::{Eviction, Inventory},
    space::{Footprint, Needs},
};
use modelcache_transfer::task::join;
use tokio::sync::{Mutex, Notify};

use super::{
    plan::{GcRoots, Plan},
    remove, report,
};
use crate::{
    cache::Cache,
    hub::HubSpace,
    replicas::{id::ReplicaId, set::Replicas},
    tasks::Tasks,
    workloads::Workloads,
};

const BUDGET_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The interval while the cache is beyond its budget, and nothing more may go.
const BUDGET_CHECK_INTERVAL_WHEN_STUCK: Duration = Duration::from_secs(15);

/// How much an eviction is to free.
#[derive(Clone)]
enum Goal {
    /// Room for these needs. If that cannot be had, nothing goes.
    Room { needs: Needs, is_for_model: bool },
    /// The same, but no kept revision goes.
    SpareRoom(Needs),
    /// As much of the excess over the budget as may go.
    Budget,
    /// As much as may go, until the margin above `keepFree` is free too.
    Margin,
    Everything {
        is_dry_run: bool,
        drops_pulled: bool,
    },
}

impl Goal {
    fn drops_pulled(&self) -> bool {
        matches!(
            self,
            Self::Everything {
                drops_pulled: true,
                ..
            }
        )
    }

    /// A pod can compile again, but it cannot start without its model.
    fn drops_compile_caches(&self) -> bool {
        matches!(
            self,
            Self::Budget
                | Self::Room {
                    is_for_model: true,
                    ..
                }
        )
    }

    fn plan(&self, store: &Store, roots: &GcRoots, inventory: &Inventory) -> Result<Plan> {
        match self {
            Self::Room { needs, .. } => {
                Ok(roots.plan_room(inventory, store.space().shortfall(needs)?))
            }
            Self::SpareRoom(needs) => {
                Ok(roots.plan_spare_room(inventory, store.space().shortfall(needs)?))
            }
            Self::Budget => Ok(roots.plan_excess(inventory, store.space().excess()?)),
            Self::Margin => Ok(roots.plan(inventory, store.space().excess_over_margin()?)),
            Self::Everything { .. } => Ok(roots.plan(inventory, Footprint::EVERYTHING)),
        }
    }
}

pub struct Evictor {
    cache: Cache,
    replicas: Arc<Replicas>,
    workloads: Arc<dyn Workloads>,
    hub_space: Arc<HubSpace>,
    tasks: Tasks,
    evicted: Notify,
    /// Downloads that lack room take turns, since one eviction may be enough for all of them.
    making_room: Mutex<()>,
    /// The Hub endpoint evicts nothing before this time. Each attempt reads every record.
    endpoint_may_evict_at: Mutex<Instant>,
}

impl Evictor {
    pub fn new(
        cache: Cache,
        replicas: Arc<Replicas>,
        workloads: Arc<dyn Workloads>,
        hub_space: Arc<HubSpace>,
        tasks: Tasks,
    ) -> Self {
        Self {
            cache,
            replicas,
            workloads,
            hub_space,
            tasks,
            evicted: Notify::new(),
            making_room: Mutex::new(()),
            endpoint_may_evict_at: Mutex::new(Instant::now()),
        }
    }

    pub fn may_evict(&self) -> bool {
        self.workloads.may_evict()
    }

    /// The roots as last heard. That is good enough for listings and for the quota. It blocks.
    pub fn last_known_roots(&self) -> GcRoots {
        self.roots(self.workloads.last_known_mounts())
    }

    fn roots(&self, in_use: Option<InUse>) -> GcRoots {
        let desired = self.replicas.view().desired.clone();
        GcRoots {
            leased: self.cache.store().blobs().leased(),
            ..GcRoots::new(desired, in_use)
        }
    }

    fn roots_for(&self, goal: &Goal, in_use: Option<InUse>) -> GcRoots {
        GcRoots {
            drops_pulled: goal.drops_pulled(),
            drops_compile_caches: goal.drops_compile_caches(),
            ..self.roots(in_use)
        }
    }

    /// Ends after the next eviction. It is meant for one waiter.
    pub async fn until_evicted(&self) {
        self.evicted.notified().await;
    }

    /// Evicts for a download that lacks room, if that is allowed and gives it enough.
    pub async fn make_room(self: &Arc<Self>, replica: &ReplicaId, needs: &Needs) {
        let _turn = self.making_room.lock().await;
        if self.may_evict() && self.check_room(needs).await.is_err() {
            self.displace_endpoint_downloads(needs).await;
            let goal = Goal::Room {
                needs: needs.clone(),
                is_for_model: !replica.model.is_compile_cache(),
            };
            self.try_evict(goal).await;
        }
        self.hub_space.give_way(needs).await;
    }

    /// Stops the Hub endpoint's downloads, so that no kept revision goes in their place. They go on
    /// if spare files make the room, or if the needs would not fit without them either.
    async fn displace_endpoint_downloads(self: &Arc<Self>, needs: &Needs) {
        let downloading = self.hub_space.running.bytes();
        if downloading == 0 || self.try_evict(Goal::SpareRoom(needs.clone())).await {
            return;
        }
        let evictor = self.clone();
        let needs = needs.clone();
        let would_fit = move |store: &Store| {
            let mut rest = store.space().shortfall(&needs)?;
            rest.bytes = rest.bytes.saturating_sub(downloading);
            let inventory = store.models().inventory()?;
            let plan = evictor.last_known_roots().plan_room(&inventory, rest);
            Ok::<_, Error>(plan.footprint.covers(rest))
        };
        if self.cache.with_store(would_fit).await == Ok(true) {
            self.hub_space.stop_downloads().await;
        }
    }

    /// Evicts only what no model needs. It does not wait for a model's turn, which may be waiting
    /// for the endpoint's downloads to stop.
    pub async fn make_room_for_endpoint(self: &Arc<Self>, needs: &Needs) -> Result<()> {
        if self.may_evict() && self.check_room(needs).await.is_err() {
            let mut due_at = self.endpoint_may_evict_at.lock().await;
            let is_due = Instant::now() >= *due_at && self.check_room(needs).await.is_err();
            if is_due && !self.try_evict(Goal::SpareRoom(needs.clone())).await {
                *due_at = Instant::now() + BUDGET_CHECK_INTERVAL;
            }
        }
        self.hub_space.evict_for(needs).await;
        self.check_room(needs).await
    }

    async fn check_room(&self, needs: &Needs) -> Result<()> {
        let needs = needs.clone();
        let check = move |store: &Store| store.space().check(&needs);
        self.cache.with_store(check).await
    }

    /// Returns how far the cache is still beyond its budget.
    pub async fn trim_to_budget(self: &Arc<Self>) -> Result<Footprint> {
        let measure_excess = || self.cache.with_store(|store| store.space().excess());
        while !measure_excess().await?.is_zero() {
            if !self.may_evict() || !self.try_evict(Goal::Budget).await {
                self.hub_space.give_way(&Needs::default()).await;
                // It is measured again, since another task may have evicted meanwhile.
                return measure_excess().await;
            }
        }
        Ok(Footprint::default())
    }

    /// Returns false if the margin is not free, and nothing could go.
    async fn trim_to_margin(self: &Arc<Self>) -> bool {
        let excess = self
            .cache
            .with_store(|store| store.space().excess_over_margin())
            .await;
        !self.may_evict()
            || excess.is_ok_and(|excess| excess.is_zero())
            || self.try_evict(Goal::Margin).await
    }

    pub async fn trim_periodically(self: Arc<Self>) {
        let mut margin_due_at = Instant::now();
        loop {
            if Instant::now() >= margin_due_at && !self.trim_to_margin().await {
                margin_due_at = Instant::now() + BUDGET_CHECK_INTERVAL_WHEN_STUCK;
            }
            let is_stuck =
                self.may_evict() && self.trim_to_budget().await != Ok(Footprint::default());
            let interval = if is_stuck {
                BUDGET_CHECK_INTERVAL_WHEN_STUCK
            } else {
                BUDGET_CHECK_INTERVAL
            };
            tokio::time::sleep(interval).await;
        }
    }

    /// Evicts all that may go, for an admin.
    pub async fn collect_garbage(
        self: &Arc<Self>,
        request: &CollectGarbageRequest,
    ) -> Result<CollectGarbageResponse> {
        Ok(self
            .evict(Goal::Everything {
                is_dry_run: request.dry_run,
                drops_pulled: request.pulled,
            })
            .await?
            .unwrap_or_default())
    }

    /// Returns whether anything was freed.
    async fn try_evict(self: &Arc<Self>, goal: Goal) -> bool {
        match self.evict(goal).await {
            Ok(report) => report.is_some(),
            Err(error) => {
                tracing::warn!("cannot evict: {error}");
                false
            }
        }
    }

    /// Runs on a task of its own, so that it finishes even if its caller is cancelled. Returns
    /// `None` if it was to make room, and nothing could go.
    async fn evict(self: &Arc<Self>, goal: Goal) -> Result<Option<CollectGarbageResponse>> {
        let evictor = self.clone();
        let evict = async move {
            let in_use = evictor.mounts_for(&goal).await?;
            let _folders = evictor.replicas.lock_folders().await;
            let worker = evictor.clone();
            evictor
                .cache
                .with_store(move |store| worker.evict_now(store, &goal, in_use))
                .await
        };
        join(self.tasks.spawn(evict)).await
    }

    /// Returns what pods mount. If the goal would take a folder, that is read afresh, so that a
    /// folder that a new pod has mounted is not hidden even for a moment.
    async fn mounts_for(self: &Arc<Self>, goal: &Goal) -> Result<InUse> {
        let Some(last_known) = self.workloads.last_known_mounts() else {
            let message = "the daemon does not know what pods mount; try again";
            return Err(Error::new(Reason::ControlPlaneUnavailable, message));
        };
        let make_plan = {
            let evictor = self.clone();
            let goal = goal.clone();
            let in_use = Some(last_known.clone());
            move |store: &Store| {
                goal.plan(
                    store,
                    &evictor.roots_for(&goal, in_use),
                    &store.models().inventory()?,
                )
            }
        };
        let plan = self.cache.with_store(make_plan).await?;
        if plan.folders().next().is_none() {
            return Ok(last_known);
        }
        self.workloads.read_mounts().await
    }

    /// It blocks.
    fn evict_now(
        &self,
        store: &Store,
        goal: &Goal,
        in_use: InUse,
    ) -> Result<Option<CollectGarbageResponse>> {
        let eviction = Eviction::begin(store)?;
        // The leases are read after the inventory, so that they cover every new blob in it.
        let inventory = store.models().inventory()?;
        let roots = self.roots_for(goal, Some(in_use));
        let mut plan = goal.plan(store, &roots, &inventory)?;
        match goal {
            Goal::Everything {
                is_dry_run: true, ..
            } => {
                return Ok(Some(report::of_plan(&plan, &roots, &inventory)));
            }
            Goal::Room { .. } | Goal::SpareRoom(_) | Goal::Budget | Goal::Margin
                if plan.is_empty() =>
            {
                return Ok(None);
            }
            _ => {}
        }

        let withdrawn =
            remove::withdraw_unused(&eviction, plan.folders(), self.workloads.as_ref())?;
        let outcome = remove::carry_out(&eviction, &mut plan, withdrawn, &inventory);
        // Replicas are invalidated after a failure too, since some may be gone.
        self.invalidate_replicas(&plan);
        outcome?;

        for stored in &plan.revisions {
            let size = human(inventory.bytes_of(&stored.blobs));
            tracing::info!(model = %stored.model, revision = %stored.name, "evicted {size}");
        }
        self.cache
            .metrics
            .evictions
            .inc_by(plan.revisions.len() as u64);
        self.cache.metrics.evicted_bytes.inc_by(plan.bytes);
        self.evicted.notify_one();
        self.hub_space.outdated.notify_one();
        let is_for_admin = matches!(goal, Goal::Everything { .. });
        Ok((is_for_admin || !plan.is_empty()).then(|| report::of_plan(&plan, &roots, &inventory)))
    }

    fn invalidate_replicas(&self, plan: &Plan) {
        let view = self.replicas.view();
        for stored in &plan.revisions {
            if let ModelId::Assigned(key) = &stored.model
                && let Some(revision) = &stored.revision
                && let Some(replica) = view.find(&ReplicaId::new(key, revision.pin))
            {
                replica.invalidate();
            }
        }
    }
}
