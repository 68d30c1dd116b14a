//! Decides each namespace's ModelCatalog. Tenants may not read groups or cluster-wide models, since
//! those name other tenants.
//!
//! A catalog has only what seldom changes, since one change may be written to every namespace.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use modelcache_manifest::Digest;

use super::model::placement::allows;
use crate::kubernetes::{
    action::Action,
    cluster::{membership::is_active, object::is_deleted, state::ClusterState, view::ClusterView},
    crds::{
        catalog::{CatalogGroup, Display, ModelCatalog, ModelCatalogSpec, SharedModel},
        group::CacheNodeGroup,
        model::ClusterCachedModel,
    },
    drift,
    names::{GROUP, MANAGED_BY, PRODUCT},
    objects::{metadata::string_map, pod::hash_of},
};

/// What all catalogs are made from.
#[derive(Default)]
pub struct Catalogs {
    /// Each cluster-wide model's entry, by its name and with all of its groups.
    shared_models: BTreeMap<String, SharedModel>,
    inputs_hash: Option<Digest>,
}

impl Catalogs {
    /// Takes in the groups, the policies and the cluster-wide models. Returns whether a catalog may
    /// have changed.
    pub fn update(&mut self, cluster: &ClusterState) -> bool {
        let models = || cluster.cluster_models.iter();
        self.shared_models = models()
            .filter_map(|model| Some((model.name_any(), describe_model(model)?)))
            .collect();
        let groups: Vec<_> = cluster
            .groups
            .iter()
            .map(|group| (group.uid(), group.metadata.generation))
            .collect();
        let selectors: Vec<_> = models()
            .map(|model| &model.spec.namespace_selector)
            .collect();
        let policies = cluster.policies.iter();
        let policies = Vec::from_iter(policies.map(|it| (it.uid(), it.metadata.generation)));
        let hash = hash_of(&(groups, selectors, policies, &self.shared_models));
        self.inputs_hash.replace(hash) != Some(hash)
    }

    pub fn plan(&self, namespace: &str, view: &ClusterView) -> Option<Action> {
        self.inputs_hash?;
        let cluster = view.cluster;
        let live = cluster.catalogs.get(namespace, PRODUCT);
        let object = cluster
            .namespaces
            .named(namespace)
            .filter(|object| !is_deleted(*object))?;
        let spec = self.spec_for(namespace, object.labels(), cluster);
        if spec.groups.is_empty() || namespace == view.settings.init_namespace {
            return Action::delete_if_ours(live?);
        }
        let metadata = ObjectMeta {
            name: Some(PRODUCT.into()),
            namespace: Some(namespace.into()),
            labels: Some(string_map([(MANAGED_BY, PRODUCT)])),
            ..ObjectMeta::default()
        };
        drift::apply(&ModelCatalog { metadata, spec }, live)
    }

    fn spec_for(
        &self,
        namespace: &str,
        labels: &BTreeMap<String, String>,
        cluster: &ClusterState,
    ) -> ModelCatalogSpec {
        let open = cluster
            .groups
            .iter()
            .filter(|group| is_active(group) && allows(group, labels));
        let groups: Vec<_> = open.map(describe_group).collect();

        let mut shared_models = Vec::new();
        for (name, model) in &self.shared_models {
            let object = cluster.cluster_models.named(name);
            let is_selected = object
                .is_some_and(|object| object.any().selector().is_ok_and(|selects| selects(labels)));
            let mut model = model.clone();
            model
                .node_groups
                .retain(|name| groups.iter().any(|group| group.name == *name));
            if is_selected
                && !model.node_groups.is_empty()
                && cluster.models.get(namespace, name).is_none()
            {
                shared_models.push(model);
            }
        }

        let display = Display {
            groups: Vec::from_iter(groups.iter().map(|group| group.name.as_str())).join(","),
            models: Vec::from_iter(shared_models.iter().map(|model| model.name.as_str())).join(","),
        };
        let selecting = cluster
            .policies
            .iter()
            .filter(|it| it.scoped().selects(Some(labels)));
        ModelCatalogSpec {
            policies: selecting
                .map(|it| (it.name_any(), it.spec.rules.clone()))
                .collect(),
            groups,
            shared_models,
            display,
        }
    }
}

fn describe_group(group: &CacheNodeGroup) -> CatalogGroup {
    let spec = &group.spec;
    let default_selector = || {
        spec.node_affinity
            .is_none()
            .then(|| string_map([(GROUP, &group.name_any())]))
    };
    CatalogGroup {
        name: group.name_any(),
        node_selector: spec.node_selector.clone().or_else(default_selector),
        node_affinity: spec.node_affinity.clone(),
        tolerations: spec.tolerations.clone(),
    }
}

/// It has no message, since one may name another tenant's pods.
fn describe_model(object: &ClusterCachedModel) -> Option<SharedModel> {
    let model = object.any().model().ok()?;
    let status = object.any().current_status(&model);
    let rollout = &status.rollout;
    Some(SharedModel {
        name: object.name_any(),
        source: model.spec.identity().source,
        revision: rollout
            .serving
            .as_ref()
            .map(|serving| serving.pin.revision())
            .unwrap_or_default(),
        size_bytes: rollout.target().map_or(0, |target| target.bytes as i64),
        is_ready: status.true_condition("Ready").is_some(),
        stalled_with: status
            .true_condition("Stalled")
            .map(|stalled| stalled.reason.clone()),
        node_groups: model.spec.node_groups,
    })
}
