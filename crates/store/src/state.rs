//! The files that let a daemon restart without its control plane.
//!
//! The assignments are a snapshot and a log of the changes since then, so that a change costs a
//! write of its own size. The snapshot is written again once the log has outgrown it.

use std::{
    fs::File,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use modelcache_manifest::{Assignment, Desired, ModelKey, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Store,
    fs::{self, IoContext},
    layout::StateFile,
};

/// A log of up to this size is never worth a new snapshot.
const MIN_COMPACTED_BYTES: u64 = 64 << 10;

/// What a write has left on disk.
#[derive(Clone)]
pub struct Written {
    /// The length and the date of each file, if it exists.
    files: Vec<(PathBuf, Option<(u64, SystemTime)>)>,
    snapshot_id: u64,
}

#[derive(Serialize, Deserialize)]
struct Snapshot<Models> {
    epoch: u64,
    models: Models,
    /// A random number. Release 0.1.0 writes none, so a log that it has left behind is ignored.
    #[serde(default)]
    id: u64,
}

/// One line of the log.
#[derive(Serialize, Deserialize)]
struct Change<Models> {
    snapshot: u64,
    models: Models,
    removed: Vec<ModelKey>,
}

fn length_and_date(path: &Path) -> Option<(u64, SystemTime)> {
    let found = path.metadata().ok()?;
    Some((found.len(), found.modified().ok()?))
}

impl Written {
    fn of(paths: impl IntoIterator<Item = PathBuf>, snapshot_id: u64) -> Self {
        let describe = |path: PathBuf| {
            let found = length_and_date(&path);
            (path, found)
        };
        Self {
            files: paths.into_iter().map(describe).collect(),
            snapshot_id,
        }
    }

    /// Whether nothing has removed or changed the files since.
    pub fn is_intact(&self) -> bool {
        self.files
            .iter()
            .all(|(path, found)| length_and_date(path) == *found)
    }
}

impl Store {
    /// Returns `None` if the file is missing or damaged.
    pub fn read_credentials<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        fs::read_json(&self.layout.state(StateFile::Credentials))
    }

    /// Only a daemon in a cluster has credentials.
    pub fn has_credentials(&self) -> bool {
        self.layout.state(StateFile::Credentials).exists()
    }

    pub fn write_credentials(&self, value: &impl Serialize) -> Result<Written> {
        let _activity = self.begin()?;
        let path = self.layout.state(StateFile::Credentials);
        let scratch = self.layout.scratch();
        // The file holds a private key, so other users must not be able to read it.
        let created = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&scratch);
        created.context("write", &path)?;
        let content = serde_json::to_vec(value).context("write", &path)?;
        fs::replace(&path, &content, &scratch)?;
        Ok(Written::of([path], 0))
    }

    /// Returns `None` if the snapshot is missing or damaged. A damaged line of the log is skipped.
    pub fn read_assignments(&self) -> Result<Option<Desired>> {
        let snapshot = fs::read_json(&self.layout.state(StateFile::Assignments))?;
        let Some(Snapshot { epoch, models, id }) = snapshot else {
            return Ok(None);
        };
        let mut desired = Desired { epoch, models };

        let path = self.layout.assignments_log();
        let log = fs::absent_is_none(std::fs::read(&path)).context("read", &path)?;
        for line in log.unwrap_or_default().split(|byte| *byte == b'\n') {
            if let Ok(Change {
                snapshot,
                models,
                removed,
            }) = serde_json::from_slice(line)
                && snapshot == id
            {
                removed.iter().for_each(|key| desired.remove(key));
                desired.update(Desired { epoch, models }, &Desired::default());
            }
        }
        Ok(Some(desired))
    }

    /// With `earlier`, which is the last value and what its write left, only the changes are
    /// written if that is possible.
    pub fn write_assignments(
        &self,
        desired: &Desired,
        earlier: Option<(&Desired, &Written)>,
    ) -> Result<Written> {
        let snapshot_path = self.layout.state(StateFile::Assignments);
        let log_path = self.layout.assignments_log();
        let is_log_short =
            fs::length(&log_path) < fs::length(&snapshot_path).max(MIN_COMPACTED_BYTES);
        let snapshot_id = match earlier {
            Some((earlier, written)) if is_log_short && written.is_intact() => {
                append(
                    &log_path,
                    &change_between(earlier, desired, written.snapshot_id),
                )?;
                written.snapshot_id
            }
            _ => {
                let _activity = self.begin()?;
                let snapshot = Snapshot {
                    epoch: desired.epoch,
                    models: Vec::from_iter(saved_models(desired)),
                    id: fastrand::u64(1..),
                };
                self.write_json(&snapshot_path, &snapshot)?;
                fs::remove(&log_path)?;
                snapshot.id
            }
        };
        Ok(Written::of([snapshot_path, log_path], snapshot_id))
    }
}

/// Compile caches are left out. They are served only with the control plane, and release 0.1.0
/// could not read a file that has one.
fn saved_models(desired: &Desired) -> impl Iterator<Item = &Assignment> {
    let models = desired.models.iter();
    models.filter(|model| !model.key.is_compile_cache())
}

fn change_between<'a>(
    earlier: &Desired,
    desired: &'a Desired,
    snapshot: u64,
) -> Change<Vec<&'a Assignment>> {
    let is_changed = |model: &&Assignment| earlier.model(&model.key) != Some(model);
    let earlier_keys = saved_models(earlier).map(|model| &model.key);
    Change {
        snapshot,
        models: saved_models(desired).filter(is_changed).collect(),
        removed: earlier_keys
            .filter(|key| desired.model(key).is_none())
            .cloned()
            .collect(),
    }
}

fn append(path: &Path, change: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(change).context("write", path)?;
    line.push(b'\n');
    let is_new = !path.exists();
    let mut log = File::options()
        .append(true)
        .create(true)
        .open(path)
        .context("write", path)?;
    log.write_all(&line)
        .and_then(|()| log.sync_data())
        .context("write", path)?;
    match path.parent() {
        Some(folder) if is_new => fs::sync_folder(folder),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use modelcache_manifest::Identity;

    use super::*;
    use crate::{space::Budget, testing::new_store};

    /// The models `m0000` and so on, each with its priority.
    fn desired(priorities: impl IntoIterator<Item = i32>) -> Desired {
        let model = |(index, priority)| Assignment {
            priority,
            ..Assignment::new(
                ModelKey::parse("", &format!("m{index:04}")).unwrap(),
                Identity::malformed(),
            )
        };
        Desired {
            epoch: 1,
            models: priorities.into_iter().enumerate().map(model).collect(),
        }
    }

    #[test]
    fn a_change_costs_its_own_size_until_the_log_has_outgrown_the_snapshot() {
        let (_folder, store) = new_store(Budget::UNLIMITED);
        let log = store.layout.assignments_log();
        let mut last = desired(vec![0; 500]);
        let mut written = store.write_assignments(&last, None).unwrap();
        let mut save = |next: Desired| {
            written = store
                .write_assignments(&next, Some((&last, &written)))
                .unwrap();
            assert_eq!(store.read_assignments().unwrap().as_ref(), Some(&next));
            last = next;
        };

        save(desired([7].into_iter().chain(vec![0; 498])));
        assert!((1..1000).contains(&fs::length(&log)));
        save(desired(vec![1; 600]));
        save(desired(vec![1; 599]));
        assert!(!log.exists());
    }

    #[test]
    fn a_compile_cache_is_in_neither_the_snapshot_nor_the_log() {
        let (_folder, store) = new_store(Budget::UNLIMITED);
        let with_cache = |name| {
            let key = ModelKey::of_compile_cache("team", name).unwrap();
            let mut desired = desired([0]);
            desired
                .models
                .push(Assignment::new(key, Identity::malformed()));
            desired
        };
        let first = with_cache("a");
        let written = store.write_assignments(&first, None).unwrap();
        store
            .write_assignments(&with_cache("b"), Some((&first, &written)))
            .unwrap();
        assert_eq!(store.read_assignments().unwrap(), Some(desired([0])));
    }

    #[test]
    fn a_torn_line_or_the_log_of_another_snapshot_is_ignored() {
        let (_folder, store) = new_store(Budget::UNLIMITED);
        let log = store.layout.assignments_log();
        let written = store.write_assignments(&desired([0]), None).unwrap();
        let written = store
            .write_assignments(&desired([1]), Some((&desired([0]), &written)))
            .unwrap();
        let line = std::fs::read(&log).unwrap();

        std::fs::write(&log, [&line[..], &line[..40]].concat()).unwrap();
        assert!(!written.is_intact());
        assert_eq!(store.read_assignments().unwrap(), Some(desired([1])));

        let of_release = serde_json::to_vec(&desired([2])).unwrap();
        std::fs::write(store.layout.state(StateFile::Assignments), of_release).unwrap();
        assert_eq!(store.read_assignments().unwrap(), Some(desired([2])));
    }
}
