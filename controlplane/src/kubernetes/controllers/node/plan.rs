//! Decides each node's CacheNode and its labels. The garbage collector deletes the CacheNode of a
//! node that is in no group.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use modelcache_manifest::ReplicaState;
use serde_json::{Map, Value, json};

use super::health::cache_node_of;
use crate::kubernetes::{
    action::{Action, Change},
    cluster::{membership::GroupMember, slim::SlimCacheNode, view::ClusterView},
    crds::node::CacheNodeSpec,
    drift,
    names::{WARM, component, warm_label},
    objects::metadata::owned_by,
};

pub fn cache_node(member: &GroupMember, view: &ClusterView) -> Option<Action> {
    let name = member.node.name_any();
    let live = view.cluster.cache_nodes.named(&name);
    if let Some(outdated) = live
        && cache_node_of(member, view).is_none()
    {
        // It is of another machine or group, whose status must not pass for this one's.
        return Action::delete(outdated);
    }
    let wanted = SlimCacheNode {
        metadata: owned_by(&member.group, component::NODE, None, &name),
        spec: CacheNodeSpec {
            group: member.group.name_any(),
            node_uid: member.node.uid().unwrap_or_default(),
            path: view.cluster.cache_path(&member.group).into(),
        },
        status: None,
    };
    drift::apply(&wanted, live)
}

/// Gives the node a label for each model's revision that is ready on it, and removes all other
/// such labels.
pub fn warm_labels(node: &Node, view: &ClusterView) -> Option<Action> {
    let daemon = view.daemons.on(&node.name_any()).unwrap_or_default();
    let replicas = daemon.replicas.all().iter();
    let ready = replicas.filter(|it| it.state == ReplicaState::Ready && !it.key.is_compile_cache());
    let wanted: BTreeSet<_> = ready
        .map(|replica| warm_label(&replica.pin.revision()))
        .collect();
    let present: BTreeSet<_> = node
        .labels()
        .keys()
        .filter(|key| key.starts_with(WARM))
        .cloned()
        .collect();
    if wanted == present {
        return None;
    }

    let mut labels = Map::new();
    labels.extend(
        wanted
            .difference(&present)
            .map(|key| (key.clone(), json!("true"))),
    );
    labels.extend(
        present
            .difference(&wanted)
            .map(|key| (key.clone(), Value::Null)),
    );
    Some(Action::on(
        node,
        Change::Merge(json!({ "metadata": { "labels": labels } })),
    ))
}

#[cfg(test)]
mod tests {

    use modelcache_manifest::{Digest, ModelKey, PinId, ReplicaReport};
    use serde_json::from_value;

    use super::*;
    use crate::kubernetes::{cluster::view::DaemonState, testing::*};

    #[test]
    fn a_cache_node_is_replaced_only_for_another_machine_or_group() {
        let deletes = |group: &str, uid: &str| {
            let mut cluster = TestCluster::new();
            let spec = json!({ "group": group, "nodeUid": uid });
            add(
                &mut cluster.objects.cache_nodes,
                ours("up", component::NODE).with(&["spec"], spec),
            );
            let view = cluster.view();
            deletions(cache_node(view.members.get("up").unwrap(), &view).as_slice())
        };
        assert_eq!(deletes("g", "up"), NOTHING);
        assert_eq!(deletes("g", "earlier"), ["CacheNode up"]);
        assert_eq!(deletes("h", "up"), ["CacheNode up"]);
    }

    #[test]
    fn only_warm_labels_of_revisions_that_are_not_ready_are_removed() {
        let key = ModelKey::parse("team", "m").unwrap();
        let replica =
            |byte, state| ReplicaReport::new(key.clone(), PinId(Digest([byte; 32])), state, 0, 0);
        let replicas = vec![
            replica(0x11, ReplicaState::Ready),
            replica(0x22, ReplicaState::Fetching),
        ];
        let cluster = TestCluster::new();
        let mut daemon = DaemonState::default();
        daemon.replicas.update(replicas);
        let view = ClusterView {
            daemons: &Some(daemon),
            ..cluster.view()
        };

        let ready = warm_label("111111111111");
        let fetching = warm_label("222222222222");
        let node = from_value(
            plain("up")
                .labelled("theirs", "true")
                .labelled(&fetching, "true"),
        )
        .unwrap();
        let Change::Merge(patch) = warm_labels(&node, &view).unwrap().change else {
            panic!("not a merge patch")
        };
        assert_eq!(
            patch["metadata"]["labels"],
            json!({ ready: "true", fetching: null })
        );
    }
}
