//! Decides which of the groups that a model names it may use, and for which namespaces.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use modelcache_manifest::{Error, Name, Reason, Result};

use crate::{
    kubernetes::{
        cluster::{membership::is_active, object::is_deleted, usage, view::ClusterView},
        controllers::policy,
        crds::{group::CacheNodeGroup, model::AnyModel},
    },
    model::{Model, Spec},
    policy::{condition::name_some, placement::Placement},
};

pub struct Placer<'a> {
    view: &'a ClusterView<'a>,
}

impl<'a> Placer<'a> {
    pub fn new(view: &'a ClusterView<'a>) -> Self {
        Self { view }
    }

    /// A group that cannot be used does not keep the model from its other groups.
    pub fn place(&self, object: AnyModel, model: &Model) -> Placement {
        let namespace = self
            .view
            .cluster
            .namespaces
            .named(model.key.namespace.as_str());
        let mut placement = Placement {
            tenant: namespace.and_then(ResourceExt::uid).unwrap_or_default(),
            pods: usage::of_model(&model.key, self.view.cluster),
            policies: policy::of_model(&model.key, object, self.view.cluster),
            ..Placement::default()
        };
        if !placement.policies.is_empty() {
            let collection = model.collection().unwrap_or_default();
            let owner = collection.map(|it| it.key_in(&model.key.namespace));
            let owners = owner.iter().chain([&model.key]);
            let mounts = owners.flat_map(|key| usage::pod_mounts(key, self.view.cluster));
            placement.pod_mounts = mounts.collect();
        }
        let groups = match model.spec.groups() {
            Ok(groups) => groups,
            Err(error) => {
                return Placement {
                    obstacle: Some(error),
                    ..placement
                };
            }
        };

        for group in groups {
            match self.place_in(&group, object, model) {
                Ok(namespaces) => {
                    placement.groups.insert(group, namespaces);
                }
                Err(error) => {
                    placement.obstacle.get_or_insert(error);
                }
            }
        }
        placement.is_for_everyone = self.is_for_everyone(object, &placement);
        placement.has_credentials = self.has_credentials(&model.spec);
        let malformed = model.collection().and(model.spec.hub_name()).err();
        placement.obstacle = placement.obstacle.or(malformed);
        placement.vacancy = placement.groups.keys().find_map(|name| {
            let cause = vacancy(self.view.cluster.groups.named(name.as_str())?, self.view)?;
            Some(format!(
                "the group {name} has no usable node: {cause}; see its conditions"
            ))
        });
        placement
    }

    fn is_for_everyone(&self, object: AnyModel, placement: &Placement) -> bool {
        let is_open = |name: &Name| {
            let group = self.view.cluster.groups.named(name.as_str());
            group.is_some_and(|group| {
                group
                    .spec
                    .allowed_namespaces
                    .as_ref()
                    .is_none_or(selects_all)
            })
        };
        object.namespace_selector.is_some_and(selects_all) && placement.groups.keys().all(is_open)
    }

    /// The URL of the chart's mirror may have a password.
    fn has_credentials(&self, spec: &Spec) -> bool {
        let mirror = self.view.settings.hub_endpoint.as_deref();
        spec.secret.is_some()
            || spec.service_account.is_some()
            || spec.writer.is_some()
            || mirror.is_some_and(|url| url.contains('@'))
    }

    /// Returns the namespaces that get a cluster-wide model on this group. For any other model, the
    /// set is empty.
    fn place_in(&self, name: &Name, object: AnyModel, model: &Model) -> Result<BTreeSet<Name>> {
        let labels = self
            .view
            .cluster
            .namespaces
            .named(model.key.namespace.as_str())
            .map(ResourceExt::labels);
        let is_open = |group: &CacheNodeGroup| {
            model.key.is_cluster_wide() || allows(group, labels.unwrap_or(&BTreeMap::new()))
        };
        let group = self.usable_group(name, is_open)?;
        if model.key.is_cluster_wide() {
            return self.selected_namespaces(group, object);
        }
        let namespace = &model.key.namespace;
        if is_open(group) {
            return Ok(BTreeSet::new());
        }
        let message = format!(
            "the group {name} is not open to namespace {namespace}; an admin can change its \
             allowedNamespaces"
        );
        Err(Error::new(Reason::NamespaceNotAllowed, message))
    }

    /// A namespace that has a CachedModel of the same name gets that one instead.
    fn selected_namespaces(
        &self,
        group: &CacheNodeGroup,
        object: AnyModel,
    ) -> Result<BTreeSet<Name>> {
        let cluster = self.view.cluster;
        let selects = object.selector()?;
        let namesakes = cluster
            .models
            .all_named(object.metadata.name.as_deref().unwrap_or_default());
        let mut excluded: BTreeSet<_> = namesakes.filter_map(|model| model.namespace()).collect();
        excluded.insert(self.view.settings.init_namespace.clone());

        let mut selected = BTreeSet::new();
        for namespace in cluster.namespaces.iter() {
            let name = namespace.name_any();
            let labels = namespace.labels();
            if !is_deleted(namespace)
                && !excluded.contains(&name)
                && selects(labels)
                && allows(group, labels)
            {
                selected.extend(name.parse().ok());
            }
        }
        Ok(selected)
    }

    /// An error suggests only the groups that are open to the model.
    fn usable_group(
        &self,
        name: &Name,
        is_open: impl Fn(&CacheNodeGroup) -> bool,
    ) -> Result<&'a CacheNodeGroup> {
        let groups = &self.view.cluster.groups;
        let Some(group) = groups.named(name.as_str()) else {
            let mut message = format!("there is no CacheNodeGroup {name}; create it");
            let others = name_some(
                groups
                    .iter()
                    .filter(|group| is_open(group))
                    .map(ResourceExt::name_any),
            );
            if !others.is_empty() {
                message += &format!(", or name one of {others}");
            }
            return Err(Error::new(Reason::UnknownGroup, message));
        };
        if is_deleted(group) {
            let message = format!("the group {name} is being deleted; name another");
            return Err(Error::new(Reason::GroupRemoved, message));
        }
        if !is_active(group) {
            let message = format!(
                "the group {name} is removed; set its managementState to Managed, or name another"
            );
            return Err(Error::new(Reason::GroupRemoved, message));
        }
        Ok(group)
    }
}

/// Why the group has no usable node, unless it has one or is simply scaled to zero.
pub fn vacancy(group: &CacheNodeGroup, view: &ClusterView) -> Option<&'static str> {
    let members = view.members;
    let mut conditions = group.status.iter().flat_map(|status| &status.conditions);
    if members.in_group(group).any(|member| member.is_live) {
        None
    } else if members.in_group(group).next().is_some() {
        Some("none of its nodes is ready")
    } else if members.tainted_for(group).next().is_some() {
        Some("it does not tolerate the taints of its nodes")
    } else if members.selected_by(group).next().is_some() {
        Some("another group has its nodes")
    } else if conditions
        .any(|condition| condition.r#type == "Stalled" && condition.status == "True")
    {
        Some("it is stalled")
    } else {
        None
    }
}

fn selects_all(selector: &LabelSelector) -> bool {
    Selector::try_from(selector.clone()).is_ok_and(|selector| selector.selects_all())
}

/// Whether the group is open to a namespace with these labels. A malformed selector allows none,
/// and the group's own conditions say so.
pub fn allows(group: &CacheNodeGroup, labels: &BTreeMap<String, String>) -> bool {
    let Some(selector) = group.spec.allowed_namespaces.clone() else {
        return true;
    };
    Selector::try_from(selector).is_ok_and(|selector| selector.matches(labels))
}
