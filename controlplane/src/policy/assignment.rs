//! Builds the assignment that each daemon gets for a model.

use std::collections::{BTreeMap, BTreeSet};

use modelcache_manifest::{
    Assignment, CURRENT, Digest, Error, Name, Need, NodeName, PinId, Policy, Revision, Staging,
    Writing, link,
};

use super::{placement::Placement, verdicts};
use crate::model::{Model, Rollout, Stage, Unreadable};

/// The most first links of earlier models of the same name that an assignment includes. The limit
/// exists because a tenant can invent any number of such names, and each is sent to every node.
const MAX_OTHER_FIRST_LINKS: usize = 16;

/// Builds the part of the assignment that is the same for every node.
pub fn common(
    model: &Model,
    rollout: &Rollout,
    placement: &Placement,
    error: Option<&Error>,
    retries: u64,
) -> Assignment {
    let mounted = mounted_revisions(model, rollout, placement);
    let earlier = rollout
        .earlier
        .iter()
        .filter(|revision| mounted.values().any(|pin| *pin == revision.pin))
        .cloned()
        .collect();
    let is_held = |revision: &&Revision| !verdicts::is_withdrawn(revision.pin, rollout, placement);
    let history = rollout
        .earlier
        .iter()
        .filter(is_held)
        .map(|revision| revision.pin.revision())
        .collect();
    let links = mounted
        .into_iter()
        .filter(|(name, pin)| name.as_str() != CURRENT && *name != pin.revision())
        .collect();

    let writing = rollout
        .writer_target(model)
        .filter(|target| target.seal.is_none() || rollout.run.is_some())
        .map(|target| Writing {
            pin: target.pin,
            staging: None,
        });
    let kept = rollout
        .kept(&model.spec)
        .filter(is_held)
        .map(|revision| revision.pin.revision())
        .collect();
    let retry_hash = Digest::of_fields([
        &model.generation.to_string(),
        &model.refresh,
        &retries.to_string(),
    ]);

    Assignment {
        key: model.key.clone(),
        identity: model.spec.identity(),
        kept,
        protected: Vec::new(),
        collection: model.collection().unwrap_or_default(),
        hub_name: model.spec.hub_name().unwrap_or_default(),
        is_shared: is_shared(placement, rollout),
        needs_approval: verdicts::enforced(placement).any(Policy::concerns_files),
        forbidden: verdicts::forbidden(rollout, placement),
        revisions: rollout.revisions().cloned().collect(),
        earlier,
        history,
        links,
        needs: BTreeMap::new(),
        namespaces: BTreeSet::new(),
        tenant: placement.tenant.clone(),
        error: error.cloned(),
        retry_token: retry_hash.prefix(12),
        writing,
        priority: model.spec.priority.unwrap_or(0),
        is_frozen: false,
        holds_current: false,
    }
}

/// What was read from a Hub with credentials is never shared, since it may be private or gated.
fn is_shared(placement: &Placement, rollout: &Rollout) -> bool {
    let is_from_a_hub = |revision: &Revision| {
        !revision.is_uploaded && revision.identity.source.starts_with("hf://")
    };
    let may_be_private = (placement.has_credentials || rollout.had_credentials)
        && rollout.all_revisions().any(is_from_a_hub);
    placement.is_for_everyone && !may_be_private
}

/// Builds the assignment for a model whose stored rollout cannot be read.
pub fn frozen(model: &Model, placement: &Placement, unreadable: &Unreadable) -> Assignment {
    let error = Some(&unreadable.error);
    let empty = common(model, &Rollout::default(), placement, error, 0);
    Assignment {
        history: unreadable.revisions.clone(),
        is_frozen: true,
        ..empty
    }
}

/// Maps each name by which some pod mounts the model to the revision that the pod gets.
fn mounted_revisions(
    model: &Model,
    rollout: &Rollout,
    placement: &Placement,
) -> BTreeMap<String, PinId> {
    let own_first_link = model.first_link();
    let mut other_first_links = 0;
    let mut mounted = BTreeMap::new();
    for name in &placement.pods.anywhere {
        if link::is_first(name) && *name != own_first_link {
            other_first_links += 1;
            if other_first_links > MAX_OTHER_FIRST_LINKS {
                continue;
            }
        }
        if let Some(revision) = rollout.mounted_as(name) {
            mounted.insert(name.clone(), revision.pin);
        }
    }
    mounted
}

/// The inputs that determine which node needs which revision.
#[derive(PartialEq)]
pub struct Demand<'a> {
    pub model: &'a Model,
    pub rollout: &'a Rollout,
    pub holders: &'a BTreeSet<NodeName>,
    pub placement: &'a Placement,
}

impl Demand<'_> {
    /// Whether the node should hold the model.
    ///
    /// A node with a pod on the serving revision takes part in a rollout even if it is not a
    /// holder, since that pod would otherwise find no files after a restart.
    pub fn wants(&self, node: &NodeName, group: &Name) -> bool {
        if self.placement.former_groups.contains(group) {
            return false;
        }
        if self.model.spec.copies.is_none()
            || self.holders.contains(node)
            || self.placement.fetched_ahead.contains(node)
        {
            return true;
        }
        let Some(serving) = self.rollout.serving_in(group) else {
            return false;
        };
        self.mounted_on(node, group).any(|pin| pin == serving.pin)
    }

    /// Completes the common assignment for one node. Returns `None` if the model is not assigned
    /// to the node's group.
    pub fn for_node(
        &self,
        common: &Assignment,
        node: &NodeName,
        group: &Name,
    ) -> Option<Assignment> {
        let namespaces = self.placement.groups.get(group)?.clone();
        let writing = common.writing.as_ref().map(|writing| Writing {
            pin: writing.pin,
            staging: self.staging_on(node),
        });
        let mut assignment = Assignment {
            needs: self.needs_of(node, group),
            holds_current: self.mounts_current(node),
            namespaces,
            writing,
            ..common.clone()
        };
        for pin in self
            .rollout
            .previous_in(group, self.model.spec.keep_revisions())
        {
            if !assignment.kept.contains(&pin.revision()) {
                assignment.kept.push(pin.revision());
            }
        }
        if self.placement.former_groups.contains(group) {
            assignment.is_shared = false;
        }
        if self.rollout.by_group.contains_key(group) {
            self.use_revisions_of(group, &mut assignment);
        }
        Some(assignment)
    }

    /// Makes the group's own revision the current one. What serves in other groups counts as
    /// replaced here.
    fn use_revisions_of(&self, group: &Name, assignment: &mut Assignment) {
        let own: Vec<_> = self.rollout.revisions_in(group).cloned().collect();
        for revision in std::mem::take(&mut assignment.revisions) {
            if !own.contains(&revision) {
                assignment.history.insert(0, revision.pin.revision());
                assignment.earlier.insert(0, revision);
            }
        }
        assignment
            .earlier
            .retain(|revision| !own.contains(revision));
        assignment.revisions = own;
    }

    /// Whether [`Self::for_node`] adds anything else for this node than it does for `other`.
    pub fn differs_on(&self, node: &NodeName, group: &Name, other: &Demand) -> bool {
        self.rollout.by_group.get(group) != other.rollout.by_group.get(group)
            || self.needs_of(node, group) != other.needs_of(node, group)
            || self.staging_on(node) != other.staging_on(node)
            || self.mounts_current(node) != other.mounts_current(node)
    }

    fn mounts_current(&self, node: &NodeName) -> bool {
        self.placement
            .pods
            .by_node
            .get(node)
            .is_some_and(|names| names.contains(CURRENT))
    }

    /// The revisions that the node's pods mount.
    fn mounted_on(&self, node: &NodeName, group: &Name) -> impl Iterator<Item = PinId> {
        let names = self.placement.pods.by_node.get(node).into_iter().flatten();
        names
            .filter_map(move |name| self.rollout.mounted_in(group, name))
            .map(|revision| revision.pin)
    }

    fn needs_of(&self, node: &NodeName, group: &Name) -> BTreeMap<PinId, Need> {
        let mut needs = BTreeMap::new();
        if self.wants(node, group) {
            for revision in self.rollout.revisions_in(group) {
                needs.insert(revision.pin, Need::Prefetch);
            }
        }
        // A pod's need replaces the prefetch of the same revision.
        for pin in self.mounted_on(node, group) {
            needs.insert(pin, Need::Awaited);
        }
        needs.retain(|pin, _| verdicts::ban(self.rollout, *pin, self.placement).is_none());
        needs
    }

    /// The writer's staging folder, if the writer runs on this node and has not failed.
    fn staging_on(&self, node: &NodeName) -> Option<Staging> {
        let run = self.rollout.run.as_ref()?;
        if run.node != *node || matches!(run.stage, Stage::Failed { .. }) {
            return None;
        }
        let writer = self.placement.writer.as_ref();
        Some(Staging {
            run: run.id.clone(),
            most_bytes: writer.and_then(|writer| writer.most_bytes),
            is_written: run.stage == Stage::Written,
        })
    }
}
