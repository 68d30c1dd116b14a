//! What daemons are told of a model.

use std::collections::{BTreeMap, BTreeSet};

use modelcache_manifest::{
    Assignment, CURRENT, Digest, Error, Identity, Name, Need, NodeName, PinId, Revision, Staging,
    Writing, link,
};

use super::placement::Placement;
use crate::model::{Model, Rollout, Run, Stage, Unreadable};

/// Those of earlier models of the name. A tenant can make up any number, and each goes to every node.
const MAX_OTHER_FIRST_LINKS: usize = 16;

/// The part that is the same for every node.
pub fn common(
    model: &Model,
    rollout: &Rollout,
    placement: &Placement,
    error: Option<&Error>,
    retries: u64,
) -> Assignment {
    let own_first_link = model.first_link();
    let mut room = 0..MAX_OTHER_FIRST_LINKS;
    let is_kept =
        |name: &&String| !link::is_first(name) || **name == own_first_link || room.next().is_some();
    let named: BTreeMap<_, _> =
        mounted(rollout, placement.pods.anywhere.iter().filter(is_kept)).collect();
    let is_link =
        |(name, it): &(&&String, &&Revision)| **name != CURRENT && **name != &it.pin.revision();
    let is_unwritten = |it: &&Revision| it.seal.is_none() || rollout.run.is_some();
    Assignment {
        writing: rollout
            .writer_target(model)
            .filter(is_unwritten)
            .map(|it| Writing {
                pin: it.pin,
                staging: None,
            }),
        key: model.key.clone(),
        identity: model
            .spec
            .request()
            .map_or_else(|_| Identity::malformed(), |request| request.identity()),
        revisions: rollout.revisions().cloned().collect(),
        earlier: rollout
            .earlier
            .iter()
            .filter(|it| named.values().any(|named| named.pin == it.pin))
            .cloned()
            .collect(),
        history: rollout.earlier.iter().map(|it| it.pin.revision()).collect(),
        links: named
            .iter()
            .filter(is_link)
            .map(|(name, it)| (name.to_string(), it.pin))
            .collect(),
        needs: BTreeMap::new(),
        namespaces: BTreeSet::new(),
        tenant: placement.tenant.clone(),
        error: error.cloned(),
        retry_token: Digest::of_fields([
            &model.generation.to_string(),
            &model.refresh,
            &retries.to_string(),
        ])
        .prefix(12),
        is_frozen: false,
    }
}

pub fn frozen(model: &Model, placement: &Placement, unreadable: &Unreadable) -> Assignment {
    let empty = common(
        model,
        &Rollout::default(),
        placement,
        Some(&unreadable.error),
        0,
    );
    Assignment {
        history: unreadable.revisions.clone(),
        is_frozen: true,
        ..empty
    }
}

fn mounted<'a>(
    rollout: &'a Rollout,
    names: impl IntoIterator<Item = &'a String>,
) -> impl Iterator<Item = (&'a String, &'a Revision)> {
    names
        .into_iter()
        .filter_map(|name| Some((name, rollout.mounted_as(name)?)))
}

/// What it takes to say which node needs what.
#[derive(PartialEq)]
pub struct Demand<'a> {
    pub model: &'a Model,
    pub rollout: &'a Rollout,
    pub holders: &'a BTreeSet<NodeName>,
    pub placement: &'a Placement,
}

impl Demand<'_> {
    fn awaited(&self, node: &NodeName) -> impl Iterator<Item = PinId> {
        mounted(
            self.rollout,
            self.placement.pods.by_node.get(node).into_iter().flatten(),
        )
        .map(|(_, it)| it.pin)
    }

    /// A node with a pod on the serving revision takes part in a rollout, or that pod's restart would find nothing.
    pub fn wants(&self, node: &NodeName) -> bool {
        self.model.spec.copies.is_none()
            || self.holders.contains(node)
            || self.awaited(node).any(|pin| {
                self.rollout
                    .serving
                    .as_ref()
                    .is_some_and(|it| it.pin == pin)
            })
    }

    /// `None` if the model is not for that group.
    pub fn for_node(
        &self,
        common: &Assignment,
        node: &NodeName,
        group: &Name,
    ) -> Option<Assignment> {
        let namespaces = self.placement.groups.get(group)?.clone();
        let ahead = self
            .rollout
            .revisions()
            .filter(|_| self.wants(node))
            .map(|it| (it.pin, Need::Prefetch));
        let needs = ahead
            .chain(self.awaited(node).map(|pin| (pin, Need::Awaited)))
            .collect();
        let is_open = |run: &&Run| run.node == *node && !matches!(run.stage, Stage::Failed { .. });
        let staging = self
            .rollout
            .run
            .as_ref()
            .filter(is_open)
            .map(|run| Staging {
                run: run.id.clone(),
                most_bytes: self
                    .placement
                    .writer
                    .as_ref()
                    .and_then(|writer| writer.most_bytes),
                is_written: run.stage == Stage::Written,
            });
        let writing = common.writing.as_ref().map(|it| Writing {
            pin: it.pin,
            staging,
        });
        Some(Assignment {
            needs,
            namespaces,
            writing,
            ..common.clone()
        })
    }
}
