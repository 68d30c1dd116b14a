//! Which of the groups that a model names it may use.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use kube::{
    ResourceExt,
    core::{PartialObjectMeta, Selector, SelectorExt},
};
use modelcache_manifest::{Error, Name, Reason, Result};

use super::{
    is_deleted,
    membership::{Fleet, is_active},
};
use crate::{
    decide::{Placement, status::some_of},
    kubernetes::{
        resources::{group::CacheNodeGroup, model::AnyModel},
        watches::{Snapshot, named},
    },
    model::Model,
};

type Namespace = PartialObjectMeta<k8s_openapi::api::core::v1::Namespace>;

pub struct Surroundings<'a> {
    pub cluster: &'a Snapshot,
    pub vacancies: HashMap<String, String>,
    pub init_namespace: &'a str,
}

/// A group that cannot be used does not keep the model from the others.
pub fn placement(object: AnyModel, model: &Model, world: &Surroundings) -> Placement {
    let cluster = world.cluster;
    let mut placement = Placement::default();
    let own = named(&cluster.namespaces, model.key.namespace.as_str());
    let place = |name: &Name| {
        let group = usable(name, cluster)?;
        if model.key.is_of_cluster() {
            let selects = object.selector()?;
            let has_its_own = |namespace: &Namespace| {
                cluster.models.iter().any(|it| {
                    it.metadata.name == object.metadata.name
                        && it.metadata.namespace == namespace.metadata.name
                })
            };
            let is_open = |it: &&Namespace| {
                !is_deleted(*it) && it.metadata.name.as_deref() != Some(world.init_namespace)
            };
            let selected = cluster
                .namespaces
                .iter()
                .map(|it| &**it)
                .filter(is_open)
                .filter(|it| selects(it.labels()));
            let allowed = selected.filter(|it| allows(group, it.labels()) && !has_its_own(it));
            return Ok(allowed
                .filter_map(|it| it.name_any().parse().ok())
                .collect());
        }
        if allows(
            group,
            &own.map(|it| it.labels().clone()).unwrap_or_default(),
        ) {
            return Ok(BTreeSet::new());
        }
        let message = format!(
            "the group {name} is not open to namespace {}; an admin can change its allowedNamespaces",
            model.key.namespace
        );
        Err(Error::new(Reason::NamespaceNotAllowed, message))
    };
    match model.spec.groups() {
        Err(error) => placement.obstacle = Some(error),
        Ok(groups) => {
            for group in groups {
                match place(&group) {
                    Ok(namespaces) => placement.groups.extend([(group, namespaces)]),
                    Err(error) => placement.obstacle = placement.obstacle.or(Some(error)),
                }
            }
        }
    }
    placement.vacancy = placement
        .groups
        .keys()
        .find_map(|group| world.vacancies.get(group.as_str()))
        .cloned();
    placement.tenant = own.and_then(|it| it.uid()).unwrap_or_default();
    placement
}

/// For each group that has no live node and is not simply scaled to zero, why.
pub fn vacancies(cluster: &Snapshot, fleet: &Fleet) -> HashMap<String, String> {
    let vacancy = |group: &CacheNodeGroup| {
        let is_it = |other: &CacheNodeGroup| other.metadata.name == group.metadata.name;
        let mut conditions = group.status.iter().flat_map(|status| &status.conditions);
        let why = match fleet.of(group).map(|seat| seat.is_live).max() {
            Some(true) => return None,
            Some(false) => "none of its nodes is ready",
            None if fleet.tainted.iter().any(|(other, ..)| is_it(other)) => {
                "it does not tolerate the taints of its nodes"
            }
            None if fleet
                .seats
                .values()
                .flat_map(|seat| &seat.rivals)
                .any(|other| is_it(other)) =>
            {
                "another group has its nodes"
            }
            None if conditions.any(|it| it.r#type == "Stalled" && it.status == "True") => {
                "it is stalled"
            }
            None => return None,
        };
        Some((
            group.name_any(),
            format!(
                "the group {} has no usable node: {why}; see its conditions",
                group.name_any()
            ),
        ))
    };
    cluster
        .groups
        .iter()
        .filter_map(|group| vacancy(group))
        .collect()
}

fn usable<'a>(name: &Name, cluster: &'a Snapshot) -> Result<&'a CacheNodeGroup> {
    let Some(group) = named(&cluster.groups, name.as_str()) else {
        let others = match some_of(cluster.groups.iter().map(|group| group.name_any())) {
            none if none.is_empty() => none,
            some => format!(", or name one of {some}"),
        };
        return Err(Error::new(
            Reason::UnknownGroup,
            format!("there is no CacheNodeGroup {name}; create it{others}"),
        ));
    };
    if !is_active(group) {
        let message = format!(
            "the group {name} is removed; set its managementState to Managed, or name another"
        );
        return Err(Error::new(Reason::GroupRemoved, message));
    }
    Ok(group)
}

/// A malformed selector allows nobody. The group's own conditions say so.
pub fn allows(group: &CacheNodeGroup, labels: &BTreeMap<String, String>) -> bool {
    let matches =
        |selector| Selector::try_from(selector).is_ok_and(|selector| selector.matches(labels));
    group.spec.allowed_namespaces.clone().is_none_or(matches)
}
