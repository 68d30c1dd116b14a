//! Explains whether a pod found its models on its node. If it did not, the explanation gives the
//! cause and how long the pod waited.

use std::collections::BTreeSet;

use k8s_openapi::{
    api::core::v1::{ContainerState, Pod, PodCondition},
    jiff::Timestamp,
};
use kube::{Api, Client, ResourceExt};
use modelcache_manifest::{CURRENT, Error, Reason, Result, human};
use serde::Serialize;

use crate::{
    kubernetes::{
        api,
        cluster::{object::node_of, slim_pod::SlimPod},
        crds::{
            common::ResourceCondition,
            model::{CachedModel, ClusterCachedModel},
            node::{CacheNode, NodeModel},
        },
    },
    model::Status,
};

/// The namespace under which a CacheNode lists a ClusterCachedModel.
const CLUSTER_NAMESPACE: &str = "_cluster";

/// What happened to one revision or link that a pod mounts.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub model: String,
    /// This is empty if the model has no such revision yet.
    pub revision: String,
    /// This is empty if the pod has no node yet.
    pub node: String,
    /// One of `Hit`, `Miss` and `Unknown`.
    pub result: &'static str,
    pub cause: String,
    pub waited_seconds: u64,
}

/// The model that one of a pod's claims is named after.
struct ClaimedModel {
    namespace: String,
    name: String,
    /// This is `None` if the model does not exist.
    status: Option<Status>,
}

/// Everything that is known about one revision or link that a pod mounts.
struct MountFacts<'a> {
    pod: &'a Pod,
    model: &'a ClaimedModel,
    /// The name that the pod mounts from the model's folder.
    mounted_as: &'a str,
    node: Option<&'a CacheNode>,
    now: Timestamp,
}

struct Verdict {
    result: &'static str,
    cause: String,
    /// When the pod stopped waiting, or the present time if it still waits.
    waited_until: Timestamp,
}

pub async fn explain(client: &Client, namespace: &str, name: &str) -> Result<Vec<Explanation>> {
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let Some(pod) = api::call("read the pod", pods.get_opt(name)).await? else {
        return Err(no_pod(namespace, name));
    };
    let slim_pod: SlimPod =
        serde_json::from_value(serde_json::json!(pod)).map_err(|_| no_pod(namespace, name))?;
    let node = read_node(client, &pod).await?;

    let mut explanations = Vec::new();
    for (claim, volume) in slim_pod.claims() {
        let model_name = claim.split('.').next().unwrap_or_default();
        let model = read_model(client, namespace, model_name).await?;
        let mounted_names: BTreeSet<_> = slim_pod
            .names_mounted(volume)
            .map(|mounted| mounted.unwrap_or(CURRENT))
            .collect();

        let now = Timestamp::now();
        for mounted_as in mounted_names {
            let facts = MountFacts {
                pod: &pod,
                model: &model,
                mounted_as,
                node: node.as_ref(),
                now,
            };
            explanations.push(facts.explain());
        }
    }

    if explanations.is_empty() {
        let message = format!(
            "the pod {} mounts no model; give it the label modelcache.dev/inject=true and the \
             annotation modelcache.dev/models, and make it anew",
            pod.name_any()
        );
        return Err(Error::new(Reason::ModelNotFound, message));
    }
    Ok(explanations)
}

fn no_pod(namespace: &str, name: &str) -> Error {
    let message = format!("there is no pod {namespace}/{name}; check its name and --namespace");
    Error::new(Reason::ModelNotFound, message)
}

async fn read_node(client: &Client, pod: &Pod) -> Result<Option<CacheNode>> {
    let Some(name) = node_of(pod) else {
        return Ok(None);
    };
    let nodes = Api::<CacheNode>::all(client.clone());
    api::call("read the node's record", nodes.get_opt(name)).await
}

/// Reads the namespace's own CachedModel, or else the ClusterCachedModel of that name.
async fn read_model(client: &Client, namespace: &str, name: &str) -> Result<ClaimedModel> {
    let models = Api::<CachedModel>::namespaced(client.clone(), namespace);
    if let Some(model) = api::call("read the model", models.get_opt(name)).await? {
        return Ok(ClaimedModel {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            status: Some(model.any().stored_status()),
        });
    }

    let cluster_models = Api::<ClusterCachedModel>::all(client.clone());
    let model = api::call("read the model", cluster_models.get_opt(name)).await?;
    Ok(ClaimedModel {
        namespace: CLUSTER_NAMESPACE.to_owned(),
        name: name.to_owned(),
        status: model.map(|model| model.any().stored_status()),
    })
}

impl MountFacts<'_> {
    fn explain(&self) -> Explanation {
        let waiting_since = self.waiting_since();
        let verdict = self.verdict(waiting_since);
        let waited = verdict.waited_until.duration_since(waiting_since);

        Explanation {
            model: self.model.name.clone(),
            revision: self.revision().unwrap_or_default(),
            node: node_of(self.pod).unwrap_or_default().into(),
            result: verdict.result,
            cause: verdict.cause,
            waited_seconds: waited.as_secs().max(0).unsigned_abs(),
        }
    }

    /// Compares when the replica became ready with when the pod was scheduled and when it started.
    fn verdict(&self, waiting_since: Timestamp) -> Verdict {
        let started_at = first_container_start(self.pod);

        if let Some(replica) = self.replica()
            && let Some(ready_at) = ready_since(replica)
        {
            if ready_at <= waiting_since {
                return Verdict {
                    result: "Hit",
                    cause: format!("it has been on the node since {ready_at}"),
                    waited_until: waiting_since,
                };
            }
            if started_at.is_none_or(|started_at| ready_at <= started_at) {
                return Verdict {
                    result: "Miss",
                    cause: describe_download(replica),
                    waited_until: ready_at,
                };
            }
        }

        if let Some(started_at) = started_at {
            let cause = "it started on a copy that has since been replaced, repaired or unassigned";
            return Verdict {
                result: "Unknown",
                cause: cause.to_owned(),
                waited_until: started_at,
            };
        }

        Verdict {
            result: "Miss",
            cause: self.cause_of_waiting(),
            waited_until: self.now,
        }
    }

    /// Says why a pod that has not started is still without the model.
    fn cause_of_waiting(&self) -> String {
        if self.model.status.is_none() {
            return "there is no such model; create it".to_owned();
        }
        if node_of(self.pod).is_none() {
            let detail = scheduled_condition(self.pod)
                .and_then(|condition| condition.message.as_deref())
                .unwrap_or("it is not scheduled");
            return format!("the pod has no node yet: {detail}");
        }
        if self.revision().is_none() {
            let detail = self
                .describe_model_condition("Resolved")
                .unwrap_or_default();
            return format!(
                "the model has no revision {} yet; {detail}",
                self.mounted_as
            );
        }

        match self.replica() {
            Some(replica) => self.describe_unready_replica(replica),
            None => self.describe_missing_replica(),
        }
    }

    fn describe_unready_replica(&self, replica: &NodeModel) -> String {
        if let Some(reason) = &replica.reason
            && let Some(message) = &replica.message
        {
            return format!("{reason}: {message}");
        }
        if replica.state == "Fetching" {
            let size = human(replica.size_bytes.unsigned_abs());
            return format!("the node is fetching its {size}");
        }

        let detail = self.describe_model_condition("Ready").unwrap_or_default();
        format!("it is queued on the node; the model says {detail}")
    }

    fn describe_missing_replica(&self) -> String {
        match self.node_ready_condition() {
            Some(ready) if ready.status != "True" => format!("{}: {}", ready.reason, ready.message),
            Some(_) => "the node has not been told of it; see the model's conditions".to_owned(),
            None => "its node is in no group".to_owned(),
        }
    }

    fn describe_model_condition(&self, type_: &str) -> Option<String> {
        let condition = self.model.status.as_ref()?.condition(type_)?;
        Some(format!("{}: {}", condition.reason, condition.message))
    }

    /// Returns the revision that the mounted name leads to.
    fn revision(&self) -> Option<String> {
        let status = self.model.status.as_ref()?;
        let revision = status.rollout.mounted_as(self.mounted_as)?;
        Some(revision.pin.revision())
    }

    /// Returns the node's record of the mounted revision.
    fn replica(&self) -> Option<&NodeModel> {
        let revision = self.revision()?;
        let node_status = self.node?.status.as_ref()?;
        node_status.models.iter().find(|replica| {
            replica.namespace == self.model.namespace
                && replica.name == self.model.name
                && replica.revision == revision
        })
    }

    fn node_ready_condition(&self) -> Option<&ResourceCondition> {
        let node_status = self.node?.status.as_ref()?;
        node_status
            .conditions
            .iter()
            .find(|condition| condition.r#type == "Ready")
    }

    /// The wait is counted from when the pod was scheduled, or from its creation until then.
    fn waiting_since(&self) -> Timestamp {
        if let Some(scheduled) = scheduled_condition(self.pod)
            && scheduled.status == "True"
            && let Some(time) = &scheduled.last_transition_time
        {
            return time.0;
        }
        self.pod
            .creation_timestamp()
            .map_or(self.now, |time| time.0)
    }
}

fn scheduled_condition(pod: &Pod) -> Option<&PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions
        .iter()
        .find(|condition| condition.type_ == "PodScheduled")
}

/// Returns the earliest known start of any of the pod's containers, apart from init containers.
fn first_container_start(pod: &Pod) -> Option<Timestamp> {
    let containers = pod.status.as_ref()?.container_statuses.as_ref()?;
    containers
        .iter()
        .flat_map(|container| container.state.iter().chain(&container.last_state))
        .filter_map(start_time)
        .min()
}

fn start_time(state: &ContainerState) -> Option<Timestamp> {
    let started_at = match &state.running {
        Some(running) => &running.started_at,
        None => &state.terminated.as_ref()?.started_at,
    };
    started_at.as_ref().map(|time| time.0)
}

fn ready_since(replica: &NodeModel) -> Option<Timestamp> {
    replica.ready_since.as_ref()?.parse().ok()
}

fn describe_download(replica: &NodeModel) -> String {
    let origin = human(replica.origin_bytes.unwrap_or(0).unsigned_abs());
    let peers = human(replica.peer_bytes.unwrap_or(0).unsigned_abs());
    format!("the node had to fetch it: {origin} from the origin, and {peers} from peers")
}
