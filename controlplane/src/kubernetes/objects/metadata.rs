//! The labels and the owner of everything that is created for a group.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt, api::ObjectMeta};

use crate::kubernetes::{
    crds::group::CacheNodeGroup,
    names::{APP_NAME, COMPONENT, GROUP, MANAGED_BY, PRODUCT},
};

/// Makes a map of labels or annotations.
pub fn string_map<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}

pub fn labels(group: &CacheNodeGroup, component: &str) -> BTreeMap<String, String> {
    string_map([
        (APP_NAME, PRODUCT),
        (MANAGED_BY, PRODUCT),
        (COMPONENT, component),
        (GROUP, &group.name_any()),
    ])
}

/// The group owns the object, so deleting the group removes it even while no control plane runs.
pub fn owned_by(
    group: &CacheNodeGroup,
    component: &str,
    namespace: Option<&str>,
    name: &str,
) -> ObjectMeta {
    let owner = OwnerReference {
        api_version: CacheNodeGroup::api_version(&()).into(),
        kind: CacheNodeGroup::kind(&()).into(),
        name: group.name_any(),
        uid: group.uid().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    ObjectMeta {
        name: Some(name.into()),
        namespace: namespace.map(Into::into),
        labels: Some(labels(group, component)),
        owner_references: Some(vec![owner]),
        ..ObjectMeta::default()
    }
}
