//! Builds clusters for the unit tests of plans.

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::{Resource, runtime::watcher::Event};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    action::{Action, Change},
    cluster::{
        membership::GroupMembers, state::ClusterState, store::Store, terms::Indexed,
        view::ClusterView,
    },
    names::{COMPONENT, GROUP, MODEL, SPEC_HASH, component},
    settings::{CompileCacheSettings, DaemonDefaults, Settings},
};

/// Adds an object to a store, or replaces the one of that name.
pub fn add<K: Resource + Indexed + DeserializeOwned>(store: &mut Store<K>, object: Value) {
    store.apply(Event::Apply(serde_json::from_value(object).unwrap()));
}

fn now() -> Timestamp {
    "2030-01-01T00:00:00Z".parse().unwrap()
}

pub fn seconds_ago(seconds: i64) -> Timestamp {
    now() - SignedDuration::from_secs(seconds)
}

/// An object that the control plane has created for the group `g`. The id is `<name>` or
/// `<namespace>/<name>`.
pub fn ours(id: &str, component: &str) -> Value {
    let mut object = plain(id);
    object["metadata"]["labels"] = json!({ GROUP: "g", COMPONENT: component });
    object["metadata"]["annotations"] = json!({ SPEC_HASH: "hash" });
    object
}

/// An object with nothing but its id, created an hour ago.
pub fn plain(id: &str) -> Value {
    let (namespace, name) = match id.split_once('/') {
        Some((namespace, name)) => (Some(namespace), name),
        None => (None, id),
    };
    json!({
        "metadata": { "namespace": namespace, "name": name, "uid": name, "creationTimestamp": seconds_ago(3600) },
    })
}

/// Changes one field of an object in a chain of calls.
pub trait With: Sized {
    fn with(self, path: &[&str], value: impl serde::Serialize) -> Self;

    fn deleted(self) -> Self {
        self.with(&["metadata", "deletionTimestamp"], now())
    }

    fn aged(self, seconds: i64) -> Self {
        self.with(&["metadata", "creationTimestamp"], seconds_ago(seconds))
    }

    fn labelled(self, label: &str, value: &str) -> Self {
        self.with(&["metadata", "labels", label], value)
    }

    /// As a tool would copy it: with our labels, but not our hash.
    fn copied(self) -> Self {
        self.with(&["metadata", "annotations"], json!({}))
    }

    fn on_node(self, node: &str) -> Self {
        self.with(&["spec", "nodeName"], node)
    }

    fn mounting(self, claim: &str) -> Self {
        let volume = json!({ "name": "v", "persistentVolumeClaim": { "claimName": claim } });
        self.with(&["spec", "volumes"], [volume])
    }

    fn in_phase(self, phase: &str) -> Self {
        self.with(&["status", "phase"], phase)
    }

    /// A Job that has ended with this condition.
    fn ended(self, condition: &str, seconds: i64) -> Self {
        let end = json!({ "type": condition, "status": "True", "lastTransitionTime": seconds_ago(seconds) });
        self.with(&["status", "conditions"], [end])
    }
}

impl With for Value {
    fn with(mut self, path: &[&str], value: impl serde::Serialize) -> Self {
        *path
            .iter()
            .fold(&mut self, |object, field| &mut object[*field]) = json!(value);
        self
    }
}

pub struct TestCluster {
    pub settings: Settings,
    pub objects: ClusterState,
}

impl TestCluster {
    /// A cluster with the namespaces `own`, `init` and `team`, and the group `g`. That has the live
    /// node `up` and the dead node `down`, and its cache in `/cache`.
    pub fn new() -> Self {
        let mut objects = ClusterState::default();
        for namespace in ["own", "init", "team"] {
            add(&mut objects.namespaces, plain(namespace));
        }
        for (name, is_ready) in [("up", "True"), ("down", "False")] {
            let ready = json!({ "type": "Ready", "status": is_ready });
            add(
                &mut objects.nodes,
                plain(name)
                    .labelled(GROUP, "g")
                    .with(&["status", "conditions"], [ready]),
            );
        }
        add(&mut objects.groups, Self::group());

        let settings = Settings {
            namespace: "own".into(),
            init_namespace: "init".into(),
            daemon: DaemonDefaults::parse(r#"{"image": "modelcache:1"}"#),
            hub_endpoint: None,
            webhook: Default::default(),
            compile_caches: CompileCacheSettings {
                image: "modelcache:1".into(),
                keep_unused: std::time::Duration::from_secs(86_400),
                max_per_namespace: 2,
            },
            cluster_domain: "cluster.local".into(),
            instance_identity_for: Vec::new(),
            identity_defaults: Default::default(),
            purges_on_delete: false,
            ca_bundle: None,
        };
        Self { settings, objects }
    }

    pub fn group() -> Value {
        plain("g").with(&["spec", "storage", "local", "path"], "/cache")
    }

    pub fn replace_group(&mut self, group: Value) {
        self.objects.groups.clear();
        add(&mut self.objects.groups, group);
    }

    /// A view that knows of no daemon.
    pub fn view(&self) -> ClusterView<'_> {
        let members = Box::leak(Box::<GroupMembers>::default());
        members.update_groups(&self.objects);
        ClusterView {
            settings: &self.settings,
            cluster: &self.objects,
            members,
            daemons: &None,
            now: now(),
        }
    }

    /// Adds the volume behind the claim `team/m.g`, which shows the folder of `model`.
    pub fn add_model_volume(&mut self, model: &str) {
        let volume = ours("modelcache.team.m.g", component::MODEL)
            .with(&["metadata", "annotations", MODEL], model)
            .with(&["spec", "local", "path"], format!("/cache/models/{model}"));
        add(&mut self.objects.volumes, volume);
    }

    /// The bound claim `team/m.g`.
    pub fn model_claim() -> Value {
        ours("team/m.g", component::MODEL)
            .with(&["spec", "volumeName"], "modelcache.team.m.g")
            .in_phase("Bound")
    }

    /// Adds the pod `team/server`, which mounts the claim `m.g`.
    pub fn add_model_pod(&mut self, node: &str) {
        add(
            &mut self.objects.model_pods,
            plain("team/server").on_node(node).mounting("m.g"),
        );
    }
}

/// The objects that the actions delete, as sorted `<kind> <name>`.
pub fn deletions(actions: &[Action]) -> Vec<String> {
    let mut deleted = Vec::new();
    for Action { target, change, .. } in actions {
        if let Change::Delete { is_forced, .. } = change {
            let suffix = if *is_forced { " by force" } else { "" };
            deleted.push(format!("{} {}{suffix}", target.resource.kind, target.name));
        }
    }
    deleted.sort();
    deleted
}

/// The objects of one kind that the actions apply.
pub fn applied<'a>(actions: &'a [Action], kind: &str) -> Vec<&'a Value> {
    let objects = actions.iter().filter_map(|action| match &action.change {
        Change::Apply { object, .. } => Some(object),
        _ => None,
    });
    objects.filter(|object| object["kind"] == kind).collect()
}

pub const NOTHING: [&str; 0] = [];
