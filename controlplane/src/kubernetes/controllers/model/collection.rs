//! Decides where a collection has claims. They are planned like those of a model whose name is
//! [`Collection::claim_owner`]. No I/O.

use std::collections::BTreeSet;

use kube::ResourceExt;
use modelcache_manifest::{Collection, Error, ModelKey, Name};

use super::placement::allows;
use crate::{
    kubernetes::{
        cluster::{
            membership::is_active,
            object::{is_deleted, model_key, path_of},
            state::ClusterState,
            terms::Term,
        },
        crds::group::CacheNodeGroup,
        names,
    },
    policy::placement::Placement,
};

/// What a collection's members show of its claims.
#[derive(Clone, Default, PartialEq)]
pub struct SharedClaims {
    pub bound: Vec<String>,
    pub error: Option<Error>,
}

impl SharedClaims {
    pub fn show_in(&self, member: &mut Placement) {
        let is_of_member = |claim: &&String| {
            member
                .groups
                .keys()
                .any(|group| group.as_str() == names::group_of(claim))
        };
        member.claims = self.bound.iter().filter(is_of_member).cloned().collect();
        member.claim_error = self.error.clone();
    }
}

/// Returns the collection that the key stands for. A model of that name comes first.
pub fn of_key(key: &ModelKey, cluster: &ClusterState) -> Option<Collection> {
    let collection = Collection::of_claim_owner(&key.name)?;
    let is_taken =
        cluster.model(key).is_some() || cluster.cluster_models.named(key.name.as_str()).is_some();
    (!is_taken && !key.is_cluster_wide()).then_some(collection)
}

pub fn name_taken(model: &Name) -> Error {
    Error::invalid(format!(
        "the model {model} has the name of the collection's claims; rename one of them"
    ))
}

pub fn members(key: &ModelKey, cluster: &ClusterState) -> Vec<ModelKey> {
    cluster
        .models
        .with(Term::Collection(key.clone()))
        .filter_map(model_key)
        .collect()
}

/// The groups of the members, and those whose claim a pod names. So a server can start before its
/// first adapter exists.
pub fn placement(key: &ModelKey, cluster: &ClusterState) -> Placement {
    let members = cluster
        .models
        .with(Term::Collection(key.clone()))
        .filter(|member| !is_deleted(*member));
    let of_members: BTreeSet<_> = members
        .flat_map(|member| &member.spec.node_groups)
        .map(|name| name.trim())
        .collect();
    let labels = cluster
        .namespaces
        .named(key.namespace.as_str())
        .map(ResourceExt::labels);
    let is_usable = |group: &&CacheNodeGroup| {
        is_active(group) && labels.is_some_and(|labels| allows(group, labels))
    };

    let groups = cluster
        .groups
        .iter()
        .filter(is_usable)
        .filter_map(|group| group.name_any().parse::<Name>().ok());
    let groups = groups.filter(|group| {
        of_members.contains(group.as_str()) || is_named_by_a_pod(key, group, cluster)
    });
    Placement {
        groups: groups.map(|group| (group, BTreeSet::new())).collect(),
        ..Placement::default()
    }
}

/// A pod that still holds the claim of a deleted model of that name does not count.
fn is_named_by_a_pod(key: &ModelKey, group: &Name, cluster: &ClusterState) -> bool {
    names::claim_names(&key.name, group).any(|claim| {
        let volume = names::model_volume(key.namespace.as_str(), &claim);
        let path = cluster.volumes.named(&volume).and_then(path_of);
        let is_of_a_model = path.is_some_and(|path| path.ends_with(&format!("/models/{key}")));
        !is_of_a_model
            && cluster
                .model_pods
                .with(Term::Volume(volume))
                .next()
                .is_some()
    })
}
