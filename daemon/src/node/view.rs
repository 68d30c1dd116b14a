//! What this node should hold, and taking up a new version of that.

use std::{collections::HashMap, sync::Arc};

use modelcache_manifest::{
    Assignment, CURRENT, Desired, ModelKey, PinId, ReplicaReport, ReplicaState, Result, Revision, Writing,
};

use super::{Node, copy::Copy};
use crate::store::{Condition, Record, Shelf, Store};

#[derive(Default)]
pub struct View {
    pub desired: Desired,
    /// One for each revision of `desired`.
    copies: HashMap<(ModelKey, PinId), Arc<Copy>>,
}

impl View {
    pub fn model(&self, key: &ModelKey) -> Option<&Assignment> {
        self.desired.models.iter().find(|model| model.key == *key)
    }

    pub fn revision(&self, copy: &Copy) -> Option<&Revision> {
        self.model(&copy.key)?.all_revisions().find(|revision| revision.pin == copy.pin)
    }

    pub fn writing(&self, copy: &Copy) -> Option<&Writing> {
        self.model(&copy.key)?.writing.as_ref().filter(|writing| writing.pin == copy.pin)
    }

    pub fn copy(&self, model: &Assignment, revision: &Revision) -> &Arc<Copy> {
        &self.copies[&(model.key.clone(), revision.pin)]
    }

    pub fn find(&self, revision: &(ModelKey, PinId)) -> Option<&Arc<Copy>> {
        self.copies.get(revision)
    }

    pub fn reports(&self) -> Vec<ReplicaReport> {
        let held = self.copies().filter(|(_, copy)| !copy.is_on_standby());
        let mut reports: Vec<_> = held.map(|(revision, copy)| copy.report(revision)).collect();
        // An assignment that could not be read may need revisions that it does not describe.
        for model in &self.desired.models {
            let Some(error) = &model.error else { continue };
            for pin in model.needs.keys().filter(|pin| model.all_revisions().all(|it| it.pin != **pin)) {
                reports.push(ReplicaReport::new(model.key.clone(), *pin, ReplicaState::Failed(error.clone()), 0, 0));
            }
        }
        reports
    }

    pub fn copies(&self) -> impl Iterator<Item = (&Revision, &Arc<Copy>)> {
        let of_model = |model: &'_ Assignment, revision: &'_ Revision| self.copy(model, revision);
        self.desired.models.iter().flat_map(move |model| model.all_revisions().map(move |it| (it, of_model(model, it))))
    }
}

/// The record of this very revision, with the sealed content.
pub fn record_of(store: &Store, shelf: &Shelf, revision: &Revision) -> Option<Record> {
    let agrees = |held: &Revision| held.pin == revision.pin && revision.seal.is_none_or(|seal| held.seal == Some(seal));
    store.record(shelf, &revision.pin.revision()).filter(|record| agrees(&record.revision))
}

fn is_current(model: &Assignment, pin: PinId) -> bool {
    model.revisions.first().is_some_and(|first| first.pin == pin)
}

pub fn links_to(model: &Assignment, pin: PinId) -> Vec<String> {
    let named = model.links.iter().filter(|(_, target)| **target == pin).map(|(name, _)| name.clone());
    named.chain(is_current(model, pin).then(|| CURRENT.into())).collect()
}

/// Whether `current` may go on pointing at `held`. It must not when a name is reused for another model.
fn may_stay_current(model: &Assignment, held: &Revision) -> bool {
    match &model.revisions[..] {
        [] => model.identity == held.identity || model.history.contains(&held.pin.revision()),
        revisions => revisions.iter().any(|revision| revision.pin == held.pin),
    }
}

fn prepare_shelf(store: &Store, model: &Assignment) -> Result<()> {
    let shelf = Shelf::Assigned(model.key.clone());
    store.create_shelf(&shelf)?;
    store.hand_over(&shelf, &model.tenant)?;
    match store.current(&shelf).map(|current| store.record(&shelf, &current)) {
        Some(held) if !held.as_ref().is_some_and(|held| may_stay_current(model, &held.revision)) => {
            // In one step where it can be, since a pod may start at any moment.
            let successor = model.revisions.first().and_then(|revision| record_of(store, &shelf, revision));
            match successor.filter(|record| store.inspect(&shelf, record) == Condition::Whole) {
                Some(record) => store.set_current(&shelf, &record.name()),
                None => store.clear_current(&shelf),
            }
        }
        _ => Ok(()),
    }
}

impl Node {
    /// No file is removed here: a model that is no longer assigned only stops being fetched and found.
    pub(super) async fn adopt(self: &Arc<Self>, desired: Desired) {
        let _rearranging = self.rearranging.lock().await;
        let (old, shutdown) = (self.view(), self.shutdown.clone());
        let earlier = old.clone();
        let (view, altered) = self
            .with_store(move |store| {
                let known: HashMap<_, _> = earlier.desired.models.iter().map(|model| (&model.key, model)).collect();
                let (mut copies, mut altered) = (HashMap::new(), Vec::new());
                for model in &desired.models {
                    let is_altered = known.get(&model.key) != Some(&model);
                    if is_altered && let Err(error) = prepare_shelf(store, model) {
                        tracing::warn!(model = %model.key, "{error}");
                    }
                    for revision in model.all_revisions() {
                        let id = (model.key.clone(), revision.pin);
                        let copy = earlier.copies.get(&id).cloned().unwrap_or_else(|| {
                            let shelf = Shelf::Assigned(model.key.clone());
                            let is_serving = |record: &Record| {
                                store.inspect(&shelf, record) == Condition::Whole
                                    && (!is_current(model, id.1) || store.current(&shelf) == Some(record.name()))
                            };
                            let whole = record_of(store, &shelf, revision).filter(is_serving);
                            Arc::new(Copy::new(id.0.clone(), id.1, whole, shutdown.child_token()))
                        });
                        altered.extend(is_altered.then(|| id.clone()));
                        copies.insert(id, copy);
                    }
                }
                (Arc::new(View { desired, copies }), altered)
            })
            .await;
        for model in &view.desired.models {
            model.all_revisions().for_each(|it| view.copy(model, it).assign(model.needs.get(&it.pin).copied()));
        }
        *self.view.write().unwrap() = view.clone();

        old.copies.iter().filter(|(id, _)| !view.copies.contains_key(id)).for_each(|(_, copy)| copy.stop.cancel());
        for id in altered {
            let copy = view.copies[&id].clone();
            if old.copies.contains_key(&id) {
                copy.wake.notify_one();
            } else {
                self.tasks.spawn(self.clone().keep(copy));
            }
        }
        self.changed.send_replace(());
    }
}
