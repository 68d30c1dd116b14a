//! Makes a revision visible, all at once: first its record, then its folder by one rename.

use std::{io::ErrorKind, path::Path};

use modelcache_manifest::{Error, Reason, Result, SealedFile};

use super::RevisionDir;
use crate::{
    Store,
    blob::stamp,
    fs::{self, IoContext},
};

pub(super) fn publish(revision: &RevisionDir) -> Result<()> {
    let RevisionDir {
        store,
        model,
        record,
    } = *revision;
    let _lock = store.lock("publish")?;
    let name = record.name();
    let existing = revision.actual_path();
    let earlier = store.model(model).record(&name);
    if existing.is_dir()
        && earlier
            .as_ref()
            .is_some_and(|earlier| earlier.seal != record.seal)
    {
        let message = format!(
            "{} was published with other content, yet the origin reports no change; remove that \
             folder to take the new content",
            existing.display()
        );
        return Err(Error::new(Reason::DigestMismatch, message));
    }

    if earlier.as_ref() != Some(record) {
        fs::create_folders(&store.layout.records_of(model))?;
        store.write_json(&store.layout.record(model, &name), record)?;
    }
    if existing.is_dir() {
        repair(revision, &existing)?;
    } else {
        create(revision)?;
    }
    store.model(model).note_use(&name);
    Ok(())
}

fn create(revision: &RevisionDir) -> Result<()> {
    let folder = revision.path();
    revision.store.model(revision.model).create()?;
    // The `flock` command leaves an empty file where it finds no folder.
    fs::remove(&folder)?;

    let staged = revision.store.layout.scratch();
    let outcome = stage(revision, &staged).and_then(|()| fs::rename_durably(&staged, &folder));
    if outcome.is_err() {
        let _ = fs::remove(&staged);
    }
    outcome
}

/// Builds the folder at a scratch path, and syncs all that it depends on.
fn stage(revision: &RevisionDir, staged: &Path) -> Result<()> {
    let mut folders = vec![staged.to_owned()];
    folders.extend(
        revision
            .inner_folders()
            .iter()
            .map(|name| staged.join(name)),
    );
    for folder in &folders {
        fs::create_folder(folder)?;
    }
    for file in revision.record.files() {
        link(revision.store, file, &staged.join(&file.path))?;
    }
    for folder in &folders {
        fs::sync_folder(folder)?;
    }
    fs::sync_folder(&revision.store.layout.blobs())
}

/// Replaces damaged files one by one, since a running pod has the folder mounted. Then it shows the
/// folder again, if it was hidden.
fn repair(revision: &RevisionDir, folder: &Path) -> Result<()> {
    for file in revision.record.files() {
        let path = folder.join(&file.path);
        if !stamp::is_intact(&path, file.into()) {
            let scratch = revision.store.layout.scratch();
            link(revision.store, file, &scratch)?;
            fs::create_folders(path.parent().unwrap_or(folder))?;
            fs::rename_durably(&scratch, &path)?;
        }
    }
    if folder != revision.path() {
        fs::rename_durably(folder, &revision.path())?;
    }
    Ok(())
}

fn link(store: &Store, file: &SealedFile, to: &Path) -> Result<()> {
    let blob = store.layout.blob(file.sha256);
    if !stamp::is_intact(&blob, file.into()) {
        let message = format!(
            "the stored copy of {} was changed or removed from outside; try again",
            file.path
        );
        return Err(Error::new(Reason::CacheUnusable, message));
    }
    match std::fs::hard_link(&blob, to) {
        // ext4 allows 65,000 links, and a model may have more empty files than that.
        Err(error) if error.kind() == ErrorKind::TooManyLinks => {
            std::fs::copy(&blob, to).context("copy to", to)?;
            stamp::apply_and_sync(to).context("copy to", to)
        }
        linked => linked.context("link", to),
    }
}
