//! The cache folder. Each file is kept once, as a *blob* named by its SHA-256, and a revision of a
//! model is a folder of hard links to blobs. docs/store.md describes the layout on disk.
//!
//! This crate is internal to modelcache and has no stable API. It knows nothing of the network.
//!
//! # What it owns
//!
//! | Module | Owns |
//! | --- | --- |
//! | [`hash`] | SHA-256 by pieces, and origins' checksums |
//! | [`blob`] | Blobs, partial files, piece tables and leases. It knows nothing of models |
//! | [`space`] | The budget, and reservations against it |
//! | [`state`] | The files that let a daemon restart without its control plane |
//! | [`model`] | Model folders: publishing, verifying and removing revisions, and unpacking |
//! | [`view`] | The folders of collections, and Hub caches, which link to revisions |
//! | [`endpoint`] | Which blobs the Hub endpoint has fetched, and what it remembers |
//!
//! [`Store`] is the handle to all of them. It carries out evictions, and the daemon decides them.
//!
//! # Concurrency
//!
//! Every call blocks, and the crate runs nothing in the background. Several threads and processes
//! may use one folder. They coordinate by `flock`, which a crash releases. Whoever holds several
//! locks takes them in this order:
//!
//! 1. `locks/daemon`: one daemon, offline `gc` or purge at a time.
//! 2. `locks/activity`: shared by all that have reservations or scratch files. See [`Activity`].
//! 3. `origins/<key>`: the right to download one file. See [`blob::FetchLock`].
//! 4. `locks/space`: held while space is checked and reserved.
//! 5. `locks/publish`: held while a revision's folder appears or goes.
//! 6. A revision's folder, which a reader may lock to keep it from eviction.
//! 7. The folder `blobs/`: held while a blob is added or removed, to keep the running count exact.
//! 8. The mutex of the leases.
//!
//! Locks 1, 3 and 6 are only ever tried, and nobody retries one while holding a later lock. So an
//! eviction, which holds 4 and 5, may try 3.
//!
//! # What a crash can lose
//!
//! A blob gets its name only after it is verified and synced, and a revision gets its folder only
//! after all its blobs have theirs. So a crash never leaves a wrong or incomplete model visible.
//! A power cut can lose the unsynced end of a partial file, and a blob's provenance; both cost only
//! a download. Leases and the running count of space live in memory, and end with the process.

pub mod blob;
pub mod endpoint;
mod fs;
pub mod hash;
mod layout;
pub mod model;
mod owner;
pub mod space;
pub mod state;
#[cfg(test)]
mod testing;
pub mod view;

use std::{
    fs::File,
    io::Write,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::{Arc, Mutex, Weak},
    time::SystemTime,
};

use modelcache_manifest::{Error, Reason, Result, quoted, setting::CACHE_FOLDER};
use serde::Serialize;

use self::{
    blob::{BlobUsage, Blobs, Leases, WriteBack},
    fs::IoContext,
    layout::{FOLDERS, LOCKS, Layout, StateFile},
    model::{ModelDir, Models, Record, RevisionDir, WriterRuns},
    space::{Bookkeeping, Budget, Space},
};
pub use self::{layout::ModelId, owner::Owner};

const FORMAT: u32 = 1;

/// A handle to one cache folder. Clones share their leases and their count of space.
#[derive(Clone)]
pub struct Store {
    layout: Arc<Layout>,
    budget: Budget,
    usage: Arc<BlobUsage>,
    bookkeeping: Arc<Bookkeeping>,
    leases: Arc<Leases>,
    write_back: Arc<WriteBack>,
    latest_activity: Arc<Mutex<Weak<File>>>,
}

/// Keeps other daemons off the folder until it is dropped.
pub struct DaemonLock {
    file: Option<File>,
    holder: String,
}

/// Marks reservations and scratch files as in use. When no process holds an activity, all of those
/// are left over from a crash, and the next [`Store::begin`] cleans them up.
pub struct Activity {
    _lock: Arc<File>,
}

impl Store {
    /// Writes nothing, so it works on a full or read-only disk, and on a folder that does not exist
    /// yet.
    pub fn open(root: &Path, budget: Budget) -> Result<Self> {
        let layout = Layout::new(std::path::absolute(root).context("find", root)?);
        let store = Self {
            usage: Arc::new(BlobUsage::new(layout.blobs())),
            layout: Arc::new(layout),
            budget,
            bookkeeping: Arc::default(),
            leases: Arc::default(),
            write_back: Arc::default(),
            latest_activity: Arc::default(),
        };
        store.exists()?;
        Ok(store)
    }

    pub fn root(&self) -> &Path {
        self.layout.root()
    }

    pub fn blobs(&self) -> Blobs<'_> {
        Blobs::new(self)
    }

    pub fn space(&self) -> Space<'_> {
        Space::new(self)
    }

    pub fn models(&self) -> Models<'_> {
        Models::new(self)
    }

    pub fn model<'a>(&'a self, id: &'a ModelId) -> ModelDir<'a> {
        ModelDir::new(self, id)
    }

    pub fn revision<'a>(&'a self, id: &'a ModelId, record: &'a Record) -> RevisionDir<'a> {
        RevisionDir::new(self, id, record)
    }

    pub fn writer_runs(&self) -> WriterRuns<'_> {
        WriterRuns::new(self)
    }

    /// Whether the folder is a cache yet. Fails if it is one of another format.
    pub fn exists(&self) -> Result<bool> {
        let path = self.layout.format();
        let read = fs::absent_is_none(std::fs::read_to_string(&path));
        let Some(text) = read.context("read", &path)? else {
            return Ok(false);
        };
        // A full disk or a power cut can leave a file that is empty, or has only zeros.
        if text.trim_matches('\0').is_empty() {
            return Ok(false);
        }
        if text.trim().parse() == Ok(FORMAT) {
            return Ok(true);
        }
        let message = format!(
            "{} has cache format {}, and this release reads {FORMAT}; upgrade modelcache, or \
             choose another {CACHE_FOLDER}",
            self.root().display(),
            quoted(text.trim())
        );
        Err(Error::new(Reason::CacheUnusable, message))
    }

    /// Makes the folder a cache, if it is not one yet.
    pub fn create(&self) -> Result<()> {
        let root = self.root();
        fs::create_folders(root)?;

        // The content is looked at before the format, which another starting process writes first.
        let has_entries = |name: &&&str| {
            std::fs::read_dir(root.join(name)).is_ok_and(|mut entries| entries.next().is_some())
        };
        let occupied = FOLDERS.iter().find(has_entries);
        if !self.exists()? {
            if let Some(name) = occupied
                && !self.has_lost_its_format()
            {
                let message = format!(
                    "{} is no cache, yet holds {name}/; choose an empty {CACHE_FOLDER}",
                    root.display()
                );
                return Err(Error::new(Reason::CacheUnusable, message));
            }
            let scratch = root.join(format!(".format-{:016x}", fastrand::u64(..)));
            fs::replace(
                &self.layout.format(),
                format!("{FORMAT}\n").as_bytes(),
                &scratch,
            )?;
        }

        for name in FOLDERS {
            fs::create_folders(&root.join(name))?;
        }
        self.create_locks()
    }

    /// Whether a folder without a format has a file that only a cache has.
    fn has_lost_its_format(&self) -> bool {
        self.layout.lock("activity").exists()
            || self.models().records().is_ok_and(|found| !found.is_empty())
    }

    fn create_locks(&self) -> Result<()> {
        fs::create_folders(&self.layout.locks())?;
        for path in LOCKS.map(|name| self.layout.lock(name)) {
            if !path.exists() {
                fs::open(&path)?;
            }
        }
        Ok(())
    }

    /// Removes all that a cache holds, and nothing from a folder that is no cache. The folder
    /// itself stays, since it may be a mount point.
    pub fn purge(&self) -> Result<()> {
        if !self.exists()? {
            return Ok(());
        }
        let _lock = self.lock_for_daemon("a purge")?;
        self.writer_runs().close_all_except(&[])?;

        // What could still be served goes first. The format goes last, so that a purge that was
        // interrupted can be repeated.
        fs::remove(&self.layout.records())?;
        fs::remove(&self.layout.views())?;
        fs::remove(&self.layout.endpoint())?;
        fs::remove(&self.layout.state(StateFile::Assignments))?;
        fs::remove(&self.layout.assignments_log())?;
        fs::remove(&self.layout.state(StateFile::Credentials))?;
        for name in FOLDERS {
            fs::remove(&self.root().join(name))?;
        }
        fs::remove(&self.layout.format())
    }

    /// Takes the folder for one daemon. `holder` is shown to any other that is refused.
    pub fn lock_for_daemon(&self, holder: &str) -> Result<DaemonLock> {
        let path = self.layout.lock("daemon");
        let mut file = match self.create().and_then(|()| fs::open(&path)) {
            Ok(file) => file,
            // A disk that has turned read-only still has hits to give.
            Err(error) if self.exists()? => {
                tracing::warn!("{error}");
                let Ok(file) = File::open(&path) else {
                    return Ok(DaemonLock {
                        file: None,
                        holder: holder.into(),
                    });
                };
                file
            }
            Err(error) => return Err(error),
        };
        if !fs::try_lock(&file, &path)? {
            let message = format!(
                "another daemon ({}) is using {}; stop it, or give this one its own {CACHE_FOLDER}",
                std::fs::read_to_string(&path).unwrap_or_default(),
                self.root().display()
            );
            return Err(Error::new(Reason::CacheUnusable, message));
        }
        let _ = file
            .set_len(0)
            .and_then(|()| file.write_all(holder.as_bytes()));
        Ok(DaemonLock {
            file: Some(file),
            holder: holder.into(),
        })
    }

    /// Puts back the format and the folders if they were removed, and takes the lock again if its
    /// file was.
    pub fn mend_layout(&self, lock: &mut DaemonLock) -> Result<()> {
        // The locks come first, since they show `create` that the folder is a cache.
        self.create_locks()?;
        self.create()?;
        let is_removed = |file: &File| file.metadata().is_ok_and(|found| found.nlink() == 0);
        if lock.file.as_ref().is_none_or(is_removed) {
            *lock = self.lock_for_daemon(&lock.holder)?;
        }
        Ok(())
    }

    /// Prepares the folder for writing, and cleans up after a crash. Call it before any write.
    pub fn begin(&self) -> Result<Activity> {
        self.create()?;
        let path = self.layout.lock("activity");
        let lock = fs::open(&path)?;
        let is_alone = fs::try_lock(&lock, &path)?;
        if is_alone {
            for scratch in fs::entries(&self.layout.staging())? {
                fs::remove(&scratch)?;
            }
            self.space()
                .release(layout::names_in(&self.layout.partials())?)?;
        }
        lock.lock_shared().context("lock", &path)?;

        let lock = Arc::new(lock);
        *self.latest_activity.lock().unwrap() = Arc::downgrade(&lock);
        Ok(Activity { _lock: lock })
    }

    /// Like [`Self::begin`], but costs no system call while this process's latest activity lasts.
    pub fn join_activity(&self) -> Result<Activity> {
        let latest = self.latest_activity.lock().unwrap().upgrade();
        match latest {
            Some(lock) => Ok(Activity { _lock: lock }),
            None => self.begin(),
        }
    }

    /// Checks that this process can write, sync, link and lock in the folder.
    pub fn test_writing(&self) -> Result<()> {
        let _activity = self.begin()?;
        let file = self.layout.scratch();
        let link = self.layout.scratch();
        fs::replace(&file, b"doctor", &self.layout.scratch())?;
        let linked = std::fs::hard_link(&file, &link).context("link", &link);
        fs::remove(&file)?;
        fs::remove(&link)?;
        linked
    }

    /// Waits for one of the locks in `locks/`.
    fn lock(&self, name: &str) -> Result<File> {
        let path = self.layout.lock(name);
        let file = fs::open(&path)?;
        file.lock().context("lock", &path)?;
        Ok(file)
    }

    /// Writes a file atomically. The caller holds an [`Activity`].
    fn write_json(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        let content = serde_json::to_vec(value).context("write", path)?;
        fs::replace(path, &content, &self.layout.scratch())
    }

    /// Replaces a file in one step, and gives it a date. A power cut may leave it damaged.
    fn write_unsynced(&self, path: &Path, value: &impl Serialize, date: SystemTime) -> Result<()> {
        let _activity = self.join_activity()?;
        let content = serde_json::to_vec(value).context("write", path)?;
        let scratch = self.layout.scratch();
        let outcome = std::fs::write(&scratch, content)
            .and_then(|()| fs::set_date(&scratch, date))
            .and_then(|()| std::fs::rename(&scratch, path));
        if outcome.is_err() {
            let _ = fs::remove(&scratch);
        }
        outcome.context("write", path)
    }
}
