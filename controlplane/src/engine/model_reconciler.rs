//! The task of one model. Each round gathers the inputs, asks the policy, stores the status, and
//! only then updates the snapshot that daemons and callers see.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant, SystemTime},
};

use modelcache_manifest::{Assignment, Digest, Error, Name, NodeName, Reason, Result, Revision};

use super::{
    entry::{Inputs, ModelEntry, ModelSnapshot},
    judge::Judge,
    manifests::Manifests,
    models::Models,
    nodes::{Nodes, min_interval},
    resolver::Resolver,
    router::Router,
    sources::Sources,
};
use crate::{
    clock::unix_time,
    model::{Model, Rollout, Run, Status},
    policy::{
        assignment::{self, Demand},
        bottleneck::Fault,
        member::Member,
        progress::Rates,
        promotion::Promoter,
        rollout::{self, Resolution},
        spread,
        status::{self, Facts},
        uploads, verdicts,
        writer::WriterRound,
    },
    storage::Storage,
};

/// The delay before each round, so that one round covers the reports of many nodes.
const DEBOUNCE: Duration = Duration::from_millis(20);
const MAX_MEMBER_CHANGE_DELAY: Duration = Duration::from_secs(3);
/// A status that differs only in progress and counts is stored at most this often.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
/// How often a failing model's credentials are read, to notice a change. Secrets are not watched.
const CREDENTIALS_POLL_INTERVAL: Duration = Duration::from_secs(3);
const STORE_RETRY_DELAY: Duration = Duration::from_secs(1);
/// How long a node whose disk has failed this model is not chosen to hold it.
const DISK_FAILURE_REMEMBERED_FOR: Duration = Duration::from_secs(600);

pub struct ModelReconciler {
    entry: Arc<ModelEntry>,
    models: Arc<Models>,
    nodes: Arc<Nodes>,
    manifests: Arc<Manifests>,
    storage: Arc<dyn Storage>,
    sources: Arc<Sources>,
    resolver: Resolver,
    judge: Judge,
    router: Router,
    rates: Rates,
    /// A resolution that is not in the stored rollout yet.
    resolution: Option<Resolution>,
    /// The node that has received that revision, if it is an upload.
    receiver: Option<NodeName>,
    /// See [`uploads::protected`].
    protected: Vec<String>,
    stored: Status,
    /// When the status was last stored, or its progress was last put off.
    stored_at: Instant,
    disk_failed_at: HashMap<NodeName, Instant>,
    credentials: Option<CredentialsRead>,
    /// How many nodes the last round covered.
    member_count: usize,
}

struct CredentialsRead {
    /// It is `None` if they could not be read.
    fingerprint: Option<Digest>,
    at: Instant,
}

/// The model's revisions, and the nodes that are chosen to hold them.
struct Decision {
    rollout: Rollout,
    holders: BTreeSet<NodeName>,
}

impl ModelReconciler {
    pub fn new(
        entry: Arc<ModelEntry>,
        stored: Status,
        sources: Arc<Sources>,
        router: Router,
    ) -> Self {
        Self {
            entry,
            models: sources.models.clone(),
            nodes: sources.nodes.clone(),
            manifests: sources.manifests.clone(),
            storage: sources.storage.clone(),
            sources,
            receiver: None,
            protected: Vec::new(),
            resolver: Resolver::default(),
            judge: Judge::default(),
            router,
            rates: Rates::default(),
            resolution: None,
            stored,
            stored_at: Instant::now(),
            disk_failed_at: HashMap::new(),
            credentials: None,
            member_count: 0,
        }
    }

    pub async fn run(mut self) {
        loop {
            let requeue_after = self.reconcile().await;
            let woken = until_woken(&self.entry, self.member_count, requeue_after);
            tokio::select! {
                resolution = self.resolver.outcome() => self.resolution = resolution,
                () = self.judge.finish() => {}
                () = woken => {}
            }
        }
    }

    /// Returns how long the task may sleep if nothing wakes it.
    async fn reconcile(&mut self) -> Duration {
        // The upload is taken first, so that the inputs have its seal.
        if let Some(uploaded) = self.entry.take_upload() {
            self.resolution = Some(uploaded.resolution);
            self.receiver = Some(uploaded.receiver);
        }
        let mut inputs = self.entry.inputs();
        let given_placement = inputs.placement.clone();
        inputs.placement =
            uploads::with_former_groups(inputs.placement, &inputs.model, &self.stored.rollout);
        let mut members = self.nodes.members(&inputs.model.key, &inputs.placement);
        // The reason for having no members is given before they go, so it may just have been
        // missed.
        if members.is_empty() && self.entry.inputs().placement != given_placement {
            return Duration::ZERO;
        }
        self.member_count = members.len();
        let decision = self.decide(&inputs, &mut members);
        self.protected = uploads::protected(&inputs.model.spec, &decision.rollout, &members);
        let releases_a_group = !decision
            .rollout
            .keeping_groups
            .is_superset(&inputs.placement.former_groups);
        let route_again_after = self
            .router
            .update(&self.entry, &self.stored.rollout, &members)
            .await;

        let needs_resolving = !decision.rollout.is_resolved_for(&inputs.model)
            || rollout::is_outdated(&decision.rollout, &members);
        self.resolver.follow(&inputs);
        if needs_resolving {
            self.resolver
                .start(&self.sources, &self.entry, &inputs.model);
        } else {
            self.resolver.cancel();
        }

        let error = self.resolver.error.clone();
        let status = self.status(&inputs, &members, decision, error.as_ref());
        if let Err(error) = self.store_and_show(&inputs, &status, error.as_ref()).await {
            tracing::error!("{error}");
            let stored = Decision {
                rollout: self.stored.rollout.clone(),
                holders: self.stored.holders.clone(),
            };
            self.show(
                &inputs,
                self.status(&inputs, &members, stored, Some(&error)),
                Some(&error),
            );
            return STORE_RETRY_DELAY;
        }
        let judge_again_after = self.start_judging(&inputs, &members);
        self.resolution = None;
        self.receiver = None;
        if !needs_resolving || self.resolver.has_tried() {
            self.entry.attempted.send_replace(inputs.retries);
        }

        let replica_errors = members
            .iter()
            .flat_map(|member| &member.replicas)
            .filter_map(|replica| replica.state.error());
        let may_lack_credentials = error
            .iter()
            .chain(replica_errors)
            .any(|error| !matches!(error.reason, Reason::NoSpace | Reason::AwaitingUpload));
        if may_lack_credentials {
            self.retry_if_credentials_changed(&inputs.model).await;
        }

        let requeue_after = if releases_a_group {
            Duration::ZERO
        } else if status != self.stored {
            PROGRESS_INTERVAL.saturating_sub(self.stored_at.elapsed())
        } else if may_lack_credentials {
            CREDENTIALS_POLL_INTERVAL
        } else if depends_on_time(&inputs, &status, &members) {
            PROGRESS_INTERVAL
        } else {
            Duration::MAX
        };
        requeue_after.min(route_again_after).min(judge_again_after)
    }

    /// Call it once the rollout is stored. A resolution may have brought new signatures.
    fn start_judging(&mut self, inputs: &Inputs, members: &[Member]) -> Duration {
        self.judge.verdicts.clear();
        let resolved = self.resolution.as_ref().map(|it| it.revision.pin);
        for pin in self
            .entry
            .take_revisions_to_judge()
            .into_iter()
            .chain(resolved)
        {
            self.judge.repeat_now(pin);
        }
        let rollout = &self.stored.rollout;
        self.judge.follow(
            &self.sources,
            &self.entry,
            rollout,
            &inputs.placement,
            members,
        )
    }

    /// Advances the rollout, and marks the members that should hold the model.
    fn decide(&mut self, inputs: &Inputs, members: &mut [Member]) -> Decision {
        let Inputs {
            model,
            placement,
            seals,
            ..
        } = inputs;
        let mut rollout = match &self.resolution {
            Some(resolution) if model.asks_for(resolution.key, &resolution.version) => {
                rollout::apply_resolution(&self.stored.rollout, resolution.clone())
            }
            _ => self.stored.rollout.clone(),
        };
        verdicts::record(&mut rollout, &self.judge.verdicts, placement);

        let mut holders = BTreeSet::new();
        if let Some(target) = rollout.target() {
            self.mark_failed_disks(members, target);
            self.rates.update(target.pin, members, Instant::now());
            if let Some(copies) = model.spec.copies {
                holders = self.choose_holders(inputs, copies, &rollout, target, members);
            }
        }
        let demand = Demand {
            model,
            rollout: &rollout,
            holders: &holders,
            placement,
        };
        let faults = self.router.faults();
        for member in members.iter_mut() {
            member.is_wanted = demand.wants(&member.name, &member.group);
            member.is_sick |= faults.get(&member.name) == Some(&Fault::Stuck);
        }
        let promoter = Promoter {
            members,
            placement,
            threshold: model.spec.promotion_threshold(),
            now: unix_time(),
        };
        let mut rollout = rollout::advance(rollout, seals, &promoter);
        rollout::record_groups(&mut rollout, &model.spec);
        rollout.had_credentials |= placement.has_credentials && model.key.is_cluster_wide();
        rollout.keeping_groups = uploads::keeping_groups(&rollout, placement, members);
        rollout.run = next_writer_run(inputs, &rollout, members);
        Decision { rollout, holders }
    }

    /// The node that has just received an upload counts as a holder, though it has not reported.
    fn choose_holders(
        &self,
        inputs: &Inputs,
        copies: u32,
        rollout: &Rollout,
        target: &Revision,
        members: &[Member],
    ) -> BTreeSet<NodeName> {
        let former_groups = &inputs.placement.former_groups;
        let mut members = Cow::Borrowed(members);
        if !former_groups.is_empty() {
            members
                .to_mut()
                .retain(|member| !former_groups.contains(&member.group));
        }

        let mut previous = self.stored.holders.clone();
        previous.extend(self.receiver.clone());
        let can_hold =
            |member: &Member| spread::can_hold(member, target, previous.contains(&member.name));
        let copies = uploads::copies_per_group(copies, rollout, &members, can_hold);
        spread::holders(&inputs.model.key, copies, target, &members, &previous)
    }

    /// Counts a node as lost for a while after its disk has failed. The node itself forgets that
    /// failure as soon as it is no longer a holder, and would then look fit again.
    fn mark_failed_disks(&mut self, members: &mut [Member], target: &Revision) {
        self.disk_failed_at
            .retain(|_, time| time.elapsed() < DISK_FAILURE_REMEMBERED_FOR);
        for member in members {
            if spread::has_disk_failure(member, target) {
                self.disk_failed_at
                    .insert(member.name.clone(), Instant::now());
            }
            if self.disk_failed_at.contains_key(&member.name) && !member.has(target.pin) {
                member.is_lost = true;
            }
        }
    }

    fn status(
        &self,
        inputs: &Inputs,
        members: &[Member],
        decision: Decision,
        error: Option<&Error>,
    ) -> Status {
        status::decide(Facts {
            model: &inputs.model,
            previous: &self.stored,
            rollout: decision.rollout,
            holders: decision.holders,
            error,
            placement: &inputs.placement,
            credentials_hint: self.storage.credentials_hint(&inputs.model),
            members,
            faults: self.router.faults(),
            rates: &self.rates,
            now: SystemTime::now(),
        })
    }

    /// Shows the status, after storing it if that is due.
    async fn store_and_show(
        &mut self,
        inputs: &Inputs,
        status: &Status,
        error: Option<&Error>,
    ) -> Result<()> {
        let is_old = self.stored_at.elapsed() >= PROGRESS_INTERVAL;
        let is_lost = self.entry.is_status_lost.swap(false, Relaxed) && is_old;
        let mut has_progress = is_old && *status != self.stored;
        // Progress is put off during a backlog, since it would delay other models' rollouts.
        if has_progress && self.storage.has_status_backlog() {
            has_progress = false;
            self.stored_at = Instant::now();
        }
        if !has_progress && !is_lost && !status.differs_materially(&self.stored) {
            self.show(inputs, status.clone(), error);
            return Ok(());
        }

        self.storage
            .save_status(&inputs.model, &self.stored, status)
            .await?;
        let previous = std::mem::replace(&mut self.stored, status.clone());
        self.stored_at = Instant::now();
        self.show(inputs, status.clone(), error);
        // A compile cache's conditions ask nothing of a person, since the next pod replaces it.
        if !inputs.model.key.is_compile_cache() {
            log_changed_conditions(&previous, status);
        }
        for revision in previous.rollout.all_revisions() {
            if status.rollout.revision(revision.pin).is_none() {
                self.manifests.remove(&self.entry, revision.pin).await;
            }
        }
        Ok(())
    }

    fn show(&self, inputs: &Inputs, status: Status, error: Option<&Error>) {
        let Inputs {
            model,
            placement,
            retries,
            ..
        } = inputs;
        let error = if status.rollout.is_resolved_for(model) {
            None
        } else {
            error
        };
        let assignment = Assignment {
            protected: self.protected.clone(),
            ..assignment::common(model, &status.rollout, placement, error, *retries)
        };
        let snapshot = ModelSnapshot {
            model: model.clone(),
            placement: placement.clone(),
            status,
            assignment,
        };
        self.models.update(&self.entry, snapshot);
    }

    async fn retry_if_credentials_changed(&mut self, model: &Model) {
        if self
            .credentials
            .as_ref()
            .is_some_and(|read| read.at.elapsed() < CREDENTIALS_POLL_INTERVAL)
        {
            return;
        }
        let fingerprint = self
            .storage
            .credentials(model)
            .await
            .ok()
            .map(|credentials| credentials.fingerprint());
        let previous = self.credentials.replace(CredentialsRead {
            fingerprint,
            at: Instant::now(),
        });
        if previous.is_some_and(|previous| previous.fingerprint != fingerprint) {
            self.entry.retry_now();
        }
    }
}

/// Waits until the next round is due.
///
/// A node that connects concerns every model of its group, and after a change of leader all nodes
/// do. So such a change waits ten times as long as any other.
async fn until_woken(entry: &ModelEntry, members: usize, requeue_after: Duration) {
    tokio::time::sleep(DEBOUNCE + min_interval(members)).await;
    let members_changed = async {
        tokio::time::sleep((9 * min_interval(members)).min(MAX_MEMBER_CHANGE_DELAY)).await;
        entry.members_changed.notified().await;
    };
    tokio::select! {
        _ = tokio::time::timeout(requeue_after, entry.wake.notified()) => {}
        () = members_changed => {}
    }
}

fn next_writer_run(inputs: &Inputs, rollout: &Rollout, members: &[Member]) -> Option<Run> {
    let round = WriterRound {
        target: rollout.writer_target(&inputs.model)?,
        writer: inputs.placement.writer.as_ref()?,
        members,
    };

    let new_id = Name::slug(
        &format!("write-{}", inputs.model.key.name),
        &format!("{:08x}", fastrand::u32(..)),
    );
    round.next_run(rollout.run.as_ref(), unix_time(), new_id)
}

/// Whether the decision may change with no event at all. A silent holder is replaced after a time,
/// and a writer's failed run is retried after one. A rollout also leaves a silent node behind,
/// and its copy of an upload stops counting.
fn depends_on_time(inputs: &Inputs, status: &Status, members: &[Member]) -> bool {
    let has_silent_holder = members
        .iter()
        .any(|member| !member.is_connected && status.holders.contains(&member.name));
    let awaits_writer =
        inputs.placement.writer.is_some() && status.ready_nodes < status.desired_nodes;
    let is_rolling_out = status.rollout.next.is_some() || !status.rollout.by_group.is_empty();
    let has_uploads = !status.rollout.keeping_groups.is_empty();
    let may_fall_sick = members
        .iter()
        .any(|member| !member.is_connected && !member.is_sick);
    has_silent_holder || awaits_writer || ((is_rolling_out || has_uploads) && may_fall_sick)
}

fn log_changed_conditions(previous: &Status, status: &Status) {
    let changed = |type_| {
        let condition = status.condition(type_)?;
        let had_same_reason = previous
            .condition(type_)
            .is_some_and(|old| old.reason == condition.reason);
        if had_same_reason {
            None
        } else {
            Some(condition)
        }
    };
    if let Some(degraded) = changed("Degraded").filter(|condition| condition.is_true) {
        tracing::warn!(reason = %degraded.reason, "{}", degraded.message);
    } else if let Some(ready) = changed("Ready") {
        tracing::info!(reason = %ready.reason, "{}", ready.message);
    }
    if let Some(warning) = changed("Warning").filter(|condition| condition.is_true) {
        tracing::warn!(reason = %warning.reason, "{}", warning.message);
    }
    if let Some(violation) = changed(verdicts::CONDITION).filter(|it| it.is_true) {
        tracing::warn!(reason = %violation.reason, "{}", violation.message);
    }
    // The message names the nodes, so a further one changes it and not the reason.
    if let Some(slow) = status.condition("SlowNode").filter(|slow| slow.is_true)
        && previous
            .condition("SlowNode")
            .is_none_or(|old| old.message != slow.message)
    {
        tracing::warn!(reason = %slow.reason, "{}", slow.message);
    }
}
