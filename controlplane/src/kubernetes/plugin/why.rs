//! Whether a pod found its models on its node, and if not why, and for how long it waited.

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::{Api, ResourceExt};
use modelcache_manifest::{CURRENT, Error, Reason, Result, human};
use serde::Serialize;

use super::Cluster;
use crate::{
    kubernetes::{
        api,
        cluster::{object::node_of, slim_pod::SlimPod},
        crds::{
            model::{CachedModel, ClusterCachedModel},
            node::{CacheNode, NodeModel},
        },
    },
    model::Status,
};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub model: String,
    pub revision: String,
    pub node: String,
    /// Hit, Miss or Unknown.
    pub result: &'static str,
    pub cause: String,
    pub waited_seconds: u64,
}

struct Case<'a> {
    pod: &'a Pod,
    /// The model's namespace and name, and its status if it exists.
    model: (&'a str, &'a str, Option<&'a Status>),
    mounted_as: &'a str,
    node: Option<&'a CacheNode>,
    now: Timestamp,
}

impl Cluster {
    pub async fn explain(&self, namespace: &str, name: &str) -> Result<Vec<Explanation>> {
        let client = || self.client.clone();
        let missing = || {
            Error::new(
                Reason::ModelNotFound,
                format!("there is no pod {namespace}/{name}; check its name and --namespace"),
            )
        };
        let pod: Pod = api::call(
            "read the pod",
            Api::namespaced(client(), namespace).get_opt(name),
        )
        .await?
        .ok_or_else(missing)?;
        let reader: SlimPod =
            serde_json::from_value(serde_json::json!(pod)).map_err(|_| missing())?;
        let node = match node_of(&pod) {
            Some(node) => {
                api::call(
                    "read the node's record",
                    Api::<CacheNode>::all(client()).get_opt(node),
                )
                .await?
            }
            None => None,
        };
        let mut explained = Vec::new();
        for (claim, volume) in reader.claims() {
            let name = claim.split('.').next().unwrap_or_default();
            let own = api::call(
                "read the model",
                Api::<CachedModel>::namespaced(client(), namespace).get_opt(name),
            )
            .await?;
            let (namespace, status) = match own {
                Some(own) => (namespace, Some(own.any().stored_status())),
                None => {
                    let shared = api::call(
                        "read the model",
                        Api::<ClusterCachedModel>::all(client()).get_opt(name),
                    )
                    .await?;
                    ("_cluster", shared.map(|it| it.any().stored_status()))
                }
            };
            let names: std::collections::BTreeSet<_> = reader
                .names_mounted(volume)
                .map(|it| it.unwrap_or(CURRENT))
                .collect();
            let model = (namespace, name, status.as_ref());
            let node = node.as_ref();
            let now = Timestamp::now();
            explained.extend(names.into_iter().map(|mounted_as| {
                Case {
                    pod: &pod,
                    model,
                    mounted_as,
                    node,
                    now,
                }
                .explain()
            }));
        }
        let remedy = "give it the label modelcache.dev/inject=true and the annotation modelcache.dev/models, and make it anew";
        let none = || {
            Error::new(
                Reason::ModelNotFound,
                format!("the pod {} mounts no model; {remedy}", pod.name_any()),
            )
        };
        Some(explained).filter(|it| !it.is_empty()).ok_or_else(none)
    }
}

impl Case<'_> {
    fn explain(&self) -> Explanation {
        let (namespace, name, status) = self.model;
        let revision = status
            .and_then(|it| it.rollout.mounted_as(self.mounted_as))
            .map(|it| it.pin.revision());
        let mut copies = self
            .node
            .iter()
            .flat_map(|node| &node.status)
            .flat_map(|status| &status.models);
        let copy = copies.find(|it| {
            (&*it.namespace, &*it.name, Some(&it.revision)) == (namespace, name, revision.as_ref())
        });
        let (result, cause, waited) = self.judge(revision.is_some(), copy);
        Explanation {
            model: name.into(),
            revision: revision.unwrap_or_default(),
            node: node_of(self.pod).unwrap_or_default().into(),
            result,
            cause,
            waited_seconds: waited.max(0).unsigned_abs(),
        }
    }

    /// When a container that mounts the model is first known to have run.
    fn started_at(&self) -> Option<Timestamp> {
        let containers = self
            .pod
            .status
            .iter()
            .flat_map(|status| status.container_statuses.iter().flatten());
        let states = containers.flat_map(|it| it.state.iter().chain(&it.last_state));
        let starts = states.filter_map(|it| {
            it.running
                .as_ref()
                .map(|it| &it.started_at)
                .or(it.terminated.as_ref().map(|it| &it.started_at))
        });
        starts.flatten().map(|at| at.0).min()
    }

    fn judge(&self, is_known: bool, copy: Option<&NodeModel>) -> (&'static str, String, i64) {
        let mut conditions = self
            .pod
            .status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten());
        let scheduling = conditions.find(|it| it.type_ == "PodScheduled");
        let scheduled_at = scheduling
            .filter(|it| it.status == "True")
            .and_then(|it| it.last_transition_time.clone());
        let since = scheduled_at
            .or(self.pod.creation_timestamp())
            .map_or(self.now, |at| at.0);
        let started_at = self.started_at();
        let until = |at: Timestamp| at.duration_since(since).as_secs();
        let ready_at = copy.and_then(|it| it.ready_since.as_ref()?.parse::<Timestamp>().ok());
        let said = |kind| {
            self.model
                .2?
                .condition(kind)
                .map(|it| format!("{}: {}", it.reason, it.message))
        };
        let cause = match (copy, ready_at) {
            (_, Some(at)) if at <= since => {
                return ("Hit", format!("it has been on the node since {at}"), 0);
            }
            (Some(copy), Some(at)) if started_at.is_none_or(|started| at <= started) => {
                let [origin, peers] = [copy.origin_bytes, copy.peer_bytes]
                    .map(|it| human(it.unwrap_or(0).unsigned_abs()));
                return (
                    "Miss",
                    format!(
                        "the node had to fetch it: {origin} from the origin, and {peers} from peers"
                    ),
                    until(at),
                );
            }
            _ if let Some(at) = started_at => {
                return (
                    "Unknown",
                    "it started on a copy that has since been replaced, repaired or unassigned"
                        .into(),
                    until(at),
                );
            }
            _ if self.model.2.is_none() => "there is no such model; create it".into(),
            _ if node_of(self.pod).is_none() => {
                format!(
                    "the pod has no node yet: {}",
                    scheduling
                        .and_then(|it| it.message.as_deref())
                        .unwrap_or("it is not scheduled")
                )
            }
            _ if !is_known => {
                format!(
                    "the model has no revision {} yet; {}",
                    self.mounted_as,
                    said("Resolved").unwrap_or_default()
                )
            }
            (
                Some(NodeModel {
                    reason: Some(reason),
                    message: Some(message),
                    ..
                }),
                _,
            ) => format!("{reason}: {message}"),
            (Some(copy), _) if copy.state == "Fetching" => {
                format!(
                    "the node is fetching its {}",
                    human(copy.size_bytes.unsigned_abs())
                )
            }
            (Some(_), _) => format!(
                "it is queued on the node; the model says {}",
                said("Ready").unwrap_or_default()
            ),
            (None, _) => {
                match self.node.and_then(|it| {
                    it.status
                        .as_ref()?
                        .conditions
                        .iter()
                        .find(|it| it.r#type == "Ready")
                }) {
                    Some(ready) if ready.status != "True" => {
                        format!("{}: {}", ready.reason, ready.message)
                    }
                    Some(_) => {
                        "the node has not been told of it; see the model's conditions".into()
                    }
                    None => "its node is in no group".into(),
                }
            }
        };
        ("Miss", cause, until(self.now))
    }
}
