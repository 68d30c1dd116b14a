//! The cache folder. Files are kept once, by SHA-256, and a model is a folder of hard links to them.
//!
//! Several processes may use one folder, so all coordination is by file locks, which a crash releases. A crash loses at
//! most the pieces in memory: a file gets its name only after it is verified and synced, and a model its folder only
//! after all its files have. Every call blocks.

mod blobs;
mod disk;
mod eviction;
mod health;
mod inventory;
mod layout;
mod partial;
mod pieces;
mod publish;
mod purge;
mod records;
mod shelves;
mod space;
#[cfg(test)]
mod tests;
mod withdrawal;
mod written;

use std::{
    fs::{self, File, TryLockError},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
};

use modelcache_manifest::{Desired, Error, Reason, Result, quoted};

pub use self::{
    blobs::{Claim, Provenance},
    eviction::Eviction,
    inventory::{Inventory, Loose, Shelved},
    layout::Shelf,
    partial::Partial,
    pieces::{Flaw, PieceFiles, Remains},
    records::{Condition, Record},
    shelves::Published,
    space::{Activity, Budget},
    withdrawal::Withdrawn,
};
use self::{
    disk::{Doing, absent_is_none},
    layout::{FOLDERS, Layout},
};

const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct Store {
    layout: Arc<Layout>,
    budget: Budget,
}

/// Keeps other daemons off the folder until it is dropped.
pub struct DaemonLock {
    _file: Option<File>,
}

impl Store {
    /// Writes nothing, so it works on a full or read-only disk, and on a folder that does not exist yet.
    pub fn open(root: &Path, budget: Budget) -> Result<Self> {
        let store = Self { layout: Arc::new(Layout(std::path::absolute(root).doing("find", root)?)), budget };
        store.has_format()?;
        Ok(store)
    }

    pub fn root(&self) -> &Path {
        self.layout.root()
    }

    pub fn budget(&self) -> Budget {
        self.budget
    }

    pub(crate) fn has_format(&self) -> Result<bool> {
        let path = self.layout.format();
        let Some(text) = absent_is_none(fs::read_to_string(&path)).doing("read", &path)? else { return Ok(false) };
        if text.trim().parse() == Ok(FORMAT) {
            return Ok(true);
        }
        let message = format!(
            "{} has cache format {}, and this release reads {FORMAT}; upgrade modelcache, or choose another --cache-dir",
            self.root().display(),
            quoted(text.trim())
        );
        Err(Error::new(Reason::CacheUnusable, message))
    }

    /// Makes the folder a cache, if it is not one yet.
    pub fn create(&self) -> Result<()> {
        let root = self.root();
        disk::create_folders(root)?;
        // Looked at before the format, which another process that is starting writes first.
        let taken = FOLDERS.iter().find(|name| fs::read_dir(root.join(name)).is_ok_and(|mut it| it.next().is_some()));
        if !self.has_format()? {
            if let Some(name) = taken {
                let message = format!("{} is no cache, yet holds {name}/; choose an empty --cache-dir", root.display());
                return Err(Error::new(Reason::CacheUnusable, message));
            }
            let scratch = root.join(format!(".format-{:016x}", fastrand::u64(..)));
            disk::replace(&self.layout.format(), format!("{FORMAT}\n").as_bytes(), &scratch)?;
        }
        FOLDERS.iter().try_for_each(|name| disk::create_folders(&root.join(name)))
    }

    /// `holder` is shown to any daemon that is refused.
    pub fn lock_for_daemon(&self, holder: &str) -> Result<DaemonLock> {
        let path = self.layout.lock("daemon");
        let mut file = match self.create().and_then(|()| disk::open(&path)) {
            Ok(file) => file,
            // A disk that has turned read-only still has hits to give.
            Err(error) if self.has_format()? => {
                tracing::warn!("{error}");
                let Ok(file) = File::open(&path) else { return Ok(DaemonLock { _file: None }) };
                file
            }
            Err(error) => return Err(error),
        };
        if !try_lock(&file, &path)? {
            let message = format!(
                "another daemon ({}) is using {}; stop it, or give this one its own --cache-dir",
                fs::read_to_string(&path).unwrap_or_default(),
                self.root().display()
            );
            return Err(Error::new(Reason::CacheUnusable, message));
        }
        let _ = file.set_len(0).and_then(|()| file.write_all(holder.as_bytes()));
        Ok(DaemonLock { _file: Some(file) })
    }

    fn lock(&self, name: &str) -> Result<File> {
        let path = self.layout.lock(name);
        let file = disk::open(&path)?;
        file.lock().doing("lock", &path)?;
        Ok(file)
    }

    /// What the control plane last asked of this node. If that cannot be read, it will say it again.
    pub fn desired(&self) -> Option<Desired> {
        read_json(&self.layout.desired())
    }

    pub fn save_desired(&self, desired: &Desired) -> Result<()> {
        let _activity = self.begin()?;
        self.write_json(&self.layout.desired(), desired)
    }

    pub fn passport<T: serde::de::DeserializeOwned>(&self) -> Option<T> {
        read_json(&self.layout.passport())
    }

    /// It holds a private key, so other users cannot read it.
    pub fn save_passport(&self, passport: &impl serde::Serialize) -> Result<()> {
        let _activity = self.begin()?;
        let path = self.layout.passport();
        let scratch = self.layout.scratch();
        File::options().write(true).create_new(true).mode(0o600).open(&scratch).doing("write", &path)?;
        disk::replace(&path, &serde_json::to_vec(passport).doing("write", &path)?, &scratch)
    }

    fn write_json(&self, path: &Path, value: &impl serde::Serialize) -> Result<()> {
        disk::replace(path, &serde_json::to_vec(value).doing("write", path)?, &self.layout.scratch())
    }
}

fn try_lock(file: &File, path: &Path) -> Result<bool> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error).doing("lock", path),
    }
}

fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    let read = || absent_is_none(fs::read(path))?.map(|content| Ok(serde_json::from_slice(&content)?)).transpose();
    read().unwrap_or_else(|error: std::io::Error| {
        tracing::warn!("ignoring {}, which cannot be read: {error}", path.display());
        None
    })
}
