//! Makes a revision visible, all at once: first its record, then its folder by one rename.

use std::{
    collections::HashMap,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use modelcache_manifest::{Digest, Error, Reason, Result, SealedFile};

use super::RevisionDir;
use crate::{
    Store,
    blob::stamp,
    fs::{self, IoContext},
    space::{Footprint, Needs},
};

pub(super) fn publish(revision: &RevisionDir) -> Result<()> {
    // A new folder is built before the lock is taken, since that is slow for a large revision.
    let staged = revision.store.layout.scratch();
    let mut outcome = Ok(());
    if !revision.actual_path().is_dir() {
        outcome = stage(revision, &staged);
    }
    let outcome = outcome.and_then(|()| commit(revision, &staged));
    let _ = fs::remove(&staged);
    outcome
}

fn commit(revision: &RevisionDir, staged: &Path) -> Result<()> {
    let RevisionDir {
        store,
        model,
        record,
    } = *revision;
    let _lock = store.lock("publish")?;
    let name = record.name();
    let existing = revision.actual_path();
    let earlier = store.model(model).record(&name)?;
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
    if earlier.is_none() {
        store.bookkeeping.add(record.footprint());
    }
    if existing.is_dir() {
        repair(revision, &existing)?;
    } else {
        create(revision, staged)?;
    }
    store.model(model).note_use(&name);
    Ok(())
}

fn create(revision: &RevisionDir, staged: &Path) -> Result<()> {
    // The folder that was there before the lock was taken may have been evicted since.
    if !staged.is_dir() {
        stage(revision, staged)?;
    }
    let folder = revision.path();
    revision.store.model(revision.model).create()?;
    // The `flock` command leaves an empty file where it finds no folder.
    fs::remove(&folder)?;
    fs::rename_durably(staged, &folder)
}

/// Builds the folder at a scratch path, and syncs all that it depends on.
pub(super) fn stage(revision: &RevisionDir, staged: &Path) -> Result<()> {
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
    let mut linker = Linker::new(revision.store);
    for file in revision.record.files() {
        linker.link(file, &staged.join(&file.path))?;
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
        if !stamp::is_intact(&path, file.into())? {
            let scratch = revision.store.layout.scratch();
            Linker::new(revision.store).link(file, &scratch)?;
            fs::create_folders(path.parent().unwrap_or(folder))?;
            fs::rename_durably(&scratch, &path)?;
        }
    }
    if folder != revision.path() {
        fs::rename_durably(folder, &revision.path())?;
    }
    Ok(())
}

struct Linker<'a> {
    store: &'a Store,
    /// A copy of each blob that can have no more links. ext4 allows 65,000, and a model may have
    /// more equal files than that.
    copies: HashMap<Digest, PathBuf>,
}

impl<'a> Linker<'a> {
    fn new(store: &'a Store) -> Self {
        Self {
            store,
            copies: HashMap::new(),
        }
    }

    fn link(&mut self, file: &SealedFile, to: &Path) -> Result<()> {
        let blob = self.store.layout.blob(file.sha256);
        if !stamp::is_intact(&blob, file.into())? {
            let message = format!(
                "the stored copy of {} was changed or removed from outside; try again",
                file.path
            );
            return Err(Error::new(Reason::CacheUnusable, message));
        }
        match std::fs::hard_link(self.copies.get(&file.sha256).unwrap_or(&blob), to) {
            Err(error) if error.kind() == ErrorKind::TooManyLinks => {
                self.store.space().check(&Needs {
                    files: Vec::new(),
                    revision: Footprint::of_file(file.size),
                })?;
                std::fs::copy(&blob, to).context("copy to", to)?;
                self.copies.insert(file.sha256, to.into());
                stamp::apply_and_sync(to).context("copy to", to)
            }
            linked => linked.context("link", to),
        }
    }
}
