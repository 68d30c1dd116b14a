//! One revision's folder, and whether its files are still as its record says.

use std::{
    collections::BTreeSet,
    fs::{File, Metadata},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use modelcache_manifest::{Digest, RelPath, Result, SealedFile, Warning, loading};

use super::{Record, publish};
use crate::{
    Activity, ModelId, Store,
    blob::{Effort, PieceFiles, SalvageSource, stamp},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Integrity {
    Intact,
    /// A file is missing, was resized, or has another date. Its content may still be right.
    Changed,
    Unpublished,
}

/// A file of a revision that is missing, or was read and found wrong.
#[derive(Clone, Debug)]
pub struct CorruptFile {
    pub path: RelPath,
    pub sha256: Digest,
    /// The inode that was read, if any.
    inode: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct RevisionDir<'a> {
    pub(super) store: &'a Store,
    pub(super) model: &'a ModelId,
    pub(super) record: &'a Record,
}

impl<'a> RevisionDir<'a> {
    pub(crate) fn new(store: &'a Store, model: &'a ModelId, record: &'a Record) -> Self {
        Self {
            store,
            model,
            record,
        }
    }

    /// Where readers find the folder.
    pub fn path(&self) -> PathBuf {
        self.store.layout.revision(self.model, &self.record.name())
    }

    /// Where the folder is now. That differs from [`Self::path`] while it is hidden.
    pub(super) fn actual_path(&self) -> PathBuf {
        let layout = &self.store.layout;
        let name = self.record.name();
        let hidden = [
            layout.damaged(self.model, &name),
            layout.withdrawn(self.model, &name),
        ];
        hidden
            .into_iter()
            .find(|path| path.is_dir())
            .unwrap_or_else(|| self.path())
    }

    /// The folders inside the revision's, each after its parent.
    pub(super) fn inner_folders(&self) -> BTreeSet<&'a str> {
        self.record
            .files()
            .iter()
            .flat_map(|file| file.path.folders())
            .collect()
    }

    /// Makes the revision visible. All its blobs must be stored. If it is published already, its
    /// damaged files are replaced.
    pub fn publish(&self, _: &Activity) -> Result<()> {
        publish::publish(self)
    }

    /// Checks each file's size and date, at the cost of one `stat` each.
    pub fn inspect(&self) -> Integrity {
        let folder = self.path();
        let is_untouched = |file: &SealedFile| {
            let found = folder.join(&file.path).symlink_metadata();
            found.is_ok_and(|found| found.is_file() && has_size_and_stamp(&found, file))
        };
        if self.record.files().iter().all(is_untouched) {
            Integrity::Intact
        } else if folder.is_dir() {
            Integrity::Changed
        } else {
            Integrity::Unpublished
        }
    }

    /// Like [`Self::inspect`], but hashes the files whose date has changed.
    pub fn is_intact(&self) -> bool {
        let folder = self.path();
        let mut files = self.record.files().iter();
        files.all(|file| stamp::is_intact(&folder.join(&file.path), file.into()))
    }

    /// Reads every byte. It reads what readers get and not the blobs, since after a plain copy of
    /// the cache those are other files.
    pub fn find_corrupt_files(&self, effort: Effort) -> Vec<CorruptFile> {
        let folder = self.path();
        let mut corrupt = Vec::new();
        for file in self.record.files() {
            let path = folder.join(&file.path);
            let found = path.symlink_metadata().ok().filter(Metadata::is_file);
            let is_right = found.is_some()
                && File::open(&path)
                    .is_ok_and(|opened| self.store.blobs().verify(&opened, file.sha256, effort));
            if !is_right {
                let inode = found.map(|found| found.ino());
                corrupt.push(CorruptFile {
                    path: file.path.clone(),
                    sha256: file.sha256,
                    inode,
                });
            }
        }
        corrupt
    }

    /// The files that are missing or already known to be wrong, also in a hidden folder. It reads
    /// none of them.
    pub fn known_corrupt_files(&self) -> Vec<CorruptFile> {
        let folder = self.actual_path();
        if !folder.is_dir() {
            return Vec::new();
        }
        let is_wrong = |file: &&SealedFile| {
            let found = folder.join(&file.path).metadata();
            !found.is_ok_and(|found| has_size_and_stamp(&found, file))
        };
        let wrong = self.record.files().iter().filter(is_wrong);
        wrong
            .map(|file| CorruptFile {
                path: file.path.clone(),
                sha256: file.sha256,
                inode: None,
            })
            .collect()
    }

    /// Makes every model that links to that very file a miss, until the file is replaced. Its bytes
    /// are left alone.
    pub fn quarantine(&self, corrupt: &CorruptFile) -> Result<()> {
        for file in self
            .record
            .files()
            .iter()
            .filter(|file| file.sha256 == corrupt.sha256)
        {
            let path = self.path().join(&file.path);
            self.store
                .blobs()
                .quarantine(&path, corrupt.sha256, corrupt.inode)?;
        }
        Ok(())
    }

    /// What is left of each sealed file, in the seal's order. It is empty if there is no folder.
    pub fn salvage_sources(&self) -> Vec<SalvageSource> {
        let folder = self.actual_path();
        if !folder.is_dir() {
            return Vec::new();
        }
        let source = |file: &SealedFile| SalvageSource {
            files: PieceFiles {
                data: folder.join(&file.path),
                table: self.store.layout.table(file.sha256),
            },
            sha256: file.sha256,
        };
        self.record.seal.files.iter().map(source).collect()
    }

    /// When all its files were last read: by a scrub, or during their download.
    pub fn scrubbed_at(&self) -> SystemTime {
        let published_at = self.record.published_at.unwrap_or(0).min(u32::MAX.into());
        let marker = self.store.layout.scrubbed(self.model, &self.record.name());
        let date = marker.metadata().and_then(|found| found.modified());
        date.unwrap_or(UNIX_EPOCH + Duration::from_secs(published_at))
    }

    pub fn note_scrub(&self) {
        if let Ok(marker) =
            File::create(self.store.layout.scrubbed(self.model, &self.record.name()))
        {
            let _ = marker.set_modified(SystemTime::now());
        }
    }

    /// The record's warnings, and those that the files show. It reads headers, and no weights.
    pub fn warnings(&self) -> Vec<Warning> {
        let folder = self.path();
        let sizes = self
            .record
            .files()
            .iter()
            .map(|file| (file.path.as_str(), file.size))
            .collect();
        let of_content = loading::check(&sizes, |path| Some(File::open(folder.join(path))));
        Warning::condense(of_content.into_iter().chain(self.record.warnings.clone()))
    }

    /// The first folder or file that other users cannot read. A pod may run as any user.
    pub fn first_unreadable_path(&self) -> Option<PathBuf> {
        let root = self.path();
        let denies = |path: &PathBuf, bits: u32| {
            path.metadata()
                .is_ok_and(|found| found.mode() & bits != bits)
        };
        let inner = self.inner_folders().into_iter().map(|name| root.join(name));
        let mut folders = inner.chain([root.clone(), self.store.layout.model(self.model)]);
        let mut files = self.record.files().iter().map(|file| root.join(&file.path));
        folders
            .find(|folder| denies(folder, 0o5))
            .or_else(|| files.find(|file| denies(file, 0o4)))
    }
}

fn has_size_and_stamp(found: &Metadata, file: &SealedFile) -> bool {
    found.len() == file.size && stamp::is_stamped(found)
}
