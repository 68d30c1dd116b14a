//! Keeps a model's folder in line with its assignment: its tenant, and where its links lead. The
//! functions that take the store block.

use modelcache_manifest::{Assignment, CURRENT, Desired, Need, PinId, Result, Revision};
use modelcache_store::{
    ModelId, Store,
    model::{Integrity, Record},
};

use crate::workloads::Workloads;

/// Finds the record of this very revision. If the revision is sealed, the record has that content.
pub fn find_record(store: &Store, model: &ModelId, revision: &Revision) -> Result<Option<Record>> {
    let record = store.model(model).record(&revision.pin.revision())?;
    Ok(record.filter(|record| {
        let has_sealed_content = revision.seal.is_none() || revision.seal == record.revision.seal;
        record.revision.pin == revision.pin && has_sealed_content
    }))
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

/// After an error it returns `None`, and the replica's own task finds out more.
fn find_intact_record(store: &Store, model: &ModelId, revision: &Revision) -> Option<Record> {
    let record = find_record(store, model, revision).ok()??;
    (store.revision(model, &record).inspect() == Ok(Integrity::Intact)).then_some(record)
}

/// Stands in for assignments that are lost: each model gets its current revision, and no other.
pub fn assignments_from_folders(store: &Store) -> Result<Desired> {
    let mut desired = Desired::default();
    for (id, record) in store.models().records()? {
        if let ModelId::Assigned(key) = &id
            && store.model(&id).current() == Some(record.name())
        {
            let revision = record.revision;
            let mut model = Assignment::new(key.clone(), revision.identity.clone());
            model.needs.insert(revision.pin, Need::Prefetch);
            model.revisions.push(revision);
            desired.models.push(model);
        }
    }
    Ok(desired)
}

fn is_current(model: &Assignment, pin: PinId) -> bool {
    model
        .revisions
        .first()
        .is_some_and(|first| first.pin == pin)
}

/// Gives a published revision the names by which it is mounted, and announces it. Returns whether
/// any link was missing or wrong.
pub fn present(
    store: &Store,
    model: &Assignment,
    pin: PinId,
    workloads: &dyn Workloads,
) -> Result<bool> {
    let Some(revision) = model.all_revisions().find(|revision| revision.pin == pin) else {
        return Ok(false);
    };
    let id = ModelId::Assigned(model.key.clone());
    let folder = store.model(&id);
    folder.set_tenant(&model.tenant)?;
    let named = model.links.iter().filter(|(_, target)| **target == pin);
    let named = named.map(|(name, _)| name.as_str());
    let mut has_linked = false;
    for link in named.chain(is_current(model, pin).then_some(CURRENT)) {
        has_linked |= folder.set_link(link, &pin.revision())?;
    }
    workloads.announce(folder, model, revision)?;
    Ok(has_linked)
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
        .record(&current)?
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
        None if model.holds_current && model.history.contains(&current) => Ok(()),
        None => folder.clear_current(),
    }
}
