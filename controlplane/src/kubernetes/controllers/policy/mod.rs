//! Finds the ModelPolicies of a model, and writes their status. `restrictions` and `exposure` keep
//! new pods off the revisions that they forbid.

mod exposure;
pub mod restrictions;

use std::{collections::BTreeSet, time::SystemTime};

use kube::ResourceExt;
use modelcache_manifest::{ModelKey, Name};

use crate::{
    kubernetes::{
        action::{Action, Change},
        api::status_patch,
        cluster::{object::is_deleted, state::ClusterState},
        crds::{
            common::{read_conditions, write_conditions},
            model::AnyModel,
            policy::{ModelPolicy, ModelPolicyStatus, PolicyAction},
        },
        events,
    },
    policy::{
        condition::{Cause, Conditions},
        placement::AppliedPolicy,
        scope::{self, ScopedPolicy},
    },
};

/// They are sorted by name.
pub fn all(cluster: &ClusterState) -> Vec<ScopedPolicy> {
    let mut all = Vec::from_iter(cluster.policies.iter().map(ModelPolicy::scoped));
    all.sort_by(|a, b| a.policy.name.cmp(&b.policy.name));
    all
}

/// A cluster-wide model has the policies of every namespace that it selects.
pub fn of_model(key: &ModelKey, object: AnyModel, cluster: &ClusterState) -> Vec<AppliedPolicy> {
    let policies = all(cluster);
    if !key.is_cluster_wide() || policies.is_empty() {
        let namespace = cluster.namespaces.named(key.namespace.as_str());
        return scope::applied_in(&policies, namespace.map(ResourceExt::labels));
    }

    let selects = object.selector().ok();
    let offered = Vec::from_iter(cluster.namespaces.iter().filter(|namespace| {
        !is_deleted(*namespace) && selects.as_ref().is_some_and(|it| it(namespace.labels()))
    }));
    let apply = |scoped: ScopedPolicy| {
        let bound = offered
            .iter()
            .filter(|it| scoped.selects(Some(it.labels())));
        let mut namespaces: BTreeSet<Name> =
            bound.filter_map(|it| it.name_any().parse().ok()).collect();
        if namespaces.is_empty() && !scoped.namespaces.selects_all() {
            return None;
        }
        if namespaces.len() == offered.len() {
            namespaces.clear();
        }
        let policy = scoped.policy;
        Some(AppliedPolicy { policy, namespaces })
    };
    policies.into_iter().filter_map(apply).collect()
}

pub fn plan_status(object: &ModelPolicy) -> Option<Action> {
    let malformed = object.check().err().map(|error| {
        let message = format!("{error}. Meanwhile, that rule lets nothing pass");
        Cause::new(error.reason.as_str(), message)
    });
    let in_force = match object.spec.rules.action {
        PolicyAction::Enforce => Cause::new("Enforced", "violations are refused"),
        PolicyAction::Warn => Cause::new("Warns", "violations are only reported"),
    };
    let stored = object.status.clone().unwrap_or_default();
    let previous = read_conditions(&stored.conditions);
    let conditions = Conditions::new(&previous, SystemTime::now())
        .add(
            "Ready",
            malformed.is_none(),
            malformed.clone().unwrap_or(in_force),
        )
        .add_abnormal("Stalled", malformed)
        .finish();

    let generation = object.metadata.generation?;
    let status = ModelPolicyStatus {
        observed_generation: generation,
        conditions: write_conditions(&conditions, generation),
    };
    if status == stored {
        return None;
    }
    let change = Change::Status {
        patch: status_patch::<ModelPolicy>(&object.uid()?, &status),
        events: events::for_changes(&previous, &conditions),
    };
    Some(Action::on(object, change))
}
