//! Keeps new pods off forbidden revisions, and leaves running pods alone. No I/O.
//!
//! A pod mounts a claim with no control plane, and a claim shows all of its model's revisions. So
//! the API server refuses the pod, by the chart's admission policy `modelcache-approved`. That
//! reads an annotation of our StorageClass, which is kept here.
//!
//! The annotation has a line `namespace/model=name,name` for each model whose folder may hold a
//! forbidden revision. It lists the `subPath`s that new pods may still have.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use kube::ResourceExt;
use modelcache_manifest::{CURRENT, Collection, ModelKey, Name, Revision};
use serde_json::json;

use crate::{
    engine::{entry::ModelSnapshot, models::Models},
    kubernetes::{
        action::{Action, Change},
        cluster::{object::model_of, state::ClusterState},
        controllers::{Work, model::collection},
        names::{self, RESTRICTIONS, STORAGE_CLASS},
    },
    policy::{scope::ScopedPolicy, verdicts},
};

/// The engine's snapshots change with no event in the cluster.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A daemon takes an unused revision out of its model's folder within half of this time.
const KEPT_FOR: Duration = Duration::from_secs(60);
/// An object's annotations may take 256 KiB.
const MAX_BYTES: usize = 200 << 10;

/// A namespace, and the name that a model's claims start with.
type Owner = (Name, Name);

struct Line {
    names: Vec<String>,
    needed_at: Instant,
}

#[derive(Default)]
pub struct Restrictions {
    /// It is `None` until the former leader's lines have been read.
    lines: Option<BTreeMap<Owner, Line>>,
}

impl Restrictions {
    pub fn plan(&mut self, models: &Models, cluster: &ClusterState, now: Instant) -> Work {
        let Some(class) = cluster.storage_classes.named(STORAGE_CLASS) else {
            return Work::default();
        };
        let stored = class
            .annotations()
            .get(RESTRICTIONS)
            .map_or("", String::as_str);
        let lines = self.lines.get_or_insert_with(|| parse(stored, now));
        let mut enforced = super::all(cluster);
        enforced.retain(|scoped| !scoped.policy.only_warns);

        let mut work = Work::default();
        if enforced.is_empty() {
            lines.clear();
        } else {
            update(lines, &enforced, models, cluster, now);
            work.requeue_within(POLL_INTERVAL);
        }
        let wanted = format(lines, MAX_BYTES);
        if wanted != stored {
            let value = Some(wanted).filter(|wanted| !wanted.is_empty());
            let patch = json!({ "metadata": { "annotations": { RESTRICTIONS: value } } });
            work.actions.push(Action::on(class, Change::Merge(patch)));
        }
        work
    }
}

fn update(
    lines: &mut BTreeMap<Owner, Line>,
    enforced: &[ScopedPolicy],
    models: &Models,
    cluster: &ClusterState,
    now: Instant,
) {
    let mut needed = claims_of_deleted_models(cluster);
    for snapshot in models.snapshots() {
        needed.extend(exposed_owners(&snapshot));
    }
    for owner in needed {
        let names = lines
            .remove(&owner)
            .map(|line| line.names)
            .unwrap_or_default();
        lines.insert(
            owner,
            Line {
                names,
                needed_at: now,
            },
        );
    }

    lines.retain(|(namespace, name), line| {
        let labels = cluster
            .namespaces
            .named(namespace.as_str())
            .map(ResourceExt::labels);
        if !enforced.iter().any(|scoped| scoped.selects(labels)) {
            return false;
        }
        match model_named(namespace, name, models, cluster) {
            Named::Model(snapshot) => {
                line.names = allowed_names(&snapshot, namespace);
                // The folder of a model that has no revision keeps what its namesake has left.
                if line.names.is_empty() {
                    line.needed_at = now;
                }
            }
            Named::NotLoaded => line.needed_at = now,
            Named::Collection => return line.needed_at >= now,
            Named::Nothing => line.names.clear(),
        }
        now < line.needed_at + KEPT_FOR
    });
}

enum Named {
    Model(Arc<ModelSnapshot>),
    /// A new leader has not got to it yet.
    NotLoaded,
    Collection,
    Nothing,
}

fn model_named(namespace: &Name, name: &Name, models: &Models, cluster: &ClusterState) -> Named {
    let own = ModelKey {
        namespace: namespace.clone(),
        name: name.clone(),
    };
    let keys = [own.clone(), ModelKey::of_cluster(name.clone())];
    if let Some(key) = keys.iter().find(|key| cluster.model(key).is_some()) {
        return models.snapshot(key).map_or(Named::NotLoaded, Named::Model);
    }
    if Collection::of_claim_owner(name).is_none() {
        return Named::Nothing;
    }
    let members = collection::members(&own, cluster);
    if members.iter().any(|key| models.snapshot(key).is_none()) {
        return Named::NotLoaded;
    }
    Named::Collection
}

/// Such a claim stays while pods use it, and nothing can judge what it shows.
fn claims_of_deleted_models(cluster: &ClusterState) -> BTreeSet<Owner> {
    let mut owners = BTreeSet::new();
    for volume in cluster.volumes.iter() {
        if let Some(key) = model_of(volume)
            && cluster.model(&key).is_none()
            && Collection::of_claim_owner(&key.name).is_none()
            && let Some((namespace, _)) = names::parse_model_volume(&volume.name_any())
            && let Ok(namespace) = namespace.parse()
        {
            owners.insert((namespace, key.name));
        }
    }
    owners
}

/// The claims through which a new pod could reach a forbidden revision of this model.
fn exposed_owners(snapshot: &ModelSnapshot) -> Vec<Owner> {
    let ModelSnapshot {
        model,
        placement,
        status,
        assignment,
    } = snapshot;
    let (key, rollout) = (&model.key, &status.rollout);
    let mut owners = Vec::new();
    for forbidden in &assignment.forbidden {
        if verdicts::is_withdrawn(forbidden.pin, rollout, placement) {
            continue;
        }
        let offered = placement.groups.values().flatten();
        let own = Some(&key.namespace).filter(|_| !key.is_cluster_wide());
        let bound = offered.chain(own).filter(|it| forbidden.applies_in(it));
        owners.extend(bound.map(|namespace| (namespace.clone(), key.name.clone())));

        let is_target = rollout.target().is_some_and(|it| it.pin == forbidden.pin);
        let mut serving = placement
            .groups
            .keys()
            .filter_map(|it| rollout.serving_in(it));
        let is_shown = serving.any(|serving| serving.pin == forbidden.pin)
            && (!is_target || status.ready_nodes > 0);
        if let Some(collection) = assignment.collection.as_ref().filter(|_| is_shown) {
            owners.push((
                key.namespace.clone(),
                collection.key_in(&key.namespace).name,
            ));
        }
    }
    owners
}

fn allowed_names(snapshot: &ModelSnapshot, namespace: &Name) -> Vec<String> {
    let rollout = &snapshot.status.rollout;
    let is_allowed = |revision: &Revision| {
        rollout.verdicts.contains_key(&revision.pin)
            && snapshot
                .assignment
                .prohibition(revision.pin, namespace)
                .is_none()
    };
    let allowed = rollout
        .all_revisions()
        .filter(|revision| is_allowed(revision));
    let mut names = Vec::from_iter(allowed.map(|revision| revision.pin.revision()));

    let first_link = snapshot.model.first_link();
    if rollout.mounted_as(&first_link).is_some_and(is_allowed) {
        names.push(first_link);
    }
    let of_groups = rollout
        .by_group
        .keys()
        .map(|group| rollout.serving_in(group));
    let mut serving = of_groups.chain([rollout.serving.as_ref()]);
    if serving.all(|revision| revision.is_some_and(is_allowed)) {
        names.push(CURRENT.into());
    }
    names
}

fn parse(annotation: &str, now: Instant) -> BTreeMap<Owner, Line> {
    let parse_line = |text: &str| {
        let (owner, names) = text.split_once('=')?;
        let (namespace, name) = owner.split_once('/')?;
        let line = Line {
            names: names.split_terminator(',').map(String::from).collect(),
            // A collection's line goes as soon as it is not needed.
            needed_at: now - Duration::from_nanos(1),
        };
        Some(((namespace.parse().ok()?, name.parse().ok()?), line))
    };
    annotation.lines().filter_map(parse_line).collect()
}

/// If the lines take more than `max_bytes`, the namespaces with the most get the one line
/// `namespace/*=`, which refuses all of their models.
fn format(lines: &BTreeMap<Owner, Line>, max_bytes: usize) -> String {
    let mut by_namespace = BTreeMap::<_, String>::new();
    for ((namespace, name), line) in lines {
        let text = format!("{namespace}/{name}={}\n", line.names.join(","));
        *by_namespace.entry(namespace).or_default() += &text;
    }

    let mut bytes: usize = by_namespace.values().map(String::len).sum();
    let mut longest_first = Vec::from_iter(&mut by_namespace);
    longest_first.sort_by_key(|(_, text)| std::cmp::Reverse(text.len()));
    for (namespace, text) in longest_first {
        if bytes <= max_bytes {
            break;
        }
        let all = format!("{namespace}/*=\n");
        bytes = bytes - text.len() + all.len();
        *text = all;
    }
    by_namespace.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_lines_close_the_namespace_that_has_most() {
        let text = "a/m=current,0123456789ab\nb/m=\nb/n=0123456789ab\nb/o=0123456789ab\n";
        let lines = parse(text, Instant::now());
        assert_eq!(format(&lines, text.len()), text);
        assert_eq!(
            format(&lines, text.len() - 1),
            "a/m=current,0123456789ab\nb/*=\n"
        );
    }
}
