//! One revision's folder, and whether its files are still as its record says.

use std::{
    collections::BTreeSet,
    fs::{File, Metadata},
    io::ErrorKind::{NotADirectory, NotFound},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use modelcache_manifest::{Digest, Error, RelPath, Result, SealedFile, Warning, loading};

use super::{Record, publish};
use crate::{
    Activity, ModelId, Store,
    blob::{Effort, PieceFiles, SalvageSource, stamp},
    fs,
    fs::IoContext,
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

/// A file that could not be read, and so may well be right.
#[derive(Clone, Debug)]
pub struct UnreadableFile {
    pub file: CorruptFile,
    pub error: Error,
    /// The disk itself has failed to give its bytes.
    pub is_media_error: bool,
}

#[derive(Default)]
pub struct Findings {
    pub corrupt: Vec<CorruptFile>,
    pub unreadable: Vec<UnreadableFile>,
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

    pub(crate) fn name(&self) -> String {
        self.record.name()
    }

    /// Makes a further folder of hard links to the revision's blobs. It appears at once.
    pub(crate) fn link_into(&self, folder: &Path, _: &Activity) -> Result<()> {
        let staged = self.store.layout.scratch();
        let outcome =
            publish::stage(self, &staged).and_then(|()| fs::rename_durably(&staged, folder));
        let _ = fs::remove(&staged);
        outcome
    }

    /// Whether `folder` has each file, with its size and date.
    pub(crate) fn is_linked_in(&self, folder: &Path) -> Result<bool> {
        for file in self.record.files() {
            let found = fs::metadata(&folder.join(&file.path))?;
            if !found.is_some_and(|found| found.is_file() && has_size_and_stamp(&found, file)) {
                return Ok(false);
            }
        }

        Ok(true)
    }

    /// Checks each file's size and date, at the cost of one `stat` each.
    pub fn inspect(&self) -> Result<Integrity> {
        let folder = self.path();
        Ok(if self.is_linked_in(&folder)? {
            Integrity::Intact
        } else if folder.is_dir() {
            Integrity::Changed
        } else {
            Integrity::Unpublished
        })
    }

    /// Returns `None` if the file is missing or was changed.
    pub fn open_if_intact(&self, file: &SealedFile) -> Result<Option<File>> {
        let path = self.path().join(file.path.as_str());
        if !stamp::is_intact(&path, file.into())? {
            return Ok(None);
        }
        File::open(&path).map(Some).context("open", &path)
    }

    /// Keeps the folder from eviction until the result is dropped.
    pub fn lock_shared(&self) -> Result<File> {
        let path = self.path();
        let folder = File::open(&path).context("open", &path)?;
        folder.lock_shared().context("lock", &path)?;
        Ok(folder)
    }

    /// Like [`Self::inspect`], but hashes the files whose date has changed.
    pub fn is_intact(&self) -> Result<bool> {
        let folder = self.path();
        for file in self.record.files() {
            if !stamp::is_intact(&folder.join(&file.path), file.into())? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads every byte. It reads what readers get and not the blobs, since after a plain copy of
    /// the cache those are other files.
    pub fn find_corrupt_files(&self, effort: Effort) -> Findings {
        let folder = self.path();
        let mut findings = Findings::default();
        for sealed in self.record.files() {
            let path = folder.join(&sealed.path);
            let mut file = CorruptFile {
                path: sealed.path.clone(),
                sha256: sealed.sha256,
                inode: None,
            };
            let is_right = path.symlink_metadata().and_then(|found| {
                file.inode = Some(found.ino());
                Ok(found.is_file()
                    && self
                        .store
                        .blobs()
                        .verify(&File::open(&path)?, sealed.sha256, effort)?)
            });
            match is_right {
                Ok(true) => {}
                Ok(false) => findings.corrupt.push(file),
                Err(error) if matches!(error.kind(), NotFound | NotADirectory) => {
                    findings.corrupt.push(file)
                }
                Err(error) => findings.unreadable.push(UnreadableFile {
                    file,
                    is_media_error: fs::is_media_error(&error),
                    error: fs::describe("read", &path, error),
                }),
            }
        }
        findings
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

    /// When all its files were last read: by a scrub, or during their download. A date in the
    /// future was written by a wrong clock, and counts as long ago.
    pub fn scrubbed_at(&self) -> SystemTime {
        let published_at = self.record.published_at.unwrap_or(0).min(u32::MAX.into());
        let marker = self.store.layout.scrubbed(self.model, &self.record.name());
        let date = marker.metadata().and_then(|found| found.modified());
        let date = date.unwrap_or(UNIX_EPOCH + Duration::from_secs(published_at));
        if date > SystemTime::now() {
            UNIX_EPOCH
        } else {
            date
        }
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
