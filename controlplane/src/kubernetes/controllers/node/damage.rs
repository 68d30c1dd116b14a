//! Records the damage that a node has found in a copy, and names the pods that started on it.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Resource, ResourceExt,
    runtime::events::{Event, EventType},
};
use modelcache_manifest::{CURRENT, Damage, ReplicaReport, quoted};

use crate::{
    kubernetes::cluster::{slim_pod::SlimPod, terms::Term, usage, view::ClusterView},
    model::Rollout,
    policy::condition::name_some,
};

const REASON: &str = "CopyDamaged";
/// A pod is dated by the API server's clock, and the damage by the node's.
const CLOCK_SKEW_SECONDS: u64 = 2;

/// An event for the model, and one for each of those pods.
pub fn events(
    node: &str,
    replica: &ReplicaReport,
    damage: &Damage,
    rollout: &Rollout,
    view: &ClusterView,
) -> Vec<(ObjectReference, Event)> {
    let revision = replica.pin.revision();
    let mut files = quoted(damage.first_file.as_str());
    if damage.files > 1 {
        files += &format!(" and {} more", damage.files - 1);
    }
    let found = format!(
        "on {node}, {files} of revision {revision} was missing or wrong, and is being repaired"
    );

    let may_be_this_revision = |name: &str| {
        name == CURRENT
            || rollout
                .mounted_as(name)
                .is_some_and(|mounted| mounted.pin == replica.pin)
    };
    let started_on_it = |pod: &&SlimPod| {
        let created_at = pod
            .creation_timestamp()
            .map_or(0, |time| time.0.as_second().unsigned_abs());
        created_at <= damage.found_at + CLOCK_SKEW_SECONDS
            && usage::names_of_model(pod, &replica.key, view.cluster).any(may_be_this_revision)
    };
    let on_node = view.cluster.model_pods.with(Term::Node(node.into()));
    let pods: Vec<_> = on_node.filter(started_on_it).collect();

    let mut events = Vec::new();
    if let Some(model) = view.cluster.model_reference(&replica.key) {
        let consequence = if pods.is_empty() {
            "no running pod has started on it".into()
        } else {
            format!(
                "restart the pods that started on it: {}",
                name_some(usage::ids(pods.clone()))
            )
        };
        events.push((model, warning(format!("{found}; {consequence}"))));
    }
    for pod in pods {
        let note = format!(
            "the model {}: {found}; this pod may have read it, so restart it",
            replica.key
        );
        events.push((pod.object_ref(&()), warning(note)));
    }
    events
}

fn warning(note: String) -> Event {
    Event {
        type_: EventType::Warning,
        reason: REASON.into(),
        note: Some(note),
        action: "Repair".into(),
        secondary: None,
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::{Digest, ModelKey, PinId, ReplicaState};
    use serde_json::json;

    use super::*;
    use crate::kubernetes::testing::*;

    #[test]
    fn only_the_pods_that_were_on_the_copy_before_it_was_hidden_are_named() {
        let mut cluster = TestCluster::new();
        let spec = json!({ "source": "o/m", "nodeGroups": ["g"] });
        add(
            &mut cluster.objects.models,
            plain("team/m").with(&["spec"], spec),
        );
        cluster.add_model_volume("team/m");
        let pod = |name: &str, node, sub_path| {
            let mount = json!({ "name": "v", "mountPath": "/m", "subPath": sub_path });
            plain(&format!("team/{name}"))
                .on_node(node)
                .mounting("m.g")
                .with(
                    &["spec", "containers"],
                    [json!({ "name": "c", "volumeMounts": [mount] })],
                )
        };
        for pod in [
            pod("early", "up", "current"),
            pod("late", "up", "current").aged(10),
            pod("ended", "up", "current").in_phase("Succeeded"),
            pod("elsewhere", "down", "current"),
            pod("other-revision", "up", "0123456789ab"),
        ] {
            add(&mut cluster.objects.model_pods, pod);
        }

        let key = ModelKey::parse("team", "m").unwrap();
        let replica = ReplicaReport::new(key, PinId(Digest([1; 32])), ReplicaState::Queued, 0, 0);
        let damage = Damage {
            found_at: seconds_ago(60).as_second() as u64,
            first_file: "w.bin".parse().unwrap(),
            files: 1,
        };
        let events = events(
            "up",
            &replica,
            &damage,
            &Rollout::default(),
            &cluster.view(),
        );
        let objects: Vec<_> = events
            .iter()
            .map(|(object, _)| object.name.as_deref().unwrap())
            .collect();
        assert_eq!(objects, ["m", "early"]);
        assert!(
            events[0]
                .1
                .note
                .as_ref()
                .unwrap()
                .ends_with("started on it: team/early")
        );
    }
}
