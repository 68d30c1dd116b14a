//! Keeps a model's folder in line with its assignment: its tenant, and where its links lead. The
//! functions that take the store block.

use modelcache_manifest::{Assignment, CURRENT, PinId, Result, Revision};
use modelcache_store::{
    ModelId, Store,
    model::{Integrity, Record},
};

/// Finds the record of this very revision. If the revision is sealed, the record has that content.
pub fn find_record(store: &Store, model: &ModelId, revision: &Revision) -> Option<Record> {
    let record = store.model(model).record(&revision.pin.revision())?;
    let has_sealed_content = revision.seal.is_none() || revision.seal == record.revision.seal;
    if record.revision.pin == revision.pin && has_sealed_content {
        Some(record)
    } else {
        None
    }
}

/// Finds the record of a revision that can be served as it is, with nothing left to do.
pub fn find_ready_record(store: &Store, model: &Assignment, revision: &Revision) -> Option<Record> {
    let id = ModelId::Assigned(model.key.clone());
    let record = find_intact_record(store, &id, revision)?;
    if is_current(model, revision.pin) && store.model(&id).current() != Some(record.name()) {
        return None;
    }
    Some(record)
}

fn find_intact_record(store: &Store, model: &ModelId, revision: &Revision) -> Option<Record> {
    find_record(store, model, revision)
        .filter(|record| store.revision(model, record).inspect() == Integrity::Intact)
}

fn is_current(model: &Assignment, pin: PinId) -> bool {
    model
        .revisions
        .first()
        .is_some_and(|first| first.pin == pin)
}

/// The names of the links that should lead to a revision.
pub fn links_to(model: &Assignment, pin: PinId) -> Vec<String> {
    let named = model.links.iter().filter(|(_, target)| **target == pin);
    let mut links: Vec<_> = named.map(|(name, _)| name.clone()).collect();
    if is_current(model, pin) {
        links.push(CURRENT.into());
    }
    links
}

/// Whether `current` may go on leading to `stored`. It must not once the model's name has been
/// reused for another model.
fn may_stay_current(model: &Assignment, stored: &Revision) -> bool {
    if model.revisions.is_empty() {
        return model.identity == stored.identity || model.history.contains(&stored.pin.revision());
    }
    model
        .revisions
        .iter()
        .any(|revision| revision.pin == stored.pin)
}

/// Creates the model's folder, and takes `current` off a revision that is no longer the model's.
pub fn prepare(store: &Store, model: &Assignment) -> Result<()> {
    let id = ModelId::Assigned(model.key.clone());
    let folder = store.model(&id);
    folder.create()?;
    folder.set_tenant(&model.tenant)?;

    let Some(current) = folder.current() else {
        return Ok(());
    };
    if folder
        .record(&current)
        .is_some_and(|record| may_stay_current(model, &record.revision))
    {
        return Ok(());
    }
    // The link moves in one step if it can, since a pod may start at any moment.
    match model
        .revisions
        .first()
        .and_then(|revision| find_intact_record(store, &id, revision))
    {
        Some(successor) => folder.set_current(&successor.name()),
        None => folder.clear_current(),
    }
}
