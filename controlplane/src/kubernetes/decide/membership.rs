//! Which node belongs to which group. It follows the DaemonSet controller's own rules, so that we wait for a daemon
//! exactly where one will run.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1::{
    Node, NodeSelectorRequirement, NodeSelectorTerm, Pod, Taint, Toleration,
};
use kube::ResourceExt;

use super::{is_deleted, node_of};
use crate::kubernetes::{
    names::{COMPONENT, GROUP},
    resources::group::{CacheNodeGroup, ManagementState},
    watches::{Snapshot, label},
};

/// Kubernetes lets every DaemonSet's pods tolerate these.
const ALWAYS_TOLERATED: [&str; 6] = [
    "not-ready",
    "unreachable",
    "disk-pressure",
    "memory-pressure",
    "pid-pressure",
    "unschedulable",
];

#[derive(Default)]
pub struct Fleet<'a> {
    /// By the node's name.
    pub seats: BTreeMap<String, Seat<'a>>,
    /// Nodes that a group selects and cannot use, with the taint that is in the way.
    pub tainted: Vec<(&'a CacheNodeGroup, &'a Node, &'a Taint)>,
}

pub struct Seat<'a> {
    pub node: &'a Node,
    pub group: &'a CacheNodeGroup,
    /// Other groups that select the node too.
    pub rivals: Vec<&'a CacheNodeGroup>,
    pub is_live: bool,
    pub pod: Option<&'a Pod>,
}

impl<'a> Fleet<'a> {
    pub fn of(&self, group: &CacheNodeGroup) -> impl Iterator<Item = &Seat<'a>> {
        self.seats
            .values()
            .filter(move |seat| seat.group.metadata.name == group.metadata.name)
    }
}

pub fn is_active(group: &CacheNodeGroup) -> bool {
    !is_deleted(group) && group.spec.management_state != ManagementState::Removed
}

pub fn is_live(node: &Node) -> bool {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    !is_deleted(node) && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

/// The group's own terms, for its volume and its DaemonSet alike. Autoscalers can foresee these.
pub fn terms(group: &CacheNodeGroup) -> Vec<NodeSelectorTerm> {
    if let Some(affinity) = &group.spec.node_affinity {
        return affinity
            .required_during_scheduling_ignored_during_execution
            .node_selector_terms
            .clone();
    }
    let labels = match &group.spec.node_selector {
        None => [(GROUP.into(), group.name_any())].into(),
        Some(labels) if labels.is_empty() => [("kubernetes.io/os".into(), "linux".into())].into(),
        Some(labels) => labels.clone(),
    };
    let equals = |(key, value)| NodeSelectorRequirement {
        key,
        operator: "In".into(),
        values: Some(vec![value]),
    };
    vec![NodeSelectorTerm {
        match_expressions: Some(labels.into_iter().map(equals).collect()),
        match_fields: None,
    }]
}

fn holds(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.iter().any(|it| it == value));
    let order = || {
        Some(
            value?
                .parse::<i64>()
                .ok()?
                .cmp(&values.first()?.parse().ok()?),
        )
    };
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order().is_some_and(std::cmp::Ordering::is_gt),
        "Lt" => order().is_some_and(std::cmp::Ordering::is_lt),
        _ => false,
    }
}

/// An empty term matches nothing.
fn matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let by_label = term
        .match_expressions
        .iter()
        .flatten()
        .map(|it| holds(it, label(node, &it.key)));
    let by_name = term
        .match_fields
        .iter()
        .flatten()
        .map(|it| it.key == "metadata.name" && holds(it, node.metadata.name.as_deref()));
    by_label
        .chain(by_name)
        .reduce(|all, one| all && one)
        .unwrap_or(false)
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let is_any_or = |field: &Option<String>, value: &str| {
        field
            .as_deref()
            .is_none_or(|it| it.is_empty() || it == value)
    };
    let same_value = toleration.value.as_deref().unwrap_or_default()
        == taint.value.as_deref().unwrap_or_default();
    is_any_or(&toleration.effect, &taint.effect)
        && is_any_or(&toleration.key, &taint.key)
        && (toleration.operator.as_deref() == Some("Exists") || same_value)
}

/// NoSchedule keeps a daemon from starting, but does not end one that is there.
fn obstacle<'a>(group: &CacheNodeGroup, node: &'a Node, has_pod: bool) -> Option<&'a Taint> {
    node.spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten())
        .find(|taint| {
            (taint.effect == "NoExecute" || (taint.effect == "NoSchedule" && !has_pod))
                && !taint
                    .key
                    .strip_prefix("node.kubernetes.io/")
                    .is_some_and(|key| ALWAYS_TOLERATED.contains(&key))
                && !group
                    .spec
                    .tolerations
                    .iter()
                    .any(|toleration| tolerates(toleration, taint))
        })
}

/// The nodes that the group's terms select, and that it tolerates.
pub fn nodes_of<'a>(
    group: &'a CacheNodeGroup,
    cluster: &'a Snapshot,
) -> impl Iterator<Item = &'a Node> {
    let terms = terms(group);
    let is_its = move |node: &&Node| {
        terms.iter().any(|term| matches(term, node)) && obstacle(group, node, true).is_none()
    };
    cluster.nodes.iter().map(|node| &**node).filter(is_its)
}

pub fn daemon_group(pod: &Pod) -> Option<&str> {
    label(pod, GROUP).filter(|_| label(pod, COMPONENT) == Some("daemon"))
}

/// Daemons repel each other, so a node that two groups select stays with the one whose daemon is there. Until one is,
/// it counts for the older group.
pub fn fleet(cluster: &Snapshot) -> Fleet<'_> {
    let mut groups: Vec<_> = cluster
        .groups
        .iter()
        .filter(|group| is_active(group))
        .map(|it| (&**it, terms(it)))
        .collect();
    groups.sort_by_key(|(group, _)| group.creation_timestamp());
    let mut pods: Vec<_> = cluster
        .pods
        .iter()
        .filter_map(|pod| Some(((node_of(pod)?, daemon_group(pod)?), &**pod)))
        .collect();
    pods.sort_by_key(|(_, pod)| !is_deleted(*pod));
    let pods: HashMap<_, _> = pods.into_iter().collect();

    let mut fleet = Fleet::default();
    for node in &cluster.nodes {
        let name = node.name_any();
        let pod = |group: &CacheNodeGroup| {
            pods.get(&(name.as_str(), group.metadata.name.as_deref()?))
                .copied()
        };
        let mut rivals = Vec::new();
        for (group, _) in groups
            .iter()
            .filter(|(_, terms)| terms.iter().any(|term| matches(term, node)))
        {
            match obstacle(group, node, pod(group).is_some()) {
                Some(taint) => fleet.tainted.push((group, node, taint)),
                None => rivals.push(*group),
            }
        }
        if !rivals.is_empty() {
            let group = rivals.remove(
                rivals
                    .iter()
                    .position(|group| pod(group).is_some())
                    .unwrap_or(0),
            );
            fleet.seats.insert(
                name.clone(),
                Seat {
                    node,
                    group,
                    rivals,
                    is_live: is_live(node),
                    pod: pod(group),
                },
            );
        }
    }
    fleet
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, from_value, json};

    use super::*;

    /// The group that gets a node with the label `gpus=8` and these taints. Earlier groups are older.
    fn owner(specs: &[Value], taints: Value, daemon_of: Option<&str>) -> Option<String> {
        let group = |(index, spec)| {
            let metadata = json!({ "name": format!("g{index}"), "creationTimestamp": format!("202{index}-01-01T00:00:00Z") });
            Arc::new(from_value(json!({ "metadata": metadata, "spec": spec })).unwrap())
        };
        let node = json!({ "metadata": { "name": "n", "labels": { "gpus": "8", GROUP: "g0" } }, "spec": { "taints": taints } });
        let pod = |group| json!({ "metadata": { "labels": { GROUP: group, COMPONENT: "daemon" } }, "spec": { "nodeName": "n" } });
        let cluster = Snapshot {
            groups: specs.iter().enumerate().map(group).rev().collect(),
            nodes: vec![Arc::new(from_value(node).unwrap())],
            pods: daemon_of
                .into_iter()
                .map(|group| Arc::new(from_value(pod(group)).unwrap()))
                .collect(),
            ..Snapshot::default()
        };
        fleet(&cluster)
            .seats
            .get("n")
            .map(|seat| seat.group.name_any())
    }

    #[test]
    fn terms_select_as_the_scheduler_does() {
        let selects = |terms: Value| {
            let spec = json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } } });
            owner(&[spec], json!([]), None).is_some()
        };
        let term = |key, operator, values: &[&str]| json!({ "matchExpressions": [{ "key": key, "operator": operator, "values": values }] });
        assert!(
            selects(json!([term("gpus", "Gt", &["4"])]))
                && !selects(json!([term("gpus", "Lt", &["4"])]))
        );
        assert!(
            selects(json!([term("zone", "NotIn", &["a"])]))
                && !selects(json!([term("zone", "Exists", &[])]))
        );
        assert!(selects(json!([
            term("gpus", "DoesNotExist", &[]),
            term("gpus", "In", &["1", "8"])
        ])));
        assert!(selects(
            json!([{ "matchFields": [{ "key": "metadata.name", "operator": "In", "values": ["n"] }] }])
        ));
        assert!(!selects(json!([{}])) && !selects(json!([])));
    }

    #[test]
    fn a_taint_keeps_out_only_a_daemon_that_it_would_keep_out() {
        let is_member = |tolerations: Value, key, effect, daemon| {
            let taints = json!([{ "key": key, "value": "v", "effect": effect }]);
            owner(&[json!({ "tolerations": tolerations })], taints, daemon).is_some()
        };
        assert!(
            !is_member(json!([]), "gpu", "NoSchedule", None)
                && is_member(json!([]), "gpu", "NoSchedule", Some("g0"))
        );
        assert!(
            !is_member(json!([]), "gpu", "NoExecute", Some("g0"))
                && is_member(json!([]), "gpu", "PreferNoSchedule", None)
        );
        assert!(is_member(
            json!([]),
            "node.kubernetes.io/unschedulable",
            "NoSchedule",
            None
        ));
        assert!(is_member(
            json!([{ "operator": "Exists" }]),
            "gpu",
            "NoExecute",
            None
        ));
        assert!(is_member(
            json!([{ "key": "gpu", "value": "v" }]),
            "gpu",
            "NoSchedule",
            None
        ));
        assert!(!is_member(
            json!([{ "key": "gpu", "value": "other" }]),
            "gpu",
            "NoSchedule",
            None
        ));
    }

    #[test]
    fn a_contested_node_stays_with_its_daemon_and_else_goes_to_the_older_group() {
        let both = [json!({}), json!({ "nodeSelector": { "gpus": "8" } })];
        assert_eq!(owner(&both, json!([]), None).unwrap(), "g0");
        assert_eq!(owner(&both, json!([]), Some("g1")).unwrap(), "g1");
        assert_eq!(
            owner(
                &[json!({ "managementState": "Removed" }), both[1].clone()],
                json!([]),
                Some("g0")
            )
            .unwrap(),
            "g1"
        );
    }
}
