//! Makes a revision visible, all at once.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use modelcache_manifest::{Error, Reason, Result, SealedFile};

use super::{
    Activity, Record, Shelf, Store, blobs,
    disk::{self, Doing},
};

impl Store {
    /// Publishes files that are all stored. If the revision is there already, its damaged files are replaced.
    pub fn publish(&self, _: &Activity, shelf: &Shelf, record: &Record) -> Result<PathBuf> {
        let _lock = self.lock("publish")?;
        let folder = self.folder(shelf, record);
        let present = self.folder_or_aside(shelf, record);
        let earlier = self.record(shelf, &record.name());
        if present.is_dir() && earlier.as_ref().is_some_and(|earlier| earlier.seal != record.seal) {
            let message = format!(
                "{} was published with other content, yet the origin reports no change; remove that folder to take the \
                 new content",
                present.display()
            );
            return Err(Error::new(Reason::DigestMismatch, message));
        }
        if earlier.as_ref() != Some(record) {
            disk::create_folders(&self.layout.records_of(shelf))?;
            self.write_json(&self.layout.record(shelf, &record.name()), record)?;
        }
        if present.is_dir() {
            self.repair(&present, record)?;
            if present != folder {
                disk::rename_durably(&present, &folder)?;
            }
        } else {
            self.create_shelf(shelf)?;
            // `flock` leaves an empty file where it finds no folder.
            disk::remove(&folder)?;
            let staged = self.layout.scratch();
            let published = self.stage(&staged, record).and_then(|()| disk::rename_durably(&staged, &folder));
            published.inspect_err(|_| drop(disk::remove(&staged)))?;
        }
        self.note_use(shelf, &record.name());
        Ok(folder)
    }

    /// Keeps new pods off a damaged revision. Running ones keep their mounts, and see its repair.
    pub fn set_aside(&self, shelf: &Shelf, revision: &str) -> Result<()> {
        self.remove_notice(shelf, revision)?;
        let folder = self.layout.shelf(shelf).join(revision);
        let aside = self.layout.aside(shelf, revision);
        if folder.is_dir() {
            self.lock("publish").and_then(|_lock| disk::rename_durably(&folder, &aside))
        } else {
            Ok(())
        }
    }

    pub(super) fn folder_or_aside(&self, shelf: &Shelf, record: &Record) -> PathBuf {
        let hidden = [self.layout.aside(shelf, &record.name()), self.layout.withdrawn(shelf, &record.name())];
        hidden.into_iter().find(|it| it.is_dir()).unwrap_or_else(|| self.folder(shelf, record))
    }

    fn stage(&self, staged: &Path, record: &Record) -> Result<()> {
        let inner: BTreeSet<_> = record.files().iter().flat_map(|file| file.path.folders()).collect();
        let folders: Vec<_> = [staged.into()].into_iter().chain(inner.iter().map(|name| staged.join(name))).collect();
        folders.iter().try_for_each(|folder| disk::create_folder(folder).map(drop))?;
        record.files().iter().try_for_each(|file| self.link(file, &staged.join(&file.path)))?;
        folders.iter().try_for_each(|folder| disk::sync_folder(folder))?;
        disk::sync_folder(&self.layout.blobs())
    }

    /// Works file by file, because a running pod has the folder mounted.
    fn repair(&self, folder: &Path, record: &Record) -> Result<()> {
        for file in record.files() {
            let path = folder.join(&file.path);
            if !blobs::is_intact(&path, file.size, file.sha256) {
                let scratch = self.layout.scratch();
                self.link(file, &scratch)?;
                disk::create_folders(path.parent().unwrap_or(folder))?;
                disk::rename_durably(&scratch, &path)?;
            }
        }
        Ok(())
    }

    fn link(&self, file: &SealedFile, to: &Path) -> Result<()> {
        let blob = self.layout.blob(file.sha256);
        if !blobs::is_intact(&blob, file.size, file.sha256) {
            let message = format!("the stored copy of {} was changed or removed from outside; try again", file.path);
            return Err(Error::new(Reason::CacheUnusable, message));
        }
        match fs::hard_link(&blob, to) {
            // ext4 allows 65,000 links, and a model may have more empty files than that.
            Err(error) if error.kind() == ErrorKind::TooManyLinks => {
                let copy = fs::copy(&blob, to).and_then(|_| File::open(to));
                copy.and_then(|copy| blobs::stamp(&copy).and_then(|()| copy.sync_all())).doing("copy to", to)
            }
            linked => linked.doing("link", to),
        }
    }
}
