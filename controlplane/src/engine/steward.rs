//! The task of one model: gather, decide, store, show.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use modelcache_manifest::{Digest, Error, Name, NodeName, Reason, Revision};

use super::{Engine, Entry, Inputs, Shown, resolver::Resolver, router::Router};
use crate::{
    decide::{
        Member,
        assignment::{self, Demand},
        rollout::{self, Resolution},
        spread,
        status::{Facts, decide},
        writing,
    },
    model::{Rollout, Status},
};

/// Progress and counts are stored no more often than this.
const PROGRESS_EVERY: Duration = Duration::from_secs(3);
/// Secrets are not watched, so a model in trouble looks this often for mended credentials.
const CREDENTIALS_EVERY: Duration = Duration::from_secs(3);
const SHUNNED_FOR: Duration = Duration::from_secs(600);
const STORE_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// Gathers the reports of many nodes into one decision.
const BREATH: Duration = Duration::from_millis(20);

struct Steward {
    engine: Arc<Engine>,
    entry: Arc<Entry>,
    resolver: Resolver,
    router: Router,
    /// Resolved, and not stored yet.
    resolution: Option<Resolution>,
    stored: Status,
    stored_at: Instant,
    shunned: HashMap<NodeName, Instant>,
    credentials: Option<(Option<Digest>, Instant)>,
}

pub async fn run(engine: Arc<Engine>, entry: Arc<Entry>, stored: Status) {
    let resolver = Resolver::default();
    let stored_at = Instant::now();
    let mut steward = Steward {
        engine,
        entry,
        resolver,
        router: Router::default(),
        resolution: None,
        stored,
        stored_at,
        shunned: HashMap::new(),
        credentials: None,
    };
    loop {
        let rest = steward.step().await;
        let woken = async {
            tokio::time::sleep(BREATH + steward.engine.rest()).await;
            tokio::time::timeout(rest, steward.entry.wake.notified()).await
        };
        tokio::select! {
            resolution = steward.resolver.outcome() => steward.resolution = resolution,
            _ = woken => {}
        }
    }
}

impl Steward {
    /// Returns how long it may rest if nothing happens.
    async fn step(&mut self) -> Duration {
        let inputs = self.entry.inputs.lock().unwrap().clone();
        let Inputs {
            model, placement, ..
        } = &inputs;
        let mut members = self.engine.members(&model.key, placement);
        let resolution = self
            .resolution
            .clone()
            .filter(|it| Some(it.key) == model.resolution_key());
        let rollout = resolution.map_or(self.stored.rollout.clone(), |it| {
            rollout::take_up(&self.stored.rollout, it)
        });
        rollout
            .target()
            .inspect(|target| self.shun_failed_disks(&mut members, target));
        let choose = |(copies, target)| {
            spread::holders(&model.key, copies, target, &members, &self.stored.holders)
        };
        let holders = model
            .spec
            .copies
            .zip(rollout.target())
            .map(choose)
            .unwrap_or_default();
        let demand = Demand {
            model,
            rollout: &rollout,
            holders: &holders,
            placement,
        };
        members
            .iter_mut()
            .for_each(|member| member.is_wanted = demand.wants(&member.name));
        let is_gathering =
            self.router
                .update(&self.engine, &self.entry, &self.stored.rollout, &members);
        let mut rollout = rollout::advance(rollout, &inputs.seals, &members, placement);
        rollout.run = rollout
            .written_for(model)
            .zip(placement.writer.as_ref())
            .and_then(|subject| {
                let id = Name::slug(
                    &format!("write-{}", model.key.name),
                    &format!("{:08x}", fastrand::u32(..)),
                );
                let now = SystemTime::UNIX_EPOCH
                    .elapsed()
                    .unwrap_or_default()
                    .as_secs();
                writing::advance(rollout.run.as_ref(), subject, &members, (now, id))
            });
        let needs_resolving =
            !rollout.answers(&inputs.model) || rollout::is_outdated(&rollout, &members);
        self.resolver
            .steer(&self.engine, &inputs.model, inputs.retries, needs_resolving);

        let error = self.resolver.error.clone();
        let status = self.status(&inputs, &members, (rollout, holders), error.as_ref());
        let is_due =
            status.is_news_after(&self.stored) || self.stored_at.elapsed() >= PROGRESS_EVERY;
        if status != self.stored && is_due {
            if let Err(error) = self
                .engine
                .storage
                .save_status(&inputs.model, &self.stored, &status)
                .await
            {
                tracing::error!(model = %inputs.model.key, "{error}");
                let stored = (self.stored.rollout.clone(), self.stored.holders.clone());
                let status = self.status(&inputs, &members, stored, Some(&error));
                self.show(&inputs, status, Some(&error));
                return STORE_AGAIN_AFTER;
            }
            let earlier = std::mem::replace(&mut self.stored, status.clone());
            self.stored_at = Instant::now();
            self.show(&inputs, status.clone(), error.as_ref());
            self.clear_up_after(&earlier).await;
        } else {
            self.show(&inputs, status.clone(), error.as_ref());
        }
        self.resolution = None;
        if !needs_resolving || self.resolver.has_tried() {
            self.entry.attempted.send_replace(inputs.retries);
        }

        let failures = members
            .iter()
            .flat_map(|member| &member.copies)
            .filter_map(|copy| copy.state.error());
        let is_troubled = error
            .iter()
            .chain(failures)
            .any(|it| it.reason != Reason::NoSpace);
        self.watch_credentials(&inputs, is_troubled).await;
        match (status != self.stored, is_troubled) {
            _ if is_gathering => 5 * BREATH,
            (true, _) => PROGRESS_EVERY.saturating_sub(self.stored_at.elapsed()),
            (_, true) => CREDENTIALS_EVERY,
            // A silent holder is replaced after a time, of which nothing else would tell.
            _ if members
                .iter()
                .any(|it| !it.is_connected && status.holders.contains(&it.name)) =>
            {
                PROGRESS_EVERY
            }
            _ if placement.writer.is_some() && status.ready_nodes < status.desired_nodes => {
                PROGRESS_EVERY
            }
            _ => Duration::MAX,
        }
    }

    /// A node forgets its failure once it is let off, and would then look fit again.
    fn shun_failed_disks(&mut self, members: &mut [Member], target: &Revision) {
        self.shunned
            .retain(|_, since| since.elapsed() < SHUNNED_FOR);
        for member in members {
            if spread::has_failed(member, target) {
                self.shunned.insert(member.name.clone(), Instant::now());
            }
            member.is_lost |= self.shunned.contains_key(&member.name) && !member.has(target.pin);
        }
    }

    fn status(
        &self,
        inputs: &Inputs,
        members: &[Member],
        (rollout, holders): (Rollout, BTreeSet<NodeName>),
        error: Option<&Error>,
    ) -> Status {
        let Inputs {
            model, placement, ..
        } = inputs;
        let credentials_hint = self.engine.storage.credentials_hint(model);
        decide(Facts {
            credentials_hint,
            model,
            previous: &self.stored,
            rollout,
            holders,
            error,
            placement,
            members,
            now: SystemTime::now(),
        })
    }

    fn show(&self, inputs: &Inputs, status: Status, error: Option<&Error>) {
        let error = error.filter(|_| !status.rollout.answers(&inputs.model));
        let assignment = assignment::common(
            &inputs.model,
            &status.rollout,
            &inputs.placement,
            error,
            inputs.retries,
        );
        let shown = Arc::new(Shown {
            model: inputs.model.clone(),
            placement: inputs.placement.clone(),
            status,
            assignment,
        });
        let earlier = std::mem::replace(&mut *self.entry.shown.lock().unwrap(), shown.clone());
        if earlier
            .placement
            .groups
            .keys()
            .any(|group| !shown.placement.groups.contains_key(group))
        {
            self.engine
                .assignments_changed
                .send_modify(|journal| journal.note_withdrawal(&shown.model.key));
        } else if (&earlier.assignment, earlier.demand()) != (&shown.assignment, shown.demand()) {
            self.engine
                .assignments_changed
                .send_modify(|journal| journal.note_change(&shown.model.key));
        }
        if earlier != shown {
            self.engine.statuses_changed.send_replace(());
        }
    }

    async fn clear_up_after(&mut self, earlier: &Status) {
        let model = &self.entry.shown().model.key;
        let is_new = |kind| {
            let reason = |status: &Status| status.condition(kind).map(|it| it.reason.clone());
            self.stored
                .condition(kind)
                .filter(|_| reason(earlier) != reason(&self.stored))
        };
        match (is_new("Ready"), is_new("Degraded").filter(|it| it.holds)) {
            (_, Some(it)) => tracing::warn!(%model, reason = %it.reason, "{}", it.message),
            (Some(it), _) => tracing::info!(%model, reason = %it.reason, "{}", it.message),
            _ => {}
        }
        if let Some(it) = is_new("Warning").filter(|it| it.holds) {
            tracing::warn!(%model, reason = %it.reason, "{}", it.message);
        }
        for gone in earlier
            .rollout
            .all_revisions()
            .filter(|it| self.stored.rollout.revision(it.pin).is_none())
        {
            self.engine.forget_manifests(&self.entry, gone.pin).await;
        }
    }

    async fn watch_credentials(&mut self, inputs: &Inputs, is_troubled: bool) {
        if !is_troubled
            || self
                .credentials
                .is_some_and(|(_, read_at)| read_at.elapsed() < CREDENTIALS_EVERY)
        {
            return;
        }
        let now = self
            .engine
            .storage
            .credentials(&inputs.model)
            .await
            .ok()
            .map(|it| it.fingerprint());
        if self
            .credentials
            .replace((now, Instant::now()))
            .is_some_and(|(earlier, _)| earlier != now)
        {
            self.entry.retry_now();
        }
    }
}
