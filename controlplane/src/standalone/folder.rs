//! Stores the state of a standalone control plane as files in one folder. `docs/store.md` describes
//! the layout.
//!
//! Every call blocks. Each file is written atomically and synced, so a crash leaves either its old
//! or its new content.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use modelcache_manifest::{Error, Name, NodeName, Reason, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tempfile::NamedTempFile;

use crate::{
    model::{Model, Status, Unreadable},
    storage::Manifest,
};

const FORMAT: u32 = 1;
const HEADER: &str = "state.json";
const NODES: &str = "nodes.json";
const RETIRED: &str = "retired.log";
const ASSIGNED: &str = "assigned";
const MODEL: &str = "model.json";
const STATUS: &str = "status.json";

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    #[serde(default)]
    epoch: u64,
}

/// The state folder, locked against other control planes for as long as this value exists.
pub struct Folder {
    root: PathBuf,
    /// A number that grows with each start of the control plane.
    pub epoch: u64,
    _lock: File,
}

/// What a model's folder has lost, apart from its spec.
pub struct Losses {
    pub has_lost_status: bool,
    pub has_lost_manifest: bool,
}

pub struct StoredModel {
    pub model: Model,
    pub status: Result<Status, Unreadable>,
}

fn io_error(operation: &str, path: &Path, error: io::Error) -> Error {
    let (reason, remedy) = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            (Reason::NoSpace, "free some space on that disk")
        }
        _ => (
            Reason::CacheUnusable,
            "make that folder writable, or choose another --state-dir",
        ),
    };
    Error::new(
        reason,
        format!("cannot {operation} {}: {error}; {remedy}", path.display()),
    )
}

/// Returns `None` if the file does not exist.
fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    match fs::read(path) {
        Ok(content) => Ok(Some(serde_json::from_slice(&content)?)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns `None` if the file is missing or damaged.
fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match read_json(path) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::InvalidData | ErrorKind::UnexpectedEof
            ) =>
        {
            tracing::error!("ignoring {}, which is damaged: {error}", path.display());
            Ok(None)
        }
        loaded => loaded.map_err(|error| io_error("read", path, error)),
    }
}

fn load_status(path: &Path) -> Result<Status, Unreadable> {
    let status = read_json(path)
        .map_err(|error| Unreadable::new(path.display(), &error.to_string(), Vec::new()))?;
    Ok(status.unwrap_or_default())
}

fn sync_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) => File::open(parent)?.sync_all(),
        None => Ok(()),
    }
}

/// What a write does if the file exists already.
enum IfExists {
    Replace,
    Fail,
}

/// Writes a file completely or not at all. Only this process's user can read the file, since a
/// source may be a signed URL.
fn write_atomically(path: &Path, content: &[u8], if_exists: IfExists) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    match if_exists {
        IfExists::Replace => file.persist(path)?,
        IfExists::Fail => file.persist_noclobber(path)?,
    };
    sync_parent(path)
}

fn save(path: &Path, value: &impl Serialize) -> Result<()> {
    serde_json::to_vec_pretty(value)
        .map_err(io::Error::from)
        .and_then(|content| write_atomically(path, &content, IfExists::Replace))
        .map_err(|error| io_error("write", path, error))
}

fn create_folder(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .and_then(|()| sync_parent(path))
        .map_err(|error| io_error("create", path, error))
}

fn unusable(root: &Path, why: &str) -> Error {
    Error::new(Reason::CacheUnusable, format!("{} {why}", root.display()))
}

fn lock_folder(root: &Path) -> Result<File> {
    let lock = File::open(root).map_err(|error| io_error("open", root, error))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(unusable(
            root,
            "is in use by another control plane; stop it, or choose another --state-dir",
        )),
        Err(TryLockError::Error(error)) => Err(io_error("lock", root, error)),
    }
}

/// Checks the folder's format, and stores and returns a new epoch.
fn start_epoch(root: &Path) -> Result<u64> {
    let path = root.join(HEADER);
    let stored: Option<Header> = load(&path)?;
    if let Some(header) = &stored
        && header.format != FORMAT
    {
        let why = format!(
            "has state format {}, and this release reads {FORMAT}; upgrade modelcache",
            header.format
        );
        return Err(unusable(root, &why));
    }

    // The clock keeps the epoch growing even when the state was lost or restored from a backup.
    let clock = SystemTime::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_millis() as u64);
    let after_stored = stored.as_ref().map_or(0, |header| header.epoch + 1);
    let epoch = after_stored.max(clock);

    let header = Header {
        format: FORMAT,
        epoch,
    };
    if let Err(error) = save(&path, &header) {
        if stored.is_none() {
            return Err(error);
        }
        tracing::warn!("serving the stored assignments, but {error}");
    }
    Ok(epoch)
}

impl Folder {
    /// Creates the folder if necessary, locks it, and starts a new epoch.
    pub fn open(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root).map_err(|error| io_error("find", root, error))?;
        create_folder(&root)?;
        let lock = lock_folder(&root)?;
        let epoch = start_epoch(&root)?;
        Ok(Self {
            root,
            epoch,
            _lock: lock,
        })
    }

    fn model_folder(&self, model: &Model) -> PathBuf {
        self.root.join(ASSIGNED).join(&model.uid)
    }

    fn manifest_path(&self, model: &Model, manifest: Manifest) -> PathBuf {
        let name = format!("{}.{}.json", manifest.pin(), manifest.kind());
        self.model_folder(model).join(name)
    }

    /// Loads every model. One whose `model.json` is damaged is left out, and its nodes then keep
    /// their copies as unknown.
    pub fn models(&self) -> Result<Vec<StoredModel>> {
        let assigned = self.root.join(ASSIGNED);
        let listing = match fs::read_dir(&assigned) {
            Ok(entries) => entries.collect::<io::Result<Vec<_>>>(),
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            Err(error) => Err(error),
        };
        let entries = listing.map_err(|error| io_error("list", &assigned, error))?;

        let mut models = Vec::new();
        for entry in entries {
            let folder = entry.path();
            if folder.is_dir()
                && let Some(model) = load::<Model>(&folder.join(MODEL))?
            {
                let status = load_status(&folder.join(STATUS));
                models.push(StoredModel { model, status });
            }
        }
        Ok(models)
    }

    pub fn save_model(&self, model: &Model) -> Result<()> {
        let folder = self.model_folder(model);
        create_folder(&self.root.join(ASSIGNED))?;
        create_folder(&folder)?;
        save(&folder.join(MODEL), model)
    }

    pub fn save_status(&self, model: &Model, status: &Status) -> Result<()> {
        save(&self.model_folder(model).join(STATUS), status)
    }

    pub fn remove_model(&self, model: &Model) -> Result<()> {
        let folder = self.model_folder(model);
        let path = folder.join(MODEL);
        match fs::remove_file(&path).and_then(|()| sync_parent(&path)) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(io_error("remove", &path, error));
            }
            _ => {}
        }
        // A failure here is harmless, since a folder without `model.json` is ignored.
        let _ = fs::remove_dir_all(&folder);
        Ok(())
    }

    /// Stores `content` unless the manifest exists, and returns what is stored.
    pub fn create_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let path = self.manifest_path(model, manifest);
        match write_atomically(&path, &content, IfExists::Fail) {
            Ok(()) => Ok(content),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.read_manifest(model, manifest)
            }
            Err(error) => Err(io_error("write", &path, error)),
        }
    }

    pub fn replace_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: &[u8],
    ) -> Result<()> {
        let path = self.manifest_path(model, manifest);
        write_atomically(&path, content, IfExists::Replace)
            .map_err(|error| io_error("write", &path, error))
    }

    pub fn read_manifest(&self, model: &Model, manifest: Manifest) -> Result<Vec<u8>> {
        let path = self.manifest_path(model, manifest);
        fs::read(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::new(
                Reason::ManifestLost,
                format!("{} is missing; refresh the model", path.display()),
            ),
            _ => io_error("read", &path, error),
        })
    }

    pub fn remove_manifest(&self, model: &Model, manifest: Manifest) -> Result<()> {
        let path = self.manifest_path(model, manifest);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(io_error("remove", &path, error))
            }
            _ => Ok(()),
        }
    }

    /// Writes the header again if it is lost. Returns whether it, or the log of retired revisions,
    /// was.
    pub fn mend_header(&self) -> Result<bool> {
        let path = self.root.join(HEADER);
        if load::<Header>(&path)?.is_some() {
            return Ok(!self.root.join(RETIRED).exists());
        }
        create_folder(&self.root)?;
        let header = Header {
            format: FORMAT,
            epoch: self.epoch,
        };
        save(&path, &header)?;
        Ok(true)
    }

    /// Writes the model's spec again if it is lost, and returns what else is.
    pub fn mend_model(&self, model: &Model, manifests: &[Manifest]) -> Result<Losses> {
        let folder = self.model_folder(model);
        if load::<Model>(&folder.join(MODEL))?.as_ref() != Some(model) {
            self.save_model(model)?;
            tracing::warn!(model = %model.key, "its stored spec was missing or damaged, and is restored");
        }
        let is_lost = |manifest: &Manifest| {
            let found = self.manifest_path(model, *manifest).metadata();
            !found.is_ok_and(|found| found.len() > 0)
        };
        Ok(Losses {
            has_lost_status: load::<Status>(&folder.join(STATUS))?.is_none(),
            has_lost_manifest: manifests.iter().any(is_lost),
        })
    }

    pub fn read_retired(&self) -> Result<String> {
        let path = self.root.join(RETIRED);
        match fs::read(&path) {
            Ok(log) => Ok(String::from_utf8_lossy(&log).into()),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
            Err(error) => Err(io_error("read", &path, error)),
        }
    }

    pub fn save_retired(&self, log: &str) -> Result<()> {
        let path = self.root.join(RETIRED);
        write_atomically(&path, log.as_bytes(), IfExists::Replace)
            .map_err(|error| io_error("write", &path, error))
    }

    pub fn append_retired(&self, lines: &str) -> Result<()> {
        let path = self.root.join(RETIRED);
        let append = || {
            let mut log = File::options()
                .append(true)
                .create(true)
                .mode(0o600)
                .open(&path)?;
            log.write_all(lines.as_bytes())?;
            log.sync_data()
        };
        append().map_err(|error| io_error("write", &path, error))
    }

    /// Loads the group of each known node.
    pub fn nodes(&self) -> Result<BTreeMap<NodeName, Name>> {
        Ok(load(&self.root.join(NODES))?.unwrap_or_default())
    }

    pub fn save_nodes(&self, groups: &BTreeMap<NodeName, Name>) -> Result<()> {
        save(&self.root.join(NODES), groups)
    }
}
