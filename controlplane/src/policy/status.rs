//! A model's status, with conditions as kstatus reads them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::SystemTime,
};

use modelcache_manifest::{
    Error, NodeName, Reason, ReplicaReport, ReplicaState, Revision, Traffic, WarningReason, human,
};

use super::{
    bottleneck::Fault,
    condition::{Cause, Conditions, name_some, origin_fallback},
    member::Member,
    placement::Placement,
    progress::{self, Rates},
    uploads, verdicts,
    writer::{WriterError, WriterRound},
};
use crate::model::{Model, Rollout, Slowest, Status};

/// How many warnings the condition's message has. `status.warnings` has them all.
const MAX_WARNINGS_IN_CONDITION: usize = 3;

pub struct Facts<'a> {
    pub model: &'a Model,
    pub previous: &'a Status,
    pub rollout: Rollout,
    pub holders: BTreeSet<NodeName>,
    /// Why the source is not resolved.
    pub error: Option<&'a Error>,
    pub placement: &'a Placement,
    /// It is added to errors that concern credentials.
    pub credentials_hint: Option<String>,
    pub members: &'a [Member],
    /// The nodes that hold up a download.
    pub faults: BTreeMap<NodeName, Fault>,
    pub rates: &'a Rates,
    pub now: SystemTime,
}

pub fn decide(facts: Facts) -> Status {
    let assessment = Assessment::of(&facts);
    let is_ready = assessment.is_ready();
    let is_stalled = !is_ready && assessment.needs_a_person();
    let is_reconciling = !is_ready && !is_stalled;
    let summary = if is_ready {
        assessment.why_ready()
    } else {
        assessment.with_serving_revisions(assessment.why_not_ready())
    };
    let mut conditions = Conditions::new(&facts.previous.conditions, facts.now)
        .add("Ready", is_ready, summary.clone())
        .add(
            "Resolved",
            assessment.target.is_some(),
            assessment.resolution(),
        )
        .add_abnormal("Reconciling", is_reconciling.then(|| summary.clone()))
        .add_abnormal("Stalled", is_stalled.then_some(summary))
        .add_abnormal(
            "Degraded",
            assessment.degradation().as_ref().map(Cause::from),
        )
        .add_abnormal("ClaimFailed", claim_failure(facts.placement))
        .add_abnormal("OriginFallback", assessment.fallback())
        .add_abnormal("SlowNode", slow_nodes(&facts.faults))
        .add_abnormal("Warning", assessment.warning());
    if let Some((is_violated, cause)) = verdicts::condition(&facts.rollout, facts.placement) {
        conditions = conditions.add(verdicts::CONDITION, is_violated, cause);
    }

    Status {
        observed_generation: facts.model.generation,
        ready_nodes: assessment.ready_count() as u32,
        desired_nodes: assessment.wanted.len() as u32,
        slowest_bytes_done: assessment.slowest_bytes_done(),
        traffic: assessment.traffic(),
        slowest: assessment.slowest(),
        groups: progress::of_groups(&facts.rollout, assessment.target, &assessment.wanted),
        conditions: conditions.finish(),
        claims: facts.placement.claims.clone(),
        rollout: facts.rollout,
        holders: facts.holders,
    }
}

/// The status of a model that has no revisions. With an `error`, its revisions are unknown.
pub fn unresolved(
    model: &Model,
    previous: &Status,
    error: Option<&Error>,
    now: SystemTime,
) -> Status {
    decide(Facts {
        model,
        previous,
        rollout: Rollout::default(),
        holders: BTreeSet::new(),
        error,
        placement: &Placement::default(),
        credentials_hint: None,
        members: &[],
        faults: BTreeMap::new(),
        rates: &Rates::default(),
        now,
    })
}

/// What several conditions need to know.
struct Assessment<'a> {
    facts: &'a Facts<'a>,
    /// The revision that the present spec has resolved to.
    target: Option<&'a Revision>,
    /// The members that should hold the model.
    wanted: Vec<&'a Member>,
    /// Those of them that do not have the target yet.
    lacking: Vec<&'a Member>,
    resolve_error: Option<Error>,
    writer_error: Option<WriterError>,
    /// Why the writer, or some lacking node, fails to get the target.
    fetch_error: Option<Error>,
    /// It is present if the target has no origin, and no copy either.
    loss: Option<Error>,
}

impl<'a> Assessment<'a> {
    fn of(facts: &'a Facts<'a>) -> Self {
        let target = if facts.rollout.is_resolved_for(facts.model) {
            facts.rollout.target()
        } else {
            None
        };
        let wanted: Vec<_> = facts
            .members
            .iter()
            .filter(|member| member.is_wanted)
            .collect();
        let has_target = |member: &Member| target.is_some_and(|target| member.has(target.pin));
        let lacking: Vec<_> = wanted
            .iter()
            .copied()
            .filter(|member| !has_target(member))
            .collect();

        let writer_error =
            target
                .zip(facts.placement.writer.as_ref())
                .and_then(|(target, writer)| {
                    WriterRound {
                        target,
                        writer,
                        members: facts.members,
                    }
                    .error(facts.rollout.run.as_ref())
                });
        let fetch_error = match &writer_error {
            Some(failure) => Some(failure.error.clone()),
            None => target.and_then(|target| node_failure(target, &lacking, facts)),
        };
        let resolve_error = facts.error.map(|error| with_hint(error.clone(), facts));
        Self {
            facts,
            target,
            wanted,
            lacking,
            resolve_error,
            writer_error,
            fetch_error,
            loss: target.and_then(|target| uploads::loss(target, facts.members)),
        }
    }

    fn ready_count(&self) -> usize {
        self.wanted.len() - self.lacking.len()
    }

    /// An error that keeps the model from being ready, whatever its nodes have.
    fn blocker(&self) -> Option<&Error> {
        let Facts {
            placement, rollout, ..
        } = self.facts;
        let ban = self
            .target
            .and_then(|it| verdicts::ban(rollout, it.pin, placement));
        let obstacle = placement.obstacle.as_ref().or(ban);
        match self.target {
            None => self.resolve_error.as_ref().or(obstacle),
            Some(target) if target.seal.is_none() => {
                obstacle.or(self.writer_error.as_ref().map(|failure| &failure.error))
            }
            Some(_) => obstacle.or(self.loss.as_ref()),
        }
    }

    fn main_error(&self) -> Option<&Error> {
        self.blocker().or(self.fetch_error.as_ref())
    }

    fn needs_a_person(&self) -> bool {
        let writer_retries = self
            .writer_error
            .as_ref()
            .is_some_and(|failure| failure.is_retried);
        !writer_retries
            && self
                .main_error()
                .is_some_and(|error| !error.reason.is_transient())
    }

    /// Why the model has no node at all, unless its groups are simply scaled to zero.
    fn vacancy(&self) -> Option<&String> {
        if self.facts.members.is_empty() {
            self.facts.placement.vacancy.as_ref()
        } else {
            None
        }
    }

    fn is_ready(&self) -> bool {
        let is_everywhere = self.lacking.is_empty() && self.vacancy().is_none();
        self.target.is_some() && self.blocker().is_none() && (is_everywhere || self.was_ready())
    }

    /// Once a generation and revision has been ready, nodes that join or fail do not undo that.
    fn was_ready(&self) -> bool {
        let Facts {
            model,
            previous,
            rollout,
            ..
        } = self.facts;
        let target_pin = |rollout: &Rollout| rollout.target().map(|target| target.pin);
        previous
            .condition("Ready")
            .is_some_and(|ready| ready.is_true)
            && previous.observed_generation == model.generation
            && target_pin(&previous.rollout) == target_pin(rollout)
    }

    fn count_text(&self) -> String {
        format!("on {} of {} nodes", self.ready_count(), self.wanted.len())
    }

    fn why_ready(&self) -> Cause {
        if self.wanted.is_empty() && self.facts.model.spec.copies == Some(0) {
            Cause::new(
                "OnDemand",
                "it has no copies; a node fetches it when a pod lands there",
            )
        } else if self.wanted.is_empty() {
            Cause::new(
                "ScaledToZero",
                "its groups have no live node; one that joins will fill",
            )
        } else if self.lacking.is_empty() {
            Cause::new("Cached", self.count_text())
        } else {
            Cause::new("Filling", self.describe_lacking())
        }
    }

    fn slowest(&self) -> Option<Slowest> {
        self.facts.rates.slowest(self.target?, &self.lacking)
    }

    /// Says what the nodes that lack the target are doing.
    fn describe_lacking(&self) -> String {
        let names_where = |is_connected: bool| {
            let members = self
                .lacking
                .iter()
                .filter(|member| member.is_connected == is_connected);
            name_some(members.map(|member| &member.name))
        };
        let mut parts = vec![self.count_text()];
        let connected = names_where(true);
        if self.is_queued() {
            parts.push(format!("it waits behind other downloads on {connected}"));
        } else if !connected.is_empty() {
            parts.push(format!("it is on its way to {connected}"));
            parts.extend(self.slowest().as_ref().and_then(progress::describe));
        }
        let silent = names_where(false);
        if !silent.is_empty() {
            parts.push(format!("no daemon is connected from {silent}"));
        }
        parts.join("; ")
    }

    /// Whether the target has only waited in the queue of each node that lacks it.
    fn is_queued(&self) -> bool {
        self.lacking.iter().all(|member| {
            self.target_replica(member).is_some_and(|replica| {
                replica.state == ReplicaState::Queued && replica.fetch.is_none()
            })
        })
    }

    /// Adds what pods get meanwhile, so that an unfinished rollout does not read as an outage.
    fn with_serving_revisions(&self, mut cause: Cause) -> Cause {
        let rollout = &self.facts.rollout;
        let Some(serving) = rollout.serving.as_ref().filter(|_| rollout.first.is_some()) else {
            return cause;
        };
        let revision = serving.pin.revision();
        if verdicts::ban(rollout, serving.pin, self.facts.placement).is_some() {
            cause.message += &format!("; new pods do not get {revision}");
        } else if !rollout.by_group.is_empty() {
            let own = rollout
                .by_group
                .iter()
                .map(|(group, pin)| format!("{} in {group}", pin.revision()));
            cause.message += &format!(
                "; new pods get {}, and {revision} elsewhere",
                name_some(own)
            );
        } else if self.target.is_none_or(|target| target.pin != serving.pin) {
            cause.message += &format!("; {revision} still serves");
        }
        cause
    }

    fn why_not_ready(&self) -> Cause {
        if let Some(error) = self.main_error() {
            error.into()
        } else if self.target.is_none() {
            resolving()
        } else if let Some(run) = &self.facts.rollout.run {
            Cause::new(
                "Writing",
                format!("the Job {} writes it on {}", run.id, run.node),
            )
        } else if self.wanted.is_empty() {
            Cause::new("NoUsableNode", self.vacancy().cloned().unwrap_or_default())
        } else if self.lacking.iter().any(|member| member.is_connected) {
            Cause::new("Fetching", self.describe_lacking())
        } else {
            Cause::new("WaitingForDaemon", self.describe_lacking())
        }
    }

    fn resolution(&self) -> Cause {
        match (self.target, &self.resolve_error) {
            (Some(target), _) => Cause::new("Resolved", describe(target)),
            (None, Some(error)) => error.into(),
            (None, None) => resolving(),
        }
    }

    /// Any failure: of the target, of another revision on any member, or of a claim.
    fn degradation(&self) -> Option<Error> {
        let facts = self.facts;
        let of_any_revision = || {
            let members: Vec<_> = facts.members.iter().collect();
            facts
                .rollout
                .all_revisions()
                .find_map(|revision| node_failure(revision, &members, facts))
        };
        // A lack of copies is named with the failure that has caused it. If that needs a person, it
        // keeps its reason, by which `wait` knows to give up.
        let failure = self.fetch_error.clone().or_else(of_any_revision);
        let risk = uploads::risk(&facts.rollout, facts.members).map(|risk| match &failure {
            Some(cause) if risk.reason == Reason::SingleCopy => {
                let reason = if cause.reason.is_transient() {
                    risk.reason
                } else {
                    cause.reason
                };
                Error::new(reason, format!("{risk}. Also, {cause}"))
            }
            _ => risk,
        });
        risk.or(failure)
            .or_else(|| facts.placement.claim_error.clone())
    }

    fn target_replica(&self, member: &'a Member) -> Option<&'a ReplicaReport> {
        member.replica(self.target?.pin)
    }

    fn fallback(&self) -> Option<Cause> {
        let falls_back = |member: &&'a Member| {
            self.target_replica(member)
                .is_some_and(|replica| replica.is_fallback)
        };
        let nodes = name_some(
            self.facts
                .members
                .iter()
                .filter(falls_back)
                .map(|member| &member.name),
        );
        if nodes.is_empty() {
            None
        } else {
            Some(origin_fallback(&nodes))
        }
    }

    /// The gravest warnings. Mere advice raises no condition.
    fn warning(&self) -> Option<Cause> {
        self.target?;
        let mut warnings = self.facts.rollout.all_warnings(&self.facts.model.spec);
        warnings.retain(|warning| warning.reason != WarningReason::Advice);
        warnings.truncate(MAX_WARNINGS_IN_CONDITION);
        let messages: Vec<_> = warnings
            .iter()
            .map(|warning| warning.message.as_str())
            .collect();
        Some(Cause {
            reason: warnings.first()?.reason.to_string(),
            message: messages.join(". Also, "),
        })
    }

    fn slowest_bytes_done(&self) -> u64 {
        let bytes_done = |member| {
            self.target_replica(member)
                .map_or(0, |replica| replica.bytes_done)
        };
        self.wanted
            .iter()
            .copied()
            .map(bytes_done)
            .min()
            .unwrap_or(0)
    }

    fn traffic(&self) -> Traffic {
        let mut sum = Traffic::default();
        for replica in self
            .facts
            .members
            .iter()
            .filter_map(|member| self.target_replica(member))
        {
            sum.origin_bytes = sum
                .origin_bytes
                .saturating_add(replica.traffic.origin_bytes);
            sum.peer_bytes = sum.peer_bytes.saturating_add(replica.traffic.peer_bytes);
        }
        sum
    }
}

/// Why pods cannot mount the model in one of its groups.
fn claim_failure(placement: &Placement) -> Option<Cause> {
    let lacks_a_claim = placement.claims.len() < placement.groups.len();
    placement
        .claim_error
        .as_ref()
        .filter(|_| lacks_a_claim)
        .map(Cause::from)
}

fn with_hint(error: Error, facts: &Facts) -> Error {
    match &facts.credentials_hint {
        Some(hint) if error.concerns_credentials => {
            Error::new(error.reason, format!("{error} ({hint})"))
        }
        _ => error,
    }
}

/// One failure of these nodes, with the names of all that fail for the same reason. A failure that
/// needs a person is preferred to one that may pass.
fn node_failure(revision: &Revision, members: &[&Member], facts: &Facts) -> Option<Error> {
    let mut failures = Vec::new();
    for member in members {
        // The failure of a writer's run is left out, since the run reports it.
        if let Some(replica) = member.replica(revision.pin)
            && replica.run.is_none()
            && let Some(error) = replica.state.error()
        {
            failures.push((&member.name, error));
        }
    }
    let (_, worst) = *failures
        .iter()
        .min_by_key(|(_, error)| error.reason.is_transient())?;
    let alike = failures
        .iter()
        .filter(|(_, error)| error.reason == worst.reason);
    let nodes = name_some(alike.map(|(node, _)| node));
    let error = if worst.reason == Reason::SourceChanged && is_named_explicitly(revision, facts) {
        let message = format!(
            "neither a node nor the origin has revision {} any more; use another revision",
            revision.pin.revision()
        );
        Error::new(worst.reason, message)
    } else {
        worst.clone()
    };
    Some(with_hint(error.about(format!("on {nodes}")), facts))
}

/// Whether a pod or the spec asks for this very revision, so that a refresh is no remedy.
fn is_named_explicitly(revision: &Revision, facts: &Facts) -> bool {
    facts.model.spec.revision.is_some() || facts.rollout.earlier.contains(revision)
}

/// The nodes that have the gravest of these faults.
fn slow_nodes(faults: &BTreeMap<NodeName, Fault>) -> Option<Cause> {
    let gravest = faults.values().min()?;
    let (reason, what, remedy) = match gravest {
        Fault::Stuck => (
            "Stuck",
            "the download makes no progress",
            "see the daemon's log, and check its disk",
        ),
        Fault::SlowLink => (
            "SlowLink",
            "transfers with peers are far slower than elsewhere",
            "check its network, its disk and bandwidth.peers",
        ),
        Fault::SlowOriginLink => (
            "SlowOriginLink",
            "the origin is far slower than on other nodes",
            "check its way to the origin, and bandwidth.origin",
        ),
    };
    let nodes = faults.iter().filter(|(_, fault)| *fault == gravest);
    let nodes = name_some(nodes.map(|(node, _)| node));
    let message = format!("on {nodes}: {what}, so the other nodes go on without it; {remedy}");
    Some(Cause::new(reason, message))
}

fn resolving() -> Cause {
    Cause::new("Resolving", "asking the origin what the source holds")
}

fn describe(revision: &Revision) -> String {
    let name = revision.pin.revision();
    let files = match revision.files {
        0 => return format!("revision {name}, which a writer is to make"),
        1 => "1 file".into(),
        count => format!("{count} files"),
    };
    let commit = revision
        .commit
        .as_ref()
        .map(|commit| format!(", commit {commit}"))
        .unwrap_or_default();
    format!(
        "revision {name}{commit}: {files}, {}",
        human(revision.bytes)
    )
}
