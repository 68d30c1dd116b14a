//! What is reconciled as one, and which of those a change concerns. No I/O.
//!
//! A plan that reads another kind of object needs a line here, or a `requeue_after`. Without
//! either, it would see a change only at the next resync.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{PersistentVolume, Pod};
use kube::ResourceExt;
use modelcache_manifest::ModelKey;

use crate::kubernetes::{
    cluster::{
        object::{claims_of, label, model_key, model_of, node_of, node_of_job},
        slim_pod::SlimPod,
        state::ClusterState,
        terms::{ClaimId, Term},
        view::ClusterView,
        watches::Changed,
    },
    compile_cache::pod::CompilePod,
    crds::compile_cache::CompileCache,
    names::{self, COMPONENT, GROUP, component},
};

/// The object of a key need not exist. Its plan then removes what is left of it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    /// The webhooks' configurations, and the list of groups that the admission policy reads.
    Admission,
    /// What all namespaces' catalogs are made from.
    Catalogs,
    FormerCache(String),
    Group(String),
    /// A model with its claims, its writer's run and its manifests. A collection has such a key
    /// too, for its claims, and so has a CompileCache.
    Model(ModelKey),
    /// The CA's ConfigMap and the catalog in a namespace.
    Namespace(String),
    /// A node's CacheNode and its labels.
    Node(String),
    /// A ModelPolicy's status.
    Policy(String),
    /// What the admission policy lets new pods mount, where a ModelPolicy forbids a revision.
    Restrictions,
    /// The warnings about a pod's mounts.
    Pod {
        namespace: String,
        name: String,
    },
    /// The key of a pod's compile cache, and the event about its start.
    CompilePod {
        namespace: String,
        name: String,
    },
    /// The scheduler's retries for the pods that wait for a claim.
    Claim(ClaimId),
    /// The garbage among the Jobs and their objects.
    Jobs,
}

/// The keys whose plans may have changed.
pub fn concerned_by(changed: &Changed, view: &ClusterView) -> Vec<Key> {
    let cluster = view.cluster;
    let mut keys = Vec::new();
    match changed {
        Changed::Manifest(manifest) => keys.extend(model_of(&**manifest).map(Key::Model)),
        Changed::Model(model) => {
            // A cluster-wide model of the same name yields this namespace.
            let namesake = cluster.cluster_models.named(&model.name_any());
            keys.extend(model_key(&**model).map(Key::Model));
            keys.extend(namesake.and_then(model_key).map(Key::Model));
            keys.extend(model.namespace().map(Key::Namespace));
            keys.extend(model.collection_key().map(Key::Model));
            keys.extend(compile_caches_of(&model.name_any(), cluster));
        }
        Changed::ClusterModel(model) => {
            keys.push(Key::Catalogs);
            keys.extend(compile_caches_of(&model.name_any(), cluster));
            keys.extend(model_key(&**model).map(Key::Model));
        }
        Changed::FormerCache(former) => keys.extend([
            Key::FormerCache(former.name_any()),
            Key::Node(former.spec.node.clone()),
        ]),
        Changed::CompileCache(cache) => {
            keys.extend(cache.model_key().map(Key::Model));
            // The others of its namespace may now be too many.
            keys.extend(compile_caches_in(
                &cache.namespace().unwrap_or_default(),
                cluster,
            ));
        }
        Changed::CompilePod(pod) => keys.push(of_compile_pod(pod)),
        Changed::Catalog(catalog) => keys.extend(catalog.namespace().map(Key::Namespace)),
        Changed::LimitRange(range) => {
            keys = of_namespace(&range.namespace().unwrap_or_default(), view)
        }
        Changed::Group(group) => {
            keys.extend([Key::Admission, Key::Catalogs, Key::Group(group.name_any())]);
            keys.extend(models_naming(&group.name_any(), cluster));
            keys.extend(of_all_compile_caches(cluster));
        }
        Changed::CacheNode(cache_node) => {
            keys.push(Key::Node(cache_node.name_any()));
            let former = cluster
                .former_caches
                .with(Term::Node(cache_node.name_any()));
            keys.extend(former.map(|former| Key::FormerCache(former.name_any())));
        }
        Changed::Node(node) => keys.push(Key::Node(node.name_any())),
        Changed::Member(change) => {
            keys.push(Key::Node(change.node.clone()));
            keys.extend(change.groups.iter().cloned().map(Key::Group));
        }
        Changed::Namespace(namespace) => keys = of_namespace(&namespace.name_any(), view),
        Changed::Volume(volume) => keys = of_volume(volume, cluster),
        Changed::Claim(claim) => {
            keys.extend(group_of(&**claim));
            keys.push(Key::Claim(ClaimId::beside(&**claim, claim.name_any())));
        }
        Changed::DaemonSet(daemon_set) => keys.extend(group_of(&**daemon_set)),
        Changed::Pod(pod) => keys = of_own_pod(pod),
        Changed::Job(job) => {
            keys.push(Key::Jobs);
            keys.extend(group_of(&**job));
            keys.extend(models_if_of_writer(&**job, cluster));
            keys.extend(node_of_job(job).map(|node| Key::Node(node.into())));
        }
        Changed::JobPod(pod) => {
            keys = of_own_pod(pod);
            keys.push(Key::Jobs);
            keys.extend(models_if_of_writer(&**pod, cluster));
        }
        Changed::JobClaim(claim) => {
            keys.extend([
                Key::Jobs,
                Key::Claim(ClaimId::beside(&**claim, claim.name_any())),
            ]);
            keys.extend(group_of(&**claim));
            keys.extend(models_if_of_writer(&**claim, cluster));
        }
        Changed::CaConfigMap(config_map) => keys.extend(config_map.namespace().map(Key::Namespace)),
        Changed::ModelClaim(claim) => {
            let id = ClaimId::beside(&**claim, claim.name_any());
            keys.extend(models_of(&id.namespace, &id.name));
            keys.extend(group_of(&**claim));
            keys.extend([Key::Namespace(id.namespace.clone()), Key::Claim(id)]);
        }
        Changed::ModelPod(pod) => {
            keys = of_model_pod(pod);
            // A member that a policy forbids names the pods of its collection.
            if !cluster.policies.is_empty() {
                keys.extend(members_mounted_by(pod, cluster));
            }
        }
        Changed::Webhook => keys.push(Key::Admission),
        // This follows the creation or the deletion of any group, too.
        Changed::StorageClass => {
            keys.extend([Key::Admission, Key::Restrictions]);
            keys.extend(
                cluster
                    .groups
                    .iter()
                    .map(|group| Key::Group(group.name_any())),
            );
            keys.extend(cluster.model_keys().map(Key::Model));
        }
        // A model that needs its writer is planned every few seconds anyway.
        Changed::JobRefusal => {}
        Changed::Policy(policy) => {
            keys.extend([
                Key::Policy(policy.name_any()),
                Key::Restrictions,
                Key::Catalogs,
            ]);
            keys.extend(cluster.model_keys().map(Key::Model));
        }
        Changed::Writer => keys = models_with_writers(cluster),
    }
    keys
}

/// The nodes whose membership or mounts may have changed.
pub fn nodes_for_engine(changed: &Changed, cluster: &ClusterState) -> BTreeSet<String> {
    match changed {
        Changed::Node(node) => [node.name_any()].into(),
        Changed::Member(change) => [change.node.clone()].into(),
        Changed::ModelPod(pod) => pod.node().into_iter().map(String::from).collect(),
        Changed::Volume(volume) => {
            let pods = cluster.model_pods.with(Term::Volume(volume.name_any()));
            pods.filter_map(SlimPod::node).map(String::from).collect()
        }
        _ => BTreeSet::new(),
    }
}

/// The key of everything that exists, or has left something behind.
pub fn all(cluster: &ClusterState) -> BTreeSet<Key> {
    let mut keys = BTreeSet::from([Key::Jobs, Key::Catalogs, Key::Restrictions]);
    keys.extend(cluster.policies.iter().map(|it| Key::Policy(it.name_any())));
    keys.extend(
        cluster
            .former_caches
            .iter()
            .map(|former| Key::FormerCache(former.name_any())),
    );
    keys.extend(holding_the_ca(cluster));
    keys.extend(cluster.model_keys().map(Key::Model));
    keys.extend(
        cluster
            .manifests
            .iter()
            .filter_map(model_of)
            .map(Key::Model),
    );
    keys.extend(cluster.volumes.iter().filter_map(model_of).map(Key::Model));
    for claim in cluster.model_claims.iter() {
        keys.extend(models_of(
            &claim.namespace().unwrap_or_default(),
            &claim.name_any(),
        ));
    }
    keys.extend(cluster.group_names().into_iter().map(Key::Group));
    keys.extend(cluster.nodes.iter().map(|node| Key::Node(node.name_any())));
    keys.extend(
        cluster
            .cache_nodes
            .iter()
            .map(|node| Key::Node(node.name_any())),
    );
    keys.extend(cluster.model_pods.iter().flat_map(of_model_pod));
    keys.extend(cluster.compile_pods.iter().map(of_compile_pod));
    keys.extend(of_all_compile_caches(cluster));
    let own_pods = cluster.pods.iter().chain(cluster.job_pods.iter());
    keys.extend(own_pods.flat_map(awaited_claims));
    keys
}

pub fn holding_the_ca(cluster: &ClusterState) -> Vec<Key> {
    [of_all_namespaces(cluster), vec![Key::Admission]].concat()
}

pub fn of_all_namespaces(cluster: &ClusterState) -> Vec<Key> {
    cluster
        .namespaces
        .iter()
        .map(|namespace| Key::Namespace(namespace.name_any()))
        .collect()
}

/// The models of each group that a member has changed in, and that has no live member now.
pub fn models_of_emptied_groups(changes: &[Changed], view: &ClusterView) -> Vec<Key> {
    let mut groups = std::collections::BTreeSet::new();
    for changed in changes {
        if let Changed::Member(change) = changed {
            groups.extend(&change.groups);
        }
    }
    let has_live_member = |name: &str| {
        let group = view.cluster.groups.named(name);
        group.is_some_and(|group| view.members.in_group(group).any(|member| member.is_live))
    };
    groups
        .into_iter()
        .filter(|name| !has_live_member(name))
        .flat_map(|name| models_naming(name, view.cluster))
        .collect()
}

pub fn models_naming(group: &str, cluster: &ClusterState) -> Vec<Key> {
    let term = Term::Group(group.into());
    let of_namespaces = cluster.models.with(term.clone()).filter_map(model_key);
    let of_cluster = cluster.cluster_models.with(term).filter_map(model_key);
    of_namespaces.chain(of_cluster).map(Key::Model).collect()
}

pub fn of_compile_pod(pod: &CompilePod) -> Key {
    Key::CompilePod {
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
    }
}

pub fn of_all_compile_caches(cluster: &ClusterState) -> Vec<Key> {
    of_compile_caches(cluster.compile_caches.iter())
}

fn compile_caches_in(namespace: &str, cluster: &ClusterState) -> Vec<Key> {
    of_compile_caches(cluster.compile_caches_in(namespace))
}

/// The compile caches whose key has a model of this name.
fn compile_caches_of(model: &str, cluster: &ClusterState) -> Vec<Key> {
    of_compile_caches(cluster.compile_caches.with(Term::ModelName(model.into())))
}

/// The compile caches whose key has this revision.
pub fn compile_caches_with(revision: &str, cluster: &ClusterState) -> Vec<Key> {
    of_compile_caches(cluster.compile_caches.with(Term::Revision(revision.into())))
}

fn of_compile_caches<'a>(caches: impl Iterator<Item = &'a CompileCache>) -> Vec<Key> {
    caches
        .filter_map(CompileCache::model_key)
        .map(Key::Model)
        .collect()
}

fn models_with_writers(cluster: &ClusterState) -> Vec<Key> {
    let of_namespaces = cluster.models.with(Term::OfWriter).filter_map(model_key);
    let of_cluster = cluster
        .cluster_models
        .with(Term::OfWriter)
        .filter_map(model_key);
    of_namespaces.chain(of_cluster).map(Key::Model).collect()
}

/// The objects of a run do not name their model.
fn models_if_of_writer(object: &impl ResourceExt, cluster: &ClusterState) -> Vec<Key> {
    if label(object, COMPONENT) == Some(component::WRITER) {
        models_with_writers(cluster)
    } else {
        Vec::new()
    }
}

fn group_of(object: &impl ResourceExt) -> Option<Key> {
    Some(Key::Group(label(object, GROUP)?.into()))
}

fn models_of(namespace: &str, claim: &str) -> impl Iterator<Item = Key> + use<> {
    names::models_of_claim(namespace, claim)
        .into_iter()
        .map(Key::Model)
}

fn of_namespace(name: &str, view: &ClusterView) -> Vec<Key> {
    let cluster = view.cluster;
    let own_models = cluster
        .models
        .with(Term::Namespace(name.into()))
        .filter_map(model_key);
    let cluster_models = cluster.cluster_models.iter().filter_map(model_key);
    let mut keys: Vec<_> = own_models.chain(cluster_models).map(Key::Model).collect();
    keys.push(Key::Namespace(name.into()));
    keys.extend(compile_caches_in(name, cluster));
    if name == view.settings.init_namespace {
        keys.extend(
            cluster
                .groups
                .iter()
                .map(|group| Key::Group(group.name_any())),
        );
    }
    keys
}

fn of_volume(volume: &PersistentVolume, cluster: &ClusterState) -> Vec<Key> {
    let name = volume.name_any();
    let mut keys = vec![Key::Admission];
    keys.extend(group_of(volume));
    let Some(model) = model_of(volume) else {
        // A group's own volume has the path of its models' volumes.
        keys.extend(models_naming(
            label(volume, GROUP).unwrap_or_default(),
            cluster,
        ));
        keys.push(Key::Jobs);
        return keys;
    };
    keys.push(Key::Model(model));
    if let Some((namespace, claim)) = names::parse_model_volume(&name) {
        keys.extend(models_of(namespace, claim));
    }
    keys.extend(cluster.model_pods.with(Term::Volume(name)).map(pod_key));
    keys
}

fn of_own_pod(pod: &Pod) -> Vec<Key> {
    let mut keys = awaited_claims(pod);
    keys.extend(group_of(pod));
    keys.extend(node_of(pod).map(|node| Key::Node(node.into())));
    keys
}

fn awaited_claims(pod: &Pod) -> Vec<Key> {
    if node_of(pod).is_some() {
        return Vec::new();
    }
    claims_of(pod)
        .map(|claim| Key::Claim(ClaimId::beside(pod, claim)))
        .collect()
}

fn of_model_pod(pod: &SlimPod) -> Vec<Key> {
    let mut keys = vec![pod_key(pod)];
    for claim in pod.writable_claims() {
        keys.push(Key::Group(names::group_of(&claim).into()));
    }
    for (claim, _) in pod.claims() {
        let id = ClaimId::beside(pod, claim);
        keys.extend(models_of(&id.namespace, &id.name));
        if pod.node().is_none() {
            keys.push(Key::Claim(id));
        }
    }
    keys
}

fn members_mounted_by(pod: &SlimPod, cluster: &ClusterState) -> Vec<Key> {
    let namespace = pod.namespace().unwrap_or_default();
    let owners = pod
        .claims()
        .flat_map(|(claim, _)| names::models_of_claim(&namespace, &claim));
    let members = owners.flat_map(|key| cluster.models.with(Term::Collection(key)));
    members.filter_map(model_key).map(Key::Model).collect()
}

fn pod_key(pod: &SlimPod) -> Key {
    Key::Pod {
        namespace: pod.namespace().unwrap_or_default(),
        name: pod.name_any(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kubernetes::testing::*;

    fn model(key: &str) -> Key {
        let (namespace, name) = key.split_once('/').unwrap();
        Key::Model(ModelKey::parse(namespace, name).unwrap())
    }

    fn cluster_with_two_models() -> TestCluster {
        let mut cluster = TestCluster::new();
        for (name, group) in [("team/m", "g"), ("team/other", "h")] {
            let spec = json!({ "source": "o/m", "nodeGroups": [group] });
            add(
                &mut cluster.objects.models,
                plain(name).with(&["spec"], spec),
            );
        }
        cluster.add_model_volume("team/m");
        cluster.add_model_pod("up");
        cluster
    }

    #[test]
    fn a_pod_concerns_only_itself_its_models_and_its_node() {
        let cluster = cluster_with_two_models();
        let pod = cluster.objects.model_pods.shared().next().unwrap();
        let changed = Changed::ModelPod(pod.clone());
        assert_eq!(
            concerned_by(&changed, &cluster.view()),
            [pod_key(pod), model("team/m"), model("_cluster/m")]
        );
        assert_eq!(
            nodes_for_engine(&changed, &cluster.objects),
            ["up".into()].into()
        );
    }

    #[test]
    fn a_group_concerns_only_the_models_that_name_it() {
        let cluster = cluster_with_two_models();
        let group = cluster.objects.groups.shared().next().unwrap();
        assert_eq!(
            concerned_by(&Changed::Group(group.clone()), &cluster.view()),
            [
                Key::Admission,
                Key::Catalogs,
                Key::Group("g".into()),
                model("team/m")
            ]
        );
    }

    #[test]
    fn a_new_leader_finds_what_a_deleted_model_or_group_has_left() {
        let mut cluster = cluster_with_two_models();
        cluster.objects.models.clear();
        cluster.objects.groups.clear();
        cluster.objects.model_pods.clear();
        let keys = all(&cluster.objects);
        assert!(keys.contains(&model("team/m")) && keys.contains(&Key::Group("g".into())));
    }
}
