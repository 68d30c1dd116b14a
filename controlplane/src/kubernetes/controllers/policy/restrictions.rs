//! Keeps new pods off forbidden revisions, and leaves running pods alone. No I/O.
//!
//! A pod mounts a claim with no control plane, and a claim shows all of its model's revisions. So
//! the API server refuses the pod, by the chart's admission policy `modelcache-approved`. That
//! reads an annotation of our StorageClass, which is kept here.
//!
//! The annotation has a line `namespace/model=name,name` for each model whose folder may hold a
//! forbidden revision. It lists the `subPath`s that new pods may still have. One more line lists
//! the images of the container that waits for models, which alone may mount a whole claim.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use kube::ResourceExt;
use modelcache_manifest::PinId;
use serde_json::json;

use super::exposure::{self, Named, Owner};
use crate::{
    engine::models::Models,
    kubernetes::{
        action::{Action, Change},
        cluster::{state::ClusterState, view::ClusterView},
        controllers::Work,
        names::{RESTRICTIONS, STORAGE_CLASS},
        webhook::wait_settings,
    },
    policy::{scope::ScopedPolicy, verdicts},
};

/// The engine's snapshots change with no event in the cluster.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A daemon takes an unused revision out of its model's folder within half of this time.
const KEPT_FOR: Duration = Duration::from_secs(60);
/// An object's annotations may take 256 KiB.
const MAX_BYTES: usize = 200 << 10;

struct Line {
    names: Vec<String>,
    needed_at: Instant,
}

#[derive(Default)]
pub struct Restrictions {
    lines: BTreeMap<Owner, Line>,
    /// When the former leader's lines were read.
    started_at: Option<Instant>,
    /// What was forbidden in the last round.
    forbidden: BTreeSet<(Owner, PinId)>,
}

impl Restrictions {
    pub fn plan(&mut self, models: &Models, view: &ClusterView, now: Instant) -> Work {
        let cluster = view.cluster;
        let Some(class) = cluster.storage_classes.named(STORAGE_CLASS) else {
            return Work::default();
        };
        let stored = class
            .annotations()
            .get(RESTRICTIONS)
            .map_or("", String::as_str);
        if self.started_at.is_none() {
            self.lines = parse(stored, now);
            self.started_at = Some(now);
        }
        let mut enforced = super::all(cluster);
        enforced.retain(|scoped| !scoped.policy.only_warns);

        let mut work = Work::default();
        if enforced.is_empty() {
            self.lines.clear();
            self.forbidden.clear();
        } else {
            self.add_needed(models, cluster, now);
            self.update(&enforced, models, cluster, now);
            work.requeue_within(POLL_INTERVAL);
        }
        let wanted = (!self.lines.is_empty()).then(|| {
            format!(
                "{}images={}\n",
                format(&self.lines, MAX_BYTES),
                wait_images(view)
            )
        });
        if wanted.as_deref().unwrap_or_default() != stored {
            let patch = json!({ "metadata": { "annotations": { RESTRICTIONS: wanted } } });
            work.actions.push(Action::on(class, Change::Merge(patch)));
        }
        work
    }

    /// A withdrawn revision needs a line only once, for the time that nodes take to remove it.
    fn add_needed(&mut self, models: &Models, cluster: &ClusterState, now: Instant) {
        let mut needed = exposure::claims_of_deleted_models(cluster);
        let earlier = std::mem::take(&mut self.forbidden);
        for snapshot in models.snapshots() {
            needed.extend(exposure::closed_collection(&snapshot));
            for (owner, pin) in exposure::forbidden_revisions(&snapshot) {
                let rollout = &snapshot.status.rollout;
                let is_new = !earlier.contains(&(owner.clone(), pin));
                if is_new || !verdicts::is_withdrawn(pin, rollout, &snapshot.placement) {
                    needed.insert(owner.clone());
                }
                self.forbidden.insert((owner, pin));
            }
        }
        for owner in needed {
            let names = self
                .lines
                .remove(&owner)
                .map(|line| line.names)
                .unwrap_or_default();
            self.lines.insert(
                owner,
                Line {
                    names,
                    needed_at: now,
                },
            );
        }
    }

    /// Gives each line its names, and drops those that are no longer needed.
    fn update(
        &mut self,
        enforced: &[ScopedPolicy],
        models: &Models,
        cluster: &ClusterState,
        now: Instant,
    ) {
        // A new leader does not know at first which nodes have a collection's members.
        let is_settled = self.started_at.is_some_and(|start| now > start + KEPT_FOR);
        self.lines.retain(|owner, line| {
            let namespace = cluster.namespaces.named(owner.0.as_str());
            let labels = namespace.map(ResourceExt::labels);
            if !enforced.iter().any(|scoped| scoped.selects(labels)) {
                return false;
            }
            match exposure::model_named(owner, models, cluster) {
                Named::Model(snapshot) => {
                    line.names = exposure::allowed_names(&snapshot, &owner.0, cluster);
                    if exposure::may_hold_unknown_revision(&snapshot, cluster) {
                        line.needed_at = now;
                    }
                }
                Named::NotLoaded => line.needed_at = now,
                Named::Collection => return line.needed_at == now || !is_settled,
                Named::Nothing => line.names.clear(),
            }
            now < line.needed_at + KEPT_FOR
        });
    }
}

fn wait_images(view: &ClusterView) -> String {
    let groups = view.cluster.groups.iter().map(Some).chain([None]);
    let settings = groups.filter_map(|group| wait_settings(group, view.settings).ok());
    let images = BTreeSet::from_iter(settings.map(|settings| settings.image));
    Vec::from_iter(images).join(",")
}

fn parse(annotation: &str, now: Instant) -> BTreeMap<Owner, Line> {
    let parse_line = |text: &str| {
        let (owner, names) = text.split_once('=')?;
        let (namespace, name) = owner.split_once('/')?;
        let line = Line {
            names: names.split_terminator(',').map(String::from).collect(),
            needed_at: now,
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
