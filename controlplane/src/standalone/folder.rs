//! The state of a control plane that has no Kubernetes, as files. Every call blocks. docs/store.md has the layout.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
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
const MODEL: &str = "model.json";
const STATUS: &str = "status.json";

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    #[serde(default)]
    epoch: u64,
}

pub struct Folder {
    root: PathBuf,
    pub epoch: u64,
    _lock: File,
}

fn failed(operation: &str, path: &Path, error: io::Error) -> Error {
    let (reason, remedy) = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            (Reason::NoSpace, "free some space on that disk")
        }
        ErrorKind::InvalidData | ErrorKind::UnexpectedEof => {
            (Reason::CacheUnusable, "restore that file, or remove it")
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

fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    match fs::read(path).and_then(|content| Ok(serde_json::from_slice(&content)?)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read_json(path).map_err(|error| failed("read", path, error))
}

fn read_status(path: &Path) -> Result<Status, Unreadable> {
    let status = read_json(path)
        .map_err(|error| Unreadable::new(path.display(), &error.to_string(), Vec::new()))?;
    Ok(status.unwrap_or_default())
}

fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent()
        .map_or(Ok(()), |parent| File::open(parent)?.sync_all())
}

/// Whole or not at all, and readable by our user alone: a source may be a signed URL.
fn write(path: &Path, content: &[u8], replace: bool) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    if replace {
        file.persist(path)
    } else {
        file.persist_noclobber(path)
    }?;
    sync_parent(path)
}

fn save(path: &Path, value: &impl Serialize) -> Result<()> {
    let content = serde_json::to_vec_pretty(value).map_err(io::Error::from);
    content
        .and_then(|content| write(path, &content, true))
        .map_err(|error| failed("write", path, error))
}

fn create_folder(path: &Path) -> Result<()> {
    let created = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .and_then(|()| sync_parent(path));
    created.map_err(|error| failed("create", path, error))
}

impl Folder {
    pub fn open(root: &Path) -> Result<Self> {
        let root = std::path::absolute(root).map_err(|error| failed("find", root, error))?;
        let refuse =
            |why: &str| Error::new(Reason::CacheUnusable, format!("{} {why}", root.display()));
        create_folder(&root)?;
        let lock = File::open(&root).map_err(|error| failed("open", &root, error))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                refuse("is in use by another control plane; stop it, or choose another --state-dir")
            }
            TryLockError::Error(error) => failed("lock", &root, error),
        })?;
        let stored: Option<Header> = read(&root.join(HEADER))?;
        if let Some(Header { format, .. }) =
            stored.as_ref().filter(|header| header.format != FORMAT)
        {
            return Err(refuse(&format!(
                "has state format {format}, and this release reads {FORMAT}; upgrade modelcache"
            )));
        }
        // The clock keeps the epoch growing even when the state was lost or restored from a backup.
        let clock = SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |since| since.as_millis() as u64);
        let epoch = stored
            .as_ref()
            .map_or(0, |header| header.epoch + 1)
            .max(clock);
        match save(
            &root.join(HEADER),
            &Header {
                format: FORMAT,
                epoch,
            },
        ) {
            Err(error) if stored.is_some() => {
                tracing::warn!("serving the stored assignments, but {error}")
            }
            saved => saved?,
        }
        Ok(Self {
            root,
            epoch,
            _lock: lock,
        })
    }

    fn of(&self, model: &Model) -> PathBuf {
        self.root.join("assigned").join(&model.uid)
    }

    fn manifest(&self, model: &Model, manifest: Manifest) -> PathBuf {
        self.of(model)
            .join(format!("{}.{}.json", manifest.pin(), manifest.kind()))
    }

    /// A damaged `model.json` is an error: starting without that model would unassign it everywhere.
    pub fn models(&self) -> Result<Vec<(Model, Result<Status, Unreadable>)>> {
        let all = self.root.join("assigned");
        let folders = match fs::read_dir(&all) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing.and_then(Iterator::collect::<io::Result<Vec<_>>>),
        };
        let mut models = Vec::new();
        for folder in folders
            .map_err(|error| failed("list", &all, error))?
            .iter()
            .map(fs::DirEntry::path)
        {
            if let Some(model) = folder
                .is_dir()
                .then(|| read(&folder.join(MODEL)))
                .transpose()?
                .flatten()
            {
                models.push((model, read_status(&folder.join(STATUS))));
            }
        }
        Ok(models)
    }

    pub fn save_model(&self, model: &Model) -> Result<()> {
        create_folder(&self.root.join("assigned"))?;
        create_folder(&self.of(model))?;
        save(&self.of(model).join(MODEL), model)
    }

    pub fn save_status(&self, model: &Model, status: &Status) -> Result<()> {
        save(&self.of(model).join(STATUS), status)
    }

    pub fn remove_model(&self, model: &Model) -> Result<()> {
        let path = self.of(model).join(MODEL);
        fs::remove_file(&path)
            .and_then(|()| sync_parent(&path))
            .map_err(|error| failed("remove", &path, error))?;
        // Without its model.json the rest means nothing.
        let _ = fs::remove_dir_all(self.of(model));
        Ok(())
    }

    pub fn create_manifest(
        &self,
        model: &Model,
        manifest: Manifest,
        content: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let path = self.manifest(model, manifest);
        match write(&path, &content, false) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                self.read_manifest(model, manifest)
            }
            outcome => outcome
                .map(|()| content)
                .map_err(|error| failed("write", &path, error)),
        }
    }

    pub fn read_manifest(&self, model: &Model, manifest: Manifest) -> Result<Vec<u8>> {
        let path = self.manifest(model, manifest);
        fs::read(&path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::new(
                Reason::ManifestLost,
                format!("{} is missing; refresh the model", path.display()),
            ),
            _ => failed("read", &path, error),
        })
    }

    pub fn remove_manifest(&self, model: &Model, manifest: Manifest) -> Result<()> {
        let path = self.manifest(model, manifest);
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(failed("remove", &path, error))
            }
            _ => Ok(()),
        }
    }

    pub fn nodes(&self) -> Result<BTreeMap<NodeName, Name>> {
        Ok(read(&self.root.join(NODES))?.unwrap_or_default())
    }

    pub fn save_nodes(&self, groups: &BTreeMap<NodeName, Name>) -> Result<()> {
        save(&self.root.join(NODES), groups)
    }
}
