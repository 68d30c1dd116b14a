//! Decides what follows from a model's ModelPolicies: which revisions are to be judged, which are
//! forbidden, and what the model's status says of that.

use std::collections::{BTreeMap, BTreeSet};

use modelcache_manifest::{
    CURRENT, Digest, Error, Forbidden, Name, PinId, Policy, Revision, Verification,
};

use super::{
    condition::Cause,
    member::Member,
    placement::{AppliedPolicy, Placement, PodMount},
};
use crate::model::{Finding, Rollout, Verdict};

pub const CONDITION: &str = "PolicyViolated";
/// How many pods the condition names for one revision.
const MAX_PODS: usize = 10;
const MAX_REVISIONS_IN_CONDITION: usize = 3;

pub fn policies(placement: &Placement) -> impl Iterator<Item = &Policy> {
    placement.policies.iter().map(|applied| &*applied.policy)
}

pub fn enforced(placement: &Placement) -> impl Iterator<Item = &Policy> {
    policies(placement).filter(|policy| !policy.only_warns)
}

/// See [`Finding::inputs`]. The policy's action is left out, since it changes no finding.
pub fn inputs(policy: &Policy, revision: &Revision, is_live: bool) -> Digest {
    let rules = (
        &policy.allowed_sources,
        &policy.denied_files,
        &policy.signers,
    );
    let inputs = (rules, revision.seal, &revision.identity.source, is_live);
    Digest::of(serde_json::to_vec(&inputs).expect("these are plain data"))
}

/// The policy's finding, unless that is out of date.
fn current<'a>(rollout: &'a Rollout, revision: &Revision, policy: &Policy) -> Option<&'a Finding> {
    let inputs = inputs(policy, revision, rollout.is_live(revision.pin));
    let mut findings = rollout.verdicts.get(&revision.pin)?.findings.iter();
    findings.find(|finding| finding.policy == policy.name && finding.inputs == inputs)
}

/// Whether the revision was judged without its contents, which a node could now tell.
fn awaits_contents(rollout: &Rollout, pin: PinId, members: &[Member]) -> bool {
    rollout
        .verdicts
        .get(&pin)
        .is_some_and(|it| it.is_provisional)
        && members.iter().any(|member| member.has(pin))
}

/// The revisions that are to be judged now, the serving one first.
pub fn due<'a>(
    rollout: &'a Rollout,
    placement: &Placement,
    members: &[Member],
) -> Vec<&'a Revision> {
    let is_due = |revision: &&Revision| {
        policies(placement).any(|policy| current(rollout, revision, policy).is_none())
            || awaits_contents(rollout, revision.pin, members)
    };
    rollout.all_revisions().filter(is_due).collect()
}

/// Records new verdicts, and drops the findings of policies that no longer apply. Any other finding
/// stands until its revision is judged again, but one that is out of date begins no enforcement.
pub fn record(rollout: &mut Rollout, new: &BTreeMap<PinId, Verdict>, placement: &Placement) {
    let mut verdicts = std::mem::take(&mut rollout.verdicts);
    verdicts.extend(new.clone());
    verdicts.retain(|pin, verdict| {
        let Some(revision) = rollout.revision(*pin) else {
            return false;
        };
        verdict.findings.retain_mut(|finding| {
            let Some(policy) = policies(placement).find(|it| it.name == finding.policy) else {
                return false;
            };
            let is_current = finding.inputs == inputs(policy, revision, rollout.is_live(*pin));
            finding.is_enforced = !policy.only_warns && (finding.is_enforced || is_current);
            true
        });
        !verdict.findings.is_empty()
    });
    for revision in rollout.all_revisions_mut() {
        let verdict = verdicts.get(&revision.pin);
        if revision.seal.is_some() && verdict.is_some_and(|it| !it.signers().is_empty()) {
            revision.verification = Verification::Verified;
        }
    }
    rollout.verdicts = verdicts;
}

/// Whether the revision may begin to serve.
pub fn may_promote(
    rollout: &Rollout,
    revision: &Revision,
    placement: &Placement,
    members: &[Member],
) -> bool {
    enforced(placement).all(|policy| {
        current(rollout, revision, policy).is_some_and(|finding| finding.violation.is_none())
            && !(policy.concerns_files() && awaits_contents(rollout, revision.pin, members))
    })
}

/// The revisions that break a policy, and that pods still use. The model must remember those.
pub fn still_used<'a>(
    rollout: &'a Rollout,
    placement: &'a Placement,
) -> impl Iterator<Item = PinId> + 'a {
    let violated = rollout.verdicts.iter().filter(|(_, it)| it.is_violated());
    violated
        .map(|(pin, _)| *pin)
        .filter(|pin| is_used(*pin, rollout, placement))
}

pub fn is_used(pin: PinId, rollout: &Rollout, placement: &Placement) -> bool {
    let mut pods = placement.pod_mounts.iter();
    pods.any(|pod| revisions_of(pod, rollout).contains(&pin))
}

/// One entry for each revision and each policy that forbids it.
pub fn forbidden(rollout: &Rollout, placement: &Placement) -> Vec<Forbidden> {
    let mut forbidden = Vec::new();
    for (pin, verdict) in &rollout.verdicts {
        for (name, error) in verdict.prohibitions() {
            let mut applied = placement.policies.iter();
            let Some(AppliedPolicy { namespaces, .. }) = applied.find(|it| it.policy.name == name)
            else {
                continue;
            };
            forbidden.push(Forbidden {
                pin: *pin,
                policy: name.into(),
                namespaces: namespaces.clone(),
                error: error.clone().about(format!("revision {}", pin.revision())),
            });
        }
    }
    forbidden
}

/// Why no namespace may have the revision. Nodes do not fetch such a one.
pub fn ban<'a>(rollout: &'a Rollout, pin: PinId, placement: &Placement) -> Option<&'a Error> {
    let applies_to_all = |name: &str| {
        let mut applied = placement.policies.iter();
        applied.any(|applied| applied.policy.name == name && applied.namespaces.is_empty())
    };
    let mut prohibitions = rollout.verdicts.get(&pin)?.prohibitions();
    let (_, error) = prohibitions.find(|(name, _)| applies_to_all(name))?;
    Some(error)
}

/// The revisions that a pod may be reading. One that mounts `current` has any that has served since
/// the pod was created.
fn revisions_of(pod: &PodMount, rollout: &Rollout) -> BTreeSet<PinId> {
    if pod.name != CURRENT {
        return BTreeSet::from_iter(rollout.mounted_as(&pod.name).map(|it| it.pin));
    }
    let mut pins = BTreeSet::from_iter(rollout.served_since(&pod.group, pod.created_at));
    pins.extend(rollout.serving_in(&pod.group).map(|serving| serving.pin));
    pins
}

/// Whether nodes are to take a replaced revision out of the model's folder. An upload stays, since
/// nothing could bring it back.
pub fn is_withdrawn(pin: PinId, rollout: &Rollout, placement: &Placement) -> bool {
    ban(rollout, pin, placement).is_some()
        && !rollout.is_live(pin)
        && rollout.revision(pin).is_some_and(|it| !it.is_uploaded)
        && !is_used(pin, rollout, placement)
}

/// The state and the cause of the condition `PolicyViolated`. It is `None` if no policy applies.
///
/// A replaced revision counts only while pods use it.
pub fn condition(rollout: &Rollout, placement: &Placement) -> Option<(bool, Cause)> {
    if placement.policies.is_empty() {
        return None;
    }
    let mut violations = Vec::new();
    for revision in rollout.all_revisions() {
        let findings = rollout.verdicts.get(&revision.pin).into_iter();
        let findings = findings.flat_map(|verdict| &verdict.findings);
        let violated = Vec::from_iter(findings.filter(|it| it.violation.is_some()));
        let Some(gravest) = violated.iter().min_by_key(|finding| !finding.is_enforced) else {
            continue;
        };
        let is_bound = |namespace: &Name| {
            let mut applied = placement
                .policies
                .iter()
                .filter(|it| it.applies_in(namespace));
            applied.any(|it| {
                violated
                    .iter()
                    .any(|finding| finding.policy == it.policy.name)
            })
        };
        let pods = placement.pod_mounts.iter().filter(|pod| {
            is_bound(&pod.namespace) && revisions_of(pod, rollout).contains(&revision.pin)
        });
        let pods = BTreeSet::from_iter(pods.map(|pod| format!("{}/{}", pod.namespace, pod.pod)));
        if rollout.is_live(revision.pin) || !pods.is_empty() {
            let error = gravest.violation.as_ref().expect("it is violated");
            violations.push((
                gravest.is_enforced,
                describe(revision, error, gravest.is_enforced, &pods),
            ));
        }
    }

    violations.sort_by_key(|(is_enforced, _)| !is_enforced);
    let causes = violations.into_iter().map(|(_, cause)| cause);
    let all = causes
        .take(MAX_REVISIONS_IN_CONDITION)
        .reduce(|mut all, next| {
            all.message += &format!(". Also, {}", next.message);
            all
        });
    Some(match all {
        Some(cause) => (true, cause),
        None => (false, compliance(rollout)),
    })
}

fn describe(
    revision: &Revision,
    error: &Error,
    is_enforced: bool,
    pods: &BTreeSet<String>,
) -> Cause {
    let effect = if is_enforced {
        "new pods do not get it"
    } else {
        "the policy only warns"
    };
    let mut message = format!("revision {} is {error}; {effect}", revision.pin.revision());
    if !pods.is_empty() {
        let named = Vec::from_iter(pods.iter().take(MAX_PODS).map(String::as_str));
        message += &format!("; it is still used by {}", named.join(", "));
    }
    if pods.len() > MAX_PODS {
        message += &format!(
            " and {} more, which `inventory` lists",
            pods.len() - MAX_PODS
        );
    }
    Cause::new(error.reason.as_str(), message)
}

fn compliance(rollout: &Rollout) -> Cause {
    let verdict = rollout
        .target()
        .and_then(|it| rollout.verdicts.get(&it.pin));
    let Some(verdict) = verdict.filter(|verdict| !verdict.is_provisional) else {
        return Cause::new("NotJudgedYet", "it has no revision whose files are known");
    };
    let findings = verdict
        .findings
        .iter()
        .map(|finding| match &finding.signer {
            Some(signer) => format!("{} (signed by {signer})", finding.policy),
            None => finding.policy.clone(),
        });
    let message = format!(
        "it meets the policy {}",
        Vec::from_iter(findings).join(" and ")
    );
    Cause::new("Compliant", message)
}
