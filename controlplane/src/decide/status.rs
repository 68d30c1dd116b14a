//! A model's conditions, as kstatus reads them.

use std::{collections::BTreeSet, time::SystemTime};

use modelcache_manifest::{Error, NodeName, Revision, Traffic, Warning, WarningReason, human};

use super::{Member, Placement, writing};
use crate::model::{Condition, Model, Rollout, Status};

const NODES_NAMED: usize = 3;
const WARNINGS_SHOWN: usize = 3;

pub struct Facts<'a> {
    pub model: &'a Model,
    pub previous: &'a Status,
    pub rollout: Rollout,
    pub holders: BTreeSet<NodeName>,
    /// Why the source is not resolved.
    pub error: Option<&'a Error>,
    pub placement: &'a Placement,
    /// Added to a message about access.
    pub credentials_hint: Option<String>,
    pub members: &'a [Member],
    pub now: SystemTime,
}

/// A reason and a message.
#[derive(Clone)]
pub struct Why(pub String, pub String);

impl Why {
    pub fn new(reason: &str, message: impl Into<String>) -> Self {
        Self(reason.into(), message.into())
    }
}

impl From<&Error> for Why {
    fn from(error: &Error) -> Self {
        Self::new(error.reason.as_str(), &error.message)
    }
}

/// Keeps the time of the last change for as long as `holds` stays the same.
pub fn condition(
    previous: &[Condition],
    now: SystemTime,
    kind: &str,
    holds: bool,
    why: Why,
) -> Condition {
    let unchanged = previous
        .iter()
        .find(|it| it.kind == kind && it.holds == holds)
        .map(|it| it.since.clone());
    let since = unchanged.unwrap_or_else(|| humantime::format_rfc3339_seconds(now).to_string());
    Condition {
        kind: kind.into(),
        holds,
        reason: why.0,
        message: why.1,
        since,
    }
}

/// A few names, so that a message stays short on a thousand nodes.
pub fn some_of<T: ToString>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let shown = names
        .by_ref()
        .take(NODES_NAMED)
        .map(|name| name.to_string())
        .collect::<Vec<_>>()
        .join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

pub fn decide(facts: Facts) -> Status {
    let Facts {
        model, previous, ..
    } = facts;
    let members: Vec<_> = facts
        .members
        .iter()
        .filter(|member| member.is_wanted)
        .collect();
    let target = facts
        .rollout
        .target()
        .filter(|_| facts.rollout.answers(model));
    let lacking: Vec<_> = members
        .iter()
        .copied()
        .filter(|it| !target.is_some_and(|target| it.has(target.pin)))
        .collect();
    let ready = members.len() - lacking.len();
    let desired = members.len();
    let hinted = |error: Error| match &facts.credentials_hint {
        Some(hint) if error.concerns_credentials => {
            Error::new(error.reason, format!("{error} ({hint})"))
        }
        _ => error,
    };
    let run = facts.rollout.run.as_ref();
    let writer = target.zip(facts.placement.writer.as_ref());
    let of_writer = writer.and_then(|writer| writing::trouble(run, writer, facts.members));
    let is_retried = of_writer.as_ref().is_some_and(|it| it.is_retried);
    let of_writer = of_writer.map(|it| it.error);
    let failure = of_writer.clone().or_else(|| {
        target
            .and_then(|target| node_failure(target, &lacking))
            .map(hinted)
    });
    let everyone: Vec<_> = facts.members.iter().collect();
    let any_failure = || {
        facts
            .rollout
            .all_revisions()
            .find_map(|revision| node_failure(revision, &everyone))
    };
    let degradation = failure
        .clone()
        .or_else(|| any_failure().map(hinted))
        .or(facts.placement.claim_error.clone());
    let error = facts.error.cloned().map(hinted);
    let blocker = error
        .as_ref()
        .filter(|_| target.is_none())
        .or(facts.placement.obstacle.as_ref());
    let blocker = blocker.or(of_writer
        .as_ref()
        .filter(|_| target.is_some_and(|it| it.seal.is_none())));
    let trouble = blocker.or(failure.as_ref());

    let vacancy = facts
        .placement
        .vacancy
        .as_ref()
        .filter(|_| facts.members.is_empty());
    let is_ready = target.is_some()
        && blocker.is_none()
        && ((lacking.is_empty() && vacancy.is_none()) || was_ready(&facts));
    let count = format!("on {ready} of {desired} nodes");
    let summary = match trouble {
        _ if is_ready && desired == 0 && model.spec.copies == Some(0) => Why::new(
            "OnDemand",
            "it has no copies; a node fetches it when a pod lands there",
        ),
        _ if is_ready && desired == 0 => Why::new(
            "ScaledToZero",
            "its groups have no live node; one that joins will fill",
        ),
        _ if is_ready && lacking.is_empty() => Why::new("Cached", count),
        _ if is_ready => Why::new(
            "Filling",
            format!("{count}; it is on its way to {}", names(&lacking)),
        ),
        Some(trouble) => trouble.into(),
        None if target.is_none() => resolving(),
        None if let Some(run) = run => Why::new(
            "Writing",
            format!("the Job {} writes it on {}", run.id, run.node),
        ),
        None if members.is_empty() => {
            Why::new("NoUsableNode", vacancy.cloned().unwrap_or_default())
        }
        None if lacking.iter().any(|member| member.is_connected) => Why::new("Fetching", count),
        None => Why::new(
            "WaitingForDaemon",
            format!("{count}; no daemon is connected from {}", names(&lacking)),
        ),
    };
    let resolution = match (target, &error) {
        (Some(target), _) => Why::new("Resolved", describe(target)),
        (None, Some(error)) => error.into(),
        (None, None) => resolving(),
    };
    let copies = || {
        facts
            .members
            .iter()
            .filter_map(|member| Some((&member.name, member.copy(target?.pin)?)))
    };
    let fallen_back: Vec<_> = copies()
        .filter(|(_, copy)| copy.is_fallback)
        .map(|(name, _)| name)
        .collect();
    let is_stalled =
        !is_ready && !is_retried && trouble.is_some_and(|trouble| !trouble.reason.is_transient());
    let abnormal = |why: Option<Why>| {
        (
            why.is_some(),
            why.unwrap_or_else(|| Why::new("AsExpected", "")),
        )
    };
    let conditions = [
        ("Ready", (is_ready, summary.clone())),
        ("Resolved", (target.is_some(), resolution)),
        (
            "Reconciling",
            abnormal((!is_ready && !is_stalled).then(|| summary.clone())),
        ),
        ("Stalled", abnormal(is_stalled.then_some(summary))),
        ("Degraded", abnormal(degradation.as_ref().map(Into::into))),
        (
            "OriginFallback",
            abnormal((!fallen_back.is_empty()).then(|| fallback(&some_of(&fallen_back)))),
        ),
        (
            "Warning",
            abnormal(target.and_then(|_| gravest(&facts.rollout.all_warnings(&model.spec)))),
        ),
    ];

    let done = |member: &&Member| {
        target
            .and_then(|target| member.copy(target.pin))
            .map_or(0, |copy| copy.bytes_done)
    };
    Status {
        observed_generation: model.generation,
        ready_nodes: ready as u32,
        desired_nodes: desired as u32,
        slowest_bytes_done: members.iter().map(done).min().unwrap_or(0),
        traffic: copies().fold(Traffic::default(), |sum, (_, copy)| Traffic {
            origin_bytes: sum.origin_bytes.saturating_add(copy.traffic.origin_bytes),
            peer_bytes: sum.peer_bytes.saturating_add(copy.traffic.peer_bytes),
        }),
        conditions: conditions
            .map(|(kind, (holds, why))| {
                condition(&previous.conditions, facts.now, kind, holds, why)
            })
            .into(),
        rollout: facts.rollout,
        holders: facts.holders,
        claims: facts.placement.claims.clone(),
    }
}

/// The status of a model that has no revisions, or with `error` of one whose revisions are not known.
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
        now,
    })
}

/// Once this generation and revision has been ready, nodes that join or fail do not take that back.
fn was_ready(facts: &Facts) -> bool {
    let pin = |rollout: &Rollout| rollout.target().map(|target| target.pin);
    facts
        .previous
        .condition("Ready")
        .is_some_and(|ready| ready.holds)
        && facts.previous.observed_generation == facts.model.generation
        && pin(&facts.previous.rollout) == pin(&facts.rollout)
}

/// One that needs a person comes before one that may pass.
fn node_failure(target: &Revision, lacking: &[&Member]) -> Option<Error> {
    let failures = lacking
        .iter()
        .filter_map(|member| Some((member, member.failure(target.pin)?)));
    // The failure of a writer's run is told once, as the run's.
    let failures = failures.filter(|(member, _)| {
        member
            .copy(target.pin)
            .is_some_and(|copy| copy.run.is_none())
    });
    let (_, worst) = failures
        .clone()
        .min_by_key(|(_, error)| error.reason.is_transient())?;
    let alike = failures
        .filter(|(_, error)| error.reason == worst.reason)
        .map(|(member, _)| &member.name);
    Some(worst.clone().about(format!("on {}", some_of(alike))))
}

/// They are sorted. `status.warnings` has them all.
fn gravest(warnings: &[Warning]) -> Option<Why> {
    let grave: Vec<_> = warnings
        .iter()
        .filter(|it| it.reason != WarningReason::Advice)
        .take(WARNINGS_SHOWN)
        .collect();
    let messages: Vec<_> = grave.iter().map(|it| it.message.as_str()).collect();
    Some(Why(
        grave.first()?.reason.to_string(),
        messages.join(". Also, "),
    ))
}

fn names(members: &[&Member]) -> String {
    some_of(members.iter().map(|member| &member.name))
}

pub fn fallback(nodes: &str) -> Why {
    let remedy = "let the daemons reach each other's port; their logs name the peers that failed";
    Why::new(
        "NoUsablePeer",
        format!("{nodes} read the origin for want of a usable peer; {remedy}"),
    )
}

fn resolving() -> Why {
    Why::new("Resolving", "asking the origin what the source holds")
}

fn describe(revision: &Revision) -> String {
    if revision.files == 0 {
        return format!(
            "revision {}, which a writer is to make",
            revision.pin.revision()
        );
    }
    let commit = revision
        .commit
        .as_ref()
        .map(|commit| format!(", commit {commit}"))
        .unwrap_or_default();
    let files = if revision.files == 1 {
        "1 file".into()
    } else {
        format!("{} files", revision.files)
    };
    format!(
        "revision {}{commit}: {files}, {}",
        revision.pin.revision(),
        human(revision.bytes)
    )
}
