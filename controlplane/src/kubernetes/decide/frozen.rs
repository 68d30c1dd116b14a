//! The status and the writers of a model whose stored rollout cannot be read.

use kube::{ResourceExt, api::ApiResource};
use serde_json::json;

use super::{Change, Step, Target, World};
use crate::{
    decide::status,
    kubernetes::{
        events::events,
        resources::{
            model::{AnyModel, CachedModel, ClusterCachedModel},
            read_conditions, write_conditions,
        },
        watches::Snapshot,
    },
    model::{Model, Status, Unreadable},
};

/// The ids of the runs that the rollout's text names. Their Jobs go on, and what they write waits for the model.
pub fn runs(object: AnyModel, cluster: &Snapshot) -> Vec<String> {
    let Some(rollout) = object.status.and_then(|status| status.rollout.as_ref()) else {
        return Vec::new();
    };
    cluster
        .job_claims
        .iter()
        .map(|claim| claim.name_any())
        .filter(|id| rollout.mentions(id))
        .collect()
}

/// Writes the conditions, and leaves all else as the last writer left it. `None` once they are written.
pub fn status_step(
    object: AnyModel,
    model: &Model,
    unreadable: &Unreadable,
    world: &World,
) -> Option<Step> {
    let stored = object.status?;
    let before = Status {
        conditions: read_conditions(&stored.conditions),
        ..Status::default()
    };
    let after =
        status::unresolved(model, &before, Some(&unreadable.error), world.now.into()).conditions;
    let conditions = write_conditions(&after, model.generation);
    if conditions == stored.conditions {
        return None;
    }
    let patch = json!({
        "metadata": { "resourceVersion": object.metadata.resource_version },
        "status": {
            "observedGeneration": model.generation,
            "conditions": conditions,
            "display": { "summary": unreadable.error.reason },
        },
    });
    let resource = if model.key.is_of_cluster() {
        ApiResource::erase::<ClusterCachedModel>(&())
    } else {
        ApiResource::erase::<CachedModel>(&())
    };
    Some(Step {
        target: Target {
            resource,
            namespace: object.metadata.namespace.clone(),
            name: model.key.name.to_string(),
        },
        seen_version: object.metadata.resource_version.clone(),
        change: Change::MergeStatus {
            patch,
            events: events(&before.conditions, &after),
        },
    })
}
