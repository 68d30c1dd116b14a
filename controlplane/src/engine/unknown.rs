//! The copies that nodes serve, and that the control plane's state knows nothing of. That state has
//! then been lost or restored, so their nodes keep them until an admin has decided.
//!
//! The backend says which copies those are.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use modelcache_manifest::{Assignment, Error, Identity, ModelKey, NodeName, PinId, Reason};

use super::outbox::Outboxes;
use crate::policy::condition::name_some;

/// One node's models that have an unknown revision, each with all its ready revisions there.
pub type Copies = BTreeMap<ModelKey, Vec<PinId>>;

pub struct UnknownCopies {
    by_node: Mutex<HashMap<NodeName, Copies>>,
    outboxes: Arc<Outboxes>,
}

pub fn state_lost<'a>(models: impl IntoIterator<Item = &'a ModelKey>) -> Error {
    let message = format!(
        "the control plane's state does not know the node's copies of {}, which are kept; restore \
         that state, assign them again, or run `modelcache accept-state` to drop them",
        name_some(models)
    );
    Error::new(Reason::StateLost, message)
}

impl UnknownCopies {
    pub(super) fn new(outboxes: Arc<Outboxes>) -> Self {
        Self {
            by_node: Mutex::default(),
            outboxes,
        }
    }

    pub fn all(&self) -> HashMap<NodeName, Copies> {
        self.by_node.lock().unwrap().clone()
    }

    pub fn of(&self, node: &NodeName) -> Copies {
        self.by_node
            .lock()
            .unwrap()
            .get(node)
            .cloned()
            .unwrap_or_default()
    }

    /// Call this before the node's daemon is sent anything.
    pub fn set(&self, node: &NodeName, copies: Copies) {
        let mut by_node = self.by_node.lock().unwrap();
        if copies.is_empty() {
            by_node.remove(node);
        } else {
            by_node.insert(node.clone(), copies);
        }
    }

    /// Lets the node follow the control plane again for this model.
    pub fn release(&self, node: &NodeName, model: &ModelKey) {
        let mut by_node = self.by_node.lock().unwrap();
        if let Some(copies) = by_node.get_mut(node) {
            copies.remove(model);
            if copies.is_empty() {
                by_node.remove(node);
            }
        }
        drop(by_node);
        self.outboxes.post(node, |pending| {
            pending.models.insert(model.clone());
        });
    }

    /// A frozen assignment, with which the daemon keeps the revisions that it has.
    pub(super) fn assignment(&self, node: &NodeName, model: &ModelKey) -> Option<Assignment> {
        let by_node = self.by_node.lock().unwrap();
        let pins = by_node.get(node)?.get(model)?;
        Some(Assignment {
            history: pins.iter().map(|pin| pin.revision()).collect(),
            error: Some(state_lost([model])),
            is_frozen: true,
            ..Assignment::new(model.clone(), Identity::malformed())
        })
    }
}
