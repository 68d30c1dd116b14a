//! Explains whether a pod found one of its models on its node. If it did not, the explanation gives
//! the cause and how long the pod waited. No I/O.

use k8s_openapi::{
    api::core::v1::{PersistentVolumeClaim, Pod},
    jiff::Timestamp,
};
use modelcache_manifest::{CURRENT, ModelKey, Name, human, link};
use serde::Serialize;

use super::pod_state;
use crate::{
    kubernetes::{
        cluster::object::{is_deleted, node_of},
        crds::node::{CacheNodeStatus, NodeModel},
        names::WAIT_CONTAINER,
    },
    model::Status,
};

/// What happened to one revision or link that a pod mounts.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub model: String,
    /// This is empty if the model has no such revision yet.
    pub revision: String,
    /// This is empty if the pod has no node yet.
    pub node: String,
    pub result: Outcome,
    pub cause: String,
    pub waited_seconds: u64,
    /// Whether the pod still waits, and for something of modelcache's.
    #[serde(skip)]
    pub waits_for_model: bool,
}

/// These names are public.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Outcome {
    Hit,
    Miss,
    /// The pod does not run, although the model is not known to be missing.
    Blocked,
    Unknown,
}

/// What the caller may read of a model.
pub enum ModelFacts {
    Missing,
    /// The claim is a collection's, and no pod waits for a member.
    Collection,
    /// A tenant sees only the revision of a cluster-wide model.
    Shared {
        revision: String,
    },
    Whole(Box<Status>),
}

/// What the caller may read of the pod's node.
pub enum NodeFacts {
    Hidden,
    InNoGroup,
    Whole(CacheNodeStatus),
}

pub struct PodFacts {
    pub pod: Pod,
    pub node: NodeFacts,
    /// The reason and the message of the pod's latest warning.
    pub last_warning: Option<(String, String)>,
    /// The last line of the wait container's log, while that runs.
    pub last_log_line: Option<String>,
    pub now: Timestamp,
}

/// Everything that is known about one revision or link that a pod mounts.
pub struct MountFacts<'a> {
    pub pod: &'a PodFacts,
    pub key: &'a ModelKey,
    pub model: &'a ModelFacts,
    pub group: &'a Name,
    pub claim_name: &'a str,
    pub claim: Option<&'a PersistentVolumeClaim>,
    /// The name that the pod mounts from the model's folder.
    pub mounted_as: &'a str,
}

struct Verdict {
    result: Outcome,
    cause: String,
    /// When the pod stopped waiting, or the present time if it still waits.
    waited_until: Timestamp,
    waits_for_model: bool,
}

impl MountFacts<'_> {
    pub fn explain(&self) -> Explanation {
        let pod = &self.pod.pod;
        let since = pod_state::waiting_since(pod).unwrap_or(self.pod.now);
        let is_collection = matches!(self.model, ModelFacts::Collection);
        let verdict = match pod_state::first_container_start(pod) {
            Some(_) if is_collection && pod_state::has_started(pod) => Verdict {
                result: Outcome::Hit,
                cause: "the collection is mounted; a pod waits for no member".into(),
                waited_until: since,
                waits_for_model: false,
            },
            Some(started_at) if pod_state::has_started(pod) => {
                self.of_started_pod(since, started_at)
            }
            _ if node_of(pod).is_none() => self.of_unscheduled_pod(),
            _ if is_collection => self.of_pod_with_collection(),
            _ => self.of_waiting_pod(),
        };
        Explanation {
            model: self.key.name.to_string(),
            revision: self.revision().unwrap_or_default(),
            node: node_of(pod).unwrap_or_default().into(),
            result: verdict.result,
            cause: verdict.cause,
            waited_seconds: verdict
                .waited_until
                .duration_since(since)
                .as_secs()
                .max(0)
                .unsigned_abs(),
            waits_for_model: verdict.waits_for_model,
        }
    }

    /// Compares when the replica became ready with when the pod was scheduled and when it started.
    fn of_started_pod(&self, since: Timestamp, started_at: Timestamp) -> Verdict {
        let ended = |result, cause: String, waited_until| Verdict {
            result,
            cause,
            waited_until,
            waits_for_model: false,
        };
        let replica = self.replica();
        let ready_at = replica.and_then(ready_since);
        if let Some((replica, ready_at)) = replica.zip(ready_at) {
            if ready_at <= since {
                return ended(
                    Outcome::Hit,
                    format!("it has been on the node since {ready_at}"),
                    since,
                );
            }
            if ready_at <= started_at {
                return ended(Outcome::Miss, describe_download(replica), ready_at);
            }
        }
        if let Some((ended_at, Some(report))) = pod_state::end_of_wait(&self.pod.pod) {
            return if report.missed.contains(&self.key.name.to_string()) {
                ended(Outcome::Miss, "the node had to fetch it".into(), ended_at)
            } else {
                ended(
                    Outcome::Hit,
                    "it was on the node when the pod first looked".into(),
                    since,
                )
            };
        }

        let cause = match (&self.pod.node, ready_at) {
            (NodeFacts::Hidden, _) => "the pod has started, and only the node's record, which you \
                                       may not read, says when the model came"
                .into(),
            (_, Some(ready_at)) if self.mounted_as == CURRENT => format!(
                "the pod started before the node's present copy of {CURRENT}, which came at \
                 {ready_at}"
            ),
            (_, Some(ready_at)) => format!(
                "the node published its copy again at {ready_at}, after the pod started; a repair \
                 would have left the pod an event"
            ),
            (_, None) if replica.is_some() => {
                "the pod has started, and the node is now fetching or repairing its copy".into()
            }
            (_, None) => {
                "the pod has started, and the revision is no longer assigned to its node".into()
            }
        };
        ended(Outcome::Unknown, cause, started_at)
    }

    fn waiting(&self, result: Outcome, cause: String, waits_for_model: bool) -> Verdict {
        Verdict {
            result,
            cause,
            waited_until: self.pod.now,
            waits_for_model,
        }
    }

    fn of_unscheduled_pod(&self) -> Verdict {
        let claim = self.claim_name;
        let obstacle = match (self.model, self.claim) {
            (ModelFacts::Missing, _) => Some("there is no such model; create it".to_owned()),
            (_, None) => {
                let cause = self
                    .describe_if_true("ClaimFailed")
                    .or_else(|| self.describe_if_true("Stalled"));
                let cause = cause.unwrap_or(format!(
                    "check that the model is on the group {}, and the namespace's quota",
                    self.group
                ));
                Some(format!("the claim {claim} does not exist; {cause}"))
            }
            (_, Some(object)) if is_deleted(object) => Some(format!(
                "the claim {claim} is being replaced; delete this pod, and the next gets a \
                 substitute"
            )),
            _ => None,
        };
        if let Some(cause) = obstacle {
            return self.waiting(Outcome::Miss, cause, true);
        }

        let scheduled = pod_state::scheduled_condition(&self.pod.pod);
        let detail = scheduled
            .and_then(|condition| condition.message.as_deref())
            .unwrap_or("it is not scheduled");
        let cause = format!(
            "the pod has no node yet, and can have {} only on those of the group {}: {detail}",
            self.key.name, self.group
        );
        // If some node only lacks resources, the pod does not wait for the model.
        let is_kept_off_by_volume =
            detail.to_lowercase().contains("volume") && !detail.contains("Insufficient");
        self.waiting(Outcome::Miss, cause, is_kept_off_by_volume)
    }

    fn of_pod_with_collection(&self) -> Verdict {
        let mut cause = "the pod has not started, and it waits for no member".to_owned();
        if let Some((reason, message)) = &self.pod.last_warning {
            cause += &format!("; {reason}: {message}");
        }
        self.waiting(Outcome::Blocked, cause, false)
    }

    fn of_waiting_pod(&self) -> Verdict {
        let pod = &self.pod.pod;
        let failure = pod_state::failure(pod);
        if pod_state::end_of_wait(pod).is_some() {
            let cause = failure.unwrap_or("its containers are starting".into());
            return self.waiting(
                Outcome::Blocked,
                format!("the model is on the node, but {cause}"),
                false,
            );
        }

        let is_running = pod_state::is_waiting_for_models(pod);
        let warning = self.pod.last_warning.as_ref().filter(|_| !is_running);
        let is_about_mount = warning.is_some_and(|(reason, message)| {
            reason == "FailedMount" && message.contains(self.claim_name)
        });
        let problem = failure
            .or(warning.map(|(reason, message)| format!("the kubelet says {reason}: {message}")));
        if self
            .replica()
            .is_some_and(|replica| replica.state == "Ready")
            && !is_running
        {
            let is_ours = is_about_mount
                || problem.as_ref().is_some_and(|problem| {
                    problem.contains(WAIT_CONTAINER) || problem.contains("subPath")
                });
            let mut cause = format!(
                "the daemon has the model, but {}",
                problem.unwrap_or("the pod is still starting".into())
            );
            if is_about_mount {
                cause += "; a disk may have been mounted over the daemon's folder, so see the \
                          node's conditions";
            }
            return self.waiting(Outcome::Blocked, cause, is_ours);
        }

        let mut cause = self.why_absent();
        if let Some(problem) = problem {
            cause += &format!("; {problem}");
        }
        let is_known = is_running || !matches!(self.pod.node, NodeFacts::Hidden);
        self.waiting(
            if is_known {
                Outcome::Miss
            } else {
                Outcome::Blocked
            },
            cause,
            true,
        )
    }

    /// Says why a pod that has a node is still without the model.
    fn why_absent(&self) -> String {
        if matches!(self.model, ModelFacts::Missing) {
            return "there is no such model; create it".to_owned();
        }
        if self.revision().is_none()
            && let Some(detail) = self.describe("Resolved")
        {
            return format!(
                "the model has no revision {} yet; {detail}",
                self.mounted_as
            );
        }
        let from_log = || {
            Some(format!(
                "the pod's log says: {}",
                self.pod.last_log_line.as_ref()?
            ))
        };
        match (&self.pod.node, self.replica()) {
            (NodeFacts::InNoGroup, _) => "its node is in no group".to_owned(),
            (NodeFacts::Whole(node), None) => describe_missing_replica(node),
            (_, Some(replica)) if replica.state != "Ready" => {
                self.describe_unready_replica(replica)
            }
            _ => {
                let from_model = self
                    .describe_if_true("Degraded")
                    .or_else(|| self.describe("Ready"));
                let parts = from_log()
                    .into_iter()
                    .chain(from_model.map(|detail| format!("the model says {detail}")));
                Some(Vec::from_iter(parts).join("; "))
                    .filter(|text| !text.is_empty())
                    .unwrap_or("the pod has not started".into())
            }
        }
    }

    fn describe_unready_replica(&self, replica: &NodeModel) -> String {
        if let Some((reason, message)) = replica.reason.as_ref().zip(replica.message.as_ref()) {
            return format!("{reason}: {message}");
        }
        if replica.state == "Fetching" {
            return format!(
                "the node is fetching its {}",
                human(replica.size_bytes.unsigned_abs())
            );
        }
        format!(
            "it is queued on the node; the model says {}",
            self.describe("Ready").unwrap_or_default()
        )
    }

    fn status(&self) -> Option<&Status> {
        match self.model {
            ModelFacts::Whole(status) => Some(status),
            _ => None,
        }
    }

    /// The reason and the message of one of the model's conditions.
    fn describe(&self, kind: &str) -> Option<String> {
        let condition = self.status()?.condition(kind)?;
        Some(format!("{}: {}", condition.reason, condition.message))
    }

    fn describe_if_true(&self, kind: &str) -> Option<String> {
        self.status()?.true_condition(kind).and(self.describe(kind))
    }

    /// Returns the revision that the mounted name leads to.
    fn revision(&self) -> Option<String> {
        match self.model {
            ModelFacts::Missing | ModelFacts::Collection => None,
            ModelFacts::Shared { revision }
                if self.mounted_as == CURRENT || link::is_first(self.mounted_as) =>
            {
                Some(revision.clone())
            }
            ModelFacts::Shared { .. } => Some(self.mounted_as.into()),
            ModelFacts::Whole(status) => Some(
                status
                    .rollout
                    .mounted_in(self.group, self.mounted_as)?
                    .pin
                    .revision(),
            ),
        }
    }

    /// Returns the node's record of the mounted revision.
    fn replica(&self) -> Option<&NodeModel> {
        let NodeFacts::Whole(node) = &self.pod.node else {
            return None;
        };
        let revision = self.revision()?;
        node.models.iter().find(|replica| {
            replica.namespace == self.key.namespace.as_str()
                && replica.name == self.key.name.as_str()
                && replica.revision == revision
        })
    }
}

fn describe_missing_replica(node: &CacheNodeStatus) -> String {
    match node
        .conditions
        .iter()
        .find(|condition| condition.r#type == "Ready")
    {
        Some(ready) if !ready.is_true() => format!("{}: {}", ready.reason, ready.message),
        _ => "the node has not been told of it; see the model's conditions".to_owned(),
    }
}

fn ready_since(replica: &NodeModel) -> Option<Timestamp> {
    replica.ready_since.as_ref()?.parse().ok()
}

fn describe_download(replica: &NodeModel) -> String {
    let origin = human(replica.origin_bytes.unwrap_or(0).unsigned_abs());
    let peers = human(replica.peer_bytes.unwrap_or(0).unsigned_abs());
    format!("the node had to fetch it: {origin} from the origin, and {peers} from peers")
}
