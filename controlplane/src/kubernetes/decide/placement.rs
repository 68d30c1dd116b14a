//! Which of the groups that a model names it may use.

use std::collections::HashMap;

use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};
use modelcache_manifest::{Name, Problem, Reason, Result};

use super::membership::{Fleet, is_active};
use crate::{
    decide::{Placement, status::some_of},
    kubernetes::{
        resources::group::CacheNodeGroup,
        watches::{Snapshot, named},
    },
    model::Model,
};

/// A group that cannot be used does not keep the model from the others.
pub fn placement(model: &Model, cluster: &Snapshot, vacancies: &HashMap<String, String>) -> Placement {
    let mut placement = Placement::default();
    match model.spec.groups() {
        Err(problem) => placement.obstacle = Some(problem),
        Ok(groups) => {
            for group in groups {
                match check(&group, &model.key.namespace, cluster) {
                    Ok(()) => placement.groups.extend([group]),
                    Err(problem) => placement.obstacle = placement.obstacle.or(Some(problem)),
                }
            }
        }
    }
    placement.vacancy = placement.groups.iter().find_map(|group| vacancies.get(group.as_str())).cloned();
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
            None if fleet.seats.values().flat_map(|seat| &seat.rivals).any(|other| is_it(other)) => {
                "another group has its nodes"
            }
            None if conditions.any(|it| it.r#type == "Stalled" && it.status == "True") => "it is stalled",
            None => return None,
        };
        Some((
            group.name_any(),
            format!("the group {} has no usable node: {why}; see its conditions", group.name_any()),
        ))
    };
    cluster.groups.iter().filter_map(|group| vacancy(group)).collect()
}

fn check(name: &Name, namespace: &Name, cluster: &Snapshot) -> Result<()> {
    let Some(group) = named(&cluster.groups, name.as_str()) else {
        let others = match some_of(cluster.groups.iter().map(|group| group.name_any())) {
            none if none.is_empty() => none,
            some => format!(", or name one of {some}"),
        };
        return Err(Problem::new(
            Reason::UnknownGroup,
            format!("there is no CacheNodeGroup {name}; create it{others}"),
        ));
    };
    if !is_active(group) {
        let message = format!("the group {name} is removed; set its managementState to Managed, or name another");
        return Err(Problem::new(Reason::GroupRemoved, message));
    }
    let labels = named(&cluster.namespaces, namespace.as_str()).map(|it| it.labels().clone()).unwrap_or_default();
    // A malformed selector allows nobody. The group's own conditions say so.
    let allows = |selector| Selector::try_from(selector).is_ok_and(|selector| selector.matches(&labels));
    if group.spec.allowed_namespaces.clone().is_none_or(allows) {
        return Ok(());
    }
    let message =
        format!("the group {name} is not open to namespace {namespace}; an admin can change its allowedNamespaces");
    Err(Problem::new(Reason::NamespaceNotAllowed, message))
}
