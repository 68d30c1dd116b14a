//! Which node belongs to which group. No I/O.
//!
//! It follows the rules of Kubernetes' DaemonSet controller. So a model waits for a daemon exactly
//! on the nodes where one will run.

use std::{
    cmp::Ordering,
    collections::{BTreeMap, HashMap},
};

use k8s_openapi::api::core::v1::{
    Node, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Pod, Taint, Toleration,
};
use kube::ResourceExt;

use super::{
    object::{daemon_group, each, is_deleted, is_live, label, node_of},
    snapshot::Snapshot,
};
use crate::kubernetes::{
    crds::group::{CacheNodeGroup, ManagementState},
    names::GROUP,
};

/// Kubernetes lets every DaemonSet's pods tolerate these taints of `node.kubernetes.io/`.
const ALWAYS_TOLERATED: [&str; 6] = [
    "not-ready",
    "unreachable",
    "disk-pressure",
    "memory-pressure",
    "pid-pressure",
    "unschedulable",
];

#[derive(Default)]
pub struct GroupMembers<'a> {
    pub by_node: BTreeMap<String, GroupMember<'a>>,
    pub tainted: Vec<TaintedNode<'a>>,
}

/// A node, with the one group that it belongs to.
pub struct GroupMember<'a> {
    pub node: &'a Node,
    pub group: &'a CacheNodeGroup,
    /// The other groups that select the node too.
    pub other_groups: Vec<&'a CacheNodeGroup>,
    pub is_live: bool,
    pub daemon_pod: Option<&'a Pod>,
}

/// A node that a group selects, but cannot use because of a taint.
pub struct TaintedNode<'a> {
    pub group: &'a CacheNodeGroup,
    pub node: &'a Node,
    pub taint: &'a Taint,
}

impl<'a> GroupMembers<'a> {
    /// A node runs only one daemon. So a node that two groups select stays with the one whose
    /// daemon is there, and until then belongs to the older group.
    pub fn of(cluster: &'a Snapshot) -> Self {
        let active = each(&cluster.groups).filter(|group| is_active(group));
        let mut groups: Vec<_> = active.map(|group| (group, node_selector(group))).collect();
        groups.sort_by_key(|(group, _)| group.creation_timestamp());
        let daemon_pods = daemon_pods(cluster);

        let mut members = Self::default();
        for node in each(&cluster.nodes) {
            let name = node.name_any();
            let pod_of = |group: &CacheNodeGroup| {
                daemon_pods
                    .get(&(name.as_str(), group.metadata.name.as_deref()?))
                    .copied()
            };
            let mut candidates = Vec::new();
            for &(group, ref selector) in &groups {
                if !selects(selector, node) {
                    continue;
                }
                match untolerated_taint(group, node, pod_of(group).is_some()) {
                    Some(taint) => members.tainted.push(TaintedNode { group, node, taint }),
                    None => candidates.push(group),
                }
            }
            if candidates.is_empty() {
                continue;
            }

            let winner = candidates
                .iter()
                .position(|group| pod_of(group).is_some())
                .unwrap_or(0);
            let group = candidates.remove(winner);
            let member = GroupMember {
                node,
                group,
                other_groups: candidates,
                is_live: is_live(node),
                daemon_pod: pod_of(group),
            };
            members.by_node.insert(name, member);
        }
        members
    }

    pub fn in_group(&self, group: &CacheNodeGroup) -> impl Iterator<Item = &GroupMember<'a>> {
        self.by_node
            .values()
            .filter(move |member| member.group.metadata.name == group.metadata.name)
    }

    pub fn tainted_for(&self, group: &CacheNodeGroup) -> impl Iterator<Item = &TaintedNode<'a>> {
        self.tainted
            .iter()
            .filter(move |tainted| tainted.group.metadata.name == group.metadata.name)
    }
}

/// The daemons' pods, by node and group. A pod that is being deleted yields to its replacement.
fn daemon_pods(cluster: &Snapshot) -> HashMap<(&str, &str), &Pod> {
    let mut pods = HashMap::new();
    for pod in each(&cluster.pods) {
        if let Some(key) = node_of(pod).zip(daemon_group(pod))
            && (!is_deleted(pod) || !pods.contains_key(&key))
        {
            pods.insert(key, pod);
        }
    }
    pods
}

pub fn is_active(group: &CacheNodeGroup) -> bool {
    !is_deleted(group) && group.spec.management_state != ManagementState::Removed
}

/// The selector for the group's volumes and its DaemonSet. It uses only the group's own terms, so
/// that an autoscaler can tell whether a new node would match.
pub fn node_selector(group: &CacheNodeGroup) -> NodeSelector {
    if let Some(affinity) = &group.spec.node_affinity {
        return affinity
            .required_during_scheduling_ignored_during_execution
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
    let term = NodeSelectorTerm {
        match_expressions: Some(labels.into_iter().map(equals).collect()),
        match_fields: None,
    };
    NodeSelector {
        node_selector_terms: vec![term],
    }
}

/// The nodes that the group selects and can stay on, whether or not the group is active.
pub fn nodes_of<'a>(
    group: &'a CacheNodeGroup,
    cluster: &'a Snapshot,
) -> impl Iterator<Item = &'a Node> {
    let selector = node_selector(group);
    each(&cluster.nodes).filter(move |node| {
        selects(&selector, node) && untolerated_taint(group, node, true).is_none()
    })
}

fn selects(selector: &NodeSelector, node: &Node) -> bool {
    selector
        .node_selector_terms
        .iter()
        .any(|term| matches_term(term, node))
}

/// An empty term matches nothing.
fn matches_term(term: &NodeSelectorTerm, node: &Node) -> bool {
    let on_labels = term.match_expressions.as_deref().unwrap_or_default();
    let on_fields = term.match_fields.as_deref().unwrap_or_default();
    let name = node.metadata.name.as_deref();
    !(on_labels.is_empty() && on_fields.is_empty())
        && on_labels
            .iter()
            .all(|requirement| meets(requirement, label(node, &requirement.key)))
        && on_fields
            .iter()
            .all(|requirement| requirement.key == "metadata.name" && meets(requirement, name))
}

fn meets(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.iter().any(|listed| listed == value));
    let order = || {
        let number: i64 = value?.parse().ok()?;
        Some(number.cmp(&values.first()?.parse().ok()?))
    };
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order() == Some(Ordering::Greater),
        "Lt" => order() == Some(Ordering::Less),
        _ => false,
    }
}

/// `NoSchedule` keeps a daemon from starting, but does not end one that is there.
fn untolerated_taint<'a>(
    group: &CacheNodeGroup,
    node: &'a Node,
    has_daemon: bool,
) -> Option<&'a Taint> {
    let mut taints = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten());
    taints.find(|taint| {
        let repels = taint.effect == "NoExecute" || (taint.effect == "NoSchedule" && !has_daemon);
        let builtin_key = taint.key.strip_prefix("node.kubernetes.io/");
        let is_tolerated = builtin_key.is_some_and(|key| ALWAYS_TOLERATED.contains(&key))
            || group
                .spec
                .tolerations
                .iter()
                .any(|toleration| tolerates(toleration, taint));
        repels && !is_tolerated
    })
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let text = |field: &Option<String>| field.clone().unwrap_or_default();
    let is_any_or = |field: &Option<String>, value: &str| {
        field
            .as_deref()
            .is_none_or(|text| text.is_empty() || text == value)
    };
    is_any_or(&toleration.effect, &taint.effect)
        && is_any_or(&toleration.key, &taint.key)
        && (toleration.operator.as_deref() == Some("Exists")
            || text(&toleration.value) == text(&taint.value))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::kubernetes::{names::COMPONENT, testing::add};

    /// Returns the group of a node that has the label `gpus=8` and these taints. The groups are
    /// named g0, g1 and so on, from the oldest.
    fn owner(specs: &[Value], taints: Value, daemon_of: Option<&str>) -> Option<String> {
        let mut cluster = Snapshot::default();
        for (index, spec) in specs.iter().enumerate() {
            let created = format!("202{index}-01-01T00:00:00Z");
            let metadata = json!({ "name": format!("g{index}"), "creationTimestamp": created });
            add(
                &mut cluster.groups,
                json!({ "metadata": metadata, "spec": spec }),
            );
        }
        cluster.groups.reverse();
        let metadata = json!({ "name": "n", "labels": { "gpus": "8", GROUP: "g0" } });
        add(
            &mut cluster.nodes,
            json!({ "metadata": metadata, "spec": { "taints": taints } }),
        );
        if let Some(group) = daemon_of {
            let metadata = json!({ "labels": { GROUP: group, COMPONENT: "daemon" } });
            add(
                &mut cluster.pods,
                json!({ "metadata": metadata, "spec": { "nodeName": "n" } }),
            );
        }
        GroupMembers::of(&cluster)
            .by_node
            .get("n")
            .map(|member| member.group.name_any())
    }

    #[test]
    fn terms_select_as_the_scheduler_does() {
        let term = |key, operator, values: &[&str]| {
            let requirement = json!({ "key": key, "operator": operator, "values": values });
            json!({ "matchExpressions": [requirement] })
        };
        let by_name = json!({ "key": "metadata.name", "operator": "In", "values": ["n"] });
        let table = [
            (vec![term("gpus", "Gt", &["4"])], true),
            (vec![term("gpus", "Lt", &["4"])], false),
            (vec![term("zone", "NotIn", &["a"])], true),
            (vec![term("zone", "Exists", &[])], false),
            (
                vec![
                    term("gpus", "DoesNotExist", &[]),
                    term("gpus", "In", &["1", "8"]),
                ],
                true,
            ),
            (vec![json!({ "matchFields": [by_name] })], true),
            (vec![json!({})], false),
            (vec![], false),
        ];
        for (terms, is_selected) in table {
            let selector = json!({ "nodeSelectorTerms": terms });
            let affinity = json!({ "requiredDuringSchedulingIgnoredDuringExecution": selector });
            let spec = json!({ "nodeAffinity": affinity });
            assert_eq!(
                owner(&[spec], json!([]), None).is_some(),
                is_selected,
                "{selector}"
            );
        }
    }

    #[test]
    fn a_taint_keeps_out_only_a_daemon_that_it_would_keep_out() {
        let is_member = |tolerations: Value, key, effect, daemon| {
            let taints = json!([{ "key": key, "value": "v", "effect": effect }]);
            owner(&[json!({ "tolerations": tolerations })], taints, daemon).is_some()
        };
        assert!(!is_member(json!([]), "gpu", "NoSchedule", None));
        assert!(is_member(json!([]), "gpu", "NoSchedule", Some("g0")));
        assert!(!is_member(json!([]), "gpu", "NoExecute", Some("g0")));
        assert!(is_member(json!([]), "gpu", "PreferNoSchedule", None));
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
        let mut both = [json!({}), json!({ "nodeSelector": { "gpus": "8" } })];
        assert_eq!(owner(&both, json!([]), None).unwrap(), "g0");
        assert_eq!(owner(&both, json!([]), Some("g1")).unwrap(), "g1");
        both[0] = json!({ "managementState": "Removed" });
        assert_eq!(owner(&both, json!([]), Some("g0")).unwrap(), "g1");
    }
}
